#include "grids.hpp"

#include <algorithm>
#include <cmath>

#include <fmt/format.h>
#include <fmt/ranges.h>

namespace flashjit::cli {
namespace {

/// grids.csv, which benchmarks/peers.py reads too.
constexpr std::string_view kTable =
#include "grids.inc"
    ;

enum Column : std::uint8_t {
  kGrid,
  kBatch,
  kHeads,
  kKvHeads,
  kSeqQ,
  kSeqK,
  kHeadDim,
  kVariant,
  kLengths
};
using Row = std::vector<std::string>;

/// Of the packed sequences, or of the documents.
std::string lengths_of(const Row& row) {
  std::string lengths = row[kLengths];
  std::ranges::replace(lengths, ' ', ',');
  return lengths;
}

BenchCase with_variant(ProblemFlags flags, const Row& row) {
  const std::string& variant = row[kVariant];
  if (variant == "causal") return {variant, flags};
  if (variant == "window1024") {
    flags.mask = "window(1023, 0)";
    return {"window", flags};
  }
  if (variant == "document") {
    flags.mask = "document[q] == document[kv]";
    flags.fills = {"document=runs:" + lengths_of(row)};
    return {"documents", flags};
  }
  if (variant == "prefix2048") {
    flags.mask = "prefix(2048)";
    flags.causal = false;
    return {"prefix", flags};
  }
  if (variant == "softcap50") {
    flags.score = "softcap(50)";
    return {"softcap", flags};
  }
  if (variant != "alibi") fail<InternalError>("grids.csv has the unknown variant {}", variant);
  std::vector<double> slopes;
  const auto heads = static_cast<double>(*flags.heads);
  for (int head = 1; head <= heads; ++head) slopes.push_back(std::exp2(-8 * head / heads));
  flags.score = "alibi(slopes[head])";
  flags.fills = {fmt::format("slopes=values:{}", fmt::join(slopes, ","))};
  return {variant, flags};
}

BenchCase case_of(ProblemFlags flags, const Row& row) {
  const auto number = [&](Column column) { return parse_integer("grids.csv", row[column]); };
  const std::string& grid = row[kGrid];
  const std::string size =
      fmt::format("d{} b{} h{}/{}", row[kHeadDim], row[kBatch], row[kHeads], row[kKvHeads]);
  flags.heads = number(kHeads);
  flags.kv_heads = number(kKvHeads);
  flags.head_dim = number(kHeadDim);
  flags.causal = row[kVariant] != "full";
  if (grid == "varlen") {
    flags.lengths = lengths_of(row);
    return {fmt::format("{} up to {}", size, row[kSeqQ]), flags};
  }
  flags.batch = number(kBatch);
  flags.seq_q = number(kSeqQ);
  flags.seq_k = number(kSeqK);
  if (grid == "variants") return with_variant(flags, row);
  if (grid == "fp8") flags.dtype = flags.dtype.value_or("e4m3");
  if (grid == "decode") flags.decode = true;
  return {fmt::format("{} {}x{} {}", size, row[kSeqQ], row[kSeqK], row[kVariant]), flags};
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
  const std::initializer_list<std::string_view> names{"dense",    "odd", "varlen",
                                                      "variants", "fp8", "decode"};
  const std::string_view name = names.begin()[parse_choice("--grid", grid, names)];
  refuse_decided(base);
  std::vector<BenchCase> cases;
  for (const std::string& line : split(kTable, '\n')) {
    const Row row = split(line, ',');
    // Only Python can write a mask by hand.
    if (row[kGrid] == name && row[kVariant] != "causal_by_hand")
      cases.push_back(case_of(base, row));
  }
  return cases;
}

}  // namespace flashjit::cli
