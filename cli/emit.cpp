#include <filesystem>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "flashjit/inspect.hpp"
#include "report.hpp"
#include "support/file.hpp"

namespace flashjit::cli {
namespace {

void save(const std::filesystem::path& path, std::string_view text) {
  std::filesystem::create_directories(path.parent_path());
  detail::write_text(path, text);
}

class Emit final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("--arch", "ARCH", arch_, "Default: sm_90a");
    flags.add("--pass", "forward|backward|decode", pass_, "Default: forward");
    flags.add("--output", "FOLDER", output_, "Write each unit with all its headers, to compile");
    problem_.declare(flags);
  }

  int run() override {
    const std::size_t pass =
        parse_choice("--pass", pass_.value_or("forward"), {"forward", "backward", "decode"});
    problem_.backward = pass == 1;
    problem_.decode = pass == 2;
    Problem problem(problem_);
    note_unused(problem);
    problem.options.forward = pass == 0;
    const std::vector<KernelSource> units =
        emit(problem.variant, problem.shape, problem.options, arch_.value_or("sm_90a"));

    Json list = Json::array();
    for (const KernelSource& unit : units) {
      if (output_) write(unit);
      if (json_) {
        list.push_back({{"name", unit.name},
                        {"config", unit.config},
                        {"source", unit.source},
                        {"headers", unit.headers}});
      } else if (!output_) {
        fmt::print("// ---- {}.cu ----\n{}\n", unit.name, unit.source);
      }
    }
    if (json_) print_json({{"units", list}});
    return kSuccess;
  }

 private:
  // A folder for each unit, since two may have different headers of the same name.
  void write(const KernelSource& unit) const {
    const std::filesystem::path folder = std::filesystem::path(*output_) / unit.name;
    const std::filesystem::path source = folder / (unit.name + ".cu");
    for (const auto& [name, text] : unit.headers) save(folder / name, text);
    save(source, unit.source);
    if (!json_) fmt::print("{}\n", source.string());
  }

  ProblemFlags problem_;
  std::optional<std::string> arch_, pass_, output_;
};

}  // namespace

std::unique_ptr<Command> make_emit() { return std::make_unique<Emit>(); }

}  // namespace flashjit::cli
