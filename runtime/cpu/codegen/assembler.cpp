#include "runtime/cpu/codegen/assembler.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include <fmt/core.h>

#include "support/text.hpp"

namespace flashjit::detail::cpu {
namespace {

struct ElementTraits {
  std::string_view name;
  std::string_view suffix;
  int bits;
};

const ElementTraits& traits(Element element) {
  static constexpr std::array<ElementTraits, 9> kTraits{{{"i1", "i1", 1},
                                                         {"i8", "i8", 8},
                                                         {"i16", "i16", 16},
                                                         {"i32", "i32", 32},
                                                         {"i64", "i64", 64},
                                                         {"half", "f16", 16},
                                                         {"float", "f32", 32},
                                                         {"double", "f64", 64},
                                                         {"ptr", "p0", 64}}};
  return kTraits.at(static_cast<std::size_t>(element));
}

std::string typed_list(const std::vector<Term>& values) {
  return joined(values, [](const Term& value) { return value.typed(); });
}

Term index_vector(Assembler& assembler, const std::vector<int>& numbers) {
  const std::string lanes =
      joined(numbers, [](int number) { return fmt::format("i32 {}", number); });
  return {&assembler, {Element::i32, static_cast<int>(numbers.size())}, fmt::format("<{}>", lanes)};
}

std::vector<Term> with_equal_lanes(std::vector<Term> values) {
  int lanes = 1;
  for (const Term& value : values) lanes = std::max(lanes, value.type.lanes);
  for (Term& value : values) value = broadcast(value, lanes);
  return values;
}

Term insert(const Term& vector, const Term& element, int lane) {
  return vector.assembler->instruction(
      vector.type,
      fmt::format("insertelement {}, {}, i32 {}", vector.typed(), element.typed(), lane));
}

Term extract(const Term& vector, int lane) {
  if (vector.type.lanes == 1) return vector;
  return vector.assembler->instruction(
      {vector.type.element}, fmt::format("extractelement {}, i32 {}", vector.typed(), lane));
}

}  // namespace

bool Type::is_float() const {
  return element == Element::f16 || element == Element::f32 || element == Element::f64;
}

int Type::bits() const { return traits(element).bits; }

std::string Type::str() const {
  const std::string_view name = traits(element).name;
  return lanes == 1 ? std::string(name) : fmt::format("<{} x {}>", lanes, name);
}

std::string Type::suffix() const {
  const std::string_view name = traits(element).suffix;
  return lanes == 1 ? std::string(name) : fmt::format("v{}{}", lanes, name);
}

std::string Term::typed() const { return type.str() + " " + name; }

Term Local::get() const {
  return address.assembler->instruction(type,
                                        fmt::format("load {}, {}", type.str(), address.typed()));
}

void Local::set(const Term& value) const {
  address.assembler->statement(fmt::format("store {}, {}", value.typed(), address.typed()));
}

void Assembler::function(const std::string& name, std::initializer_list<Element> parameters,
                         const std::function<void(const Parameters&)>& body) {
  locals_.clear();
  body_.clear();
  Parameters values;
  for (const Element element : parameters) {
    values.push_back({this, {element}, fmt::format("%v{}", next_number_++)});
  }
  body(values);
  functions_ += fmt::format("define void @{}({}) nounwind {{\n{}{}  ret void\n}}\n", name,
                            typed_list(values), locals_, body_);
  names_.push_back(name);
}

std::string Assembler::text() const {
  std::string text = functions_;
  for (const std::string& declaration : declarations_) text += declaration;
  return text;
}

Term Assembler::integer(std::int64_t value, Element element) {
  return {this, {element}, std::to_string(value)};
}

Term Assembler::real(double value, Element element) {
  // LLVM spells every float as the bits of the equal double.
  const auto bits = std::bit_cast<std::uint64_t>(value);
  return {this, {element}, fmt::format("0x{:016X}", bits)};
}

Term Assembler::poison(Type type) { return {this, type, "poison"}; }

Term Assembler::lane_numbers(int lanes) {
  std::vector<int> numbers(lanes);
  std::iota(numbers.begin(), numbers.end(), 0);
  return index_vector(*this, numbers);
}

Local Assembler::local(const Term& initial) {
  Local local{{this, {Element::pointer}, fmt::format("%v{}", next_number_++)}, initial.type};
  locals_ += fmt::format("  {} = alloca {}\n", local.address.name, initial.type.str());
  local.set(initial);
  return local;
}

Term Assembler::loop(const Term& begin, const Term& end, int step,
                     const std::function<void(const Term&)>& body) {
  const std::string inside = new_label();
  const std::string after = new_label();
  const Local counter = local(begin);
  const Term last = end + -step;
  const auto enter_if_it_fits = [&] {
    statement(fmt::format("br {}, label %{}, label %{}",
                          compare("sle", counter.get(), last).typed(), inside, after));
  };
  enter_if_it_fits();
  begin_block(inside);
  body(counter.get());
  counter.set(counter.get() + step);
  enter_if_it_fits();
  begin_block(after);
  return counter.get();
}

void Assembler::loop(const Term& end, int step, const std::function<void(const Term&)>& body) {
  loop(integer(0), end, step, body);
}

void Assembler::branch(const Term& condition, const std::function<void()>& then,
                       const std::function<void()>& otherwise) {
  const std::string first = new_label();
  const std::string second = new_label();
  const std::string after = new_label();
  statement(fmt::format("br {}, label %{}, label %{}", condition.typed(), first, second));
  begin_block(first);
  then();
  statement("br label %" + after);
  begin_block(second);
  otherwise();
  statement("br label %" + after);
  begin_block(after);
}

Term Assembler::call(const std::string& name, Type result, const std::vector<Term>& arguments) {
  declarations_.insert(
      fmt::format("declare {} @{}({})\n", result.str(), name,
                  joined(arguments, [](const Term& value) { return value.type.str(); })));
  return instruction(result,
                     fmt::format("call {} @{}({})", result.str(), name, typed_list(arguments)));
}

Term Assembler::instruction(Type result, std::string_view text) {
  Term value{this, result, fmt::format("%v{}", next_number_++)};
  body_ += fmt::format("  {} = {}\n", value.name, text);
  return value;
}

void Assembler::statement(std::string_view text) { body_ += fmt::format("  {}\n", text); }

std::string Assembler::new_label() { return fmt::format("b{}", next_number_++); }

void Assembler::begin_block(const std::string& label) { body_ += label + ":\n"; }

Term broadcast(const Term& value, int lanes) {
  if (value.type.lanes == lanes) return value;
  const Term empty = value.assembler->poison({value.type.element, lanes});
  return pick_lanes(insert(empty, value, 0), empty, std::vector<int>(lanes, 0));
}

Term binary(std::string_view opcode, const Term& a, const Term& b) {
  const std::vector<Term> x = with_equal_lanes({a, b});
  return a.assembler->instruction(x[0].type,
                                  fmt::format("{} {}, {}", opcode, x[0].typed(), x[1].name));
}

Term compare(std::string_view predicate, const Term& a, const Term& b) {
  Term result = binary(fmt::format("{} {}", a.type.is_float() ? "fcmp" : "icmp", predicate), a, b);
  result.type.element = Element::i1;
  return result;
}

Term select(const Term& condition, const Term& then, const Term& otherwise) {
  const std::vector<Term> x = with_equal_lanes({condition, then, otherwise});
  return condition.assembler->instruction(x[1].type, "select " + typed_list(x));
}

Term cast(std::string_view opcode, const Term& value, Element element) {
  const Type result{element, value.type.lanes};
  return value.assembler->instruction(
      result, fmt::format("{} {} to {}", opcode, value.typed(), result.str()));
}

Term resize(const Term& value, Element element) {
  if (value.type.element == element) return value;
  return cast(value.type.bits() < traits(element).bits ? "sext" : "trunc", value, element);
}

Term intrinsic(std::string_view name, std::vector<Term> operands) {
  operands = with_equal_lanes(std::move(operands));
  const Type type = operands[0].type;
  return operands[0].assembler->call(fmt::format("llvm.{}.{}", name, type.suffix()), type,
                                     operands);
}

Term pick_lanes(const Term& a, const Term& b, const std::vector<int>& picks) {
  const Term indices = index_vector(*a.assembler, picks);
  return a.assembler->instruction({a.type.element, indices.type.lanes},
                                  "shufflevector " + typed_list({a, b, indices}));
}

Term lane_by_lane(const std::vector<Term>& operands,
                  const std::function<Term(const std::vector<Term>&)>& function) {
  const std::vector<Term> vectors = with_equal_lanes(operands);
  const Type type = vectors[0].type;
  if (type.lanes == 1) return function(operands);
  Term result = vectors[0].assembler->poison(type);
  for (int lane = 0; lane < type.lanes; ++lane) {
    std::vector<Term> scalars = operands;
    for (Term& scalar : scalars) scalar = extract(scalar, lane);
    result = insert(result, function(scalars), lane);
  }
  return result;
}

Term address(const Term& base, Element element, const Term& index) {
  return base.assembler->instruction(
      {Element::pointer, index.type.lanes},
      fmt::format("getelementptr {}, {}", traits(element).name, typed_list({base, index})));
}

Term load(Type type, const Term& base, const Term& index) {
  Assembler& a = *base.assembler;
  const Term source = address(base, type.element, index);
  if (index.type.lanes == 1) {
    return a.instruction(type, fmt::format("load {}, {}, align 1", type.str(), source.typed()));
  }
  type.lanes = index.type.lanes;
  return a.call(fmt::format("llvm.masked.gather.{}.{}", type.suffix(), source.type.suffix()), type,
                {source, a.integer(type.bits() / 8, Element::i32),
                 broadcast(a.integer(1, Element::i1), type.lanes), a.poison(type)});
}

Term member(Element element, const Term& object, std::size_t offset_bytes) {
  Assembler& a = *object.assembler;
  const Term offset = a.integer(static_cast<std::int64_t>(offset_bytes));
  return load({element}, address(object, Element::i8, offset), a.integer(0));
}

void store(const Term& value, const Term& base, const Term& index) {
  const Term target = address(base, value.type.element, index);
  base.assembler->statement(fmt::format("store {}, align 1", typed_list({value, target})));
}

Term operator+(const Term& a, const Term& b) {
  return binary(a.type.is_float() ? "fadd" : "add", a, b);
}
Term operator-(const Term& a, const Term& b) {
  return binary(a.type.is_float() ? "fsub" : "sub", a, b);
}
Term operator*(const Term& a, const Term& b) {
  return binary(a.type.is_float() ? "fmul" : "mul", a, b);
}
Term operator+(const Term& a, std::int64_t b) {
  return a + a.assembler->integer(b, a.type.element);
}
Term operator*(const Term& a, std::int64_t b) {
  return a * a.assembler->integer(b, a.type.element);
}

Term multiply_add(const Term& a, const Term& b, const Term& c) {
  return intrinsic("fmuladd", {a, b, c});
}

}  // namespace flashjit::detail::cpu
