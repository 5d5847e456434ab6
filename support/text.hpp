#pragma once

#include <span>
#include <string>
#include <string_view>

namespace flashjit::detail {

/// Changes only ASCII letters, whatever the process's locale.
std::string lower_case(std::string_view text);

/// Without the blanks around it.
std::string_view trimmed(std::string_view text);

/// What `spell` makes of each item, with commas between.
std::string joined(const auto& items, const auto& spell) {
  std::string text;
  for (const auto& item : items) text += (text.empty() ? "" : ", ") + std::string(spell(item));
  return text;
}

/// "'a', 'b'", from things that have a name.
std::string names_of(const auto& items) {
  return joined(items, [](const auto& item) { return "'" + item.name() + "'"; });
}

/// "a, b or c", if `before_last` is " or ".
std::string listed(std::span<const std::string_view> words, std::string_view before_last);

}  // namespace flashjit::detail
