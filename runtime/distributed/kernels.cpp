#include "runtime/distributed/kernels.hpp"

#include <algorithm>
#include <tuple>
#include <utility>

#include "runtime/distributed/schedule/survey.hpp"
#include "runtime/distributed/schedule/waves.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::distributed::detail {
namespace {

constexpr int kQueries = static_cast<int>(Side::queries);
constexpr int kKeys = static_cast<int>(Side::keys);

template <class Call>
bool is_packed(const Call& call) {
  return call.problem.q.cu_seqlens != nullptr;
}

}  // namespace

void move_numbers(const RowOperations& rows, float* source, float* target, fj::i64 target_stride,
                  std::int64_t count, bool add, Stream stream) {
  for (std::int64_t done = 0; done < count; done += fj::kMaxLength) {
    const auto size = static_cast<int>(std::min<std::int64_t>(count - done, fj::kMaxLength));
    rows.move({{1, size, 1, 1},
               {source != nullptr ? source + done : nullptr, 0, 1, 0, fj::FloatType::fp32},
               {target + done * target_stride, 0, target_stride, 0, fj::FloatType::fp32},
               add},
              stream);
  }
}

void StepKernels::launch(const Step& step) const {
  MoveBatch batch(launcher_.rows, launcher_.stream);
  for (const Move& move : step.moves) {
    if (is_result(move.payload)) {
      move_results(move, batch);
    } else {
      move_fields(move, batch);
    }
  }
  batch.launch();
  for (const Compute& each : step.computes) compute(each);
}

void StepKernels::move_fields(const Move& move, MoveBatch& batch, float scale) const {
  const Store store = move.to.place.store;
  for (const Field& field : program_.format.fields(move.payload, store)) {
    if (store == Store::staging && binding_.needs_no_staging(field, move.region)) continue;
    const fj::Rows target = binding_.rows(move.payload, field.name, move.region, move.to.place);
    if (target.data == nullptr) continue;  // the log-sum-exp is optional
    const fj::Rows source =
        move.from ? binding_.rows(move.payload, field.name, move.region, *move.from) : fj::Rows{};
    const bool is_raw_dq = program_.raw_dq && field.name == TensorName::dq &&
                           source.type == fj::FloatType::fp32 && target.type != fj::FloatType::fp32;
    batch.add(move, {.call = {extents(move.region, field.width), source, target, move.to.continues},
                     .is_raw_dq = is_raw_dq,
                     .scale = scale});
  }
}

template <class Call>
void StepKernels::aim(Call& call, const Compute& compute) const {
  const Region queries = size_.region_of(compute.block, Side::queries);
  const Region keys = size_.region_of(compute.block, Side::keys);
  fj::Problem& problem = call.problem;
  problem.q.start = queries.tokens.begin;
  problem.q.rows = queries.tokens.size();
  problem.kv.start = keys.tokens.begin;
  problem.kv.rows = keys.tokens.size();
  problem.heads = queries.heads.size();
  problem.kv_heads = keys.heads.size();
  problem.head_offset += queries.heads.begin;
  if (survey_ != nullptr && survey_->boundaries.size() > 1) {
    // Each sequence counts as items, even if it has no token here, which misleads the kernels.
    const std::vector<int>& boundaries = survey_->boundaries;
    const Extent tokens = queries.tokens.hull(keys.tokens);
    const auto sequence_of = [&](int token) {
      const auto next = std::upper_bound(boundaries.begin() + 1, boundaries.end() - 1, token);
      return static_cast<int>(next - boundaries.begin()) - 1;
    };
    const int first = sequence_of(tokens.begin);
    problem.q.cu_seqlens = problem.kv.cu_seqlens += first;
    problem.batch = sequence_of(tokens.end - 1) + 1 - first;
    problem.batch_offset += first;
  }
  call.q = binding_.rows(Payload::queries, TensorName::q, queries, compute.inputs[kQueries]);
  call.k = binding_.rows(Payload::keys, TensorName::k, keys, compute.inputs[kKeys]);
  call.v = size_.values_in_keys
               ? call.k
               : binding_.rows(Payload::keys, TensorName::v, keys, compute.inputs[kKeys]);
}

