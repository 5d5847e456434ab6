#include "tests/support/decoding.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include <doctest/doctest.h>

#include "tests/support/problem.hpp"

namespace flashjit::test {
namespace {

using Int = std::int64_t;

Int final_length(const Requests& r, std::size_t request) {
  return r.lengths[request] + (r.fresh.empty() ? 0 : r.fresh[request]);
}

Requests with_defaults(Requests r) {
  const std::size_t count = r.lengths.size();
  for (std::vector<int>* each : {&r.queries, &r.fresh}) {
    if (each->size() == 1) *each = std::vector<int>(count, each->front());
  }
  if (r.ids.empty()) {
    r.ids.resize(count);
    std::iota(r.ids.begin(), r.ids.end(), 0);
  }
  if (r.capacity < 0) {
    for (std::size_t i = 0; i < count; ++i) r.capacity = std::max(r.capacity, final_length(r, i));
    const Int unit = std::max<Int>(r.page_size, 1);
    r.capacity = std::max<Int>((r.capacity + unit - 1) / unit, 1) * unit;
  }
  return r;
}

std::uint64_t seed_of(Int id, int stream, Int row) { return (id * 8 + stream) << 32 | row; }

/// [batch, seq, head, dim] with its heads in `groups` groups of `size`. If there are only as many
/// heads as groups, each stands for all of its group.
Tensor in_groups(const Tensor& t, Int groups, Int size) {
  if (!t.given()) return t;
  const bool expanded = t.shape[2] == groups && size > 1;
  return {t.data,
          t.dtype,
          {t.shape[0], t.shape[1], groups, size, t.shape[3]},
          {t.strides[0], t.strides[1], t.strides[2] * (expanded ? 1 : size),
           expanded ? 0 : t.strides[2], 1}};
}

}  // namespace

Decoding::Decoding(const Variant& variant, const Requests& given, const Engine& engine)
    : Operands(variant, engine, 1), requests(with_defaults(given)) {
  const Requests& r = requests;
  const Int count = std::ssize(r.lengths);
  const bool packed = variant.layout() == Layout::thd;
  q = vectors(variant.dtype(), r.queries, r.heads, variant.head_dim(), 0);
  Extents shape = q.shape();
  shape.back() = variant.value_head_dim();
  out = {engine, r.fp32_out ? fp32 : variant.output_dtype(), shape};
  lse = {engine, fp32, packed ? Extents{r.heads, shape[0]} : Extents{count, r.heads, r.queries[0]}};
  if (variant.max_score()) max_score = {engine, fp32, lse.shape()};
  if (packed) cu_seqlens_q = integers(cumulative(r.queries));
  if (variant.sinks()) {
    sinks = {engine, fp32, {r.heads}};
    sinks.fill_normal(7, 3);
  }
  make_descales(count, r.kv_heads, r.ids);

  lengths = integers(r.lengths);
  slots = integers(r.slots);
  left_padding = integers(r.left_padding);
  entries_ = r.slots.empty() ? count : std::ranges::max(r.slots) + 2;
  if (r.page_size > 0) make_page_table();
  k = make_cache(variant.key_dtype(), variant.head_dim(), 1);
  if (!variant.values_in_keys()) v = make_cache(variant.value_dtype(), variant.value_head_dim(), 2);
  if (!r.fresh.empty()) make_new_rows();
  if (r.rotated > 0) make_rotary_tables();

  options().forward = false;
  options().decode = true;
  options().num_splits = r.splits;
}

Array Decoding::integers(const std::vector<int>& values) const {
  if (values.empty()) return {};
  Array array(engine, DType::int32, {std::ssize(values)});
  array.set({values.begin(), values.end()});
  return array;
}

Array Decoding::vectors(DType dtype, const std::vector<int>& rows, Int heads, Int width,
                        int stream) const {
  Extents shape{std::ssize(rows), rows[0], heads, width};
  if (variant.layout() == Layout::bhsd) std::swap(shape[1], shape[2]);
  if (variant.layout() == Layout::thd) shape = {cumulative(rows).back(), heads, width};
  Array array(engine, dtype, shape);
  for (int request = 0; request < std::ssize(rows); ++request) {
    rows_of(array, rows, request).fill_normal(seed_of(requests.ids[request], stream, 0));
  }
  return array;
}

Array Decoding::rows_of(const Array& array, const std::vector<int>& rows, int request) const {
  if (variant.layout() == Layout::thd) {
    return array.slice(0, std::reduce(rows.begin(), rows.begin() + request), rows[request]);
  }
  return (variant.layout() == Layout::bhsd ? array.transposed(1, 2) : array).slice(0, request, 1);
}

void Decoding::make_page_table() {
  const Requests& r = requests;
  const auto pages_of = [&](std::size_t request) {
    return (std::min(final_length(r, request), r.capacity) + r.page_size - 1) / r.page_size;
  };
  entries_ = 3;
  for (std::size_t request = 0; request < r.lengths.size(); ++request) {
    entries_ += pages_of(request);
  }
  std::vector<int> order(entries_);
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, std::minstd_rand(entries_));
  auto next = order.begin();
  page_table = {engine, DType::int32, {std::ssize(r.lengths), r.capacity / r.page_size}};
  page_table.generate([&](const Extents& at) { return at[1] < pages_of(at[0]) ? *next++ : -1; });
}

