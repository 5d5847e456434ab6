#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "runtime/cpu/kernels.hpp"
#include "runtime/cpu/rows.hpp"
#include "support/thread_pool.hpp"

namespace flashjit::detail::cpu {

/// A task takes this many tiles of queries past the keys together, so that K and V are fetched and
/// converted once for all of them.
constexpr int kBlockTiles = 4;
constexpr int kBlockQueries = kBlockTiles * kTileQueries;

/// How tiles are told apart before the mask is evaluated on them.
enum class Skipping : std::uint8_t {
  band,       ///< the band is the whole mask
  summaries,  ///< the classifier bounds the rest
  dense,      ///< bounds on the rest would cost more than the compiled mask itself
};

/// One variant, ready to run.
struct Program {
  int head_dim;
  int value_head_dim;
  int lanes;
  TileKernels tile;
  VariantKernels variant;
  RowAccess access;
  TileClassifier classifier;
  Skipping skipping;
  bool mask_reads_head;
  std::vector<int> gradient_inputs;
  std::vector<int> differentiated_reads;  ///< the input of each tile that `derive` fills
  BackwardForm backward_form;
  bool deterministic;
  std::shared_ptr<ThreadPool> pool;
};

std::size_t workspace_bytes(const Program& program, const ForwardCall& call);
std::size_t workspace_bytes(const Program& program, const BackwardCall& call);
std::size_t workspace_bytes(const Program& program, const DecodeCall& call);
void run(const Program& program, const ForwardCall& call, void* workspace);
void run(const Program& program, const BackwardCall& call, void* workspace);
void run(const Program& program, const DecodeCall& call, void* workspace);

}  // namespace flashjit::detail::cpu
