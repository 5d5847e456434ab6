#include <algorithm>
#include <limits>
#include <unordered_map>

#include "generator/expr/names.hpp"
#include "generator/expr/syntax.hpp"
#include "support/fail.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::detail {
namespace {

using Form = Word::Form;
using Kind = Term::Kind;

// Bounds the parser's recursion. Parentheses, arguments and right operands each count one.
constexpr int kMaxNesting = 512;

/// A term, and the operator at its top unless parentheses hide it.
struct Parsed {
  std::size_t term;
  Level level = Level::atom;
};

std::string_view hint_for(std::string_view found) {
  if (found == "=") return "; equality is '=='";
  if (found == "?" || found == "if") return "; a choice is `where(condition, then, otherwise)`";
  return "";
}

std::string function_suggestion(std::string_view name) {
  std::vector<std::string_view> known;
  for (const Word& word : vocabulary()) {
    if (word.form == Form::function) known.push_back(word.name);
  }
  const std::string nearest = suggestion(name, known);
  return nearest.empty() ? "; an input is indexed with brackets" : nearest;
}

class Parser {
 public:
  explicit Parser(Syntax& syntax) : syntax_(syntax), tokens_(tokenize(syntax.source)) {}

  void run() {
    syntax_.root = block();
    if (peek().kind != Token::Kind::end) unexpected("an operator or the end");
  }

 private:
  [[nodiscard]] const Token& peek(std::size_t ahead = 0) const {
    return tokens_[std::min(next_ + ahead, tokens_.size() - 1)];
  }

  const Token& take() { return tokens_[next_++]; }

  bool accept(std::string_view text) {
    if (peek().text != text) return false;
    ++next_;
    return true;
  }

  void expect(std::string_view text, std::string_view expected) {
    if (!accept(text)) unexpected(expected);
  }

  static bool is_name(const Token& token) {
    return token.kind == Token::Kind::name && !is_keyword(token.text);
  }

  const Token& expect_name(std::string_view expected) {
    if (!is_name(peek())) unexpected(expected);
    return take();
  }

  [[noreturn]] void refuse(const Token& token, std::string_view problem) const {
    syntax_.source.refuse(token.offset, problem);
  }

  [[noreturn]] void unexpected(std::string_view expected) const {
    const Token& token = peek();
    refuse(token, fmt::format("expected {}, found {}{}", expected,
                              token.kind == Token::Kind::end ? "the end" : in_quotes(token.text),
                              hint_for(token.text)));
  }

  template <class Action>
  auto blaming(const Token& token, const Action& action) const {
    return syntax_.source.blaming(token.offset, action);
  }

  std::size_t add(Kind kind, const Token& token, const Word* word = nullptr,
                  std::vector<std::size_t> operands = {}) {
    syntax_.terms.push_back(
        {kind, token.offset, std::string(token.text), {}, word, std::move(operands)});
    return syntax_.terms.size() - 1;
  }

  std::size_t add_value(const Token& token, const Expr& value) {
    const std::size_t term = add(Kind::value, token);
    syntax_.terms[term].value = value;
    return term;
  }

  /// Statements and then a result. Its `let` names end with it.
  std::size_t block() {
    std::vector<std::string_view> bound;
    while (true) {
      if (accept("let")) {
        bound.push_back(binding());
      } else if (is_name(peek(1)) && accept("input")) {
        input_declaration();
      } else if (is_name(peek(1)) && accept("scalar")) {
        scalar_declaration();
      } else {
        break;
      }
      expect(";", "';' and then the result");
    }
    const std::size_t result = expression(Level::any).term;
    accept(";");
    for (const std::string_view name : bound) bindings_[name].pop_back();
    return result;
  }

  std::string_view binding() {
    const Token& name = expect_name("a name after 'let'");
    blaming(name, [&] { check_name(name.text, "a value"); });
    expect("=", "'='");
    const std::size_t term = expression(Level::any).term;
    bindings_[name.text].push_back(term);
    syntax_.let_names.emplace_back(name.text);
    return name.text;
  }

