// The three kernels that fill a MaskTable, in their order. Here a tile is a cell.
#pragma once

#include "common/block_lists.cuh"
#include "common/find_documents.cuh"
#include "common/mask_table.cuh"
#include "common/tensor.cuh"
#include "ptx/barrier.cuh"
#include "ptx/memory.cuh"

namespace fj {

constexpr int kWarpsInBlock = kRowThreads / kWarpThreads;

FJ_DEVICE int warp_in_grid() {
  return block_index() * kWarpsInBlock + thread_index() / kWarpThreads;
}

// The sequence that a slot of one side belongs to. The whole warp calls.
FJ_DEVICE Sequence sequence_at(const Walk& walk, const Side& side, int batch_entry, int slot) {
  const int batch = walk.problem.batch;
  return Sequence::at(
      walk, Config::kPacked ? sequence_of_slot(side, kCellSize, slot, batch) : batch_entry);
}

FJ_DEVICE Interval cell_positions(const Segment& side, int slot) {
  const int index = slot - side.slot;
  return index < 0 ? Interval{0, -1} : side.positions(kCellSize, index, index);
}

template <class Summary>
FJ_DEVICE void summarise_cell(const Walk& walk, const Bindings& bindings, int cell) {
  const SummaryCells<Summary> cells{walk};
  const int slot = cell % cells.slots();
  const int plane = cell / cells.slots();
  const Sequence sequence = sequence_at(walk, Summary::kAlongQ ? walk.problem.q : walk.problem.kv,
                                        plane / cells.heads(), slot);
  const Interval tokens = cell_positions(cells.side_of(sequence), slot);
  if (sequence.is_padding(walk.problem) || tokens.empty()) return;
  const Context at = sequence.context(walk.problem, bindings, plane % cells.heads());
  Bounds<typename Summary::Type> result;
  FJ_NO_UNROLL
  for (int i = lane_index(); i < kCellSize; i += kWarpThreads) {
    const int token = least(tokens.min + i, tokens.max);
    const auto value = Summary::value(at, token, token);
    result = i < kWarpThreads ? decltype(result){value, value} : hull(result, {value, value});
  }
  FJ_UNROLL
  for (int bit = 1; bit < kWarpThreads; bit *= 2) {
    result = hull(result, {shuffle_xor(result.min, bit), shuffle_xor(result.max, bit)});
  }
  if (lane_index() == 0) cells[cell] = result;
}

// A warp for each stretch of documents, and for each cell of each summary. All of them clear what
// the next two kernels count on.
FJ_DEVICE void summarise(const MaskCall& call, const Bindings& bindings) {
  const MaskTable& table = call.walk.mask;
  const int thread = block_index() * kRowThreads + thread_index();
  for (i64 i = thread; i < call.work.zero_bytes / 16; i += i64{num_blocks()} * kRowThreads) {
    reinterpret_cast<Words4*>(call.work.counters)[i] = {};
  }
  if (thread < kSharedCells * kCellSize) {
    const u64 bits = thread / kCellSize == kFullCell ? ~0ULL : 0;
    if (table.by_queries.bits != nullptr) table.by_queries.bits[thread] = bits;
    if (table.by_keys.bits != nullptr) table.by_keys.bits[thread] = bits;
  }
  const int cell = warp_in_grid();
  if (Variant::kHasDocuments && table.has_documents && cell < table.first_summary[0]) {
    find_documents(call.walk, bindings, cell);
  }
  Variant::for_each_summary([&]<class Summary>(Summary) {
    const int first = table.first_summary[Summary::kIndex];
    if (cell >= first && cell < table.first_summary[Summary::kIndex + 1]) {
      summarise_cell<Summary>(call.walk, bindings, cell - first);
    }
  });
}

FJ_DEVICE void set_cell(const MaskPlane& plane, int q, int kv, u32 entry) {
  plane.table.cells[plane.cell(q, kv)] = entry;
  if (entry == kEmptyCell) return;
  plane.groups(false, q)[kv / kCellsInGroup] = 1;
  plane.groups(true, kv)[q / kCellsInGroup] = 1;
}

FJ_DEVICE bool meets(const Band& band, Interval q, Interval kv) {
  q = q & band.q;
  kv = kv & band.kv;
  return !q.empty() && !kv.empty() &&
         !(Interval{kv.min - q.max, kv.max - q.min} & band.diagonal).empty();
}

// A lane for each cell decides what bounds can. With lists, only the cells of cut blocks count.
FJ_DEVICE void classify_cells(const MaskCall& call, const Bindings& bindings) {
  const auto& [walk, work] = call;
  const Problem& problem = walk.problem;
  const int cells_in_block = problem.lists.kv_block / kCellSize;
  const bool is_listed = cells_in_block != 0;
  const int row = warp_in_grid() / work.warps_in_row;
  const int q_slot = row % walk.mask.q_cells;
  const int head = row / walk.mask.q_cells % work.heads;
  const int entry = row / walk.mask.q_cells / work.heads;
  if (entry >= work.entries) return;
  if (Variant::kHasDocuments && walk.mask.omits_documents && Documents(walk, entry).are_followed())
    return;
  const Sequence sequence = sequence_at(walk, problem.q, entry, q_slot);
  const Interval q = cell_positions(sequence.q, q_slot);
  if (sequence.is_padding(problem) || q.empty()) return;
  const Context at = sequence.context(problem, bindings, head);
  const Band band = Variant::band(at);
  const MaskPlane plane = MaskPlane::of(walk.mask, entry, head);
  const int num_cells = (sequence.kv.rows + kCellSize - 1) / kCellSize;
  ListRow list{};
  if (is_listed) {
    list = list_row(problem, entry, group_of(problem, head), q.min / problem.lists.q_block,
                    [](Fault) {});
  }

  const int count = is_listed ? list.num_cut * cells_in_block : num_cells;
  for (int first = warp_in_grid() % work.warps_in_row * kWarpThreads; first < count;
       first += work.warps_in_row * kWarpThreads) {
    int cell = first + lane_index();
    if (is_listed) {
      const u32 block = cell < count ? list.cut[cell / cells_in_block] : ~0U;
      cell = block < u32(num_cells) ? block * cells_in_block + cell % cells_in_block : num_cells;
    }
    const int kv_slot = sequence.kv.slot + cell;
    bool is_undecided = false;
    if (cell < num_cells) {
      const Interval kv = cell_positions(sequence.kv, kv_slot);
      Verdict verdict{};
      if (meets(band, q, kv)) {
        // One pair is enough to keep a cell, so most of a bias is never read here.
        const bool is_kept = Variant::kOnlySkips &&
                             Variant::visible(at, q.max, kv.min, Variant::read_column(at, q.max));
        verdict = is_kept ? Verdict{true, true} : judge_box(walk, at, sequence, head, q, kv);
      }
      is_undecided = verdict.maybe_visible && !verdict.all_visible;
      if (!is_undecided) {
        set_cell(plane, q_slot, kv_slot, verdict.maybe_visible ? kFullCell : kEmptyCell);
      } else if (is_listed) {  // several lists may name it
        u32* const own = walk.mask.cells + plane.cell(q_slot, kv_slot);
        is_undecided = atomic_exchange(own, kUnstoredCell) == kEmptyCell;
      }
    }
    const u32 lanes = ballot(is_undecided);
    u64 place = 0;
    if (lane_index() == 0 && lanes != 0)
      place = atomic_add(&work.counters->undecided, count_bits(lanes));
    place = shuffle(place, 0) + count_bits(lanes & ((1U << lane_index()) - 1));
    if (is_undecided) work.undecided[place] = plane.cell(q_slot, kv_slot);
  }
}

// Of 32 x 32 bits, of which each lane has a row.
FJ_DEVICE u32 transposed_bits(u32 row) {
  u32 low = 0xffff;
  FJ_UNROLL
  for (int half = 16; half > 0; half /= 2, low ^= low << half) {
    const u32 other = shuffle_xor(row, half);
    row = (lane_index() & half) == 0 ? (row & low) | (other & low) << half
                                     : (row & ~low) | (other & ~low) >> half;
  }
  return row;
}

// A lane has the keys of two bits, so that the reads of a dense mask are contiguous. It also finds
// what the mask needs of two queries, for the whole warp. A ragged cell repeats its last tokens.
struct CellEvaluation {
  u32 words[2][2];  // [half of the keys][half of the queries]

