#pragma once

#include <optional>
#include <string>
#include <vector>

#include "flashjit/inspect.hpp"
#include "generator/config.hpp"

namespace flashjit::detail {

/// The legal configurations of one pass. Each is a PlanOptions that leaves nothing to the defaults.
class Space {
 public:
  Space(Variant variant, const Shape& shape, std::string arch)
      : variant_(std::move(variant)), shape_(shape), arch_(std::move(arch)) {}

  [[nodiscard]] std::vector<KernelSource> units(const PlanOptions& options) const {
    return emit(variant_, shape_, options, arch_);
  }
  /// `options` with every open choice made as a plan would make it. Throws InvalidArgument.
  [[nodiscard]] PlanOptions pinned(PlanOptions options) const;
  /// Those that change one thing, and shrink others if that takes room. Small changes come first.
  [[nodiscard]] std::vector<PlanOptions> neighbours(const PlanOptions& centre) const;

 private:
  [[nodiscard]] std::vector<KernelConfig> configs(const PlanOptions& options) const;
  [[nodiscard]] std::optional<PlanOptions> legal(const PlanOptions& options) const;
  [[nodiscard]] std::vector<PlanOptions> with_room(const std::vector<KernelSetting>& settings,
                                                   const PlanOptions& options,
                                                   const std::string& changed) const;

  Variant variant_;
  Shape shape_;
  std::string arch_;
};

}  // namespace flashjit::detail
