#include "flashjit/explain.hpp"

#include <algorithm>
#include <array>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "command.hpp"
#include "flashjit/check.hpp"
#include "flashjit/platform.hpp"
#include "report.hpp"

namespace flashjit::cli {
namespace {

using Strings = std::vector<std::string>;

constexpr std::int64_t kMaxTiles = 1 << 22;
constexpr std::int64_t kPictureSize = 64;

std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

int chosen(const std::vector<KernelSource>& units, const std::string& name) {
  for (const KernelSource& unit : units) {
    if (unit.config.contains(name)) return unit.config.at(name);
  }
  return 128;
}

std::int64_t first_length(const Problem& problem, const std::string& boundaries,
                          std::int64_t rows) {
  if (!problem.operands.contains(boundaries)) return rows;
  const std::vector<double> starts = check::read(problem.operands.at(boundaries).view());
  return starts.size() < 2 ? 0 : static_cast<std::int64_t>(starts[1] - starts[0]);
}

/// Those that the first sequence or request attends to.
std::int64_t first_keys(const Problem& problem) {
  const Tensors& operands = problem.operands;
  const auto first = [&](const std::string& name, std::int64_t otherwise) {
    if (!operands.contains(name) || operands.at(name).data.empty()) return otherwise;
    return static_cast<std::int64_t>(check::read(operands.at(name).view()).front());
  };
  std::int64_t keys =
      first("cache_lengths", first_length(problem, "cu_seqlens_k", problem.shape.seq_k));
  if (operands.contains("k_new") && operands.at("k_new").shape.size() > 2) {
    const std::int64_t rows =
        operands.at("k_new").shape[problem.variant.layout() == Layout::bhsd ? 2 : 1];
    keys += first_length(problem, "cu_seqlens_new", first_length(problem, "cu_seqlens_q", rows));
  }
  return std::max<std::int64_t>(std::min(keys, problem.shape.seq_k) - first("left_padding", 0), 0);
}

/// Head 0 of the first sequence in the first kernel's tiles, or in larger ones if it is huge.
TileQuery tile_query(const Problem& problem, const std::vector<KernelSource>& units) {
  const std::string pass = first_pass(problem);
  TileQuery query{.seq_q = first_length(problem, "cu_seqlens_q", problem.shape.seq_q),
                  .seq_k = first_keys(problem),
                  .tile_q = chosen(units, pass + ".tile_queries"),
                  .tile_k = chosen(units, pass + ".tile_keys"),
                  .inputs = bindings_of(views_of(problem.inputs)),
                  .scalars = problem.scalars};
  while (ceil_div(query.seq_q, query.tile_q) * ceil_div(query.seq_k, query.tile_k) > kMaxTiles) {
    query.tile_q *= 2;
    query.tile_k *= 2;
  }
  return query;
}

/// One character for each square of `step` by `step` tiles.
Strings picture(const TileGrid& grid, std::int64_t step) {
  constexpr std::array kMarks{'.', '+', '#'};  // in the order of Verdict
  Strings lines(ceil_div(grid.rows, step), std::string(ceil_div(grid.columns, step), ' '));
  for (std::int64_t row = 0; row < grid.rows; ++row) {
    for (std::int64_t column = 0; column < grid.columns; ++column) {
      const char mark = kMarks.at(static_cast<std::size_t>(grid.at(row, column)));
      char& cell = lines[row / step][column / step];
      cell = cell == ' ' || cell == mark ? mark : '+';
    }
  }
  return lines;
}

Json describe_tiles(const Problem& problem, const std::vector<KernelSource>& units) {
  const TileQuery query = tile_query(problem, units);
  const TileGrid grid = classify_tiles(problem.variant, query);
  const std::int64_t step =
      ceil_div(std::max<std::int64_t>({grid.rows, grid.columns, 1}), kPictureSize);
  return {{"tile_queries", query.tile_q},
          {"tile_keys", query.tile_k},
          {"empty", std::ranges::count(grid.verdicts, Verdict::empty)},
          {"partial", std::ranges::count(grid.verdicts, Verdict::partial)},
          {"full", std::ranges::count(grid.verdicts, Verdict::full)},
          {"unbound", grid.unbound},
          {"picture_step", step},
          {"picture", picture(grid, step)}};
}

Json describe_kernel(const KernelSource& unit, const std::string& arch) {
  Json kernel{{"name", unit.name},
              {"config", unit.config},
              {"threads", unit.threads},
              {"shared_bytes", unit.shared_bytes}};
  try {
    const CompiledKernel compiled = compile(unit, arch);
    kernel["registers"] = compiled.registers;
    kernel["spill_bytes"] = compiled.spill_bytes;
  } catch (const PlatformError& error) {
    kernel["not_compiled"] = error.what();
  }
  return kernel;
}

std::string derivative_of(const Variant& variant) {
  try {
    return explain_derivative(variant);
  } catch (const InvalidArgument& error) {
    return fmt::format("none: {}", error.what());
  }
}

void print_list(std::string_view label, const Json& list) {
  if (!list.empty()) print_line(label, fmt::to_string(fmt::join(list.get<Strings>(), "\n")));
}

void print_tiles(const Json& tiles) {
  const auto count = [&](const char* key) { return tiles[key].get<std::int64_t>(); };
  print_line("tiles",
             fmt::format("{} x {}, head 0 of sequence 0: {} empty (.), {} partial (+), {} full (#)",
                         count("tile_queries"), count("tile_keys"), count("empty"),
                         count("partial"), count("full")));
  if (!tiles["unbound"].empty()) {
    print_line("", fmt::format("without values for {}; a real call may skip more",
                               fmt::join(tiles["unbound"].get<Strings>(), ", ")));
  }
  if (count("picture_step") > 1) {
    print_line("", fmt::format("each character stands for {0} x {0} tiles", count("picture_step")));
  }
  print_list("", tiles["picture"]);
}

void print_kernel(const Json& kernel) {
  std::string text =
      fmt::format("{}: {} threads, {} bytes of shared memory", kernel["name"].get<std::string>(),
                  kernel["threads"].dump(), kernel["shared_bytes"].dump());
  if (kernel.contains("registers")) {
    text += fmt::format(", {} registers, {} bytes spilled", kernel["registers"].dump(),
                        kernel["spill_bytes"].dump());
  } else {
    text += "\nregisters unknown: " + kernel["not_compiled"].get<std::string>();
  }
  for (const auto& item : kernel["config"].items()) {
    text += fmt::format("\n  {}={}", item.key(), item.value().dump());
  }
  print_line("kernel", text);
}

void print_text(const Problem& problem, const Json& report) {
  print_problem(problem);
  print_line("derivative", report["derivative"].get<std::string>());
  print_list("band", report["band"]);
  if (report["residual"] != "true") print_line("per tile", report["residual"].get<std::string>());
  print_list("summaries", report["summaries"]);
  print_tiles(report["tiles"]);
  for (const Json& kernel : report["kernels"]) print_kernel(kernel);
}

class Explain final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--backward", problem_.backward, "Also show the backward kernels");
    flags.add("--decode", problem_.decode, "Show the kernels that decode instead");
    flags.add("--arch", "ARCH", arch_, "Default: sm_90a");
    problem_.declare(flags);
  }

  int run() override {
    const Problem problem(problem_);
    note_unused(problem);
    const std::string arch = arch_.value_or("sm_90a");
    const std::vector<KernelSource> units =
        emit(problem.variant, problem.shape, problem.options, arch);

    const MaskExplanation mask = explain_mask(problem.variant);
    Json report = json_of(problem);
    report["derivative"] = derivative_of(problem.variant);
    report["band"] = mask.band;
    report["residual"] = mask.residual;
    report["summaries"] = mask.summaries;
    report["tiles"] = describe_tiles(problem, units);
    report["kernels"] = Json::array();
    for (const KernelSource& unit : units) report["kernels"].push_back(describe_kernel(unit, arch));
    if (json_) {
      print_json(report);
    } else {
      print_text(problem, report);
    }
    return kSuccess;
  }

 private:
  ProblemFlags problem_;
  std::optional<std::string> arch_;
};

}  // namespace

std::unique_ptr<Command> make_explain() { return std::make_unique<Explain>(); }

}  // namespace flashjit::cli
