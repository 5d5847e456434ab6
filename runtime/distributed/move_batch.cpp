#include "runtime/distributed/move_batch.hpp"

#include <algorithm>
#include <span>

namespace flashjit::distributed::detail {
namespace {

/// In the other stores, different regions take turns in the same cells.
bool has_own_cells(const Move& move) {
  return is_home(move.to.place.store) || move.to.place.store == Store::staging;
}

bool are_independent(const Move& a, const Move& b) {
  return has_own_cells(a) && has_own_cells(b) &&
         (a.payload != b.payload || (a.region & b.region).empty());
}

}  // namespace

void MoveBatch::add(const Move& move, const fj::Move& tensor) {
  const auto may_join = [&](const Move* other) {
    return other == &move || are_independent(*other, move);
  };
  if (calls_.count == fj::kMaxMoves ||
      !std::ranges::all_of(std::span(moves_).first(calls_.count), may_join)) {
    launch();
  }
  moves_[calls_.count] = &move;
  calls_.at[calls_.count++] = tensor;
}

void MoveBatch::launch() {
  if (calls_.count > 0) rows_.move_all(calls_, stream_);
  calls_.count = 0;
}

}  // namespace flashjit::distributed::detail
