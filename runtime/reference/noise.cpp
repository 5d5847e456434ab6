#include "runtime/reference/noise.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "runtime/reference/elements.hpp"

namespace flashjit::detail::reference {
namespace {

using Int = std::int64_t;

constexpr double square(double x) { return x * x; }
/// Of an error that is uniform up to `most`.
constexpr double uniform(double most) { return most * most / 3; }

constexpr double kUnknown = std::numeric_limits<double>::quiet_NaN();

// Relative variances.
constexpr double kFp32 = uniform(0x1p-24);
constexpr double kFp8Sum = uniform(0x1p-14);
constexpr double kFastTanh = uniform(0x1p-11);
// However large a row's scores are, its weights must sum to 1 this well.
constexpr double kMostOfSum = square(0x1p-16);

// The greatest weight of an exact running maximum is 1, and loses nothing. That of a stale maximum
// does, and this is the most that it may exceed the rest of its row by.
constexpr double kStaleWeight = 16;

double relative_rounding(DType type) {
  return type == bf16 ? uniform(0x1p-8) : type == fp16 ? uniform(0x1p-11) : kFp32;
}

/// Of a product of two vectors with these squared norms. Its partial sums wander, and grow to it.
double dot_variance(double unit, double product, double norms, Int width) {
  return unit * (norms / 2 + static_cast<double>(width) * square(product) / 3);
}

/// The fp8 tensor cores truncate, so where the terms share a sign, each takes half a unit of the
/// partial sum. Five deviations are to cover that.
double truncation_variance(double product, Int width) {
  return square(0x1p-15 * static_cast<double>(width) * product / 2 / 5);
}

/// Relative, of a sum in fp32 whose partial sums grow evenly.
double sum_variance(double terms) { return kFp32 * (4 + terms / 3); }

/// Subnormal floats are slow, and far below any allowance.
double flushed(double variance) { return variance < 1e-28 ? 0 : variance; }

void take_squares(Matrix<double>& from, Matrix<float>& squares, std::vector<double>& norms) {
  const Int rows = from.width == 0 ? 0 : std::ssize(from.values) / from.width;
  squares.zero(rows, from.width);
  norms.assign(rows, 0);
  for (Int row = 0; row < rows; ++row) {
    for (Int d = 0; d < from.width; ++d) {
      squares[row][d] = static_cast<float>(square(from[row][d]));
      norms[row] += square(from[row][d]);
    }
  }
}

/// Whether some key could take or lose a share of the row by its score's error alone.
bool is_beyond_first_order(std::span<const double> scores, std::span<const double> variances,
                           std::size_t top) {
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const double variance = variances[i] + variances[top];
    if (i == top || variance < square(0x1p-4) || scores[i] == -kInfinity) continue;
    if (!(scores[i] + 8 * std::sqrt(variance) < scores[top] - 40)) return true;
  }
  return false;
}

/// The most terms in a sum that gives an element of this result.
double terms_of(const Problem& problem, const std::string& result) {
  Int keys = 0, queries = 0, all_queries = 0;
  for (const Sequence& sequence : problem.sequences) {
    keys = std::max(keys, sequence.kv_len);
    queries = std::max(queries, sequence.q_len);
    all_queries += sequence.q_len;
  }
  if (result == "max_score") return 1;
  if (result == "out" || result == "lse" || result == "dq") return static_cast<double>(keys);
  const Int group = problem.q.heads() / std::max<Int>(problem.k.heads(), 1);
  if (result == "dk" || result == "dv") return static_cast<double>(queries * group);
  return static_cast<double>(keys + all_queries * problem.q.heads());
}

}  // namespace

Noise::Noise(const Problem& problem, double scale, Results& variances)
    : problem_(problem),
      scale_(scale),
      type_(problem.variant.output_dtype()),
      variances_(variances) {}

void Noise::start(Int head, Matrix<double>& q, Matrix<double>& k, Matrix<double>& v,
                  Matrix<double>& dout) {
  head_ = head;
  dout_ = &dout;
  take_squares(q, q2_, q_norms_);
  take_squares(k, k2_, k_norms_);
  take_squares(v, v2_, v_norms_);
  sums.out.zero(std::ssize(q_norms_), v.width);
  if (!problem_.backward()) return;
  take_squares(dout, dout2_, dout_norms_);
  sums.dq.zero(std::ssize(q_norms_), q.width);
  sums.dk.zero(std::ssize(k_norms_), k.width);
  sums.dv.zero(std::ssize(k_norms_), v.width);
}

/// Of an operand of the tensor cores, which for fp8 and for a bf16 result too may be fp16.
double Noise::rounding(double x) const {
  const double underflow = type_ == fp32 ? 0 : std::min(square(x), uniform(0x1p-25));
  return relative_rounding(type_) * square(x) + underflow;
}

