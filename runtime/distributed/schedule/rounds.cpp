#include "runtime/distributed/schedule/rounds.hpp"

#include <algorithm>
#include <limits>
#include <ranges>

#include "runtime/distributed/schedule/waves.hpp"

namespace flashjit::distributed::detail {
namespace {

/// A round is long if more than this part of the rank's queries meet as many keys as it may hold.
constexpr double kLongRound = 0.75;
/// How many of its rounds a rank tries to start with.
constexpr int kStarts = 8;
/// Nobody can relay the keys of the first round. In backward the same goes for the last dk and dv,
/// and no round counts more.
constexpr double kFirstRoundWeight = 3;

/// From the last keys to the first, so that one rank's keys are those of another's next round.
KeyRounds packed(const std::vector<Block>& blocks, int limit) {
  std::vector<Extent> keys;
  keys.reserve(blocks.size());
  for (const Block& block : blocks) keys.push_back(block.kv);
  keys = united(std::move(keys));
  KeyRounds rounds;
  for (const Extent range : keys | std::views::reverse) {
    const int count = range.num_pieces(limit);
    const int tile = limit >= kTile ? kTile : 1;
    const int size = Extent{0, range.num_pieces(count)}.num_pieces(tile) * tile;
    for (int index = range.num_pieces(size) - 1; index >= 0; --index) {
      const Extent piece = range.piece(index, size);
      auto round = std::ranges::find_if(
          rounds, [&](const auto& each) { return size_of(each) + piece.size() <= limit; });
      if (round == rounds.end()) round = rounds.emplace(round);
      round->push_back(piece);
    }
  }
  return rounds;
}

/// Halves the rounds of more than `most_pairs`, as long as there are fewer than `most_rounds`.
void halve_long(KeyRounds& rounds, const std::vector<Block>& blocks, double most_pairs,
                std::size_t most_rounds) {
  for (auto index = std::ssize(rounds) - 1; index >= 0 && rounds.size() < most_rounds; --index) {
    double pairs = 0;
    for (const Block& block : blocks) {
      for (const Extent kv : rounds[index])
        pairs += 1.0 * block.q.size() * block.kv.within(kv).size();
    }
    if (pairs <= most_pairs) continue;
    std::vector<Extent> earlier;
    for (Extent& kv : rounds[index]) {
      const int half = kv.size() / 2 / kTile * kTile;
      if (half > 0) earlier.push_back({kv.begin, kv.begin + half});
      kv.begin += half;
    }
    if (!earlier.empty()) rounds.insert(rounds.begin() + index + 1, std::move(earlier));
  }
}

/// The keys that the ranks so far want of each owner in each round.
class Demand {
 public:
  Demand(const Problem& problem, Pass pass, std::size_t rounds)
      : owners_(problem.keys),
        first_weight_(pass == Pass::forward ? kFirstRoundWeight : 1),
        keys_(rounds, std::vector<double>(problem.ranks)) {}

  /// Rotates one more rank's rounds to where its owners are least busy.
  void fit(int rank, KeyRounds& rounds) {
    const int count = static_cast<int>(rounds.size());
    if (count == 0) return;
    std::vector<std::vector<TokenMap::Piece>> pieces(count);
    for (int round = 0; round < count; ++round) {
      for (const Extent kv : rounds[round])
        std::ranges::copy(owners_.pieces(kv), std::back_inserter(pieces[round]));
    }
    const auto for_each_piece = [&](int start, const auto& visit) {
      for (int round = 0; round < count; ++round) {
        for (const auto& [owner, tokens] : pieces[(start + round) % count])
          visit(keys_[round][owner], tokens.size() * (round == 0 ? first_weight_ : 1));
      }
    };
    int best = 0;
    double least = std::numeric_limits<double>::infinity();
    for (int attempt = 0; attempt < kStarts; ++attempt) {
      const int start = (rank + attempt * count / kStarts) % count;
      double clashes = 0;
      for_each_piece(start, [&](double wanted, double more) { clashes += wanted * more; });
      if (clashes < least) {
        least = clashes;
        best = start;
      }
    }
    for_each_piece(best, [](double& wanted, double more) { wanted += more; });
    std::ranges::rotate(rounds, rounds.begin() + best);
  }

 private:
  const TokenMap& owners_;
  double first_weight_;
  std::vector<std::vector<double>> keys_;
};

}  // namespace

std::vector<KeyRounds> rounds_of_keys(const Problem& problem, Pass pass,
                                      std::span<const std::vector<Block>> foreign) {
  const Dimensions& size = problem.dimensions;
  // Grouped heads have small keys and long items, and so gain more from large calls.
  const int limit =
      std::max(Extent{0, size.seq_k}.num_pieces(problem.ranks), 1) * std::min(size.group(), 2);
  std::vector<KeyRounds> all;
  std::size_t most = 0;
  for (const std::vector<Block>& blocks : foreign)
    most = std::max(most, all.emplace_back(packed(blocks, limit)).size());
  Demand demand(problem, pass, most);
  for (int rank = 0; rank < problem.ranks; ++rank) {
    halve_long(all[rank], foreign[rank], kLongRound * limit * problem.queries.rows(rank), most);
    demand.fit(rank, all[rank]);
  }
  return all;
}

}  // namespace flashjit::distributed::detail
