// The schedule `balanced`, and Ulysses within teams of ranks.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "tests/distributed/helpers.hpp"
#include "tests/support/ranks.hpp"

namespace flashjit::test {
namespace {

using distributed::Options;
using distributed::Sharding;
using distributed::Simulation;

const Variant kCausal = Variant{}.head_dim(64).mask(dsl::causal());
const Variant kPacked = kCausal.layout(Layout::thd);
const Variant kByIds =
    kCausal.mask(dsl::causal() && dsl::input<int>("ids", 2)(dsl::batch, dsl::q) ==
                                      dsl::input<int>("ids", 2)(dsl::batch, dsl::kv));

/// Of 64 + lognormal(8, 1.5) tokens, or those times `scale`.
struct Documents {
  Documents(int length, int seed, double scale = 1) {
    std::mt19937_64 generator(seed);
    std::lognormal_distribution<double> lengths(8, 1.5);
    while (boundaries.back() < length) {
      const double end = boundaries.back() + std::ceil(scale * (64 + lengths(generator)));
      boundaries.push_back(static_cast<int>(std::min<double>(end, length)));
      ids.resize(boundaries.back(), static_cast<int>(boundaries.size()));
    }
  }
  [[nodiscard]] Shape shape(std::int64_t heads, std::int64_t kv_heads) const {
    return {std::ssize(boundaries) - 1, heads, kv_heads, boundaries.back()};
  }
  [[nodiscard]] Options packed(Schedule schedule = Schedule::balanced) const {
    return {.schedule = schedule,
            .cu_seqlens = {boundaries.data(), DType::int32, {std::ssize(boundaries)}}};
  }
  [[nodiscard]] Options by_ids() const {
    return {.schedule = Schedule::balanced,
            .inputs = {{"ids", {ids.data(), DType::int32, {1, std::ssize(ids)}}}}};
  }
  /// The busiest rank's visible pairs over the mean, counted token by token.
  [[nodiscard]] double imbalance(const Sharding& sharding) const {
    double most = 0;
    double sum = 0;
    for (const auto& ranges : sharding.tokens) {
      double pairs = 0;
      for (const auto& [begin, end] : ranges) {
        for (auto token = begin; token < end; ++token)
          pairs += static_cast<double>(token - boundaries[ids[token] - 2] + 1);
      }
      most = std::max(most, pairs);
      sum += pairs;
    }
    return most * static_cast<double>(sharding.tokens.size()) / sum;
  }

