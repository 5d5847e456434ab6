#include <algorithm>
#include <set>

#include "runtime/distributed/schedule/checker.hpp"
#include "tests/distributed/helpers.hpp"

namespace flashjit::test {

namespace internal = distributed::detail;

namespace {

using distributed::Simulation;
using internal::Program;
using internal::Step;

const Variant kCausal = Variant{}.mask(dsl::causal());

Simulation simulate(Schedule schedule, int ranks, Pass pass = Pass::forward,
                    const Variant& variant = kCausal, const Shape& shape = {1, 32, 32, 131072}) {
  return {variant, shape, ranks, pass, {.schedule = schedule}};
}

double imbalance(const Simulation& simulation, int ranks) {
  double most = 0;
  double sum = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    most = std::max(most, simulation.flops(rank));
    sum += simulation.flops(rank);
  }
  return most * ranks / sum;
}

/// The first step of `rank` in which `list` is not empty.
template <class Action>
Step& first_with(Program& program, int rank, std::vector<Action> Step::* list) {
  return *std::ranges::find_if(program.steps[rank],
                               [&](const Step& step) { return !(step.*list).empty(); });
}

}  // namespace

TEST_SUITE_BEGIN("schedules");

TEST_CASE("the checker accepts every causal schedule on 1 to 64 ranks") {
  for (const Schedule schedule : kSchedules) {
    for (int ranks = 1; ranks <= 64; ++ranks) {
      for (const Pass pass : kPasses) {
        INFO(name_of(schedule), " on ", ranks);
        CHECK_NOTHROW(simulate(schedule, ranks, pass, kCausal, {2, 28, 4, 10007}).check());
      }
    }
  }
}

TEST_CASE("the checker accepts other masks, unequal lengths and fewer tokens than ranks") {
  for (const char* mask : {"true", "false", "window(100, 0)", "window(37, 250)", "kv > q + 300",
                           "causal && (window(50, 0) || kv < 4)", "chunks(128)",
                           "causal && ids[q] == ids[kv]", "kv < 500 && q >= 70"}) {
    const Variant variant = Variant{}.mask(mask);
    for (const Shape& shape : {Shape{1, 12, 4, 1000}, Shape{1, 5, 1, 333, 1000},
                               Shape{1, 6, 6, 900, 200}, Shape{1, 2, 2, 3}}) {
      for (const Schedule schedule : kSchedules) {
        for (const int ranks : {1, 2, 3, 4, 7, 8, 13}) {
          INFO(name_of(schedule), " on ", ranks, " with ", std::string(mask), ", length ",
               shape.seq_q);
          for (const Pass pass : kPasses)
            CHECK_NOTHROW(simulate(schedule, ranks, pass, variant, shape).check());
        }
      }
    }
  }
}

TEST_CASE("the checker rejects schedules that are broken on purpose") {
  const internal::Problem problem =
      internal::distribute(kCausal, {1, 4, 2, 500}, 5, {.schedule = Schedule::lightseq});
  const auto verdict = [&](Pass pass, const std::function<void(Program&)>& damage) {
    Program program = build_program(problem, pass);
    damage(program);
    return error_of<InternalError>([&] { check_program(problem, program); });
  };
  for (const Pass pass : kPasses) {
    CHECK(verdict(pass, [](Program&) {}) == "no error");
    check_mentions(verdict(pass, [](Program& p) { first_with(p, 1, &Step::sends).sends.clear(); }),
                   "wait for ever for rank 1 to send");
    check_mentions(
        verdict(pass, [](Program& p) { first_with(p, 1, &Step::receives).receives.clear(); }),
        "wait for ever for rank 1 to receive");
    check_mentions(verdict(pass,
                           [](Program& p) {
                             first_with(p, 1, &Step::receives).receives[0].region.tokens.end -= 1;
                           }),
                   "but rank 0 sends");
    check_mentions(verdict(pass, [](Program& p) { p.steps[4][2].computes.clear(); }),
                   pass == Pass::forward ? "lacks tokens 300:400" : "does not hold it");
    check_mentions(verdict(pass, [](Program& p) { p.steps[4][2].computes[0].block.kv.end -= 1; }),
                   pass == Pass::forward ? "lacks tokens 399:400" : "does not hold it");
    check_mentions(
        verdict(pass,
                [](Program& p) { p.steps[4][2].computes.push_back(p.steps[4][2].computes[0]); }),
        "twice");
    check_mentions(
        verdict(pass, [](Program& p) { p.steps[4][2].computes[0].results[0].continues = false; }),
        "lacks");
    check_mentions(
        verdict(pass,
                [](Program& p) { p.steps[4][1].computes.push_back(p.steps[4][2].computes[0]); }),
        "while it is still arriving");
    check_mentions(verdict(pass,
                           [](Program& p) {
                             p.steps[4][2].receives[0].place.store = internal::Store::inbox_1;
                           }),
                   "does not hold it");
    check_mentions(verdict(pass, [](Program& p) { p.steps[4][2].computes[0].inputs[1] = {}; }),
                   "belongs to another rank");
    check_mentions(verdict(pass, [](Program& p) { p.steps[4].back().moves.clear(); }),
                   "does not hold it");
    check_mentions(verdict(pass, [](Program& p) { p.steps[2].pop_back(); }), "not as many");
  }
}

