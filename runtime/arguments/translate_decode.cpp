#include <algorithm>

#include "runtime/arguments/translate.hpp"
#include "support/dtype.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

/// The grouped layout is bshd with the head axis cut in two: [batch, seq, group, head, dim].
constexpr int kGroupedRank = 5;
constexpr int kGroupAxis = 2;

bool is_grouped(const Views& views, const Tensor& tensor) {
  return views.layout() == Layout::bshd && tensor.rank == kGroupedRank;
}

Tensor without_axis(Tensor tensor, int axis) {
  for (--tensor.rank; axis < tensor.rank; ++axis) {
    tensor.shape[axis] = tensor.shape[axis + 1];
    tensor.strides[axis] = tensor.strides[axis + 1];
  }
  return tensor;
}

/// Makes one axis of the groups, at `axis`, and the heads that follow them.
Tensor joined_heads(std::string_view name, const Tensor& tensor, int axis) {
  const std::int64_t groups = tensor.shape[axis];
  const std::int64_t heads = tensor.shape[axis + 1];
  if (std::min(groups, heads) < 1 || std::max(groups, heads) > fj::kMaxHeads) {
    fail("{} has the shape {}; expected from 1 to {} groups and heads", name, shape_text(tensor),
         fj::kMaxHeads);
  }
  if (heads == 1) return without_axis(tensor, axis + 1);
  const std::int64_t step = tensor.strides[axis];
  if (groups > 1 && tensor.num_elements() > 0 &&
      (step % heads != 0 || step / heads != tensor.strides[axis + 1])) {
    fail("{} has the strides {}; expected that between groups to be {} times that between heads",
         name, strides_text(tensor), heads);
  }
  Tensor joined = without_axis(tensor, axis);
  joined.shape[axis] = groups * heads;
  return joined;
}

/// Checks that a grouped result is cut as a grouped q is, and joins its heads.
Tensor joined_as(const Tensor& q, std::string_view name, const Tensor& tensor, int axis) {
  if (q.rank == kGroupedRank && tensor.shape[axis] != q.shape[kGroupAxis]) {
    fail("{} has the shape {}; expected {} groups, as q has", name, shape_text(tensor),
         q.shape[kGroupAxis]);
  }
  return joined_heads(name, tensor, axis);
}

/// Grouped keys or values have one head for each group, which they may repeat with stride 0.
Tensor kv_heads_of(const Views& views, std::string_view name, const Tensor& tensor,
                   int query_heads) {
  if (!is_grouped(views, tensor)) return tensor;
  constexpr int kHeadAxis = kGroupAxis + 1;
  const std::int64_t heads = tensor.shape[kHeadAxis];
  const bool repeated = heads > 1 && query_heads % heads == 0 &&
                        query_heads / heads == tensor.shape[kGroupAxis] &&
                        (tensor.strides[kHeadAxis] == 0 || tensor.num_elements() == 0);
  if (heads != 1 && !repeated) {
    fail(
        "{} has the shape {} and the strides {}, for [batch, seq, group, head, dim]; expected one "
        "head in a group, or as many as q has with the stride 0",
        name, shape_text(tensor), strides_text(tensor));
  }
  return without_axis(tensor, kHeadAxis);
}

/// Null if the tensor is not given, or there is no request.
const int* per_request(const Views& views, std::string_view name, const Tensor& tensor,
                       int requests) {
  if (!tensor.given()) return nullptr;
  check_type(name, tensor, DType::int32, DType::int32);
  if (tensor.rank != 1 || tensor.shape[0] != requests) {
    fail("{} has the shape {}; expected [{}], one for each request", name, shape_text(tensor),
         requests);
  }
  if (requests == 0) return nullptr;
  views.check_memory(name, tensor);
  check_contiguous(name, tensor);
  return static_cast<const int*>(tensor.data);
}

