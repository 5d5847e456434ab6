// The harness itself: it computes what the hardware does, and reports each kind of fault.
#include <doctest/doctest.h>
#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <fstream>
#include <set>
#include <sstream>

#include "flashjit/check.hpp"
#include "flashjit/engine.hpp"
#include "generator/launcher.hpp"
#include "runtime/cuda/driver_gpu.hpp"
#include "tests/harness/parameters.cuh"

namespace {

using namespace flashjit::detail;
using doctest::Contains;
using fj::Flaw;
using fj::kColumns;

constexpr int kDepth = 50;  // the copy engine pads it to 64 with zeros

std::string read_source(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(FLASHJIT_SOURCE_DIR "/" + path).rdbuf();
  return text.str();
}

flashjit::KernelSource test_unit() {
  flashjit::KernelSource unit;
  unit.name = "harness";
  unit.headers = {{"common/problem.cuh", read_source("templates/common/problem.cuh")},
                  {"common/fp8.cuh", read_source("templates/common/fp8.cuh")},
                  {"kernels.cuh", read_source("tests/harness/kernels.cuh")},
                  {"parameters.cuh", read_source("tests/harness/parameters.cuh")}};
  unit.source = "#include \"kernels.cuh\"\nusing namespace fj;\n";
  const auto add = [&](const std::string& name, const std::string& call, int threads = 128) {
    unit.source += fmt::format(
        "FJ_KERNEL({}) {}(FJ_PARAMETER Arguments a, FJ_PARAMETER Maps m) {{ fj::{}; }}\n", threads,
        name, call);
  };
  for (const std::string source : {"shared", "transposed", "registers"}) {
    add(source + "_plain", "multiply<FloatType::bf16, Source::" + source + ", false>(a, m)");
    add(source + "_transposed", "multiply<FloatType::bf16, Source::" + source + ", true>(a, m)");
  }
  add("shared_fp8", "multiply<FloatType::e5m2, Source::shared, false>(a, m)");
  add("registers_fp8", "multiply<FloatType::e5m2, Source::registers, false>(a, m)");
  add("rounding_fp8", "round_pairs_to_fp8(a)");
  add("rounding_by_arithmetic", "round_pairs_by_arithmetic(a)");
  add("copy", "copy_numbers(a)");
  add("add", "add_box(a, m)");
  add("turns", "take_turns(a)");
  add("flawed", "misbehave(a)", 384);
  add("rounding", "round_pairs(a)");
  return unit;
}

DriverGpu& gpu() {
  const char* cache = std::getenv("FLASHJIT_CACHE_DIR");
  REQUIRE_MESSAGE(cache != nullptr, "start this program with harness/run");
  static DriverGpu instance(0, cache);
  return instance;
}

class Fixture {
 public:
  template <class T>
  T* upload(const std::vector<T>& values) {
    cuda::Address address = 0;
    cuda::check(api_.allocate(&address, values.size() * sizeof(T)), "allocating");
    cuda::check(api_.upload(address, values.data(), values.size() * sizeof(T)), "uploading");
    buffers_.push_back(gpu().context().own(reinterpret_cast<void*>(address), [](void* memory) {
      cuda::driver().release(cuda::address_of(memory));
    }));
    return reinterpret_cast<T*>(address);
  }

  std::vector<float> download(const float* memory, std::size_t count) const {
    std::vector<float> values(count);
    cuda::check(api_.download(values.data(), cuda::address_of(memory), 4 * count), "downloading");
    return values;
  }

  /// A matrix whose rows are `pitch` bytes apart, in boxes of 64 rows of 128 bytes.
  template <class T>
  void map(int which, T* base, std::uint64_t rows, std::uint64_t columns, std::uint64_t pitch) {
    using enum TensorMapSpec::Element;
    gpu().encode(&maps_.at(which), {sizeof(T) == 4 ? fp32 : bits16,
                                    base,
                                    {columns, rows, 1, 1, 1},
                                    {pitch, 0, 0, 0},
                                    {128 / sizeof(T), 64, 1, 1, 1}});
  }

