// The portable kernels' configurations on each kind of card.
#include <doctest/doctest.h>

#include "flashjit/flashjit.hpp"
#include "flashjit/inspect.hpp"

namespace flashjit {
namespace {

using doctest::Contains;

/// A multiprocessor's shared memory, of which each block leaves the driver one kibibyte.
const std::map<std::string, int>& kibibytes() {
  static const std::map<std::string, int> kTable{{"sm_80", 164},  {"sm_86", 100},  {"sm_89", 100},
                                                 {"sm_90a", 228}, {"sm_100", 228}, {"sm_120", 100}};
  return kTable;
}

void check_fits(const Variant& variant, PlanOptions options, std::int64_t queries) {
  options.kernels = Kernels::portable;
  for (const auto& [arch, size] : kibibytes()) {
    for (const KernelSource& unit : emit(variant, {1, 4, 1, queries, 4096}, options, arch)) {
      if (unit.config.empty()) continue;
      INFO(arch << ", " << unit.name << " of " << variant.to_json());
      CHECK(unit.config.at(unit.name + ".blocks") * (unit.shared_bytes + 1024) <= size * 1024);
    }
  }
}

}  // namespace

TEST_CASE("every type and head size has portable kernels that fit every card") {
  for (const DType dtype : {bf16, fp32, e4m3}) {
    const bool is_fp8 = dtype == e4m3;
    for (const auto& [keys, values] :
         {std::pair{16, 16}, {80, 80}, {128, 128}, {192, 128}, {64, 256}, {208, 208}, {256, 256}}) {
      const Variant variant = Variant().dtype(dtype).head_dim(keys).value_head_dim(values);
      for (const Variant& each : {variant, variant.score("softcap(50)")}) {
        check_fits(each, {.backward = !is_fp8, .decode = true}, 1);
        check_fits(each, {.backward = !is_fp8, .deterministic = true, .decode = true}, 4096);
      }
    }
  }
  const Variant latent = Variant().values_in_keys(true).head_dim(576).value_head_dim(512);
  for (const int queries : {1, 32}) check_fits(latent, {.forward = false, .decode = true}, queries);
}

TEST_CASE("Hopper takes the portable kernels for fp32, and on request") {
  const auto is_portable = [](const Variant& variant, Kernels kernels) {
    const KernelSource unit = emit(variant, {.seq_q = 512}, {.kernels = kernels}, "sm_90a").front();
    return unit.headers.contains("ptx/mma.cuh") && !unit.headers.contains("ptx/wgmma.cuh");
  };
  CHECK_FALSE(is_portable(Variant(), Kernels::automatic));
  CHECK(is_portable(Variant(), Kernels::portable));
  CHECK(is_portable(Variant().dtype(fp32), Kernels::automatic));
}

TEST_CASE("few rows over an fp8 cache are portable, unless an override belongs to one family") {
  const auto is_portable = [](int rows, const std::map<std::string, int>& config) {
    const PlanOptions options{.forward = false, .config = config, .decode = true};
    const Shape shape{.heads = 1, .seq_q = rows, .seq_k = 512};
    return emit(Variant().key_dtype(e4m3), shape, options, "sm_90a")
        .front()
        .headers.contains("ptx/mma.cuh");
  };
  CHECK(is_portable(16, {}));
  CHECK_FALSE(is_portable(17, {}));
  CHECK_FALSE(is_portable(1, {{"decode.value_stages", 2}}));
  CHECK(is_portable(64, {{"decode.blocks", 1}}));
}

TEST_CASE("what a card cannot do is refused with its name and the need") {
  const auto refused = [](const Variant& variant, const PlanOptions& options, const char* arch,
                          const char* words) {
    CHECK_THROWS_WITH_AS(emit(variant, {}, options, arch), Contains(words), InvalidArgument);
  };
  const Variant latent = Variant().values_in_keys(true).head_dim(576).value_head_dim(512);
  refused(latent.dtype(fp32), {.forward = false, .decode = true}, "sm_86",
          "on sm_86 it has 101376");
  refused({}, {.config = {{"forward.stages", 3}}}, "sm_80", "bytes of shared memory");
  refused({}, {.config = {{"forward.warps", 3}}}, "sm_80", "powers of two");
  refused({}, {.config = {{"forward.producer_registers", 32}}}, "sm_80", "no setting");
  refused({}, {.allow_tf32 = true}, "sm_80", "only with fp32");
  for (const char* arch : {"sm_75", "sm_90", "sm_80a", "sm_", "ampere"}) {
    refused({}, {}, arch, "there are no kernels for");
  }
}

}  // namespace flashjit
