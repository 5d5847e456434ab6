#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "flashjit/expr.hpp"
#include "flashjit/tensor.hpp"

namespace flashjit {

/// A `cudaStream_t` or `CUstream`; null is the legacy default stream. The CPU ignores it.
using Stream = void*;

/// Scratch memory on the plan's device, aligned to 256 bytes. Its contents never matter, but two
/// calls that may run at the same time need one each.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Gives a tensor to one of the variant's inputs.
struct InputBinding {
  InputBinding(const Input& input, const Tensor& tensor) : name(input.name()), tensor(tensor) {}
  InputBinding(std::string name, const Tensor& tensor) : name(std::move(name)), tensor(tensor) {}
  std::string name;
  Tensor tensor;
};

/// Gives a value to one of the variant's scalars.
struct ScalarBinding {
  ScalarBinding(const Scalar& scalar, Number value) : name(scalar.name()), value(value) {}
  ScalarBinding(std::string name, Number value) : name(std::move(name)), value(value) {}
  std::string name;
  Number value;
};

/// Says which tokens of a longer whole a call's tensors hold. With `thd` the whole is the packed
/// token axis, which cu_seqlens still describes in full.
struct Segment {
  std::int64_t start = 0;               ///< the position of the tensor's first row
  std::optional<std::int64_t> total{};  ///< the whole's length; by default the segment ends it
};

/// Where a call lies within a larger problem. Expressions, sinks and dropout see global indices.
struct Placement {
  Segment q{};
  Segment kv{};
  std::int64_t batch_offset = 0;
  std::int64_t head_offset = 0;  ///< in query heads
};

/// Attention over some of the keys: a normalised output and a log-sum-exp. One that the forward
/// pass continues is fp32, and without the sink.
struct Partial {
  Tensor out{};
  Tensor lse{};
  Tensor lse_residual{};

