// One team after another takes a run of tokens that cost more than the mean and a run of those that
// cost less, in the proportion that gives it the mean. On a plain causal mask that is zigzag. Long
// runs matter as much as balance: each is a kernel call, and each fetches its document's keys.
#include "runtime/distributed/schedule/balance.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>
#include <numeric>
#include <span>

#include "runtime/distributed/schedule/survey.hpp"

namespace flashjit::distributed::detail {
namespace {

/// What one more run, and fetching as many keys as a rank holds, are worth in its work.
constexpr double kRunCost = 0.01;
constexpr double kFetchCost = 0.03;
/// A rank that fetches more has more work too. Unbounded, the traffic would outweigh any imbalance.
constexpr double kMostShares = 16;
/// An owner adds up the dk and dv that come back. For each key and KV head, that takes as long as
/// 350 to 580 pairs of the backward pass; less here, since the forward pass has no such work.
constexpr double kMergePairs = 220;
/// Whoever fetched that key has had to write them, and to go over its own results again.
constexpr double kFetchPairs = 200;
/// How many runs of either kind a team tries to start from.
constexpr std::size_t kStarts = 4;

using Runs = std::vector<Extent>;

/// The work, in pairs, that any run of tokens brings its owner.
class Costs {
 public:
  Costs(const Survey& survey, int length) : cell_(survey.cell), length_(length), sums_{0} {
    for (const Survey::Row& row : survey.rows) sums_.push_back(sums_.back() + row.pairs);
  }

  /// With `pairs` more for each token of each of `runs`.
  [[nodiscard]] Costs plus(const Runs& runs, double pairs) const {
    std::vector<double> slopes(sums_.size());
    for (const Extent run : runs) {
      if (run.end > length_) continue;  // keys of another length have other owners
      slopes[run.begin / cell_] += pairs * cell_;
      slopes[run.end / cell_] -= pairs * cell_;
    }
    Costs more = *this;
    double slope = 0;
    double sum = 0;
    for (std::size_t row = 1; row < sums_.size(); ++row)
      more.sums_[row] += sum += slope += slopes[row - 1];
    return more;
  }

  [[nodiscard]] int cell() const { return cell_; }
  [[nodiscard]] double of(Extent run) const { return before(run.end) - before(run.begin); }
  [[nodiscard]] double of(const Runs& runs) const {
    return std::accumulate(runs.begin(), runs.end(), 0.0,
                           [&](double sum, Extent run) { return sum + of(run); });
  }

 private:
  [[nodiscard]] double before(int token) const {
    if (token >= length_) return sums_.back();
    const int row = token >> std::countr_zero(static_cast<unsigned>(cell_));
    if (token == row * cell_) return sums_[row];
    const Extent tokens = Extent{0, length_}.piece(row, cell_);
    return sums_[row] + (sums_[row + 1] - sums_[row]) * (token - tokens.begin) / tokens.size();
  }

  int cell_;
  int length_;
  std::vector<double> sums_;
};

/// Free tokens that are all above the mean, or all below. They are taken from the extreme end.
struct Stretch {
  Extent tokens;
  bool from_end;
  double rank;  ///< the least is taken first
};
using Stretches = std::vector<Stretch>;

Runs first_tokens(const Stretches& stretches, int count) {
  Runs runs;
  for (const auto& [tokens, from_end, rank] : stretches) {
    if (count == 0) break;
    const int size = std::min(count, tokens.size());
    runs.push_back(Extent{0, size}.shifted(from_end ? tokens.end - size : tokens.begin));
    count -= size;
  }
  return runs;
}

int tokens_in(const Stretches& stretches) {
  int tokens = 0;
  for (const Stretch& stretch : stretches) tokens += stretch.tokens.size();
  return tokens;
}

Stretches starting_from(Stretches stretches, std::size_t first) {
  const auto chosen = stretches.begin() + static_cast<std::ptrdiff_t>(first);
  if (first > 0) std::rotate(stretches.begin(), chosen, chosen + 1);
  return stretches;
}

/// The keys that the owner of `runs` needs from others.
Runs fetched(const Visibility& visibility, const Runs& runs) {
  Runs keys;
  for (const Extent run : runs)
    std::ranges::copy(visibility.keys_of(run), std::back_inserter(keys));
  keys = united(std::move(keys));
  for (const Extent run : runs) keys = without(keys, run);
  return keys;
}

struct Strategy {
  int cells;            ///< are judged together, which keeps a noisy mask from scattering the runs
  std::size_t starts;   ///< 0: the tokens stay in order
  bool heaviest_first;  ///< else any heavy run may be the first
};

class Solver {
 public:
  /// `fetches` are all teams' in an earlier solution. `share` is a query head's of a KV head.
  Solver(const Visibility& visibility, const Costs& costs, const Runs& fetches, double share,
         int length, std::vector<int> quotas)
      : visibility_(visibility),
        costs_(costs.plus(fetches, kMergePairs * share)),
        fetch_pairs_(kFetchPairs * share),
        mean_fetch_(std::accumulate(fetches.begin(), fetches.end(), 0.0,
                                    [](double sum, Extent run) { return sum + run.size(); }) /
                    static_cast<double>(quotas.size())),
        length_(length),
        quotas_(std::move(quotas)),
        mean_(std::max(costs_.of(Extent{0, length}) / static_cast<double>(quotas_.size()), 1.0)) {}

