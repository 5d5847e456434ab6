#include "runtime/cuda/context.hpp"

#include <array>
#include <utility>

#include "support/fail.hpp"

namespace flashjit::detail::cuda {

std::string Card::obstacle() const {
  if (major >= 8) return {};
  return fmt::format(
      "the GPU {} has compute capability {}.{}; flashjit needs 8.0 or later (Ampere, Ada, Hopper "
      "or Blackwell), or the CPU asked for by name",
      name, major, minor);
}

int num_cards() {
  int count = 0;
  check(driver().device_count(&count), "counting the GPUs");
  return count;
}

Card find_card(int index) {
  if (const int count = num_cards(); index >= count) {
    fail(
        "EngineOptions::device_index is {}; expected from 0 to {}, for the GPUs that the driver "
        "sees",
        index, count - 1);
  }
  constexpr const char* kAction = "asking about the GPU";
  const Driver& api = driver();
  Card card;
  check(api.device_get(&card.handle, index), kAction);
  std::array<char, 256> name{};
  check(api.device_name(name.data(), static_cast<int>(name.size()) - 1, card.handle), kAction);
  card.name = name.data();
  for (const auto& [value, attribute] :
       {std::pair(&card.major, kAttributeCapabilityMajor),
        std::pair(&card.minor, kAttributeCapabilityMinor),
        std::pair(&card.num_multiprocessors, kAttributeMultiprocessors),
        std::pair(&card.l2_bytes, kAttributeL2Bytes)}) {
    check(api.device_attribute(value, attribute, card.handle), kAction);
  }
  return card;
}

Context::Setup::Setup(const Context& context) : context_(context), pushed_(context.push()) {
  context_.api().exchange_capture_mode(&capture_mode_);
}

Context::Setup::~Setup() {
  context_.api().exchange_capture_mode(&capture_mode_);
  if (pushed_) context_.pop();
}

Context::Context(DeviceHandle device) : api_(driver()), device_(device) {
  check(api_.context_retain(&handle_, device), "opening the GPU");
}

Context::~Context() { api_.context_release(device_); }

bool Context::push() const {
  Handle current = nullptr;
  if (api_.context_current(&current) == kSuccess && current == handle_) return false;
  check(api_.context_push(handle_), "making the GPU current");
  return true;
}

void Context::pop() const noexcept {
  Handle popped = nullptr;
  api_.context_pop(&popped);
}

std::shared_ptr<void> Context::own(Handle handle, std::function<void(Handle)> destroy) const {
  return {handle, [context = shared_from_this(), destroy = std::move(destroy)](Handle owned) {
            try {
              const Setup setup(*context);
              destroy(owned);
            } catch (const PlatformError&) {
              // The driver has shut down at exit, or in a forked child, and took it along.
            }
          }};
}

std::shared_ptr<void> Context::allocate_mapped(std::size_t bytes) const {
  const Setup setup(*this);
  void* memory = nullptr;
  check(api_.allocate_on_host(&memory, bytes, kHostAllocateMapped),
        "allocating pinned host memory");
  return own(memory, api_.release_on_host);
}

}  // namespace flashjit::detail::cuda
