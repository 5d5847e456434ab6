// Kernels for the harness's own tests: right ones, and ones with a fault of each kind.
#pragma once

#include "common/fp8.cuh"
#include "parameters.cuh"
#include "ptx/copy.cuh"
#include "ptx/math.cuh"
#include "ptx/memory.cuh"
#include "ptx/tma.cuh"
#include "ptx/warp.cuh"
#include "ptx/wgmma.cuh"

namespace fj {

struct alignas(128) TensorMap {
  u64 opaque[16];
};

struct Maps {
  TensorMap a;
  TensorMap b;
};

struct Storage {
  char a[kTileBytes];
  char b[2 * kTileBytes];
  Barrier full;
  Barrier empty;
};

FJ_DEVICE Storage& prepare_storage() {
  Storage& storage = shared_storage<Storage>();
  if (thread_index() == 0) {
    storage.full.init(1);
    storage.empty.init(2);
  }
  sync_block();
  return storage;
}

// A transposed B comes as two slabs of 64 columns, an untransposed one as twice 64 rows.
FJ_DEVICE void load_operands(Storage& storage, const Maps& maps, bool transpose_b) {
  if (thread_index() != 0) return;
  storage.full.arrive_expecting(3 * kTileBytes);
  tma_load(shared_address(storage.a), maps.a, {}, storage.full);
  tma_load(shared_address(storage.b), maps.b, {}, storage.full);
  tma_load(shared_address(storage.b + kTileBytes), maps.b,
           {transpose_b ? 64 : 0, transpose_b ? 0 : 64}, storage.full);
}

template <FloatType Type, Source A, bool TransposeB>
FJ_DEVICE void multiply(const Arguments& arguments, const Maps& maps) {
  Storage& storage = prepare_storage();
  load_operands(storage, maps, TransposeB);
  if (arguments.flaw != Flaw::no_wait_for_load) storage.full.wait(0);

  const int lane = thread_index() % 32;
  const int first_row = thread_index() / 32 * 16;
  const u32 a = shared_address(storage.a);
  const u32 b = shared_address(storage.b) / 16 | kTileBytes / 16 << 16;
  float d[kColumns / 2];
  u32 registers[16];
  for (int step = 0; A == Source::registers && step < 4; ++step) {
    const int row = first_row + lane % 16;
    load_matrices(registers + 4 * step, a + row * 128 + ((2 * step + lane / 16) ^ row % 8) * 16);
  }
  if (arguments.flaw == Flaw::lone_wait && first_row == 16) wgmma_wait<0>();
  wgmma_fence();
  for (int step = 0; step < 4; ++step) {
    const u32 b_step = b + step * (TransposeB ? 128 : 2);
    if constexpr (A == Source::registers) {
      wgmma_registers<Type, kColumns, TransposeB>(d, registers + 4 * step, b_step, step > 0);
    } else {
      constexpr bool kTransposeA = A == Source::transposed;
      wgmma_shared<Type, kColumns, kTransposeA, TransposeB>(
          d, a / 16 + step * (kTransposeA ? 128 : 2), b_step, step > 0);
    }
  }
  wgmma_commit();
  if (arguments.flaw == Flaw::registers_reused) registers[0] = ~0U;
  if (arguments.flaw == Flaw::operand_reused && thread_index() == 0) storage.b[0] ^= 1;
  if (arguments.flaw != Flaw::no_wait_for_product) wgmma_wait<0>();

  for (int i = 0; i < kColumns / 2; ++i) {
    const int row = first_row + lane / 4 + i / 2 % 2 * 8;
    arguments.out[row * kColumns + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
  }
  storage.full.wait(0);
  wgmma_wait<0>();
}

// Adds the first box of one tensor to the other, through shared memory.
FJ_DEVICE void add_box(const Arguments& arguments, const Maps& maps) {
  Storage& storage = prepare_storage();
  if (thread_index() != 0) return;
  storage.full.arrive_expecting(kTileBytes);
  tma_load(shared_address(storage.a), maps.a, {}, storage.full);
  storage.full.wait(0);
  tma_add(maps.b, {}, shared_address(storage.a));
  tma_commit();
  if (arguments.flaw == Flaw::source_reused) storage.a[5] ^= 1;
  tma_wait_read();
}

// Each thread moves the first four of its eight numbers to the other four, by way of shared memory.
// Odd threads' sources do not exist.
FJ_DEVICE void copy_numbers(const Arguments& arguments) {
  float* own = arguments.out + 8 * thread_index();
  float* landed = &shared_storage<float>() + 4 * thread_index();
  copy_async<16>(shared_address(landed), own, thread_index() % 2 == 0);
  commit_copies();
  if (arguments.flaw == Flaw::target_reused) landed[1] = 0;
  await_copies<1>();
  if (arguments.flaw != Flaw::no_wait_for_copy) await_copies<0>();
  for (int i = 0; i < 4; ++i) own[4 + i] = landed[i];
  await_copies<0>();
}

// Blocks take turns from the last to the first, and warps write down the order in which they ran.
FJ_DEVICE void take_turns(const Arguments& arguments) {
  auto* turn = reinterpret_cast<int*>(arguments.out);
  while (load_acquire(turn) != num_blocks() - 1 - block_index()) pause();
  if (elect_one()) {
    const u64 place = atomic_add(reinterpret_cast<u64*>(arguments.out + 2), 1);
    arguments.out[4 + place] = static_cast<float>(block_index() * 4 + thread_index() / 32);
  }
  named_sync(1, 128);
  if (thread_index() == 0) add_release(turn, 1);
}

FJ_DEVICE void misbehave(const Arguments& arguments) {
  Storage& storage = prepare_storage();
  const int thread = thread_index();
  const bool culprit = block_index() == 1 && thread == 37;
  switch (arguments.flaw) {
    case Flaw::missing_arrival:
      if (thread == 0) storage.empty.arrive();
      if (thread >= 64) storage.empty.wait(0);
      break;
    case Flaw::wrong_barrier_count: named_sync(3, 160); break;
    case Flaw::missing_lane:
      if (!culprit) shuffle(thread, 0);
      break;
    case Flaw::too_many_registers: grow_registers<256>(); break;
    case Flaw::write_past_buffer: arguments.out[culprit ? 64 * kColumns : 0] = 0; break;
    case Flaw::read_before_buffer: arguments.out[0] = arguments.out[culprit ? -1 : 0]; break;
    case Flaw::write_past_shared:
      if (culprit) *reinterpret_cast<char*>(&storage + 1) = 0;
      break;
    case Flaw::misaligned:
      if (culprit) *reinterpret_cast<u64*>(arguments.out + 1) = 0;
      break;
    default: break;
  }
}

// Replaces each pair of numbers by what fp16 keeps of the first and bf16 of the second.
FJ_DEVICE void round_pairs(const Arguments& arguments) {
  float* pair = arguments.out + 2 * thread_index();
  pair[0] = from_fp16(pack<FloatType::fp16>(pair[0], 0));
  pair[1] = from_bf16(pack<FloatType::bf16>(0, pair[1]) >> 16);
}

// The same for e4m3 and e5m2.
FJ_DEVICE void round_pairs_to_fp8(const Arguments& arguments) {
  for (int i = thread_index(); i < 32 * kColumns; i += 128) {
    float* pair = arguments.out + 2 * i;
    pair[0] = from_fp16(widen_fp8<FloatType::e4m3>(pack_fp8<FloatType::e4m3>(pair[0], 1)));
    pair[1] = from_fp16(widen_fp8<FloatType::e5m2>(pack_fp8<FloatType::e5m2>(1, pair[1])) >> 16);
  }
}

// The same, as a card without the instructions does it.
FJ_DEVICE void round_pairs_by_arithmetic(const Arguments& arguments) {
  for (int i = thread_index(); i < 32 * kColumns; i += 128) {
    float* pair = arguments.out + 2 * i;
    pair[0] = from_fp16(widen_by_arithmetic<FloatType::e4m3>(fp8_bits<FloatType::e4m3>(pair[0])));
    pair[1] = from_fp16(
        widen_by_arithmetic<FloatType::e5m2>(fp8_bits<FloatType::e5m2>(pair[1]) << 8) >> 16);
  }
}

}  // namespace fj
