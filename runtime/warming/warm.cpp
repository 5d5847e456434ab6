#include "runtime/warming/warm.hpp"

#include <algorithm>
#include <mutex>
#include <set>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "cache/upkeep.hpp"
#include "generator/emit/kernel.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/manifest/model.hpp"
#include "support/fail.hpp"
#include "support/file.hpp"
#include "support/log.hpp"
#include "support/thread_pool.hpp"

namespace flashjit {
namespace detail {
namespace {

bool wanted_by(const Manifest& manifest, const Choice& choice) {
  return std::ranges::count(manifest.architectures, choice.arch) > 0 &&
         std::ranges::any_of(manifest.requests,
                             [&](const Request& request) { return choice.concerns(request); });
}

std::vector<Choice> choices_for(const std::vector<Manifest>& manifests, const std::string& path) {
  Choices choices = read_choices(path);
  for (const std::string& refusal : choices.refusals) {
    log(LogLevel::warning, "a tuned configuration is not used: {}", refusal);
  }
  std::erase_if(choices.usable, [&](const Choice& choice) {
    return std::ranges::none_of(manifests, [&](const Manifest& x) { return wanted_by(x, choice); });
  });
  return choices.usable;
}

std::vector<Choice> choices_to_bring(const std::vector<Manifest>& manifests,
                                     const WarmOptions& options, const Store& target) {
  if (!options.tuning_file.empty()) {
    if (!read_if_present(options.tuning_file)) fail("there is no file '{}'", options.tuning_file);
    return choices_for(manifests, options.tuning_file);
  }
  const std::string usual = Store("").directory();
  if (usual.empty() || usual == target.directory()) return {};
  return choices_for(manifests, tuning_path(usual));
}

/// The options that plans of one pass can end up with, at each shape that matters.
std::vector<std::pair<Shape, PlanOptions>> plans_of(const Request& request, const std::string& arch,
                                                    const std::vector<Choice>& choices) {
  const std::vector<Shape> shapes = representative_shapes();
  std::vector<std::pair<Shape, PlanOptions>> plans;
  for (const Shape& shape : shapes) plans.emplace_back(shape, request.options);
  for (const Choice& choice : choices) {
    if (choice.arch != arch || !choice.concerns(request)) continue;
    const std::optional<PlanOptions> options = choice.beneath(request, choice.shape);
    if (!options) continue;
    plans.emplace_back(choice.shape, *options);
    // Its class of shapes may reach other defaults for the settings that it leaves open.
    for (const Shape& shape : shapes) plans.emplace_back(shape, *options);
  }
  return plans;
}

/// A shape that the options do not fit can never be planned, and needs nothing.
void add_kernels(const Request& request, const std::string& arch,
                 const std::vector<Choice>& choices, std::map<CacheKey, Job>& jobs) {
  std::string refusal;
  bool possible = false;
  for (const auto& [shape, options] : plans_of(request, arch, choices)) {
    try {
      for (const KernelSource& unit : emit(request.variant, shape, options, arch)) {
        jobs.try_emplace(nvrtc::key_of(unit, arch), Job{unit, arch});
      }
      possible = true;
    } catch (const InvalidArgument& error) {
      refusal = error.what();
    }
  }
  if (!possible) fail("{}: {}", request.place, refusal);
}

/// An architecture that cannot be compiled must not get into the folder's lists.
void check_architectures(const Store& store, const std::map<CacheKey, Job>& jobs) {
  std::set<std::string> checked;
  for (const auto& [key, job] : jobs) {
    if (checked.contains(job.arch) || store.read(key) || !may_compile()) continue;
    nvrtc::check_architecture(job.arch);
    checked.insert(job.arch);
  }
}

template <class Kind = PlatformError>
[[noreturn]] void refuse_warmed(const Error& error) {
  fail<Kind>(
      "the folder's list of warmed variants cannot be used. It is left as it is, and so are the "
      "kernels; mend it, or move it away and warm the folder from your own manifests. The cause: "
      "{}",
      error.what());
}

/// A rebuild gives the folder's own list as its manifest.
Manifest read_wanted(const ManifestText& given, const std::optional<PlanOptions>& passes,
                     const Store& store) try {
  return read_manifest(given.text, given.name, passes);
} catch (const InvalidArgument& error) {
  if (read_file(warmed_path(store)) == given.text) refuse_warmed<InvalidArgument>(error);
  throw;
}

/// Notes the models in `report`.
std::vector<Manifest> read_all(const std::vector<ManifestText>& texts, const WarmOptions& options,
                               const Store& store, WarmReport& report) {
  if (texts.empty()) fail("there is no manifest; expected one or more");
  std::optional<PlanOptions> passes;
  if (!options.passes.empty()) passes = passes_of({Json(options.passes), "WarmOptions::passes"});
  std::vector<Manifest> manifests;
  for (const ManifestText& given : texts) {
    const std::optional<Model> model =
        read_model(given.text, given.name, {options.dtype, options.key_dtype}, passes);
    Manifest& manifest =
        manifests.emplace_back(model ? model->manifest : read_wanted(given, passes, store));
    if (model) report.models.push_back(fmt::format("{} is {}", given.name, model->summary));
    if (manifest.requests.empty()) {
      fail("{} has no variants{}; expected one or more", given.name,
           passes ? fmt::format(" for the pass {}", fmt::join(options.passes, " or ")) : "");
    }
    if (!options.architectures.empty()) manifest.architectures = options.architectures;
    for (std::string& arch : manifest.architectures) arch = normalised(arch);
  }
  if (report.models.empty() && (options.dtype || options.key_dtype)) {
    fail(
        "{} gives its variants' types; expected no flag or option for those, which are for a "
        "model's config.json",
        texts.front().name);
  }
  return manifests;
}

void compile_all(const Store& store, const std::map<CacheKey, Job>& jobs,
                 const WarmOptions& options, WarmReport& report) {
  std::vector<const std::pair<const CacheKey, Job>*> list;
  for (const auto& job : jobs) list.push_back(&job);
  if (!std::ranges::all_of(list,
                           [&](const auto* job) { return store.read(job->first).has_value(); })) {
    store.check_writable();
  }
  Cache cache(store.directory());
  std::mutex mutex;
  if (options.progress) options.progress(report);
  ThreadPool(options.threads).run(std::ssize(list), [&](std::int64_t i, int) {
    const auto& [key, job] = *list[i];
    const Cache::Found found = nvrtc::find_or_compile(cache, job.unit, job.arch);
    // A plan can go on from memory when the disk is full; a warm-up cannot.
    const bool is_new = found.origin != Cache::Origin::disk;
    if (is_new && store.read(key) != *found.entry) store.write(key, *found.entry);
    const std::lock_guard lock(mutex);
    ++(found.origin == Cache::Origin::compiler ? report.compiled : report.cached);
    if (options.progress) options.progress(report);
  });
}

}  // namespace

std::string warmed_path(const Store& store) { return store.directory() + "/warmed.json"; }

Manifest read_warmed(const Store& store) try {
  const std::string path = warmed_path(store);
  const std::optional<std::string> text = read_if_present(path);
  return text ? read_manifest(*text, path) : Manifest{};
} catch (const Error& error) {
  refuse_warmed(error);
}

std::map<CacheKey, Job> kernels_of(const Manifest& manifest, const std::vector<Choice>& choices) {
  std::map<CacheKey, Job> jobs;
  for (const std::string& arch : manifest.architectures) {
    for (const Request& request : manifest.requests) {
      for (const PassFlag& pass : kPasses) {
        if (!(request.options.*pass.wanted)) continue;
        add_kernels({request.variant, only_pass(pass, request.options), request.place}, arch,
                    choices, jobs);
      }
    }
    // Distributed plans and merging use them whatever the passes.
    const KernelSource rows = emit_row_kernels();
    jobs.try_emplace(nvrtc::key_of(rows, arch), Job{rows, arch});
  }
  return jobs;
}

}  // namespace detail

WarmReport warm(std::string_view manifest, const WarmOptions& options) {
  return warm({ManifestText{options.manifest_name, std::string(manifest)}}, options);
}

WarmReport warm(const std::vector<ManifestText>& texts, const WarmOptions& options) {
  using namespace detail;
  if (options.threads < 0) fail("WarmOptions::threads is {}; expected 0 or more", options.threads);
  const Store store(options.cache_dir);
  if (store.directory().empty())
    fail<PlatformError>("there is no cache folder, as HOME is not set");
  WarmReport report{.directory = store.directory()};
  const std::vector<Manifest> manifests = read_all(texts, options, store, report);

  const std::string database = tuning_path(store.directory());
  const std::vector<Choice> brought = choices_to_bring(manifests, options, store);
  std::vector<Choice> choices = choices_for(manifests, database);
  std::erase_if(choices, [&, newer = Choices{brought, {}}](const Choice& old) {
    return newer.find(old.gpu, old.pass(), old.request, old.shape) != nullptr;
  });
  choices.insert(choices.end(), brought.begin(), brought.end());
  std::map<CacheKey, Job> jobs;
  for (const Manifest& manifest : manifests) jobs.merge(kernels_of(manifest, choices));
  // An empty one lists nothing that could be lost.
  if (read_file(warmed_path(store)) != "") (void)read_warmed(store);
  check_architectures(store, jobs);

  // A folder that is named for the purpose is to be copied, and read by other users.
  make_directories(store.entries_folder(), options.cache_dir.empty() ? 0700 : 0755);
  try {
    for (const Manifest& manifest : manifests) extend_manifest(warmed_path(store), manifest);
  } catch (const InvalidArgument& error) {
    refuse_warmed(error);
  }
  // First, so that the size limit spares them, and an interrupted run fails `verify`.
  std::set<CacheKey> keys;
  for (const auto& job : jobs) keys.insert(job.first);
  store.add_warmed(keys);
  report.kernels = static_cast<int>(jobs.size());
  report.tuned = static_cast<int>(choices.size());
  compile_all(store, jobs, options, report);
  if (!brought.empty()) store_choices(database, brought);
  return report;
}

}  // namespace flashjit
