// The scheduler warp: draws work items, finds the tiles of each that are not empty, and queues them
// as steps. It runs ahead of the loads, so its own waits on memory hold nobody up.
#pragma once

#include "common/step.cuh"
#include "common/summary.cuh"
#include "common/tickets.cuh"

namespace fj {

// In shared memory, because the scheduler has few registers.
struct Schedule {
  StepQueue steps;
  Step draft;  // what the steps of the current item and head have in common
  Sequence sequence;
  int split;
};

class Scheduler {
 public:
  FJ_DEVICE Scheduler(const Walk& walk, const Bindings& bindings, Schedule& schedule)
      : walk_(walk), bindings_(bindings), schedule_(schedule), draft_(schedule.draft) {}

  FJ_DEVICE void run() {
    const Tickets<Config::kOrderedDq> tickets(walk_.order);
    if (Config::kOrderedDq) tickets.open();
    clear_draft();
    for (bool is_first = true;; is_first = false) {
      const int ticket = tickets.next(is_first);
      if (ticket >= walk_.order.num_items) break;
      if (begin_item(ticket)) walk_item();
      if (is_first && !Config::kOrderedDq) tickets.open();
    }
    clear_draft();
    push_blank(Step::kEnd);
    schedule_.steps.publish(count_ - 1, Step::kLast);
  }

 private:
  FJ_DEVICE static const Segment& row_side(const Sequence& sequence) {
    return Config::kKeysOuter ? sequence.kv : sequence.q;
  }
  FJ_DEVICE const Segment& row_side() const { return row_side(schedule_.sequence); }
  FJ_DEVICE const Segment& column_side() const {
    return Config::kKeysOuter ? schedule_.sequence.q : schedule_.sequence.kv;
  }

  template <class Change>
  FJ_DEVICE static void edit(Change change) {
    sync_warp();
    if (lane_index() == 0) change();
    sync_warp();
  }

  FJ_DEVICE void clear_draft() {
    edit([&] { draft_ = Step{}; });
  }

  FJ_DEVICE int tile_rows() const { return Config::kKeysOuter ? kTileRows : tile_queries(walk_); }
  FJ_DEVICE Interval row_positions(int tile) const {
    return row_side().positions(tile_rows(), tile, tile);
  }

  // False for an unused slot.
  FJ_DEVICE bool begin_item(int ticket) {
    const Problem& problem = walk_.problem;
    const Item item = Item::of_ticket(walk_.order, ticket);
    const u32 first_head = item.stream * walk_.order.heads_per_item;
    const int index = Config::kPacked
                          ? sequence_of_slot(Config::kKeysOuter ? problem.kv : problem.q,
                                             tile_rows(), item.slot, problem.batch)
                          : first_head / problem.heads;
    const Sequence sequence = Sequence::at(walk_, index);
    const Segment& side = row_side(sequence);
    const int tile = item.slot - side.slot;
    const int skipped = tile * tile_rows();
    if (tile < 0 || skipped >= side.rows) return false;

    const u32 head = first_head % problem.heads;
    edit([&] {
      schedule_.sequence = sequence;
      schedule_.split = item.split;
      draft_.batch_entry = sequence.batch_entry();
      draft_.out_entry = draft_.batch_entry + item.split * (Config::kPacked ? 1 : problem.batch);
      draft_.head = head;
      draft_.kv_head = head / (u32(problem.heads) / problem.kv_heads);
      draft_.rows = {side.row + skipped, side.position + skipped, 0};
      draft_.stored_rows = least(side.rows - skipped, tile_rows());
      draft_.row_tile = tile;
    });
    return true;
  }