  [[nodiscard]] std::vector<Runs> solve(const Strategy& strategy) const {
    std::vector<Runs> teams;
    Runs free = united({{0, length_}});
    for (const int quota : quotas_) {
      const double target = costs_.of(free) / static_cast<double>(quotas_.size() - teams.size());
      teams.push_back(choose(free, quota, target, strategy));
      if (const double extra = extra_fetching(teams.back()); std::abs(extra) > kRunCost * mean_)
        teams.back() = choose(free, quota, target - extra, strategy);
      for (const Extent run : teams.back()) free = without(free, run);
    }
    return teams;
  }

  /// About the time of a pass, with 1 for perfect balance and nothing else.
  [[nodiscard]] double score(const std::vector<Runs>& teams) const {
    double most = 0;
    double overheads = 0;
    for (const Runs& runs : teams) {
      most = std::max(most, (costs_.of(runs) + extra_fetching(runs)) / mean_);
      overheads += overhead(runs);
    }
    return most + overheads / static_cast<double>(teams.size());
  }

 private:
  /// In pairs, beyond the mean. It hardly depends on how long the runs are.
  [[nodiscard]] double extra_fetching(const Runs& runs) const {
    return fetch_pairs_ * (size_of(fetched(visibility_, runs)) - mean_fetch_);
  }

  [[nodiscard]] double overhead(const Runs& runs) const {
    const double shares = 1.0 * size_of(fetched(visibility_, runs)) / std::max(size_of(runs), 1);
    return kRunCost * static_cast<double>(runs.size()) + kFetchCost * std::min(shares, kMostShares);
  }

  [[nodiscard]] Runs choose(const Runs& free, int quota, double target,
                            const Strategy& strategy) const {
    Stretches in_order;
    for (const Extent run : free) in_order.push_back({run, false, 0});
    Runs best = first_tokens(in_order, quota);
    if (strategy.starts == 0 || quota == 0 || quota == size_of(free)) return best;

    double least = std::numeric_limits<double>::infinity();
    const auto consider = [&](const Runs& runs) {
      const double miss = std::abs(costs_.of(runs) - target) / mean_;
      if (miss >= least) return;
      if (const double badness = miss + overhead(runs); badness < least) {
        least = badness;
        best = runs;
      }
    };
    const auto [heavy, light] = stretches_of(free, target / quota, strategy.cells);
    const auto starts = [](const Stretches& all, std::size_t most) {
      return std::clamp<std::size_t>(all.size(), 1, most);
    };
    for (std::size_t i = 0; i < starts(heavy, strategy.heaviest_first ? 1 : strategy.starts); ++i) {
      for (std::size_t j = 0; j < starts(light, strategy.starts); ++j) {
        mix(starting_from(heavy, i), starting_from(light, j), quota, target, consider);
      }
    }
    // Where all tokens cost about the same, the next ones will do.
    const Runs next = first_tokens(in_order, quota);
    if (std::abs(costs_.of(next) - target) < kRunCost * mean_) consider(next);
    return best;
  }

