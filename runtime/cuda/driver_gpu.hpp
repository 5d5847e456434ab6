#pragma once

#include <map>
#include <mutex>

#include "cache/cache.hpp"
#include "runtime/cuda/context.hpp"
#include "runtime/cuda/gpu.hpp"

namespace flashjit::detail {

/// A GPU reached through the CUDA driver. Its modules stay loaded for as long as it lives.
class DriverGpu final : public Gpu {
 public:
  /// Refuses a card for which there are no kernels.
  DriverGpu(int index, const std::string& cache_dir);

  [[nodiscard]] std::string name() const override { return card_.name; }
  [[nodiscard]] std::string arch() const override;
  [[nodiscard]] int num_multiprocessors() const override { return card_.num_multiprocessors; }
  [[nodiscard]] std::int64_t l2_bytes() const override { return card_.l2_bytes; }
  [[nodiscard]] fj::FaultRecord* faults() const override {
    return static_cast<fj::FaultRecord*>(faults_.get());
  }

  std::vector<std::shared_ptr<const Module>> load(std::span<const KernelSource> units) override;

  void launch(const Kernel& kernel, std::uint32_t blocks, void** parameters,
              Stream stream) const override;
  void fill(void* memory, unsigned char value, std::size_t bytes, Stream stream) const override;
  void encode(void* map, const TensorMapSpec& spec) const override;

  [[nodiscard]] const cuda::Context& context() const { return *context_; }
  [[nodiscard]] CacheStatistics cache_statistics() const { return cache_.statistics(); }
  [[nodiscard]] const std::string& cache_directory() const { return cache_.directory(); }

 private:
  [[nodiscard]] bool push_context() const override { return context_->push(); }
  void pop_context() const noexcept override { context_->pop(); }

  cuda::Card card_;
  std::shared_ptr<cuda::Context> context_;
  std::shared_ptr<void> faults_;
  Cache cache_;
  std::mutex mutex_;
  /// The cache keeps one entry for each key, so its address names the kernel.
  std::map<const CacheEntry*, std::shared_ptr<const Module>> modules_;
};

}  // namespace flashjit::detail