TEST_CASE("lightseq on 8 ranks is DistFlashAttn's table") {
  const internal::Problem problem =
      internal::distribute(kCausal, {1, 1, 1, 80}, 8, {.schedule = Schedule::lightseq});
  const Program program = build_program(problem, Pass::forward);
  std::vector<std::string> table;
  for (std::size_t step = 1; step <= 5; ++step) {
    std::string& line = table.emplace_back();
    for (const auto& steps : program.steps) {
      const auto& computes = steps[step].computes;
      line += computes.empty() ? " .."
                               : " " + std::to_string(computes[0].block.q.begin / 10) +
                                     std::to_string(computes[0].block.kv.begin / 10);
    }
  }
  CHECK(table == std::vector<std::string>{" 00 11 22 33 44 55 66 77", " 70 10 21 32 43 54 65 76",
                                          " 60 71 20 31 42 53 64 75", " 50 61 72 30 41 52 63 74",
                                          " .. .. .. .. 40 51 62 73"});
}

TEST_CASE("forward traffic is what the blocks need, and no more") {
  constexpr std::int64_t kTokens = 131072 / 8;
  constexpr std::int64_t kKeys = kTokens * 32 * 2 * 128 * 2;
  constexpr std::int64_t kQueriesAndResults = kTokens * 32 * (128 * 2 + 130 * 4);
  CHECK(simulate(Schedule::lightseq, 8).bytes_sent() == 22 * kKeys + 6 * kQueriesAndResults);
  CHECK(simulate(Schedule::ring, 8).bytes_sent() == 28 * kKeys);
  CHECK(simulate(Schedule::ring, 8, Pass::forward, Variant{}).bytes_sent() == 56 * kKeys);
  CHECK(simulate(Schedule::zigzag, 8).bytes_sent() == 42 * kKeys);
  CHECK(simulate(Schedule::ulysses, 8).bytes_sent() == 7 * kTokens * 32 * (4 * 128 * 2 + 8));
  // K and V travel unexpanded.
  CHECK(simulate(Schedule::ring, 8, Pass::forward, kCausal, {1, 32, 8, 131072}).bytes_sent() ==
        7 * kKeys);
}

TEST_CASE("the work is balanced as each schedule promises") {
  CHECK(imbalance(simulate(Schedule::zigzag, 8), 8) == doctest::Approx(1));
  CHECK(imbalance(simulate(Schedule::ulysses, 8), 8) == doctest::Approx(1));
  CHECK(imbalance(simulate(Schedule::lightseq, 8), 8) == doctest::Approx(9.0 / 8).epsilon(1e-4));
  CHECK(imbalance(simulate(Schedule::lightseq, 7), 7) == doctest::Approx(1).epsilon(1e-3));
  CHECK(imbalance(simulate(Schedule::ring, 8), 8) == doctest::Approx(15.0 / 8).epsilon(1e-4));
  CHECK(simulate(Schedule::ring, 1).flops(0) == 4.0 * 128 * 32 * 131072 * 131073 / 2);
}

TEST_CASE("a window talks only to its neighbour, and sends only its keys") {
  const Scalar left = dsl::scalar<int>("left");
  for (const Layout layout : {Layout::bshd, Layout::thd}) {
    const Variant variant = Variant{}.layout(layout).mask(dsl::window(left, 0));
    for (const Schedule schedule : {Schedule::ring, Schedule::lightseq}) {
      const Simulation known(variant, {1, 8, 2, 65536}, 8, Pass::forward,
                             {.schedule = schedule, .scalars = {{left, 1023}}});
      CHECK(known.bytes_sent() == 7 * 1023 * 2 * 2 * 128 * 2);
      CHECK(known.describe(3, 1).back() == "receive k+v 23553:24576 from 2");
      const Simulation unknown(variant, {1, 8, 2, 65536}, 8, Pass::forward, {.schedule = schedule});
      CHECK(unknown.bytes_sent() > 20 * known.bytes_sent());
    }
  }
}

TEST_CASE("bounds that are no band skip blocks too") {
  const Variant variant = Variant{}.mask("chunks(16384)");
  CHECK(simulate(Schedule::ring, 8, Pass::backward, variant).bytes_sent() == 0);
}

