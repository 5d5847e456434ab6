#pragma once

#include <algorithm>

#include "runtime/cuda/attention/persistent_kernel.hpp"

namespace flashjit::detail {

/// How a call of the split form passes dS through the workspace: a chunk of its heads at a time.
/// See templates/hopper/stored_ds.cuh.
class StoredDs {
 public:
  /// An item of `keys` has `item_heads` heads.
  StoredDs(const PersistentKernel& keys, const fj::Problem& problem, int item_heads);

  /// False if too few heads would fit to keep the GPU busy. dQ then needs the scores again.
  [[nodiscard]] bool is_used() const { return chunk_heads_ > 0; }
  [[nodiscard]] std::size_t bytes() const { return chunk_heads_ * head_bytes_; }
  /// Enough for this call and for any smaller one.
  [[nodiscard]] std::size_t most_bytes() const { return most_bytes_; }

  [[nodiscard]] fj::Rows rows(void* data, fj::FloatType type) const;
  template <class Visit>
  void for_each_chunk(Visit visit) const {
    for (int first = 0; first < heads_; first += chunk_heads_)
      visit(HeadRange{first, std::min(chunk_heads_, heads_ - first)});
  }

 private:
  int heads_;
  std::size_t key_cell_bytes_;  ///< with all queries
  std::size_t head_bytes_;
  std::size_t most_bytes_;
  int chunk_heads_ = 0;
};

}  // namespace flashjit::detail
