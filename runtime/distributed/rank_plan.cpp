#include "runtime/distributed/rank_plan.hpp"

#include <algorithm>

#include "runtime/distributed/schedule/survey.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

/// Changes whenever ranks of two releases could no longer work together.
constexpr int kProtocolVersion = 2;

std::string_view yes_or_no(bool value) { return value ? "on" : "off"; }

template <class Element>
std::string digest_of(const std::vector<Element>& elements) {
  const std::string_view bytes(reinterpret_cast<const char*>(elements.data()),
                               elements.size() * sizeof(Element));
  return fmt::format("{:016x}", std::hash<std::string_view>{}(bytes));
}

Intent intent_of(const Variant& variant, const Shape& shape, const Problem& problem,
                 const Options& options) {
  const Dimensions& size = problem.dimensions;
  Intent intent("planning");
  intent.add("the protocol's version", kProtocolVersion);
  intent.add("batch", shape.batch);
  intent.add("heads", size.heads);
  intent.add("kv_heads", size.kv_heads);
  intent.add("seq_q", size.seq_q);
  intent.add("seq_k", size.seq_k);
  intent.add("dtype", name_of(variant.dtype()));
  intent.add("layout", name_of(variant.layout()));
  intent.add("head_dim", size.head_dim);
  intent.add("value_head_dim", size.value_head_dim);
  intent.add("the mask", variant.mask().str());
  intent.add("the score function", variant.score().str());
  intent.add("the variant's scale", fmt::format("{}", variant.scale()));
  intent.add("softmax", variant.softmax() == Softmax::exp2 ? "exp2" : "exp");
  intent.add("sinks", yes_or_no(variant.sinks()));
  intent.add("dropout", fmt::format("{}", variant.dropout()));
  for (const Input& input : variant.inputs()) {
    intent.add(fmt::format("the type of the input '{}'", input.name()), name_of(input.dtype()));
  }
  const std::vector<Scalar> scalars = variant.scalars();
  for (const auto& [name, value] : problem.visibility.assumed) {
    const ValueType type = std::ranges::find(scalars, name, &Scalar::name)->type();
    intent.add(fmt::format("the mask's scalar '{}'", name), scalar_text(type, value));
  }
  intent.add("the schedule", name_of(problem.schedule));
  intent.add("ulysses_degree", problem.team);
  if (const Survey* survey = problem.visibility.survey.get()) {
    for (const Contents& contents : survey->contents) {
      intent.add("the hash of " + contents.label(), digest_of(contents.bytes));
    }
  }
  if (problem.schedule == Schedule::balanced) {
    std::vector<Extent> chunks;
    for (int rank = 0; rank < problem.ranks; ++rank) {
      std::ranges::copy(problem.queries.held(rank), std::back_inserter(chunks));
      chunks.emplace_back();
    }
    intent.add("the hash of the sharding", digest_of(chunks));
  }
  intent.add("the forward pass", yes_or_no(options.plan.forward));
  intent.add("the backward pass", yes_or_no(options.plan.backward));
  intent.add("deterministic", yes_or_no(options.plan.deterministic));
  std::string gradients;
  for (const InputGradient& gradient : options.plan.input_gradients)
    gradients += " " + gradient.name;
  intent.add("the list of input gradients", fmt::format("[{} ]", gradients));
  return intent;
}

Shape shape_of(const RankPlan& plan, const Block& block) {
  return {plan.shape.batch, block.heads.size(),
          plan.problem.dimensions.region_of(block, Side::keys).heads.size(), block.q.size(),
          block.kv.size()};
}

/// The shapes of all of the rank's kernel calls in one pass, and of the one for dsinks.
std::vector<Shape> call_shapes(const RankPlan& plan, const RankProgram& program, bool sinks) {
  std::vector<Shape> shapes;
  for (const Step& step : program.steps) {
    for (const Compute& compute : step.computes) shapes.push_back(shape_of(plan, compute.block));
  }
  if (sinks && program.format.pass == Pass::backward) {
    const Dimensions& size = plan.problem.dimensions;
    shapes.push_back({plan.shape.batch, size.heads, size.kv_heads,
                      plan.problem.queries.rows(plan.transport->rank()), 1});
  }
  return shapes;
}

