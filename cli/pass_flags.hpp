#pragma once

#include <array>
#include <string>
#include <vector>

#include "problem_flags.hpp"

namespace flashjit::cli {

/// The values of a flag that repeats, and that also takes them with commas between.
inline std::vector<std::string> split_all(const std::vector<std::string>& lists) {
  std::vector<std::string> all;
  for (const std::string& list : lists) {
    for (const std::string& word : split(list, ',')) all.push_back(word);
  }
  return all;
}

/// How the commands that take several passes at once are asked for them.
class PassFlags {
 public:
  void declare(Flags& flags) {
    flags.add("--pass", "PASS,...", listed_,
              "Any of forward, backward and decode; default: forward");
    flags.add("--backward", backward_, "As --pass forward,backward");
    flags.add("--decode", decode_, "As --pass decode");
  }

  [[nodiscard]] bool given() const { return !listed_.empty() || backward_ || decode_; }

  /// Their names, in the order of running. `problem` is made to suit them, as far as one can.
  std::vector<std::string> apply(ProblemFlags& problem) const {
    std::array wanted{backward_ || !given(), backward_, decode_};
    for (const std::string& word : split_all(listed_)) {
      wanted[parse_choice("--pass", word, {"forward", "backward", "decode"})] = true;
    }
    problem.backward = wanted[1];
    problem.decode = wanted[2] && !wanted[1];
    std::vector<std::string> names;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      if (wanted[i]) names.emplace_back(std::array{"forward", "backward", "decode"}[i]);
    }
    return names;
  }

 private:
  std::vector<std::string> listed_;
  bool backward_ = false;
  bool decode_ = false;
};

}  // namespace flashjit::cli
