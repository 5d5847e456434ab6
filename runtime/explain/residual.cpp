#include "runtime/explain/residual.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <numeric>

#include "generator/analysis/ranges.hpp"

namespace flashjit::detail {
namespace {

ValueBounds widest_bounds(const Expr& value) {
  if (is_real(value.type())) return ValueBounds::of({0, std::numeric_limits<double>::quiet_NaN()});
  const Range range = Ranges()(value);
  return {{range.min, 0}, {range.max, 0}};
}

}  // namespace

Residual::Residual(const Analysis& analysis, const HostBindings& values, const TileQuery& query,
                   const Sequence& sequence)
    : summaries_(analysis.tiles.summaries),
      environment_{.bindings = &values, .sequence = sequence},
      verdict_(analysis, std::array{analysis.tiles.maybe_visible, analysis.tiles.all_visible}),
      evaluator_(analysis.tiles.residual, query.inputs, query.scalars, true) {
  for (const Summary& summary : summaries_) {
    summarisers_.push_back({Interpreter(analysis, {&summary.value, 1}), {}});
    bounds_.push_back(widest_bounds(summary.value));
  }
}

ValueBounds Residual::summarise(std::size_t index, const Box& box) {
  const Summary& summary = summaries_[index];
  if (along_both(summary.axis)) return bounds_[index];
  const bool by_query = along_q(summary.axis);
  const int length = by_query ? environment_.sequence.q_len : environment_.sequence.kv_len;
  const int first = (by_query ? box.q_first : box.kv_first) / fj::kCellSize * fj::kCellSize;
  const int last =
      std::min((by_query ? box.q_last : box.kv_last) | (fj::kCellSize - 1), length - 1);
  auto& [interpreter, known] = summarisers_[index];
  const auto [place, is_new] = known.try_emplace({first, last});
  Environment at = environment_;
  for (int token = first; is_new && token <= last; ++token) {
    at.q = at.kv = token;
    const Value value = interpreter.run(at)[0];
    if (token == first) place->second = ValueBounds::of(value);
    place->second.include(value);
  }
  return place->second;
}

Verdict Residual::judge(const Box& box) {
  for (std::size_t i = 0; i < bounds_.size(); ++i) bounds_[i] = summarise(i, box);
  environment_.box = box;
  environment_.summaries = bounds_;
  const std::span<const Value> values = verdict_.run(environment_);
  if (values[0].integer == 0) return Verdict::empty;
  return values[1].integer != 0 ? Verdict::full : Verdict::partial;
}

Residual::Cell Residual::evaluate(const Box& cell) {
  const Sequence& s = environment_.sequence;
  std::vector<std::int64_t> keys(cell.kv_last - cell.kv_first + 1);
  std::iota(keys.begin(), keys.end(), cell.kv_first);
  Cell result;
  bool any = false;
  bool all = true;
  for (int q = cell.q_first; q <= cell.q_last; ++q) {
    const auto& visible =
        evaluator_.evaluate({s.batch, s.head, q, s.q_len, s.kv_len, s.q_start, s.kv_start}, keys)
            .integers;
    std::uint64_t bits = 0;
    for (std::size_t i = 0; i < keys.size(); ++i) bits |= std::uint64_t{visible[i] != 0} << i;
    result.bits[q - cell.q_first] = bits;
    any |= bits != 0;
    all &= std::popcount(bits) == std::ssize(keys);
  }
  result.verdict = all ? Verdict::full : any ? Verdict::partial : Verdict::empty;
  return result;
}

}  // namespace flashjit::detail
