#include "generator/expr/names.hpp"

#include <algorithm>
#include <array>
#include <cctype>
#include <limits>
#include <vector>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr std::size_t kMaxNameLength = 128;

/// Insertions, deletions, replacements and swaps of neighbours, ignoring case.
std::size_t edit_distance(std::string_view a, std::string_view b) {
  const auto alike = [&](std::size_t i, std::size_t j) {
    return std::tolower(static_cast<unsigned char>(a[i - 1])) ==
           std::tolower(static_cast<unsigned char>(b[j - 1]));
  };
  std::vector cost(a.size() + 1, std::vector<std::size_t>(b.size() + 1));
  for (std::size_t i = 0; i <= a.size(); ++i) {
    for (std::size_t j = 0; j <= b.size(); ++j) {
      if (i == 0 || j == 0) {
        cost[i][j] = i + j;
        continue;
      }
      cost[i][j] = std::min(
          {cost[i - 1][j] + 1, cost[i][j - 1] + 1, cost[i - 1][j - 1] + (alike(i, j) ? 0 : 1)});
      if (i > 1 && j > 1 && alike(i, j - 1) && alike(i - 1, j)) {
        cost[i][j] = std::min(cost[i][j], cost[i - 2][j - 2] + 1);
      }
    }
  }
  return cost.back().back();
}

}  // namespace

std::span<const Variable> public_variables() {
  using enum Variable;
  static constexpr std::array kVariables{score, batch,  head,    kv,      q,
                                         q_len, kv_len, q_start, kv_start};
  return kVariables;
}

std::optional<Expr> builtin_value(std::string_view name) {
  for (const Variable which : public_variables()) {
    if (name == variable_name(which)) return variable(which);
  }
  if (name == "true" || name == "True") return Expr(true);
  if (name == "false" || name == "False") return Expr(false);
  if (name == "inf") return Expr(std::numeric_limits<float>::infinity());
  if (name == "nan") return Expr(std::numeric_limits<float>::quiet_NaN());
  return std::nullopt;
}

bool is_keyword(std::string_view name) {
  return name == "let" || name == "and" || name == "or" || name == "not";
}

void check_name(std::string_view name, std::string_view kind) {
  if (name.empty() || name.size() > kMaxNameLength || is_digit(name[0]) ||
      !std::ranges::all_of(name, is_name_character)) {
    fail("{} cannot name {}: a name is 1 to {} letters, digits and '_', and starts with no digit",
         in_quotes(name), kind, kMaxNameLength);
  }
  if (is_keyword(name) || builtin_value(name)) {
    fail("'{}' cannot name {}: it is a word of the language; choose another name", name, kind);
  }
}

std::string suggestion(std::string_view name, std::span<const std::string_view> known) {
  if (name.size() > kMaxNameLength) return "";
  std::string_view nearest;
  std::size_t least = name.size() / 3 + 2;
  for (const std::string_view candidate : known) {
    if (candidate.size() + least <= name.size() || name.size() + least <= candidate.size())
      continue;
    const std::size_t distance = edit_distance(name, candidate);
    if (distance < least && distance < std::max(name.size(), candidate.size())) {
      least = distance;
      nearest = candidate;
    }
  }
  return nearest.empty() ? "" : fmt::format("; did you mean '{}'?", nearest);
}

}  // namespace flashjit::detail
