// From an assignment of blocks to a program. Round t computes in step t + 2: its inputs travel in
// the step before, its results in the step after, and their owners merge them one step later.
#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "runtime/distributed/schedule/program.hpp"
#include "runtime/distributed/schedule/schedules.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

constexpr int kStepsBeforeCompute = 2;
constexpr int kStepsAfterCompute = 2;

Store in_turn(Store first, int round) {
  return static_cast<Store>(static_cast<int>(first) + round % 2);
}

Place at(Store store, std::int64_t cell) {
  if (cell > std::numeric_limits<std::uint32_t>::max()) {
    fail("a rank would buffer more than 2^32 tokens times heads; use more ranks");
  }
  return {store, static_cast<std::uint32_t>(cell)};
}

/// A run of tokens in a buffer.
struct Span {
  Region region;
  std::int64_t first_cell = 0;

  [[nodiscard]] std::int64_t cell_of(int token) const {
    return first_cell + std::int64_t{token - region.tokens.begin} * region.heads.size();
  }
};

/// Lays the union of regions with equal heads end to end.
std::vector<Span> lay_out(std::vector<Region> regions) {
  std::ranges::sort(regions, {}, &Region::tokens);
  std::vector<Span> spans;
  for (const Region& region : regions) {
    if (spans.empty()) {
      spans.push_back({region, 0});
    } else if (Span& last = spans.back(); region.tokens.begin <= last.region.tokens.end) {
      last.region.tokens = last.region.tokens.hull(region.tokens);
    } else {
      spans.push_back({region, last.first_cell + last.region.cells()});
    }
  }
  return spans;
}

std::int64_t cell_of(const std::vector<Span>& spans, Extent tokens) {
  const auto span = std::ranges::find_if(
      spans, [&](const Span& each) { return each.region.tokens.contains(tokens); });
  return span->cell_of(tokens.begin);
}

/// Decides whether a contribution replaces or joins what its target holds. Returns the parts that
/// must be cleared first, because it joins earlier results in the rest of its region only.
std::vector<Region> begin_or_continue(std::vector<Region>& untouched, const Region& region,
                                      Output& output) {
  std::vector<Region> fresh = take(untouched, region);
  output.continues = cells_in(fresh) < region.cells();
  if (!output.continues) fresh.clear();
  return fresh;
}

class Lowering {
 public:
  Lowering(const Problem& problem, Pass pass) : problem_(problem), size_(problem.dimensions) {
    Assignment assignment = rules_of(problem.schedule).assign(problem, pass);
    program_.format = {pass, size_, {assignment.sole_queries, assignment.sole_keys}};
    const int num_rounds = static_cast<int>(assignment.rounds.size());
    program_.steps.resize(problem.ranks);
    for (auto& steps : program_.steps) {
      steps.resize(kStepsBeforeCompute + num_rounds + kStepsAfterCompute);
    }
    for (int round = 0; round < num_rounds; ++round) {
      lower_round(round, std::exchange(assignment.rounds[round], {}));
    }
    for (int rank = 0; rank < problem.ranks; ++rank) {
      for (const Side side : {Side::queries, Side::keys}) {
        stage_inputs(rank, side);
        if (program_.format.has_results(side)) settle_results(rank, side);
      }
    }
    drop_idle_steps();
  }

  Program take_program() { return std::move(program_); }

 private:
  struct Contribution {
    Region region;
    Output* output;
    int step;
  };

  /// `offset` counts from the step in which the round computes.
  Step& step(int rank, int round, int offset) {
    return program_.steps[rank][kStepsBeforeCompute + round + offset];
  }

  void lower_round(int round, const Assignment::Round& blocks) {
    for (int rank = 0; rank < problem_.ranks; ++rank) {
      for (const Block& block : blocks[rank])
        step(rank, round, 0).computes.push_back({block, {}, {}});
    }
    for (const Side side : {Side::queries, Side::keys}) {
      returned_cells_.assign(problem_.ranks, 0);
      for (int rank = 0; rank < problem_.ranks; ++rank) place_operands(rank, round, side);
    }
  }

  /// Brings the round's foreign queries or keys to the rank, and takes their results back.
  void place_operands(int rank, int round, Side side) {
    Step& now = step(rank, round, 0);
    const bool has_results = program_.format.has_results(side);
    std::vector<Region> foreign;
    for (const Compute& compute : now.computes) {
      const Region region = size_.region_of(compute.block, side);
      if (!problem_.on(side).holds(rank, region.tokens)) foreign.push_back(region);
    }
    const std::vector<Span> spans = lay_out(foreign);
    std::vector<Region> untouched;
    for (const Span& span : spans) {
      untouched.push_back(span.region);
      for (const Sharding::Piece& piece : problem_.on(side).pieces(span.region.tokens)) {
        const Span part{{piece.tokens, span.region.heads}, span.cell_of(piece.tokens.begin)};
        fetch(rank, round, inputs_on(side), piece.owner, part);
        if (has_results) give_back(rank, round, results_on(side), piece.owner, part);
      }
    }
    const Store outbox = in_turn(Store::outbox_0, round);
    for (Compute& compute : now.computes) {
      const Region region = size_.region_of(compute.block, side);
      if (problem_.on(side).holds(rank, region.tokens)) continue;
      const std::int64_t cell = cell_of(spans, region.tokens);
      compute.inputs[static_cast<int>(side)] = at(in_turn(Store::inbox_0, round), cell);
      if (!has_results) continue;
      Output& output = compute.results[static_cast<int>(side)];
      output.place = at(outbox, cell);
      for (const Region& gap : begin_or_continue(untouched, region, output)) {
        now.moves.push_back({results_on(side), gap, {}, {at(outbox, cell_of(spans, gap.tokens))}});
      }
    }
  }

