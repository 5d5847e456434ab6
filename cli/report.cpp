#include "report.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "support/labelled.hpp"

namespace flashjit::cli {

Speed speed_of(const Variant& variant, bool backward, double seconds, std::optional<Work> work) {
  if (!work || seconds <= 0) return {seconds};
  const double for_each_pair = (backward ? 5 : 2) * (variant.head_dim() + variant.value_head_dim());
  Speed speed{seconds, work->pairs * for_each_pair / seconds / 1e12};
  if (work->cache_bytes > 0) speed.terabytes_per_second = work->cache_bytes / seconds / 1e12;
  return speed;
}

const char* first_pass(const Problem& problem) {
  return problem.options.decode ? "decode" : "forward";
}

std::string duration_text(double seconds) {
  if (seconds >= 0.9995) return fmt::format("{:.2f} s", seconds);
  if (seconds >= 0.9995e-3) return fmt::format("{:.3g} ms", seconds * 1e3);
  return fmt::format("{:.3g} us", seconds * 1e6);
}

std::string bytes_text(std::int64_t count) {
  if (count < 1024) return fmt::format("{} B", count);
  auto bytes = static_cast<double>(count);
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    bytes /= 1024;
    if (bytes < 1024) return fmt::format("{:.1f} {}", bytes, unit);
  }
  return fmt::format("{:.1f} TiB", bytes / 1024);
}

std::string text_of(const Speed& speed) {
  std::string time = duration_text(speed.seconds);
  if (const std::optional<double> rate = speed.terabytes_per_second) {
    time += *rate < 0.1 ? fmt::format(", {:.3g} GB/s", *rate * 1e3)
                        : fmt::format(", {:.3g} TB/s", *rate);
  }
  if (!speed.tflops) return time + " (the visible pairs could not be counted)";
  if (*speed.tflops < 1) return fmt::format("{}, {:.1f} GFLOP/s", time, *speed.tflops * 1e3);
  return fmt::format("{}, {:.1f} TFLOP/s", time, *speed.tflops);
}

std::string text_of(const TimedPlan& timed) {
  const CacheStatistics& kernels = timed.kernels;
  return fmt::format("{}; kernels: {} compiled, {} from the cache", duration_text(timed.seconds),
                     kernels.compiled, kernels.from_disk + kernels.from_memory);
}

Json json_of(const Problem& problem) {
  const Shape& shape = problem.shape;
  return {{"variant", Json::parse(problem.variant.to_json())},
          {"shape",
           {{"batch", shape.batch},
            {"heads", shape.heads},
            {"kv_heads", shape.kv_heads},
            {"seq_q", shape.seq_q},
            {"seq_k", shape.seq_k}}}};
}

Json json_of(const std::optional<Work>& work) {
  return work ? Json(static_cast<std::int64_t>(work->pairs)) : Json();
}

Json json_of(const Speed& speed) {
  Json json{{"seconds", speed.seconds}, {"tflops", speed.tflops ? Json(*speed.tflops) : Json()}};
  if (speed.terabytes_per_second) json["terabytes_per_second"] = *speed.terabytes_per_second;
  return json;
}

Json json_of(const TimedPlan& timed) {
  return {{"seconds", timed.seconds},
          {"compiled", timed.kernels.compiled},
          {"from_disk", timed.kernels.from_disk},
          {"from_memory", timed.kernels.from_memory}};
}

void print_line(std::string_view label, std::string_view text) {
  fmt::print("{}", detail::labelled(label, text));
}

void print_problem(const Problem& problem) {
  print_line("problem", problem.summary());
  print_line("mask", problem.variant.mask().str());
  print_line("score", problem.variant.score().str());
}

void print_json(const Json& report) {
  Json versioned{{"version", 1}};
  versioned.update(report);
  fmt::print("{}\n", versioned.dump(2, ' ', false, Json::error_handler_t::replace));
}

void note_unused(const Problem& problem) {
  if (problem.unused.empty()) return;
  fmt::print(stderr, "flashjit: note: nothing uses these tensors of --input: {}\n",
             fmt::join(problem.unused, ", "));
}

}  // namespace flashjit::cli
