#include <cstdio>
#include <new>

#include <CLI/CLI.hpp>

#include "command.hpp"
#include "flashjit/log.hpp"
#include "flashjit/version.h"

namespace flashjit::cli {
namespace {

struct Registration {
  const char* name;
  const char* summary;
  std::unique_ptr<Command> (*make)();
};

constexpr Registration kCommands[] = {
    {"run", "Run attention on a safetensors file or on random data", make_run},
    {"emit", "Print the CUDA source of a variant", make_emit},
    {"explain", "Show a variant's derivative, tiles and kernel configuration", make_explain},
    {"bench", "Time a shape or a named grid of shapes", make_bench},
    {"warm", "Compile a manifest or a variant into a cache, with no GPU", make_warm},
    {"tune", "Search configurations on this GPU and store the winners", make_tune},
    {"schedule", "Print, check and simulate a distributed schedule", make_schedule},
    {"cache", "List, verify, prune or clear the kernel cache", make_cache},
    {"doctor", "Report what this machine has, and how to mend what it lacks", make_doctor},
};

void add_flag(CLI::App& parser, const Flag& flag) {
  if (flag.placeholder.empty()) {
    parser.add_flag_callback(
              flag.name, [set = flag.set] { set(""); }, flag.help)
        ->disable_flag_override()
        ->group(flag.group);
    return;
  }
  const auto set_each = [set = flag.set](const CLI::results_t& values) {
    for (const std::string& value : values) set(value);
    return true;
  };
  const bool takes_a_list = flag.repeats && !std::string_view(flag.name).starts_with('-');
  parser.add_option(flag.name, CLI::callback_t(set_each), flag.help)
      ->allow_extra_args(takes_a_list)
      ->type_name(flag.placeholder)
      ->multi_option_policy(flag.repeats ? CLI::MultiOptionPolicy::TakeAll
                                         : CLI::MultiOptionPolicy::Throw)
      ->group(flag.group);
}

int dispatch(int argc, char** argv) {
  CLI::App app("Compiles and runs attention variants.", "flashjit");
  app.set_version_flag("--version", std::string("flashjit ") + flashjit_version());
  app.require_subcommand(0, 1);
  app.get_formatter()->column_width(36);
  std::map<const CLI::App*, std::unique_ptr<Command>> by_parser;
  for (const Registration& entry : kCommands) {
    CLI::App* parser = app.add_subcommand(entry.name, entry.summary);
    const Flags flags = (by_parser[parser] = entry.make())->flags();
    for (const Flag& flag : flags.all()) add_flag(*parser, flag);
  }
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? kSuccess : kBadInput;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kBadInput;
  }
  return by_parser.at(app.get_subcommands().front())->run();
}

int report(int status, const char* message) {
  std::fflush(stdout);
  std::fprintf(stderr, "flashjit: %s\n", message);
  return status;
}

}  // namespace
}  // namespace flashjit::cli

int main(int argc, char** argv) {
  using namespace flashjit::cli;
  try {
    flashjit::set_log(flashjit::LogLevel::warning);
    const int status = dispatch(argc, argv);
    const bool written = std::fflush(stdout) == 0 && std::ferror(stdout) == 0;
    return written ? status : report(kFailure, "cannot write to standard output");
  } catch (const flashjit::InvalidArgument& error) {
    return report(kBadInput, error.what());
  } catch (const std::bad_alloc&) {
    return report(kFailure, "out of host memory; try a smaller problem");
  } catch (const std::exception& error) {
    return report(kFailure, error.what());
  }
}
