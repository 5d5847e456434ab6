#include "runtime/cuda/attention/cache_attention.hpp"

#include <algorithm>

#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {
namespace {

constexpr int kLeastKeysInRun = 256;
/// Beyond this many items for each block, a last wave that is not full hardly counts.
constexpr int kItemsPerBlock = 4;
constexpr int kInvariantSplits = 4;
constexpr int kInvariantSplitsOfOneQuery = 32;
constexpr std::size_t kOutlineBytes = 256;

/// For an even batch. Each item costs about a microsecond, so: the fewest that keep enough blocks
/// busy to use all of the memory's bandwidth, or else the most that are worth having.
int choose_splits(std::int64_t all_items, int most_worth, int blocks) {
  constexpr double kEnough = 0.85;
  const auto items =
      static_cast<int>(std::clamp<std::int64_t>(all_items, 1, kItemsPerBlock * blocks));
  const int most = std::min(kItemsPerBlock * blocks / items, most_worth);
  int splits = std::max(std::min(blocks / items, most), 1);
  const auto busy_share = [&] {
    const int waves = (items * splits + blocks - 1) / blocks;
    return 1.0 * items * splits / (waves * blocks);
  };
  while (splits < most && busy_share() < kEnough) ++splits;
  return splits;
}

/// Neighbouring heads lie side by side in memory, and neighbouring tiles of queries read the same
/// keys, so a few blocks take each run together.
int choose_lanes(int head_runs, int blocks) {
  int lanes = std::min({head_runs, blocks, 4});
  while (head_runs % lanes != 0 || blocks % lanes > blocks / 16) --lanes;
  return lanes;
}

/// That a query can meet.
int most_keys(const DecodeCall& call) {
  const fj::BlockLists& lists = call.problem.lists;
  return lists.q_block != 0 ? lists.cut.width * lists.kv_block : call.cache.capacity;
}

}  // namespace

CacheAttention::CacheAttention(PersistentKernel kernel, RowKernels rows, bool batch_invariant)
    : kernel_(std::move(kernel)), rows_(std::move(rows)), batch_invariant_(batch_invariant) {}

ItemShape CacheAttention::item_shape(const fj::Problem& problem) const {
  return {.heads = kernel_.packed_heads(problem)};
}

int CacheAttention::tile_queries(const fj::Problem& problem) const {
  return kernel_.tile_queries(item_shape(problem));
}

fj::Splitting CacheAttention::splitting(const DecodeCall& call) const {
  const KernelConfig& config = kernel_.config();
  const fj::Problem& problem = call.problem;
  const bool is_wide = config.value_dim > 256;
  fj::Splitting rule{};
  rule.tile_queries = fj::Divisor(tile_queries(problem));
  // A wide item's queries and result take as long as two tiles of keys.
  rule.item_cost = is_wide ? 2 : 1;
  rule.least_run = std::max(kLeastKeysInRun / config.tile_keys, 1) + rule.item_cost;
  rule.least_split = (rule.least_run + 1) / 2;
  rule.item_rows = static_cast<int>(
      std::min<std::int64_t>(config.tile_queries, std::int64_t{problem.q.rows} * problem.heads));
  rule.splits = std::max(call.num_splits, 1);
  if (call.num_splits == 0 && batch_invariant_) {
    rule.splits = kInvariantSplits;
    rule.more_splits = kInvariantSplitsOfOneQuery - kInvariantSplits;
  }
  rule.has_line = call.num_splits == 0 && !batch_invariant_ &&
                  most_keys(call) / config.tile_keys > rule.least_run;
  return rule;
}

std::size_t CacheAttention::part_rows(const DecodeCall& call, const fj::Splitting& rule) const {
  if (rule.has_line) return std::size_t{kItemsPerBlock} * kernel_.max_blocks() * rule.item_rows;
  if (rule.splits == 1) return 0;
  const fj::Problem& problem = call.problem;
  const auto rows = static_cast<double>(num_elements(kernel_.q_extents(problem, 1)));
  return checked_count(rule.splits * rows + 1.0 * rule.more_splits * problem.batch * problem.heads,
                       "rows in its splits");
}

std::size_t CacheAttention::splits_bytes(const DecodeCall& call) const {
  const fj::Splitting rule = splitting(call);
  const std::size_t rows = part_rows(call, rule);
  if (rows == 0) return 0;
  const std::size_t notes = rule.has_line ? rows / rule.item_rows : rows;
  return kOutlineBytes + notes * sizeof(fj::SplitNote) +
         rows * (kernel_.config().value_dim + 2) * sizeof(float);
}

