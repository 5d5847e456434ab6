// How a work item's queries reach the forward pass.
#pragma once

#include "portable/warps.cuh"

namespace fj {

// Against fp8 keys the queries become fp16, which the keys widen to in one instruction.
constexpr bool kConvertsQueries = bytes_of(Config::kKeyType) == 1;

class Queries {
  using QueryTile = Tile<kTileRows, Config::kHeadDim>;
  // bf16 has more range than fp16, so each row is first brought near 2^14 by a power of two.
  static constexpr bool kScalesRows = kConvertsQueries && Config::kQueryType == FloatType::bf16;

 public:
  struct Storage {
    QueryTile tile;
    float factors[kScalesRows ? kTileRows : 1];
  };

  FJ_DEVICE explicit Queries(Storage& shared) : shared_(shared) {}

  // The whole block calls.
  FJ_DEVICE void fetch(const ForwardParameters& p, const Step& step) {
    if constexpr (!Config::kPacksHeads && !kConvertsQueries) {
      shared_.tile.fetch(p.q, step.batch_entry, step.head, step.rows);
    } else {
      FJ_NO_UNROLL
      for (int row = thread_index() / kLanes; row < kTileRows; row += kThreads / kLanes) {
        const ThreadRows place(row, packed_heads(p.walk));
        const Destination from =
            place.in(step.batch_entry, step.head, step.rows.row, step.rows.loaded);
        gather(p.q, offset_of(p.q, from.batch, from.rows[0], from.heads[0]), row, from.exists(0));
      }
    }
  }

  // scores = Q K'
  template <class Keys>
  FJ_DEVICE void meet(float (&scores)[kMTiles][kScores], const Keys& keys, bool is_first) {
    const LeftRows rows(shared_.tile, warp_row());
    clear(scores);
    if constexpr (Config::kQueriesInRegisters) {
      FJ_UNROLL
      for (int i = 0; is_first && i < kMTiles * kRounds; ++i) {
        rows.load(held_.fragments[i / kRounds][i % kRounds], i / kRounds, i % kRounds);
      }
      multiply<Config::kHeadDim>(scores, held_, keys);
    } else {
      multiply<Config::kHeadDim>(scores, rows, keys);
    }
    FJ_UNROLL
    for (int m_tile = 0; kScalesRows && m_tile < kMTiles; ++m_tile) {
      const float* factors = shared_.factors + warp_row() + 16 * m_tile + lane_bits() / 4;
      scale_rows(scores[m_tile], {factors[0], factors[8]});
    }
  }

 private:
  static constexpr int kLanes = kLineChunks;  // for each row
  static constexpr int kRounds = rounds_for(Config::kHeadDim, Config::kScoreType);

  struct Held {
    Fragment fragments[kMTiles][kRounds];

    FJ_DEVICE void load(Fragment& a, int m_tile, int round) const {
      FJ_UNROLL
      for (int i = 0; i < 4; ++i) a[i] = fragments[m_tile][round][i];
    }
  };

  FJ_DEVICE void gather(const Rows& q, i64 start, int row, bool exists) {
    const int lane = thread_index() % kLanes;
    const char* source = static_cast<const char*>(q.data) + start * bytes_of(Config::kQueryType);
    if constexpr (!kConvertsQueries) {
      QueryTile::copy_row<kLanes>(shared_.tile.address(row, lane), source + lane * kChunkBytes,
                                  lane, exists);
    } else {
      const float factor = kScalesRows ? choose_factor(source, row, exists) : 1;
      FJ_NO_UNROLL
      for (int round = lane; round < kRounds; round += kLanes) {
        u32 pairs[2][4] = {};
        FJ_UNROLL
        for (int i = 0; exists && i < 8; ++i) {
          pairs[i % 2][i / 2] = read_pair(source, 8 * round + i, factor);
        }
        store_shared(shared_.tile.address(row, 2 * round), pairs[0]);
        store_shared(shared_.tile.address(row, 2 * round + 1), pairs[1]);
      }
    }
  }

  FJ_DEVICE static u32 read_pair(const char* row, int pair, float factor) {
    if constexpr (bytes_of(Config::kQueryType) == 1) {
      return from_fp8<Config::kQueryType>(reinterpret_cast<const unsigned short*>(row)[pair]);
    } else {
      const u32 bits = reinterpret_cast<const Words4*>(row)[pair / 4].at[pair % 4];
      if (!kScalesRows) return bits;
      return pack<FloatType::fp16>(from_16_bits(FloatType::bf16, bits) * factor,
                                   from_16_bits(FloatType::bf16, bits >> 16) * factor);
    }
  }

  // Leaves its inverse for the scores.
  FJ_DEVICE float choose_factor(const char* source, int row, bool exists) {
    constexpr int kBias = 127;
    constexpr int kTarget = 14;
    int exponent = kTarget + 1;
    FJ_NO_UNROLL
    for (int chunk = thread_index() % kLanes; exists && chunk < QueryTile::kChunks;
         chunk += kLanes) {
      const Words4 words = reinterpret_cast<const Words4*>(source)[chunk];
      FJ_UNROLL
      for (int i = 0; i < 8; ++i)
        exponent = greatest(exponent, words.at[i / 2] >> (7 + i % 2 * 16) & 0xff);
    }
    FJ_UNROLL
    for (int bit = 1; bit < kLanes; bit *= 2)
      exponent = greatest(exponent, shuffle_xor(exponent, bit));
    shared_.factors[row] = float_from_bits((exponent - kTarget) << 23);
    return float_from_bits((2 * kBias + kTarget - exponent) << 23);
  }

  Storage& shared_;
  Held held_ = {};
};

}  // namespace fj
