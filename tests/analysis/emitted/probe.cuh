// How the tests call emitted code. A case stores the value of each of its roots in `results`.
#pragma once

#include "common/problem.cuh"

namespace fj {

struct ProbeValue {
  i64 integer;
  double real;
};

struct Probe {
  int batch, head, q_len, kv_len, q_start, kv_start;
  int q, kv;
  float score;
  int q_first, q_last, kv_first, kv_last;
  const ProbeValue* summaries;  // the least and the greatest value of each
};

// Defined by the program that emitted/write_cases.cpp writes.
void run_case(int number, const BindingsFor<kMaxInputs>& bindings, const Probe& probe,
              ProbeValue* results);

}  // namespace fj
