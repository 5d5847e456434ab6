#include "device/memory.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "device/scheduler.hpp"

namespace fj::harness {
namespace {

// Unused addresses on both sides of a buffer, so that an overrun does not land in the next one.
// Buffers get the driver's alignment of 256 bytes and no more.
constexpr Address kMargin = (Address{16} << 20) + 256;
// Beyond this, pages stay untouched and so cost nothing.
constexpr Address kMaxGarbageBytes = Address{256} << 20;
// The first kilobyte of a block's shared memory belongs to the system.
constexpr u32 kSharedBase = 1024;

std::map<Address, Address>& buffers() {
  static auto& sizes = *new std::map<Address, Address>;  // a client's destructors may still free
  return sizes;
}

Range last_buffer{};

[[noreturn]] void fault_near(const Range& range, const char* what, Address address, Address bytes,
                             const char* verb) {
  fault("%s %lu bytes at offset %ld of %s of %lu bytes", verb, bytes,
        static_cast<long>(address - range.begin), what, range.bytes);
}

bool is_near(const Range& range, Address address) {
  return contains({range.begin - kMargin, range.bytes + 2 * kMargin}, address, 1);
}

}  // namespace

void* allocate(Address bytes) {
  void* mapping = mmap(nullptr, bytes + 2 * kMargin, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  char* buffer = static_cast<char*>(mapping) + kMargin;
  std::memset(buffer, kGarbage, std::min(bytes, kMaxGarbageBytes));
  buffers()[reinterpret_cast<Address>(buffer)] = bytes;
  return buffer;
}

bool release(Address address) {
  const auto buffer = buffers().extract(address);
  if (!buffer) return false;
  last_buffer = {};
  munmap(reinterpret_cast<void*>(address - kMargin), buffer.mapped() + 2 * kMargin);
  return true;
}

std::optional<Range> find_buffer(Address address, Address bytes) {
  if (contains(last_buffer, address, bytes)) return last_buffer;
  auto after = buffers().upper_bound(address);
  if (after == buffers().begin()) return std::nullopt;
  --after;
  last_buffer = {after->first, after->second};
  return contains(last_buffer, address, bytes) ? std::optional(last_buffer) : std::nullopt;
}

void check_buffer(Address address, Address bytes, const char* verb) {
  if (find_buffer(address, bytes)) return;
  for (const auto& [begin, size] : buffers()) {
    if (is_near({begin, size}, address))
      fault_near({begin, size}, "a buffer", address, bytes, verb);
  }
  fault("%s %lu bytes at %#lx, which is in no device buffer", verb, bytes, address);
}

void check_global(const void* address, Address bytes, const char* verb) {
  check_buffer(reinterpret_cast<Address>(address), bytes, verb);
  if (reinterpret_cast<Address>(address) % bytes != 0) {
    fault("%s %lu bytes at %p, which is misaligned", verb, bytes, address);
  }
}

void check_access(Address address, Address bytes, const char* verb) {
  if (contains(running.shared, address, bytes) || find_buffer(address, bytes) ||
      contains(current_launch().image, address, bytes)) {
    return;
  }
  if (contains({running.shared.begin - kMaxSharedBytes, 3 * kMaxSharedBytes}, address, 1)) {
    fault_near(running.shared, "shared memory", address, bytes, verb);
  }
  check_buffer(address, bytes, verb);
}

void* shared_pointer(u32 address, u32 bytes, u32 alignment) {
  const Address pointer = running.shared.begin + address - kSharedBase;
  if (!contains(running.shared, pointer, bytes)) {
    fault_near(running.shared, "shared memory", pointer, bytes, "uses");
  }
  if (address % alignment != 0) {
    fault("uses offset %u of shared memory, which is not a multiple of %u", shared_offset(address),
          alignment);
  }
  return reinterpret_cast<void*>(pointer);
}

u32 shared_address_of(const void* pointer) {
  const auto address = reinterpret_cast<Address>(pointer);
  if (!contains({running.shared.begin, kMaxSharedBytes}, address, 0)) {
    fault("takes the shared address of %p, which is not in shared memory", pointer);
  }
  return static_cast<u32>(address - running.shared.begin) + kSharedBase;
}

u32 shared_offset(u32 address) { return address - kSharedBase; }

}  // namespace fj::harness
