#pragma once

#include <array>

#include "runtime/cpu/input_gradients.hpp"
#include "runtime/cpu/walker.hpp"

namespace flashjit::detail::cpu {

/// What the threads of a backward call share.
struct BackwardState {
  const BackwardCall& call;
  fj::Rows delta;
  Matrix dk, dv;  ///< sums in fp32, as [entry][key head][row]
};

/// One thread's part of a backward call. Each gradient is summed over the same tiles in the same
/// order whichever of these functions does it, so all give the same bits.
class BackwardWorker final : TileVisitor {
 public:
  /// One tile of queries. The matrices are [query][dim]; their `_columns` are [dim][query].
  struct QueryState {
    Matrix q, dout;
    float* q_columns = nullptr;
    float* dout_columns = nullptr;
    float* dq_columns = nullptr;
    float* lse = nullptr;
    float* lse_residual = nullptr;
    float* delta = nullptr;
    bool started = false;
  };

  struct Scratch {
    Scratch(const Program& program, Arena& arena);
    TileWalker::Scratch walker;
    GradientCache cache;
    float* scores;
    float* gradient;
    float* slope;
    float* factors;
    Index* elements;
    std::array<QueryState, kBlockTiles> states;
  };

  BackwardWorker(const Program& program, const BackwardState& state, const Scratch& scratch);

  /// Every gradient, for one sequence and the query heads that share `kv_head`.
  void run_fused(int sequence_number, int kv_head, const GradientTargets& dinputs);
  /// dQ and the inputs' gradients, for a block of kBlockQueries rows.
  void run_queries(const RowBlock& block, const GradientTargets& dinputs);
  /// dK and dV, for any block of keys.
  void run_keys(const RowBlock& block);

 private:
  void sum_keys(const CallSequence& sequence, int kv_head, Extent keys);
  void walk_block(Extent queries, Extent keys);
  void begin(QueryState& state, Extent queries);
  void visit(const Tile& tile) override;
  void add_to_keys(const Tile& tile, const float* weights, Matrix rows, int width, float alpha,
                   Matrix sums) const;
  void add_to_inputs(const Tile& tile);

  const Program& program_;
  const BackwardState& state_;
  const BackwardCall& call_;
  Scratch scratch_;
  TileWalker walker_;
  const GradientTargets* dinputs_ = nullptr;  ///< null while dQ is not wanted either
  bool wants_keys_ = false;
  Index key_sums_offset_ = 0;  ///< from a key's position to its row in BackwardState::dk
};

}  // namespace flashjit::detail::cpu
