// What the harness's own tests and their kernels agree on.
#pragma once

namespace fj {

constexpr int kTileBytes = 64 * 128;
// A product is 64 x 64 times 64 x this, which ends in the middle of a slab.
constexpr int kColumns = 88;
constexpr int kStorageBytes = 3 * kTileBytes + 16;

enum class Source : unsigned char { shared, transposed, registers };

enum class Flaw : unsigned char {
  none,
  no_wait_for_load,
  no_wait_for_product,
  registers_reused,
  lone_wait,
  operand_reused,
  source_reused,
  no_wait_for_copy,
  target_reused,
  missing_arrival,
  wrong_barrier_count,
  missing_lane,
  too_many_registers,
  write_past_buffer,
  read_before_buffer,
  write_past_shared,
  misaligned,
};

struct Arguments {
  float* out;
  Flaw flaw;
};

}  // namespace fj
