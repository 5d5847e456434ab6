#include "runtime/cpu/codegen/operations.hpp"

#include <string>

#include "generator/expr/operations.hpp"
#include "runtime/cpu/codegen/math.hpp"
#include "support/fail.hpp"

namespace flashjit::detail::cpu {
namespace {

using enum Element;

[[noreturn]] void unsupported(Op op, const Term& operand) {
  fail<InternalError>("the CPU back end has no operation {} on {}", static_cast<int>(op),
                      operand.type.str());
}

struct Division {
  Term quotient;
  Term remainder;
};

Division divide_integers(const Term& x, const Term& y) {
  const auto number = [&](int value) { return x.assembler->integer(value, x.type.element); };
  // The processor traps on a divisor of 0, and of -1 under the least integer.
  const Term trivial = compare("ule", y + 1, number(1));
  const Term divisor = select(trivial, number(1), y);
  const Term quotient = binary("sdiv", x, divisor);
  const Term rest = x - quotient * divisor;
  const Term rounded_up = binary("and", compare("ne", rest, number(0)),
                                 compare("slt", binary("xor", rest, y), number(0)));
  return {select(trivial, x * y, select(rounded_up, quotient + -1, quotient)),
          select(rounded_up, rest + y, rest)};
}

Division divide_reals(const Term& x, const Term& y) {
  const auto number = [&](double value) { return x.assembler->real(value, x.type.element); };
  const Term zero = number(0);
  const Term rest = binary("frem", x, y);
  const Term exact = compare("oeq", rest, zero);
  const Term signs_differ = binary("xor", compare("olt", rest, zero), compare("olt", y, zero));
  const Term rounded_up = binary("and", compare("une", rest, zero), signs_differ);
  const Term ratio = binary("fdiv", x, y);
  const Term nearly = binary("fdiv", x - rest, y) - select(rounded_up, number(1), zero);
  const Term whole = intrinsic("floor", {nearly});
  const Term nearest =
      select(compare("ogt", nearly - whole, number(0.5)), whole + number(1), whole);
  const Term quotient =
      select(compare("oeq", nearly, zero), intrinsic("copysign", {zero, ratio}), nearest);
  return {select(compare("oeq", y, zero), ratio, quotient),
          select(exact, intrinsic("copysign", {zero, y}), select(rounded_up, rest + y, rest))};
}

/// Where 32 bits hold both the operand and the result, every count from 31 on gives the same.
Term shift(std::string_view opcode, const Term& x, const Term& count) {
  const auto number = [&](int value) { return x.assembler->integer(value, x.type.element); };
  return binary(
      opcode, x,
      intrinsic("smin", {intrinsic("smax", {count, number(0)}), number(x.type.bits() - 1)}));
}

/// Also on truth values.
Term on_integers(Op op, const Term& x, const Term& y) {
  const auto number = [&](int value) { return x.assembler->integer(value, x.type.element); };
  const std::string sign = x.type.element == i1 ? "u" : "s";
  switch (op) {
    case Op::floor_divide: return divide_integers(x, y).quotient;
    case Op::modulo: return divide_integers(x, y).remainder;
    case Op::negate: return number(0) - x;
    case Op::abs: return intrinsic("smax", {x, number(0) - x});
    case Op::min: return intrinsic(sign + "min", {x, y});
    case Op::max: return intrinsic(sign + "max", {x, y});
    case Op::less: return compare(sign + "lt", x, y);
    case Op::less_equal: return compare(sign + "le", x, y);
    case Op::equal: return compare("eq", x, y);
    case Op::not_equal: return compare("ne", x, y);
    case Op::bit_and: return binary("and", x, y);
    case Op::bit_or: return binary("or", x, y);
    case Op::bit_xor: return binary("xor", x, y);
    case Op::bit_not: return binary("xor", x, number(-1));
    case Op::shift_left: return shift("shl", x, y);
    case Op::shift_right: return shift("ashr", x, y);
    default: unsupported(op, x);
  }
}

/// The language names these operations as C does.
Term call_libm(Op op, const std::vector<Term>& operands) {
  const Element element = operands[0].type.element;
  const std::string name = fmt::format("{}{}", operation(op).name, element == f32 ? "f" : "");
  return lane_by_lane(operands, [&](const std::vector<Term>& scalars) {
    return scalars[0].assembler->call(name, {element}, scalars);
  });
}

Term on_reals(Op op, const Term& x, const Term& y, Transcendentals transcendentals) {
  const bool vectorised =
      transcendentals == Transcendentals::vectorised && x.type.lanes > 1 && x.type.element == f32;
  const auto rounded = [&](fj::FloatType type) { return to_fp32(from_fp32(x, type), type); };
  switch (op) {
    case Op::divide: return binary("fdiv", x, y);
    case Op::floor_divide: return divide_reals(x, y).quotient;
    case Op::modulo: return divide_reals(x, y).remainder;
    case Op::negate: return x.assembler->instruction(x.type, "fneg " + x.typed());
    case Op::abs: return intrinsic("fabs", {x});
    case Op::min: return intrinsic("minnum", {x, y});
    case Op::max: return intrinsic("maxnum", {x, y});
    case Op::sqrt: return intrinsic("sqrt", {x});
    case Op::floor: return intrinsic("floor", {x});
    case Op::ceil: return intrinsic("ceil", {x});
    case Op::exp: return vectorised ? vector_exp(x) : call_libm(op, {x});
    case Op::exp2: return vectorised ? vector_exp2(x) : call_libm(op, {x});
    case Op::tanh: return vectorised ? vector_tanh(x) : call_libm(op, {x});
    case Op::pow:
    case Op::hypot: return call_libm(op, {x, y});
    case Op::expm1:
    case Op::log:
    case Op::log2:
    case Op::log10:
    case Op::log1p:
    case Op::sinh:
    case Op::cosh:
    case Op::sin:
    case Op::cos:
    case Op::erfc:
    case Op::erf: return call_libm(op, {x});
    case Op::round_bf16: return rounded(fj::FloatType::bf16);
    case Op::round_fp16: return rounded(fj::FloatType::fp16);
    case Op::less: return compare("olt", x, y);
    case Op::less_equal: return compare("ole", x, y);
    case Op::equal: return compare("oeq", x, y);
    case Op::not_equal: return compare("une", x, y);
    default: unsupported(op, x);
  }
}

}  // namespace

Term write_operation(Op op, const std::vector<Term>& operands, Transcendentals transcendentals) {
  const Term& x = operands.front();
  const Term& y = operands.back();
  switch (op) {
    case Op::select: return select(x, operands[1], y);
    case Op::add: return x + y;
    case Op::subtract: return x - y;
    case Op::multiply: return x * y;
    default: return x.type.is_float() ? on_reals(op, x, y, transcendentals) : on_integers(op, x, y);
  }
}

Term write_conversion(const Term& value, Element target) {
  Assembler& a = *value.assembler;
  const Element source = value.type.element;
  if (source == target) return value;
  const Type result{target, value.type.lanes};
  if (source == i1) return cast(result.is_float() ? "uitofp" : "zext", value, target);
  if (value.type.is_float()) {
    if (target == i1) return compare("une", value, a.real(0, source));
    if (result.is_float()) return cast(target == f64 ? "fpext" : "fptrunc", value, target);
    return a.call(fmt::format("llvm.fptosi.sat.{}.{}", result.suffix(), value.type.suffix()),
                  result, {value});
  }
  if (target == i1) return compare("ne", value, a.integer(0, source));
  return result.is_float() ? cast("sitofp", value, target) : resize(value, target);
}

}  // namespace flashjit::detail::cpu
