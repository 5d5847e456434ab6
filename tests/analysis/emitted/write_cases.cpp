// Writes the emitted code of the test cases as a C++ file, over the host twin of ptx/.
#include <fstream>

#include "tests/analysis/cases.hpp"

int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const auto cases = flashjit::testing::emit_cases();
  std::ofstream file(argv[1]);
  file << flashjit::testing::emit_case_functions(cases, cases.size())
       << "void fj::harness::check_global(const void*, Address, const char*) {}\n"
          "void fj::run_case(int number, const Bindings& bindings, const Probe& probe, "
          "ProbeValue* results) {\n";
  for (std::size_t i = 0; i < cases.size(); ++i) {
    file << "if (number == " << i << ") case_" << i << "(bindings, probe, results);\n";
  }
  file << "}\n";
  file.close();
  return file ? 0 : 1;
}