Array Decoding::cached(const Array& cache, int request, Int row) const {
  const Array by_row = variant.layout() == Layout::bhsd ? cache.transposed(1, 2) : cache;
  Int entry = requests.slots.empty() ? request : requests.slots[request];
  if (page_table.given()) {
    const Tensor& table = page_table.host();
    entry = static_cast<int*>(table.data)[request * table.strides[0] + row / requests.page_size];
    row %= requests.page_size;
  }
  return by_row.slice(0, entry, 1).slice(1, row, 1);
}

Array Decoding::make_cache(DType dtype, Int width, int stream) const {
  const Requests& r = requests;
  Extents shape{entries_, r.page_size > 0 ? r.page_size : r.capacity, r.kv_heads, width};
  if (variant.layout() == Layout::bhsd) std::swap(shape[1], shape[2]);
  Array cache(engine, dtype, shape);
  for (int request = 0; request < std::ssize(r.lengths); ++request) {
    const Int first = r.left_padding.empty() ? 0 : r.left_padding[request];
    for (Int row = first; row < r.lengths[request]; ++row) {
      cached(cache, request, row).fill_normal(seed_of(r.ids[request], stream, row - first));
    }
  }
  return cache;
}

void Decoding::make_new_rows() {
  const Requests& r = requests;
  const auto make = [&](const Array& cache, int stream) {
    if (!cache.given()) return Array();
    const DType dtype = r.quantise ? variant.dtype() : cache.host().dtype;
    return vectors(dtype, r.fresh, r.kv_heads, cache.shape().back(), stream);
  };
  k_new = make(k, 3);
  v_new = make(v, 4);
  if (variant.layout() == Layout::thd && r.fresh != r.queries) {
    cu_seqlens_new = integers(cumulative(r.fresh));
  }
}

void Decoding::make_rotary_tables() {
  const Int pairs = requests.rotated / 2;
  const auto angle = [&](const Extents& at) {
    return static_cast<double>(at[0]) * std::pow(1e4, -static_cast<double>(at[1]) / double(pairs));
  };
  const DType dtype = size_of(variant.dtype()) == 1 ? fp32 : variant.dtype();
  // Queries that outnumber the new rows advance past the capacity.
  const Int positions = requests.capacity + std::ranges::max(requests.queries);
  cos = {engine, dtype, {positions, pairs}};
  sin = {engine, dtype, {positions, pairs}};
  cos.generate([&](const Extents& at) { return std::cos(angle(at)); });
  sin.generate([&](const Extents& at) { return std::sin(angle(at)); });
}

