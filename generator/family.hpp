#pragma once

#include <cstdint>
#include <vector>

#include "generator/config.hpp"

namespace flashjit::detail {

constexpr std::int64_t kFewRows = 16;      // in decoding, one warp can hold them all
constexpr std::int64_t kFewKeys = 176;     // one tile can hold them all
constexpr std::int64_t kShortKeys = 2048;  // up to here an item's ends weigh as much as its middle
constexpr std::int64_t kLongKeys = 8192;   // from here on they hardly count

constexpr int round_up(int value, int multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

/// All that the defaults depend on, besides head sizes and types.
struct Workload {
  std::int64_t queries, keys;  ///< in a typical sequence
  /// In decoding: the heads in a group, times the queries of the requests that no prefill kernel
  /// is for. With gathered keys, those heads alone.
  std::int64_t packed_rows;
  std::int64_t group;  ///< the query heads that share a KV head
  bool packed;
  bool banded;    ///< the band is all of the mask
  bool sparse;    ///< a query may see few keys however long the sequence is
  bool windowed;  ///< so by the band alone
  bool busy;      ///< each score costs more than its exponential, in time and in registers
  /// Dropout, or a bias by distance that may rise from tile to tile, as it does where the walk does
  /// not begin at the diagonal: the rows' maxima cannot be guessed.
  bool unsteady;
  bool capped;   ///< the score function has a tanh, which doubles the special-function unit's work
  bool gathers;  ///< it has a separable or scattered read, whose addresses take many registers
  bool trains;   ///< the backward pass gives gradients of its inputs
};

/// How well a family suits a kernel, beside the portable one.
enum class Suitability : std::uint8_t { never, at_other_shapes, at_this_shape, always };

/// One set of attention templates: what they can do, and what is fastest. config.cpp lists them.
struct Family {
  template <class Result>
  using Rule = Result (*)(const KernelSpec&, const Workload&, const PlanOptions&);

  std::vector<Setting> (*table)();
  /// Null for the portable family itself.
  Suitability (*suitability)(const KernelSpec&, const Workload&);
  Rule<bool> fuses;  ///< a backward pass that does not ask for the split form
  /// Its defaults, with the overrides. Refuses what it cannot run.
  Rule<KernelConfig> configure;
};

}  // namespace flashjit::detail
