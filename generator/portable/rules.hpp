#pragma once

#include <string>

#include "generator/family.hpp"

/// What the portable templates can do, as against what is fastest.
namespace flashjit::detail::portable {

constexpr int kSlabRows = 16;
constexpr int kWarpThreads = 32;
constexpr int kAddressRegisters = 32;  // the least that a thread needs beside its matrices

/// docs/tuning.md says what each does.
struct Settings {
  Setting tile_queries{"tile_queries",
                       128,
                       {.forward{16, 256, 16},
                        .backward{16, 128, 16},
                        .backward_dq{16, 256, 16},
                        .decode{16, 128, 16}}};
  Setting tile_keys{"tile_keys",
                    128,
                    {.forward{16, 128, 16},
                     .backward{16, 256, 16},
                     .backward_dq{16, 128, 16},
                     .decode{16, 256, 16}}};
  Setting warps{
      "warps", 4, {.forward{1, 8}, .backward{4, 16, 4}, .backward_dq{1, 8}, .decode{1, 8}}};
  Setting score_groups{"score_groups", 1, {.backward{1, 4}, .decode{1, 8}}};
  Setting column_groups{"column_groups", 1, {.backward{1, 8}}};
  Setting blocks{"blocks", 1, {.forward{1, 4}, .backward{1, 4}, .backward_dq{1, 4}, .decode{1, 4}}};
  Setting stages{"stages", 2, {.forward{1, 3}, .backward{1, 2}, .backward_dq{1, 2}, .decode{2, 6}}};
  Setting queries_in_registers{"queries_in_registers", 0, {.forward = kSwitch, .decode = kSwitch}};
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
Config default_config(const KernelSpec& spec, const Workload& work, const PlanOptions& options);

}  // namespace flashjit::detail::portable
