#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "flashjit/explain.hpp"
#include "flashjit/plan.hpp"

/// What a GPU would do for one call. None of it needs a GPU.
namespace flashjit {

/// What decides a call's tiles, beside its shape. The tensors lie in host memory.
struct ExplainedCall {
  std::string arch = "sm_90a";
  Tensor cu_seqlens_q{};  ///< with `thd`; without them, all rows are one sequence
  Tensor cu_seqlens_k{};
  std::vector<InputBinding> inputs{};  ///< those of the mask
  std::vector<ScalarBinding> scalars{};
  BlockLists blocks{};
  bool prepared_mask = false;
  std::optional<std::int64_t> cached_keys{};  ///< in decoding, the first request's
};

/// Tiles at the ends are cut to the lengths, and one that is listed twice counts twice.
struct TileWork {
  std::int64_t computed = 0;
  std::int64_t needed = 0;  ///< those that hold a visible pair
  std::int64_t computed_pairs = 0;
  std::int64_t visible_pairs = 0;
};

/// Head 0 of sequence 0, in the first kernel's tiles, or in larger ones if those are over 2^22.
struct TileExplanation {
  std::int64_t tile_queries = 0;
  std::int64_t tile_keys = 0;
  bool has_table = false;  ///< the call skips by a table of the mask, and not by bounds
  std::int64_t empty = 0, partial = 0, full = 0;
  std::vector<std::string> unbound;  ///< as in TileGrid, and `indices` if the lists are missing
  std::optional<TileWork> work;
  std::string uncounted;             ///< why there is no `work`. Bounds then give the verdicts.
  std::int64_t picture_step = 1;     ///< the side of the square of tiles that a character shows
  std::vector<std::string> picture;  ///< `.` is empty, `#` full, and `+` anything else
};

/// One read of an input by the score function.
struct ReadExplanation {
  std::string read;
  /// `uniform`, `query`, `key`, `diagonal`, `tile`, `separable` or `scattered`
  std::string place;
  /// By kernel, why it is loaded anew for each score there. Empty if all take the fast way.
  std::map<std::string, std::string> slow{};
  std::string gradient{};  ///< how it is summed; empty if none is asked for
};

struct KernelExplanation {
  std::string name;
  std::map<std::string, int> config;
  int threads = 0;
  int shared_bytes = 0;
  std::string not_compiled{};  ///< the reason, if the next two are unknown
  int registers = 0;
  int spill_bytes = 0;
};

struct FLASHJIT_API Explanation {
  Variant variant;
  MaskExplanation mask;
  std::string derivative;  ///< of the score function, or `none: ` and the reason
  TileExplanation tiles;
  std::vector<KernelExplanation> kernels;
  std::vector<ReadExplanation> reads{};
  /// The score is minus infinity where this is false, and the kernels can skip tiles by it. Empty
  /// if they cannot. `tiles` does not count those.
  std::string finite_scores{};

  /// As `flashjit explain` prints it.
  [[nodiscard]] std::string str() const;
  [[nodiscard]] std::string to_json() const;
};

/// Of the kernels that `emit` gives, which it compiles if there is an NVRTC. `shape` is the call's.
FLASHJIT_API Explanation explain(const Variant& variant, const Shape& shape,
                                 const PlanOptions& options = {}, const ExplainedCall& call = {});

}  // namespace flashjit
