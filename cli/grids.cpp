#include "grids.hpp"

#include <array>
#include <cmath>
#include <random>

namespace flashjit::cli {
namespace {

using Cases = std::vector<BenchCase>;

struct Size {
  int batch, heads, kv_heads, seq_q, seq_k;
  bool causal;
};

BenchCase sized(ProblemFlags flags, const Size& size, int head_dim = 128) {
  flags.batch = size.batch;
  flags.heads = size.heads;
  flags.kv_heads = size.kv_heads;
  flags.seq_q = size.seq_q;
  flags.seq_k = size.seq_k;
  flags.causal = size.causal;
  flags.head_dim = head_dim;
  return {fmt::format("d{} b{} h{}/{} {}x{} {}", head_dim, size.batch, size.heads, size.kv_heads,
                      size.seq_q, size.seq_k, size.causal ? "causal" : "full"),
          flags};
}

Cases dense(const ProblemFlags& base) {
  Cases cases;
  for (const int head_dim : {64, 128, 256}) {
    const int heads = 2048 / head_dim;
    for (const bool causal : {false, true}) {
      for (const int length : {1024, 4096, 16384}) {
        cases.push_back(
            sized(base, {16384 / length, heads, heads, length, length, causal}, head_dim));
      }
    }
  }
  return cases;
}

Cases odd(const ProblemFlags& base) {
  return {sized(base, {2, 32, 8, 8192, 8192, true}),   sized(base, {1, 4, 1, 8192, 8192, true}),
          sized(base, {2, 48, 48, 1021, 1021, false}), sized(base, {4, 16, 16, 4097, 4097, true}),
          sized(base, {2, 8, 8, 1989, 15344, false}),  sized(base, {4, 16, 16, 4097, 163, false})};
}

Cases varlen(const ProblemFlags& base) {
  constexpr std::array<std::array<int, 4>, 6> kSizes{{{2, 16, 4, 1024},
                                                      {8, 16, 2, 2048},
                                                      {2, 16, 8, 16384},
                                                      {2, 48, 12, 1024},
                                                      {4, 64, 8, 4096},
                                                      {4, 128, 16, 16384}}};
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,cert-msc32-c): every run times the same lengths
  Cases cases;
  for (const auto& [batch, heads, kv_heads, longest] : kSizes) {
    ProblemFlags flags = base;
    flags.heads = heads;
    flags.kv_heads = kv_heads;
    flags.causal = true;
    std::string lengths;
    for (int i = 0; i < batch; ++i) {
      lengths += fmt::format("{}{}", i == 0 ? "" : ",", 1 + random() % longest);
    }
    flags.lengths = lengths;
    cases.push_back(
        {fmt::format("d128 b{} h{}/{} up to {}", batch, heads, kv_heads, longest), flags});
  }
  return cases;
}

Cases variants(const ProblemFlags& base) {
  constexpr int kHeads = 16;
  Cases cases;
  const auto add = [&](const char* name) -> ProblemFlags& {
    cases.push_back({name, sized(base, {2, kHeads, kHeads, 8192, 8192, true}).flags});
    return cases.back().flags;
  };
  add("causal");
  add("window").mask = "window(1023, 0)";
  ProblemFlags& documents = add("documents");
  documents.mask = "document[q] == document[kv]";
  documents.fills = {"document=runs:3000,211,1900,640,2300,141"};
  ProblemFlags& prefix = add("prefix");
  prefix.mask = "prefix(2048)";
  prefix.causal = false;
  ProblemFlags& alibi = add("alibi");
  alibi.score = "alibi(slopes[head])";
  alibi.fills = {"slopes=values:"};
  for (int head = 0; head < kHeads; ++head) {
    alibi.fills[0] +=
        fmt::format("{}{}", head == 0 ? "" : ",", std::exp2(-8.0 * (head + 1) / kHeads));
  }
  add("softcap").score = "softcap(50)";
  return cases;
}

Cases fp8(const ProblemFlags& given) {
  ProblemFlags base = given;
  base.dtype = base.dtype.value_or("e4m3");
  Cases cases;
  for (const bool causal : {false, true}) {
    for (const int length : {4096, 16384}) {
      cases.push_back(sized(base, {16384 / length, 16, 16, length, length, causal}));
    }
  }
  return cases;
}

Cases decode(const ProblemFlags& given) {
  ProblemFlags base = given;
  base.decode = true;
  return {sized(base, {64, 32, 8, 1, 8192, false}), sized(base, {8, 32, 8, 1, 8192, false}),
          sized(base, {1, 32, 8, 1, 131072, false}), sized(base, {16, 28, 4, 1, 32768, false})};
}

void refuse_decided(const ProblemFlags& f) {
  if (f.variant || f.layout || f.mask || f.score || f.head_dim || f.value_head_dim || f.causal ||
      f.batch || f.heads || f.kv_heads || f.seq_q || f.seq_k || f.lengths || f.cache_lengths ||
      f.values_in_keys || f.input || !f.fills.empty() || !f.scalars.empty()) {
    fail("--grid decides the shapes, head sizes, expressions and data; leave out their flags");
  }
}

}  // namespace

std::vector<BenchCase> grid_cases(std::string_view grid, const ProblemFlags& base) {
  constexpr std::array kGrids{dense, odd, varlen, variants, fp8, decode};
  const std::size_t index =
      parse_choice("--grid", grid, {"dense", "odd", "varlen", "variants", "fp8", "decode"});
  refuse_decided(base);
  return kGrids.at(index)(base);
}

}  // namespace flashjit::cli
