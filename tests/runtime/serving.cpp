// The checks of decoding and fp8: at planning, of a call's arguments, and of the cache's indices.
#include <vector>

#include "runtime/arguments/check_cache.hpp"
#include "tests/runtime/translation.hpp"

namespace flashjit::test {
namespace {

constexpr DType kInt = DType::int32;

PlanOptions decoding() { return {.forward = false, .decode = true}; }

Variant plain() { return Variant().head_dim(64).value_head_dim(32); }

/// 2 requests of 3 queries and 3 new rows, 4 and 2 heads, 5 slots of 16 rows.
DecodeArguments appending(DType cache = bf16) {
  return {.q = tensor(0, bf16, {2, 3, 4, 64}),
          .cache = {.k = tensor(1, cache, {5, 16, 2, 64}),
                    .v = tensor(2, cache, {5, 16, 2, 32}),
                    .lengths = tensor(3, kInt, {2})},
          .out = tensor(4, bf16, {2, 3, 4, 32}),
          .k_new = tensor(5, bf16, {2, 3, 2, 64}),
          .v_new = tensor(6, bf16, {2, 3, 2, 32})};
}

/// As `appending`, with 6 tokens in all.
DecodeArguments packed() {
  DecodeArguments a = appending();
  a.q = tensor(0, bf16, {6, 4, 64});
  a.out = tensor(4, bf16, {6, 4, 32});
  a.k_new = tensor(5, bf16, {6, 2, 64});
  a.v_new = tensor(6, bf16, {6, 2, 32});
  a.cu_seqlens_q = tensor(7, kInt, {3});
  return a;
}

Rotary rotary_of(std::int64_t positions) {
  return {tensor(8, fp32, {positions, 16}), tensor(9, fp32, {positions, 16})};
}

void check_plan_refused(const Variant& variant, const PlanOptions& options, const char* message) {
  CHECK_THROWS_WITH_AS((void)translator_for(variant, options), doctest::Contains(message),
                       InvalidArgument);
}

TEST_CASE("planning refuses types and sizes that a pass cannot take") {
  const Variant fp8 = plain().dtype(e4m3);
  const Variant latent = Variant().values_in_keys(true).head_dim(576);
  const auto refused = check_plan_refused;
  refused(plain().key_dtype(fp16), {}, "are bf16, fp16 and fp16; expected one type");
  refused(fp8.value_dtype(e5m2), {}, "are e4m3, e4m3 and e5m2");
  refused(plain().dtype(fp32).key_dtype(e4m3), decoding(), "are fp32, e4m3 and e4m3");
  refused(plain().key_dtype(e4m3), {.decode = true}, "decode = true and forward = false");
  refused(fp8.value_dtype(bf16), decoding(), "16-bit V cannot decode");
  refused(fp8, {.backward = true}, "e4m3 has no backward pass");
  refused(fp8.dropout(0.5), {}, "dropout is 0.5; expected none with e4m3");
  refused(fp8.head_dim(72), {}, "head_dim is 72; expected a multiple of 16");
  refused(fp8.value_head_dim(24), {}, "value_head_dim is 24; expected a multiple of 16");
  refused(plain().dropout(0.5), decoding(), "expected none with PlanOptions::decode");
  refused(Variant().head_dim(320), {}, "value_head_dim follows head_dim, which is 320");
  refused(fp8.value_head_dim(384), {}, "value_head_dim is 384; expected 512 or at most 256");
  refused(latent, decoding(), "value_head_dim follows head_dim, which is 576");
  refused(latent.head_dim(64).value_head_dim(128), decoding(), "expected at most head_dim, 64");
  refused(plain(), {.decode = true, .num_splits = 257}, "num_splits is 257");
  refused(plain(), {.num_splits = 2}, "num_splits is set; expected PlanOptions::decode");
  refused(plain(), {.batch_invariant = true}, "batch_invariant is set");
}

TEST_CASE("fp8 takes descales, and values in rows or in columns") {
  auto translator = translator_for(plain().dtype(e4m3), {});
  const ForwardArguments valid{.q = tensor(0, e4m3, {2, 5, 4, 64}),
                               .k = tensor(1, e4m3, {2, 7, 2, 64}),
                               .v = tensor(2, e4m3, {2, 7, 2, 32}, {448, 1, 224, 7}),
                               .out = tensor(3, bf16, {2, 5, 4, 32}),
                               .descales = {.v = tensor(4, fp32, {2, 2}, {0, 1})}};
  const detail::ForwardCall call = translator.translate(valid);
  CHECK(call.v_column_stride == 7);
  CHECK(strides_of(call.v) == Strides{448, 1, 224});
  CHECK(call.descales.v.head_stride == 1);
  CHECK(call.descales.q.data == nullptr);
  REFUSED("expected the last, or that between keys, to be 1", a.v.strides[1] = 2);
  REFUSED("out has the type e4m3; expected bf16 or fp32", a.out.dtype = e4m3);
  REFUSED("descales.q has the shape [2, 4]; expected [2, 2]",
          a.descales.q = tensor(5, fp32, {2, 4}));
  REFUSED("descales.v has the type bf16", a.descales.v.dtype = bf16);
  translator = translator_for(plain().dtype(e4m3).value_dtype(bf16), {});
  REFUSED("expected the last to be 1", a.v.dtype = bf16);
  REFUSED("descales.v is given for a tensor of bf16", a.v = tensor(2, bf16, {2, 7, 2, 32}));
}

TEST_CASE("a wrong cache or append is refused by name") {
  const auto translator = translator_for(plain(), decoding());
  DecodeArguments valid = appending();
  check_refused(translator_for(plain()), valid, "decoding was not planned");
  REFUSED("cache.v is missing", a.cache.v = {});
  REFUSED("cache.v has the shape [5, 8, 2, 32]; expected [5, 16, 2, 32]", a.cache.v.shape[1] = 8);
  REFUSED("cache.k has 1 slots; expected at least 2", a.cache.k.shape[0] = a.cache.v.shape[0] = 1);
  REFUSED("cache.k is written", a.cache.k.strides[0] = 0);
  REFUSED("cache.v starts at the same address as cache.k", a.cache.v.data = a.cache.k.data);
  REFUSED("out starts at the same address as k_new", a.out.data = a.k_new.data);
  REFUSED("cache.lengths has the type int64", a.cache.lengths.dtype = DType::int64);
  REFUSED("cache.slots has the shape [5]; expected [2]", a.cache.slots = tensor(7, kInt, {5}));
  REFUSED("cache.lengths is missing, so the cache is full", a.cache.lengths = {});
  REFUSED("v_new is missing", a.v_new = {});
  REFUSED("v_new is given, but k_new is not", a.k_new = {});
  REFUSED("k_new has the shape [2, 3, 4, 64]; expected [2, 3, 2, 64]", a.k_new.shape[2] = 4);
  REFUSED("cu_seqlens_new is given", a.cu_seqlens_new = tensor(7, kInt, {3}));
  REFUSED("descales.k is given for a tensor of bf16", a.descales.k = tensor(7, fp32, {2, 2}));

  valid.cache.page_table = tensor(7, kInt, {2, 3}, {10, 1});
  const fj::CacheIndex index = translator.translate(valid).cache;
  CHECK(Strides{index.capacity, index.page_rows.value(), index.page_table_stride} ==
        Strides{48, 16, 10});
  REFUSED("cache.k has pages of 0 rows", a.cache.k.shape[1] = a.cache.v.shape[1] = 0);
  REFUSED("cache.page_table has the shape [3, 3]", a.cache.page_table.shape[0] = 3);
  REFUSED("cache.page_table has the strides [10, 2]", a.cache.page_table.strides[1] = 2);
  REFUSED("cache.slots is given, but the cache is paged", a.cache.slots = a.cache.lengths);
}

TEST_CASE("packed new rows follow the queries unless they have boundaries of their own") {
  const auto translator = translator_for(plain().layout(Layout::thd), decoding());
  DecodeArguments valid = packed();
  CHECK(translator.translate(valid).cache.fresh.cu_seqlens == address(7));
  valid.k_new.shape[0] = valid.v_new.shape[0] = 4;
  check_refused(translator, valid, "k_new has 4 tokens; expected 6");
  valid.cu_seqlens_new = tensor(8, kInt, {3});
  CHECK(translator.translate(valid).cache.fresh.cu_seqlens == address(8));
  REFUSED("cu_seqlens_new has 2 entries; expected 3", a.cu_seqlens_new.shape[0] = 2);
}

TEST_CASE("a rotary embedding needs whole tables, and rows that it can rotate") {
  auto translator = translator_for(plain().key_dtype(e4m3), decoding());
  DecodeArguments valid = appending(e4m3);
  valid.rotary = rotary_of(20);
  const int before = num_allocations;
  const int rotated = translator.translate(valid).rotary.dim;
  const int after = num_allocations;
  CHECK(after == before);
  CHECK(rotated == 32);
  REFUSED("rotary.sin is missing", a.rotary.sin = {});
  REFUSED("rotary.cos is missing", a.rotary.cos = {});
  REFUSED("rotary.sin has the shape [19, 16]", a.rotary.sin.shape[0] = 19);
  REFUSED("rotary.cos has the shape [20, 12]", a.rotary.cos.shape[1] = 12);
  REFUSED("rotary.cos has the shape [20, 40]", a.rotary.cos.shape[1] = 40);
  REFUSED("rotary is given without k_new", a.k_new = a.v_new = {});
  REFUSED("but k_new is fp8", a.k_new.dtype = e4m3);

  translator = translator_for(plain().values_in_keys(true), decoding());
  valid.cache.k.dtype = bf16;
  REFUSED("cache.v is given, but the variant has values_in_keys", a.v_new = {});
  REFUSED("it would rotate the values", a.cache.v = a.v_new = {});
}

TEST_CASE("grouped tensors become plain heads") {
  const auto translator = translator_for(plain(), decoding());
  const DecodeArguments valid{
      .q = tensor(0, bf16, {2, 3, 2, 4, 64}),
      .cache = {.k = tensor(1, bf16, {2, 16, 2, 4, 64}, {2048, 128, 64, 0, 1}),
                .v = tensor(2, bf16, {2, 16, 2, 1, 32})},
      .out = tensor(3, bf16, {2, 3, 2, 4, 32}),
      .lse = tensor(4, fp32, {2, 2, 4, 3})};
  const detail::DecodeCall call = translator.translate(valid);
  CHECK(call.problem.heads == 8);
  CHECK(call.problem.kv_heads == 2);
  CHECK(strides_of(call.q) == Strides{1536, 512, 64});
  CHECK(strides_of(call.k) == Strides{2048, 128, 64});
  CHECK(strides_of(call.lse.rounded) == Strides{24, 1, 3});
  REFUSED("as many as q has with the stride 0", a.cache.k.strides[3] = 64);
  REFUSED("as many as q has with the stride 0", a.cache.k.shape[3] = 2);
  REFUSED("that between groups to be 4 times that between heads", a.q.strides[2] = 512);
  REFUSED("expected 2 groups, as q has", a.out = tensor(3, bf16, {2, 3, 4, 2, 32}));
}

/// What check_cache says of a packed call with these indices. An empty array is not given.
struct Indices {
  std::vector<int> lengths{0, 0}, slots{}, padding{}, pages{}, starts{0, 3, 6};
  int positions = 0;
  Variant variant = plain();

