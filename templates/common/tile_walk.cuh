// Describes the tiles that its source gives a work item as steps. A whole warp calls each function.
// Each family of kernels drives it in its own way.
#pragma once

#include "common/documents.cuh"
#include "common/tile_counter.cuh"
#include "common/tile_source.cuh"

namespace fj {

// The scheduling warp calls, after its last item. Decoding's join reads the notes before it waits.
FJ_DEVICE void end_walk() {
  if (Config::kDecode) {
    fence_release();
    sync_warp();
  }
  let_next_kernel_start();
}

// Decoding reads its lengths and then its page table before it can load a key. One warp of each
// block starts their way to L2, first of all.
FJ_DEVICE void prefetch_indices(const Walk& walk) {
  if (!Config::kDecode) return;
  const auto prefetch = [](const int* numbers, i64 count, int line) {
    constexpr int kInLine = 32;
    if (numbers != nullptr && line * kInLine < count) prefetch_line(numbers + line * kInLine);
  };
  const CacheIndex& cache = walk.cache;
  const int requests = walk.problem.batch;
  prefetch(cache.lengths, requests, lane_index());
  prefetch(walk.problem.q.cu_seqlens, requests + 1, lane_index());
  prefetch(cache.page_table, requests * cache.page_table_stride,
           block_index() * kWarpThreads + lane_index());
}

// The first Config::kSurveyWarps call, once they may read global memory. The first of them
// schedules.
FJ_DEVICE void survey_batch(const Walk& walk, const Bindings& bindings, auto& draft) {
  if constexpr (Config::kDecode) Division(walk, bindings, draft.split.division).survey();
}

class TileWalk : protected TileSource {
 protected:
  FJ_DEVICE TileWalk(const Walk& walk, const Bindings& bindings, Draft& draft)
      : TileSource(walk, bindings, draft) {}

  template <class Change>
  FJ_DEVICE static void edit(Change change) {
    sync_warp();
    if (lane_index() == 0) change();
    sync_warp();
  }

  // Before the rest. It must follow survey_batch().
  FJ_DEVICE void begin_walk() {
    if (Config::kDrawsHeads) edit([&] { item_.heads_left = 0; });
    if (Variant::kFollowsDocuments) edit([&] { item_.document = {}; });
    in_decoding([&](auto& split) { Division(walk_, bindings_, split.division).begin(); });
  }
  FJ_DEVICE const int& num_work_indices() const {
    const int* count = Config::kGathersRows ? &walk_.sorted.totals->items : &walk_.order.num_items;
    in_decoding([&](auto& split) { count = &split.division.num_indices; });
    return *count;
  }
  // A work index may stand for several items. `begin_item` then ignores its argument.
  FJ_DEVICE bool work_index_goes_on() const {
    bool goes_on = has_heads_left() || item_.document.goes_on;
    in_decoding([&](auto& split) { goes_on = split.division.run_goes_on(); });
    return goes_on;
  }

  // False for an unused slot.
  FJ_DEVICE bool begin_item(int work_index) {
    if constexpr (Config::kDecode) return begin_piece(work_index, item_.split);
    if constexpr (Config::kGathersRows) return begin_entries_of_bin(work_index);
    const WorkOrder& order = walk_.order;
    if (has_heads_left()) {
      edit([&] {
        --item_.heads_left;
        const int heads = Config::kStacksHeads ? order.heads_per_item : 1;
        draft_.head += heads;
        draft_.kv_head = order.runs_per_kv_head.quotient(draft_.head >> lowest_bit(heads));
      });
      return true;
    }
    if (item_.document.goes_on) work_index = item_.document.work_index;
    Item item = Item::at(order, work_index);
    if (Config::kPassesDs) item.batch_head += order.first_batch_head;
    if (Config::kDrawsHeads) item.batch_head *= order.heads_per_draw;
    const int entry = order.runs_per_entry.quotient(item.batch_head);
    const auto [index, slot] = Config::kPacked ? find_packed(item) : PackedSlot{entry, item.slot};
    Sequence sequence = Sequence::at(walk_, index);
    const Segment& side = row_side(sequence);
    const int tile = enter_document(sequence, slot - side.slot, work_index, item_.document);
    if (tile < 0 || side.rows_before(tile_rows(), tile) >= side.rows) return false;

    const u32 run =
        Config::kPacked ? item.batch_head : order.runs_per_entry.remainder(item.batch_head);
    const int part = Config::kKeysOuter ? order.runs_per_kv_head.remainder(run) : 0;
    edit([&] {
      set_item(sequence, tile, run);
      if (Config::kDrawsHeads) item_.heads_left = order.heads_per_draw - 1;
      draft_.out_entry = draft_.batch_entry + part * (Config::kPacked ? 1 : walk_.problem.batch);
    });
    return true;
  }

