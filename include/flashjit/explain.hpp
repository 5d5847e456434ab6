#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "flashjit/arguments.hpp"
#include "flashjit/variant.hpp"

/// What the analysis derives from a variant. None of it needs a GPU or compiles anything.
namespace flashjit {

enum class Verdict : std::uint8_t {
  empty,    ///< no pair is visible: the tile is skipped
  partial,  ///< the mask is evaluated for each pair
  full,     ///< every pair is visible: the tile needs no masking
};

/// The mask is the conjunction of `band` and `residual`.
struct MaskExplanation {
  /// The limits known in closed form, one for each side that has one: `kv - q <= 0`.
  std::vector<std::string> band;
  /// The rest of the mask, which is tested tile by tile; `true` if the band says it all.
  std::string residual;
  /// What is reduced to its least and greatest value on each tile before attention starts.
  std::vector<std::string> summaries;
};

FLASHJIT_API MaskExplanation explain_mask(const Variant& variant);

/// The derivative of the score function by `score`, as text. Throws InvalidArgument where planning
/// a backward pass would.
FLASHJIT_API std::string explain_derivative(const Variant& variant);

/// One head of one sequence, cut into tiles.
struct TileQuery {
  std::int64_t seq_q = 0;
  std::int64_t seq_k = 0;
  std::int64_t tile_q = 128;
  std::int64_t tile_k = 128;
  std::int64_t batch = 0;  ///< the index, as is `head`
  std::int64_t head = 0;
  std::vector<InputBinding> inputs{};  ///< in host memory
  std::vector<ScalarBinding> scalars{};
};

struct TileGrid {
  std::int64_t rows = 0;          ///< tiles of queries
  std::int64_t columns = 0;       ///< tiles of keys
  std::vector<Verdict> verdicts;  ///< row by row
  /// The inputs and scalars of the mask that have no value. If there are any, the verdicts are
  /// those that hold without reading an input, so a real call may skip more.
  std::vector<std::string> unbound;

  [[nodiscard]] Verdict at(std::int64_t row, std::int64_t column) const {
    return verdicts.at(static_cast<std::size_t>(row * columns + column));
  }
};

/// Tiles at the ends are cut to the lengths. The grid may have up to 2^26 tiles.
FLASHJIT_API TileGrid classify_tiles(const Variant& variant, const TileQuery& query);

}  // namespace flashjit
