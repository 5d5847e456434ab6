#include "runtime/reference/decoding.hpp"

#include <algorithm>
#include <cstring>
#include <tuple>
#include <utility>

#include "flashjit/check.hpp"
#include "runtime/reference/elements.hpp"
#include "support/fail.hpp"

namespace flashjit::detail::reference {
namespace {

using Int = std::int64_t;

Int entry_of(const Tensor& array, Int index, Int otherwise) {
  return array.given() ? load_integer(array, index * array.strides[0]) : otherwise;
}

/// Grouped keys or values are the same for all heads of a group: keeps the first.
Tensor ungrouped(Tensor tensor) {
  if (tensor.rank != kGroupedRank) return tensor;
  tensor.rank = 4;
  tensor.shape[3] = tensor.shape[4];
  tensor.strides[3] = tensor.strides[4];
  return tensor;
}

std::vector<double> read_vector(const Vectors& from, Int entry, Int row, Int head) {
  std::vector<double> vector(from.width());
  for (Int d = 0; d < from.width(); ++d) {
    vector[d] = load_real(from.tensor, from.offset(entry, row, head) + d * from.tensor.strides[3]);
  }
  return vector;
}

}  // namespace

Decoding::Decoding(const Variant& variant, DecodeArguments arguments)
    : variant_(variant),
      call_(std::move(arguments)),
      cache_layout_(variant.layout() == Layout::bhsd ? Layout::bhsd : Layout::bshd),
      cache_(ungrouped(call_.cache.k), cache_layout_) {
  if (!call_.q.given()) fail("q is missing");
  q_ = {shape_of(call_.q), check::read(call_.q)};
  if (call_.q.rank == kGroupedRank) {
    q_.shape = {q_.shape[0], q_.shape[1], q_.shape[2] * q_.shape[3], q_.shape[4]};
  }
  queries_ = rows_of({q_.tensor(), variant.layout()}, call_.cu_seqlens_q);
  fresh_.resize(queries_.size());
  if (call_.k_new.given()) {
    fresh_ = rows_of({ungrouped(call_.k_new), variant.layout()},
                     call_.cu_seqlens_new.given() ? call_.cu_seqlens_new : call_.cu_seqlens_q);
  }
  const Tensor& table = call_.cache.page_table;
  capacity_ = cache_.rows() * (table.given() ? table.shape[1] : 1);
  check_shapes();
  rotate_queries();
  find_sequences();

  const Vectors k = append("k_cache", call_.cache.k, call_.k_new, call_.descales.k);
  k_ = gather(k, variant.head_dim());
  if (variant.values_in_keys()) {
    v_.vectors = k_.vectors.front(variant.value_head_dim());
  } else {
    v_ = gather(append("v_cache", call_.cache.v, call_.v_new, call_.descales.v),
                variant.value_head_dim());
  }
}

Problem Decoding::problem() const {
  const BackwardArguments call{.q = q_.tensor(),
                               .sinks = call_.sinks,
                               .inputs = call_.inputs,
                               .scalars = call_.scalars,
                               .scale = call_.scale,
                               .blocks = call_.blocks};
  Descales descales = call_.descales;
  if (variant_.values_in_keys() && !descales.v.given()) descales.v = descales.k;
  Problem problem(variant_, call, descales, k_.vectors, v_.vectors, sequences_);
  problem.rotated = call_.rotary.cos.given();
  return problem;
}

std::vector<Decoding::Rows> Decoding::rows_of(const Vectors& tensor,
                                              const Tensor& cu_seqlens) const {
  std::vector<Rows> rows;
  if (variant_.layout() != Layout::thd) {
    for (Int entry = 0; entry < tensor.entries(); ++entry)
      rows.push_back({entry, 0, tensor.rows()});
    return rows;
  }
  const Extents starts = boundaries("cu_seqlens", cu_seqlens, tensor.rows());
  for (std::size_t i = 0; i + 1 < starts.size(); ++i) {
    rows.push_back({0, starts[i], starts[i + 1] - starts[i]});
  }
  return rows;
}

void Decoding::check_shapes() const {
  const Int requests = std::ssize(queries_);
  const Layout layout = variant_.layout();
  const KvCache& cache = call_.cache;
  const int width = variant_.head_dim();
  const int value_width = variant_.value_head_dim();
  require_shape("q", q_.tensor(), vectors_shape(layout, {q_.tensor(), layout}, width));
  require_shape("cache.k", ungrouped(cache.k), vectors_shape(cache_layout_, cache_, width));
  if (!variant_.values_in_keys()) {
    require_shape("cache.v", ungrouped(cache.v), vectors_shape(cache_layout_, cache_, value_width));
  }
  if (std::ssize(fresh_) != requests) fail("k_new must have rows for {} requests", requests);
  if (call_.k_new.given()) {
    Vectors like(ungrouped(call_.k_new), layout);
    like.tensor.shape[2] = cache_.heads();
    require_shape("k_new", ungrouped(call_.k_new), vectors_shape(layout, like, width));
    if (!variant_.values_in_keys()) {
      require_shape("v_new", ungrouped(call_.v_new), vectors_shape(layout, like, value_width));
    }
  }
  if (cache.lengths.given()) require_shape("lengths", cache.lengths, {requests});
  if (cache.slots.given()) require_shape("slots", cache.slots, {requests});
  if (cache.left_padding.given()) require_shape("left_padding", cache.left_padding, {requests});
  if (cache.page_table.given()) {
    require_shape("page_table", cache.page_table, {requests, cache.page_table.shape[1]});
  }
  if (const Tensor& cos = call_.rotary.cos; cos.given()) {
    require_shape("rotary.cos", cos,
                  {std::max<Int>(cos.shape[0], 1), std::min<Int>(cos.shape[1], width / 2)});
    require_shape("rotary.sin", call_.rotary.sin, shape_of(cos));
  }
  require_shapes(call_.descales, requests, cache_.heads());
}

Int Decoding::old_length(Int request) const {
  return std::clamp<Int>(entry_of(call_.cache.lengths, request, capacity_), 0, capacity_);
}

std::optional<Decoding::Rows> Decoding::place_of(Int request, Int row) const {
  const Tensor& table = call_.cache.page_table;
  const Int page = row / cache_.rows();
  const Int entry = table.given()
                        ? load_integer(table, request * table.strides[0] + page * table.strides[1])
                        : entry_of(call_.cache.slots, request, request);
  if (entry < 0 || entry >= cache_.entries()) return std::nullopt;
  return Rows{entry, row % cache_.rows(), 1};
}

void Decoding::rotate(std::vector<double>& vector, Int position) const {
  const Rotary& rotary = call_.rotary;
  if (!rotary.cos.given()) return;
  const Int row = std::min(position, rotary.cos.shape[0] - 1);
  const Int pairs = rotary.cos.shape[1];
  for (Int i = 0; i < pairs; ++i) {
    const double cos =
        load_real(rotary.cos, row * rotary.cos.strides[0] + i * rotary.cos.strides[1]);
    const double sin =
        load_real(rotary.sin, row * rotary.sin.strides[0] + i * rotary.sin.strides[1]);
    double& x = vector[rotary.interleaved ? 2 * i : i];
    double& y = vector[rotary.interleaved ? 2 * i + 1 : i + pairs];
    std::tie(x, y) = std::pair(x * cos - y * sin, x * sin + y * cos);
  }
}

void Decoding::rotate_queries() {
  if (!call_.rotary.cos.given()) return;
  const Vectors q(q_.tensor(), variant_.layout());
  for (Int request = 0; request < std::ssize(queries_); ++request) {
    const auto [entry, first, count] = queries_[request];
    for (Int t = 0; t < count; ++t) {
      for (Int head = 0; head < q.heads(); ++head) {
        std::vector<double> vector = read_vector(q, entry, first + t, head);
        rotate(vector, old_length(request) + (call_.rotary.advance_queries ? t : 0));
        double* target = &q_.values[q.offset(entry, first + t, head)];
        for (const double x : vector) *target++ = round_to(call_.q.dtype, round_to(fp32, x));
      }
    }
  }
}

Vectors Decoding::append(const std::string& name, const Tensor& cache, const Tensor& fresh,
                         const Tensor& descale) {
  if (!fresh.given()) return {ungrouped(cache), cache_layout_};
  AppendedCache& copy = caches[name];
  copy.array = {shape_of(ungrouped(cache)), check::read(ungrouped(cache))};
  copy.written.resize(copy.array.values.size());
  const Vectors from(ungrouped(fresh), variant_.layout());
  const Vectors to(copy.array.tensor(), cache_layout_);
  for (Int request = 0; request < std::ssize(fresh_); ++request) {
    const auto [entry, first, count] = fresh_[request];
    const Int length = old_length(request);
    for (Int t = 0; t < std::min(count, capacity_ - length); ++t) {
      const std::optional<Rows> place = place_of(request, length + t);
      for (Int head = 0; place && head < to.heads(); ++head) {
        std::vector<double> vector = read_vector(from, entry, first + t, head);
        if (name == "k_cache") rotate(vector, length + t);
        const double divisor = fresh.dtype == cache.dtype ? 1 : descale_at(descale, request, head);
        Int at = to.offset(place->entry, place->first, head);
        for (const double x : vector) {
          // By way of fp32, as in the kernels. Near a tie that decides which neighbour is stored.
          const double quotient = round_to(fp32, round_to(fp32, x) / divisor);
          const double stored = copy.array.values[at] = round_to(cache.dtype, quotient);
          // What saturates is no measure of the type's precision.
          const double error = std::abs(stored - x / divisor);
          if (error < std::abs(stored) / 4) {
            copy.rounding_error = std::max(copy.rounding_error, error);
          }
          copy.written[at++] = true;
        }
      }
    }
  }
  return to;
}

void Decoding::find_sequences() {
  Int gathered = 0;
  for (Int request = 0; request < std::ssize(queries_); ++request) {
    const Int end = std::min(old_length(request) + fresh_[request].count, capacity_);
    const Int first = std::clamp<Int>(entry_of(call_.cache.left_padding, request, 0), 0, end);
    const Rows& q = queries_[request];
    first_rows_.push_back(first);
    sequences_.push_back({q.entry, q.first, q.count, 0, end - first, 0, gathered});
    gathered += end - first;
  }
}

Decoding::Gathered Decoding::gather(const Vectors& cache, Int width) const {
  const Int rows = sequences_.empty() ? 0 : sequences_.back().kv_row + sequences_.back().kv_len;
  const Int element = static_cast<Int>(size_of(cache.tensor.dtype));
  Gathered all{std::vector<unsigned char>(rows * cache.heads() * width * element), {}};
  all.vectors = {Tensor(all.bytes.data(), cache.tensor.dtype, {1, rows, cache.heads(), width}),
                 Layout::bshd};
  if (cache.tensor.strides[3] != 1) fail("the last axis of a cache must have a stride of 1");
  const auto* from = static_cast<const unsigned char*>(cache.tensor.data);
  for (Int request = 0; request < std::ssize(sequences_); ++request) {
    const Sequence& s = sequences_[request];
    for (Int key = 0; key < s.kv_len; ++key) {
      const std::optional<Rows> place = place_of(request, first_rows_[request] + key);
      for (Int head = 0; place && head < cache.heads(); ++head) {
        std::memcpy(&all.bytes[all.vectors.offset(0, s.kv_row + key, head) * element],
                    from + cache.offset(place->entry, place->first, head) * element,
                    width * element);
      }
    }
  }
  return all;
}

}  // namespace flashjit::detail::reference
