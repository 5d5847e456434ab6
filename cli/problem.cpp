#include "problem.hpp"

#include <algorithm>

#include "fill.hpp"
#include "flashjit/dsl.hpp"
#include "lists.hpp"
#include "operands.hpp"
#include "safetensors.hpp"
#include "variant_flags.hpp"

namespace flashjit::cli {
namespace {

Tensors inputs_from(const ProblemFlags& flags, const Variant& variant, const Tensors& file,
                    std::uint64_t seed) {
  const std::vector<Input> used = variant.inputs();
  Tensors inputs;
  for (const Input& input : used) {
    const auto found = file.find(input.name());
    if (found == file.end()) continue;
    require_usable(found->second);
    inputs.insert(*found);
  }
  for (const auto& [name, rule] : parse_assignments("--fill", flags.fills)) {
    const auto input = std::ranges::find(used, name, &Input::name);
    if (input == used.end()) fail("--fill makes '{}', which no expression uses", name);
    if (inputs.contains(name)) fail("both --input and --fill give '{}'; expected one", name);
    inputs[name] = tensor_by_rule(*input, rule, seed);
  }
  return inputs;
}

Variant with_types_of(const Tensors& inputs, Variant variant) {
  for (const auto& [name, tensor] : inputs) {
    try {
      variant = variant.declare(Input(name, tensor.dtype, static_cast<int>(tensor.shape.size())));
    } catch (const InvalidArgument& error) {
      fail("{} is {} {}: {}", name, name_of(tensor.dtype), text_of(tensor.shape), error.what());
    }
  }
  return variant;
}

Tensor find(const std::map<std::string, Tensor>& tensors, const std::string& name) {
  const auto found = tensors.find(name);
  return found == tensors.end() ? Tensor() : found->second;
}

Descales descales_of(const std::map<std::string, Tensor>& operands) {
  return {find(operands, "q_descale"), find(operands, "k_descale"), find(operands, "v_descale")};
}

BlockLists lists_of(const std::map<std::string, Tensor>& operands) {
  return {find(operands, "indices"), find(operands, "counts"), find(operands, "full_indices"),
          find(operands, "full_counts")};
}

template <class Arguments>
Arguments shared_arguments(const Views& views, const Problem& problem) {
  return {.q = find(views.operands, "q"),
          .k = find(views.operands, "k"),
          .v = find(views.operands, "v"),
          .out = find(views.results, "out"),
          .lse = find(views.results, "lse"),
          .cu_seqlens_q = find(views.operands, "cu_seqlens_q"),
          .cu_seqlens_k = find(views.operands, "cu_seqlens_k"),
          .sinks = find(views.operands, "sinks"),
          .dropout_seed = find(views.operands, "dropout_seed"),
          .inputs = bindings_of(views.inputs),
          .scalars = problem.scalars,
          .lse_residual = find(views.results, "lse_residual"),
          .blocks = lists_of(views.operands)};
}

}  // namespace

Problem::Problem(const ProblemFlags& flags) : listed(flags.listed), seed(flags.seed.value_or(0)) {
  Tensors file = flags.input ? read_safetensors(*flags.input) : Tensors();
  variant = variant_from(flags, file);
  inputs = inputs_from(flags, variant, file, seed);
  variant = with_types_of(inputs, variant);
  // Last, since this fixes the types of the mask's inputs.
  if (flags.causal) variant = variant.mask(dsl::causal() && variant.mask());
  const bool fp8_cache = is_fp8(variant.key_dtype()) && !is_fp8(variant.dtype());
  if (fp8_cache && !flags.decode) {
    fail("a variant with 16-bit queries and fp8 keys needs --decode (for emit, --pass decode)");
  }
  if (flags.decode && variant.block_size().q > 1) {
    fail("decoding takes lists only for single queries; expected a block size of 1,N or none");
  }
  scalars = scalars_from(flags, variant);
  options = options_from(flags, inputs);

  rotary.interleaved = parse_choice("--rotary", flags.rotary.value_or("interleaved"),
                                    {"interleaved", "halves"}) == 0;
  rotary.advance_queries = !flags.hold_queries;

  const std::size_t in_file = file.size();
  Operands found = (flags.decode ? decode_operands_from : operands_from)(flags, variant, file);
  shape = found.shape;
  operands = std::move(found.tensors);
  operands.merge(take_lists(flags, variant, file));
  for (const auto& entry : file) {
    if (!inputs.contains(entry.first)) unused.push_back(entry.first);
  }
  if (flags.input && unused.size() == in_file) {
    fail("{} has none of q, k, v and the expressions' inputs; names are case-sensitive",
         *flags.input);
  }
}

void Problem::complete() {
  for (const Input& input : variant.inputs()) {
    if (inputs.contains(input.name())) continue;
    fail("the input '{0}' has no values; put a tensor '{0}' into --input, or use --fill {0}=RULE",
         input.name());
  }
  for (const Scalar& scalar : variant.scalars()) {
    if (scalar.fallback() || std::ranges::count(scalars, scalar.name(), &ScalarBinding::name) > 0) {
      continue;
    }
    fail("the scalar '{0}' has no value; use --scalar {0}=X", scalar.name());
  }
  for (auto& [name, tensor] : operands) {
    if (tensor.data.size() != tensor.bytes()) fill_random(tensor, name, seed);
  }
  complete_lists();
}

void Problem::complete_lists() {
  if (variant.block_size().q != 0 && !operands.contains("indices")) {
    operands.merge(random_lists(*this));
  }
}

Tensors Problem::results() const {
  const Layout layout = variant.layout();
  Tensors all{
      {"out", {variant.output_dtype(), query_extents(layout, shape, variant.value_head_dim())}},
      {"lse", {fp32, lse_extents(layout, shape)}},
      {"lse_residual", {fp32, lse_extents(layout, shape)}}};
  if (variant.max_score()) all["max_score"] = {fp32, lse_extents(layout, shape)};
  if (!options.backward) return all;
  for (const std::string& name : tensor_names(variant)) {
    all["d" + name] = {variant.dtype(), operands.at(name).shape};
  }
  if (variant.sinks()) all["dsinks"] = {fp32, {shape.heads}};
  for (const InputGradient& wanted : options.input_gradients) {
    if (!inputs.contains(wanted.name)) fail("--grad names '{}', which is no input", wanted.name);
    if (!all.emplace("d" + wanted.name, HostTensor{fp32, inputs.at(wanted.name).shape}).second) {
      fail("--grad {0} would give a second tensor 'd{0}'; expected a name of its own", wanted.name);
    }
  }
  return all;
}

std::vector<std::string> Problem::appended() const {
  std::vector<std::string> names;
  for (const std::string tensor : {"k", "v"}) {
    if (operands.contains(tensor + "_new")) names.push_back(tensor + "_cache");
  }
  return names;
}

std::string Problem::summary() const {
  std::string types(name_of(variant.dtype()));
  if (variant.key_dtype() != variant.dtype() || variant.value_dtype() != variant.dtype()) {
    types += fmt::format("/{}/{}", name_of(variant.key_dtype()), name_of(variant.value_dtype()));
  }
  std::string manner = options.decode ? ", decoding" : "";
  if (operands.contains("page_table")) {
    const int rows_axis = variant.layout() == Layout::bhsd ? 2 : 1;
    manner += fmt::format(" from pages of {}", operands.at("k_cache").shape[rows_axis]);
  }
  if (const auto [q_block, kv_block] = variant.block_size(); q_block != 0) {
    manner += fmt::format(", listed blocks of {} x {}", q_block, kv_block);
  }
  std::string sizes = std::to_string(variant.head_dim());
  if (variant.value_head_dim() != variant.head_dim()) {
    sizes += fmt::format("/{}", variant.value_head_dim());
  }
  return fmt::format("{} {}, head size {}, batch {}, {}/{} heads, {} x {} tokens{}", types,
                     name_of(variant.layout()), sizes, shape.batch, shape.heads, shape.kv_heads,
                     shape.seq_q, shape.seq_k, manner);
}

ForwardArguments Views::forward(const Problem& problem) const {
  auto arguments = shared_arguments<ForwardArguments>(*this, problem);
  arguments.descales = descales_of(operands);
  arguments.max_score = find(results, "max_score");
  return arguments;
}

DecodeArguments Views::decode(const Problem& problem) const {
  const auto operand = [&](const char* name) { return find(operands, name); };
  return {.q = operand("q"),
          .cache = {operand("k_cache"), operand("v_cache"), operand("cache_lengths"),
                    operand("cache_slots"), operand("left_padding"), operand("page_table")},
          .out = find(results, "out"),
          .lse = find(results, "lse"),
          .cu_seqlens_q = operand("cu_seqlens_q"),
          .k_new = operand("k_new"),
          .v_new = operand("v_new"),
          .cu_seqlens_new = operand("cu_seqlens_new"),
          .rotary = {operand("rotary_cos"), operand("rotary_sin"), problem.rotary.interleaved,
                     problem.rotary.advance_queries},
          .descales = descales_of(operands),
          .sinks = operand("sinks"),
          .inputs = bindings_of(inputs),
          .scalars = problem.scalars,
          .lse_residual = find(results, "lse_residual"),
          .max_score = find(results, "max_score"),
          .blocks = lists_of(operands)};
}

BackwardArguments Views::backward(const Problem& problem) const {
  auto arguments = shared_arguments<BackwardArguments>(*this, problem);
  arguments.dout = find(operands, "dout");
  arguments.dlse = find(operands, "dlse");
  arguments.dq = find(results, "dq");
  arguments.dk = find(results, "dk");
  arguments.dv = find(results, "dv");
  if (problem.variant.sinks()) arguments.dsinks = find(results, "dsinks");
  for (const InputGradient& wanted : problem.options.input_gradients) {
    arguments.dinputs.emplace_back(wanted.name, find(results, "d" + wanted.name));
  }
  return arguments;
}

std::map<std::string, Tensor> views_of(const Tensors& tensors) {
  std::map<std::string, Tensor> views;
  for (const auto& [name, tensor] : tensors) views[name] = tensor.view();
  return views;
}

std::vector<InputBinding> bindings_of(const std::map<std::string, Tensor>& tensors) {
  std::vector<InputBinding> bindings;
  bindings.reserve(tensors.size());
  for (const auto& [name, tensor] : tensors) bindings.emplace_back(name, tensor);
  return bindings;
}

}  // namespace flashjit::cli