ForwardKernels::ForwardKernels(const Problem& problem, const RankProgram& program,
                               const ForwardCall& call, void* buffers, const Launcher& launcher)
    : StepKernels(
          problem, program,
          Binding(problem, program, is_packed(call),
                  {call.q, call.k, call.v, call.out, call.lse.rounded, call.lse.residual}, buffers),
          launcher),
      call_(call) {}

std::pair<fj::Rows, fj::LseRows> ForwardKernels::partial(const Region& region, Place place) const {
  return {binding_.rows(Payload::query_results, TensorName::out, region, place),
          log_sum_exps(Payload::query_results, region, place)};
}

std::pair<fj::Rows, fj::LseRows> ForwardKernels::earlier(const Region& region,
                                                         const Output& output) const {
  const bool finishes = output.place.store == Store::caller;
  return partial(region, finishes ? Place{Store::accumulator} : output.place);
}

fj::PerHead ForwardKernels::sinks_for(const Output& output) const {
  const bool finishes = program_.format.is_final(Payload::query_results, output.place.store);
  return finishes ? call_.sinks : fj::PerHead{};
}

void ForwardKernels::move_results(const Move& move, MoveBatch& batch) const {
  if (move.from && program_.format.is_final(move.payload, move.from->store)) {
    move_fields(move, batch);
    return;
  }
  batch.launch();
  MergeCall merge{};
  merge.extents = extents(move.region, size_.value_head_dim);
  const auto add = [&](const std::pair<fj::Rows, fj::LseRows>& part) {
    merge.parts[merge.count++] = {part.first, part.second};
  };
  if (move.to.continues) add(earlier(move.region, move.to));
  if (move.from) add(partial(move.region, *move.from));
  std::tie(merge.out, merge.lse) = partial(move.region, move.to.place);
  merge.sinks = sinks_for(move.to);
  merge.head_offset = call_.problem.head_offset + move.region.heads.begin;
  launcher_.rows.merge(merge, launcher_.stream);
}

ForwardCall ForwardKernels::call_for(const Compute& compute) const {
  ForwardCall call = call_;
  aim(call, compute);
  const Region queries = size_.region_of(compute.block, Side::queries);
  const Output& output = compute.results[kQueries];
  std::tie(call.out, call.lse) = partial(queries, output.place);
  if (output.continues) std::tie(call.previous_out, call.previous_lse) = earlier(queries, output);
  call.sinks = sinks_for(output);
  return call;
}

void ForwardKernels::compute(const Compute& compute) const {
  launcher_.executable.run(call_for(compute), launcher_.workspace, launcher_.stream);
}

std::size_t ForwardKernels::workspace_bytes() const {
  std::size_t most = 0;
  for (const Step& step : program_.steps) {
    for (const Compute& each : step.computes) {
      most = std::max(most, launcher_.executable.workspace_bytes(call_for(each)));
    }
  }
  return most;
}

BackwardKernels::BackwardKernels(const Problem& problem, const RankProgram& program,
                                 const BackwardCall& call, void* buffers, const Launcher& launcher)
    : StepKernels(problem, program,
                  Binding(problem, program, is_packed(call),
                          {call.q, call.k, call.v, call.out, call.lse.rounded, call.lse.residual,
                           call.dout, call.delta, call.dq, call.dk, call.dv},
                          buffers),
                  launcher),
      call_(call),
      own_queries_(problem.queries.held(program.rank)) {}

void BackwardKernels::prepare() const {
  const RowOperations& rows = launcher_.rows;
  if (!call_.accumulate.inputs) {
    for (const GradientView& gradient : call_.dinputs) {
      if (gradient.data == nullptr) continue;
      move_numbers(rows, nullptr, gradient.data, 1, gradient.num_elements, false, launcher_.stream);
    }
    if (const fj::PerHead& dsinks = call_.dsinks; dsinks.data != nullptr) {
      move_numbers(rows, nullptr, static_cast<float*>(dsinks.data), dsinks.stride, dsinks.size,
                   false, launcher_.stream);
    }
  }
  if (call_.problem.q.rows == 0) return;
  const RowExtents own{size_.batch, call_.problem.q.rows, size_.heads, size_.value_head_dim};
  rows.row_delta({own, call_.out, call_.dout, call_.dlse, binding_.callers(TensorName::delta),
                  call_.bare_lse()},
                 launcher_.stream);
  if (call_.dsinks.data == nullptr) return;
  for (const Extent tokens : own_queries_) {
    launcher_.executable.run(call_for_sinks(tokens), launcher_.workspace, launcher_.stream);
  }
}