  [[nodiscard]] std::string complaint() const {
    const auto array = [](const std::vector<int>& values) {
      return values.empty() ? Tensor() : Tensor(values.data(), kInt, {std::ssize(values)});
    };
    DecodeArguments a = packed();
    a.cu_seqlens_q = array(starts);
    a.cache.lengths = array(lengths);
    a.cache.slots = array(slots);
    a.cache.left_padding = array(padding);
    if (!pages.empty()) a.cache.page_table = {pages.data(), kInt, {2, std::ssize(pages) / 2}};
    if (positions > 0) a.rotary = rotary_of(positions);
    const Variant thd = variant.layout(Layout::thd);
    try {
      detail::check_cache(cpu_device(), detail::analyse_for_plan(thd, decoding()),
                          translator_for(thd, decoding()).translate(a));
    } catch (const InvalidArgument& error) {
      return error.what();
    }
    return "nothing";
  }
};

void check_complaint(const Indices& indices, const char* message) {
  CHECK(doctest::String(indices.complaint().c_str()) == doctest::Contains(message));
}

TEST_CASE("the checking mode names the request and the value") {
  const auto says = check_complaint;
  says({.lengths = {13, 0}, .slots = {4, 0}, .padding = {16, 2}, .positions = 16}, "nothing");
  says({.lengths = {0, -1}}, "request 1: cache.lengths is -1");
  says({.lengths = {17, 0}}, "request 0: cache.lengths is 17; expected from 0 to the capacity, 16");
  says({.lengths = {0, 14}}, "request 1: 3 new rows do not fit after cache.lengths, 14");
  says({.padding = {0, 4}}, "request 1: cache.left_padding is 4; expected from 0 to 3");
  says({.slots = {0, 5}}, "request 1: cache.slots is 5; the cache has 5 slots");
  says({.lengths = {0, 2}, .slots = {3, 3}}, "requests 0 and 1 both append to row 2 of slot 3");
  says({.lengths = {0, 8}, .positions = 10}, "request 1: it reaches the rotary position 10");
  says({.starts = {0, 4, 3}}, "cu_seqlens_q[2] is 3");
  says({.starts = {0, 4, 7}}, "cu_seqlens_q[2] is 7");
}

TEST_CASE("the checking mode minds only the slots and pages in use") {
  const auto says = check_complaint;
  const Variant windowed = plain().mask("q + kv_len - q_len - kv < 5");
  says({.slots = {0, -1}, .starts = {0, 6, 6}}, "nothing");
  says({.lengths = {5, 99}, .slots = {0, -1}}, "nothing");
  says({.lengths = {5, 0}, .pages = {0, 1, -1, -1}}, "nothing");
  says({.lengths = {5, 0}, .pages = {0, 1, 5, -1}}, "cache.page_table[1][0] is 5");
  says({.lengths = {13, 16}, .pages = {0, -1, 1, 2}}, "nothing");
  says({.lengths = {14, 16}, .pages = {0, -1, 1, 2}}, "request 0: cache.page_table[0][1] is -1");
  says({.lengths = {16, 17}, .pages = {0, 1, 0, 2}}, "nothing");
  says({.lengths = {16, 17}, .pages = {0, 1, 0, 1}}, "both append to row 1 of page 1");
  says({.lengths = {0, 20}, .pages = {0, 1, 9, 2}}, "cache.page_table[1][0] is 9");
  says({.lengths = {0, 20}, .pages = {0, 1, 9, 2}, .variant = windowed}, "nothing");
  says({.lengths = {0, 19}, .pages = {0, 1, 9, 2}, .variant = windowed}, "[1][0] is 9");
  says({.lengths = {0, 20}, .padding = {0, 16}, .pages = {0, 1, 9, 2}}, "nothing");
  says({.lengths = {0, 20}, .padding = {0, 15}, .pages = {0, 1, 9, 2}}, "[1][0] is 9");
  says({.lengths = {0, 15}, .padding = {0, 17}, .pages = {0, 1, 9, 2}}, "[1][0] is 9");
}

TEST_CASE("the checking mode finds an append onto rows that a request reads") {
  const auto says = check_complaint;
  const Variant windowed = plain().mask("q + kv_len - q_len - kv < 5");
  says({.lengths = {0, 3}, .slots = {3, 3}},
       "request 0 appends to row 0 of slot 3, which request 1 reads");
  says({.lengths = {0, 3}, .slots = {3, 3}, .padding = {0, 3}}, "nothing");
  says({.lengths = {0, 9}, .slots = {3, 3}, .starts = {0, 6, 6}}, "nothing");
  // A shared page that was not copied before the append.
  says({.lengths = {25, 17}, .pages = {0, 1, 0, 1}},
       "request 1 appends to row 1 of page 1, which request 0 reads");
  says({.lengths = {16, 5}, .pages = {0, 0, 1, 2}},
       "request 0 appends to row 0 of page 0, which request 0 reads");
  // A page that was freed behind a window, and is in use again.
  says({.lengths = {13, 20}, .pages = {0, 1, 0, 2}, .variant = windowed}, "nothing");
  says({.lengths = {13, 19}, .pages = {0, 1, 0, 2}, .variant = windowed}, "row 15 of page 0");
}

}  // namespace
}  // namespace flashjit::test
