// The least and greatest value on each tile of what the mask reads from its inputs: a short kernel
// writes them, and the scheduler warp reads them.
#pragma once

#include "common/sequence.cuh"

namespace fj {

// A NaN spreads to both bounds, which makes every comparison with them undecided.
template <class T>
FJ_DEVICE Bounds<T> hull(Bounds<T> a, Bounds<T> b) {
  return {b.min < a.min || b.min != b.min ? b.min : a.min,
          b.max > a.max || b.max != b.max ? b.max : a.max};
}

// A summary's cells are [batch entry][head][q slot][kv slot], less the axes that it is constant on.
template <class Summary>
struct SummaryCells {
  using Cell = Bounds<typename Summary::Type>;

  const Walk& walk;

  FJ_DEVICE int heads() const { return Summary::kPerHead ? walk.problem.heads : 1; }
  FJ_DEVICE int q_slots() const { return Summary::kAlongQ ? walk.order.q_slots.value() : 1; }
  FJ_DEVICE int kv_slots() const { return Summary::kAlongKv ? walk.order.kv_slots.value() : 1; }

  FJ_DEVICE Cell& operator[](int cell) const {
    const i64 index = walk.summaries.first_cell[Summary::kIndex] + cell;
    return *reinterpret_cast<Cell*>(walk.summaries.cells + index * kSummaryCellBytes);
  }

  // Over the tiles of one sequence. One of the two ranges is a single tile.
  FJ_DEVICE Cell bounds(const Sequence& sequence, int head, Interval q_tiles,
                        Interval kv_tiles) const {
    const int entry = Summary::kPerBatch ? sequence.batch_entry() : 0;
    int cell = entry * heads() + (Summary::kPerHead ? head : 0);
    cell = cell * q_slots() + (Summary::kAlongQ ? sequence.q.slot + q_tiles.min : 0);
    cell = cell * kv_slots() + (Summary::kAlongKv ? sequence.kv.slot + kv_tiles.min : 0);
    const int more_q = Summary::kAlongQ ? q_tiles.max - q_tiles.min : 0;
    const int more_kv = Summary::kAlongKv ? kv_tiles.max - kv_tiles.min : 0;
    Cell result = (*this)[cell];
    FJ_NO_UNROLL
    for (int more = more_q + more_kv; more > 0; --more) {
      cell += more_q > 0 ? kv_slots() : 1;
      result = hull(result, (*this)[cell]);
    }
    return result;
  }

  // The whole warp calls.
  FJ_DEVICE void compute(int cell, const Bindings& bindings) const {
    const Problem& problem = walk.problem;
    const int kv_slot = cell % kv_slots();
    const int q_slot = cell / kv_slots() % q_slots();
    const int head = cell / kv_slots() / q_slots() % heads();
    int index = cell / kv_slots() / q_slots() / heads();
    if constexpr (Config::kPacked) {
      index = Summary::kAlongQ
                  ? sequence_of_slot(problem.q, Config::kTileQueries, q_slot, problem.batch)
                  : sequence_of_slot(problem.kv, Config::kTileKeys, kv_slot, problem.batch);
    }
    const Sequence sequence = Sequence::at(walk, index);
    const Interval q =
        Summary::kAlongQ ? tile(sequence.q, Config::kTileQueries, q_slot) : Interval{};
    const Interval kv =
        Summary::kAlongKv ? tile(sequence.kv, Config::kTileKeys, kv_slot) : Interval{};
    if (sequence.is_padding(problem) || q.empty() || kv.empty()) return;

    const Context at = sequence.context(problem, bindings, head);
    const auto first = Summary::value(at, q.min, kv.min);
    Cell result{first, first};
    // The lanes spread along the keys if they can: a dense mask is usually contiguous there.
    for (int i = q.min + (Summary::kAlongKv ? 0 : lane_index()); i <= q.max;
         i += Summary::kAlongKv ? 1 : kWarpThreads) {
      for (int j = kv.min + (Summary::kAlongKv ? lane_index() : 0); j <= kv.max;
           j += kWarpThreads) {
        const auto value = Summary::value(at, i, j);
        result = hull(result, Cell{value, value});
      }
    }
    FJ_UNROLL
    for (int bit = 1; bit < kWarpThreads; bit *= 2) {
      result = hull(result, Cell{shuffle_xor(result.min, bit), shuffle_xor(result.max, bit)});
    }
    if (lane_index() == 0) (*this)[cell] = result;
  }

 private:
  FJ_DEVICE static Interval tile(const Segment& segment, int tile_rows, int slot) {
    const int index = slot - segment.slot;
    return index < 0 ? Interval{0, -1} : segment.positions(tile_rows, index, index);
  }
};

// A warp for each cell.
FJ_DEVICE void summarise_tiles(const Walk& walk, const Bindings& bindings) {
  const int cell = block_index() * (kRowThreads / kWarpThreads) + thread_index() / kWarpThreads;
  Variant::for_each_summary([&]<class Summary>(Summary) {
    const int first = walk.summaries.first_cell[Summary::kIndex];
    if (cell >= first && cell < walk.summaries.first_cell[Summary::kIndex + 1]) {
      SummaryCells<Summary>{walk}.compute(cell - first, bindings);
    }
  });
}

}  // namespace fj
