#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "flashjit/arguments.hpp"
#include "flashjit/inspect.hpp"
#include "templates/common/fault.cuh"

namespace flashjit::detail {

/// An entry point of a loaded module.
struct Kernel {
  void* function = nullptr;  ///< a CUfunction
  int threads = 0;
  int shared_bytes = 0;
  /// It may start before the stream's previous kernel ends, and itself waits for that.
  bool starts_early = false;
  std::shared_ptr<void> module{};  ///< keeps it loaded
};

/// A cubin loaded on one GPU.
class Module {
 public:
  virtual ~Module() = default;
  /// Loads the function fully, so that its first launch waits for nothing, and opts in to its
  /// dynamic shared memory.
  [[nodiscard]] virtual Kernel kernel(const char* entry, int threads, int shared_bytes) const = 0;
};

struct TensorMapSpec;

/// What launching kernels needs from one GPU.
class Gpu {
 public:
  /// Makes the GPU's primary context current on this thread for its lifetime. `launch`,
  /// `fill` and `encode` need one.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu) : gpu_(gpu), pushed_(gpu.push_context()) {}
    ~Scope() {
      if (pushed_) gpu_.pop_context();
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Gpu& gpu_;
    bool pushed_;
  };

  virtual ~Gpu() = default;

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string arch() const = 0;  ///< such as "sm_90a"
  [[nodiscard]] virtual int num_multiprocessors() const = 0;
  [[nodiscard]] virtual std::int64_t l2_bytes() const = 0;
  /// What kernels pass to fj::raise_fault(). The host has it at the same address.
  [[nodiscard]] virtual fj::FaultRecord* faults() const = 0;

  /// From memory, else from disk, else compiled, side by side.
  virtual std::vector<std::shared_ptr<const Module>> load(std::span<const KernelSource> units) = 0;

  virtual void launch(const Kernel& kernel, std::uint32_t blocks, void** parameters,
                      Stream stream) const = 0;
  template <class... Parameters>
  void start(const Kernel& kernel, std::uint32_t blocks, Stream stream,
             const Parameters*... parameters) const {
    void* addresses[] = {const_cast<Parameters*>(parameters)...};
    launch(kernel, blocks, addresses, stream);
  }
  virtual void fill(void* memory, unsigned char value, std::size_t bytes, Stream stream) const = 0;
  /// `map` is 128 bytes, aligned to 128.
  virtual void encode(void* map, const TensorMapSpec& spec) const = 0;

 private:
  /// False if the context was current already.
  [[nodiscard]] virtual bool push_context() const = 0;
  virtual void pop_context() const noexcept = 0;
};

}  // namespace flashjit::detail
