#include "generator/expr/vocabulary.hpp"

#include <algorithm>

#include "flashjit/dsl.hpp"
#include "generator/expr/operations.hpp"
#include "support/fork.hpp"

namespace flashjit::detail {
namespace {

using Form = Word::Form;
using Unary = Expr (*)(const Expr&);
using Binary = Expr (*)(const Expr&, const Expr&);
using Build = Expr (*)(const Operands&);

Word prefix(std::string_view name, Level level, Needs needs, Unary build) {
  return {name, Form::prefix, level, 1, 1, needs, 0, 1, [build](const Operands& x) {
            return build(x.values[0]);
          }};
}

Word infix(std::string_view name, Level level, Needs needs, Binary build) {
  return {
      name, Form::infix, level,
      2,    2,           needs,
      0,    1,           [build](const Operands& x) { return build(x.values[0], x.values[1]); }};
}

Word function(std::string_view name, std::size_t min_arity, std::size_t max_arity, Needs needs,
              std::function<Expr(const Operands&)> build) {
  return {name, Form::function, Level::atom, min_arity, max_arity, needs, 0, 1, std::move(build)};
}

Word unary(std::string_view name, Needs needs, Unary build) {
  return function(name, 1, 1, needs, [build](const Operands& x) { return build(x.values[0]); });
}

Word on_inputs(std::size_t count, int default_rank, Word word) {
  word.whole_inputs = count;
  word.default_rank = default_rank;
  return word;
}

/// The optional last argument of a score function.
Expr base(const Operands& x, std::size_t place) {
  return place < x.values.size() ? x.values[place] : variable(Variable::score);
}

std::vector<Word> operators() {
  using enum Needs;
  return {
      infix("||", Level::logical_or, truths, flashjit::operator||),
      infix("or", Level::logical_or, truths, flashjit::operator||),
      infix("&&", Level::logical_and, truths, flashjit::operator&&),
      infix("and", Level::logical_and, truths, flashjit::operator&&),
      prefix("not", Level::logical_not, truths, flashjit::operator!),
      infix("<", Level::comparison, numbers, flashjit::operator<),
      infix("<=", Level::comparison, numbers, flashjit::operator<=),
      infix(">", Level::comparison, numbers, flashjit::operator>),
      infix(">=", Level::comparison, numbers, flashjit::operator>=),
      infix("==", Level::comparison, numbers, flashjit::operator==),
      infix("!=", Level::comparison, numbers, flashjit::operator!=),
      infix("|", Level::bit_or, bits, flashjit::operator|),
      infix("^", Level::bit_xor, bits, flashjit::operator^),
      infix("&", Level::bit_and, bits, flashjit::operator&),
      infix("<<", Level::shift, integers, flashjit::operator<<),
      infix(">>", Level::shift, integers, flashjit::operator>>),
      infix("+", Level::sum, numbers, flashjit::operator+),
      infix("-", Level::sum, numbers, flashjit::operator-),
      infix("*", Level::product, numbers, flashjit::operator*),
      infix("/", Level::product, numbers, flashjit::operator/),
      infix("//", Level::product, numbers, dsl::floor_div),
      infix("%", Level::product, numbers, flashjit::operator%),
      prefix("-", Level::unary, numbers, flashjit::operator-),
      prefix("+", Level::unary, numbers, [](const Expr& x) { return 1 * x; }),
      prefix("!", Level::unary, truths, flashjit::operator!),
      prefix("~", Level::unary, bits, flashjit::operator~),
      infix("**", Level::power, numbers, dsl::pow),
  };
}

/// The functions of dsl.hpp that are no operation of their own.
std::vector<Word> library() {
  using enum Needs;
  using X = const Operands&;
  const Build same_document = [](X x) {
    return x.inputs.size() == 1 ? dsl::same_document(x.inputs[0])
                                : dsl::same_document(x.inputs[0], x.inputs[1]);
  };
  const Build key_padding = [](X x) { return dsl::key_padding(x.inputs[0]); };
  const Build add_bias = [](X x) { return dsl::add_bias(x.inputs[0], base(x, 0)); };
  return {
      unary("int", numbers, dsl::to_int),
      unary("to_int", numbers, dsl::to_int),
      unary("float", numbers, dsl::to_float),
      unary("to_float", numbers, dsl::to_float),
      unary("double", numbers, dsl::to_double),
      unary("to_double", numbers, dsl::to_double),
      unary("sigmoid", numbers, dsl::sigmoid),
      function("floor_div", 2, 2, numbers,
               [](X x) { return dsl::floor_div(x.values[0], x.values[1]); }),
      function("clamp", 3, 3, numbers,
               [](X x) { return dsl::clamp(x.values[0], x.values[1], x.values[2]); }),
      function("causal", 0, 0, numbers, [](X) { return dsl::causal(); }),
      function("causal_top_left", 0, 0, numbers, [](X) { return dsl::causal_top_left(); }),
      function("window", 2, 2, integers, [](X x) { return dsl::window(x.values[0], x.values[1]); }),
      unary("sink_tokens", integers, dsl::sink_tokens),
      unary("chunks", integers, dsl::chunks),
      unary("prefix", integers, dsl::prefix),
      on_inputs(2, 1, function("same_document", 1, 2, integers, same_document)),
      on_inputs(1, 1, function("key_padding", 1, 1, integers, key_padding)),
      function("softcap", 1, 2, numbers, [](X x) { return dsl::softcap(x.values[0], base(x, 1)); }),
      function("alibi", 1, 2, numbers, [](X x) { return dsl::alibi(x.values[0], base(x, 1)); }),
      on_inputs(1, 4, function("add_bias", 1, 2, numbers, add_bias)),
  };
}

std::vector<Word> all_words() {
  std::vector<Word> words = operators();
  for (const Operation& entry : operations()) {
    if (entry.typing == Typing::given || !entry.is_function()) continue;
    words.push_back(function(entry.name, entry.arity, entry.arity,
                             entry.typing == Typing::select ? Needs::condition : Needs::numbers,
                             [op = entry.op](const Operands& x) { return make(op, x.values); }));
  }
  std::ranges::move(library(), std::back_inserter(words));
  return words;
}

}  // namespace

std::span<const Word> vocabulary() {
  // Never destroyed: a static Variant's texts point into it.
  return once([] { return all_words(); });
}

const Word* find_word(std::string_view name, Form form) {
  for (const Word& word : vocabulary()) {
    if (word.form == form && word.name == name) return &word;
  }
  return nullptr;
}

}  // namespace flashjit::detail
