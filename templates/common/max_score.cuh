// Each row's greatest score. The softmax's own maximum will not do, as it is stale.
#pragma once

#include "common/softmax.cuh"

namespace fj {

class MaxScores {
 public:
  // `scores` are as score_and_mask leaves them.
  FJ_DEVICE void add(const float (&scores)[kScores]) {
    if (!Config::kMaxScore) return;
    const PerRow<float> maxima = Softmax::lane_maxima_of(scores);
    greatest_ = for_rows([&](int r) { return fmaxf(greatest_[r], maxima[r]); });
  }

  // After an item's last step.
  FJ_DEVICE void store(const ForwardParameters& p, const Step& step, const ThreadRows& rows,
                       ScoreScale scale) {
    if (!Config::kMaxScore) return;
    if (!Config::kGathersRows)
      return store(p, rows.in(step.batch_entry, step.head, step.rows.row, step.stored_rows),
                   scale.unit());
    const ListEntry entry = entry_in(p.walk, step, rows.positions[0]);
    Destination to = heads_of_query(p.walk, step.batch_entry, entry.row, step.head, rows.heads);
    if (entry.number < 0) to.end_row = 0;
    store(p, to, scale.unit());
  }

  // Splits and groups of warps may share a row, so this is atomic. The tensor starts as all ones,
  // which either comparison replaces.
  FJ_DEVICE void store(const ForwardParameters& p, const Destination& to, float unit) {
    if (!Config::kMaxScore) return;
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const u32 bits = bits_of(row_max(greatest_[r]) * unit);
      greatest_[r] = -infinity();
      if (p.max_score.data == nullptr || !to.exists(r) || lane_index() % Layout::kLanesInRow != 0)
        continue;
      // Positive floats are ordered as their bits, and negative ones the other way round.
      float* const target = &to.number(p.max_score, r);
      bits >> 31 == 0 ? reduce_max(reinterpret_cast<int*>(target), static_cast<int>(bits))
                      : reduce_min(reinterpret_cast<u32*>(target), bits);
    }
  }

 private:
  PerRow<float> greatest_ = for_rows([](int) { return -infinity(); });
};

}  // namespace fj
