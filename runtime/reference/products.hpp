#pragma once

#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/reference/elements.hpp"
#include "runtime/reference/problem.hpp"

/// Products over just the pairs of a query and a key that the mask leaves visible.
namespace flashjit::detail::reference {

inline void add_shared(double& sum, double term) {
  std::atomic_ref(sum).fetch_add(term, std::memory_order_relaxed);
}

/// Vectors of one head, end to end.
template <class Real>
struct Matrix {
  std::int64_t width = 0;  ///< a multiple of 8, as head sizes are
  std::vector<Real> values;

  Real* operator[](std::int64_t row) { return values.data() + row * width; }

  void zero(std::int64_t rows, std::int64_t new_width) {
    width = new_width;
    values.assign(rows * width, 0);
  }

  void read(const Vectors& from, std::int64_t entry, std::int64_t first_row, std::int64_t rows,
            std::int64_t head, double factor = 1) {
    zero(rows, from.width());
    for (std::int64_t row = 0; row < rows; ++row) {
      const std::int64_t start = from.offset(entry, first_row + row, head);
      for (std::int64_t d = 0; d < width; ++d) {
        (*this)[row][d] = Real(factor * load_real(from.tensor, start + d * from.tensor.strides[3]));
      }
    }
  }

  /// `to` is contiguous float64.
  void add_to(const Vectors& to, std::int64_t entry, std::int64_t first_row, std::int64_t head) {
    for (std::int64_t row = 0; row * width < std::ssize(values); ++row) {
      double* target =
          static_cast<double*>(to.tensor.data) + to.offset(entry, first_row + row, head);
      for (std::int64_t d = 0; d < width; ++d) target[d] += (*this)[row][d];
    }
  }
};

/// The results for some queries of one head.
template <class Real>
struct Sums {
  Matrix<Real> out, dq, dk, dv;
};

/// One query and the keys that it sees, with a number for each in either pass.
struct Row {
  std::int64_t index = 0;          ///< in the matrices of queries
  std::vector<std::int64_t> keys;  ///< ascending
  std::vector<double> forward, backward;
};
using Numbers = std::vector<double> Row::*;

/// The most rows that one call of the functions below takes.
constexpr std::size_t kRowsTogether = 32;

/// Sets each pair's number to the product of its query's vector and its key's.
template <class Real>
void multiply_pairs(std::span<Row> rows, Numbers numbers, Matrix<Real>& of_queries,
                    Matrix<Real>& of_keys);

/// Adds each pair's number times its key's vector to its query's sum, in the order of the keys.
template <class Real>
void add_to_queries(std::span<Row> rows, Numbers numbers, Matrix<Real>& of_keys, Matrix<Real>& sums,
                    bool skip_zeros);

/// Adds each pair's number times its query's vector to its key's sum, in the order of the rows.
template <class Real>
void add_to_keys(std::span<Row> rows, Numbers numbers, Matrix<Real>& of_queries, Matrix<Real>& sums,
                 bool skip_zeros);

}  // namespace flashjit::detail::reference
