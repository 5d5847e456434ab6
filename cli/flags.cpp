#include "flags.hpp"

#include <algorithm>
#include <charconv>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "support/text.hpp"

namespace flashjit::cli {
namespace {

using detail::trimmed;

template <class Number>
Number parse_number(std::string_view what, std::string_view text, std::string_view expected) {
  std::string_view digits = trimmed(text);
  if (digits.starts_with('+')) digits.remove_prefix(1);
  Number value{};
  const char* end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value);
  if (error != std::errc() || stop != end) fail("{} is '{}'; expected {}", what, text, expected);
  return value;
}

}  // namespace

void Flags::add(const char* name, bool& target, const char* help) {
  flags_.push_back({name, "", help, group_, false, [&](const std::string&) { target = true; }});
}

void Flags::add(const char* name, std::optional<std::int64_t>& target, const char* help) {
  const auto set = [name, &target](const std::string& text) { target = parse_integer(name, text); };
  flags_.push_back({name, "N", help, group_, false, set});
}

void Flags::add(const char* name, std::optional<double>& target, const char* help) {
  const auto set = [name, &target](const std::string& text) { target = parse_real(name, text); };
  flags_.push_back({name, "X", help, group_, false, set});
}

void Flags::add(const char* name, const char* placeholder, std::optional<std::string>& target,
                const char* help) {
  const auto set = [name, placeholder, &target](const std::string& text) {
    if (text.empty()) fail("{} is empty; expected {}", name, placeholder);
    target = text;
  };
  flags_.push_back({name, placeholder, help, group_, false, set});
}

void Flags::add(const char* name, const char* placeholder, std::vector<std::string>& target,
                const char* help) {
  const auto set = [&target](const std::string& text) { target.push_back(text); };
  flags_.push_back({name, placeholder, help, group_, true, set});
}

std::int64_t parse_integer(std::string_view what, std::string_view text) {
  return parse_number<std::int64_t>(what, text, "an integer of 64 bits");
}

double parse_real(std::string_view what, std::string_view text) {
  return parse_number<double>(what, text, "a number such as 0.125");
}

std::size_t parse_choice(std::string_view what, std::string_view text,
                         std::initializer_list<std::string_view> choices) {
  const auto* found = std::ranges::find(choices, detail::lower_case(trimmed(text)));
  if (found == choices.end()) {
    fail("{} is '{}'; expected one of {}", what, text, fmt::join(choices, ", "));
  }
  return found - choices.begin();
}

std::vector<std::pair<std::string, std::string>> parse_assignments(
    std::string_view what, const std::vector<std::string>& texts) {
  std::vector<std::pair<std::string, std::string>> pairs;
  for (const std::string_view text : texts) {
    const std::size_t sign = text.find('=');
    if (sign == std::string_view::npos) fail("{} is '{}'; expected NAME=VALUE", what, text);
    const std::string name(trimmed(text.substr(0, sign)));
    for (const auto& earlier : pairs) {
      if (earlier.first == name) fail("{} sets '{}' twice; expected it once", what, name);
    }
    pairs.emplace_back(name, trimmed(text.substr(sign + 1)));
  }
  return pairs;
}

std::vector<std::string> split(std::string_view text, char separator) {
  std::vector<std::string> parts(1);
  for (const char c : text) {
    if (c == separator) {
      parts.emplace_back();
    } else {
      parts.back() += c;
    }
  }
  return parts;
}

}  // namespace flashjit::cli
