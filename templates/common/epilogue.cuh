// The end of a work item of the forward pass.
#pragma once

#include "common/parameters.cuh"
#include "common/raise.cuh"
#include "common/softmax.cuh"
#include "ptx/barrier.cuh"

namespace fj {

// The whole block calls, first of all.
FJ_DEVICE bool is_needed(const ForwardParameters& p) {
  const auto& [extents, lse, number] = p.only_if;
  if (Config::kDecode || number == nullptr) return true;
  wait_for_previous_kernel();
  const u32 token = *number / extents.heads;
  return is_large(*row_of<float>(lse, token / extents.rows % extents.batch, token % extents.rows,
                                 *number % extents.heads));
}

// Making one needs no output, so it can overlap the item's last product.
class Epilogue {
 public:
  FJ_DEVICE Epilogue(const auto& p, const Destination& to, const auto& softmax, float value_scale)
      : p_(p), to_(to), rows_{softmax.result(0), softmax.result(1)} {
    const float factor = value_scale * (Config::kDropout ? p.walk.problem.dropout.keep_scale : 1);
    FJ_UNROLL
    for (Merged& row : rows_) row.weight_a *= factor;
  }

  // Normalises the rows, merges in the previous result and the sink, and stores them: the
  // log-sum-exps itself, and `out` by calling `store`.
  template <int Width, int N, class Store>
  FJ_DEVICE void finish(float (&out)[N], Store store) {
    if (continues() | has_sinks()) merge_rows();
    scale_rows(out, {rows_[0].weight_a, rows_[1].weight_a});
    if (continues()) {
      for_each_pair<Width>(p_.previous_out, to_, [&](const float* pair, int i) {
        const Floats2 previous = *reinterpret_cast<const Floats2*>(pair);
        out[i] += previous.at[0] * rows_[half_of(i)].weight_b;
        out[i + 1] += previous.at[1] * rows_[half_of(i)].weight_b;
      });
      sync_warp();  // the previous result may lie where this one goes
    }
    store();
    store_log_sum_exps();  // last, or a fence in `store` would wait for them
  }

 private:
  // A lane for each row, so that one instruction serves both.
  FJ_DEVICE void store_log_sum_exps() const {
    const u32 lane = opaque(thread_index()) % 4;  // or it would keep a register all the time
    const int row = lane == 0 ? to_.rows[0] : to_.rows[1];
    const int head = lane == 0 ? to_.heads[0] : to_.heads[1];
    const LogSumExp lse{lane == 0 ? rows_[0].lse.rounded : rows_[1].lse.rounded,
                        lane == 0 ? rows_[0].lse.residual : rows_[1].lse.residual};
    if ((row < to_.end_row) & (lane < 2) & (to_.from_column == 0)) {
      lse.store(p_.lse, to_.batch, row, head);
    }
  }

  FJ_DEVICE void merge_rows() {
    FJ_UNROLL
    for (int half = 0; half < 2; ++half) {
      Merged& row = rows_[half];
      if (continues() && to_.exists(half)) {
        const LogSumExp previous =
            LogSumExp::load(p_.previous_lse, to_.batch, to_.rows[half], to_.heads[half]);
        const Merged both = merge(row.lse, previous);
        if (p_.previous_lse.residual.data == nullptr &&
            is_finite_from(kNeedsResidual, previous.rounded) &&
            both.weight_a * both.weight_b != 0) {
          raise_fault(p_.walk.faults,
                      {FaultKind::previous_residual, to_.heads[half],
                       static_cast<int>(bits_of(previous.rounded)), 0, to_.rows[half]});
        }
        row = {both.lse, row.weight_a * both.weight_a, both.weight_b};
      }
      if (has_sinks()) {
        const int head = to_.heads[half] + p_.walk.problem.head_offset;
        const Merged all = merge(row.lse, {read_number(p_.sinks, head)});
        row = {all.lse, row.weight_a * all.weight_a, row.weight_b * all.weight_a};
      }
    }
  }

  FJ_DEVICE bool has_sinks() const { return Config::kSinks && p_.sinks.data != nullptr; }
  FJ_DEVICE bool continues() const { return !Config::kDecode && p_.previous_out.data != nullptr; }

  const ForwardParameters& p_;
  const Destination to_;
  Merged rows_[2];
};

template <int Width, int N>
FJ_DEVICE void store_output(const auto& p, const Destination& to, float (&out)[N],
                            const auto& softmax, float value_scale) {
  Epilogue(p, to, softmax, value_scale).finish<Width>(out, [&] {
    store_rows<Width>(p.out, to, out, false);
  });
}

}  // namespace fj
