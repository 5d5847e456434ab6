#include <algorithm>
#include <cmath>

#include "runtime/cpu/backward_worker.hpp"
#include "runtime/cpu/program.hpp"

namespace flashjit::detail::cpu {
namespace {

constexpr int kBlockKeys = 8 * kTileKeys;

fj::Rows number_for_each_query(const fj::Problem& problem, Arena& arena) {
  const Index entry_size = Index{problem.heads} * problem.q.rows;
  return {arena.take<float>(num_entries(problem) * entry_size), entry_size, 1, problem.q.rows,
          fj::FloatType::fp32};
}

bool has_large_lse(const Program& program, const BackwardCall& call) {
  const fj::Problem& problem = call.problem;
  for (int entry = 0; entry < num_entries(problem); ++entry) {
    for (int head = 0; head < problem.heads; ++head) {
      for (int row = 0; row < problem.q.rows; ++row) {
        const float lse = program.access.number(call.lse.rounded, {entry, row, head});
        if (fj::is_finite_from(fj::large_lse(call.q.type), lse)) return true;
      }
    }
  }
  return false;
}

/// One backward call: the layout of its workspace, and its steps.
class Backward {
 public:
  Backward(const Program& program, const BackwardCall& call, Arena& arena)
      : program_(program),
        call_(call),
        problem_(call.problem),
        query_blocks_{num_entries(problem_), problem_.heads, problem_.q.rows, kBlockQueries},
        key_blocks_{num_entries(problem_), problem_.kv_heads, problem_.kv.rows, kBlockKeys},
        num_fused_tasks_(Index{problem_.batch} * problem_.kv_heads),
        state_{call, number_for_each_query(problem_, arena), key_sums(program.head_dim, arena),
               key_sums(program.value_head_dim, arena)},
        stripes_(program, call, arena),
        workers_(program, std::max({query_blocks_.size(), key_blocks_.size(), num_fused_tasks_}),
                 arena) {}

  void run() {
    if (call_.delta.data != nullptr) {
      state_.delta = call_.delta;
    } else {
      const RowExtents extents{query_blocks_.entries, problem_.q.rows, problem_.heads,
                               program_.value_head_dim};
      make_row_operations(program_.tile, program_.pool)
          ->row_delta({extents, call_.out, call_.dout, call_.dlse, state_.delta, call_.bare_lse()},
                      {});
    }
    stripes_.clear();
    if (fuses()) {
      run_fused();
    } else {
      run_split();
    }
    stripes_.sum();
    clear_unowned(call_.dq, problem_.q, problem_.heads, program_.head_dim, call_.accumulate.dq);
    clear_unowned(call_.dk, problem_.kv, problem_.kv_heads, program_.head_dim,
                  call_.accumulate.dkv);
    clear_unowned(call_.dv, problem_.kv, problem_.kv_heads, program_.value_head_dim,
                  call_.accumulate.dkv);
    if (call_.dsinks.data != nullptr) {
      program_.pool->run(call_.dsinks.size, [&](Index task, int /*worker*/) {
        const int head = static_cast<int>(task);
        program_.access.deliver(call_.dsinks, head, sink_gradient(head), call_.accumulate.inputs);
      });
    }
  }

 private:
  Matrix key_sums(int width, Arena& arena) const {
    const Index stride = round_up(width, kMaxLanes);
    return {arena.take<float>(stride * key_blocks_.entries * key_blocks_.heads * key_blocks_.rows),
            stride};
  }

  [[nodiscard]] bool ordered() const {
    return program_.deterministic && !program_.gradient_inputs.empty();
  }

  /// A fused tile costs five products and a split one seven, but the fused form has only one task
  /// for each sequence and key head.
  [[nodiscard]] bool fuses() const {
    if (program_.backward_form != BackwardForm::automatic)
      return program_.backward_form == BackwardForm::fused;
    if (ordered()) return false;  // the choice must not depend on the threads
    double total = 0;
    double largest = 0;
    for (int number = 0; number < problem_.batch; ++number) {
      const CallSequence sequence = sequence_of(problem_, number);
      const double area = static_cast<double>(sequence.q.held.size()) * sequence.kv.held.size();
      total += area * problem_.kv_heads;
      largest = std::max(largest, area);
    }
    if (largest == 0) return true;
    const double share = total / program_.pool->threads();
    return 5 * largest * std::ceil(share / largest) <= 7 * share;
  }