BackwardCall BackwardKernels::with_delta() const {
  BackwardCall call = call_;
  call.out = {};
  call.dlse = {};
  call.delta = binding_.callers(TensorName::delta);
  call.accumulate.inputs = true;
  return call;
}

void BackwardKernels::aim_gradients(BackwardCall& call, const Region& queries, Place source,
                                    Place dq) const {
  call.dout = binding_.rows(Payload::queries, TensorName::dout, queries, source);
  call.lse = log_sum_exps(Payload::queries, queries, source);
  call.delta = binding_.rows(Payload::queries, TensorName::delta, queries, source);
  call.dq = binding_.rows(Payload::query_results, TensorName::dq, queries, dq);
}

/// A call without keys counts each of the rank's queries once, whoever computes their blocks. It
/// also zeroes dq, which every later step overwrites.
BackwardCall BackwardKernels::call_for_sinks(Extent tokens) const {
  BackwardCall call = with_delta();
  const Region queries{tokens, {0, size_.heads}};
  call.problem.q.start = tokens.begin;  // by which it tells packed sequences from their padding
  call.problem.q.rows = tokens.size();
  call.problem.kv.rows = 0;
  call.q = binding_.rows(Payload::queries, TensorName::q, queries, {});
  aim_gradients(call, queries, {}, {});
  return call;
}

BackwardCall BackwardKernels::call_for(const Compute& compute) const {
  BackwardCall call = with_delta();
  aim(call, compute);
  const Region queries = size_.region_of(compute.block, Side::queries);
  const Region keys = size_.region_of(compute.block, Side::keys);
  const auto& [dq, dkv] = compute.results;
  aim_gradients(call, queries, compute.inputs[kQueries], dq.place);
  call.dk = binding_.rows(Payload::key_results, TensorName::dk, keys, dkv.place);
  if (!size_.values_in_keys)
    call.dv = binding_.rows(Payload::key_results, TensorName::dv, keys, dkv.place);
  call.raw_dq = program_.raw_dq && call.dq.type == fj::FloatType::fp32;
  call.accumulate.dq = dq.continues;
  call.accumulate.dkv = dkv.continues;
  call.dsinks = {};
  return call;
}

void BackwardKernels::compute(const Compute& compute) const {
  BackwardCall call = call_for(compute);
  // By itself the last wave is a small call, which divides its groups of heads among more items.
  fj::Side& keys = call.problem.kv;
  const int whole = keys_in_whole_waves(size_, compute.block, keys.rows);
  const bool is_uncut = band_.begin <= keys.start - (compute.block.q.end - 1) &&
                        keys.start + keys.rows - 1 - compute.block.q.begin < band_.end;
  if (survey_ != nullptr && is_uncut && whole < keys.rows && size_.group() > 1 &&
      call.dq.type == fj::FloatType::fp32) {
    const int rest = std::exchange(keys.rows, whole) - whole;
    launcher_.executable.run(call, launcher_.workspace, launcher_.stream);
    keys.start += whole;
    keys.rows = rest;
    for (fj::Rows* rows : {&call.k, &call.v, &call.dk, &call.dv}) {
      rows->data =
          static_cast<std::byte*>(rows->data) + whole * rows->row_stride * bytes_of(rows->type);
    }
    call.accumulate.dq = true;
  }
  launcher_.executable.run(call, launcher_.workspace, launcher_.stream);
}

std::size_t BackwardKernels::workspace_bytes() const {
  const Executable& executable = launcher_.executable;
  std::size_t most = 0;
  for (const Extent tokens : own_queries_) {
    if (call_.dsinks.data == nullptr) break;
    most = std::max(most, executable.workspace_bytes(call_for_sinks(tokens)));
  }
  for (const Step& step : program_.steps) {
    for (const Compute& each : step.computes) {
      most = std::max(most, executable.workspace_bytes(call_for(each)));
    }
  }
  return most;
}

}  // namespace flashjit::distributed::detail
