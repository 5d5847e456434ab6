#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/distributed/schedule/problem.hpp"

namespace flashjit::distributed::detail {

/// Tensors that always travel together.
enum class Payload : std::uint8_t {
  queries,        ///< q; in backward also dout, lse and delta
  keys,           ///< k and v
  query_results,  ///< out and lse, or dq
  key_results,    ///< dk and dv
};
inline constexpr int kNumPayloads = 4;

constexpr Side side_of(Payload payload) {
  return payload == Payload::queries || payload == Payload::query_results ? Side::queries
                                                                          : Side::keys;
}
constexpr bool is_result(Payload payload) { return payload >= Payload::query_results; }
constexpr Payload inputs_on(Side side) {
  return side == Side::queries ? Payload::queries : Payload::keys;
}
constexpr Payload results_on(Side side) {
  return side == Side::queries ? Payload::query_results : Payload::key_results;
}

/// Where a rank keeps a payload. Inboxes and outboxes come in pairs that the rounds take in turn.
enum class Store : std::uint8_t {
  caller,       ///< the tensors of the call
  accumulator,  ///< the rank's own results so far, in fp32
  staging,      ///< the rank's own inputs, packed for sending
  inbox_0,
  inbox_1,
  outbox_0,
  outbox_1,
  team,  ///< the rank's heads of its team's tokens, and their results, through all rounds
};
inline constexpr int kNumStores = 8;

/// These two hold all heads of the rank's own tokens, so a region alone says where it lies.
constexpr bool is_home(Store store) { return store <= Store::accumulator; }

/// Away from home a region is packed from `cell` on as [token][batch][head], which makes any run
/// of its tokens one message.
struct Place {
  Store store = Store::caller;
  std::uint32_t cell = 0;
};

struct Output {
  Place place;
  /// Joins the earlier results instead of replacing them. For the caller's tensors, which are
  /// written once, those lie in the accumulator.
  bool continues = false;
};

/// Copies inputs, or merges results. Without `from` it gives the result over no keys.
struct Move {
  Payload payload;
  Region region;
  std::optional<Place> from;
  Output to;
};

/// One kernel call. The arrays go by Side; forward has no results for the keys.
struct Compute {
  Block block;
  std::array<Place, 2> inputs;
  std::array<Output, 2> results;
};

struct Transfer {
  int peer;
  Payload payload;
  Region region;
  Place place;
};

/// The moves and then the computes run in order, while the transfers run beside them as one group.
/// A rank begins a step when it has finished all of the previous one. Messages between two ranks
/// match in order, within the step of the same number.
struct Step {
  std::vector<Move> moves;
  std::vector<Compute> computes;
  std::vector<Transfer> sends;
  std::vector<Transfer> receives;

  [[nodiscard]] bool has_kernels() const { return !moves.empty() || !computes.empty(); }
  [[nodiscard]] bool has_transfers() const { return !sends.empty() || !receives.empty(); }
};

enum class TensorName : std::uint8_t { q, k, v, out, lse, residual, dout, delta, dq, dk, dv };
inline constexpr int kNumTensorNames = 11;

/// One tensor of a payload, as a store other than the caller's holds it.
struct Field {
  TensorName name;
  int width;
  int element_bytes;
};

/// What the payloads of one pass consist of.
struct Format {
  Pass pass = Pass::forward;
  Dimensions dimensions;
  /// By Side: results travel finished and in the variant's type, not partial and in fp32.
  std::array<bool, 2> final_results{};

  [[nodiscard]] bool has_results(Side side) const {
    return side == Side::queries || pass == Pass::backward;
  }
  [[nodiscard]] bool is_final(Payload payload, Store store) const;
  [[nodiscard]] std::vector<Field> fields(Payload payload, Store store) const;
  [[nodiscard]] std::int64_t bytes(Payload payload, Store store, std::int64_t cells) const;
  [[nodiscard]] std::string name(Payload payload) const;
};

/// A schedule as data: what every rank does in every step of one pass.
struct Program {
  Format format;
  std::vector<std::vector<Step>> steps;  ///< by rank, all equally many
};

/// Derives the messages, buffers and merges that the schedule's blocks need.
Program build_program(const Problem& problem, Pass pass);

std::int64_t bytes_of(const Format& format, const std::vector<Transfer>& transfers);
std::vector<std::string> describe(const Format& format, const Step& step);

}  // namespace flashjit::distributed::detail
