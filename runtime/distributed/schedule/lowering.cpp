// From an assignment of blocks to a program. Round t computes in step t + 2: its inputs travel in
// the step before, its results in the step after, and their owners merge them one step later.
#include <algorithm>
#include <limits>
#include <map>
#include <tuple>

#include "runtime/distributed/schedule/program.hpp"
#include "runtime/distributed/schedule/schedules.hpp"
#include "runtime/distributed/schedule/waves.hpp"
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

/// Lays the union of regions with equal heads end to end from `next_cell`, which it advances.
std::vector<Span> lay_out(std::vector<Region> regions, std::int64_t& next_cell) {
  std::ranges::sort(regions, {}, &Region::tokens);
  std::vector<Span> spans;
  for (const Region& region : regions) {
    if (spans.empty()) {
      spans.push_back({region, next_cell});
    } else if (Span& last = spans.back(); region.tokens.begin <= last.region.tokens.end) {
      last.region.tokens = last.region.tokens.hull(region.tokens);
    } else {
      spans.push_back({region, last.first_cell + last.region.cells()});
    }
  }
  next_cell = spans.back().cell_of(spans.back().region.tokens.end);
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
    Assignment assignment = assign(problem, pass);
    if (pass == Pass::backward) cut_at_waves(problem, assignment);
    program_.format = {pass, size_, {assignment.sole_queries, assignment.sole_keys}};
    const int num_rounds = static_cast<int>(assignment.rounds.size());
    program_.steps.resize(problem.ranks);
    for (auto& steps : program_.steps) {
      steps.resize(kStepsBeforeCompute + num_rounds + kStepsAfterCompute);
    }
    for (int round = 0; round < num_rounds; ++round) {
      for (int rank = 0; rank < problem.ranks; ++rank) {
        for (const Block& block : std::exchange(assignment.rounds[round][rank], {})) {
          step(rank, round, 0).computes.push_back({block, {}, {}});
        }
      }
    }
    for (int round = 0; round < num_rounds; ++round) {
      for (const Side side : {Side::queries, Side::keys}) {
        returned_cells_.assign(problem.ranks, 0);
        for (int rank = 0; rank < problem.ranks; ++rank) {
          place_operands(rank, {round, round + 1}, side, false);
          if (round == num_rounds - 1) place_operands(rank, {0, num_rounds}, side, true);
        }
      }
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

  /// Whether the tokens are foreign to the rank, and if `of_team` its team's, or else not.
  [[nodiscard]] bool are_foreign(int rank, Side side, Extent tokens, bool of_team) const {
    const TokenMap& map = problem_.on(side);
    const int team = problem_.team;
    const auto in_team = [&](const TokenMap::Piece& piece) {
      return piece.owner / team == rank / team;
    };
    const bool has_teams = team > 1 && team < problem_.ranks;
    return !map.holds(rank, tokens) &&
           of_team == (has_teams && std::ranges::all_of(map.pieces(tokens), in_team));
  }

  /// Brings foreign queries or keys to the rank before `rounds`, and takes their results back after
  /// them. Those of its own team stay through all rounds, and others for one.
  void place_operands(int rank, Extent rounds, Side side, bool of_team) {
    struct Use {
      Compute* compute;
      Step* step;
      Region region;
    };
    std::map<Extent, std::vector<Use>> by_heads;
    for (int round = rounds.begin; round < rounds.end; ++round) {
      Step& now = step(rank, round, 0);
      for (Compute& compute : now.computes) {
        const Region region = size_.region_of(compute.block, side);
        if (are_foreign(rank, side, region.tokens, of_team)) {
          by_heads[region.heads].push_back({&compute, &now, region});
        }
      }
    }
    const bool has_results = program_.format.has_results(side);
    const Store inbox = of_team ? Store::team : in_turn(Store::inbox_0, rounds.begin);
    const Store outbox = of_team ? Store::team : in_turn(Store::outbox_0, rounds.begin);
    std::int64_t next_cell = 0;
    for (const auto& [heads, uses] : by_heads) {
      std::vector<Region> untouched;
      for (const Use& use : uses) untouched.push_back(use.region);
      const std::vector<Span> spans = lay_out(std::exchange(untouched, {}), next_cell);
      for (const Span& span : spans) {
        untouched.push_back(span.region);
        for (const auto& [owner, tokens] : problem_.on(side).pieces(span.region.tokens)) {
          const std::int64_t cell = span.cell_of(tokens.begin);
          fetch(rank, rounds.begin, inputs_on(side), owner, {tokens, heads}, at(inbox, cell));
          if (!has_results) continue;
          give_back(rank, rounds.end - 1, results_on(side), owner, {tokens, heads},
                    at(outbox, cell));
        }
      }
      for (const auto& [compute, now, region] : uses) {
        const std::int64_t cell = cell_of(spans, region.tokens);
        compute->inputs[static_cast<int>(side)] = at(inbox, cell);
        if (!has_results) continue;
        Output& output = compute->results[static_cast<int>(side)];
        output.place = at(outbox, cell);
        for (const Region& gap : begin_or_continue(untouched, region, output)) {
          now->moves.push_back(
              {results_on(side), gap, {}, {at(outbox, cell_of(spans, gap.tokens))}});
        }
      }
    }
  }

  void fetch(int rank, int round, Payload payload, int owner, const Region& part, Place inbox) {
    if (owner == rank) {
      step(rank, round, -1).moves.push_back({payload, part, Place{}, {inbox}});
      return;
    }
    step(owner, round, -1).sends.push_back({rank, payload, part, {Store::staging}});
    step(rank, round, -1).receives.push_back({owner, payload, part, inbox});
  }

  void give_back(int rank, int round, Payload payload, int owner, const Region& part,
                 Place outbox) {
    if (owner == rank) {
      step(rank, round, 1).moves.push_back({payload, part, outbox, {}});
      return;
    }
    const Place inbox = at(in_turn(Store::inbox_0, round), returned_cells_[owner]);
    returned_cells_[owner] += part.cells();
    step(rank, round, 1).sends.push_back({owner, payload, part, outbox});
    step(owner, round, 1).receives.push_back({rank, payload, part, inbox});
    step(owner, round, 2).moves.push_back({payload, part, inbox, {}});
  }

  /// Packs what the rank sends of its inputs once, however many ranks it goes to.
  void stage_inputs(int rank, Side side) {
    std::map<Extent, std::vector<Transfer*>> by_heads;
    for (Step& each : program_.steps[rank]) {
      for (Transfer& send : each.sends) {
        if (send.payload == inputs_on(side)) by_heads[send.region.heads].push_back(&send);
      }
    }
    std::int64_t next_cell = 0;
    for (const auto& [heads, sends] : by_heads) {
      std::vector<Region> regions;
      for (const Transfer* send : sends) regions.push_back(send->region);
      const std::vector<Span> spans = lay_out(std::move(regions), next_cell);
      for (const Span& span : spans) {
        program_.steps[rank].front().moves.push_back(
            {inputs_on(side), span.region, Place{}, {at(Store::staging, span.first_cell)}});
      }
      for (Transfer* send : sends) {
        send->place = at(Store::staging, cell_of(spans, send->region.tokens));
      }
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