  /// Offers the mixtures that come nearest to the target, and the nearest that end with a stretch.
  template <class Consider>
  void mix(const Stretches& heavy, const Stretches& light, int quota, double target,
           const Consider& consider) const {
    const int fewest = std::max(quota - tokens_in(light), 0);
    const int most = std::min(quota, tokens_in(heavy));
    const auto mixture = [&](int heavy_tokens) {
      heavy_tokens = std::clamp(heavy_tokens, fewest, most);
      Runs runs = first_tokens(heavy, heavy_tokens);
      std::ranges::copy(first_tokens(light, quota - heavy_tokens), std::back_inserter(runs));
      return united(std::move(runs));
    };
    const int cell = costs_.cell();
    int cells = 0;  // the most that stay below the target
    for (int step = 1 << 28; step > 0; step /= 2) {
      if (cells + step <= most / cell && costs_.of(mixture((cells + step) * cell)) <= target) {
        cells += step;
      }
    }
    const int count = std::clamp(cells * cell, fewest, most);
    consider(mixture(count));
    consider(mixture(count + cell));
    const auto but_last = [](const Runs& runs) {
      return runs.empty() ? 0 : size_of(runs) - runs.back().size();
    };
    for (const int other : {but_last(first_tokens(heavy, count)),
                            quota - but_last(first_tokens(light, quota - count))}) {
      const Runs runs = mixture(other);
      if (std::abs(costs_.of(runs) - target) < 2 * kRunCost * mean_) consider(runs);
    }
  }

  /// The heavy ones with the heaviest token first, and the light ones with the lightest mean first.
  [[nodiscard]] std::pair<Stretches, Stretches> stretches_of(const Runs& free, double mean,
                                                             int cells) const {
    const int size = cells * costs_.cell();
    const auto each = [&](Extent run) { return costs_.of(run) / run.size(); };
    Stretches heavy;
    Stretches light;
    for (const Extent run : free) {
      for (int begin = run.begin; begin < run.end;) {
        const Extent part = run.within({begin, (begin | (size - 1)) + 1});
        const double cost = each(part);
        Stretches& kind = cost > mean ? heavy : light;
        if (kind.empty() || kind.back().tokens.end != begin) kind.push_back({part, false, 0});
        kind.back().tokens.end = begin = part.end;
        kind.back().rank = std::min(kind.back().rank, -cost);
      }
    }
    for (Stretch& stretch : heavy) {
      const auto [begin, end] = stretch.tokens;
      stretch.from_end = each({begin + (end - begin) / 2, end}) >= each(stretch.tokens);
    }
    for (Stretch& stretch : light) stretch.rank = each(stretch.tokens);
    const auto order = [](const Stretch& each) { return std::pair(each.rank, each.tokens); };
    std::ranges::sort(heavy, {}, order);
    std::ranges::sort(light, {}, order);
    return {heavy, light};
  }

  const Visibility& visibility_;
  Costs costs_;
  double fetch_pairs_;
  double mean_fetch_;  ///< in keys
  int length_;
  std::vector<int> quotas_;
  double mean_;  ///< of the teams' costs
};

}  // namespace

TokenMap balance_tokens(const Visibility& visibility, const Dimensions& size, int ranks, int team) {
  const int length = size.seq_q;
  std::vector<int> quotas(ranks / team);
  for (int rank = 0; rank < ranks; ++rank)
    quotas[rank / team] += part_of(length, ranks, rank).size();
  const Costs of_pairs(*visibility.survey, length);
  // How often a key is fetched is known only from a solution, so each round goes by the last one's.
  const auto solver_after = [&](const std::vector<Runs>& teams) {
    Runs all;
    for (const Runs& runs : teams)
      std::ranges::copy(fetched(visibility, runs), std::back_inserter(all));
    const double share = size.seq_k == length ? 1.0 / size.group() : 0;
    return Solver(visibility, of_pairs, all, share, length, quotas);
  };
  constexpr int kRounds = 3;
  // The first two win most often, and the later rounds try only those.
  constexpr std::array<Strategy, 5> kStrategies{
      {{1, kStarts, true}, {1, kStarts, false}, {1, 1, true}, {16, kStarts, true}, {1, 0, true}}};
  std::vector<Runs> best;
  double least = std::numeric_limits<double>::infinity();
  for (int round = 0; round < kRounds; ++round) {
    const Solver solver = solver_after(best);
    const double before = least;
    for (const Strategy& strategy :
         std::span(kStrategies).first(round == 0 ? kStrategies.size() : 2)) {
      std::vector<Runs> teams = solver.solve(strategy);
      if (const double score = solver_after(teams).score(teams); score < least) {
        least = score;
        best = std::move(teams);
      }
    }
    if (least == before) break;
  }

  std::vector<Runs> chunks(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    int left = part_of(length, ranks, rank).size();
    for (Extent& run : best[rank / team]) {
      const int count = std::min(left, run.size());
      if (count > 0) chunks[rank].push_back({run.begin, run.begin + count});
      run.begin += count;
      left -= count;
    }
  }
  return TokenMap(std::move(chunks));
}

}  // namespace flashjit::distributed::detail
