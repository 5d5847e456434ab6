// Device memory: host memory whose every buffer is known, so that accesses can be checked.
#pragma once

#include <optional>

#include "harness/machine.cuh"

namespace fj::harness {

/// Every byte that a kernel has no right to rely on. It is NaN in all the float types.
constexpr unsigned char kGarbage = 0xff;
constexpr Address kMaxSharedBytes = Address{227} * 1024;

inline bool contains(const Range& range, Address address, Address bytes) {
  return bytes <= range.bytes && address - range.begin <= range.bytes - bytes;
}

/// Null if there is no room.
void* allocate(Address bytes);
/// False if `address` is not the start of a buffer.
bool release(Address address);
std::optional<Range> find_buffer(Address address, Address bytes);

/// Faults unless the bytes lie within one buffer.
void check_buffer(Address address, Address bytes, const char* verb);

/// Messages give offsets into the kernel's storage, not shared addresses.
u32 shared_offset(u32 address);

/// The 128-byte swizzle: bits 7 to 9 of a shared address permute its row's 16-byte chunks.
inline u32 swizzle(u32 address) { return address ^ (address >> 3 & 0x70); }

}  // namespace fj::harness
