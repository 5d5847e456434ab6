#pragma once

#include "generator/family.hpp"

/// What the Hopper templates can do, as against what is fastest.
namespace flashjit::detail::hopper {

constexpr int kSlabColumns = 64;
constexpr int kGroupRows = 64;
constexpr int kAssistantRegisters = 56;
constexpr int kMaxSharedBytes = 232448;

class Templates final : public Family {
 public:
  [[nodiscard]] bool fuses(const KernelConfig& config, const Workload& work,
                           const PlanOptions& options) const override;
  [[nodiscard]] KernelConfig choose(KernelConfig config, const Workload& work,
                                    const PlanOptions& options) const override;
  [[nodiscard]] std::span<const Setting> settings() const override;
  [[nodiscard]] Resources resources(const KernelConfig& config) const override;
  [[nodiscard]] Algorithm algorithm(const KernelConfig& config) const override;
};

/// One consumer has too few registers for both dK and dV, or dQ does not split evenly.
bool is_wide(const KernelConfig& c);
/// How many consumers share the output's columns, and so the same rows.
int column_groups(const KernelConfig& c);
int consumers(const KernelConfig& c);
/// Those that add dQ or widen fp8: none, two of the producers, or a warpgroup of their own.
int assistant_warps(const KernelConfig& c);
/// How far the loads can be ahead of the consumers.
int steps_in_flight(const KernelConfig& c);
/// Where dQ runs a step late, it still needs an item's K while the next item starts.
int held_key_stages(const KernelConfig& c);
int queue_depth(const KernelConfig& c);
int consumer_registers(const KernelConfig& c);
int shared_bytes(const KernelConfig& c);
/// The registers of a consumer thread that hold matrices, which cannot be spilled.
int matrix_registers(const KernelConfig& c);
/// Whether shared memory and registers suffice.
bool fits(const KernelConfig& config);

/// The header ptx/wgmma_shapes.cuh: the matrix instructions that this kernel issues.
std::string emit_wgmma_shapes(const KernelConfig& config);

}  // namespace flashjit::detail::hopper
