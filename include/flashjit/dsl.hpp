#pragma once

#include <concepts>
#include <cstdint>
#include <limits>
#include <string>
#include <type_traits>
#include <utility>

#include "flashjit/expr.hpp"

/// The words of the expression language; docs/language.md gives their exact meaning.
namespace flashjit::dsl {

/// The names that every expression can use.
enum class Symbol : std::uint8_t { score, batch, head, q, kv, q_len, kv_len, q_start, kv_start };
FLASHJIT_API Expr symbol(Symbol name);

inline const Expr score = symbol(Symbol::score);
inline const Expr batch = symbol(Symbol::batch);
inline const Expr head = symbol(Symbol::head);
inline const Expr q = symbol(Symbol::q);
inline const Expr kv = symbol(Symbol::kv);
inline const Expr q_len = symbol(Symbol::q_len);
inline const Expr kv_len = symbol(Symbol::kv_len);
inline const Expr q_start = symbol(Symbol::q_start);
inline const Expr kv_start = symbol(Symbol::kv_start);

inline constexpr float inf = std::numeric_limits<float>::infinity();

// Inputs and scalars.

inline Input input(std::string name, DType dtype, int rank = 1) {
  return {std::move(name), dtype, rank};
}

/// An input whose elements are `T`. For fp16 and bf16, name the DType.
template <class T>
  requires std::signed_integral<T> || std::same_as<T, bool> || std::same_as<T, std::uint8_t> ||
           std::same_as<T, float> || std::same_as<T, double>
Input input(std::string name, int rank = 1) {
  constexpr DType kSigned = sizeof(T) == 1   ? DType::int8
                            : sizeof(T) == 2 ? DType::int16
                            : sizeof(T) == 4 ? DType::int32
                                             : DType::int64;
  constexpr DType kType = std::same_as<T, bool>           ? DType::boolean
                          : std::same_as<T, std::uint8_t> ? DType::uint8
                          : std::same_as<T, float>        ? DType::fp32
                          : std::same_as<T, double>       ? DType::fp64
                                                          : kSigned;
  return {std::move(name), kType, rank};
}

/// A run-time scalar that every call must bind.
template <class T>
  requires std::signed_integral<T> || std::floating_point<T>
Scalar scalar(const std::string& name) {
  return {name, std::integral<T> ? ValueType::integer : ValueType::real};
}

/// A run-time scalar that is `fallback` in the calls that do not bind it.
template <class T>
  requires std::signed_integral<T> || std::floating_point<T>
Scalar scalar(const std::string& name, T fallback) {
  using Wide = std::conditional_t<std::integral<T>, std::int64_t, double>;
  return {name, std::integral<T> ? ValueType::integer : ValueType::real, Wide{fallback}};
}

// Functions.

/// Both arms are evaluated.
FLASHJIT_API Expr where(const Expr& condition, const Expr& then, const Expr& otherwise);
FLASHJIT_API Expr min(const Expr& a, const Expr& b);
FLASHJIT_API Expr max(const Expr& a, const Expr& b);
FLASHJIT_API Expr clamp(const Expr& x, const Expr& low, const Expr& high);
FLASHJIT_API Expr abs(const Expr& x);
FLASHJIT_API Expr floor_div(const Expr& a, const Expr& b);
FLASHJIT_API Expr floor(const Expr& x);
FLASHJIT_API Expr ceil(const Expr& x);
FLASHJIT_API Expr pow(const Expr& base, const Expr& exponent);
FLASHJIT_API Expr exp(const Expr& x);
FLASHJIT_API Expr exp2(const Expr& x);
FLASHJIT_API Expr expm1(const Expr& x);
FLASHJIT_API Expr log(const Expr& x);
FLASHJIT_API Expr log2(const Expr& x);
FLASHJIT_API Expr log10(const Expr& x);
FLASHJIT_API Expr log1p(const Expr& x);
FLASHJIT_API Expr sqrt(const Expr& x);
FLASHJIT_API Expr hypot(const Expr& a, const Expr& b);
FLASHJIT_API Expr sinh(const Expr& x);
FLASHJIT_API Expr cosh(const Expr& x);
FLASHJIT_API Expr tanh(const Expr& x);
FLASHJIT_API Expr sigmoid(const Expr& x);
FLASHJIT_API Expr sin(const Expr& x);
FLASHJIT_API Expr cos(const Expr& x);
FLASHJIT_API Expr erf(const Expr& x);
FLASHJIT_API Expr erfc(const Expr& x);
/// Truncates and saturates; NaN gives 0.
FLASHJIT_API Expr to_int(const Expr& x);
FLASHJIT_API Expr to_float(const Expr& x);
/// To fp64, in which all that uses the result is computed. An element of an fp64 input keeps all
/// its bits.
FLASHJIT_API Expr to_double(const Expr& x);
/// An fp64 constant with all the bits of `x`.
FLASHJIT_API Expr to_double(double x);
/// The nearest value of the 16-bit type to `to_float(x)`, as an fp32 float. The slope is 1.
FLASHJIT_API Expr round_bf16(const Expr& x);
FLASHJIT_API Expr round_fp16(const Expr& x);

// Masks. A query stands at q + kv_len - q_len among the keys, so the last sees the last.

/// The keys up to the query's position.
FLASHJIT_API Expr causal();
/// kv <= q: the first query sees the first key.
FLASHJIT_API Expr causal_top_left();
/// The keys around the query's position. Both ends are included, and -1 leaves a side open.
FLASHJIT_API Expr window(const Expr& left, const Expr& right);
/// The first `count` keys: `causal() && (window(1023, 0) || sink_tokens(4))`.
FLASHJIT_API Expr sink_tokens(const Expr& count);
/// The keys in the query's own chunk of `size` positions.
FLASHJIT_API Expr chunks(const Expr& size);
/// Causal, except that every query sees the first `length` keys.
FLASHJIT_API Expr prefix(const Expr& length);
/// The keys with the query's id. `ids` is [key token] or [batch, key].
FLASHJIT_API Expr same_document(const Input& ids);
/// The same where the queries have ids of their own.
FLASHJIT_API Expr same_document(const Input& q_ids, const Input& kv_ids);
/// The first lengths[batch] keys.
FLASHJIT_API Expr key_padding(const Input& lengths);

// Score functions. They compose through `base`: `alibi(slopes(head), softcap(30))`.

/// cap * tanh(base / cap)
FLASHJIT_API Expr softcap(const Expr& cap, const Expr& base = score);
/// Subtracts `slope` times the key's distance from the query's position.
FLASHJIT_API Expr alibi(const Expr& slope, const Expr& base = score);
/// Adds a tensor indexed by the last axes of [batch, head, q, kv]. An axis of size 1 broadcasts.
FLASHJIT_API Expr add_bias(const Input& bias, const Expr& base = score);

}  // namespace flashjit::dsl
