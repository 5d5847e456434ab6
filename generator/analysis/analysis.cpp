#include "generator/analysis/analysis.hpp"

#include <algorithm>

#include "generator/analysis/algebra.hpp"
#include "generator/analysis/band.hpp"
#include "generator/analysis/derivative.hpp"
#include "generator/analysis/verdict.hpp"
#include "support/fail.hpp"
#include "support/text.hpp"

namespace flashjit::detail {
namespace {

/// The size of the list if nothing in it has that name.
template <class Named>
int place_of(const std::vector<Named>& list, const std::string& name) {
  return static_cast<int>(std::ranges::find(list, name, &Named::name) - list.begin());
}

template <class Named>
int existing_place(const std::vector<Named>& list, const std::string& name) {
  const int place = place_of(list, name);
  if (place == std::ssize(list)) fail<InternalError>("the variant does not use '{}'", name);
  return place;
}

bool reads_input(const Expr& expr, const std::string& name) {
  return std::ranges::any_of(topological_order({&expr, 1}), [&](const Expr& part) {
    return node_of(part).op == Op::load && node_of(part).name == name;
  });
}

int gradient_input(const Analysis& analysis, const std::string& name) {
  const int place = place_of(analysis.inputs, name);
  if (place == std::ssize(analysis.inputs)) {
    fail("no gradient for '{}': the variant has no such input; {}", name,
         analysis.inputs.empty() ? "it has no inputs"
                                 : "its inputs are " + names_of(analysis.inputs));
  }
  const DType dtype = analysis.inputs[place].dtype();
  if (dtype != DType::fp16 && dtype != DType::bf16 && dtype != DType::fp32 &&
      dtype != DType::fp64) {
    fail("no gradient for '{}': it is {}, and only a floating-point input has one", name,
         name_of(dtype));
  }
  if (!reads_input(analysis.variant.score(), name)) {
    fail("no gradient for '{}': only the mask reads it, and a gradient needs the score function to",
         name);
  }
  if (std::ranges::count(analysis.gradient_inputs, place) != 0) {
    fail("the gradient for '{}' is asked for twice; name each input once", name);
  }
  return place;
}

}  // namespace

bool Analysis::has_score_function() const {
  return !same(variant.score(), variable(Variable::score));
}

bool Analysis::has_residual() const { return !is_true(tiles.residual); }

bool Analysis::has_mask() const { return !is_true(variant.mask()); }

bool Analysis::has_window() const { return !same(tiles.band.diagonal_min, Band{}.diagonal_min); }

bool Analysis::has_lists() const { return variant.block_size().q != 0; }

bool Analysis::gathers_keys() const { return variant.block_size().q == 1; }

int Analysis::input_index(const std::string& name) const { return existing_place(inputs, name); }

int Analysis::scalar_index(const std::string& name) const { return existing_place(scalars, name); }

Analysis analyse(const Variant& variant, bool backward, std::span<const std::string> gradients) {
  Analysis analysis;
  analysis.variant = variant;
  analysis.inputs = variant.inputs();
  analysis.scalars = variant.scalars();
  if (variant.full_blocks()) {
    analysis.tiles.residual = variant.mask();  // a band would cut those blocks too
  } else {
    split_mask(variant.mask(), analysis.tiles);
  }
  derive_verdicts(analysis.tiles);
  for (const std::string& name : gradients) {
    if (!backward) fail("the gradient for '{}' needs the backward pass: plan that too", name);
    analysis.gradient_inputs.push_back(gradient_input(analysis, name));
  }
  if (backward) analysis.derivative = differentiate(analysis);
  return analysis;
}

}  // namespace flashjit::detail
