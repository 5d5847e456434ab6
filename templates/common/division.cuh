// Divides a decoding batch among the blocks, from the true lengths. Every block works out the same
// division for itself, which is quicker than waiting for a kernel that does it.
//
// If the batch is even enough, all items have the number of splits that the host chose, and are
// drawn in order. Otherwise long items lie end to end on a line, and equal runs of it are the first
// work indices, as in FlashMLA. An item that runs share is split. Short items are drawn whole after
// that, and even out the end. Where the caller fixes the splits there is no line.
//
// The costs only estimate. Whatever they are, an item's splits share all of its tiles.
#pragma once

#include "common/sequence.cuh"
#include "common/step.cuh"
#include "ptx/barrier.cuh"

namespace fj {

// The part of an item's tiles of keys that one split walks.
struct KeyShare {
  int from, to, whole;

  FJ_DEVICE Interval of(Interval tiles) const {
    const int count = greatest(tiles.size(), 0);
    const float ratio = fast_divide(static_cast<float>(count), static_cast<float>(whole));
    const auto before = [&](int at) {
      const float near = exact_add(exact_multiply(static_cast<float>(at), ratio), 0.5F);
      return at == whole ? count : least(static_cast<int>(near), count);
    };
    return {tiles.min + before(from), tiles.min + before(to) - 1};
  }
};

// An item, or a split of one.
struct Piece {
  int request, tile, head_run;
  KeyShare share;
  int part_row;  // where its result goes among the splits'; -1 if it is the whole
};

// In shared memory.
struct DivisionState {
  static constexpr int kMaxWarps = 4;

  // Each warp has surveyed a range of the requests.
  u32 all_costs[kMaxWarps], most_cost[kMaxWarps];
  u32 sums[2][kMaxWarps];  // of the drawn pieces, and of the costs on the line

  bool is_even;
  bool has_empty;  // requests, which the join fills in
  int short_cost;  // the most that an item off the line has
  int run_length;
  int line_indices, num_indices;
  int work_index, position, end;  // what is left of the current run
  // The last 32 requests that were searched, and the sum before them.
  bool searched_line;
  int searched, sum_before;

  FJ_DEVICE bool run_goes_on() const { return position < end; }
};

class Division {
 public:
  FJ_DEVICE Division(const Walk& walk, const Bindings& bindings, DivisionState& state)
      : walk_(walk), rule_(walk.splitting), bindings_(bindings), state_(state) {}

  // The block's first kWarps call. One warp runs only a few hundred instructions a microsecond, so
  // an even batch must not take a second round.
  FJ_DEVICE void survey() const {
    u32 line = 0, most_cost = 0;
    for_own_requests([&](int request) {
      const Demand demand = demand_of(request);
      const i64 sum = line + i64{units_of(demand)} * demand.cost;
      line = sum < kMaxLine ? static_cast<u32>(sum) : kMaxLine;
      const bool is_padding = request < 0 || request >= walk_.problem.batch;
      const bool is_odd = demand.is_empty || demand.tiles != (is_padding ? 0 : rule_.even_tiles);
      most_cost = greatest(most_cost, is_odd ? kOdd : demand.cost);
    });
    leave(state_.all_costs, warp_sum(line));
    leave(state_.most_cost, warp_max(most_cost));
    if (thread_index() == 0) state_.has_empty = false;
    meet();

    const int all = warp_sum(of_warp(state_.all_costs));
    const int share = rule_.runs.quotient(all);
    const bool is_even = suits_even_splits(warp_max(of_warp(state_.most_cost)), share);
    const int short_cost = !rule_.has_line || all >= kMaxLine ? kMaxLength : share / kShortShare;
    if (thread_index() == 0) state_.is_even = is_even, state_.short_cost = short_cost;
    sync_warp();
    if (is_even) return;

    u32 drawn = line = 0;
    bool has_empty = false;
    for_own_requests([&](int request) {
      const Demand demand = demand_of(request);
      const bool is_long = is_on_line(demand, short_cost);
      (is_long ? line : drawn) += extent_of(demand, is_long);
      has_empty |= demand.is_empty;
    });
    leave(state_.sums[0], warp_sum(drawn));
    leave(state_.sums[1], warp_sum(line));
    if (has_empty) state_.has_empty = true;
    meet();
  }

