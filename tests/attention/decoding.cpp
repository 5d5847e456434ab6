// Decoding: packed heads, split keys, variants, batch invariance and real models.
#include <cmath>
#include <numeric>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using Numbers = std::vector<int>;

void check_splits(Decoding& p, const Numbers& counts) {
  p.options().num_splits = 1;
  const check::Reference reference = p.verify();
  const std::vector<double> whole = p.out.values();
  for (const int splits : counts) {
    CAPTURE(splits);
    p.options().num_splits = splits;
    p.run();
    p.check_results(reference);
    CHECK(largest_difference(p.out.values(), whole) <=
          reference.compare("out", p.out.host()).allowance);
  }
}

/// Softcap, ALiBi, and a window whose width depends on the head.
Variant by_head() {
  using namespace dsl;
  return Variant()
      .head_dim(256)
      .mask(causal() && window(20 + 70 * head, 0))
      .score(alibi(input<float>("slopes")(head), softcap(5)));
}

void check_by_head(const Variant& variant, const Requests& requests) {
  Decoding p(variant, requests);
  p.input("slopes", {requests.heads}).generate([](const Extents& at) {
    return std::exp2(-3 - at[0]);
  });
  check_splits(p, {3});
}

/// A query sees the whole prefix, and of the drafted keys those that `tree` [batch, q, q] allows.
Variant tree_masked() {
  using namespace dsl;
  const Expr node = kv - (kv_len - q_len);
  return Variant().dtype(fp16).mask(node < 0 || input<bool>("tree", 3)(batch, q, node));
}

/// Each node's parent is an earlier one, chosen by `shape` and the request.
void draw_trees(Decoding& p, std::int64_t shape) {
  const std::int64_t nodes = p.requests.queries[0];
  p.input("tree", {p.q.shape()[0], nodes, nodes}).generate([&](const Extents& at) {
    std::int64_t node = at[1];
    while (node > at[2]) node = (node - 1) / (shape + at[0] % 3);
    return node == at[2];
  });
}

void check_tree(const Requests& requests) {
  Decoding p(tree_masked(), requests);
  draw_trees(p, 2);
  check_splits(p, {4});
  draw_trees(p, 1);
  p.verify();
}

Variant latent() {
  const double scale = std::pow(1 + 0.1 * std::log(40), 2) / std::sqrt(192);
  return shared::causal().values_in_keys(true).head_dim(576).value_head_dim(512).scale(scale);
}

/// Poisons the keys and values more than `left` before each request's first query.
void free_behind_window(Decoding& p, int left) {
  const Requests& r = p.requests;
  p.scalars = window_sides(left, 0);
  for (int request = 0; request < std::ssize(r.lengths); ++request) {
    // A page that the window still reaches into cannot be freed.
    const int behind = r.lengths[request] - r.queries[request] - left;
    for (int row = 0; row < behind - behind % std::max<std::int64_t>(r.page_size, 1); ++row) {
      p.cached(p.k, request, row).fill(std::nan(""));
      p.cached(p.v, request, row).fill(std::nan(""));
    }
  }
}

/// The results of the request whose id is 9.
std::vector<double> invariant_result(const Variant& variant, Requests requests,
                                     std::optional<Shape> planned = {}) {
  requests.heads = 8;
  requests.kv_heads = 2;
  Decoding p(variant, requests);
  p.options().batch_invariant = true;
  p.planned = planned;
  p.verify();
  int request = 0;
  while (requests.ids[request] != 9) ++request;
  return p.result_of(request);
}

void check_invariance(const Variant& variant, int length) {
  const std::vector<double> alone = invariant_result(variant, {.lengths = {length}, .ids = {9}});
  const auto same = [&](const Requests& requests, std::optional<Shape> planned = {}) {
    return largest_difference(alone, invariant_result(variant, requests, planned)) == 0;
  };
  CHECK(same({.lengths = {3, length, 2 * length}, .ids = {1, 9, 2}}));
  CHECK(same({.lengths = {5, 0, 70, 1, 9, 300, length}, .ids = {1, 2, 3, 4, 5, 6, 9}}));
  CHECK(same({.lengths = {length}, .capacity = 9 * length, .ids = {9}}));
  CHECK(same({.lengths = {length, 40}, .page_size = 16, .ids = {9, 1}}));
  CHECK(same({.lengths = {length}, .ids = {9}}, Shape{256, 8, 2, 1, 131072}));
  CHECK(same({.lengths = {length}, .ids = {9}}, Shape{1, 8, 2, 100, length}));
}

