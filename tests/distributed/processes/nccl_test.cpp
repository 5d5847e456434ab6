// One process for each rank, over NCCL. scripts/test-nccl starts it. The cases run in order, and
// the last one ends a rank.
#include <chrono>
#include <cstdio>
#include <cstdlib>

#include "examples/launch.hpp"
#include "runtime/distributed/rank_plan.hpp"
#include "runtime/distributed/transport/nccl_api.hpp"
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
    REQUIRE(nccl.init(&callers, ranks, {id.get()}, rank, &blocking) == detail::nccl::kSuccess);
  }
  {
    const auto half = detail::Internals::make<Communicator>(
        internal::make_nccl_transport(engine(), callers, {.timeout_seconds = kPatientSeconds}));
    CHECK(half.rank() == rank);
    Description own = description();
    own.seed += parity;
    verify_rank(half, own);
  }
  CHECK(nccl.destroy(callers) == detail::nccl::kSuccess);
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
    // Past the ranks' agreement, so that the wait is for the messages of a step.
    const internal::RankPlan& plan = detail::Internals::state(rank.plan);
    internal::PlannedPass& pass = *plan.passes.front();
    const Buffer workspace = engine().allocate(rank.plan.workspace_bytes());
    const internal::Launcher launcher{
        *detail::state_of(*plan.local).executable, *plan.rows,
        static_cast<std::byte*>(workspace.data()) + pass.program.buffers.bytes(), nullptr};
    detail::ForwardCall call =
        detail::state_of(*plan.local).translator.translate(rank.own.forward_arguments());
    call.problem.q.total = call.problem.kv.total = plan.problem.dimensions.seq_q;
    const internal::ForwardKernels kernels(plan.problem, pass.program, kProcess.rank, call,
                                           workspace.data(), launcher);
    const Clock::time_point start = Clock::now();
    const std::string error = error_of<PlatformError>(
        [&] { plan.transport->guard([&] { pass.executor.run(kernels, nullptr); }); });
    check_gave_up(error);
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
