#include "runtime/cuda/attention/mask_layout.hpp"

#include <algorithm>

#include "generator/analysis/cost.hpp"
#include "generator/analysis/documents.hpp"
#include "runtime/cuda/attention/layout.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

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

constexpr double kEnoughCellsToSkip = 1 << 12;

using fj::groups_in;

std::size_t bytes_of_cell(MaskReaders readers) {
  return kBitsBytes * (int{readers.queries} + int{readers.keys});
}

}  // namespace

struct MaskLayout::Sizes {
  fj::MaskTable table{};  ///< without its addresses
  double cells;
  std::size_t summary_bytes;
  std::size_t query_groups_bytes, key_groups_bytes, cells_bytes;

  /// The cells are there twice: as the table, and at worst as undecided.
  [[nodiscard]] std::size_t index_bytes() const {
    return kCounterBytes + query_groups_bytes + key_groups_bytes + 2 * cells_bytes;
  }
};

MaskLayout::MaskLayout(const Analysis& analysis)
    : summaries_(analysis.tiles.summaries),
      by_batch_(analysis, Variable::batch),
      by_head_(analysis, Variable::head),
      has_residual_(analysis.has_residual() && !analysis.gathers_keys()),
      only_skips_(analysis.tiles.only_skips),
      has_documents_(document_ids(analysis).has_value()),
      follows_documents_(follows_documents(analysis)),
      packed_(analysis.variant.layout() == Layout::thd),
      is_dense_(std::ranges::any_of(summaries_, along_both, &Summary::axis)),
      is_costly_(is_dense_ || cost_of(analysis.tiles.residual) > kMostCheapCost) {}

MaskLayout::Sizes MaskLayout::sizes_of(const fj::Problem& problem, const Bindings& bindings) const {
  Sizes s{};
  fj::MaskTable& table = s.table;
  table.q_cells = count_slots(problem.q, fj::kCellSize, problem.batch);
  table.kv_cells = count_slots(problem.kv, fj::kCellSize, problem.batch);
  table.entries = !packed_ && by_batch_.holds_for(bindings.inputs) ? problem.batch : 1;
  table.heads = by_head_.holds_for(bindings.inputs) ? problem.heads : 1;
  if (has_documents_) {
    table.first_summary[0] = checked_count(1.0 * table.entries * fj::stretches_in(problem.kv.rows),
                                           "tiles of mask inputs");
    table.has_documents = problem.batch > 0 && problem.q.rows == problem.kv.rows &&
                          problem.q.start == problem.kv.start;
  }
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
  const double planes = 1.0 * s.table.entries * s.table.heads;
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

std::size_t MaskLayout::table_bytes(const fj::Problem& problem, const Bindings& bindings,
                                    MaskReaders readers) const {
  if (!has_residual_) return 0;
  const Sizes s = sizes_of(problem, bindings);
  const double queries = (packed_ ? 1.0 : problem.batch) * problem.heads * problem.q.rows;
  // A dense tensor's bits are smaller than it is.
  const double room =
      is_dense_
          ? kMostDenseCells
          : std::clamp(kPoolBytesPerQuery * queries, kLeastPoolBytes, kMostPoolBytes) / kBitsBytes;
  const auto stored =
      static_cast<std::size_t>(only_skips_ ? 0 : std::min(s.cells, room)) + fj::kSharedCells;
  return s.summary_bytes + s.index_bytes() + stored * bytes_of_cell(readers);
}

std::size_t MaskLayout::workspace_bytes(const fj::Problem& problem, const Bindings& bindings,
                                        MaskReaders readers) const {
  if (!has_residual_) return 0;
  const Sizes s = sizes_of(problem, bindings);
  const double uses =
      (packed_ ? 1.0 : problem.batch) * problem.heads * s.table.q_cells * s.table.kv_cells;
  const bool repays = only_skips_ ? uses >= kEnoughCellsToSkip : is_costly_ || uses >= kEnoughCells;
  return repays ? table_bytes(problem, bindings, readers) : s.summary_bytes;
}

bool MaskLayout::has_table(const fj::Problem& problem, const Bindings& bindings, std::size_t bytes,
                           MaskReaders readers) const {
  const Sizes s = sizes_of(problem, bindings);
  // To find that a bias hides a cell is to read it, which is most of what a forward step costs.
  const double planes = (packed_ ? 1.0 : problem.batch) * problem.heads;
  if (only_skips_ && is_dense_ && !readers.keys && planes == 1.0 * s.table.entries * s.table.heads)
    return false;
  // Packed lists have tiles that do not begin where cells do.
  return has_residual_ &&
         bytes >= s.summary_bytes + s.index_bytes() + fj::kSharedCells * bytes_of_cell(readers) &&
         s.cells > 0 && s.cells <= (is_dense_ ? kMostDenseCells : kMostCells) &&
         !(packed_ && problem.lists.q_block != 0);
}

fj::MaskCall MaskLayout::lay_out(const fj::Problem& problem, const Bindings& bindings,
                                 Workspace memory, MaskReaders readers) const {
  const Sizes s = sizes_of(problem, bindings);
  if (memory.bytes < s.summary_bytes) {
    fail(
        "the mask's memory has {} bytes; expected {}, as Plan::mask_bytes says, and no fewer than "
        "{}",
        memory.bytes, table_bytes(problem, bindings), s.summary_bytes);
  }
  fj::MaskCall call{{problem, {}, s.table, {}, {}, nullptr, {}, {}, {}}, {}};
  fj::MaskTable& table = call.walk.mask;
  fj::MaskWork& work = call.work;
  char* next = static_cast<char*>(memory.data);
  const auto take = [&]<class T>(T*& part, std::size_t bytes) {
    part = reinterpret_cast<T*>(next);
    next += bytes;
  };
  take(table.summaries, s.summary_bytes);
  const std::size_t fixed = s.summary_bytes + s.index_bytes();
  const std::size_t each = bytes_of_cell(readers);
  if (!has_table(problem, bindings, memory.bytes, readers)) return call;
  table.omits_documents = follows_documents_ && readers.are_own;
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
  work.entries = std::max(s.table.entries, problem.lists.entries);
  work.heads = problem.lists.groups > 1 ? problem.heads : s.table.heads;
  return call;
}

}  // namespace flashjit::detail
