#include "runtime/tuning/candidates.hpp"

#include <cstdlib>
#include <map>

#include "flashjit/error.hpp"
#include "generator/request.hpp"

namespace flashjit::detail {
namespace {

constexpr int kReach = 3;  // in steps of a setting
constexpr int kSplits[] = {1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128};

std::string_view kernel_of(std::string_view setting) {
  return setting.substr(0, setting.find('.'));
}

/// For each other setting of the changed one's kernel, the options with it lowered step by step.
std::vector<std::vector<PlanOptions>> smaller_than(const std::vector<Setting>& settings,
                                                   const PlanOptions& options,
                                                   const std::string& changed) {
  std::vector<std::vector<PlanOptions>> ladders;
  for (const Setting& other : settings) {
    if (other.name() == changed || kernel_of(other.name()) != kernel_of(changed)) continue;
    std::vector<PlanOptions>& ladder = ladders.emplace_back();
    PlanOptions smaller = options;
    for (int& value = smaller.config[other.name()]; ladder.size() < kReach && value > other.min;) {
      value -= other.step;
      ladder.push_back(smaller);
    }
  }
  return ladders;
}

}  // namespace

std::vector<Setting> Space::settings(const PlanOptions& options) const {
  return settings_of(variant_, complete_shape(shape_), options, find_architecture(arch_));
}

PlanOptions Space::pinned(PlanOptions options) const {
  const std::vector<KernelSource> emitted = units(options);
  options.config.clear();
  if (options.backward) options.backward_form = BackwardForm::fused;
  for (const KernelSource& unit : emitted) {
    if (unit.name == name_of(KernelKind::backward_dq)) options.backward_form = BackwardForm::split;
    for (const Setting& range : settings(options)) {
      if (unit.config.contains(range.name()))
        options.config[range.name()] = unit.config.at(range.name());
    }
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

std::vector<PlanOptions> Space::with_room(const PlanOptions& options,
                                          const std::string& changed) const {
  if (const auto fitting = legal(options)) return {*fitting};
  std::vector<PlanOptions> found;
  std::vector<PlanOptions> too_large;
  for (const std::vector<PlanOptions>& ladder : smaller_than(settings(options), options, changed)) {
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
    for (const std::vector<PlanOptions>& ladder :
         smaller_than(settings(options), halfway, changed)) {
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
    if (const auto fitting = legal(other)) by_rank.emplace(0, *fitting);
  }
  for (const int splits : kSplits) {
    PlanOptions other = centre;
    other.num_splits = splits;
    if (!centre.decode || splits == centre.num_splits) continue;
    if (const auto fitting = legal(other)) by_rank.emplace(0, *fitting);
  }
  for (const Setting& range : settings(centre)) {
    if (!centre.config.contains(range.name())) continue;
    for (int value = range.min; value <= range.max; value += range.step) {
      const int rank = std::abs(value - centre.config.at(range.name())) / range.step;
      if (rank == 0 || rank > kReach) continue;
      PlanOptions other = centre;
      other.config[range.name()] = value;
      for (const PlanOptions& fitting : with_room(other, range.name()))
        by_rank.emplace(rank, fitting);
    }
  }
  std::vector<PlanOptions> all;
  for (const auto& ranked : by_rank) all.push_back(ranked.second);
  return all;
}

}  // namespace flashjit::detail
