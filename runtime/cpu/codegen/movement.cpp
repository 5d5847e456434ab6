#include <functional>
#include <string>
#include <vector>

#include "runtime/cpu/codegen/math.hpp"
#include "runtime/cpu/codegen/units.hpp"
#include "runtime/cpu/kernels.hpp"

namespace flashjit::detail::cpu {
namespace {

using enum Element;

/// Interleaving the first half of the rows with the second, log2(size) times, transposes a square.
std::vector<Term> transposed(std::vector<Term> rows) {
  constexpr int kHalf = kHeadGranule / 2;
  std::vector<int> low;
  std::vector<int> high;
  for (int i = 0; i < kHalf; ++i) {
    low.insert(low.end(), {i, kHeadGranule + i});
    high.insert(high.end(), {kHalf + i, kHeadGranule + kHalf + i});
  }
  for (int size = 1; size < kHeadGranule; size *= 2) {
    std::vector<Term> mixed;
    for (int i = 0; i < kHalf; ++i) {
      mixed.push_back(pick_lanes(rows[i], rows[kHalf + i], low));
      mixed.push_back(pick_lanes(rows[i], rows[kHalf + i], high));
    }
    rows = std::move(mixed);
  }
  return rows;
}

/// The parameters that all of these functions have.
struct Copy {
  Term source, source_stride, target, target_stride, rows, columns;
};

void write_copy(Assembler& a, const std::string& name,
                const std::function<void(const Copy&)>& body) {
  a.function(name, {pointer, i64, pointer, i64, i64, i64},
             [&](const Assembler::Parameters& p) { body({p[0], p[1], p[2], p[3], p[4], p[5]}); });
}

void write_transpose(Assembler& a, const Copy& copy) {
  a.loop(copy.rows, kHeadGranule, [&](const Term& row) {
    a.loop(copy.columns, kHeadGranule, [&](const Term& column) {
      std::vector<Term> square(kHeadGranule);
      for (int i = 0; i < kHeadGranule; ++i) {
        square[i] = load({f32, kHeadGranule}, copy.source, (row + i) * copy.source_stride + column);
      }
      square = transposed(square);
      for (int i = 0; i < kHeadGranule; ++i) {
        store(square[i], copy.target, (column + i) * copy.target_stride + row);
      }
    });
  });
}

void write_conversion(Assembler& a, const Copy& copy, fj::FloatType from, fj::FloatType to) {
  a.loop(copy.rows, 1, [&](const Term& row) {
    const Term source = address(copy.source, storage_of(from), row * copy.source_stride);
    const Term target = address(copy.target, storage_of(to), row * copy.target_stride);
    Term next = a.integer(0);
    for (const int lanes : {kHeadGranule, 1}) {
      next = a.loop(next, copy.columns, lanes, [&](const Term& column) {
        store(from_fp32(to_fp32(load({storage_of(from), lanes}, source, column), from), to), target,
              column);
      });
    }
  });
}

}  // namespace

void write_movement(Assembler& a) {
  using enum fj::FloatType;
  write_copy(a, "transpose", [&](const Copy& copy) { write_transpose(a, copy); });
  for (const fj::FloatType type : {fp16, bf16, fp32}) {
    const std::string number = std::to_string(static_cast<int>(type));
    write_copy(a, "widen_" + number,
               [&](const Copy& copy) { write_conversion(a, copy, type, fp32); });
    write_copy(a, "narrow_" + number,
               [&](const Copy& copy) { write_conversion(a, copy, fp32, type); });
  }
}

}  // namespace flashjit::detail::cpu
