#include <vector>

#include "runtime/cpu/codegen/units.hpp"

namespace flashjit::detail::cpu {
namespace {

using enum Element;

/// The parameters of TileKernels::multiply.
struct Operands {
  Term a, a_row_stride, a_depth_stride, b, b_stride, c, c_stride, rows, columns, depth, alpha, keep;
};

/// The part of the result that stays in registers for the whole depth.
struct Block {
  Term row;
  Term column;
  int rows;
  int vectors;
  int lanes;
};

/// Row by row. Each starts from zero, so rounding errors grow with a tile's depth and no further.
std::vector<Local> write_sums(Assembler& a, const Operands& m, const Block& block) {
  const Term zero = broadcast(a.real(0), block.lanes);
  std::vector<Local> sums;
  std::vector<Term> a_rows;
  for (int i = 0; i < block.rows; ++i) {
    a_rows.push_back(address(m.a, f32, (block.row + i) * m.a_row_stride));
    for (int j = 0; j < block.vectors; ++j) sums.push_back(a.local(zero));
  }
  const Term b_columns = address(m.b, f32, block.column);
  a.loop(m.depth, 1, [&](const Term& k) {
    const Term b_row = address(b_columns, f32, k * m.b_stride);
    std::vector<Term> right;
    right.reserve(block.vectors);
    for (Term j = a.integer(0); std::ssize(right) < block.vectors; j = j + block.lanes) {
      right.push_back(load(zero.type, b_row, j));
    }
    auto sum = sums.begin();
    for (const Term& a_row : a_rows) {
      const Term left = broadcast(load({f32}, a_row, k * m.a_depth_stride), block.lanes);
      for (const Term& vector : right) {
        sum->set(multiply_add(left, vector, sum->get()));
        ++sum;
      }
    }
  });
  return sums;
}

void write_block(Assembler& a, const Operands& m, const Block& block) {
  const std::vector<Local> sums = write_sums(a, m, block);
  const auto write_results = [&](bool keeps) {
    auto sum = sums.begin();
    for (int i = 0; i < block.rows; ++i) {
      const Term c_row = address(m.c, f32, (block.row + i) * m.c_stride);
      Term column = block.column;
      for (int j = 0; j < block.vectors; ++j, ++sum, column = column + block.lanes) {
        Term result = sum->get() * m.alpha;
        if (keeps) {
          result =
              multiply_add(load(sum->type, c_row, column), load(sum->type, m.keep, column), result);
        }
        store(result, c_row, column);
      }
    }
  };
  a.branch(
      compare("eq", m.keep, {&a, {pointer}, "null"}), [&] { write_results(false); },
      [&] { write_results(true); });
}

}  // namespace

void write_multiply(Assembler& a, int lanes) {
  // Six rows of sums leave room for the operands: in 16 registers at two vectors a row, and in the
  // 32 of AVX-512 at four. The smaller blocks take what is left over.
  const std::vector<int> widths = lanes == 16 ? std::vector{4, 2, 1} : std::vector{2, 1};
  const std::vector<int> heights{6, 4, 1};
  a.function(
      "multiply", {pointer, i64, i64, pointer, i64, pointer, i64, i64, i64, i64, f32, pointer},
      [&](const Assembler::Parameters& p) {
        const Operands m{p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7], p[8], p[9], p[10], p[11]};
        Term next_column = a.integer(0);
        for (const int vectors : widths) {
          next_column = a.loop(next_column, m.columns, vectors * lanes, [&](const Term& column) {
            Term next_row = a.integer(0);
            for (const int rows : heights) {
              next_row = a.loop(next_row, m.rows, rows, [&](const Term& row) {
                write_block(a, m, {row, column, rows, vectors, lanes});
              });
            }
          });
        }
      });
}

}  // namespace flashjit::detail::cpu
