#include "runtime/cpu/kv_cache.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

namespace flashjit::detail::cpu {
namespace {

constexpr int kMaxHeadSize = 576;
using Vector = std::array<float, kMaxHeadSize>;

Extent rows_of_request(const fj::Side& side, int request) {
  if (side.cu_seqlens == nullptr) return {0, side.rows};
  return {side.cu_seqlens[request], side.cu_seqlens[request + 1]};
}

int length_before_append(const fj::CacheIndex& cache, int request) {
  if (cache.lengths == nullptr) return cache.capacity;
  return std::clamp(cache.lengths[request], 0, cache.capacity);
}

/// Nothing if the row, or its slot or page, is out of range.
std::optional<RowIndex> place_of(const fj::CacheIndex& cache, int request, int row, int head) {
  if (row >= cache.capacity) return std::nullopt;
  RowIndex place{cache.slots != nullptr ? cache.slots[request] : request, row, head};
  if (cache.page_table != nullptr) {
    place.entry = cache.page_table[request * cache.page_table_stride + (row >> cache.page_shift)];
    place.row = row & ((1 << cache.page_shift) - 1);
  }
  if (place.entry < 0 || place.entry >= cache.entries) return std::nullopt;
  return place;
}

void rotate(const RowAccess& access, const fj::Rotary& rotary, int position, Vector& x) {
  const int half = rotary.dim / 2;
  const auto row_of = [&](const void* table, fj::i64 stride) {
    Vector row;
    access.read({const_cast<void*>(table), 0, stride, 0, rotary.type},
                {0, std::min(position, rotary.positions - 1), 0}, 1, half, {row.data()});
    return row;
  };
  const Vector cos = row_of(rotary.cos, rotary.cos_stride);
  const Vector sin = row_of(rotary.sin, rotary.sin_stride);
  for (int pair = 0; pair < half; ++pair) {
    float& first = x[rotary.interleaved ? 2 * pair : pair];
    float& second = x[rotary.interleaved ? 2 * pair + 1 : pair + half];
    const float turned = first * cos[pair] - second * sin[pair];
    second = second * cos[pair] + first * sin[pair];
    first = turned;
  }
}

/// The new keys, the new values or the queries, and where they go.
struct Part {
  const fj::Rows& source;
  const fj::Rows& target;
  int width;
  const fj::Rotary* rotary;  ///< null: no rotation
  fj::Descale descale;
};

void carry_row(const RowAccess& access, const Part& part, RowIndex from, RowIndex to, int request,
               int position) {
  if (part.source.type == part.target.type && part.rotary == nullptr) {
    std::memmove(address_of(part.target, to), address_of(part.source, from),
                 Index{part.width} * fj::bytes_of(part.source.type));
    return;
  }
  Vector x;
  access.read(part.source, from, 1, part.width, {x.data()});
  if (part.rotary != nullptr) rotate(access, *part.rotary, position, x);
  const float descale = descale_at(part.descale, request, from.head);
  for (int i = 0; i < part.width; ++i) x[i] /= descale;
  access.write(part.target, to, 1, part.width, {x.data()});
}

/// Calls `body(request, index, token)` for each vector of a tensor that a request owns.
template <class Body>
void for_each_vector(const fj::Side& side, int requests, int heads, const Body& body) {
  for (int request = 0; request < requests; ++request) {
    const Extent rows = rows_of_request(side, request);
    const int entry = side.cu_seqlens != nullptr ? 0 : request;
    for (int row = rows.begin; row < rows.end; ++row) {
      for (int head = 0; head < heads; ++head) body(request, {entry, row, head}, row - rows.begin);
    }
  }
}

}  // namespace

SequenceSide cached_keys(const fj::CacheIndex& cache, int request) {
  const int fresh = rows_of_request(cache.fresh, request).size();
  const int end = std::min(length_before_append(cache, request) + fresh, cache.capacity);
  const int first =
      cache.left_padding != nullptr ? std::clamp(cache.left_padding[request], 0, end) : 0;
  return {.held = {0, end - first}, .row_offset = first, .length = end - first, .start = 0};
}

void read_cached(const RowAccess& access, const fj::CacheIndex& cache, const fj::Rows& tensor,
                 int request, Extent rows, int head, int width, Matrix target) {
  for (int i = 0; i < rows.size(); ++i) {
    if (const auto place = place_of(cache, request, rows.begin + i, head)) {
      access.read(tensor, *place, 1, width, target.below(i));
    } else {
      std::fill_n(target[i], width, 0.0F);
    }
  }
}

void append(const RowAccess& access, const DecodeCall& call, int head_dim, int value_dim,
            const fj::Rows& rotated_q) {
  const fj::Problem& problem = call.problem;
  const fj::Rotary* rotary = call.rotary.cos != nullptr ? &call.rotary : nullptr;
  for (const Part& part : {Part{call.k_new, call.k, head_dim, rotary, call.descales.k},
                           Part{call.v_new, call.v, value_dim, nullptr, call.descales.v}}) {
    if (part.source.data == nullptr) continue;
    for_each_vector(call.cache.fresh, problem.batch, problem.kv_heads,
                    [&](int request, RowIndex from, int token) {
                      const int row = length_before_append(call.cache, request) + token;
                      if (const auto to = place_of(call.cache, request, row, from.head)) {
                        carry_row(access, part, from, *to, request, row);
                      }
                    });
  }
  if (rotary == nullptr) return;
  const Part queries{call.q, rotated_q, head_dim, rotary, {}};
  for_each_vector(
      problem.q, problem.batch, problem.heads, [&](int request, RowIndex at, int token) {
        const int position =
            length_before_append(call.cache, request) + (rotary->advance_queries ? token : 0);
        carry_row(access, queries, at, at, request, position);
      });
}

}  // namespace flashjit::detail::cpu
