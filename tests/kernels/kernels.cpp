// What the generator and the assembler make of a spread of variants. None of it needs a GPU.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <set>
#include <sstream>

#include <doctest/doctest.h>
#include <fmt/core.h>

#include "flashjit/flashjit.hpp"
#include "flashjit/inspect.hpp"
#include "flashjit/platform.hpp"
#include "generator/config.hpp"
#include "support/file.hpp"
#include "tests/harness/mock/process.hpp"

namespace flashjit {
namespace {

using doctest::Contains;
using Lines = std::vector<std::string>;

constexpr std::size_t kHarmlessSpills = 8;

struct Sample {
  std::string name;
  Variant variant;
  PlanOptions options{};
  Shape shape{2, 16, 4, 4096};
  std::string arch = "sm_90a";

  /// Only the units of attention itself, which are those that multiply.
  [[nodiscard]] std::vector<KernelSource> units() const {
    std::vector<KernelSource> all = emit(variant, shape, options, arch);
    std::erase_if(all, [](const KernelSource& unit) {
      return unit.config.empty() && unit.name != "backward_ds";
    });
    return all;
  }
};

std::vector<Sample> samples() {
  const Variant causal = Variant().mask("causal");
  const Variant window = Variant().mask("window(1023, 0)");
  const Variant documents = Variant().mask("causal && document[q] == document[kv]");
  const Variant alibi = causal.score("alibi(slopes[head])");
  const Variant softcap = causal.score("softcap(50)");
  const Variant packed = causal.layout(Layout::thd);
  const Variant latent = causal.values_in_keys(true).head_dim(576).value_head_dim(512);
  const PlanOptions fused{.forward = false, .backward = true, .backward_form = BackwardForm::fused};
  const PlanOptions split{.forward = false, .backward = true, .backward_form = BackwardForm::split};
  const PlanOptions decode{.forward = false, .decode = true};
  const Shape many{2, 16, 4, 4096};
  const Shape one_query{8, 32, 8, 1, 8192};
  return {{"full 64", Variant().head_dim(64)},
          {"full 128", Variant()},
          {"causal 128", causal},
          {"causal 64", causal.head_dim(64)},
          {"window of 128, stacked 64",
           Variant().mask("window(127, 0)").head_dim(64),
           {},
           {1, 64, 8, 8192}},
          {"short 128", Variant(), {}, {2, 16, 4, 1024}},
          {"few keys 128", Variant(), {}, {2, 16, 4, 4096, 163}},
          {"causal 256", causal.head_dim(256)},
          {"packed window 128", window.layout(Layout::thd).dtype(fp16)},
          {"documents 128", documents},
          {"ALiBi 128", alibi},
          {"softcap 256", softcap.head_dim(256)},
          {"e4m3 causal 128", causal.dtype(e4m3)},
          {"e5m2 full 256", Variant().dtype(e5m2).head_dim(256)},
          {"fused window 64", window.head_dim(64), fused},
          {"fused full 64", Variant().head_dim(64), fused},
          {"fused documents 128", documents, fused},
          {"fused full 96", Variant().head_dim(96), fused},
          {"fused packed 128", packed, fused},
          {"fused softcap 128", softcap, fused},
          {"fused scalar softcap 128", causal.score("scalar cap: float; softcap(cap)"), fused},
          {"split documents 128", documents, split},
          {"split causal 256", causal.head_dim(256), split},
          {"decode 128", causal, decode, one_query},
          {"decode 128, many rows", packed, decode},
          {"decode 128 over e4m3", causal.key_dtype(e4m3), decode, one_query},
          {"decode 128 over e4m3, 32 rows", causal.key_dtype(e4m3), decode, {8, 32, 1, 1, 8192}},
          {"decode 576/512", latent, decode, {8, 128, 1, 1, 8192}},
          {"decode 576/512 over e4m3", latent.key_dtype(e4m3), decode, {8, 128, 1, 1, 8192}},
          {"backward 512", causal.head_dim(512), split},
          {"gathered 576/512", latent.block_size(1, 1), {.backward = true}, {1, 128, 1, 4096}},
          {"gathered queries", causal.block_size(1, 128), {.backward = true}, {1, 64, 4, 4096}},
          {"Ampere causal 128", causal, {}, many, "sm_80"},
          {"Ampere fused 128", causal, fused, many, "sm_80"},
          {"Ampere split documents 64", documents.head_dim(64), split, many, "sm_86"},
          {"Ampere decode over e4m3", causal.key_dtype(e4m3), decode, one_query, "sm_86"},
          {"Ada softcap 256", softcap.head_dim(256), {}, many, "sm_89"},
          {"Ada decode 576/512", latent, decode, {8, 128, 1, 1, 8192}, "sm_89"},
          {"Blackwell fused 256", causal.head_dim(256), fused, many, "sm_100"},
          {"Blackwell packed 64", packed.head_dim(64), {}, many, "sm_100"},
          {"Blackwell fp32 64", causal.head_dim(64).dtype(fp32), {}, many, "sm_120"},
          {"Blackwell fused 128", packed, fused, many, "sm_120"}};
}

bool has(const std::string& line, std::string_view part) {
  return line.find(part) != std::string::npos;
}

Lines lines_of(const std::string& text) {
  Lines lines;
  std::istringstream stream(text);
  for (std::string line; std::getline(stream, line);) lines.push_back(line);
  return lines;
}

/// What costs a kernel much of its speed, from the assembler's log and the disassembly.
Lines flaws_of(const std::string& log, const std::string& disassembly) {
  Lines flaws;
  for (const std::string& line : lines_of(log)) {
    if (has(line, "(C75") || has(line, "setmaxnreg")) flaws.push_back(line);
  }
  Lines since_product;
  bool after_product = false;
  int products = 0, moves = 0, moves_since_product = 0;
  for (const std::string& line : lines_of(disassembly)) {
    if (has(line, "GMMA.") || has(line, " HMMA.")) {
      flaws.insert(flaws.end(), since_product.begin(), since_product.end());
      since_product.clear();
      after_product = true;
      ++products;
      moves += std::exchange(moves_since_product, 0);
    } else if (after_product && has(line, " R2UR")) {
      ++moves_since_product;
    } else if (after_product && (has(line, " STL") || has(line, " LDL"))) {
      since_product.push_back(line);
    }
  }
  if (moves > 2 * products)
    flaws.emplace_back("the products' descriptors are not in uniform registers");
  // mma.sync is not serialised by a spill as wgmma is, so a few words cost nothing worth noting.
  if (has(disassembly, " HMMA.") && flaws.size() <= kHarmlessSpills) flaws.clear();
  if (!after_product) flaws.emplace_back("no tensor-core instruction");
  return flaws;
}

std::string nvdisasm() {
  const char* named = std::getenv("FLASHJIT_NVDISASM");
  return named != nullptr ? named : "nvdisasm";
}

void skip_without_tools() {
  std::string missing;
  if (!fj::harness::run_process({nvdisasm(), "--version"}).succeeded) {
    missing = "nvdisasm is neither on PATH nor named by FLASHJIT_NVDISASM";
  }
  for (const Finding& finding : diagnose()) {
    if (finding.component == "nvrtc" && !finding.usable) missing = finding.detail;
  }
  if (missing.empty()) return;
  fmt::print(stderr, "skipped: {}\n", missing);
  std::_Exit(77);
}

Lines inspect(const KernelSource& unit, const std::string& arch, std::size_t number) {
  const CompiledKernel compiled = compile(unit, arch);
  const std::string path = fmt::format("kernel-{}-{}.cubin", getpid(), number);
  const std::string_view bytes = compiled.cubin;
  detail::write_text(path, bytes);
  const auto [succeeded, output] = fj::harness::run_process({nvdisasm(), "-c", "-ndf", path});
  std::remove(path.c_str());
  return succeeded ? flaws_of(compiled.log, output) : Lines{output};
}

}  // namespace

TEST_CASE("a variant always gives the same source, and no other variant does") {
  const std::vector<Sample> first = samples();
  const std::vector<Sample> second = samples();
  std::set<std::string> sources;
  for (std::size_t i = 0; i < first.size(); ++i) {
    INFO(first[i].name);
    const auto same = [](const KernelSource& a, const KernelSource& b) {
      return a.source == b.source && a.headers == b.headers;
    };
    const std::vector<KernelSource> units = first[i].units();
    REQUIRE(!units.empty());
    CHECK(std::ranges::equal(units, second[i].units(), same));
    for (const KernelSource& unit : units) CHECK(sources.insert(unit.source).second);
  }
}

TEST_CASE("the shapes that warming takes reach the kernels of every other") {
  const PlanOptions all{.backward = true, .decode = true};
  for (const Variant& variant :
       {Variant().head_dim(64), Variant(), Variant().mask("causal"),
        Variant().mask("causal").layout(Layout::thd),
        Variant().mask("window(127, 0)").head_dim(256),
        Variant().mask("window(127, 0)").head_dim(64).layout(Layout::thd)}) {
    std::set<std::string> warmed;
    for (const Shape& shape : detail::representative_shapes()) {
      for (const KernelSource& unit : emit(variant, shape, all, "sm_90a"))
        warmed.insert(unit.source);
    }
    for (const std::int64_t queries : {1, 200, 300, 5000}) {
      for (const std::int64_t keys : {100, 170, 200, 500, 1000, 4096, 20000}) {
        for (const std::int64_t group : {1, 2, 4, 7, 8}) {
          for (const KernelSource& unit :
               emit(variant, {1, 2 * group, 2, queries, keys}, all, "sm_90a")) {
            CHECK_MESSAGE(warmed.contains(unit.source), unit.name, " ", queries, " x ", keys,
                          " in groups of ", group);
          }
        }
      }
    }
  }
}

TEST_CASE("a cap gets a third buffer of values, and a bias does not") {
  const auto value_stages = [](const std::string& score) {
    const Sample sample{score, Variant().mask("causal").score(score)};
    return sample.units().front().config.at("forward.value_stages");
  };
  CHECK(value_stages("softcap(50)") == 3);
  CHECK(value_stages("alibi(slopes[head])") == 2);
}

TEST_CASE("each setting is honoured or refused by name") {
  for (Sample sample : samples()) {
    const std::vector<KernelSource> chosen = sample.units();
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      sample.options.config = chosen[i].config;
      CHECK(sample.units()[i].source == chosen[i].source);
      for (const auto& setting : chosen[i].config) {
        INFO(sample.name, ": ", setting.first);
        sample.options.config = {{setting.first, -1}};
        CHECK_THROWS_WITH_AS((void)sample.units(), Contains(setting.first.c_str()),
                             InvalidArgument);
      }
    }
  }
}

