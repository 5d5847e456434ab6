#include "ranks.hpp"

#include <nlohmann/json.hpp>

namespace flashjit::cli {
namespace {

Played::Pass total_of(const distributed::Rehearsal& rehearsal, int ranks, distributed::Pass pass) {
  Played::Pass total;
  for (int rank = 0; rank < ranks; ++rank) {
    for (const distributed::StepRecord& step : rehearsal.plan(rank).steps(pass)) {
      total.kernel_seconds += step.compute_seconds;
      total.bytes_sent += step.bytes_sent;
    }
  }
  return total;
}

/// The library sees device memory only, and so wants one tensor for both boundaries.
template <class Arguments>
Arguments for_self_attention(Arguments arguments) {
  arguments.cu_seqlens_k = arguments.cu_seqlens_q;
  return arguments;
}

}  // namespace

void RankFlags::declare(Flags& flags, const char* ranks_help) {
  flags.group("Ranks");
  flags.add("--ranks", ranks, ranks_help);
  flags.add("--schedule", "NAME", schedule,
            "lightseq, ring, zigzag, ulysses, balanced or auto, the default");
  flags.add("--ulysses-degree", ulysses_degree,
            "Neighbouring ranks that divide the heads; default: 1");
  flags.add("--sync", sync, "Do not overlap messages with kernels");
}

std::optional<int> RankFlags::count() const {
  if (ranks) return within("--ranks", *ranks, 1, distributed::Simulation::kMaxRanks);
  if (schedule || sync) fail("{} needs --ranks", schedule ? "--schedule" : "--sync");
  if (ulysses_degree) fail("--ulysses-degree needs --ranks");
  return std::nullopt;
}

distributed::Options RankFlags::options(const Problem& problem) const {
  const auto boundaries = problem.operands.find("cu_seqlens_q");
  return {.schedule = distributed::parse_schedule(schedule.value_or("auto")),
          .reorder_tokens = true,
          .overlap = !sync,
          .plan = problem.options,
          .scalars = problem.scalars,
          .cu_seqlens = boundaries != problem.operands.end() ? boundaries->second.view() : Tensor(),
          .inputs = bindings_of(views_of(problem.inputs)),
          .ulysses_degree = within("--ulysses-degree", ulysses_degree.value_or(1), 1,
                                   distributed::Simulation::kMaxRanks)};
}

Played play(const Engine& engine, const Problem& problem, const Runner& runner,
            const RankFlags& flags) {
  const Tensors& operands = problem.operands;
  if (operands.contains("cu_seqlens_q") &&
      operands.at("cu_seqlens_q").data != operands.at("cu_seqlens_k").data) {
    fail(
        "--ranks distributes packed sequences only for self-attention; expected cu_seqlens_k to "
        "equal "
        "cu_seqlens_q");
  }
  const int ranks = flags.count().value_or(1);
  const distributed::Rehearsal rehearsal(engine, problem.variant, problem.shape, ranks,
                                         flags.options(problem));
  Played played{ranks, rehearsal.plan(0).schedule()};
  rehearsal.forward(for_self_attention(runner.forward_arguments()));
  played.forward = total_of(rehearsal, ranks, distributed::Pass::forward);
  if (!problem.options.backward) return played;
  rehearsal.backward(for_self_attention(runner.backward_arguments()));
  played.backward = total_of(rehearsal, ranks, distributed::Pass::backward);
  return played;
}

std::string text_of(const Played& played) {
  return fmt::format("{} under {}, {} sent; the times below add up all ranks' kernels",
                     played.ranks, name_of(played.schedule),
                     bytes_text(played.forward.bytes_sent + played.backward.bytes_sent));
}

Json json_of(const Played& played) {
  return {{"count", played.ranks},
          {"schedule", name_of(played.schedule)},
          {"forward_bytes_sent", played.forward.bytes_sent},
          {"backward_bytes_sent", played.backward.bytes_sent}};
}

}  // namespace flashjit::cli