double Noise::forward(const Row& row, const Softmax& softmax, Evaluator& score) {
  const std::size_t count = row.keys.size();
  const std::span<const double> p = softmax.weights;
  softmax_ = softmax;
  Row& numbers = rows_[count_++];
  numbers.index = row.index;
  numbers.keys = row.keys;
  numbers.forward.assign(count, 0);

  const bool in_fp8 = is_fp8(problem_.variant.dtype());
  const double unit = in_fp8 ? kFp8Sum : kFp32;
  // A rotated element that lies at a tie may be stored as the other neighbour.
  const double of_tie =
      problem_.rotated ? 12 * relative_rounding(type_) / square(static_cast<double>(q2_.width)) : 0;
  of_scores_.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    const double norms = q_norms_[row.index] * k_norms_[row.keys[i]];
    of_scores_[i] =
        square(scale_) * (dot_variance(unit, row.forward[i], norms, q2_.width) + of_tie * norms);
    if (in_fp8) of_scores_[i] += truncation_variance(scale_ * row.forward[i], q2_.width);
  }
  const Column<double>& changed =
      score.variance(of_scores_, kFp32, type_ == fp32 ? kFp32 : kFastTanh);
  for (std::size_t i = 0; i < count; ++i) of_scores_[i] = changed[i];

  of_lse_ = 0;
  of_weights_.assign(count, 0);
  if (softmax.lse == -kInfinity) return 0;
  const std::size_t top = std::ranges::max_element(softmax.scores) - softmax.scores.begin();
  const bool has_top = count > 0 && p[top] > 0;
  double of_others = 0;  // apart from the top's, which would swallow it
  for (std::size_t i = 0; i < count; ++i) {
    if (i != top && p[i] > 0) of_others += square(p[i]) * of_scores_[i];
  }
  if (has_top && is_beyond_first_order(softmax.scores, of_scores_, top)) of_others = kUnknown;
  const double of_top = has_top ? square(p[top]) * of_scores_[top] : 0;
  const double of_size = kFp32 * square(softmax.lse);
  const double of_terms = sum_variance(static_cast<double>(count));
  const double of_sum = of_terms + std::min(of_top + of_size, kMostOfSum);
  of_lse_ = of_top + of_others + of_size + of_terms;

  const bool all_one = count > 0 && std::ranges::min(softmax.scores) == softmax.scores[top];
  for (std::size_t i = 0; i < count; ++i) {
    if (p[i] == 0 && !std::isnan(of_others)) continue;
    of_weights_[i] =
        square(1 - p[i]) * of_scores_[i] + (i == top ? 0 : of_top) + of_others + of_sum;
    const double rounded = all_one ? 0 : std::min(p[i], kStaleWeight * (1 - p[i]));
    numbers.forward[i] =
        flushed(square(softmax.kept[i]) * (square(p[i]) * of_weights_[i] + rounding(rounded)));
  }
  return of_lse_;
}

double Noise::of_max_score() const {
  const std::span<const double> scores = softmax_.scores;
  const std::size_t top = std::ranges::max_element(scores) - scores.begin();
  if (scores[top] == -kInfinity) return 0;
  // Any score that its error can lift to the top may be the one that a kernel gives.
  double variance = 0;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    if (scores[i] == -kInfinity) continue;
    const double reach = 8 * std::sqrt(of_scores_[i] + of_scores_[top]);
    if (std::isnan(reach)) return kUnknown;
    if (scores[i] + reach >= scores[top]) variance = std::max(variance, of_scores_[i]);
  }
  return variance + kFp32 * square(scores[top]);
}

