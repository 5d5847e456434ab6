// The memory-bound kernels round attention. Types and widths are run-time values, so one compile
// serves every variant.
#pragma once

#include "common/audit.cuh"
#include "common/chunk.cuh"
#include "common/fixed_point.cuh"
#include "common/join.cuh"
#include "common/merge.cuh"
#include "common/raise.cuh"
#include "common/tensor.cuh"
#include "ptx/barrier.cuh"
#include "ptx/warp.cuh"

namespace fj {

// The attention kernels go from the first batch entry to the last. Going the other way, a kernel
// starts with what the previous one left in L2, and leaves there what the next one starts with.
FJ_DEVICE u32 block_from_end() { return num_blocks() - 1 - block_index(); }

// The row that a group of kLanesPerRow lanes works on.
class RowPlace {
 public:
  static constexpr int kColumnsAtOnce = kLanesPerRow * Chunk::kSize;

  FJ_DEVICE explicit RowPlace(const RowExtents& extents, u32 block = block_from_end())
      : width_(extents.width) {
    index = block * u32{kRowThreads / kLanesPerRow} + thread_index() / kLanesPerRow;
    const u32 token = index / extents.heads;
    const u32 rows = greatest(extents.rows, 1);
    head = index % extents.heads;
    row = token % rows;
    batch_ = token / rows;
    exists = batch_ < extents.batch && extents.rows > 0;
  }

  FJ_DEVICE bool leads() const { return exists && thread_index() % kLanesPerRow == 0; }
  FJ_DEVICE i64 offset(const Rows& tensor) const { return offset_of(tensor, batch_, row, head); }
  FJ_DEVICE float& number(const Rows& tensor) const {
    return *row_of<float>(tensor, batch_, row, head);
  }

  FJ_DEVICE LogSumExp load(const LseRows& from) const {
    return from.rounded.data == nullptr ? LogSumExp{} : LogSumExp::load(from, batch_, row, head);
  }
  FJ_DEVICE void store(const LseRows& to, LogSumExp lse) const { lse.store(to, batch_, row, head); }

  // Calls visit(column) for every `Stride`th of the lane's chunks.
  template <int Stride = 1, class Visit>
  FJ_DEVICE void for_each_chunk(Visit visit) const {
    if (!exists) return;
    FJ_NO_UNROLL
    for (int column = thread_index() % kLanesPerRow * Chunk::kSize; column < width_;
         column += Stride * kColumnsAtOnce) {
      visit(column);
    }
  }

  // An absent tensor reads as zeros.
  FJ_DEVICE Chunk load(const Rows& tensor, int column) const {
    return tensor.data == nullptr ? Chunk{} : Chunk::load(tensor, offset(tensor) + column);
  }

  // Of a 16-bit tensor. Beyond the row it reads as zeros.
  FJ_DEVICE Words4 load_words(const Rows& tensor, int column) const {
    return column < width_ ? *Chunk::at<Words4, short>(tensor, offset(tensor) + column) : Words4{};
  }

  FJ_DEVICE void store(const Rows& tensor, int column, Chunk chunk) const {
    chunk.store(tensor, offset(tensor) + column);
  }

  u32 index;
  int row;
  int head;
  bool exists;

