#pragma once

#include "common/problem.cuh"
#include "harness/machine.cuh"

#define FJ_DEVICE inline
#define FJ_RESIDENT_KERNEL(threads, blocks) extern "C" void
#define FJ_KERNEL(threads) extern "C" void
#define FJ_PARAMETER const
#define FJ_UNROLL
#define FJ_NO_UNROLL

// NVRTC knows these without a header, and <cmath> would double the time of a compile.
extern "C" {
float fabsf(float), sqrtf(float), cbrtf(float), floorf(float), ceilf(float), truncf(float);
float rintf(float), nearbyintf(float), roundf(float), expf(float), exp2f(float), expm1f(float);
float logf(float), log2f(float), log1pf(float), sinf(float), cosf(float), tanf(float);
float tanhf(float), atanf(float), erff(float), powf(float, float), fmodf(float, float);
float copysignf(float, float), fmaf(float, float, float);
float fmaxf(float, float), fminf(float, float);
float log10f(float), sinhf(float), coshf(float), erfcf(float), hypotf(float, float);
double exp(double), exp2(double), log(double), log2(double), tanh(double), sin(double);
double cos(double), erf(double), pow(double, double), hypot(double, double), sqrt(double);
double expm1(double), log10(double), log1p(double), sinh(double), cosh(double), erfc(double);
double fabs(double), floor(double), ceil(double), fmod(double, double);
double fmax(double, double), fmin(double, double);
}
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

namespace fj {

#ifdef FJ_HARNESS_CAPABILITY  // from the mock NVRTC
constexpr int kCapability = FJ_HARNESS_CAPABILITY;
#endif

FJ_DEVICE int thread_index() { return harness::running.thread; }
FJ_DEVICE int block_index() { return harness::running.block; }
FJ_DEVICE int num_blocks() { return harness::running.blocks; }

template <class Storage>
FJ_DEVICE Storage& shared_storage() {
  return *reinterpret_cast<Storage*>(harness::running.shared.begin);
}

FJ_DEVICE u32 shared_address(const void* pointer) { return harness::shared_address_of(pointer); }

FJ_DEVICE u32 opaque(u32 value) { return value; }

template <int Count>
FJ_DEVICE void shrink_registers() {
  harness::set_registers(Count);
}
template <int Count>
FJ_DEVICE void grow_registers() {
  harness::set_registers(Count);
}

}  // namespace fj