  // From here on the scheduling warp calls.
  FJ_DEVICE void begin() const {
    int line_indices = 0, length = 0, drawn = walk_.problem.batch * rule_.even_pieces.value();
    if (!state_.is_even) {
      const int line = warp_sum(of_warp(state_.sums[1]));
      drawn = warp_sum(of_warp(state_.sums[0]));
      // A short line is not worth cutting finely, as the short items keep the other blocks busy.
      const int half_share = least(state_.short_cost, kMaxLine) * kShortShare / 2;
      length = greatest(rule_.runs.quotient(line + rule_.runs.value() - 1),
                        greatest(half_share, rule_.least_run));
      line_indices = u32(line + length - 1) / length * rule_.lanes.value();
    }
    if (lane_index() == 0) {
      state_.run_length = length;
      state_.line_indices = line_indices;
      state_.num_indices = line_indices + drawn;
      state_.position = state_.end = 0;
      state_.searched_line = true;
      state_.searched = kFirstRequest;
      state_.sum_before = 0;
      if (block_index() == 0 && rule_.notes != nullptr) {
        *rule_.outline = {notes_drawn() ? least(drawn, rule_.max_notes) : 2 * line_indices,
                          state_.has_empty};
      }
    }
    sync_warp();
  }

  // The current run's next piece, or else this work index's first. False if it is none.
  FJ_DEVICE bool next(int work_index, Piece& piece) const {
    if (!state_.run_goes_on()) begin_index(work_index);
    const bool on_line = state_.work_index < state_.line_indices;
    const int position = state_.position;
    const Found found = state_.is_even ? find_even(position) : find(on_line, position);
    int after = state_.end;
    const bool exists = found.demand.tiles != 0 &&
                        (on_line ? cut_from_line(found, piece, after) : cut_as_drawn(found, piece));
    sync_warp();
    if (lane_index() == 0) state_.position = after;
    sync_warp();
    return exists;
  }

 private:
  static constexpr int kWarps = Config::kSurveyWarps;
  static constexpr int kBarrier = 15;
  static constexpr int kFirstRequest = Config::kPacked ? -1 : 0;  // see kPaddingSequences
  // More tiles than a card's memory holds. With that much to do, whole items balance well enough.
  static constexpr int kMaxLine = 1 << 21;
  static constexpr int kShortShare = 8;  // a short item has up to one in so many of a block's

  static constexpr int kOdd = kMaxLength;  // the cost of a request that no even batch has

  struct Demand {
    int tiles;  // of queries; 0 if this kernel has nothing to do for the request
    int cost;   // of each item, in tiles of keys
    int splits;
    bool is_level;  // its items cost about the same
    bool is_empty;  // it has queries, but is left to the join
  };
  struct Found {
    Demand demand;
    int request;
    int start, offset;  // the sum before the request, and how far into its own the position is
  };

  FJ_DEVICE int end_request() const { return walk_.problem.batch - kFirstRequest; }
  FJ_DEVICE int range_size() const {
    return round_up((end_request() - kFirstRequest + kWarps - 1) / kWarps, kWarpThreads);
  }
  FJ_DEVICE static u32 of_warp(const u32* values) {
    return lane_index() < kWarps ? values[lane_index()] : 0;
  }

  FJ_DEVICE static void meet() { named_sync(kBarrier, kWarps * kWarpThreads); }
  FJ_DEVICE void for_own_requests(auto visit) const {
    const int first = kFirstRequest + thread_index() / kWarpThreads * range_size();
    const int end = least(first + range_size(), end_request());
    FJ_NO_UNROLL
    for (int request = first + lane_index(); request < end; request += kWarpThreads) visit(request);
  }
  FJ_DEVICE static void leave(u32* values, u32 own) {
    if (lane_index() == 0) values[thread_index() / kWarpThreads] = own;
  }

  // Whether the line would gain less than finding it costs.
  FJ_DEVICE bool suits_even_splits(int most_cost, int share) const {
    constexpr int kCostOfLine = 3;
    if (most_cost == kOdd || rule_.more_splits != 0) return false;
    const i64 piece =
        rule_.even_splits.quotient(most_cost - rule_.item_cost + rule_.even_splits.value() - 1) +
        rule_.item_cost;
    const int allowed = greatest(share + share / 32, rule_.least_run) + kCostOfLine;
    return !rule_.has_line || piece * rule_.even_waves <= allowed || piece + share <= allowed;
  }

