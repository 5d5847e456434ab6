#include "runtime/distributed/schedule/checker.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

/// What a result has summed so far: tokens of the other side, by query head.
using Terms = std::vector<Region>;

/// The content of one atom: a region so small that no action of the program splits it.
struct Content {
  Region atom;
  Terms terms;
};

struct Holding {
  Content content;
  Extent packed_heads;  ///< decides the strides, so writer and reader must agree on it
  int written_in_step;
  bool by_transfer;
};

/// One store of one payload, by the first cell of each atom.
using Memory = std::map<std::int64_t, Holding>;

class Checker {
 public:
  Checker(const Problem& problem, const Program& program)
      : problem_(problem), program_(program), size_(problem.dimensions), memory_(problem.ranks) {}

  void run() {
    find_cuts();
    const std::size_t num_steps = program_.steps.front().size();
    for (step_ = 0; step_ < static_cast<int>(num_steps); ++step_) {
      run_transfers();
      for (rank_ = 0; rank_ < problem_.ranks; ++rank_) run_kernels();
    }
    for (rank_ = 0; rank_ < problem_.ranks; ++rank_) {
      for (const Side side : {Side::queries, Side::keys}) {
        if (program_.format.has_results(side)) check_results(side);
      }
    }
  }

 private:
  [[noreturn]] void reject(const std::string& reason) const {
    fail<InternalError>("the schedule is wrong at rank {}, step {}: {}", rank_, step_, reason);
  }
  [[nodiscard]] std::string text(Payload payload, const Region& region) const {
    return fmt::format("{} for {}", program_.format.name(payload), to_text(region));
  }
  [[nodiscard]] const Step& step() const { return program_.steps[rank_][step_]; }
  Memory& memory(Payload payload, Store store) {
    return memory_[rank_][static_cast<int>(payload)][static_cast<int>(store)];
  }

  void find_cuts() {
    const auto cut = [&](Side side, const Region& region) {
      token_cuts_[static_cast<int>(side)].insert({region.tokens.begin, region.tokens.end});
      head_cuts_[static_cast<int>(side)].insert({region.heads.begin, region.heads.end});
    };
    for (rank_ = 0; rank_ < problem_.ranks; ++rank_) {
      if (program_.steps[rank_].size() != program_.steps.front().size()) {
        reject("its steps are not as many as rank 0's");
      }
      for (const Side side : {Side::queries, Side::keys}) {
        for (const Extent chunk : problem_.on(side).chunks(rank_)) {
          cut(side, {chunk, {0, size_.heads_on(side)}});
        }
      }
      for (const Step& each : program_.steps[rank_]) {
        for (const Move& move : each.moves) cut(side_of(move.payload), move.region);
        for (const Transfer& send : each.sends) cut(side_of(send.payload), send.region);
        for (const Compute& compute : each.computes) {
          cut(Side::queries, size_.region_of(compute.block, Side::queries));
          cut(Side::keys, size_.region_of(compute.block, Side::keys));
        }
      }
    }
  }

  static std::vector<Extent> split(const std::set<int>& cuts, Extent whole) {
    std::vector<Extent> parts;
    for (auto cut = cuts.upper_bound(whole.begin); !whole.empty(); ++cut) {
      parts.push_back({whole.begin, *cut});
      whole.begin = *cut;
    }
    return parts;
  }

  [[nodiscard]] std::vector<Content> atoms(Side side, const Region& region) const {
    std::vector<Content> atoms;
    for (const Extent tokens : split(token_cuts_[static_cast<int>(side)], region.tokens)) {
      for (const Extent heads : split(head_cuts_[static_cast<int>(side)], region.heads)) {
        atoms.push_back({{tokens, heads}, {}});
      }
    }
    return atoms;
  }

  /// The region whose packing starts at `place.cell`.
  [[nodiscard]] Region frame_of(Payload payload, const Region& region, Place place) const {
    if (!is_home(place.store)) return region;
    const Side side = side_of(payload);
    if (!problem_.on(side).holds(rank_, region.tokens)) {
      reject(text(payload, region) + " belongs to another rank");
    }
    return {{0, problem_.on(side).length()}, {0, size_.heads_on(side)}};
  }

