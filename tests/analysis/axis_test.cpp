#include <array>
#include <bit>
#include <cmath>
#include <map>
#include <string>
#include <utility>

#include <doctest/doctest.h>

#include "generator/analysis/ranges.hpp"
#include "tests/analysis/random.hpp"

namespace flashjit::testing {
namespace {

using namespace detail;

/// Of the expression inside any conversion to a float.
Axis axis_of(const std::string& text) {
  Expr expr = Variant{}.score("input wide: int64; scalar n: int; " + text).score();
  if (node_of(expr).op == Op::convert) expr = node_of(expr).operands[0];
  return Axes({&expr, 1})(expr);
}

/// What two pairs must share for a value with this axis to be the same at both.
std::pair<int, int> place_on(Axis axis, int q, int kv) {
  if (axis == Axis::diagonal) return {kv - q, 0};
  return {along_q(axis) ? q : 0, along_kv(axis) ? kv : 0};
}

std::pair<std::int64_t, std::uint64_t> bits_of(const Value& value) {
  return {value.integer, std::isnan(value.real) ? 1 : std::bit_cast<std::uint64_t>(value.real)};
}

TEST_CASE("each usual read and term has its narrowest axis") {
  const std::map<Axis, std::vector<std::string>> cases{
      {Axis::none, {"1.5", "slopes[head] * n", "kv_len - q_len", "lengths[batch]"}},
      {Axis::query, {"gates[head, q + q_start]", "q // 16", "exp(gates[q])"}},
      {Axis::key, {"gates[kv]", "kv < lengths[batch]", "ids[ids[kv]]"}},
      {Axis::diagonal,
       {"kv - q", "causal", "window(n, 0)", "q == kv", "q + wide[0] != kv", "-q + n + kv",
        "table[head, clamp(kv - q, -128, 128) + 128]", "2 * q - kv * 2", "max(q, kv) - min(q, kv)",
        "slopes[head] * abs(q + kv_len - q_len - kv)", "table[int(log(abs(q - kv) + 1) * 4)]",
        "where(head < 2, q, kv + 1) - kv", "table[q + wide[0] - kv]", "(q - kv) % 7"}},
      {Axis::pair,
       {"score", "score * 0.5 + (kv - q)", "bias[q, kv]", "q + kv", "2 * q - kv", "n * q - n * kv",
        "q // 8 - kv // 8", "gates[q] - gates[kv]", "where(q < 9, q, kv) - kv", "min(q, 9) - kv",
        // These round, or wrap, at some places of a diagonal and not at others.
        "float(q) - float(kv)", "q + wide[0] < kv", "max(q + wide[0], kv) - kv"}}};
  for (const auto& entry : cases) {
    for (const std::string& text : entry.second) {
      CAPTURE(text);
      CHECK(axis_of(text) == entry.first);
    }
  }
}

TEST_CASE("every node of a random mask varies only along its axis") {
  // Both ends of the positions, so that diagonals are followed far enough to round and to wrap.
  constexpr int kFar = fj::kMaxLength - 8;
  constexpr std::array kPositions{0, 1, 2, 7, kFar, kFar + 1, kFar + 2, kFar + 7};
  std::map<Axis, int> counts;
  for (unsigned seed = 0; seed < 300; ++seed) {
    const Expr mask = random_mask(seed);
    const Analysis analysis = analyse(Variant{}.mask(mask), false, {});
    const std::vector<Expr> nodes = topological_order({&mask, 1});
    const Axes axes({&mask, 1});
    Interpreter interpreter(analysis, nodes);
    Random random(seed);
    const RandomCall call(analysis, random, seed % 2 == 1);
    std::vector<std::map<std::pair<int, int>, Value>> seen(nodes.size());
    std::string wrong;
    for (const int q : kPositions) {
      for (const int kv : kPositions) {
        const auto values = interpreter.run({&call.bindings, call.sequence, q, kv});
        for (std::size_t i = 0; i < nodes.size(); ++i) {
          const auto first = seen[i].emplace(place_on(axes(nodes[i]), q, kv), values[i]).first;
          if (bits_of(first->second) != bits_of(values[i])) wrong = nodes[i].str();
        }
      }
    }
    for (const Expr& node : nodes) {
      if (is_uniform(node) != (axes(node) == Axis::none)) wrong = node.str();
      ++counts[axes(node)];
    }
    REQUIRE_MESSAGE(wrong.empty(), "seed ", seed, ": ", wrong);
  }
  // Calling everything a pair would be sound too.
  for (const Axis axis : {Axis::none, Axis::query, Axis::key, Axis::diagonal}) {
    CHECK(counts[axis] > 100);
  }
}

}  // namespace
}  // namespace flashjit::testing
