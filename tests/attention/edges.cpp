// Inputs whose right result is known by hand, and memory that must not matter.
#include <cmath>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using Values = std::vector<double>;

Values probe(const Variant& variant, std::int64_t seq_q, std::int64_t seq_k) {
  Problem p(variant, {.seq_q = seq_q, .seq_k = seq_k, .backward = false});
  make_index_probe(p);
  p.verify();
  return first_column(p);
}

void check_constant_scores(const Description& description, double magnitude) {
  Problem p(shared::causal(), description);
  p.q.fill(magnitude);
  p.k.fill(-magnitude);
  p.v.fill(1);
  p.verify();
  CHECK(all_equal(p.out, 1));
}

void check_hidden_rows(Problem& p) {
  p.verify();
  CHECK(all_equal(p.out.slice(1, 128, 128), 0));
  CHECK(all_equal(p.dq.slice(1, 128, 128), 0));
  CHECK(all_equal(p.lse.slice(2, 128, 128), kMinusInfinity));
}

void check_unused_keys(const std::vector<int>& cu_q, const std::vector<int>& cu_k) {
  Problem p(shared::packed_window(),
            {.heads = 4, .kv_heads = 1, .cu_seqlens_q = cu_q, .cu_seqlens_k = cu_k});
  verify_both_forms(p);
  for (const Array& gradient : {p.dk, p.dv}) {
    CHECK(all_equal(gradient.slice(0, 0, cu_k[1]), 0));
    CHECK(all_equal(gradient.slice(0, cu_k[3], cu_k[4] - cu_k[3]), 0));
  }
}

void check_two_spare_rows(const std::vector<int>& cu_seqlens) {
  const int used = cu_seqlens.back();
  Problem p(shared::packed_window(), {.seq_q = used + 2, .cu_seqlens_q = cu_seqlens});
  verify_both_forms(p);
  for (const Array& result : {p.out, p.dq, p.dk, p.dv}) {
    CHECK(all_equal(result.slice(0, used, 2), 0));
  }
}

