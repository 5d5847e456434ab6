#include "runtime/arguments/translate.hpp"

#include <cmath>
#include <limits>

#include "support/dtype.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

fj::Side side_of(std::string_view name, const Segment& segment, std::int64_t rows) {
  if (segment.start < 0 || segment.start > fj::kMaxLength - rows) {
    fail("{}.start is {}; expected from 0 to {}, for {} rows", name, segment.start,
         fj::kMaxLength - rows, rows);
  }
  const std::int64_t end = segment.start + rows;
  const std::int64_t total = segment.total.value_or(end);
  if (total < end || total > fj::kMaxLength) {
    fail("{}.total is {}; expected from {}, where the segment ends, to {}", name, total, end,
         fj::kMaxLength);
  }
  return {nullptr, static_cast<int>(rows), static_cast<int>(segment.start),
          static_cast<int>(total)};
}

int offset_of(std::string_view name, std::int64_t offset, int count, int limit) {
  if (offset < 0 || offset > limit - count) {
    fail("{} is {}; expected from 0 to {}", name, offset, limit - count);
  }
  return static_cast<int>(offset);
}

void pack(const Views& views, const Tensor& cu_seqlens_q, const Tensor& cu_seqlens_k,
          fj::Problem& problem) {
  problem.q.cu_seqlens = views.boundaries("cu_seqlens_q", cu_seqlens_q);
  problem.kv.cu_seqlens = views.boundaries("cu_seqlens_k", cu_seqlens_k);
  if (cu_seqlens_k.shape[0] != cu_seqlens_q.shape[0]) {
    fail("cu_seqlens_k has {} entries; expected {}, as cu_seqlens_q has", cu_seqlens_k.shape[0],
         cu_seqlens_q.shape[0]);
  }
  problem.batch = static_cast<int>(cu_seqlens_q.shape[0] - 1);
}

fj::PerHead per_head(const Views& views, std::string_view name, const Tensor& tensor) {
  views.check_memory(name, tensor);
  const int size = static_cast<int>(tensor.shape[0]);
  return {tensor.data, size > 1 ? tensor.strides[0] : 1, size, float_type(tensor.dtype)};
}

fj::PerHead sink_gradients(const Views& views, const Tensor& tensor, const fj::PerHead& sinks) {
  check_type("dsinks", tensor, fp32, fp32);
  if (tensor.rank != 1 || tensor.shape[0] != sinks.size) {
    fail("dsinks has the shape {}; expected [{}], as sinks has", shape_text(tensor), sinks.size);
  }
  const fj::PerHead view = per_head(views, "dsinks", tensor);
  if (view.stride == 0) fail("dsinks is written, but has the stride 0; expected at least 1");
  return view;
}

fj::Descale descale_of(const Views& views, std::string_view name, const Tensor& tensor,
                       DType scaled, const fj::Problem& problem) {
  if (!tensor.given()) return {};
  if (!is_fp8(scaled)) {
    fail("{} is given for a tensor of {}; expected it to be left out, as only fp8 has one", name,
         name_of(scaled));
  }
  check_type(name, tensor, fp32, fp32);
  if (tensor.rank != 2 || tensor.shape[0] != problem.batch || tensor.shape[1] != problem.kv_heads) {
    fail("{} has the shape {}; expected [{}, {}], that is [batch, kv_heads]", name,
         shape_text(tensor), problem.batch, problem.kv_heads);
  }
  if (problem.batch == 0) return {};
  views.check_memory(name, tensor);
  return {static_cast<const float*>(tensor.data), problem.batch > 1 ? tensor.strides[0] : 0,
          problem.kv_heads > 1 ? tensor.strides[1] : 0};
}

fj::Dropout dropout_at(double rate, const void* seed) {
  return {static_cast<const fj::u64*>(seed), static_cast<fj::u32>(rate * 0x1p32),
          static_cast<float>(1 / (1 - rate))};
}

}  // namespace