  void fetch(int rank, int round, Payload payload, int owner, const Span& part) {
    const Place inbox = at(in_turn(Store::inbox_0, round), part.first_cell);
    if (owner == rank) {
      step(rank, round, -1).moves.push_back({payload, part.region, Place{}, {inbox}});
      return;
    }
    step(owner, round, -1).sends.push_back({rank, payload, part.region, {Store::staging}});
    step(rank, round, -1).receives.push_back({owner, payload, part.region, inbox});
  }

  void give_back(int rank, int round, Payload payload, int owner, const Span& part) {
    const Place outbox = at(in_turn(Store::outbox_0, round), part.first_cell);
    if (owner == rank) {
      step(rank, round, 1).moves.push_back({payload, part.region, outbox, {}});
      return;
    }
    const Place inbox = at(in_turn(Store::inbox_0, round), returned_cells_[owner]);
    returned_cells_[owner] += part.region.cells();
    step(rank, round, 1).sends.push_back({owner, payload, part.region, outbox});
    step(owner, round, 1).receives.push_back({rank, payload, part.region, inbox});
    step(owner, round, 2).moves.push_back({payload, part.region, inbox, {}});
  }

  /// Packs what the rank sends of its inputs once, however many ranks it goes to.
  void stage_inputs(int rank, Side side) {
    std::map<Extent, std::vector<Transfer*>> by_heads;
    for (Step& each : program_.steps[rank]) {
      for (Transfer& send : each.sends) {
        if (send.payload == inputs_on(side)) by_heads[send.region.heads].push_back(&send);
      }
    }
    std::int64_t base = 0;
    for (const auto& [heads, sends] : by_heads) {
      std::vector<Region> regions;
      for (const Transfer* send : sends) regions.push_back(send->region);
      const std::vector<Span> spans = lay_out(std::move(regions));
      for (const Span& span : spans) {
        program_.steps[rank].front().moves.push_back(
            {inputs_on(side), span.region, Place{}, {at(Store::staging, base + span.first_cell)}});
      }
      for (Transfer* send : sends) {
        send->place = at(Store::staging, base + cell_of(spans, send->region.tokens));
      }
      base += spans.back().first_cell + spans.back().region.cells();
    }
  }

  /// Everything that adds to the rank's own results, in the order in which it runs.
  std::vector<Contribution> contributions(int rank, Side side) {
    std::vector<Contribution> list;
    int index = 0;
    for (Step& each : program_.steps[rank]) {
      for (Move& move : each.moves) {
        if (move.payload == results_on(side) && is_home(move.to.place.store)) {
          list.push_back({move.region, &move.to, index});
        }
      }
      for (Compute& compute : each.computes) {
        Output& output = compute.results[static_cast<int>(side)];
        if (is_home(output.place.store)) {
          list.push_back({size_.region_of(compute.block, side), &output, index});
        }
      }
      ++index;
    }
    return list;
  }

  /// Sends each contribution to the accumulator, or, where nothing follows it, to the caller.
  void settle_results(int rank, Side side) {
    const Payload payload = results_on(side);
    std::vector<Region> untouched;
    for (const Extent tokens : problem_.on(side).held(rank)) {
      untouched.push_back({tokens, {0, size_.heads_on(side)}});
    }
    std::vector<Region> nothing_later = untouched;
    std::vector<Region> unfinished = untouched;
    const std::vector<Contribution> list = contributions(rank, side);

    std::vector<std::pair<int, Region>> gaps;
    for (const Contribution& each : list) {
      for (const Region& gap : begin_or_continue(untouched, each.region, *each.output)) {
        gaps.emplace_back(each.step, gap);
      }
    }
    for (auto each = list.rbegin(); each != list.rend(); ++each) {
      const bool last = cells_in(take(nothing_later, each->region)) == each->region.cells();
      // Forward can continue from one tensor into another; gradients are added in place, in fp32.
      const bool can_finish = program_.format.pass == Pass::forward || !each->output->continues;
      each->output->place.store = last && can_finish ? Store::caller : Store::accumulator;
      if (last && can_finish) take(unfinished, each->region);
    }

    std::vector<Step>& steps = program_.steps[rank];
    for (const auto& [index, gap] : gaps) {
      std::vector<Move>& moves = steps[index].moves;
      moves.insert(moves.begin(), {payload, gap, {}, {{Store::accumulator}}});
    }
    for (const Region& unseen : untouched) {
      take(unfinished, unseen);
      steps.back().moves.push_back({payload, unseen, {}, {}});
    }
    for (const Region& region : unfinished) {
      steps.back().moves.push_back({payload, region, Place{Store::accumulator}, {}});
    }
  }

  void drop_idle_steps() {
    for (auto index = std::ssize(program_.steps.front()) - 1; index >= 0; --index) {
      const bool busy = std::ranges::any_of(program_.steps, [&](const std::vector<Step>& steps) {
        return steps[index].has_kernels() || steps[index].has_transfers();
      });
      if (busy) continue;
      for (std::vector<Step>& steps : program_.steps) steps.erase(steps.begin() + index);
    }
  }

  const Problem& problem_;
  const Dimensions& size_;
  Program program_;
  std::vector<std::int64_t> returned_cells_;  ///< how full each rank's inbox of results is
};

}  // namespace

Program build_program(const Problem& problem, Pass pass) {
  return Lowering(problem, pass).take_program();
}

}  // namespace flashjit::distributed::detail
