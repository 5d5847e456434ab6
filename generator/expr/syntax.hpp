#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "generator/expr/symbols.hpp"
#include "generator/expr/tokens.hpp"
#include "generator/expr/vocabulary.hpp"

namespace flashjit::detail {

/// A piece of parsed text, without a type as yet.
struct Term {
  enum class Kind : std::uint8_t {
    value,  ///< a literal or a variable
    name,   ///< a scalar, or a function that needs no arguments
    input,  ///< a whole input, as the argument of a library function
    load,
    word,
  };

  Kind kind = Kind::value;
  std::size_t offset = 0;
  std::string name{};
  std::optional<Expr> value{};
  const Word* word = nullptr;           ///< also for `input`: the function that takes it
  std::vector<std::size_t> operands{};  ///< places in Syntax::terms
};

/// A text that is known to be well formed. It is kept so that it can be typed again when the
/// declarations change.
struct Syntax {
  SourceText source;
  std::vector<Term> terms;  ///< operands first; a `let` is a term with several users
  std::size_t root = 0;
  Symbols declared;                    ///< by the text itself
  std::vector<std::string> let_names;  ///< for suggestions
};

Syntax parse(SourceText source);
/// Makes the text mean `causal && (text)`, while messages still count columns in `text`.
void require_causal(Syntax& syntax);

/// Adds to `symbols` the inputs that the texts use and nobody declared. Either text may be null.
void infer_inputs(const Syntax* mask, const Syntax* score, Symbols& symbols);

/// `symbols` holds every input and scalar that the text may use.
Expr build(const Syntax& syntax, const Symbols& symbols);

/// A text that parses back to `expr`, given the declarations of its inputs and scalars.
std::string print_expression(const Expr& expr);

}  // namespace flashjit::detail
