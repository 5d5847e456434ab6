#include "runtime/cuda/attention/inverter.hpp"

#include "runtime/cuda/attention/layout.hpp"

namespace flashjit::detail {
namespace {

struct Sizes {
  explicit Sizes(const fj::Problem& problem)
      : q_slots(count_slots(problem.q, problem.lists.q_block, problem.batch)),
        kv_slots(count_slots(problem.kv, problem.lists.kv_block, problem.batch)),
        planes(std::size_t{1} * problem.lists.entries * problem.lists.groups),
        entries(std::size_t{1} * q_slots * (problem.lists.cut.width + problem.lists.full.width)) {}

  [[nodiscard]] std::size_t spans_bytes() const {
    return aligned(planes * kv_slots * sizeof(fj::Interval));
  }

  int q_slots, kv_slots;
  std::size_t planes, entries;
};

}  // namespace

ListInverter::ListInverter(std::shared_ptr<Gpu> gpu, const Module* module) : gpu_(std::move(gpu)) {
  constexpr int kSharedBytes =
      fj::kInvertingThreads / fj::kKeyBlocksTogether * (fj::kKeyBlocksTogether + 1) * sizeof(int);
  if (module != nullptr)
    kernel_ = module->kernel("invert_lists", fj::kInvertingThreads, kSharedBytes);
}

std::size_t ListInverter::workspace_bytes(const fj::Problem& problem) const {
  if (!kernel_) return 0;
  const Sizes s(problem);
  return s.spans_bytes() + s.planes * s.entries * sizeof(int);
}

bool ListInverter::run(fj::Walk& walk, char* workspace, Stream stream) const {
  if (!kernel_ || !walk.problem.has(walk.problem.kv) || walk.problem.batch == 0) return false;
  const Sizes s(walk.problem);
  walk.inverse = {reinterpret_cast<fj::Interval*>(workspace),
                  reinterpret_cast<int*>(workspace + s.spans_bytes()),
                  s.q_slots,
                  s.kv_slots,
                  checked_count(static_cast<double>(s.entries), "entries in the lists of one head"),
                  1};
  const int parts = (s.kv_slots + fj::kKeyBlocksTogether - 1) / fj::kKeyBlocksTogether;
  gpu_->start(*kernel_, checked_count(static_cast<double>(s.planes) * parts, "blocks of keys"),
              stream, &walk);
  return true;
}

}  // namespace flashjit::detail
