#pragma once

#include <string>

namespace flashjit::test::differential {

struct Settings {
  int seed = 1;  ///< the first variant's
  int variants = 96;
  int shapes = 24;    ///< for each variant
  int shape = -1;     ///< only this one
  int work = 60;      ///< about the most multiplications in a forward pass, in millions
  int threads = 0;    ///< 0: one for each core
  int seconds = 0;    ///< after which no more cases start; 0: no limit
  int patience = 20;  ///< the seconds after which a case on the device counts as hanging
  bool tour = false;  ///< the fixed variants of `tour`, which count from seed 1
};

/// Prints each failure, a line for each variant and the counts. True if cases ran and none failed.
bool run_batch(const Settings& settings);

/// Counts against the case that this thread is running.
void note_fault(const std::string& text);

}  // namespace flashjit::test::differential
