// The checks of lists of blocks and of prepared masks.
#include "tests/runtime/translation.hpp"

namespace flashjit::test {
namespace {

constexpr DType kInt = DType::int32;

Variant listed() { return Variant().head_dim(64).block_size(128, 64); }

/// Batch 2, 300 queries in 3 blocks, 200 keys, 4 and 2 heads.
ForwardArguments unlisted_arguments() {
  return {.q = tensor(0, bf16, {2, 300, 4, 64}),
          .k = tensor(1, bf16, {2, 200, 2, 64}),
          .v = tensor(2, bf16, {2, 200, 2, 64}),
          .out = tensor(3, bf16, {2, 300, 4, 64})};
}

ForwardArguments listed_arguments() {
  ForwardArguments arguments = unlisted_arguments();
  arguments.blocks = {tensor(4, kInt, {2, 2, 3, 5}), tensor(5, kInt, {2, 2, 3})};
  return arguments;
}

}  // namespace

TEST_CASE("lists: those that a stride of 0 repeats count as one") {
  const detail::Translator translator = translator_for(listed());
  ForwardArguments a = listed_arguments();
  const auto planes = [&] {
    const fj::BlockLists lists = translator.translate(a).problem.lists;
    return std::array{lists.entries, lists.groups, lists.cut.width};
  };
  CHECK(planes() == std::array{2, 2, 5});
  a.blocks.indices = tensor(4, kInt, {2, 2, 3, 5}, {0, 0, 5, 1});
  CHECK(planes() == std::array{2, 2, 5});  // the counts still differ
  a.blocks.counts = {};
  CHECK(planes() == std::array{1, 1, 5});
  a.blocks.indices = tensor(4, kInt, {1, 4, 3, 0});
  CHECK(planes() == std::array{1, 1, 0});
}

TEST_CASE("lists: wrong tensors are refused by name") {
  const detail::Translator translator = translator_for(listed());
  const ForwardArguments valid = listed_arguments();
  const char* const shape = "expected [2 or 1, groups, 3, count], with a list for each 128 queries";
  REFUSED("as the variant has a block_size", a.blocks = {});
  REFUSED("blocks.indices has the type int64", a.blocks.indices.dtype = DType::int64);
  REFUSED(shape, a.blocks.indices = tensor(4, kInt, {2, 3, 5}));
  REFUSED(shape, a.blocks.indices = tensor(4, kInt, {3, 2, 3, 5}));
  REFUSED(shape, a.blocks.indices = tensor(4, kInt, {2, 2, 2, 5}));
  REFUSED("groups that divide the 4 heads", a.blocks.indices = tensor(4, kInt, {2, 3, 3, 5}));
  REFUSED("groups that divide the 4 heads", a.blocks.indices = tensor(4, kInt, {2, 0, 3, 5}));
  REFUSED("expected the last to be 1", a.blocks.indices.strides[3] = 2);
  REFUSED("at most 4194304 entries", a.blocks.indices = tensor(4, kInt, {2, 2, 3, 4194305}));
  REFUSED("blocks.indices has the shape [2, 2, 3, 5] but null", a.blocks.indices.data = nullptr);
  REFUSED("blocks.counts has the type fp32", a.blocks.counts.dtype = fp32);
  REFUSED("blocks.counts has the shape [1, 2, 3]", a.blocks.counts = tensor(5, kInt, {1, 2, 3}));
  REFUSED("the variant has no full_blocks", a.blocks.full_indices = a.blocks.indices);
  REFUSED("the variant has no full_blocks", a.blocks.full_counts = a.blocks.counts);
  REFUSED("placement gives a part", a.placement.q.total = 400);
  REFUSED("placement gives a part", a.placement.kv.start = 64);
}

TEST_CASE("lists: full blocks need a list of their own, with the same leading axes") {
  const detail::Translator translator = translator_for(listed().full_blocks(true));
  ForwardArguments valid = listed_arguments();
  valid.blocks.full_indices = tensor(6, kInt, {2, 2, 3, 1});
  CHECK(translator.translate(valid).problem.lists.full.width == 1);
  REFUSED("blocks.full_indices", a.blocks.full_indices = {});
  REFUSED("blocks.full_indices has the shape", a.blocks.full_indices.shape[1] = 4);
  REFUSED("blocks.full_counts has the shape", a.blocks.full_counts = a.blocks.indices);
}

TEST_CASE("lists: packed ones have no batch axis") {
  const detail::Translator translator = translator_for(listed().layout(Layout::thd));
  const ForwardArguments valid{.q = tensor(0, bf16, {300, 4, 64}),
                               .k = tensor(1, bf16, {200, 2, 64}),
                               .v = tensor(2, bf16, {200, 2, 64}),
                               .out = tensor(3, bf16, {300, 4, 64}),
                               .cu_seqlens_q = tensor(6, kInt, {3}),
                               .cu_seqlens_k = tensor(7, kInt, {3}),
                               .blocks = {tensor(4, kInt, {4, 3, 5})}};
  CHECK(translator.translate(valid).problem.lists.groups == 4);
  REFUSED("expected [groups, 3, count]", a.blocks.indices = tensor(4, kInt, {1, 4, 3, 5}));
}

TEST_CASE("lists: a plan that cannot take them refuses them") {
  const detail::Translator translator = translator_for(Variant().head_dim(64));
  const ForwardArguments valid = unlisted_arguments();
  REFUSED("the variant has no block_size", a.blocks.indices = tensor(4, kInt, {2, 2, 3, 5}));
  REFUSED("the variant has no block_size", a.blocks.counts = tensor(5, kInt, {2, 2, 3}));
  REFUSED("prepared_mask was made for another call", a.prepared_mask.key = 1);
  REFUSED("prepared_mask was made for another call", a.prepared_mask.memory = {address(6), 256});
  CHECK_THROWS_WITH_AS(translator_for(listed(), {.forward = false, .decode = true}),
                       doctest::Contains("expected none or (1, n)"), InvalidArgument);
  CHECK_THROWS_WITH_AS(translator_for(Variant().full_blocks(true)),
                       doctest::Contains("expected a block_size of multiples"), InvalidArgument);
}

}  // namespace flashjit::test
