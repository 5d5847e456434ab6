// The suites of this program run on the device that FLASHJIT_TEST_DEVICE names:
//   small  short enough, and with few enough kernels, for an emulated GPU; it keeps to `shared`
//   wide   many variants at moderate lengths
//   large  sizes that need a real GPU
#pragma once

#include <cstdint>
#include <limits>
#include <ostream>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "flashjit/flashjit.hpp"
#include "tests/support/decoding.hpp"
#include "tests/support/problem.hpp"

namespace flashjit::test {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();

/// Whether plans take Hopper's own kernels, on a real or an emulated GPU.
bool on_hopper_kernels();

/// The variants of the small suite. Each costs compiles, so prefer one of these to a new one.
/// Sinks, the scale, head counts and the choice of bshd or bhsd cost none.
namespace shared {
Variant full();           ///< bf16 128
Variant causal();         ///< bf16 128
Variant window();         ///< bf16 64, with the scalars `left` and `right`, open by default
Variant packed_window();  ///< bf16 128, with the same scalars
Variant packed_full();    ///< fp16 80
Variant softcapped();     ///< bf16 256, causal, with the scalar `cap`, 50 by default
Variant documents();      ///< fp16 64, causal, with the int32 input `ids` [batch, key]
Variant dense_mask();     ///< bf16 64, with the bool input `visible` [q, kv]
Variant biased();         ///< bf16 64, with `bias` bf16 [batch, head, q, kv] and `lengths` [batch]
Variant relative();       ///< fp16 64, dropout, with the inputs of `bind_relative`
Variant packed_causal();  ///< bf16 128, for decoding
Variant fp8_cache();      ///< bf16 128 over e4m3, causal, for decoding
Variant fp8_causal();     ///< e4m3 128
}  // namespace shared

std::vector<ScalarBinding> window_sides(std::int64_t left, std::int64_t right);
/// A table of 32 buckets for each head and ALiBi slopes, with the gradients of both.
void bind_relative(Problem& problem);
/// Numbers the tokens of every batch entry by documents of these lengths, each entry a bit later.
void bind_documents(Problem& problem, const std::vector<int>& lengths);

/// With q = 0 and v[j] = j, a row's output is the mean index of the keys that it sees.
void make_index_probe(Problem& problem);
/// Element 0 of each row's output, for a single head.
std::vector<double> first_column(const Problem& problem);

/// Verifies the fused and the split backward, and compares them with each other.
void verify_both_forms(Problem& problem);
/// Verifies both, and that they differ by no more than either may differ from the reference.
void verify_alike(Problem& a, Problem& b);
void verify_alike(Decoding& a, Decoding& b);
/// Runs the backward again and again; the gradients must keep their bits.
void check_repeatable(Problem& problem, int runs);

/// Where a problem is cut: the positions, heads and batch entries at which a new piece starts.
struct Cuts {
  Extents q{}, kv{}, heads{}, batch{};
};
/// Runs a problem with fp32 results by one call for each piece.
void run_in_pieces(Problem& problem, const Cuts& cuts);
void verify_in_pieces(Problem& problem, const Cuts& cuts);

}  // namespace flashjit::test
