#pragma once

#include <array>

#include "runtime/cpu/program.hpp"
#include "runtime/cpu/workspace.hpp"

namespace flashjit::detail::cpu {

/// Where each input's gradient is summed, by place in Analysis::inputs.
using GradientTargets = std::array<float*, fj::kMaxInputs>;

/// Gathers one thread's additions to floats that other threads add to as well. Many scores often
/// share one element, a slope or an entry of a table, so they are first summed in double.
class GradientCache {
 public:
  explicit GradientCache(Arena& arena) : slots_(arena.take<Slot>(kSlots)) {}

  /// Comes before the other calls.
  void clear();
  /// Adds gradient * factor to `target[element]`, for each cell of a tile with a gradient.
  void add(float* target, const float* gradient, const float* factors, const Index* elements,
           int num_keys, int num_queries);
  void flush();

 private:
  struct Slot {
    float* target;
    double sum;
    void flush();
  };
  static constexpr Index kSlots = 1024;

  Slot* slots_;
};

/// Copies of the inputs' gradients for the deterministic mode. Each stripe is filled by one thread
/// from a fixed list of tasks, and the stripes are summed in order. The first is the caller's own
/// tensors, and the only one in the ordinary mode.
class GradientStripes {
 public:
  GradientStripes(const Program& program, const BackwardCall& call, Arena& arena);

  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] GradientTargets targets(int stripe) const;
  void clear() const;
  void sum() const;

 private:
  const Program& program_;
  const BackwardCall& call_;
  Index num_elements_ = 0;
  int count_ = 1;
  GradientTargets sums_{};  ///< the gradients themselves, unless they are rounded
  float* copies_ = nullptr;
};

}  // namespace flashjit::detail::cpu
