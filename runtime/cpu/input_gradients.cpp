#include "runtime/cpu/input_gradients.hpp"

#include <algorithm>
#include <atomic>

namespace flashjit::detail::cpu {
namespace {

// Neither depends on the number of threads, so neither do the bits of a gradient.
constexpr Index kMaxCopies = 31;
constexpr Index kMaxCopiedElements = Index{1} << 24;

}  // namespace

void GradientCache::Slot::flush() {
  if (target == nullptr) return;
  std::atomic_ref(*target).fetch_add(static_cast<float>(sum), std::memory_order_relaxed);
  *this = {};
}

void GradientCache::clear() { std::fill_n(slots_, kSlots, Slot{}); }

void GradientCache::add(float* target, const float* gradient, const float* factors,
                        const Index* elements, int num_keys, int num_queries) {
  for (int query = 0; query < num_queries; ++query) {
    for (int key = 0; key < num_keys; ++key) {
      const int cell = key * kTileStride + query;
      if (gradient[cell] == 0) continue;  // the factor of a hidden score may be NaN
      // Not by address: the order of the additions must not depend on where a tensor lies.
      Slot& slot = slots_[elements[cell] & (kSlots - 1)];
      if (slot.target != target + elements[cell]) {
        slot.flush();
        slot.target = target + elements[cell];
      }
      slot.sum += double{gradient[cell]} * factors[cell];
    }
  }
}

void GradientCache::flush() {
  std::for_each_n(slots_, kSlots, [](Slot& slot) { slot.flush(); });
}

GradientStripes::GradientStripes(const Program& program, const BackwardCall& call, Arena& arena)
    : program_(program), call_(call) {
  for (const int input : program.gradient_inputs) {
    const GradientView& view = call.dinputs[input];
    num_elements_ += view.num_elements;
    sums_[input] = view.is_rounded() ? arena.take<float>(view.num_elements) : view.data;
  }
  if (!program.deterministic || num_elements_ == 0) return;
  const Index room =
      std::min(std::min(num_elements_, kMaxCopiedElements) * kMaxCopies, kMaxCopiedElements);
  copies_ = arena.take<float>(room);
  count_ += static_cast<int>(room / num_elements_);
}

GradientTargets GradientStripes::targets(int stripe) const {
  GradientTargets targets{};
  Index offset = (stripe - 1) * num_elements_;
  for (const int input : program_.gradient_inputs) {
    const GradientView& view = call_.dinputs[input];
    // An empty input still reads as one element, whose gradient has nowhere to go.
    if (view.num_elements > 0) targets[input] = stripe == 0 ? sums_[input] : copies_ + offset;
    offset += view.num_elements;
  }
  return targets;
}

void GradientStripes::clear() const {
  std::fill_n(copies_, (count_ - 1) * num_elements_, 0.0F);
  if (call_.accumulate.inputs) return;
  for (const int input : program_.gradient_inputs) {
    std::fill_n(sums_[input], call_.dinputs[input].num_elements, 0.0F);
  }
}

void GradientStripes::sum() const {
  for (int stripe = 1; stripe < count_; ++stripe) {
    const GradientTargets copies = targets(stripe);
    for (const int input : program_.gradient_inputs) {
      const GradientView& view = call_.dinputs[input];
      for (Index i = 0; i < view.num_elements; ++i) sums_[input][i] += copies[input][i];
    }
  }
  for (const int input : program_.gradient_inputs) {
    const GradientView& view = call_.dinputs[input];
    constexpr Index kAtOnce = 1 << 20;
    for (Index done = 0; view.is_rounded() && done < view.num_elements; done += kAtOnce) {
      const fj::Rows rest{reinterpret_cast<std::uint16_t*>(view.data) + done, 0, 1, 0, view.type};
      program_.access.write(rest, {}, static_cast<int>(std::min(kAtOnce, view.num_elements - done)),
                            1, {sums_[input] + done, 1});
    }
  }
}

}  // namespace flashjit::detail::cpu