  void input_declaration() {
    const Token& name = take();
    expect(":", "':' and the input's dtype");
    const Token& type = expect_name("a dtype such as int32");
    const DType dtype = blaming(type, [&] { return parse_dtype(type.text); });
    int rank = 1;
    if (accept("rank")) {
      const std::string_view digits = peek().text;
      if (digits.size() != 1 || !is_digit(digits[0])) {
        unexpected(fmt::format("a rank from 1 to {}", fj::kMaxInputRank));
      }
      rank = take().text[0] - '0';
    }
    blaming(name, [&] { syntax_.declared.add(Input(std::string(name.text), dtype, rank)); });
  }

  void scalar_declaration() {
    const Token& name = take();
    expect(":", "':' and the scalar's type");
    const ValueType type = accept("int") ? ValueType::integer : ValueType::real;
    if (type == ValueType::real) expect("float", "'int' or 'float'");
    std::optional<Number> fallback;
    if (accept("=")) {
      const bool negative = accept("-");
      fallback = accept("inf") ? Number(negative ? -kInfinity : kInfinity) : number(negative);
    }
    blaming(name, [&] { syntax_.declared.add(Scalar(std::string(name.text), type, fallback)); });
  }

  Number number(bool negative) {
    if (peek().kind != Token::Kind::number) unexpected("a number");
    const Token& token = take();
    return blaming(token, [&] { return read_number(token.text, negative); });
  }

  std::size_t literal(bool negative) {
    const Token& token = peek();
    const Number value = number(negative);
    const auto constant = [](auto x) { return Expr(x); };
    return add_value(token, blaming(token, [&] { return std::visit(constant, value); }));
  }

  /// Takes the operators that bind at least as tightly as `least`.
  Parsed expression(Level least) {
    if (++nesting_ > kMaxNesting) too_deep();
    Parsed left = operand(least);
    while (true) {
      const Word* word = find_word(peek().text, Form::infix);
      if (word == nullptr || word->level < least) break;
      const Token& token = take();
      // `**` groups to the right, and its exponent may have a sign.
      const Parsed right =
          expression(word->level == Level::power ? Level::unary : tighter(word->level));
      if (word->level == Level::comparison) check_comparison(token, left.level, right.level);
      left = {add(Kind::word, token, word, {left.term, right.term}), word->level};
    }
    --nesting_;
    return left;
  }

  [[noreturn]] void too_deep() const {
    refuse(peek(),
           fmt::format("nested more than {} deep; name the inner parts with 'let'", kMaxNesting));
  }

  /// Refuses what C and Python would read differently.
  void check_comparison(const Token& token, Level left, Level right) const {
    if (left == Level::comparison) {
      refuse(token, "comparisons cannot be chained; write `a < b && b < c`");
    }
    if (is_bitwise(left) || is_bitwise(right)) {
      refuse(token,
             "a comparison beside '&', '|' or '^' needs parentheses: "
             "`(a < b) & (c < d)`, or `(a & b) == c`");
    }
  }

  Parsed operand(Level least) {
    const Word* word = find_word(peek().text, Form::prefix);
    if (word == nullptr || word->level < least) return {atom()};
    const Token& token = take();
    if (token.text == "-" && peek().kind == Token::Kind::number && peek(1).text != "**") {
      return {literal(true)};
    }
    return {add(Kind::word, token, word, {expression(word->level).term}), word->level};
  }

  std::size_t atom() {
    if (peek().kind == Token::Kind::number) return literal(false);
    if (accept("(")) {
      const std::size_t inner = block();
      expect(")", "an operator or ')'");
      return inner;
    }
    const Token& name = expect_name("a number, a name or '('");
    if (accept("(")) return call(name);
    if (peek().text == "[") return load(name);
    if (const auto term = bound_term(name)) return *term;
    if (const auto value = builtin_value(name.text)) return add_value(name, *value);
    return add(Kind::name, name);
  }

