#include <algorithm>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include "command.hpp"
#include "flashjit/check.hpp"
#include "flashjit/explanation.hpp"
#include "report.hpp"

namespace flashjit::cli {
namespace {

std::int64_t first_length(const Problem& problem, const std::string& boundaries,
                          std::int64_t rows) {
  if (!problem.operands.contains(boundaries)) return rows;
  const std::vector<double> starts = check::read(problem.operands.at(boundaries).view());
  return starts.size() < 2 ? 0 : static_cast<std::int64_t>(starts[1] - starts[0]);
}

/// Those that the first request attends to.
std::int64_t cached_keys(const Problem& problem) {
  const Tensors& operands = problem.operands;
  const auto first = [&](const std::string& name, std::int64_t otherwise) {
    if (!operands.contains(name) || operands.at(name).data.empty()) return otherwise;
    return static_cast<std::int64_t>(check::read(operands.at(name).view()).front());
  };
  std::int64_t keys = first("cache_lengths", problem.shape.seq_k);
  if (operands.contains("k_new") && operands.at("k_new").shape.size() > 2) {
    const std::int64_t rows =
        operands.at("k_new").shape[problem.variant.layout() == Layout::bhsd ? 2 : 1];
    keys += first_length(problem, "cu_seqlens_new", first_length(problem, "cu_seqlens_q", rows));
  }
  return std::max<std::int64_t>(std::min(keys, problem.shape.seq_k) - first("left_padding", 0), 0);
}

ExplainedCall call_of(const Problem& problem) {
  const ForwardArguments given =
      Views{views_of(problem.operands), views_of(problem.inputs)}.forward(problem);
  ExplainedCall call{.cu_seqlens_q = given.cu_seqlens_q,
                     .cu_seqlens_k = given.cu_seqlens_k,
                     .inputs = given.inputs,
                     .scalars = given.scalars,
                     .blocks = given.blocks};
  if (problem.options.decode) call.cached_keys = cached_keys(problem);
  return call;
}

class Explain final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--backward", problem_.backward, "Also show the backward kernels");
    flags.add("--decode", problem_.decode, "Show the kernels that decode instead");
    flags.add("--arch", "ARCH", arch_, "Default: sm_90a");
    flags.add("--prepared-mask", prepared_mask_, "The call is given a prepared mask");
    problem_.declare(flags);
  }

  int run() override {
    Problem problem(problem_);
    note_unused(problem);
    problem.complete_lists();
    ExplainedCall call = call_of(problem);
    call.arch = arch_.value_or(call.arch);
    call.prepared_mask = prepared_mask_;
    const Explanation explanation = explain(problem.variant, problem.shape, problem.options, call);
    if (json_) {
      Json report = json_of(problem);
      report.update(Json::parse(explanation.to_json()));
      print_json(report);
    } else {
      print_line("problem", problem.summary());
      fmt::print("{}", explanation.str());
    }
    return kSuccess;
  }

 private:
  ProblemFlags problem_;
  std::optional<std::string> arch_;
  bool prepared_mask_ = false;
};

}  // namespace

std::unique_ptr<Command> make_explain() { return std::make_unique<Explain>(); }

}  // namespace flashjit::cli
