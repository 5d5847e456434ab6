// Hopper's own launch parameters: tensor maps, stream-K and the clearing of dQ.
#include "generator/launcher.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "generator/hopper/rules.hpp"
#include "templates/hopper/parameters.cuh"

namespace flashjit::detail::hopper {
namespace {

/// Describes `tensor` for copies of `box_rows` rows from each of `box_heads` heads. An empty one is
/// never read, but the driver still wants an address.
void encode(const Launch& launch, fj::TensorMap& map, const fj::Rows& tensor, bool empty, int width,
            int box_rows, std::uint32_t box_heads = 1) {
  constexpr int kSwizzleBytes = 128;
  constexpr std::uint64_t kOffsets = 1ULL << fj::kMapOffsetBits;
  const std::uint32_t element_bytes = fj::bytes_of(tensor.type);
  const auto rows = static_cast<std::uint32_t>(box_rows);
  const std::uint64_t head_bytes = box_heads > 1 ? tensor.head_stride * element_bytes : 16;
  launch.encode(
      &map, {.element = static_cast<TensorMapSpec::Element>(element_bytes / 2),
             .base = empty ? launch.workspace : tensor.data,
             .extents = {static_cast<std::uint64_t>(width), rows, kOffsets, kOffsets, box_heads},
             .strides_bytes = {static_cast<std::uint64_t>(tensor.row_stride) * element_bytes,
                               fj::kMapUnitBytes, fj::kMapUnitBytes * kOffsets, head_bytes},
             .box = {kSwizzleBytes / element_bytes, rows, 1, 1, box_heads}});
}

/// The rows of a box that copies from pages. If it does not divide them, or they may start anywhere
/// in a tile, up to two boxes of a tile come a row at a time, and so it is small.
int page_box_rows(const fj::CacheIndex& cache, int tile_keys) {
  const int page = cache.page_rows.value();
  const int uneven = page >= 32 ? 16 : std::min<int>(std::bit_floor<unsigned>(page), 8);
  return cache.left_padding != nullptr ? uneven : std::max(std::gcd(page, tile_keys), uneven);
}

class HopperLauncher final : public Launcher {
 public:
  explicit HopperLauncher(Config config) : c_(std::move(config)) {}

  [[nodiscard]] std::size_t handoff_bytes(std::int64_t items, int blocks) const override {
    const std::size_t warps = uses_stream_k(items, blocks) ? consumers(c_) * kGroupWarps : 0;
    return warps * blocks * fj::handoff_bytes(summed_columns(c_));
  }

  [[nodiscard]] std::size_t dq_bytes(std::size_t batch_heads) const override {
    return c_.clear_dq_ahead != 0 ? sizeof(int) * batch_heads : 0;
  }

  [[nodiscard]] DqSums dq_sums(const fj::WorkOrder& order, int blocks) const override {
    if (c_.clear_dq_ahead == 0 || order.num_items == 0) return {order.num_batch_heads, c_.fused};
    // An item must find its (batch, head) cleared by the work indices before its own, less each
    // block's first.
    const int widest = std::max(order.swizzle_size.value(), order.last_swizzle_size.value());
    return {widest + (blocks - 1) / order.kv_slots.value() + 1, c_.fused};
  }

  void start(const fj::ForwardParameters& common, const Launch& launch) const override {
    fj::HopperForward p{{}, common};
    const fj::CacheIndex& cache = p.walk.cache;
    const bool decodes = c_.kind == KernelKind::decode;
    const bool no_keys =
        decodes ? cache.entries == 0 || cache.capacity == 0 : p.walk.problem.kv.rows == 0;
    const bool is_paged = cache.page_table != nullptr;
    p.box_rows = is_paged ? page_box_rows(cache, c_.tile_keys) : c_.tile_keys;
    p.boxes_in_page = fj::Divisor((cache.page_rows.value() + p.box_rows - 1) / p.box_rows);
    if (c_.block_size.q == 1) p.q = fj::heads_as_rows(p.q);
    if (c_.gathers_rows()) {
      encode(launch, p.q_map, p.q, false, c_.head_dim, fj::kHeadsOfQuery);
    } else if (!decodes || c_.gathers_keys()) {
      const int stacked = c_.packs_heads() ? 1 : p.walk.order.heads_per_item;
      const int rows = std::min(c_.tile_queries / stacked, kGroupRows);
      encode(launch, p.q_map, p.q, false, c_.head_dim, rows, kGroupRows / rows);
    }
    const int front = front_columns(c_);
    if (!no_keys) p.k.data = static_cast<char*>(p.k.data) + front * size_of(c_.types.key);
    const auto encode_keys = [&](fj::TensorMap& k_map, fj::TensorMap& v_map, int box_rows) {
      encode(launch, k_map, p.k, no_keys, c_.head_dim - front, box_rows);
      encode(launch, v_map, p.v, no_keys, front != 0 ? front : c_.value_dim, box_rows);
    };
    encode_keys(p.k_map, p.v_map, p.box_rows);
    if (is_paged && (cache.left_padding != nullptr || cache.page_rows.value() % p.box_rows != 0))
      encode_keys(p.k_row_map, p.v_row_map, 1);
    if (c_.staged_output != 0 && p.out.type != fj::FloatType::fp32) {
      const int rows = std::min(c_.tile_queries / p.walk.order.heads_per_item, kGroupRows);
      encode(launch, p.out_map, p.out, false, c_.value_dim, rows, kGroupRows / rows);
    }
    p.stream_k = divide_last_wave(p.walk.order, launch);
    launch.run(&p);
  }