Translator::Translator(const Analysis& analysis, const PlanOptions& options, const Device& device)
    : views_(analysis.variant.layout(), device.row_alignment(), device),
      cache_views_(views_.packed() ? Layout::bshd : views_.layout(), device.row_alignment(),
                   device),
      variant_(analysis.variant),
      options_(options),
      binder_(analysis, options.input_gradients),
      mask_key_(analysis) {}

fj::Rows Translator::operand(std::string_view name, const Tensor& tensor, Extents extents,
                             int width, bool may_be_fp32) const {
  check_type(name, tensor, variant_.dtype(), may_be_fp32 ? fp32 : variant_.dtype());
  return views_.vectors(name, tensor, extents, width, Access::read);
}

fj::Rows Translator::result(std::string_view name, const Tensor& tensor, Extents extents, int width,
                            std::string_view reason) const {
  check_type(name, tensor, reason.empty() ? variant_.output_dtype() : fp32, fp32, reason);
  return views_.vectors(name, tensor, extents, width, Access::write);
}

fj::Rows Translator::values_in(const fj::Rows& k, const Tensor& v) {
  refuse_if_given("v", v, "the variant has values_in_keys");
  return k;
}

fj::PerHead Translator::sinks(const Tensor& tensor, const fj::Problem& problem) const {
  if (!variant_.sinks()) {
    refuse_if_given("sinks", tensor, "the variant has no sinks");
    return {};
  }
  if (!tensor.given()) fail("sinks is missing; expected one logit for each query head");
  if (tensor.dtype != fp16 && tensor.dtype != bf16 && tensor.dtype != fp32) {
    fail("sinks has the type {}; expected fp16, bf16 or fp32", name_of(tensor.dtype));
  }
  const int needed = problem.head_offset + problem.heads;
  if (tensor.rank != 1 || tensor.shape[0] < needed || tensor.shape[0] > fj::kMaxHeads) {
    fail("sinks has the shape {}; expected [all query heads], from {} to {}", shape_text(tensor),
         needed, fj::kMaxHeads);
  }
  return per_head(views_, "sinks", tensor);
}

fj::Dropout Translator::dropout(const Tensor& seed) const {
  if (variant_.dropout() == 0) {
    refuse_if_given("dropout_seed", seed, "the variant has no dropout");
    return dropout_at(0, nullptr);
  }
  check_type("dropout_seed", seed, DType::int64, DType::int64, ", as the variant has dropout");
  if (seed.rank != 1 || seed.shape[0] != 2) {
    fail("dropout_seed has the shape {}; expected [2]: a seed and an offset", shape_text(seed));
  }
  views_.check_memory("dropout_seed", seed);
  check_contiguous("dropout_seed", seed);
  return dropout_at(variant_.dropout(), seed.data);
}

float Translator::scale(std::optional<double> given) const {
  const double factor = given.value_or(variant_.scale());
  if (!(std::abs(factor) <= std::numeric_limits<float>::max())) {
    fail("scale is {}; expected a finite number that fp32 holds", factor);
  }
  return static_cast<float>(factor);
}

fj::Descales Translator::descales(const Descales& given, const fj::Problem& problem) const {
  return {descale_of(views_, "descales.q", given.q, variant_.dtype(), problem),
          descale_of(views_, "descales.k", given.k, variant_.key_dtype(), problem),
          descale_of(views_, "descales.v", given.v, variant_.value_dtype(), problem)};
}

