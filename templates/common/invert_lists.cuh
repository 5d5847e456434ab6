// The kernel that fills InverseLists. Here a tile is a block of the lists.
//
// A block of threads takes 32 blocks of keys, one for each lane, and its warps share the queries in
// order. They go through the lists twice, to count and to write, so the order needs no sorting.
#pragma once

#include "common/block_lists.cuh"
#include "common/raise.cuh"
#include "common/sequence.cuh"
#include "ptx/barrier.cuh"

namespace fj {

class ListInversion {
 public:
  static constexpr int kWarps = kInvertingThreads / kWarpThreads;
  static_assert(kKeyBlocksTogether == kWarpThreads);

  FJ_DEVICE explicit ListInversion(const Walk& walk)
      : walk_(walk),
        inverse_(walk.inverse),
        parts_((inverse_.kv_slots + kKeyBlocksTogether - 1) / kKeyBlocksTogether),
        plane_(block_index() / parts_),
        first_slot_(block_index() % parts_ * kKeyBlocksTogether) {}

  FJ_DEVICE void run() const {
    // For each warp: its entries for each block of keys, and last those for all earlier ones.
    auto& counts = shared_storage<int[kWarps][kKeyBlocksTogether + 1]>();
    const int warp = thread_index() / kWarpThreads;
    int own = 0;
    const int earlier = scan(warp, [&](int) { ++own; });
    counts[warp][lane_index()] = own;
    if (lane_index() == 0) counts[warp][kKeyBlocksTogether] = earlier;
    sync_block();

    int total = 0;
    int ahead = 0;
    int start = 0;
    for (int other = 0; other < kWarps; ++other) {
      total += counts[other][lane_index()];
      ahead += other < warp ? counts[other][lane_index()] : 0;
      start += counts[other][kKeyBlocksTogether];
    }
    for (int lane = 0; lane < kWarpThreads; ++lane) {
      const int before = shuffle(total, lane);
      start += lane < lane_index() ? before : 0;
    }
    if (const int slot = first_slot_ + lane_index(); warp == 0 && slot < inverse_.kv_slots) {
      inverse_.spans[i64{plane_} * inverse_.kv_slots + slot] = {start, start + total - 1};
    }
    int* next = inverse_.rows + i64{plane_} * inverse_.group_size + start + ahead;
    scan(warp, [&](int row) { *next++ = row; });
  }

 private:
  // Calls found(what `rows` is to hold) in the lane of the block of keys. Returns how many entries
  // belong to earlier blocks of threads.
  template <class Found>
  FJ_DEVICE int scan(int warp, Found found) const {
    const Problem& problem = walk_.problem;
    const auto report = [&](const Fault& fault) { raise_fault(walk_.faults, fault); };
    const int share = (inverse_.q_slots + kWarps - 1) / kWarps;
    int earlier = 0;
    for (int slot = warp * share; slot < least((warp + 1) * share, inverse_.q_slots); ++slot) {
      const Sequence sequence = Sequence::at(
          walk_, Config::kPacked
                     ? sequence_of_slot(problem.q, Config::kTileQueries, slot, problem.batch)
                     : plane_ / problem.lists.groups);
      const Segment& q = sequence.q;
      const int tile = slot - q.slot;
      if (sequence.is_padding(problem) || tile < 0 ||
          q.rows_before(Config::kTileQueries, tile) >= q.rows)
        continue;
      const int row = q.row / Config::kTileQueries + tile;
      const ListRow list =
          list_row(problem, sequence.index, plane_ % problem.lists.groups, row, report);
      const int limit = index_limit(problem, row, {q.row, q.row + q.rows - 1}, sequence.kv.rows);
      const u32 num_blocks = (sequence.kv.rows + Config::kTileKeys - 1) / Config::kTileKeys;
      for (int first = 0; first < list.size; first += kWarpThreads) {
        const int place = first + lane_index();
        const ListedBlock block = place < list.size ? list[place] : ListedBlock{-1, false};
        report(index_fault(sequence.index, row, block.number, limit));
        const bool exists = u32(block.number) < num_blocks;
        const int owner = exists ? sequence.kv.slot + block.number - first_slot_ : kWarpThreads;
        earlier += count_bits(ballot(owner < 0));
        for (u32 hits = ballot(u32(owner) < kWarpThreads); hits != 0; hits &= hits - 1) {
          const int source = lowest_bit(hits);
          if (shuffle(owner, source) == lane_index())
            found(2 * row + (first + source >= list.num_cut));
        }
      }
    }
    return earlier;
  }

  const Walk& walk_;
  const InverseLists& inverse_;
  const int parts_;
  const int plane_;  // of a batch entry and a group
  const int first_slot_;
};

}  // namespace fj
