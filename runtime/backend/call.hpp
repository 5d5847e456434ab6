#pragma once

#include <array>
#include <cstdint>

#include "flashjit/arguments.hpp"
#include "templates/common/cache_index.cuh"
#include "templates/common/problem.cuh"
#include "templates/common/slot_mapping.cuh"

/// Calls as the back ends get them: checked, and in one layout.
namespace flashjit::detail {

using Bindings = fj::BindingsFor<fj::kMaxInputs>;

struct ForwardCall {
  fj::Problem problem;
  Bindings bindings;
  fj::Rows q, k, v, out, previous_out;
  fj::LseRows lse, previous_lse;
  fj::PerHead sinks;  ///< not given for a partial result
  fj::Descales descales;
  /// Between the elements of one of V's vectors: 1, unless V is fp8 and its row stride is 1.
  std::int64_t v_column_stride = 1;
  Workspace prepared_mask{};  ///< null: the call prepares its mask itself
  fj::Rows max_score{};

  [[nodiscard]] bool is_empty() const { return !problem.has(problem.q); }
};

/// `problem.kv` is {nullptr, capacity, 0, capacity}; `problem.batch` counts requests.
struct DecodeCall {
  fj::Problem problem;
  Bindings bindings;
  fj::Rows q, out;
  fj::LseRows lse;
  fj::Rows k, v;          ///< the cache; with Variant::values_in_keys, `v` is `k`
  fj::Rows k_new, v_new;  ///< `v_new` is absent with values_in_keys
  fj::CacheIndex cache;
  fj::Rotary rotary;
  fj::PerHead sinks;
  fj::Descales descales;
  int num_splits;  ///< 0: automatic
  fj::Rows max_score;

  [[nodiscard]] bool is_empty() const {
    return !problem.has(problem.q) && !problem.has(cache.fresh);
  }
};

/// A contiguous gradient in its input's shape.
struct GradientView {
  float* data;  ///< of `type`
  std::int64_t num_elements;
  fj::FloatType type = fj::FloatType::fp32;

  [[nodiscard]] bool is_rounded() const { return type != fj::FloatType::fp32; }
};

struct BackwardCall {
  fj::Problem problem;
  Bindings bindings;
  fj::Rows q, k, v, out, dout, dlse, dq, dk;
  fj::Rows dv;  ///< absent with Variant::values_in_keys, where `v` is `k`
  fj::LseRows lse;
  /// What Executable::row_delta gives. With it, `out` and `dlse` are not read.
  fj::Rows delta;
  fj::PerHead sinks, dsinks;
  std::array<GradientView, fj::kMaxInputs> dinputs;  ///< by place in Analysis::inputs
  Accumulate accumulate;
  Workspace prepared_mask;
  bool raw_dq = false;      ///< an fp32 dq holds raw sums; see Executable::sums_raw_dq
  bool is_largest = false;  ///< it is never run, and its workspace must do for any smaller call

  [[nodiscard]] static bool is_empty() { return false; }  // it clears its gradients
  [[nodiscard]] fj::Rows bare_lse() const {
    return lse.residual.data == nullptr ? lse.rounded : fj::Rows{};
  }
  /// Whether the residuals are missing, and a forward pass over the call's keys would give them.
  [[nodiscard]] bool can_find_residuals() const {
    return lse.residual.data == nullptr && delta.data == nullptr &&
           problem.kv.rows == problem.kv.total;
  }
  /// That pass, with no tensor for its other results.
  [[nodiscard]] ForwardCall finding(const fj::Rows& residuals) const {
    return {problem, bindings, q, k, v, {}, {}, {{}, residuals}, {}, sinks, {}};
  }
};

using fj::DeltaCall;
using fj::MergeCall;
using fj::MoveCall;
using fj::RowExtents;
using fj::SlotAppendCall;

}  // namespace flashjit::detail
