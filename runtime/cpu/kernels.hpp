#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "generator/analysis/interpreter.hpp"
#include "runtime/backend/call.hpp"
#include "templates/common/dropout.cuh"

/// The functions that LLVM compiles for this processor. Strides count elements.
namespace flashjit::detail::cpu {

using Index = std::int64_t;

/// A tile is [key][query], so vectors run along the queries: the softmax needs no reduction across
/// lanes, and K and V are never transposed.
constexpr int kTileQueries = 64;
constexpr int kTileKeys = 64;
/// An odd number of cache lines, which spreads a column over all the sets of the cache.
constexpr int kTileStride = kTileQueries + 16;
constexpr int kTileSize = kTileKeys * kTileStride;
/// Head sizes are multiples of this.
constexpr int kHeadGranule = 8;
constexpr int kMaxLanes = 16;

/// Where a tile lies. Columns past the last query are computed like any other and never used.
struct TilePlace {
  Sequence sequence;
  int q_first = 0;
  int kv_first = 0;
  int num_keys = 0;
  int num_columns = 0;  ///< a multiple of the number of lanes
};

/// Dropout's generator for one head of one sequence.
struct DropoutKeys {
  fj::DropoutPattern pattern;
  std::uint32_t threshold;
  float keep_scale;
};

/// What every variant shares.
struct TileKernels {
  using Convert = void (*)(const void* source, Index source_stride, void* target,
                           Index target_stride, Index rows, Index width);

  /// c[i][j] = keep[j] * c[i][j] + alpha * (sum over k of a(i, k) * b[k][j]). A null `keep` only
  /// writes c. `columns` is a multiple of the number of lanes.
  void (*multiply)(const float* a, Index a_row_stride, Index a_depth_stride, const float* b,
                   Index b_stride, float* c, Index c_stride, Index rows, Index columns, Index depth,
                   float alpha, const float* keep);
  /// Turns scores into weights relative to each query's new `peak`, updates its `total`, and gives
  /// the factor that brings what was summed before in line.
  void (*softmax_step)(const TilePlace* place, float* scores, float* peak, float* total,
                       float* rescale);
  /// Turns scores into final weights, and the weights' gradient into the scores'.
  void (*softmax_backward)(const TilePlace* place, float* scores, float* gradient, const float* lse,
                           const float* lse_residual, const float* delta);
  /// gradient *= slope, except that 0 stays 0.
  void (*chain)(const TilePlace* place, float* gradient, const float* slope);
  /// Sets to minus infinity the scores whose `visible` is 0.
  void (*hide)(const TilePlace* place, float* scores, const std::int32_t* visible);
  void (*drop)(const TilePlace* place, float* weights, const DropoutKeys* keys);
  /// `rows` and `columns` are the source's, and multiples of kHeadGranule.
  void (*transpose)(const float* source, Index source_stride, float* target, Index target_stride,
                    Index rows, Index columns);
  /// To and from fp32, by fj::FloatType.
  std::array<Convert, 3> widen;
  std::array<Convert, 3> narrow;
};

/// A variant's expressions over one tile. Those that it does not need are null.
struct VariantKernels {
  /// Fills the tile `visible`. `any` gets one number for each lane, all 0 if nothing is visible.
  void (*mask)(const Bindings* bindings, const TilePlace* place, std::int32_t* visible,
               std::int32_t* any) = nullptr;
  void (*score)(const Bindings* bindings, const TilePlace* place, float* scores) = nullptr;
  /// As `score`, and also gives the derivative by the score. For each read of an input that needs a
  /// gradient, it fills one tile with the derivative by that element and one with its number.
  void (*derive)(const Bindings* bindings, const TilePlace* place, float* scores, float* slope,
                 float* factors, Index* elements) = nullptr;
};

struct CompileCounts {
  std::atomic<std::int64_t> compiled = 0;
  std::atomic<std::int64_t> reused = 0;
};

/// How many floats the host's widest vectors hold.
int host_lanes();

/// Both compile what the process has not compiled before.
TileKernels tile_kernels(int lanes, CompileCounts& counts);
VariantKernels variant_kernels(const Analysis& analysis, int lanes, CompileCounts& counts);

}  // namespace flashjit::detail::cpu
