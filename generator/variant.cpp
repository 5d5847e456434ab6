#include "flashjit/variant.hpp"

#include <bit>
#include <cmath>

#include "generator/expr/operations.hpp"
#include "generator/variant_state.hpp"
#include "support/dtype.hpp"
#include "support/fail.hpp"
#include "templates/common/problem.cuh"

namespace flashjit {
namespace {

using detail::fail;

// Setters work in any order, so what depends on another option is left to planning.
int checked_head_size(std::string_view option, int size, bool is_in_range,
                      std::string_view largest) {
  if (size < 8 || size % 8 != 0 || !is_in_range) {
    fail("{} is {}; expected a multiple of 8 from 8 to {}", option, size, largest);
  }
  return size;
}

DType checked_dtype(std::string_view option, DType dtype) {
  if (dtype != fp16 && dtype != bf16 && dtype != fp32 && !detail::is_fp8(dtype)) {
    fail("{} is {}; attention runs on fp16, bf16 or fp32, or on e4m3 or e5m2", option,
         name_of(dtype));
  }
  return dtype;
}

void check_count(std::string_view kind, std::size_t count, int limit) {
  if (std::cmp_greater(count, limit)) {
    fail("the variant uses {} {}; at most {} are supported", count, kind, limit);
  }
}

}  // namespace

void Variant::State::resolve() {
  detail::Symbols known = declared;
  for (const Part* part : {&mask, &score}) {
    if (part->text) {
      known.add(part->text->declared);
    } else {
      known.add_those_in(part->expr);
    }
  }
  detail::infer_inputs(mask.text.get(), score.text.get(), known);
  used = {};
  for (Part* part : {&mask, &score}) {
    if (part->text) part->expr = detail::build(*part->text, known);
    if (part == &score) part->expr = detail::convert(part->expr, ValueType::real);
    detail::check_size(part->expr, part == &mask ? "the mask" : "the score function");
    used.add_those_in(part->expr);
  }
  check_count("inputs", used.inputs().size(), fj::kMaxInputs);
  check_count("scalars", used.scalars().size(), fj::kMaxScalars);

  detail::require_truth(mask.expr, "a mask");
  if (detail::depends_on(mask.expr, detail::Variable::score)) {
    fail("a mask cannot read 'score'; use the score function `where(condition, score, -inf)`");
  }
}

Variant::Variant() : state_(std::make_shared<State>()) {}

Variant::Variant(std::shared_ptr<const State> state) : state_(std::move(state)) {}

template <class Change>
Variant Variant::with(const Change& change) const {
  auto state = std::make_shared<State>(*state_);
  change(*state);
  return Variant(std::move(state));
}

Variant Variant::dtype(DType dtype) const {
  return with([&](State& state) { state.dtype = checked_dtype("dtype", dtype); });
}

Variant Variant::key_dtype(DType dtype) const {
  return with([&](State& state) { state.key_dtype = checked_dtype("key_dtype", dtype); });
}

Variant Variant::value_dtype(DType dtype) const {
  return with([&](State& state) { state.value_dtype = checked_dtype("value_dtype", dtype); });
}

Variant Variant::values_in_keys(bool enabled) const {
  return with([&](State& state) { state.values_in_keys = enabled; });
}

Variant Variant::head_dim(int size) const {
  return with([&](State& state) {
    state.head_dim = checked_head_size("head_dim", size, size <= 576, "576");
  });
}

Variant Variant::value_head_dim(int size) const {
  return with([&](State& state) {
    state.value_head_dim = checked_head_size(
        "value_head_dim", size, size <= 256 || size == 384 || size == 512, "256, or 384 or 512");
  });
}

Variant Variant::layout(Layout layout) const {
  if (layout > Layout::thd) fail("layout is not valid; expected bshd, bhsd or thd");
  return with([&](State& state) { state.layout = layout; });
}

Variant Variant::mask(const Expr& visible) const {
  return with([&](State& state) {
    state.mask = {visible};
    state.resolve();
  });
}

Variant Variant::score(const Expr& function) const {
  return with([&](State& state) {
    state.score = {function};
    state.resolve();
  });
}

Variant Variant::mask(std::string_view text) const {
  return with([&](State& state) {
    state.mask.text = std::make_shared<detail::Syntax>(detail::parse({"mask", std::string(text)}));
    state.resolve();
  });
}

Variant Variant::score(std::string_view text) const {
  return with([&](State& state) {
    state.score.text =
        std::make_shared<detail::Syntax>(detail::parse({"score", std::string(text)}));
    state.resolve();
  });
}

Variant Variant::declare(const Input& input) const {
  return with([&](State& state) {
    state.declared.remove(input.name());
    state.declared.add(input);
    state.resolve();
  });
}

Variant Variant::declare(const Scalar& scalar) const {
  return with([&](State& state) {
    state.declared.remove(scalar.name());
    state.declared.add(scalar);
    state.resolve();
  });
}

Variant Variant::scale(double factor) const {
  if (!std::isfinite(static_cast<float>(factor))) {
    fail("scale is {}; expected a finite number that fits fp32", factor);
  }
  return with([&](State& state) { state.scale = factor; });
}

Variant Variant::softmax(Softmax kind) const {
  if (kind > Softmax::exp) fail("softmax is not valid; expected exp2 or exp");
  return with([&](State& state) { state.softmax = kind; });
}

Variant Variant::sinks(bool enabled) const {
  return with([&](State& state) { state.sinks = enabled; });
}

Variant Variant::dropout(double rate) const {
  if (std::isnan(rate) || rate < 0 || rate >= 1) {
    fail("dropout is {}; expected at least 0 and less than 1", rate);
  }
  return with([&](State& state) { state.dropout = rate; });
}

Variant Variant::max_score(bool enabled) const {
  return with([&](State& state) { state.max_score = enabled; });
}

Variant Variant::block_size(int q_block, int kv_block) const {
  constexpr int kUnit = 64;
  constexpr int kLargest = 4096;
  constexpr int kLargestGathered = 128;
  const auto is_valid = [](int size) {
    return size >= kUnit && size <= kLargest && size % kUnit == 0;
  };
  const bool is_gathered = q_block == 1 && kv_block <= kLargestGathered && kv_block > 0 &&
                           std::has_single_bit(static_cast<unsigned>(kv_block));
  if (!is_gathered && (!is_valid(q_block) || !is_valid(kv_block)) &&
      (q_block != 0 || kv_block != 0)) {
    fail(
        "block_size is ({}, {}); expected multiples of {} up to {}, or 1 and a power of two up to "
        "{}",
        q_block, kv_block, kUnit, kLargest, kLargestGathered);
  }
  return with([&](State& state) { state.block_size = {q_block, kv_block}; });
}

Variant Variant::full_blocks(bool enabled) const {
  return with([&](State& state) { state.full_blocks = enabled; });
}

DType Variant::dtype() const { return state_->dtype; }
DType Variant::key_dtype() const { return state_->key_dtype.value_or(dtype()); }
DType Variant::value_dtype() const { return state_->value_dtype.value_or(key_dtype()); }
DType Variant::output_dtype() const {
  if (!detail::is_fp8(dtype())) return dtype();
  return detail::is_fp8(value_dtype()) ? bf16 : value_dtype();
}
bool Variant::values_in_keys() const { return state_->values_in_keys; }
int Variant::head_dim() const { return state_->head_dim; }
int Variant::value_head_dim() const { return state_->value_head_dim.value_or(head_dim()); }
Layout Variant::layout() const { return state_->layout; }
Expr Variant::mask() const { return state_->mask.expr; }
Expr Variant::score() const { return state_->score.expr; }
double Variant::scale() const { return state_->scale.value_or(1 / std::sqrt(head_dim())); }
Softmax Variant::softmax() const { return state_->softmax; }
bool Variant::sinks() const { return state_->sinks; }
double Variant::dropout() const { return state_->dropout; }
bool Variant::max_score() const { return state_->max_score; }
BlockSize Variant::block_size() const { return state_->block_size; }
bool Variant::full_blocks() const { return state_->full_blocks; }
std::vector<Input> Variant::inputs() const { return state_->used.inputs(); }
std::vector<Scalar> Variant::scalars() const { return state_->used.scalars(); }

}  // namespace flashjit
