#include "runtime/reference/attention.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <mutex>
#include <numeric>
#include <optional>
#include <type_traits>

#include "runtime/reference/dropout.hpp"
#include "runtime/reference/elements.hpp"
#include "runtime/reference/evaluator.hpp"
#include "runtime/reference/noise.hpp"
#include "runtime/reference/products.hpp"

namespace flashjit::detail::reference {
namespace {

using Int = std::int64_t;

/// One thread's share at a time: some queries of one head of one sequence.
struct Task {
  Int sequence, head, first_q, end_q;
};

/// Attention by its definition, a few queries at a time. Products are summed in `Real`, and
/// every step is rounded to `precision`. In float64 it also finds the `variances`.
template <class Real>
class Worker {
 public:
  Worker(const Problem& problem, DType precision, Results& results, Results& variances,
         std::mutex& results_mutex)
      : problem_(problem),
        call_(problem.arguments),
        precision_(precision),
        scale_(Real(call_.scale.value_or(problem.variant.scale()))),
        mask_(problem.variant.mask(), call_.inputs, call_.scalars, true),
        score_(problem.variant.score(), call_.inputs, call_.scalars, precision != DType::fp64),
        results_(results),
        variances_(variances),
        results_mutex_(results_mutex),
        noise_(problem, scale_, variances) {}

  void run(const Task& task) {
    const Sequence& s = problem_.sequences[task.sequence];
    const Int kv_head = task.head / (problem_.q.heads() / problem_.k.heads());
    const Int first_row = s.q_start + task.first_q;
    const Int rows = task.end_q - task.first_q;
    const auto factor = [&](const Tensor& of) { return descale_at(of, task.sequence, kv_head); };
    q_.read(problem_.q, s.entry, first_row, rows, task.head, factor(problem_.descales.q));
    k_.read(problem_.k, s.kv_entry, s.kv_row, s.kv_len, kv_head, factor(problem_.descales.k));
    v_.read(problem_.v, s.kv_entry, s.kv_row, s.kv_len, kv_head, factor(problem_.descales.v));
    sums_.out.zero(rows, v_.width);
    if (problem_.backward()) {
      dout_.read(problem_.dout, s.entry, first_row, rows, task.head);
      sums_.dq.zero(rows, q_.width);
      sums_.dk.zero(s.kv_len, k_.width);
      sums_.dv.zero(s.kv_len, v_.width);
    }
    if constexpr (kExact) noise_.start(task.head, q_, k_, v_, dout_);
    all_keys_.resize(s.kv_len);
    std::iota(all_keys_.begin(), all_keys_.end(), 0);

    const Layout layout = problem_.variant.layout();
    const Vectors lse_places = Vectors::numbers(results_.at("lse").tensor(), layout);
    const auto query_at = [&](Int row) {
      return Query{task.sequence, task.head, task.first_q + row, s.q_len,
                   s.kv_len,      s.q_start, s.kv_start};
    };
    for (Int next = 0; next < rows;) {
      const std::span some = std::span(rows_).first(std::min<Int>(kRowsTogether, rows - next));
      for (Row& row : some) {
        row.index = next++;
        find_keys(query_at(row.index), row);
      }
      multiply(some);
      for (Row& row : some) {
        const Query query = query_at(row.index);
        const Int token = first_row + row.index;
        forward(query, row, lse_places.offset(s.entry, token, task.head));
        if (!problem_.backward()) continue;
        const Int at = problem_.dlse.offset(s.entry, token, task.head);
        backward(query, row, call_.dlse.given() ? load_real(call_.dlse, at) : 0);
      }
      accumulate(some);
      if constexpr (kExact) noise_.accumulate(sums_.out);
    }

    const auto deliver = [&](auto& sums, Results& to) {
      sums.out.add_to({to.at("out").tensor(), layout}, s.entry, first_row, task.head);
      if (!problem_.backward()) return;
      sums.dq.add_to({to.at("dq").tensor(), layout}, s.entry, first_row, task.head);
      sums.dk.add_to({to.at("dk").tensor(), layout}, s.entry, s.kv_start, kv_head);
      const Vectors dv(to.at(problem_.variant.values_in_keys() ? "dk" : "dv").tensor(), layout);
      sums.dv.add_to(dv.front(v_.width), s.entry, s.kv_start, kv_head);
    };
    const std::scoped_lock lock(results_mutex_);
    deliver(sums_, results_);
    if constexpr (kExact) deliver(noise_.sums, variances_);
  }

 private:
  static constexpr bool kExact = std::is_same_v<Real, double>;