  FJ_DEVICE CellEvaluation(const Context& at, Interval q, Interval kv) : words{} {
    const auto token = [](Interval side, int bit) {
      return least(side.min + column_of_bit(bit), side.max);
    };
    const int keys[] = {token(kv, lane_index()), token(kv, kWarpThreads + lane_index())};
    FJ_NO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const int own = token(q, half * kWarpThreads + lane_index());
      const auto own_reads = Variant::read_column(at, own);
      u32 found[2] = {};
      FJ_NO_UNROLL
      for (int first = 0; first < kWarpThreads; first += kQueriesAtOnce) {
        FJ_UNROLL
        for (int i = 0; i < kQueriesAtOnce; ++i) {
          const int bit = first + i;
          const auto reads = own_reads.map([&](auto x) { return shuffle(x, bit); });
          const int query = shuffle(own, bit);
          found[0] |= u32{Variant::visible(at, query, keys[0], reads)} << bit;
          found[1] |= u32{Variant::visible(at, query, keys[1], reads)} << bit;
        }
      }
      FJ_UNROLL
      for (int i = 0; i < 2; ++i) words[i][0] = words[i][1], words[i][1] = found[i];
    }
  }

  FJ_DEVICE bool is_empty() const {
    return !any_lane((words[0][0] | words[0][1] | words[1][0] | words[1][1]) != 0);
  }
  FJ_DEVICE bool is_full() const {
    return !any_lane((words[0][0] & words[0][1] & words[1][0] & words[1][1]) != ~0U);
  }