/// What the kernels are configured for: half of the work is in calls of this size or less. The
/// backward pass decides, since it takes most of the time.
Shape typical_call(const RankPlan& plan) {
  if (plan.problem.visibility.survey) {
    // The calls change with each batch and the kernels must not. Some of the calls are small, and
    // backward divides those by heads only if it is planned for few items.
    constexpr int kLongEnough = 16384;
    const Dimensions& size = plan.problem.dimensions;
    const auto share = [&](int length) {
      return std::min(part_of(length, plan.problem.ranks, 0).size(), kLongEnough);
    };
    return {1, size.group(), 1, share(size.seq_q), share(size.seq_k)};
  }
  const auto work = [](const Shape& shape) {
    return static_cast<double>(shape.heads * shape.seq_q) * static_cast<double>(shape.seq_k);
  };
  const auto& pass = plan.passes.back() ? plan.passes.back() : plan.passes.front();
  std::vector<Shape> shapes = pass ? call_shapes(plan, pass->program, false) : std::vector<Shape>{};
  std::ranges::sort(shapes, {}, work);
  double left = 0;
  for (const Shape& shape : shapes) left += work(shape) / 2;
  for (const Shape& shape : shapes) {
    left -= work(shape);
    if (left <= 0) return shape;
  }
  return {plan.shape.batch, plan.problem.dimensions.heads, plan.problem.dimensions.kv_heads, 0, 0};
}

std::size_t kernel_bytes(const RankPlan& plan, const RankProgram& program) {
  const PlanState& local = state_of(*plan.local);
  std::size_t most = 0;
  for (const Shape& shape : call_shapes(plan, program, local.analysis.variant.sinks())) {
    most = std::max(
        most, program.format.pass == Pass::forward
                  ? local.executable->workspace_bytes(local.translator.largest_forward(shape))
                  : local.executable->workspace_bytes(local.translator.largest_backward(shape)));
  }
  return most;
}

/// Loads every kernel now: a load may wait for running kernels, such as a pending receive.
void load(RankPlan& plan, const Variant& variant, const Options& options) {
  Transport& transport = *plan.transport;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (pass == Pass::forward ? !options.plan.forward : !options.plan.backward) continue;
    Program program = build_program(plan.problem, pass);
    std::vector<Step>& steps = program.steps[transport.rank()];
    const BufferLayout buffers(plan.problem, program.format, transport.rank(), steps);
    plan.passes[static_cast<int>(pass)] = std::make_unique<PlannedPass>(
        transport, RankProgram{transport.rank(), program.format, std::move(steps), buffers},
        options);
  }
  PlanOptions kernel_options = options.plan;
  if (options.overlap && kernel_options.sm_margin >= 0)
    kernel_options.sm_margin += transport.multiprocessors();
  plan.local = transport.engine().plan(variant, typical_call(plan), kernel_options);
  plan.rows = transport.device().row_operations();
  for (const auto& pass : plan.passes) {
    if (pass) pass->kernel_bytes = kernel_bytes(plan, pass->program);
  }
  if (!plan.problem.visibility.survey) return;
  for (const Contents& contents : plan.problem.visibility.survey->contents) {
    plan.contents.push_back(transport.engine().allocate(contents.bytes.size()));
    plan.contents.back().upload(contents.bytes.data(), contents.bytes.size());
  }
}

}  // namespace

std::string scalar_text(ValueType type, fj::ScalarValue value) {
  return type == ValueType::real ? fmt::format("{}", value.real) : std::to_string(value.integer);
}

Options for_engine(Options options, const Engine& engine, int reserved) {
  const Streams* streams = device_of(engine)->streams();
  if (options.machine.multiprocessors != 0 || streams == nullptr) return options;
  options.machine.multiprocessors = std::max(
      streams->gpu().num_multiprocessors() - std::max(options.plan.sm_margin, 0) - reserved, 1);
  return options;
}

std::shared_ptr<RankPlan> plan_rank(const std::shared_ptr<Transport>& transport,
                                    const Variant& variant, const Shape& shape,
                                    const Options& given) {
  const auto lock = transport->acquire();
  // The same with and without overlap, which must not change a result's bits.
  Options options = for_engine(given, transport->engine(), transport->multiprocessors());
  agree(*transport, [] { return Intent("planning"); });
  transport->guard([&] {
    // All ranks must derive one schedule, whatever their GPUs.
    options.machine.multiprocessors = std::stoi(
        gather_texts(*transport, std::to_string(options.machine.multiprocessors)).front());
  });
  std::shared_ptr<RankPlan> plan;
  agree(*transport, [&] {
    Problem problem = distribute(variant, shape, transport->ranks(), options);
    Intent intent = intent_of(variant, shape, problem, options);
    plan = std::make_shared<RankPlan>(RankPlan{transport, shape, std::move(problem), intent});
    plan->digest = std::hash<std::string>{}(intent.text());
    return intent;
  });
  agree(*transport, [&] {
    load(*plan, variant, options);
    return Intent("loading kernels");
  });
  transport->guard([&] {
    if (PlannedPass* backward = plan->passes.back().get()) {
      // The ranks add to one another's dq, and their kernels may differ.
      const bool raw = state_of(*plan->local).executable->sums_raw_dq();
      backward->program.raw_dq = std::ranges::count(gather_texts(*transport, raw ? "raw" : ""),
                                                    "raw") == transport->ranks();
    }
    for (const auto& pass : plan->passes) {
      if (pass) pass->executor.connect();
    }
  });
  return plan;
}

}  // namespace flashjit::distributed::detail
