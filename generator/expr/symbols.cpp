#include "generator/expr/symbols.hpp"

#include <algorithm>

#include "generator/expr/node.hpp"
#include "support/fail.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::detail {
namespace {

// Far more than a variant may use, and few enough to search one by one.
constexpr std::size_t kMaxNames = 256;

std::string meaning(const Input& input) {
  return fmt::format("an input of {} and rank {}", name_of(input.dtype()), input.rank());
}

std::string meaning(const Scalar& scalar) {
  const auto with_default = [](auto value) { return fmt::format("the default {}", value); };
  const std::optional<Number> fallback = scalar.fallback();
  return fmt::format("{} scalar with {}", type_phrase(scalar.type()),
                     fallback ? std::visit(with_default, *fallback) : "no default");
}

/// Whether `symbol`'s name is taken, and then by the very same thing.
template <class Symbol>
bool already_known(const Symbols& symbols, const Symbol& symbol) {
  const Input* input = symbols.find_input(symbol.name());
  const Scalar* scalar = symbols.find_scalar(symbol.name());
  if (input == nullptr && scalar == nullptr) {
    if (symbols.inputs().size() + symbols.scalars().size() < kMaxNames) return false;
    fail("more than {} inputs and scalars are named; a variant can use {} and {}", kMaxNames,
         fj::kMaxInputs, fj::kMaxScalars);
  }
  const std::string earlier = input != nullptr ? meaning(*input) : meaning(*scalar);
  if (earlier != meaning(symbol)) {
    fail("'{}' is both {} and {}; one name has one type", symbol.name(), earlier, meaning(symbol));
  }
  return true;
}

template <class Symbol>
const Symbol* find_by_name(const std::vector<Symbol>& symbols, std::string_view name) {
  const auto found = std::ranges::find(symbols, name, &Symbol::name);
  return found == symbols.end() ? nullptr : &*found;
}

}  // namespace

void check_size(const Expr& expr, std::string_view what) {
  const std::size_t nodes = topological_order({&expr, 1}).size();
  if (nodes > kMaxExpressionNodes) {
    fail("{} has {} distinct terms; at most {} are supported (an input can hold a table)", what,
         nodes, kMaxExpressionNodes);
  }
  if (depth_of(expr) > kMaxExpressionDepth) {
    fail("{} is {} operations deep; at most {} are supported (an input can hold a table)", what,
         depth_of(expr), kMaxExpressionDepth);
  }
}

void Symbols::add(const Input& input) {
  if (!already_known(*this, input)) inputs_.push_back(input);
}

void Symbols::add(const Scalar& scalar) {
  if (!already_known(*this, scalar)) scalars_.push_back(scalar);
}

void Symbols::add(const Symbols& others) {
  for (const Input& input : others.inputs_) add(input);
  for (const Scalar& scalar : others.scalars_) add(scalar);
}

void Symbols::add_those_in(const Expr& expr) {
  for (const Expr& part : topological_order({&expr, 1})) {
    const Node& node = node_of(part);
    if (node.op == Op::load) {
      add(Input(node.name, node.storage, static_cast<int>(node.operands.size())));
    } else if (node.op == Op::scalar) {
      add(Scalar(node.name, node.type, node.fallback));
    }
  }
}

void Symbols::remove(std::string_view name) {
  const auto named = [name](const auto& symbol) { return symbol.name() == name; };
  std::erase_if(inputs_, named);
  std::erase_if(scalars_, named);
}

const Input* Symbols::find_input(std::string_view name) const {
  return find_by_name(inputs_, name);
}

const Scalar* Symbols::find_scalar(std::string_view name) const {
  return find_by_name(scalars_, name);
}

}  // namespace flashjit::detail
