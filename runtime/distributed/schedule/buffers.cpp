#include "runtime/distributed/schedule/buffers.hpp"

namespace flashjit::distributed::detail {
namespace {

constexpr std::size_t kAlignment = 256;

/// The cells that each store must hold, by Payload and Store.
using Capacities = std::array<std::array<std::int64_t, kNumStores>, kNumPayloads>;

Capacities capacities_of(const Problem& problem, const Format& format, int rank,
                         const std::vector<Step>& steps) {
  Capacities capacities{};
  const auto reach = [&](Payload payload, const Region& region, Place place) {
    if (place.store == Store::caller) return;
    const Side side = side_of(payload);
    const std::int64_t end =
        place.store == Store::accumulator
            ? std::int64_t{problem.on(side).rows(rank)} * format.dimensions.heads_on(side)
            : place.cell + region.cells();
    std::int64_t& capacity = capacities[static_cast<int>(payload)][static_cast<int>(place.store)];
    capacity = std::max(capacity, end);
  };
  // Whatever is read has been written, so the writes alone give the sizes.
  for (const Step& step : steps) {
    for (const Move& move : step.moves) reach(move.payload, move.region, move.to.place);
    for (const Transfer& in : step.receives) reach(in.payload, in.region, in.place);
    for (const Compute& compute : step.computes) {
      for (const Side side : {Side::queries, Side::keys}) {
        reach(results_on(side), format.dimensions.region_of(compute.block, side),
              compute.results[static_cast<int>(side)].place);
      }
    }
  }
  return capacities;
}

}  // namespace

BufferLayout::BufferLayout(const Problem& problem, const Format& format, int rank,
                           const std::vector<Step>& steps) {
  const Dimensions& size = format.dimensions;
  const Capacities capacities = capacities_of(problem, format, rank, steps);
  for (int payload = 0; payload < kNumPayloads; ++payload) {
    for (int index = 0; index < kNumStores; ++index) {
      const auto store = static_cast<Store>(index);
      for (const Field& field : format.fields(static_cast<Payload>(payload), store)) {
        const bool own_delta = field.name == TensorName::delta && store == Store::caller;
        const std::int64_t cells = own_delta ? std::int64_t{problem.queries.rows(rank)} * size.heads
                                             : capacities[payload][index];
        add(field, store, cells * size.batch);
      }
    }
  }
}

void BufferLayout::add(const Field& field, Store store, std::int64_t vectors) {
  offsets_[static_cast<int>(field.name)][static_cast<int>(store)] = bytes_;
  const auto bytes = static_cast<std::size_t>(vectors * field.width * field.element_bytes);
  bytes_ += (bytes + kAlignment - 1) / kAlignment * kAlignment;
}

}  // namespace flashjit::distributed::detail
