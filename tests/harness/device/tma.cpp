// The bulk tensor copy engine.
#include <algorithm>
#include <cstring>
#include <optional>

#include "device/memory.hpp"
#include "device/scheduler.hpp"
#include "device/tensor_map.hpp"

namespace fj::harness {
namespace {

constexpr int kChunkBytes = 16;

// A box of a tensor, and its place in shared memory.
class Box {
 public:
  Box(const void* map, const int* at, u32 shared, const char* verb)
      : map_(*static_cast<const TensorMap*>(map)), shared_(shared) {
    if (map_.magic != TensorMap::kMagic) fault("uses a tensor map that was never encoded");
    std::copy_n(at, at_.size(), at_.begin());
    if (at[0] * map_.strides_bytes[0] % kChunkBytes != 0) {
      fault("starts a box at element %d of a row, which is not a multiple of 16 bytes", at[0]);
    }
    shared_pointer(shared, bytes(), 128);
    for_each_run([&](u32, char* global, i64 count) {
      check_buffer(reinterpret_cast<Address>(global), count, verb);
    });
  }

  [[nodiscard]] bool is_fp32() const { return map_.is_fp32; }

  [[nodiscard]] int bytes() const {
    auto count = static_cast<int>(map_.strides_bytes[0]);
    for (const int size : map_.box) count *= size;
    return count;
  }

  // Visits what lies inside the tensor, up to 16 bytes at a time, as (offset from the box's start
  // in shared memory, global memory, bytes).
  template <class Visit>
  void for_each_run(Visit visit) const {
    const i64 element = map_.strides_bytes[0];
    const int row_bytes = static_cast<int>(map_.box[0] * element);
    for (int row = 0, rows = bytes() / row_bytes; row < rows; ++row) {
      const std::optional<Address> start = row_address(row);
      for (int offset = 0; start && offset < row_bytes; offset += kChunkBytes) {
        const i64 position = at_[0] * element + offset;
        const i64 count = std::min<i64>(kChunkBytes, map_.extents[0] * element - position);
        if (position < 0 || count <= 0) continue;
        const u32 address = shared_ + row * row_bytes + offset;
        visit((map_.swizzled ? swizzle(address) : address) - shared_,
              reinterpret_cast<char*>(*start + position), count);
      }
    }
  }

 private:
  [[nodiscard]] std::optional<Address> row_address(int row) const {
    Address address = map_.base;
    for (int axis = 1; axis < TensorMap::kRank; ++axis) {
      const i64 index = i64{at_[axis]} + row % map_.box[axis];
      if (index < 0 || index >= map_.extents[axis]) return std::nullopt;
      address += static_cast<Address>(index) * static_cast<Address>(map_.strides_bytes[axis]);
      row /= map_.box[axis];
    }
    return address;
  }

  TensorMap map_;
  std::array<int, TensorMap::kRank> at_{};
  u32 shared_;
};

void add_floats(char* target, const char* source, i64 bytes) {
  for (i64 i = 0; i < bytes / 4; ++i) {
    reinterpret_cast<float*>(target)[i] += reinterpret_cast<const float*>(source)[i];
  }
}

void write_finished_reads(Thread& thread) {
  const auto is_read = [](const Store& store) { return store.stage == Store::Stage::read; };
  for (const Store& store : thread.stores) {
    if (is_read(store)) store.write(store.data.data());
  }
  std::erase_if(thread.stores, is_read);
}

}  // namespace

void copy_in(u32 target, const void* map, const int* at, u32 barrier) {
  const Box box(map, at, target, "reads by TMA");
  auto* shared = static_cast<char*>(shared_pointer(target, box.bytes(), 128));
  // From now until the copy lands, the target may hold anything.
  std::memset(shared, kGarbage, box.bytes());
  Block& block = current_thread().block();
  ++block.loads_in_flight;
  defer([box, shared, &block, complete = completion(barrier, box.bytes())] {
    std::memset(shared, 0, box.bytes());
    box.for_each_run([&](u32 offset, const char* global, i64 bytes) {
      std::memcpy(shared + offset, global, bytes);
    });
    --block.loads_in_flight;
    complete();
  });
}

void copy_out(const void* map, const int* at, u32 source, bool add) {
  const Box box(map, at, source, "writes by TMA");
  if (*std::min_element(at, at + TensorMap::kRank) < 0) {
    fault("stores a box at a negative coordinate, which only loads may have");
  }
  if (add && !box.is_fp32()) fault("uses tma_add on a tensor map that is not of fp32");
  const auto* shared = static_cast<const char*>(shared_pointer(source, box.bytes(), 128));
  const auto write = [box, add](const char* data) {
    box.for_each_run([&](u32 offset, char* global, i64 bytes) {
      if (add) return add_floats(global, data + offset, bytes);
      std::memcpy(global, data + offset, bytes);
    });
  };
  current_thread().stores.push_back(
      {Store::Stage::issued, source, {shared, shared + box.bytes()}, write});
}

void copy_commit() {
  for (Store& store : current_thread().stores) {
    if (store.stage == Store::Stage::issued) store.stage = Store::Stage::committed;
  }
}

void copy_wait(bool written) {
  Thread& self = current_thread();
  if (self.stores.empty()) return;
  preempt();
  for (Store& store : self.stores) {
    if (store.stage != Store::Stage::committed) continue;
    const auto bytes = static_cast<u32>(store.data.size());
    if (std::memcmp(shared_pointer(store.source, bytes, 128), store.data.data(), bytes) != 0) {
      fault("finds that the source of its bulk store, at shared offset %u, changed in flight",
            shared_offset(store.source));
    }
    store.stage = Store::Stage::read;
  }
  if (written || random_bits() % 4 == 0) write_finished_reads(self);
}

void finish_stores() {
  Thread& self = current_thread();
  write_finished_reads(self);
  if (!self.stores.empty())
    fault("ends with a bulk store that it has not committed and waited for");
}

}  // namespace fj::harness
