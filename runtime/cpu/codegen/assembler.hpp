#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <set>
#include <string>
#include <string_view>
#include <vector>

/// Writes LLVM assembly as text, so that only the module which compiles it depends on LLVM.
namespace flashjit::detail::cpu {

enum class Element : std::uint8_t { i1, i8, i16, i32, i64, f16, f32, f64, pointer };

struct Type {
  Element element = Element::i64;
  int lanes = 1;  ///< 1: not a vector

  [[nodiscard]] bool is_float() const;
  [[nodiscard]] int bits() const;
  [[nodiscard]] std::string str() const;
  /// As in the names of intrinsics: `v8f32`.
  [[nodiscard]] std::string suffix() const;
};

class Assembler;

/// A register or a literal. Where an operation meets a scalar and a vector, it broadcasts.
struct Term {
  Assembler* assembler = nullptr;
  Type type;
  std::string name;

  /// `i64 %3`
  [[nodiscard]] std::string typed() const;
};

/// A mutable local, for what a loop carries.
struct Local {
  Term address;
  Type type;

  [[nodiscard]] Term get() const;
  void set(const Term& value) const;
};

class Assembler {
 public:
  using Parameters = std::vector<Term>;

  /// Defines `void name(parameters...)`.
  void function(const std::string& name, std::initializer_list<Element> parameters,
                const std::function<void(const Parameters&)>& body);
  [[nodiscard]] std::string text() const;
  [[nodiscard]] const std::vector<std::string>& function_names() const { return names_; }

  Term integer(std::int64_t value, Element element = Element::i64);
  /// `element` must hold the value exactly.
  Term real(double value, Element element = Element::f32);
  Term poison(Type type);
  /// The vector 0, 1, 2, ... of i32.
  Term lane_numbers(int lanes);
  Local local(const Term& initial);

  /// Runs `body(i)` for i = begin, begin + step, ... as long as a whole step fits before `end`,
  /// and gives the first i left over.
  Term loop(const Term& begin, const Term& end, int step,
            const std::function<void(const Term&)>& body);
  void loop(const Term& end, int step, const std::function<void(const Term&)>& body);
  void branch(const Term& condition, const std::function<void()>& then,
              const std::function<void()>& otherwise);

  /// Calls an intrinsic or a function of libm, and declares it.
  Term call(const std::string& name, Type result, const std::vector<Term>& arguments);
  Term instruction(Type result, std::string_view text);
  void statement(std::string_view text);

 private:
  std::string new_label();
  void begin_block(const std::string& label);

  std::set<std::string> declarations_;
  std::vector<std::string> names_;
  std::string functions_;
  std::string locals_;
  std::string body_;
  int next_number_ = 0;
};

Term broadcast(const Term& value, int lanes);
/// `opcode` is LLVM's: `xor`, `ashr`, `fdiv`.
Term binary(std::string_view opcode, const Term& a, const Term& b);
/// `predicate` is LLVM's: `slt`, `oeq`.
Term compare(std::string_view predicate, const Term& a, const Term& b);
Term select(const Term& condition, const Term& then, const Term& otherwise);
Term cast(std::string_view opcode, const Term& value, Element element);
/// Between signed integers of any widths.
Term resize(const Term& value, Element element);
/// `llvm.<name>`, whose operands and result have one type.
Term intrinsic(std::string_view name, std::vector<Term> operands);
Term pick_lanes(const Term& a, const Term& b, const std::vector<int>& picks);
/// Applies a function of scalars to each lane. Its result has the first operand's type.
Term lane_by_lane(const std::vector<Term>& operands,
                  const std::function<Term(const std::vector<Term>&)>& function);

/// The address of element `index`; a vector of addresses for a vector of indices.
Term address(const Term& base, Element element, const Term& index);
/// Consecutive elements from `base[index]` on, or one from each of a vector of indices.
Term load(Type type, const Term& base, const Term& index);
/// The scalar `offset_bytes` into a struct.
Term member(Element element, const Term& object, std::size_t offset_bytes);
void store(const Term& value, const Term& base, const Term& index);

// Integers wrap; floats are never contracted or reordered.
Term operator+(const Term& a, const Term& b);
Term operator-(const Term& a, const Term& b);
Term operator*(const Term& a, const Term& b);
Term operator+(const Term& a, std::int64_t b);
Term operator*(const Term& a, std::int64_t b);
/// a * b + c, fused if the processor can.
Term multiply_add(const Term& a, const Term& b, const Term& c);

}  // namespace flashjit::detail::cpu
