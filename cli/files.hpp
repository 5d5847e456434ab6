#pragma once

#include <cstdio>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace flashjit::cli {

/// For a variant, a manifest, or the header of a safetensors file.
constexpr std::size_t kMaxJsonBytes = std::size_t{16} << 20;

/// A file or a pipe. A failure throws InvalidArgument with only the system's reason.
class InputFile {
 public:
  explicit InputFile(const std::string& path);

  /// Fewer than `count` at the end. Memory grows with what is there, not with what is asked for.
  std::vector<char> take(std::size_t count);

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  std::unique_ptr<std::FILE, Close> file_;
};

/// Throws InvalidArgument if the file cannot be read or is too large.
std::string read_json_file(const std::string& path);

/// Refuses an `output`, named by `flag`, that is the same file as `source`.
void refuse_overwriting(std::string_view flag, const std::string& output,
                        const std::optional<std::string>& source);

}  // namespace flashjit::cli
