#include "tests/support/peaks.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <iterator>
#include <numeric>
#include <utility>

#include <fmt/core.h>

#include "tests/support/random.hpp"

namespace flashjit::test {
namespace {

using Int = std::int64_t;
using Values = std::vector<double>;

/// Of one sequence, as [token, head, dim].
struct Tokens {
  Values values;
  Int heads, width;

  [[nodiscard]] Int count() const { return std::ssize(values) / (heads * width); }
  double* at(Int token, Int head) { return &values[(token * heads + head) * width]; }
};

Tokens tokens_of(const Array& rows) {
  const Extents shape = rows.shape();
  return {rows.values(), shape[shape.size() - 2], shape.back()};
}

/// Through the last coordinate, which a partial rotary embedding leaves alone. q and k take equal
/// shares of the product, so that both fit fp8.
void add_by_key(const Peaks& peaks, double product, Tokens& q, Tokens& k) {
  const double shared = std::sqrt(std::abs(product));
  for (Int i = q.width - 1; i < std::ssize(q.values); i += q.width) q.values[i] = shared;
  for (Int key = 0; key < k.count(); ++key) {
    const double along = static_cast<double>(key) / static_cast<double>(k.count()) - 0.5;
    const double share = peaks.kind == Peaks::Kind::drift ? along : key == 0 ? 1 : 0;
    for (Int head = 0; head < k.heads; ++head)
      k.at(key, head)[k.width - 1] = share * product / shared;
  }
}

void add_by_query(const Peaks& peaks, double product, Tokens& q, Tokens& k) {
  Random random(peaks.seed);
  for (Int query = 0; query < q.count(); ++query) {
    const int own = static_cast<int>(std::max<Int>(query + k.count() - q.count(), 0));
    for (Int head = 0; head < q.heads; ++head) {
      const int chosen = peaks.kind == Peaks::Kind::diagonal ? own : random.between(0, own);
      const double* key = k.at(chosen, head / (q.heads / k.heads));
      const double factor = product / std::inner_product(key, key + k.width, key, 0.0);
      double* target = q.at(query, head);
      for (Int d = 0; d < q.width; ++d) target[d] += factor * key[d];
    }
  }
}

void impose(const Peaks& peaks, const Operands& operands, Tokens& q, Tokens& k) {
  if (q.count() == 0 || k.count() == 0) return;
  const double product = peaks.amount / operands.scale.value_or(operands.variant.scale());
  switch (peaks.kind) {
    case Peaks::Kind::sink:
    case Peaks::Kind::drift: return add_by_key(peaks, product, q, k);
    case Peaks::Kind::retrieved:
    case Peaks::Kind::diagonal: return add_by_query(peaks, product, q, k);
    case Peaks::Kind::large:
      for (double& value : q.values) value *= peaks.amount;
  }
}

}  // namespace

std::string Peaks::str() const {
  constexpr std::array kNames{"sink", "retrieved", "diagonal", "large", "drift"};
  return fmt::format("scores: {} {}", kNames.at(static_cast<std::size_t>(kind)), amount);
}

void impose(const Peaks& peaks, Problem& problem) {
  const Description& d = problem.description;
  for (Int i = 0; i < d.batch; ++i) {
    const auto rows_of = [&](const Array& array, const std::vector<int>& starts) {
      return starts.empty() ? problem.by_row(array).slice(0, i, 1)
                            : array.slice(0, starts[i], starts[i + 1] - starts[i]);
    };
    const Array queries = rows_of(problem.q, d.cu_seqlens_q);
    const Array keys = rows_of(problem.k, d.cu_seqlens_k);
    Tokens q = tokens_of(queries);
    Tokens k = tokens_of(keys);
    impose(peaks, problem, q, k);
    queries.set(q.values);
    keys.set(k.values);
  }
}

void impose(const Peaks& peaks, Decoding& decoding) {
  const Requests& r = decoding.requests;
  for (int i = 0; i < std::ssize(r.lengths); ++i) {
    std::vector<Array> pieces;
    for (int row = r.left_padding.empty() ? 0 : r.left_padding[i]; row < r.lengths[i]; ++row) {
      pieces.push_back(decoding.cached(decoding.k, i, row));
    }
    if (decoding.k_new.given()) pieces.push_back(decoding.rows_of(decoding.k_new, r.fresh, i));
    Tokens k{{}, r.kv_heads, decoding.variant.head_dim()};
    for (const Array& piece : pieces)
      std::ranges::copy(piece.values(), std::back_inserter(k.values));

    const Array queries = decoding.rows_of(decoding.q, r.queries, i);
    Tokens q = tokens_of(queries);
    impose(peaks, decoding, q, k);
    queries.set(q.values);
    auto next = k.values.begin();
    for (const Array& piece : pieces) {
      const auto first = std::exchange(next, next + piece.host().num_elements());
      piece.set({first, next});
    }
  }
}

}  // namespace flashjit::test
