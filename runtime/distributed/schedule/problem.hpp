#pragma once

#include <cstdint>

#include "runtime/distributed/schedule/token_map.hpp"
#include "runtime/distributed/schedule/visibility.hpp"

namespace flashjit::distributed::detail {

/// The two sides of attention: q and its results, or k, v and theirs.
enum class Side : std::uint8_t { queries, keys };

/// The sizes of the whole problem.
struct Dimensions {
  int batch = 1;  ///< of the tensors: 1 for packed sequences
  int heads = 1;
  int kv_heads = 1;
  int seq_q = 0;
  int seq_k = 0;
  int head_dim = 0;
  int value_head_dim = 0;
  int element_bytes = 2;
  int multiprocessors = 124;    ///< of each rank
  bool values_in_keys = false;  ///< V and dV then do not travel

  [[nodiscard]] int group() const { return heads / kv_heads; }
  [[nodiscard]] int heads_on(Side side) const { return side == Side::queries ? heads : kv_heads; }
  /// The queries or the keys that a block reads.
  [[nodiscard]] Region region_of(const Block& block, Side side) const {
    if (side == Side::queries) return {block.q, block.heads};
    return {block.kv, {block.heads.begin / group(), (block.heads.end - 1) / group() + 1}};
  }
};

/// All that a schedule is a function of.
struct Problem {
  [[nodiscard]] const TokenMap& on(Side side) const {
    return side == Side::queries ? queries : keys;
  }
  [[nodiscard]] Sharding sharding() const { return {queries.tokens(), schedule}; }

  Schedule schedule;
  int ranks;
  Dimensions dimensions;
  Visibility visibility;
  TokenMap queries;
  TokenMap keys;
  int team = 1;  ///< Options::ulysses_degree
};

/// The problem under the schedule that the options name, or else under the one that is predicted
/// to be fastest over the passes asked for. Refuses what no schedule can take.
Problem distribute(const Variant& variant, const Shape& shape, int ranks, const Options& options);

}  // namespace flashjit::distributed::detail
