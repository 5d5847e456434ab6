// The blocks of the schedule `balanced`. A rank's own keys hide the first messages, and the others
// come in rounds of a bounded size, each of them once.
#include <algorithm>
#include <tuple>

#include "runtime/distributed/schedule/balance.hpp"
#include "runtime/distributed/schedule/rounds.hpp"

namespace flashjit::distributed::detail {
namespace {

/// Each range of keys is a call, so beyond this many the narrowest gaps travel too.
constexpr std::size_t kMostRanges = 8;

std::vector<Extent> coarsened(std::vector<Extent> ranges) {
  if (ranges.size() <= kMostRanges) return ranges;
  std::vector<Extent> gaps;
  for (std::size_t i = 1; i < ranges.size(); ++i)
    gaps.push_back({ranges[i - 1].end, ranges[i].begin});
  std::ranges::sort(gaps, {}, [](Extent gap) { return std::pair(gap.size(), gap); });
  ranges.insert(ranges.end(), gaps.begin(), gaps.end() - (kMostRanges - 1));
  return united(std::move(ranges));
}

struct Blocks {
  std::vector<Block> own;
  std::vector<Block> foreign;
};

Blocks blocks_of(const Problem& problem, int rank, Pass pass) {
  Blocks blocks;
  const Extent heads{0, problem.dimensions.heads};
  for (const Extent q : problem.queries.held(rank)) {
    std::vector<Extent> own_keys;
    Extent continued{q.end, q.begin};  // the queries that have foreign keys
    for (const Extent seen : coarsened(problem.visibility.keys_of(q))) {
      const Extent middle = seen.within(q);
      const bool is_cut = problem.keys.holds(rank, middle) && !problem.keys.holds(rank, seen);
      for (const Extent kv :
           is_cut ? std::vector<Extent>{{seen.begin, middle.begin}, middle, {middle.end, seen.end}}
                  : std::vector{seen}) {
        const Block block = problem.visibility.trim({q, kv, heads});
        if (block.empty()) continue;
        if (problem.keys.holds(rank, kv)) {
          own_keys.push_back(kv);
        } else {
          blocks.foreign.push_back(block);
          continued = continued.hull(block.q);
        }
      }
    }
    // With a call of their own, the other queries' output never passes through fp32.
    const bool splits = pass == Pass::forward && !continued.empty() &&
                        4 * (q.end - continued.end) > problem.queries.rows(rank);
    const int cut = splits ? continued.end : q.end;
    for (const Extent kv : own_keys) {
      for (const Extent part : {Extent{q.begin, cut}, Extent{cut, q.end}}) {
        const Block block = problem.visibility.trim({part, kv, heads});
        if (!block.empty()) blocks.own.push_back(block);
      }
    }
  }
  return blocks;
}

}  // namespace

Assignment fetch_seen_keys(const Problem& problem, Pass pass) {
  std::vector<std::vector<Block>> own(problem.ranks);
  std::vector<std::vector<Block>> foreign(problem.ranks);
  for (int rank = 0; rank < problem.ranks; ++rank) {
    Blocks blocks = blocks_of(problem, rank, pass);
    own[rank] = std::move(blocks.own);
    foreign[rank] = std::move(blocks.foreign);
  }
  const std::vector<KeyRounds> rounds = rounds_of_keys(problem, pass, foreign);
  Assigner assigner(problem);
  for (int rank = 0; rank < problem.ranks; ++rank) {
    int round = 1;
    for (const std::vector<Extent>& keys : rounds[rank]) {
      for (const Block& block : foreign[rank]) {
        for (const Extent kv : keys)
          assigner.add(round, rank, {block.q, block.kv.within(kv), block.heads});
      }
      ++round;
    }
    // Backward keeps about half of the own work for the end, to hide the return of dk and dv.
    const auto work = [&](const Block& block) { return problem.visibility.pairs(block); };
    std::ranges::sort(own[rank], {}, [&](const Block& block) {
      return std::tuple(-work(block), block.q, block.kv);
    });
    std::int64_t lead = 0;
    for (const Block& block : own[rank]) {
      const bool is_late = pass == Pass::backward && lead > 0 && round > 1;
      assigner.add(is_late ? round : 0, rank, block);
      lead += is_late ? -work(block) : work(block);
    }
  }
  Assignment assignment = assigner.finish();
  assignment.relays_keys = true;
  return assignment;
}

}  // namespace flashjit::distributed::detail
