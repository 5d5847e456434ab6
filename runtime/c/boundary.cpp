#include "runtime/c/boundary.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

namespace flashjit::detail::c {
namespace {

// The C constants are the C++ ones in order, with room for "not given" before the types.
static_assert(FLASHJIT_BOOL == static_cast<int>(DType::boolean) + 1);
static_assert(FLASHJIT_E5M2 == static_cast<int>(DType::e5m2) + 1);
static_assert(FLASHJIT_DEVICE_CPU == static_cast<int>(DeviceKind::cpu));
static_assert(FLASHJIT_KERNELS_PORTABLE == static_cast<int>(Kernels::portable));
static_assert(FLASHJIT_BACKWARD_SPLIT == static_cast<int>(BackwardForm::split));
static_assert(FLASHJIT_LAYOUT_THD == static_cast<int>(Layout::thd));
static_assert(FLASHJIT_MAX_RANK == Tensor::kMaxRank);

// No struct will grow this large, so a size beyond it was never set.
constexpr std::size_t kLargestStruct = 1 << 14;

template <class Enum>
Enum to_enum(int value, Enum last, std::string_view name, std::string_view prefix) {
  if (value < 0 || value > static_cast<int>(last)) {
    fail("{} is {}; expected one of the {} constants", name, value, prefix);
  }
  return static_cast<Enum>(value);
}

void check_bits(int value, int known, std::string_view name, std::string_view prefix) {
  if ((value & ~known) != 0) fail("{} is {}; expected {} constants or-ed", name, value, prefix);
}

// A real scalar accepts an integer too, so every whole number can travel as one.
Number to_number(double value) {
  const bool negative_zero = value == 0 && std::signbit(value);
  const bool whole = std::abs(value) <= 0x1p53 && value == std::trunc(value) && !negative_zero;
  return whole ? Number(static_cast<std::int64_t>(value)) : Number(value);
}

Segment to_segment(std::int64_t start, std::int64_t total) {
  return {.start = start, .total = total == 0 ? std::nullopt : std::optional(total)};
}

const char* entry_name(const char* name, std::string_view list) {
  if (name == nullptr) fail("an entry of {} has a null name", list);
  return name;
}

Descales to_descales(const flashjit_descales& given) {
  return {.q = to_tensor(given.q, "descales.q"),
          .k = to_tensor(given.k, "descales.k"),
          .v = to_tensor(given.v, "descales.v")};
}

/// The members that every pass has.
template <class Arguments, class Given>
Call<Arguments> common_call(const Given& given) {
  Call<Arguments> call;
  Arguments& arguments = call.arguments;
  arguments.q = to_tensor(given.q, "q");
  arguments.out = to_tensor(given.out, "out");
  arguments.lse = to_tensor(given.lse, "lse");
  arguments.lse_residual = to_tensor(given.lse_residual, "lse_residual");
  arguments.cu_seqlens_q = to_tensor(given.cu_seqlens_q, "cu_seqlens_q");
  arguments.sinks = to_tensor(given.sinks, "sinks");
  const flashjit_block_lists& blocks = given.blocks;
  arguments.blocks = {to_tensor(blocks.indices, "blocks.indices"),
                      to_tensor(blocks.counts, "blocks.counts"),
                      to_tensor(blocks.full_indices, "blocks.full_indices"),
                      to_tensor(blocks.full_counts, "blocks.full_counts")};
  call.lists.inputs = to_inputs(given.inputs, given.num_inputs, "inputs");
  call.lists.scalars = to_scalars(given.scalars, given.num_scalars);
  if (given.has_scale != 0) {
    arguments.scale = given.scale;
  } else if (given.scale != 0) {
    fail("scale is {} but has_scale is 0; set both or neither", given.scale);
  }
  return call;
}

/// The members that the forward and the backward pass share.
template <class Arguments, class Given>
Call<Arguments> shared_call(const Given& given) {
  auto call = common_call<Arguments>(given);
  Arguments& arguments = call.arguments;
  arguments.k = to_tensor(given.k, "k");
  arguments.v = to_tensor(given.v, "v");
  arguments.cu_seqlens_k = to_tensor(given.cu_seqlens_k, "cu_seqlens_k");
  arguments.dropout_seed = to_tensor(given.dropout_seed, "dropout_seed");
  const flashjit_placement& at = given.placement;
  arguments.placement = {.q = to_segment(at.q_start, at.q_total),
                         .kv = to_segment(at.kv_start, at.kv_total),
                         .batch_offset = at.batch_offset,
                         .head_offset = at.head_offset};
  const auto& [data, bytes, key] = given.prepared_mask;
  arguments.prepared_mask = {{data, bytes}, key};
  return call;
}

}  // namespace

Tensor to_tensor(const flashjit_tensor& tensor, std::string_view name) {
  if (tensor.dtype == FLASHJIT_NOT_GIVEN && tensor.data == nullptr && tensor.rank == 0) return {};
  if (tensor.dtype < FLASHJIT_BOOL || tensor.dtype > FLASHJIT_E5M2) {
    fail("{} has the dtype {}; expected a constant from FLASHJIT_BOOL to FLASHJIT_E5M2", name,
         tensor.dtype);
  }
  if (tensor.rank < 0 || tensor.rank > FLASHJIT_MAX_RANK) {
    fail("{} has the rank {}; expected 0 to {}", name, tensor.rank, FLASHJIT_MAX_RANK);
  }
  const auto rank = static_cast<std::size_t>(tensor.rank);
  try {
    return {tensor.data, static_cast<DType>(tensor.dtype - 1), std::span(tensor.shape, rank),
            std::span(tensor.strides, rank)};
  } catch (const InvalidArgument& error) {
    fail("{}: {}", name, error.what());
  }
}

BindingList<Tensor> to_inputs(const flashjit_input* first, std::size_t count,
                              std::string_view list) {
  for (const flashjit_input& input : array_of(first, count, list)) entry_name(input.name, list);
  return {first, count, [](const void* array, std::size_t index) -> BindingList<Tensor>::Entry {
            const flashjit_input& input = static_cast<const flashjit_input*>(array)[index];
            return {input.name, to_tensor(input.tensor, input.name)};
          }};
}

int to_int(std::int64_t value, std::string_view name) {
  if (!std::in_range<int>(value)) fail("{} is {}, which does not fit in 32 bits", name, value);
  return static_cast<int>(value);
}

BindingList<Number> to_scalars(const flashjit_scalar* scalars, std::size_t count) {
  return {array_of(scalars, count, "scalars").data(), count,
          [](const void* array, std::size_t index) -> BindingList<Number>::Entry {
            const flashjit_scalar& scalar = static_cast<const flashjit_scalar*>(array)[index];
            return {entry_name(scalar.name, "scalars"), to_number(scalar.value)};
          }};
}

void copy_struct(const void* given, std::size_t first_size, std::span<std::byte> copy,
                 std::string_view name) {
  std::size_t size = 0;
  std::memcpy(&size, given, sizeof size);
  if (size < first_size || size > kLargestStruct) {
    fail("{}: struct_size is {}; set it to the sizeof of the struct, {}", name, size, copy.size());
  }
  const std::size_t known_size = std::min(size, copy.size());
  std::memcpy(copy.data(), given, known_size);
  const std::span bytes(static_cast<const unsigned char*>(given), size);
  if (std::ranges::any_of(bytes.subspan(known_size), [](unsigned char b) { return b != 0; })) {
    fail("{} sets a member that this release of flashjit does not know; update the library", name);
  }
}

Call<ForwardArguments> to_call(const flashjit_forward_arguments* pointer) {
  const auto given =
      checked(pointer, "arguments", offsetof(flashjit_forward_arguments, lse_residual));
  auto call = shared_call<ForwardArguments>(given);
  ForwardArguments& arguments = call.arguments;
  arguments.previous = {
      .out = to_tensor(given.previous_out, "previous_out"),
      .lse = to_tensor(given.previous_lse, "previous_lse"),
      .lse_residual = to_tensor(given.previous_lse_residual, "previous_lse_residual")};
  arguments.partial = given.partial != 0;
  arguments.descales = to_descales(given.descales);
  arguments.max_score = to_tensor(given.max_score, "max_score");
  return call;
}

Call<BackwardArguments> to_call(const flashjit_backward_arguments* pointer) {
  const auto given =
      checked(pointer, "arguments", offsetof(flashjit_backward_arguments, lse_residual));
  auto call = shared_call<BackwardArguments>(given);
  BackwardArguments& arguments = call.arguments;
  arguments.dout = to_tensor(given.dout, "dout");
  arguments.dlse = to_tensor(given.dlse, "dlse");
  arguments.dq = to_tensor(given.dq, "dq");
  arguments.dk = to_tensor(given.dk, "dk");
  arguments.dv = to_tensor(given.dv, "dv");
  arguments.dsinks = to_tensor(given.dsinks, "dsinks");
  call.lists.dinputs = to_inputs(given.dinputs, given.num_dinputs, "dinputs");
  const int bits = given.accumulate;
  check_bits(bits, FLASHJIT_ACCUMULATE_DQ | FLASHJIT_ACCUMULATE_DKV | FLASHJIT_ACCUMULATE_INPUTS,
             "accumulate", "FLASHJIT_ACCUMULATE_");
  arguments.accumulate = {.dq = (bits & FLASHJIT_ACCUMULATE_DQ) != 0,
                          .dkv = (bits & FLASHJIT_ACCUMULATE_DKV) != 0,
                          .inputs = (bits & FLASHJIT_ACCUMULATE_INPUTS) != 0};
  return call;
}

Call<DecodeArguments> to_call(const flashjit_decode_arguments* pointer) {
  const auto given =
      checked(pointer, "arguments", offsetof(flashjit_decode_arguments, lse_residual));
  auto call = common_call<DecodeArguments>(given);
  DecodeArguments& arguments = call.arguments;
  const flashjit_kv_cache& cache = given.cache;
  arguments.cache = {.k = to_tensor(cache.k, "cache.k"),
                     .v = to_tensor(cache.v, "cache.v"),
                     .lengths = to_tensor(cache.lengths, "cache.lengths"),
                     .slots = to_tensor(cache.slots, "cache.slots"),
                     .left_padding = to_tensor(cache.left_padding, "cache.left_padding"),
                     .page_table = to_tensor(cache.page_table, "cache.page_table")};
  arguments.k_new = to_tensor(given.k_new, "k_new");
  arguments.v_new = to_tensor(given.v_new, "v_new");
  arguments.cu_seqlens_new = to_tensor(given.cu_seqlens_new, "cu_seqlens_new");
  arguments.rotary = {.cos = to_tensor(given.rotary.cos, "rotary.cos"),
                      .sin = to_tensor(given.rotary.sin, "rotary.sin"),
                      .interleaved = given.rotary.halves == 0,
                      .advance_queries = given.rotary.fixed_queries == 0};
  arguments.descales = to_descales(given.descales);
  arguments.max_score = to_tensor(given.max_score, "max_score");
  return call;
}

AppendArguments to_append(const flashjit_append_arguments* pointer) {
  const auto given = checked(pointer, "arguments");
  return {.k_new = to_tensor(given.k_new, "k_new"),
          .v_new = to_tensor(given.v_new, "v_new"),
          .k_cache = to_tensor(given.k_cache, "k_cache"),
          .v_cache = to_tensor(given.v_cache, "v_cache"),
          .slot_mapping = to_tensor(given.slot_mapping, "slot_mapping"),
          .k_descale = to_tensor(given.k_descale, "k_descale"),
          .v_descale = to_tensor(given.v_descale, "v_descale"),
          .layout = to_enum(given.layout, Layout::thd, "layout", "FLASHJIT_LAYOUT_"),
          .allow_repeats = given.allow_repeats != 0};
}

MergeArguments to_merge(const flashjit_merge_arguments& given) {
  return {
      .out = to_tensor(given.out, "out"),
      .lse = to_tensor(given.lse, "lse"),
      .lse_residual = to_tensor(given.lse_residual, "lse_residual"),
      .layout = to_enum(to_int(given.layout, "layout"), Layout::thd, "layout", "FLASHJIT_LAYOUT_")};
}

Partial to_partial(const flashjit_partial& given) {
  return {to_tensor(given.out, "a part's out"), to_tensor(given.lse, "a part's lse"),
          to_tensor(given.lse_residual, "a part's lse_residual")};
}

PlanOptions to_plan_options(const flashjit_plan_options& options) {
  check_bits(options.passes, FLASHJIT_PASS_FORWARD | FLASHJIT_PASS_BACKWARD | FLASHJIT_PASS_DECODE,
             "passes", "FLASHJIT_PASS_");
  PlanOptions result;
  result.forward = options.passes == 0 || (options.passes & FLASHJIT_PASS_FORWARD) != 0;
  result.backward = (options.passes & FLASHJIT_PASS_BACKWARD) != 0;
  result.decode = (options.passes & FLASHJIT_PASS_DECODE) != 0;
  result.num_splits = options.num_splits;
  result.batch_invariant = options.batch_invariant != 0;
  result.backward_form =
      to_enum(options.backward_form, BackwardForm::split, "backward_form", "FLASHJIT_BACKWARD_");
  result.deterministic = options.deterministic != 0;
  result.kernels = to_enum(options.kernels, Kernels::portable, "kernels", "FLASHJIT_KERNELS_");
  result.allow_tf32 = options.allow_tf32 != 0;
  result.sm_margin = options.sm_margin;
  for (const flashjit_setting& gradient :
       array_of(options.input_gradients, options.num_input_gradients, "input_gradients")) {
    result.input_gradients.push_back(
        {.name = entry_name(gradient.name, "input_gradients"), .max_elements = gradient.value});
  }
  for (const flashjit_setting& setting : array_of(options.config, options.num_config, "config")) {
    const std::string name = entry_name(setting.name, "config");
    if (!result.config.emplace(name, to_int(setting.value, name)).second) {
      fail("config sets '{}' twice", name);
    }
  }
  return result;
}

EngineOptions to_engine_options(const flashjit_engine_options* given) {
  if (given == nullptr) return {};
  const flashjit_engine_options& options = checked(given, "options");
  return {.device = to_enum(options.device, DeviceKind::cpu, "device", "FLASHJIT_DEVICE_"),
          .device_index = options.device_index,
          .cache_dir = options.cache_dir == nullptr ? "" : options.cache_dir,
          .cpu_threads = to_int(options.cpu_threads, "cpu_threads")};
}

}  // namespace flashjit::detail::c