  /// Returns what the kernel left in its output, which starts as `out` and then zeros.
  std::vector<float> launch(const std::string& name, Flaw flaw, int blocks = 1,
                            std::vector<float> out = {}) {
    static const flashjit::KernelSource unit = test_unit();
    static const std::shared_ptr<const Module> module = gpu().load({&unit, 1}).front();
    out.resize(std::size_t{64} * kColumns);
    fj::Arguments arguments{upload(out), flaw};
    std::array<void*, 2> parameters = {&arguments, &maps_};
    gpu().launch(module->kernel(name.c_str(), 128, fj::kStorageBytes), blocks, parameters.data(),
                 {});
    return download(arguments.out, out.size());
  }

  /// Maps the two operands, and returns their product.
  std::vector<float> prepare_product(bool transpose_a, bool transpose_b) {
    map_operand(0, 64, transpose_a);
    map_operand(1, kColumns, transpose_b);
    std::vector<float> product(std::size_t{64} * kColumns);
    for (int i = 0; i < 64 * kColumns; ++i) {
      for (int k = 0; k < kDepth; ++k)
        product[i] += entry(0, i / kColumns, k) * entry(1, i % kColumns, k);
    }
    return product;
  }

  /// The same with a depth of 128, in e5m2.
  std::vector<float> prepare_fp8_product() {
    const auto operand = [&](int which, int lines) {
      std::vector<std::uint16_t> bits(std::size_t{64} * lines);
      const flashjit::Tensor tensor(bits.data(), flashjit::e5m2, {lines, 128});
      std::vector<double> values(std::size_t{128} * lines);
      for (int i = 0; i < 128 * lines; ++i) values[i] = entry(which, i / 128, i % 128);
      flashjit::check::write(values, tensor);
      map(which, upload(bits), lines, 64, 128);
      return flashjit::check::read(tensor);
    };
    const std::vector<double> a = operand(0, 64);
    const std::vector<double> b = operand(1, kColumns);
    std::vector<float> product(std::size_t{64} * kColumns);
    for (int i = 0; i < 64 * kColumns; ++i) {
      for (int k = 0; k < 128; ++k) {
        product[i] += static_cast<float>(a[i / kColumns * 128 + k] * b[i % kColumns * 128 + k]);
      }
    }
    return product;
  }

 private:
  // Small whole numbers, so that every sum is exact.
  static float entry(int operand, int line, int k) {
    return static_cast<float>((line * line * 7 + k * k * 3 + line * k + operand * 5) % 23 - 11);
  }

  void map_operand(int which, int lines, bool transposed) {
    std::vector<std::uint16_t> bits(std::size_t{128} * 128, 0xffff);
    for (int i = 0; i < lines * kDepth; ++i) {
      const int line = i / kDepth;
      const int k = i % kDepth;
      bits[transposed ? k * 128 + line : line * 128 + k] =
          std::bit_cast<std::uint32_t>(entry(which, line, k)) >> 16;
    }
    map(which, upload(bits), transposed ? kDepth : lines, transposed ? lines : kDepth, 256);
  }