/// One chunk of a prompt, `decodes` requests of one query, and idle slots among them.
Requests mixed_batch(int chunk, int decodes, int longest) {
  Requests r{.heads = 7, .lengths = {chunk / 2}, .queries = {chunk}, .page_size = 16};
  for (int i = 0; i < decodes; ++i) {
    r.lengths.push_back(i % 5 == 2 ? 0 : (i + 1) * 7919 % longest);
    r.queries.push_back(i % 5 == 2 ? 0 : 1);
  }
  r.fresh = r.queries;
  r.rotated = 128;
  return r;
}

void check_qwen(const Variant& variant, Requests requests, int kv_heads) {
  requests.heads = 7 * kv_heads;
  requests.kv_heads = kv_heads;
  requests.quantise = true;
  Decoding p(variant.layout(Layout::thd), requests);
  p.interleaved = false;
  p.verify();
}

void check_empty_neighbours(int count, int queries, int runs) {
  Requests requests{.queries = {queries}};
  for (int i = 0; i < count; ++i) requests.lengths.push_back(i % 2 * 300);
  Decoding p(shared::packed_causal(), requests);
  p.verify();
  for (int run = 0; run < runs; ++run) p.launch(p.arguments());
  p.collect({});
}

/// One plan and one set of tensors, as in a replayed graph: only the lengths change.
void check_changing_lengths(const Requests& requests) {
  Decoding p(shared::causal(), requests);
  const std::vector<double> lengths = p.lengths.values();
  p.lengths.generate([&](const Extents& at) { return std::min(lengths[at[0]], 16.0); });
  p.verify();
  p.lengths.set(lengths);
  p.verify();
}

