#include <algorithm>
#include <array>
#include <cmath>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include <doctest/doctest.h>
#include <fmt/core.h>

#include "flashjit/dsl.hpp"
#include "generator/emit/expression.hpp"
#include "generator/expr/operations.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "tests/analysis/cases.hpp"
#include "tests/analysis/emitted/probe.cuh"
#include "tests/analysis/random.hpp"

namespace flashjit::testing {
namespace {

using detail::Environment;
using detail::Op;
using detail::Value;

/// The summaries of a box that holds just the environment's own pair and one other.
std::vector<detail::ValueBounds> sample_summaries(const detail::Analysis& analysis,
                                                  Environment at) {
  std::vector<detail::ValueBounds> all;
  const Environment corner{at.bindings, at.sequence, at.box.q_first, at.box.kv_first};
  for (const detail::Summary& summary : analysis.tiles.summaries) {
    detail::Interpreter interpreter(analysis, {&summary.value, 1});
    all.push_back(detail::ValueBounds::of(interpreter.run(at)[0]));
    all.back().include(interpreter.run(corner)[0]);
  }
  return all;
}

std::vector<fj::ProbeValue> run_emitted(int number, const EmitCase& test, const Environment& at) {
  std::vector<fj::ProbeValue> summaries;
  for (const auto& [min, max] : at.summaries) {
    summaries.insert(summaries.end(), {{min.integer, min.real}, {max.integer, max.real}});
  }
  const detail::Sequence& s = at.sequence;
  const detail::Box& box = at.box;
  std::vector<fj::ProbeValue> results(test.nodes.size() +
                                      test.analysis.derivative->by_loads.size());
  fj::run_case(number, *at.bindings,
               {s.batch, s.head, s.q_len, s.kv_len, s.q_start, s.kv_start, at.q, at.kv, at.score,
                box.q_first, box.q_last, box.kv_first, box.kv_last, summaries.data()},
               results.data());
  return results;
}

bool close(double a, double b, double relative, double absolute) {
  return a == b || (std::isnan(a) && std::isnan(b)) ||
         std::abs(a - b) <= relative * std::abs(b) + absolute;
}

/// The first node whose emitted code is wrong, if any.
std::string first_difference(const EmitCase& test, std::span<const fj::ProbeValue> emitted,
                             std::span<const Value> expected) {
  const bool fast = test.analysis.has_score_function();
  for (std::size_t i = 0; i < test.nodes.size(); ++i) {
    const double a = emitted[i].real;
    const double b = expected[i].real;
    const Op op = detail::node_of(test.nodes[i]).op;
    // Nothing can be compared downstream of a last bit, or a zero's sign, that is left open.
    if (detail::is_transcendental(op) && test.nodes[i].type() == ValueType::real && !fast &&
        a != b && !std::isnan(a) && close(a, b, 3e-7F, 0x1p-149)) {
      break;
    }
    if ((op == Op::min || op == Op::max) && a == b && std::signbit(a) != std::signbit(b)) break;
    const float tolerance = fast ? 1e-5F : 0;
    if (emitted[i].integer != expected[i].integer || !close(a, b, tolerance, tolerance)) {
      return fmt::format("{} is ({}, {}), not ({}, {})", test.nodes[i].str(), emitted[i].integer, a,
                         expected[i].integer, b);
    }
  }
  return "";
}

/// RandomCall's tensors are contiguous, so an element's number is also its offset.
std::int64_t element_offset(const detail::Analysis& analysis, const detail::LoadDerivative& term,
                            const Environment& at) {
  const fj::InputView& input = at.bindings->inputs[term.input];
  detail::Interpreter interpreter(analysis, detail::node_of(term.load).operands);
  std::int64_t offset = 0;
  int axis = 0;
  for (const Value& index : interpreter.run(at)) {
    const int size = input.sizes[axis];
    const std::int64_t place = index.integer < 0 ? index.integer + size : index.integer;
    offset += std::clamp<std::int64_t>(place, 0, size - 1) * input.strides[axis++];
  }
  return offset;
}

TEST_CASE("emitted code computes what the interpreter does, node by node") {
  int number = 0;
  for (const EmitCase& test : emit_cases()) {
    detail::Interpreter interpreter(test.analysis, test.nodes);
    Random random(number);
    for (int round = 0; round < 24; ++round) {
      const RandomCall call(test.analysis, random, !test.analysis.has_score_function());
      const detail::Box box = random_box(random);
      const float score = static_cast<float>(random.between(-500, 500)) / 97;
      Environment at{&call.bindings, call.sequence, box.q_last, box.kv_last, score, box};
      const auto summaries = sample_summaries(test.analysis, at);
      at.summaries = summaries;
      const auto emitted = run_emitted(number, test, at);
      REQUIRE_MESSAGE(first_difference(test, emitted, interpreter.run(at)) == "", "case ", number);
      std::size_t place = test.nodes.size();
      for (const detail::LoadDerivative& term : test.analysis.derivative->by_loads) {
        CHECK(emitted[place++].integer == element_offset(test.analysis, term, at));
      }
    }
    ++number;
  }
}

TEST_CASE("NVRTC compiles emitted code") {
  constexpr std::size_t kCount = 48;
  KernelSource unit;
  unit.name = "expressions";
  unit.source = emit_case_functions(emit_cases(), kCount);
  unit.source +=
      "FJ_KERNEL(32) expressions(FJ_PARAMETER fj::Bindings bindings, fj::Probe probe, "
      "fj::ProbeValue* results, int number) {\n";
  for (std::size_t i = 0; i < kCount; ++i) {
    unit.source += fmt::format("if (number == {0}) fj::case_{0}(bindings, probe, results);\n", i);
  }
  unit.source += "}\n";
  unit.headers = {
#include "embedded_templates.inc"
  };
  std::ifstream probe(FLASHJIT_PROBE_HEADER);
  unit.headers["probe.cuh"].assign(std::istreambuf_iterator<char>(probe), {});
  CHECK_FALSE(detail::nvrtc::compile(unit, "sm_90a").binary.empty());
}

std::string text_of(const Variant& variant, const Expr& root) {
  return detail::emit_statements(detail::analyse(variant, false, {}), {&root, 1}).text;
}

std::string score_text(const Expr& function) {
  return text_of(Variant{}.score(function), function);
}

std::string mask_text(const Expr& mask) { return text_of(Variant{}.mask(mask), mask); }

TEST_CASE("score functions use the fast forms and 32-bit integers") {
  using namespace dsl;
  CHECK(score_text(30 * tanh(score / 30)) ==
        "const float t0 = exact_multiply(score, 0.033333335f);\n"
        "const float t1 = fast_tanh(t0);\n"
        "const float t2 = exact_multiply(30.0f, t1);\n");
  CHECK(score_text(score / scalar<float>("t")).find("(score, fast_divide(1.0f") !=
        std::string::npos);
  const std::string text = score_text(alibi(input<float>("slopes")(head)));
  CHECK(text.find("i64") == std::string::npos);
  CHECK(text.find("fabsf(float(") != std::string::npos);
  CHECK(text.find("u32(at.head)") != std::string::npos);
  CHECK(mask_text(chunks(scalar<int>("size")) && q % 7 < 3).find("i64") == std::string::npos);
}

TEST_CASE("reals that decide something are exactly rounded") {
  using namespace dsl;
  const Expr scaled = q / 3 + 0.1;
  for (const std::string& text : {mask_text(scaled < kv), score_text(score + floor(scaled)),
                                  score_text(score + input<float>("table")(to_int(scaled)))}) {
    CHECK(text.find("exact_divide") != std::string::npos);
    CHECK(text.find("exact_add") != std::string::npos);
  }
  CHECK(score_text(score + scaled).find("exact_divide") == std::string::npos);

  const Variant variant = Variant{}.mask(input<float>("x")(q) * 3 < kv);
  const Expr summary = detail::analyse(variant, false, {}).tiles.summaries.at(0).value;
  CHECK(text_of(variant, summary).find("exact_multiply") != std::string::npos);
}

TEST_CASE("a score function is rounded alike with and without its derivative") {
  using namespace dsl;
  const Expr gain = input<float>("gain")(head);
  // The derivative by the gain compares the quotient with 0, and uses the products again.
  const Expr function = score * gain + abs(exp(gain) / (q + 1)) * tanh(score);
  const auto analysis =
      detail::analyse(Variant{}.score(function), true, std::array<std::string, 1>{"gain"});
  const detail::Derivative& derivative = analysis.derivative.value();
  const std::array roots{function, derivative.by_score, derivative.by_loads.at(0).factor};
  const std::string alone = score_text(function);
  CHECK(detail::emit_statements(analysis, roots).text.starts_with(alone));
  // The compiler is left no product to fuse.
  CHECK(alone.find("fmaf(") != std::string::npos);
  CHECK(alone.find("score *") == std::string::npos);
}

TEST_CASE("the names of inputs and scalars never reach the emitted text") {
  const auto text = [](const std::string& tensor, const std::string& number) {
    using namespace dsl;
    const Input table = input<float>(tensor);
    const Expr value = table(q - kv) + table(q) * scalar<int>(number);
    const auto analysis =
        detail::analyse(Variant{}.mask(value > 0).score(score + value), false, {});
    const std::array roots{analysis.variant.score(), analysis.tiles.maybe_visible};
    const std::array<std::string, 1> index{"q"};
    return detail::emit_statements(analysis, roots).text +
           detail::emit_gradient_offset(analysis, table(q), index);
  };
  const std::string plain = text("alpha", "beta");
  CHECK(plain.find("alpha") == std::string::npos);
  CHECK(plain.find("beta") == std::string::npos);
  CHECK(text("asm", "t0") == plain);
  CHECK(text("at", "summary_0") == plain);
  CHECK(text("threadIdx", "__global__") == plain);
}

}  // namespace
}  // namespace flashjit::testing