  alignas(128) std::array<std::array<char, 128>, 2> maps_{};
  Gpu::Scope scope_{gpu()};
  const cuda::Driver& api_ = cuda::driver();
  std::vector<std::shared_ptr<void>> buffers_;
};

TEST_CASE_FIXTURE(Fixture, "a product through TMA and wgmma is right in each orientation") {
  for (const std::string a : {"shared", "transposed", "registers"}) {
    for (const std::string b : {"plain", "transposed"}) {
      INFO(a, " times ", b);
      const std::vector<float> expected = prepare_product(a == "transposed", b == "transposed");
      CHECK(launch(fmt::format("{}_{}", a, b), Flaw::none, 5) == expected);
    }
  }
}

TEST_CASE_FIXTURE(Fixture, "an fp8 product is right, with A in shared memory or in registers") {
  const std::vector<float> expected = prepare_fp8_product();
  CHECK(launch("shared_fp8", Flaw::none) == expected);
  CHECK(launch("registers_fp8", Flaw::none) == expected);
}

TEST_CASE_FIXTURE(Fixture, "accumulators are written no sooner than the wait") {
  const std::vector<float> expected = prepare_product(false, false);
  CHECK(launch("shared_plain", Flaw::no_wait_for_product) != expected);
}

TEST_CASE_FIXTURE(Fixture, "an operand that changes under a product is a fault") {
  prepare_product(false, false);
  CHECK_THROWS_WITH(launch("shared_plain", Flaw::no_wait_for_load, 20),
                    Contains("changed in flight"));
  CHECK_THROWS_WITH(launch("shared_plain", Flaw::operand_reused), Contains("operand B of a wgmma"));
  CHECK_THROWS_WITH(launch("registers_plain", Flaw::registers_reused), Contains("the A registers"));
}

TEST_CASE_FIXTURE(Fixture, "a wait that only some warps of a warpgroup come to is a fault") {
  prepare_product(false, false);
  CHECK_THROWS_WITH(launch("shared_plain", Flaw::lone_wait), Contains("the same wgmma_waits"));
}

TEST_CASE_FIXTURE(Fixture, "TMA touches only what lies inside the tensor") {
  std::vector<float> source(std::size_t{10} * 32);
  std::vector<float> expected(source.size(), 1);
  for (int i = 0; i < std::ssize(source); ++i) {
    source[i] = static_cast<float>(i);
    if (i < 9 * 32 && i % 32 < 30) expected[i] += source[i];
  }
  float* target = upload(std::vector<float>(source.size(), 1));
  map(0, upload(source), 10, 32, 128);
  map(1, target, 9, 30, 128);
  launch("add", Flaw::none);
  CHECK(download(target, source.size()) == expected);

  CHECK_THROWS_WITH(launch("add", Flaw::source_reused), Contains("source of its bulk store"));
  map(1, target, 11, 32, 128);
  CHECK_THROWS_WITH(launch("add", Flaw::none),
                    Contains("writes by TMA 16 bytes at offset 1280 of a buffer of 1280 bytes"));
  CHECK_THROWS_WITH(map(1, target + 1, 9, 32, 128), Contains("aligned to 16 bytes"));
  CHECK_THROWS_WITH(map(1, target, 9, 32, 132), Contains("multiple of 16 bytes"));
  CHECK_THROWS_WITH(map(1, target, 0, 32, 128), Contains("an extent"));
}

TEST_CASE_FIXTURE(Fixture,
                  "resident blocks can wait for each other, in an order that follows the seed") {
  const auto order_with = [&](int seed) {
    setenv("FLASHJIT_HARNESS_SEED", std::to_string(seed).c_str(), 1);
    const std::vector<float> out = launch("turns", Flaw::none, gpu().num_multiprocessors());
    unsetenv("FLASHJIT_HARNESS_SEED");
    return std::vector(out.begin() + 4, out.end());
  };
  CHECK(order_with(1) == order_with(1));
  CHECK(static_cast<int>(order_with(1).front()) / 4 == gpu().num_multiprocessors() - 1);
  CHECK(std::set{order_with(1), order_with(2), order_with(3)}.size() > 1);
  CHECK_THROWS_WITH(launch("turns", Flaw::none, gpu().num_multiprocessors() + 1),
                    Contains("warps 0-3: polling global memory"));
}

TEST_CASE_FIXTURE(Fixture, "a thread's copy lands only at the wait that covers it") {
  const std::vector<float> given(16, 7);
  const std::vector<float> copied = launch("copy", Flaw::none, 1, given);
  CHECK(copied[5] == 7);
  CHECK(copied[13] == 0);
  CHECK(std::isnan(launch("copy", Flaw::no_wait_for_copy, 1, given)[5]));
  CHECK_THROWS_WITH(launch("copy", Flaw::target_reused), Contains("was written in flight"));
}

TEST_CASE("a card that is too old, or too small for a variant, is named") {
  using namespace flashjit;
  const Variant latent =
      Variant().dtype(fp32).values_in_keys(true).head_dim(576).value_head_dim(512);
  setenv("FLASHJIT_HARNESS_CAPABILITY", "75", 1);
  CHECK_THROWS_WITH_AS(
      Engine(),
      Contains("Card 75 emulated on the CPU has compute capability 7.5; flashjit needs 8.0"),
      PlatformError);
  setenv("FLASHJIT_HARNESS_CAPABILITY", "89", 1);
  CHECK_THROWS_WITH_AS((void)Engine().plan(latent, {}, {.forward = false, .decode = true}),
                       Contains("on the Card 89 emulated on the CPU (sm_89) it has 101376"),
                       InvalidArgument);
  unsetenv("FLASHJIT_HARNESS_CAPABILITY");
}

TEST_CASE_FIXTURE(Fixture, "a deadlock says who waits for what") {
  CHECK_THROWS_WITH(launch("flawed", Flaw::missing_arrival),
                    Contains("warps 2-3: waiting with parity 0 for the mbarrier at shared offset "
                             "24584, whose phase 0 lacks 1 of 2 arrivals and 0 bytes\n"
                             "      at kernels.cuh:"));
  CHECK_THROWS_WITH(launch("flawed", Flaw::wrong_barrier_count),
                    Contains("warps 0-3: waiting at named barrier 3, which has 128 of 160"));
  CHECK_THROWS_WITH(launch("flawed", Flaw::missing_lane, 2),
                    Contains("warp 1 lanes 6-31: waiting in shuffle"));
  CHECK_THROWS_WITH(launch("flawed", Flaw::too_many_registers), Contains("in grow_registers"));
}

TEST_CASE_FIXTURE(Fixture, "an access outside a buffer names its block and thread") {
  const auto check = [&](Flaw flaw, const std::string& text) {
    CHECK_THROWS_WITH(launch("flawed", flaw, 2), Contains(("block 1, thread 37 " + text).c_str()));
  };
  check(Flaw::write_past_buffer, "writes 4 bytes at offset 22528 of a buffer of 22528 bytes");
  check(Flaw::read_before_buffer, "reads 4 bytes at offset -4 of a buffer");
  check(Flaw::write_past_shared, "writes 1 bytes at offset 24592 of shared memory of 24592 bytes");
  check(Flaw::misaligned, "uses the address");
}

TEST_CASE_FIXTURE(Fixture, "packing rounds to nearest, and ties to even") {
  // Cases for fp16 and for bf16 alternate.
  const std::vector<float> given = {2049,  257,     2051,     259,       -65519,   -257.5F,
                                    65520, 3.4e38F, 0x1p-25F, 0x1p-130F, 0x3p-25F, 0};
  const std::vector<float> rounded = {2048,     256,      2052, 260,       -65504,   -258,
                                      INFINITY, INFINITY, 0,    0x1p-130F, 0x1p-23F, 0};
  CHECK(
      std::ranges::equal(rounded, std::span(launch("rounding", Flaw::none, 1, given).data(), 12)));
}

TEST_CASE_FIXTURE(Fixture, "fp8 rounds and saturates as in the reference") {
  std::vector<float> given;
  std::vector<float> rounded;
  for (int i = 0; i < 2 * 40 * 64; ++i) {
    // 64 steps through each of 40 powers of two, for e4m3 and for e5m2 in turn.
    const float x = std::ldexp(static_cast<float>(64 + i / 2 % 64), i / 128 - 26);
    given.push_back(i % 3 == 0 ? -x : x);
    std::uint8_t bits = 0;
    const flashjit::Tensor stored(&bits, i % 2 == 0 ? flashjit::e4m3 : flashjit::e5m2, {1});
    flashjit::check::write(std::vector<double>{given.back()}, stored);
    rounded.push_back(static_cast<float>(flashjit::check::read(stored)[0]));
  }
  rounded.resize(std::size_t{64} * kColumns);
  for (const char* kernel : {"rounding_fp8", "rounding_by_arithmetic"}) {
    CHECK(launch(kernel, Flaw::none, 1, given) == rounded);
    const std::vector<float> special =
        launch(kernel, Flaw::none, 1, {NAN, NAN, INFINITY, -INFINITY});
    CHECK((std::isnan(special[0]) && std::isnan(special[1])));
    CHECK((special[2] == 448 && special[3] == -57344));
  }
}

TEST_CASE_FIXTURE(Fixture, "the mock driver refuses a real cubin and a stale one of its own") {
  const auto load = [](std::string image) {
    image.resize(64);
    cuda::Handle module = nullptr;
    cuda::check(cuda::driver().module_load(&module, image.data()), "loading");
  };
  CHECK_THROWS_WITH(load("\177ELF"), Contains("not the test harness's"));
  CHECK_THROWS_WITH(load("flashjit twin 1"), Contains("another version"));
}

}  // namespace