  FJ_DEVICE void store(const MaskTable& table, u32 entry) const {
    FJ_UNROLL
    for (int i = 0; i < 2; ++i) {
      const i64 row = i64{entry} * kCellSize + column_of_bit(i * kWarpThreads + lane_index());
      if (table.by_keys.bits != nullptr)
        table.by_keys.bits[row] = u64{words[i][1]} << 32 | words[i][0];
      if (table.by_queries.bits != nullptr) {
        const u32 low = transposed_bits(words[0][i]);
        table.by_queries.bits[row] = u64{transposed_bits(words[1][i])} << 32 | low;
      }
    }
  }

 private:
  // Enough reads in flight, and little to compile.
  static constexpr int kQueriesAtOnce = Variant::kBulkyMask ? 1 : 16;
};

// A warp evaluates each undecided cell, and stores its bits if it is really cut.
FJ_DEVICE void evaluate_cells(const MaskCall& call, const Bindings& bindings) {
  const auto& [walk, work] = call;
  const MaskTable& table = walk.mask;
  const int count = static_cast<int>(work.counters->undecided);
  for (int i = warp_in_grid(); i < count; i += num_blocks() * kWarpsInBlock) {
    const u32 cell = work.undecided[i];
    const int kv_slot = cell % table.kv_cells;
    const int q_slot = cell / table.kv_cells % table.q_cells;
    const MaskPlane plane{table, static_cast<int>(cell / table.kv_cells / table.q_cells)};
    const int heads = table.heads;
    const Sequence sequence = sequence_at(walk, walk.problem.q, plane.number / heads, q_slot);
    const CellEvaluation bits(sequence.context(walk.problem, bindings, plane.number % heads),
                              cell_positions(sequence.q, q_slot),
                              cell_positions(sequence.kv, kv_slot));
    u32 entry = bits.is_empty()                         ? kEmptyCell
                : Variant::kOnlySkips || bits.is_full() ? kFullCell
                                                        : kUnstoredCell;
    if (entry == kUnstoredCell) {
      const u32 stored =
          lane_index() == 0 ? static_cast<u32>(atomic_add(&work.counters->stored, 1)) : 0;
      if (const u32 next = kSharedCells + shuffle(stored, 0); next < work.capacity) {
        bits.store(table, entry = next);
      }
    }
    if (lane_index() == 0) set_cell(plane, q_slot, kv_slot, entry);
  }
}

}  // namespace fj
