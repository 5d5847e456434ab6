#pragma once

#include <string>

#include "generator/family.hpp"

/// What the portable templates can do, as against what is fastest.
namespace flashjit::detail::portable {

constexpr int kMTileRows = 16;
constexpr int kWarpThreads = 32;
constexpr int kAddressRegisters = 32;  // the least that a thread needs beside its matrices

/// docs/tuning.md says what each does.
struct Settings {
  // Name, default, and {min, max, step} in forward, backward, backward_dq and decode.
  Setting tile_queries{
      "tile_queries", 128, {{16, 256, 16}, {16, 128, 16}, {16, 256, 16}, {16, 128, 16}}};
  Setting tile_keys{"tile_keys", 128, {{16, 128, 16}, {16, 256, 16}, {16, 128, 16}, {16, 256, 16}}};
  Setting warps{"warps", 4, {{1, 8}, {4, 16, 4}, {1, 8}, {1, 8}}};
  Setting score_groups{"score_groups", 1, {{}, {1, 4}, {}, {1, 8}}};
  Setting column_groups{"column_groups", 1, {{}, {1, 8}}};
  Setting blocks{"blocks", 1, {{1, 4}, {1, 4}, {1, 4}, {1, 4}}};
  Setting stages{"stages", 2, {{1, 3}, {1, 2}, {1, 2}, {2, 6}}};
  Setting queries_in_registers{"queries_in_registers", 0, {{0, 1}, {}, {}, {0, 1}}};
  Setting section_megabytes = kSectionMegabytes;
};

struct Config : KernelSpec, Settings {};

/// How warps divide a result.
struct Division {
  int row_groups;
  int column_groups;
};

/// The groups of warps that share the rows of a step's scores.
int row_groups(const Config& c);
/// Of a step's dQ in the fused form.
Division dq_division(const Config& c);
/// Whether P and dS reach dV and dK through shared memory.
bool exchanges_scores(const Config& c);
int shared_bytes(const Config& c);

/// Why the kernel cannot run with `spare_registers` beside its matrices; empty if it can.
std::string obstacle(const Config& c, int spare_registers);

/// What is fastest, in defaults.cpp.
Config default_config(const KernelSpec& spec, const Workload& work);

}  // namespace flashjit::detail::portable
