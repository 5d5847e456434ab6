#include "runtime/cpu/kv_cache.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "templates/common/index_rules.cuh"

namespace flashjit::detail::cpu {
namespace {

using Vector = std::array<float, kMaxWidth>;

/// Nothing if the row, or its slot or page, is out of range.
std::optional<RowIndex> place_of(const fj::CacheIndex& cache, int request, int row, int head) {
  const int entry = fj::entry_of(cache, request, row);
  if (entry < 0) return std::nullopt;
  return RowIndex{entry, fj::row_in_entry(cache, row), head};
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
    const fj::Interval rows = fj::rows_of_request(side, request);
    const int entry = side.cu_seqlens != nullptr ? 0 : request;
    for (int row = rows.min; row <= rows.max; ++row) {
      for (int head = 0; head < heads; ++head) body(request, {entry, row, head}, row - rows.min);
    }
  }
}

}  // namespace

SequenceSide cached_keys(const fj::CacheIndex& cache, int request) {
  const fj::Interval rows = fj::cached_rows(cache, request);
  return {.held = {0, rows.size()}, .row_offset = rows.min, .length = rows.size(), .start = 0};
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
                      if (fj::is_padding_request(call.cache, request)) return;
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

void append_to_slot(const RowAccess& access, const fj::AppendPart& part,
                    const fj::SlotMapping& mapping, RowIndex from) {
  const int slot = mapping.slot_of(from.row);
  if (slot < 0) return;
  const int rows = mapping.page_rows.value();
  carry_row(access, {part.source, part.target, part.extents.width, nullptr, part.descale}, from,
            {slot / rows, slot % rows, from.head}, 0, 0);
}

}  // namespace flashjit::detail::cpu
