// Nothing here reads the header's constants (`q`, `kv`): a static initialiser elsewhere may call
// these functions before they are made.

#include "flashjit/dsl.hpp"

#include "generator/expr/node.hpp"
#include "support/fail.hpp"

namespace flashjit::dsl {
namespace {

using detail::fail;
using detail::make;
using detail::Op;

std::optional<std::int64_t> constant_count(const Expr& count) {
  if (detail::node_of(count).op != Op::constant) return std::nullopt;
  return detail::node_of(count).integer;
}

const Expr& require_count(const Expr& count, std::string_view what) {
  if (count.type() != ValueType::integer) {
    fail("{} is {}; expected an integer", what, detail::type_phrase(count.type()));
  }
  return count;
}

/// Keeps a constant such as INT64_MAX, meant as "no limit", from wrapping in a sum.
Expr window_side(const Expr& side, std::string_view what) {
  constexpr std::int64_t kBeyondAnyLength = std::int64_t{1} << 30;
  return constant_count(require_count(side, what)) > kBeyondAnyLength ? Expr(-1) : side;
}

Expr at_least_float(const Expr& x) { return detail::is_real(x.type()) ? x : to_float(x); }

Expr key() { return symbol(Symbol::kv); }

/// Where the query stands among the keys.
Expr position() { return symbol(Symbol::q) + symbol(Symbol::kv_len) - symbol(Symbol::q_len); }

Expr id_at(const Input& ids, const Expr& start, const Expr& index) {
  if (ids.rank() > 2) {
    fail("same_document: the input '{}' has rank {}; expected [token] or [batch, position]",
         ids.name(), ids.rank());
  }
  return ids.rank() == 1 ? ids(start + index) : ids(symbol(Symbol::batch), index);
}

}  // namespace

Expr symbol(Symbol name) {
  if (name > Symbol::kv_start) fail("no symbol has the number {}", static_cast<int>(name));
  return detail::variable(static_cast<detail::Variable>(name));
}

Expr where(const Expr& condition, const Expr& then, const Expr& otherwise) {
  return make(Op::select, {condition, then, otherwise});
}
Expr min(const Expr& a, const Expr& b) { return make(Op::min, {a, b}); }
Expr max(const Expr& a, const Expr& b) { return make(Op::max, {a, b}); }
Expr clamp(const Expr& x, const Expr& low, const Expr& high) { return min(max(x, low), high); }
Expr abs(const Expr& x) { return make(Op::abs, {x}); }
Expr floor_div(const Expr& a, const Expr& b) { return make(Op::floor_divide, {a, b}); }
Expr floor(const Expr& x) { return make(Op::floor, {x}); }
Expr ceil(const Expr& x) { return make(Op::ceil, {x}); }
Expr pow(const Expr& base, const Expr& exponent) { return make(Op::pow, {base, exponent}); }
Expr exp(const Expr& x) { return make(Op::exp, {x}); }
Expr exp2(const Expr& x) { return make(Op::exp2, {x}); }
Expr expm1(const Expr& x) { return make(Op::expm1, {x}); }
Expr log(const Expr& x) { return make(Op::log, {x}); }
Expr log2(const Expr& x) { return make(Op::log2, {x}); }
Expr log10(const Expr& x) { return make(Op::log10, {x}); }
Expr log1p(const Expr& x) { return make(Op::log1p, {x}); }
Expr sqrt(const Expr& x) { return make(Op::sqrt, {x}); }
Expr hypot(const Expr& a, const Expr& b) { return make(Op::hypot, {a, b}); }
Expr sinh(const Expr& x) { return make(Op::sinh, {x}); }
Expr cosh(const Expr& x) { return make(Op::cosh, {x}); }
Expr tanh(const Expr& x) { return make(Op::tanh, {x}); }
Expr sin(const Expr& x) { return make(Op::sin, {x}); }
Expr cos(const Expr& x) { return make(Op::cos, {x}); }
Expr erf(const Expr& x) { return make(Op::erf, {x}); }
Expr erfc(const Expr& x) { return make(Op::erfc, {x}); }
Expr to_int(const Expr& x) { return detail::convert(x, ValueType::integer); }
Expr to_float(const Expr& x) { return detail::convert(x, ValueType::real); }
Expr to_double(const Expr& x) { return detail::promote(x, ValueType::real64); }
Expr to_double(double x) { return detail::real64_constant(x); }
Expr round_bf16(const Expr& x) { return make(Op::round_bf16, {x}); }
Expr round_fp16(const Expr& x) { return make(Op::round_fp16, {x}); }

Expr sigmoid(const Expr& x) {
  // The exponential never overflows, so the derivative is finite too. `abs` would lose it at 0.
  const Expr value = at_least_float(x);
  const Expr small = exp(where(value < 0, value, -value));
  return where(value < 0, small, 1) / (1 + small);
}

Expr causal() { return key() <= position(); }

Expr causal_top_left() { return key() <= symbol(Symbol::q); }

Expr window(const Expr& left, const Expr& right) {
  const Expr before = window_side(left, "window: the left side");
  const Expr after = window_side(right, "window: the right side");
  return (before < 0 || key() >= position() - before) && (after < 0 || key() <= position() + after);
}

Expr sink_tokens(const Expr& count) {
  return key() < require_count(count, "sink_tokens: the count");
}

Expr chunks(const Expr& size) {
  const std::int64_t known = constant_count(require_count(size, "chunks: the size")).value_or(1);
  if (known < 1) fail("chunks: the size is {}; expected at least 1", known);
  return floor_div(key(), size) == floor_div(position(), size);
}

Expr prefix(const Expr& length) {
  return key() < require_count(length, "prefix: the length") || causal();
}

Expr same_document(const Input& ids) {
  return id_at(ids, symbol(Symbol::kv_start), position()) ==
         id_at(ids, symbol(Symbol::kv_start), key());
}

Expr same_document(const Input& q_ids, const Input& kv_ids) {
  return id_at(q_ids, symbol(Symbol::q_start), symbol(Symbol::q)) ==
         id_at(kv_ids, symbol(Symbol::kv_start), key());
}

Expr key_padding(const Input& lengths) {
  return key() < require_count(lengths(symbol(Symbol::batch)), "key_padding: a length");
}

Expr softcap(const Expr& cap, const Expr& base) {
  const Expr limit = at_least_float(cap);
  if (detail::node_of(limit).op == Op::constant &&
      !(detail::node_of(limit).real > 0 && detail::node_of(limit).real < inf)) {
    fail("softcap: the cap is {}; expected a finite number above 0", detail::node_of(limit).real);
  }
  return limit * tanh(base / limit);
}

Expr alibi(const Expr& slope, const Expr& base) { return base - slope * abs(position() - key()); }

Expr add_bias(const Input& bias, const Expr& base) {
  if (bias.dtype() == DType::boolean) {
    fail("add_bias: the input '{}' holds truth values; use it as a mask", bias.name());
  }
  const std::array axes{symbol(Symbol::batch), symbol(Symbol::head), symbol(Symbol::q), key()};
  return base + bias.at(std::span(axes).last(static_cast<std::size_t>(bias.rank())));
}

}  // namespace flashjit::dsl
