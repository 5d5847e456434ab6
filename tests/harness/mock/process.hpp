#pragma once

#include <string>
#include <vector>

namespace fj::harness {

struct Outcome {
  bool succeeded;
  std::string output;  ///< with what went to standard error
};

/// Runs a program from the search path, without a shell.
Outcome run_process(const std::vector<std::string>& command, const std::string& folder = ".");

}  // namespace fj::harness
