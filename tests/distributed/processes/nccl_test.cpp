// One process for each rank, over NCCL. scripts/test-nccl starts it. The cases run in order, and
// the last one ends a rank.
#include <algorithm>
#include <chrono>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "examples/launch.hpp"
#include "runtime/distributed/transport/nccl_api.hpp"
#include "runtime/distributed/transport/transport.hpp"
#include "support/environment.hpp"
#include "tests/distributed/rank.hpp"

namespace flashjit::test {

namespace internal = distributed::detail;

namespace {

using distributed::Communicator;
using Clock = std::chrono::steady_clock;

const launch::Process kProcess;
const Variant kVariant = Variant{}.head_dim(64).mask(dsl::causal()).sinks(true);
constexpr double kPatientSeconds = 40;
constexpr double kTimeoutSeconds = 2;

Description description() {
  return {.batch = 2, .heads = 6, .kv_heads = 2, .seq_q = on_gpu() ? 701 : 61};
}

std::string id_file(const std::string& name) {
  return detail::environment("FLASHJIT_TEST_FOLDER") + "/" + name;
}

/// The mock library works on host memory, which Communicator::nccl would refuse.
Communicator join(const std::string& name) {
  const launch::SharedId id(id_file(name), kProcess.rank);
  return detail::Internals::make<Communicator>(internal::make_nccl_transport(
      engine(), id.get(), kProcess.rank, kProcess.ranks, {.timeout_seconds = kPatientSeconds}));
}

void meet(const Communicator& communicator) { (void)communicator.all_gather({}); }

/// A rank that is not the first to give up may hear of it from NCCL.
void check_gave_up(const std::string& error) {
  check_mentions(error, error.starts_with("NCCL") ? "NCCL failed" : "timed out after 2 s");
}

void check_is_nan(const Array& result) {
  result.fetch();
  CHECK(std::ranges::all_of(result.values(), [](double value) { return std::isnan(value); }));
}

}  // namespace

TEST_CASE("ranks that disagree all learn the difference, and then every schedule is right") {
  const Communicator world = join("world");
  const Shape shape{1, 2, 2, kProcess.rank == 1 ? 65 : 64};
  check_mentions(error_of<InvalidArgument>([&] { distributed::Plan(world, kVariant, shape); }),
                 "seq_q is 64 on rank 0 but 65 on rank 1");
  verify_rank(world, description());
}

TEST_CASE("the odd and the even ranks work apart, each from a communicator of the caller's") {
  const int parity = kProcess.rank % 2;
  const int rank = kProcess.rank / 2;
  const int ranks = (kProcess.ranks + 1 - parity) / 2;
  const detail::nccl::Api& nccl = detail::nccl::api();
  std::optional<detail::Gpu::Scope> scope;
  if (on_gpu()) scope.emplace(detail::device_of(engine())->streams()->gpu());
  detail::nccl::Comm callers = nullptr;
  {
    const launch::SharedId id(id_file("half" + std::to_string(parity)), rank);
    detail::nccl::Config blocking;
    blocking.max_blocks = 2;
    detail::nccl::check(nccl.init(&callers, ranks, {id.get()}, rank, &blocking), "joining");
    while (!detail::nccl::settled(callers)) std::this_thread::yield();  // NCCL_COMM_BLOCKING=0
  }
  {
    const auto half = detail::Internals::make<Communicator>(
        internal::make_nccl_transport(engine(), callers, {.timeout_seconds = kPatientSeconds}));
    CHECK(half.rank() == rank);
    Description own = description();
    own.seed += parity;
    verify_rank(half, own);
  }
  CHECK_NOTHROW(detail::nccl::check(nccl.destroy(callers), "closing"));
}

TEST_CASE("ranks whose calls differ all fail, although none waits for another" *
          doctest::test_suite("faults")) {
  const Problem whole(kVariant, description());
  const bool odd_one = kProcess.rank == 1;
  int trials = 0;
  const auto check_failure = [&](const char* words, const auto& call) {
    const Communicator world = join("differing" + std::to_string(trials++));
    const Rank rank(whole, world, {.schedule = Schedule::ring});
    const Buffer workspace = engine().allocate(rank.plan.workspace_bytes());
    ForwardArguments arguments = rank.own.forward_arguments();
    // A refusal by all ranks leaves them in step.
    check_mentions(error_of<InvalidArgument>([&] { rank.plan.forward(arguments, {}); }),
                   "the workspace has 0 bytes");
    rank.forward();
    meet(world);
    world.set_timeout(kTimeoutSeconds * 5);
    const std::string error = error_of<Error>([&] {
      call(world, rank, arguments, workspace);
      engine().synchronize();
    });
    // The first rank to notice aborts, and that may keep its note from another.
    if (error.starts_with("the ranks")) check_mentions(error, words);
    CHECK_MESSAGE((error.starts_with("the ranks") || (on_gpu() && error != "no error")), error);
    check_mentions(error_of<PlatformError>([&] { rank.forward(); }), "make a new one");
  };
  check_failure("another scale", [&](auto&, const Rank& rank, auto& arguments, Workspace memory) {
    if (odd_one) arguments.scale = 0.5;
    rank.plan.forward(arguments, memory);
  });
  check_failure("called backward", [&](auto&, const Rank& rank, auto&, Workspace) {
    odd_one ? rank.backward() : rank.forward();
  });
  check_failure("another plan",
                [&](auto& world, const Rank& rank, auto& arguments, Workspace memory) {
                  const Rank other(whole, world, {.schedule = Schedule::lightseq});
                  odd_one ? other.forward() : rank.plan.forward(arguments, memory);
                  engine().synchronize();
                });
  check_failure("planned or gathered", [&](auto& world, const Rank& rank, auto&, Workspace) {
    odd_one ? meet(world) : rank.forward();
  });
  check_failure("a bad argument", [&](auto& world, const Rank& rank, auto&, Workspace) {
    if (odd_one) world.refuse("for the test");
    if (odd_one) engine().synchronize();
    // Its next call must not be taken for the one that it left out.
    try {
      rank.forward();
    } catch (const PlatformError& error) {
      const std::string text = error.what();
      throw InvalidArgument(text.substr(std::min(text.find("the ranks"), text.size())));
    }
  });
}

TEST_CASE("a silent peer becomes an error after the timeout, and the device goes on" *
          doctest::test_suite("faults")) {
  const Communicator patient = join("patient");
  const Communicator impatient = join("impatient");
  Problem whole(kVariant, description());
  const Rank rank(whole, impatient, {.schedule = Schedule::zigzag});
  impatient.set_timeout(kTimeoutSeconds);
  meet(patient);
  if (kProcess.rank != 0) {
    const Clock::time_point start = Clock::now();
    check_gave_up(error_of<PlatformError>([&] { rank.forward(); }));
    if (on_gpu()) check_is_nan(rank.own.out);
    engine().synchronize();
    CHECK(std::chrono::duration<double>(Clock::now() - start).count() < kTimeoutSeconds + 15);
    check_mentions(error_of<PlatformError>([&] { rank.forward(); }), "make a new one");
    whole.verify();
  }
  meet(patient);
}

TEST_CASE("a dead peer becomes an error" * doctest::test_suite("faults")) {
  const Communicator impatient = join("last");
  const Problem whole(kVariant, description());
  const Rank rank(whole, impatient, {.schedule = Schedule::ring});
  rank.forward();
  meet(impatient);
  impatient.set_timeout(kTimeoutSeconds);
  // It cannot report through its status, so the script also reads its output for failures.
  if (kProcess.rank == kProcess.ranks - 1) {
    std::this_thread::sleep_for(std::chrono::milliseconds(500));  // for its last bytes to leave
    std::fflush(nullptr);
    std::_Exit(0);
  }
  check_gave_up(error_of<PlatformError>([&] { rank.forward(); }));
}

}  // namespace flashjit::test
