// A thread's asynchronous copies. Each lands at the first wait that covers it, or some time after
// it is handed to an mbarrier.
#include <algorithm>
#include <cstring>
#include <utility>

#include "device/memory.hpp"
#include "device/scheduler.hpp"

namespace fj::harness {
namespace {

void land(const AsyncCopy& copy) {
  const auto* bytes = static_cast<const unsigned char*>(copy.target);
  if (std::count(bytes, bytes + copy.bytes, kGarbage) != copy.bytes) {
    fault("finds that the target of its copy_async, at shared offset %u, was written in flight",
          shared_offset(shared_address_of(copy.target)));
  }
  std::memcpy(copy.target, copy.data.data(), copy.bytes);
}

}  // namespace

void async_copy(u32 target, const void* source, int bytes, bool exists) {
  Thread& self = current_thread();
  AsyncCopy copy{shared_pointer(target, bytes, bytes), bytes, self.copy_groups, {}};
  if (exists) {
    check_global(source, bytes, "copies");
    std::memcpy(copy.data.data(), source, bytes);
  }
  // From now until the copy lands, the target may hold anything.
  std::memset(copy.target, kGarbage, bytes);
  self.copies.push_back(copy);
}

void async_commit() { ++current_thread().copy_groups; }

void async_wait(int pending) {
  Thread& self = current_thread();
  std::erase_if(self.copies, [&](const AsyncCopy& copy) {
    if (copy.group >= self.copy_groups - pending) return false;
    land(copy);
    return true;
  });
}

void async_signal(u32 barrier) {
  Thread& self = current_thread();
  Block& block = self.block();
  expect_bytes(barrier, 1);
  ++block.loads_in_flight;
  defer([copies = std::exchange(self.copies, {}), &block, complete = completion(barrier, 1)] {
    std::ranges::for_each(copies, land);
    --block.loads_in_flight;
    complete();
  });
}

}  // namespace fj::harness