  FJ_DEVICE void walk_item() {
    item_start_ = count_;
    if (!schedule_.sequence.is_padding(walk_.problem)) {
      // In decoding the heads are rows of one tile, and the mask is the same for them all.
      const int first_head = draft_.head;
      const int end_head = first_head + (Config::kKeysOuter ? walk_.order.heads_per_item : 1);
      // The rows are loaded once for all these heads.
      int last_row = -1;
      FJ_NO_UNROLL
      for (int head = first_head; head < end_head; ++head) {
        last_row = greatest(last_row, limits_of(head).rows.max);
      }
      edit([&] {
        draft_.rows.loaded = clamped(last_row + 1 - draft_.rows.position, 0, tile_rows());
      });
      FJ_NO_UNROLL
      for (int head = first_head; head < end_head; ++head) {
        edit([&] { begin_head(head); });
        walk_columns();
      }
    }
    if (count_ == item_start_) push_blank(0);
    schedule_.steps.publish(count_ - 1, Step::kLast);
  }

  FJ_DEVICE Limits limits_of(int head) const {
    const Sequence& sequence = schedule_.sequence;
    const Band band = Variant::band(sequence.context(walk_.problem, bindings_, head));
    const Interval q = band.q & sequence.q.positions();
    const Interval kv = band.kv & sequence.kv.positions();
    if (Config::kKeysOuter) return {kv, q, {-band.diagonal.max, -band.diagonal.min}};
    return {q, kv, band.diagonal};
  }

  FJ_DEVICE void begin_head(int head) {
    const Context at = schedule_.sequence.context(walk_.problem, bindings_, head);
    draft_.head = head;
    draft_.limits = limits_of(head);
    draft_.global_batch = at.batch;
    draft_.global_head = at.head;
    draft_.q_len = at.q_len;
    draft_.kv_len = at.kv_len;
    draft_.q_start = at.q_start;
    draft_.kv_start = at.kv_start;
    if (Config::kDecode && walk_.cache.page_table == nullptr) drop_unseen_keys();
    if (Config::kDropout) draft_.dropout.seed(walk_.problem.dropout, at.batch, at.head);
    if (Config::kDescaled) {
      const Descales& descales = walk_.descales;
      draft_.scale = walk_.problem.scale * descale(descales.q) * descale(descales.k);
      draft_.value_scale = descale(descales.v);
    }
  }

  // Without pages the tiles can start at the window's edge, so that nothing before it is read.
  FJ_DEVICE void drop_unseen_keys() {
    Segment& keys = schedule_.sequence.kv;
    const int unseen =
        clamped(draft_.limits.seen_by_any(row_positions(draft_.row_tile)).min, 0, keys.rows);
    keys.row += unseen;
    keys.position += unseen;
    keys.rows -= unseen;
  }

  FJ_DEVICE float descale(const Descale& factors) const {
    if (factors.data == nullptr) return 1;
    return factors.data[schedule_.sequence.index * factors.batch_stride +
                        draft_.kv_head * factors.head_stride];
  }

  // The tiles of columns in which the band leaves something to this tile of rows.
  FJ_DEVICE Interval column_tiles(int row_tile) const {
    const Interval seen = draft_.limits.seen_by_any(row_positions(row_tile));
    if (seen.empty()) return {0, -1};
    const int origin = column_side().position;
    return {(seen.min - origin) / kTileColumns, (seen.max - origin) / kTileColumns};
  }

  FJ_DEVICE Interval share_of_split(Interval tiles) const {
    if (!Config::kDecode) return tiles;
    const int share = (tiles.max - tiles.min + walk_.order.splits) / walk_.order.splits;
    const int first = tiles.min + schedule_.split * share;
    return tiles & Interval{first, first + share - 1};
  }

  // From the last tile down, coarse to fine: a lane judges 32 tiles together, then one.
  FJ_DEVICE void walk_columns() {
    const Interval tiles = share_of_split(column_tiles(draft_.row_tile));
    for (int top = tiles.max; top >= tiles.min; top -= kWarpThreads * kWarpThreads) {
      const int last = top - lane_index() * kWarpThreads;
      bool promising = last >= tiles.min;
      if (Variant::kHasResidual && promising && top - tiles.min >= 2 * kWarpThreads) {
        promising = judge({greatest(last - kWarpThreads + 1, tiles.min), last}).maybe_visible;
      }
      for (u32 groups = ballot(promising); groups != 0; groups &= groups - 1) {
        walk_group(top - lowest_bit(groups) * kWarpThreads, tiles.min);
      }
    }
  }

