#pragma once

#include <optional>

#include "runtime/cuda/attention/cache_attention.hpp"

namespace flashjit::detail {

/// The launches of one decoding call: append, and attend with the kernel that suits each request.
class DecodePass {
 public:
  DecodePass(std::shared_ptr<Gpu> gpu, CacheAttention decode, std::optional<CacheAttention> prefill,
             const Module& append, bool batch_invariant);

  [[nodiscard]] std::size_t workspace_bytes(const DecodeCall& call) const;
  void run(const DecodeCall& call, void* workspace, Stream stream) const;

 private:
  /// Requests with more queries than this go to `prefill_`.
  [[nodiscard]] int last_for_decode(const fj::Problem& problem) const;
  /// Where the splits' results start, after the kernel's scratch and the rotated queries.
  [[nodiscard]] std::size_t parts_offset(const DecodeCall& call) const;
  /// Writes the call's new rows to its cache, and with a rotary embedding its rotated queries to
  /// `rotated_q`, in q's type. Launches nothing if there is neither.
  void append(const DecodeCall& call, const fj::Rows& rotated_q, Stream stream) const;

  std::shared_ptr<Gpu> gpu_;
  PersistentKernel kernel_;  ///< `decode_`'s
  CacheAttention decode_;
  std::optional<CacheAttention> prefill_;
  Kernel append_;
  bool batch_invariant_;
};

}  // namespace flashjit::detail