  [[nodiscard]] double rounded(double x) const { return kExact ? x : round_to(precision_, x); }

  /// Hidden keys are left out, so that nothing of theirs is ever used. One listed twice is there
  /// twice.
  void find_keys(const Query& query, Row& row) {
    const Column<Int>& visible = mask_.evaluate(query, all_keys_).integers;
    row.keys.clear();
    const Int kv_block = problem_.variant.block_size().kv;
    if (kv_block != 0) problem_.count_listed(query.batch, query.head, query.q, listed_);
    for (const Int key : all_keys_) {
      const Listed times = kv_block != 0 ? listed_[key / kv_block] : Listed{.cut = 1};
      row.keys.insert(row.keys.end(), (visible[key] != 0 ? times.cut : 0) + times.full, key);
    }
    row.forward.resize(row.keys.size());
    row.backward.resize(problem_.backward() ? row.keys.size() : 0);
  }

  /// Gives each pair q.k and dout.v.
  void multiply(std::span<Row> rows) {
    multiply_pairs(rows, &Row::forward, q_, k_);
    if (problem_.backward()) multiply_pairs(rows, &Row::backward, dout_, v_);
  }

  /// From each pair's weight, and the gradient of its q.k, to the results.
  void accumulate(std::span<Row> rows) {
    add_to_queries(rows, &Row::forward, v_, sums_.out, /*skip_zeros=*/false);
    if (!problem_.backward()) return;
    add_to_keys(rows, &Row::forward, dout_, sums_.dv, /*skip_zeros=*/false);
    add_to_queries(rows, &Row::backward, k_, sums_.dq, /*skip_zeros=*/true);
    add_to_keys(rows, &Row::backward, q_, sums_.dk, /*skip_zeros=*/true);
  }

  /// Turns the row's q.k into weights, and stores its log-sum-exp.
  void forward(const Query& query, Row& row, Int lse_place) {
    const std::size_t count = row.keys.size();
    scores_.resize(count);
    for (std::size_t i = 0; i < count; ++i) scores_[i] = rounded(rounded(row.forward[i]) * scale_);
    const Column<double>& changed = score_.evaluate(query, row.keys, scores_).reals;
    for (std::size_t i = 0; i < count; ++i) scores_[i] = rounded(changed[i]);

    const double lse = softmax(problem_.sink(query.head));
    results_.at("lse").values[lse_place] = lse;
    draw_dropout(query, row.keys);
    if constexpr (kExact) {
      variances_.at("lse").values[lse_place] =
          noise_.forward(row, {scores_, weights_, kept_, sink_weight_, lse}, score_);
    }
    if (problem_.variant.max_score() && count > 0) {
      results_.at("max_score").values[lse_place] = std::ranges::max(scores_);
      if constexpr (kExact) variances_.at("max_score").values[lse_place] = noise_.of_max_score();
    }
    for (std::size_t i = 0; i < count; ++i) row.forward[i] = rounded(weights_[i] * kept_[i]);
  }

  /// From `scores_` to `weights_` and `sink_weight_`. Returns the log-sum-exp.
  double softmax(double sink) {
    double greatest = sink;
    for (const double score : scores_) greatest = std::max(greatest, score);
    if (greatest == -kInfinity) greatest = 0;
    weights_.clear();
    for (const double score : scores_) weights_.push_back(std::exp(score - greatest));
    sink_weight_ = std::exp(sink - greatest);
    const double sum = std::accumulate(weights_.begin(), weights_.end(), sink_weight_);
    if (sum == 0) return -kInfinity;
    if (precision_ != DType::fp64) round_weights_to_fp8();
    for (double& weight : weights_) weight = rounded(weight / sum);
    sink_weight_ = rounded(sink_weight_ / sum);
    return greatest + std::log(sum);
  }

  /// With the greatest at 256. As they are, all weights of a long row would round to 0, and the
  /// accuracy rule would then allow any result.
  void round_weights_to_fp8() {
    const DType type = problem_.variant.value_dtype();
    if (!is_fp8(type) || !is_fp8(problem_.variant.dtype()) || weights_.empty()) return;
    const double unit = std::ranges::max(weights_) / 256;
    if (unit == 0) return;
    for (double& weight : weights_) weight = round_to(type, weight / unit) * unit;
  }

