#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "flashjit/arguments.hpp"
#include "flashjit/variant.hpp"

namespace flashjit::detail::reference {

/// Where a tensor of any layout keeps the vector, or the single number, of each row and head.
struct Vectors {
  Vectors() = default;
  Vectors(const Tensor& tensor, Layout layout);
  /// For the log-sum-exp and its gradient.
  static Vectors numbers(const Tensor& tensor, Layout layout);

  [[nodiscard]] std::int64_t offset(std::int64_t entry, std::int64_t row, std::int64_t head) const {
    return entry * tensor.strides[0] + row * tensor.strides[1] + head * tensor.strides[2];
  }
  [[nodiscard]] std::int64_t entries() const { return tensor.shape[0]; }
  [[nodiscard]] std::int64_t rows() const { return tensor.shape[1]; }
  [[nodiscard]] std::int64_t heads() const { return tensor.shape[2]; }
  [[nodiscard]] std::int64_t width() const { return tensor.shape[3]; }
  /// The first `width` elements of each.
  [[nodiscard]] Vectors front(std::int64_t width) const;

  Tensor tensor;  ///< as [batch entry, row, head, dim]; packed tensors have one entry
};

struct Sequence {
  std::int64_t entry, q_start, q_len, kv_start, kv_len;
  std::int64_t kv_entry = entry, kv_row = kv_start;  ///< where its keys lie in memory
};

struct Array {
  std::vector<std::int64_t> shape;
  std::vector<double> values;

  [[nodiscard]] Tensor tensor() const { return {values.data(), DType::fp64, shape}; }
};
using Results = std::map<std::string, Array>;

/// How many times a query's lists name a block of keys.
struct Listed {
  std::int64_t cut = 0, full = 0;
};

/// A call whose shapes have been checked. It has a backward pass if `dout` is given.
struct Problem {
  Problem(const Variant& variant, const BackwardArguments& arguments, const Descales& descales);
  /// With keys and values that `sequences` finds, in place of those of `arguments`.
  Problem(const Variant& variant, const BackwardArguments& arguments, const Descales& descales,
          const Vectors& k, const Vectors& v, std::vector<Sequence> sequences);

  [[nodiscard]] bool backward() const { return arguments.dout.given(); }
  /// Minus infinity without sinks.
  [[nodiscard]] double sink(std::int64_t head) const;
  /// For each block of the sequence's keys.
  void count_listed(std::int64_t sequence, std::int64_t head, std::int64_t query,
                    std::vector<Listed>& times) const;
  /// Every result as it is where no query sees any key.
  [[nodiscard]] Results empty_results() const;

  Variant variant;
  BackwardArguments arguments;
  Descales descales;
  Vectors q, k, v, dout, dlse;
  std::vector<Sequence> sequences;
  bool rotated = false;  ///< q and k were rounded after a rotary embedding
};

using Extents = std::vector<std::int64_t>;

Extents shape_of(const Tensor& tensor);
Extents vectors_shape(Layout layout, const Vectors& like, std::int64_t width);
void require_shape(std::string_view name, const Tensor& tensor, const Extents& shape);
/// The values of a cu_seqlens tensor over `rows` packed rows.
Extents boundaries(std::string_view name, const Tensor& tensor, std::int64_t rows);
/// Each that is given must be [sequences, kv_heads], or have extents of 1.
void require_shapes(const Descales& descales, std::int64_t sequences, std::int64_t kv_heads);
/// 1 if `descale` is absent.
double descale_at(const Tensor& descale, std::int64_t sequence, std::int64_t kv_head);

/// These results have a number in fp32 for each row, whatever the output type.
inline bool is_row_statistic(std::string_view name) { return name == "lse" || name == "max_score"; }

inline std::string gradient_name(const std::string& input) { return "d[" + input + "]"; }

}  // namespace flashjit::detail::reference
