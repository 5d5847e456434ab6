#include "runtime/cuda/attention/stored_ds.hpp"

#include <algorithm>

#include "runtime/cuda/attention/layout.hpp"
#include "support/extent.hpp"

namespace flashjit::detail {
namespace {

constexpr std::size_t kElementBytes = 2;
constexpr std::size_t kCellBytes = kElementBytes * fj::kCellSize * fj::kCellSize;
/// For each block. The first is enough for 4096 queries, and the second for 32768.
constexpr std::size_t kUsualBytes = 2 << 20, kMostBytes = 16 << 20;
/// With fewer items for each block, the end of each chunk would cost what the form gains.
constexpr double kLeastWaves = 2.5;

}  // namespace

StoredDs::StoredDs(const PersistentKernel& keys, const fj::Problem& problem, int item_heads)
    : heads_(static_cast<int>(keys.num_batch_heads(problem))),
      key_cell_bytes_(count_slots(problem.q, fj::kCellSize, problem.batch) * kCellBytes) {
  const KernelConfig& config = keys.config();
  const std::size_t blocks = keys.card_blocks();
  const auto is_enough = [&](std::size_t items) { return items >= kLeastWaves * blocks; };
  const std::size_t tiles = count_slots(problem.kv, config.tile_keys, problem.batch);
  head_bytes_ = tiles * (config.tile_keys / fj::kCellSize) * key_cell_bytes_;
  // It may take what the fused form's sums of dQ would, if that is of any use.
  const std::size_t query_bytes = sizeof(float) * heads_ * config.head_dim;
  const bool takes_more = is_enough(query_bytes / (kElementBytes * config.tile_keys));
  const std::size_t budget = std::clamp(takes_more ? query_bytes * problem.q.rows : 0,
                                        kUsualBytes * blocks, kMostBytes * blocks);
  most_bytes_ = std::min(budget, heads_ * std::min(head_bytes_, budget));
  if (most_bytes_ == 0) return;
  const Extent runs{0, heads_ / item_heads};
  const auto most_runs = static_cast<int>(budget / head_bytes_ / item_heads);
  if (most_runs == 0) return;
  const int chunks = runs.num_pieces(most_runs);
  const int chunk_runs = runs.num_pieces(chunks);
  if (chunks == 1 || is_enough(chunk_runs * tiles)) chunk_heads_ = chunk_runs * item_heads;
}

fj::Rows StoredDs::rows(void* data, fj::FloatType type) const {
  return {data, static_cast<fj::i64>(key_cell_bytes_ / kElementBytes), fj::kCellSize,
          static_cast<fj::i64>(head_bytes_ / kElementBytes), type};
}

}  // namespace flashjit::detail
