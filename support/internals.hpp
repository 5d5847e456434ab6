#pragma once

#include <utility>

namespace flashjit::detail {

/// The library's way into its public handles, which all name it as their friend.
struct Internals {
  template <class Handle>
  static Handle make(auto&&... parts) {
    return Handle(std::forward<decltype(parts)>(parts)...);
  }
  static const auto& node(const auto& expr) { return *expr.node_; }
  static const auto& device(const auto& engine) { return engine.device_; }
  static const auto& transport(const auto& communicator) { return communicator.transport_; }
  static const auto& state(const auto& plan) { return *plan.state_; }
};

}  // namespace flashjit::detail
