#include "runtime/manifest/manifest.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include <nlohmann/json.hpp>

#include "generator/expr/names.hpp"
#include "generator/request.hpp"
#include "runtime/manifest/expansion.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"

namespace flashjit::detail {
namespace {

constexpr int kVersion = 1;
constexpr double kAnyDropout = 0.1;  // stands for all rates above 0, which share their kernels
constexpr std::string_view kDefaultArchitecture = "sm_90a";

constexpr std::string_view kPlanKeys[] = {
    "name",   "passes",     "deterministic",   "backward_form", "input_gradients",
    "config", "num_splits", "batch_invariant", "kernels",       "allow_tf32"};
constexpr std::string_view kForms[] = {"auto", "fused", "split"};  // in the order of BackwardForm

PlanOptions read_passes(const Field& object, const PlanOptions& otherwise) {
  const std::optional<Field> listed = object.find("passes");
  return listed ? passes_of(*listed) : otherwise;
}

/// `options` without the passes that `kept` lacks, and what concerns only them.
PlanOptions only_passes(const PlanOptions& kept, PlanOptions options) {
  for (const PassFlag& pass : kPasses) options.*pass.wanted &= kept.*pass.wanted;
  if (!options.backward) {
    options.backward_form = BackwardForm::automatic;
    options.deterministic = false;
    options.input_gradients.clear();
  }
  if (!options.decode) {
    options.num_splits = 0;
    options.batch_invariant = false;
  }
  return options;
}

PlanOptions read_options(const Field& entry, const PlanOptions& default_passes) {
  PlanOptions options = read_passes(entry, default_passes);
  if (const auto x = entry.find("deterministic")) options.deterministic = x->flag();
  if (const auto x = entry.find("batch_invariant")) options.batch_invariant = x->flag();
  if (const auto x = entry.find("allow_tf32")) options.allow_tf32 = x->flag();
  if (const auto x = entry.find("kernels")) {
    options.kernels = static_cast<Kernels>(x->choice({"auto", "portable"}));
  }
  if (const auto x = entry.find("num_splits")) options.num_splits = x->integer();
  if (const auto x = entry.find("backward_form")) {
    options.backward_form =
        static_cast<BackwardForm>(x->choice({std::begin(kForms), std::end(kForms)}));
  }
  if (const auto x = entry.find("input_gradients"); x && x->value.is_object()) {
    for (const auto& [name, elements] : x->members()) {
      if (!elements.value.is_number_integer()) elements.refuse("a number of elements");
      options.input_gradients.push_back({name, elements.value.get<std::int64_t>()});
    }
  } else if (x) {
    for (const Field& name : x->items()) {
      options.input_gradients.push_back({name.text("the name of an input")});
    }
  }
  if (const auto x = entry.find("config")) {
    for (const auto& [name, value] : x->members()) {
      if (!options.config.emplace(normalised(name), value.integer()).second) {
        fail("the key {} is given twice in {}", in_quotes(name), x->path);
      }
    }
  }
  return options;
}

Request request_of(const Field& entry, PlanOptions options) {
  Json text = Json::object();
  for (const auto& [name, member] : entry.members()) {
    if (std::ranges::count(kPlanKeys, normalised(name)) == 0) text[name] = member.value;
  }
  const Variant variant = Variant::from_json(text.dump());
  // Simplifying may drop every use of a declared input, which the entry's writer cannot foresee.
  const std::optional<Field> declared = entry.find("inputs");
  const std::vector<Input> used = variant.inputs();
  std::erase_if(options.input_gradients, [&](const InputGradient& gradient) {
    return declared && declared->value.contains(gradient.name) &&
           std::ranges::count(used, gradient.name, &Input::name) == 0;
  });
  return {variant, std::move(options), entry.path};
}

/// `entry` has no list left that stands for several values.
Request read_request(const Field& entry, const PlanOptions& options) {
  try {
    Request request = request_of(entry, options);
    (void)analyse_for_plan(request.variant, request.options);
    return request;
  } catch (const InvalidArgument& error) {
    fail("{}: {}", entry.path, error.what());
  }
}

/// Refuses unknown keys, and adds the entry's name to its place.
Field checked_entry(Field entry) {
  if (const auto name = entry.find("name"))
    entry.path += " (" + in_quotes(name->text("a text")) + ")";
  std::vector<std::string_view> keys = variant_keys();
  keys.insert(keys.end(), std::begin(kPlanKeys), std::end(kPlanKeys));
  entry.allow_only(keys);
  return entry;
}

std::vector<std::string> read_architectures(const Field& root) {
  const std::optional<Field> listed = root.find("architectures");
  if (!listed) return {std::string(kDefaultArchitecture)};
  std::vector<std::string> names;
  std::set<std::string> seen;
  for (const Field& item : listed->some_items()) {
    const std::string name = normalised(item.text("an architecture such as sm_90a"));
    if (seen.insert(name).second) names.push_back(name);
  }
  return names;
}

Manifest read_document(const Json& document, const std::string& name,
                       const std::optional<PlanOptions>& wanted) {
  const Field root{document, name};
  root.check_version(kVersion);
  root.allow_only({"version", "architectures", "passes", "variants"});
  Manifest manifest{read_architectures(root), {}};
  const PlanOptions passes = wanted.value_or(read_passes(root, {}));
  std::vector<Expansion> entries;
  for (const Field& entry : root.require("variants").items()) {
    entries.emplace_back(checked_entry(entry));
  }
  Expansion::check_total(entries);
  for (const Expansion& entry : entries) {
    for (std::size_t i = 0; i < entry.size(); ++i) {
      const Json values = entry[i];
      const Field field{values, entry.path()};
      PlanOptions options = read_options(field, passes);
      if (wanted) options = only_passes(*wanted, options);
      if (options.forward || options.backward || options.decode)
        manifest.requests.push_back(read_request(field, options));
    }
  }
  return manifest;
}

/// The member that `key` names in any spelling, as a list.
Json& list_in(Json& document, const std::string& key) {
  std::string spelling = key;
  for (const auto& member : document.items()) {
    if (normalised(member.key()) == key) spelling = member.key();
  }
  Json& list = document[spelling];
  if (!list.is_array()) list = list.is_null() ? Json::array() : Json::array({list});
  return list;
}

}  // namespace

PlanOptions passes_of(const Field& listed) {
  std::vector<std::string_view> names;
  for (const PassFlag& pass : kPasses) names.push_back(pass.name);
  PlanOptions options{.forward = false};
  for (const Field& item : listed.some_items()) options.*kPasses[item.choice(names)].wanted = true;
  return options;
}

PlanOptions only_pass(const PassFlag& pass, PlanOptions options) {
  PlanOptions kept{.forward = false};
  kept.*pass.wanted = options.*pass.wanted = true;
  return only_passes(kept, std::move(options));
}

Request read_entry(const Field& entry) {
  const Field checked = checked_entry(entry);
  return read_request(checked, read_options(checked, {}));
}

Request parse_request(std::string_view text) {
  const Json document = parse_json(text, "the request");
  const Field entry = checked_entry({document, "the request"});
  return request_of(entry, read_options(entry, {}));
}

std::string slots_text(const Request& request) {
  Json slots{{"inputs", Json::array()}, {"scalars", Json::array()}, {"dinputs", Json::array()}};
  for (const Input& input : request.variant.inputs()) slots["inputs"].push_back(input.name());
  for (const Scalar& scalar : request.variant.scalars()) slots["scalars"].push_back(scalar.name());
  for (const InputGradient& x : request.options.input_gradients) slots["dinputs"].push_back(x.name);
  return slots.dump();
}

Manifest read_manifest(std::string_view text, const std::string& name,
                       const std::optional<PlanOptions>& passes) {
  return read_document(parse_json(text, name), name, passes);
}

Json entry_of(const Request& request) {
  const Json& defaults = once([] { return Json::parse(Variant().to_json()); });
  const Json variant = Json::parse(request.variant.to_json());
  Json entry = Json::object();
  for (const auto& [key, value] : variant.items()) {
    const bool always = key == "dtype" || key == "head_dim";
    if (always || !defaults.contains(key) || defaults[key] != value) entry[key] = value;
  }
  entry.erase("scale");
  if (entry.contains("dropout")) entry["dropout"] = kAnyDropout;
  if (entry.contains("scalars")) {
    for (Json& scalar : entry["scalars"]) scalar.erase("default");
  }
  const PlanOptions& options = request.options;
  for (const PassFlag& pass : kPasses) {
    if (options.*pass.wanted) entry["passes"].push_back(pass.name);
  }
  if (options.deterministic) entry["deterministic"] = true;
  if (options.backward_form != BackwardForm::automatic) {
    entry["backward_form"] = kForms[static_cast<int>(options.backward_form)];
  }
  for (const InputGradient& input : options.input_gradients) {
    entry["input_gradients"].push_back(input.name);
  }
  if (options.num_splits != 0) entry["num_splits"] = options.num_splits;
  if (options.batch_invariant) entry["batch_invariant"] = true;
  if (options.kernels == Kernels::portable) entry["kernels"] = "portable";
  if (options.allow_tf32) entry["allow_tf32"] = true;
  for (const auto& [name, value] : options.config) entry["config"][name] = value;
  return entry;
}

std::string entry_text(const Request& request) { return entry_of(request).dump(); }

Json parse_for_rewriting(const std::string& text, const std::string& name) {
  Json document = parse_json(text, name);
  if (!Json::accept(text)) {
    fail("{} has comments or is UTF-16, which rewriting it would lose; expected plain JSON", name);
  }
  return document;
}

void extend_manifest(const std::string& path, const Manifest& more) {
  update_file(path, [&](const std::optional<std::string>& text) {
    // An empty file is how mktemp and touch leave one.
    const bool fresh = !text || text->empty();
    const Manifest old = fresh ? Manifest{} : read_manifest(*text, path);
    std::set<std::string> known(old.architectures.begin(), old.architectures.end());
    for (const Request& request : old.requests) known.insert(entry_text(request));
    std::vector<std::string> architectures = old.architectures;
    for (const std::string& arch : more.architectures) {
      if (known.insert(arch).second) architectures.push_back(arch);
    }
    std::vector<Json> entries;
    for (const Request& request : more.requests) {
      if (known.insert(entry_text(request)).second) entries.push_back(entry_of(request));
    }
    if (!fresh && entries.empty() && architectures == old.architectures) return *text;

    Json document = fresh ? Json{{"version", kVersion}} : parse_for_rewriting(*text, path);
    list_in(document, "architectures") = architectures;
    Json& variants = list_in(document, "variants");
    for (const Json& entry : entries) variants.push_back(entry);
    // Growing past a limit must not make a good file unreadable.
    std::string longer = document.dump(2) + "\n";
    (void)read_manifest(longer, "the extended " + path);
    return longer;
  });
}

void record(const Request& request, const std::string& arch) {
  const std::string path = environment("FLASHJIT_RECORD");
  if (path.empty()) return;
  static Mutex mutex;
  auto& recorded = once([] { return std::set<std::string>(); });
  const std::string entry = entry_text(request);
  if (const std::lock_guard lock(mutex); !recorded.insert(path + arch + entry).second) return;
  try {
    extend_manifest(path, {{arch.empty() ? std::string(kDefaultArchitecture) : arch}, {request}});
  } catch (const Error& error) {
    log(LogLevel::warning, "FLASHJIT_RECORD could not record {}: {}", entry, error.what());
  }
}

}  // namespace flashjit::detail