template <class Arguments, class Call>
Translator::Sides Translator::translate_shared(const Arguments& arguments,
                                               const BindingLists& lists, Call& call) const {
  check_type("q", arguments.q, variant_.dtype(), variant_.dtype());
  check_type("k", arguments.k, variant_.dtype(), variant_.dtype());
  const Extents q = views_.extents_of("q", arguments.q);
  Extents kv = views_.extents_of("k", arguments.k);
  kv.batch = q.batch;
  call.q = operand("q", arguments.q, q, variant_.head_dim());
  call.k = operand("k", arguments.k, kv, variant_.head_dim());
  if (q.heads % kv.heads != 0) {
    fail("k has {} heads; expected a divisor of the {} heads of q", kv.heads, q.heads);
  }

  fj::Problem& problem = call.problem;
  const Placement& placement = arguments.placement;
  problem.q = side_of("placement.q", placement.q, q.rows);
  problem.kv = side_of("placement.kv", placement.kv, kv.rows);
  problem.batch = static_cast<int>(q.batch);
  problem.heads = static_cast<int>(q.heads);
  problem.kv_heads = static_cast<int>(kv.heads);
  if (views_.packed()) {
    pack(views_, arguments.cu_seqlens_q, arguments.cu_seqlens_k, problem);
  } else {
    refuse_if_given("cu_seqlens_q", arguments.cu_seqlens_q, "the layout is not thd");
    refuse_if_given("cu_seqlens_k", arguments.cu_seqlens_k, "the layout is not thd");
  }
  problem.batch_offset =
      offset_of("placement.batch_offset", placement.batch_offset, problem.batch, fj::kMaxLength);
  problem.head_offset =
      offset_of("placement.head_offset", placement.head_offset, problem.heads, fj::kMaxHeads);
  problem.scale = scale(arguments.scale);
  problem.dropout = dropout(arguments.dropout_seed);

  binder_.bind_inputs(views_, lists.inputs, problem, call.bindings);
  binder_.bind_scalars(lists.scalars, call.bindings);
  return {q, kv};
}

template <class Arguments, class Call>
void Translator::translate_sparsity(const Arguments& arguments, Call& call) const {
  call.problem.lists = block_lists(arguments.blocks, call.problem);
  const auto& [memory, key] = arguments.prepared_mask;
  if (key == 0 && memory.data == nullptr) return;
  if (key != mask_key_.of(call.problem, call.bindings, memory)) {
    fail(
        "prepared_mask was made for another call; expected the same mask, inputs, scalars, lengths "
        "and batch size");
  }
  call.prepared_mask = memory;
}

ForwardCall Translator::translate_mask(const ForwardArguments& arguments,
                                       const BindingLists& lists) const {
  if (!options_.forward && !options_.backward)
    fail("decoding takes no prepared mask; expected PlanOptions::forward or backward");
  ForwardCall call{};
  translate_shared(arguments, lists, call);
  return call;
}

fj::LseRows Translator::log_sum_exps(bool is_previous, const Tensor& lse, const Tensor& residual,
                                     Extents extents, Access access) const {
  const std::string_view name = is_previous ? "previous.lse" : "lse";
  const std::string_view other = is_previous ? "previous.lse_residual" : "lse_residual";
  if (access == Access::write && !lse.given()) {
    refuse_if_given(other, residual, "lse is not given");
    return {};
  }
  fj::LseRows rows{views_.numbers(name, lse, extents, access), {}};
  if (!residual.given()) return rows;
  rows.residual = views_.numbers(other, residual, extents, access);
  check_apart({other, rows.residual}, {{name, rows.rounded}}, views_.placeholder());
  return rows;
}

fj::Rows Translator::max_scores(const Tensor& tensor, Extents extents,
                                const fj::LseRows& lse) const {
  if (!variant_.max_score()) {
    refuse_if_given("max_score", tensor, "the variant has no max_score");
    return {};
  }
  const fj::Rows view = views_.numbers("max_score", tensor, extents, Access::write);
  if (tensor.num_elements() > 0) check_contiguous("max_score", tensor);
  check_apart({"max_score", view}, {{"lse", lse.rounded}, {"lse_residual", lse.residual}},
              views_.placeholder());
  return view;
}

void Translator::continue_from(const Partial& previous, Extents extents, ForwardCall& call) const {
  check_type("previous.out", previous.out, fp32, fp32, ", as it is a partial result");
  call.previous_out = views_.vectors("previous.out", previous.out, extents,
                                     variant_.value_head_dim(), Access::read);
  call.previous_lse =
      log_sum_exps(true, previous.lse, previous.lse_residual, extents, Access::read);
  check_same_or_apart({"previous.out", call.previous_out}, {"out", call.out}, views_.placeholder());
  check_same_or_apart({"previous.lse", call.previous_lse.rounded}, {"lse", call.lse.rounded},
                      views_.placeholder());
  if (call.lse.residual.data == nullptr) return;
  check_type("previous.lse_residual", previous.lse_residual, fp32, fp32,
             ", as lse_residual is given");
  check_same_or_apart({"previous.lse_residual", call.previous_lse.residual},
                      {"lse_residual", call.lse.residual}, views_.placeholder());
}