  /// Permutes the cells of each run of tokens, so that an atom is an interval.
  static std::int64_t address(const Region& frame, Place place, const Region& atom) {
    return place.cell + std::int64_t{atom.tokens.begin - frame.tokens.begin} * frame.heads.size() +
           std::int64_t{atom.heads.begin - frame.heads.begin} * atom.tokens.size();
  }

  std::vector<Content> read(Payload payload, const Region& region, Place place) {
    const Region frame = frame_of(payload, region, place);
    std::vector<Content> contents = atoms(side_of(payload), region);
    if (place.store == Store::caller && !is_result(payload)) return contents;
    const Memory& store = memory(payload, place.store);
    for (Content& content : contents) {
      const auto found = store.find(address(frame, place, content.atom));
      if (found == store.end() || found->second.content.atom != content.atom ||
          found->second.packed_heads != frame.heads) {
        reject(text(payload, content.atom) + " is read from a buffer that does not hold it");
      }
      if (found->second.by_transfer && found->second.written_in_step == step_) {
        reject(text(payload, content.atom) + " is read while it is still arriving");
      }
      content.terms = found->second.content.terms;
    }
    return contents;
  }

  void write(Payload payload, const Region& region, Place place, std::vector<Content> contents,
             bool by_transfer) {
    const Region frame = frame_of(payload, region, place);
    Memory& store = memory(payload, place.store);
    for (Content& content : contents) {
      const std::int64_t first = address(frame, place, content.atom);
      auto old = store.lower_bound(first + content.atom.cells());
      while (old != store.begin()) {
        --old;
        if (old->first + old->second.content.atom.cells() <= first) break;
        if (place.store == Store::caller)
          reject(text(payload, content.atom) + " is finished twice");
        if (old->second.by_transfer && old->second.written_in_step == step_) {
          reject(text(payload, content.atom) + " is written where a message is arriving");
        }
        old = store.erase(old);
      }
      store.emplace(first, Holding{std::move(content), frame.heads, step_, by_transfer});
    }
    for (const Transfer& send : step().sends) {
      if (send.payload == payload && send.place.store == place.store &&
          send.place.cell < place.cell + region.cells() &&
          place.cell < send.place.cell + send.region.cells()) {
        reject(text(payload, region) + " is written where a message is leaving");
      }
    }
  }

  void contribute(Payload payload, const Region& region, const Output& output,
                  std::vector<Content> contents) {
    if (output.continues) {
      const Place earlier =
          output.place.store == Store::caller ? Place{Store::accumulator} : output.place;
      if (program_.format.is_final(payload, earlier.store)) {
        reject(text(payload, region) + " is continued after it was finished");
      }
      std::vector<Content> joined = read(payload, region, earlier);
      for (std::size_t i = 0; i < joined.size(); ++i) {
        for (const Region& term : contents[i].terms) add_term(joined[i].terms, term);
      }
      contents = std::move(joined);
    }
    write(payload, region, output.place, std::move(contents), false);
  }

  /// Joins adjacent terms, which keeps the lists short for a thousand ranks.
  static void add_term(Terms& terms, const Region& term) {
    for (Region& old : terms) {
      if (old.heads == term.heads &&
          (old.tokens.end == term.tokens.begin || term.tokens.end == old.tokens.begin)) {
        old.tokens = old.tokens.hull(term.tokens);
        return;
      }
    }
    terms.push_back(term);
  }