  [[nodiscard]] bool given() const { return out.given() || lse.given() || lse_residual.given(); }
};

/// What fp8 tensors are multiplied by: fp32 [batch, kv_heads], strides of 0 allowed. Absent: 1.
struct Descales {
  Tensor q{};
  Tensor k{};
  Tensor v{};
};

/// The blocks of keys that each block of queries attends to, for a variant with a block size. The
/// tensors are int32 on the device, are read there, and have no batch axis with `thd`.
struct BlockLists {
  /// [batch or 1, groups, blocks of queries, count], where the groups share the query heads evenly.
  /// An entry is the number of a block within its sequence, in any order; a negative one is
  /// padding.
  Tensor indices{};
  Tensor
      counts{};  ///< optional: [batch or 1, groups, blocks of queries], the entries that are read
  Tensor full_indices{};  ///< with Variant::full_blocks: likewise, but the mask does not cut them
  Tensor full_counts{};
};

/// What Plan::prepare_mask has found out about a mask. It does not own its memory.
struct PreparedMask {
  Workspace memory{};
  std::uint64_t key = 0;  ///< of the mask, its bindings and the lengths; 0: nothing is prepared
};

/// The log-sum-exp and tensors like it are fp32 [batch, head, q], or [head, token] with `thd`.
struct ForwardArguments {
  Tensor q{};
  Tensor k{};
  Tensor v{};             ///< absent with Variant::values_in_keys
  Tensor out{};           ///< the variant's type or fp32
  Tensor lse{};           ///< optional, unless `partial`
  Tensor cu_seqlens_q{};  ///< `thd` only: int32 [sequences + 1], on the device
  Tensor cu_seqlens_k{};
  Tensor sinks{};         ///< [all heads], fp16, bf16 or fp32
  Tensor dropout_seed{};  ///< int64 [2] on the device: seed and offset
  std::vector<InputBinding> inputs{};
  std::vector<ScalarBinding> scalars{};
  std::optional<double> scale{};  ///< overrides the variant's
  Placement placement{};
  Partial previous{};    ///< a result over other keys to continue from; may be `out` and `lse`
  bool partial = false;  ///< more keys will follow: `out` is fp32 and the sink is left out
  Descales descales{};
  /// Optional: what rounding to fp32 took from `lse`. Beside a huge maximum that is all of the
  /// sum's logarithm, which merging and the backward pass need.
  Tensor lse_residual{};
  BlockLists blocks{};
  PreparedMask prepared_mask{};  ///< optional
  /// With Variant::max_score: contiguous, and otherwise like `lse`. It is over this call's keys,
  /// without the sink, and minus infinity for a row that sees none.
  Tensor max_score{};
};

/// Which gradients are added to what their tensors hold. Those must be fp32.
struct Accumulate {
  bool dq = false;
  bool dkv = false;
  bool inputs = false;  ///< `dsinks` and `dinputs`
};

/// Members named as in ForwardArguments take the same values. `out` and `lse` are the final ones,
/// over all keys, even where this call sees only a segment of them.
struct BackwardArguments {
  Tensor q{};
  Tensor k{};
  Tensor v{};
  Tensor out{};
  Tensor lse{};
  Tensor dout{};
  Tensor dlse{};  ///< optional: the gradient that arrives through the log-sum-exp
  Tensor dq{};    ///< the variant's type or fp32, as are dk and dv
  Tensor dk{};
  Tensor dv{};  ///< absent with Variant::values_in_keys, where dk has the whole gradient
  Tensor cu_seqlens_q{};
  Tensor cu_seqlens_k{};
  Tensor sinks{};
  Tensor dsinks{};  ///< optional: fp32 [all heads]; counts this call's queries
  Tensor dropout_seed{};
  std::vector<InputBinding> inputs{};
  /// One for each of PlanOptions::input_gradients: contiguous, in the input's shape. It is fp32 or,
  /// unless it accumulates, of the input's 16-bit type.
  std::vector<InputBinding> dinputs{};
  std::vector<ScalarBinding> scalars{};
  std::optional<double> scale{};
  Placement placement{};
  Accumulate accumulate{};
  Tensor lse_residual{};  ///< optional: without it, a large `lse` costs a forward pass
  BlockLists blocks{};
  PreparedMask prepared_mask{};
};

/// Keys and values kept from earlier calls. The int32 tensors are on the device, and are read
/// there.
struct KvCache {
  /// Contiguous: [slots, capacity, kv_heads, dim], or with `bhsd` [slots, kv_heads, capacity, dim].
  /// Paged: the same with pages for slots, and the page size for the capacity.
  Tensor k{};
  Tensor v{};             ///< absent with Variant::values_in_keys
  Tensor lengths{};       ///< [requests], before the append, left padding included; absent: full
  Tensor slots{};         ///< contiguous only, optional: [requests], each one's slot
  Tensor left_padding{};  ///< optional: [requests], each one's first row
  Tensor page_table{};    ///< [requests, pages for each]; giving it makes the cache paged
};

/// Rotary embedding of the new keys and the queries, at the positions that follow `lengths`.
struct Rotary {
  Tensor cos{};  ///< [positions, rotated size / 2], fp16, bf16 or fp32
  Tensor sin{};
  bool interleaved = true;      ///< pairs are neighbours, not the two halves
  bool advance_queries = true;  ///< else all of a request's queries are at its first new position
};

/// Appends `k_new` and `v_new`, if given, and attends to each request's whole cache.
struct DecodeArguments {
  Tensor q{};
  KvCache cache{};
  Tensor out{};
  Tensor lse{};           ///< optional
  Tensor cu_seqlens_q{};  ///< `thd` only, which lets requests differ in their number of queries
  Tensor k_new{};         ///< laid out as q; in the cache's type, or in q's and then quantised
  Tensor v_new{};
  Tensor cu_seqlens_new{};  ///< `thd` only; by default cu_seqlens_q
  Rotary rotary{};
  Descales descales{};
  Tensor sinks{};
  std::vector<InputBinding> inputs{};
  std::vector<ScalarBinding> scalars{};
  std::optional<double> scale{};
  Tensor lse_residual{};  ///< optional
  Tensor max_score{};     ///< with Variant::max_score
  BlockLists blocks{};    ///< for a variant whose block size is (1, n)
};

/// Writes each token's keys and values to the row of a cache that is named for it.
struct AppendArguments {
  Tensor k_new{};  ///< [token, kv_head, dim]; in the cache's type, or quantised if that is fp8
  Tensor v_new{};
  Tensor k_cache{};  ///< as KvCache::k
  Tensor v_cache{};  ///< optional, with `v_new`
  /// int32 or int64 [token] on the device: page * page size + row. A negative one is skipped.
  Tensor slot_mapping{};
  Tensor k_descale{};  ///< optional, for an fp8 cache: fp32 [kv_heads], a stride of 0 allowed
  Tensor v_descale{};
  Layout layout = Layout::bshd;  ///< with `bhsd` the cache has its heads before its rows
  bool allow_repeats = false;    ///< tokens may share a slot, which then holds any mix of them
};

/// Joins the results of attention over disjoint sets of keys. The result may replace a part.
struct MergeArguments {
  std::vector<Partial> parts{};  ///< from 1 to 16, each in fp16, bf16 or fp32
  Tensor out{};                  ///< in any of those types
  Tensor lse{};                  ///< optional
  Tensor lse_residual{};         ///< optional; NaN where it depends on one that a part lacks
  Layout layout = Layout::bshd;
};

}  // namespace flashjit
