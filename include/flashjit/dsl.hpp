#pragma once

#include <concepts>
#include <cstdint>
#include <string>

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

FLASHJIT_API Expr where(const Expr& condition, const Expr& then, const Expr& otherwise);
FLASHJIT_API Expr min(const Expr& a, const Expr& b);
FLASHJIT_API Expr max(const Expr& a, const Expr& b);
FLASHJIT_API Expr abs(const Expr& x);
FLASHJIT_API Expr floor_div(const Expr& a, const Expr& b);
FLASHJIT_API Expr tanh(const Expr& x);

/// kv <= q + kv_len - q_len: the last query sees the last key.
FLASHJIT_API Expr causal();
/// Both ends are included, and -1 leaves a side open.
FLASHJIT_API Expr window(const Expr& left, const Expr& right);

}  // namespace flashjit::dsl
