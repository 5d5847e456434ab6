#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "runtime/cuda/driver.hpp"

namespace flashjit::detail::cuda {

/// What the driver says of one GPU. Asking needs no context.
struct Card {
  DeviceHandle handle = 0;
  std::string name;
  int major = 0;  ///< of the compute capability
  int minor = 0;
  int num_multiprocessors = 0;
  int l2_bytes = 0;

  /// Why there are no kernels for it; empty if there are.
  [[nodiscard]] std::string obstacle() const;
};

int num_cards();
Card find_card(int index);

/// A GPU's primary context, which is the one that PyTorch and the CUDA runtime use.
class Context : public std::enable_shared_from_this<Context> {
 public:
  /// Makes the context current for calls that create or destroy something. It also lets this thread
  /// make them while another captures a graph, which the driver otherwise forbids.
  class Setup {
   public:
    explicit Setup(const Context& context);
    ~Setup();
    Setup(const Setup&) = delete;
    Setup& operator=(const Setup&) = delete;

   private:
    const Context& context_;
    bool pushed_;
    int capture_mode_ = kCaptureModeRelaxed;
  };

  explicit Context(DeviceHandle device);
  ~Context();
  Context(const Context&) = delete;
  Context& operator=(const Context&) = delete;

  [[nodiscard]] const Driver& api() const { return api_; }

  /// False if it was current already.
  [[nodiscard]] bool push() const;
  void pop() const noexcept;

  /// Calls `destroy` in this context, which it keeps alive, when the last copy goes.
  [[nodiscard]] std::shared_ptr<void> own(Handle handle, std::function<void(Handle)> destroy) const;
  /// Pinned host memory that kernels reach at the same address.
  [[nodiscard]] std::shared_ptr<void> allocate_mapped(std::size_t bytes) const;

 private:
  const Driver& api_;
  DeviceHandle device_;
  Handle handle_ = nullptr;
};

inline Address address_of(const void* memory) { return reinterpret_cast<std::uintptr_t>(memory); }

}  // namespace flashjit::detail::cuda
