#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <nlohmann/json_fwd.hpp>

#include "problem.hpp"
#include "runner.hpp"

/// What several commands say in the same way, as text and as JSON.
namespace flashjit::cli {

using Json = nlohmann::ordered_json;

/// The time of one pass, and its rate of work if the visible pairs are known.
struct Speed {
  double seconds = 0;
  std::optional<double> tflops{};
  std::optional<double> terabytes_per_second{};  ///< of the cache, in decoding
};
/// Forward counts 2 (head size + value size) for each pair, and backward 2.5 times that.
Speed speed_of(const Variant& variant, bool backward, double seconds, std::optional<Work> work);
/// `forward`, or `decode` in its place.
const char* first_pass(const Problem& problem);

std::string duration_text(double seconds);
std::string bytes_text(std::int64_t count);
std::string text_of(const Speed& speed);
std::string text_of(const TimedPlan& timed);

Json json_of(const Problem& problem);
/// The visible pairs, or null.
Json json_of(const std::optional<Work>& work);
Json json_of(const Speed& speed);
Json json_of(const TimedPlan& timed);

/// A line of a text report. Further lines of `text` are indented to match.
void print_line(std::string_view label, std::string_view text);
/// The problem's sizes and expressions.
void print_problem(const Problem& problem);
/// Prints `report` with the version of its format.
void print_json(const Json& report);
/// Says on standard error which tensors of the input file play no part.
void note_unused(const Problem& problem);

}  // namespace flashjit::cli
