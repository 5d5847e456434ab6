#include "flashjit/engine.hpp"

#include <algorithm>
#include <utility>

#include "cache/cache.hpp"
#include "runtime/api/plan_state.hpp"
#include "runtime/arguments/translate_rows.hpp"
#include "runtime/backend/streams.hpp"
#include "runtime/cuda/driver.hpp"
#include "runtime/tuning/choices.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace flashjit {
namespace {

using detail::fail;

std::shared_ptr<detail::Device> open_device(const EngineOptions& options) {
  if (options.cpu_threads < 0) {
    fail("EngineOptions::cpu_threads is {}; expected 0, for all cores, or more",
         options.cpu_threads);
  }
  if (options.device_index < 0) {
    fail("EngineOptions::device_index is {}; expected 0 or more", options.device_index);
  }
  if (options.device == DeviceKind::cuda ||
      (options.device == DeviceKind::automatic && detail::cuda::has_gpu())) {
    return detail::open_cuda_device(options);
  }
  if (options.device_index != 0) {
    fail("EngineOptions::device_index is {}, but the device is the CPU; expected 0",
         options.device_index);
  }
  return detail::open_cpu_device(options);
}

std::size_t largest_workspace(const detail::PlanState& plan) {
  const auto bytes = [&](bool planned, const auto& call) {
    return planned ? plan.executable->workspace_bytes(call) : 0;
  };
  return std::max({bytes(plan.options.forward, plan.translator.largest_forward(plan.shape)),
                   bytes(plan.options.backward, plan.translator.largest_backward(plan.shape)),
                   bytes(plan.options.decode, plan.translator.largest_decode(plan.shape))});
}

void check_copy(std::string_view action, const void* host, std::size_t bytes, std::size_t offset,
                std::size_t size) {
  if (offset > size || bytes > size - offset) {
    fail("{}: {} bytes from offset {} do not lie within the buffer's {}", action, bytes, offset,
         size);
  }
  if (bytes > 0 && host == nullptr) fail("{}: the host address is null", action);
}

}  // namespace

Buffer::Buffer(std::shared_ptr<detail::Device> device, std::size_t bytes)
    : device_(std::move(device)),
      memory_(bytes > 0 ? device_->allocate(bytes) : nullptr),
      bytes_(bytes) {}

void Buffer::upload(const void* host, std::size_t bytes, std::size_t offset) const {
  check_copy("upload", host, bytes, offset, bytes_);
  if (bytes > 0) device_->upload(static_cast<std::byte*>(data()) + offset, host, bytes);
}

void Buffer::download(void* host, std::size_t bytes, std::size_t offset) const {
  check_copy("download", host, bytes, offset, bytes_);
  if (bytes == 0) return;
  device_->download(host, static_cast<std::byte*>(data()) + offset, bytes);
  device_->report_faults();
}

Engine::Engine(const EngineOptions& options) : device_(open_device(options)) {
  detail::log(detail::LogLevel::info, "running on {}", device_->name());
}

Plan detail::plan_untuned(const std::shared_ptr<Device>& device, const Variant& variant,
                          const Shape& shape, const PlanOptions& options) {
  Analysis analysis = analyse_for_plan(variant, options);
  Translator translator(analysis, options, *device);
  const auto state = std::make_shared<PlanState>(
      PlanState{device, std::move(analysis), shape, options, std::move(translator), nullptr});
  state->executable = device->compile(state->analysis, state->shape, state->options);
  state->workspace_bytes = largest_workspace(*state);
  return Internals::make<Plan>(state);
}

Plan Engine::plan(const Variant& variant, const Shape& shape, const PlanOptions& options) const {
  using namespace detail;
  const Shape complete = complete_shape(shape);
  const Request request{variant, options};
  const std::string folder = device_->cache_directory();
  const std::string arch = device_->streams() != nullptr ? device_->streams()->gpu().arch() : "";
  try {
    const Plan plan = plan_untuned(
        device_, variant, complete,
        folder.empty() ? options
                       : tuned_options(tuning_path(folder), device_name(), request, complete));
    record(request, arch);
    return plan;
  } catch (const CompileForbidden& miss) {
    record(request, arch);
    fail<PlatformError>("{}, with this among the manifest's variants: {}", miss.what(),
                        entry_text(request));
  }
}

void Engine::append(const AppendArguments& arguments, Stream stream) const {
  check_faults();
  const detail::SlotAppendCall call = detail::translate(*device_, arguments);
  device_->row_operations()->append(call, stream);
}

void Engine::merge(const MergeArguments& arguments, Stream stream) const {
  detail::merge(*device_, arguments, arguments.parts, stream);
}

void detail::merge(Device& device, const MergeArguments& arguments, std::span<const Partial> parts,
                   Stream stream) {
  device.report_faults();
  const MergeCall call = translate(device, arguments, parts);
  device.row_operations()->merge(call, stream);
}

DeviceKind Engine::device() const { return device_->kind(); }
std::string Engine::device_name() const { return device_->name(); }
CacheStatistics Engine::cache_statistics() const { return device_->cache_statistics(); }

Buffer Engine::allocate(std::size_t bytes) const { return {device_, bytes}; }

void Engine::synchronize(Stream stream) const {
  device_->synchronize(stream);
  check_faults();
}

void Engine::check_faults() const { device_->report_faults(); }

double Engine::time(const std::function<void()>& work, Stream stream) const {
  if (!work) fail("time: the work to be timed is empty");
  const double seconds = device_->time(work, stream);
  check_faults();
  return seconds;
}

}  // namespace flashjit
