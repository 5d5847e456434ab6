#include "runtime/distributed/schedule/program.hpp"

#include <fmt/core.h>

namespace flashjit::distributed::detail {

bool Format::is_final(Payload payload, Store store) const {
  if (is_home(store)) return store == Store::caller;
  return final_results[static_cast<int>(side_of(payload))];
}

std::vector<Field> Format::fields(Payload payload, Store store) const {
  constexpr int kFloat = sizeof(float);
  const int input = dimensions.element_bytes;
  const int result = is_final(payload, store) ? input : kFloat;
  const int qk = dimensions.head_dim;
  const int v = dimensions.value_head_dim;
  const bool forward = pass == Pass::forward;
  switch (payload) {
    case Payload::queries:
      if (forward) return {{TensorName::q, qk, input}};
      return {{TensorName::q, qk, input},
              {TensorName::dout, v, input},
              {TensorName::lse, 1, kFloat},
              {TensorName::residual, 1, kFloat},
              {TensorName::delta, 1, kFloat}};
    case Payload::keys:
      if (dimensions.values_in_keys) return {{TensorName::k, qk, input}};
      return {{TensorName::k, qk, input}, {TensorName::v, v, input}};
    case Payload::query_results:
      if (!forward) return {{TensorName::dq, qk, result}};
      return {{TensorName::out, v, result},
              {TensorName::lse, 1, kFloat},
              {TensorName::residual, 1, kFloat}};
    case Payload::key_results:
      if (forward) return {};
      if (dimensions.values_in_keys) return {{TensorName::dk, qk, result}};
      return {{TensorName::dk, qk, result}, {TensorName::dv, v, result}};
  }
  return {};
}

std::int64_t Format::bytes(Payload payload, Store store, std::int64_t cells) const {
  std::int64_t per_cell = 0;
  for (const Field& field : fields(payload, store)) {
    per_cell += std::int64_t{field.width} * field.element_bytes;
  }
  return cells * dimensions.batch * per_cell;
}

std::string Format::name(Payload payload) const {
  const bool forward = pass == Pass::forward;
  switch (payload) {
    case Payload::queries: return forward ? "q" : "q+dout";
    case Payload::keys: return "k+v";
    case Payload::query_results: return forward ? "out" : "dq";
    case Payload::key_results: return "dk+dv";
  }
  return {};
}

std::int64_t bytes_of(const Format& format, const std::vector<Transfer>& transfers) {
  std::int64_t bytes = 0;
  for (const Transfer& transfer : transfers) {
    bytes += format.bytes(transfer.payload, transfer.place.store, transfer.region.cells());
  }
  return bytes;
}

namespace {

const char* verb_of(const Move& move) {
  if (!move.from) return "clear";
  if (!is_result(move.payload)) return "pack";
  return move.from->store == Store::accumulator ? "finish" : "merge";
}

std::string heads_note(Extent heads, int all) {
  return heads.size() == all ? "" : " heads " + to_text(heads);
}

}  // namespace

std::vector<std::string> describe(const Format& format, const Step& step) {
  const auto what = [&](Payload payload, const Region& region) {
    return fmt::format("{} {}{}", format.name(payload), to_text(region.tokens),
                       heads_note(region.heads, format.dimensions.heads_on(side_of(payload))));
  };
  std::vector<std::string> actions;
  for (const Move& move : step.moves) {
    actions.push_back(fmt::format("{} {}", verb_of(move), what(move.payload, move.region)));
  }
  for (const Compute& compute : step.computes) {
    const Block& block = compute.block;
    actions.push_back(fmt::format("compute {} x {}{}", to_text(block.q), to_text(block.kv),
                                  heads_note(block.heads, format.dimensions.heads)));
  }
  for (const Transfer& out : step.sends) {
    actions.push_back(fmt::format("send {} to {}", what(out.payload, out.region), out.peer));
  }
  for (const Transfer& in : step.receives) {
    actions.push_back(fmt::format("receive {} from {}", what(in.payload, in.region), in.peer));
  }
  return actions;
}

}  // namespace flashjit::distributed::detail
