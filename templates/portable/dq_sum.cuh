// The fused form's dQ: a step's dS K, added to an fp32 tensor, if need be in a fixed order.
#pragma once

#include "portable/gradient.cuh"

namespace fj {

// Since sm_90 a lane adds four neighbours at once. Before that, eight lanes fill a sector.
template <int Stripes, int N>
FJ_DEVICE void add_m_tile(const Rows& tensor, Destination to, float (&sums)[N]) {
  constexpr int kWidth = Config::kHeadDim;
  constexpr bool kVectors = kCapability >= 90;
  const u32 lane = lane_bits();
  trade<kVectors ? 4 : 1>(sums, kVectors ? 1 : 4, lane_bits());
  if (!kVectors) to.rows[0] -= lane / 4 % 2;
  to.from_column +=
      kVectors ? lane % 2 * 8 + lane % 4 / 2 * 4 : Layout::first_column() + lane / 4 % 2;
  float* const first = to.in<float>(tensor, 0);
  FJ_UNROLL
  for (int i = 0; i < 4; i += kVectors ? 2 : 1) {
    const int row = Layout::row_of(i) * 8 + i % 2;
    if (to.rows[0] + row >= to.end_row) continue;
    FJ_UNROLL
    for (int j = 0; j < N; j += kVectors ? 8 : 4) {
      const int column = striped_column(2 * j, Stripes);
      if (kWidth % (Stripes * kStripe) != 0 && to.from_column + column >= kWidth) continue;
      float* const place = first + row * tensor.row_stride + column;
      const float* x = sums + i + j;
      if constexpr (kVectors) {
        reduce_add(place, x[0], x[1], x[4], x[5]);
      } else {
        reduce_add(place, x[0]);
      }
    }
  }
}

// The whole block calls. `ds` has a row for each key.
template <class Gradients, class Keys>
FJ_DEVICE void add_dq(const BackwardParameters& p, const Step& step, const Gradients& ds,
                      const Keys& keys) {
  using Dq = Share<kTileColumns, Config::kHeadDim, Config::kDqRowGroups, Config::kDqColumnGroups>;
  Dq dq;
  if (Dq::exists()) dq.add(LeftColumns(ds, Dq::row()), keys);

  const TileSide queries = step.columns;
  const int batch = step.batch_entry;
  const int head = step.head;
  const bool follows = (step.flags & Step::kFollows) != 0;
  int* const semaphore = Config::kOrderedDq ? dq_semaphores_of(p, step, 1) : nullptr;
  while (Config::kOrderedDq && follows && load_acquire(semaphore) != step.row_tile) pause();
  FJ_UNROLL
  for (int m_tile = 0; Dq::exists() && m_tile < Dq::kShareMTiles; ++m_tile) {
    Destination to = Dq::rows(m_tile).in(batch, head, queries.row, queries.loaded);
    to.from_column = Dq::column();
    scale_rows(dq.sums[m_tile], {p.walk.problem.scale, p.walk.problem.scale});
    add_m_tile<Config::kDqColumnGroups>(p.dq, to, dq.sums[m_tile]);
  }
  if (!Config::kOrderedDq) return;
  sync_block();
  if (thread_index() == 0 && queries.loaded > 0)
    add_release(semaphore, follows ? 1 : step.row_tile + 1);
}

}  // namespace fj
