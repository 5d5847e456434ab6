// Describes the tiles that its source gives a work item as steps. A whole warp calls each function.
// Each family of kernels drives it in its own way.
#pragma once

#include "common/tile_counter.cuh"
#include "common/tile_source.cuh"

namespace fj {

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

  // False for an unused slot.
  FJ_DEVICE bool begin_item(int work_index) {
    const Problem& problem = walk_.problem;
    const WorkOrder& order = walk_.order;
    const Item item = Item::at(order, work_index);
    const int entry = order.runs_per_entry.quotient(item.batch_head);
    const auto [index, slot] = Config::kPacked ? find_packed(item) : PackedSlot{entry, item.slot};
    const Sequence sequence = Sequence::at(walk_, index);
    const Segment& side = row_side(sequence);
    const int tile = slot - side.slot;
    const int skipped = side.rows_before(tile_rows(), tile);
    if (tile < 0 || skipped >= side.rows) return false;

    const u32 run =
        Config::kPacked ? item.batch_head : order.runs_per_entry.remainder(item.batch_head);
    const int part = Config::kKeysOuter ? order.runs_per_kv_head.remainder(run) : item.split;
    edit([&] {
      item_.sequence = sequence;
      item_.split = item.split;
      draft_.batch_entry = sequence.batch_entry();
      draft_.out_entry = draft_.batch_entry + part * (Config::kPacked ? 1 : problem.batch);
      draft_.head = run * order.heads_per_item;
      draft_.kv_head = order.runs_per_kv_head.quotient(run);
      draft_.rows = {side.row + skipped, side.position + skipped, 0};
      draft_.stored_rows = least(side.rows, side.rows_before(tile_rows(), tile + 1)) - skipped;
      draft_.row_tile = tile;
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
    return share_of_split(entries());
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
    describe(step);
  }

  FJ_DEVICE static void make_blank(Step& step, u32 flags) {
    step.flags = flags | Step::kFirst | Step::kCutByBand;
    step.rows.loaded = 0;
    step.columns = {};
    step.limits.rows = {0, -1};
    step.scale = step.value_scale = 1;
  }

 private:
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
    if (Config::kDecode && walk_.cache.page_table == nullptr) drop_unseen_keys();
    begin_entries();
    if (Config::kDropout) draft_.dropout.seed(walk_.problem.dropout, at.batch, at.head);
    if (Config::kDescaled) {
      const Descales& descales = walk_.descales;
      draft_.scale = walk_.problem.scale * descale(descales.q) * descale(descales.k);
      draft_.value_scale = descale(descales.v);
    }
  }

  // Without pages the tiles can start at the window's edge, so that nothing before it is read.
  FJ_DEVICE void drop_unseen_keys() {
    Segment& keys = item_.sequence.kv;
    const int unseen =
        clamped(draft_.limits.seen_by_any(row_positions(draft_.row_tile)).min, 0, keys.rows);
    keys.row += unseen;
    keys.position += unseen;
    keys.rows -= unseen;
  }

  FJ_DEVICE float descale(const Descale& factors) const {
    if (factors.data == nullptr) return 1;
    return factors
        .data[item_.sequence.index * factors.batch_stride + draft_.kv_head * factors.head_stride];
  }

  FJ_DEVICE Interval share_of_split(Interval all) const {
    if (!Config::kDecode) return all;
    const Divisor& splits = walk_.order.splits;
    const int share = splits.quotient(all.max - all.min + splits.value());
    const int first = all.min + item_.split * share;
    return all & Interval{first, first + share - 1};
  }
};

}  // namespace fj
