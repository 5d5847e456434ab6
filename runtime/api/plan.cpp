#include "flashjit/plan.hpp"

#include <tuple>
#include <utility>

#include "runtime/api/plan_state.hpp"
#include "runtime/arguments/check_cache.hpp"
#include "support/fail.hpp"

namespace flashjit {
namespace detail {

void check_workspace(Workspace workspace, std::size_t needed) {
  constexpr std::size_t kWorkspaceAlignment = 256;
  if (needed == 0) return;
  if (workspace.bytes < needed) {
    fail(
        "the workspace has {} bytes; expected at least {}, as Plan::workspace_bytes(arguments) "
        "says",
        workspace.bytes, needed);
  }
  if (workspace.data == nullptr) fail("the workspace has null data; expected {} bytes", needed);
  if (reinterpret_cast<std::uintptr_t>(workspace.data) % kWorkspaceAlignment != 0) {
    fail("the workspace is misaligned; expected an alignment of {} bytes", kWorkspaceAlignment);
  }
}

namespace {

using Named = std::pair<std::string_view, const Tensor*>;

/// Those that every pass has, and `others`.
template <class Arguments>
void check_residence(const Device& device, const Arguments& a, const BindingLists& lists,
                     Workspace workspace, std::initializer_list<Named> others) {
  const auto check = [&](std::string_view name, const Tensor& tensor) {
    if (tensor.data != nullptr) device.check_residence(name, tensor.data);
  };
  check("q", a.q);
  check("out", a.out);
  check("lse", a.lse);
  check("lse_residual", a.lse_residual);
  check("cu_seqlens_q", a.cu_seqlens_q);
  check("sinks", a.sinks);
  for (const auto& [name, tensor] : others) check(name, *tensor);
  for (const BindingList<Tensor>& list : {lists.inputs, lists.dinputs}) {
    for (std::size_t i = 0; i < list.size(); ++i) std::apply(check, list[i]);
  }
  device.check_residence("the workspace", workspace.data);
}

}  // namespace

void PlanState::run(const ForwardArguments& a, const BindingLists& lists, Workspace workspace,
                    Stream stream) const {
  device->report_faults();
  const ForwardCall call = translator.translate(a, lists);
  if (a.out.num_elements() == 0) return;
  check_workspace(workspace, executable->workspace_bytes(call));
  check_residence(*device, a, lists, workspace,
                  {{"k", &a.k},
                   {"v", &a.v},
                   {"cu_seqlens_k", &a.cu_seqlens_k},
                   {"dropout_seed", &a.dropout_seed},
                   {"previous.out", &a.previous.out},
                   {"previous.lse", &a.previous.lse},
                   {"previous.lse_residual", &a.previous.lse_residual},
                   {"descales.q", &a.descales.q},
                   {"descales.k", &a.descales.k},
                   {"descales.v", &a.descales.v}});
  executable->forward(call, workspace.data, stream);
}

void PlanState::run(const BackwardArguments& a, const BindingLists& lists, Workspace workspace,
                    Stream stream) const {
  device->report_faults();
  const BackwardCall call = translator.translate(a, lists);
  check_workspace(workspace, executable->workspace_bytes(call));
  check_residence(*device, a, lists, workspace,
                  {{"k", &a.k},
                   {"v", &a.v},
                   {"cu_seqlens_k", &a.cu_seqlens_k},
                   {"dropout_seed", &a.dropout_seed},
                   {"dout", &a.dout},
                   {"dlse", &a.dlse},
                   {"dq", &a.dq},
                   {"dk", &a.dk},
                   {"dv", &a.dv},
                   {"dsinks", &a.dsinks}});
  executable->backward(call, workspace.data, stream);
}

void PlanState::run(const DecodeArguments& a, const BindingLists& lists, Workspace workspace,
                    Stream stream) const {
  device->report_faults();
  const DecodeCall call = translator.translate(a, lists);
  if (a.out.num_elements() == 0 && a.k_new.num_elements() == 0) return;
  check_workspace(workspace, executable->workspace_bytes(call));
  check_residence(*device, a, lists, workspace,
                  {{"cache.k", &a.cache.k},
                   {"cache.v", &a.cache.v},
                   {"cache.lengths", &a.cache.lengths},
                   {"cache.slots", &a.cache.slots},
                   {"cache.left_padding", &a.cache.left_padding},
                   {"cache.page_table", &a.cache.page_table},
                   {"k_new", &a.k_new},
                   {"v_new", &a.v_new},
                   {"cu_seqlens_new", &a.cu_seqlens_new},
                   {"rotary.cos", &a.rotary.cos},
                   {"rotary.sin", &a.rotary.sin},
                   {"descales.q", &a.descales.q},
                   {"descales.k", &a.descales.k},
                   {"descales.v", &a.descales.v}});
  executable->decode(call, workspace.data, stream);
}

}  // namespace detail

Plan::Plan(std::shared_ptr<const detail::PlanState> state) : state_(std::move(state)) {}

void Plan::forward(const ForwardArguments& arguments, Workspace workspace, Stream stream) const {
  state_->run(arguments, detail::lists_of(arguments), workspace, stream);
}

void Plan::backward(const BackwardArguments& arguments, Workspace workspace, Stream stream) const {
  state_->run(arguments, detail::lists_of(arguments), workspace, stream);
}

void Plan::decode(const DecodeArguments& arguments, Workspace workspace, Stream stream) const {
  state_->run(arguments, detail::lists_of(arguments), workspace, stream);
}

void Plan::check_cache(const DecodeArguments& arguments, Stream stream) const {
  const detail::DecodeCall call = state_->translator.translate(arguments);
  state_->device->synchronize(stream);
  state_->device->report_faults();
  detail::check_cache(*state_->device, state_->analysis, call);
}

std::size_t Plan::workspace_bytes() const { return state_->workspace_bytes; }

std::size_t Plan::workspace_bytes(const ForwardArguments& arguments) const {
  return state_->executable->workspace_bytes(state_->translator.translate(arguments));
}

std::size_t Plan::workspace_bytes(const BackwardArguments& arguments) const {
  return state_->executable->workspace_bytes(state_->translator.translate(arguments));
}

std::size_t Plan::workspace_bytes(const DecodeArguments& arguments) const {
  return state_->executable->workspace_bytes(state_->translator.translate(arguments));
}

const Variant& Plan::variant() const { return state_->analysis.variant; }

}  // namespace flashjit
