#include "runtime/cpu/backward_worker.hpp"

#include <algorithm>

namespace flashjit::detail::cpu {

BackwardWorker::Scratch::Scratch(const Program& program, Arena& arena)
    : walker(program, arena),
      cache(arena),
      scores(arena.take<float>(kTileSize)),
      gradient(arena.take<float>(kTileSize)),
      slope(arena.take<float>(kTileSize)),
      factors(arena.take<float>(std::ssize(program.differentiated_reads) * kTileSize)),
      elements(arena.take<Index>(std::ssize(program.differentiated_reads) * kTileSize)) {
  const auto columns = [&](Index width) { return arena.take<float>(width * kTileStride); };
  for (QueryState& state : states) {
    state = {arena.matrix(kTileQueries, program.head_dim),
             arena.matrix(kTileQueries, program.value_head_dim),
             columns(program.head_dim),
             columns(program.value_head_dim),
             columns(program.head_dim),
             arena.take<float>(kTileQueries),
             arena.take<float>(kTileQueries),
             arena.take<float>(kTileQueries)};
  }
}

BackwardWorker::BackwardWorker(const Program& program, const BackwardState& state,
                               const Scratch& scratch)
    : program_(program),
      state_(state),
      call_(state.call),
      scratch_(scratch),
      walker_(program, state.call, scratch.walker) {
  scratch_.cache.clear();
}

void BackwardWorker::run_fused(int sequence_number, int kv_head, const GradientTargets& dinputs) {
  dinputs_ = &dinputs;
  wants_keys_ = true;
  const CallSequence sequence = sequence_of(call_.problem, sequence_number);
  sum_keys(sequence, kv_head, sequence.kv.held);
}

void BackwardWorker::run_queries(const RowBlock& block, const GradientTargets& dinputs) {
  dinputs_ = &dinputs;
  wants_keys_ = false;
  const Extent sequences = sequences_in(call_.problem, call_.problem.q, block.entry, block.rows);
  for (int number = sequences.begin; number < sequences.end; ++number) {
    const CallSequence sequence = sequence_of(call_.problem, number);
    const Extent queries = sequence.q.positions_in(block.rows);
    if (queries.empty()) continue;
    walker_.start(sequence, block.head);
    walk_block(queries, sequence.kv.held);
  }
}

void BackwardWorker::run_keys(const RowBlock& block) {
  dinputs_ = nullptr;
  wants_keys_ = true;
  const Extent sequences = sequences_in(call_.problem, call_.problem.kv, block.entry, block.rows);
  for (int number = sequences.begin; number < sequences.end; ++number) {
    const CallSequence sequence = sequence_of(call_.problem, number);
    const Extent keys = sequence.kv.positions_in(block.rows);
    if (!keys.empty()) sum_keys(sequence, block.head, keys);
  }
}

void BackwardWorker::sum_keys(const CallSequence& sequence, int kv_head, Extent keys) {
  const fj::Problem& problem = call_.problem;
  key_sums_offset_ = (Index{sequence.entry} * problem.kv_heads + kv_head) * problem.kv.rows +
                     sequence.kv.row_offset;
  const Index first_sum = key_sums_offset_ + keys.begin;
  if (!keys.empty()) {
    for (const Matrix& sums : {state_.dk, state_.dv})
      std::fill_n(sums[first_sum], keys.size() * sums.stride, 0.0F);
  }

  const Extent rows = sequence.q.held.shifted(sequence.q.row_offset);
  const int group = problem.heads / problem.kv_heads;
  for (int head = kv_head * group; head < (kv_head + 1) * group && !rows.empty(); ++head) {
    walker_.start(sequence, head);
    // The same blocks as those that run_queries is given.
    for (int row = rows.begin / kBlockQueries * kBlockQueries; row < rows.end;
         row += kBlockQueries) {
      walk_block(sequence.q.positions_in({row, row + kBlockQueries}), keys);
    }
  }

  if (keys.empty()) return;
  const RowIndex first{sequence.entry, keys.begin + sequence.kv.row_offset, kv_head};
  const bool add = call_.accumulate.dkv;
  const bool has_dv = call_.dv.data != nullptr;
  for (Index key = first_sum; !has_dv && key < first_sum + keys.size(); ++key) {
    for (int i = 0; i < program_.value_head_dim; ++i) state_.dk[key][i] += state_.dv[key][i];
  }
  program_.access.deliver(call_.dk, first, keys.size(), program_.head_dim,
                          state_.dk.below(first_sum), add);
  if (!has_dv) return;
  program_.access.deliver(call_.dv, first, keys.size(), program_.value_head_dim,
                          state_.dv.below(first_sum), add);
}

void BackwardWorker::walk_block(Extent queries, Extent keys) {
  for (QueryState& state : scratch_.states) state.started = false;
  walker_.walk(queries, keys, *this);
  if (dinputs_ == nullptr) return;
  for (int number = 0; number < queries.num_pieces(kTileQueries); ++number) {
    const QueryState& state = scratch_.states[number];
    const Extent own = queries.piece(number, kTileQueries);
    const Matrix dq =
        state.started ? walker_.to_rows(state.dq_columns, own, program_.head_dim) : Matrix{};
    program_.access.deliver(call_.dq, walker_.query_row(own.begin), own.size(), program_.head_dim,
                            dq, call_.accumulate.dq);
  }
  if (!program_.differentiated_reads.empty()) scratch_.cache.flush();
}

void BackwardWorker::begin(QueryState& state, Extent queries) {
  walker_.read_queries(call_.q, queries, program_.head_dim, state.q, state.q_columns);
  walker_.read_queries(call_.dout, queries, program_.value_head_dim, state.dout,
                       state.dout_columns);
  const Extent real = queries.within(walker_.banded_queries());
  const auto read = [&](const fj::Rows& numbers, float* target, float otherwise) {
    std::fill_n(target, kTileQueries, otherwise);
    if (numbers.data == nullptr) return;
    program_.access.read(numbers, walker_.query_row(real.begin), real.size(), 1,
                         {target + (real.begin - queries.begin), 1});
  };
  read(call_.lse.rounded, state.lse, -kInfinity);
  read(call_.lse.residual, state.lse_residual, 0);
  read(state_.delta, state.delta, 0);
  // A query that sees no key gets weights of exp(score - infinity) = 0.
  std::replace(state.lse, state.lse + kTileQueries, -kInfinity, kInfinity);
}

void BackwardWorker::visit(const Tile& tile) {
  QueryState& state = scratch_.states[tile.number];
  if (!state.started) begin(state, tile.queries);
  const float scale = call_.problem.scale;
  const auto derive = program_.variant.derive;
  float* scores = scratch_.scores;
  float* gradient = scratch_.gradient;

  walker_.product(tile, tile.k, state.q_columns, program_.head_dim, scale, scores);
  if (derive != nullptr) {
    derive(&call_.bindings, &tile.place, scores, scratch_.slope, scratch_.factors,
           scratch_.elements);
  }
  walker_.mask(tile, scores);
  walker_.product(tile, tile.v, state.dout_columns, program_.value_head_dim, 1, gradient);
  walker_.drop(tile, gradient);
  program_.tile.softmax_backward(&tile.place, scores, gradient, state.lse, state.lse_residual,
                                 state.delta);
  if (dinputs_ != nullptr) add_to_inputs(tile);
  if (derive != nullptr) program_.tile.chain(&tile.place, gradient, scratch_.slope);

  if (dinputs_ != nullptr) {
    walker_.accumulate(tile, tile.k, gradient, program_.head_dim, scale,
                       state.started ? kKeepAll.data() : nullptr, state.dq_columns);
  }
  if (wants_keys_) {
    walker_.drop(tile, scores);
    add_to_keys(tile, scores, state.dout, program_.value_head_dim, 1, state_.dv);
    add_to_keys(tile, gradient, state.q, program_.head_dim, scale, state_.dk);
  }
  state.started = true;
}

void BackwardWorker::add_to_keys(const Tile& tile, const float* weights, Matrix rows, int width,
                                 float alpha, Matrix sums) const {
  program_.tile.multiply(weights, kTileStride, 1, rows.data, rows.stride,
                         sums[key_sums_offset_ + tile.keys.begin], sums.stride, tile.keys.size(),
                         round_up(width, program_.lanes), tile.queries.size(), alpha,
                         kKeepAll.data());
}

void BackwardWorker::add_to_inputs(const Tile& tile) {
  Index offset = 0;
  for (const int input : program_.differentiated_reads) {
    if (float* target = (*dinputs_)[input]) {
      scratch_.cache.add(target, scratch_.gradient, scratch_.factors + offset,
                         scratch_.elements + offset, tile.keys.size(), tile.queries.size());
    }
    offset += kTileSize;
  }
}

}  // namespace flashjit::detail::cpu
