#include <algorithm>
#include <bit>
#include <type_traits>

#include <fmt/ranges.h>

#include "runtime/arguments/check_cache.hpp"
#include "runtime/distributed/rank_plan.hpp"
#include "runtime/distributed/schedule/survey.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed {

namespace {

using detail::fail;
using detail::PlannedPass;
using detail::RankPlan;
using detail::Side;

std::string_view name_of(Pass pass) { return pass == Pass::forward ? "forward" : "backward"; }

PlannedPass& planned(const RankPlan& plan, Pass pass) {
  const auto& found = plan.passes[static_cast<int>(pass)];
  if (!found)
    fail("the {} pass was not planned; expected PlanOptions::{}", name_of(pass), name_of(pass));
  return *found;
}

void refuse_composition(const ForwardArguments& arguments) {
  if (arguments.partial || arguments.previous.given()) {
    fail("a distributed call gives a finished result; expected neither partial nor previous");
  }
  if (arguments.max_score.given())
    fail("a distributed call gives no max_score; expected it left out");
}

void refuse_composition(const BackwardArguments& arguments) {
  if (arguments.accumulate.dq || arguments.accumulate.dkv) {
    fail("a distributed call overwrites dq, dk and dv; expected at most accumulate.inputs");
  }
}

void check_own_tokens(const RankPlan& plan, Side side, const fj::Side& given, int heads) {
  const char* name = side == Side::queries ? "q" : "k";
  const int rank = plan.transport->rank();
  const detail::TokenMap& sharding = plan.problem.on(side);
  if (given.rows != sharding.rows(rank)) {
    fail("{} has {} tokens; expected {}, rank {}'s share of {} under the schedule {}", name,
         given.rows, sharding.rows(rank), rank, sharding.length(), name_of(plan.problem.schedule));
  }
  if (const int expected = plan.problem.dimensions.heads_on(side); heads != expected) {
    fail("{} has {} heads; expected {}, as planned", name, heads, expected);
  }
}

void check_problem(const RankPlan& plan, const fj::Problem& problem) {
  check_own_tokens(plan, Side::queries, problem.q, problem.heads);
  check_own_tokens(plan, Side::keys, problem.kv, problem.kv_heads);
  if (problem.q.cu_seqlens != problem.kv.cu_seqlens) {
    fail(
        "cu_seqlens_k is not the same tensor as cu_seqlens_q; packed sequences are distributed "
        "over "
        "ranks only for self-attention");
  }
  if (problem.q.cu_seqlens == nullptr && problem.batch != plan.problem.dimensions.batch) {
    fail("q has the batch size {}; expected {}, as planned", problem.batch,
         plan.problem.dimensions.batch);
  }
}

void check_scalars(const RankPlan& plan, const detail::Bindings& bindings) {
  const detail::Analysis& analysis = detail::state_of(*plan.local).analysis;
  for (const auto& [name, assumed] : plan.problem.visibility.assumed) {
    const int index = analysis.scalar_index(name);
    const fj::ScalarValue given = bindings.scalars[index];
    if (std::bit_cast<int>(given) == std::bit_cast<int>(assumed)) continue;
    const ValueType type = analysis.scalars[index].type();
    fail(
        "the mask's scalar '{}' is {}, but the schedule skips blocks for {}; plan with the value "
        "in Options::scalars",
        name, detail::scalar_text(type, given), detail::scalar_text(type, assumed));
  }
}

void check_result_type(std::string_view name, const Tensor& result, const Tensor& q) {
  if (result.dtype != q.dtype) {
    fail("{} has the type {}; a distributed call expects the variant's, {}", name,
         flashjit::name_of(result.dtype), flashjit::name_of(q.dtype));
  }
}

/// The call on the rank's own tensors, which each kernel launch starts from.
template <class Arguments>
auto translate(const RankPlan& plan, const Arguments& arguments) {
  refuse_composition(arguments);
  if (arguments.prepared_mask.key != 0 || arguments.prepared_mask.memory.data != nullptr) {
    fail("a distributed call masks each step's own tokens; expected no prepared_mask");
  }
  const Placement& placement = arguments.placement;
  if (placement.q.start != 0 || placement.q.total || placement.kv.start != 0 ||
      placement.kv.total) {
    fail("the schedule places the tokens; expected placement.q and placement.kv to be left out");
  }
  auto call = detail::state_of(*plan.local).translator.translate(arguments);
  call.problem.q.total = plan.problem.dimensions.seq_q;
  call.problem.kv.total = plan.problem.dimensions.seq_k;
  check_problem(plan, call.problem);
  check_scalars(plan, call.bindings);
  if constexpr (std::is_same_v<Arguments, ForwardArguments>) {
    check_result_type("out", arguments.out, arguments.q);
  } else {
    if (std::ranges::any_of(call.dinputs, &detail::GradientView::is_rounded)) {
      fail("dinputs has a 16-bit gradient; expected fp32, as a distributed call adds to it");
    }
    check_result_type("dq", arguments.dq, arguments.q);
    check_result_type("dk", arguments.dk, arguments.q);
    if (arguments.dv.given()) check_result_type("dv", arguments.dv, arguments.q);
  }
  return call;
}

template <class Call>
detail::Intent intent_of(const RankPlan& plan, Pass pass, const Call& call) {
  detail::Intent intent(name_of(pass));
  intent.add("the call's scale", fmt::format("{}", call.problem.scale));
  intent.add("the number of sequences", call.problem.batch);
  intent.add("placement.batch_offset", call.problem.batch_offset);
  intent.add("placement.head_offset", call.problem.head_offset);
  const detail::Analysis& analysis = detail::state_of(*plan.local).analysis;
  for (std::size_t i = 0; i < analysis.scalars.size(); ++i) {
    intent.add(fmt::format("the scalar '{}'", analysis.scalars[i].name()),
               detail::scalar_text(analysis.scalars[i].type(), call.bindings.scalars[i]));
  }
  for (std::size_t i = 0; i < analysis.inputs.size(); ++i) {
    const auto sizes = std::span(call.bindings.inputs[i].sizes).first(analysis.inputs[i].rank());
    intent.add(fmt::format("the shape of '{}'", analysis.inputs[i].name()),
               fmt::format("{}", sizes));
  }
  return intent;
}

/// The call's tensors that must be what the survey has read. The CPU compares them at once.
std::vector<fj::AuditCall> surveyed_tensors(const RankPlan& plan, const fj::Problem& problem,
                                            const detail::Bindings& bindings) {
  std::vector<fj::AuditCall> tensors;
  const detail::Survey* survey = plan.problem.visibility.survey.get();
  if (survey == nullptr) return tensors;
  if (survey->reads_indices && (problem.batch_offset != 0 || problem.head_offset != 0)) {
    fail("the schedule follows the mask of batch entries and heads from 0 on; expected no offsets");
  }
  for (std::size_t i = 0; i < survey->contents.size(); ++i) {
    const detail::Contents& contents = survey->contents[i];
    fj::AuditCall call{};
    call.subject = contents.input.empty() ? 0 : 1;
    call.tensor =
        contents.input.empty()
            ? fj::InputView{problem.q.cu_seqlens, {1}, {problem.batch + 1, 1, 1, 1}}
            : bindings.inputs[detail::state_of(*plan.local).analysis.input_index(contents.input)];
    call.expected = static_cast<const unsigned char*>(plan.contents[i].data());
    call.element_bytes = contents.element_bytes;
    call.elements = std::ssize(contents.bytes) / contents.element_bytes;
    volatile fj::AuditRecord record{};
    const bool fits = std::ranges::equal(contents.sizes,
                                         std::span(call.tensor.sizes).first(contents.sizes.size()));
    if (fits && plan.transport->device().streams() != nullptr) {
      tensors.push_back(call);
      continue;
    }
    call.record = &record;
    if (fits) fj::compare_contents(call, 0, 1);
    if (!fits || record.finding != 0) {
      fail(
          "{} has other contents than the schedule was planned for; each batch needs its own plan "
          "or sharding",
          contents.label());
    }
  }
  return tensors;
}

template <class Call>
detail::Audit audit_of(const RankPlan& plan, const Call& call) {
  detail::Audit audit{.tensors = surveyed_tensors(plan, call.problem, call.bindings)};
  const detail::Dimensions& size = plan.problem.dimensions;
  const auto add = [&](int place, const fj::Rows& rows, const fj::Side& side, int heads,
                       int width) {
    audit.results.results[place] = rows;
    audit.results.extents[place] = {size.batch, side.rows, heads, width};
  };
  if constexpr (std::is_same_v<Call, detail::ForwardCall>) {
    audit.note = {static_cast<fj::u64>(fj::CallKind::forward), plan.digest, 0};
    add(0, call.out, call.problem.q, size.heads, size.value_head_dim);
  } else {
    audit.note = {static_cast<fj::u64>(fj::CallKind::backward), plan.digest, 0};
    add(0, call.dq, call.problem.q, size.heads, size.head_dim);
    add(1, call.dk, call.problem.kv, size.kv_heads, size.head_dim);
    if (!size.values_in_keys) add(2, call.dv, call.problem.kv, size.kv_heads, size.value_head_dim);
  }
  return audit;
}

template <class Kernels, class Arguments>
void run(const RankPlan& plan, Pass pass, const Arguments& arguments, Workspace workspace,
         Stream stream) {
  detail::Transport& transport = *plan.transport;
  const auto lock = transport.acquire();
  std::optional<Kernels> kernels;
  detail::Audit audit;
  const auto prepare = [&] {
    transport.device().report_faults();
    const detail::RankProgram& program = planned(plan, pass).program;
    const auto call = translate(plan, arguments);
    if (transport.device().kind() == DeviceKind::cpu) detail::check_sequences(call.problem);
    const std::size_t buffer_bytes = program.buffers.bytes();
    detail::check_workspace(workspace, buffer_bytes + planned(plan, pass).kernel_bytes);
    const detail::Launcher launcher{*detail::state_of(*plan.local).executable, *plan.rows,
                                    static_cast<std::byte*>(workspace.data) + buffer_bytes, stream};
    kernels.emplace(plan.problem, program, call, workspace.data, launcher);
    detail::check_workspace(workspace, buffer_bytes + kernels->workspace_bytes());
    audit = audit_of(plan, call);
    return intent_of(plan, pass, call);
  };
  if (transport.only_enqueues()) {
    try {
      const detail::Intent intent = prepare();
      audit.note.values = std::hash<std::string>{}(intent.text());
    } catch (const std::exception& error) {
      detail::refuse_call(transport, error.what(), stream);
      throw;
    }
  } else {
    // These ranks meet on the host anyway, so they can say more and go on afterwards.
    detail::agree(transport, [&] {
      detail::Intent intent(name_of(pass));
      intent.extend(plan.intent);
      intent.extend(prepare());
      return intent;
    });
  }
  transport.guard([&] {
    planned(plan, pass).executor.run(*kernels, audit, stream);
    transport.alarm().check();
  });
}

std::vector<TokenRange> own_tokens(const RankPlan& plan, Side side) {
  return plan.problem.on(side).tokens()[plan.transport->rank()];
}

}  // namespace

