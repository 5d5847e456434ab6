#pragma once

#include <string>
#include <vector>

/// Finding NVIDIA's libraries at run time. None is ever closed: they keep threads and exit
/// handlers.
namespace flashjit::detail {

/// What to hand to dlopen for `soname`, best first: the bare name, then the files that exist in the
/// toolkit, in NVIDIA's PyPI packages and in the build's own copy.
std::vector<std::string> nvidia_library_candidates(const std::string& soname);

/// The file that `address` was loaded from.
std::string file_holding(const void* address);

}  // namespace flashjit::detail
