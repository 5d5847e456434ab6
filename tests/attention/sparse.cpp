// Masks that are no band, and lists of blocks.
#include <climits>

#include <fmt/core.h>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

/// A neighbourhood on an image whose pixels lie in Morton order.
Expr morton_neighbours(int radius) {
  using namespace dsl;
  const auto even_bits = [](Expr x) {
    x = x & 0x5555;
    x = (x | x >> 1) & 0x3333;
    x = (x | x >> 2) & 0x0f0f;
    return (x | x >> 4) & 0x00ff;
  };
  return abs(even_bits(q) - even_bits(kv)) <= radius &&
         abs(even_bits(q >> 1) - even_bits(kv >> 1)) <= radius;
}

Variant narrow() { return Variant().head_dim(64); }
Variant morton() { return narrow().mask(morton_neighbours(3)); }
Variant listed(int q_block, int kv_block) { return narrow().block_size(q_block, kv_block); }
Variant like_block_mask() {
  return listed(128, 128).full_blocks(true).mask("kv <= q && (q * 5 + kv * kv + head) % 7 != 3");
}

void check_fault(Problem& p, const std::string& message) {
  p.upload();
  CHECK_THROWS_WITH_AS(p.launch(p.forward_arguments()), Contains(message.c_str()), InvalidArgument);
  p.collect(p.outputs());
  p.lse.fill(0);
  p.out.fill(0);
  p.upload();
  CHECK_THROWS_WITH_AS(p.launch(p.backward_arguments()), Contains(message.c_str()),
                       InvalidArgument);
  p.collect(p.gradients());
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("sparse: a neighbourhood in Morton order") {
  Problem p(morton(), {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 517, .seq_k = 450});
  verify_both_forms(p);
}

TEST_CASE("sparse: keys that only hidden cells hold are never read") {
  // No bounds could tell which of these tiles are empty.
  Problem p(shared::dense_mask(), {.seq_q = 256, .seq_k = 1152});
  p.input("visible", {256, 1152}).generate([](const Extents& at) {
    return at[1] / 384 != 1 && (at[0] + at[1]) % 3 == 0;
  });
  p.forward();
  const std::vector<double> clean = p.out.values();
  for (const Array& keys : {p.k, p.v}) keys.slice(1, 384, 384).poison();
  p.forward();
  CHECK(largest_difference(p.out.values(), clean) == 0);
}

TEST_CASE("sparse: a prepared mask serves both passes, however little of it is stored") {
  constexpr std::size_t kCellBytes = 1024;
  Problem p(morton(), {.heads = 2, .seq_q = 400});
  p.forward();
  const std::vector<double> unprepared = p.out.values();
  // Of its 49 cells: all, a few, none, and then not even the table.
  for (const std::size_t missing : {0, 40, 49, 50}) {
    p.prepare_mask(missing * kCellBytes);
    p.verify();
    if (missing < 50) CHECK(largest_difference(p.out.values(), unprepared) == 0);
  }
}

TEST_CASE("sparse: a prepared mask serves other plans, and is refused for other calls") {
  Problem p(shared::documents(), {.batch = 2, .heads = 2, .seq_q = 300});
  bind_documents(p, {70, 130, 100});
  p.prepare_mask();
  p.verify();

  Problem layer(shared::documents(), {.batch = 2, .heads = 3, .seq_q = 300, .seed = 2});
  layer.inputs = p.inputs;
  layer.prepared_mask = p.prepared_mask;
  layer.verify();

  const auto check_refused = [&](Problem& other) {
    other.prepared_mask = p.prepared_mask;
    CHECK_THROWS_WITH_AS(other.forward(), Contains("prepared_mask was made for another call"),
                         InvalidArgument);
  };
  Problem shorter(shared::documents(), {.batch = 2, .seq_q = 299});
  shorter.inputs = p.inputs;
  check_refused(shorter);
  bind_documents(layer, {70, 130, 100});
  check_refused(layer);
}

TEST_CASE("sparse: packed sequences have cells of their own") {
  const Variant variant =
      narrow()
          .layout(Layout::thd)
          .mask(morton_neighbours(2) || (dsl::kv % 64 == dsl::head && dsl::q_len > 100));
  Problem p(variant, {.heads = 2,
                      .seq_q = 500,
                      .seq_k = 420,
                      .cu_seqlens_q = {3, 203, 203, 270, 490},
                      .cu_seqlens_k = {0, 130, 150, 150, 411}});
  p.verify();
}

TEST_CASE("sparse: lists of blocks") {
  for (const int block : {64, 128}) {
    for (const int groups : {1, 2, 4}) {
      Problem p(
          listed(block, block),
          {.batch = groups == 2 ? 2 : 1, .heads = 4, .kv_heads = 2, .seq_q = 270, .seq_k = 333});
      p.draw_lists(groups, 3, groups == 2);
      p.verify();
    }
  }
}

TEST_CASE("sparse: lists that are long, or have no places") {
  Problem p(listed(64, 64), {.seq_q = 70, .seq_k = 2200});
  for (const int width : {40, 0}) {
    p.draw_lists(1, width);
    p.verify();
  }
}

TEST_CASE("sparse: lists beside full blocks, which the mask does not cut") {
  Problem p(like_block_mask(), {.batch = 2, .heads = 2, .seq_q = 300});
  p.draw_lists(1, 2, true);
  p.verify();
  p.prepare_mask();
  p.draw_lists(2, 3);  // a prepared mask holds for any lists
  p.verify();
}

TEST_CASE("sparse: packed sequences share the lists of the blocks that they meet in") {
  Problem p(listed(128, 64).layout(Layout::thd).mask("kv <= q + 90"),
            {.heads = 2, .seq_q = 620, .cu_seqlens_q = {5, 100, 110, 110, 384, 600}});
  p.draw_lists(2, 4);
  p.verify();
}

TEST_CASE("fault: a listed block that does not exist") {
  Problem p(listed(64, 64), {.batch = 2, .heads = 2, .seq_q = 200, .seq_k = 130});
  const auto at = [](const Array& lists) {
    return lists.slice(0, 1, 1).slice(1, 1, 1).slice(2, 3, 1);
  };
  for (const int index : {3, INT_MAX}) {
    p.draw_lists(2, 2);
    at(p.indices).slice(3, 1, 1).fill(index);
    check_fault(
        p, fmt::format(
               "sequence 1: the indices for block 3 of the queries hold {}; the keys have 3 blocks",
               index));
  }
  for (const int count : {-1, 3}) {
    p.draw_lists(2, 2, true);
    at(p.indices).fill(0);
    at(p.counts).fill(count);
    check_fault(p, fmt::format("the count of blocks for block 3 of the queries is {}", count));
  }
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("sparse: lists with every head size, block size and kind of variant") {
  const Variant causal = Variant().mask(dsl::causal());
  for (const Variant& variant :
       {causal.block_size(64, 64), causal.block_size(128, 128).sinks(true),
        causal.head_dim(256).block_size(64, 64), causal.head_dim(256).block_size(128, 128),
        causal.head_dim(192).value_head_dim(128).block_size(256, 128),
        narrow().dtype(fp32).block_size(64, 128),
        Variant().head_dim(80).dtype(fp16).block_size(192, 320).dropout(0.2),
        listed(64, 64).score("20 * tanh(score / 20) - abs(q - kv) / 64.0")}) {
    Problem p(variant, {.heads = 4, .kv_heads = 2, .seq_q = 700, .seq_k = 777});
    p.draw_lists(2, 5);
    p.verify();
  }
}

TEST_CASE("sparse: lists with fp8") {
  for (const int block : {64, 128}) {
    Problem p(shared::fp8_causal().block_size(block, block),
              {.heads = 2, .seq_q = 600, .backward = false});
    p.draw_lists(2, 4);
    p.verify();
  }
}

TEST_CASE("sparse: deterministic gradients with lists") {
  for (const int block : {64, 128}) {
    Problem p(listed(block, block), {.heads = 4, .kv_heads = 1, .seq_q = 2500, .seq_k = 300});
    p.options().deterministic = true;
    p.draw_lists(4, 3);
    p.verify();
    check_repeatable(p, 3);
  }
}

TEST_CASE("sparse: a table with tiles that are no multiple of a cell") {
  for (const int head_dim : {128, 192, 256}) {
    Problem p(morton().head_dim(head_dim), {.seq_q = 1100, .seq_k = 1025});
    verify_both_forms(p);
  }
}

TEST_CASE("sparse: a table whose groups of cells are mostly empty") {
  Problem p(narrow().mask(morton_neighbours(1) || dsl::kv == 9000), {.seq_q = 9100});
  p.verify();
}

TEST_SUITE_END();

}  // namespace flashjit::test