  [[nodiscard]] std::optional<std::size_t> bound_term(const Token& name) const {
    const auto found = bindings_.find(name.text);
    if (found == bindings_.end() || found->second.empty()) return std::nullopt;
    return found->second.back();
  }

  const Token& input_name(const Token& name) const {
    if (bound_term(name)) refuse(name, "expected the name of an input, found one bound by 'let'");
    blaming(name, [&] { check_name(name.text, "an input"); });
    return name;
  }

  /// `table[a, b]`, or `table[a][b]`.
  std::size_t load(const Token& name) {
    std::vector<std::size_t> indices;
    while (accept("[")) {
      do {
        indices.push_back(expression(Level::any).term);
      } while (accept(","));
      expect("]", "an operator, ',' or ']'");
    }
    return add(Kind::load, input_name(name), nullptr, std::move(indices));
  }

  /// The rest of `double(0.1)`, whose number must not pass through fp32.
  std::optional<std::size_t> double_literal(const Token& name) {
    const std::size_t place = peek().text == "-" ? 1 : 0;
    if (peek(place).kind != Token::Kind::number || peek(place + 1).text != ")") return std::nullopt;
    const Number value = number(accept("-"));
    accept(")");
    return add_value(
        name, real64_constant(std::visit([](auto x) { return static_cast<double>(x); }, value)));
  }

  std::size_t call(const Token& name) {
    const Word* word = find_word(name.text, Form::function);
    if (word == nullptr) unknown_function(name);
    if (name.text == "double" || name.text == "to_double") {
      if (const auto term = double_literal(name)) return *term;
    }
    std::vector<std::size_t> arguments;
    bool whole_input = false;
    while (!accept(")")) {
      if (!arguments.empty()) {
        expect(",", whole_input ? "',' or ')' after the input's name" : "an operator, ',' or ')'");
      }
      whole_input = arguments.size() < word->whole_inputs;
      arguments.push_back(
          whole_input ? add(Kind::input, input_name(expect_name("the name of an input")), word)
                      : expression(Level::any).term);
    }
    check_arity(name, *word, arguments.size());
    return add(Kind::word, name, word, std::move(arguments));
  }

  [[noreturn]] void unknown_function(const Token& name) const {
    refuse(name, fmt::format("unknown function {}{}", in_quotes(name.text),
                             function_suggestion(name.text)));
  }

  void check_arity(const Token& name, const Word& word, std::size_t count) const {
    if (count >= word.min_arity && count <= word.max_arity) return;
    refuse(name,
           fmt::format("'{}' takes {}{} argument{}, but is given {}", word.name,
                       word.min_arity < word.max_arity ? fmt::format("{} or ", word.min_arity) : "",
                       word.max_arity, word.max_arity == 1 ? "" : "s", count));
  }

  static constexpr double kInfinity = std::numeric_limits<double>::infinity();

  Syntax& syntax_;
  std::vector<Token> tokens_;
  std::size_t next_ = 0;
  int nesting_ = 0;
  std::unordered_map<std::string_view, std::vector<std::size_t>> bindings_;  // innermost last
};

}  // namespace

Syntax parse(SourceText source) {
  Syntax syntax;
  syntax.source = std::move(source);
  Parser(syntax).run();
  return syntax;
}

void require_causal(Syntax& syntax) {
  std::vector<Term>& terms = syntax.terms;
  terms.push_back({.kind = Kind::word, .word = find_word("causal", Form::function)});
  terms.push_back({.kind = Kind::word,
                   .offset = terms[syntax.root].offset,
                   .word = find_word("&&", Form::infix),
                   .operands = {terms.size() - 1, syntax.root}});
  syntax.root = terms.size() - 1;
}

}  // namespace flashjit::detail
