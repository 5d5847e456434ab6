#include <array>

#include "runtime/cpu/kv_cache.hpp"
#include "runtime/cpu/program.hpp"
#include "runtime/cpu/walker.hpp"

namespace flashjit::detail::cpu {
namespace {

/// The online softmax of one tile of queries.
struct QueryState {
  float* q = nullptr;    ///< [dim][query]
  float* out = nullptr;  ///< [dim][query], not normalised
  float* peak = nullptr;
  float* total = nullptr;
  bool started = false;
};

/// A sequence is cut into blocks from its own first row, so that its sums do not depend on where
/// it is packed. A task takes the one that starts among its rows.
Extent queries_starting_in(const SequenceSide& side, Extent rows) {
  const Extent positions = side.positions_in(rows);
  const Extent before{side.held.begin, positions.begin};
  const Extent block = side.held.piece(before.num_pieces(kBlockQueries), kBlockQueries);
  return block.begin < positions.end ? block : Extent{};
}

class ForwardWorker final : TileVisitor {
 public:
  struct Scratch {
    Scratch(const Program& program, Arena& arena)
        : walker(program, arena),
          scores(arena.take<float>(kTileSize)),
          rescale(arena.take<float>(kTileQueries)) {
      for (QueryState& state : states) {
        state = {arena.take<float>(Index{program.head_dim} * kTileStride),
                 arena.take<float>(Index{program.value_head_dim} * kTileStride),
                 arena.take<float>(kTileQueries), arena.take<float>(kTileQueries)};
      }
    }
    TileWalker::Scratch walker;
    float* scores;
    float* rescale;
    std::array<QueryState, kBlockTiles> states;
  };

  /// In decoding, `cache` says where the keys and values lie in `call.k` and `call.v`.
  ForwardWorker(const Program& program, const ForwardCall& call, const fj::CacheIndex* cache,
                const Scratch& scratch)
      : program_(program),
        call_(call),
        cache_(cache),
        result_{call.previous_out,        call.previous_lse, call.sinks,
                call.problem.head_offset, call.out,          call.lse},
        scratch_(scratch),
        walker_(program, call, scratch.walker, {cache, call.v_column_stride}) {}

  void run(const RowBlock& block) {
    const fj::Problem& problem = call_.problem;
    const Extent sequences = sequences_in(problem, problem.q, block.entry, block.rows);
    for (int number = sequences.begin; number < sequences.end; ++number) {
      CallSequence sequence = sequence_of(problem, number);
      if (cache_ != nullptr) sequence.kv = cached_keys(*cache_, number);
      const Extent queries = queries_starting_in(sequence.q, block.rows);
      if (queries.empty()) continue;
      walker_.start(sequence, block.head);
      const auto descale = [&](const fj::Descale& factors) {
        return descale_at(factors, number, walker_.kv_head());
      };
      score_scale_ = problem.scale * descale(call_.descales.q) * descale(call_.descales.k);
      value_scale_ = descale(call_.descales.v);
      walker_.walk(queries, sequence.kv.held, *this);
      for (int tile = 0; tile < queries.num_pieces(kTileQueries); ++tile) {
        finish(scratch_.states[tile], queries.piece(tile, kTileQueries));
      }
    }
    finish_unowned(block);
  }

 private:
  void visit(const Tile& tile) override {
    QueryState& state = scratch_.states[tile.number];
    if (!state.started) {
      walker_.read_queries(call_.q, tile.queries, program_.head_dim, scratch_.walker.staging,
                           state.q);
      std::fill_n(state.peak, kTileQueries, -kInfinity);
      std::fill_n(state.total, kTileQueries, 0.0F);
    }
    float* scores = scratch_.scores;
    walker_.product(tile, tile.k, state.q, program_.head_dim, score_scale_, scores);
    if (program_.variant.score != nullptr)
      program_.variant.score(&call_.bindings, &tile.place, scores);
    walker_.mask(tile, scores);
    program_.tile.softmax_step(&tile.place, scores, state.peak, state.total, scratch_.rescale);
    walker_.drop(tile, scores);
    walker_.accumulate(tile, tile.v, scores, program_.value_head_dim, value_scale_,
                       state.started ? scratch_.rescale : nullptr, state.out);
    state.started = true;
  }