void Noise::backward(const Row& row, Evaluator& score, double dlse) {
  const std::size_t count = row.keys.size();
  const std::span<const double> p = softmax_.weights;
  const std::span<const double> kept = softmax_.kept;
  const std::vector<double>& dp = row.backward;
  Pending& pending = pending_[count_ - 1];

  double delta = -dlse;
  pending.delta_variance = 0;
  pending.dv.resize(count);
  const double of_dv_sum = sum_variance(static_cast<double>(q_norms_.size()));
  for (std::size_t i = 0; i < count; ++i) {
    delta += p[i] * kept[i] * dp[i];
    pending.delta_variance += rows_[count_ - 1].forward[i] * square(dp[i]);
    pending.dv[i] =
        square(kept[i]) * (square(p[i]) * (of_weights_[i] + of_dv_sum) + rounding(p[i]));
  }
  pending.delta_variance += kFp32 * (square(delta) + square(dlse));

  // The error of delta is the same for all keys of the row, so in a sum over them it adds up as the
  // mean of their factors does. The mean of the squares is a bound on the square of that.
  const bool has_function = !score.is_identity();
  const auto term = [&](std::size_t i, double slope) -> Term {
    if (p[i] == 0) return {of_weights_[i], 0};  // the slope need not be finite
    const double ds = p[i] * (kept[i] * dp[i] - delta);
    const double norms = dout_norms_[row.index] * v_norms_[row.keys[i]];
    const double of_dp = square(kept[i]) * dot_variance(kFp32, dp[i], norms, v2_.width);
    // A slope is about as uncertain as the score that it is taken at.
    const double of_slope = has_function ? std::min(of_scores_[i], 1e-4) * (1 + square(slope)) : 0;
    const double of_ds = square(ds) * of_weights_[i] + square(p[i]) * of_dp;
    return {square(slope) * of_ds + square(ds) * of_slope, p[i] * square(slope)};
  };

  const Column<double>& slopes = score.derivative(score.score());
  pending.dq.resize(count);
  pending.dk.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    Term of_product = term(i, slopes[i]);
    if (p[i] > 0) of_product.own += rounding(p[i] * (kept[i] * dp[i] - delta) * slopes[i]);
    pending.dq[i] = of_product;
    pending.dk[i] = {of_product.own, of_product.by_delta * p[i]};
  }

  pending.others.clear();
  if (problem_.variant.sinks()) {
    const double of_weight = square(softmax_.sink_weight);
    pending.others.push_back(
        {of_weight * square(delta) * of_lse_, of_weight, &variances_.at("dsinks").values[head_]});
  }
  for (const InputBinding& wanted : problem_.arguments.dinputs) {
    std::vector<double>& targets = variances_.at(gradient_name(wanted.name)).values;
    for (const Evaluator::Step* load : score.loads_of(wanted.name)) {
      const Column<double>& by_load = score.derivative(load);
      for (std::size_t i = 0; i < count; ++i) {
        pending.others.push_back(term(i, by_load[i]));
        pending.others.back().target = &targets[load->places[i]];
      }
    }
  }
}

/// Delta is dout.out. How far each element of out is from a value of its type is known. A sharp
/// peak puts it very near one, and then this error is far below a unit in the last place.
double Noise::delta_variance(std::size_t slot, Matrix<double>& out) {
  const Int row = rows_[slot].index;
  double product = 0, norm = 0, shift = 0, scatter = 0;
  for (Int d = 0; d < out.width; ++d) {
    const double x = out[row][d];
    const double dout = (*dout_)[row][d];
    const double error = round_to(type_, x) - x;
    product += dout * x;
    norm += square(x);
    shift += dout * error;
    scatter += square(dout) * (square(error) + sums.out[row][d]);
  }
  return pending_[slot].delta_variance + square(shift) + scatter +
         dot_variance(kFp32, product, norm * dout_norms_[row], out.width);
}

void Noise::accumulate(Matrix<double>& out) {
  const std::span rows = std::span(rows_).first(std::exchange(count_, 0));
  add_to_queries(rows, &Row::forward, v2_, sums.out, /*skip_zeros=*/true);
  if (!problem_.backward()) return;

  std::array<double, kRowsTogether> of_delta{};
  const auto total = [&](const Term& term, std::size_t slot) {
    return term.own + term.by_delta * of_delta[slot];
  };
  const auto take_products = [&](std::vector<Term> Pending::* terms) {
    for (std::size_t slot = 0; slot < rows.size(); ++slot) {
      rows[slot].backward.clear();
      for (const Term& term : pending_[slot].*terms) {
        rows[slot].backward.push_back(flushed(square(scale_) * total(term, slot)));
      }
    }
  };
  for (std::size_t slot = 0; slot < rows.size(); ++slot) {
    of_delta[slot] = delta_variance(slot, out);
    for (const Term& term : pending_[slot].others) add_shared(*term.target, total(term, slot));
    std::ranges::transform(pending_[slot].dv, rows[slot].forward.begin(), flushed);
  }
  add_to_keys(rows, &Row::forward, dout2_, sums.dv, /*skip_zeros=*/true);
  take_products(&Pending::dq);
  add_to_queries(rows, &Row::backward, k2_, sums.dq, /*skip_zeros=*/true);
  take_products(&Pending::dk);
  add_to_keys(rows, &Row::backward, q2_, sums.dk, /*skip_zeros=*/true);
}

double worst_case_factor(const Problem& problem, const std::string& result) {
  const BackwardArguments& call = problem.arguments;
  const Evaluator score(problem.variant.score(), call.inputs, call.scalars, false);
  return score.is_smooth() ? std::sqrt(terms_of(problem, result)) : kInfinity;
}

void add_summation_noise(const Problem& problem, const Results& exact, Results& variances) {
  for (auto& [name, variance] : variances) {
    if (is_row_statistic(name)) continue;
    const double unit = sum_variance(terms_of(problem, name));
    const std::vector<double>& values = exact.at(name).values;
    for (std::size_t i = 0; i < values.size(); ++i) variance.values[i] += unit * square(values[i]);
  }
}

}  // namespace flashjit::detail::reference
