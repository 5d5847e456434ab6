#include <algorithm>
#include <cctype>
#include <cmath>
#include <limits>
#include <set>

#include <nlohmann/json.hpp>

#include "generator/expr/names.hpp"
#include "generator/variant_state.hpp"
#include "support/fail.hpp"

namespace flashjit {
namespace {

using detail::fail;
using detail::in_quotes;
using Json = nlohmann::ordered_json;
using Keys = std::initializer_list<std::string_view>;

constexpr int kVersion = 1;
constexpr int kMaxJsonDepth = 8;
constexpr std::size_t kMaxJsonKeys = 1024;

/// Keys and named choices ignore case, and `-` stands for `_` as it does in a flag.
std::string normalised(std::string_view word) {
  std::string result;
  for (const unsigned char c : word) result += c == '-' ? '_' : static_cast<char>(std::tolower(c));
  return result;
}

/// PowerShell and Notepad save UTF-16. Only a comment can hold anything beyond ASCII.
std::string narrowed(std::string_view text) {
  const bool big_endian = text.starts_with("\xFE\xFF");
  if (!big_endian && !text.starts_with("\xFF\xFE")) return std::string(text);
  if (text.size() % 2 != 0) fail("the variant's UTF-16 text ends in the middle of a character");
  std::string result;
  for (std::size_t i = 2; i < text.size(); i += 2) {
    const char high = text[big_endian ? i : i + 1];
    const char low = text[big_endian ? i + 1 : i];
    result += high == 0 && (low & 0x80) == 0 ? low : '?';
  }
  return result;
}

/// Refuses a repeated key, of which the JSON library would keep only the last.
Json parse_json(const std::string& text) {
  // The JSON library would stop at it and ignore the rest.
  if (text.find('\0') != std::string::npos) {
    fail("the variant is not valid JSON: it holds a zero byte; save it as UTF-8");
  }
  std::vector<std::set<std::string>> open_objects;
  const auto watch = [&](int depth, Json::parse_event_t event, const Json& value) {
    if (depth > kMaxJsonDepth)
      fail("the variant's JSON is nested more than {} deep", kMaxJsonDepth);
    if (event == Json::parse_event_t::object_start) open_objects.emplace_back();
    if (event == Json::parse_event_t::object_end) open_objects.pop_back();
    if (event != Json::parse_event_t::key) return true;
    const auto& key = value.get_ref<const std::string&>();
    if (!open_objects.back().insert(key).second) fail("the key {} is given twice", in_quotes(key));
    if (open_objects.back().size() > kMaxJsonKeys) {
      fail("an object in the variant's JSON has more than {} keys", kMaxJsonKeys);
    }
    return true;
  };
  try {
    return Json::parse(text, watch, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    fail("the variant is not valid JSON: {}", message.substr(message.find("] ") + 2));
  }
}

/// A value, and the keys that lead to it.
struct Field {
  const Json& value;
  std::string path;

  [[noreturn]] void refuse(std::string_view expected) const {
    std::string found = value.is_array() ? "a list" : "an object";
    if (value.is_primitive()) {
      found =
          value.is_string() ? "the string " + in_quotes(value.get<std::string>()) : value.dump();
    }
    fail("{} is {}; expected {}", path, found, expected);
  }

  [[nodiscard]] std::string text(std::string_view expected) const {
    if (!value.is_string()) refuse(expected);
    return value.get<std::string>();
  }

  [[nodiscard]] bool flag() const {
    if (!value.is_boolean()) refuse("true or false");
    return value.get<bool>();
  }

  [[nodiscard]] double number() const {
    if (!value.is_number()) refuse("a number");
    return value.get<double>();
  }

  [[nodiscard]] int integer() const {
    const double whole = value.is_number() ? number() : 0.5;
    if (whole != std::floor(whole) || std::abs(whole) > std::numeric_limits<int>::max()) {
      refuse("an integer of 32 bits");
    }
    return static_cast<int>(whole);
  }

  /// Whether the value is `first`, as against `second`.
  [[nodiscard]] bool is_first_of(std::string_view first, std::string_view second) const {
    const std::string expected = fmt::format("{} or {}", first, second);
    const std::string word = normalised(text(expected));
    if (word != first && word != second) refuse(expected);
    return word == first;
  }

  [[nodiscard]] DType dtype() const {
    const std::string name = text("the name of a dtype");
    try {
      return parse_dtype(name);
    } catch (const InvalidArgument& error) {
      fail("{}: {}", path, error.what());
    }
  }

  [[nodiscard]] std::string expression() const {
    return value.is_boolean() || value.is_number() ? value.dump() : text("an expression in quotes");
  }

  [[nodiscard]] const Json::object_t& members() const {
    if (!value.is_object()) refuse("an object");
    return value.get_ref<const Json::object_t&>();
  }

  /// The member that `key` names in any spelling. A null counts as not given.
  [[nodiscard]] std::optional<Field> find(std::string_view key) const {
    for (const auto& [name, member] : members()) {
      if (normalised(name) == key && !member.is_null()) {
        return Field{member, fmt::format("'{}' of {}", key, path)};
      }
    }
    return std::nullopt;
  }

  [[nodiscard]] Field require(std::string_view key) const {
    const std::optional<Field> member = find(key);
    if (!member) fail("{} lacks the key '{}'", path, key);
    return *member;
  }

  void allow_only(Keys keys) const {
    std::set<std::string> seen;
    for (const auto& member : members()) {
      const std::string key = normalised(member.first);
      if (!seen.insert(key).second) fail("the key '{}' is given twice in {}", key, path);
      if (std::ranges::count(keys, key) > 0) continue;
      std::string advice = detail::suggestion(key, keys);
      if (advice.empty()) {
        for (const auto known : keys) {
          advice += fmt::format("{} {}", advice.empty() ? "; expected one of" : ",", known);
        }
      }
      fail("unknown key {} in {}{}", in_quotes(member.first), path, advice);
    }
  }
};

void check_version(const Field& root) {
  const std::optional<Field> version = root.find("version");
  if (!version || version->integer() == kVersion) return;
  if (version->integer() < kVersion) version->refuse(std::to_string(kVersion));
  fail("the variant has format version {}, but this flashjit reads up to {}; upgrade flashjit",
       version->integer(), kVersion);
}

Variant read_options(const Field& root, Variant variant) {
  if (const auto x = root.find("dtype")) variant = variant.dtype(x->dtype());
  if (const auto x = root.find("key_dtype")) variant = variant.key_dtype(x->dtype());
  if (const auto x = root.find("value_dtype")) variant = variant.value_dtype(x->dtype());
  if (const auto x = root.find("values_in_keys")) variant = variant.values_in_keys(x->flag());
  if (const auto x = root.find("head_dim")) variant = variant.head_dim(x->integer());
  if (const auto x = root.find("value_head_dim")) variant = variant.value_head_dim(x->integer());
  if (const auto x = root.find("layout")) {
    variant = variant.layout(parse_layout(x->text("bshd, bhsd or thd")));
  }
  if (const auto x = root.find("scale")) variant = variant.scale(x->number());
  if (const auto x = root.find("softmax")) {
    variant = variant.softmax(x->is_first_of("exp2", "exp") ? Softmax::exp2 : Softmax::exp);
  }
  if (const auto x = root.find("sinks")) variant = variant.sinks(x->flag());
  if (const auto x = root.find("dropout")) variant = variant.dropout(x->number());
  return variant;
}

Input read_input(const std::string& name, const Json& value) {
  const Field field{value, "the input " + in_quotes(name)};
  field.allow_only({"dtype", "rank"});
  const DType dtype = field.require("dtype").dtype();
  const std::optional<Field> rank = field.find("rank");
  return {name, dtype, rank ? rank->integer() : 1};
}

/// JSON has no infinity, so a default spells it as a string.
Number read_default(const Field& field) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  if (field.value.is_number()) return field.number();
  const std::string_view expected = R"(a number, "inf" or "-inf")";
  const std::string word = field.text(expected);
  if (word != "inf" && word != "-inf") field.refuse(expected);
  return word == "inf" ? kInfinity : -kInfinity;
}

Json write_default(const Number& fallback) {
  if (const auto* integer = std::get_if<std::int64_t>(&fallback)) return *integer;
  const double real = std::get<double>(fallback);
  return std::isinf(real) ? Json(real < 0 ? "-inf" : "inf") : Json(real);
}

Scalar read_scalar(const std::string& name, const Json& value) {
  const Field field{value, "the scalar " + in_quotes(name)};
  field.allow_only({"type", "default"});
  const bool real = field.require("type").is_first_of("float", "int");
  std::optional<Number> fallback;
  if (const auto x = field.find("default")) fallback = read_default(*x);
  return {name, real ? ValueType::real : ValueType::integer, fallback};
}

detail::Symbols read_declarations(const Field& root) {
  detail::Symbols symbols;
  if (const auto inputs = root.find("inputs")) {
    for (const auto& [name, value] : inputs->members()) symbols.add(read_input(name, value));
  }
  if (const auto scalars = root.find("scalars")) {
    for (const auto& [name, value] : scalars->members()) symbols.add(read_scalar(name, value));
  }
  return symbols;
}

std::shared_ptr<detail::Syntax> read_text(const Field& root, const char* key, const char* absent) {
  const std::optional<Field> field = root.find(key);
  return std::make_shared<detail::Syntax>(
      detail::parse({key, field ? field->expression() : absent}));
}

}  // namespace

Variant Variant::from_json(std::string_view text, const Variant& defaults) {
  const Json document = parse_json(narrowed(text));
  const Field root{document, "the variant"};
  // First, since a newer version may have keys that this one lacks.
  check_version(root);
  root.allow_only({"version", "dtype", "key_dtype", "value_dtype", "head_dim", "value_head_dim",
                   "values_in_keys", "layout", "causal", "mask", "score", "scale", "softmax",
                   "sinks", "dropout", "inputs", "scalars"});
  auto state = std::make_shared<State>(*read_options(root, defaults).state_);
  state->declared = read_declarations(root);
  const auto mask = read_text(root, "mask", "true");
  if (const auto x = root.find("causal"); x && x->flag()) detail::require_causal(*mask);
  state->mask.text = mask;
  state->score.text = read_text(root, "score", "score");
  state->resolve();
  return Variant(std::move(state));
}

std::string Variant::to_json() const {
  Json json;
  json["version"] = kVersion;
  json["dtype"] = name_of(dtype());
  // What was never set stays so, and goes on following dtype or head_dim.
  if (state_->key_dtype) json["key_dtype"] = name_of(key_dtype());
  if (state_->value_dtype) json["value_dtype"] = name_of(value_dtype());
  json["head_dim"] = head_dim();
  if (state_->value_head_dim) json["value_head_dim"] = value_head_dim();
  if (values_in_keys()) json["values_in_keys"] = true;
  json["layout"] = name_of(layout());
  json["mask"] = detail::print_expression(mask());
  json["score"] = detail::print_expression(score());
  if (state_->scale) json["scale"] = scale();
  json["softmax"] = softmax() == Softmax::exp2 ? "exp2" : "exp";
  json["sinks"] = sinks();
  json["dropout"] = dropout();
  json["inputs"] = Json::object();
  json["scalars"] = Json::object();
  for (const Input& input : inputs()) {
    Json& entry = json["inputs"][input.name()];
    entry["dtype"] = name_of(input.dtype());
    entry["rank"] = input.rank();
  }
  for (const Scalar& scalar : scalars()) {
    Json& entry = json["scalars"][scalar.name()];
    entry["type"] = scalar.type() == ValueType::real ? "float" : "int";
    if (const auto fallback = scalar.fallback()) entry["default"] = write_default(*fallback);
  }
  return json.dump(2);
}

}  // namespace flashjit
