#include "device/report.hpp"

#include <execinfo.h>
#include <fmt/core.h>

#include <algorithm>
#include <string_view>

#include "device/memory.hpp"
#include "mock/process.hpp"

namespace fj::harness {
namespace {

// The kernel's own lines among the frames, inlined calls included. Empty without addr2line.
std::string source_lines(const Launch& launch, const Trace& trace) {
  std::vector<std::string> command = {"addr2line", "--inlines", "-e", launch.file};
  const std::size_t fixed = command.size();
  for (void* frame : trace) {
    const auto address = reinterpret_cast<Address>(frame);
    if (contains(launch.image, address, 1)) {
      command.push_back(fmt::format("{:#x}", address - launch.image.begin - 1));
    }
  }
  if (command.size() == fixed) return "";
  const Outcome outcome = run_process(command);
  std::string lines;
  for (std::string_view rest = outcome.output; outcome.succeeded && !rest.empty();) {
    std::string_view line = rest.substr(0, rest.find('\n'));
    rest.remove_prefix(std::min(rest.size(), line.size() + 1));
    line = line.substr(0, line.find(" (discriminator"));
    line.remove_prefix(std::min(line.find_first_not_of("./"), line.size()));
    if (line.starts_with("ptx/") || line.starts_with("harness/") || line.starts_with('?')) continue;
    lines += fmt::format("{}{}", lines.empty() ? "\n      at " : " < ", line);
  }
  return lines;
}

std::string describe_wait(const Thread& thread) {
  if (thread.finished) return "ended";
  const Wait& wait = thread.wait;
  const Block& block = thread.block();
  switch (wait.kind) {
    case Wait::Kind::warp:
      return fmt::format("waiting in {} for the warp's other lanes", thread.warp->operation);
    case Wait::Kind::barrier: {
      const NamedBarrier& barrier = block.barriers.at(wait.object);
      if (wait.object == 0) return "waiting in sync_block";
      return fmt::format("waiting at named barrier {}, which has {} of {} threads", wait.object,
                         barrier.arrived, barrier.expected);
    }
    case Wait::Kind::mbarrier: {
      const Mbarrier& barrier = block.mbarriers.at(wait.object);
      return fmt::format(
          "waiting with parity {} for the mbarrier at shared offset {}, whose phase {} lacks {} of "
          "{} arrivals and {} bytes",
          wait.parity, shared_offset(wait.object), barrier.phase, barrier.missing_arrivals,
          barrier.arrivals, barrier.missing_bytes);
    }
    case Wait::Kind::registers: return "waiting in grow_registers for others to give some up";
    case Wait::Kind::product: return "waiting in wgmma_wait for the warpgroup's other warps";
    case Wait::Kind::poll: return "polling global memory";
  }
  return "";
}

// Such as "warps 4-7", "warp 0 lane 0" or "warp 0 lanes 1-31".
std::string describe_threads(int first, int last) {
  const auto span = [](const char* noun, int from, int to) {
    return from == to ? fmt::format("{} {}", noun, from) : fmt::format("{}s {}-{}", noun, from, to);
  };
  const std::string warps = span("warp", first / kWarpSize, last / kWarpSize);
  if (first % kWarpSize == 0 && last % kWarpSize == kWarpSize - 1) return warps;
  return warps + " " + span("lane", first % kWarpSize, last % kWarpSize);
}

// The end of the run of threads that do the same as `first`: part of a warp, or whole warps.
int end_of_run(const Block& block, int first) {
  const std::string what = describe_wait(block.threads[first]);
  int end = first + 1;
  while (end < std::ssize(block.threads) && describe_wait(block.threads[end]) == what) ++end;
  const int next_warp = (first / kWarpSize + 1) * kWarpSize;
  if (end <= next_warp) return end;
  return first % kWarpSize == 0 ? end / kWarpSize * kWarpSize : next_warp;
}

}  // namespace

Trace capture_trace() {
  Trace trace(64);
  trace.resize(backtrace(trace.data(), static_cast<int>(trace.size())));
  return trace;
}

std::string describe_fault(const Launch& launch, const Thread& thread, const char* what,
                           const Trace& trace) {
  return fmt::format("fault in kernel {} (seed {}): block {}, thread {} {}{}", launch.kernel,
                     launch.seed, thread.block().index, thread.index, what,
                     source_lines(launch, trace));
}

std::string describe_deadlock(const Launch& launch, std::span<Block> blocks,
                              Trace (*trace_of)(Thread&)) {
  std::string text = fmt::format("deadlock in kernel {} (seed {})", launch.kernel, launch.seed);
  for (Block& block : blocks) {
    if (block.live_threads == 0) continue;
    text += fmt::format("\n  block {}", block.index);
    for (int first = 0, end = 0; first < launch.threads; first = end) {
      end = end_of_run(block, first);
      Thread& thread = block.threads[first];
      text += fmt::format("\n    {}: {}", describe_threads(first, end - 1), describe_wait(thread));
      if (!thread.finished) text += source_lines(launch, trace_of(thread));
    }
  }
  return text;
}

}  // namespace fj::harness
