#include "tests/analysis/random.hpp"

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string>

#include "flashjit/dsl.hpp"
#include "generator/analysis/ranges.hpp"

namespace flashjit::testing {
namespace {

using detail::make;
using detail::Op;
using Limits = std::numeric_limits<std::int64_t>;

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

std::int64_t awkward_integer(Random& random) {
  return random.pick<std::int64_t>({Limits::min(), Limits::min() + 3, Limits::max(),
                                    Limits::max() - 3, -(1LL << 31), (1LL << 31) - 1, 1LL << 28,
                                    1LL << 29, -(1LL << 29), 1LL << 40, 1LL << 61, 64, 0, -1});
}

float awkward_real(Random& random) {
  return random.pick({dsl::inf, -dsl::inf, kNan, 0.0F, -0.0F, 3e38F, -3e38F, 1e-40F, 0.1F});
}

float small_real(Random& random) { return static_cast<float>(random.between(-16, 40)) / 4; }

// Operands stand in braces, which fix the order in which they are drawn.
class MaskMaker {
 public:
  explicit MaskMaker(unsigned seed) : random_(seed) {}

  Expr truth(int depth) {
    const Op comparison = random_.pick({Op::less, Op::less_equal, Op::equal, Op::not_equal});
    switch (random_.between(0, depth > 0 ? 15 : 7)) {
      case 0:
      case 1:
      case 2: return make(random_.one_in(2) ? comparison : Op::less, {linear(2), linear(1)});
      case 3: return make(comparison, {uniform(), uniform()});
      case 4:
      case 5: return make(comparison, {integer(depth), integer(depth)});
      case 6: return make(comparison, {real(depth), real(depth - 1)});
      case 7: return random_.one_in(2) ? load({DType::boolean}, depth) : same_chunk();
      case 8: return !truth(depth - 1);
      case 9: return make(Op::select, {truth(depth - 1), truth(depth - 1), truth(depth - 1)});
      default:
        return make(random_.pick({Op::bit_and, Op::bit_and, Op::bit_or, Op::bit_or, Op::bit_xor}),
                    {truth(depth - 1), truth(depth - 1)});
    }
  }

 private:
  Expr same_chunk() {
    const Expr size = uniform();
    return make(Op::equal, {dsl::floor_div(linear(1), size), dsl::floor_div(linear(1), size)});
  }

  Expr uniform() {
    switch (random_.between(0, 7)) {
      case 0: return dsl::scalar<int>(random_.one_in(2) ? "m" : "n");
      case 1: return random_.pick({dsl::q_len, dsl::kv_len, dsl::head, dsl::kv_start});
      case 2: return dsl::input<std::int64_t>("long_lengths")(dsl::batch);
      case 3: return dsl::input<int>("lengths")(dsl::head);
      case 4: return random_.one_in(2) ? awkward_integer(random_) : 4;
      default: return random_.between(-6, 20);
    }
  }

  Expr linear(int depth) {
    switch (random_.between(0, depth > 0 ? 10 : 3)) {
      case 0: return dsl::q;
      case 1: return dsl::kv;
      case 2: return dsl::q - dsl::kv;
      case 3: return uniform();
      case 4: return make(random_.pick({Op::abs, Op::negate}), {linear(depth - 1)});
      case 5: return make(Op::select, {truth(0), linear(depth - 1), uniform()});
      case 6: return make(Op::multiply, {random_.between(-2, 2), linear(depth - 1)});
      case 7: return make(random_.pick({Op::min, Op::max}), {linear(depth - 1), linear(0)});
      default: return make(random_.pick({Op::add, Op::subtract}), {linear(depth - 1), uniform()});
    }
  }

  Expr load(std::initializer_list<DType> types, int depth) {
    const DType dtype = random_.pick(types);
    const bool table = dtype == DType::boolean || dtype == DType::int16 || dtype == DType::fp16;
    const Input input(std::string("of_") + std::string(name_of(dtype)), dtype, table ? 2 : 1);
    if (!table) return input(integer(depth - 1));
    if (random_.one_in(3)) return input(dsl::q, dsl::kv);
    return input.at(std::array{integer(depth - 1), integer(depth - 1)});
  }

  Expr integer(int depth) {
    switch (random_.between(0, depth > 0 ? 14 : 2)) {
      case 0: return dsl::q;
      case 1: return dsl::kv;
      case 2: return linear(0);
      case 3: return make(random_.pick({Op::negate, Op::abs, Op::bit_not}), {integer(depth - 1)});
      case 4: return make(Op::select, {truth(depth - 1), integer(depth - 1), integer(depth - 1)});
      case 5: return dsl::to_int(random_.one_in(2) ? real(depth - 1) : truth(depth - 1));
      case 6:
      case 7:
        return load({DType::int8, DType::uint8, DType::int16, DType::int32, DType::int64}, depth);
      default:
        return make(random_.pick({Op::add, Op::subtract, Op::multiply, Op::floor_divide, Op::modulo,
                                  Op::min, Op::max, Op::bit_and, Op::bit_or, Op::bit_xor,
                                  Op::shift_left, Op::shift_right}),
                    {integer(depth - 1), random_.one_in(2) ? uniform() : integer(depth - 1)});
    }
  }