  void start(const fj::BackwardParameters& common, const Launch& launch) const override {
    fj::HopperBackward p{{}, common};
    const bool no_queries = p.walk.problem.q.rows == 0;
    const bool no_keys = p.walk.problem.kv.rows == 0;
    int q_box = c_.keys_outer() ? c_.tile_queries.value : kGroupRows;
    int dq_box = kGroupRows;
    if (c_.packs_heads()) p.q = fj::heads_as_rows(p.q), p.dout = fj::heads_as_rows(p.dout);
    if (c_.gathers_queries) {
      q_box = dq_box = fj::kHeadsOfQuery;
      for (fj::Rows* rows : {&p.dq, &p.delta, &p.lse.rounded, &p.lse.residual}) {
        *rows = fj::heads_as_rows(*rows);
      }
    }
    encode(launch, p.q_map, p.q, no_queries, c_.head_dim, q_box);
    encode(launch, p.dout_map, p.dout, no_queries, c_.value_dim, q_box);
    encode(launch, p.k_map, p.k, no_keys, c_.head_dim, c_.tile_keys);
    encode(launch, p.v_map, p.v, no_keys, c_.value_dim, c_.tile_keys);
    if (c_.kind == KernelKind::backward_ds)
      encode(launch, p.ds_map, p.ds, false, fj::kCellSize, fj::kCellSize);
    if (c_.fused) encode(launch, p.dq_map, p.dq, no_queries, c_.head_dim, dq_box);
    if (launch.dq_part != nullptr) {
      const DqSums sums = dq_sums(p.walk.order, launch.max_blocks);
      p.cleared_batch_heads = sums.cleared_batch_heads;
      if (p.cleared_batch_heads < p.walk.order.num_batch_heads) {
        p.cleared_shares = reinterpret_cast<int*>(launch.dq_part);
      }
    }
    // Parts of several heads' walks would be summed in another order.
    if (p.walk.order.heads_per_item == 1) p.stream_k = divide_last_wave(p.walk.order, launch);
    launch.run(&p);
    p.finds_dv = c_.keys_outer() && halves_columns(c_) && !c_.values_in_keys;
    if (p.finds_dv) launch.run(&p);
  }

 private:
  [[nodiscard]] fj::StreamK divide_last_wave(fj::WorkOrder& order, const Launch& launch) const {
    const int items = order.num_items;
    const int blocks = launch.max_blocks;
    if (!uses_stream_k(items, blocks)) return {};
    order.num_items += blocks;
    // As late as can be, since blocks that are in step share their reads of L2.
    return {(items / blocks - 1) * blocks, blocks, launch.handoffs};
  }

  // No first part may be in the first wave: that is not drawn, so its block might not have started.
  // A mask could leave a first part nothing to see, and the second would then round differently.
  [[nodiscard]] bool uses_stream_k(std::int64_t items, int blocks) const {
    return c_.relay != 0 && !c_.masked && !c_.skips_hidden_scores && !c_.ordered_dq() &&
           items > std::int64_t{2} * blocks;
  }

  Config c_;
};

}  // namespace

std::shared_ptr<const Launcher> make_launcher(const Config& c) {
  return std::make_shared<HopperLauncher>(c);
}

}  // namespace flashjit::detail::hopper
