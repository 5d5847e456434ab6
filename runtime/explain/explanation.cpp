#include "flashjit/explanation.hpp"

#include <future>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "flashjit/platform.hpp"
#include "generator/analysis/hidden_scores.hpp"
#include "generator/emit/kernel.hpp"
#include "generator/expr/syntax.hpp"
#include "generator/request.hpp"
#include "runtime/cuda/attention/mask_layout.hpp"
#include "runtime/explain/census.hpp"
#include "runtime/explain/first_sequence.hpp"
#include "runtime/explain/reads.hpp"
#include "support/fail.hpp"

namespace flashjit {
namespace detail {
namespace {

constexpr std::int64_t kMaxTiles = 1 << 22;

/// By the runtime's own rules.
bool makes_table(const Analysis& analysis, const Shape& shape, const ExplainedCall& call) {
  if (!analysis.has_residual() || analysis.gathers_keys()) return false;
  static int unread = 0;
  const int* const boundaries = analysis.variant.layout() == Layout::thd ? &unread : nullptr;
  const auto side = [&](std::int64_t rows) {
    return fj::Side{boundaries, static_cast<int>(rows), 0, static_cast<int>(rows)};
  };
  fj::Problem problem{};
  problem.q = side(shape.seq_q);
  problem.kv = side(shape.seq_k);
  problem.batch = static_cast<int>(shape.batch);
  problem.heads = static_cast<int>(shape.heads);
  problem.kv_heads = static_cast<int>(shape.kv_heads);
  const auto [q_block, kv_block] = analysis.variant.block_size();
  if (q_block != 0) problem.lists = {q_block, kv_block, 1, 1, {}, {}};
  Bindings bindings{};  // for planes of the greatest number
  for (fj::InputView& input : bindings.inputs) std::ranges::fill(input.strides, 1);
  const MaskLayout layout(analysis);
  return layout.has_table(problem, bindings,
                          call.prepared_mask ? layout.table_bytes(problem, bindings)
                                             : layout.workspace_bytes(problem, bindings, {}));
}

TileExplanation explain_tiles(const Analysis& planned, const Shape& shape,
                              const KernelConfig& kernel, const ExplainedCall& call) {
  const Variant& variant = planned.variant;
  const bool decodes = kernel.kind == KernelKind::decode;
  if (!decodes && call.cached_keys) fail("cached_keys is set; expected it only in decoding");
  if (decodes && call.prepared_mask) fail("decoding takes no prepared mask");
  Analysis analysis = analyse_mask(variant);
  if (kernel.packs_heads()) analysis.tiles = analyse_tiles_without_summaries(analysis);
  const fj::Problem problem = first_problem(variant, shape, call);
  const Sequence sequence = sequence_of(problem);
  const bool gathers = planned.gathers_keys();
  const TileQuery query{.seq_q = sequence.q_len,
                        .seq_k = sequence.kv_len,
                        .tile_q = gathers ? 1 : kernel.tile_queries,
                        .tile_k = gathers ? kernel.block_size.kv : kernel.tile_keys,
                        .inputs = call.inputs,
                        .scalars = call.scalars};
  Tiling tiling{analysis,
                problem,
                sequence,
                query,
                MaskBindings(variant, analysis, query),
                !decodes && makes_table(planned, shape, call),
                kernel.short_first_tile};

  std::string uncounted;
  if (decodes) uncounted = "in decoding, where tiles follow the cache's pages or a window's edge";
  if (gathers) uncounted = "where each query gathers its own keys; a tile here is a listed block";
  const bool is_listed = problem.lists.q_block != 0;
  while (!is_listed && tiling.rows() * tiling.columns() > kMaxTiles) {
    tiling.query.tile_q *= 2;
    tiling.query.tile_k *= 2;
    uncounted = fmt::format("for over {} tiles; the kernel's own are smaller", kMaxTiles);
  }
  std::vector<std::string> unbound = tiling.bound.unbound;
  if (planned.has_lists() && !is_listed) unbound.emplace_back("indices");
  if (!unbound.empty()) {
    uncounted =
        fmt::format("without values for {}; a real call may skip more", fmt::join(unbound, ", "));
  }
  TileExplanation tiles = take_census(tiling, uncounted);
  tiles.unbound = std::move(unbound);
  return tiles;
}

KernelExplanation explain_kernel(const KernelSource& unit, const std::string& arch) {
  KernelExplanation kernel{unit.name, unit.config, unit.threads, unit.shared_bytes};
  try {
    const CompiledKernel compiled = compile(unit, arch);
    kernel.registers = compiled.registers;
    kernel.spill_bytes = compiled.spill_bytes;
  } catch (const PlatformError& error) {
    kernel.not_compiled = error.what();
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

}  // namespace
}  // namespace detail

Explanation explain(const Variant& variant, const Shape& shape, const PlanOptions& options,
                    const ExplainedCall& call) {
  const Shape complete = detail::complete_shape(shape);
  const detail::Analysis analysis = detail::analyse_for_plan(variant, options);
  const std::vector<detail::KernelConfig> configs =
      detail::configure(analysis, complete, options, detail::find_architecture(call.arch));
  Explanation explanation{variant,
                          explain_mask(variant),
                          detail::derivative_of(variant),
                          detail::explain_tiles(analysis, complete, configs.front(), call),
                          {},
                          detail::explain_reads(analysis, configs)};
  if (configs.front().skips_hidden_scores) {
    explanation.finite_scores =
        detail::print_expression(detail::with_hidden_scores(analysis).tiles.residual);
  }
  std::vector<std::future<KernelExplanation>> kernels;
  for (const KernelSource& unit : detail::emit_units(analysis, configs)) {
    kernels.push_back(std::async(std::launch::async, detail::explain_kernel, unit, call.arch));
  }
  for (auto& kernel : kernels) explanation.kernels.push_back(kernel.get());
  return explanation;
}

}  // namespace flashjit
