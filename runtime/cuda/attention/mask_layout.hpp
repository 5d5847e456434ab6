#pragma once

#include <cstddef>
#include <vector>

#include "generator/analysis/planes.hpp"
#include "runtime/backend/call.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {

/// Which kernels will read a mask's table: those that hold queries, or keys.
struct MaskReaders {
  bool queries = true;
  bool keys = true;
  bool are_own = false;  ///< else they may be another plan's, which may not follow documents
};

/// Whether a call has a table of its mask, and how that lies in memory.
class MaskLayout {
 public:
  /// `analysis` has been through with_hidden_scores.
  explicit MaskLayout(const Analysis& analysis);

  /// For a call that prepares the mask itself. It grows with every extent.
  [[nodiscard]] std::size_t workspace_bytes(const fj::Problem& problem, const Bindings& bindings,
                                            MaskReaders readers) const;
  /// For a table that many calls share, which is then always worth making.
  [[nodiscard]] std::size_t table_bytes(const fj::Problem& problem, const Bindings& bindings,
                                        MaskReaders readers = {}) const;
  /// With less memory than it wants it stores less, down to the summaries.
  [[nodiscard]] fj::MaskCall lay_out(const fj::Problem& problem, const Bindings& bindings,
                                     Workspace memory, MaskReaders readers = {}) const;
  /// Whether so much memory holds a table, beside the summaries.
  [[nodiscard]] bool has_table(const fj::Problem& problem, const Bindings& bindings,
                               std::size_t bytes, MaskReaders readers = {}) const;

  /// False for a band, and for what a score function hides, which may differ from layer to layer.
  [[nodiscard]] bool can_be_prepared() const { return has_residual_ && !only_skips_; }
  [[nodiscard]] bool has_residual() const { return has_residual_; }
  [[nodiscard]] bool has_documents() const { return has_documents_; }
  [[nodiscard]] int num_summaries() const { return static_cast<int>(summaries_.size()); }

 private:
  struct Sizes;
  [[nodiscard]] Sizes sizes_of(const fj::Problem& problem, const Bindings& bindings) const;

  std::vector<Summary> summaries_;
  Distinction by_batch_, by_head_;
  bool has_residual_;
  bool only_skips_;
  bool has_documents_, follows_documents_;
  bool packed_;
  bool is_dense_;   ///< it reads a tensor by query and key
  bool is_costly_;  ///< evaluating even a few tiles costs more than the launches
};

}  // namespace flashjit::detail
