#pragma once

#include <memory>

#include "flags.hpp"

namespace flashjit::cli {

constexpr int kSuccess = 0;
constexpr int kFailure = 1;  ///< a failed check, or a fault of the platform
constexpr int kBadInput = 2;

/// One word after `flashjit`. To add one, write its file and list it in main.cpp.
class Command {
 public:
  virtual ~Command() = default;

  /// Those that set the command's members.
  Flags flags() {
    Flags all;
    all.add("--json", json_, "Report as JSON");
    declare(all);
    return all;
  }
  /// Returns the exit status. InvalidArgument becomes kBadInput, any other exception kFailure.
  virtual int run() = 0;

 protected:
  virtual void declare(Flags& /*flags*/) {}

  bool json_ = false;
};

std::unique_ptr<Command> make_run();
std::unique_ptr<Command> make_emit();
std::unique_ptr<Command> make_explain();
std::unique_ptr<Command> make_bench();
std::unique_ptr<Command> make_warm();
std::unique_ptr<Command> make_tune();
std::unique_ptr<Command> make_schedule();
std::unique_ptr<Command> make_cache();
std::unique_ptr<Command> make_doctor();

}  // namespace flashjit::cli
