#include "runtime/cpu/walker.hpp"

#include <algorithm>
#include <array>
#include <bit>

#include "runtime/cpu/kv_cache.hpp"
#include "templates/common/block_lists.cuh"

namespace flashjit::detail::cpu {
namespace {

/// One verdict on a group of tiles can rule out all of them.
constexpr int kGroupKeys = 16 * kTileKeys;
/// The exponential magnifies a score's rounding error, which grows with the length of a running
/// sum. Where the inputs are fp32, nothing hides it, so their products are summed in runs of this
/// length.
constexpr int kPreciseDepth = 32;

Box box_of(Extent queries, Extent keys) {
  return {queries.begin, queries.end - 1, keys.begin, keys.end - 1};
}

/// Calls `body` with each cell of a grid that `keys` touches. The grid starts at the sequence's
/// first key, so the classifier meets the same spans again and sums do not depend on the task.
template <class Body>
void for_each_cell(Extent keys, int size, const Body& body) {
  if (keys.empty()) return;
  for (int begin = keys.begin / size * size; begin < keys.end; begin += size)
    body(Extent{begin, begin + size});
}

}  // namespace

TileWalker::Scratch::Scratch(const Program& program, Arena& arena)
    : k(arena.matrix(kTileKeys, program.head_dim)),
      v(arena.matrix(kTileKeys, program.value_head_dim)),
      staging(arena.matrix(kTileQueries, std::max(program.head_dim, program.value_head_dim))),
      visible(arena.take<std::int32_t>(kTileSize)) {}

void TileWalker::start(const CallSequence& sequence, int head) {
  sequence_ = sequence;
  head_ = head;
  globals_ = {sequence.batch,    head + problem_.head_offset,
              sequence.q.length, sequence.kv.length,
              sequence.q.start,  sequence.kv.start};
  if (problem_.dropout.seed != nullptr) {
    dropout_ = {{}, problem_.dropout.threshold, problem_.dropout.keep_scale};
    dropout_.pattern.seed(problem_.dropout, globals_.batch, globals_.head);
  }
  // Starting again would forget the summaries.
  if (classified_.batch != globals_.batch ||
      (program_.mask_reads_head && classified_.head != globals_.head)) {
    classified_ = globals_;
    classifier_.start(bindings_, classified_);
  }
}

Extent TileWalker::banded_queries() const {
  return {classifier_.band().q_min, classifier_.band().q_max + 1};
}

Extent TileWalker::banded_keys(Extent queries, Extent keys) const {
  const BandLimits& band = classifier_.band();
  queries = queries.within(banded_queries());
  if (queries.empty()) return {};
  return keys.within({band.kv_min, band.kv_max + 1})
      .within({queries.begin + band.diagonal_min, queries.end + band.diagonal_max});
}

RowIndex TileWalker::query_row(int position) const {
  return {sequence_.entry, position + sequence_.q.row_offset, head_};
}

int TileWalker::columns_for(Extent queries) const {
  return static_cast<int>(round_up(queries.size(), std::max(program_.lanes, kHeadGranule)));
}

void TileWalker::walk(Extent queries, Extent keys, TileVisitor& visitor) {
  keys = banded_keys(queries, keys);
  if (problem_.lists.q_block != 0) return walk_lists(queries, keys, visitor);
  const bool by_groups = program_.skipping == Skipping::summaries && keys.size() > kGroupKeys;
  for_each_cell(keys, kGroupKeys, [&](Extent group) {
    const Box box = box_of(queries, group.within(sequence_.kv.held));
    if (by_groups && classifier_.classify(box) == Verdict::empty) return;
    for_each_cell(keys.within(group), kTileKeys, [&](Extent cell) {
      walk_key_tile(queries, keys.within(cell), cell.within(sequence_.kv.held), visitor);
    });
  });
}

void TileWalker::walk_lists(Extent queries, Extent keys, TileVisitor& visitor) {
  const fj::BlockLists& lists = problem_.lists;
  const int offset = sequence_.q.row_offset;
  for (int number = 0; number < queries.num_pieces(kTileQueries); ++number) {
    const Extent tile = queries.piece(number, kTileQueries);
    if (lists.q_block == 1) {
      walk_own_lists(number, tile, keys, visitor);
      continue;
    }
    for_each_cell(tile.shifted(offset), lists.q_block, [&](Extent rows) {
      const fj::ListRow list =
          fj::list_row(problem_, sequence_.entry, fj::group_of(problem_, head_),
                       rows.begin / lists.q_block, [](fj::Fault) {});
      const Extent listing = tile.within(rows.shifted(-offset));
      const auto listers = [bits = ~ListedKeys::Listers{} >>
                                   (64 - listing.size()) << (listing.begin - tile.begin)](int) {
        return bits;
      };
      for (int place = 0; place < list.size; ++place) {
        const auto [block, is_full] = list[place];
        if (block < 0) continue;
        const Extent listed = Extent{0, lists.kv_block}.shifted(block * lists.kv_block);
        for_each_cell(banded_keys(listing, keys.within(listed)), kTileKeys,
                      [&, is_full = is_full](Extent cell) {
                        visit_listed({number,
                                      tile,
                                      banded_keys(listing, keys.within(cell)),
                                      {},
                                      false,
                                      scratch_.k,
                                      scratch_.v},
                                     listers, is_full, visitor);
                      });
      }
    });
  }
}

void TileWalker::walk_own_lists(int number, Extent queries, Extent keys, TileVisitor& visitor) {
  const int size = problem_.lists.kv_block;
  const int blocks = Extent{0, sequence_.kv.length}.num_pieces(size);
  for (int query = queries.begin; query < queries.end; ++query) {
    const fj::ListRow list = fj::list_row(problem_, sequence_.entry, fj::group_of(problem_, head_),
                                          query + sequence_.q.row_offset, [](fj::Fault) {});
    const Extent seen = banded_keys({query, query + 1}, keys);
    for (int place = 0; place < list.size; ++place) {
      const int block = list[place].number;
      if (block < 0 || block >= blocks) continue;  // a request that is padding may list anything
      listed_.add(query - queries.begin, seen.within(Extent{0, size}.shifted(block * size)));
    }
  }
  listed_.drain([&](Extent some, const ListedKeys::Listers* listers) {
    visit_listed(
        {number, queries, some, {}, false, scratch_.k, scratch_.v},
        [&](int key) { return listers[key]; }, false, visitor);
  });
}

template <class Listers>
void TileWalker::visit_listed(Tile tile, const Listers& listers, bool is_full,
                              TileVisitor& visitor) {
  const Verdict verdict = is_full ? Verdict::full : classify(tile.queries, tile.keys, tile.keys);
  tile.place = {globals_, tile.queries.begin, tile.keys.begin, tile.keys.size(),
                columns_for(tile.queries)};
  tile.partial = verdict == Verdict::partial;
  if (verdict == Verdict::empty || (tile.partial && !evaluate_mask(tile.place))) return;
  fetch(tile.keys);
  bool is_whole = true;
  for (int key = 0; key < tile.keys.size(); ++key)
    is_whole &= std::popcount(listers(key)) == tile.queries.size();
  for (int key = 0; !is_whole && key < tile.keys.size(); ++key) {
    const ListedKeys::Listers bits = listers(key);
    std::int32_t* const visible = scratch_.visible + Index{key} * kTileStride;
    for (int i = 0; i < tile.place.num_columns; ++i) {
      visible[i] = (bits >> i & 1) != 0 && (!tile.partial || visible[i] != 0) ? 1 : 0;
    }
    if (bits != 0) continue;
    // A key that nobody lists may hold anything.
    std::fill_n(tile.k[key], program_.head_dim, 0.0F);
    std::fill_n(tile.v[key], program_.value_head_dim, 0.0F);
  }
  tile.partial |= !is_whole;
  visitor.visit(tile);
}

Verdict TileWalker::classify(Extent queries, Extent keys, Extent whole_tile) {
  if (program_.skipping == Skipping::summaries)
    return classifier_.classify(box_of(queries, whole_tile));
  const Verdict verdict = classifier_.band().classify(box_of(queries, keys));
  return verdict == Verdict::full && program_.skipping == Skipping::dense ? Verdict::partial
                                                                          : verdict;
}

bool TileWalker::evaluate_mask(const TilePlace& place) {
  std::array<std::int32_t, kMaxLanes> any{};
  program_.variant.mask(&bindings_, &place, scratch_.visible, any.data());
  return any != decltype(any){};
}

void TileWalker::fetch(Extent keys) const {
  const RowAccess& access = program_.access;
  const Extent rows = keys.shifted(sequence_.kv.row_offset);
  const auto read = [&](const fj::Rows& tensor, Index column_stride, int width, Matrix target) {
    const RowIndex first{sequence_.entry, rows.begin, kv_head()};
    if (layout_.cache != nullptr) {
      read_cached(access, *layout_.cache, tensor, sequence_.batch, rows, kv_head(), width, target);
    } else if (column_stride != 1) {
      access.read_columns(tensor, column_stride, first, rows.size(), width, target);
    } else {
      access.read(tensor, first, rows.size(), width, target);
    }
  };
  read(k_, 1, program_.head_dim, scratch_.k);
  read(v_, layout_.v_column_stride, program_.value_head_dim, scratch_.v);
}

void TileWalker::walk_key_tile(Extent queries, Extent keys, Extent whole_tile,
                               TileVisitor& visitor) {
  bool fetched = false;
  for (int number = 0; number < queries.num_pieces(kTileQueries); ++number) {
    const Extent own_queries = queries.piece(number, kTileQueries);
    const Extent own_keys = banded_keys(own_queries, keys);
    if (own_keys.empty()) continue;
    const Verdict verdict = classify(own_queries, own_keys, whole_tile);
    const bool partial = verdict == Verdict::partial;
    const TilePlace place{globals_, own_queries.begin, own_keys.begin, own_keys.size(),
                          columns_for(own_queries)};
    if (verdict == Verdict::empty || (partial && !evaluate_mask(place))) continue;
    if (!fetched) fetch(keys);
    fetched = true;
    const int skipped = own_keys.begin - keys.begin;
    visitor.visit({number, own_queries, own_keys, place, partial, scratch_.k.below(skipped),
                   scratch_.v.below(skipped)});
  }
}

void TileWalker::read_queries(const fj::Rows& tensor, Extent queries, int width, Matrix rows,
                              float* columns) const {
  const Extent real = queries.within(banded_queries());
  const int count = columns_for(queries);
  if (real.size() < count) std::fill_n(rows.data, count * rows.stride, 0.0F);
  program_.access.read(tensor, query_row(real.begin), real.size(), width,
                       rows.below(real.begin - queries.begin));
  program_.tile.transpose(rows.data, rows.stride, columns, kTileStride, count, width);
}

Matrix TileWalker::to_rows(const float* columns, Extent queries, int width) const {
  const Matrix rows = scratch_.staging;
  program_.tile.transpose(columns, kTileStride, rows.data, rows.stride, width,
                          columns_for(queries));
  return rows;
}

void TileWalker::product(const Tile& tile, Matrix rows, const float* columns, int width,
                         float alpha, float* scores) const {
  const int depth = k_.type == fj::FloatType::fp32 ? kPreciseDepth : width;
  for (int first = 0; first < width; first += depth) {
    program_.tile.multiply(rows.data + first, rows.stride, 1, columns + Index{first} * kTileStride,
                           kTileStride, scores, kTileStride, tile.place.num_keys,
                           tile.place.num_columns, std::min(depth, width - first), alpha,
                           first > 0 ? kKeepAll.data() : nullptr);
  }
}

void TileWalker::accumulate(const Tile& tile, Matrix rows, const float* weights, int width,
                            float alpha, const float* keep, float* columns) const {
  program_.tile.multiply(rows.data, 1, rows.stride, weights, kTileStride, columns, kTileStride,
                         width, tile.place.num_columns, tile.place.num_keys, alpha, keep);
}

void TileWalker::mask(const Tile& tile, float* scores) const {
  if (tile.partial) program_.tile.hide(&tile.place, scores, scratch_.visible);
}

void TileWalker::drop(const Tile& tile, float* weights) const {
  if (problem_.dropout.seed != nullptr) program_.tile.drop(&tile.place, weights, &dropout_);
}

}  // namespace flashjit::detail::cpu
