#include <array>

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

  ForwardWorker(const Program& program, const ForwardCall& call, const Scratch& scratch)
      : program_(program),
        call_(call),
        result_{call.previous_out,        call.previous_lse, call.sinks,
                call.problem.head_offset, call.out,          call.lse},
        scratch_(scratch),
        walker_(program, call, scratch.walker) {}

  void run(const RowBlock& block) {
    const fj::Problem& problem = call_.problem;
    const Span sequences = sequences_in(problem, problem.q, block.entry, block.rows);
    for (int number = sequences.begin; number < sequences.end; ++number) {
      const CallSequence sequence = sequence_of(problem, number);
      const Span queries = sequence.q.positions_in(block.rows);
      if (queries.empty()) continue;
      walker_.start(sequence, block.head);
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
    walker_.product(tile, tile.k, state.q, program_.head_dim, call_.problem.scale, scores);
    if (program_.variant.score != nullptr)
      program_.variant.score(&call_.bindings, &tile.place, scores);
    walker_.mask(tile, scores);
    program_.tile.softmax_step(&tile.place, scores, state.peak, state.total, scratch_.rescale);
    walker_.drop(tile, scores);
    walker_.accumulate(tile, tile.v, scores, program_.value_head_dim, 1,
                       state.started ? scratch_.rescale : nullptr, state.out);
    state.started = true;
  }

  void finish(QueryState& state, Span queries) {
    const int width = program_.value_head_dim;
    const Matrix rows = state.started ? walker_.to_rows(state.out, queries, width) : Matrix{};
    for (int i = 0; i < queries.size(); ++i) {
      const SoftmaxState softmax =
          state.started ? SoftmaxState{state.peak[i], state.total[i]} : SoftmaxState{};
      program_.access.finish(result_, walker_.query_row(queries.begin + i), width, softmax,
                             repeated(rows[i]));
    }
    state.started = false;
  }

  /// Rows of no sequence see no key, whatever the previous result holds there.
  void finish_unowned(const RowBlock& block) const {
    RowResult result = result_;
    result.other_out = {};
    for (const Span rows : unowned_rows(call_.problem, call_.problem.q, block.rows)) {
      for (int row = rows.begin; row < rows.end; ++row) {
        program_.access.finish(result, {block.entry, row, block.head}, program_.value_head_dim, {},
                               {});
      }
    }
  }

  const Program& program_;
  const ForwardCall& call_;
  RowResult result_;
  Scratch scratch_;
  TileWalker walker_;
};

BlockGrid query_blocks(const fj::Problem& problem) {
  return {num_entries(problem), problem.heads, problem.q.rows, kBlockQueries};
}

}  // namespace

std::size_t workspace_bytes(const Program& program, const ForwardCall& call) {
  Arena arena;
  const Workers<ForwardWorker> workers(program, query_blocks(call.problem).size(), arena);
  return arena.used();
}

void run(const Program& program, const ForwardCall& call, void* workspace) {
  check_sequences(call.problem);
  const BlockGrid grid = query_blocks(call.problem);
  Arena arena(workspace);
  Workers<ForwardWorker> workers(program, grid.size(), arena);
  workers.run(
      grid.size(), [&](ForwardWorker& worker, Index task) { worker.run(grid[task]); }, call);
}

}  // namespace flashjit::detail::cpu
