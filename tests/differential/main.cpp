#define DOCTEST_CONFIG_IMPLEMENT
#include <cstdio>
#include <map>
#include <span>
#include <sstream>
#include <stdexcept>
#include <string_view>

#include <doctest/doctest.h>

#include "tests/differential/batch.hpp"

namespace {

using flashjit::test::differential::Settings;

constexpr const char* kUsage =
    R"(Compares random cases with the float64 reference, on FLASHJIT_TEST_DEVICE.

  --seed N              the first variant's; default 1
  --variants N          how many, with consecutive seeds; default 96
  --shapes N            cases for each variant; default 24
  --work N              about the most millions of multiplications in a case; default 60
  --case SEED:SHAPE:WORK  only this one, as a failure names it
  --tour                fixed variants, which launch every kind of kernel
  --threads N           default: one for each core
  --seconds N           start no case after this time
  --patience N          the seconds after which a GPU counts as hanging; default 20
)";

bool parse(int count, char** words, Settings& s) {
  const std::map<std::string_view, int*> numbers{
      {"--seed", &s.seed},        {"--variants", &s.variants}, {"--shapes", &s.shapes},
      {"--work", &s.work},        {"--threads", &s.threads},   {"--seconds", &s.seconds},
      {"--patience", &s.patience}};
  for (int i = 1; i < count; ++i) {
    const std::string_view flag = words[i];
    s.tour = s.tour || flag == "--tour";
    if (flag == "--tour") continue;
    std::istringstream value(++i < count ? words[i] : "");
    const auto read = [&](int& x, int least) { return value >> x && x >= least && x <= 1 << 29; };
    if (flag == "--case") {
      s.variants = 1;
      if (!read(s.seed, 1) || value.get() != ':' || !read(s.shape, 0) || value.get() != ':' ||
          !read(s.work, 1)) {
        return false;
      }
    } else if (!numbers.contains(flag) || !read(*numbers.at(flag), 1)) {
      return false;
    }
    if (!value.eof()) return false;
  }
  return true;
}

/// The shared problems report through doctest's assertions.
void on_failed_assertion(const doctest::AssertData& assertion) {
  std::ostringstream text;
  text << assertion.m_file << ":" << assertion.m_line << ": " << assertion.m_expr << " ";
  for (const doctest::IContextScope* context :
       std::span(doctest::IReporter::get_active_contexts(),
                 doctest::IReporter::get_num_active_contexts())) {
    context->stringify(&text);
  }
  if ((assertion.m_at & doctest::assertType::is_require) != 0) throw std::runtime_error(text.str());
  flashjit::test::differential::note_fault(text.str());
}

}  // namespace

int main(int count, char** words) {
  Settings settings;
  if (!parse(count, words, settings)) {
    std::fputs(kUsage, stderr);
    return 2;
  }
  doctest::Context context;
  context.setAsDefaultForAssertsOutOfTestCases();
  context.setAssertHandler(on_failed_assertion);
  return flashjit::test::differential::run_batch(settings) ? 0 : 1;
}