/// For a matrix with elements, each of whose rows must be contiguous. Gives the rows' stride.
std::int64_t row_stride_of(const Views& views, std::string_view name, const Tensor& matrix) {
  views.check_memory(name, matrix);
  if (matrix.shape[1] > 1 && matrix.strides[1] != 1) {
    fail("{} has the strides {}; expected the last to be 1", name, strides_text(matrix));
  }
  return matrix.shape[0] > 1 ? matrix.strides[0] : 0;
}

void index_pages(const Views& views, const KvCache& cache, Extents extents, int requests,
                 fj::CacheIndex& index) {
  refuse_if_given("cache.slots", cache.slots, "the cache is paged");
  if (extents.rows == 0) fail("cache.k has pages of 0 rows; expected at least 1");
  const Tensor& table = cache.page_table;
  check_type("cache.page_table", table, DType::int32, DType::int32);
  const std::int64_t most_pages = fj::kMaxLength / extents.rows;
  if (table.rank != 2 || table.shape[0] != requests || table.shape[1] < 0 ||
      table.shape[1] > most_pages) {
    fail("cache.page_table has the shape {}; expected [{}, pages for each request], at most {}",
         shape_text(table), requests, most_pages);
  }
  const bool empty = table.num_elements() == 0;
  index.page_table = static_cast<const int*>(empty ? views.placeholder() : table.data);
  index.page_table_stride = empty ? 0 : row_stride_of(views, "cache.page_table", table);
  index.page_rows = fj::Divisor(static_cast<int>(extents.rows));
  index.capacity = static_cast<int>(table.shape[1] * extents.rows);
}

void index_slots(const Views& views, const KvCache& cache, Extents extents, int requests,
                 fj::CacheIndex& index) {
  if (!cache.slots.given() && extents.batch < requests) {
    fail("cache.k has {} slots; expected at least {}, one for each request, or cache.slots",
         extents.batch, requests);
  }
  index.slots = per_request(views, "cache.slots", cache.slots, requests);
  index.capacity = static_cast<int>(extents.rows);
}

const int* new_boundaries(const Views& views, const DecodeArguments& arguments, std::int64_t tokens,
                          const fj::Problem& problem) {
  if (!arguments.cu_seqlens_new.given()) {
    if (tokens == problem.q.rows) return problem.q.cu_seqlens;
    fail("k_new has {} tokens; expected {}, as q has, or cu_seqlens_new", tokens, problem.q.rows);
  }
  const int* cu_seqlens = views.boundaries("cu_seqlens_new", arguments.cu_seqlens_new);
  if (arguments.cu_seqlens_new.shape[0] != problem.batch + 1) {
    fail("cu_seqlens_new has {} entries; expected {}, as cu_seqlens_q has",
         arguments.cu_seqlens_new.shape[0], problem.batch + 1);
  }
  return cu_seqlens;
}

void check_rotary_tables(const Tensor& cos, const Tensor& sin, int head_dim) {
  if (!cos.given()) fail("rotary.cos is missing; expected it with rotary.sin");
  if (cos.dtype != fp16 && cos.dtype != bf16 && cos.dtype != fp32) {
    fail("rotary.cos has the type {}; expected fp16, bf16 or fp32", name_of(cos.dtype));
  }
  check_type("rotary.sin", sin, cos.dtype, cos.dtype, ", as rotary.cos has");
  if (cos.rank != 2 || cos.shape[0] < 1 || cos.shape[0] > fj::kMaxLength || cos.shape[1] < 8 ||
      cos.shape[1] % 8 != 0 || cos.shape[1] > head_dim / 2) {
    fail(
        "rotary.cos has the shape {}; expected [positions, rotated size / 2], with from 1 to {} "
        "positions and a rotated size that is a multiple of 16 up to head_dim, {}",
        shape_text(cos), fj::kMaxLength, head_dim);
  }
  if (sin.rank != 2 || sin.shape[0] != cos.shape[0] || sin.shape[1] != cos.shape[1]) {
    fail("rotary.sin has the shape {}; expected {}, as rotary.cos has", shape_text(sin),
         shape_text(cos));
  }
}

}  // namespace

