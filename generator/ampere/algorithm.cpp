#include "generator/family.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {

const Family& portable_family() {
  fail(
      "this build has only Hopper's kernels, for fp16, bf16 and fp8; expected sm_90a, and fp32 on "
      "the CPU only");
}

}  // namespace flashjit::detail
