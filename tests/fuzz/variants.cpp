// The targets whose input describes variants: an expression, a variant's JSON and a manifest.

#include <algorithm>
#include <optional>
#include <stdexcept>

#include <nlohmann/json.hpp>

#include "flashjit/error.hpp"
#include "flashjit/inspect.hpp"
#include "generator/emit/kernel.hpp"
#include "runtime/cpu/codegen/units.hpp"
#include "runtime/manifest/manifest.hpp"
#include "runtime/manifest/model.hpp"
#include "tests/analysis/brute_force.hpp"
#include "tests/fuzz/targets.hpp"

namespace flashjit::fuzz {
namespace {

using namespace detail;

/// What the product wrote it must read again, so there a refusal is a fault.
template <class Read>
auto read_back(const Read& read) {
  try {
    return read();
  } catch (const InvalidArgument& refusal) {
    throw std::logic_error(std::string("what was written is refused: ") + refusal.what());
  }
}

/// For a step that may refuse input which an earlier one has accepted.
template <class Step>
void if_supported(const Step& step) {
  try {
    step();
  } catch (const InvalidArgument& refusal) {
    require_readable(refusal.what());
  }
}

void check_round_trips(const Variant& variant) {
  const Variant from_json = read_back([&] { return Variant::from_json(variant.to_json()); });
  const Variant from_text =
      read_back([&] { return Variant().mask(variant.mask().str()).score(variant.score().str()); });
  for (const Variant& copy : {from_json, from_text}) {
    require(same(copy.mask(), variant.mask()) && same(copy.score(), variant.score()),
            "printed expressions parse back to the same graphs");
  }
  require(from_json.to_json() == variant.to_json(), "a variant's JSON round-trips");
}

void check_verdicts(const Analysis& analysis) {
  // Random tensors of more axes take too long to fill.
  if (std::ranges::any_of(analysis.inputs, [](const Input& x) { return x.rank() > 2; })) return;
  testing::Random random(static_cast<unsigned>(analysis.variant.mask().str().size()));
  const testing::RandomCall call(analysis, random, random.one_in(2));
  const std::string fault = testing::BruteForce(analysis).check(analysis, call, random);
  require(fault.empty(), "the analysis agrees with brute force: " + fault);
}

void emit_for_both_back_ends(const Analysis& analysis) {
  constexpr int kLanes = 8;
  cpu::Assembler assembler;
  cpu::write_variant(assembler, analysis, kLanes);
  KernelSpec kernel{};
  kernel.kind = analysis.derivative ? KernelKind::backward : KernelKind::forward;
  kernel.block_size = analysis.variant.block_size();
  (void)emit_variant(analysis, kernel,
                     /*stages_tile=*/true);
}

void check_derivatives(const Variant& variant) {
  std::vector<std::string> gradients;
  for (const Input& input : variant.inputs()) {
    if (input.dtype() == fp32) gradients.push_back(input.name());
  }
  if_supported([&] { emit_for_both_back_ends(analyse(variant, true, gradients)); });
}

std::optional<Variant> as_mask(std::string_view text) {
  std::optional<Variant> variant;
  if_supported([&] { variant = Variant().mask(text); });
  return variant;
}

void emit_plan(const Request& request, std::string_view arch) {
  if_supported([&] { (void)emit(request.variant, {2, 8, 2, 300, 500}, request.options, arch); });
}

}  // namespace

void expression(std::string_view bytes) {
  const std::optional<Variant> masked = as_mask(bytes);
  const Variant variant = masked ? *masked : Variant().score(bytes);
  check_round_trips(variant);
  const Analysis analysis = read_back([&] { return analyse(variant, false, {}); });
  read_back([&] { emit_for_both_back_ends(analysis); });
  if (masked) {
    check_verdicts(analysis);
  } else {
    check_derivatives(variant);
  }
}

void variant(std::string_view bytes) {
  const Variant read = Variant::from_json(bytes);
  check_round_trips(read);
  emit_plan({read, {}}, "sm_90a");
  emit_plan({read, {.backward = true}}, "sm_90a");
  emit_plan({read, {.forward = false, .decode = true}}, "sm_90a");
}

void manifest(std::string_view bytes) {
  const std::optional<Model> model = read_model(bytes, "m.json", {}, {});
  const Manifest read = model ? model->manifest : read_manifest(bytes, "m.json");
  if (read.requests.empty()) return;
  const Request& last = read.requests.back();
  const Request again = read_back([&] { return read_entry({entry_of(last), "the entry"}); });
  require(entry_text(again) == entry_text(last), "a recorded entry round-trips");
  emit_plan(last, read.architectures.back());
}

}  // namespace flashjit::fuzz
