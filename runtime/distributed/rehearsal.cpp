#include <exception>
#include <thread>

#include "runtime/distributed/rank_plan.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {

struct RehearsalState {
  Engine engine;
  Layout layout;
  std::vector<Plan> plans{};
  std::vector<Buffer> workspaces{};
  std::mutex mutex{};  ///< for the workspaces
};

namespace {

/// Runs `body` for every rank at once, and rethrows the error that came first.
void on_every_rank(int ranks, const std::function<void(int)>& body) {
  std::mutex mutex;
  std::exception_ptr first;
  {
    std::vector<std::jthread> threads;
    threads.reserve(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      threads.emplace_back([&, rank] {
        try {
          body(rank);
        } catch (...) {
          const std::scoped_lock lock(mutex);
          if (!first) first = std::current_exception();
        }
      });
    }
  }
  if (first) std::rethrow_exception(first);
}

/// One rank's tensors for one call. Each method replaces a whole tensor by the rank's own.
class Shards {
 public:
  Shards(const RehearsalState& state, int rank, Stream stream)
      : state_(state), plan_(state.plans[rank]), stream_(stream) {}

  enum class Kind : std::uint8_t { queries, keys, numbers };

  void input(Kind kind, Tensor& tensor) {
    if (!tensor.given()) return;
    const Part part = cut(kind, tensor);
    shard(state_.engine, part.tokens, part.axis, part.whole, part.local, stream_);
  }
  void output(Kind kind, Tensor& tensor) {
    if (tensor.given()) outputs_.push_back(cut(kind, tensor));
  }
  /// The first rank writes to the whole tensor, and the others' shares are added to that.
  void share(Tensor& tensor) {
    if (!tensor.given()) return;
    const Tensor whole = tensor;
    tensor = allocate(whole);
    shares_.emplace_back(tensor, whole);
  }

  void gather() const {
    for (const Part& part : outputs_) {
      unshard(state_.engine, part.tokens, part.axis, part.local, part.whole, stream_);
    }
    for (const auto& [own, whole] : shares_) {
      move_numbers(*Internals::state(plan_).rows, static_cast<float*>(own.data),
                   static_cast<float*>(whole.data), whole.rank == 1 ? whole.strides[0] : 1,
                   whole.num_elements(), true, stream_);
    }
  }

 private:
  struct Part {
    std::vector<TokenRange> tokens;
    int axis;
    Tensor whole;
    Tensor local;
  };

  Tensor allocate(const Tensor& like) {
    buffers_.push_back(state_.engine.allocate(like.num_elements() * size_of(like.dtype)));
    return {buffers_.back().data(), like.dtype, std::span(like.shape).first(like.rank)};
  }

  Part cut(Kind kind, Tensor& tensor) {
    Part part{kind == Kind::keys ? plan_.key_tokens() : plan_.query_tokens(), 0, tensor, {}};
    if (kind == Kind::numbers) {
      part.axis = tensor.rank - 1;
    } else if (state_.layout != Layout::thd) {
      part.axis = state_.layout == Layout::bshd ? 1 : 2;
    }
    tensor.shape[part.axis] = 0;
    for (const auto& [begin, end] : part.tokens) tensor.shape[part.axis] += end - begin;
    part.local = tensor = allocate(tensor);
    return part;
  }

  const RehearsalState& state_;
  const Plan& plan_;
  Stream stream_;
  std::vector<Buffer> buffers_;
  std::vector<Part> outputs_;
  std::vector<std::pair<Tensor, Tensor>> shares_;
};

using Kind = Shards::Kind;

void cut_up(Shards& shards, int /*rank*/, ForwardArguments& arguments) {
  shards.output(Kind::queries, arguments.out);
  shards.output(Kind::numbers, arguments.lse);
  shards.output(Kind::numbers, arguments.lse_residual);
}

void cut_up(Shards& shards, int rank, BackwardArguments& arguments) {
  shards.input(Kind::queries, arguments.out);
  shards.input(Kind::queries, arguments.dout);
  shards.input(Kind::numbers, arguments.lse);
  shards.input(Kind::numbers, arguments.lse_residual);
  shards.input(Kind::numbers, arguments.dlse);
  shards.output(Kind::queries, arguments.dq);
  shards.output(Kind::keys, arguments.dk);
  shards.output(Kind::keys, arguments.dv);
  if (rank == 0) return;
  arguments.accumulate.inputs = false;
  shards.share(arguments.dsinks);
  for (InputBinding& gradient : arguments.dinputs) shards.share(gradient.tensor);
}

template <class Arguments>
void rehearse(RehearsalState& state, const Arguments& whole, Stream stream,
              void (Plan::*call)(const Arguments&, Workspace, Stream) const) {
  const std::scoped_lock lock(state.mutex);
  const RankPlan& first = Internals::state(state.plans.front());
  const fj::Problem problem = state_of(*first.local).translator.translate(whole).problem;
  const Dimensions& size = first.problem.dimensions;
  if (problem.q.rows != size.seq_q || problem.kv.rows != size.seq_k) {
    fail("q and k have {} and {} tokens; expected {} and {}, as planned", problem.q.rows,
         problem.kv.rows, size.seq_q, size.seq_k);
  }
  const int ranks = static_cast<int>(state.plans.size());
  std::vector<Arguments> arguments(ranks, whole);
  std::vector<Shards> shards;
  for (int rank = 0; rank < ranks; ++rank) {
    Shards& own = shards.emplace_back(state, rank, stream);
    own.input(Kind::queries, arguments[rank].q);
    own.input(Kind::keys, arguments[rank].k);
    own.input(Kind::keys, arguments[rank].v);
    cut_up(own, rank, arguments[rank]);
  }
  on_every_rank(ranks, [&](int rank) {
    (state.plans[rank].*call)(arguments[rank], state.workspaces[rank], stream);
  });
  for (const Shards& own : shards) own.gather();
  state.engine.synchronize(stream);  // before the shards are freed
}

}  // namespace
}  // namespace flashjit::distributed::detail

namespace flashjit::distributed {

Rehearsal::Rehearsal(const Engine& engine, const Variant& variant, const Shape& shape, int ranks,
                     const Options& options)
    : state_(std::make_shared<detail::RehearsalState>(engine, variant.layout())) {
  Options chosen = detail::for_engine(options, engine, 0);
  chosen.sharding = choose_sharding(variant, shape, ranks, chosen);
  // The ranks take turns on one device, so a wait may last as long as the whole problem.
  constexpr double kWeekSeconds = 7 * 24 * 3600;
  const std::vector<Communicator> communicators =
      Communicator::in_process(engine, ranks, {.timeout_seconds = kWeekSeconds});
  std::vector<std::optional<Plan>> plans(ranks);
  detail::on_every_rank(
      ranks, [&](int rank) { plans[rank].emplace(communicators[rank], variant, shape, chosen); });
  for (const std::optional<Plan>& plan : plans) {
    state_->plans.push_back(plan.value());
    state_->workspaces.push_back(engine.allocate(plan->workspace_bytes()));
  }
}

void Rehearsal::forward(const ForwardArguments& arguments, Stream stream) const {
  detail::rehearse(*state_, arguments, stream, &Plan::forward);
}

void Rehearsal::backward(const BackwardArguments& arguments, Stream stream) const {
  detail::rehearse(*state_, arguments, stream, &Plan::backward);
}

const Plan& Rehearsal::plan(int rank) const {
  detail::check_rank(rank, static_cast<int>(state_->plans.size()));
  return state_->plans[rank];
}

}  // namespace flashjit::distributed