TEST_CASE("an override changes its own kernel's source") {
  Sample sample{"", Variant(), {.backward = true, .backward_form = BackwardForm::split}};
  sample.options.decode = true;
  const std::vector<KernelSource> chosen = sample.units();
  for (const auto& setting : std::map<std::string, int>{{"forward.tile_keys", 64},
                                                        {"backward.stages", 2},
                                                        {"backward_dq.tile_keys", 32},
                                                        {"decode.tile_keys", 32}}) {
    INFO(setting.first);
    sample.options.config = {setting};
    const std::vector<KernelSource> changed = sample.units();
    for (std::size_t i = 0; i < chosen.size(); ++i) {
      const bool own = setting.first.starts_with(chosen[i].name + ".");
      CHECK((changed[i].source != chosen[i].source) == own);
      if (own) CHECK(changed[i].config.at(setting.first) == setting.second);
    }
  }
}

TEST_CASE("an override that is unknown or does not fit is refused") {
  const auto emit_with = [](const std::string& name, int value) {
    return Sample{"", Variant().head_dim(256), {.config = {{name, value}}}}.units();
  };
  CHECK_THROWS_WITH_AS(emit_with("forward.tile", 64), Contains("'forward.tile'"), InvalidArgument);
  CHECK_THROWS_WITH_AS(emit_with("forward.tile_keys", 240), Contains("shared memory"),
                       InvalidArgument);
}

