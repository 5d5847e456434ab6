#include <cmath>
#include <limits>

#include <nlohmann/json.hpp>

#include "generator/expr/names.hpp"
#include "generator/json.hpp"
#include "generator/variant_state.hpp"

namespace flashjit {
namespace {

using detail::Field;
using detail::in_quotes;
using detail::Json;

constexpr int kVersion = 1;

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
    variant = variant.softmax(x->choice({"exp2", "exp"}) == 0 ? Softmax::exp2 : Softmax::exp);
  }
  if (const auto x = root.find("sinks")) variant = variant.sinks(x->flag());
  if (const auto x = root.find("dropout")) variant = variant.dropout(x->number());
  if (const auto x = root.find("block_size")) {
    const std::vector<Field> sizes = x->items();
    if (sizes.empty() || sizes.size() > 2) x->refuse("[queries, keys], or one number for both");
    variant = variant.block_size(sizes.front().integer(), sizes.back().integer());
  }
  if (const auto x = root.find("max_score")) variant = variant.max_score(x->flag());
  if (const auto x = root.find("full_blocks")) variant = variant.full_blocks(x->flag());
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
  const bool real = field.require("type").choice({"float", "int"}) == 0;
  std::optional<Number> fallback;
  if (const auto x = field.find("default")) fallback = read_default(*x);
  return {name, real ? ValueType::real : ValueType::integer, fallback};
}

detail::Symbols read_declarations(const Field& root) {
  detail::Symbols symbols;
  if (const auto inputs = root.find("inputs")) {
    for (const auto& [name, x] : inputs->members()) symbols.add(read_input(name, x.value));
  }
  if (const auto scalars = root.find("scalars")) {
    for (const auto& [name, x] : scalars->members()) symbols.add(read_scalar(name, x.value));
  }
  return symbols;
}

std::shared_ptr<detail::Syntax> read_text(const Field& root, const char* key, const char* absent) {
  const std::optional<Field> field = root.find(key);
  return std::make_shared<detail::Syntax>(
      detail::parse({key, field ? field->expression() : absent}));
}

}  // namespace

std::vector<std::string_view> detail::variant_keys() {
  return {"version",        "dtype",          "key_dtype",  "value_dtype", "head_dim",
          "value_head_dim", "values_in_keys", "layout",     "causal",      "mask",
          "score",          "scale",          "softmax",    "sinks",       "dropout",
          "inputs",         "scalars",        "block_size", "full_blocks", "max_score"};
}

Variant Variant::from_json(std::string_view text, const Variant& defaults) {
  const Json document = detail::parse_json(text, "the variant");
  const Field root{document, "the variant"};
  root.check_version(kVersion);
  root.allow_only(detail::variant_keys());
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
  if (block_size().q != 0) json["block_size"] = {block_size().q, block_size().kv};
  if (max_score()) json["max_score"] = true;
  if (full_blocks()) json["full_blocks"] = true;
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
