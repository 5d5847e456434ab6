#include "runtime/cuda/attention/query_gathering.hpp"

#include <algorithm>

#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {
namespace {

constexpr int kWarpThreads = 32;

/// The most that a chunk's parts take: about as much as dQ's sums in the backward pass. A small
/// call gets more, or its chunks would not repay their five launches.
std::size_t parts_budget(std::size_t one_for_each_query) {
  constexpr std::size_t kEnough = std::size_t{256} << 20;
  return std::max(one_for_each_query, std::min(16 * one_for_each_query, kEnough));
}

/// Of the largest chunk. No array is smaller for a larger call, or for more groups of lists.
struct Sizes {
  Sizes(const PersistentKernel& kernel, const fj::Problem& problem)
      : heads(kernel.packed_heads(problem)),
        planes(
            checked_count(static_cast<double>(kernel.num_batch_heads(problem, {heads})), "heads")),
        width(std::max(problem.lists.cut.width, 1)),
        bins(checked_count(
            1.0 * planes * count_slots(problem.kv, problem.lists.kv_block, problem.batch),
            "blocks of keys")) {
    const std::size_t row_bytes = fj::part_row_bytes(kernel.config().value_dim);
    const std::size_t queries = num_elements(kernel.q_extents(problem, 1));
    const std::size_t rows =
        std::min(queries * width, std::max(parts_budget(queries * row_bytes) / row_bytes,
                                           std::size_t{fj::kHeadsOfQuery} * width));
    parts_bytes = rows * row_bytes;
    entries = std::min<std::size_t>(rows / heads, kMaxCount / kWarpThreads);
    items = entries / fj::kEntriesInItem + std::min(bins, entries);
  }

  /// Points the arrays of `sorted` into `memory`, and returns their bytes.
  std::size_t place(fj::SortedLists& sorted, char* memory) const {
    std::size_t bytes = 0;
    const auto take = [&]<class T>(T*& array, std::size_t count) {
      if (memory != nullptr) array = reinterpret_cast<T*>(memory + bytes);
      bytes += aligned(count * sizeof(T));
    };
    take(sorted.totals, 1);
    take(sorted.counts, bins);
    take(sorted.starts, bins);
    take(sorted.ranks, entries);
    take(sorted.entries, entries);
    take(sorted.items, items);
    take(sorted.parts, parts_bytes);
    return bytes;
  }

  int heads, planes, width;
  std::size_t bins, parts_bytes, entries, items;
};

/// The size of equal pieces of `all`, of which none is larger than `most`.
int even_piece(int all, std::size_t most) {
  const std::size_t pieces = (all + most - 1) / most;
  return static_cast<int>((all + pieces - 1) / pieces);
}

Kernel load(const Module& module, const char* entry) {
  Kernel kernel = module.kernel(entry, fj::kRowThreads, 0);
  kernel.starts_early = true;
  return kernel;
}

}  // namespace

QueryGathering::QueryGathering(std::shared_ptr<Gpu> gpu, const Module& module)
    : gpu_(std::move(gpu)),
      count_entries_(load(module, "count_entries")),
      make_items_(load(module, "make_items")),
      place_entries_(load(module, "place_entries")),
      join_entries_(load(module, "join_entries")) {}

std::size_t QueryGathering::workspace_bytes(const PersistentKernel& kernel,
                                            const fj::Problem& problem) {
  fj::SortedLists unused{};
  return Sizes(kernel, problem).place(unused, nullptr);
}

void QueryGathering::run(const PersistentKernel& kernel, fj::ForwardParameters p,
                         const Bindings& bindings, void* workspace, char* own,
                         Stream stream) const {
  const fj::Problem& problem = p.walk.problem;
  const Sizes sizes(kernel, problem);
  fj::SortedLists& sorted = p.walk.sorted;
  sizes.place(sorted, own);
  sorted.width = fj::Divisor(sizes.width);
  // The kernel reads the number of its items from `totals`. This bound gives that of its blocks.
  p.walk.order.num_items = static_cast<int>(sizes.items);
  p.walk.order.counter = static_cast<fj::u64*>(workspace);
  if (sizes.bins != 0) gpu_->fill(sorted.counts, 0, sizes.bins * sizeof(fj::u64), stream);

  const auto start = [&](const Kernel& helper, int threads) {
    gpu_->start(helper, std::max(threads - 1, 0) / fj::kRowThreads + 1, stream, &p, &bindings);
  };
  const std::size_t lists = sizes.entries / sizes.width;
  const int rows = even_piece(problem.q.rows, lists);
  const int planes = even_piece(sizes.planes, lists / rows);
  for (sorted.first_plane = 0; sorted.first_plane < sizes.planes; sorted.first_plane += planes) {
    for (sorted.first_row = 0; sorted.first_row < problem.q.rows; sorted.first_row += rows) {
      sorted.planes = std::min(planes, sizes.planes - sorted.first_plane);
      sorted.rows = fj::Divisor(std::min(rows, problem.q.rows - sorted.first_row));
      start(count_entries_, sorted.num_entries());
      start(make_items_, sorted.planes * p.walk.order.kv_slots.value());
      start(place_entries_, sorted.num_entries());
      kernel.launch(p, bindings, workspace, nullptr, stream);
      start(join_entries_, sorted.num_lists() * kWarpThreads);
    }
  }
}

}  // namespace flashjit::detail