ForwardCall Translator::translate(const ForwardArguments& arguments,
                                  const BindingLists& lists) const {
  if (!options_.forward) fail("the forward pass was not planned; expected PlanOptions::forward");
  ForwardCall call{};
  const auto [q, kv] = translate_shared(arguments, lists, call);
  translate_sparsity(arguments, call);
  if (variant_.values_in_keys()) {
    call.v = values_in(call.k, arguments.v);
  } else {
    check_type("v", arguments.v, variant_.value_dtype(), variant_.value_dtype());
    call.v =
        is_fp8(variant_.value_dtype())
            ? views_.columns("v", arguments.v, kv, variant_.value_head_dim(), call.v_column_stride)
            : views_.vectors("v", arguments.v, kv, variant_.value_head_dim(), Access::read);
  }
  call.descales = descales(arguments.descales, call.problem);
  const bool partial = arguments.partial;
  call.out = result("out", arguments.out, q, variant_.value_head_dim(),
                    partial ? ", as partial is set" : "");
  check_apart({"out", call.out}, {{"q", call.q}, {"k", call.k}, {"v", call.v}},
              views_.placeholder());
  if (partial) check_type("lse", arguments.lse, fp32, fp32, ", as partial is set");
  call.lse = log_sum_exps(false, arguments.lse, arguments.lse_residual, q, Access::write);
  call.max_score = max_scores(arguments.max_score, q, call.lse);
  if (arguments.previous.given()) continue_from(arguments.previous, q, call);
  if (!partial || arguments.sinks.given()) call.sinks = sinks(arguments.sinks, call.problem);
  if (partial) call.sinks = {};
  return call;
}

BackwardCall Translator::translate(const BackwardArguments& arguments,
                                   const BindingLists& lists) const {
  if (!options_.backward) fail("the backward pass was not planned; expected PlanOptions::backward");
  BackwardCall call{};
  const auto [q, kv] = translate_shared(arguments, lists, call);
  translate_sparsity(arguments, call);
  const bool has_v = !variant_.values_in_keys();
  call.v = !has_v ? values_in(call.k, arguments.v)
                  : operand("v", arguments.v, kv, variant_.value_head_dim());
  call.out = operand("out", arguments.out, q, variant_.value_head_dim(), true);
  call.dout = operand("dout", arguments.dout, q, variant_.value_head_dim());
  call.lse = log_sum_exps(false, arguments.lse, arguments.lse_residual, q, Access::read);
  if (arguments.dlse.given()) call.dlse = views_.numbers("dlse", arguments.dlse, q, Access::read);

  call.accumulate = arguments.accumulate;
  const std::string_view adds_dq = call.accumulate.dq ? ", as accumulate.dq is set" : "";
  const std::string_view adds_dkv = call.accumulate.dkv ? ", as accumulate.dkv is set" : "";
  call.dq = result("dq", arguments.dq, q, variant_.head_dim(), adds_dq);
  call.dk = result("dk", arguments.dk, kv, variant_.head_dim(), adds_dkv);
  if (!has_v) refuse_if_given("dv", arguments.dv, "with values_in_keys, dk has the whole gradient");
  if (has_v) call.dv = result("dv", arguments.dv, kv, variant_.value_head_dim(), adds_dkv);
  const Named dq{"dq", call.dq};
  const Named dk{"dk", call.dk};
  const Named dv{"dv", call.dv};
  for (const Named& gradient : {dq, dk, dv}) {
    check_apart(
        gradient,
        {{"q", call.q}, {"k", call.k}, {"v", call.v}, {"out", call.out}, {"dout", call.dout}},
        views_.placeholder());
  }
  check_apart(dk, {dq}, views_.placeholder());
  check_apart(dv, {dq, dk}, views_.placeholder());

  call.sinks = sinks(arguments.sinks, call.problem);
  if (!variant_.sinks()) refuse_if_given("dsinks", arguments.dsinks, "the variant has no sinks");
  if (arguments.dsinks.given()) call.dsinks = sink_gradients(views_, arguments.dsinks, call.sinks);
  binder_.bind_gradients(views_, lists.dinputs, lists.inputs, call);
  return call;
}

