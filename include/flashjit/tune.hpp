#pragma once

#include <functional>
#include <string>
#include <variant>

#include "flashjit/engine.hpp"

namespace flashjit {

/// A configuration, as the options that ask for it, and the time of a call with it.
struct TimedOptions {
  PlanOptions options{};
  double seconds = 0;
};

struct TuneReport {
  TimedOptions before{};  ///< the default
  TimedOptions after{};   ///< the default again, unless `stored`
  bool stored = false;
  std::string database{};
  int timed = 0;    ///< candidates
  int pruned = 0;   ///< for spilling registers, or failing to compile
  int wrong = 0;    ///< for their results, which is a bug in flashjit
  int untried = 0;  ///< for lack of time
};

struct TuneOptions {
  double seconds = 30;  ///< a compile that has begun may overrun it
  int threads = 0;      ///< for compiling; 0: one for each core
  /// A further check of the default, and of each configuration before it is stored.
  std::function<bool(const PlanOptions&)> verify{};
  std::function<void(const TuneReport&)> progress{};
};

/// The call to be made fast. Its results must be contiguous, and are overwritten.
using TunedCall = std::variant<ForwardArguments, BackwardArguments, DecodeArguments>;

/// Searches the configurations of the call's pass on the engine's GPU, on the default stream. Each
/// that beats the default is stored at once, for later plans with the same kernels and a like
/// shape.
FLASHJIT_API TuneReport tune(const Engine& engine, const Variant& variant, const Shape& shape,
                             const PlanOptions& options, const TunedCall& call,
                             const TuneOptions& tune_options = {});

}  // namespace flashjit
