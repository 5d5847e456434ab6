#include <algorithm>
#include <array>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <doctest/doctest.h>

#include "flashjit/dsl.hpp"
#include "flashjit/error.hpp"
#include "flashjit/explain.hpp"
#include "generator/analysis/analysis.hpp"
#include "generator/expr/node.hpp"

namespace flashjit {
namespace {

using namespace dsl;
using Lines = std::vector<std::string>;

constexpr int kQueries = 150;
constexpr int kKeys = 190;
constexpr int kTile = 16;
constexpr int kShift = kKeys - kQueries;

MaskExplanation explained(const Expr& mask) { return explain_mask(Variant{}.mask(mask)); }

detail::TileAnalysis tiles_of(const Expr& mask) {
  return detail::analyse(Variant{}.mask(mask), false, {}).tiles;
}

/// The number of tiles whose verdict differs from the one that `visible` gives pair by pair.
int inexact_tiles(const Expr& mask, const std::function<bool(int, int)>& visible,
                  std::vector<InputBinding> inputs = {}, std::vector<ScalarBinding> scalars = {}) {
  const TileGrid grid =
      classify_tiles(Variant{}.mask(mask),
                     {kQueries, kKeys, kTile, kTile, 0, 0, std::move(inputs), std::move(scalars)});
  int inexact = 0;
  for (int row = 0; row < grid.rows; ++row) {
    for (int column = 0; column < grid.columns; ++column) {
      std::array<int, 2> count{};
      for (int i = row * kTile; i < std::min((row + 1) * kTile, kQueries); ++i) {
        for (int j = column * kTile; j < std::min((column + 1) * kTile, kKeys); ++j) {
          ++count[visible(i, j) ? 1 : 0];
        }
      }
      const Verdict some = count[0] == 0 ? Verdict::full : Verdict::partial;
      inexact += grid.at(row, column) != (count[1] == 0 ? Verdict::empty : some) ? 1 : 0;
    }
  }
  return inexact;
}

TEST_CASE("every spelling of a linear mask gives the same band and no residual") {
  for (const Expr& mask : {causal_top_left(), q >= kv, !(kv > q), q - kv >= 0, kv < q + 1,
                           0 <= q - kv, -q <= -kv, kv - q < 1, max(kv, 0 * q) <= q}) {
    INFO(mask.str());
    CHECK(explained(mask).band == Lines{"kv - q <= 0"});
    CHECK(explained(mask).residual == "true");
  }
  for (const Expr& mask : {causal(), window(-1, 0), kv + q_len <= q + kv_len}) {
    CHECK(explained(mask).band == Lines{"kv - q <= kv_len - q_len"});
  }
  CHECK(explained(abs(q - kv) <= 5).band == Lines{"kv - q >= -5", "kv - q <= 5"});
  CHECK(explained(q == kv - 2).band == Lines{"kv - q >= 2", "kv - q <= 2"});
  CHECK(explained(kv <= min(q, 99) && q > 3).band == Lines{"q >= 4", "kv <= 99", "kv - q <= 0"});
  CHECK(explained(!(kv > q || kv < 7)).band == Lines{"kv >= 7", "kv - q <= 0"});
  CHECK(explained(kv >= 0).band.empty());
}

TEST_CASE("run-time windows, switches and padding leave no residual") {
  const Expr left = scalar<int>("left");
  for (const Expr& mask :
       {window(left, scalar<int>("right")), head < 2 && causal(),
        where(head < 2, causal(), window(7, 0)), q - kv <= input<std::int64_t>("widths")(head)}) {
    CHECK(explained(mask).residual == "true");
  }
  for (const DType dtype : {DType::int32, DType::int64}) {
    const Input lengths("lengths", dtype);
    const MaskExplanation padded = explained(key_padding(lengths) && (q + kv) % 2 == 0);
    REQUIRE(padded.band.size() == 1);
    CHECK(padded.band[0].starts_with("kv <= "));
    CHECK(padded.residual == ((q + kv) % 2 == 0).str());
  }
}

TEST_CASE("a disjunction and a chunk keep a band around them") {
  CHECK(explained(causal() && chunks(8)).band ==
        Lines{"kv - q >= kv_len - q_len - 7", "kv - q <= kv_len - q_len"});
  CHECK(explained(kv < 20 || kv <= q).band == Lines{"kv - q <= 19"});
  CHECK(explained(abs(q - kv) < 3 || q - kv == 9).band == Lines{"kv - q >= -9", "kv - q <= 2"});
  CHECK(explained(floor_div(q, 64) == floor_div(kv, 64)).band ==
        Lines{"kv - q >= -63", "kv - q <= 63"});
}

TEST_CASE("masks of positions get the best verdict for every tile") {
  const Scalar size = scalar<int>("size");
  const auto in_chunk = [](int i, int j) { return (i + kShift) / 48 == j / 48; };
  const auto is_causal = [](int i, int j) { return j <= i + kShift; };
  const auto in_window = [&](int i, int j) { return is_causal(i, j) && j >= i + kShift - 48; };
  CHECK(inexact_tiles(causal(), is_causal) == 0);
  CHECK(inexact_tiles(window(size, 0), in_window, {}, {{size, 48}}) == 0);
  CHECK(inexact_tiles(window(size, 0), is_causal, {}, {{size, -1}}) == 0);
  CHECK(inexact_tiles(chunks(48), in_chunk) == 0);
  CHECK(inexact_tiles(chunks(size), in_chunk, {}, {{size, 48}}) == 0);
  CHECK(inexact_tiles(prefix(96), [&](int i, int j) { return j < 96 || is_causal(i, j); }) == 0);
  CHECK(inexact_tiles(causal() && (window(48, 0) || sink_tokens(4)),
                      [&](int i, int j) { return j < 4 || in_window(i, j); }) == 0);
  CHECK(inexact_tiles((floor_div(q, 16) - floor_div(kv, 16)) % 3 == 0,
                      [](int i, int j) { return (i / 16 - j / 16) % 3 == 0; }) == 0);
  CHECK(inexact_tiles((kv - q) % 100 < 50, [](int i, int j) { return (j - i + 200) % 100 < 50; }) ==
        0);
  CHECK(inexact_tiles((floor_div(q, 32) ^ floor_div(kv, 32)) == 1,
                      [](int i, int j) { return ((i / 32) ^ (j / 32)) == 1; }) == 0);
  CHECK(inexact_tiles(kv < q * 0.5 + 20, [](int i, int j) { return j < i * 0.5 + 20; }) == 0);
}

TEST_CASE("masks that read tensors get the best verdict for every tile") {
  std::vector<std::int64_t> ids(kKeys);
  for (int i = 0; i < kKeys; ++i) ids[i] = (i >= 70 ? 1 : 0) + (i >= 128 ? 1 : 0);
  const Input document = input<std::int64_t>("document");
  const std::vector<InputBinding> documents{{document, Tensor(ids.data(), DType::int64, {kKeys})}};
  const auto together = [&](int i, int j) { return ids[i + kShift] == ids[j]; };
  CHECK(inexact_tiles(same_document(document), together, documents) == 0);
  CHECK(inexact_tiles(document(q + kShift) - document(kv) == 0, together, documents) == 0);

  std::vector<char> bits(std::size_t{kQueries} * kKeys);
  const auto pattern = [](int i, int j) { return (i / 40 + j / 24) % 3 == 0; };
  for (int i = 0; i < std::ssize(bits); ++i) bits[i] = pattern(i / kKeys, i % kKeys) ? 1 : 0;
  const Input table = input<bool>("table", 2);
  const std::vector<InputBinding> tables{
      {table, Tensor(bits.data(), DType::boolean, {kQueries, kKeys})}};
  CHECK(inexact_tiles(table(q, kv), pattern, tables) == 0);
  const auto coarse = [&](int i, int j) { return pattern(i / 2, j / 2); };
  CHECK(inexact_tiles(table(floor_div(q, 2), floor_div(kv, 2)), coarse, tables) == 0);

  const Expr shifted = kv <= q + document(batch + 130);
  CHECK(inexact_tiles(shifted, [](int i, int j) { return j <= i + 2; }, documents) == 0);
  CHECK(explained(shifted).band.size() == 1);
}

TEST_CASE("doubles, wrapped integers and tests for NaN keep their verdicts") {
  std::vector<double> times(kKeys);
  for (int i = 0; i < kKeys; ++i) times[i] = 1.7e9 + i;
  const Input time = input<double>("time");
  const std::vector<InputBinding> bound{{time, Tensor(times.data(), DType::fp64, {kKeys})}};
  const auto is_near = [](int i, int j) { return std::abs(i - j) < 20; };
  const Expr age = abs(to_double(time(q)) - to_double(time(kv)));
  CHECK(inexact_tiles(age < 20, is_near, bound) == 0);
  CHECK(inexact_tiles(where(age != age, 99, min(age, 50)) < 20, is_near, bound) == 0);
  constexpr std::int64_t kHalf = std::int64_t{1} << 31;
  CHECK(inexact_tiles(abs(((q - kv + kHalf) & (2 * kHalf - 1)) - kHalf) < 20, is_near) == 0);
}

TEST_CASE("an alternative within a band leaves no residual to test") {
  const Expr alternative = q % 3 == 0 && kv - q <= -16;
  CHECK(explained(alternative || kv <= q).band == Lines{"kv - q <= 0"});
  CHECK(explained(alternative || kv <= q).residual == "true");
}

TEST_CASE("summaries are maximal, shared, and say what they vary with") {
  const Input ids = input<int>("ids", 2);
  const Expr of_q = ids(batch, q) + 1;
  const auto summaries = tiles_of(of_q == ids(head, kv) || of_q < kv).summaries;
  REQUIRE(summaries.size() == 2);
  CHECK(detail::same(summaries[0].value, of_q));
  const auto axes = [](const detail::Summary& summary) {
    return std::array{along_q(summary.axis), along_kv(summary.axis), summary.per_batch,
                      summary.per_head};
  };
  CHECK(axes(summaries[0]) == std::array{true, false, true, false});
  CHECK(axes(summaries[1]) == std::array{false, true, false, true});
  CHECK(axes(tiles_of(ids(q + q_start, kv) > 0).summaries.at(0)) ==
        std::array{true, true, true, false});
  CHECK(tiles_of(ids(floor_div(q, 128), floor_div(kv, 128)) > 0).summaries.empty());
  CHECK(tiles_of(prefix(ids(batch, 0))).summaries.empty());
  CHECK(tiles_of(pow(ids(0, q) * 0.5, kv * 0.5) > 1).summaries.empty());
}

TEST_CASE("without its inputs a mask still has the verdicts that need none") {
  const Variant variant = Variant{}
                              .mask(causal() && same_document(input<int>("ids")))
                              .score(alibi(input<float>("slopes")(head)));
  const TileGrid grid = classify_tiles(variant, {.seq_q = 256, .seq_k = 256});
  CHECK(grid.unbound == Lines{"ids"});
  CHECK(grid.verdicts ==
        std::vector{Verdict::partial, Verdict::empty, Verdict::partial, Verdict::partial});
}

TEST_CASE("a query for tiles is checked") {
  const Variant variant = Variant{}.mask(same_document(input<int>("ids")));
  const float number = 0;
  const Tensor floats(&number, fp32, {1});
  const auto refused = [&](const TileQuery& query, const char* words) {
    CHECK_THROWS_WITH_AS(classify_tiles(variant, query), doctest::Contains(words), InvalidArgument);
  };
  refused({.seq_q = 8, .seq_k = 8, .tile_q = 0}, "tile_q is 0");
  refused({.seq_q = -1}, "seq_q is -1");
  refused({.seq_q = 1 << 28, .seq_k = 1 << 28}, "larger tiles");
  refused({.seq_q = 8, .seq_k = 8, .inputs = {{"id", floats}}}, "no input 'id'; it has 'ids'");
  refused({.seq_q = 8, .seq_k = 8, .inputs = {{"ids", floats}}}, "the input 'ids'");
}

}  // namespace
}  // namespace flashjit
