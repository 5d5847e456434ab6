// Each rank on a thread of its own, as a program would drive it.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdlib>
#include <latch>
#include <thread>

#include "runtime/distributed/transport/agreement.hpp"
#include "runtime/distributed/transport/audit.hpp"
#include "runtime/distributed/transport/nccl_api.hpp"
#include "tests/distributed/rank.hpp"

namespace flashjit::test {
namespace {

using distributed::Communicator;

const Variant kVariant = Variant{}.head_dim(64).mask(dsl::causal()).sinks(true);
const Description kDescription{.heads = 2, .seq_q = 60};

void on_ranks(int ranks, const std::function<void(Communicator)>& body) {
  std::vector<std::jthread> threads;
  for (Communicator& each : Communicator::in_process(engine(), ranks)) {
    threads.emplace_back(
        [&body, own = std::move(each)]() mutable { CHECK_NOTHROW(body(std::move(own))); });
  }
}

}  // namespace

TEST_CASE("strided tensors and views of one projection work as a rank's own") {
  for (const Memory memory : {Memory::contiguous, Memory::padded, Memory::projection}) {
    on_ranks(3, [&](const Communicator& communicator) {
      verify_rank(communicator, {.heads = 6, .kv_heads = 3, .seq_q = 50, .memory = memory});
    });
  }
}

TEST_CASE("ranks that disagree at planning all learn the difference, and can go on") {
  on_ranks(3, [](const Communicator& communicator) {
    const auto refusal = [&](const Variant& variant, const Shape& shape, Schedule schedule) {
      return error_of<InvalidArgument>([&] {
        if (communicator.rank() == 2) {
          distributed::Plan(communicator, variant, shape, {.schedule = schedule});
        } else {
          distributed::Plan(communicator, kVariant, {1, 2, 2, 60}, {.schedule = Schedule::ring});
        }
      });
    };
    check_mentions(refusal(kVariant, {1, 2, 2, 61}, Schedule::ring),
                   "seq_q is 60 on rank 0 but 61 on rank 2");
    check_mentions(refusal(kVariant, {1, 2, 2, 60}, Schedule::zigzag),
                   "the schedule is ring on rank 0 but zigzag on rank 2");
    check_mentions(refusal(kVariant.dtype(fp16), {1, 2, 2, 60}, Schedule::ring),
                   "dtype is bf16 on rank 0 but fp16 on rank 2");
    check_mentions(refusal(kVariant.mask(true), {1, 2, 2, 60}, Schedule::ring),
                   "on rank 0 but true on rank 2");
    check_mentions(refusal(kVariant, {1, 3, 2, 60}, Schedule::ring), "multiple of kv_heads");
    const std::int64_t own = 10 * communicator.rank();
    CHECK(communicator.all_gather({&own, 1}) == std::vector<std::int64_t>{0, 10, 20});
  });
}

TEST_CASE("one rank's wrong call is an error on all ranks") {
  on_ranks(3, [](const Communicator& communicator) {
    const Problem whole(kVariant, kDescription);
    const Rank rank(whole, communicator, {.schedule = Schedule::lightseq});
    const Buffer workspace = engine().allocate(rank.plan.workspace_bytes());
    const bool odd_one = communicator.rank() == 1;
    const auto refusal = [&](const std::function<void(ForwardArguments&, Workspace&)>& spoil) {
      ForwardArguments arguments = rank.own.forward_arguments();
      Workspace memory = workspace;
      if (odd_one) spoil(arguments, memory);
      return error_of<InvalidArgument>([&] { rank.plan.forward(arguments, memory); });
    };
    check_mentions(refusal([](auto& a, auto&) { a.scale = 0.5; }),
                   "scale is 0.125 on rank 0 but 0.5 on rank 1");
    check_mentions(refusal([](auto& a, auto&) { a.k = a.v = a.k.slice(1, 0, 19); }),
                   "k has 19 tokens; expected 20");
    check_mentions(refusal([](auto& a, auto&) { a.placement.q.start = 20; }),
                   "the schedule places the tokens");
    check_mentions(refusal([](auto& a, auto&) { a.partial = true; }),
                   "neither partial nor previous");
    check_mentions(refusal([](auto&, auto& w) { w.bytes = 1; }), "the workspace has 1 bytes");
    check_mentions(error_of<InvalidArgument>([&] { odd_one ? rank.backward() : rank.forward(); }),
                   "the call is forward on rank 0 but backward on rank 1");
    rank.forward();
  });
}

TEST_CASE("a call cannot widen the window that the schedule was made for") {
  const Variant variant = kVariant.mask(dsl::window(dsl::scalar<int>("left", 5), 0));
  Problem problem(variant, kDescription);
  problem.scalars = {{"left", 40}};
  const distributed::Rehearsal rehearsal(engine(), variant, {1, 2, 2, 60}, 2);
  check_mentions(error_of<InvalidArgument>([&] { rehearsal.forward(problem.forward_arguments()); }),
                 "'left' is 40, but the schedule skips blocks for 5");
}

TEST_CASE("lists of blocks and prepared masks are refused") {
  const Shape shape{1, 2, 2, 60};
  check_mentions(error_of<InvalidArgument>([&] {
                   const distributed::Rehearsal none(engine(), kVariant.block_size(64, 64), shape,
                                                     2);
                 }),
                 "the variant has a block_size");
  Problem problem(kVariant, kDescription);
  const distributed::Rehearsal rehearsal(engine(), kVariant, shape, 2,
                                         {.plan = {.backward = true}});
  const auto check_refused = [&](const char* message) {
    check_mentions(
        error_of<InvalidArgument>([&] { rehearsal.forward(problem.forward_arguments()); }),
        message);
    check_mentions(
        error_of<InvalidArgument>([&] { rehearsal.backward(problem.backward_arguments()); }),
        message);
  };
  problem.prepare_mask();
  check_refused("expected no prepared_mask");
  problem.indices = {engine(), DType::int32, {1, 1, 1, 1}};
  check_refused("blocks.indices is given");
}

TEST_CASE("a peer that leaves is an error at once") {
  on_ranks(3, [](const Communicator& communicator) {
    const Problem whole(kVariant, kDescription);
    const Rank rank(whole, communicator, {.schedule = Schedule::ring});
    if (communicator.rank() == 0) return;
    check_mentions(error_of<PlatformError>([&] { rank.forward(); }), "rank 0 has left");
    check_mentions(error_of<PlatformError>([&] { rank.forward(); }), "make a new one");
  });
}

TEST_CASE("a silent peer is an error after the timeout") {
  std::latch finished(3);
  on_ranks(3, [&](const Communicator& communicator) {
    const std::shared_ptr<void> stay(nullptr, [&](void*) { finished.arrive_and_wait(); });
    const Problem whole(kVariant, kDescription);
    const Rank rank(whole, communicator, {.schedule = Schedule::ring});
    communicator.set_timeout(0.5);
    if (communicator.rank() == 0) return;
    check_mentions(error_of<PlatformError>([&] { rank.forward(); }),
                   "timed out after 0.5 s waiting for rank 0");
  });
}

TEST_CASE("a call that ends after a failure gives NaN" * doctest::test_suite("small")) {
  const std::vector<Communicator> ranks = Communicator::in_process(engine(), 1);
  distributed::detail::Transport& transport = *detail::Internals::transport(ranks[0]);
  const Array result(engine(), bf16, {2, 3, 2, 8});
  distributed::detail::Audit audit;
  audit.results.results[0] = {result.device().data, 48, 16, 8, fj::FloatType::bf16};
  audit.results.extents[0] = {2, 3, 2, 8};
  const auto nans_after_a_call = [&] {
    result.fill(1);
    result.upload();
    audit.begin(transport, nullptr);
    audit.end(transport, nullptr);
    engine().synchronize();
    result.fetch();
    return std::ranges::count_if(result.values(), [](double value) { return std::isnan(value); });
  };
  CHECK(nans_after_a_call() == 0);
  transport.alarm().raise("a test", true);
  CHECK(nans_after_a_call() == 96);
  CHECK(transport.alarm().record()->ended == 2);
}

TEST_CASE("as many multiprocessors stay free as NCCL's variables make it take") {
  const auto with = [](const char* variable, const char* value) {
    setenv(variable, value, 1);
    const int count = detail::nccl::multiprocessors_for(8);
    unsetenv(variable);
    return count;
  };
  CHECK(with("NCCL_MAX_CTAS", "2") == 2);
  CHECK(with("NCCL_MAX_CTAS", "12") == 16);
  CHECK(with("NCCL_MIN_CTAS", "4") == 8);
  CHECK(with("NCCL_MIN_CTAS", "32") == 32);
  CHECK(with("NCCL_MIN_NCHANNELS", "1000") == 64);
  CHECK(with("NCCL_MAX_CTAS", "many") == 8);
}

TEST_CASE("texts longer than one message are gathered whole") {
  const auto text_of = [](int rank) {
    return std::string(std::size_t{5000} * rank, static_cast<char>('a' + rank));
  };
  on_ranks(3, [&](const Communicator& communicator) {
    CHECK(distributed::detail::gather_texts(*detail::Internals::transport(communicator),
                                            text_of(communicator.rank())) ==
          std::vector{text_of(0), text_of(1), text_of(2)});
  });
}

TEST_CASE("bad communicators and shards are refused by name") {
  const auto refusal = error_of<InvalidArgument>;
  check_mentions(
      refusal([] { (void)Communicator::in_process(engine(), 2, {.timeout_seconds = 0}); }),
      "timeout_seconds is 0");
  if (!on_gpu())
    check_mentions(refusal([] { (void)Communicator::nccl(engine(), {}, 0, 1); }),
                   "needs an engine on a GPU");
  const Array whole(engine(), bf16, {1, 10, 2, 8});
  const Array local(engine(), bf16, {1, 4, 2, 8});
  const auto tokens = distributed::tokens_of(Schedule::zigzag, 10, 2, 0);
  check_mentions(
      refusal([&] { distributed::shard(engine(), tokens, 1, whole.device(), local.device()); }),
      "expected [1, 5, 2, 8]");
}

}  // namespace flashjit::test
