#include "tests/analysis/cases.hpp"

#include <numeric>

#include <fmt/core.h>

#include "flashjit/dsl.hpp"
#include "generator/emit/expression.hpp"
#include "generator/expr/operations.hpp"
#include "tests/analysis/random.hpp"

namespace flashjit::testing {
namespace {

using namespace dsl;
using fmt::format;

EmitCase make_case(const Variant& variant, const std::vector<std::string>& gradients = {}) {
  detail::Analysis analysis = detail::analyse(variant, true, gradients);
  const detail::TileAnalysis& tiles = analysis.tiles;
  const detail::Band& band = tiles.band;
  std::vector roots{variant.mask(),
                    band.q_min,
                    band.q_max,
                    band.kv_min,
                    band.kv_max,
                    band.diagonal_min,
                    band.diagonal_max,
                    tiles.maybe_visible,
                    tiles.all_visible,
                    variant.score(),
                    analysis.derivative->by_score};
  for (const detail::LoadDerivative& term : analysis.derivative->by_loads) {
    roots.push_back(term.factor);
  }
  return {std::move(analysis), detail::topological_order(roots)};
}

Expr sum_of(const std::vector<Expr>& terms) {
  return std::accumulate(terms.begin(), terms.end(), Expr(0));
}

std::string_view member(const Expr& expr) {
  return detail::is_real(expr.type()) ? "real" : "integer";
}

std::string case_body(const EmitCase& test) {
  std::string text =
      "const auto [batch, head, q_len, kv_len, q_start, kv_start, q, kv, score, q_first, q_last,\n"
      "            kv_first, kv_last, summaries] = probe;\n"
      "const Context at{bindings, batch, head, q_len, kv_len, q_start, kv_start};\n";
  const auto& summaries = test.analysis.tiles.summaries;
  for (std::size_t i = 0; i < summaries.size(); ++i) {
    text += format(
        "const Bounds<{0}> summary_{1}{{({0})summaries[{2}].{4}, ({0})summaries[{3}].{4}}};\n",
        detail::holding_type(summaries[i].value), i, 2 * i, 2 * i + 1, member(summaries[i].value));
  }
  const detail::Statements statements = detail::emit_statements(test.analysis, test.nodes);
  text += statements.text;
  std::size_t place = 0;
  for (; place < test.nodes.size(); ++place) {
    text += format("results[{}].{} = {};\n", place, member(test.nodes[place]),
                   statements.values[place]);
  }
  for (const detail::LoadDerivative& term : test.analysis.derivative->by_loads) {
    const auto indices =
        detail::emit_statements(test.analysis, detail::node_of(term.load).operands);
    text += format("{{\n{}results[{}].integer = {};\n}}\n", indices.text, place++,
                   detail::emit_gradient_offset(test.analysis, term.load, indices.values));
  }
  return text;
}

}  // namespace

std::vector<Expr> every_operation_on(const Expr& a, const Expr& b) {
  using detail::Typing;
  std::vector<Expr> results;
  for (const detail::Operation& entry : detail::operations()) {
    const bool on_bits = entry.typing == Typing::bitwise || entry.typing == Typing::shift;
    if (entry.typing == Typing::given || (on_bits && detail::is_real(a.type()))) continue;
    std::vector operands{a, b};
    if (entry.typing == Typing::select) operands.insert(operands.begin(), a < b);
    operands.resize(entry.arity, b);
    results.push_back(detail::make(entry.op, operands));
  }
  return results;
}

std::vector<EmitCase> emit_cases() {
  const Input bias = input("bias", bf16, 4);
  const Input table = input<float>("table", 2);
  const Expr bucket = to_int(log(max(abs(q - kv), 1) / 8) / log(16.0) * 8);
  const Expr size = abs(score) + 1.5;
  std::vector<EmitCase> cases{
      make_case(Variant{}.score(softcap(30)).mask(causal() && same_document(input<int>("ids")))),
      make_case(Variant{}.score(softcap(abs(scalar<float>("cap")) + 1)).mask(chunks(12))),
      make_case(Variant{}.score(alibi(input<float>("slopes")(head))), {"slopes"}),
      make_case(Variant{}.score(add_bias(bias)), {"bias"}),
      make_case(Variant{}.score(score * table(head, kv - q) + table(-1, bucket)), {"table"}),
      make_case(Variant{}.score(sigmoid(score) + log(size) + log2(size) / sqrt(size))),
      make_case(Variant{}.score(pow(size, 1.5) * exp2(-size) + sin(score) * erf(cos(score)))),
      make_case(Variant{}.score(clamp(score, -1, 2) + score % 0.7 + ceil(score) / 1e-39)),
      make_case(Variant{}.score(sum_of(every_operation_on(abs(score) + 0.5, 0.75)))),
      make_case(
          Variant{}.score(sum_of(every_operation_on(abs(to_double(score)) + 0.5, to_double(0.7))))),
      make_case(Variant{}.mask(sum_of(every_operation_on((q & 7) + 1, (kv & 3) + 1)) > 99)),
      make_case(Variant{}.mask(input<bool>("blocks", 4)(head, q & 3, q - kv, kv * 9)))};
  for (unsigned seed = 0; seed < 240; ++seed) {
    cases.push_back(make_case(Variant{}.mask(random_mask(seed))));
  }
  return cases;
}

std::string emit_case_functions(const std::vector<EmitCase>& cases, std::size_t count) {
  std::string text =
      "#include \"probe.cuh\"\n"
      "namespace fj { constexpr int kNumInputs = kMaxInputs; }\n"
      "#include \"common/expression.cuh\"\n";
  for (std::size_t i = 0; i < count; ++i) {
    text += format(
        "namespace fj {{\nFJ_DEVICE void case_{}(const Bindings& bindings, const Probe& probe, "
        "ProbeValue* results) {{\n{}}}\n}}\n",
        i, case_body(cases[i]));
  }
  return text;
}

}  // namespace flashjit::testing
