#include "runtime/cuda/attention/input_gradients.hpp"

#include <algorithm>

#include "generator/analysis/parts.hpp"
#include "generator/expr/node.hpp"
#include "runtime/arguments/views.hpp"
#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {

InputGradients::InputGradients(const Analysis& analysis, bool exact_sums)
    : exact_sums_(exact_sums),
      visits_all_(!analysis.has_mask() && analysis.variant.layout() != Layout::thd) {
  const Expr score = analysis.variant.score();
  const Axes axes({&score, 1});
  const std::vector<LoadDerivative>& loads = analysis.derivative.value().by_loads;
  for (const int input : analysis.gradient_inputs) {
    Gradient& gradient =
        gradients_.emplace_back(Gradient{input, float_type(analysis.inputs[input].dtype()), {}});
    if (std::ranges::count(loads, input, &LoadDerivative::input) != 1) continue;
    const Expr& load = std::ranges::find(loads, input, &LoadDerivative::input)->load;
    if (place_of(load, axes) != Place::tile) continue;
    const auto axis_of = [&indices = node_of(load).operands](Variable name) {
      const auto found =
          std::ranges::find_if(indices, [&](const Expr& x) { return same(x, variable(name)); });
      return found == indices.end() ? -1 : static_cast<int>(found - indices.begin());
    };
    gradient.axes = {axis_of(Variable::batch), axis_of(Variable::head), axis_of(Variable::q),
                     axis_of(Variable::kv)};
  }
}

bool InputGradients::is_stored(const Gradient& gradient, const BackwardCall& call) {
  const fj::Problem& p = call.problem;
  // Lists may name a block twice.
  if (!gradient.axes || call.accumulate.inputs || p.lists.q_block != 0 ||
      call.dinputs[gradient.input].type != gradient.stored_type) {
    return false;
  }
  // Indices beyond an axis are clamped to its last.
  const auto tells_apart = [&](int axis, int first, int count) {
    return count <= 1 ||
           (axis >= 0 && first + count <= call.bindings.inputs[gradient.input].sizes[axis]);
  };
  const auto [batch, head, q, kv] = *gradient.axes;
  return tells_apart(batch, p.batch_offset, p.batch) && tells_apart(head, p.head_offset, p.heads) &&
         tells_apart(q, p.q.start, p.q.rows) && tells_apart(kv, p.kv.start, p.kv.rows);
}

bool InputGradients::is_covered(const Gradient& gradient, const BackwardCall& call) const {
  const fj::Problem& p = call.problem;
  return visits_all_ && is_stored(gradient, call) &&
         call.dinputs[gradient.input].num_elements ==
             std::int64_t{p.batch} * p.heads * p.q.rows * p.kv.rows;
}

bool InputGradients::wants_all_tiles(const BackwardCall& call) const {
  return std::ranges::any_of(gradients_, [&](const Gradient& x) { return is_covered(x, call); });
}

InputGradients::Bytes InputGradients::bytes_of(const Gradient& gradient,
                                               const BackwardCall& call) const {
  if (is_stored(gradient, call)) return {};
  const GradientView& view = call.dinputs[gradient.input];
  return {exact_sums_ ? aligned(sizeof(fj::u64) * fj::kFixedPointWords * view.num_elements) : 0,
          view.is_rounded() ? aligned(sizeof(float) * view.num_elements) : 0};
}

std::size_t InputGradients::sums_bytes(const BackwardCall& call) const {
  std::size_t total = 0;
  for (const Gradient& gradient : gradients_) {
    const auto [fixed_point, unrounded] = bytes_of(gradient, call);
    total += fixed_point + unrounded;
  }
  return total;
}

void InputGradients::begin(const Gpu& gpu, const BackwardCall& call, char* sums,
                           fj::InputGradient* targets, Stream stream) const {
  for (const Gradient& gradient : gradients_) {
    const GradientView& view = call.dinputs[gradient.input];
    const auto [fixed_point, unrounded] = bytes_of(gradient, call);
    targets[gradient.input] = {
        unrounded != 0 ? reinterpret_cast<float*>(sums + fixed_point) : view.data,
        fixed_point != 0 ? reinterpret_cast<fj::u64*>(sums) : nullptr, is_stored(gradient, call)};
    sums += fixed_point + unrounded;
    if (!call.accumulate.inputs && unrounded == 0 && !is_covered(gradient, call))
      gpu.fill(view.data, 0, fj::bytes_of(view.type) * view.num_elements, stream);
  }
}

void InputGradients::end(const RowKernels& rows, const BackwardCall& call,
                         const fj::InputGradient* targets, Stream stream) const {
  for (const Gradient& gradient : gradients_) {
    const GradientView& view = call.dinputs[gradient.input];
    const auto [fixed_point, unrounded] = bytes_of(gradient, call);
    if (fixed_point + unrounded == 0) continue;
    auto* const rounded = unrounded != 0 ? reinterpret_cast<unsigned short*>(view.data) : nullptr;
    rows.end_gradient({targets[gradient.input], view.num_elements, rounded, view.type}, stream);
  }
}

}  // namespace flashjit::detail