void CacheAttention::run(const DecodeCall& call, fj::Interval queries, void* workspace,
                         char* splits, Stream stream) const {
  const KernelConfig& config = kernel_.config();
  const fj::Problem& problem = call.problem;
  const ItemShape item = item_shape(problem);
  fj::ForwardParameters p{};
  p.walk = kernel_.walk(problem, item, workspace);
  fj::WorkOrder& order = p.walk.order;
  if (order.num_items == 0) return;
  p.q = call.q, p.k = call.k, p.v = call.v, p.sinks = call.sinks;
  p.out = call.out, p.lse = call.lse, p.max_score = call.max_score;
  p.walk.descales = call.descales;
  p.walk.cache = call.cache;

  fj::Splitting& rule = p.walk.splitting = splitting(call);
  rule.queries = queries;
  const std::size_t rows = part_rows(call, rule);
  const int head_runs = problem.heads / item.heads;
  const int tiles = most_keys(call) / config.tile_keys;
  // The kernel counts the work indices itself. This bound gives the number of its blocks.
  const std::int64_t most_pieces =
      std::int64_t{order.num_items} * (rule.has_line ? tiles : rule.splits + rule.more_splits);
  const int blocks = static_cast<int>(std::min<std::int64_t>(most_pieces, kernel_.max_blocks()));
  if (!rule.has_line) checked_count(static_cast<double>(most_pieces), "splits");
  order.num_items = blocks;

  const int usual_queries =
      problem.q.rows / (problem.q.cu_seqlens != nullptr ? std::max(problem.batch, 1) : 1);
  rule.even_tiles = std::max(usual_queries - 1, 0) / rule.tile_queries.value() + 1;
  const std::int64_t items = std::int64_t{problem.batch} * rule.even_tiles * head_runs;
  const int even_splits =
      rule.has_line ? choose_splits(items, tiles / (rule.least_run - rule.item_cost), blocks)
                    : rule.splits;
  rule.even_splits = fj::Divisor(even_splits);
  rule.even_pieces = fj::Divisor(rule.even_tiles * head_runs * even_splits);
  rule.even_waves = static_cast<int>((items * even_splits + blocks - 1) / blocks);
  order.counter = static_cast<fj::u64*>(workspace);
  rule.lanes = fj::Divisor(choose_lanes(head_runs, blocks));
  rule.runs = fj::Divisor(blocks / rule.lanes.value());
  if (rows == 0) return kernel_.launch(p, call.bindings, workspace, nullptr, stream);

  rule.max_notes = static_cast<int>(rule.has_line ? rows / rule.item_rows : rows);
  rule.outline = reinterpret_cast<fj::SplitOutline*>(splits);
  rule.notes = reinterpret_cast<fj::SplitNote*>(splits + kOutlineBytes);
  const auto parts_of = [&](float* data, fj::i64 width) {
    return fj::Rows{data, width, item.heads * width, width, fj::FloatType::fp32};
  };
  auto* const parts = reinterpret_cast<float*>(rule.notes + rule.max_notes);
  float* const numbers = parts + rows * config.value_dim;
  p.parts = parts_of(parts, config.value_dim);
  p.parts_lse = {parts_of(numbers, 1), parts_of(numbers + rows, 1)};
  kernel_.launch(p, call.bindings, workspace, nullptr, stream);

  // A split joins as many fours of columns as it has written, and a thread takes a few.
  const int quads = config.value_dim / 4;
  const std::int64_t item_queries = std::min(rule.tile_queries.value(), problem.q.rows);
  const auto blocks_per_note = static_cast<int>(
      (item_queries * item.heads * quads - 1) / (fj::kSplitsPerLane * fj::kRowThreads) + 1);
  rows_.join_splits({rule.notes, rule.outline, fj::Divisor(blocks_per_note),
                     fj::Divisor(item.heads), fj::Divisor(quads), parts, p.parts_lse, call.out,
                     call.lse, call.sinks, queries & fj::Interval{1, rule.tile_queries.value()},
                     problem.q, problem.batch, problem.heads, call.cache},
                    std::min(rule.max_notes, (rule.has_line ? 2 : 8) * blocks), stream);
}

}  // namespace flashjit::detail