  FJ_DEVICE bool has_columns() const { return !item_.sequence.is_padding(walk_.problem); }

  // The heads whose columns the item walks. Its rows are loaded once for them all.
  FJ_DEVICE Interval begin_heads() {
    // In decoding the heads are rows of one tile, and the mask is the same for them all.
    const int first_head = draft_.head;
    const int end_head = first_head + (Config::kKeysOuter ? walk_.order.heads_per_item : 1);
    int last_row = -1;
    FJ_NO_UNROLL
    for (int head = first_head; head < end_head; ++head) {
      last_row = greatest(last_row, limits_of(head).rows.max);
    }
    edit(
        [&] { draft_.rows.loaded = clamped(last_row + 1 - draft_.rows.position, 0, tile_rows()); });
    return {first_head, end_head - 1};
  }

  // The source's entries for this head of the item.
  FJ_DEVICE Interval begin_columns(int head) {
    edit([&] { begin_head(head); });
    Interval own = entries();
    in_decoding([&](auto& split) { own = split.share.of(own); });
    return own;
  }

  // This and the next are for a single lane. `step` is a copy of the draft.
  FJ_DEVICE void place(Step& step, int entry, u32 flags) const {
    const int tile = tile_at(entry);
    const Segment& side = column_side();
    const int skipped = side.rows_before(kTileColumns, tile);
    const int position = side.position + skipped;
    const int loaded = least(draft_.limits.columns.max + 1 - position, width_of(tile));
    step.flags = flags;
    step.columns = {side.row + skipped, position, loaded};
    step.column_slot = side.slot + tile;
    if (Config::kAlignsQueries) step.limits.columns.max = position + loaded - 1;
    describe(step, entry);
  }

  FJ_DEVICE static void make_blank(Step& step, u32 flags) {
    step.flags = flags | Step::kFirst | Step::kCutByBand;
    step.rows.loaded = 0;
    step.columns = {};
    step.limits.rows = {0, -1};
    if (!Config::kGathersQueries) step.scale = step.value_scale = 1;
  }

 private:
  template <class Visit>
  FJ_DEVICE void in_decoding(Visit visit) const {
    if constexpr (Config::kDecode) visit(item_.split);
  }

  FJ_DEVICE bool has_heads_left() const { return Config::kDrawsHeads && item_.heads_left > 0; }

  // Each document has tiles of its own, and a slot stands for all that start within its rows. So
  // the host need not know the documents. Cuts the sequence to the next such tile's document, and
  // gives its number there.
  FJ_DEVICE int enter_document(Sequence& sequence, int slot, int work_index,
                               Draft::Document& state) const {
    const Documents documents(walk_, sequence.index);
    const bool is_known = documents.plane() == state.plane;
    const bool is_followed = is_known ? state.is_followed : documents.are_followed();
    // The previous item's, as the search for a long document's ends is long too.
    Interval rows{row_side().row, is_known ? row_side().row + row_side().rows - 1 : -1};
    int row = state.goes_on ? rows.max + 1 : slot * kTileRows;
    edit([&] { state = {documents.plane(), work_index, is_followed}; });
    if (!is_followed) return slot;

    const int end = least((slot + 1) * kTileRows, sequence.kv.rows);
    const auto next_tile = [&] { return int(u32(row - rows.min + kTileRows - 1) / kTileRows); };
    FJ_NO_UNROLL
    for (;; row = rows.max + 1) {
      if (!rows.contains(row)) rows = documents.around(row);
      if (next_tile() * kTileRows < rows.size() || rows.max + 1 >= end) break;
    }
    sequence.q.cut_to(rows);
    sequence.kv.cut_to(rows);
    edit([&] {
      state.goes_on = rows.max + 1 < end;
      item_.sequence = sequence;  // even if the slot is unused
    });
    return next_tile();
  }
  FJ_DEVICE static int enter_document(Sequence&, int slot, int, Draft::NoDocument) { return slot; }

  FJ_DEVICE bool begin_piece(int work_index, auto& split) {
    Piece piece;
    if (!Division(walk_, bindings_, split.division).next(work_index, piece)) return false;
    const Sequence sequence = Sequence::at(walk_, piece.request);
    edit([&] {
      set_item(sequence, piece.tile, piece.head_run);
      split.share = piece.share;
      draft_.part = piece.part_row >= 0 ? 1 : 0;
      const int own_row = draft_.rows.row * walk_.order.heads_per_item + draft_.head;
      draft_.out_entry = piece.part_row >= 0 ? piece.part_row - own_row : draft_.batch_entry;
    });
    return true;
  }

