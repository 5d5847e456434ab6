#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/manifest/manifest.hpp"

/// The tuning database. docs/tuning.md has the format.
namespace flashjit::detail {

/// The configuration that won for one pass of one variant, at one shape on one GPU.
struct Choice {
  std::string gpu;
  std::string arch;
  Request request;  ///< its options have one pass, and what was chosen for it
  Shape shape;
  double seconds = 0;
  double default_seconds = 0;

  [[nodiscard]] const PassFlag& pass() const;
  /// Whether `other` plans this pass with the kernels that were tuned, at some shape.
  [[nodiscard]] bool concerns(const Request& other) const;
  /// The options of `other` with this choice beneath them; nothing if the two cannot be joined.
  [[nodiscard]] std::optional<PlanOptions> beneath(const Request& other, const Shape& at) const;
  [[nodiscard]] std::string str() const;
};

struct Choices {
  std::vector<Choice> usable;
  std::vector<std::string> refusals;  ///< one for each entry that this release does not accept

  /// The one for this pass of `request`, if any. `shape` has its defaults filled in.
  [[nodiscard]] const Choice* find(const std::string& gpu, const PassFlag& pass,
                                   const Request& request, const Shape& shape) const;
};

std::string tuning_path(const std::string& cache_directory);

/// An absent file has none. Throws PlatformError for one that is damaged or of a later version.
Choices read_choices(const std::string& path);

/// Replaces those for the same GPU, kernels and class of shape, and keeps every other entry.
void store_choices(const std::string& path, const std::vector<Choice>& choices);
/// Removes it, unless another has replaced it since.
void forget_choice(const std::string& path, const Choice& choice);

/// The options to plan with. Whatever is wrong with the database is only a warning.
PlanOptions tuned_options(const std::string& path, const std::string& gpu, Request request,
                          const Shape& shape);

}  // namespace flashjit::detail
