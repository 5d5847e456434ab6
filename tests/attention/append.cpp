// Appends by slot mapping.
#include <algorithm>
#include <numeric>
#include <random>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

/// A cache of 3 KV heads whose rows all hold 7, and new rows for it.
struct Appending {
  Appending(DType source, DType stored, const std::vector<double>& slots, std::int64_t page_size,
            Layout layout = Layout::bshd, DType index = DType::int64)
      : layout(layout), mapping(engine(), index, {std::ssize(slots)}) {
    mapping.set(slots);
    const std::int64_t pages = (kSlots + page_size - 1) / page_size;
    for (const int side : {0, 1}) {
      const std::int64_t width = side == 0 ? 144 : 32;
      // With gaps between the tokens, as in a fused projection.
      fresh[side] = Array(engine(), source, {std::ssize(slots), 5, width}).slice(1, 1, kHeads);
      fresh[side].fill_normal(side + 1);
      caches[side] = {engine(), stored,
                      layout == Layout::bhsd ? Extents{pages, kHeads, page_size, width}
                                             : Extents{pages, page_size, kHeads, width}};
      caches[side].fill(7);
    }
  }

  [[nodiscard]] AppendArguments arguments() const {
    for (const Array& x : {fresh[0], fresh[1], caches[0], caches[1], mapping}) x.upload();
    return {fresh[0].device(),
            fresh[1].device(),
            caches[0].device(),
            caches[1].device(),
            mapping.device(),
            {},
            {},
            layout};
  }

  static void run(const AppendArguments& arguments) {
    engine().append(arguments);
    engine().synchronize();
  }

  /// The cache must hold, bit for bit, what the host makes of the same rows.
  void check(int side, const std::vector<double>& descales = {1, 1, 1}) const {
    const Array cache = layout == Layout::bhsd ? caches[side].transposed(1, 2) : caches[side];
    const std::vector<double> slots = mapping.values();
    const std::vector<double> rows = fresh[side].values();
    const std::size_t width = cache.shape().back();
    std::vector<double> values = cache.values();
    for (std::size_t i = 0; i < rows.size(); ++i) {
      const double slot = slots[i / width / kHeads];
      if (slot < 0) continue;
      values.at(static_cast<std::size_t>(slot) * kHeads * width + i % (kHeads * width)) =
          rows[i] / descales[i / width % kHeads];
    }
    cache.set(values);
    CHECK(cache.unchanged());
  }

  static constexpr int kSlots = 700;
  static constexpr int kHeads = 3;
  Layout layout;
  Array mapping, fresh[2], caches[2];
};

/// Runs of 16 slots in any order, with some tokens skipped.
std::vector<double> scattered(int tokens) {
  std::vector<int> runs(Appending::kSlots / 16);
  std::iota(runs.begin(), runs.end(), 0);
  std::ranges::shuffle(runs, std::minstd_rand(tokens));
  std::vector<double> slots;
  for (int i = 0; i < tokens; ++i) slots.push_back(i % 29 == 5 ? -1 : runs[i / 16] * 16 + i % 16);
  return slots;
}

void check_refused(const AppendArguments& arguments, const char* message) {
  CHECK_THROWS_WITH_AS(Appending::run(arguments), Contains(message), InvalidArgument);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("an append by slot mapping writes its rows and no others") {
  for (const DType dtype : {bf16, fp16, fp32, e4m3}) {
    for (const auto& [page_size, layout] :
         {std::pair{1, Layout::bshd}, {16, Layout::bshd}, {48, Layout::bhsd}}) {
      const Appending p(dtype, dtype, scattered(page_size == 16 ? 300 : 40), page_size, layout,
                        page_size == 1 ? DType::int32 : DType::int64);
      Appending::run(p.arguments());
      p.check(0);
      p.check(1);
    }
  }
  const Appending none(bf16, bf16, {}, 16);
  Appending::run(none.arguments());
  none.check(0);
}

TEST_CASE("an append by slot mapping quantises, and may have no values") {
  for (const auto& [source, stored] : {std::pair{bf16, e4m3}, {fp32, e5m2}}) {
    const Appending p(source, stored, scattered(20), 7);
    const std::vector<double> descales{0.25, 2, 0x1p-17};  // the last saturates
    const Array descale(engine(), fp32, {3});
    descale.set(descales);
    descale.upload();
    AppendArguments call = p.arguments();
    call.v_new = call.v_cache = {};
    call.k_descale = descale.device();
    Appending::run(call);
    p.check(0, descales);
    CHECK(p.caches[1].unchanged());
  }
}

TEST_CASE("fault: a mapped slot outside the cache") {
  for (const auto& [slot, message] : {std::pair{700.0, "slot_mapping[1] is 700; the cache has 700"},
                                      {0x1p32 + 3, "slot_mapping[1] is 2147483647 or more"}}) {
    const Appending p(bf16, bf16, {-0x1p32, slot}, 10);
    check_refused(p.arguments(), message);
    CHECK(p.caches[0].unchanged());
  }
}

TEST_CASE("fault: two tokens with one mapped slot") {
  std::vector<double> slots(600);
  std::iota(slots.begin(), slots.end(), 0);
  for (const auto& [token, slot, message] : {std::tuple{1, 0, "tokens 0 and 1 the slot 0"},
                                             {590, 37, "tokens 37 and 590 the slot 37"},
                                             {37, 599, "tokens 37 and 599 the slot 599"}}) {
    std::vector<double> repeating = slots;
    repeating[token] = slot;
    const Appending p(bf16, bf16, repeating, 16);
    p.fresh[0].fill(2);
    AppendArguments call = p.arguments();
    check_refused(call, message);
    call.allow_repeats = true;
    Appending::run(call);
    p.check(0);
  }
}

TEST_CASE("an append by slot mapping names a wrong argument") {
  const Appending p(bf16, bf16, {0, 1}, 16);
  const auto refused = [&](const char* message, const auto& change) {
    AppendArguments call = p.arguments();
    change(call);
    check_refused(call, message);
  };
  refused("k_cache is missing", [](auto& a) { a.k_cache = {}; });
  refused("v_new is missing", [](auto& a) { a.v_new = {}; });
  refused("v_new is given, but v_cache is not", [](auto& a) { a.v_cache = {}; });
  refused("k_new has the type fp16; expected bf16", [](auto& a) { a.k_new.dtype = fp16; });
  refused("k_new has the shape [2, 2, 144]; expected [2, 3, 144]",
          [](auto& a) { a.k_new.shape[1] = 2; });
  refused("a head size that is a multiple of 8", [](auto& a) { a.v_cache.shape[3] = 30; });
  refused("slot_mapping has the shape [1]; expected [2]",
          [](auto& a) { a.slot_mapping.shape[0] = 1; });
  refused("slot_mapping has the type fp32", [](auto& a) { a.slot_mapping.dtype = fp32; });
  refused("k_descale is given, but the cache is not fp8", [](auto& a) { a.k_descale = a.k_new; });
  refused("k_cache is written", [](auto& a) { a.k_cache.strides[0] = 0; });
  refused("v_cache starts at the same address", [](auto& a) { a.v_cache.data = a.k_cache.data; });
}

TEST_SUITE_END();

}  // namespace flashjit::test
