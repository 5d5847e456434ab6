#pragma once

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/expr.hpp"

namespace flashjit {

/// How the softmax takes its exponentials. The log-sum-exp is a natural log either way.
enum class Softmax : std::uint8_t {
  exp2,  ///< log2(e) is folded into the scale: one instruction less for each score
  exp,   ///< the maximum is subtracted first: exact for scores of any size
};

/// How many queries share a list of blocks, and how many keys a block has. 0: there are no lists.
struct BlockSize {
  int q = 0;
  int kv = 0;

  bool operator==(const BlockSize&) const = default;
};

/// One kind of attention: everything that decides the result, apart from lengths and data.
/// A value: each setter checks its argument and returns a changed copy.
class FLASHJIT_API Variant {
 public:
  /// bf16, head size 128, `bshd`, no mask, no score function.
  Variant();

  [[nodiscard]] Variant dtype(DType dtype) const;
  /// K's type is Q's and V's is K's, unless these say otherwise: fp8 Q and K may have 16-bit V,
  /// and in decoding 16-bit Q may have an fp8 cache.
  [[nodiscard]] Variant key_dtype(DType dtype) const;
  [[nodiscard]] Variant value_dtype(DType dtype) const;
  /// V is the first `value_head_dim` elements of K, as in MLA, and a call gives no `v`.
  [[nodiscard]] Variant values_in_keys(bool enabled) const;
  /// The size of Q's and K's heads, and of V's unless `value_head_dim` says otherwise.
  [[nodiscard]] Variant head_dim(int size) const;
  [[nodiscard]] Variant value_head_dim(int size) const;
  [[nodiscard]] Variant layout(Layout layout) const;
  /// True where a query may see a key.
  [[nodiscard]] Variant mask(const Expr& visible) const;
  /// Replaces the scaled product `score` before the mask and the softmax.
  [[nodiscard]] Variant score(const Expr& function) const;
  /// Keeps `score(0)` from being taken for a null text.
  template <std::integral T>
  [[nodiscard]] Variant score(T constant) const {
    return score(Expr(constant));
  }
  /// The same from text. Inputs and scalars take their types from `declare`, else from their use.
  [[nodiscard]] Variant mask(std::string_view text) const;
  [[nodiscard]] Variant score(std::string_view text) const;
  /// Fixes a name's type in the texts, and replaces an earlier declaration. An input can be
  /// declared before or after a text uses it; a scalar must be known by then.
  [[nodiscard]] Variant declare(const Input& input) const;
  [[nodiscard]] Variant declare(const Scalar& scalar) const;
  /// Multiplies q.k; 1/sqrt(head_dim) by default. A new value never causes a compile.
  [[nodiscard]] Variant scale(double factor) const;
  [[nodiscard]] Variant softmax(Softmax kind) const;
  /// Each query head has a learned logit that joins the softmax and has no value vector.
  [[nodiscard]] Variant sinks(bool enabled) const;
  /// The share of weights to drop, in [0, 1). All rates above 0 share their kernels.
  [[nodiscard]] Variant dropout(double rate) const;
  /// The forward pass and decoding also give each row's greatest score.
  [[nodiscard]] Variant max_score(bool enabled) const;
  /// Each block of queries attends only to the blocks of keys that a call lists for it; see
  /// BlockLists. The sizes are multiples of 64 up to 4096; or, for a list for each query, 1 and a
  /// power of two up to 128.
  [[nodiscard]] Variant block_size(int q_block, int kv_block) const;
  /// A call also lists blocks that the mask does not cut, as FlexAttention's BlockMask does.
  [[nodiscard]] Variant full_blocks(bool enabled) const;

  [[nodiscard]] DType dtype() const;
  [[nodiscard]] DType key_dtype() const;
  [[nodiscard]] DType value_dtype() const;
  /// Q's type, or if that is fp8 V's, or if that is too bf16. An output may also be fp32.
  [[nodiscard]] DType output_dtype() const;
  [[nodiscard]] bool values_in_keys() const;
  [[nodiscard]] int head_dim() const;
  [[nodiscard]] int value_head_dim() const;
  [[nodiscard]] Layout layout() const;
  [[nodiscard]] Expr mask() const;
  [[nodiscard]] Expr score() const;
  [[nodiscard]] double scale() const;
  [[nodiscard]] Softmax softmax() const;
  [[nodiscard]] bool sinks() const;
  [[nodiscard]] double dropout() const;
  [[nodiscard]] bool max_score() const;
  [[nodiscard]] BlockSize block_size() const;
  [[nodiscard]] bool full_blocks() const;
  /// What the mask and the score function use, in order of first use.
  [[nodiscard]] std::vector<Input> inputs() const;
  [[nodiscard]] std::vector<Scalar> scalars() const;

  [[nodiscard]] std::string to_json() const;
  /// What the text leaves out is as in `defaults`, apart from expressions and declarations.
  [[nodiscard]] static Variant from_json(std::string_view text, const Variant& defaults = {});

 private:
  struct State;
  explicit Variant(std::shared_ptr<const State> state);
  template <class Change>
  Variant with(const Change& change) const;

  std::shared_ptr<const State> state_;
};

}  // namespace flashjit