Extents Translator::translate_queries(const DecodeArguments& arguments, DecodeCall& call) const {
  Tensor q = arguments.q;
  check_type("q", q, variant_.dtype(), variant_.dtype());
  if (is_grouped(views_, q)) q = joined_heads("q", q, kGroupAxis);
  const Extents extents = views_.extents_of("q", q);
  call.q = operand("q", q, extents, variant_.head_dim());

  fj::Problem& problem = call.problem;
  problem.q = {nullptr, static_cast<int>(extents.rows), 0, static_cast<int>(extents.rows)};
  problem.batch = static_cast<int>(extents.batch);
  problem.heads = static_cast<int>(extents.heads);
  if (views_.packed()) {
    problem.q.cu_seqlens = views_.boundaries("cu_seqlens_q", arguments.cu_seqlens_q);
    problem.batch = static_cast<int>(arguments.cu_seqlens_q.shape[0] - 1);
  } else {
    refuse_if_given("cu_seqlens_q", arguments.cu_seqlens_q, "the layout is not thd");
    refuse_if_given("cu_seqlens_new", arguments.cu_seqlens_new, "the layout is not thd");
  }
  return extents;
}

void Translator::translate_cache(const DecodeArguments& arguments, DecodeCall& call) const {
  const KvCache& cache = arguments.cache;
  fj::Problem& problem = call.problem;
  const Access access = arguments.k_new.given() ? Access::write : Access::read;
  check_type("cache.k", cache.k, variant_.key_dtype(), variant_.key_dtype());
  const Tensor k = kv_heads_of(cache_views_, "cache.k", cache.k, problem.heads);
  const Extents extents = cache_views_.extents_of("cache.k", k);
  call.k = cache_views_.vectors("cache.k", k, extents, variant_.head_dim(), access);
  if (variant_.values_in_keys()) {
    refuse_if_given("cache.v", cache.v, "the variant has values_in_keys");
    call.v = call.k;
  } else {
    check_type("cache.v", cache.v, variant_.value_dtype(), variant_.value_dtype());
    const Tensor v = kv_heads_of(cache_views_, "cache.v", cache.v, problem.heads);
    call.v = cache_views_.vectors("cache.v", v, extents, variant_.value_head_dim(), access);
  }
  if (is_grouped(views_, arguments.q) && extents.heads != arguments.q.shape[kGroupAxis]) {
    fail("cache.k has {} groups; expected {}, as q has", extents.heads,
         arguments.q.shape[kGroupAxis]);
  }
  if (problem.heads % extents.heads != 0) {
    fail("cache.k has {} heads; expected a divisor of the {} heads of q", extents.heads,
         problem.heads);
  }

  call.cache.entries = static_cast<int>(extents.batch);
  call.cache.lengths = per_request(views_, "cache.lengths", cache.lengths, problem.batch);
  call.cache.left_padding =
      per_request(views_, "cache.left_padding", cache.left_padding, problem.batch);
  if (cache.page_table.given()) {
    index_pages(views_, cache, extents, problem.batch, call.cache);
  } else {
    index_slots(views_, cache, extents, problem.batch, call.cache);
  }
  problem.kv = {nullptr, call.cache.capacity, 0, call.cache.capacity};
  problem.kv_heads = static_cast<int>(extents.heads);
}

void Translator::translate_new_rows(const DecodeArguments& arguments, DecodeCall& call) const {
  if (!arguments.k_new.given()) {
    refuse_if_given("v_new", arguments.v_new, "k_new is not");
    refuse_if_given("cu_seqlens_new", arguments.cu_seqlens_new, "k_new is not");
    return;
  }
  if (!arguments.cache.lengths.given()) {
    fail("cache.lengths is missing, so the cache is full; expected it with k_new");
  }
  const fj::Problem& problem = call.problem;
  check_type("k_new", arguments.k_new, variant_.key_dtype(), variant_.dtype());
  const Tensor k = kv_heads_of(views_, "k_new", arguments.k_new, problem.heads);
  const Extents extents{views_.packed() ? 1 : problem.batch, views_.extents_of("k_new", k).rows,
                        problem.kv_heads};
  call.k_new = views_.vectors("k_new", k, extents, variant_.head_dim(), Access::read);
  if (variant_.values_in_keys()) {
    refuse_if_given("v_new", arguments.v_new, "the variant has values_in_keys");
  } else {
    check_type("v_new", arguments.v_new, variant_.value_dtype(), variant_.dtype());
    const Tensor v = kv_heads_of(views_, "v_new", arguments.v_new, problem.heads);
    call.v_new = views_.vectors("v_new", v, extents, variant_.value_head_dim(), Access::read);
    check_apart({"cache.v", call.v}, {{"cache.k", call.k}}, views_.placeholder());
  }
  const int rows = static_cast<int>(extents.rows);
  call.cache.fresh = {views_.packed() ? new_boundaries(views_, arguments, rows, problem) : nullptr,
                      rows, 0, rows};
}