TEST_CASE("a retired setting is dropped, but only where the family lacks it") {
  const auto forward = [](const std::map<std::string, int>& config, const std::string& arch) {
    return emit(Variant().head_dim(64), {1, 1, 1, 512}, {.config = config}, arch).at(0);
  };
  CHECK(forward({{"forward.tile_keys", 64}}, "sm_90a").source ==
        forward({{"forward.tile_keys", 64},
                 {"forward.queries_in_registers", 1},
                 {"forward.skip_blind_warps", 1}},
                "sm_90a")
            .source);
  for (const int held : {0, 1}) {
    const KernelSource unit = forward({{"forward.queries_in_registers", held}}, "sm_80");
    CHECK(unit.config.at("forward.queries_in_registers") == held);
  }
}

TEST_CASE("Hopper's backward is split for wide heads, whichever form is asked for") {
  for (const Variant& variant :
       {Variant().head_dim(256), Variant().head_dim(64).value_head_dim(128)}) {
    for (const bool deterministic : {false, true}) {
      Sample sample{"", variant, {.forward = false, .backward = true}};
      sample.options.deterministic = deterministic;
      sample.options.backward_form = BackwardForm::fused;
      const std::vector<KernelSource> units = sample.units();
      REQUIRE(units.size() == 3);
      CHECK(units[1].name == "backward_dq");
      CHECK(units[2].name == "backward_ds");
    }
  }
}

