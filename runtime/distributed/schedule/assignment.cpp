#include "runtime/distributed/schedule/assignment.hpp"

#include <algorithm>

#include "support/fail.hpp"

namespace flashjit::detail::spreading {
namespace {

using distributed::Pass;
using distributed::Schedule;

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

class Assigner {
 public:
  explicit Assigner(const SpreadProblem& problem) : problem_(problem), ranks_(problem.ranks) {}

  /// Round t covers the block diagonals t and P - t: the owners of the queries take the long one,
  /// and the owners of the keys, who have run out of work, the short one.
  void lightseq() {
    for (int rank = 0; rank < ranks_; ++rank) add_chunks(0, rank, rank, rank);
    const int half = ranks_ / 2;
    for (int t = 1; t <= half; ++t) {
      for (int rank = 0; rank < ranks_; ++rank) {
        if (rank < t && 2 * t == ranks_) continue;  // the two diagonals are one
        const int q = rank >= t ? rank : rank - t + ranks_;
        const int kv = rank >= t ? rank - t : rank;
        add_chunks(t, rank, q, kv);
        // A mask that is not causal needs the upper triangle too: the mirror image of the lower.
        add_chunks(half + t, ranks_ - 1 - rank, ranks_ - 1 - q, ranks_ - 1 - kv);
      }
    }
  }

  void ring(Pass pass) {
    for (int rank = 0; rank < ranks_; ++rank) {
      add_own_chunks(rank, pass);
      for (int distance = 1; distance < ranks_; ++distance) {
        // Two neighbours' keys are adjacent. One forward call for both halves the number of times
        // that the fp32 output is read and written; backward would only gain larger buffers.
        const int round = pass == Pass::forward ? distance / 2 + 1 : distance;
        add_chunks(round, rank, rank, (rank + ranks_ - distance) % ranks_);
      }
    }
  }

  void ulysses() {
    const Dimensions& size = problem_.dimensions;
    result_.sole_queries = true;
    result_.sole_keys = true;
    for (int rank = 0; rank < ranks_; ++rank) {
      int round = 0;
      for (const Extent heads : cut_at_groups(part_of(size.heads, ranks_, rank))) {
        if (heads.empty()) continue;
        if (heads.size() < size.group()) result_.sole_keys = false;
        add(round++, rank, {{0, size.seq_q}, {0, size.seq_k}, heads});
      }
    }
  }

  Assignment finish() {
    std::erase_if(result_.rounds, [](const Assignment::Round& round) { return round.empty(); });
    for (Assignment::Round& round : result_.rounds) {
      for (std::vector<Block>& blocks : round) {
        join(blocks, &Block::kv, &Block::q);
        join(blocks, &Block::q, &Block::kv);
      }
    }
    return std::move(result_);
  }

 private:
  void add(int round, int rank, const Block& whole) {
    const Block block = problem_.visibility.trim(whole);
    if (block.empty()) return;
    if (std::ssize(result_.rounds) <= round) result_.rounds.resize(round + 1);
    result_.rounds[round].resize(ranks_);
    result_.rounds[round][rank].push_back(block);
  }

  void add_chunks(int round, int rank, int query_owner, int key_owner) {
    for (const Extent q : problem_.queries.chunks(query_owner)) {
      for (const Extent kv : problem_.keys.chunks(key_owner))
        add(round, rank, {q, kv, all_heads()});
    }
  }

  /// Backward keeps some local work for the end, to hide the return of the last dk and dv.
  void add_own_chunks(int rank, Pass pass) {
    const std::vector<Extent> q = problem_.queries.chunks(rank);
    const std::vector<Extent> kv = problem_.keys.chunks(rank);
    for (std::size_t i = 0; i < q.size(); ++i) {
      for (std::size_t j = 0; j < kv.size(); ++j) {
        add(pass == Pass::backward && i != j ? ranks_ : 0, rank, {q[i], kv[j], all_heads()});
      }
    }
  }

  /// A call takes whole groups of query heads or part of one group. Whole groups come in two
  /// halves, so that one half's messages overlap the other's kernels.
  [[nodiscard]] std::vector<Extent> cut_at_groups(Extent heads) const {
    const int group = problem_.dimensions.group();
    const int first = (heads.begin + group - 1) / group;
    const int last = heads.end / group;
    if (first > last) return {heads};
    const int middle = ranks_ > 1 ? (first + last) / 2 : first;
    return {{heads.begin, first * group},
            {first * group, middle * group},
            {middle * group, last * group},
            {last * group, heads.end}};
  }

  [[nodiscard]] Extent all_heads() const { return {0, problem_.dimensions.heads}; }

  const SpreadProblem& problem_;
  int ranks_;
  Assignment result_;
};

}  // namespace

Assignment assign(const SpreadProblem& problem, Pass pass) {
  Assigner assigner(problem);
  switch (problem.schedule) {
    case Schedule::lightseq: assigner.lightseq(); break;
    case Schedule::ring:
    case Schedule::zigzag: assigner.ring(pass); break;
    case Schedule::ulysses: assigner.ulysses(); break;
    case Schedule::automatic: fail<InternalError>("the schedule has not been chosen");
  }
  return assigner.finish();
}

}  // namespace flashjit::detail::spreading
