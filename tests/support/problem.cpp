#include "tests/support/problem.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include <doctest/doctest.h>

namespace flashjit::test {
namespace {

Description with_defaults(Description d) {
  if (d.kv_heads == 0) d.kv_heads = d.heads;
  if (!d.cu_seqlens_q.empty()) {
    d.batch = std::ssize(d.cu_seqlens_q) - 1;
    if (d.seq_q < 0) d.seq_q = d.cu_seqlens_q.back();
    if (d.seq_k < 0 && !d.cu_seqlens_k.empty()) d.seq_k = d.cu_seqlens_k.back();
    if (d.cu_seqlens_k.empty()) d.cu_seqlens_k = d.cu_seqlens_q;
  }
  if (d.seq_k < 0) d.seq_k = d.seq_q;
  return d;
}

void poison_outside(const Array& array, int axis, const std::vector<int>& cu_seqlens) {
  if (!array.given()) return;
  array.slice(axis, 0, cu_seqlens.front()).poison();
  array.slice(axis, cu_seqlens.back(), array.shape()[axis] - cu_seqlens.back()).poison();
}

}  // namespace

std::vector<int> cumulative(const std::vector<int>& lengths) {
  std::vector<int> sums(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), sums.begin() + 1);
  return sums;
}

Problem::Problem(const Variant& variant, const Description& given, const Engine& engine)
    : Operands(variant, engine, given.seed), description(with_defaults(given)) {
  const Description& d = description;
  const bool packed = variant.layout() == Layout::thd;
  REQUIRE(packed == !d.cu_seqlens_q.empty());
  const DType result_type = d.fp32_results ? fp32 : variant.output_dtype();
  allocate_qkv(std::nullopt, q, k, v);
  if (d.memory == Memory::column_major_v) v = column_major(v);
  out = vectors(result_type, d.seq_q, d.heads, variant.value_head_dim());
  lse = {engine, fp32, packed ? Extents{d.heads, d.seq_q} : Extents{d.batch, d.heads, d.seq_q}};
  if (variant.max_score()) max_score = {engine, fp32, lse.shape()};
  if (variant.sinks()) sinks = {engine, fp32, {d.heads}};
  make_descales(d.batch, d.kv_heads);
  if (d.backward) {
    allocate_qkv(result_type, dq, dk, dv);
    dout = vectors(variant.dtype(), d.seq_q, d.heads, variant.value_head_dim());
    if (d.dlse) dlse = {engine, fp32, lse.shape()};
    if (variant.sinks()) dsinks = {engine, fp32, {d.heads}};
  }
  options().backward = d.backward;
  fill_data();
  if (packed) pack();
}

int Problem::row_axis() const { return q.host().rank == 3 ? 0 : 3 - head_axis(); }

int Problem::head_axis() const { return variant.layout() == Layout::bshd ? 2 : 1; }

Array Problem::by_row(const Array& array) const {
  return variant.layout() == Layout::bhsd && array.given() ? array.transposed(1, 2) : array;
}

Array Problem::vectors(DType dtype, std::int64_t rows, std::int64_t heads,
                       std::int64_t width) const {
  Extents shape{description.batch, rows, heads, width};
  if (variant.layout() == Layout::bhsd) std::swap(shape[1], shape[2]);
  if (variant.layout() == Layout::thd) shape.erase(shape.begin());
  if (description.memory != Memory::padded) return {engine, dtype, shape};
  Extents larger = shape;
  for (std::int64_t& extent : larger) extent += 1;
  larger.back() = width + (size_of(dtype) == 1 ? 16 : 8);
  Array array(engine, dtype, larger);
  for (int axis = 0; axis < std::ssize(shape); ++axis) array = array.slice(axis, 0, shape[axis]);
  return array;
}

Array Problem::column_major(const Array& values) const {
  Extents shape = values.shape();
  const int last = static_cast<int>(shape.size()) - 1;
  shape[row_axis()] = shape[last];
  shape[last] = description.seq_k / 16 * 16 + 16;
  return Array(engine, values.host().dtype, shape)
      .transposed(row_axis(), last)
      .slice(row_axis(), 0, description.seq_k);
}

