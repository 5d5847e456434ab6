#include "workload.hpp"

#include <algorithm>

#include <fmt/core.h>

#include "flashjit/check.hpp"

namespace bench {
namespace {

/// Drawing gigabytes on the host would take longer than the benchmark, so one block repeats.
void fill(const flashjit::Buffer& buffer, flashjit::DType dtype, std::uint64_t seed) {
  constexpr std::size_t kBlockElements = 2'000'003;  // no multiple of a row
  std::vector<std::byte> block(std::min(kBlockElements * size_of(dtype), buffer.bytes()));
  const auto elements = static_cast<std::int64_t>(block.size() / size_of(dtype));
  flashjit::check::fill_normal({block.data(), dtype, {elements}}, seed);
  for (std::size_t done = 0; done < buffer.bytes(); done += block.size()) {
    buffer.upload(block.data(), std::min(block.size(), buffer.bytes() - done), done);
  }
}

}  // namespace

Workload::Workload(const flashjit::Engine& engine, const flashjit::Variant& variant,
                   const flashjit::Shape& shape) {
  const bool packed = variant.layout() == flashjit::Layout::thd;
  const auto tensor_of = [&](flashjit::DType dtype, const std::vector<std::int64_t>& extents) {
    flashjit::Tensor tensor(nullptr, dtype, std::span(extents).subspan(packed ? 1 : 0));
    buffers_.push_back(engine.allocate(tensor.num_elements() * size_of(dtype)));
    tensor.data = buffers_.back().data();
    return tensor;
  };
  const auto vectors = [&](std::int64_t tokens, std::int64_t heads, bool random) {
    const flashjit::Tensor tensor =
        tensor_of(variant.dtype(), {shape.batch, tokens, heads, variant.head_dim()});
    if (random) fill(buffers_.back(), tensor.dtype, buffers_.size());
    return tensor;
  };
  backward.q = forward.q = vectors(shape.seq_q, shape.heads, true);
  backward.k = forward.k = vectors(shape.seq_k, shape.kv_heads, true);
  backward.v = forward.v = vectors(shape.seq_k, shape.kv_heads, true);
  backward.out = forward.out = vectors(shape.seq_q, shape.heads, false);
  backward.dout = vectors(shape.seq_q, shape.heads, true);
  backward.dq = vectors(shape.seq_q, shape.heads, false);
  backward.dk = vectors(shape.seq_k, shape.kv_heads, false);
  backward.dv = vectors(shape.seq_k, shape.kv_heads, false);
  backward.lse = forward.lse = tensor_of(flashjit::fp32, {shape.batch, shape.heads, shape.seq_q});
}

void Workload::pack(const flashjit::Engine& engine, const Documents& documents) {
  boundaries_ = engine.allocate(documents.boundaries.size() * sizeof(int));
  boundaries_.upload(documents.boundaries.data(), boundaries_.bytes());
  flashjit::Tensor tensor = documents.tensor();
  tensor.data = boundaries_.data();
  backward.cu_seqlens_q = backward.cu_seqlens_k = forward.cu_seqlens_q = forward.cu_seqlens_k =
      tensor;
}

std::size_t Workload::bytes() const {
  std::size_t bytes = 0;
  for (const flashjit::Buffer& buffer : buffers_) bytes += buffer.bytes();
  return bytes;
}

Totals::Totals(std::span<const fd::StepRecord> steps) {
  for (const fd::StepRecord& step : steps) {
    kernel_seconds += step.compute_seconds;
    wait_seconds += step.wait_seconds;
    bytes_sent += step.bytes_sent;
  }
}

const char* name_of(fd::Pass pass) { return pass == fd::Pass::forward ? "forward" : "backward"; }

void print_heading(const flashjit::Engine& engine, const flashjit::Shape& shape) {
  fmt::print("\n{}: length {}, {}/{} heads\n", engine.device_name(), shape.seq_q, shape.heads,
             shape.kv_heads);
}

}  // namespace bench
