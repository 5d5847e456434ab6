#include "runtime/distributed/move_batch.hpp"

#include "tests/distributed/helpers.hpp"

namespace flashjit::test {
namespace {

using distributed::detail::Move;
using distributed::detail::Payload;
using distributed::detail::Place;
using distributed::detail::Store;

struct Launches final : detail::RowOperations {
  void move_all(fj::MoveCalls calls, Stream) const override { sizes.push_back(calls.count); }
  void merge(const detail::MergeCall&, Stream) const override {}
  void append(const detail::SlotAppendCall&, Stream) const override {}
  void move(const detail::MoveCall&, Stream) const override {}
  void row_delta(const detail::DeltaCall&, Stream) const override {}
  void audit(const fj::AuditCall&, Stream) const override {}

  mutable std::vector<int> sizes;
};

/// The tensors in each launch, with two for each move.
std::vector<int> launches_of(const std::vector<Move>& moves) {
  const Launches launches;
  distributed::detail::MoveBatch batch(launches, nullptr);
  for (const Move& move : moves) {
    batch.add(move, {});
    batch.add(move, {});
  }
  batch.launch();
  batch.launch();
  return launches.sizes;
}

Move into(Store store, detail::Extent tokens, Payload payload = Payload::key_results) {
  return {payload, {tokens, {0, 4}}, Place{Store::inbox_0}, {{store}, true}};
}

TEST_CASE("moves share a launch only if their order cannot matter" *
          doctest::test_suite("schedules")) {
  const Move first = into(Store::accumulator, {0, 10});
  const Move second = into(Store::accumulator, {10, 20});
  const Move third = into(Store::caller, {20, 30});
  CHECK(launches_of({first, second, third}) == std::vector{6});
  CHECK(launches_of({first, second, third, into(Store::caller, {30, 40})}) == std::vector{6, 2});
  CHECK(launches_of({first, into(Store::caller, {0, 10}, Payload::query_results)}) ==
        std::vector{4});

  CHECK(launches_of({first, first}) == std::vector{2, 2});
  CHECK(launches_of({first, second, into(Store::caller, {9, 10})}) == std::vector{4, 2});
  CHECK(launches_of({first, into(Store::outbox_0, {10, 20}), third}) == std::vector{2, 2, 2});
}

}  // namespace
}  // namespace flashjit::test
