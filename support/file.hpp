#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace flashjit::detail {

/// Ends the name of a file that is still being written.
inline constexpr std::string_view kUnfinishedSuffix = ".unfinished";

/// Nothing if `path` is not a regular file or cannot be read to its end.
std::optional<std::string> read_file(const std::string& path);

/// Writes `pieces` to a new file beside `path`, syncs it and renames it over whatever `path` is.
/// Throws PlatformError and leaves nothing behind if any step fails.
void replace_file(const std::string& path, std::span<const std::string_view> pieces);

/// The same for a file that a user has named, which may be a link, a device or a pipe.
void write_file(const std::string& path, std::span<const std::string_view> pieces);
inline void write_text(const std::string& path, std::string_view text) {
  write_file(path, {&text, 1});
}

/// Replaces a file by what `change` makes of its content, or of nothing if it is absent. Writers
/// take turns, so none loses another's change; readers never wait. `change` may be called twice.
void update_file(const std::string& path,
                 const std::function<std::string(const std::optional<std::string>&)>& change);

/// As read_file, but only an absent file gives nothing: any other failure throws PlatformError.
std::optional<std::string> read_if_present(const std::string& path);

/// Creates `path` and its missing parents, by default for their owner alone. Throws PlatformError.
void make_directories(const std::string& path, unsigned mode = 0700);

/// The paths that are `folder` followed by the shell pattern `pattern`, sorted.
std::vector<std::string> matching_paths(std::string_view folder, std::string_view pattern);

/// All before the last slash, or "." without one.
std::string parent_of(const std::string& path);

}  // namespace flashjit::detail
