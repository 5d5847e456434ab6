#include "runtime/cpu/codegen/math.hpp"

#include <array>
#include <numbers>
#include <span>

namespace flashjit::detail::cpu {
namespace {

using enum Element;

// Adding this rounds to an integer, which then sits in the low bits of the sum.
constexpr float kRounder = 0x1.8p23F;
// ln 2 in two parts; the first has so few bits that its product with an exponent is exact.
constexpr float kLn2High = 0x1.62ep-1F;
constexpr auto kLn2Low = static_cast<float>(std::numbers::ln2 - kLn2High);
constexpr float kLeastSoftmaxExponent = -70;
constexpr int kMantissaBits = 23;
constexpr int kExponentBias = 127;

/// The coefficients run from the highest power down.
Term polynomial(const Term& x, std::span<const float> coefficients) {
  Term sum = x.assembler->real(coefficients.front());
  for (const float next : coefficients.subspan(1))
    sum = multiply_add(sum, x, x.assembler->real(next));
  return sum;
}

/// For |x| <= ln 2 / 2.
Term exp_series(const Term& x) {
  static constexpr std::array kSeries{1.0F / 5040, 1.0F / 720, 1.0F / 120, 1.0F / 24,
                                      1.0F / 6,    1.0F / 2,   1.0F,       1.0F};
  return polynomial(x, kSeries);
}

/// Reads only the low nine bits of `exponent`.
Term power_of_two(const Term& exponent) {
  const Term shift = exponent.assembler->integer(kMantissaBits, i32);
  return cast("bitcast", binary("shl", exponent + kExponentBias, shift), f32);
}

/// A number as fraction * 2^(rounded - kRounder).
struct Split {
  Term fraction;
  Term rounded;
};

Split split_exp(const Term& x) {
  Assembler& a = *x.assembler;
  const Term rounded = multiply_add(x, a.real(std::numbers::log2e_v<float>), a.real(kRounder));
  const Term n = rounded - a.real(kRounder);
  const Term rest = multiply_add(n, a.real(-kLn2Low), multiply_add(n, a.real(-kLn2High), x));
  return {exp_series(rest), rounded};
}

/// Scales in two steps, so that overflow and denormals come out right.
Term join(const Split& split) {
  Assembler& a = *split.rounded.assembler;
  const Term n = cast("bitcast", split.rounded, i32) - cast("bitcast", a.real(kRounder), i32);
  const Term half = binary("ashr", n, a.integer(1, i32));
  return split.fraction * power_of_two(half) * power_of_two(n - half);
}

/// Keeps NaN.
Term clamp(const Term& x, float limit) {
  const Term high = x.assembler->real(limit);
  const Term low = x.assembler->real(-limit);
  const Term below = select(compare("ogt", x, high), high, x);
  return select(compare("olt", below, low), low, below);
}

}  // namespace

Term softmax_exp(const Term& x) {
  Assembler& a = *x.assembler;
  const Split split = split_exp(x);
  const Term result = split.fraction * power_of_two(cast("bitcast", split.rounded, i32));
  return select(compare("olt", x, a.real(kLeastSoftmaxExponent)), a.real(0), result);
}

Term vector_exp(const Term& x) { return join(split_exp(clamp(x, 120))); }

Term vector_exp2(const Term& x) {
  Assembler& a = *x.assembler;
  const Term clamped = clamp(x, 170);
  const Term rounded = clamped + a.real(kRounder);
  const Term rest = clamped - (rounded - a.real(kRounder));
  return join({exp_series(rest * a.real(std::numbers::ln2_v<float>)), rounded});
}

Term vector_tanh(const Term& x) {
  // tanh(x) / x in powers of x * x, for where the closed form would cancel.
  static constexpr float kSeriesLimit = 0.55F;
  static constexpr std::array kSeries{6404582.0F / 10854718875.0F,
                                      -929569.0F / 638512875.0F,
                                      21844.0F / 6081075,
                                      -1382.0F / 155925,
                                      62.0F / 2835,
                                      -17.0F / 315,
                                      2.0F / 15,
                                      -1.0F / 3,
                                      1.0F};
  Assembler& a = *x.assembler;
  const Term size = intrinsic("fabs", {x});
  const Term decay = softmax_exp(size * a.real(-2));
  const Term closed = a.real(1) - binary("fdiv", decay + decay, a.real(1) + decay);
  return select(compare("olt", size, a.real(kSeriesLimit)), x * polynomial(x * x, kSeries),
                intrinsic("copysign", {closed, x}));
}

Element storage_of(fj::FloatType type) {
  if (type == fj::FloatType::bf16) return i16;
  return type == fj::FloatType::fp16 ? f16 : f32;
}

Term to_fp32(const Term& stored, fj::FloatType type) {
  if (type == fj::FloatType::fp32) return stored;
  if (type == fj::FloatType::fp16) return cast("fpext", stored, f32);
  return cast("bitcast",
              binary("shl", cast("zext", stored, i32), stored.assembler->integer(16, i32)), f32);
}

Term from_fp32(const Term& x, fj::FloatType type) {
  if (type == fj::FloatType::fp32) return x;
  if (type == fj::FloatType::fp16) return cast("fptrunc", x, f16);
  Assembler& a = *x.assembler;
  const auto upper_half = [&](const Term& bits) {
    return binary("lshr", bits, a.integer(16, i32));
  };
  const Term bits = cast("bitcast", x, i32);
  const Term odd = binary("and", upper_half(bits), a.integer(1, i32));
  const Term quiet_nan = a.integer(0x7fc0, i32);
  return resize(select(compare("uno", x, x), quiet_nan, upper_half(bits + odd + 0x7fff)), i16);
}

}  // namespace flashjit::detail::cpu