  Expr real(int depth) {
    switch (random_.between(0, depth > 0 ? 14 : 2)) {
      case 0: return dsl::to_float(integer(depth - 1));
      case 1: return random_.one_in(5) ? awkward_real(random_) : small_real(random_);
      case 2: return random_.one_in(3) ? dsl::scalar<float>("x") : dsl::to_float(linear(0));
      case 3: return load({DType::fp16, DType::bf16, DType::fp32, DType::fp64}, depth);
      case 4: return make(Op::select, {truth(depth - 1), real(depth - 1), real(depth - 1)});
      case 5:
      case 6:
      case 7:
        return make(
            random_.pick({Op::negate, Op::abs,        Op::exp,       Op::exp2,  Op::log,  Op::log2,
                          Op::sqrt,   Op::tanh,       Op::sin,       Op::cos,   Op::erf,  Op::floor,
                          Op::ceil,   Op::expm1,      Op::log10,     Op::log1p, Op::sinh, Op::cosh,
                          Op::erfc,   Op::round_bf16, Op::round_fp16}),
            {real(depth - 1)});
      case 8:
        return dsl::to_double(random_.one_in(2) ? load({DType::fp64}, depth) : real(depth - 1));
      case 9:
        return dsl::to_double(random_.pick({0.1, 1e300, -1e-310, 1 + 1e-12})) * real(depth - 1);
      case 10: return dsl::to_float(real(depth - 1));
      default:
        return make(random_.pick({Op::add, Op::subtract, Op::multiply, Op::divide, Op::pow, Op::min,
                                  Op::max, Op::floor_divide, Op::modulo, Op::hypot}),
                    {real(depth - 1), real(depth - 1)});
    }
  }

  Random random_;
};

/// An element's bytes, in the low end of a word.
std::uint64_t random_element(Random& random, DType dtype, bool awkward) {
  const float real = awkward ? awkward_real(random) : small_real(random);
  switch (dtype) {
    case DType::boolean: return random.pick({0, 1, 255});
    case DType::fp16:
      return awkward ? random.pick({0x7C00, 0xFC00, 0x7E00, 0x8000, 0x0001})
                     : random.pick({0x3C00, 0xC100, 0x4A40, 0x3555, 0});
    case DType::bf16: return std::bit_cast<std::uint32_t>(real) >> 16;
    case DType::fp32: return std::bit_cast<std::uint32_t>(real);
    case DType::fp64: return std::bit_cast<std::uint64_t>(real * random.pick({1.0, 1 + 1e-12}));
    default: return awkward ? awkward_integer(random) : random.between(-4, 24);
  }
}

}  // namespace

Expr random_mask(unsigned seed) { return MaskMaker(seed).truth(static_cast<int>(seed % 4)); }

RandomCall::RandomCall(const detail::Analysis& analysis, Random& random, bool hostile)
    : sequence{random.between(0, 3),  random.between(0, 3), random.between(1, 30),
               random.between(1, 30), random.between(0, 9), random.between(0, 9)} {
  for (std::size_t i = 0; i < analysis.scalars.size(); ++i) {
    const bool awkward = hostile && random.one_in(2);
    if (analysis.scalars[i].type() == ValueType::real) {
      bindings.scalars[i].real = awkward ? awkward_real(random) : small_real(random);
    } else {
      bindings.scalars[i].integer = static_cast<int>(random_element(random, DType::int32, awkward));
    }
  }
  for (std::size_t i = 0; i < analysis.inputs.size(); ++i) {
    const Input& input = analysis.inputs[i];
    fj::InputView& view = bindings.inputs[i];
    std::size_t count = 1;
    for (int axis = input.rank() - 1; axis >= 0; --axis) {
      view.strides[axis] = static_cast<std::int64_t>(count);
      view.sizes[axis] = random.between(1, 45);
      count *= view.sizes[axis];
    }
    auto* const bytes = reinterpret_cast<char*>(memory_.emplace_back(count).data());
    const std::size_t size = size_of(input.dtype());
    std::uint64_t element = 0;
    for (std::size_t j = 0; j < count; ++j) {
      // Runs of one value give tiles that are not partial.
      if (j == 0 || random.one_in(input.rank() == 1 ? 3 : 40)) {
        element = random_element(random, input.dtype(), hostile && random.one_in(2));
      }
      std::memcpy(bytes + j * size, &element, size);
    }
    view.data = bytes;
  }
}

detail::Box random_box(Random& random) {
  const auto first = [&] {
    const int far = static_cast<int>(detail::kMaxPosition) - 7;
    return random.one_in(10) ? far - random.between(0, 2) : random.between(0, 26);
  };
  const int q = first();
  const int kv = first();
  return {q, q + random.pick({0, 1, 3, 7}), kv, kv + random.pick({0, 1, 3, 7})};
}

}  // namespace flashjit::testing
