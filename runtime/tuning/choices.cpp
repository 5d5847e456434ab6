#include "runtime/tuning/choices.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <memory>
#include <mutex>

#include <nlohmann/json.hpp>

#include "flashjit/inspect.hpp"
#include "generator/request.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/fork.hpp"
#include "support/log.hpp"

namespace flashjit::detail {
namespace {

constexpr int kVersion = 1;

constexpr std::pair<const char*, std::int64_t Shape::*> kExtents[] = {
    {"batch", &Shape::batch},
    {"heads", &Shape::heads},
    {"kv_heads", &Shape::kv_heads},
    {"seq_q", &Shape::seq_q},
    {"seq_k", &Shape::seq_k}};

/// What shapes must share to share a choice.
std::array<std::int64_t, 4> class_of(const Request& request, const PassFlag& pass,
                                     const Shape& shape) {
  // Each extent is rounded by itself, so that a caller who plans for powers of two stays in class.
  const auto bits = [](std::int64_t extent) -> std::int64_t {
    return std::bit_width(static_cast<std::uint64_t>(extent - 1));
  };
  const std::int64_t sharing = request.variant.layout() == Layout::thd ? bits(shape.batch) : 0;
  // In decoding, Shape::seq_k is one request's in every layout.
  const bool decode = pass.wanted == &PlanOptions::decode;
  return {bits(shape.seq_q) - sharing, bits(shape.seq_k) - (decode ? 0 : sharing),
          bits(shape.batch) + bits(shape.heads), shape.heads / shape.kv_heads};
}

bool serves(const Choice& choice, const std::string& gpu, const PassFlag& pass,
            const Request& request, const Shape& shape) {
  return choice.gpu == gpu && choice.pass().wanted == pass.wanted &&
         class_of(choice.request, pass, choice.shape) == class_of(request, pass, shape) &&
         choice.concerns(request);
}

Json json_of(const Choice& choice) {
  Json entry{{"gpu", choice.gpu}, {"architecture", choice.arch}};
  for (const auto& [name, extent] : kExtents) entry["shape"][name] = choice.shape.*extent;
  entry["plan"] = entry_of(choice.request);
  entry["seconds"] = choice.seconds;
  entry["default_seconds"] = choice.default_seconds;
  return entry;
}

Choice read_choice(const Field& entry) {
  entry.allow_only({"gpu", "architecture", "shape", "plan", "seconds", "default_seconds"});
  const Field plan = entry.require("plan");
  const Request request = read_entry(plan);
  const PlanOptions& options = request.options;
  if (options.forward + options.backward + options.decode != 1) plan.refuse("one pass");
  Choice choice{entry.require("gpu").text("a name"),
                entry.require("architecture").text("an architecture"),
                request,
                {},
                entry.require("seconds").number(),
                entry.require("default_seconds").number()};
  const Field shape = entry.require("shape");
  shape.allow_only({"batch", "heads", "kv_heads", "seq_q", "seq_k"});
  for (const auto& [name, extent] : kExtents) choice.shape.*extent = shape.require(name).integer();
  try {
    choice.shape = complete_shape(choice.shape);
  } catch (const InvalidArgument& error) {
    fail("{}: {}", entry.path, error.what());
  }
  return choice;
}

/// Refuses a document whose frame is wrong. Its entries are judged one by one.
Json parse_database(const std::optional<std::string>& text, const std::string& path,
                    bool to_rewrite) {
  if (!text) return {{"version", kVersion}, {"entries", Json::array()}};
  try {
    Json document = to_rewrite ? parse_for_rewriting(*text, "it") : parse_json(*text, "it");
    const Field root{document, "it"};
    (void)root.require("version");
    root.check_version(kVersion);
    root.allow_only({"version", "entries"});
    const Field entries = root.require("entries");
    if (!entries.value.is_array()) entries.refuse("a list");
    return {{"version", kVersion}, {"entries", entries.value}};
  } catch (const InvalidArgument& error) {
    fail<PlatformError>(
        "the tuning database '{}' is damaged or not for this release: {}. It is left as it is; "
        "mend it or move it away",
        path, error.what());
  }
}

Choices choices_in(const std::optional<std::string>& text, const std::string& path) {
  const Json document = parse_database(text, path, false);
  Choices choices;
  for (const Field& entry : Field{document["entries"], "'" + path + "'"}.items()) {
    try {
      choices.usable.push_back(read_choice(entry));
    } catch (const InvalidArgument& error) {
      choices.refusals.emplace_back(error.what());
    }
  }
  return choices;
}

/// Parses and warns only when the file has changed since the last plan.
std::shared_ptr<const Choices> current_choices(const std::string& path) {
  struct Seen {
    std::optional<std::string> text;
    std::shared_ptr<const Choices> choices;
  };
  static Mutex mutex;
  auto& by_path = once([] { return std::map<std::string, Seen>(); });
  const std::optional<std::string> text = read_file(path);
  std::unique_lock lock(mutex);
  Seen& seen = by_path[path];
  if (seen.choices && seen.text == text) return seen.choices;
  const auto choices = std::make_shared<Choices>();
  std::string damage;
  try {
    *choices = choices_in(text ? text : read_if_present(path), path);
  } catch (const PlatformError& error) {
    damage = error.what();
  }
  seen = {text, choices};
  lock.unlock();
  if (!damage.empty()) log(LogLevel::warning, "{}. Plans take the default configurations", damage);
  for (const std::string& refusal : choices->refusals) {
    log(LogLevel::warning, "a tuned configuration is not used: {}", refusal);
  }
  return choices;
}

void edit_entries(const std::string& path, const std::function<void(Json::array_t&)>& edit) {
  update_file(path, [&](const std::optional<std::string>& text) {
    Json document = parse_database(text, path, true);
    edit(document["entries"].get_ref<Json::array_t&>());
    // Growing past a limit must not make a good file unreadable.
    std::string edited = document.dump(2) + "\n";
    (void)parse_json(edited, "the extended " + path);
    return edited;
  });
}

bool replaces(const Choice& choice, const Json& entry) {
  try {
    return entry.is_object() && serves(read_choice({entry, ""}), choice.gpu, choice.pass(),
                                       choice.request, choice.shape);
  } catch (const InvalidArgument&) {
    return false;  // it may be of use to another release
  }
}

}  // namespace

const PassFlag& Choice::pass() const {
  return *std::ranges::find_if(kPasses,
                               [&](const PassFlag& x) { return request.options.*x.wanted; });
}

// The emitted source is the judge, so that names, spelling and run-time values play no part.
bool Choice::concerns(const Request& other) const {
  if (!(other.options.*pass().wanted) || other.variant.head_dim() != request.variant.head_dim()) {
    return false;
  }
  const PlanOptions wanted = only_pass(pass(), other.options);
  // A choice by the class of shape would make a request's bits depend on its batch.
  if (wanted.batch_invariant || wanted.deterministic != request.options.deterministic) return false;
  const auto sources = [&](const Variant& variant, PlanOptions options) {
    options.config.clear();
    options.backward_form = BackwardForm::automatic;
    options.num_splits = 0;
    std::string text;
    for (const KernelSource& unit : emit(variant, shape, options, arch)) text += unit.source;
    return text;
  };
  try {
    return sources(request.variant, request.options) == sources(other.variant, wanted);
  } catch (const InvalidArgument&) {
    return false;
  }
}

std::optional<PlanOptions> Choice::beneath(const Request& other, const Shape& at) const {
  const PlanOptions& chosen = request.options;
  PlanOptions options = other.options;
  if (chosen.backward) {
    if (options.backward_form == BackwardForm::automatic)
      options.backward_form = chosen.backward_form;
    if (options.backward_form != chosen.backward_form) return std::nullopt;
  }
  if (options.num_splits == 0) options.num_splits = chosen.num_splits;
  options.config.insert(chosen.config.begin(), chosen.config.end());
  try {
    (void)emit(other.variant, at, only_pass(pass(), options), arch);
    return options;
  } catch (const InvalidArgument& error) {
    // With overrides of the caller's, the fault need not be the entry's.
    log(other.options.config.empty() ? LogLevel::warning : LogLevel::info,
        "a tuned configuration is not used: {}: {}", request.place, error.what());
    return std::nullopt;
  }
}

std::string Choice::str() const {
  return fmt::format("{}, batch {}, {}/{} heads, {} x {} tokens: {:.4g} us for {:.4g} us by {}",
                     gpu, shape.batch, shape.heads, shape.kv_heads, shape.seq_q, shape.seq_k,
                     seconds * 1e6, default_seconds * 1e6, entry_text(request));
}

const Choice* Choices::find(const std::string& gpu, const PassFlag& pass, const Request& request,
                            const Shape& shape) const {
  const auto found = std::ranges::find_if(
      usable, [&](const Choice& choice) { return serves(choice, gpu, pass, request, shape); });
  return found == usable.end() ? nullptr : &*found;
}

std::string tuning_path(const std::string& cache_directory) {
  return cache_directory + "/tuning.json";
}

Choices read_choices(const std::string& path) { return choices_in(read_if_present(path), path); }

void store_choices(const std::string& path, const std::vector<Choice>& choices) {
  edit_entries(path, [&](Json::array_t& entries) {
    for (const Choice& choice : choices) {
      const Json entry = json_of(choice);
      if (std::ranges::count(entries, entry) > 0) continue;
      std::erase_if(entries, [&](const Json& old) { return replaces(choice, old); });
      entries.push_back(entry);
    }
  });
}

void forget_choice(const std::string& path, const Choice& choice) {
  edit_entries(path, [&](Json::array_t& entries) {
    std::erase_if(entries, [&](const Json& entry) {
      return replaces(choice, entry) && json_of(read_choice({entry, ""})) == json_of(choice);
    });
  });
}

PlanOptions tuned_options(const std::string& path, const std::string& gpu, Request request,
                          const Shape& shape) {
  const std::shared_ptr<const Choices> choices = current_choices(path);
  for (const PassFlag& pass : kPasses) {
    const Choice* choice = choices->find(gpu, pass, request, shape);
    if (choice == nullptr) continue;
    if (std::optional<PlanOptions> options = choice->beneath(request, shape)) {
      log(LogLevel::info, "tuned: {}", choice->str());
      request.options = std::move(*options);
    }
  }
  return request.options;
}

}  // namespace flashjit::detail
