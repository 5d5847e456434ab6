#include "runtime/distributed/schedule/relays.hpp"

#include <algorithm>
#include <optional>
#include <utility>

namespace flashjit::distributed::detail {
namespace {

/// A relay can overload the rank that takes it, whose own routes may already have had their turn.
constexpr int kSweeps = 4;
/// A relay may cost a message more, so it must gain this part of the limit.
constexpr int kLeastGain = 16;

class Router {
 public:
  Router(const std::vector<Route>& direct, std::span<const std::vector<Span>> held)
      : held_(held), loads_(held.size()) {
    std::vector<std::int64_t> needs(held.size());
    for (const Route& route : direct) {
      if (route.peer == route.rank) continue;
      needs[route.rank] += route.span.region.cells();
      loads_[route.peer] += route.span.region.cells();
    }
    limit_ = std::ranges::max(needs);
  }

  /// Adds the route to `routes`, in as many parts as it has relays.
  void add(const Route& route, std::vector<Route>& routes) {
    const std::optional<Route> relay = relay_for(route);
    routes.push_back(relay.value_or(route));
    if (!relay) return;
    const Region& moved = relay->span.region;
    loads_[route.peer] -= moved.cells();
    loads_[relay->peer] += moved.cells();
    for (const Extent rest : without({route.span.region.tokens}, moved.tokens))
      add({route.rank, route.span.part(rest), route.peer, route.is_relayed}, routes);
  }

 private:
  /// The one that lowers the greater of the two peers' loads most.
  [[nodiscard]] std::optional<Route> relay_for(const Route& route) const {
    std::optional<Route> best;
    if (route.peer == route.rank || loads_[route.peer] <= limit_) return best;
    std::int64_t most = limit_ / kLeastGain;
    for (int peer = 0; peer < std::ssize(held_); ++peer) {
      const std::int64_t room = loads_[route.peer] - loads_[peer];
      if (peer == route.rank || room <= most) continue;
      for (const Span& span : held_[peer]) {
        const Region both = span.region & route.span.region;
        const std::int64_t gain = std::min(both.cells(), room - both.cells());
        if (gain <= most || span.region.heads != route.span.region.heads) continue;
        most = gain;
        best = {route.rank, route.span.part(both.tokens), peer, true};
      }
    }
    return best;
  }

  std::span<const std::vector<Span>> held_;
  std::vector<std::int64_t> loads_;  ///< the cells that each rank carries as a peer
  std::int64_t limit_ = 0;
};

}  // namespace

std::vector<Route> with_relays(std::vector<Route> routes, std::span<const std::vector<Span>> held) {
  Router router(routes, held);
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (const Route& route : std::exchange(routes, {})) router.add(route, routes);
  }
  return routes;
}

}  // namespace flashjit::distributed::detail
