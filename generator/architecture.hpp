#pragma once

#include <string>
#include <string_view>

namespace flashjit::detail {

/// From Blackwell on, new cards also take numbers between those of known ones.
inline constexpr int kFirstOpenCapability = 100;

/// What the choice of kernels needs to know about a kind of GPU.
struct Architecture {
  std::string label;         ///< for messages: "sm_86", or "the NVIDIA A10 (sm_86)"
  int capability = 0;        ///< 86 for sm_86
  int max_shared_bytes = 0;  ///< of one block

  /// What each of `blocks` can have, if they are to share a multiprocessor.
  [[nodiscard]] int shared_bytes_each(int blocks) const;
};

/// The compiler's name for a compute capability.
std::string architecture_name(int capability);

/// Refuses a name for which there are no kernels. `card` is the GPU's own name, if there is one.
Architecture find_architecture(std::string_view name, std::string_view card = {});

}  // namespace flashjit::detail
