// What `explain` says of a GPU's tiles, against the keys that the kernels read.
#include <algorithm>
#include <cmath>

#include "flashjit/explanation.hpp"
#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

/// Zero times NaN is NaN, so a NaN value reaches the output just if its tile is computed.
TileExplanation check_tiles(Problem& p) {
  const ForwardArguments host = p.forward_arguments(Side::host);
  const Description& d = p.description;
  const TileExplanation tiles = explain(p.variant, {1, 1, 1, d.seq_q, d.seq_k}, p.options(),
                                        {.arch = gpu_architecture(),
                                         .inputs = host.inputs,
                                         .blocks = host.blocks,
                                         .prepared_mask = p.prepared_mask.key != 0})
                                    .tiles;
  REQUIRE(tiles.picture.size() == 1);
  std::string read;
  for (std::int64_t key = 0; key < d.seq_k; key += tiles.tile_keys) {
    p.v.slice(1, key, 1).poison();
    p.forward();
    read += std::isnan(p.out.values()[0]) ? '+' : '.';
    p.v.slice(1, key, 1).fill(0);
  }
  std::string drawn = tiles.picture[0];
  std::ranges::replace(drawn, '#', '+');
  CHECK(drawn == read);
  return tiles;
}

}  // namespace

TEST_CASE("explain: the tiles that it draws are those that are read" *
          doctest::test_suite("small")) {
  if (!on_gpu()) return;
  // Cheap, so that a small call makes no table, and too much for bounds.
  Problem p(Variant().head_dim(64).mask("((kv + (q & 1)) & 386) == 128"),
            {.seq_q = 64, .seq_k = 1100, .backward = false});
  const TileExplanation by_bounds = check_tiles(p);
  p.prepare_mask();
  const TileExplanation by_table = check_tiles(p);
  CHECK(by_table.has_table);
  CHECK(by_table.work.value().needed == by_bounds.work.value().needed);
  CHECK(by_table.work.value().computed < by_bounds.work.value().computed);
}

}  // namespace flashjit::test
