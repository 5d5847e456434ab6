// The end of a work item of the forward pass.
#pragma once

#include "common/parameters.cuh"
#include "common/softmax.cuh"

namespace fj {

// Normalises an item's rows, merges in the previous result and the sink, and stores them: the
// log-sum-exps itself, and `out` by calling `store`.
template <int Width, int N, class Store>
FJ_DEVICE void store_output(const ForwardParameters& p, const Destination& to, float (&out)[N],
                            const auto& softmax, float value_scale, Store store) {
  const Problem& problem = p.walk.problem;
  const bool continues = !Config::kDecode && p.previous_out.data != nullptr;
  // Ahead of the branches, so that the two rows' shuffles overlap.
  const Merged own[2] = {softmax.result(0), softmax.result(1)};
  float lse[2];
  float own_weights[2];
  float previous_weights[2];
  FJ_UNROLL
  for (int half = 0; half < 2; ++half) {
    Merged row = own[half];
    row.weight_a *= value_scale;
    if (Config::kDropout) row.weight_a *= problem.dropout.keep_scale;
    if (continues && to.exists(half)) {
      const Merged both = merge(row.lse, to.number(p.previous_lse, half));
      row = {both.lse, row.weight_a * both.weight_a, both.weight_b};
    }
    if (Config::kSinks && p.sinks.data != nullptr) {
      const Merged all = merge(row.lse, read_number(p.sinks, to.heads[half] + problem.head_offset));
      row = {all.lse, row.weight_a * all.weight_a, row.weight_b * all.weight_a};
    }
    lse[half] = row.lse;
    own_weights[half] = row.weight_a;
    previous_weights[half] = row.weight_b;
  }
  scale_rows(out, own_weights);
  if (continues) {
    for_each_pair<Width>(p.previous_out, to, [&](const float* pair, int i) {
      const Floats2 previous = *reinterpret_cast<const Floats2*>(pair);
      out[i] += previous.at[0] * previous_weights[half_of(i)];
      out[i + 1] += previous.at[1] * previous_weights[half_of(i)];
    });
    sync_warp();  // the previous result may lie where this one goes
  }
  store();
  FJ_UNROLL
  for (int half = 0; half < 2; ++half) {
    if (p.lse.data != nullptr && to.exists(half) && to.from_column + first_column() == 0) {
      to.number(p.lse, half) = lse[half];
    }
  }
}

template <int Width, int N>
FJ_DEVICE void store_output(const ForwardParameters& p, const Destination& to, float (&out)[N],
                            const auto& softmax, float value_scale) {
  store_output<Width>(p, to, out, softmax, value_scale,
                      [&] { store_rows<Width>(p.out, to, out, false); });
}

}  // namespace fj
