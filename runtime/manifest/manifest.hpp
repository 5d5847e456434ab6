#pragma once

#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/plan.hpp"
#include "generator/json.hpp"

/// Manifests: which variants a deployment plans, for which passes. docs/cache.md has the format.
namespace flashjit::detail {

/// The members of PlanOptions that ask for a pass, with their names.
struct PassFlag {
  std::string_view name;
  bool PlanOptions::* wanted;
};
inline constexpr PassFlag kPasses[] = {{"forward", &PlanOptions::forward},
                                       {"backward", &PlanOptions::backward},
                                       {"decode", &PlanOptions::decode}};

/// `options` without the other passes and what concerns only them.
PlanOptions only_pass(const PassFlag& pass, PlanOptions options);

/// A plan, apart from its shape.
struct Request {
  Variant variant;
  PlanOptions options;
  std::string place{};  ///< in its file, for messages
};

struct Manifest {
  std::vector<std::string> architectures;
  std::vector<Request> requests;  ///< with every list expanded
};

/// The passes of `passes` stand for the manifest's own. An entry that names its passes keeps those
/// among them, and is left out if there is none.
Manifest read_manifest(std::string_view text, const std::string& name,
                       const std::optional<PlanOptions>& passes = {});

/// Options with just the passes that `listed` names.
PlanOptions passes_of(const Field& listed);

/// An entry in which no list stands for several values.
Request read_entry(const Field& entry);
/// Such an entry as a front end sends it. What only planning can check is left to planning.
Request parse_request(std::string_view text);
/// The names that the plan's calls bind, as flashjit_plan_from_json gives them.
std::string slots_text(const Request& request);
/// Leaves out what no kernel depends on: the scale, the scalars' values and a dropout's own rate.
Json entry_of(const Request& request);
std::string entry_text(const Request& request);

/// Parses a file that is about to be rewritten, and refuses one with comments, which would be lost.
Json parse_for_rewriting(const std::string& text, const std::string& name);

/// Adds what the file at `path` lacks, creating it if need be. A damaged one is refused and kept.
void extend_manifest(const std::string& path, const Manifest& more);

/// Adds `request` to the manifest that FLASHJIT_RECORD names, if any. A failure is a warning.
void record(const Request& request, const std::string& arch);

}  // namespace flashjit::detail
