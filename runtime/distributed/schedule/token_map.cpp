#include "runtime/distributed/schedule/token_map.hpp"

#include <algorithm>

#include "runtime/distributed/schedule/schedules.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

using Chunks = std::vector<std::vector<Extent>>;

Chunks chunks_of(Schedule schedule, int length, int ranks) {
  const Order order = schedule == Schedule::automatic ? Order::kept : rules_of(schedule).order;
  if (order == Order::by_mask) {
    fail("the tokens of the schedule {} depend on the mask; expected a sharding that was chosen",
         name_of(schedule));
  }
  const int count = order == Order::folded ? 2 * ranks : ranks;
  Chunks chunks(ranks);
  for (int chunk = 0; chunk < count; ++chunk) {
    chunks[chunk < ranks ? chunk : count - 1 - chunk].push_back(part_of(length, count, chunk));
  }
  return chunks;
}

Chunks chunks_of(const Sharding& sharding, int length, int ranks) {
  if (std::ssize(sharding.tokens) != ranks) {
    fail("the sharding is for {} ranks; expected {}", sharding.tokens.size(), ranks);
  }
  Chunks chunks(ranks);
  std::vector<Extent> all;
  for (int rank = 0; rank < ranks; ++rank) {
    std::int64_t least = 0;
    for (const auto& [begin, end] : sharding.tokens[rank]) {
      if (begin < least || end < begin || end > length) {
        fail("the sharding gives rank {} the tokens {}:{}; expected rising ranges within {}:{}",
             rank, begin, end, least, length);
      }
      least = end;
      chunks[rank].push_back({static_cast<int>(begin), static_cast<int>(end)});
      if (begin < end) all.push_back(chunks[rank].back());
    }
  }
  std::ranges::sort(all);
  all.push_back({length, length});
  int next = 0;
  for (const Extent chunk : all) {
    if (chunk.begin != next) {
      fail("the sharding gives token {} to {}; expected each of {} tokens on one rank",
           std::min(chunk.begin, next), chunk.begin < next ? "two ranks" : "no rank", length);
    }
    next = chunk.end;
  }
  return chunks;
}

}  // namespace

void check_rank(int rank, int ranks) {
  constexpr int kMost = Simulation::kMaxRanks;
  if (ranks < 1 || ranks > kMost)
    fail("the number of ranks is {}; it must be from 1 to {}", ranks, kMost);
  if (rank < 0 || rank >= ranks) fail("the rank is {}; it must be from 0 to {}", rank, ranks - 1);
}

TokenMap::TokenMap(Chunks chunks) : chunks_(std::move(chunks)) {
  for (int rank = 0; rank < std::ssize(chunks_); ++rank) {
    int row = 0;
    for (const Extent tokens : held(rank)) {
      runs_.push_back({{rank, tokens}, row});
      row += tokens.size();
    }
  }
  std::ranges::sort(runs_, {}, &Run::tokens);
}

TokenMap::TokenMap(Schedule schedule, int length, int ranks)
    : TokenMap(chunks_of(schedule, length, ranks)) {}

TokenMap::TokenMap(const Sharding& sharding, int length, int ranks)
    : TokenMap(chunks_of(sharding, length, ranks)) {}

std::vector<TokenMap::Run>::const_iterator TokenMap::run_of(int token) const {
  return std::ranges::upper_bound(runs_, token, {}, [](const Run& run) { return run.tokens.end; });
}

bool TokenMap::holds(int rank, Extent tokens) const {
  const auto run = run_of(tokens.begin);
  return !tokens.empty() && run != runs_.end() && run->owner == rank &&
         run->tokens.contains(tokens);
}

int TokenMap::row_of(int token) const {
  const auto run = run_of(token);
  return run->first_row + token - run->tokens.begin;
}

std::vector<TokenMap::Piece> TokenMap::pieces(Extent tokens) const {
  std::vector<Piece> pieces;
  for (auto run = run_of(tokens.begin); run != runs_.end(); ++run) {
    const Extent part = tokens.within(run->tokens);
    if (part.empty()) break;
    pieces.push_back({run->owner, part});
  }
  return pieces;
}

TokenMap TokenMap::of_teams(int size) const {
  Chunks teams(chunks_.size() / size);
  for (const Run& run : runs_) teams[run.owner / size].push_back(run.tokens);
  for (std::vector<Extent>& team : teams) team = united(team);
  return TokenMap(std::move(teams));
}

std::vector<std::vector<TokenRange>> TokenMap::tokens() const {
  std::vector<std::vector<TokenRange>> all(chunks_.size());
  for (const Run& run : runs_) all[run.owner].push_back({run.tokens.begin, run.tokens.end});
  return all;
}

}  // namespace flashjit::distributed::detail
