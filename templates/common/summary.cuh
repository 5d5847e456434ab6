// The least and greatest value in each cell of the mask's parts that vary along one axis.
#pragma once

#include "common/sequence.cuh"

namespace fj {

// The slots of the cells that hold some positions of a sequence's side.
FJ_DEVICE Interval cells_of(const Sequence& sequence, const Segment& side, Interval positions) {
  const int first = Config::kPacked ? u32(side.row) / kCellSize + sequence.index + 1 : 0;
  return {first + int(u32(positions.min - side.position) / kCellSize),
          first + int(u32(positions.max - side.position) / kCellSize)};
}

// A NaN spreads to both bounds, which makes every comparison with them undecided.
template <class T>
FJ_DEVICE Bounds<T> hull(Bounds<T> a, Bounds<T> b) {
  return {b.min < a.min || b.min != b.min ? b.min : a.min,
          b.max > a.max || b.max != b.max ? b.max : a.max};
}

// A summary's cells are [batch entry][head][slot], less the axes that it is constant on.
template <class Summary>
struct SummaryCells {
  using Cell = Bounds<typename Summary::Type>;

  const Walk& walk;

  FJ_DEVICE int heads() const { return Summary::kPerHead ? walk.problem.heads : 1; }
  FJ_DEVICE int slots() const { return Summary::kAlongQ ? walk.mask.q_cells : walk.mask.kv_cells; }
  FJ_DEVICE static const Segment& side_of(const Sequence& sequence) {
    return Summary::kAlongQ ? sequence.q : sequence.kv;
  }

  FJ_DEVICE Cell& operator[](int cell) const {
    const i64 index = walk.mask.first_summary[Summary::kIndex] + cell;
    return *reinterpret_cast<Cell*>(walk.mask.summaries + index * kSummaryCellBytes);
  }

  FJ_DEVICE Cell bounds(const Sequence& sequence, int head, Interval positions) const {
    const int entry = Summary::kPerBatch ? sequence.batch_entry() : 0;
    const int first = (entry * heads() + (Summary::kPerHead ? head : 0)) * slots();
    const Interval cells = cells_of(sequence, side_of(sequence), positions);
    Cell result = (*this)[first + cells.min];
    FJ_NO_UNROLL
    for (int cell = cells.min + 1; cell <= cells.max; ++cell) {
      result = hull(result, (*this)[first + cell]);
    }
    return result;
  }
};

// About the mask's residual on a box of positions.
FJ_DEVICE Verdict judge_box(const Walk& walk, const Context& at, const Sequence& sequence, int head,
                            Interval q, Interval kv) {
  return Variant::verdict(at, q.min, q.max, kv.min, kv.max, [&]<class Summary>(Summary) {
    return SummaryCells<Summary>{walk}.bounds(sequence, head, Summary::kAlongQ ? q : kv);
  });
}

}  // namespace fj
