#include "tests/attention/common.hpp"

#include <algorithm>
#include <cmath>

#include "runtime/cuda/context.hpp"
#include "support/environment.hpp"

namespace flashjit::test {

namespace {

void check_close(const std::map<std::string, Array>& a, const std::map<std::string, Array>& b,
                 const check::Reference& reference) {
  for (const auto& entry : a) {
    INFO(entry.first);
    CHECK(largest_difference(entry.second, b.at(entry.first)) <=
          reference.compare(entry.first, entry.second.host()).allowance);
  }
}

}  // namespace

namespace shared {
namespace {
Expr runtime_window() { return dsl::window(dsl::scalar("left", -1), dsl::scalar("right", -1)); }
}  // namespace

Variant full() { return {}; }
Variant causal() { return full().mask(dsl::causal()); }
Variant window() { return full().head_dim(64).mask(runtime_window()); }
Variant packed_window() { return full().layout(Layout::thd).mask(runtime_window()); }
Variant packed_full() { return full().dtype(fp16).head_dim(80).layout(Layout::thd); }
Variant softcapped() {
  return causal().head_dim(256).score(dsl::softcap(dsl::scalar("cap", 50.0)));
}

Variant documents() {
  const Input ids = dsl::input<int>("ids", 2);
  return full().dtype(fp16).head_dim(64).mask(dsl::causal() && dsl::same_document(ids));
}

Variant dense_mask() {
  return full().head_dim(64).mask(dsl::input<bool>("visible", 2)(dsl::q, dsl::kv));
}

Variant biased() {
  return full()
      .head_dim(64)
      .mask(dsl::key_padding(dsl::input<int>("lengths")))
      .score(dsl::add_bias(dsl::input("bias", bf16, 4)));
}

Variant relative() {
  using namespace dsl;
  const Expr bucket = input<int>("buckets")(clamp(kv - q, -128, 128) + 128);
  const Expr biased = score + input<float>("table", 2)(bucket, head);
  return full().dtype(fp16).head_dim(64).dropout(0.1).score(
      alibi(input<float>("slopes")(head), biased));
}

Variant packed_causal() { return causal().layout(Layout::thd); }
Variant fp8_cache() { return causal().key_dtype(e4m3); }
Variant fp8_causal() { return causal().dtype(e4m3); }

}  // namespace shared

bool on_hopper_kernels() {
  if (!on_gpu() || detail::environment_word("FLASHJIT_KERNELS") == "portable") return false;
  return !detail::cuda::has_gpu() || detail::cuda::find_card(0).major == 9;
}

std::vector<ScalarBinding> window_sides(std::int64_t left, std::int64_t right) {
  return {{"left", left}, {"right", right}};
}

void bind_relative(Problem& problem) {
  const std::int64_t heads = problem.description.heads;
  problem.input("buckets", {257}).generate([](const Extents& at) {
    const Extents starts{1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91};
    const auto bucket = std::ranges::upper_bound(starts, std::abs(at[0] - 128)) - starts.begin();
    return bucket + (at[0] > 128 ? 16 : 0);
  });
  problem.input("table", {32, heads});
  problem.input("slopes", {heads}).generate([](const Extents& at) {
    return std::exp2(-5 - at[0]);
  });
  problem.differentiate("table");
  problem.differentiate("slopes");
}

void bind_documents(Problem& problem, const std::vector<int>& lengths) {
  const std::vector<int> starts = cumulative(lengths);
  const Array& ids = problem.input("ids", {problem.description.batch, problem.description.seq_k});
  ids.generate([&](const Extents& at) {
    return std::ranges::upper_bound(starts, at[1] - 7 * at[0]) - starts.begin();
  });
}

void make_index_probe(Problem& problem) {
  problem.q.fill(0);
  problem.v.generate([&](const Extents& at) { return at[problem.row_axis()]; });
}

std::vector<double> first_column(const Problem& problem) {
  return problem.out.slice(problem.out.host().rank - 1, 0, 1).values();
}

void verify_both_forms(Problem& problem) {
  const check::Reference reference = problem.reference();
  std::map<std::string, std::vector<double>> fused;
  for (const BackwardForm form : {BackwardForm::fused, BackwardForm::split}) {
    INFO(std::string(form == BackwardForm::fused ? "fused" : "split"));
    problem.options().backward_form = form;
    if (form == BackwardForm::fused) problem.forward();
    problem.backward();
    problem.check_results(reference);
    for (const auto& entry : problem.gradients()) {
      if (fused.try_emplace(entry.first, entry.second.values()).second) continue;
      INFO(entry.first);
      CHECK(largest_difference(fused[entry.first], entry.second.values()) <=
            reference.compare(entry.first, entry.second.host()).allowance);
    }
  }
}

void verify_alike(Problem& a, Problem& b) {
  const check::Reference reference = a.reference();
  for (Problem* problem : {&a, &b}) {
    problem->forward();
    if (problem->description.backward) problem->backward();
    problem->check_results(reference);
  }
  check_close(a.results(), b.results(), reference);
}

void verify_alike(Decoding& a, Decoding& b) {
  const check::Reference reference = a.verify();
  b.verify();
  check_close(a.outputs(), b.outputs(), reference);
}

void check_repeatable(Problem& problem, int runs) {
  for (int run = 0; run < runs; ++run) {
    problem.launch(problem.backward_arguments());
    for (const auto& entry : problem.gradients()) {
      REQUIRE_MESSAGE(entry.second.unchanged(), entry.first, " differs in run ", run);
    }
  }
}

}  // namespace flashjit::test
