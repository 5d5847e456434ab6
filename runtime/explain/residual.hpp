#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

#include "generator/analysis/interpreter.hpp"
#include "runtime/reference/evaluator.hpp"
#include "templates/common/parameters.cuh"

namespace flashjit::detail {

/// What a GPU finds out about the part of a mask that is no band, for one head of one sequence.
/// Each thread needs its own.
class Residual {
 public:
  /// Its exact values on a cell of the mask's table.
  struct Cell {
    Verdict verdict = Verdict::empty;
    std::array<std::uint64_t, fj::kCellSize> bits{};  ///< by query and key, if `partial`
  };

  /// `values` are those of `query`. They and the analysis must outlive it.
  Residual(const Analysis& analysis, const HostBindings& values, const TileQuery& query,
           const Sequence& sequence);

  /// By bounds. Unlike the CPU, a GPU summarises whole cells, and no dense tensor.
  Verdict judge(const Box& box);
  Cell evaluate(const Box& cell);

 private:
  struct Summariser {
    Interpreter interpreter;
    std::map<std::pair<int, int>, ValueBounds> known;
  };
  ValueBounds summarise(std::size_t index, const Box& box);

  const std::vector<Summary>& summaries_;
  Environment environment_;
  Interpreter verdict_;
  std::vector<Summariser> summarisers_;
  std::vector<ValueBounds> bounds_;
  reference::Evaluator evaluator_;  ///< many times as fast as an Interpreter, on a row of keys
};

}  // namespace flashjit::detail