 private:
  int batch_;
  int width_;
};

// In a fixed order, with a few loads in flight.
FJ_DEVICE void add_other_parts(Chunk& sum, const Move& job, const RowPlace& place, int column) {
  constexpr int kBatch = 2;
  const Rows& source = job.call.source;
  const float* first = static_cast<const float*>(source.data) + place.offset(source) + column;
  const i64 stride = source.batch_stride * job.call.extents.batch;
  FJ_NO_UNROLL
  for (int part = 1; part < job.parts; part += kBatch) {
    Chunk chunks[kBatch] = {};
    FJ_UNROLL
    for (int i = 0; i < kBatch; ++i) {
      if (part + i < job.parts)
        chunks[i] = *reinterpret_cast<const Chunk*>(first + (part + i) * stride);
    }
    FJ_UNROLL
    for (const Chunk& chunk : chunks) sum.add(chunk, 1);
  }
}

FJ_DEVICE Chunk from_raw_dq(Chunk raw, float scale) {
  Chunk chunk;
  FJ_UNROLL
  for (int i = 0; i < Chunk::kSize; ++i) chunk[i] = raw[i % 2 * 4 + i / 2] * scale;
  return chunk;
}

FJ_DEVICE void move(const Move& job, u32 block) {
  const MoveCall& call = job.call;
  const RowPlace place(call.extents, block);
  if (call.extents.width == 1) {
    if (!place.leads()) return;
    const float value = call.source.data == nullptr ? 0 : place.number(call.source);
    place.number(call.target) = call.add ? place.number(call.target) + value : value;
    return;
  }
  place.for_each_chunk([&](int column) {
    Chunk chunk = place.load(call.source, column);
    if (job.is_raw_dq) chunk = from_raw_dq(chunk, job.scale);
    if (job.parts > 1) add_other_parts(chunk, job, place, column);
    if (call.add) chunk.add(place.load(call.target, column), 1);
    place.store(call.target, column, chunk);
  });
}

FJ_DEVICE void move_rows(const MoveCalls& calls) {
  const u32 block = block_from_end();
  int i = 0;
  while (block >= calls.first_block[i + 1]) ++i;
  move(calls.at[i], block - calls.first_block[i]);
}

// A row's lanes share its parts' log-sum-exps. Gives the whole's, and leaves each part's weight.
FJ_DEVICE LogSumExp weigh_parts(const MergeCall& call, const RowPlace& place, float* weights) {
  constexpr int kEach = kMaxMergeParts / kLanesPerRow;
  const auto part_at = [](int i) { return i * kLanesPerRow + thread_index() % kLanesPerRow; };
  LogSumExp sink;
  if (call.sinks.data != nullptr) sink = {read_number(call.sinks, place.head + call.head_offset)};
  LogSumExp own[kEach];
  bool is_bare[kEach] = {};
  float top = sink.rounded;
  FJ_UNROLL
  for (int i = 0; i < kEach; ++i) {
    if (!place.exists || part_at(i) >= call.count) continue;
    const LseRows& rows = call.parts[part_at(i)].lse;
    own[i] = place.load(rows);
    is_bare[i] = rows.residual.data == nullptr || own[i].residual != own[i].residual;
    if (is_bare[i] || own[i].rounded == -infinity()) own[i].residual = 0;
    top = fmaxf(top, own[i].rounded);
  }
  FJ_UNROLL
  for (int bit = 1; bit < kLanesPerRow; bit *= 2) top = fmaxf(top, shuffle_xor(top, bit));
  if (top == -infinity()) top = 0;

  float shares[kEach];
  float sum = 0;
  int unknown = 0;  // parts that count, and whose residual would
  FJ_UNROLL
  for (int i = 0; i < kEach; ++i) {
    sum += shares[i] = own[i].sum_below(top);
    is_bare[i] = is_bare[i] && shares[i] > 0 && is_finite_from(kNeedsResidual, top);
    unknown += is_bare[i] ? 1 : 0;
  }
  FJ_UNROLL
  for (int bit = 1; bit < kLanesPerRow; bit *= 2) {
    sum += shuffle_xor(sum, bit);
    unknown += shuffle_xor(unknown, bit);
  }
  sum += sink.sum_below(top);
  FJ_UNROLL
  for (int i = 0; i < kEach; ++i) {
    weights[part_at(i)] = shares[i] == 0 ? 0 : shares[i] / sum;
    if (!is_bare[i] || shares[i] == sum) continue;
    raise_fault(call.faults, {FaultKind::part_residual, place.head,
                              static_cast<int>(bits_of(own[i].rounded)), part_at(i), place.row});
  }
  LogSumExp whole = LogSumExp::of(top, sum);
  if (unknown > 0) whole.residual = float_from_bits(0x7fc00000U);  // NaN
  return whole;
}

FJ_DEVICE void merge_rows(const MergeCall& call) {
  const RowPlace place(call.extents);
  float* weights = shared_storage<MergeWeights>()[thread_index() / kLanesPerRow];
  const LogSumExp whole = weigh_parts(call, place, weights);
  sync_warp();
  if (place.leads()) place.store(call.lse, whole);
  place.for_each_chunk([&](int column) {
    Chunk sum{};
    FJ_NO_UNROLL
    for (int part = 0; part < call.count; part += 2) {
      const auto load = [&](int i) {
        return weights[i] == 0 ? Chunk{} : place.load(call.parts[i].out, column);
      };
      const Chunk chunks[] = {load(part), load(part + 1)};
      sum.add(chunks[0], weights[part]);
      sum.add(chunks[1], weights[part + 1]);
    }
    place.store(call.out, column, sum);
  });
}

FJ_DEVICE void compute_deltas(const DeltaCall& call, const RowPlace& place) {
  float sum = 0;
  const auto add = [&](Chunk out, Chunk dout) {
    FJ_UNROLL
    for (int i = 0; i < Chunk::kSize; ++i) sum += out[i] * dout[i];
  };
  if (const FloatType type = call.out.type; type != FloatType::fp32 && call.dout.type == type) {
    // A conversion waits for its load, so all four loads come first.
    place.for_each_chunk<2>([&](int column) {
      const int next = column + RowPlace::kColumnsAtOnce;
      const Words4 words[] = {place.load_words(call.out, column),
                              place.load_words(call.dout, column), place.load_words(call.out, next),
                              place.load_words(call.dout, next)};
      add(Chunk::widened(type, words[0]), Chunk::widened(type, words[1]));
      add(Chunk::widened(type, words[2]), Chunk::widened(type, words[3]));
    });
  } else {
    place.for_each_chunk(
        [&](int column) { add(place.load(call.out, column), place.load(call.dout, column)); });
  }
  FJ_UNROLL
  for (int bit = 1; bit < kLanesPerRow; bit *= 2) sum += shuffle_xor(sum, bit);
  if (!place.leads()) return;
  place.number(call.delta) = call.dlse.data == nullptr ? sum : sum - place.number(call.dlse);
}

// In this lane's share of the row. The weights of a row without any do not matter.
FJ_DEVICE bool has_gradient(const DeltaCall& call, const RowPlace& place) {
  bool found = call.dlse.data != nullptr && place.number(call.dlse) != 0;
  place.for_each_chunk([&](int column) {
    Chunk dout = place.load(call.dout, column);
    FJ_UNROLL
    for (int i = 0; i < Chunk::kSize; ++i) found |= dout[i] != 0;
  });
  return found;
}

FJ_DEVICE void prepare_backward(const PrepareCall& call) {
  // One block must wait in any case, as the next kernel waits only for this one.
  if (!call.overlaps_previous || block_index() == 0) wait_for_previous_kernel();
  const i64 chunks = call.zero_bytes / sizeof(Words4);
  const i64 share = (chunks / kRowThreads / num_blocks() + 1) * kRowThreads;
  const i64 first = block_from_end() * share;
  const i64 end = first + share < chunks ? first + share : chunks;
  FJ_NO_UNROLL
  for (i64 i = first + thread_index(); i < end; i += kRowThreads)
    static_cast<Words4*>(call.zeros)[i] = {};
  const RowPlace place(call.deltas.extents);
  const bool is_bare = call.deltas.bare_lse.data != nullptr && place.exists;
  const float lse = is_bare ? place.number(call.deltas.bare_lse) : 0;
  compute_deltas(call.deltas, place);
  if (call.large_row == nullptr) {
    if (is_finite_from(kNeedsResidual, lse) && has_gradient(call.deltas, place)) {
      raise_fault(call.faults,
                  {FaultKind::residual, place.head, static_cast<int>(bits_of(lse)), 0, place.row});
    }
  } else if (place.leads()) {
    place.number(call.residuals) = 0;
    if (is_finite_from(call.large, lse)) *call.large_row = place.index;
  }
}

// A block for each head of the whole problem, which sums in a fixed order.
FJ_DEVICE void sum_sink_gradient(const SinkGradientCall& call) {
  const Problem& problem = call.problem;
  const int head = block_index() - problem.head_offset;
  const bool packed = problem.q.cu_seqlens != nullptr;
  const auto row_of_sequence = [&](int sequence) {
    const int token = clamped(problem.q.cu_seqlens[sequence], 0, problem.q.total);
    return clamped(token - problem.q.start, 0, problem.q.rows);
  };
  const int first = packed ? row_of_sequence(0) : 0;
  const u32 rows = greatest(packed ? row_of_sequence(problem.batch) - first : problem.q.rows, 0);
  const u32 count = head < 0 || head >= problem.heads ? 0 : packed ? rows : rows * problem.batch;

  const float sink = read_number(call.sinks, block_index());
  float sum = 0;
  constexpr int kInFlight = 8;  // one block has the whole head, so only latency limits it
  FJ_NO_UNROLL
  for (u32 start = thread_index(); start < count; start += kInFlight * kRowThreads) {
    LogSumExp lses[kInFlight];
    float deltas[kInFlight];
    FJ_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      const u32 i = start + j * kRowThreads < count ? start + j * kRowThreads : start;
      lses[j] = LogSumExp::load(call.lse, i / rows, first + i % rows, head);
      deltas[j] = *row_of<float>(call.delta, i / rows, first + i % rows, head);
    }
    FJ_UNROLL
    for (int j = 0; j < kInFlight; ++j) {
      if (start + j * kRowThreads >= count || lses[j].rounded == -infinity()) continue;
      sum -= fast_exp2((sink - lses[j].rounded - lses[j].residual) * kLog2E) * deltas[j];
    }
  }
  auto& sums = shared_storage<float[kRowThreads]>();
  for (int active = kRowThreads / 2; active > 0; active /= 2) {
    if (thread_index() >= active && thread_index() < 2 * active) sums[thread_index()] = sum;
    sync_block();
    if (thread_index() < active) sum += sums[thread_index() + active];
  }
  if (thread_index() != 0) return;
  float& target = static_cast<float*>(call.dsinks.data)[block_index() * call.dsinks.stride];
  target = call.add ? target + sum : sum;
}