  std::vector<int> boundaries{0};
  std::vector<int> ids;
};

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

void verify(Problem& problem, std::initializer_list<int> rank_counts, const Options& options) {
  const check::Reference reference = problem.reference();
  for (const int ranks : rank_counts) {
    INFO(name_of(options.schedule), " on ", ranks, " ranks in teams of ", options.ulysses_degree);
    run_ranks(problem, plan_ranks(problem, ranks, options));
    problem.check_results(reference);
  }
}

/// How many actions that start with `words` are about tokens of another rank.
int count_foreign(const Simulation& simulation, int ranks, const std::string& words) {
  int count = 0;
  for (int rank = 0; rank < ranks; ++rank) {
    for (int step = 0; step < std::ssize(simulation.steps(rank)); ++step) {
      for (const std::string& action : simulation.describe(rank, step)) {
        if (!action.starts_with(words)) continue;
        const int token = std::stoi(action.substr(words.size()));
        count += std::ranges::none_of(simulation.query_tokens(rank), [&](const auto& own) {
          return own.begin <= token && token < own.end;
        });
      }
    }
  }
  return count;
}

void set_ids(Problem& problem, int length) {
  std::vector<double> ids;
  for (int entry = 0; entry < problem.description.batch; ++entry) {
    std::ranges::copy(Documents(length, entry, length * 3e-5).ids, std::back_inserter(ids));
  }
  problem.input("ids", {problem.description.batch, length}).set(ids);
}

}  // namespace

TEST_CASE("balanced gives one rank's result on documents, on 1 to 9 ranks") {
  const int length = on_gpu() ? 5003 : 301;
  Problem packed(kPacked.sinks(true).head_dim(128),
                 {.heads = 4,
                  .kv_heads = 2,
                  .cu_seqlens_q = Documents(length, 1, length * 3e-5).boundaries,
                  .dlse = true});
  verify(packed, {1, 2, 3, 4, 5, 6, 7, 8, 9}, {.schedule = Schedule::balanced});

  Problem by_ids(kByIds, {.batch = 2, .heads = 2, .seq_q = length});
  set_ids(by_ids, length);
  std::vector<double> peaked = by_ids.q.values();
  for (double& value : peaked) value *= 8;
  by_ids.q.set(peaked);
  by_ids.keep_residuals();
  verify(by_ids, {1, 2, 3, 4, 5, 6, 7, 8, 9}, {.schedule = Schedule::balanced});
}

TEST_CASE("balanced skips no key that a mask shows") {
  constexpr int kLength = 200;
  for (const char* mask :
       {"causal && (window(9, 0) || kv < 4)", "chunks(37)", "(q / 16 + kv / 16) % 3 == 0",
        "kv > q + 30", "kv <= q * (head + 1) / 2 && q >= 20 * batch", "false", "keep[kv] > 0.5",
        "dense[q, kv] > 2.5", "keep[q] > 0 && causal", "keep[q] > keep[kv] + 1"}) {
    const std::string text = mask;
    INFO(text);
    const Variant variant = kCausal.mask(text);
    Problem problem(variant, {.batch = 2, .heads = 2, .seq_q = kLength});
    for (const Input& input : variant.inputs())
      problem.input(input.name(), Extents(input.rank(), kLength));
    verify(problem, {3, 4}, {.schedule = Schedule::balanced});
  }
}

TEST_CASE("blocks that are cut at the ends of waves give one rank's result") {
  Problem problem(kPacked.head_dim(128).dropout(0.1).mask("causal && kv >= batch"),
                  {.heads = 4, .kv_heads = 2, .cu_seqlens_q = cumulative({70, 3300, 30})});
  const distributed::Machine machine{.multiprocessors = 3};
  verify(problem, {3, 4}, {.schedule = Schedule::balanced, .machine = machine});
  verify(problem, {3}, {.schedule = Schedule::zigzag, .machine = machine});
}

TEST_CASE("relayed keys and gradients give one rank's result" * doctest::test_suite("small")) {
  // Rank 0 owns the first keys, which all the others need.
  constexpr int kRanks = 6;
  Options options{.schedule = Schedule::balanced, .sharding = {{{{0, 90}}}}};
  for (int token = 90; token < 120; token += 6)
    options.sharding.tokens.push_back({{token, token + 6}});
  const Simulation backward(kCausal, {2, 2, 2, 120}, kRanks, Pass::backward, options);
  CHECK(count_foreign(backward, kRanks, "send k+v ") > 0);
  CHECK(count_foreign(backward, kRanks, "receive dk+dv ") > 0);

  Problem problem(kCausal, {.batch = 2, .heads = 2, .seq_q = 120});
  verify(problem, {kRanks}, options);
  options.ulysses_degree = 2;
  verify(problem, {kRanks}, options);
}

TEST_CASE("a sharding may be any ranges, and serves a layer with another mask") {
  const Documents documents(120, 2, 0.004);
  const Sharding chosen = choose_sharding(kPacked, documents.shape(2, 2), 3, documents.packed());
  const Sharding by_hand{{{{0, 1}, {50, 70}, {119, 120}}, {}, {{1, 50}, {70, 119}}}};
  for (const Expr& mask : {dsl::causal(), dsl::window(7, 0), Expr(true)}) {
    Problem problem(kPacked.mask(mask), {.heads = 2, .cu_seqlens_q = documents.boundaries});
    for (const Sharding& sharding : {chosen, by_hand}) {
      verify(problem, {3}, {.schedule = Schedule::balanced, .sharding = sharding});
      CHECK(plan_ranks(problem, 3, {.sharding = sharding}).plan(1).sharding() == sharding);
    }
  }
}

TEST_CASE("other contents than a plan has read are an error" * doctest::test_suite("small")) {
  const auto refusal = [](const Problem& problem, const distributed::Rehearsal& rehearsal) {
    check_mentions(error_of<InvalidArgument>([&] { run_ranks(problem, rehearsal); }),
                   "other contents than the schedule was planned for");
  };
  Problem packed(kPacked, {.heads = 2, .cu_seqlens_q = {0, 6, 12}});
  verify(packed, {2}, {.schedule = Schedule::balanced});
  {
    const distributed::Rehearsal rehearsal =
        plan_ranks(packed, 2, {.schedule = Schedule::balanced});
    packed.cu_seqlens_q.set({0, 1, 12});
    refusal(packed, rehearsal);
  }
  Problem by_ids(kByIds, {.heads = 2, .seq_q = 4, .backward = false});
  const Array& ids = by_ids.input("ids", {1, 4});
  ids.set({0, 0, 1, 1});
  const distributed::Rehearsal rehearsal = plan_ranks(by_ids, 2, {.schedule = Schedule::balanced});
  run_ranks(by_ids, rehearsal);
  ids.set({0, 0, 1, 0});
  refusal(by_ids, rehearsal);
}

TEST_CASE("a new batch compiles nothing") {
  const auto plan_batch = [](int seed) {
    const Documents documents(4096, seed, 0.002 * (1 + 20 * seed));
    Options options = documents.packed();
    options.plan.backward = true;
    const distributed::Rehearsal rehearsal(engine(), kPacked, documents.shape(4, 2), 2, options);
    return engine().cache_statistics().compiled + engine().cache_statistics().from_disk;
  };
  const auto first = plan_batch(0);
  for (int seed = 1; seed < 4; ++seed) CHECK(plan_batch(seed) == first);
}

TEST_CASE("Ulysses within teams gives one rank's result under every schedule") {
  const int length = on_gpu() ? 1021 : 131;
  Problem problem(kPacked.sinks(true).head_dim(128),
                  {.heads = 6, .kv_heads = 2, .cu_seqlens_q = cumulative({9, length, 20})});
  for (const Schedule schedule :
       {Schedule::ring, Schedule::lightseq, Schedule::zigzag, Schedule::balanced}) {
    verify(problem, {2, 4, 6, 8}, {.schedule = schedule, .ulysses_degree = 2});
    verify(problem, {3, 6, 9}, {.schedule = schedule, .ulysses_degree = 3});
    verify(problem, {8}, {.schedule = schedule, .ulysses_degree = 4});
  }
  verify(problem, {5}, {.schedule = Schedule::balanced, .ulysses_degree = 5});
  verify(problem, {7}, {.schedule = Schedule::zigzag, .ulysses_degree = 7});
}

TEST_SUITE_BEGIN("schedules");

TEST_CASE("the checker accepts balanced on documents, and teams, on 1 to 64 ranks") {
  for (int ranks = 1; ranks <= 64; ++ranks) {
    const Documents documents(10007, ranks, 0.1);
    int team = 1 + ranks % 7;
    while (ranks % team != 0 || (team == 1 && ranks > 1)) team = team % ranks + 1;
    for (const Pass pass : kPasses) {
      INFO(ranks, " ranks");
      CHECK_NOTHROW(Simulation(kByIds, {1, 4, 4, 10007}, ranks, pass, documents.by_ids()).check());
      for (const Schedule schedule : kSchedules) {
        INFO(name_of(schedule), " in teams of ", team);
        Options options = schedule == Schedule::balanced ? documents.packed() : Options{schedule};
        options.ulysses_degree = team;
        CHECK_NOTHROW(Simulation(kPacked, documents.shape(12, 3), ranks, pass, options).check());
      }
    }
  }
}

TEST_CASE("on documents the ranks have equal work, and send at most half of zigzag's bytes") {
  for (const int ranks : {8, 64}) {
    std::vector<double> traffic;
    for (int seed = 0; seed < (ranks == 8 ? 9 : 3); ++seed) {
      INFO(ranks, " ranks, seed ", seed);
      const Documents documents(ranks * 16384, seed);
      const Shape shape = documents.shape(32, 8);
      const Sharding sharding = choose_sharding(kPacked, shape, ranks, documents.packed());
      CHECK(documents.imbalance(sharding) < 1.05);
      CHECK(documents.imbalance(choose_sharding(kByIds, {1, 32, 8, shape.seq_q}, ranks,
                                                documents.by_ids())) < 1.05);
      for (const auto& ranges : sharding.tokens) {
        std::int64_t rows = 0;
        for (const auto& [begin, end] : ranges) rows += end - begin;
        CHECK(rows == 16384);
      }
      const auto bytes = [&](const Options& options) {
        return static_cast<double>(
            Simulation(kPacked, shape, ranks, Pass::forward, options).bytes_sent());
      };
      traffic.push_back(bytes(documents.packed()) / bytes({.schedule = Schedule::zigzag}));
    }
    CHECK(median(traffic) <= 0.5);
  }
}

TEST_CASE("over many nodes, no owner's link makes balanced slower than zigzag") {
  std::vector<double> ratios;
  for (int seed = 0; seed < 9; ++seed) {
    const Documents documents(1 << 20, seed);
    const auto seconds = [&](Schedule schedule) {
      double sum = 0;
      for (const Pass pass : kPasses) {
        const Simulation simulation(kPacked.head_dim(128), documents.shape(32, 8), 64, pass,
                                    documents.packed(schedule));
        CHECK_NOTHROW(simulation.check());
        sum += simulation.seconds();
      }
      return sum;
    };
    ratios.push_back(seconds(Schedule::balanced) / seconds(Schedule::zigzag));
  }
  CHECK(median(ratios) < 1);
}

TEST_CASE("on 64 ranks the busiest one's predicted kernels are within a tenth of the mean") {
  for (const Pass pass : kPasses) {
    std::vector<double> ratios;
    for (int seed = 0; seed < 20; ++seed) {
      const Documents documents(64 * 16384, seed);
      const Simulation simulation(kPacked.head_dim(128), documents.shape(32, 32), 64, pass,
                                  documents.packed());
      std::vector<double> seconds(64);
      for (int rank = 0; rank < 64; ++rank) {
        for (const auto& step : simulation.steps(rank)) seconds[rank] += step.compute_seconds;
      }
      ratios.push_back(64 * std::ranges::max(seconds) /
                       std::reduce(seconds.begin(), seconds.end()));
    }
    CHECK(median(ratios) < 1.1);
  }
}

TEST_CASE("on one causal sequence balanced is predicted to be about as fast as zigzag") {
  for (const int ranks : {8, 64, 256}) {
    for (const Pass pass : kPasses) {
      INFO(ranks, " ranks");
      const auto seconds = [&](Schedule schedule) {
        return Simulation(kCausal.head_dim(128), {1, 32, 8, std::int64_t{ranks} * 16384}, ranks,
                          pass, {.schedule = schedule})
            .seconds();
      };
      CHECK(seconds(Schedule::balanced) < 1.1 * seconds(Schedule::zigzag));
    }
  }
}

TEST_CASE("keys travel only within their document and window") {
  const std::vector<int> boundaries{0, 4096, 12288, 16384};
  const Shape shape{3, 1, 1, 16384};
  Options options{.cu_seqlens = {boundaries.data(), DType::int32, {4}},
                  .sharding = {{{{0, 8192}}, {{8192, 16384}}}}};
  constexpr std::int64_t kKeyBytes = 2 * 64 * 2;
  CHECK(Simulation(kPacked, shape, 2, Pass::forward, options).bytes_sent() == 4096 * kKeyBytes);
  CHECK(
      Simulation(kPacked.mask(dsl::window(99, 0)), shape, 2, Pass::forward, options).bytes_sent() ==
      99 * kKeyBytes);
  // What has no value yet may hide more, but cannot show more.
  CHECK(Simulation(kPacked.mask("causal && keep[kv] > 0"), shape, 2, Pass::forward, options)
            .bytes_sent() == 4096 * kKeyBytes);
  options.sharding = {};
  options.schedule = Schedule::ring;
  CHECK(Simulation(kPacked, shape, 2, Pass::forward, options).bytes_sent() == 4096 * kKeyBytes);
}

TEST_CASE("backward takes its keys in whole waves, and each still travels once") {
  const auto simulate = [](int multiprocessors) {
    return Simulation(
        kCausal, {1, 32, 32, 131072}, 8, Pass::backward,
        {.schedule = Schedule::zigzag, .machine = {.multiprocessors = multiprocessors}});
  };
  CHECK_NOTHROW(simulate(132).check());
  CHECK(simulate(132).bytes_sent() == simulate(128).bytes_sent());
  // 66 tiles of 32 heads are 16 waves.
  CHECK(std::ranges::count(simulate(132).describe(3, 2), "compute 24576:32768 x 16128:24576") == 1);
}

TEST_CASE("auto takes balanced for documents only if tokens may be reordered") {
  const Documents documents(1 << 20, 0);
  Options options = documents.packed(Schedule::automatic);
  CHECK(choose_sharding(kPacked, documents.shape(32, 8), 64, options).schedule !=
        Schedule::balanced);
  options.reorder_tokens = true;
  CHECK(choose_sharding(kPacked, documents.shape(32, 8), 64, options).schedule ==
        Schedule::balanced);
}

TEST_CASE("teams of a node send less between nodes") {
  const auto seconds = [](int team) {
    return Simulation(kCausal, {1, 32, 32, 131072}, 32, Pass::forward,
                      {.schedule = Schedule::zigzag, .ulysses_degree = team})
        .seconds();
  };
  CHECK(seconds(8) < seconds(1) / 2);
}

TEST_CASE("bad shardings are refused by name") {
  const auto refusal = [](const Options& options, const Variant& variant = kCausal) {
    return error_of<InvalidArgument>([&] { choose_sharding(variant, {1, 1, 1, 8}, 2, options); });
  };
  check_mentions(refusal({.sharding = {{{{0, 8}}}}}), "is for 1 ranks; expected 2");
  check_mentions(refusal({.sharding = {{{{0, 5}}, {{4, 8}}}}}), "token 4 to two ranks");
  check_mentions(refusal({.sharding = {{{{0, 3}}, {{4, 8}}}}}), "token 3 to no rank");
  check_mentions(refusal({.sharding = {{{{0, 3}}, {{3, 9}}}}}), "rank 1 the tokens 3:9");
  check_mentions(refusal({.sharding = {{{{6, 8}, {0, 3}}, {{3, 6}}}}}), "expected rising ranges");
  check_mentions(refusal({.schedule = Schedule::ring, .sharding = {{{{0, 4}}, {{4, 8}}}}}),
                 "the schedule is ring");
  check_mentions(refusal({.sharding = {{{{0, 4}}, {{4, 8}}}, Schedule::zigzag}}),
                 "other tokens than the schedule zigzag");
  check_mentions(refusal({.ulysses_degree = 3}), "must divide the number of ranks");
  const std::array boundaries{0, 9};
  const Options packed{.cu_seqlens = {boundaries.data(), DType::int32, {2}}};
  check_mentions(refusal(packed), "the layout is not thd");
  check_mentions(refusal(packed, kPacked), "is 9; it must be at most 8");
  check_mentions(error_of<InvalidArgument>([] { tokens_of(Schedule::balanced, 8, 2, 0); }),
                 "depend on the mask");
}

TEST_SUITE_END();

}  // namespace flashjit::test
