// A new schedule is a value of Schedule, a function here and its row in kSchedules.

#include "runtime/distributed/schedule/schedules.hpp"

#include <algorithm>
#include <array>

#include "runtime/distributed/schedule/balance.hpp"
#include "support/fail.hpp"
#include "support/quote.hpp"
#include "support/text.hpp"

namespace flashjit::distributed::detail {
namespace {

/// Round t covers the block diagonals t and P - t: the owners of the queries take the long one,
/// and the owners of the keys, who have run out of work, the short one.
Assignment lightseq(const Problem& problem, Pass) {
  Assigner assigner(problem);
  const int ranks = problem.ranks;
  for (int rank = 0; rank < ranks; ++rank) assigner.add_chunks(0, rank, rank, rank);
  const int half = ranks / 2;
  for (int t = 1; t <= half; ++t) {
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank < t && 2 * t == ranks) continue;  // the two diagonals are one
      const int q = rank >= t ? rank : rank - t + ranks;
      const int kv = rank >= t ? rank - t : rank;
      assigner.add_chunks(t, rank, q, kv);
      // A mask that is not causal needs the upper triangle too: the mirror image of the lower.
      assigner.add_chunks(half + t, ranks - 1 - rank, ranks - 1 - q, ranks - 1 - kv);
    }
  }
  return assigner.finish();
}

/// Backward keeps some local work for the end, to hide the return of the last dk and dv.
void add_own_chunks(Assigner& assigner, const Problem& problem, int rank, Pass pass) {
  const std::vector<Extent>& q = problem.queries.chunks(rank);
  const std::vector<Extent>& kv = problem.keys.chunks(rank);
  for (std::size_t i = 0; i < q.size(); ++i) {
    for (std::size_t j = 0; j < kv.size(); ++j) {
      const int round = pass == Pass::backward && i != j ? problem.ranks : 0;
      assigner.add(round, rank, {q[i], kv[j], {0, problem.dimensions.heads}});
    }
  }
}

Assignment ring(const Problem& problem, Pass pass) {
  Assigner assigner(problem);
  const int ranks = problem.ranks;
  for (int rank = 0; rank < ranks; ++rank) {
    add_own_chunks(assigner, problem, rank, pass);
    for (int distance = 1; distance < ranks; ++distance) {
      // Two neighbours' keys are adjacent. One forward call for both halves the number of times
      // that the fp32 output is read and written; backward would only gain larger buffers.
      const int round = pass == Pass::forward ? distance / 2 + 1 : distance;
      assigner.add_chunks(round, rank, rank, (rank + ranks - distance) % ranks);
    }
  }
  return assigner.finish();
}

/// A call takes whole groups of query heads or part of one group. Whole groups may come in two
/// halves, so that one half's messages overlap the other's kernels.
std::vector<Extent> cut_at_groups(const Problem& problem, Extent heads, bool halves) {
  const int group = problem.dimensions.group();
  const int first = (heads.begin + group - 1) / group;
  const int last = heads.end / group;
  if (first > last) return {heads};
  const int middle = halves ? (first + last) / 2 : first;
  return {{heads.begin, first * group},
          {first * group, middle * group},
          {middle * group, last * group},
          {last * group, heads.end}};
}

Assignment ulysses(const Problem& problem, Pass) {
  Assigner assigner(problem);
  const Dimensions& size = problem.dimensions;
  bool whole_groups = true;
  for (int rank = 0; rank < problem.ranks; ++rank) {
    int round = 0;
    for (const Extent heads :
         cut_at_groups(problem, part_of(size.heads, problem.ranks, rank), problem.ranks > 1)) {
      if (heads.empty()) continue;
      if (heads.size() < size.group()) whole_groups = false;
      assigner.add(round++, rank, {{0, size.seq_q}, {0, size.seq_k}, heads});
    }
  }
  Assignment assignment = assigner.finish();
  assignment.sole_queries = true;
  assignment.sole_keys = whole_groups;
  return assignment;
}

constexpr auto kSchedules = std::to_array<ScheduleRules>({
    {Schedule::ring, "ring", Order::kept, ring},
    {Schedule::lightseq, "lightseq", Order::kept, lightseq},
    {Schedule::ulysses, "ulysses", Order::kept, ulysses},
    {Schedule::zigzag, "zigzag", Order::folded, ring},
    {Schedule::balanced, "balanced", Order::by_mask, fetch_seen_keys},
});

}  // namespace

std::span<const ScheduleRules> schedules() { return kSchedules; }

const ScheduleRules& rules_of(Schedule schedule) {
  if (schedule == Schedule::automatic) fail<InternalError>("the schedule has not been chosen");
  const auto* const found = std::ranges::find(kSchedules, schedule, &ScheduleRules::schedule);
  if (found == kSchedules.end()) {
    fail("the schedule is {}; expected a value of Schedule", static_cast<int>(schedule));
  }
  return *found;
}

Assignment assign(const Problem& problem, Pass pass) {
  const int team = problem.team;
  if (team == 1) return rules_of(problem.schedule).assign(problem, pass);
  if (team == problem.ranks) return ulysses(problem, pass);
  const Problem teams{
      problem.schedule,   problem.ranks / team,           problem.dimensions,
      problem.visibility, problem.queries.of_teams(team), problem.keys.of_teams(team)};
  const Assignment shared = assign(teams, pass);
  constexpr int kMostCuts = 3;
  Assigner assigner(problem);
  for (int rank = 0; rank < problem.ranks; ++rank) {
    const Extent own = part_of(problem.dimensions.heads, team, rank % team);
    int cut = 0;
    for (const Extent heads : cut_at_groups(problem, own, false)) {
      if (heads.empty()) continue;
      for (int round = 0; round < std::ssize(shared.rounds); ++round) {
        for (const Block& block : shared.rounds[round][rank / team]) {
          assigner.add(round * kMostCuts + cut, rank, {block.q, block.kv, heads});
        }
      }
      ++cut;
    }
  }
  Assignment assignment = assigner.finish();
  assignment.relays_keys = shared.relays_keys;
  return assignment;
}

}  // namespace flashjit::distributed::detail

namespace flashjit::distributed {

std::string_view name_of(Schedule schedule) {
  return schedule == Schedule::automatic ? "auto" : detail::rules_of(schedule).name;
}

Schedule parse_schedule(std::string_view name) {
  const std::string word = detail::lower_case(name);
  std::vector known{name_of(Schedule::automatic)};
  if (word == known.front()) return Schedule::automatic;
  for (const detail::ScheduleRules& rules : detail::schedules()) {
    if (word == rules.name) return rules.schedule;
    known.push_back(rules.name);
  }
  detail::fail("unknown schedule {}; use {}", detail::in_quotes(name),
               detail::listed(known, " or "));
}

}  // namespace flashjit::distributed
