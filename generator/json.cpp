#include "generator/json.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <set>

#include <nlohmann/json.hpp>

#include "generator/expr/names.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace flashjit::detail {

std::string normalised(std::string_view word) {
  std::string result = lower_case(word);
  std::ranges::replace(result, '-', '_');
  return result;
}

void Field::refuse(std::string_view expected) const {
  std::string found = value.is_array() ? "a list" : "an object";
  if (value.is_primitive()) {
    found = value.is_string() ? "the string " + in_quotes(value.get<std::string>()) : value.dump();
  }
  fail("{} is {}; expected {}", path, found, expected);
}

std::string Field::text(std::string_view expected) const {
  if (!value.is_string()) refuse(expected);
  std::string word = value.get<std::string>();
  word.erase(word.find_last_not_of(' ') + 1);
  return word.erase(0, word.find_first_not_of(' '));
}

bool Field::flag() const {
  if (!value.is_boolean()) refuse("true or false");
  return value.get<bool>();
}

double Field::number() const {
  if (!value.is_number()) refuse("a number");
  return value.get<double>();
}

int Field::integer() const {
  const double whole = value.is_number() ? number() : 0.5;
  if (whole != std::floor(whole) || std::abs(whole) > std::numeric_limits<int>::max()) {
    refuse("an integer of 32 bits");
  }
  return static_cast<int>(whole);
}

std::size_t Field::choice(const std::vector<std::string_view>& choices) const {
  const std::string expected = listed(choices, " or ");
  const auto found = std::ranges::find(choices, normalised(text(expected)));
  if (found == choices.end()) refuse(expected);
  return found - choices.begin();
}

DType Field::dtype() const {
  const std::string name = text("the name of a dtype");
  try {
    return parse_dtype(name);
  } catch (const InvalidArgument& error) {
    fail("{}: {}", path, error.what());
  }
}

std::string Field::expression() const {
  if (value.is_boolean() || value.is_number()) return value.dump();
  if (!value.is_string()) refuse("an expression in quotes");
  return value.get<std::string>();
}

std::vector<std::pair<std::string, Field>> Field::members() const {
  if (!value.is_object()) refuse("an object");
  std::vector<std::pair<std::string, Field>> all;
  for (const auto& [name, member] : value.get_ref<const Json::object_t&>()) {
    all.emplace_back(name, Field{member, fmt::format("{} of {}", in_quotes(name), path)});
  }
  return all;
}

std::vector<Field> Field::items() const {
  if (!value.is_array()) return {*this};
  std::vector<Field> all;
  for (const Json& item : value) {
    all.push_back({item, fmt::format("entry {} of {}", all.size() + 1, path)});
  }
  return all;
}

std::vector<Field> Field::some_items() const {
  if (value.is_array() && value.empty()) {
    fail("{} is an empty list; expected at least one value", path);
  }
  return items();
}

std::optional<Field> Field::find(std::string_view key) const {
  if (!value.is_object()) refuse("an object");
  for (const auto& [name, member] : value.get_ref<const Json::object_t&>()) {
    if (normalised(name) == key && !member.is_null()) {
      return Field{member, fmt::format("'{}' of {}", key, path)};
    }
  }
  return std::nullopt;
}

Field Field::require(std::string_view key) const {
  const std::optional<Field> member = find(key);
  if (!member) fail("{} lacks the key '{}'", path, key);
  return *member;
}

void Field::allow_only(const std::vector<std::string_view>& keys) const {
  std::set<std::string> seen;
  for (const auto& member : members()) {
    const std::string key = normalised(member.first);
    if (!seen.insert(key).second) fail("the key '{}' is given twice in {}", key, path);
    if (std::ranges::count(keys, key) > 0) continue;
    std::string advice = suggestion(key, keys);
    if (advice.empty()) advice = "; expected one of " + listed(keys, ", ");
    fail("unknown key {} in {}{}", in_quotes(member.first), path, advice);
  }
}

void Field::check_version(int newest) const {
  const std::optional<Field> version = find("version");
  if (!version || version->integer() == newest) return;
  if (version->integer() < newest) version->refuse(std::to_string(newest));
  fail("{} has format version {}, but this flashjit reads up to {}; upgrade flashjit", path,
       version->integer(), newest);
}

}  // namespace flashjit::detail