void Decoding::draw_lists(Int groups, Int width, bool counted) {
  const Requests& r = requests;
  const bool packed = variant.layout() == Layout::thd;
  const std::vector<int> starts = cumulative(r.queries);
  const Extents shape = packed ? Extents{groups, starts.back()}
                               : Extents{std::ssize(r.lengths), groups, r.queries[0]};
  std::mt19937_64 random(r.ids[0]);
  draw_list(indices, counts, shape, width, counted, random, [&](const Extents& at) {
    const Int request =
        packed ? std::ranges::upper_bound(starts, at[1]) - starts.begin() - 1 : at[0];
    const Int keys =
        final_length(r, request) - (r.left_padding.empty() ? 0 : r.left_padding[request]);
    return (keys + variant.block_size().kv - 1) / variant.block_size().kv;
  });
}

Shape Decoding::planned_shape() const {
  const Requests& r = requests;
  const Int seq_q = variant.layout() == Layout::thd ? q.shape()[0] : r.queries[0];
  return planned.value_or(Shape{std::ssize(r.lengths), r.heads, r.kv_heads, seq_q, r.capacity});
}

DecodeArguments Decoding::arguments(Side side) const {
  const auto shaped = [&](const Array& array) {
    const Tensor tensor = on(side, array);
    const Int groups = requests.kv_heads;
    return requests.grouped && side == Side::device
               ? in_groups(tensor, groups, requests.heads / groups)
               : tensor;
  };
  return {.q = shaped(q),
          .cache = {shaped(k), shaped(v), on(side, lengths), on(side, slots),
                    on(side, left_padding), on(side, page_table)},
          .out = shaped(out),
          .lse = on(side, lse),
          .cu_seqlens_q = on(side, cu_seqlens_q),
          .k_new = shaped(k_new),
          .v_new = shaped(v_new),
          .cu_seqlens_new = on(side, cu_seqlens_new),
          .rotary = {on(side, cos), on(side, sin), interleaved, advance_queries},
          .descales = descales(side),
          .sinks = on(side, sinks),
          .inputs = bindings(side, inputs),
          .scalars = scalars,
          .scale = scale,
          .max_score = on(side, max_score),
          .blocks = {on(side, indices), on(side, counts)}};
}

std::map<std::string, Array> Decoding::results() const {
  std::map<std::string, Array> all = outputs();
  if (k_new.given()) all["k_cache"] = k;
  if (v_new.given()) all["v_cache"] = v;
  return all;
}

std::map<std::string, Array> Decoding::own_arrays() const {
  return {{"lengths", lengths},
          {"slots", slots},
          {"left_padding", left_padding},
          {"page_table", page_table},
          {"k_new", k_new},
          {"v_new", v_new},
          {"cu_seqlens_new", cu_seqlens_new},
          {"indices", indices},
          {"counts", counts},
          {"cos", cos},
          {"sin", sin}};
}

std::vector<double> Decoding::result_of(int request) const {
  const std::vector<int>& rows = requests.queries;
  std::vector<double> values = rows_of(out, rows, request).values();
  const Array own = variant.layout() == Layout::thd
                        ? lse.slice(1, cumulative(rows)[request], rows[request])
                        : lse.slice(0, request, 1);
  for (const double value : own.values()) values.push_back(value);
  return values;
}

void Decoding::launch(const DecodeArguments& arguments) {
  const GuardedBuffer workspace(engine, plan().workspace_bytes(arguments));
  plan().decode(arguments, workspace.memory());
  engine.synchronize();
  CHECK(workspace.guards_intact());
}

void Decoding::run() {
  for (const auto& entry : outputs()) entry.second.poison();
  upload();
  const std::size_t needed = plan().workspace_bytes(arguments());
  if (!planned) CHECK(needed <= plan().workspace_bytes());
  launch(arguments());
  collect(results());
}

check::Reference Decoding::verify() {
  check::Reference reference(variant, arguments(Side::host));
  run();
  check_results(reference);
  return reference;
}

}  // namespace flashjit::test
