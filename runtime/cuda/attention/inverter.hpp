#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include "runtime/cuda/gpu.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {

/// Turns the lists of a backward call round, for the kernel that holds keys.
class ListInverter {
 public:
  /// `module` is null if no kernel walks such lists.
  ListInverter(std::shared_ptr<Gpu> gpu, const Module* module);

  [[nodiscard]] std::size_t workspace_bytes(const fj::Problem& problem) const;
  /// Sets `walk.inverse`, and launches the kernel that fills it. False if there is nothing to do.
  bool run(fj::Walk& walk, char* workspace, Stream stream) const;

 private:
  std::shared_ptr<Gpu> gpu_;
  std::optional<Kernel> kernel_;
};

}  // namespace flashjit::detail
