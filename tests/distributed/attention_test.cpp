#include "tests/distributed/helpers.hpp"
#include "tests/support/ranks.hpp"

namespace flashjit::test {
namespace {

const Variant kCausal = Variant{}.head_dim(64).mask(dsl::causal());

/// Runs both passes on `ranks` ranks, and leaves the results in the problem's arrays.
distributed::Rehearsal distribute(Problem& problem, int ranks,
                                  const distributed::Options& options) {
  const distributed::Rehearsal rehearsal = plan_ranks(problem, ranks, options);
  run_ranks(problem, rehearsal);
  return rehearsal;
}

void verify(Problem& problem, std::initializer_list<int> rank_counts) {
  const check::Reference reference = problem.reference();
  for (const Schedule schedule : kSchedules) {
    for (const int ranks : rank_counts) {
      INFO(name_of(schedule), " on ", ranks, " ranks");
      distribute(problem, ranks, {.schedule = schedule});
      problem.check_results(reference);
    }
  }
}

void verify(const Variant& variant, const Description& description,
            std::initializer_list<int> rank_counts) {
  Problem problem(variant, description);
  verify(problem, rank_counts);
}

}  // namespace

TEST_CASE("every schedule is right on the smallest problems" * doctest::test_suite("small")) {
  verify(kCausal.sinks(true), {.batch = 2, .heads = 2, .kv_heads = 1, .seq_q = 23}, {3});
}

TEST_CASE("every schedule gives one rank's result on 1 to 9 ranks") {
  verify(kCausal,
         {.batch = 2, .heads = 6, .kv_heads = 2, .seq_q = on_gpu() ? 1021 : 131, .dlse = true},
         {1, 2, 3, 4, 5, 6, 7, 8, 9});
}

TEST_CASE("every schedule is right on rows that a finite number hides") {
  const Variant hidden = Variant{}.head_dim(64).score("score + bias[0]");
  Problem problem(hidden, {.heads = 2, .seq_q = 23});
  problem.q.fill(0);
  const Array& bias = problem.input("bias", {1});
  bias.fill(0);
  const check::Reference reference = problem.reference();
  bias.fill(-1e9);
  const auto without_residuals = [&] {
    distribute(problem, 2, {.schedule = Schedule::ring});
    problem.engine.synchronize();
  };
  CHECK_THROWS_WITH(without_residuals(), doctest::Contains("give lse_residual"));
  problem.keep_residuals();
  for (const Schedule schedule : kSchedules) {
    for (const int ranks : {2, 5}) {
      distribute(problem, ranks, {.schedule = schedule});
      for (const auto& [name, array] : problem.results()) {
        INFO(name, " of ", name_of(schedule), " on ", ranks, " ranks");
        if (name != "lse") CHECK(reference.compare(name, array.host()).passed());
      }
    }
  }
}

TEST_CASE("errors do not grow with the number of ranks" * doctest::test_suite("long")) {
  Problem problem(kCausal, {.heads = 8, .kv_heads = 2, .seq_q = on_gpu() ? 16384 : 512});
  const check::Reference reference = problem.reference();
  problem.forward();
  problem.backward();
  std::map<std::string, double> alone;
  for (const auto& [name, array] : problem.results())
    alone[name] = reference.compare(name, array.host()).error;
  for (const Schedule schedule : kSchedules) {
    for (const int ranks : {1, 2, 4, 8, 16}) {
      distribute(problem, ranks, {.schedule = schedule});
      for (const auto& result : problem.results()) {
        INFO(result.first, " of ", name_of(schedule), " on ", ranks, " ranks");
        // The log-sum-exp is not rounded to 16 bits, so all its error is that of fp32 sums.
        const double floor = result.first == "lse" ? 1e-5 : 0;
        CHECK(reference.compare(result.first, result.second.host()).error <=
              1.5 * alone[result.first] + floor);
      }
    }
  }
}

TEST_CASE("packed documents may cross ranks") {
  const Variant packed = kCausal.layout(Layout::thd);
  verify(packed, {.heads = 4, .kv_heads = 2, .cu_seqlens_q = {0, 698}}, {4});
  verify(packed, {.heads = 4, .kv_heads = 2, .cu_seqlens_q = cumulative({9, 8, 8, 12, 8, 12})},
         {2});
  verify(packed.mask(dsl::window(20, 5)).sinks(true),
         {.heads = 2, .cu_seqlens_q = cumulative({1, 0, 70, 3, 45})}, {3, 5, 7});
}

TEST_CASE("the sinks' gradient counts packed tokens, and not their padding" *
          doctest::test_suite("small")) {
  const Variant packed = kCausal.layout(Layout::thd).sinks(true);
  verify(packed, {.heads = 2, .seq_q = 8, .seq_k = 8, .cu_seqlens_q = {5, 8}}, {2});

  Problem problem(packed,
                  {.heads = 2, .seq_q = 23, .seq_k = 23, .cu_seqlens_q = {2, 9, 14}, .dlse = true});
  problem.forward();
  problem.backward();
  const std::vector<double> alone = problem.dsinks.values();
  BackwardArguments arguments = problem.backward_arguments();
  arguments.cu_seqlens_k = arguments.cu_seqlens_q;
  for (const Schedule schedule : kSchedules) {
    problem.dsinks.poison();
    problem.upload();
    plan_ranks(problem, 3, {.schedule = schedule}).backward(arguments);
    problem.collect(problem.gradients());
    CHECK_MESSAGE(largest_difference(problem.dsinks.values(), alone) < 1e-5, name_of(schedule));
  }
}

TEST_CASE("wrong cu_seqlens are an error, after which the ranks go on" *
          doctest::test_suite("small")) {
  Problem problem(kCausal.layout(Layout::thd), {.heads = 2, .cu_seqlens_q = {0, 5, 12}});
  const check::Reference reference = problem.reference();
  for (const Schedule schedule : kSchedules) {
    const distributed::Rehearsal rehearsal = plan_ranks(problem, 2, {.schedule = schedule});
    if (schedule == Schedule::balanced)
      continue;  // which takes no others than those it planned for
    problem.cu_seqlens_q.set({0, 5, 13});
    check_mentions(error_of<InvalidArgument>([&] { run_ranks(problem, rehearsal); }),
                   "cu_seqlens_q[2] is 13; it must be at most 12");
    problem.cu_seqlens_q.set({0, 5, 12});
    run_ranks(problem, rehearsal);
    problem.check_results(reference);
  }
}

TEST_CASE("masks that are not causal, and unequal lengths") {
  verify(kCausal.mask(true).value_head_dim(32), {.heads = 3, .seq_q = 70, .seq_k = 101}, {2, 5});
  verify(kCausal.sinks(true), {.heads = 4, .kv_heads = 2, .seq_q = 120, .seq_k = 45}, {3, 4});
}

TEST_CASE("a window from a scalar, with sinks") {
  Problem problem(kCausal.mask(dsl::window(dsl::scalar<int>("left"), 0)).sinks(true),
                  {.heads = 4, .kv_heads = 1, .seq_q = 150});
  for (const int left : {7, 60}) {
    problem.scalars = {{"left", left}};
    verify(problem, {2, 5});
  }
}

TEST_CASE("ranks may hold no token") { verify(kCausal.sinks(true), {.heads = 2, .seq_q = 3}, {5}); }

TEST_CASE("the layout bhsd is packed for sending") {
  verify(kCausal.layout(Layout::bhsd), {.batch = 2, .heads = 4, .kv_heads = 2, .seq_q = 75},
         {2, 3});
}

TEST_CASE("dropout, a score function and its inputs' gradients see global indices") {
  const Variant variant =
      kCausal.dropout(0.2).score(dsl::add_bias(dsl::input<float>("bias", 3), dsl::softcap(5)));
  Problem problem(variant, {.batch = 2, .heads = 4, .kv_heads = 2, .seq_q = 67});
  problem.input("bias", {4, 67, 67});
  problem.differentiate("bias");
  verify(problem, {2, 3});
}

TEST_CASE("deterministic mode gives the same bits in every run, with and without overlap") {
  Problem problem(kCausal.sinks(true).score(dsl::alibi(dsl::input<float>("slopes")(dsl::head))),
                  {.heads = 4, .kv_heads = 1, .seq_q = on_gpu() ? 2000 : 150});
  problem.input("slopes", {4}).set({0.5, 0.1, 0.01, 0.001});
  problem.differentiate("slopes");
  problem.options().deterministic = true;
  const check::Reference reference = problem.reference();
  for (const Schedule schedule : kSchedules) {
    distribute(problem, 3, {.schedule = schedule});
    problem.check_results(reference);
    std::map<std::string, std::vector<double>> first;
    for (const auto& [name, array] : problem.results()) first[name] = array.values();
    distribute(problem, 3, {.schedule = schedule, .overlap = false});
    for (const auto& result : problem.results()) {
      CHECK_MESSAGE((result.second.values() == first[result.first]), result.first, " of ",
                    name_of(schedule));
    }
  }
}

TEST_CASE("a plan that times no steps is right, and reports none" * doctest::test_suite("small")) {
  Problem problem(kCausal.head_dim(128), {.heads = 1, .seq_q = on_gpu() ? 150 : 50});
  const check::Reference reference = problem.reference();
  const auto rehearsal =
      distribute(problem, 4, {.schedule = Schedule::lightseq, .times_steps = false});
  problem.check_results(reference);
  CHECK(rehearsal.plan(0).steps(Pass::forward).empty());
}

TEST_CASE("a call reports the bytes of each step that the simulation predicts") {
  Problem problem(kCausal, {.heads = 4, .seq_q = 90});
  const distributed::Rehearsal rehearsal = distribute(problem, 3, {.schedule = Schedule::lightseq});
  for (const Pass pass : kPasses) {
    const distributed::Simulation simulation(kCausal, {1, 4, 4, 90}, 3, pass,
                                             {.schedule = Schedule::lightseq});
    for (int rank = 0; rank < 3; ++rank) {
      const std::vector<distributed::StepRecord> measured = rehearsal.plan(rank).steps(pass);
      REQUIRE(measured.size() == simulation.steps(rank).size());
      for (std::size_t step = 0; step < measured.size(); ++step) {
        CHECK(measured[step].bytes_sent == simulation.steps(rank)[step].bytes_sent);
        CHECK(measured[step].bytes_received == simulation.steps(rank)[step].bytes_received);
        CHECK(measured[step].wait_seconds >= 0);
      }
      CHECK(measured[1].compute_seconds > 0);
    }
  }
}

}  // namespace flashjit::test