  FJ_DEVICE void walk_group(int top, int bottom) {
    const int tile = top - lane_index();
    const u32 flags = tile >= bottom ? classify(tile) : kEmpty;
    for (u32 live = ballot(flags != kEmpty); live != 0; live &= live - 1) {
      const int lane = lowest_bit(live);
      push(top - lane, shuffle(flags, lane));
    }
  }

  FJ_DEVICE u32 classify(int tile) const {
    u32 flags = 0;
    if (Variant::kHasResidual) {
      const Verdict verdict = judge({tile, tile});
      if (!verdict.maybe_visible) return kEmpty;
      if (!verdict.all_visible) flags = Step::kCutByResidual;
    }
    // Rows that are never stored need no mask, unless they are keys and so add to dQ.
    const int height = Config::kKeysOuter ? kTileRows : draft_.stored_rows;
    const int left = column_side().position + tile * kTileColumns;
    if (!draft_.limits.covers({draft_.rows.position, draft_.rows.position + height - 1},
                              {left, left + kTileColumns - 1})) {
      flags |= Step::kCutByBand;
    }
    if (Config::kOrderedDq && column_tiles(draft_.row_tile - 1).contains(tile)) {
      flags |= Step::kFollows;
    }
    return flags;
  }

  FJ_DEVICE Verdict judge(Interval tiles) const {
    const Sequence& sequence = schedule_.sequence;
    const Interval own{draft_.row_tile, draft_.row_tile};
    const Interval q_tiles = Config::kKeysOuter ? tiles : own;
    const Interval kv_tiles = Config::kKeysOuter ? own : tiles;
    const Interval q = sequence.q.positions(tile_queries(walk_), q_tiles.min, q_tiles.max);
    const Interval kv = sequence.kv.positions(Config::kTileKeys, kv_tiles.min, kv_tiles.max);
    return Variant::verdict(
        draft_.context(bindings_), q.min, q.max, kv.min, kv.max, [&]<class Summary>(Summary) {
          return SummaryCells<Summary>{walk_}.bounds(sequence, draft_.head, q_tiles, kv_tiles);
        });
  }

  // A step is published only when the next is found, for then it is known not to be the last.
  FJ_DEVICE Step& copy_draft() {
    static_assert(sizeof(Step) <= kWarpThreads * sizeof(u32));
    if (count_ != item_start_) schedule_.steps.publish(count_ - 1, 0);
    Step& step = schedule_.steps.acquire(count_++);
    if (lane_index() < sizeof(Step) / sizeof(u32)) {
      reinterpret_cast<u32*>(&step)[lane_index()] = reinterpret_cast<u32*>(&draft_)[lane_index()];
    }
    return step;
  }

  FJ_DEVICE void push(int tile, u32 flags) {
    if (count_ == item_start_) flags |= Step::kFirst;
    Step& step = copy_draft();
    edit([&] {
      const Segment& side = column_side();
      const int position = side.position + tile * kTileColumns;
      step.flags = flags;
      step.columns = {side.row + tile * kTileColumns, position,
                      least(draft_.limits.columns.max + 1 - position, kTileColumns)};
      step.column_slot = side.slot + tile;
    });
  }

  FJ_DEVICE void push_blank(u32 flags) {
    item_start_ = count_;
    Step& step = copy_draft();
    edit([&] {
      step.flags = flags | Step::kFirst | Step::kCutByBand;
      step.rows.loaded = 0;
      step.columns = {};
      step.limits.rows = {0, -1};
      step.scale = step.value_scale = 1;
    });
  }

  static constexpr u32 kEmpty = ~0U;

  const Walk& walk_;
  const Bindings& bindings_;
  Schedule& schedule_;
  Step& draft_;
  u32 count_ = 0;       // steps so far
  u32 item_start_ = 0;  // the current item's first
};

}  // namespace fj
