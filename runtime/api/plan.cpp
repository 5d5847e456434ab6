#include "flashjit/plan.hpp"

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

std::size_t PlanState::mask_bytes(const ForwardArguments& arguments,
                                  const BindingLists& lists) const {
  return executable->mask_bytes(translator.translate_mask(arguments, lists));
}

PreparedMask PlanState::prepare_mask(const ForwardArguments& arguments, const BindingLists& lists,
                                     Workspace memory, Stream stream) const {
  const ForwardCall call = translator.translate_mask(arguments, lists);
  check_workspace(memory, memory.bytes);
  device->check_residence("the mask's memory", memory.data);
  executable->prepare_mask(call, memory, stream);
  return {memory, translator.mask_key().of(call.problem, call.bindings, memory)};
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

PreparedMask Plan::prepare_mask(const ForwardArguments& arguments, Workspace memory,
                                Stream stream) const {
  return state_->prepare_mask(arguments, detail::lists_of(arguments), memory, stream);
}

std::size_t Plan::mask_bytes(const ForwardArguments& arguments) const {
  return state_->mask_bytes(arguments, detail::lists_of(arguments));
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
