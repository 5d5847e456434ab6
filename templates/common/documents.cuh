// Where the documents of a batch entry start, as find_documents.cuh leaves it. The whole warp calls
// each function.
#pragma once

#include "common/arithmetic.cuh"
#include "common/parameters.cuh"
#include "ptx/warp.cuh"

namespace fj {

class Documents {
 public:
  FJ_DEVICE Documents(const Walk& walk, int batch_entry)
      : walk_(walk), plane_(least(batch_entry, walk.mask.entries - 1)) {}

  FJ_DEVICE int plane() const { return plane_; }

  // Whether they are all that the residual says, and long enough to repay tiles of their own.
  FJ_DEVICE bool are_followed() const {
    constexpr int kLeastMeanRows = 256;
    constexpr int kSpareStarts = 4;
    if (!walk_.mask.has_documents) return false;
    int allowed = rows() / kLeastMeanRows + kSpareStarts;
    FJ_NO_UNROLL
    for (int first = 0; first < stretches_in(rows()) && allowed >= 0; first += kWarpThreads) {
      const int count = count_in(first + lane_index());
      allowed = any_lane(count > kMostStarts) ? -1 : allowed - warp_sum(count);
    }
    return allowed >= 0;
  }

  // The rows of the one that holds this row. The search widens until it has both ends.
  FJ_DEVICE Interval around(int row) const {
    constexpr int kEachWay = kWarpThreads / 2;
    const int own = u32(row) / kStretchRows;
    int first = 0;
    int end = rows();
    FJ_NO_UNROLL
    for (int reach = 0; first < (own - reach) * kStretchRows || end > (own + reach) * kStretchRows;
         reach += kEachWay) {
      const int away = reach + lane_index() / 2;
      const int stretch = lane_index() % 2 == 0 ? own + away : own - 1 - away;
      FJ_NO_UNROLL
      for (int i = count_in(stretch) - 1; i >= 0; --i) {
        const int start = stretch * kStretchRows + starts_in(stretch).rows[i];
        if (start <= row) first = greatest(first, start);
        if (start > row) end = least(end, start);
      }
      first = warp_max(first);
      end = warp_min(end);
    }
    return {first, end - 1};
  }

  FJ_DEVICE DocumentStarts& starts_in(int stretch) const {
    return reinterpret_cast<DocumentStarts*>(
        walk_.mask.summaries)[plane_ * stretches_in(rows()) + stretch];
  }

 private:
  FJ_DEVICE int rows() const { return walk_.problem.kv.rows; }
  FJ_DEVICE int count_in(int stretch) const {
    return u32(stretch) < u32(stretches_in(rows())) ? starts_in(stretch).count : 0;
  }

  const Walk& walk_;
  const int plane_;
};

}  // namespace fj
