// Random types, head sizes, passes and kernel configurations.
#include "tests/differential/subject.hpp"

#include <algorithm>
#include <array>

#include <fmt/ranges.h>

#include "flashjit/error.hpp"
#include "runtime/tuning/candidates.hpp"
#include "tests/support/device.hpp"

namespace flashjit::test::differential {
namespace {

int random_head_dim(int unit, Random& random) {
  if (random.one_in(2)) return random.pick({64, 64, 128, 128, 128, 192, 256});
  return unit * random.between(1, random.pick({128, 256}) / unit);
}

Variant with_random_types(const PlanOptions& passes, Random& random) {
  const DType wide = random.pick({bf16, fp16});
  const DType narrow = random.pick({e4m3, e4m3, e5m2});
  const int kind = random.between(0, 11);
  Variant variant = Variant().dtype(kind == 11 ? fp32 : wide);
  const bool fp8 = !passes.backward && kind < (passes.decode ? 4 : 8);
  if (fp8 && kind % 3 == 0) variant = variant.dtype(narrow);
  if (fp8 && kind % 3 != 0) {
    variant = passes.decode ? variant.key_dtype(narrow) : variant.dtype(narrow);
    if (!passes.decode && kind % 3 == 1) variant = variant.value_dtype(wide);
  }
  const int unit = fp8 ? 16 : 8;
  variant = variant.head_dim(random_head_dim(unit, random));
  if (passes.decode && !fp8 && random.one_in(5)) {
    const int keys = random.pick({576, 576, 448, 192, 72});
    const int values = keys > 256 ? random.pick({keys - 64, 256}) : keys - 64;
    return variant.values_in_keys(true).head_dim(keys).value_head_dim(values);
  }
  return random.one_in(5) ? variant.value_head_dim(random_head_dim(unit, random)) : variant;
}

/// It has its own draws, so that the other variants stay those that their seeds are known for.
Variant with_random_sparsity(Variant variant, const PlanOptions& passes, unsigned seed) {
  Random random(~seed);
  if (random.one_in(5)) variant = with_costly_mask(variant, random);
  if (passes.decode || !random.one_in(3)) return variant;
  const int q_block = random.pick({64, 64, 128, 128, 192, 256});
  const int kv_block = random.one_in(3) ? random.pick({64, 128, 320}) : q_block;
  return variant.block_size(q_block, kv_block).full_blocks(random.one_in(3));
}

/// With draws of its own, for the same reason.
Variant with_random_extras(Variant variant, unsigned seed) {
  Random random(seed ^ 0x5c04e5U);
  if (random.one_in(3)) variant = with_placed_read(variant, random);
  return variant.max_score(random.one_in(4));
}

/// Heads wider than 256, V inside K outside decoding, and lists for single queries.
Variant with_random_wide_forms(Variant variant, const PlanOptions& passes, unsigned seed) {
  Random random(seed ^ 0x71de5U);
  const bool is_fp8 = size_of(variant.key_dtype()) == 1;
  if (random.one_in(6) && !variant.values_in_keys() && variant.dtype() != fp32) {
    const auto [keys, values] = random.pick({std::pair{512, 512},
                                             {512, 512},
                                             {576, 512},
                                             {384, 384},
                                             {320, 256},
                                             {272, 64},
                                             {128, 512},
                                             {192, 128}});
    variant = variant.head_dim(keys).value_head_dim(is_fp8 && values == 384 ? 512 : values);
    variant = variant.values_in_keys(random.one_in(2) && !is_fp8 && values <= keys);
  }
  if (!random.one_in(passes.decode ? 4 : 6)) return variant;
  return variant.block_size(1, random.pick({1, 1, 1, 2, 16, 64, 128})).full_blocks(false);
}

/// A walk through the settings that the tuner knows, from the default of a short or long problem.
PlanOptions on_gpu_configured(const Variant& variant, PlanOptions options, Random& random) {
  const int keys = random.pick({512, 4096, 32768});
  const int queries = options.decode ? random.pick({1, 64}) : keys;
  const int heads = variant.block_size().q == 1 && random.one_in(2) ? 128 : 8;
  const detail::Space space(variant, {1, heads, 2, queries, keys}, gpu_architecture());
  const int steps = random.pick({0, 0, 1, 2, 4, 8});
  try {
    options = space.pinned(options);
  } catch (const InvalidArgument&) {
    if (options.backward_form != BackwardForm::fused || !options.deterministic) throw;
    options.backward_form = BackwardForm::split;
    options = space.pinned(options);
  }
  for (int step = 0; step < steps; ++step) {
    std::vector<PlanOptions> choices = space.neighbours(options);
    std::erase_if(choices, [&](const PlanOptions& x) { return x.config == options.config; });
    if (choices.empty()) break;
    options = choices[random.between(0, static_cast<int>(choices.size()) - 1)];
  }
  return options;
}

}  // namespace

std::string Subject::str() const {
  std::vector<std::string> gradients;
  for (const InputGradient& gradient : options.input_gradients) gradients.push_back(gradient.name);
  std::string json = variant.to_json();
  std::erase(json, '\n');
  json.erase(std::ranges::unique(json, [](char a, char b) { return a == ' ' && b == ' '; }).begin(),
             json.end());
  constexpr std::array kForms{"automatic", "fused", "split"};
  return fmt::format(
      "variant {}\n  backward form {}, deterministic {}, gradients {}, batch-invariant {}, "
      "portable {}\n  config {}",
      json, kForms.at(static_cast<std::size_t>(options.backward_form)), options.deterministic,
      gradients, options.batch_invariant, options.kernels == Kernels::portable, options.config);
}

Subject random_subject(unsigned seed) {
  Random random(seed);
  PlanOptions options;
  const int pass = random.between(0, 9);
  options.backward = pass < 5;
  options.decode = pass >= 7;
  options.forward = !options.decode;

  Variant variant = with_random_types(options, random);
  variant = variant.layout(random.pick({Layout::bshd, Layout::bhsd, Layout::thd}));
  variant = variant.sinks(random.one_in(4));
  variant = variant.softmax(random.one_in(6) ? Softmax::exp : Softmax::exp2);
  if (options.forward && size_of(variant.dtype()) > 1 && random.one_in(6)) {
    variant = variant.dropout(random.pick({0.1, 0.5}));
  }
  variant = with_random_sparsity(with_random_expressions(variant, random), options, seed);
  variant = with_random_wide_forms(with_random_extras(variant, seed), options, seed);

  options.batch_invariant = options.decode && random.one_in(5);
  if (options.backward) {
    options.deterministic = random.one_in(3);
    options.backward_form =
        random.pick({BackwardForm::automatic, BackwardForm::fused, BackwardForm::split});
    for (const std::string& name : smooth_inputs(variant)) {
      if (random.one_in(2)) options.input_gradients.push_back({name});
    }
  }
  if (on_gpu()) {
    if (random.one_in(3)) options.kernels = Kernels::portable;
    return {variant, on_gpu_configured(variant, options, random)};
  }
  if (random.one_in(2)) options.config["lanes"] = random.pick({4, 8, 16});
  return {variant, options};
}

std::vector<Subject> tour() {
  using enum BackwardForm;
  const Variant causal = Variant().mask("causal");
  const Variant busy = causal.head_dim(64)
                           .layout(Layout::thd)
                           .sinks(true)
                           .dropout(0.1)
                           .mask("causal && same_document(ids)")
                           .score("alibi(slopes[head])");
  const PlanOptions decode{.forward = false, .decode = true};
  std::vector<Subject> each{
      {causal, {.backward = true, .backward_form = fused}},
      {causal.head_dim(72).mask("true"),
       {.backward = true, .backward_form = fused, .deterministic = true}},
      {causal.head_dim(256), {.backward = true, .backward_form = split}},
      {busy, {.backward = true, .deterministic = true, .input_gradients = {{"slopes"}}}},
      {causal.dtype(e4m3)},
      {causal.mask("causal && same_document(ids)"), {.backward = true}},
      {busy.block_size(128, 64).full_blocks(true), {.backward = true}},
      {causal.head_dim(512), {.backward = true}},
      {causal.values_in_keys(true).block_size(1, 1), {.backward = true}},
      {causal.block_size(1, 128), {.backward = true}},
      {causal, decode},
      {causal.key_dtype(e4m3).layout(Layout::thd), decode},
      {causal.values_in_keys(true).head_dim(576).value_head_dim(512), decode}};
  for (Subject subject : on_gpu() ? each : std::vector<Subject>()) {
    subject.options.kernels = Kernels::portable;
    each.push_back(subject);
  }
  each.push_back({causal.dtype(fp32).head_dim(64), {.backward = true}});
  return each;
}

}  // namespace flashjit::test::differential