  void draw_dropout(const Query& query, std::span<const Int> keys) {
    kept_.assign(keys.size(), 1);
    if (problem_.variant.dropout() == 0) return;
    const Tensor& seed = call_.dropout_seed;
    const Dropout dropout(problem_.variant.dropout(), load_integer(seed, 0),
                          load_integer(seed, seed.strides[0]), query.batch, query.head);
    for (std::size_t i = 0; i < keys.size(); ++i) kept_[i] = dropout.factor(query.q, keys[i]);
  }

  /// Follows `forward` for the same query, and turns its dout.v into the gradients of q.k.
  void backward(const Query& query, Row& row, double dlse) {
    std::vector<double>& gradient = row.backward;  // of each weight, then of each final score
    Real delta = Real(-dlse);
    if constexpr (kExact) noise_.backward(row, score_, dlse);
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      gradient[i] = rounded(rounded(gradient[i]) * kept_[i]);
      delta += Real(weights_[i] * gradient[i]);
    }
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      gradient[i] = rounded(weights_[i] * (gradient[i] - delta));
    }
    if (problem_.variant.sinks()) {
      add_shared(results_.at("dsinks").values[query.head], rounded(-sink_weight_ * delta));
    }
    for (const InputBinding& wanted : call_.dinputs) add_input_gradient(wanted.name, gradient);

    const Column<double>& slope = score_.derivative(score_.score());
    for (std::size_t i = 0; i < gradient.size(); ++i) {
      if (gradient[i] == 0) continue;  // a score of minus infinity may have no derivative
      gradient[i] = rounded(rounded(gradient[i] * slope[i]) * scale_);
    }
  }

  void add_input_gradient(const std::string& input, const std::vector<double>& of_scores) {
    std::vector<double>& sums = results_.at(gradient_name(input)).values;
    for (const Evaluator::Step* load : score_.loads_of(input)) {
      const Column<double>& slope = score_.derivative(load);
      for (std::size_t i = 0; i < of_scores.size(); ++i) {
        if (of_scores[i] != 0) add_shared(sums[load->places[i]], rounded(of_scores[i] * slope[i]));
      }
    }
  }

  const Problem& problem_;
  const BackwardArguments& call_;
  DType precision_;
  double scale_;
  Evaluator mask_, score_;
  Results& results_;
  Results& variances_;
  std::mutex& results_mutex_;
  Noise noise_;

  Matrix<Real> q_, k_, v_, dout_;  // the task's
  Sums<Real> sums_;
  std::vector<Int> all_keys_;
  std::vector<Listed> listed_;
  std::array<Row, kRowsTogether> rows_;
  std::vector<double> scores_, weights_, kept_;  // one for each key of the latest row
  double sink_weight_ = 0;
};

std::vector<Task> divide(const Problem& problem) {
  std::vector<Task> tasks;
  for (Int sequence = 0; sequence < std::ssize(problem.sequences); ++sequence) {
    const Int q_len = problem.sequences[sequence].q_len;
    const Int rows = std::max<Int>(256, q_len / 16);  // each task reads all the keys anew
    for (Int head = 0; head < problem.q.heads(); ++head) {
      for (Int first = 0; first < q_len; first += rows) {
        tasks.push_back({sequence, head, first, std::min(first + rows, q_len)});
      }
    }
  }
  return tasks;
}

template <class Real>
Results attention(const Problem& problem, DType precision, Results& variances, ThreadPool& pool) {
  Results results = problem.empty_results();
  std::mutex results_mutex;
  const std::vector<Task> tasks = divide(problem);
  std::vector<std::optional<Worker<Real>>> workers(pool.threads());
  pool.run(std::ssize(tasks), [&](Int task, int thread) {
    std::optional<Worker<Real>>& worker = workers[thread];
    if (!worker) worker.emplace(problem, precision, results, variances, results_mutex);
    worker->run(tasks[task]);
  });
  return results;
}

}  // namespace

Exact exact_attention(const Problem& problem, ThreadPool& pool) {
  Exact exact{.values = {}, .variances = problem.empty_results()};
  for (auto& entry : exact.variances) std::ranges::fill(entry.second.values, 0);
  exact.values = attention<double>(problem, DType::fp64, exact.variances, pool);
  add_summation_noise(problem, exact.values, exact.variances);
  return exact;
}

Results plain_attention(const Problem& problem, ThreadPool& pool) {
  const DType precision = problem.variant.output_dtype();
  Results no_variances;
  Results results = attention<float>(problem, precision, no_variances, pool);
  for (auto& [name, result] : results) {
    for (double& value : result.values)
      value = round_to(is_row_statistic(name) ? fp32 : precision, value);
  }
  return results;
}

}  // namespace flashjit::detail::reference
