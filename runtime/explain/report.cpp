// An Explanation as text and as JSON.
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "flashjit/explanation.hpp"
#include "generator/json.hpp"
#include "support/labelled.hpp"

namespace flashjit {
namespace {

using detail::Json;
using detail::labelled;

std::string listed(std::string_view label, const std::vector<std::string>& lines) {
  return lines.empty() ? "" : labelled(label, fmt::to_string(fmt::join(lines, "\n")));
}

std::string text_of(const TileWork& work) {
  if (work.computed == 0) return "no tile is computed, and none is needed";
  const double share =
      static_cast<double>(work.visible_pairs) / static_cast<double>(work.computed_pairs);
  return fmt::format("{} tiles computed, {} needed; {:.4g}% of the computed pairs are visible",
                     work.computed, work.needed, 100 * share);
}

std::string text_of(const TileExplanation& tiles) {
  std::vector<std::string> lines{
      fmt::format("{} x {}, head 0 of sequence 0: {} empty (.), {} partial (+), {} full (#)",
                  tiles.tile_queries, tiles.tile_keys, tiles.empty, tiles.partial, tiles.full)};
  if (tiles.picture_step > 1) {
    lines.push_back(fmt::format("each character stands for {0} x {0} tiles", tiles.picture_step));
  }
  lines.insert(lines.end(), tiles.picture.begin(), tiles.picture.end());
  return listed("tiles", lines) +
         labelled("work", tiles.work ? text_of(*tiles.work) : "not counted " + tiles.uncounted);
}

std::string text_of(const ReadExplanation& read) {
  std::string text = fmt::format("{}: {}", read.read, read.place);
  for (const auto& [kernel, reason] : read.slow) {
    text += fmt::format("\n  slow in {}, where each score loads it: {}", kernel, reason);
  }
  if (!read.gradient.empty()) text += "\n  gradient: " + read.gradient;
  return labelled("read", text);
}

std::string text_of(const KernelExplanation& kernel) {
  std::string text = fmt::format("{}: {} threads, {} bytes of shared memory", kernel.name,
                                 kernel.threads, kernel.shared_bytes);
  text += kernel.not_compiled.empty() ? fmt::format(", {} registers, {} bytes spilled",
                                                    kernel.registers, kernel.spill_bytes)
                                      : "\nregisters unknown: " + kernel.not_compiled;
  for (const auto& [name, value] : kernel.config) text += fmt::format("\n  {}={}", name, value);
  return labelled("kernel", text);
}

Json or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json json_of(const TileExplanation& tiles) {
  const auto count = [&](std::int64_t TileWork::* member) {
    return tiles.work ? Json((*tiles.work).*member) : Json();
  };
  return {{"tile_queries", tiles.tile_queries},
          {"tile_keys", tiles.tile_keys},
          {"has_table", tiles.has_table},
          {"empty", tiles.empty},
          {"partial", tiles.partial},
          {"full", tiles.full},
          {"computed", count(&TileWork::computed)},
          {"needed", count(&TileWork::needed)},
          {"computed_pairs", count(&TileWork::computed_pairs)},
          {"visible_pairs", count(&TileWork::visible_pairs)},
          {"uncounted", tiles.work ? Json() : Json(tiles.uncounted)},
          {"unbound", tiles.unbound},
          {"picture_step", tiles.picture_step},
          {"picture", tiles.picture}};
}

Json json_of(const ReadExplanation& read) {
  return {{"read", read.read},
          {"place", read.place},
          {"slow", read.slow},
          {"gradient", or_null(read.gradient)}};
}

Json json_of(const KernelExplanation& kernel) {
  Json json{{"name", kernel.name},
            {"config", kernel.config},
            {"threads", kernel.threads},
            {"shared_bytes", kernel.shared_bytes}};
  if (kernel.not_compiled.empty()) {
    json["registers"] = kernel.registers;
    json["spill_bytes"] = kernel.spill_bytes;
  } else {
    json["not_compiled"] = kernel.not_compiled;
  }
  return json;
}

}  // namespace

std::string Explanation::str() const {
  std::string text = labelled("mask", variant.mask().str()) +
                     labelled("score", variant.score().str()) + labelled("derivative", derivative);
  for (const ReadExplanation& read : reads) text += text_of(read);
  text += listed("band", mask.band);
  if (mask.residual != "true") {
    text += labelled("per tile", mask.residual);
    text += labelled("decided by", tiles.has_table ? "a table of the mask, exactly" : "bounds");
  }
  text += listed("summaries", mask.summaries) + text_of(tiles);
  if (!finite_scores.empty()) {
    text += listed("also skips", {"tiles with no pair where " + finite_scores,
                                  "if the call repays finding them; the above is the mask alone"});
  }
  for (const KernelExplanation& kernel : kernels) text += text_of(kernel);
  return text;
}

std::string Explanation::to_json() const {
  Json json{{"derivative", derivative},    {"band", mask.band},       {"residual", mask.residual},
            {"summaries", mask.summaries}, {"tiles", json_of(tiles)}, {"kernels", Json::array()}};
  for (const KernelExplanation& kernel : kernels) json["kernels"].push_back(json_of(kernel));
  json["reads"] = Json::array();
  for (const ReadExplanation& read : reads) json["reads"].push_back(json_of(read));
  json["finite_scores"] = or_null(finite_scores);
  return json.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace flashjit
