// From an assignment of blocks to a program. Round t computes in step t + 2: its inputs travel in
// the step before, its results in the step after, and their owners merge them one step later.
#include <algorithm>
#include <limits>
#include <utility>

#include "runtime/distributed/schedule/program.hpp"
#include "runtime/distributed/schedule/relays.hpp"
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

/// Lays the regions end to end, and unites those that have equal heads and touch.
std::vector<Span> lay_out(std::vector<Region> regions) {
  std::ranges::sort(regions, {},
                    [](const Region& each) { return std::pair(each.heads, each.tokens); });
  std::vector<Span> spans;
  for (const Region& region : regions) {
    if (spans.empty()) {
      spans.push_back({region});
    } else if (Span& last = spans.back();
               region.heads == last.region.heads && region.tokens.begin <= last.region.tokens.end) {
      last.region.tokens = last.region.tokens.hull(region.tokens);
    } else {
      spans.push_back({region, last.first_cell + last.region.cells()});
    }
  }
  return spans;
}

std::int64_t cell_of(const std::vector<Span>& spans, const Region& region) {
  const auto span = std::ranges::find_if(spans, [&](const Span& each) {
    return each.region.heads == region.heads && each.region.tokens.contains(region.tokens);
  });
  return span->cell_of(region.tokens.begin);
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
    if (num_rounds > 0) {
      place_operands(Side::queries, num_rounds, false);
      place_operands(Side::keys, num_rounds, assignment.relays_keys);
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

  /// The foreign tokens of one side that the ranks hold during some rounds.
  struct Buffers {
    Side side;
    Extent rounds;
    Store inbox;
    Store outbox;
    std::vector<std::vector<Span>> spans{};        ///< by rank
    std::vector<std::vector<Region>> untouched{};  ///< by rank: those that have no result yet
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

  /// Visits the rank's computes on the foreign tokens that `buffers` are for.
  template <class Visit>
  void for_each_use(const Buffers& buffers, int rank, const Visit& visit) {
    for (int round = buffers.rounds.begin; round < buffers.rounds.end; ++round) {
      Step& now = step(rank, round, 0);
      for (Compute& compute : now.computes) {
        const Region region = size_.region_of(compute.block, buffers.side);
        if (are_foreign(rank, buffers.side, region.tokens, buffers.inbox == Store::team))
          visit(now, compute, region);
      }
    }
  }

  Buffers buffers_for(Side side, Extent rounds, Store inbox, Store outbox) {
    Buffers buffers{side, rounds, inbox, outbox};
    for (int rank = 0; rank < problem_.ranks; ++rank) {
      std::vector<Region> regions;
      for_each_use(buffers, rank,
                   [&](Step&, Compute&, const Region& region) { regions.push_back(region); });
      const std::vector<Span>& spans = buffers.spans.emplace_back(lay_out(std::move(regions)));
      std::vector<Region>& untouched = buffers.untouched.emplace_back();
      for (const Span& span : spans) untouched.push_back(span.region);
    }
    return buffers;
  }

  /// Brings foreign queries or keys to each rank, and takes their results back. Those of its own
  /// team stay through all rounds, and others for one.
  void place_operands(Side side, int num_rounds, bool relays) {
    std::vector<Buffers> all;
    all.reserve(num_rounds);
    for (int round = 0; round < num_rounds; ++round) {
      all.push_back(buffers_for(side, {round, round + 1}, in_turn(Store::inbox_0, round),
                                in_turn(Store::outbox_0, round)));
    }
    const auto relays_in = [&](int round) {
      return relays && round >= 0 && round < num_rounds ? &all[round] : nullptr;
    };
    for (int round = 0; round < num_rounds; ++round) {
      returned_cells_.assign(problem_.ranks, 0);
      fill(all[round], relays_in(round - 1), relays_in(round + kStepsAfterCompute));
    }
    Buffers of_teams = buffers_for(side, {0, num_rounds}, Store::team, Store::team);
    fill(of_teams, nullptr, nullptr);
  }

  /// Inputs may come from the `earlier` buffers, and results may go to the `later` ones.
  void fill(Buffers& buffers, const Buffers* earlier, Buffers* later) {
    const int side = static_cast<int>(buffers.side);
    const bool has_results = program_.format.has_results(buffers.side);
    for (const Route& route : routes_of(buffers, earlier)) fetch(buffers, route, earlier);
    for (int rank = 0; rank < problem_.ranks; ++rank) {
      for_each_use(buffers, rank, [&](Step& now, Compute& compute, const Region& region) {
        compute.inputs[side] = at(buffers.inbox, cell_of(buffers.spans[rank], region));
        if (has_results) compute.results[side] = output_in(buffers, rank, region, now);
      });
    }
    if (!has_results) return;
    for (const Route& route : routes_of(buffers, later)) give_back(buffers, route, later);
  }

  [[nodiscard]] std::vector<Route> routes_of(const Buffers& buffers, const Buffers* relays) const {
    std::vector<Route> routes;
    for (int rank = 0; rank < problem_.ranks; ++rank) {
      for (const Span& span : buffers.spans[rank]) {
        for (const auto& [owner, tokens] : problem_.on(buffers.side).pieces(span.region.tokens))
          routes.push_back({rank, span.part(tokens), owner});
      }
    }
    return relays == nullptr ? routes : with_relays(std::move(routes), relays->spans);
  }

  /// The next contribution to the rank's outbox, which is made in `now`.
  static Output output_in(Buffers& buffers, int rank, const Region& region, Step& now) {
    const auto place_of = [&](const Region& part) {
      return at(buffers.outbox, cell_of(buffers.spans[rank], part));
    };
    Output output{place_of(region)};
    for (const Region& gap : begin_or_continue(buffers.untouched[rank], region, output))
      now.moves.push_back({results_on(buffers.side), gap, {}, {place_of(gap)}});
    return output;
  }

  void fetch(const Buffers& buffers, const Route& route, const Buffers* earlier) {
    const auto& [rank, span, peer, is_relayed] = route;
    const int round = buffers.rounds.begin;
    const Payload payload = inputs_on(buffers.side);
    const Place inbox = at(buffers.inbox, span.first_cell);
    if (peer == rank) {
      step(rank, round, -1).moves.push_back({payload, span.region, Place{}, {inbox}});
      return;
    }
    const Place source = is_relayed ? at(earlier->inbox, cell_of(earlier->spans[peer], span.region))
                                    : Place{Store::staging};
    step(peer, round, -1).sends.push_back({rank, payload, span.region, source});
    step(rank, round, -1).receives.push_back({peer, payload, span.region, inbox});
  }

  void give_back(const Buffers& buffers, const Route& route, Buffers* later) {
    const auto& [rank, span, peer, is_relayed] = route;
    const int round = buffers.rounds.end - 1;
    const Payload payload = results_on(buffers.side);
    const Place outbox = at(buffers.outbox, span.first_cell);
    if (peer == rank) {
      step(rank, round, 1).moves.push_back({payload, span.region, outbox, {}});
      return;
    }
    const Place inbox = at(in_turn(Store::inbox_0, round), returned_cells_[peer]);
    returned_cells_[peer] += span.region.cells();
    step(rank, round, 1).sends.push_back({peer, payload, span.region, outbox});
    step(peer, round, 1).receives.push_back({rank, payload, span.region, inbox});
    Step& merge = step(peer, round, 2);
    const Output to = is_relayed ? output_in(*later, peer, span.region, merge) : Output{};
    merge.moves.push_back({payload, span.region, inbox, to});
  }

  /// Packs what the rank sends of its inputs once, however many ranks it goes to.
  void stage_inputs(int rank, Side side) {
    std::vector<Transfer*> sends;
    std::vector<Region> regions;
    for (Step& each : program_.steps[rank]) {
      for (Transfer& send : each.sends) {
        if (send.payload != inputs_on(side) || send.place.store != Store::staging) continue;
        sends.push_back(&send);
        regions.push_back(send.region);
      }
    }
    const std::vector<Span> spans = lay_out(std::move(regions));
    for (const Span& span : spans) {
      program_.steps[rank].front().moves.push_back(
          {inputs_on(side), span.region, Place{}, {at(Store::staging, span.first_cell)}});
    }
    for (Transfer* send : sends) send->place = at(Store::staging, cell_of(spans, send->region));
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
