// With gathered keys every work item has a part of dK and dV, and adds it to fp32 sums.
#pragma once

#include "common/fixed_point.cuh"
#include "common/fragment.cuh"
#include "common/step.cuh"

namespace fj {

// For a result whose rows are a step's keys. `key` is the thread's first among those.
class KeySums {
 public:
  FJ_DEVICE KeySums(const Problem& problem, const Rows& sums, const Step& step, int key)
      : problem_(problem), sums_(sums), starts_(for_rows([&](int r) -> i64 {
          const int position = GatheredKeys::of(step)[key + Layout::row_at(r)];
          if (position < 0) return -1;
          return offset_of(sums, step.batch_entry, step.columns.row + position, step.kv_head);
        })) {}

  // The whole warp calls. `values` begin at `column`, and the tensor may end before they do.
  template <int Width, int N>
  FJ_DEVICE void add(int column, const float (&values)[N], float factor = 1) const {
    constexpr int kAtOnce = kVectors ? 8 : 4;
    float* const data = static_cast<float*>(sums_.data);
    const int lane = lane_index();
    column += kVectors ? lane % 2 * 8 + lane % 4 / 2 * 4 : Layout::first_column();
    const PerRow<float*> first = for_rows([&](int r) { return data + starts_[r] + column; });
    FJ_UNROLL
    for (int i = 0; i < N; i += kAtOnce) {
      float some[kAtOnce];
      FJ_UNROLL
      for (int j = 0; j < kAtOnce; ++j) some[j] = values[i + j] * factor;
      if constexpr (kVectors) trade<4>(some, 1, lane);
      FJ_UNROLL
      for (int r = 0; r < Layout::kRows; ++r) {
        if (starts_[r] < 0 || (Width % (2 * N) != 0 && column + 2 * i >= Width)) continue;
        float* const sum = first[r] + 2 * i;
        const float* x = some + 2 * r;
        if constexpr (kVectors) {
          reduce_add(sum, x[0], x[1], x[4], x[5]);
        } else if constexpr (Config::kExactSums) {
          add_exactly(sum - data, x[0], x[1]);
        } else {
          reduce_add(sum, x[0], x[1]);
        }
      }
    }
  }

 private:
  static constexpr bool kVectors = kCapability >= 90 && !Config::kExactSums;

  FJ_DEVICE void add_exactly(i64 element, float first, float second) const {
    float* const data = static_cast<float*>(sums_.data);
    const i64 size = sums_.batch_stride * (Config::kPacked ? 1 : problem_.batch);
    const InputGradient gradient{data, reinterpret_cast<u64*>(data + size)};
    FJ_NO_UNROLL
    for (int i = 0; i < 2; ++i) add_fixed_point(gradient, element + i, i == 0 ? first : second);
  }

  const Problem& problem_;
  const Rows& sums_;
  const PerRow<i64> starts_;  // -1: the key is hidden
};

}  // namespace fj
