#include "command.hpp"

namespace flashjit::cli {

std::vector<Registration> commands() {
  return {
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
}

}  // namespace flashjit::cli
