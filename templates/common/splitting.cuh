// How decoding shares requests' keys among blocks; see division.cuh. The host includes this file
// too.
#pragma once

#include "common/cache_index.cuh"
#include "common/divisor.cuh"
#include "common/interval.cuh"

namespace fj {

// What a split leaves for the kernel that joins them. Its result has a row for each head of each
// query, and lies among the rows of all splits.
struct alignas(16) SplitNote {
  int splits;  // of the item; below 2, there is nothing to join
  int split;
  int first_part, part_stride, first_shift;
  int batch, row, head, queries;  // of the item

  [[nodiscard]] constexpr int part_row(int of_split) const {
    return first_part + (of_split == 0 ? first_shift : of_split * part_stride);
  }
};

// What the join learns of the whole.
struct SplitOutline {
  int num_notes;
  int has_empty;  // requests that have queries but no keys
};

struct Splitting {
  Interval queries;      // the kernel takes the requests that have so many
  Divisor tile_queries;  // an item has a row for each of its heads of so many queries
  // In an even batch: each request's tiles of queries and pieces, each item's splits, and the
  // waves.
  int even_tiles;
  Divisor even_pieces, even_splits;
  int even_waves;
  bool has_line;
  Divisor lanes;  // the blocks that take a run together, an item each
  Divisor runs;
  int item_cost;               // of starting and ending one, in tiles of keys
  int least_run, least_split;  // likewise
  int item_rows;
  // Without the line a request has `splits`. With `more_splits` it has as many as its own keys
  // call for, up to splits + more_splits / its queries.
  int splits, more_splits;
  SplitNote* notes;  // null if nothing is split
  SplitOutline* outline;
  int max_notes;

  [[nodiscard]] constexpr int splits_of(int num_queries, int keys) const {
    constexpr int kMostQueries = 256;  // more fill the card with their tiles
    if (more_splits == 0) return splits;
    if (num_queries > kMostQueries) return 1;
    // The root of the number of tiles: neither the splits' lengths nor their count get large.
    int root = 0;
    for (int bit = 32; bit > 0; bit /= 2)
      root += (root + bit) * (root + bit) <= keys / 128 ? bit : 0;
    return clamped(root, 1, splits + more_splits / num_queries);
  }
};

// A note's blocks join that split's share of the item's result.
constexpr int kSplitsPerLane = 4;
struct JoinCall {
  const SplitNote* notes;
  const SplitOutline* outline;
  Divisor blocks_per_note;
  Divisor heads, quads;  // of an item, and the fours of columns in a row
  const float* parts;
  LseRows parts_lse;
  Rows out;
  LseRows lse;
  PerHead sinks;
  // For the results of the requests that have no keys, and `left_queries`.
  Interval left_queries;
  Side queries;
  int requests, all_heads;
  CacheIndex cache;
};

}  // namespace fj
