#include "runtime/tuning/candidates.hpp"

#include <cstdlib>
#include <map>

#include "flashjit/error.hpp"
#include "generator/request.hpp"

namespace flashjit::detail {
namespace {

constexpr int kReach = 3;  // in steps of a setting
constexpr int kSplits[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128};

/// For each other setting of one kernel, the options with it lowered step by step.
std::vector<std::vector<PlanOptions>> smaller_than(const std::vector<KernelSetting>& settings,
                                                   const PlanOptions& options,
                                                   const std::string& changed) {
  std::vector<std::vector<PlanOptions>> ladders;
  for (const KernelSetting& other : settings) {
    if (other.name == changed) continue;
    std::vector<PlanOptions>& ladder = ladders.emplace_back();
    PlanOptions smaller = options;
    for (int& value = smaller.config[other.name]; ladder.size() < kReach && value > other.min;) {
      value -= other.step;
      ladder.push_back(smaller);
    }
  }
  return ladders;
}

}  // namespace

std::vector<KernelConfig> Space::configs(const PlanOptions& options) const {
  return configure(analyse_for_plan(variant_, options), complete_shape(shape_), options,
                   find_architecture(arch_));
}

PlanOptions Space::pinned(PlanOptions options) const {
  const std::vector<KernelConfig> kernels = configs(options);
  options.config.clear();
  for (const KernelConfig& kernel : kernels) {
    if (kernel.kind == KernelKind::backward) {
      options.backward_form = kernel.fused ? BackwardForm::fused : BackwardForm::split;
    }
    for (const KernelSetting& x : kernel.settings()) options.config[x.name] = x.value;
  }
  return options;
}

std::optional<PlanOptions> Space::legal(const PlanOptions& options) const {
  try {
    return pinned(options);
  } catch (const InvalidArgument&) {
    return std::nullopt;
  }
}

std::vector<PlanOptions> Space::with_room(const std::vector<KernelSetting>& settings,
                                          const PlanOptions& options,
                                          const std::string& changed) const {
  if (const auto fitting = legal(options)) return {*fitting};
  std::vector<PlanOptions> found;
  std::vector<PlanOptions> too_large;
  for (const std::vector<PlanOptions>& ladder : smaller_than(settings, options, changed)) {
    for (const PlanOptions& smaller : ladder) {
      if (const auto fitting = legal(smaller)) {
        found.push_back(*fitting);
        break;
      }
    }
    if (!ladder.empty()) too_large.push_back(ladder.front());
  }
  if (!found.empty()) return found;
  // Another warpgroup, for one, takes room from two settings.
  for (const PlanOptions& halfway : too_large) {
    for (const std::vector<PlanOptions>& ladder : smaller_than(settings, halfway, changed)) {
      for (const PlanOptions& smaller : ladder) {
        if (const auto fitting = legal(smaller)) return {*fitting};
      }
    }
  }
  return {};
}

std::vector<PlanOptions> Space::neighbours(const PlanOptions& centre) const {
  std::multimap<int, PlanOptions> by_rank;
  if (centre.backward) {
    PlanOptions other = centre;
    other.config.clear();
    other.backward_form =
        centre.backward_form == BackwardForm::fused ? BackwardForm::split : BackwardForm::fused;
    // Some kernels have only the split form.
    const auto fitting = legal(other);
    if (fitting && fitting->backward_form == other.backward_form) by_rank.emplace(0, *fitting);
  }
  for (const int splits : kSplits) {
    PlanOptions other = centre;
    other.num_splits = splits;
    if (!centre.decode || splits == centre.num_splits) continue;
    if (const auto fitting = legal(other)) by_rank.emplace(0, *fitting);
  }
  for (const KernelConfig& kernel : configs(centre)) {
    const std::vector<KernelSetting> settings = kernel.settings();
    for (const KernelSetting& setting : settings) {
      for (int value = setting.min; value <= setting.max; value += setting.step) {
        const int rank = std::abs(value - setting.value) / setting.step;
        if (rank == 0 || rank > kReach) continue;
        PlanOptions other = centre;
        other.config[setting.name] = value;
        for (const PlanOptions& fitting : with_room(settings, other, setting.name))
          by_rank.emplace(rank, fitting);
      }
    }
  }
  std::vector<PlanOptions> all;
  for (const auto& ranked : by_rank) all.push_back(ranked.second);
  return all;
}

}  // namespace flashjit::detail