  FJ_DEVICE bool begin_entries_of_bin(int work_index) {
    const Problem& problem = walk_.problem;
    const SortedLists::Item item = walk_.sorted.items[work_index];
    const ListPlane plane(walk_, walk_.order.kv_slots.quotient(item.bin));
    const int slot = walk_.order.kv_slots.remainder(item.bin);
    const Sequence sequence = Sequence::at(
        walk_, Config::kPacked ? sequence_of_slot(problem.kv, kTileColumns, slot, problem.batch)
                               : plane.batch_entry);
    const int block = slot - sequence.kv.slot;
    if (u32(block) >= u32(blocks_in(sequence.kv.rows))) return false;  // cu_seqlens is wrong
    edit([&] {
      set_item(sequence, 0, plane.head_run);
      draft_.row_tile = item.first;
      draft_.stored_rows = item.size;
      draft_.column_slot = block;
    });
    return true;
  }

  FJ_DEVICE void set_item(const Sequence& sequence, int tile, u32 head_run) {
    const Segment& side = row_side(sequence);
    const int skipped = side.rows_before(tile_rows(), tile);
    item_.sequence = sequence;
    draft_.batch_entry = sequence.batch_entry();
    draft_.head = head_run * walk_.order.heads_per_item;
    draft_.kv_head = walk_.order.runs_per_kv_head.quotient(head_run);
    draft_.rows = {side.row + skipped, side.position + skipped, 0};
    draft_.stored_rows = least(side.rows, side.rows_before(tile_rows(), tile + 1)) - skipped;
    draft_.row_tile = tile;
  }

  FJ_DEVICE PackedSlot find_packed(const Item& item) const {
    const Problem& problem = walk_.problem;
    const WorkOrder& order = walk_.order;
    const Side& side = Config::kKeysOuter ? problem.kv : problem.q;
    if (Config::kKeysOuter && order.sorts_sequences &&
        item.batch_head >= order.num_batch_heads - order.last_swizzle_size.value()) {
      return longest_first(side, tile_rows(), item.slot, problem.batch);
    }
    return {sequence_of_slot(side, tile_rows(), item.slot, problem.batch), item.slot};
  }

  FJ_DEVICE Limits limits_of(int head) const {
    const Sequence& sequence = item_.sequence;
    const Band band = Variant::band(sequence.context(walk_.problem, bindings_, head));
    const Interval q = band.q & sequence.q.positions();
    const Interval kv = band.kv & sequence.kv.positions();
    if (Config::kKeysOuter) return {kv, q, {-band.diagonal.max, -band.diagonal.min}};
    return {q, kv, band.diagonal};
  }

  FJ_DEVICE void begin_head(int head) {
    const Context at = item_.sequence.context(walk_.problem, bindings_, head);
    draft_.head = head;
    draft_.limits = limits_of(head);
    draft_.global_batch = at.batch;
    draft_.global_head = at.head;
    draft_.q_len = at.q_len;
    draft_.kv_len = at.kv_len;
    draft_.q_start = at.q_start;
    draft_.kv_start = at.kv_start;
    const bool is_unpaged = Config::kDecode && walk_.cache.page_table == nullptr;
    if (Config::kStacksHeads || (is_unpaged && !Config::kGathersKeys)) drop_unseen_keys();
    begin_entries();
    if (Config::kDropout) draft_.dropout.seed(walk_.problem.dropout, at.batch, at.head);
    if (Config::kDescaled) {
      const Descales& descales = walk_.descales;
      draft_.scale = walk_.problem.scale * descale(descales.q) * descale(descales.k);
      draft_.value_scale = descale(descales.v);
    }
  }

  // The tiles then start at the window's edge, and nothing before it is read.
  FJ_DEVICE void drop_unseen_keys() {
    Segment& keys = item_.sequence.kv;
    const int first = draft_.limits.seen_by_any(row_positions(draft_.row_tile)).min;
    const int unseen = clamped(first - keys.position, 0, keys.rows);
    keys.row += unseen;
    keys.position += unseen;
    keys.rows -= unseen;
  }

  FJ_DEVICE float descale(const Descale& factors) const {
    if (factors.data == nullptr) return 1;
    return factors
        .data[item_.sequence.index * factors.batch_stride + draft_.kv_head * factors.head_stride];
  }
};

}  // namespace fj
