// What a variant's generated functions return.
#pragma once

#include "common/arithmetic.cuh"

namespace fj {

// The part of a mask that is known in closed form. The diagonal is kv - q.
struct Band {
  Interval q;
  Interval kv;
  Interval diagonal;
};

// About the rest of the mask, on a box of positions.
struct Verdict {
  bool maybe_visible;
  bool all_visible;
};

// What a read of the score function varies with, which decides how its gradient is summed.
enum class Place { uniform, query, key, diagonal, tile, separable, scattered };

struct Indices {
  i64 at[kMaxInputRank];
};

// The score function at one place, and its derivatives by the score and by each of its loads.
template <int Loads>
struct Differential {
  float value;
  float by_score;
  float by_loads[Loads > 0 ? Loads : 1];
};

}  // namespace fj