FJ_DEVICE void audit_call(const AuditCall& call) {
  run_audit(call, i64{block_index()} * kRowThreads + thread_index(),
            i64{num_blocks()} * kRowThreads);
}

// A block for each 64 rows of a head. A thread gathers 16 columns of a row; its neighbours read the
// next rows, which lie next to them.
FJ_DEVICE void transpose_bytes(const TransposeCall& call) {
  const RowExtents& extents = call.extents;
  const int tiles = (extents.rows + kTransposeTile - 1) / kTransposeTile;
  const int row = block_index() % tiles * kTransposeTile + thread_index() % kTransposeTile;
  const int head = block_index() / tiles % extents.heads;
  const int batch = block_index() / tiles / extents.heads;
  if (row >= extents.rows) return;
  const unsigned char* source = row_of<unsigned char>(call.source, batch, row, head);
  for (int column = thread_index() / kTransposeTile * 16; column < extents.width;
       column += kRowThreads / kTransposeTile * 16) {
    Words4 words{};
    FJ_UNROLL
    for (int i = 0; i < 16; ++i)
      words.at[i / 4] |= u32{source[(column + i) * call.column_stride]} << i % 4 * 8;
    *reinterpret_cast<Words4*>(row_of<char>(call.target, batch, row, head) + column) = words;
  }
}

FJ_DEVICE void end_gradient(const GradientEndCall& call) {
  const i64 element = i64{block_index()} * kRowThreads + thread_index();
  if (element >= call.num_elements) return;
  float sum = call.gradient.values[element];
  if (call.gradient.fixed_point != nullptr) sum += fixed_point_sum(call.gradient, element);
  if (call.rounded == nullptr) {
    call.gradient.values[element] = sum;
  } else {
    call.rounded[element] = static_cast<unsigned short>(call.type == FloatType::bf16
                                                            ? pack<FloatType::bf16>(sum, 0.0F)
                                                            : pack<FloatType::fp16>(sum, 0.0F));
  }
}

}  // namespace fj