  void finish(QueryState& state, Extent queries) {
    const int width = program_.value_head_dim;
    const Matrix rows = state.started ? walker_.to_rows(state.out, queries, width) : Matrix{};
    for (int i = 0; i < queries.size(); ++i) {
      const SoftmaxState softmax =
          state.started ? SoftmaxState{state.peak[i], state.total[i]} : SoftmaxState{};
      program_.access.finish(result_, walker_.query_row(queries.begin + i), width, softmax,
                             repeated(rows[i]));
      store_max_score(walker_.query_row(queries.begin + i),
                      state.started ? state.peak[i] : -kInfinity);
    }
    state.started = false;
  }

  void store_max_score(RowIndex row, float score) const {
    if (call_.max_score.data != nullptr)
      program_.access.write(call_.max_score, row, 1, 1, {&score});
  }

  /// Rows of no sequence see no key, whatever the previous result holds there.
  void finish_unowned(const RowBlock& block) const {
    RowResult result = result_;
    result.other_out = {};
    for (const Extent rows : unowned_rows(call_.problem, call_.problem.q, block.rows)) {
      for (int row = rows.begin; row < rows.end; ++row) {
        program_.access.finish(result, {block.entry, row, block.head}, program_.value_head_dim, {},
                               {});
        store_max_score({block.entry, row, block.head}, -kInfinity);
      }
    }
  }

  const Program& program_;
  const ForwardCall& call_;
  const fj::CacheIndex* cache_;
  RowResult result_;
  Scratch scratch_;
  TileWalker walker_;
  float score_scale_ = 1;
  float value_scale_ = 1;
};

BlockGrid query_blocks(const fj::Problem& problem) {
  return {num_entries(problem), problem.heads, problem.q.rows, kBlockQueries};
}

void attend(const Program& program, const ForwardCall& call, const fj::CacheIndex* cache,
            Arena& arena) {
  const BlockGrid grid = query_blocks(call.problem);
  Workers<ForwardWorker> workers(program, grid.size(), arena);
  workers.run(
      grid.size(), [&](ForwardWorker& worker, Index task) { worker.run(grid[task]); }, call, cache);
}

/// The attention of a decoding call. Rotated queries take their memory from `arena`.
ForwardCall attention_of(const Program& program, const DecodeCall& call, Arena& arena) {
  ForwardCall forward{call.problem, call.bindings, call.q, call.k,     call.v,       call.out,
                      {},           call.lse,      {},     call.sinks, call.descales};
  forward.max_score = call.max_score;
  if (call.rotary.cos != nullptr) {
    fj::Rows& q = forward.q;
    q.head_stride = program.head_dim;
    q.row_stride = q.head_stride * call.problem.heads;
    q.batch_stride = q.row_stride * call.problem.q.rows;
    q.data =
        arena.take<std::byte>(q.batch_stride * num_entries(call.problem) * fj::bytes_of(q.type));
  }
  return forward;
}

}  // namespace

std::size_t workspace_bytes(const Program& program, const ForwardCall& call) {
  Arena arena;
  const Workers<ForwardWorker> workers(program, query_blocks(call.problem).size(), arena);
  return arena.used();
}

void run(const Program& program, const ForwardCall& call, void* workspace) {
  Arena arena(workspace);
  attend(program, call, nullptr, arena);
}

std::size_t workspace_bytes(const Program& program, const DecodeCall& call) {
  Arena arena;
  const ForwardCall forward = attention_of(program, call, arena);
  return arena.used() + workspace_bytes(program, forward);
}

// One thread sums all of a query's keys, so every split count gives the same bits, and those never
// depend on the other requests.
void run(const Program& program, const DecodeCall& call, void* workspace) {
  Arena arena(workspace);
  const ForwardCall forward = attention_of(program, call, arena);
  append(program.access, call, program.head_dim, program.value_head_dim, forward.q);
  attend(program, forward, &call.cache, arena);
}

}  // namespace flashjit::detail::cpu