template <class Call>
void Translator::fill_largest(const Shape& shape, Call& call) const {
  void* const data = views_.placeholder();
  const int* const cu_seqlens = views_.packed() ? static_cast<const int*>(data) : nullptr;
  fj::Problem& problem = call.problem;
  problem.q = {cu_seqlens, static_cast<int>(shape.seq_q), 0, static_cast<int>(shape.seq_q)};
  problem.kv = {cu_seqlens, static_cast<int>(shape.seq_k), 0, static_cast<int>(shape.seq_k)};
  problem.batch = static_cast<int>(shape.batch);
  problem.heads = static_cast<int>(shape.heads);
  problem.kv_heads = static_cast<int>(shape.kv_heads);
  problem.scale = scale({});
  problem.dropout = dropout_at(variant_.dropout(), variant_.dropout() > 0 ? data : nullptr);
  problem.lists = largest_lists(problem);
  binder_.bind_placeholders(views_, call.bindings);
  call.q = contiguous(data, shape.seq_q, shape.heads, variant_.head_dim(), variant_.dtype());
  call.k = contiguous(data, shape.seq_k, shape.kv_heads, variant_.head_dim(), variant_.key_dtype());
  call.v = contiguous(data, shape.seq_k, shape.kv_heads, variant_.value_head_dim(),
                      variant_.value_dtype());
  if (variant_.values_in_keys()) call.v = call.k;
  call.out = contiguous(data, shape.seq_q, shape.heads, variant_.value_head_dim(),
                        variant_.output_dtype());
  call.lse.rounded = contiguous(data, shape.seq_q, shape.heads, 1, fp32);
  if (variant_.sinks()) call.sinks = {data, 1, problem.heads, fj::FloatType::fp32};
}

ForwardCall Translator::largest_forward(const Shape& shape) const {
  ForwardCall call{};
  fill_largest(shape, call);
  call.previous_out = call.out;
  call.previous_out.type = fj::FloatType::fp32;
  call.previous_lse = call.lse;
  if (fj::bytes_of(call.v.type) == 1) call.v_column_stride = 0;  // as if column-major
  return call;
}

BackwardCall Translator::largest_backward(const Shape& shape) const {
  BackwardCall call{};
  fill_largest(shape, call);
  call.dout = call.out;
  call.dlse = call.lse.rounded;
  call.dq = call.q;
  call.dk = call.k;
  if (!variant_.values_in_keys()) call.dv = call.v;
  call.dsinks = call.sinks;
  call.is_largest = true;
  binder_.bind_largest_gradients(views_, call);
  return call;
}

DecodeCall Translator::largest_decode(const Shape& shape) const {
  DecodeCall call{};
  fill_largest(shape, call);
  fj::Problem& problem = call.problem;
  problem.kv.cu_seqlens = nullptr;
  call.k_new = call.k;
  if (!variant_.values_in_keys()) call.v_new = call.v;
  const void* const data = views_.placeholder();
  call.cache.lengths = static_cast<const int*>(data);
  call.cache.entries = problem.batch;
  call.cache.capacity = problem.kv.rows;
  call.cache.fresh = problem.q;
  if (!is_fp8(variant_.dtype()) && !variant_.values_in_keys()) {
    call.rotary = {data, data, 0, 0, fj::FloatType::fp32, 1, variant_.head_dim(), true, true};
  }
  call.num_splits = options_.num_splits;
  return call;
}

}  // namespace flashjit::detail
