// KV caches: pages, slots, layouts and appends.
#include "tests/attention/common.hpp"
#include "tests/support/peaks.hpp"

namespace flashjit::test {
namespace {

void check_pages(const Variant& variant, Requests requests, const std::vector<int>& sizes) {
  Decoding contiguous(variant, requests);
  for (const int size : sizes) {
    CAPTURE(size);
    requests.page_size = size;
    Decoding paged(variant, requests);
    verify_alike(contiguous, paged);
    CHECK_NOTHROW(paged.plan().check_cache(paged.arguments()));
  }
}

void clear_poison(const Array& cache) {
  std::vector<double> values = cache.values();
  for (double& value : values) value = value == value ? value : 0;
  cache.set(values);
}

void check_rotary(const Variant& variant, Requests requests, const std::vector<int>& sizes) {
  for (const int rotated : sizes) {
    for (const bool interleaved : {true, false}) {
      CAPTURE(rotated);
      CAPTURE(interleaved);
      requests.rotated = rotated;
      Decoding p(variant, requests);
      p.interleaved = interleaved;
      p.advance_queries = interleaved == (rotated == 128);
      p.verify();
    }
  }
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("a paged cache agrees with a contiguous one") {
  check_pages(shared::causal(), {.heads = 4, .kv_heads = 2, .lengths = {1100, 13, 256}},
              {1, 2, 4, 8, 16, 64, 256, 1024});
}

TEST_CASE("a paged fp8 cache agrees with a contiguous one") {
  check_pages(shared::fp8_cache(), {.heads = 4, .kv_heads = 2, .lengths = {300, 13}}, {1, 16, 256});
}

TEST_CASE("pages may have any size") {
  const Requests requests{
      .heads = 4, .kv_heads = 2, .lengths = {400, 13, 95}, .queries = {3}, .fresh = {3}};
  check_pages(shared::causal(), requests, {3, 12, 17, 48, 100, 528});
  check_pages(shared::causal().layout(Layout::bhsd), requests, {48, 33});
  check_pages(shared::fp8_cache(), {.heads = 8, .lengths = {300, 13}, .queries = {3}}, {24, 50});
}

TEST_CASE("pages may start with left padding, which may hold anything or be freed") {
  const Requests plain{.heads = 8, .lengths = {300, 0, 77, 2, 140}, .queries = {3}, .fresh = {3}};
  for (const Variant& variant : {shared::causal(), shared::fp8_cache()}) {
    Decoding unpadded(variant, plain);
    impose({Peaks::Kind::sink, 8}, unpadded);
    for (const int size : {1, 4, 16, 37, 256}) {
      CAPTURE(size);
      Requests r = plain;
      r.page_size = size;
      r.left_padding = {3, 50, 130, 5, 256};
      for (std::size_t i = 0; i < r.lengths.size(); ++i) r.lengths[i] += r.left_padding[i];
      Decoding padded(variant, r);
      impose({Peaks::Kind::sink, 8}, padded);
      padded.page_table.slice(0, 2, 1).slice(1, 0, 130 / size).fill(-1);
      verify_alike(unpadded, padded);
      CHECK_NOTHROW(padded.plan().check_cache(padded.arguments()));
    }
  }
}

TEST_CASE("NaN beyond a cache's lengths changes no bit") {
  for (const Variant& variant : {shared::causal(), shared::fp8_cache(), shared::fp8_causal()}) {
    for (const Requests& requests :
         {Requests{.heads = 2, .lengths = {32, 64, 96, 48}, .capacity = 128},
          {.heads = 2, .lengths = {13}, .page_size = 4}}) {
      Decoding p(variant, requests);
      p.verify();
      clear_poison(p.k);
      clear_poison(p.v);
      p.upload();
      p.launch(p.arguments());
      p.collect({});
    }
  }
}

TEST_CASE("a cache without lengths is full") {
  for (const int page_size : {0, 32}) {
    Decoding p(shared::causal(),
               {.heads = 4, .kv_heads = 2, .lengths = {160, 160, 160}, .page_size = page_size});
    p.lengths = {};
    p.verify();
  }
}

TEST_CASE("cache slots and left padding move a request's rows") {
  Decoding plain(shared::causal(), {.heads = 4, .lengths = {200, 0, 77}, .queries = {2}});
  Decoding moved(shared::causal(), {.heads = 4,
                                    .lengths = {203, 50, 207},
                                    .queries = {2},
                                    .slots = {4, 0, 2},
                                    .left_padding = {3, 50, 130}});
  verify_alike(plain, moved);
}

TEST_CASE("requests may share a cache slot or pages") {
  Decoding slots(shared::causal(), {.heads = 2, .lengths = {150, 90}, .slots = {1, 1}});
  slots.verify();
  Decoding pages(shared::causal(), {.heads = 2, .lengths = {150, 90}, .page_size = 16});
  pages.page_table.slice(0, 1, 1).set(pages.page_table.slice(0, 0, 1).values());
  pages.verify();
}

TEST_CASE("a cache may be grouped, with keys and values expanded over each group") {
  Decoding(shared::causal(), {.heads = 6,
                              .kv_heads = 2,
                              .lengths = {140, 30},
                              .queries = {2},
                              .fresh = {2},
                              .grouped = true})
      .verify();
}

TEST_CASE("a cache may have its heads before its rows") {
  check_pages(shared::causal().layout(Layout::bhsd),
              {.heads = 6, .kv_heads = 2, .lengths = {140, 31}, .queries = {3}, .fresh = {3}},
              {2, 16});
}

TEST_CASE("an append to the cache changes only its own rows") {
  Requests requests{
      .heads = 4, .kv_heads = 2, .lengths = {126, 0, 15}, .queries = {3}, .fresh = {3}};
  check_pages(shared::causal(), requests, {1, 16});
  requests.fresh = {5};
  requests.slots = {4, 1, 0};
  requests.left_padding = {9, 0, 15};
  Decoding(shared::causal(), requests).verify();
}

TEST_CASE("packed requests append their own numbers of rows to the cache") {
  Decoding(shared::packed_causal(), {.heads = 4,
                                     .lengths = {100, 7, 0, 30},
                                     .queries = {40, 0, 2, 1},
                                     .fresh = {33, 4, 2, 0},
                                     .page_size = 8,
                                     .rotated = 64})
      .verify();
}

TEST_CASE("an append rotates the queries and the keys that enter the cache") {
  check_rotary(shared::causal(),
               {.heads = 4,
                .kv_heads = 2,
                .lengths = {126, 0},
                .queries = {3},
                .fresh = {3},
                .left_padding = {5, 0}},
               {128, 32});
}

TEST_CASE("an append quantises what enters an fp8 cache") {
  Requests requests{.heads = 4,
                    .kv_heads = 2,
                    .lengths = {126, 0},
                    .queries = {3},
                    .fresh = {3},
                    .page_size = 16};
  Decoding(shared::fp8_cache(), requests).verify();
  requests.quantise = true;
  check_rotary(shared::fp8_cache(), requests, {64});
  Decoding saturating(shared::fp8_cache(), requests);
  saturating.v_new.slice(3, 0, 1).fill(-3000);
  saturating.verify();
  CHECK(all_equal(saturating.cached(saturating.v, 1, 0).slice(3, 0, 1), -448));
}

TEST_SUITE_END();

TEST_SUITE("large" * doctest::skip(!on_gpu())) {
  TEST_CASE("an append reaches a cache slot that lies 2^32 elements in") {
    constexpr std::int64_t kStride = 1 << 30;
    Decoding p(shared::causal(),
               {.heads = 2, .lengths = {20, 9}, .queries = {3}, .fresh = {3}, .slots = {4, 0}});
    const check::Reference reference(p.variant, p.arguments(Side::host));
    // K and V take turns in one buffer.
    const std::size_t slot_bytes = p.k.host().strides[0] * 2;
    const Buffer far = p.engine.allocate(5 * kStride * 2 + 2 * slot_bytes);
    const auto for_each_slot = [&](const auto& copy) {
      for (int slot = 0; slot < 6; ++slot) {
        copy(p.k.slice(0, slot, 1).host().data, slot * kStride * 2);
        copy(p.v.slice(0, slot, 1).host().data, slot * kStride * 2 + slot_bytes);
      }
    };
    for_each_slot([&](void* host, std::size_t at) { far.upload(host, slot_bytes, at); });
    DecodeArguments call = p.arguments();
    call.cache.k.data = far.data();
    call.cache.v.data = static_cast<char*>(far.data()) + slot_bytes;
    call.cache.k.strides[0] = call.cache.v.strides[0] = kStride;
    p.upload();
    p.launch(call);
    p.collect(p.outputs());
    for_each_slot([&](void* host, std::size_t at) { far.download(host, slot_bytes, at); });
    p.check_results(reference);
  }

  TEST_CASE("long paged caches agree with contiguous ones") {
    check_pages(shared::causal(), {.heads = 28, .kv_heads = 4, .lengths = {8191, 3000, 1, 5000}},
                {1, 16, 17, 48, 256, 1000});
  }
}

}  // namespace flashjit::test
