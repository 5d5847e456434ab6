// How one consumer passes a step's scores to another.
#pragma once

#include "common/scores.cuh"
#include "hopper/tile.cuh"

namespace fj {

// From each thread to its twin.
struct Handover {
  Floats4 fours[kScores / 4][kGroupThreads];

  FJ_DEVICE void write(const float (&s)[kScores]) {
    const u32 first = shared_address(&fours[0][thread_index() % kGroupThreads]);
    FJ_UNROLL
    for (int i = 0; i < kScores; i += 4) {
      store_shared(first + i / 4 * sizeof(fours[0]),
                   {bits_of(s[i]), bits_of(s[i + 1]), bits_of(s[i + 2]), bits_of(s[i + 3])});
    }
  }
  FJ_DEVICE void read(float (&s)[kScores]) const {
    FJ_UNROLL
    for (int i = 0; i < kScores; i += 4) {
      const Floats4 four = fours[i / 4][thread_index() % kGroupThreads];
      FJ_UNROLL
      for (int j = 0; j < 4; ++j) s[i + j] = four.at[j];
    }
  }
};

}  // namespace fj
