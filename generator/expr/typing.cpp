// From syntax to a typed graph.

#include <algorithm>
#include <map>

#include "generator/expr/names.hpp"
#include "generator/expr/syntax.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

using Kind = Term::Kind;

/// What its users ask of a term.
struct Demand {
  bool truth = false;
  bool integer = false;
  bool discrete = false;  // within a mask or an index, at any depth

  void merge(const Demand& other) {
    truth |= other.truth;
    integer |= other.integer;
    discrete |= other.discrete;
  }

  [[nodiscard]] DType dtype() const {
    if (truth) return DType::boolean;
    return integer || discrete ? DType::int32 : DType::fp32;
  }
};

/// What `user`, of which `own` is asked, asks of its operand at `place`.
Demand demand_on(const Term& user, const Demand& own, std::size_t place) {
  if (user.kind == Kind::load) return {.discrete = true};
  Demand demand{.discrete = own.discrete};
  switch (user.word->needs) {
    case Needs::numbers: break;
    case Needs::integers: demand.integer = true; break;
    case Needs::truths: demand.truth = true; break;
    case Needs::bits: (own.truth ? demand.truth : demand.integer) = true; break;
    case Needs::condition: demand.truth = place == 0 || own.truth; break;
  }
  return demand;
}

std::vector<Demand> demands_in(const Syntax& syntax, bool is_mask) {
  std::vector<Demand> demands(syntax.terms.size());
  demands[syntax.root] = {.truth = is_mask, .discrete = is_mask};
  for (std::size_t i = demands.size(); i-- > 0;) {
    const Term& term = syntax.terms[i];
    for (std::size_t place = 0; place < term.operands.size(); ++place) {
      demands[term.operands[place]].merge(demand_on(term, demands[i], place));
    }
  }
  return demands;
}

/// An undeclared input.
struct Guess {
  Demand demand;
  const Syntax* syntax = nullptr;
  const Term* term = nullptr;  // the use that gives the rank: the first with indices, if any

  [[nodiscard]] int rank() const {
    return term->kind == Kind::load ? static_cast<int>(term->operands.size())
                                    : term->word->default_rank;
  }
};

void collect_guesses(const Syntax& syntax, bool is_mask, std::map<std::string, Guess>& guesses) {
  const std::vector<Demand> demands = demands_in(syntax, is_mask);
  for (std::size_t i = 0; i < demands.size(); ++i) {
    const Term& term = syntax.terms[i];
    if (term.kind != Kind::load && term.kind != Kind::input) continue;
    Guess& guess = guesses[term.name];
    guess.demand.merge(demands[i]);
    if (guess.term == nullptr || (guess.term->kind == Kind::input && term.kind == Kind::load)) {
      guess.syntax = &syntax;
      guess.term = &term;
    }
  }
}

[[noreturn]] void unknown_name(const std::string& name, const Syntax& syntax,
                               const Symbols& symbols) {
  std::vector<std::string_view> known(syntax.let_names.begin(), syntax.let_names.end());
  std::erase(known, name);
  for (const Scalar& scalar : symbols.scalars()) known.push_back(scalar.name());
  for (const Variable which : public_variables()) known.push_back(variable_name(which));
  for (const Word& word : vocabulary()) {
    if (word.max_arity == 0) known.push_back(word.name);
  }
  known.insert(known.end(), {"true", "false", "inf"});
  const std::string nearest = suggestion(name, known);
  fail("unknown name {}{}", in_quotes(name),
       nearest.empty() ? "; expected score, batch, head, q, kv, q_len, kv_len, q_start, kv_start, "
                         "or a scalar declared first, as in `scalar cap: float = 30;`"
                       : nearest);
}

Expr named_value(const std::string& name, const Syntax& syntax, const Symbols& symbols) {
  if (const Scalar* scalar = symbols.find_scalar(name)) return *scalar;
  const Word* word = find_word(name, Word::Form::function);
  if (word != nullptr && word->max_arity == 0) return word->build({});
  if (symbols.find_input(name) != nullptr) fail("'{0}' is an input; index it: {0}[...]", name);
  if (word != nullptr) fail("'{0}' is a function; call it: {0}(...)", name);
  unknown_name(name, syntax, symbols);
}

Expr build_term(const Term& term, const Syntax& syntax, const Symbols& symbols,
                std::span<const Expr> built) {
  if (term.value) return *term.value;
  if (term.kind == Kind::name) return named_value(term.name, syntax, symbols);
  if (term.kind == Kind::input) return false;  // only keeps the place: its user goes by the name
  Operands operands;
  for (const std::size_t place : term.operands) {
    if (syntax.terms[place].kind == Kind::input) {
      operands.inputs.push_back(*symbols.find_input(syntax.terms[place].name));
    } else {
      operands.values.push_back(built[place]);
    }
  }
  if (term.kind == Kind::load) return symbols.find_input(term.name)->at(operands.values);
  return term.word->build(operands);
}

/// Counts nodes as they are made. `x ** n` makes up to 126, so a text can stand for millions.
class NodeCount {
 public:
  void include(const Expr& expr) {
    if (!seen_.insert(expr).second) return;
    if (seen_.size() > kMaxDerivedNodes) {
      fail("up to here the text has more than {} distinct terms; at most {} are supported",
           kMaxDerivedNodes, kMaxExpressionNodes);
    }
    for (const Expr& operand : node_of(expr).operands) include(operand);
  }

 private:
  ExprSet seen_;
};

}  // namespace

void infer_inputs(const Syntax* mask, const Syntax* score, Symbols& symbols) {
  std::map<std::string, Guess> guesses;
  if (mask != nullptr) collect_guesses(*mask, true, guesses);
  if (score != nullptr) collect_guesses(*score, false, guesses);
  for (const auto& entry : guesses) {
    if (symbols.find_input(entry.first) != nullptr) continue;
    const Guess& guess = entry.second;
    guess.syntax->source.blaming(guess.term->offset, [&] {
      symbols.add(Input(entry.first, guess.demand.dtype(), guess.rank()));
    });
  }
}

Expr build(const Syntax& syntax, const Symbols& symbols) {
  std::vector<Expr> built;
  built.reserve(syntax.terms.size());
  NodeCount count;
  for (const Term& term : syntax.terms) {
    syntax.source.blaming(term.offset, [&] {
      count.include(built.emplace_back(build_term(term, syntax, symbols, built)));
    });
  }
  return built[syntax.root];
}

}  // namespace flashjit::detail