Plan::Plan(const Communicator& communicator, const Variant& variant, const Shape& shape,
           const Options& options)
    : state_(
          detail::plan_rank(detail::Internals::transport(communicator), variant, shape, options)) {}

void Plan::forward(const ForwardArguments& arguments, Workspace workspace, Stream stream) const {
  run<detail::ForwardKernels>(*state_, Pass::forward, arguments, workspace, stream);
}

void Plan::backward(const BackwardArguments& arguments, Workspace workspace, Stream stream) const {
  run<detail::BackwardKernels>(*state_, Pass::backward, arguments, workspace, stream);
}

Schedule Plan::schedule() const { return state_->problem.schedule; }

std::vector<TokenRange> Plan::query_tokens() const { return own_tokens(*state_, Side::queries); }

std::vector<TokenRange> Plan::key_tokens() const { return own_tokens(*state_, Side::keys); }

Sharding Plan::sharding() const { return state_->problem.sharding(); }

std::size_t Plan::workspace_bytes() const {
  std::size_t most = 0;
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    if (state_->passes[static_cast<int>(pass)]) most = std::max(most, workspace_bytes(pass));
  }
  return most;
}

std::size_t Plan::workspace_bytes(Pass pass) const {
  return planned(*state_, pass).program.buffers.bytes() + planned(*state_, pass).kernel_bytes;
}

std::vector<StepRecord> Plan::steps(Pass pass) const {
  const auto lock = state_->transport->acquire();
  return planned(*state_, pass).executor.records();
}

}  // namespace flashjit::distributed
