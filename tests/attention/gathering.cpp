// Lists for single queries, whose keys the GPU's kernels gather.
#include <climits>

#include "tests/attention/common.hpp"
#include "tests/support/peaks.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

Variant listed(int block) { return shared::causal().head_dim(64).block_size(1, block); }
Variant latent() { return listed(1).values_in_keys(true).head_dim(576).value_head_dim(512); }

/// Gives every list these entries.
void list_everywhere(Operands& p, Extents shape, const std::vector<int>& entries) {
  shape.push_back(std::ssize(entries));
  p.indices = {p.engine, DType::int32, shape};
  p.indices.generate([&](const Extents& at) { return entries[at.back()]; });
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("gathering: lists for all heads, for a KV head's, and for each") {
  for (const int groups : {1, 2, 6}) {
    Problem p(listed(8), {.batch = 2, .heads = 6, .kv_heads = 2, .seq_q = 5, .seq_k = 203});
    p.draw_lists(groups, 19, groups == 2);
    p.verify();
  }
}

TEST_CASE("gathering: tokens for many heads of 576/512") {
  Problem p(latent(), {.heads = 80, .kv_heads = 1, .seq_q = 4, .seq_k = 300});
  p.draw_lists(1, 150);
  impose({Peaks::Kind::large, 3}, p);
  p.verify();
}

TEST_CASE("gathering: blocks of 128 keys, for which both passes may gather the queries") {
  Problem p(listed(128).head_dim(128), {.heads = 16, .kv_heads = 1, .seq_q = 19, .seq_k = 390});
  p.draw_lists(1, 3);
  impose({Peaks::Kind::large, 3}, p);
  p.verify();
}

TEST_CASE("gathering: a block that many queries list, in several chunks of the lists") {
  for (const auto& [batch, places] : {std::pair{2, 3}, {2, 40}, {1, 64}}) {
    CAPTURE(places);
    Problem p(
        listed(128).sinks(true).max_score(true),
        {.batch = batch, .heads = 6, .kv_heads = 2, .seq_q = 37, .seq_k = 140, .backward = false});
    std::vector<int> entries(places, -1);
    entries.front() = entries.back() = 0;
    entries[1] = 1;
    list_everywhere(p, {1, 2, 37}, entries);
    p.indices.slice(2, 5, 1).fill(-1);
    p.verify();
    p.launch(p.forward_arguments());
    CHECK(p.out.unchanged());
  }
}

TEST_CASE("gathering: decoding reads only the listed pages") {
  Decoding p(listed(8),
             {.heads = 4, .lengths = {100, 70}, .queries = {2}, .page_size = 16, .splits = 2});
  list_everywhere(p, {2, 1, 2}, {8, 0, -1, 5, 4, 1, 0, 8, 5, 4});
  p.run();
  const std::vector<double> clean = p.out.values();
  p.check_results({p.variant, p.arguments(Side::host)});
  for (const Array& cache : {p.k, p.v}) p.cached(cache, 1, 20).poison();
  p.page_table.slice(1, 3, 1).fill(-1);
  p.run();
  CHECK(largest_difference(p.out.values(), clean) == 0);

  p.page_table.slice(1, 2, 1).fill(-1);
  CHECK_THROWS_WITH_AS(p.run(), Contains("[2] is -1"), InvalidArgument);
  CHECK_THROWS_WITH_AS(p.plan().check_cache(p.arguments()), Contains("[2] is -1"), InvalidArgument);
}

TEST_CASE("gathering: an index past the keys is a fault") {
  for (const int index : {13, INT_MAX}) {
    const std::string message = "hold " + std::to_string(index) + "; the keys have 13 blocks";
    for (const auto& [block, queries] : {std::pair{8, 3}, {128, 3}, {128, 33}}) {
      Problem p(listed(block),
                {.heads = 2, .kv_heads = 1, .seq_q = queries, .seq_k = 13 * block - 4});
      list_everywhere(p, {1, 1, queries}, {12, index});
      CHECK_THROWS_WITH_AS(p.forward(), Contains(message.c_str()), InvalidArgument);
      p.lse.fill(0);
      p.out.fill(0);
      CHECK_THROWS_WITH_AS(p.backward(), Contains(message.c_str()), InvalidArgument);
    }

    Decoding d(listed(8), {.lengths = {200, 100}});
    list_everywhere(d, {2, 1, 1}, {12, index});
    d.indices.slice(0, 0, 1).fill(3);
    CHECK_THROWS_WITH_AS(d.run(), Contains(message.c_str()), InvalidArgument);
    CHECK_THROWS_WITH_AS(d.plan().check_cache(d.arguments()), Contains(message.c_str()),
                         InvalidArgument);
  }
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("wide");

TEST_CASE("gathering: every size of block, with few heads and with many") {
  for (const int block : {1, 2, 32, 128}) {
    for (const int heads : {6, 64}) {
      CAPTURE(block);
      Problem p(listed(block).head_dim(128),
                {.heads = heads, .kv_heads = 2, .seq_q = 9, .seq_k = 300});
      p.draw_lists(2, 2 + 200 / block);
      p.verify();
    }
  }
}

TEST_CASE("gathering: queries for blocks of 128, with any number of heads to a list") {
  for (const auto& [heads, groups] : {std::pair{64, 1}, {20, 2}, {6, 6}}) {
    Problem p(listed(128).head_dim(heads == 20 ? 72 : 64), {.batch = 2,
                                                            .heads = heads,
                                                            .kv_heads = 2,
                                                            .seq_q = 11,
                                                            .seq_k = 260,
                                                            .fp32_results = heads == 6});
    p.draw_lists(groups, 2, true);
    p.verify();
    p.scale = 200;
    p.verify();
  }
}

TEST_CASE("gathering: queries for blocks of 128 keep their positions and heads") {
  const Variant variant = listed(128)
                              .layout(Layout::thd)
                              .values_in_keys(true)
                              .mask("window(140, 0) && (q + kv * kv) % 5 != 1")
                              .score("tanh(score) * 3 + table[head, (kv - q) & 15]");
  Problem p(variant, {.heads = 12,
                      .kv_heads = 1,
                      .seq_q = 24,
                      .cu_seqlens_q = {1, 9, 9, 22},
                      .cu_seqlens_k = {0, 290, 299, 570},
                      .dlse = true});
  p.input("table", {12, 16});
  p.draw_lists(1, 3);
  p.verify();
}

TEST_CASE("gathering: packed queries for blocks of 128 keys, with sinks and scores") {
  const Variant variant =
      listed(128)
          .layout(Layout::thd)
          .sinks(true)
          .max_score(true)
          .mask("window(140, 0) && (q + kv * kv) % 5 != 1")
          .score("tanh(score) * 3 + table[head, (kv - q) & 15] + bias[head, q, kv]");
  Problem p(variant, {.heads = 6,
                      .kv_heads = 2,
                      .seq_q = 64,
                      .cu_seqlens_q = {1, 29, 29, 31, 62},
                      .cu_seqlens_k = {0, 290, 299, 299, 570},
                      .backward = false});
  p.input("table", {6, 16});
  p.input("bias", {6, 32, 290});
  p.draw_lists(2, 3);
  p.verify();
}

TEST_CASE("gathering: lists without places, and calls without keys") {
  for (const int block : {8, 128}) {
    for (const int keys : {0, 50}) {
      Problem p(listed(block), {.heads = 2, .seq_q = 4, .seq_k = keys});
      p.draw_lists(1, keys == 0 ? 3 : 0);
      p.verify();
    }
  }
}

TEST_CASE("gathering: deterministic gradients keep their bits") {
  for (const Variant& variant : {listed(8), latent()}) {
    Problem p(variant, {.batch = 2, .heads = 24, .kv_heads = 1, .seq_q = 9, .seq_k = 70});
    p.options().deterministic = true;
    p.draw_lists(1, 70 / variant.block_size().kv);
    p.verify();
    check_repeatable(p, 2);
  }
}

TEST_CASE("gathering: masks, scores and sinks see true positions") {
  for (const Variant& base : {listed(4), latent()}) {
    const Variant variant = base.dtype(fp16)
                                .layout(Layout::thd)
                                .sinks(true)
                                .max_score(true)
                                .mask("window(60, 0) && (q + kv * kv) % 5 != 1")
                                .score("tanh(score) * 3 + table[head, (kv - q) & 15]");
    Problem p(variant, {.heads = 20,
                        .kv_heads = 1,
                        .seq_q = 14,
                        .cu_seqlens_q = {1, 5, 5, 12},
                        .cu_seqlens_k = {0, 90, 99, 170},
                        .dlse = true});
    p.input("table", {20, 16});
    p.differentiate("table");
    p.draw_lists(1, 100 / variant.block_size().kv, true);
    p.verify();
  }
}

TEST_CASE("gathering: dropout, and a mask that tells heads apart") {
  for (const Variant& variant : {listed(2).dropout(0.3), listed(2).mask("(kv + head) % 3 != 0")}) {
    Problem p(variant, {.heads = 3, .kv_heads = 1, .seq_q = 6, .seq_k = 150});
    p.draw_lists(1, 50);
    p.verify();
  }
}

TEST_CASE("gathering: large scores, fp32 and odd sizes") {
  for (const Variant& variant : {latent(), listed(1).dtype(fp32), listed(1).head_dim(72),
                                 listed(1).head_dim(88).value_head_dim(40).values_in_keys(true)}) {
    Problem p(variant, {.heads = 32, .kv_heads = 1, .seq_q = 4, .seq_k = 100});
    p.draw_lists(1, 80);
    p.verify();
    p.scale = 200;
    p.verify();
  }
}

TEST_CASE("gathering: decoding over every kind of cache") {
  const std::vector<Requests> kinds{{.heads = 64,
                                     .lengths = {500, 0, 77},
                                     .queries = {1, 0, 3},
                                     .fresh = {1, 0, 3},
                                     .page_size = 64},
                                    {.heads = 8,
                                     .kv_heads = 2,
                                     .lengths = {300, 40},
                                     .slots = {2, 0},
                                     .left_padding = {37, 0},
                                     .splits = 3}};
  for (const Variant& variant : {latent(), listed(16).key_dtype(e4m3), listed(128).head_dim(128)}) {
    for (const Requests& requests : kinds) {
      Decoding p(variant.layout(Layout::thd), requests);
      p.draw_lists(requests.kv_heads, 1 + 300 / variant.block_size().kv);
      p.verify();
    }
  }
}

TEST_CASE("gathering: the workspace grows no faster than the length") {
  const auto bytes = [](int block, int length) {
    return engine().plan(listed(block), {1, 8, 1, length}, {.backward = true}).workspace_bytes();
  };
  for (const int block : {1, 128}) CHECK(bytes(block, 1 << 18) <= 8 * bytes(block, 1 << 15));
}

TEST_SUITE_END();

TEST_SUITE_BEGIN("large");

TEST_CASE("gathering: many queries share their keys") {
  Problem p(latent(), {.heads = 128, .kv_heads = 1, .seq_q = 150, .seq_k = 700});
  p.draw_lists(1, 300);
  impose({Peaks::Kind::sink, 8}, p);
  p.verify();

  Problem blocks(listed(128).head_dim(128),
                 {.heads = 32, .kv_heads = 2, .seq_q = 700, .seq_k = 900});
  blocks.draw_lists(2, 3);
  blocks.verify();
}

TEST_SUITE_END();

}  // namespace flashjit::test
