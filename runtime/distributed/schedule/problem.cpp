#include "runtime/distributed/schedule/problem.hpp"

#include <cmath>
#include <optional>

#include "generator/expr/node.hpp"
#include "runtime/distributed/schedule/balance.hpp"
#include "runtime/distributed/schedule/cost.hpp"
#include "runtime/distributed/schedule/schedules.hpp"
#include "runtime/distributed/schedule/survey.hpp"
#include "support/dtype.hpp"
#include "support/fail.hpp"
#include "support/within.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::distributed::detail {
namespace {

void require_positive(const char* name, double value) {
  if (!std::isfinite(value) || value <= 0) fail("{} is {}; it must be above 0", name, value);
}

void check_machine(const Machine& machine) {
  require_positive("tflops", machine.tflops);
  require_positive("memory_gb_per_s", machine.memory_gb_per_s);
  require_positive("link_gb_per_s", machine.link_gb_per_s);
  require_positive("network_gb_per_s", machine.network_gb_per_s);
  require_positive("ranks_per_node", machine.ranks_per_node);
  if (!std::isfinite(machine.latency_seconds) || machine.latency_seconds < 0) {
    fail("latency_seconds is {}; it must be 0 or more", machine.latency_seconds);
  }
}

Dimensions dimensions_of(const Variant& variant, const Shape& shape) {
  Dimensions size;
  size.batch = within("batch", shape.batch, 1, fj::kMaxLength);
  size.heads = within("heads", shape.heads, 1, fj::kMaxHeads);
  size.kv_heads = within("kv_heads", shape.kv_heads, 1, size.heads);
  size.seq_q = within("seq_q", shape.seq_q, 0, fj::kMaxLength);
  size.seq_k = within("seq_k", shape.seq_k, 0, fj::kMaxLength);
  if (size.heads % size.kv_heads != 0) {
    fail("heads is {}; it must be a multiple of kv_heads, {}", size.heads, size.kv_heads);
  }
  if (variant.layout() == Layout::thd) {
    if (size.seq_q != size.seq_k) {
      fail(
          "seq_q is {} and seq_k is {}; packed sequences are distributed over ranks only for "
          "self-attention, where the two are equal",
          size.seq_q, size.seq_k);
    }
    size.batch = 1;
  }
  size.head_dim = variant.head_dim();
  size.value_head_dim = variant.value_head_dim();
  size.values_in_keys = variant.values_in_keys();
  size.element_bytes = static_cast<int>(size_of(variant.dtype()));
  return size;
}

double seconds_of_passes(const Problem& problem, const Options& options) {
  double seconds = 0;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (pass == Pass::forward ? !options.plan.forward : !options.plan.backward) continue;
    seconds +=
        predict(problem, build_program(problem, pass), options.machine, options.overlap).seconds;
  }
  return seconds;
}

Problem problem_under(Schedule schedule, int ranks, const Dimensions& size,
                      const Visibility& visibility, const Options& options) {
  const int team = schedule == Schedule::ulysses ? 1 : options.ulysses_degree;
  if (rules_of(schedule).order != Order::by_mask) {
    const TokenMap queries(schedule, size.seq_q, ranks);
    if (!options.sharding.tokens.empty() && options.sharding.tokens != queries.tokens()) {
      fail("the sharding has other tokens than the schedule {}; expected balanced",
           name_of(schedule));
    }
    return {schedule, ranks, size, visibility, queries, {schedule, size.seq_k, ranks}, team};
  }
  const TokenMap queries = options.sharding.tokens.empty()
                               ? balance_tokens(visibility, size, ranks, team)
                               : TokenMap(options.sharding, size.seq_q, ranks);
  const TokenMap keys =
      size.seq_k == size.seq_q ? queries : TokenMap(Schedule::automatic, size.seq_k, ranks);
  return {schedule, ranks, size, visibility, queries, keys, team};
}

}  // namespace

Problem distribute(const Variant& variant, const Shape& given, int ranks, const Options& options) {
  check_rank(0, ranks);
  check_machine(options.machine);
  if (options.plan.decode)
    fail("distributed attention cannot decode; expected forward or backward");
  if (is_fp8(variant.key_dtype())) {
    fail("the variant has {}; distributed attention runs on fp16, bf16 or fp32",
         name_of(variant.key_dtype()));
  }
  if (variant.block_size().q != 0) {
    fail("the variant has a block_size; distributed attention takes no lists of blocks");
  }
  Shape shape = given;
  if (shape.kv_heads == 0) shape.kv_heads = shape.heads;
  if (shape.seq_k == 0) shape.seq_k = shape.seq_q;
  Dimensions size = dimensions_of(variant, shape);
  if (const int given = options.machine.multiprocessors; given != 0) {
    size.multiprocessors = within("Machine::multiprocessors", given, 1, fj::kMaxHeads);
  }
  if (options.ulysses_degree < 1 || ranks % options.ulysses_degree != 0) {
    fail("ulysses_degree is {}; it must divide the number of ranks, {}", options.ulysses_degree,
         ranks);
  }
  const bool has_sharding = !options.sharding.tokens.empty();
  const Schedule schedule = has_sharding ? options.sharding.schedule : options.schedule;
  if (has_sharding && (schedule == Schedule::automatic ||
                       (options.schedule != Schedule::automatic && options.schedule != schedule))) {
    fail(
        "the sharding is for the schedule {}, and the schedule is {}; expected one that is not "
        "auto",
        name_of(schedule), name_of(options.schedule));
  }
  Visibility visibility = visibility_of(variant, shape, options.scalars);
  const bool has_contents = options.cu_seqlens.given() ||
                            (!options.inputs.empty() && depends_on(variant.mask(), kUsesInput));
  if (has_contents || schedule == Schedule::balanced) {
    visibility.survey =
        std::make_shared<Survey>(survey_of(variant, shape, ranks, options, visibility));
  }
  if (schedule != Schedule::automatic)
    return problem_under(schedule, ranks, size, visibility, options);

  std::optional<Problem> best;
  double least = 0;
  for (const ScheduleRules& rules : schedules()) {
    if (rules.order != Order::kept && !options.reorder_tokens) continue;
    if (rules.order == Order::by_mask && !has_contents) continue;
    Problem problem = problem_under(rules.schedule, ranks, size, visibility, options);
    if (const double seconds = seconds_of_passes(problem, options); !best || seconds < least) {
      least = seconds;
      best = std::move(problem);
    }
  }
  return std::move(best).value();
}

}  // namespace flashjit::distributed::detail
