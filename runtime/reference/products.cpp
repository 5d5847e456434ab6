#include "runtime/reference/products.hpp"

#include <algorithm>
#include <array>
#include <limits>

namespace flashjit::detail::reference {
namespace {

using Int = std::int64_t;

// The rows take turns on so many keys, whose vectors then stay in the processor's cache.
constexpr Int kKeysTogether = 32;

/// Neighbouring elements of a vector, which one instruction handles.
template <class Real>
struct Lanes {
  using Register [[gnu::vector_size(32), gnu::aligned(alignof(Real)), gnu::may_alias]] = Real;
  static constexpr Int kCount = 32 / sizeof(Real);

  static const Register& at(const Real* place) { return *reinterpret_cast<const Register*>(place); }
  static Register& at(Real* place) { return *reinterpret_cast<Register*>(place); }
};

/// `kKeys` products at once, since each alone would wait for its own additions.
template <int kKeys, class Real>
void dots(const Real* query, Matrix<Real>& of_keys, const Int* keys, double* products) {
  using L = Lanes<Real>;
  typename L::Register sums[kKeys] = {};
  for (Int d = 0; d < of_keys.width; d += L::kCount) {
    for (int i = 0; i < kKeys; ++i) sums[i] += L::at(query + d) * L::at(of_keys[keys[i]] + d);
  }
  for (int i = 0; i < kKeys; ++i) {
    Real sum = 0;
    for (int lane = 0; lane < L::kCount; ++lane) sum += sums[i][lane];
    products[i] = sum;
  }
}

/// Multiples of vectors, to be added to one sum.
template <class Real>
class Terms {
 public:
  void push(double factor, const Real* vector) { terms_[count_++] = {Real(factor), vector}; }

  [[nodiscard]] bool is_full() const { return count_ == terms_.size(); }

  void flush_into(Real* sum, Int width) {
    constexpr Int kLanes = Lanes<Real>::kCount;
    Int d = 0;
    for (; d + 8 * kLanes <= width; d += 8 * kLanes) add_registers<8>(sum, d);
    for (; d + 2 * kLanes <= width; d += 2 * kLanes) add_registers<2>(sum, d);
    if (d < width) add_registers<1>(sum, d);
    count_ = 0;
  }

 private:
  template <int kRegisters>
  void add_registers(Real* sum, Int d) const {
    using L = Lanes<Real>;
    typename L::Register sums[kRegisters];
    for (int i = 0; i < kRegisters; ++i) sums[i] = L::at(sum + d + i * L::kCount);
    for (const auto& [factor, vector] : std::span(terms_).first(count_)) {
      for (int i = 0; i < kRegisters; ++i) sums[i] += factor * L::at(vector + d + i * L::kCount);
    }
    for (int i = 0; i < kRegisters; ++i) L::at(sum + d + i * L::kCount) = sums[i];
  }

  struct Term {
    Real factor;
    const Real* vector;
  };
  std::array<Term, std::max<std::size_t>(kRowsTogether, kKeysTogether)> terms_;
  std::size_t count_ = 0;
};

/// For each group of keys that any row sees: `visit(row, begin, end)` for the places in each row's
/// `keys` that belong to it, and then `finish(first key)`.
template <class Visit, class Finish>
void walk(std::span<Row> rows, Visit visit, Finish finish) {
  constexpr Int kNone = std::numeric_limits<Int>::max();
  std::array<std::size_t, kRowsTogether> done{};
  while (true) {
    Int first = kNone;
    for (std::size_t r = 0; r < rows.size(); ++r) {
      if (done[r] < rows[r].keys.size()) first = std::min(first, rows[r].keys[done[r]]);
    }
    if (first == kNone) return;
    for (std::size_t r = 0; r < rows.size(); ++r) {
      const std::vector<Int>& keys = rows[r].keys;
      std::size_t end = std::min(done[r] + kKeysTogether, keys.size());
      while (end > done[r] && keys[end - 1] >= first + kKeysTogether) --end;
      if (end > done[r]) visit(rows[r], done[r], end);
      done[r] = end;
    }
    finish(first);
  }
}

#ifdef __x86_64__
// Without fused multiply-add, so that the bits are the same on every processor.
template <class Visit, class Finish>
[[gnu::target("avx2"), gnu::flatten]] void walk_avx2(std::span<Row> rows, Visit visit,
                                                     Finish finish) {
  walk(rows, visit, finish);
}
#endif

template <class Visit, class Finish>
void walk_fast(std::span<Row> rows, Visit visit, Finish finish) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return walk_avx2(rows, visit, finish);
#endif
  walk(rows, visit, finish);
}

}  // namespace

template <class Real>
void multiply_pairs(std::span<Row> rows, Numbers numbers, Matrix<Real>& of_queries,
                    Matrix<Real>& of_keys) {
  const auto visit = [&](Row& row, std::size_t i, std::size_t end) {
    const Real* query = of_queries[row.index];
    for (; i + 4 <= end; i += 4) dots<4>(query, of_keys, &row.keys[i], &(row.*numbers)[i]);
    for (; i < end; ++i) dots<1>(query, of_keys, &row.keys[i], &(row.*numbers)[i]);
  };
  walk_fast(rows, visit, [](Int) {});
}

template <class Real>
void add_to_queries(std::span<Row> rows, Numbers numbers, Matrix<Real>& of_keys, Matrix<Real>& sums,
                    bool skip_zeros) {
  const auto visit = [&](Row& row, std::size_t i, std::size_t end) {
    Terms<Real> terms;
    for (; i < end; ++i) {
      const double factor = (row.*numbers)[i];
      if (factor != 0 || !skip_zeros) terms.push(factor, of_keys[row.keys[i]]);
    }
    terms.flush_into(sums[row.index], sums.width);
  };
  walk_fast(rows, visit, [](Int) {});
}

template <class Real>
void add_to_keys(std::span<Row> rows, Numbers numbers, Matrix<Real>& of_queries, Matrix<Real>& sums,
                 bool skip_zeros) {
  std::array<Terms<Real>, kKeysTogether> terms;
  const auto visit = [&](Row& row, std::size_t i, std::size_t end) {
    for (; i < end; ++i) {
      const double factor = (row.*numbers)[i];
      if (factor == 0 && skip_zeros) continue;
      Terms<Real>& own = terms[row.keys[i] % std::size_t{kKeysTogether}];
      if (own.is_full()) own.flush_into(sums[row.keys[i]], sums.width);  // with repeated keys
      own.push(factor, of_queries[row.index]);
    }
  };
  const Int num_keys = std::ssize(sums.values) / sums.width;
  walk_fast(rows, visit, [&](Int first) {
    for (Int key = first; key < std::min(first + kKeysTogether, num_keys); ++key) {
      terms[key % kKeysTogether].flush_into(sums[key], sums.width);
    }
  });
}

template void multiply_pairs(std::span<Row>, Numbers, Matrix<float>&, Matrix<float>&);
template void multiply_pairs(std::span<Row>, Numbers, Matrix<double>&, Matrix<double>&);
template void add_to_queries(std::span<Row>, Numbers, Matrix<float>&, Matrix<float>&, bool);
template void add_to_queries(std::span<Row>, Numbers, Matrix<double>&, Matrix<double>&, bool);
template void add_to_keys(std::span<Row>, Numbers, Matrix<float>&, Matrix<float>&, bool);
template void add_to_keys(std::span<Row>, Numbers, Matrix<double>&, Matrix<double>&, bool);

}  // namespace flashjit::detail::reference
