#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "generator/analysis/planes.hpp"
#include "runtime/backend/call.hpp"
#include "runtime/cuda/gpu.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {

/// Which kernels will read a mask's table: those that hold queries, or keys.
struct MaskReaders {
  bool queries = true;
  bool keys = true;
};

/// Lays out the table of a mask that is no band, and launches the kernels that fill it.
class MaskKernels {
 public:
  /// `module` is null if the mask is a band, which needs none of this.
  MaskKernels(std::shared_ptr<Gpu> gpu, const Module* module, const Analysis& analysis);

  /// For a call that prepares the mask itself. It grows with every extent.
  [[nodiscard]] std::size_t workspace_bytes(const fj::Problem& problem, MaskReaders readers) const;
  /// For a table that many calls share, which is then always worth making.
  [[nodiscard]] std::size_t table_bytes(const fj::Problem& problem, MaskReaders readers = {}) const;

  /// Launches the kernels. With less memory than it wants it stores less, down to the summaries.
  fj::MaskTable prepare(const fj::Problem& problem, const Bindings& bindings, Workspace memory,
                        MaskReaders readers, Stream stream) const;
  /// The table that `prepare` has left for both readers.
  [[nodiscard]] fj::MaskTable prepared(const fj::Problem& problem, Workspace memory) const;

 private:
  struct Sizes;
  [[nodiscard]] Sizes sizes_of(const fj::Problem& problem) const;
  [[nodiscard]] fj::MaskCall lay_out(const fj::Problem& problem, Workspace memory,
                                     MaskReaders readers) const;

  std::shared_ptr<Gpu> gpu_;
  std::vector<Summary> summaries_;
  MaskPlanes planes_;
  bool packed_;
  bool is_dense_;   ///< it reads a tensor by query and key
  bool is_costly_;  ///< evaluating even a few tiles costs more than the launches
  Kernel summarise_, classify_, evaluate_;
};

}  // namespace flashjit::detail
