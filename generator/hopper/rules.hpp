#pragma once

#include "generator/family.hpp"

/// What the Hopper templates can do, as against what is fastest.
namespace flashjit::detail::hopper {

constexpr int kAtomColumns = 64;
constexpr int kGroupRows = 64;
constexpr int kAssistantRegisters = 56;
constexpr int kMaxSharedBytes = 232448;
constexpr int kGroupThreads = 128;
constexpr int kGroupWarps = 4;
constexpr int kAddressRegisters = 26;  // the least that a consumer needs beside its matrices

/// docs/tuning.md says what each does.
struct Settings {
  // Name, default, and {min, max, step} in forward, backward, backward_dq and decode.
  Setting tile_queries{"tile_queries", 128, {{64, 192, 64}, {}, {64, 192, 64}, {64, 128, 64}}};
  Setting tile_keys{"tile_keys", 128, {{32, 240, 16}, {}, {32, 240, 16}, {32, 128, 32}}};
  Setting tile_heads{"tile_heads", 1, {{1, 8}}, true};
  Setting stages{"stages", 2, {{1, 4}, {2, 4}, {2, 4}, {2, 6}}};
  Setting value_stages{"value_stages", 2, {{1, 4}, {2, 4}, {1, 4}, {2, 6}}};
  Setting item_stages{"item_stages", 1, {{1, 2}, {1, 2}, {1, 2}}};
  Setting guess_peaks{"guess_peaks", 0, {{0, 1}}};
  Setting early_weights{"early_weights", 0, {{0, 1}}};
  Setting staged_output{"staged_output", 0, {{0, 1}}};
  Setting relay{"relay", 0, {{0, 1}, {0, 1}, {0, 1}}};
  Setting clear_dq_ahead{"clear_dq_ahead", 0, {{}, {0, 1}}};
  Setting store_ds{"store_ds", 0, {{}, {0, 1}}, true};
  Setting producer_registers{"producer_registers", 40, {{24, 56, 8}, {24, 56, 8}, {24, 56, 8}}};
  Setting section_megabytes = kSectionMegabytes;
};

struct Config : KernelSpec, Settings {};

/// One consumer has too few registers for both dK and dV, or dQ does not split evenly, or the
/// lists have no room for 128 keys in a tile.
bool is_wide(const KernelSpec& c);
/// Of the backward pass: each of two consumers has half of a gradient's columns, as one lacks the
/// registers for it all. That is how heads wider than 256 run, and gathered keys.
bool halves_columns(const KernelSpec& c);
/// Such a kernel has only this configuration.
Config with_halved_columns(const KernelSpec& spec);
/// Whether the heads' sizes suit it.
bool can_halve_columns(const KernelSpec& spec);
/// How many consumers share the output's columns, and so the same rows.
int column_groups(const Config& c);
/// Where V is the front of K, the wide loop loads so many columns apart from the rest; else 0.
int front_columns(const Config& c);
/// The most heads of a group that a forward tile stacks: a power of two.
int stacked_heads(const Config& c, const Workload& work);
/// The columns of all the sums that a consumer keeps through an item.
int summed_columns(const Config& c);
int consumers(const Config& c);
/// Those that store O, add dQ or widen fp8: up to two of the producers, or a warpgroup.
int assistant_warps(const Config& c);
int warpgroups(const Config& c);
/// How far the loads can be ahead of the consumers.
int steps_in_flight(const Config& c);
/// Where dQ runs a step late, it still needs an item's K while the next item starts.
int held_key_stages(const Config& c);
int queue_depth(const Config& c);
int consumer_registers(const Config& c);
/// For a tile of the score function's input; 0 if it is not staged.
int staging_bytes(const Config& c);
int shared_bytes(const Config& c);
/// The registers of a consumer thread that hold matrices, which cannot be spilled.
int matrix_registers(const Config& c);
/// See templates/hopper/stored_ds.cuh.
bool passes_ds(const Config& c, const Workload& work);
/// Whether shared memory and registers suffice.
bool fits(const Config& config);

// What is fastest, in defaults.cpp.
Suitability suitability(const KernelSpec& spec, const Workload& work);
bool fuses(const KernelSpec& spec, const Workload& work, const PlanOptions& options);
Config default_config(const KernelSpec& spec, const Workload& work);

std::shared_ptr<const Launcher> make_launcher(const Config& c);
/// The header ptx/wgmma_shapes.cuh: the matrix instructions that this kernel issues.
std::string emit_wgmma_shapes(const Config& config);

}  // namespace flashjit::detail::hopper
