#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string_view>
#include <vector>

#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// How tightly an operator binds, as in Python.
enum class Level : std::uint8_t {
  any,
  logical_or,
  logical_and,
  logical_not,
  comparison,
  bit_or,
  bit_xor,
  bit_and,
  shift,
  sum,
  product,
  unary,
  power,
  atom,
};

constexpr Level tighter(Level level) { return static_cast<Level>(static_cast<int>(level) + 1); }
/// C and Python disagree on whether these bind tighter than a comparison.
constexpr bool is_bitwise(Level level) { return level >= Level::bit_or && level <= Level::bit_and; }

/// What a word needs of its operands, from which an undeclared input gets its type.
enum class Needs : std::uint8_t {
  numbers,
  integers,
  truths,
  bits,       ///< truth values if the result must be one, else integers
  condition,  ///< a truth value, then whatever the result must be
};

struct Operands {
  std::vector<Input> inputs;
  std::vector<Expr> values;
};

/// An operator or a function of the text form.
struct Word {
  enum class Form : std::uint8_t { prefix, infix, function };

  std::string_view name;
  Form form = Form::function;
  Level level = Level::atom;
  std::size_t min_arity = 0;
  std::size_t max_arity = 0;
  Needs needs = Needs::numbers;
  std::size_t whole_inputs = 0;  ///< how many of the first arguments are inputs, given by name
  int default_rank = 1;          ///< of those, if nothing else tells
  std::function<Expr(const Operands&)> build;
};

std::span<const Word> vocabulary();
/// Null if there is none.
const Word* find_word(std::string_view name, Word::Form form);

}  // namespace flashjit::detail
