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

// Stands for a Softmax in the epilogue.
struct MergedRows {
  Merged rows[Layout::kRows];

  FJ_DEVICE Merged result(int r) const { return rows[r]; }
};

// Making one needs no output, so it can overlap the item's last product.
class Epilogue {
 public:
  FJ_DEVICE Epilogue(const auto& p, const Step& last, const Destination& to, const auto& softmax)
      : p_(p),
        to_(to),
        is_split_(Config::kDecode && last.part != 0),
        rows_(for_rows([&](int row) { return softmax.result(row); })) {
    const float factor = (Config::kDescaled ? last.value_scale : 1) *
                         (Config::kDropout ? p.walk.problem.dropout.keep_scale : 1);
    FJ_UNROLL
    for (Merged& row : rows_.at) row.weight_a *= factor;
    if (Config::kSinks && p.sinks.data != nullptr && !is_split_) merge_sinks();
  }

  FJ_DEVICE const Rows& out() const { return is_split_ ? p_.parts : p_.out; }

  // Normalises the rows and stores them: the log-sum-exps itself, and `out` by calling `store`.
  template <int Width, int N, class Store>
  FJ_DEVICE void finish(float (&out)[N], Store store) {
    normalise<Width>(out);
    store();
    store_log_sum_exps();  // last, or a fence in `store` would wait for them
  }

  // Also merges in the previous result.
  template <int Width, int N>
  FJ_DEVICE void normalise(float (&out)[N]) {
    if (continues()) merge_previous();
    scale_rows(out, for_rows([&](int row) { return rows_[row].weight_a; }));
    if (continues()) {
      for_each_pair<Width>(p_.previous_out, to_, [&](const float* pair, int i) {
        const Floats2 previous = *reinterpret_cast<const Floats2*>(pair);
        out[i] += previous.at[0] * rows_[Layout::row_of(i)].weight_b;
        out[i + 1] += previous.at[1] * rows_[Layout::row_of(i)].weight_b;
      });
      sync_warp();  // the previous result may lie where this one goes
    }
  }

  FJ_DEVICE LogSumExp log_sum_exp(u32 row) const {
    return {for_rows([&](int r) { return rows_[r].lse.rounded; }).pick(row),
            for_rows([&](int r) { return rows_[r].lse.residual; }).pick(row)};
  }

  // A lane for each row, so that one instruction serves all.
  FJ_DEVICE void store_log_sum_exps() const {
    const u32 lane = opaque(thread_index()) % Layout::kLanesInRow;  // or it would keep a register
    const int row = to_.rows.pick(lane);
    const LogSumExp lse = log_sum_exp(lane);
    if ((row < to_.end_row) & (lane < Layout::kRows) & (to_.from_column == 0)) {
      lse.store(is_split_ ? p_.parts_lse : p_.lse, to_.batch, row, to_.heads.pick(lane));
    }
  }

 private:
  FJ_DEVICE void merge_sinks() {
    const PerRow<float> sinks = for_rows([&](int r) {
      return read_number(p_.sinks,
                         to_.heads[Config::kPacksHeads ? r : 0] + p_.walk.problem.head_offset);
    });
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      const Merged all = merge(rows_[r].lse, {sinks[r]});
      rows_[r] = {all.lse, rows_[r].weight_a * all.weight_a, 0};
    }
  }

  FJ_DEVICE void merge_previous() {
    FJ_UNROLL
    for (int r = 0; r < Layout::kRows; ++r) {
      if (!to_.exists(r)) continue;
      Merged& row = rows_[r];
      const LogSumExp previous =
          LogSumExp::load(p_.previous_lse, to_.batch, to_.rows[r], to_.heads[r]);
      const Merged both = merge(row.lse, previous);
      if (p_.previous_lse.residual.data == nullptr &&
          is_finite_from(kNeedsResidual, previous.rounded) && both.weight_a * both.weight_b != 0) {
        raise_fault(p_.walk.faults, {FaultKind::previous_residual, to_.heads[r],
                                     static_cast<int>(bits_of(previous.rounded)), 0, to_.rows[r]});
      }
      row = {both.lse, row.weight_a * both.weight_a, both.weight_b};
    }
  }

  FJ_DEVICE bool continues() const { return !Config::kDecode && p_.previous_out.data != nullptr; }

  const ForwardParameters& p_;
  const Destination to_;
  const bool is_split_;
  PerRow<Merged> rows_;
};

}  // namespace fj
