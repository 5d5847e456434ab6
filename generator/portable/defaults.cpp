// The portable kernels' default configuration: the first of a list that the card has room for.
#include <algorithm>
#include <vector>

#include "generator/portable/rules.hpp"
#include "support/fail.hpp"

namespace flashjit::detail::portable {
namespace {

struct Layout {
  int tile_queries, tile_keys, warps, stages, blocks;
  int score_groups = 1;
  int column_groups = 1;
};
using Layouts = std::vector<Layout>;

/// A warp has registers for so many columns of a result. Beyond, several find the same scores.
constexpr int kWidestShare = 256;

/// A warp with 32 rows uses each fragment of K and V twice, and a second block on the
/// multiprocessor has the tensor cores while the first is at its exponentials.
Layouts forward_layouts(const Config& c) {
  if (c.value_dim > kWidestShare) {
    return {{64, 32, 8, 2, 1, 1, 2},
            {64, 32, 8, 1, 1, 1, 2},
            {32, 32, 4, 1, 1, 1, 2},
            {32, 16, 4, 1, 1, 1, 2},
            {16, 16, 2, 1, 1, 1, 2}};
  }
  return {{128, 64, 4, 2, 2}, {128, 64, 4, 1, 2}, {128, 32, 4, 2, 2}, {64, 64, 4, 2, 2},
          {64, 64, 4, 1, 2},  {128, 64, 8, 2, 1}, {128, 64, 8, 1, 1}, {128, 32, 8, 1, 1},
          {64, 64, 4, 1, 1},  {64, 32, 4, 1, 1},  {32, 32, 2, 1, 1},  {32, 16, 2, 1, 1},
          {16, 16, 1, 1, 1}};
}

/// Each addition to dQ should stand for as many keys as the registers allow.
Layouts backward_layouts(const Config& c) {
  Layouts layouts{{32, 128, 4, 2, 2}};
  if (c.head_dim % 64 == 0 && c.value_dim % 64 == 0) {
    layouts.insert(layouts.end(), {{128, 128, 8, 2, 1, 4, 2}, {64, 128, 8, 2, 1, 2, 2}});
  }
  if (c.head_dim % 128 == 0 && c.value_dim % 128 == 0) layouts.push_back({64, 64, 8, 2, 1, 2, 8});
  layouts.insert(layouts.end(), {{64, 128, 8, 2, 1},
                                 {32, 128, 8, 2, 1},
                                 {64, 64, 8, 2, 1, 2, 4},
                                 {64, 64, 8, 1, 1, 2, 4},
                                 {32, 32, 8, 2, 1, 2, 4},
                                 {32, 32, 8, 1, 1, 2, 4},
                                 {16, 16, 8, 1, 1, 1, 8}});
  return layouts;
}

/// With gathered keys. Each addition to dK and dV should stand for as many heads as there are.
Layouts gathering_layouts(bool many_rows) {
  Layouts layouts;
  if (many_rows) {
    layouts = {{64, 64, 8, 2, 1, 2, 2},
               {64, 32, 8, 2, 1, 2, 2},
               {32, 32, 8, 2, 1, 2, 4},
               {32, 32, 8, 1, 1, 2, 4}};
  }
  layouts.insert(layouts.end(), {{16, 64, 4, 2, 2, 4, 4},
                                 {16, 64, 4, 1, 2, 4, 4},
                                 {16, 32, 4, 1, 2, 2, 4},
                                 {16, 32, 4, 1, 1, 2, 4},
                                 {16, 16, 4, 1, 1, 1, 4}});
  return layouts;
}

Layouts dq_layouts(const Config& c) {
  if (c.head_dim > kWidestShare) {
    return {{64, 32, 8, 1, 1, 1, 2}, {32, 16, 4, 1, 1, 1, 2}, {16, 16, 4, 1, 1, 1, 4}};
  }
  return {{128, 64, 4, 2, 2}, {64, 64, 4, 2, 2}, {128, 64, 8, 2, 1}, {128, 32, 8, 2, 1},
          {64, 32, 4, 2, 1},  {64, 32, 4, 1, 1}, {32, 16, 2, 1, 1},  {16, 16, 1, 1, 1}};
}

/// Memory is the limit, so shared memory goes to loads in flight. With few rows the warps share
/// each tile's keys.
Layouts decode_layouts(const Config& c, bool many_rows) {
  const int groups = c.value_dim > kWidestShare ? 2 : 1;
  const int row_bytes =
      (c.head_dim + (c.values_in_keys ? 0 : c.value_dim)) * static_cast<int>(size_of(c.types.key));
  Layouts layouts;
  const auto add = [&](int rows, int keys, int score_groups) {
    const int warps = rows / kMTileRows * score_groups * groups;
    for (const auto& [stages, blocks] : {std::pair{3, 2}, {2, 2}, {4, 1}, {3, 1}, {2, 1}}) {
      if (stages > 3 && c.kind == KernelKind::forward) continue;
      // Timed on 16-bit caches, a third stage made memory slower.
      if (stages > 2 && blocks > 1 && !c.types.has_fp8() && keys * row_bytes >= 32 << 10) continue;
      layouts.push_back({rows, keys, warps, stages, blocks, score_groups, groups});
    }
  };
  if (many_rows) {
    add(64, 64, 1);
    add(64, 32, 1);
  }
  if (row_bytes <= 256) add(kMTileRows, 128, 4);
  for (int keys = 64 / groups; keys >= kMTileRows; keys /= 2)
    add(kMTileRows, keys, keys / kMTileRows);
  return layouts;
}

Layouts layouts_for(const Config& c, const Workload& work) {
  const bool many_rows = c.prefill || work.packed_rows > kMTileRows;
  if (c.packs_heads())
    return c.attends() ? decode_layouts(c, many_rows) : gathering_layouts(many_rows);
  if (c.kind == KernelKind::forward) return forward_layouts(c);
  return c.keys_outer() ? backward_layouts(c) : dq_layouts(c);
}

}  // namespace

Config default_config(const KernelSpec& spec, const Workload& work) {
  Config config{spec, {}};
  // fp8 is widened in registers, and the queries follow it to fp16.
  if (config.types.has_fp8()) config.types.score = fp16;
  const int spare = 56 + (work.busy ? 16 : 0) + (config.types.score == fp32 ? 24 : 0);
  std::string reason;
  for (const Layout& layout : layouts_for(config, work)) {
    if (!config.suits_lists(layout.tile_queries, layout.tile_keys)) continue;
    config.tile_queries = layout.tile_queries;
    config.tile_keys = layout.tile_keys;
    config.warps = layout.warps;
    config.stages = layout.stages;
    config.blocks = layout.blocks;
    config.score_groups = layout.score_groups;
    config.column_groups = layout.column_groups;
    reason = obstacle(config, spare);
    if (!reason.empty()) continue;
    Config holding = config;
    holding.queries_in_registers = 1;
    const bool may_hold = config.attends() && config.types.score != fp32;
    return may_hold && obstacle(holding, spare + 16).empty() ? holding : config;
  }
  fail("with {} and heads of {} and {}, even the smallest {} kernel {}", name_of(config.types.key),
       config.head_dim, config.value_dim, name_of(config.role()), reason);
}

}  // namespace flashjit::detail::portable
