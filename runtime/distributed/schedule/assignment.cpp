#include "runtime/distributed/schedule/assignment.hpp"

#include <algorithm>

namespace flashjit::distributed::detail {
namespace {

/// Joins blocks that are adjacent along `along` and equal along `across`: fewer, larger calls.
void join(std::vector<Block>& blocks, Extent Block::* along, Extent Block::* across) {
  std::ranges::sort(blocks, [&](const Block& a, const Block& b) {
    return std::pair(a.*across, a.*along) < std::pair(b.*across, b.*along);
  });
  std::size_t kept = 0;
  for (const Block& block : blocks) {
    Block* last = kept > 0 ? &blocks[kept - 1] : nullptr;
    if (last != nullptr && last->*across == block.*across &&
        (last->*along).end == (block.*along).begin) {
      (last->*along).end = (block.*along).end;
    } else {
      blocks[kept++] = block;
    }
  }
  blocks.resize(kept);
}

}  // namespace

void Assigner::add(int round, int rank, const Block& whole) {
  const Block block = problem_.visibility.trim(whole);
  if (block.empty()) return;
  if (std::ssize(rounds_) <= round) rounds_.resize(round + 1);
  rounds_[round].resize(problem_.ranks);
  rounds_[round][rank].push_back(block);
}

void Assigner::add_chunks(int round, int rank, int query_owner, int key_owner) {
  for (const Extent q : problem_.queries.chunks(query_owner)) {
    for (const Extent kv : problem_.keys.chunks(key_owner)) {
      add(round, rank, {q, kv, {0, problem_.dimensions.heads}});
    }
  }
}

Assignment Assigner::finish() {
  std::erase_if(rounds_, [](const Assignment::Round& round) { return round.empty(); });
  for (Assignment::Round& round : rounds_) {
    for (std::vector<Block>& blocks : round) {
      join(blocks, &Block::kv, &Block::q);
      join(blocks, &Block::q, &Block::kv);
    }
  }
  return {std::move(rounds_)};
}

}  // namespace flashjit::distributed::detail