TEST_CASE("the inspection finds each kind of flaw, and overlooks spills outside the products") {
  const std::string product = "/*0100*/ HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], R24 ;\n";
  const std::string spill = "/*0110*/ @P0 LDL.64 R2, [R1+0x8] ;\n";
  CHECK(flaws_of("", spill + product + product + spill).empty());
  CHECK(flaws_of("", product + spill + product).size() == 1);
  CHECK(flaws_of("ptxas info : (C7510) Potential Performance Loss", product).size() == 1);
  CHECK(flaws_of("ptxas info : 'setmaxnreg' ignored", product).size() == 1);
  CHECK(flaws_of("", "").size() == 1);
  std::string moving = product;
  for (int i = 0; i < 5; ++i) moving += "/*0120*/ R2UR UR4, R2 ;\n";
  CHECK(flaws_of("", moving + product).size() == 1);
  const std::string portable = "/*0100*/ HMMA.16816.F32.BF16 R24, R4, R8, R24 ;\n";
  std::string loop = portable;
  for (std::size_t i = 0; i < kHarmlessSpills; ++i) loop += spill;
  CHECK(flaws_of("", loop + portable).empty());
  CHECK_FALSE(flaws_of("", loop + spill + portable).empty());
}

TEST_CASE("the kernels round attention need nothing that sm_80 lacks" *
          doctest::test_suite("machine_code")) {
  skip_without_tools();
  for (const KernelSource& unit : emit({}, {}, {.forward = false, .decode = true}, "sm_80")) {
    if (unit.config.empty()) CHECK_FALSE(compile(unit, "sm_80").cubin.empty());
  }
}

TEST_CASE("the most buffers leave room for their barriers" * doctest::test_suite("machine_code")) {
  skip_without_tools();
  const std::map<std::string, int> most{{"forward.tile_queries", 192},
                                        {"forward.tile_keys", 32},
                                        {"forward.stages", 4},
                                        {"forward.value_stages", 4},
                                        {"forward.item_stages", 2},
                                        {"backward.stages", 4},
                                        {"backward.value_stages", 4},
                                        {"backward.item_stages", 2},
                                        {"backward_dq.tile_queries", 192},
                                        {"backward_dq.tile_keys", 32},
                                        {"backward_dq.stages", 4},
                                        {"backward_dq.value_stages", 4},
                                        {"backward_dq.item_stages", 2},
                                        {"decode.tile_keys", 32},
                                        {"decode.stages", 4},
                                        {"decode.value_stages", 6}};
  const Sample sample{
      "",
      Variant().head_dim(64),
      {.backward = true, .backward_form = BackwardForm::split, .config = most, .decode = true}};
  for (const KernelSource& unit : sample.units())
    CHECK_FALSE(compile(unit, "sm_90a").cubin.empty());
}

TEST_CASE("products are asynchronous, registers reassigned, and the main loop spills nothing" *
          doctest::test_suite("machine_code")) {
  skip_without_tools();
  std::vector<std::pair<Sample, KernelSource>> units;
  for (const Sample& sample : samples()) {
    for (const KernelSource& unit : sample.units()) units.emplace_back(sample, unit);
  }
  std::vector<Lines> flaws(units.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < units.size(); i = next++)
      flaws[i] = inspect(units[i].second, units[i].first.arch, i);
  };
  std::future<void> other = std::async(std::launch::async, work);
  work();
  other.get();
  for (std::size_t i = 0; i < units.size(); ++i) {
    std::string report = fmt::format("{}, kernel {}:", units[i].first.name, units[i].second.name);
    for (const std::string& flaw : flaws[i]) report += "\n" + flaw;
    CHECK_MESSAGE(flaws[i].empty(), report);
  }
}

}  // namespace flashjit
