// A read such as bias[q, kv], brought through shared memory that each warp has to itself.
#pragma once

#include "common/scores.cuh"
#include "ptx/copy.cuh"

namespace fj {

// `Read` has the input's Storage, its number kInput, the kAxis that follows the keys, index(at, kv)
// along that, and offset(at, q, kv).
template <class Read>
class StagedTile {
  using Stored = typename Read::Storage::Stored;
  static constexpr int kElementBytes = sizeof(Stored);
  static constexpr StagedShape kShape{Config::kKeysOuter, kWarpColumns, kElementBytes};
  static constexpr int kQueries = kShape.queries, kKeys = kShape.keys, kRowBytes = kShape.row_bytes;
  static constexpr int kBytes = kShape.bytes();

 public:
  static constexpr bool kExists = true;

  // Starts the way from memory to L2 of a step's whole tile. The whole warp calls.
  FJ_DEVICE static void prefetch(const Step& step, const Bindings& bindings) {
    constexpr int kKeysInLine = 128 / kElementBytes;
    constexpr u32 kLines = (Config::kTileKeys + kKeysInLine - 1) / kKeysInLine;
    const Context at = step.context(bindings);
    FJ_NO_UNROLL
    for (u32 line = lane_index(); line < step.q().loaded * kLines; line += kWarpThreads) {
      prefetch_line(element(at, step.q().position + line / kLines,
                            step.kv().position + line % kLines * kKeysInLine));
    }
  }

  // Only starts the copy, if the tensor's rows are contiguous and aligned.
  FJ_DEVICE static void fetch(const ScorePlaces& places) {
    const Context at = places.context(0);
    const int q = Config::kKeysOuter ? places.warp_column() : places.warp_row();
    const int kv = Config::kKeysOuter ? places.warp_row() : places.warp_column();
    const InputView& input = at.bindings.inputs[Read::kInput];
    const i64 first = Read::index(at, kv);
    const i64 left = input.sizes[Read::kAxis] - first;
    i64 steps = first | (left < kKeys ? left : 0);
    FJ_UNROLL
    for (int axis = 0; axis < Read::kRank; ++axis)
      steps |= axis == Read::kAxis ? 0 : input.strides[axis];
    const bool is_aligned = (steps * kElementBytes | reinterpret_cast<i64>(input.data)) % 16 == 0;
    sync_warp();  // the last step's reads are over
    if (is_aligned && input.strides[Read::kAxis] == 1 && first >= 0 &&
        left >= least(kKeys, at.kv_len - kv)) {
      copy_rows(at, q, kv, left < kKeys ? static_cast<int>(left) : kKeys);
    } else {
      copy_elements(at, q, kv);
    }
  }

  FJ_DEVICE static void await() {
    await_copies<0>();
    sync_warp();
  }

  // In the order of the places.
  FJ_DEVICE auto take(int row, int place) {
    const int lane = lane_index();
    if constexpr (kElementBytes == 2) {
      if (place % 4 == 0 && row == 0) {
        const int column = Layout::column_at(place) + lane / 16 * 8;
        if (Config::kKeysOuter) {
          load_transposed_matrices(words_, shared_address(at(column + lane % 8, lane / 8 % 2 * 8)));
        } else {
          load_matrices(words_, shared_address(at(lane % 16, column)));
        }
      }
      return Read::Storage::decode(
          static_cast<Stored>(words_[place / 2 % 2 * 2 + row] >> place % 2 * 16));
    } else {
      const int own = lane / Layout::kLanesInRow + Layout::row_at(row);
      const int column = Layout::first_column() + Layout::column_at(place);
      return Read::Storage::decode(Config::kKeysOuter ? *at(column, own) : *at(own, column));
    }
  }

 private:
  FJ_DEVICE static const Stored* element(const Context& at, int q, int kv) {
    return static_cast<const Stored*>(at.bindings.inputs[Read::kInput].data) +
           Read::offset(at, q, kv);
  }

  // The block's last bytes, whose last share is its last warp's.
  FJ_DEVICE static Stored* at(int query, int key) {
    struct alignas(16) Bytes {
      char at[Config::kSharedBytes];
    };
    const u32 warps_after = Config::kLastStagingWarp - thread_index() / kWarpThreads;
    char* own = shared_storage<Bytes>().at + Config::kSharedBytes - kBytes - warps_after * kBytes;
    return reinterpret_cast<Stored*>(own + query * kRowBytes) + key;
  }

  FJ_DEVICE static void copy_rows(const Context& context, int q, int kv, int count) {
    constexpr int kInChunk = 16 / kElementBytes;
    constexpr int kChunks = kKeys / kInChunk;
    constexpr int kLanes = least(kChunks & -kChunks, 8);
    const int query = u32(lane_index()) / kLanes;
    const int key = u32(lane_index()) % kLanes * kInChunk;
    FJ_UNROLL
    for (int rows = 0; rows < kQueries; rows += kWarpThreads / kLanes) {
      if (kWarpThreads / kLanes > 16 && rows + query >= kQueries) break;
      const Stored* source = element(context, q + rows + query, kv) + key;
      FJ_UNROLL
      for (int keys = 0; keys < kKeys; keys += kLanes * kInChunk) {
        copy_async<16>(shared_address(at(query + rows, key + keys)), source + keys,
                       key + keys < count);
      }
    }
    commit_copies();
  }

  FJ_DEVICE static void copy_elements(const Context& context, int q, int kv) {
    constexpr int kAtOnce = 8;
    FJ_NO_UNROLL
    for (u32 first = lane_index(); first < kQueries * kKeys; first += kAtOnce * kWarpThreads) {
      Stored values[kAtOnce];
      FJ_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const u32 n = first + i * kWarpThreads;
        values[i] = load_read_only(element(context, q + n / kKeys, kv + n % kKeys));
      }
      FJ_UNROLL
      for (int i = 0; i < kAtOnce; ++i) {
        const u32 n = first + i * kWarpThreads;
        *at(n / kKeys, n % kKeys) = values[i];
      }
    }
  }

  u32 words_[4];
};

// For a score function without such a read.
template <>
class StagedTile<void> {
 public:
  static constexpr bool kExists = false;

  FJ_DEVICE static void prefetch(const Step&, const Bindings&) {}
  FJ_DEVICE static void fetch(const ScorePlaces&) {}
  FJ_DEVICE static void await() {}
  FJ_DEVICE static int take(int, int) { return 0; }
};

// The score function's. It takes longer to come than Q K', so it is best fetched a step ahead.
using BiasTile = StagedTile<Variant::ScoreValues::Tile>;

FJ_DEVICE void fetch_bias(const Walk& walk, const Step& step, const Bindings& bindings,
                          const ThreadRows& rows) {
  BiasTile::fetch(ScorePlaces(walk, step, bindings, rows));
}

}  // namespace fj
