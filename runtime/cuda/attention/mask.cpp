#include "runtime/cuda/attention/mask.hpp"

#include <algorithm>
#include <cmath>

#include "generator/analysis/cost.hpp"
#include "runtime/cuda/attention/layout.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr int kWarpThreads = 32;
constexpr int kWarpsInBlock = fj::kRowThreads / kWarpThreads;
constexpr int kResidentWarps = 32;  // on a multiprocessor, about
constexpr std::size_t kCounterBytes = 256;
constexpr std::size_t kBitsBytes = fj::kCellSize * sizeof(fj::u64);  // of a cell, for one reader

// The bounds that docs/tile-analysis.md states.
constexpr double kMostCells = 1 << 25;
constexpr double kMostDenseCells = 1 << 28;
constexpr double kLeastPoolBytes = 16 << 20;
constexpr double kMostPoolBytes = 256 << 20;
constexpr double kPoolBytesPerQuery = 128;

// A cheap mask's table repays its launches only from so many cells on, in all heads together.
constexpr double kEnoughCells = 1 << 16;

int groups_in(int cells) { return (cells + fj::kCellsInGroup - 1) / fj::kCellsInGroup; }

std::uint32_t blocks_for(double warps) {
  return static_cast<std::uint32_t>((warps + kWarpsInBlock - 1) / kWarpsInBlock);
}

}  // namespace

struct MaskKernels::Sizes {
  fj::MaskTable table{};  ///< without its addresses
  int entries, heads;     ///< of the planes
  double cells;
  std::size_t summary_bytes;
  std::size_t query_groups_bytes, key_groups_bytes, cells_bytes;

  /// The cells are there twice: as the table, and at worst as undecided.
  [[nodiscard]] std::size_t index_bytes() const {
    return kCounterBytes + query_groups_bytes + key_groups_bytes + 2 * cells_bytes;
  }
};

MaskKernels::MaskKernels(std::shared_ptr<Gpu> gpu, const Module* module, const Analysis& analysis)
    : gpu_(std::move(gpu)),
      summaries_(analysis.tiles.summaries),
      planes_(analysis),
      packed_(analysis.variant.layout() == Layout::thd),
      is_dense_(std::ranges::any_of(summaries_, along_both, &Summary::axis)),
      is_costly_(is_dense_ || cost_of(analysis.tiles.residual) > kMostCheapCost) {
  if (module == nullptr) return;
  summarise_ = module->kernel("summarise", fj::kRowThreads, 0);
  classify_ = module->kernel("classify_cells", fj::kRowThreads, 0);
  evaluate_ = module->kernel("evaluate_cells", fj::kRowThreads, 0);
  classify_.starts_early = evaluate_.starts_early = true;
}

MaskKernels::Sizes MaskKernels::sizes_of(const fj::Problem& problem) const {
  Sizes s{};
  fj::MaskTable& table = s.table;
  table.q_cells = count_slots(problem.q, fj::kCellSize, problem.batch);
  table.kv_cells = count_slots(problem.kv, fj::kCellSize, problem.batch);
  for (std::size_t i = 0; i < summaries_.size(); ++i) {
    const auto& [value, axis, per_batch, per_head] = summaries_[i];
    const int slots = axis == Axis::query ? table.q_cells : axis == Axis::key ? table.kv_cells : 0;
    const double cells =
        (per_batch && !packed_ ? problem.batch : 1.0) * (per_head ? problem.heads : 1) * slots;
    table.first_summary[i + 1] =
        checked_count(table.first_summary[i] + cells, "tiles of mask inputs");
  }
  s.summary_bytes =
      aligned(std::size_t{fj::kSummaryCellBytes} * table.first_summary[summaries_.size()]);
  s.entries = planes_.per_batch ? problem.batch : 1;
  s.heads = planes_.per_head ? problem.heads : 1;
  const double planes = 1.0 * s.entries * s.heads;
  s.cells = planes * table.q_cells * table.kv_cells;
  // Cut to what the largest table has, so that the sizes never fall as the call grows.
  const auto bytes = [&](double count, std::size_t each) {
    return aligned(
        static_cast<std::size_t>(std::min(count, is_dense_ ? kMostDenseCells : kMostCells)) * each);
  };
  s.query_groups_bytes = bytes(planes * table.q_cells * groups_in(table.kv_cells), 1);
  s.key_groups_bytes = bytes(planes * table.kv_cells * groups_in(table.q_cells), 1);
  s.cells_bytes = bytes(s.cells, sizeof(fj::u32));
  return s;
}

