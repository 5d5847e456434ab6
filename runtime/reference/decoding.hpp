#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/reference/problem.hpp"

namespace flashjit::detail::reference {

/// That of [batch, seq, group, head in the group, dim].
constexpr int kGroupedRank = 5;

/// K or V after an append, in the stored numbers.
struct AppendedCache {
  Array array;
  std::vector<bool> written;
  double rounding_error = 0;  ///< the largest, of the new rows to the cache's type
};

/// Turns a decode call into plain attention: appends to a copy of the cache, rotates the queries,
/// and gathers each request's keys and values.
class Decoding {
 public:
  Decoding(const Variant& variant, DecodeArguments arguments);

  /// Views this object's memory.
  [[nodiscard]] Problem problem() const;

  std::map<std::string, AppendedCache> caches;  ///< none without new rows

 private:
  using Int = std::int64_t;
  /// Some rows of one batch entry, slot or page.
  struct Rows {
    Int entry = 0, first = 0, count = 0;
  };
  struct Gathered {
    std::vector<unsigned char> bytes;
    Vectors vectors;
  };

  [[nodiscard]] std::vector<Rows> rows_of(const Vectors& tensor, const Tensor& cu_seqlens) const;
  [[nodiscard]] Int old_length(Int request) const;
  /// Nothing if the slot or page is not the cache's.
  [[nodiscard]] std::optional<Rows> place_of(Int request, Int row) const;
  void rotate(std::vector<double>& vector, Int position) const;
  void check_shapes() const;
  void rotate_queries();
  /// Returns a view of the copy.
  Vectors append(const std::string& name, const Tensor& cache, const Tensor& fresh,
                 const Tensor& descale);
  void find_sequences();
  [[nodiscard]] Gathered gather(const Vectors& cache, Int width) const;

  Variant variant_;
  DecodeArguments call_;
  Layout cache_layout_;
  Vectors cache_;  // for its extents
  Int capacity_ = 0;
  std::vector<Rows> queries_, fresh_;  // each request's
  std::vector<Int> first_rows_;        // after the left padding
  std::vector<Sequence> sequences_;
  Array q_;
  Gathered k_, v_;
};

}  // namespace flashjit::detail::reference
