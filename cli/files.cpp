#include "files.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <system_error>

#include "flags.hpp"

namespace flashjit::cli {

InputFile::InputFile(const std::string& path) : file_(std::fopen(path.c_str(), "rb")) {
  if (!file_) fail("{}", std::generic_category().message(errno));
}

std::vector<char> InputFile::take(std::size_t count) {
  constexpr std::size_t kChunk = std::size_t{1} << 20;
  std::vector<char> bytes;
  while (bytes.size() < count && std::feof(file_.get()) == 0) {
    const std::size_t had = bytes.size();
    bytes.resize(had + std::min(count - had, kChunk));
    bytes.resize(had + std::fread(&bytes[had], 1, bytes.size() - had, file_.get()));
    if (std::ferror(file_.get()) != 0) fail("{}", std::generic_category().message(errno));
  }
  return bytes;
}

std::string read_json_file(const std::string& path) try {
  const std::vector<char> bytes = InputFile(path).take(kMaxJsonBytes + 1);
  if (bytes.size() > kMaxJsonBytes) {
    fail("it has more than {} MiB; expected JSON of at most that", kMaxJsonBytes >> 20);
  }
  return {bytes.begin(), bytes.end()};
} catch (const InvalidArgument& error) {
  fail("cannot read {}: {}", path, error.what());
}

void refuse_overwriting(std::string_view flag, const std::string& output,
                        const std::optional<std::string>& source) {
  struct stat a{};
  struct stat b{};
  if (source && stat(output.c_str(), &a) == 0 && stat(source->c_str(), &b) == 0 &&
      a.st_dev == b.st_dev && a.st_ino == b.st_ino) {
    fail("{} would replace {}, which is read; expected another file", flag, *source);
  }
}

}  // namespace flashjit::cli