void Problem::allocate_qkv(std::optional<DType> dtype, Array& queries, Array& keys,
                           Array& values) const {
  const Description& d = description;
  if (d.memory == Memory::projection) {
    REQUIRE((d.seq_q == d.seq_k && variant.head_dim() == variant.value_head_dim()));
    const Array all = vectors(dtype.value_or(variant.dtype()), d.seq_q, d.heads + 2 * d.kv_heads,
                              variant.head_dim());
    queries = all.slice(head_axis(), 0, d.heads);
    keys = all.slice(head_axis(), d.heads, d.kv_heads);
    values = all.slice(head_axis(), d.heads + d.kv_heads, d.kv_heads);
  } else {
    queries = vectors(dtype.value_or(variant.dtype()), d.seq_q, d.heads, variant.head_dim());
    keys = vectors(dtype.value_or(variant.key_dtype()), d.seq_k, d.kv_heads, variant.head_dim());
    values = vectors(dtype.value_or(variant.value_dtype()), d.seq_k, d.kv_heads,
                     variant.value_head_dim());
  }
  if (variant.values_in_keys()) values = {};
}

void Problem::fill_data() {
  std::uint64_t seed = description.seed * 100;
  for (const Array& array : {by_row(q), by_row(k), by_row(v), by_row(dout), dlse, sinks}) {
    ++seed;
    if (array.given()) array.fill_normal(seed);
  }
  if (variant.dropout() > 0) {
    dropout_seed = {engine, DType::int64, {2}};
    // All four 32-bit words differ from 0.
    dropout_seed.set({-0x1234567890p0 - static_cast<double>(seed), 0x500000007p0});
  }
}

void Problem::pack() {
  const Description& d = description;
  cu_seqlens_q = {engine, DType::int32, {d.batch + 1}};
  cu_seqlens_k = {engine, DType::int32, {d.batch + 1}};
  cu_seqlens_q.set({d.cu_seqlens_q.begin(), d.cu_seqlens_q.end()});
  cu_seqlens_k.set({d.cu_seqlens_k.begin(), d.cu_seqlens_k.end()});
  poison_outside(q, 0, d.cu_seqlens_q);
  poison_outside(dout, 0, d.cu_seqlens_q);
  poison_outside(dlse, 1, d.cu_seqlens_q);
  poison_outside(k, 0, d.cu_seqlens_k);
  poison_outside(v, 0, d.cu_seqlens_k);
}

void Problem::differentiate(const std::string& name, DType dtype) {
  const bool known = dinputs.contains(name);
  const Array& gradient = dinputs[name] = Array(engine, dtype, inputs.at(name).shape());
  if (!known) options().input_gradients.push_back({name, gradient.host().num_elements()});
}

std::int64_t Problem::listable_blocks(std::int64_t row) const {
  const Description& d = description;
  const auto [q_block, kv_block] = variant.block_size();
  std::int64_t keys = d.cu_seqlens_q.empty() ? d.seq_k : 0;
  for (std::size_t i = 1; i < d.cu_seqlens_q.size(); ++i) {
    const std::int64_t first = std::max<std::int64_t>(d.cu_seqlens_q[i - 1], row * q_block);
    if (first >= std::min<std::int64_t>(d.cu_seqlens_q[i], (row + 1) * q_block)) continue;
    keys = std::max<std::int64_t>(keys, d.cu_seqlens_k[i] - d.cu_seqlens_k[i - 1]);
  }
  return (keys + kv_block - 1) / kv_block;
}

void Problem::draw_lists(std::int64_t groups, std::int64_t width, bool counted) {
  const int q_block = variant.block_size().q;
  const std::int64_t rows = (description.seq_q + q_block - 1) / q_block;
  Extents shape{groups, rows};
  if (variant.layout() != Layout::thd) shape.insert(shape.begin(), description.batch);
  std::mt19937_64 random(description.seed);
  const auto blocks = [&](const Extents& at) { return listable_blocks(at.back()); };
  draw_list(indices, counts, shape, width, counted, random, blocks);
  if (variant.full_blocks())
    draw_list(full_indices, full_counts, shape, width, counted, random, blocks);
}