  void run_transfers() {
    struct Message {
      const Transfer* send;
      std::vector<Content> contents;
    };
    // Equal keys keep their order of insertion, as messages between two ranks do.
    std::multimap<std::pair<int, int>, Message> in_flight;
    for (rank_ = 0; rank_ < problem_.ranks; ++rank_) {
      for (const Transfer& send : step().sends) {
        in_flight.emplace(std::pair(rank_, send.peer),
                          Message{&send, read(send.payload, send.region, send.place)});
      }
    }
    for (rank_ = 0; rank_ < problem_.ranks; ++rank_) {
      for (const Transfer& in : step().receives) {
        const auto next = in_flight.lower_bound({in.peer, rank_});
        if (next == in_flight.end() || next->first != std::pair(in.peer, rank_)) {
          reject(fmt::format("it would wait for ever for rank {} to send {}", in.peer,
                             text(in.payload, in.region)));
        }
        const Transfer& send = *next->second.send;
        if (send.payload != in.payload || send.region != in.region) {
          reject(fmt::format("it expects {} but rank {} sends {}", text(in.payload, in.region),
                             in.peer, text(send.payload, send.region)));
        }
        write(in.payload, in.region, in.place, std::move(next->second.contents), true);
        in_flight.erase(next);
      }
    }
    if (in_flight.empty()) return;
    const auto& [ranks, message] = *in_flight.begin();
    rank_ = ranks.first;
    reject(fmt::format("it would wait for ever for rank {} to receive {}", ranks.second,
                       text(message.send->payload, message.send->region)));
  }

  void run_kernels() {
    for (const Move& move : step().moves) {
      if (move.from && is_result(move.payload) &&
          program_.format.is_final(move.payload, move.from->store) &&
          (move.to.continues || move.to.place.store != Store::caller)) {
        reject(text(move.payload, move.region) + " is continued after it was finished");
      }
      contribute(move.payload, move.region, move.to,
                 move.from ? read(move.payload, move.region, *move.from)
                           : atoms(side_of(move.payload), move.region));
    }
    for (const Compute& compute : step().computes) {
      const Block& block = compute.block;
      for (const Side side : {Side::queries, Side::keys}) {
        const Region region = size_.region_of(block, side);
        std::vector<Content> contents =
            read(inputs_on(side), region, compute.inputs[static_cast<int>(side)]);
        if (!program_.format.has_results(side)) continue;
        for (Content& content : contents) {
          content.terms = {{side == Side::queries ? block.kv : block.q,
                            block.heads.within(query_heads(side, content.atom.heads))}};
        }
        contribute(results_on(side), region, compute.results[static_cast<int>(side)],
                   std::move(contents));
      }
    }
  }

  [[nodiscard]] Extent query_heads(Side side, Extent heads) const {
    if (side == Side::queries) return heads;
    return {heads.begin * size_.group(), heads.end * size_.group()};
  }

  void check_results(Side side) {
    const Payload payload = results_on(side);
    const Extent others{0, side == Side::queries ? size_.seq_k : size_.seq_q};
    for (const Extent tokens : problem_.on(side).held(rank_)) {
      for (const Content& result : read(payload, {tokens, {0, size_.heads_on(side)}}, {})) {
        std::vector<Region> missing{{others, query_heads(side, result.atom.heads)}};
        for (const Region& term : result.terms) {
          if (cells_in(take(missing, term)) != term.cells()) {
            reject(fmt::format("{} counts {} twice", text(payload, result.atom), to_text(term)));
          }
        }
        for (const Region& gap : missing) {
          if (!is_hidden(side, result.atom.tokens, gap.tokens)) {
            reject(fmt::format("{} lacks {}", text(payload, result.atom), to_text(gap)));
          }
        }
      }
    }
  }

  /// Bounds that prove each part of a box empty may fail to prove it of the whole.
  [[nodiscard]] bool is_hidden(Side side, Extent own, Extent others) const {
    const bool by_query = side == Side::queries;
    const auto hidden = [&](Extent part) {
      const Block block{by_query ? own : part, by_query ? part : own, {0, size_.heads}};
      return problem_.visibility.trim(block).empty();
    };
    const auto& cuts = token_cuts_[static_cast<int>(by_query ? Side::keys : Side::queries)];
    return hidden(others) || std::ranges::all_of(split(cuts, others), hidden);
  }

  const Problem& problem_;
  const Program& program_;
  const Dimensions& size_;
  std::array<std::set<int>, 2> token_cuts_;
  std::array<std::set<int>, 2> head_cuts_;
  std::vector<std::array<std::array<Memory, kNumStores>, kNumPayloads>> memory_;
  int rank_ = 0;
  int step_ = 0;
};

}  // namespace

void check_program(const Problem& problem, const Program& program) {
  Checker(problem, program).run();
}

}  // namespace flashjit::distributed::detail
