#include "runtime/reference/evaluator.hpp"

#include <algorithm>
#include <cmath>
#include <functional>
#include <map>
#include <numbers>

#include "runtime/reference/elements.hpp"
#include "support/fail.hpp"

namespace flashjit::detail::reference {
namespace {

using Step = Evaluator::Step;
using Int = std::int64_t;
using Wrapping = std::uint64_t;

bool is_real(const Step& step) { return detail::is_real(step.node->type); }

bool is_fp32(const Step& step) { return step.node->type == ValueType::real; }

bool reads(const Step& step, Variable variable) {
  return step.node->op == Op::variable && step.node->variable == variable;
}

[[noreturn]] void unknown_operation(const Step& step) {
  fail<InternalError>("the reference cannot evaluate operation {} of type {}",
                      static_cast<int>(step.node->op), static_cast<int>(step.node->type));
}

template <class T, class Function>
void fill(Column<T>& column, std::size_t count, Function value_at) {
  column.values.resize(count);
  for (std::size_t i = 0; i < count; ++i) column.values[i] = static_cast<T>(value_at(i));
}

Int floor_quotient(Int a, Int b) {
  if (b == 0) return 0;
  if (b == -1) return static_cast<Int>(-Wrapping(a));
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

void compute_integers(Step& step, std::size_t count) {
  const auto& x = step.operands.front()->integers;
  const auto& y = step.operands.back()->integers;
  const auto each = [&](auto function) {
    fill(step.integers, count, [&](std::size_t i) { return function(x[i], y[i]); });
  };
  const auto places = [](Int b) { return std::clamp<Int>(b, 0, 63); };
  const Int all_bits = step.node->type == ValueType::boolean ? 1 : -1;
  switch (step.node->op) {
    case Op::add: return each(std::plus<Wrapping>());
    case Op::subtract: return each(std::minus<Wrapping>());
    case Op::multiply: return each(std::multiplies<Wrapping>());
    case Op::floor_divide: return each(floor_quotient);
    case Op::modulo:
      return each([](Int a, Int b) { return b == 0 ? 0 : a - Wrapping(floor_quotient(a, b)) * b; });
    case Op::negate: return each([](Int a, Int) { return -Wrapping(a); });
    case Op::abs: return each([](Int a, Int) { return a < 0 ? -Wrapping(a) : Wrapping(a); });
    case Op::min: return each([](Int a, Int b) { return std::min(a, b); });
    case Op::max: return each([](Int a, Int b) { return std::max(a, b); });
    case Op::bit_and: return each(std::bit_and<>());
    case Op::bit_or: return each(std::bit_or<>());
    case Op::bit_xor: return each(std::bit_xor<>());
    case Op::bit_not: return each([&](Int a, Int) { return a ^ all_bits; });
    case Op::shift_left: return each([&](Int a, Int b) { return Wrapping(a) << places(b); });
    case Op::shift_right: return each([&](Int a, Int b) { return a >> places(b); });
    default: unknown_operation(step);
  }
}

/// A real operation's value and its partial derivatives by the first and the second operand.
struct Local {
  double value, by_a = 0, by_b = 0;
};

Local chosen(double value, double a, double b) {
  if (a == b) return {value, 0.5, 0.5};
  return value == a ? Local{value, 1, 0} : Local{value, 0, 1};
}

Local power(double a, double b) {
  const double value = std::pow(a, b);
  return {value, b == 0 ? 0 : b * std::pow(a, b - 1), a == 0 && b >= 0 ? 0 : value * std::log(a)};
}

Local hypotenuse(double a, double b) {
  const double value = std::hypot(a, b);
  return value == 0 ? Local{0} : Local{value, a / value, b / value};
}

Local modulo(double a, double b) {
  const double rest = std::fmod(a, b);
  const double borrow = rest != 0 && (rest < 0) != (b < 0) ? 1 : 0;
  return {borrow == 0 ? rest : rest + b, 1, borrow - std::round((a - rest) / b)};
}

Local apply(const Step& step, double a, double b) {
  using std::numbers::ln2, std::numbers::ln10, std::numbers::inv_sqrtpi;
  switch (step.node->op) {
    case Op::add: return {a + b, 1, 1};
    case Op::subtract: return {a - b, 1, -1};
    case Op::multiply: return {a * b, b, a};
    case Op::divide: return {a / b, 1 / b, -a / (b * b)};
    case Op::floor_divide: return {b == 0 ? a / b : -modulo(a, b).by_b};
    case Op::modulo: return modulo(a, b);
    case Op::negate: return {-a, -1};
    case Op::abs: return {std::abs(a), a == 0 ? 0 : std::copysign(1, a)};
    case Op::min: return chosen(std::fmin(a, b), a, b);
    case Op::max: return chosen(std::fmax(a, b), a, b);
    case Op::pow: return power(a, b);
    case Op::exp: return {std::exp(a), std::exp(a)};
    case Op::exp2: return {std::exp2(a), std::exp2(a) * ln2};
    case Op::expm1: return {std::expm1(a), std::exp(a)};
    case Op::log: return {std::log(a), 1 / a};
    case Op::log2: return {std::log2(a), 1 / (a * ln2)};
    case Op::log10: return {std::log10(a), 1 / (a * ln10)};
    case Op::log1p: return {std::log1p(a), 1 / (1 + a)};
    case Op::sqrt: return {std::sqrt(a), 0.5 / std::sqrt(a)};
    case Op::hypot: return hypotenuse(a, b);
    case Op::sinh: return {std::sinh(a), std::cosh(a)};
    case Op::cosh: return {std::cosh(a), std::sinh(a)};
    case Op::tanh: return {std::tanh(a), 1 - std::tanh(a) * std::tanh(a)};
    case Op::sin: return {std::sin(a), std::cos(a)};
    case Op::cos: return {std::cos(a), -std::sin(a)};
    case Op::erf: return {std::erf(a), 2 * inv_sqrtpi * std::exp(-a * a)};
    case Op::erfc: return {std::erfc(a), -2 * inv_sqrtpi * std::exp(-a * a)};
    case Op::floor: return {std::floor(a)};
    case Op::ceil: return {std::ceil(a)};
    case Op::round_bf16: return {round_to(bf16, round_to(fp32, a)), 1};
    case Op::round_fp16: return {round_to(fp16, round_to(fp32, a)), 1};
    case Op::convert: return {a, 1};
    default: unknown_operation(step);
  }
}

Local apply_at(const Step& step, std::size_t i) {
  return apply(step, step.operands.front()->reals[i], step.operands.back()->reals[i]);
}

template <class Relation>
void compare(Step& step, std::size_t count, Relation holds) {
  const Step& a = *step.operands[0];
  const Step& b = *step.operands[1];
  if (is_real(a)) {
    fill(step.integers, count, [&](std::size_t i) { return holds(a.reals[i], b.reals[i]); });
  } else {
    fill(step.integers, count, [&](std::size_t i) { return holds(a.integers[i], b.integers[i]); });
  }
}

void convert(Step& step, std::size_t count) {
  const Step& from = *step.operands[0];
  const auto real = [&](std::size_t i) {
    return is_real(from) ? from.reals[i] : static_cast<double>(from.integers[i]);
  };
  if (is_real(step)) {
    // Narrowing a double loses what reading it as fp32 does.
    const bool narrows = is_real(from) && is_fp32(step) && !step.uses_score;
    fill(step.reals, count,
         [&](std::size_t i) { return narrows ? round_to(fp32, real(i)) : real(i); });
  } else if (step.node->type == ValueType::boolean) {
    fill(step.integers, count, [&](std::size_t i) { return real(i) != 0; });
  } else {
    fill(step.integers, count,
         [&](std::size_t i) { return is_real(from) ? to_integer(real(i)) : from.integers[i]; });
  }
}

template <class T>
void select(Step& step, std::size_t count, Column<T> Step::* column) {
  fill(step.*column, count, [&](std::size_t i) {
    const Column<T>& arm = step.operands[step.operands[0]->integers[i] != 0 ? 1 : 2]->*column;
    return arm.values.empty() ? 0 : arm[i];
  });
}

void load(Step& step, std::size_t count) {
  const Tensor& input = step.input;
  step.places.values.resize(count);
  const auto offset_at = [&](std::size_t i) {
    Int offset = 0;
    Int place = 0;
    for (int axis = 0; axis < input.rank; ++axis) {
      const Int size = input.shape[axis];
      const Int wanted = step.operands[axis]->integers[i];
      const Int index = std::clamp<Int>(wanted < 0 ? wanted + size : wanted, 0, size - 1);
      offset += index * input.strides[axis];
      place = place * size + index;
    }
    step.places.values[i] = place;
    return offset;
  };
  if (is_real(step)) {
    const DType read_as = is_fp32(step) ? fp32 : DType::fp64;
    fill(step.reals, count,
         [&](std::size_t i) { return round_to(read_as, load_real(input, offset_at(i))); });
  } else {
    fill(step.integers, count, [&](std::size_t i) { return load_integer(input, offset_at(i)); });
  }
}

void compute(Step& step, std::size_t count) {
  switch (step.node->op) {
    case Op::constant:
    case Op::scalar:
    case Op::variable: return;
    case Op::load: return load(step, count);
    case Op::less: return compare(step, count, std::less<>());
    case Op::less_equal: return compare(step, count, std::less_equal<>());
    case Op::equal: return compare(step, count, std::equal_to<>());
    case Op::not_equal: return compare(step, count, std::not_equal_to<>());
    case Op::convert: return convert(step, count);
    case Op::select:
      return is_real(step) ? select(step, count, &Step::reals)
                           : select(step, count, &Step::integers);
    default:
      if (!is_real(step)) return compute_integers(step, count);
      fill(step.reals, count, [&](std::size_t i) { return apply_at(step, i).value; });
  }
}

void set_variable(Step& step, const Query& query, std::span<const Int> keys,
                  std::span<const double> scores) {
  std::vector<Int>& values = step.integers.values;
  switch (step.node->variable) {
    case Variable::score: step.reals.values.assign(scores.begin(), scores.end()); break;
    case Variable::kv: values.assign(keys.begin(), keys.end()); break;
    case Variable::batch: values = {query.batch}; break;
    case Variable::head: values = {query.head}; break;
    case Variable::q: values = {query.q}; break;
    case Variable::q_len: values = {query.q_len}; break;
    case Variable::kv_len: values = {query.kv_len}; break;
    case Variable::q_start: values = {query.q_start}; break;
    case Variable::kv_start: values = {query.kv_start}; break;
    default: unknown_operation(step);
  }
}

void bind_scalar(Step& step, std::span<const ScalarBinding> scalars) {
  const auto found = std::ranges::find(scalars, step.node->name, &ScalarBinding::name);
  const std::optional<Number> value = found == scalars.end() ? step.node->fallback : found->value;
  if (!value) fail("the scalar '{}' has no value", step.node->name);
  const double real = std::visit([](auto x) { return static_cast<double>(x); }, *value);
  step.reals.values = {round_to(fp32, real)};
  step.integers.values = {to_integer(real)};
}

void bind_input(Step& step, std::span<const InputBinding> inputs) {
  const Node& node = *step.node;
  const auto found = std::ranges::find(inputs, node.name, &InputBinding::name);
  if (found == inputs.end()) fail("the input '{}' has no tensor", node.name);
  step.input = found->tensor;
  if (step.input.rank != std::ssize(node.operands) || step.input.dtype != node.storage ||
      step.input.num_elements() == 0) {
    fail("the input '{}' must be a {} tensor of rank {} that is not empty", node.name,
         name_of(node.storage), node.operands.size());
  }
}

/// The chain rule. A zero tangent stays zero even where the local derivative is infinite.
double tangent_at(const Step& step, std::size_t i) {
  const auto term = [&](std::size_t operand, double factor) {
    if (operand >= step.operands.size()) return 0.0;
    const Column<double>& tangents = step.operands[operand]->tangents;
    return tangents.values.empty() || tangents[i] == 0 || factor == 0 ? 0 : tangents[i] * factor;
  };
  const Local local = apply_at(step, i);
  return term(0, local.by_a) + term(1, local.by_b);
}

bool may_jump(const Step& step) {
  switch (step.node->op) {
    case Op::floor:
    case Op::ceil:
    case Op::round_bf16:
    case Op::round_fp16:
    case Op::floor_divide:
    case Op::modulo:
    case Op::abs:
    case Op::min:
    case Op::max: return step.uses_score;
    default: return step.uses_score && !is_real(step);
  }
}

double variance_at(const Step& step, std::size_t i, double relative) {
  const auto term = [&](std::size_t operand, double factor) {
    if (operand >= step.operands.size()) return 0.0;
    const double variance = step.operands[operand]->variances[i];
    return variance == 0 || factor == 0 ? 0 : variance * factor * factor;
  };
  const Local local = apply_at(step, i);
  return term(0, local.by_a) + term(1, local.by_b) + relative * local.value * local.value;
}

}  // namespace

Evaluator::Evaluator(const Expr& expr, std::span<const InputBinding> inputs,
                     std::span<const ScalarBinding> scalars, bool single)
    : expr_(expr) {
  const std::vector<Expr> order = topological_order({&expr_, 1});
  steps_.resize(order.size());
  std::map<const Node*, const Step*> step_of;
  for (std::size_t i = 0; i < order.size(); ++i) {
    Step& step = steps_[i];
    step.node = &node_of(order[i]);
    step.single = single;
    step.uses_score = reads(step, Variable::score);
    step.varies = step.uses_score || reads(step, Variable::kv);
    step_of[step.node] = &step;
    for (const Expr& operand : step.node->operands) {
      step.operands.push_back(step_of.at(&node_of(operand)));
      step.varies = step.varies || step.operands.back()->varies;
      step.uses_score = step.uses_score || step.operands.back()->uses_score;
    }
    if (step.node->op == Op::scalar) bind_scalar(step, scalars);
    if (step.node->op == Op::load) bind_input(step, inputs);
    if (step.node->op == Op::constant) {
      step.integers.values = {step.node->integer};
      step.reals.values = {step.node->real};
    }
  }
  mark_single_precision();
}

// More precision would move the edge of a bucket or a comparison away from where the language puts
// it. What depends on the score has no exact edge anyway.
void Evaluator::mark_single_precision() {
  for (auto step = steps_.rbegin(); step != steps_.rend(); ++step) {
    const Op op = step->node->op;
    const bool jumps = !is_real(*step) || op == Op::floor || op == Op::ceil ||
                       op == Op::floor_divide || op == Op::modulo;
    if (jumps && !step->uses_score) step->single = true;
    if (!jumps && !step->single) continue;
    for (const Step* operand : step->operands) {
      if (!operand->uses_score) steps_[operand - steps_.data()].single = true;
    }
  }
}

const Step& Evaluator::evaluate(const Query& query, std::span<const Int> keys,
                                std::span<const double> scores) {
  num_keys_ = keys.size();
  for (Step& step : steps_) {
    if (step.node->op == Op::variable) set_variable(step, query, keys, scores);
    compute(step, step.varies ? num_keys_ : 1);
    if (!step.single || !is_fp32(step)) continue;
    for (double& value : step.reals.values) value = round_to(fp32, value);
  }
  return steps_.back();
}

const Column<double>& Evaluator::derivative(const Step* by) {
  const auto moves = [](const Step* step) { return !step->tangents.values.empty(); };
  for (Step& step : steps_) {
    step.tangents.values.clear();
    if (&step == by) {
      step.tangents.values = {1};
    } else if (is_real(step) && std::ranges::any_of(step.operands, moves)) {
      if (step.node->op == Op::select) {
        select(step, num_keys_, &Step::tangents);
      } else {
        fill(step.tangents, num_keys_, [&](std::size_t i) { return tangent_at(step, i); });
      }
    }
  }
  if (!moves(&steps_.back())) steps_.back().tangents.values = {0};
  return steps_.back().tangents;
}

const Column<double>& Evaluator::variance(std::span<const double> of_scores, double of_operations,
                                          double of_tanh) {
  for (Step& step : steps_) {
    const Op op = step.node->op;
    const std::size_t count = step.varies ? num_keys_ : 1;
    if (reads(step, Variable::score)) {
      step.variances.values.assign(of_scores.begin(), of_scores.end());
    } else if (op == Op::select && is_real(step)) {
      select(step, count, &Step::variances);
    } else if (is_real(step) && !step.operands.empty() && is_real(*step.operands.front())) {
      const double relative = op == Op::tanh ? of_tanh : of_operations;
      fill(step.variances, count, [&](std::size_t i) { return variance_at(step, i, relative); });
    } else {
      step.variances.values = {0};
    }
  }
  return steps_.back().variances;
}

bool Evaluator::is_smooth() const { return std::ranges::none_of(steps_, may_jump); }

const Step* Evaluator::score() const {
  const auto found =
      std::ranges::find_if(steps_, [](const Step& step) { return reads(step, Variable::score); });
  return found == steps_.end() ? nullptr : &*found;
}

std::vector<const Step*> Evaluator::loads_of(const std::string& input) const {
  std::vector<const Step*> loads;
  for (const Step& step : steps_) {
    if (step.node->op == Op::load && step.node->name == input) loads.push_back(&step);
  }
  return loads;
}

}  // namespace flashjit::detail::reference
