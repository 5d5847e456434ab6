#include "runtime/backend/device.hpp"

#include <atomic>
#include <mutex>

#include "runtime/arguments/faults.hpp"
#include "runtime/backend/streams.hpp"
#include "runtime/cuda/attention/executable.hpp"
#include "runtime/cuda/driver_gpu.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

using cuda::address_of;
using cuda::check;

bool finished(cuda::Result result) {
  if (result == cuda::kErrorNotReady) return false;
  check(result, "work on the GPU");
  return true;
}

class CudaStreams final : public Streams {
 public:
  explicit CudaStreams(const DriverGpu& gpu) : gpu_(gpu), api_(gpu.context().api()) {}

  [[nodiscard]] const Gpu& gpu() const override { return gpu_; }

  [[nodiscard]] std::shared_ptr<void> create_stream(bool high_priority) const override {
    const cuda::Context::Setup setup(gpu_.context());
    int least = 0;
    int greatest = 0;
    if (high_priority) check(api_.priority_range(&least, &greatest), "asking for priorities");
    cuda::Handle stream = nullptr;
    check(api_.stream_create(&stream, cuda::kStreamNonBlocking, greatest), "creating a stream");
    return gpu_.context().own(stream, api_.stream_destroy);
  }

  [[nodiscard]] std::shared_ptr<void> create_event(bool timed) const override {
    const cuda::Context::Setup setup(gpu_.context());
    cuda::Handle event = nullptr;
    check(api_.event_create(&event, timed ? 0 : cuda::kEventDisableTiming), "creating an event");
    return gpu_.context().own(event, api_.event_destroy);
  }

  void record(Event event, Stream stream) const override {
    const Gpu::Scope scope(gpu_);
    check(api_.event_record(event, stream), "recording an event");
  }

  void wait(Stream stream, Event event) const override {
    const Gpu::Scope scope(gpu_);
    check(api_.stream_wait(stream, event, 0), "making a stream wait");
  }

  [[nodiscard]] bool reached(Event event) const override {
    const Gpu::Scope scope(gpu_);
    return finished(api_.event_query(event));
  }

  [[nodiscard]] bool idle(Stream stream) const override {
    const Gpu::Scope scope(gpu_);
    return finished(api_.stream_query(stream));
  }

  [[nodiscard]] double seconds_between(Event start, Event end) const override {
    const Gpu::Scope scope(gpu_);
    float milliseconds = 0;
    check(api_.event_elapsed(&milliseconds, start, end), "reading the time between two events");
    return milliseconds * 1e-3;
  }

  void copy(void* target, const void* source, std::size_t bytes, Stream stream) const override {
    if (bytes == 0) return;
    const Gpu::Scope scope(gpu_);
    check(api_.copy(address_of(target), address_of(source), bytes, stream), "copying on the GPU");
  }

  void upload(void* target, const void* host, std::size_t bytes, Stream stream) const override {
    const Gpu::Scope scope(gpu_);
    check(api_.upload_async(address_of(target), host, bytes, stream), "copying to the GPU");
  }

  void download(void* host, const void* source, std::size_t bytes, Stream stream) const override {
    const Gpu::Scope scope(gpu_);
    check(api_.download_async(host, address_of(source), bytes, stream), "copying from the GPU");
    check(api_.stream_synchronize(stream), "work on the GPU");
  }

 private:
  const DriverGpu& gpu_;
  const cuda::Driver& api_;
};

/// Finds memory of another GPU. The driver is asked once for each address, and with one GPU never.
class Residence {
 public:
  explicit Residence(int index) : index_(index), alone_(cuda::num_cards() == 1) {}

  void check(std::string_view name, const void* data) const {
    if (alone_ || data == nullptr) return;
    const cuda::Address address = address_of(data);
    std::atomic<cuda::Address>& slot = accepted_[address * 0x9e3779b97f4a7c15 >> (64 - kSlotBits)];
    if (slot.load(std::memory_order_relaxed) == address) return;
    if (const int owner = owner_of(address); owner != index_) {
      fail("{} lies on GPU {}; expected it on GPU {}, the plan's", name, owner, index_);
    }
    slot.store(address, std::memory_order_relaxed);
  }

 private:
  static constexpr int kSlotBits = 12;

  // Memory that the driver cannot place passes: a graph's has no owner until the graph runs.
  [[nodiscard]] int owner_of(cuda::Address address) const {
    std::array kinds{cuda::kPointerMemoryType, cuda::kPointerIsManaged, cuda::kPointerDevice};
    unsigned type = 0;
    unsigned managed = 0;
    int owner = index_;
    std::array<void*, 3> answers{&type, &managed, &owner};
    const cuda::Result result =
        cuda::driver().pointer_attributes(kinds.size(), kinds.data(), answers.data(), address);
    return result == cuda::kSuccess && type == cuda::kMemoryDevice && managed == 0 ? owner : index_;
  }

