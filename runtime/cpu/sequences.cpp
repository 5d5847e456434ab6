#include "runtime/cpu/sequences.hpp"

namespace flashjit::detail::cpu {
namespace {

SequenceSide side_of(const fj::Side& side, int number) {
  const bool packed = side.cu_seqlens != nullptr;
  const Extent tokens =
      packed ? Extent{side.cu_seqlens[number], side.cu_seqlens[number + 1]} : Extent{0, side.total};
  const Extent held = tokens.within({side.start, side.start + side.rows});
  return {held.shifted(-tokens.begin), tokens.begin - side.start, tokens.size(), tokens.begin};
}

}  // namespace

int num_entries(const fj::Problem& problem) {
  return problem.q.cu_seqlens != nullptr ? 1 : problem.batch;
}

CallSequence sequence_of(const fj::Problem& problem, int number) {
  return {problem.q.cu_seqlens != nullptr ? 0 : number, number + problem.batch_offset,
          side_of(problem.q, number), side_of(problem.kv, number)};
}

Extent sequences_in(const fj::Problem& problem, const fj::Side& side, int entry, Extent rows) {
  if (side.cu_seqlens == nullptr) return {entry, entry + 1};
  const Extent tokens = rows.shifted(side.start);
  const int* starts = side.cu_seqlens;
  const int* ends = starts + 1;
  return {static_cast<int>(std::upper_bound(ends, ends + problem.batch, tokens.begin) - ends),
          static_cast<int>(std::lower_bound(starts, starts + problem.batch, tokens.end) - starts)};
}

Extent owned_rows(const fj::Problem& problem, const fj::Side& side) {
  if (side.cu_seqlens == nullptr) return {0, side.rows};
  const auto row = [&](int token) { return std::clamp(token - side.start, 0, side.rows); };
  return {row(side.cu_seqlens[0]), row(side.cu_seqlens[problem.batch])};
}

std::array<Extent, 2> unowned_rows(const fj::Problem& problem, const fj::Side& side, Extent rows) {
  const Extent owned = owned_rows(problem, side);
  return {rows.within({0, owned.begin}), rows.within({owned.end, side.rows})};
}

RowBlock BlockGrid::operator[](Index task) const {
  const Extent all{0, rows};
  const int blocks = all.num_pieces(block_rows);
  const Index slice = task / blocks;
  return {static_cast<int>(slice / heads), static_cast<int>(slice % heads),
          all.piece(blocks - 1 - static_cast<int>(task % blocks), block_rows)};
}

}  // namespace flashjit::detail::cpu