  /// Calls `body(worker, task, targets of the inputs' gradients)` for each task.
  template <class Body>
  void run_with_inputs(Index num_tasks, const Body& body) {
    const Index num_lists = ordered() ? std::min<Index>(stripes_.count(), num_tasks) : num_tasks;
    const auto run_list = [&](BackwardWorker& worker, Index list) {
      const GradientTargets targets = stripes_.targets(ordered() ? static_cast<int>(list) : 0);
      for (Index task = list; task < num_tasks; task += num_lists) body(worker, task, targets);
    };
    workers_.run(num_lists, run_list, state_);
  }

  void run_fused() {
    run_with_inputs(num_fused_tasks_,
                    [&](BackwardWorker& worker, Index task, const GradientTargets& targets) {
                      worker.run_fused(static_cast<int>(task / problem_.kv_heads),
                                       static_cast<int>(task % problem_.kv_heads), targets);
                    });
  }

  void run_split() {
    run_with_inputs(query_blocks_.size(),
                    [&](BackwardWorker& worker, Index task, const GradientTargets& targets) {
                      worker.run_queries(query_blocks_[task], targets);
                    });
    // Under a causal mask it is the early keys that cost most.
    const Index count = key_blocks_.size();
    workers_.run(
        count,
        [&](BackwardWorker& worker, Index task) { worker.run_keys(key_blocks_[count - 1 - task]); },
        state_);
  }

  /// Only packed tensors, which have one batch entry, have such rows.
  void clear_unowned(const fj::Rows& gradient, const fj::Side& side, int heads, int width,
                     bool add) const {
    if (gradient.data == nullptr) return;
    for (const Extent rows : unowned_rows(problem_, side, {0, side.rows})) {
      for (int head = 0; head < heads; ++head) {
        program_.access.deliver(gradient, {0, rows.begin, head}, rows.size(), width, {}, add);
      }
    }
  }

  [[nodiscard]] float sink_gradient(int global_head) const {
    const int head = global_head - problem_.head_offset;
    if (head < 0 || head >= problem_.heads) return 0;
    const double sink = program_.access.number(call_.sinks, global_head);
    if (sink == -kInfinity) return 0;
    const Extent rows = owned_rows(problem_, problem_.q);
    double sum = 0;
    for (int entry = 0; entry < query_blocks_.entries; ++entry) {
      for (int row = rows.begin; row < rows.end; ++row) {
        const RowIndex at{entry, row, head};
        const auto [peak, total] = program_.access.state(call_.lse, at);
        sum -= std::exp(sink - peak) / total * program_.access.number(state_.delta, at);
      }
    }
    return static_cast<float>(sum);
  }

  const Program& program_;
  const BackwardCall& call_;
  const fj::Problem& problem_;
  BlockGrid query_blocks_;
  BlockGrid key_blocks_;
  Index num_fused_tasks_;
  BackwardState state_;
  GradientStripes stripes_;
  Workers<BackwardWorker> workers_;
};

}  // namespace

std::size_t workspace_bytes(const Program& program, const BackwardCall& call) {
  Arena arena;
  std::size_t forward = 0;
  if (call.can_find_residuals()) {
    const fj::Rows residuals = number_for_each_query(call.problem, arena);
    forward = arena.used() + workspace_bytes(program, call.finding(residuals));
  }
  const Backward layout(program, call, arena);
  return std::max<std::size_t>(forward, arena.used());
}

void run(const Program& program, const BackwardCall& call, void* workspace) {
  Arena arena(workspace);
  BackwardCall complete = call;
  if (call.can_find_residuals() && has_large_lse(program, call)) {
    complete.lse.residual = number_for_each_query(call.problem, arena);
    run(program, call.finding(complete.lse.residual), static_cast<char*>(workspace) + arena.used());
  }
  Backward(program, complete, arena).run();
}

}  // namespace flashjit::detail::cpu
