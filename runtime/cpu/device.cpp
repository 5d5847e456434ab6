#include "runtime/backend/device.hpp"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <utility>

#include "runtime/arguments/check_cache.hpp"
#include "runtime/cpu/program.hpp"
#include "support/fail.hpp"
#include "support/stopwatch.hpp"

namespace flashjit::detail {
namespace cpu {
namespace {

class CpuExecutable final : public Executable {
 public:
  CpuExecutable(Analysis analysis, Program program)
      : analysis_(std::move(analysis)), program_(std::move(program)) {}

  [[nodiscard]] std::size_t workspace_bytes(const ForwardCall& call) const override {
    return cpu::workspace_bytes(program_, call);
  }
  [[nodiscard]] std::size_t workspace_bytes(const BackwardCall& call) const override {
    return cpu::workspace_bytes(program_, call);
  }
  [[nodiscard]] std::size_t workspace_bytes(const DecodeCall& call) const override {
    return cpu::workspace_bytes(program_, call);
  }
  void run(const ForwardCall& call, void* workspace, Stream /*stream*/) const override {
    check_sequences(call.problem);
    cpu::run(program_, call, workspace);
  }
  void run(const BackwardCall& call, void* workspace, Stream /*stream*/) const override {
    check_sequences(call.problem);
    cpu::run(program_, call, workspace);
  }
  void run(const DecodeCall& call, void* workspace, Stream /*stream*/) const override {
    check_requests(analysis_, call);
    cpu::run(program_, call, workspace);
  }

 private:
  Analysis analysis_;
  Program program_;
};

int choose_lanes(const PlanOptions& options) {
  for (const auto& [name, value] : options.config) {
    if (name != "lanes")
      fail("config '{}' means nothing on the CPU, whose only setting is 'lanes'", name);
    if (value != 4 && value != 8 && value != 16)
      fail("config 'lanes' is {}; it must be 4, 8 or 16", value);
  }
  return options.config.empty() ? host_lanes() : options.config.at("lanes");
}

Skipping choose_skipping(const Analysis& analysis) {
  if (!analysis.has_residual()) return Skipping::band;
  const auto dense = [](const Summary& summary) { return along_both(summary.axis); };
  return std::ranges::any_of(analysis.tiles.summaries, dense) ? Skipping::dense
                                                              : Skipping::summaries;
}

class CpuDevice final : public Device {
 public:
  explicit CpuDevice(int threads) : pool_(std::make_shared<ThreadPool>(threads)) {}

  [[nodiscard]] DeviceKind kind() const override { return DeviceKind::cpu; }
  [[nodiscard]] std::string name() const override {
    return fmt::format("CPU, {} thread{}", pool_->threads(), pool_->threads() == 1 ? "" : "s");
  }
  [[nodiscard]] CacheStatistics cache_statistics() const override {
    return {.compiled = counts_.compiled, .from_memory = counts_.reused};
  }
  [[nodiscard]] std::size_t row_alignment() const override { return 1; }

  std::shared_ptr<const Executable> compile(const Analysis& analysis, const Shape& /*shape*/,
                                            const PlanOptions& options) override {
    if (options.sm_margin != 0) {
      fail("sm_margin is {}; on the CPU it must be 0, and cpu_threads leaves cores free",
           options.sm_margin);
    }
    if (options.kernels != Kernels::automatic) {
      fail("kernels is 'portable', which names GPU kernels; on the CPU it must be 'automatic'");
    }
    const int lanes = choose_lanes(options);
    const TileKernels tile = tile_kernels(lanes, counts_);
    std::vector<int> reads;
    if (analysis.derivative) {
      for (const LoadDerivative& read : analysis.derivative->by_loads) reads.push_back(read.input);
    }
    return std::make_shared<CpuExecutable>(
        analysis, Program{
                      .head_dim = analysis.variant.head_dim(),
                      .value_head_dim = analysis.variant.value_head_dim(),
                      .lanes = lanes,
                      .tile = tile,
                      .variant = variant_kernels(analysis, lanes, counts_),
                      .access = RowAccess(tile),
                      .classifier = TileClassifier(analysis),
                      .skipping = choose_skipping(analysis),
                      .mask_reads_head = depends_on(analysis.variant.mask(), Variable::head),
                      .gradient_inputs = analysis.gradient_inputs,
                      .differentiated_reads = std::move(reads),
                      .backward_form = options.backward_form,
                      .deterministic = options.deterministic,
                      .pool = pool_,
                  });
  }

  std::shared_ptr<const RowOperations> row_operations() override {
    return make_row_operations(tile_kernels(host_lanes(), counts_), pool_);
  }

  std::shared_ptr<void> allocate(std::size_t bytes) override {
    constexpr std::size_t kAlignment = 256;
    void* memory = nullptr;
    if (posix_memalign(&memory, kAlignment, std::max<std::size_t>(bytes, 1)) != 0) {
      fail<PlatformError>("out of memory: cannot allocate {} bytes on the CPU", bytes);
    }
    return {memory, std::free};
  }
  void upload(void* target, const void* host, std::size_t bytes) override {
    if (bytes > 0) std::memmove(target, host, bytes);
  }
  void download(void* host, const void* source, std::size_t bytes) override {
    upload(host, source, bytes);
  }
  /// Every call has finished by the time it returns.
  void synchronize(Stream /*stream*/) override {}

  double time(const std::function<void()>& work, Stream /*stream*/) override {
    const Stopwatch watch;
    work();
    return watch.seconds();
  }

 private:
  std::shared_ptr<ThreadPool> pool_;
  CompileCounts counts_;
};

}  // namespace
}  // namespace cpu

std::shared_ptr<Device> open_cpu_device(const EngineOptions& options) {
  return std::make_shared<cpu::CpuDevice>(options.cpu_threads);
}

}  // namespace flashjit::detail
