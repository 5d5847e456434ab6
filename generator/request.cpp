#include "generator/request.hpp"

#include <algorithm>

#include "support/fail.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::detail {
namespace {

void check_extent(std::string_view name, std::int64_t value, int least, int greatest) {
  if (value < least || value > greatest) {
    fail("Shape::{} is {}; expected from {} to {}", name, value, least, greatest);
  }
}

void check_passes(const PlanOptions& options) {
  if (options.backward) return;
  if (!options.forward) fail("PlanOptions asks for no pass; expected forward, backward or both");
  if (!options.input_gradients.empty()) {
    fail("PlanOptions::input_gradients asks for '{}'; expected PlanOptions::backward with it",
         options.input_gradients.front().name);
  }
  if (options.backward_form != BackwardForm::automatic) {
    fail("PlanOptions::backward_form is set; expected PlanOptions::backward with it");
  }
}

std::vector<std::string> gradient_names(const PlanOptions& options) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
  std::vector<std::string> names;
  for (const InputGradient& gradient : options.input_gradients) {
    if (std::ranges::count(names, gradient.name) != 0) {
      fail("PlanOptions::input_gradients has '{}' twice; expected it once", gradient.name);
    }
    if (gradient.max_elements < 0 || gradient.max_elements > kMaxElements) {
      fail("PlanOptions::input_gradients gives '{}' the max_elements {}; expected from 0 to {}",
           gradient.name, gradient.max_elements, kMaxElements);
    }
    names.push_back(gradient.name);
  }
  return names;
}

}  // namespace

Shape complete_shape(const Shape& shape) {
  check_extent("batch", shape.batch, 0, fj::kMaxLength);
  check_extent("heads", shape.heads, 1, fj::kMaxHeads);
  check_extent("kv_heads", shape.kv_heads, 0, fj::kMaxHeads);
  check_extent("seq_q", shape.seq_q, 0, fj::kMaxLength);
  check_extent("seq_k", shape.seq_k, 0, fj::kMaxLength);
  Shape complete = shape;
  complete.batch = std::max<std::int64_t>(shape.batch, 1);
  complete.seq_q = std::max<std::int64_t>(shape.seq_q, 1);
  if (shape.kv_heads == 0) complete.kv_heads = complete.heads;
  if (shape.seq_k == 0) complete.seq_k = complete.seq_q;
  if (complete.heads % complete.kv_heads != 0) {
    fail("Shape::kv_heads is {}; expected a divisor of the {} heads", shape.kv_heads, shape.heads);
  }
  return complete;
}

Analysis analyse_for_plan(const Variant& variant, const PlanOptions& options) {
  check_passes(options);
  if (options.sm_margin < 0) {
    fail("PlanOptions::sm_margin is {}; expected 0 or more", options.sm_margin);
  }
  return analyse(variant, options.backward, gradient_names(options));
}

}  // namespace flashjit::detail
