#include "runtime/cuda/driver_gpu.hpp"

#include <future>
#include <utility>

#include "generator/architecture.hpp"
#include "generator/launcher.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

class DriverModule final : public Module {
 public:
  DriverModule(std::shared_ptr<const cuda::Context> context, const CacheEntry& entry,
               const std::string& name)
      : context_(std::move(context)) {
    const cuda::Context::Setup setup(*context_);
    const cuda::Driver& api = context_->api();
    cuda::Handle loaded = nullptr;
    if (const cuda::Result result = api.module_load(&loaded, entry.binary.data())) {
      cuda::fail_with(result,
                      fmt::format("loading the kernel '{}', from {},", name, entry.compiler));
    }
    module_ = context_->own(loaded, api.module_unload);
  }

  [[nodiscard]] Kernel kernel(const char* entry, int threads, int shared_bytes) const override {
    const cuda::Context::Setup setup(*context_);
    const cuda::Driver& api = context_->api();
    cuda::Handle function = nullptr;
    cuda::Result result = api.module_function(&function, module_.get(), entry);
    if (result == cuda::kSuccess && api.function_load != nullptr) {
      result = api.function_load(function);
    }
    if (result == cuda::kSuccess && shared_bytes > 0) {
      result =
          api.function_set_attribute(function, cuda::kFunctionMaxDynamicSharedBytes, shared_bytes);
    }
    if (result != cuda::kSuccess) {
      cuda::fail_with(result,
                      fmt::format("preparing the kernel '{}' with {} bytes of shared memory", entry,
                                  shared_bytes));
    }
    return {function, threads, shared_bytes, false, module_};
  }

 private:
  std::shared_ptr<const cuda::Context> context_;
  std::shared_ptr<void> module_;
};

cuda::Card supported_card(int index) {
  cuda::Card card = cuda::find_card(index);
  if (const std::string obstacle = card.obstacle(); !obstacle.empty())
    throw PlatformError(obstacle);
  return card;
}

std::shared_ptr<void> allocate_fault_record(const cuda::Context& context) {
  std::shared_ptr<void> memory = context.allocate_mapped(sizeof(fj::FaultRecord));
  new (memory.get()) fj::FaultRecord{};
  return memory;
}

template <class Numbers>
std::string list_text(const Numbers& numbers) {
  std::string text;
  for (const auto number : numbers) text += fmt::format("{}{}", text.empty() ? "" : ", ", number);
  return text;
}

}  // namespace

DriverGpu::DriverGpu(int index, const std::string& cache_dir)
    : card_(supported_card(index)),
      context_(std::make_shared<cuda::Context>(card_.handle)),
      faults_(allocate_fault_record(*context_)),
      cache_(cache_dir) {}

std::string DriverGpu::arch() const { return architecture_name(card_.major * 10 + card_.minor); }

std::vector<std::shared_ptr<const Module>> DriverGpu::load(std::span<const KernelSource> units) {
  std::vector<std::future<Cache::Found>> pending;
  for (const KernelSource& unit : units) {
    const auto policy = pending.empty() ? std::launch::deferred : std::launch::async;
    pending.push_back(
        std::async(policy, [this, &unit] { return nvrtc::find_or_compile(cache_, unit, arch()); }));
  }
  std::vector<std::shared_ptr<const Module>> modules;
  for (std::size_t i = 0; i < units.size(); ++i) {
    const Cache::Found found = pending[i].get();
    const std::lock_guard lock(mutex_);
    std::shared_ptr<const Module>& loaded = modules_[found.entry.get()];
    if (!loaded) loaded = std::make_shared<DriverModule>(context_, *found.entry, units[i].name);
    modules.push_back(loaded);
  }
  return modules;
}

void DriverGpu::launch(const Kernel& kernel, std::uint32_t blocks, void** parameters,
                       Stream stream) const {
  if (blocks == 0) return;
  if (kernel.starts_early && card_.major >= 9) {
    cuda::LaunchAttribute early{cuda::kLaunchStartsEarly, {1}};
    const unsigned threads = kernel.threads;
    const unsigned bytes = kernel.shared_bytes;
    const cuda::LaunchConfig config{blocks, 1, 1, threads, 1, 1, bytes, stream, &early, 1};
    cuda::check(context_->api().launch_with(&config, kernel.function, parameters, nullptr),
                "launching a kernel");
    return;
  }
  cuda::check(context_->api().launch(kernel.function, blocks, 1, 1, kernel.threads, 1, 1,
                                     kernel.shared_bytes, stream, parameters, nullptr),
              "launching a kernel");
}

void DriverGpu::fill(void* memory, unsigned char value, std::size_t bytes, Stream stream) const {
  if (bytes == 0) return;
  cuda::check(context_->api().fill(cuda::address_of(memory), value, bytes, stream),
              "filling memory");
}

void DriverGpu::encode(void* map, const TensorMapSpec& spec) const {
  static constexpr std::array<std::uint32_t, 5> kSteps{1, 1, 1, 1, 1};
  constexpr std::array kElements{cuda::kTensorMapUint8, cuda::kTensorMapUint16,
                                 cuda::kTensorMapFloat32};
  const int element = kElements.at(static_cast<std::size_t>(spec.element));
  const cuda::Result result = context_->api().encode_tiled(
      map, element, kSteps.size(), spec.base, spec.extents.data(), spec.strides_bytes.data(),
      spec.box.data(), kSteps.data(), cuda::kTensorMapInterleaveNone, cuda::kTensorMapSwizzle128,
      cuda::kTensorMapL2Promotion128, cuda::kTensorMapFillZero);
  if (result != cuda::kSuccess) [[unlikely]] {
    cuda::fail_with(result,
                    fmt::format("describing the tensor at {} (extents {}; strides {} bytes; "
                                "box {}) to the copy engine",
                                spec.base, list_text(spec.extents), list_text(spec.strides_bytes),
                                list_text(spec.box)));
  }
}

}  // namespace flashjit::detail
