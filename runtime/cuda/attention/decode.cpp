#include "runtime/cuda/attention/decode.hpp"

#include <algorithm>

#include "runtime/cuda/attention/layout.hpp"
#include "templates/common/index_rules.cuh"

namespace flashjit::detail {

DecodePass::DecodePass(std::shared_ptr<Gpu> gpu, CacheAttention decode,
                       std::optional<CacheAttention> prefill, const Module& append,
                       bool batch_invariant)
    : gpu_(std::move(gpu)),
      kernel_(decode.kernel()),
      decode_(std::move(decode)),
      prefill_(std::move(prefill)),
      append_(
          append.kernel("append_rows", fj::kRowThreads, fj::kRowThreads * sizeof(fj::AppendRun))),
      batch_invariant_(batch_invariant) {}

std::size_t DecodePass::parts_offset(const DecodeCall& call) const {
  const RowExtents queries = kernel_.q_extents(call.problem, kernel_.config().head_dim);
  const std::size_t rotated =
      call.rotary.cos == nullptr
          ? 0
          : std::max<std::size_t>(size_of(kernel_.config().types.query), 2) * num_elements(queries);
  return PersistentKernel::kCounterBytes + aligned(rotated);
}

std::size_t DecodePass::workspace_bytes(const DecodeCall& call) const {
  return parts_offset(call) +
         std::max(decode_.splits_bytes(call), prefill_ ? prefill_->splits_bytes(call) : 0);
}

void DecodePass::append(const DecodeCall& call, const fj::Rows& rotated_q, Stream stream) const {
  const fj::Problem& problem = call.problem;
  if (problem.batch == 0) return;
  const int head_dim = kernel_.config().head_dim;
  const int value_dim = kernel_.config().values_in_keys ? 0 : kernel_.config().value_dim;
  const int entries = problem.q.cu_seqlens != nullptr ? 1 : problem.batch;
  int blocks = 0;
  const auto part = [&](bool wanted, RowExtents extents, const fj::Rows& source,
                        const fj::Rows& target, const fj::Descale& descale) {
    const fj::AppendPart result{extents, source, target, descale, blocks};
    if (wanted) blocks += row_blocks(extents);
    return result;
  };
  const int fresh = call.cache.fresh.rows;
  const fj::AppendCall parameters{
      part(call.k_new.data != nullptr, {entries, fresh, problem.kv_heads, head_dim}, call.k_new,
           call.k, call.descales.k),
      part(call.v_new.data != nullptr, {entries, fresh, problem.kv_heads, value_dim}, call.v_new,
           call.v, call.descales.v),
      part(call.rotary.cos != nullptr, {entries, problem.q.rows, problem.heads, head_dim}, call.q,
           rotated_q, {}),
      blocks,
      call.cache,
      problem.q,
      problem.batch,
      call.rotary,
      gpu_->faults()};
  if (blocks == 0) return;
  if (std::int64_t{entries} * fresh > 1)
    blocks += checking_blocks(fj::count_runs(call.cache, problem.batch));
  gpu_->start(append_, blocks, stream, &parameters);
}

void DecodePass::run(const DecodeCall& given, void* workspace, Stream stream) const {
  const Gpu::Scope scope(*gpu_);
  const fj::Problem& problem = given.problem;
  char* const base = static_cast<char*>(workspace);
  DecodeCall call = given;
  if (call.rotary.cos != nullptr) {
    call.q = contiguous_rows(base + PersistentKernel::kCounterBytes,
                             kernel_.q_extents(problem, kernel_.config().head_dim), call.q.type);
  }
  kernel_.start_max_scores(problem, call.max_score, stream);
  append(given, call.q, stream);
  if (problem.q.rows == 0) return;

  char* const splits = base + parts_offset(call);
  const int few = prefill_ ? last_for_decode(problem) : fj::kMaxLength;
  if (prefill_ && problem.q.rows > few) {
    prefill_->run(call, {few + 1, fj::kMaxLength}, workspace, splits, stream);
  }
  const bool may_have_few = problem.q.cu_seqlens != nullptr ? few > 0 : problem.q.rows <= few;
  if (may_have_few) decode_.run(call, {1, few}, workspace, splits, stream);
}

int DecodePass::last_for_decode(const fj::Problem& problem) const {
  const int tile = decode_.tile_queries(problem);
  if (batch_invariant_ || problem.q.rows <= tile) return tile;
  // Requests then have a query each, as good as surely, and a second launch would only cost time.
  if (problem.q.rows <= problem.batch) return fj::kMaxLength;
  // Over 16-bit keys the taller tile keeps up with memory, and one launch overlaps both kinds of
  // work.
  return size_of(kernel_.config().types.key) == 2 ? 0 : tile;
}

}  // namespace flashjit::detail
