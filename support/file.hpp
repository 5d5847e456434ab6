#pragma once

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

/// Creates `path` and its missing parents, for their owner alone. Throws PlatformError.
void make_private_directories(const std::string& path);

/// The paths that are `folder` followed by the shell pattern `pattern`, sorted.
std::vector<std::string> matching_paths(std::string_view folder, std::string_view pattern);

/// All before the last slash, or "." without one.
std::string parent_of(const std::string& path);

}  // namespace flashjit::detail
