#include "generator/request.hpp"

#include <algorithm>

#include "generator/expr/names.hpp"
#include "support/dtype.hpp"
#include "support/fail.hpp"
#include "support/within.hpp"
#include "templates/common/problem.cuh"

namespace flashjit::detail {
namespace {

void check_passes(const PlanOptions& options) {
  for (const InputGradient& gradient : options.input_gradients) {
    check_name(gradient.name, "an input that gets a gradient");
  }
  if (options.input_gradients.size() > fj::kMaxInputs) {
    fail("PlanOptions::input_gradients has {} names; a variant has at most {} inputs",
         options.input_gradients.size(), fj::kMaxInputs);
  }
  if (options.backward) return;
  if (!options.forward && !options.decode) {
    fail("PlanOptions asks for no pass; expected forward, backward or decode");
  }
  if (!options.input_gradients.empty()) {
    fail("PlanOptions::input_gradients asks for '{}'; expected PlanOptions::backward with it",
         options.input_gradients.front().name);
  }
  if (options.backward_form != BackwardForm::automatic) {
    fail("PlanOptions::backward_form is set; expected PlanOptions::backward with it");
  }
}

void check_decoding(const PlanOptions& options) {
  constexpr int kMaxSplits = 256;
  if (options.num_splits < 0 || options.num_splits > kMaxSplits) {
    fail("PlanOptions::num_splits is {}; expected from 1 to {}, or 0 for automatic",
         options.num_splits, kMaxSplits);
  }
  if (!options.decode && (options.num_splits != 0 || options.batch_invariant)) {
    fail("PlanOptions::{} is set; expected PlanOptions::decode with it",
         options.batch_invariant ? "batch_invariant" : "num_splits");
  }
}

void require_decoding_alone(std::string_view feature, const PlanOptions& options) {
  if (options.decode && !options.forward && !options.backward) return;
  fail("a variant with {} can only decode; expected PlanOptions with decode = true and {} = false",
       feature, options.backward ? "forward = backward" : "forward");
}

bool is_16_bit(DType dtype) { return dtype == fp16 || dtype == bf16; }

void check_types(const Variant& variant, const PlanOptions& options) {
  const DType q = variant.dtype();
  const DType k = variant.key_dtype();
  const DType v = variant.value_dtype();
  if (q == k && k == v) return;
  if (is_16_bit(q) && is_fp8(k) && k == v) {
    require_decoding_alone("16-bit queries over an fp8 cache", options);
  } else if (!is_fp8(q) || q != k || !is_16_bit(v)) {
    fail(
        "dtype, key_dtype and value_dtype are {}, {} and {}; expected one type throughout, fp8 Q "
        "and K with 16-bit V, or in decoding 16-bit Q with K and V of one fp8 type",
        name_of(q), name_of(k), name_of(v));
  } else if (options.decode) {
    fail(
        "fp8 Q and K with 16-bit V cannot decode; expected a cache whose K and V have one type, or "
        "PlanOptions::decode = false");
  }
}

void check_fp8(const Variant& variant, const PlanOptions& options) {
  const std::string_view type = name_of(variant.key_dtype());
  if (options.backward) {
    fail("{} has no backward pass; expected fp16, bf16 or fp32 with PlanOptions::backward", type);
  }
  if (variant.values_in_keys()) require_decoding_alone("values_in_keys in fp8", options);
  if (variant.dropout() > 0) fail("dropout is {}; expected none with {}", variant.dropout(), type);
  if (variant.head_dim() % 16 != 0) {
    fail("head_dim is {}; expected a multiple of 16 with {}", variant.head_dim(), type);
  }
  if (variant.value_head_dim() % 16 != 0) {
    fail("value_head_dim is {}; expected a multiple of 16 with {}", variant.value_head_dim(), type);
  }
  if (variant.value_head_dim() == 384) {
    fail("value_head_dim is 384; expected 512 or at most 256 with {}", type);
  }
}

void check_head_sizes(const Variant& variant) {
  const int keys = variant.head_dim();
  const int values = variant.value_head_dim();
  if (variant.values_in_keys() && values > keys) {
    fail("value_head_dim is {}; expected at most head_dim, {}, with values_in_keys", values, keys);
  }
  if (values > 256 && values != 384 && values != 512) {
    fail("value_head_dim follows head_dim, which is {}; expected it set to 512, 384 or at most 256",
         values);
  }
}

void check_variant(const Variant& variant, const PlanOptions& options) {
  check_types(variant, options);
  if (is_fp8(variant.key_dtype())) check_fp8(variant, options);
  check_head_sizes(variant);
  if (options.allow_tf32 && variant.dtype() != fp32) {
    fail("allow_tf32 is set with {}; expected it only with fp32", name_of(variant.dtype()));
  }
  const auto [q_block, kv_block] = variant.block_size();
  if (variant.full_blocks() && q_block <= 1)
    fail("full_blocks is set; expected a block_size of multiples of 64 with it");
  if (options.decode && q_block > 1) {
    fail("block_size is ({}, {}); expected none or (1, n) with PlanOptions::decode", q_block,
         kv_block);
  }
  if (options.decode && variant.dropout() > 0) {
    fail("dropout is {}; expected none with PlanOptions::decode", variant.dropout());
  }
}

std::vector<std::string> gradient_names(const PlanOptions& options) {
  constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
  std::vector<std::string> names;
  for (const InputGradient& gradient : options.input_gradients) {
    if (std::ranges::count(names, gradient.name) != 0) {
      fail("PlanOptions::input_gradients has '{}' twice; expected it once", gradient.name);
    }
    if (gradient.max_elements < 0 || gradient.max_elements > kMaxElements) {
      fail("PlanOptions::input_gradients gives '{}' the max_elements {}; expected from 0 to {}",
           gradient.name, gradient.max_elements, kMaxElements);
    }
    names.push_back(gradient.name);
  }
  return names;
}

}  // namespace

Shape complete_shape(const Shape& shape) {
  within("Shape::batch", shape.batch, 0, fj::kMaxLength);
  within("Shape::heads", shape.heads, 1, fj::kMaxHeads);
  within("Shape::kv_heads", shape.kv_heads, 0, fj::kMaxHeads);
  within("Shape::seq_q", shape.seq_q, 0, fj::kMaxLength);
  within("Shape::seq_k", shape.seq_k, 0, fj::kMaxLength);
  Shape complete = shape;
  complete.batch = std::max<std::int64_t>(shape.batch, 1);
  complete.seq_q = std::max<std::int64_t>(shape.seq_q, 1);
  if (shape.kv_heads == 0) complete.kv_heads = complete.heads;
  if (shape.seq_k == 0) complete.seq_k = complete.seq_q;
  if (complete.heads % complete.kv_heads != 0) {
    fail("Shape::kv_heads is {}; expected a divisor of the {} heads", shape.kv_heads, shape.heads);
  }
  return complete;
}

Analysis analyse_for_plan(const Variant& variant, const PlanOptions& options) {
  check_passes(options);
  check_decoding(options);
  check_variant(variant, options);
  if (options.sm_margin < 0) {
    fail("PlanOptions::sm_margin is {}; expected 0 or more", options.sm_margin);
  }
  return analyse(variant, options.backward, gradient_names(options));
}

}  // namespace flashjit::detail