void check_single_tokens(std::int64_t batch, std::int64_t heads) {
  Problem p(shared::full(), {.batch = batch, .heads = heads, .seq_q = 1});
  p.verify();
  CHECK(largest_difference(p.out, p.v) == 0);
  CHECK(largest_difference(p.dv, p.dout) == 0);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("causal is aligned at the bottom right") {
  CHECK(probe(shared::causal(), 2, 5) == Values{1.5, 2});
  CHECK(probe(shared::causal(), 5, 2) == Values{0, 0, 0, 0, 0.5});
}

TEST_CASE("causal_top_left is aligned at the top left") {
  const Variant variant = Variant().head_dim(72).mask(dsl::causal_top_left());
  CHECK(probe(variant, 2, 5) == Values{0, 0.5});
  CHECK(probe(variant, 5, 2) == Values{0, 0.5, 0.5, 0.5, 0.5});
}

TEST_CASE("a window includes both its ends") {
  Problem p(shared::window(), {.seq_q = 8, .backward = false});
  p.scalars = window_sides(3, 0);
  make_index_probe(p);
  p.verify();
  CHECK(first_column(p).back() == 5.5);
  CHECK(p.lse.values().back() == doctest::Approx(std::log(4)).epsilon(1e-6));
}

TEST_CASE("rows hidden by a mask are zero") {
  Problem p(shared::dense_mask(), {.seq_q = 300});
  p.input("visible", {300, 300}).generate([](const Extents& at) { return at[0] / 128 != 1; });
  check_hidden_rows(p);
}

TEST_CASE("rows hidden by a bias of minus infinity are zero") {
  Problem p(shared::biased(), {.seq_q = 300});
  p.input("lengths", {1}).fill(300);
  p.input("bias", {1, 1, 300, 300}).slice(2, 128, 128).fill(kMinusInfinity);
  p.differentiate("bias");
  check_hidden_rows(p);
}

TEST_CASE("rescaling does not drift under equal, very negative scores") {
  check_constant_scores({.heads = 14, .kv_heads = 2, .seq_q = 88, .seq_k = 448, .backward = false},
                        4);
}

TEST_CASE("no finite number stands in for minus infinity") {
  Problem p(shared::causal(), {.seq_q = 64, .backward = false});
  make_index_probe(p);
  p.q.fill(64);
  p.k.fill(-64);
  p.verify();
  Values halves;
  for (int row = 0; row < 64; ++row) halves.push_back(row / 2.0);
  CHECK(first_column(p) == halves);
}

TEST_CASE("a packed sequence of NaN leaves its neighbour's bits alone") {
  for (const BackwardForm form : {BackwardForm::fused, BackwardForm::split}) {
    for (const int clean_start : {0, 100}) {
      const Description description{.heads = 2, .cu_seqlens_q = {0, 100, 200}};
      Problem clean(shared::packed_window(), description);
      Problem dirty(shared::packed_window(), description);
      for (const Array& data : {dirty.q, dirty.k, dirty.v, dirty.dout}) {
        data.slice(0, 100 - clean_start, 100).poison();
      }
      for (Problem* p : {&clean, &dirty}) {
        p->options().backward_form = form;
        p->forward();
        p->backward();
      }
      for (const auto& entry : clean.results()) {
        INFO(entry.first, " from row ", clean_start);
        const int axis = entry.first == "lse" ? 1 : 0;
        CHECK(largest_difference(entry.second.slice(axis, clean_start, 100),
                                 dirty.results().at(entry.first).slice(axis, clean_start, 100)) ==
              0);
      }
    }
  }
}

TEST_CASE("NaN behind key padding does not matter") {
  Problem p(shared::biased(), {.batch = 4, .seq_q = 70, .seq_k = 270});
  const Values lengths{270, 131, 0, 5};
  p.input("lengths", {4}).set(lengths);
  p.input("bias", {1, 1, 70, 270});
  p.differentiate("bias");
  for (int entry = 0; entry < 4; ++entry) {
    const auto length = static_cast<std::int64_t>(lengths[entry]);
    for (const Array& data : {p.k, p.v}) {
      data.slice(0, entry, 1).slice(1, length, 270 - length).poison();
    }
  }
  p.verify();
}

TEST_CASE("a mask reads nothing beyond its tensor") {
  Problem p(shared::dense_mask(), {.seq_q = 5, .seq_k = 133});
  p.input("visible", {1, 133}).generate([](const Extents& at) { return at[1] % 3 == 1; });
  p.verify();
}

TEST_CASE("a bias has rows of any length") {
  Problem p(shared::biased(), {.heads = 16, .seq_q = 43});
  p.input("lengths", {1}).fill(43);
  p.input("bias", {1, 16, 43, 43});
  p.differentiate("bias");
  p.verify();
}

TEST_CASE("a misaligned tensor works or is refused by name") {
  const std::map<std::string, Array Problem::*> tensors{
      {"q", &Problem::q}, {"k", &Problem::k}, {"v", &Problem::v}};
  for (const auto& entry : tensors) {
    Problem p(shared::full(), {.heads = 2, .seq_q = 43, .backward = false});
    Array& shifted = p.*entry.second;
    shifted = Array(p.engine, bf16, {43 * 2 * 128 + 1}).view(shifted.shape(), {}, 1);
    shifted.fill_normal(7);
    try {
      p.verify();
    } catch (const InvalidArgument& error) {
      const std::string message = std::string(" ") + error.what();
      INFO(message);
      CHECK(message.find(" " + entry.first + " ") != std::string::npos);
      CHECK(message.find("16 bytes") != std::string::npos);
    }
  }
}

TEST_CASE("a single key passes v and dout through") { check_single_tokens(5, 3); }

TEST_CASE("the strides of dout do not change the gradients") {
  Problem p(shared::causal(), {.batch = 2, .heads = 2, .seq_q = 70});
  p.options().backward_form = BackwardForm::split;
  p.verify();
  const Values dout = p.dout.values();
  std::map<std::string, Values> expected;
  for (const auto& entry : p.gradients()) expected[entry.first] = entry.second.values();
  const Array transposed = Array(p.engine, bf16, {2, 2, 70, 128}).transposed(1, 2);
  const Array sliced =
      Array(p.engine, bf16, {2, 80, 3, 144}).slice(1, 3, 70).slice(2, 1, 2).slice(3, 8, 128);
  for (const Array& memory : {transposed, sliced}) {
    p.dout = memory;
    p.dout.set(dout);
    p.backward();
    for (const auto& entry : p.gradients()) {
      CHECK(largest_difference(entry.second.values(), expected[entry.first]) == 0);
    }
  }
}

TEST_CASE("dout may be broadcast, but not along its vectors") {
  Problem p(shared::causal(), {.batch = 2, .heads = 2, .seq_q = 70});
  p.dout = p.dout.view(p.dout.shape(), {0, 0, 0, 1});
  p.verify();
  p.dout = p.dout.view(p.dout.shape(), {0, 0, 0, 0});
  CHECK_THROWS_WITH_AS(p.launch(p.backward_arguments()), doctest::Contains("dout"),
                       InvalidArgument);
}

TEST_CASE("keys without queries get zero gradients") {
  check_unused_keys({0, 0, 75, 128, 128}, {0, 158, 267, 320, 400});
}

TEST_CASE("rows outside every sequence are zero") { check_two_spare_rows({0, 44, 132, 290}); }

TEST_CASE("packed sequences may start late and have no keys") {
  Problem p(shared::packed_full().sinks(true), {.heads = 2,
                                                .seq_q = 200,
                                                .seq_k = 180,
                                                .cu_seqlens_q = {3, 40, 41, 190},
                                                .cu_seqlens_k = {10, 10, 150, 171},
                                                .dlse = true});
  p.verify();
}

TEST_CASE("a loss on the log-sum-exp alone leaves dv zero") {
  Problem p(shared::full(), {.seq_q = 150, .seq_k = 170, .dlse = true});
  p.dout.fill(0);
  p.dlse.fill(1);
  verify_both_forms(p);
  CHECK(all_equal(p.dv, 0));
}

TEST_CASE("without keys the output is zero and the log-sum-exp minus infinity") {
  Problem p(shared::causal(), {.batch = 2, .heads = 2, .seq_q = 9, .seq_k = 0});
  verify_both_forms(p);
  CHECK(all_equal(p.out, 0));
  CHECK(all_equal(p.lse, kMinusInfinity));
}

TEST_CASE("without keys the log-sum-exp is the sink") {
  Problem p(shared::causal().sinks(true), {.heads = 3, .seq_q = 1, .seq_k = 0, .dlse = true});
  p.verify();
  CHECK(largest_difference(p.lse, p.sinks) < 1e-6);
}

TEST_CASE("without queries every gradient is zero") {
  for (const std::int64_t batch : {0, 2}) {
    Problem p(shared::causal().sinks(true), {.batch = batch, .heads = 2, .seq_q = 0, .seq_k = 9});
    verify_both_forms(p);
    for (const auto& entry : p.gradients()) CHECK(all_equal(entry.second, 0));
  }
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("the last two of 946 packed rows are zero") { check_two_spare_rows({0, 144, 432, 944}); }

TEST_CASE("rescaling does not drift over 16384 keys") {
  check_constant_scores({.seq_q = 8, .seq_k = 16384, .backward = false}, 60);
}

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("rescaling does not drift over 131072 keys") {
    for (const double magnitude : {12, 60}) {
      check_constant_scores({.seq_q = 16, .seq_k = 131072, .backward = false}, magnitude);
    }
  }

  TEST_CASE("a batch of 65536 meets no grid limit") {
    Problem(Variant().head_dim(80), {.batch = 65536, .seq_q = 16, .backward = false}).verify();
  }

  TEST_CASE("80000 packed sequences meet no grid limit") {
    const std::vector<int> cu_seqlens = cumulative(std::vector<int>(80000, 16));
    const Variant variant = Variant().head_dim(80).layout(Layout::thd);
    Problem(variant, {.cu_seqlens_q = cu_seqlens, .backward = false}).verify();
  }

  TEST_CASE("the backward of 70000 packed sequences meets no grid limit") {
    const std::vector<int> cu_seqlens = cumulative(std::vector<int>(70000, 3));
    Problem p(Variant().head_dim(32).layout(Layout::thd), {.cu_seqlens_q = cu_seqlens});
    verify_both_forms(p);
  }

  TEST_CASE("scratch padded to whole tiles may pass 2^31 elements") {
    check_single_tokens(8300, 16);
  }

  TEST_CASE("thousands of keys without queries get zero gradients") {
    check_unused_keys({0, 0, 1208, 2048, 2048}, {0, 2538, 4280, 5120, 8192});
  }

  TEST_CASE("512 sequences, every other one without keys, run a thousand times") {
    std::vector<int> keys(512);
    for (std::size_t i = 1; i < keys.size(); i += 2) keys[i] = 300;
    Problem p(shared::packed_window(), {.cu_seqlens_q = cumulative(std::vector<int>(512, 128)),
                                        .cu_seqlens_k = cumulative(keys),
                                        .backward = false});
    p.upload();
    for (int run = 0; run < 1000; ++run) p.launch(p.forward_arguments());
    p.verify();
  }
}

}  // namespace flashjit::test
