#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "generator/expr/node.hpp"
#include "support/quote.hpp"

namespace flashjit::detail {

constexpr bool is_digit(char c) { return c >= '0' && c <= '9'; }
constexpr bool is_name_character(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c);
}

/// The variables that a user can write.
std::span<const Variable> public_variables();
/// What a variable or a named constant (`true`, `inf`) stands for.
std::optional<Expr> builtin_value(std::string_view name);
bool is_keyword(std::string_view name);

/// Refuses what is no identifier, and the language's own words. `kind` is "an input" or the like.
void check_name(std::string_view name, std::string_view kind);

/// "; did you mean 'x'?" if one of `known` is close to `name`, else nothing.
std::string suggestion(std::string_view name, std::span<const std::string_view> known);

}  // namespace flashjit::detail
