#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "runtime/arguments/translate.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr int kMaxListWidth = 1 << 22;

int blocks_in(int rows, int block) { return (rows + block - 1) / block; }

/// Checks the tensors of one call's lists against the first of them.
class ListChecker {
 public:
  ListChecker(const Views& views, const Tensor& indices, const fj::Problem& problem, int q_block)
      : views_(views), first_(indices), group_axis_(views.packed() ? 0 : 1) {
    check_type("blocks.indices", indices, DType::int32, DType::int32,
               ", as the variant has a block_size");
    const std::int64_t groups = indices.shape[group_axis_];
    const int rows = blocks_in(problem.q.rows, q_block);
    if (indices.rank != group_axis_ + 3 || groups < 1 || problem.heads % groups != 0 ||
        indices.shape[group_axis_ + 1] != rows ||
        (!views.packed() && indices.shape[0] != 1 && indices.shape[0] != problem.batch)) {
      fail(
          "blocks.indices has the shape {}; expected [{}groups, {}, count], with a list for each "
          "{}, and groups that divide the {} heads",
          shape_text(indices), views.packed() ? "" : fmt::format("{} or 1, ", problem.batch), rows,
          q_block == 1 ? "query" : fmt::format("{} queries", q_block), problem.heads);
    }
  }

  fj::BlockList list(std::string_view name, const Tensor& indices, std::string_view counts_name,
                     const Tensor& counts) {
    const int last = group_axis_ + 2;
    fj::BlockList list{view(name, indices, last + 1), {}, 0};
    if (indices.shape[last] > kMaxListWidth) {
      fail("{} has the shape {}; expected at most {} entries in a list", name, shape_text(indices),
           kMaxListWidth);
    }
    list.width = static_cast<int>(indices.shape[last]);
    if (list.width > 1 && indices.num_elements() > 0 && indices.strides[last] != 1) {
      fail("{} has the strides {}; expected the last to be 1", name, strides_text(indices));
    }
    if (counts.given()) list.counts = view(counts_name, counts, last);
    return list;
  }

  // Those that are repeated by a stride of 0 count as one.
  [[nodiscard]] int entries() const {
    return differ_by_entry_ ? static_cast<int>(first_.shape[0]) : 1;
  }
  [[nodiscard]] int groups() const {
    return differ_by_group_ ? static_cast<int>(first_.shape[group_axis_]) : 1;
  }

 private:
  fj::ListView view(std::string_view name, const Tensor& tensor, int rank) {
    check_type(name, tensor, DType::int32, DType::int32);
    const std::span leading(first_.shape.data(), group_axis_ + 2);
    if (tensor.rank != rank || !std::equal(leading.begin(), leading.end(), tensor.shape.begin())) {
      fail("{} has the shape {}; expected {} axes that begin as those of blocks.indices do, {}",
           name, shape_text(tensor), rank, leading);
    }
    if (tensor.num_elements() == 0) return {static_cast<const int*>(views_.placeholder()), 0, 0, 0};
    views_.check_memory(name, tensor);
    const auto stride = [&](int axis) {
      return axis >= 0 && tensor.shape[axis] > 1 ? tensor.strides[axis] : 0;
    };
    const fj::ListView view{static_cast<const int*>(tensor.data), stride(group_axis_ - 1),
                            stride(group_axis_), stride(group_axis_ + 1)};
    differ_by_entry_ |= view.batch_stride != 0;
    differ_by_group_ |= view.group_stride != 0;
    return view;
  }

  const Views& views_;
  const Tensor& first_;
  int group_axis_;
  bool differ_by_entry_ = false;
  bool differ_by_group_ = false;
};

}  // namespace

fj::BlockLists Translator::block_lists(const BlockLists& given, const fj::Problem& problem) const {
  const auto [q_block, kv_block] = variant_.block_size();
  if (!variant_.full_blocks()) {
    refuse_if_given("blocks.full_indices", given.full_indices, "the variant has no full_blocks");
    refuse_if_given("blocks.full_counts", given.full_counts, "the variant has no full_blocks");
  }
  if (q_block == 0) {
    refuse_if_given("blocks.indices", given.indices, "the variant has no block_size");
    refuse_if_given("blocks.counts", given.counts, "the variant has no block_size");
    return {};
  }
  if (problem.q.rows != problem.q.total || problem.kv.rows != problem.kv.total) {
    fail(
        "placement gives a part of the sequences; expected them whole, as the variant has a "
        "block_size");
  }
  ListChecker checker(views_, given.indices, problem, q_block);
  const fj::BlockList cut =
      checker.list("blocks.indices", given.indices, "blocks.counts", given.counts);
  const fj::BlockList full = variant_.full_blocks()
                                 ? checker.list("blocks.full_indices", given.full_indices,
                                                "blocks.full_counts", given.full_counts)
                                 : fj::BlockList{};
  return {q_block, kv_block, checker.entries(), checker.groups(), cut, full};
}

fj::BlockLists Translator::largest_lists(const fj::Problem& problem) const {
  constexpr int kLeastWidth = 64;  // short sequences' lists are often mostly padding
  constexpr int kKeysOfOneQuery = 8192;
  const auto [q_block, kv_block] = variant_.block_size();
  if (q_block == 0) return {};
  // Single queries' lists of all keys would make the workspace grow with the length's square.
  const int keys = q_block == 1 ? kKeysOfOneQuery : problem.kv.rows;
  const int width = std::clamp(blocks_in(keys, kv_block), kLeastWidth, kMaxListWidth);
  const fj::BlockList list{{}, {}, width};
  return {q_block,       kv_block, views_.packed() ? 1 : problem.batch,
          problem.heads, list,     variant_.full_blocks() ? list : fj::BlockList{}};
}

}  // namespace flashjit::detail