  int index_;
  bool alone_;
  mutable std::array<std::atomic<cuda::Address>, 1 << kSlotBits> accepted_{};
};

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(const EngineOptions& options)
      : gpu_(std::make_shared<DriverGpu>(options.device_index, options.cache_dir)),
        api_(gpu_->context().api()),
        streams_(*gpu_),
        residence_(options.device_index),
        placeholder_(allocate(kPlaceholderBytes)) {}

  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cuda; }
  [[nodiscard]] std::string name() const override { return gpu_->name(); }
  [[nodiscard]] CacheStatistics cache_statistics() const override {
    return gpu_->cache_statistics();
  }
  [[nodiscard]] std::size_t row_alignment() const override { return 16; }
  [[nodiscard]] const Streams* streams() const override { return &streams_; }
  [[nodiscard]] void* placeholder() const override { return placeholder_.get(); }
  [[nodiscard]] std::string cache_directory() const override { return gpu_->cache_directory(); }
  void check_residence(std::string_view name, const void* data) const override {
    residence_.check(name, data);
  }
  void report_faults() const override {
    const Gpu::Scope scope(*gpu_);  // fails in a forked child, which may lack pinned memory
    detail::report_faults(*gpu_->faults());
    if (!has_sources_) return;
    const std::lock_guard lock(sources_mutex_);
    for (const auto& each : sources_) {
      if (const auto source = each.lock()) source->report_fault();
    }
  }
  void watch(const std::weak_ptr<FaultSource>& source) override {
    const std::lock_guard lock(sources_mutex_);
    std::erase_if(sources_, [](const auto& each) { return each.expired(); });
    sources_.push_back(source);
    has_sources_ = true;
  }

  std::shared_ptr<const Executable> compile(const Analysis& analysis, const Shape& shape,
                                            const PlanOptions& options) override {
    return compile_attention(gpu_, analysis, shape, options);
  }

  std::shared_ptr<const RowOperations> row_operations() override {
    const std::lock_guard lock(mutex_);
    if (!row_operations_) row_operations_ = compile_row_operations(gpu_);
    return row_operations_;
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    if (bytes == 0) return nullptr;
    const cuda::Context::Setup setup(gpu_->context());
    cuda::Address memory = 0;
    if (const cuda::Result result = api_.allocate(&memory, bytes)) {
      cuda::fail_with(result, fmt::format("allocating {} bytes on the {}", bytes, name()));
    }
    return gpu_->context().own(reinterpret_cast<void*>(memory),
                               [&api = api_](void* owned) { api.release(address_of(owned)); });
  }

  std::shared_ptr<void> allocate_mapped(std::size_t bytes) override {
    return gpu_->context().allocate_mapped(bytes);
  }

  void upload(void* target, const void* host, std::size_t bytes) override {
    const Gpu::Scope scope(*gpu_);
    check(api_.upload(address_of(target), host, bytes), "copying to the GPU");
    // From pageable memory, that call returns as soon as the bytes are staged.
    synchronize(nullptr);
  }

  void download(void* host, const void* source, std::size_t bytes) override {
    const Gpu::Scope scope(*gpu_);
    check(api_.download(host, address_of(source), bytes), "copying from the GPU");
  }

  void synchronize(Stream stream) override {
    const Gpu::Scope scope(*gpu_);
    check(api_.stream_synchronize(stream), "work on the GPU");
  }

  double time(const std::function<void()>& work, Stream stream) override {
    const Gpu::Scope scope(*gpu_);
    const std::shared_ptr<void> start = streams_.create_event(true);
    const std::shared_ptr<void> end = streams_.create_event(true);
    streams_.record(start.get(), stream);
    work();
    streams_.record(end.get(), stream);
    check(api_.event_synchronize(end.get()), "work on the GPU");
    return streams_.seconds_between(start.get(), end.get());
  }

 private:
  std::shared_ptr<DriverGpu> gpu_;
  const cuda::Driver& api_;
  CudaStreams streams_;
  Residence residence_;
  std::shared_ptr<void> placeholder_;
  std::mutex mutex_;
  std::shared_ptr<const RowOperations> row_operations_;
  std::atomic<bool> has_sources_ = false;
  mutable std::mutex sources_mutex_;
  std::vector<std::weak_ptr<FaultSource>> sources_;
};

}  // namespace

std::shared_ptr<Device> open_cuda_device(const EngineOptions& options) {
  return std::make_shared<CudaDevice>(options);
}

}  // namespace flashjit::detail
