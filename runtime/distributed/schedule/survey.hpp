#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "flashjit/distributed_schedule.hpp"
#include "runtime/distributed/schedule/visibility.hpp"

namespace flashjit::distributed::detail {

/// A contiguous copy of a tensor that a survey has read.
struct Contents {
  std::string input;  ///< its name; empty for cu_seqlens
  std::vector<int> sizes;
  int element_bytes;
  std::vector<std::byte> bytes;

  [[nodiscard]] std::string label() const {
    return input.empty() ? "cu_seqlens" : "the mask's input '" + input + "'";
  }
};

/// What each run of queries sees of the keys, given the values in the options.
struct Survey {
  struct Row {
    std::vector<Extent> keys;  ///< rising; they hold all that any batch entry and head sees
    double pairs = 0;          ///< that the kernels visit, on average over those
    double density = 1;        ///< `pairs` over those of `keys` inside the band
  };

  int cell;                       ///< the queries in a row, a power of two
  std::vector<Row> rows;          ///< from token 0 on
  std::vector<int> boundaries{};  ///< cu_seqlens, if they are known
  /// It holds only for calls with these contents,
  std::vector<Contents> contents{};
  bool reads_indices = false;  ///< and with this, only for those without a batch or head offset
};

/// `band` is from visibility_of. Parts of the mask that lack a value count as true.
Survey survey_of(const Variant& variant, const Shape& shape, int ranks, const Options& options,
                 Visibility band);

}  // namespace flashjit::distributed::detail