  FJ_DEVICE Demand demand_of(int request) const {
    const Sequence sequence = Sequence::at(walk_, request);
    const int queries = sequence.q.rows;
    if (!rule_.queries.contains(queries)) return {};
    const int tiles = rule_.tile_queries.quotient(queries + rule_.tile_queries.value() - 1);
    if (sequence.is_padding(walk_.problem)) return {tiles, rule_.item_cost, 1};
    // The join does not know the rows' greatest scores.
    if (!Config::kMaxScore && rule_.has_line && tiles == 1 && sequence.kv.rows == 0)
      return {.is_empty = true};

    const Band band = Variant::band(sequence.context(walk_.problem, bindings_, 0));
    const Limits limits{band.q & sequence.q.positions(), band.kv & sequence.kv.positions(),
                        band.diagonal};
    const Interval seen = limits.seen_by_any({queries - rule_.tile_queries.value(), queries - 1});
    int keys = greatest(seen.size(), 0);
    if (Config::kGathersKeys) keys = least(keys, walk_.problem.lists.cut.width * Config::kKeyBlock);
    return {tiles, (keys + Config::kTileKeys - 1) / Config::kTileKeys + rule_.item_cost,
            rule_.splits_of(queries, keys),
            Config::kGathersKeys || tiles == 1 || queries <= keys / 8};
  }

  // The tiles of a prompt's first chunks differ too much in cost for equal runs.
  FJ_DEVICE bool is_on_line(const Demand& demand, int short_cost) const {
    return demand.cost / (demand.is_level ? 1 : 4) > short_cost &&
           demand.cost >= 2 * rule_.least_split;
  }
  FJ_DEVICE bool notes_drawn() const {
    return rule_.has_line ? state_.is_even && rule_.even_splits.value() > 1
                          : rule_.notes != nullptr;
  }

  FJ_DEVICE int head_runs() const { return walk_.order.runs_per_entry.value(); }
  // On the line, an item for each lane.
  FJ_DEVICE int units_of(const Demand& demand) const {
    return demand.tiles * rule_.lanes.quotient(head_runs());
  }
  FJ_DEVICE u32 extent_of(const Demand& demand, bool on_line) const {
    return on_line ? units_of(demand) * demand.cost
                   : u32(demand.tiles) * head_runs() * demand.splits;
  }

  FJ_DEVICE void begin_index(int work_index) const {
    sync_warp();
    if (lane_index() == 0) {
      const bool on_line = work_index < state_.line_indices;
      state_.work_index = work_index;
      state_.position = on_line ? rule_.lanes.quotient(work_index) * state_.run_length
                                : work_index - state_.line_indices;
      state_.end = state_.position + (on_line ? state_.run_length : 1);
      if (on_line) rule_.notes[2 * work_index].splits = rule_.notes[2 * work_index + 1].splits = 0;
    }
    sync_warp();
  }

  FJ_DEVICE static u32 sum_up_to_lane(u32 own) {
    FJ_UNROLL
    for (int distance = 1; distance < kWarpThreads; distance *= 2) {
      const u32 other = shuffle(own, lane_index() - distance);
      if (lane_index() >= distance) own += other;
    }
    return own;
  }

  FJ_DEVICE Found find_even(u32 position) const {
    return {{.tiles = rule_.even_tiles, .splits = rule_.even_splits.value()},
            static_cast<int>(rule_.even_pieces.quotient(position)),
            0,
            static_cast<int>(rule_.even_pieces.remainder(position))};
  }

  // The request at a position on the line, or among the drawn pieces. Positions only rise.
  FJ_DEVICE Found find(bool on_line, u32 position) const {
    int first = kFirstRequest;
    u32 before = 0;
    FJ_NO_UNROLL
    for (int warp = 0; warp < kWarps && before + state_.sums[on_line][warp] <= position; ++warp) {
      before += state_.sums[on_line][warp];
      first += range_size();
    }
    if (state_.searched_line == on_line && state_.searched > first) {
      first = state_.searched;
      before = state_.sum_before;
    }
    FJ_NO_UNROLL
    for (; first < end_request(); first += kWarpThreads) {
      const int request = first + lane_index();
      const Demand own = request < end_request() ? demand_of(request) : Demand{};
      const u32 extent =
          is_on_line(own, state_.short_cost) == on_line ? extent_of(own, on_line) : 0;
      const u32 after = before + sum_up_to_lane(extent);
      if (const u32 beyond = ballot(after > position); beyond != 0) {
        const int lane = lowest_bit(beyond);
        if (lane_index() == 0) {
          state_.searched_line = on_line;
          state_.searched = first;
          state_.sum_before = before;
        }
        const int start = shuffle(after - extent, lane);
        return {{shuffle(own.tiles, lane), shuffle(own.cost, lane), shuffle(own.splits, lane)},
                first + lane,
                start,
                static_cast<int>(position - start)};
      }
      before = shuffle(after, kWarpThreads - 1);
    }
    return {};
  }

