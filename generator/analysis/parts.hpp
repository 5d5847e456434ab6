#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "generator/analysis/analysis.hpp"

/// Where the GPU's kernels compute each part of a score function, and sum each read's gradient.
namespace flashjit::detail {

/// The first four are Axis's.
enum class Place : std::uint8_t {
  uniform,
  query,
  key,
  diagonal,
  tile,       ///< `bias[head, q, kv]`: one index follows the keys, and no other reads them
  separable,  ///< `table[x[q] - x[kv]]`: each index is a term of the query plus one of the key
  scattered,  ///< `table[x[q] * x[kv]]`: each score finds its own address
};

std::string_view name_of(Place place);
/// `axes` knows the load.
Place place_of(const Expr& load, const Axes& axes);
/// Whether an index reads both the query and the key.
bool is_joint(const Expr& index);
/// The index of a tile's load that follows the keys.
int key_axis(const Expr& load);

/// What is found once for all the scores that share it.
struct ScoreParts {
  struct Part {
    Expr value;
    Place place;
  };
  std::vector<Part> parts;  ///< at most one is a tile; another counts as separable
  /// Even without them it is too long to be written out for each of a thread's scores. It then has
  /// no parts.
  bool is_bulky = false;

  [[nodiscard]] std::vector<Expr> values() const;
  [[nodiscard]] std::optional<Expr> tile() const;
};

/// `stages_tile`: the kernel has shared memory for a tile.
ScoreParts parts_of_score(const Expr& score, bool stages_tile);
/// Adds those of the derivative's `roots` to the score's own. The score keeps its bits.
ScoreParts with_parts_of(ScoreParts parts, const Expr& score, std::span<const Expr> roots);

/// The bytes of an element of the tile that the score function would stage; 0 if there is none.
int tile_element_bytes(const Expr& score);

}  // namespace flashjit::detail