std::size_t MaskKernels::table_bytes(const fj::Problem& problem, MaskReaders readers) const {
  if (summarise_.function == nullptr) return 0;
  const Sizes s = sizes_of(problem);
  const double queries = (packed_ ? 1.0 : problem.batch) * problem.heads * problem.q.rows;
  // A dense tensor's bits are smaller than it is.
  const double room =
      is_dense_
          ? kMostDenseCells
          : std::clamp(kPoolBytesPerQuery * queries, kLeastPoolBytes, kMostPoolBytes) / kBitsBytes;
  const auto stored = static_cast<std::size_t>(std::min(s.cells, room)) + fj::kSharedCells;
  return s.summary_bytes + s.index_bytes() +
         stored * kBitsBytes * (int{readers.queries} + int{readers.keys});
}

std::size_t MaskKernels::workspace_bytes(const fj::Problem& problem, MaskReaders readers) const {
  if (summarise_.function == nullptr) return 0;
  const Sizes s = sizes_of(problem);
  const double uses =
      (packed_ ? 1.0 : problem.batch) * problem.heads * s.table.q_cells * s.table.kv_cells;
  return is_costly_ || uses >= kEnoughCells ? table_bytes(problem, readers) : s.summary_bytes;
}

fj::MaskCall MaskKernels::lay_out(const fj::Problem& problem, Workspace memory,
                                  MaskReaders readers) const {
  const Sizes s = sizes_of(problem);
  if (memory.bytes < s.summary_bytes) {
    fail(
        "the mask's memory has {} bytes; expected {}, as Plan::mask_bytes says, and no fewer than "
        "{}",
        memory.bytes, table_bytes(problem), s.summary_bytes);
  }
  fj::MaskCall call{{problem, {}, s.table, {}, {}, nullptr, {}}, {}};
  fj::MaskTable& table = call.walk.mask;
  fj::MaskWork& work = call.work;
  char* next = static_cast<char*>(memory.data);
  const auto take = [&]<class T>(T*& part, std::size_t bytes) {
    part = reinterpret_cast<T*>(next);
    next += bytes;
  };
  take(table.summaries, s.summary_bytes);
  const std::size_t fixed = s.summary_bytes + s.index_bytes();
  const std::size_t each = kBitsBytes * (int{readers.queries} + int{readers.keys});
  // Packed lists have tiles that do not begin where cells do.
  if (memory.bytes < fixed + fj::kSharedCells * each || s.cells == 0 ||
      s.cells > (is_dense_ ? kMostDenseCells : kMostCells) ||
      (packed_ && problem.lists.q_block != 0)) {
    return call;
  }
  take(work.counters, kCounterBytes);
  take(table.by_queries.groups, s.query_groups_bytes);
  take(table.by_keys.groups, s.key_groups_bytes);
  take(table.cells, s.cells_bytes);
  work.zero_bytes = (problem.lists.q_block != 0 ? next : reinterpret_cast<char*>(table.cells)) -
                    reinterpret_cast<char*>(work.counters);
  take(work.undecided, s.cells_bytes);
  work.capacity =
      static_cast<fj::u32>(std::min<std::size_t>((memory.bytes - fixed) / each, kMostDenseCells));
  if (readers.queries) take(table.by_queries.bits, work.capacity * kBitsBytes);
  if (readers.keys) take(table.by_keys.bits, work.capacity * kBitsBytes);
  work.entries = std::max(s.entries, problem.lists.entries);
  work.heads = problem.lists.groups > 1 ? problem.heads : s.heads;
  return call;
}

fj::MaskTable MaskKernels::prepared(const fj::Problem& problem, Workspace memory) const {
  return summarise_.function == nullptr ? fj::MaskTable{} : lay_out(problem, memory, {}).walk.mask;
}

fj::MaskTable MaskKernels::prepare(const fj::Problem& problem, const Bindings& bindings,
                                   Workspace memory, MaskReaders readers, Stream stream) const {
  if (summarise_.function == nullptr) return {};
  fj::MaskCall call = lay_out(problem, memory, readers);
  const fj::MaskTable& table = call.walk.mask;
  fj::MaskWork& work = call.work;
  const Gpu::Scope scope(*gpu_);
  const double all_warps = gpu_->num_multiprocessors() * kResidentWarps;
  constexpr double kZerosPerWarp = 4096;
  const double clearing =
      std::min(std::ceil(static_cast<double>(work.zero_bytes) / kZerosPerWarp), all_warps);
  gpu_->start(summarise_,
              blocks_for(std::max<double>(table.first_summary[summaries_.size()], clearing)),
              stream, &call, &bindings);
  if (table.cells == nullptr) return table;

  const double rows = 1.0 * work.entries * work.heads * table.q_cells;
  work.warps_in_row =
      std::clamp(static_cast<int>(2 * all_warps / rows), 1, groups_in(table.kv_cells));
  gpu_->start(classify_, blocks_for(checked_count(rows * work.warps_in_row, "tiles")), stream,
              &call, &bindings);
  gpu_->start(evaluate_, blocks_for(std::min(rows * table.kv_cells, all_warps)), stream, &call,
              &bindings);
  return table;
}

}  // namespace flashjit::detail
