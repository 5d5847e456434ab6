#include <cstddef>
#include <limits>

#include "runtime/cpu/codegen/math.hpp"
#include "runtime/cpu/codegen/tile_loops.hpp"
#include "runtime/cpu/codegen/units.hpp"

namespace flashjit::detail::cpu {
namespace {

using enum Element;
using Parameters = Assembler::Parameters;

Term minus_infinity(Assembler& a) { return a.real(-std::numeric_limits<float>::infinity()); }

/// gate * factor, but 0 where `gate` is 0 even if `factor` is not finite.
Term gated_product(const Term& gate, const Term& factor) {
  const Term zero = gate.assembler->real(0);
  return select(compare("oeq", gate, zero), zero, gate * factor);
}

void write_step(Assembler& a, const TileLoops& tile, const Term& scores, const Term& peaks,
                const Term& totals, const Term& rescales) {
  tile.each_column([&](const Term& column) {
    const Term old_peak = load(tile.floats(), peaks, column);
    const Local peak = a.local(old_peak);
    tile.each_key(column, [&](const Term& cell, const Term&) {
      const Term score = load(tile.floats(), scores, cell);
      peak.set(select(compare("ogt", score, peak.get()), score, peak.get()));
    });
    // While a query has seen no key, subtracting its peak would give NaN.
    const Term shift = select(compare("oeq", peak.get(), minus_infinity(a)), a.real(0), peak.get());
    const Local sum = a.local(broadcast(a.real(0), tile.floats().lanes));
    tile.each_key(column, [&](const Term& cell, const Term&) {
      const Term weight = softmax_exp(load(tile.floats(), scores, cell) - shift);
      store(weight, scores, cell);
      sum.set(sum.get() + weight);
    });
    const Term rescale = softmax_exp(old_peak - shift);
    store(peak.get(), peaks, column);
    store(multiply_add(load(tile.floats(), totals, column), rescale, sum.get()), totals, column);
    store(rescale, rescales, column);
  });
}

void write_backward(const TileLoops& tile, const Term& scores, const Term& gradient,
                    const Term& lses, const Term& residuals, const Term& deltas) {
  tile.each_column([&](const Term& column) {
    const Term lse = load(tile.floats(), lses, column);
    const Term residual = load(tile.floats(), residuals, column);
    const Term delta = load(tile.floats(), deltas, column);
    tile.each_key(column, [&](const Term& cell, const Term&) {
      const Term weight = softmax_exp(load(tile.floats(), scores, cell) - lse - residual);
      store(weight, scores, cell);
      store(gated_product(weight, load(tile.floats(), gradient, cell) - delta), gradient, cell);
    });
  });
}

Term odd_hash(Term x) {
  Assembler& a = *x.assembler;
  const auto fold = [&](int shift) {
    return binary("xor", x, binary("lshr", x, a.integer(shift, i32)));
  };
  x = fold(16) * static_cast<std::int32_t>(fj::kFirstMixFactor);
  x = fold(15) * static_cast<std::int32_t>(fj::kSecondMixFactor);
  return binary("or", fold(16), a.integer(1, i32));
}

void write_drop(Assembler& a, const TileLoops& tile, const Term& weights, const Term& keys) {
  const Term q_key = member(i32, keys, offsetof(DropoutKeys, pattern.q_key));
  const Term kv_key = member(i32, keys, offsetof(DropoutKeys, pattern.kv_key));
  const Term threshold = member(i32, keys, offsetof(DropoutKeys, threshold));
  const Term keep_scale = member(f32, keys, offsetof(DropoutKeys, keep_scale));
  tile.each_column([&](const Term& column) {
    const Term q_hash = odd_hash(tile.queries(column) + q_key);
    tile.each_key(column, [&](const Term& cell, const Term& kv) {
      const Term hash = q_hash * odd_hash(binary("xor", kv, kv_key));
      const Term kept = load(tile.floats(), weights, cell) * keep_scale;
      store(select(compare("ult", hash, threshold), a.real(0), kept), weights, cell);
    });
  });
}

}  // namespace

void write_softmax(Assembler& a, int lanes) {
  const Type floats{f32, lanes};
  a.function("softmax_step", {pointer, pointer, pointer, pointer, pointer},
             [&](const Parameters& p) { write_step(a, {p[0], lanes}, p[1], p[2], p[3], p[4]); });
  a.function(
      "softmax_backward", {pointer, pointer, pointer, pointer, pointer, pointer},
      [&](const Parameters& p) { write_backward({p[0], lanes}, p[1], p[2], p[3], p[4], p[5]); });
  a.function("drop", {pointer, pointer, pointer},
             [&](const Parameters& p) { write_drop(a, {p[0], lanes}, p[1], p[2]); });
  a.function("chain", {pointer, pointer, pointer}, [&](const Parameters& p) {
    TileLoops(p[0], lanes).each_cell([&](const Term& cell) {
      const Term gradient = load(floats, p[1], cell);
      store(gated_product(gradient, load(floats, p[2], cell)), p[1], cell);
    });
  });
  a.function("hide", {pointer, pointer, pointer}, [&](const Parameters& p) {
    TileLoops(p[0], lanes).each_cell([&](const Term& cell) {
      const Term visible = compare("ne", load({i32, lanes}, p[2], cell), a.integer(0, i32));
      store(select(visible, load(floats, p[1], cell), minus_infinity(a)), p[1], cell);
    });
  });
}

}  // namespace flashjit::detail::cpu
