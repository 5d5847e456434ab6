// Small helpers that every kernel uses.
#pragma once

#include "common/interval.cuh"
#include "ptx/math.cuh"

namespace fj {

constexpr float kLog2E = 1.4426950408889634F;
constexpr float kLn2 = 0.6931471805599453F;
constexpr int kWarpThreads = 32;

FJ_DEVICE float infinity() { return float_from_bits(0x7f800000U); }
FJ_DEVICE int lane_index() { return thread_index() % kWarpThreads; }

constexpr int round_up(int x, int multiple) { return (x + multiple - 1) / multiple * multiple; }

template <bool Condition, class Then, class Else>
struct Choice {
  using Type = Then;
};
template <class Then, class Else>
struct Choice<false, Then, Else> {
  using Type = Else;
};
// std::conditional_t, without its header.
template <bool Condition, class Then, class Else>
using If = typename Choice<Condition, Then, Else>::Type;

}  // namespace fj