void Problem::prepare_mask(std::size_t missing_bytes) {
  upload();
  const std::size_t wanted = plan().mask_bytes(forward_arguments());
  mask_memory_.emplace(engine, wanted - std::min(missing_bytes, wanted));
  prepared_mask = plan().prepare_mask(forward_arguments(), mask_memory_->memory());
  engine.synchronize();
  CHECK(mask_memory_->guards_intact());
}

Shape Problem::planned_shape() const {
  const Description& d = description;
  return {d.batch, d.heads, d.kv_heads, d.seq_q, d.seq_k};
}

template <class Arguments>
Arguments Problem::shared_arguments(Side side) const {
  return {.q = on(side, q),
          .k = on(side, k),
          .v = on(side, v),
          .out = on(side, out),
          .lse = on(side, lse),
          .cu_seqlens_q = on(side, cu_seqlens_q),
          .cu_seqlens_k = on(side, cu_seqlens_k),
          .sinks = on(side, sinks),
          .dropout_seed = on(side, dropout_seed),
          .inputs = bindings(side, inputs),
          .scalars = scalars,
          .scale = scale,
          .lse_residual = lse_residual.device(),
          .blocks = {on(side, indices), on(side, counts), on(side, full_indices),
                     on(side, full_counts)},
          .prepared_mask = prepared_mask};
}

ForwardArguments Problem::forward_arguments(Side side) const {
  auto arguments = shared_arguments<ForwardArguments>(side);
  arguments.descales = descales(side);
  arguments.max_score = on(side, max_score);
  return arguments;
}

BackwardArguments Problem::backward_arguments(Side side) const {
  auto arguments = shared_arguments<BackwardArguments>(side);
  arguments.dout = on(side, dout);
  arguments.dlse = on(side, dlse);
  arguments.dq = on(side, dq);
  arguments.dk = on(side, dk);
  arguments.dv = on(side, dv);
  arguments.dsinks = on(side, dsinks);
  arguments.dinputs = bindings(side, dinputs);
  return arguments;
}

std::map<std::string, Array> Problem::gradients() const {
  std::map<std::string, Array> all{{"dq", dq}, {"dk", dk}, {"dv", dv}, {"dsinks", dsinks}};
  for (const auto& [name, array] : dinputs) all["d[" + name + "]"] = array;
  std::erase_if(all, [](const auto& entry) { return !entry.second.given(); });
  return all;
}

std::map<std::string, Array> Problem::results() const {
  std::map<std::string, Array> all = outputs();
  all.merge(gradients());
  return all;
}

std::map<std::string, Array> Problem::own_arrays() const {
  return {{"dout", dout},
          {"dlse", dlse},
          {"cu_seqlens_k", cu_seqlens_k},
          {"dropout_seed", dropout_seed},
          {"indices", indices},
          {"counts", counts},
          {"full_indices", full_indices},
          {"full_counts", full_counts}};
}

void Problem::launch(const ForwardArguments& arguments) {
  const GuardedBuffer workspace(engine, plan().workspace_bytes(arguments));
  plan().forward(arguments, workspace.memory());
  engine.synchronize();
  CHECK(workspace.guards_intact());
}

void Problem::launch(const BackwardArguments& arguments) {
  const GuardedBuffer workspace(engine, plan().workspace_bytes(arguments));
  plan().backward(arguments, workspace.memory());
  engine.synchronize();
  CHECK(workspace.guards_intact());
}

void Problem::forward() {
  for (const auto& entry : outputs()) entry.second.poison();
  upload();
  const std::size_t needed = plan().workspace_bytes(forward_arguments());
  CHECK(needed <= plan().workspace_bytes());
  launch(forward_arguments());
  collect(outputs());
}

void Problem::backward() {
  for (const auto& entry : gradients()) entry.second.poison();
  upload();
  const std::size_t needed = plan().workspace_bytes(backward_arguments());
  CHECK(needed <= plan().workspace_bytes());
  launch(backward_arguments());
  collect(gradients());
}

check::Reference Problem::reference(int threads) const {
  if (description.backward) return {variant, backward_arguments(Side::host), threads};
  return {variant, forward_arguments(Side::host), threads};
}

void Problem::verify() {
  forward();
  if (description.backward) backward();
  check_results(reference());
}

}  // namespace flashjit::test