TEST_CASE("trimming and counting agree with brute force") {
  for (int least = -9; least <= 9; least += 2) {
    for (int width = 0; width <= 12; width += 3) {
      const internal::Visibility band{.diagonals = {least, least + width}};
      const internal::Block whole{{3, 9}, {5, 12}, {0, 1}};
      std::set<int> queries;
      std::set<int> keys;
      int pairs = 0;
      for (int q = 3; q < 9; ++q) {
        for (int kv = std::max(5, q + least); kv < std::min(12, q + least + width); ++kv, ++pairs) {
          queries.insert(q);
          keys.insert(kv);
        }
      }
      CHECK(band.pairs(whole) == pairs);
      CHECK(band.trim(whole).q.size() == std::ssize(queries));
      CHECK(band.trim(whole).kv.size() == std::ssize(keys));
    }
  }
}

TEST_CASE("a rank's buffers shrink with the number of ranks") {
  for (const Pass pass : kPasses) {
    const auto most = [&](Schedule schedule, int ranks) {
      const Simulation simulation = simulate(schedule, ranks, pass, kCausal, {1, 128, 128, 131072});
      std::size_t bytes = 0;
      for (int rank = 0; rank < ranks; ++rank)
        bytes = std::max(bytes, simulation.buffer_bytes(rank));
      return static_cast<double>(bytes);
    };
    for (const Schedule schedule : kSchedules) {
      if (schedule == Schedule::balanced && pass == Pass::backward) {
        // Several ranks may return dk and dv to one owner at once.
        for (const int ranks : {16, 64})
          CHECK(most(schedule, ranks) <= 1.2 * most(Schedule::zigzag, ranks));
        continue;
      }
      // Not quite 4: what a rank sends of its own tokens grows from 15/16 to 63/64 of them.
      CHECK(most(schedule, 16) / most(schedule, 64) >= 4 * (15.0 / 16) / (63.0 / 64));
    }
  }
}

TEST_CASE("the cost model rewards overlap and fast links, and auto takes the fastest") {
  const Shape shape{1, 32, 1, 131072};
  const auto seconds = [&](const distributed::Options& options) {
    return Simulation(kCausal, shape, 8, Pass::forward, options).seconds();
  };
  const double zigzag = seconds({.schedule = Schedule::zigzag});
  CHECK(zigzag < seconds({.schedule = Schedule::zigzag, .overlap = false}));
  CHECK(zigzag < seconds({.schedule = Schedule::zigzag, .machine = {.link_gb_per_s = 1}}));
  CHECK(zigzag < seconds({.schedule = Schedule::zigzag,
                          .machine = {.network_gb_per_s = 1, .ranks_per_node = 4}}));
  for (const Schedule schedule : kSchedules) {
    if (schedule == Schedule::balanced) continue;  // auto considers it only for known documents
    CHECK(seconds({.reorder_tokens = true}) <= seconds({.schedule = schedule}));
  }
  CHECK(Simulation(kCausal, shape, 8, Pass::forward, {.reorder_tokens = true}).schedule() ==
        Schedule::zigzag);
  CHECK(Simulation(kCausal, shape, 8, Pass::forward).schedule() != Schedule::zigzag);

  const distributed::Machine ideal{
      .memory_gb_per_s = 1e9, .link_gb_per_s = 1e9, .latency_seconds = 0};
  const Simulation lightseq(kCausal, shape, 8, Pass::forward,
                            {.schedule = Schedule::lightseq, .machine = ideal});
  CHECK(lightseq.idle_share() == doctest::Approx(1.0 / 9).epsilon(0.002));
}

TEST_CASE("bad requests for a schedule are refused by name") {
  const auto refusal = error_of<InvalidArgument>;
  CHECK(distributed::parse_schedule("ZigZag") == Schedule::zigzag);
  check_mentions(refusal([] { distributed::parse_schedule("stripe"); }),
                 "use auto, ring, lightseq, ulysses, zigzag or balanced");
  check_mentions(refusal([] { simulate(Schedule::ring, 0); }), "from 1 to 1024");
  check_mentions(refusal([] { simulate(Schedule::ring, 2, Pass::forward, kCausal, {1, 6, 4, 8}); }),
                 "multiple of kv_heads");
  check_mentions(refusal([] {
                   simulate(Schedule::ring, 2, Pass::forward, kCausal.layout(Layout::thd),
                            {1, 1, 1, 8, 9});
                 }),
                 "self-attention");
  check_mentions(refusal([] {
                   Simulation(kCausal, {1, 1, 1, 8}, 2, Pass::forward, {.machine = {.tflops = 0}});
                 }),
                 "tflops is 0");
  check_mentions(
      refusal([] { Simulation(kCausal, {1, 1, 1, 8}, 2, Pass::forward, {.scalars = {{"w", 1}}}); }),
      "no scalar 'w'");
  check_mentions(refusal([] { distributed::tokens_of(Schedule::ring, 8, 2, 2); }), "the rank is 2");
}

TEST_SUITE_END();

}  // namespace flashjit::test
