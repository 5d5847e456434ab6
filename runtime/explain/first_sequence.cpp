#include "runtime/explain/first_sequence.hpp"

#include <algorithm>

#include "runtime/arguments/check_cache.hpp"
#include "runtime/arguments/views.hpp"
#include "support/fail.hpp"
#include "support/within.hpp"

namespace flashjit::detail {
namespace {

const int* integers_of(std::string_view name, const Tensor& tensor, bool is_contiguous) {
  check_type(name, tensor, DType::int32, DType::int32);
  if (tensor.num_elements() == 0) return nullptr;
  Views().check_memory(name, tensor);
  const int last = tensor.rank - 1;
  if (is_contiguous && tensor.shape[last] > 1 && tensor.strides[last] != 1) {
    fail("{} has the strides {}; expected the last to be 1", name, strides_text(tensor));
  }
  return static_cast<const int*>(tensor.data);
}

fj::Side side_of(std::string_view name, const Tensor& cu_seqlens, std::int64_t rows, bool packed) {
  fj::Side side{nullptr, static_cast<int>(rows), 0, static_cast<int>(rows)};
  if (!packed) refuse_if_given(name, cu_seqlens, "the layout is not thd");
  if (!cu_seqlens.given()) return side;
  if (cu_seqlens.rank != 1 || cu_seqlens.shape[0] < 2) {
    fail("{} has the shape {}; expected the boundaries of at least one sequence", name,
         shape_text(cu_seqlens));
  }
  side.cu_seqlens = integers_of(name, cu_seqlens, true);
  return side;
}

/// Of batch entry 0 and group 0. `axis` is that of the `rows` blocks of queries.
fj::BlockList first_list(const std::string& prefix, const Tensor& indices, const Tensor& counts,
                         int axis, std::int64_t rows) {
  const auto view = [&](const std::string& name, const Tensor& tensor, int rank) {
    check_type(name, tensor, DType::int32, DType::int32);
    if (tensor.rank != rank || tensor.shape[axis] != rows ||
        std::count(tensor.shape.begin(), tensor.shape.begin() + axis, 0) != 0) {
      fail("{} has the shape {}; expected [{}groups, {}{}]", name, shape_text(tensor),
           axis == 2 ? "batch or 1, " : "", rows, rank > axis + 1 ? ", count" : "");
    }
    return fj::ListView{integers_of(name, tensor, rank > axis + 1), 0, 0,
                        tensor.num_elements() == 0 ? 0 : tensor.strides[axis]};
  };
  return {view(prefix + "indices", indices, axis + 2),
          counts.given() ? view(prefix + "counts", counts, axis + 1) : fj::ListView{},
          within("the length of a list", indices.shape[axis + 1], 0, fj::kMaxLength)};
}

fj::BlockLists first_lists(const Variant& variant, const Shape& shape, const BlockLists& given) {
  const auto [q_block, kv_block] = variant.block_size();
  if (!variant.full_blocks()) {
    refuse_if_given("blocks.full_indices", given.full_indices, "the variant has no full_blocks");
  }
  if (q_block == 0) {
    refuse_if_given("blocks.indices", given.indices, "the variant has no block_size");
  }
  if (!given.indices.given()) return {};
  const int axis = variant.layout() == Layout::thd ? 1 : 2;
  const std::int64_t rows = (shape.seq_q + q_block - 1) / q_block;
  fj::BlockLists lists{
      q_block, kv_block, 1, 1, first_list("blocks.", given.indices, given.counts, axis, rows), {}};
  if (variant.full_blocks()) {
    lists.full = first_list("blocks.full_", given.full_indices, given.full_counts, axis, rows);
  }
  return lists;
}

}  // namespace

fj::Problem first_problem(const Variant& variant, const Shape& shape, const ExplainedCall& call) {
  const bool packed = variant.layout() == Layout::thd;
  fj::Problem problem{};
  problem.batch = problem.heads = problem.kv_heads = 1;
  problem.q = side_of("cu_seqlens_q", call.cu_seqlens_q, shape.seq_q, packed);
  const int keys = within("cached_keys", call.cached_keys.value_or(shape.seq_k), 0,
                          static_cast<int>(shape.seq_k));
  problem.kv = side_of("cu_seqlens_k", call.cu_seqlens_k, keys, packed);
  problem.lists = first_lists(variant, shape, call.blocks);
  check_sequences(problem);
  return problem;
}

Sequence sequence_of(const fj::Problem& problem) {
  const auto start = [](const fj::Side& side) {
    return side.cu_seqlens == nullptr ? 0 : side.cu_seqlens[0];
  };
  const auto length = [&](const fj::Side& side) {
    return side.cu_seqlens == nullptr ? side.rows : side.cu_seqlens[1] - start(side);
  };
  return {0, 0, length(problem.q), length(problem.kv), start(problem.q), start(problem.kv)};
}

}  // namespace flashjit::detail
