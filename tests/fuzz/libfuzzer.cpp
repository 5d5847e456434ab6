// libFuzzer's entry point. scripts/fuzz runs it, and names the target in FLASHJIT_FUZZ_TARGET.

#include <algorithm>
#include <cstdint>

#include "support/environment.hpp"
#include "tests/fuzz/targets.hpp"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace flashjit::fuzz;
  static const auto target = std::ranges::find(
      targets(), flashjit::detail::environment("FLASHJIT_FUZZ_TARGET"), &Target::name);
  require(target != targets().end(), "FLASHJIT_FUZZ_TARGET names a folder of tests/fuzz/corpus");
  (void)target->accepts({reinterpret_cast<const char*>(data), size});
  return 0;
}
