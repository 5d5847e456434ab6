#pragma once

#include <string>

#include "generator/family.hpp"

/// What the portable templates can do, as against what is fastest.
namespace flashjit::detail::portable {

constexpr int kSlabRows = 16;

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

/// How warps divide a result.
struct Division {
  int row_groups;
  int column_groups;
};

/// The groups of warps that share the rows of a step's scores.
int row_groups(const KernelConfig& c);
/// Of a step's dQ in the fused form.
Division dq_division(const KernelConfig& c);
/// Whether P and dS reach dV and dK through shared memory.
bool exchanges_scores(const KernelConfig& c);
int shared_bytes(const KernelConfig& c);

/// Why the kernel cannot run with `spare_registers` beside its matrices; empty if it can.
std::string obstacle(const KernelConfig& c, int spare_registers);

}  // namespace flashjit::detail::portable