  FJ_DEVICE bool cut_from_line(const Found& found, Piece& piece, int& after) const {
    const int cost = found.demand.cost;
    const int length = state_.run_length;
    const int unit = u32(found.offset) / cost;
    const int start = found.start + unit * cost;
    after = start + cost;
    // A run's end near either end of an item moves there.
    const int first_run = u32(start + rule_.least_split - 1) / length;
    const int last_run = u32(after - rule_.least_split) / length;
    const int run = rule_.lanes.quotient(state_.work_index);
    if (run < first_run || run > last_run) return false;

    // From both ends in turn, so that cheap tiles of queries alternate with costly ones. The lanes
    // take neighbouring tiles, which read the same keys at the same time.
    const int place = unit % 2 == 0 ? unit / 2 : units_of(found.demand) - 1 - unit / 2;
    const u32 item = place * rule_.lanes.value() + rule_.lanes.remainder(state_.work_index);
    const int head_run = item / found.demand.tiles;
    piece = {found.request,
             static_cast<int>(item) - head_run * found.demand.tiles,
             head_run,
             {run == first_run ? 0 : run * length - start,
              run == last_run ? cost : (run + 1) * length - start, cost},
             -1};
    if (first_run == last_run) return true;
    // A work index has a place for the split that it starts with, and one for an item's first.
    const int split = run - first_run;
    const int stride = 2 * rule_.lanes.value() * rule_.item_rows;
    note(2 * state_.work_index + (split == 0 ? 1 : 0), piece,
         {.splits = last_run + 1 - first_run,
          .split = split,
          .first_part = 2 * state_.work_index * rule_.item_rows - split * stride,
          .part_stride = stride,
          .first_shift = rule_.item_rows});
    return true;
  }

  FJ_DEVICE bool cut_as_drawn(const Found& found, Piece& piece) const {
    const int number = state_.position;
    int splits = found.demand.splits;
    const u32 item = u32(found.offset) / splits;
    const int split = found.offset - item * splits;
    const Divisor& runs = walk_.order.runs_per_entry;
    // Under a causal mask the last queries have most to do.
    piece = {found.request,
             found.demand.tiles - 1 - static_cast<int>(runs.quotient(item)),
             static_cast<int>(runs.remainder(item)),
             {split, split + 1, splits},
             -1};
    if (!notes_drawn()) return true;
    if (rule_.has_line) {
      note(number, piece,
           {.splits = splits,
            .split = split,
            .first_part = (number - split) * rule_.item_rows,
            .part_stride = rule_.item_rows});
      return true;
    }
    // Only cu_seqlens that are wrong can ask for more notes than there are.
    if (number - split + splits > rule_.max_notes) {
      piece.share = {0, 1, splits = 1};
    }
    const Segment q = queries_of(piece.request);
    const int heads = walk_.problem.heads;
    const int token = Config::kPacked ? q.row : piece.request * q.rows;
    const int skipped = piece.tile * rule_.tile_queries.value();
    const int rows =
        least(q.rows - skipped, rule_.tile_queries.value()) * walk_.order.heads_per_item;
    const int before = rule_.splits * token + rule_.more_splits * piece.request + skipped;
    if (number < rule_.max_notes) {
      note(number, piece,
           {.splits = splits,
            .split = split,
            .first_part = before * heads + piece.head_run * rows,
            .part_stride = q.rows * heads});
    }
    return split < splits;
  }

  FJ_DEVICE Segment queries_of(int request) const {
    return segment_of(walk_.problem.q, 1, request, walk_.problem.batch);
  }

  // Tells the piece, and the kernel that joins the splits, where its result goes.
  FJ_DEVICE void note(int index, Piece& piece, SplitNote note) const {
    const Segment q = queries_of(piece.request);
    const int skipped = piece.tile * rule_.tile_queries.value();
    note.batch = Config::kPacked ? 0 : piece.request;
    note.row = q.row + skipped;
    note.queries = least(q.rows - skipped, rule_.tile_queries.value());
    note.head = piece.head_run * walk_.order.heads_per_item;
    if (note.splits > 1) piece.part_row = note.part_row(note.split);
    if (lane_index() == 0) rule_.notes[index] = note;
  }

  const Walk& walk_;
  const Splitting& rule_;
  const Bindings& bindings_;
  DivisionState& state_;
};

}  // namespace fj