/// With queries of zeros the log-sum-exp counts the keys, so it shows any that the division loses
/// or doubles.
void check_division(const Variant& variant, const Requests& requests) {
  Decoding p(variant, requests);
  p.verify();
  p.q.fill(0);
  p.verify();
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("decoding one query over one tile") {
  Decoding(shared::causal(), {.lengths = {64}, .splits = 1}).verify();
}

TEST_CASE("decoding at ragged lengths") {
  Decoding(shared::causal(), {.heads = 8, .kv_heads = 2, .lengths = {1, 127, 129, 700}}).verify();
}

TEST_CASE("decoding packs any ratio of query heads") {
  for (const int ratio : {3, 5, 6, 7, 16, 64, 71}) {
    Decoding(shared::causal(), {.heads = 2 * ratio, .kv_heads = 2, .lengths = {150, 37}}).verify();
  }
}

TEST_CASE("decoding several queries is causal among them") {
  for (const int queries : {2, 9, 10, 50}) {
    Decoding p(shared::causal(), {.heads = 7, .lengths = {260, 5, 131}, .queries = {queries}});
    check_splits(p, {2});
  }
}

TEST_CASE("decoding with split keys agrees with one split") {
  Decoding p(shared::causal(), {.heads = 4, .kv_heads = 2, .lengths = {1100, 130, 3}});
  check_splits(p, {0, 2, 3, 7, 16, 256});
}

TEST_CASE("decoding counts every key once across splits") {
  Decoding p(shared::causal(), {.heads = 2, .lengths = {1025, 640}, .queries = {2}});
  p.q.fill(0);
  check_splits(p, {0, 2, 5, 9});
  CHECK(p.lse.values()[0] == doctest::Approx(std::log(1024)).epsilon(1e-6));
}

TEST_CASE("decoding an empty cache gives zero and minus infinity") {
  for (const int splits : {1, 4}) {
    for (const Requests& requests : {Requests{.lengths = {0, 5}, .splits = splits},
                                     {.lengths = {0, 5}, .page_size = 4, .splits = splits},
                                     {.lengths = {0, 0}, .capacity = 0, .splits = splits}}) {
      Decoding p(shared::causal(), requests);
      p.verify();
      CHECK(all_equal(p.out.slice(0, 0, 1), 0));
      CHECK(all_equal(p.lse.slice(0, 0, 1), kMinusInfinity));
    }
  }
}

TEST_CASE("decoding follows the lengths on the device") {
  check_changing_lengths({.heads = 4, .lengths = {2048, 1, 0, 0, 17, 512, 255, 256}});
}

TEST_CASE("decoding divides long requests among short and empty ones") {
  for (const Numbers& lengths : {Numbers{40, 3000, 0, 130, 7},
                                 {1500, 900, 2100},
                                 {1280, 1280},
                                 {1280, 1280, 1280, 1280, 1280, 1280}}) {
    check_division(shared::causal(), {.heads = 4, .kv_heads = 2, .lengths = lengths});
  }
  Decoding sinks(shared::window().sinks(true), {.heads = 2, .lengths = {0, 900, 0}});
  sinks.scalars = window_sides(-1, 0);
  sinks.verify();
  Numbers many(300, 2);
  many[40] = many[290] = 1700;
  check_division(shared::causal(), {.lengths = many, .page_size = 16});
}

TEST_CASE("decoding divides a chunk over a long prefix, beside a long request of one query") {
  check_division(shared::packed_causal(), {.heads = 8,
                                           .kv_heads = 2,
                                           .lengths = {20, 1400, 2500, 1100, 64},
                                           .queries = {1, 70, 1, 16, 17},
                                           .page_size = 16});
}

TEST_CASE("decoding's workspace grows with the tokens only by their rotated queries") {
  const auto bytes = [](std::int64_t tokens) {
    const Shape shape{256, 32, 8, tokens, 131072};
    return engine()
        .plan(shared::packed_causal(), shape, {.forward = false, .decode = true})
        .workspace_bytes();
  };
  const std::size_t rotated_queries = std::size_t{16384} * 32 * shared::causal().head_dim() * 2;
  CHECK(bytes(16384) <= bytes(256) + rotated_queries);
}

TEST_CASE("decoding gives fp32 output, and needs no log-sum-exp") {
  for (const int splits : {1, 3}) {
    Decoding p(shared::causal(),
               {.heads = 4, .lengths = {400, 9}, .fp32_out = true, .splits = splits});
    p.verify();
    DecodeArguments call = p.arguments();
    call.lse = {};
    p.launch(call);
    p.collect({});
  }
}

TEST_CASE("decoding takes a prefill chunk, decodes and idle requests in one batch") {
  Decoding p(shared::packed_causal(), {.heads = 6,
                                       .kv_heads = 2,
                                       .lengths = {300, 0, 170, 33, 260, 0},
                                       .queries = {1, 0, 100, 0, 3, 1},
                                       .page_size = 16});
  check_splits(p, {0, 3});
}

TEST_CASE("decoding ends when every other request has no keys") {
  check_empty_neighbours(8, 128, 2);
}

TEST_CASE("decoding gives each packed head its own mask, slope and capped score") {
  check_by_head(by_head(), {.heads = 6, .kv_heads = 2, .lengths = {500, 40}, .queries = {3}});
}

TEST_CASE("a batch-invariant request keeps its bits") { check_invariance(shared::causal(), 1300); }

TEST_CASE("a batch-invariant decode keeps its bits next to a prefill chunk") {
  const Variant variant = shared::packed_causal();
  CHECK(largest_difference(
            invariant_result(variant, {.lengths = {900}, .ids = {9}}),
            invariant_result(variant,
                             {.lengths = {200, 900}, .queries = {70, 1}, .ids = {1, 9}})) == 0);
}

TEST_CASE("a batch-invariant chunk keeps its bits next to decodes") {
  const Variant variant = shared::packed_causal();
  CHECK(largest_difference(
            invariant_result(variant, {.lengths = {900}, .queries = {20}, .ids = {9}}),
            invariant_result(variant,
                             {.lengths = {700, 900}, .queries = {1, 20}, .ids = {1, 9}})) == 0);
}

TEST_CASE("Mistral decoding ignores the freed pages behind its window") {
  for (const int page_size : {0, 4, 16, 19}) {
    Decoding p(shared::window(), {.heads = 8,
                                  .kv_heads = 2,
                                  .lengths = {700, 256, 100, 333},
                                  .queries = {2},
                                  .page_size = page_size});
    free_behind_window(p, 199);
    check_splits(p, {3});
  }
}

TEST_CASE("gpt-oss decoding counts its sinks once across splits") {
  for (const int left : {127, -1}) {
    Decoding p(shared::window().sinks(true),
               {.heads = 16, .kv_heads = 2, .lengths = {600, 0, 2}, .page_size = 16});
    p.scalars = window_sides(left, 0);
    check_splits(p, {0, 5});
  }
}

TEST_CASE("DeepSeek-V3 latent decoding with 16 heads") {
  Decoding p(latent(),
             {.heads = 16, .lengths = {200, 63}, .queries = {2}, .fresh = {2}, .page_size = 64});
  check_splits(p, {2});
}

TEST_CASE("DeepSeek-V3 latent decoding with 128 heads") {
  Decoding p(latent(), {.heads = 128, .lengths = {150, 1}, .page_size = 64});
  check_splits(p, {2});
}

TEST_CASE("latent decoding over odd pages with left padding") {
  for (const Variant& variant : {latent(), latent().key_dtype(e4m3)}) {
    Decoding(variant, {.heads = 64, .lengths = {200, 30}, .page_size = 21, .left_padding = {0, 26}})
        .verify();
  }
}

TEST_CASE("latent decoding over an fp8 cache") {
  for (const int heads : {16, 64}) {
    Decoding p(
        latent().key_dtype(e4m3),
        {.heads = heads, .lengths = {330, 20}, .fresh = {1}, .page_size = 64, .quantise = true});
    check_splits(p, {0});
  }
}

TEST_CASE("Qwen2.5 decoding mixes a prefill chunk with decodes over an fp8 cache") {
  check_qwen(shared::fp8_cache(), mixed_batch(40, 6, 300), 2);
}

TEST_CASE("EAGLE decoding verifies a tree that is given as data") {
  check_tree({.heads = 4, .lengths = {400, 97}, .queries = {60}, .fresh = {60}, .page_size = 16});
}

TEST_SUITE_END();
TEST_SUITE_BEGIN("wide");

TEST_CASE("decoding agrees for every number of splits") {
  Numbers counts(255);
  std::iota(counts.begin(), counts.end(), 2);
  Decoding p(shared::causal(), {.heads = 4, .lengths = {4500, 300}});
  check_splits(p, counts);
}

TEST_CASE("decoding at every kind of head size") {
  for (const auto& [qk, v] : {std::pair{16, 16}, {72, 72}, {96, 96}, {192, 128}, {256, 256}}) {
    for (const int queries : {1, 33}) {
      Decoding(shared::causal().dtype(fp16).head_dim(qk).value_head_dim(v), {.heads = 8,
                                                                             .kv_heads = 2,
                                                                             .lengths = {333, 70},
                                                                             .queries = {queries},
                                                                             .fresh = {queries},
                                                                             .page_size = 8,
                                                                             .rotated = 16})
          .verify();
    }
  }
}

TEST_CASE("decoding a few hundred queries with functions of the head") {
  check_by_head(by_head().head_dim(128),
                {.heads = 5, .lengths = {900, 310}, .queries = {300}, .page_size = 32});
}

TEST_CASE("decoding reads a bias and documents by global positions") {
  Decoding biased(shared::biased(),
                  {.heads = 6, .kv_heads = 2, .lengths = {300, 200}, .queries = {4}});
  biased.input("bias", {2, 6, 4, 300});
  biased.input("lengths", {2}).set({280, 500});
  check_splits(biased, {3});

  Decoding documents(shared::documents(), {.heads = 4, .lengths = {700, 300}, .queries = {5}});
  documents.input("ids", {2, 700}).generate([](const Extents& at) { return at[1] / 298; });
  check_splits(documents, {3});
}

TEST_CASE("latent decoding over contiguous slots and small pages") {
  Decoding(latent().dtype(fp16), {.heads = 16, .lengths = {300, 0, 65}}).verify();
  Decoding(latent(), {.heads = 128, .lengths = {300, 65}, .queries = {2}, .page_size = 1}).verify();
}

TEST_CASE("a batch-invariant request keeps its bits over an fp8 cache") {
  check_invariance(shared::fp8_cache(), 5000);
}

TEST_CASE("Qwen2.5 decoding mixes a prefill chunk with decodes") {
  check_qwen(shared::causal(), mixed_batch(300, 30, 1000), 1);
}

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("decoding follows lengths that grow from 16 to 32768") {
    check_changing_lengths(
        {.heads = 32, .kv_heads = 8, .lengths = {32768, 1, 0, 0, 17, 4096, 255, 256}});
  }

  TEST_CASE("decoding ends a thousand times when every other request has no keys") {
    check_empty_neighbours(512, 128, 1000);
  }

  TEST_CASE("decoding 131072 keys") {
    Decoding p(shared::causal(), {.heads = 8, .kv_heads = 2, .lengths = {131072}});
    check_splits(p, {0, 66, 256});
  }

  TEST_CASE("decoding 70000 requests") {
    Decoding(shared::window(), {.heads = 2, .lengths = Numbers(70000, 3)}).verify();
  }

  TEST_CASE("a long batch-invariant request keeps its bits") {
    check_invariance(shared::causal(), 20000);
  }

  TEST_CASE("Mistral decoding at its real window") {
    Decoding p(shared::window().head_dim(128),
               {.heads = 32, .kv_heads = 8, .lengths = {9000, 4096, 4097, 100}, .page_size = 16});
    free_behind_window(p, 4095);
    check_splits(p, {0});
  }

  TEST_CASE("DeepSeek-V3 latent decoding at length") {
    Decoding p(latent(), {.heads = 128, .lengths = {4096, 1500}, .queries = {2}, .page_size = 64});
    check_splits(p, {0});
  }

  TEST_CASE("Qwen2.5 decoding a chunk of 2048 and 255 decodes") {
    check_qwen(shared::fp8_cache(), mixed_batch(2048, 255, 600), 1);
  }

  TEST_CASE("EAGLE decoding after a long prefix") {
    check_tree({.heads = 32,
                .kv_heads = 8,
                .lengths = {8000, 1000},
                .queries = {60},
                .fresh = {60},
                .page_size = 16});
  }
}

}  // namespace flashjit::test