fj::Rotary Translator::rotary(const DecodeArguments& arguments) const {
  const auto& [cos, sin, interleaved, advance_queries] = arguments.rotary;
  if (!cos.given() && !sin.given()) return {};
  check_rotary_tables(cos, sin, variant_.head_dim());
  if (!arguments.k_new.given()) {
    fail("rotary is given without k_new; expected new keys, from whose positions it counts");
  }
  if (is_fp8(variant_.dtype()) || is_fp8(arguments.k_new.dtype)) {
    fail("rotary is given, but {} is fp8; expected fp16 or bf16 to rotate, or rotate it beforehand",
         is_fp8(variant_.dtype()) ? "q" : "k_new");
  }
  refuse_if_given("rotary.cos", variant_.values_in_keys() ? cos : Tensor{},
                  "with values_in_keys it would rotate the values");
  return {.cos = cos.data,
          .sin = sin.data,
          .cos_stride = row_stride_of(views_, "rotary.cos", cos),
          .sin_stride = row_stride_of(views_, "rotary.sin", sin),
          .type = float_type(cos.dtype),
          .positions = static_cast<int>(cos.shape[0]),
          .dim = static_cast<int>(2 * cos.shape[1]),
          .interleaved = interleaved,
          .advance_queries = advance_queries};
}

DecodeCall Translator::translate(const DecodeArguments& arguments,
                                 const BindingLists& lists) const {
  if (!options_.decode) fail("decoding was not planned; expected PlanOptions::decode");
  DecodeCall call{};
  const Extents q = translate_queries(arguments, call);
  translate_cache(arguments, call);
  translate_new_rows(arguments, call);
  call.rotary = rotary(arguments);
  call.problem.lists = block_lists(arguments.blocks, call.problem);

  Tensor out = arguments.out;
  if (is_grouped(views_, out)) out = joined_as(arguments.q, "out", out, kGroupAxis);
  call.out = result("out", out, q, variant_.value_head_dim(), "");
  check_apart({"out", call.out},
              {{"q", call.q},
               {"cache.k", call.k},
               {"cache.v", call.v},
               {"k_new", call.k_new},
               {"v_new", call.v_new}},
              views_.placeholder());
  const auto ungrouped = [&](std::string_view name, const Tensor& numbers) {
    const bool joins = is_grouped(views_, arguments.q) && numbers.rank == kGroupedRank - 1;
    return joins ? joined_as(arguments.q, name, numbers, 1) : numbers;
  };
  call.lse = log_sum_exps(false, ungrouped("lse", arguments.lse),
                          ungrouped("lse_residual", arguments.lse_residual), q, Access::write);
  call.max_score = max_scores(ungrouped("max_score", arguments.max_score), q, call.lse);

  call.problem.scale = scale(arguments.scale);
  call.problem.dropout = dropout({});
  call.sinks = sinks(arguments.sinks, call.problem);
  call.descales = descales(arguments.descales, call.problem);
  if (variant_.values_in_keys() && !arguments.descales.v.given()) {
    call.descales.v = call.descales.k;
  }
  call.num_splits = options_.num_splits;
  binder_.bind_inputs(views_, lists.inputs, call.problem, call.bindings);
  binder_.bind_scalars(lists.scalars, call.bindings);
  return call;
}

}  // namespace flashjit::detail
