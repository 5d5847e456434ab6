// Manifests, the tuning database and the cache's upkeep: all that needs no GPU and no compiler.
#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <ctime>
#include <deque>
#include <random>

#include "cache/cache.hpp"
#include "cache/store.hpp"
#include "flashjit/cache.hpp"
#include "flashjit/flashjit.hpp"
#include "runtime/cuda/nvrtc.hpp"
#include "runtime/tuning/candidates.hpp"
#include "runtime/tuning/trial.hpp"
#include "runtime/warming/warm.hpp"
#include "support/file.hpp"
#include "tests/cache/sandbox.hpp"

namespace flashjit::test {
namespace {

using namespace detail;
using doctest::Contains;

const Shape kShape{2, 8, 2, 4096, 4096};

void overwrite(const std::string& path, std::string_view bytes) { replace_file(path, {&bytes, 1}); }

std::string entries_of(std::string_view manifest) {
  std::string text;
  for (const Request& request : read_manifest(manifest, "m.json").requests) {
    text += entry_text(request) + "\n";
  }
  return text;
}

Choice choice_for(const Variant& variant, int tile_keys, const std::string& gpu = "H100") {
  return {gpu, "sm_90a", {variant, {.config = {{"forward.tile_keys", tile_keys}}}}, kShape, 1, 2};
}

/// The tile that a plan would be told to take, or 0.
int tuned_tile(const std::string& path, const Request& request, const Shape& shape = kShape,
               const std::string& gpu = "H100") {
  return tuned_options(path, gpu, request, shape).config["forward.tile_keys"];
}

/// Collects the library's warnings for its lifetime.
struct Warnings {
  Warnings() {
    set_log(LogLevel::warning, [this](LogLevel, const std::string& line) { text += line + "\n"; });
  }
  ~Warnings() { set_log(LogLevel::off); }
  std::string text;
};

TEST_CASE("a pair is one block size, and a list of pairs stands for each") {
  const auto sizes = [](const std::string& value) {
    std::vector<BlockSize> all;
    const std::string text = R"({"variants": [{"block_size": )" + value + "}]}";
    for (const Request& request : read_manifest(text, "m.json").requests) {
      all.push_back(request.variant.block_size());
      const std::string again = R"({"variants": [)" + entry_text(request) + "]}";
      CHECK(entries_of(again) == entry_text(request) + "\n");
    }
    return all;
  };
  using Sizes = std::vector<BlockSize>;
  CHECK(sizes("128") == Sizes{{128, 128}});
  CHECK(sizes("[128, 64]") == Sizes{{128, 64}});
  CHECK(sizes("[[128, 64]]") == Sizes{{128, 64}});
  CHECK(sizes("[[64, 64], [128, 128]]") == Sizes{{64, 64}, {128, 128}});
  CHECK_THROWS_WITH_AS(sizes("[[64, 64], [128, 100]]"), doctest::Contains("is (128, 100)"),
                       InvalidArgument);
}

TEST_CASE("a list in a manifest stands for each of its values") {
  CHECK(entries_of(R"({"passes": ["forward", "decode"], "variants": [
          {"dtype": ["bf16", "fp16"], "head_dim": [64, 96], "scale": 2},
          {"mask": "causal", "passes": "backward", "deterministic": true}]})") ==
        R"({"dtype":"bf16","head_dim":64,"passes":["forward","decode"]}
{"dtype":"bf16","head_dim":96,"passes":["forward","decode"]}
{"dtype":"fp16","head_dim":64,"passes":["forward","decode"]}
{"dtype":"fp16","head_dim":96,"passes":["forward","decode"]}
{"dtype":"bf16","head_dim":128,"mask":")" +
            dsl::causal().str() +
            R"(","passes":["backward"],"deterministic":true}
)");
}

TEST_CASE("a manifest as people save it reads like a clean one") {
  const std::string clean =
      entries_of(R"({"variants": [{"dtype": "bf16", "head_dim": [64], "passes": ["decode"]}]})");
  CHECK(entries_of("\xEF\xBB\xBF// mine\r\n{\"Variants\": [ /* one */\r\n{\"DType\": \"BF16\", "
                   "\"head-dim\": [64.0], \"PASSES\": \"Decode\"}]}\r\n") == clean);
}

TEST_CASE("a mistake in a manifest is refused with its place") {
  const std::pair<const char*, const char*> mistakes[] = {
      {R"({"variants": [{}, {"name": "big", "haed_dim": 64}]})",
       "'haed_dim' in entry 2 of 'variants' of m.json ('big'); did you mean 'head_dim'?"},
      {R"({"variants": [{"pases": ["forward"]}]})", "did you mean 'passes'?"},
      {R"({"varients": []})", "'varients' in m.json; did you mean 'variants'?"},
      {R"({"variants": [{"passes": ["bakward"]}]})", "expected forward, backward or decode"},
      {R"({"variants": [{"head_dim": []}]})", "is an empty list"},
      {R"({"variants": [{"head_dim": [64, 65]}]})", "entry 1 of 'variants' of m.json: "},
      {R"({"variants": [{"backward_form": "split"}]})", "expected PlanOptions::backward"},
      {R"({"version": 2, "new": 1})", "upgrade flashjit"},
      {"{\n\"variants\": [}", "line 2"}};
  for (const auto& mistake : mistakes) {
    CHECK_THROWS_WITH_AS(entries_of(mistake.first), Contains(mistake.second), InvalidArgument);
  }
}

TEST_CASE("no shape asks for a kernel that warming leaves out") {
  std::mt19937 random(7);
  const auto up_to = [&](int bits) -> std::int64_t {
    return 1 + random() % (2U << random() % bits);
  };
  const Manifest manifest = read_manifest(
      R"json({"passes": ["forward", "backward", "decode"], "variants": [
            {"head_dim": [64, 128, 256], "layout": ["bshd", "thd"], "causal": [false, true]},
            {"mask": "window(99, 0)", "score": ["score", "softcap(9)"], "deterministic": true},
            {"key_dtype": "e4m3", "passes": ["decode"], "batch_invariant": [false, true]},
            {"dtype": "e4m3", "passes": ["forward", "decode"]}]})json",
      "m.json");
  for (const Request& request : manifest.requests) {
    const auto warmed = kernels_of({{"sm_90a"}, {request}}, {});
    CHECK(warmed.size() <= 14);
    for (int i = 0; i < 120; ++i) {
      const std::int64_t kv_heads = up_to(4);
      const Shape shape{up_to(8), kv_heads * up_to(6), kv_heads, up_to(20), up_to(20)};
      for (const KernelSource& unit : emit(request.variant, shape, request.options, "sm_90a")) {
        REQUIRE_MESSAGE(warmed.contains(nvrtc::key_of(unit, "sm_90a")), entry_text(request));
      }
    }
  }
}

TEST_CASE("the models' manifests name kernels that can be emitted") {
  const std::vector<std::string> paths = matching_paths(FLASHJIT_SOURCE_DIR, "/manifests/*.json");
  CHECK(paths.size() >= 10);
  for (const std::string& path : paths) {
    CHECK(kernels_of(read_manifest(read_file(path).value(), path), {}).size() > 1);
  }
}

TEST_CASE("processes that record one manifest at once lose nothing and repeat nothing") {
  const Sandbox sandbox;
  const std::string path = sandbox.path() + "/recorded.json";
  std::deque<Child> children;
  for (int i = 1; i <= 8; ++i) {
    children.emplace_back([&, i] {
      setenv("FLASHJIT_RECORD", path.c_str(), 1);
      record({Variant().head_dim(8 * i), {}}, "");
      record({Variant().scale(i), {.backward = true}}, "");
      return true;
    });
  }
  for (Child& child : children) child.finish();
  CHECK(read_manifest(read_file(path).value(), path).requests.size() == 9);
  CHECK(matching_paths(sandbox.path(), "/*").size() == 1);

  const std::string commented = "// mine\n{\"variants\": []}";
  overwrite(path, commented);
  CHECK_THROWS_WITH(extend_manifest(path, {{}, {Request{}}}), Contains("has comments"));
  CHECK(read_file(path) == commented);
}

TEST_CASE("all rates of dropout are recorded as one") {
  const Sandbox sandbox;
  const std::string path = sandbox.path() + "/recorded.json";
  setenv("FLASHJIT_RECORD", path.c_str(), 1);
  for (const double rate : {0.0, 0.2, 0.3, 1e-9}) record({Variant().dropout(rate), {}}, "");
  unsetenv("FLASHJIT_RECORD");
  const Manifest recorded = read_manifest(read_file(path).value(), path);
  REQUIRE(recorded.requests.size() == 2);
  CHECK(recorded.requests[0].variant.dropout() == 0);
  CHECK(recorded.requests[1].variant.dropout() > 0);
}

TEST_CASE("a choice serves its GPU, kernels and class of shape, beneath the caller's overrides") {
  const Sandbox sandbox;
  const std::string path = tuning_path(sandbox.path());
  const Variant variant = Variant().mask("scalar left: int = 5; window(left, 0)");
  store_choices(path, {choice_for(variant, 48), choice_for(variant, 96, "H200")});
  store_choices(path, {choice_for(variant, 64)});
  CHECK(read_choices(path).usable.size() == 2);

  CHECK(tuned_tile(path, {variant, {.backward = true}}) == 64);
  CHECK(tuned_tile(path, {variant, {}}, kShape, "H200") == 96);
  CHECK(tuned_tile(path, {variant, {}}, {4, 4, 1, 2049, 3000}) == 64);
  CHECK(tuned_tile(path, {Variant().scale(3).mask("scalar w: int = 9; window(w, 0)"), {}}) == 64);
  CHECK(tuned_tile(path, {variant, {.config = {{"forward.tile_keys", 32}}}}) == 32);

  CHECK(tuned_tile(path, {variant, {}}, kShape, "GH200") == 0);
  CHECK(tuned_tile(path, {variant, {}}, {2, 8, 2, 4097, 4096}) == 0);
  CHECK(tuned_tile(path, {variant.dtype(fp16), {}}) == 0);
  CHECK(tuned_tile(path, {variant.mask("causal"), {}}) == 0);
  CHECK(tuned_tile(path, {variant, {.forward = false, .decode = true}}) == 0);

  const Manifest manifest{{"sm_90a"}, {{variant, {}}}};
  const KernelSource unit =
      emit(variant, kShape, tuned_options(path, "H100", {variant, {}}, kShape), "sm_90a").at(0);
  CHECK(kernels_of(manifest, read_choices(path).usable).contains(nvrtc::key_of(unit, "sm_90a")));
  CHECK_FALSE(kernels_of(manifest, {}).contains(nvrtc::key_of(unit, "sm_90a")));
}

TEST_CASE("a choice that this release does not accept is reported, passed over and kept") {
  const Sandbox sandbox;
  const std::string path = tuning_path(sandbox.path());
  const Warnings warnings;
  overwrite(path, R"({"version": 1, "entries": [{"novelty": 1}]})");
  store_choices(path, {choice_for(Variant(), 7)});
  CHECK(tuned_tile(path, {}) == 0);
  CHECK(contains(warnings.text, "forward.tile_keys is 7"));
  CHECK(contains(warnings.text, "'novelty'"));
  CHECK(contains(read_file(path).value(), "novelty"));
  CHECK(inspect_cache(sandbox.path()).problems.size() == 2);
}

TEST_CASE("stored files that name retired settings stay in force, without a warning") {
  const Sandbox sandbox;
  const Warnings warnings;
  const std::string plan = R"({"passes": ["forward"], "config": {"forward.tile_keys": 64,
      "forward.queries_in_registers": 1, "forward.skip_blind_warps": 1}})";
  const std::string path = tuning_path(sandbox.path());
  overwrite(path, R"({"version": 1, "entries": [{"gpu": "H100", "architecture": "sm_90a",
      "shape": {"batch": 2, "heads": 8, "kv_heads": 2, "seq_q": 4096, "seq_k": 4096},
      "seconds": 1, "default_seconds": 2, "plan": )" +
                      plan + "}]}");
  const KernelSource unit =
      emit({}, kShape, {.config = {{"forward.tile_keys", 64}}}, "sm_90a").at(0);
  CHECK(emit({}, kShape, tuned_options(path, "H100", {}, kShape), "sm_90a").at(0).source ==
        unit.source);
  CHECK(inspect_cache(sandbox.path()).problems.empty());

  // A warmed folder lists its variants in a manifest.
  const Store store(sandbox.path());
  overwrite(warmed_path(store),
            R"({"version": 1, "architectures": ["sm_90a"], "variants": [)" + plan + "]}");
  CHECK(kernels_of(read_warmed(store), {}).contains(nvrtc::key_of(unit, "sm_90a")));
  CHECK(warnings.text.empty());
}

TEST_CASE("a damaged tuning database is reported, kept and not overwritten") {
  for (const char* damaged :
       {"", R"({"version": 1, "entr)", "[]", R"({"version": 2, "entries": []})"}) {
    const Sandbox sandbox;
    const std::string path = tuning_path(sandbox.path());
    const Warnings warnings;
    overwrite(path, damaged);
    CHECK(tuned_tile(path, {}) == 0);
    CHECK(contains(warnings.text, path));
    CHECK_THROWS_WITH_AS(store_choices(path, {choice_for(Variant(), 64)}), Contains("is damaged"),
                         PlatformError);
    CHECK_THROWS_WITH(warm(R"({"variants": {}})", {.cache_dir = sandbox.path()}),
                      Contains("is damaged"));
    CHECK(inspect_cache(sandbox.path()).problems.size() == 1);
    clear_cache(sandbox.path());
    CHECK(read_file(path) == damaged);
  }
}

TEST_CASE("tuners that store at once lose nothing, even if one is killed while it holds the lock") {
  const Sandbox sandbox;
  const std::string path = tuning_path(sandbox.path());
  store_choices(path, {choice_for(Variant(), 64, "first")});
  Child killed([&] {
    limit_file_size(100);
    std::signal(SIGXFSZ, [](int) { raise(SIGKILL); });
    store_choices(path, {choice_for(Variant(), 64, "killed")});
    return true;
  });
  REQUIRE(WIFSIGNALED(killed.wait()));
  std::deque<Child> children;
  for (int i = 0; i < 6; ++i) {
    children.emplace_back([&, i] {
      for (const char* name : {"a", "b"}) {
        store_choices(path, {choice_for(Variant(), 64, name + std::to_string(i))});
      }
      return true;
    });
  }
  for (Child& child : children) child.finish();
  CHECK(read_choices(path).usable.size() == 13);
}

TEST_CASE("the tuner's candidates fit, and cover the forms of backward and the splits") {
  const Space space(Variant().mask("causal"), kShape, "sm_90a");
  const auto any = [&](const PlanOptions& pass, const auto& wanted) {
    const std::vector<PlanOptions> all = space.neighbours(space.pinned(pass));
    for (const PlanOptions& options : all) CHECK_NOTHROW((void)space.units(options));
    return std::ranges::any_of(all, wanted);
  };
  CHECK(any({}, [](const PlanOptions& x) { return x.config.at("forward.tile_queries") == 192; }));
  CHECK(any({.forward = false, .backward = true},
            [](const PlanOptions& x) { return x.config.contains("backward_dq.tile_keys"); }));
  CHECK(any({.forward = false, .decode = true},
            [](const PlanOptions& x) { return x.num_splits == 8; }));
}

TEST_CASE(
    "results are alike if they differ by rounding, but not by one row, a NaN or an infinity") {
  std::vector<double> expected(1 << 16);
  for (std::size_t i = 0; i < expected.size(); ++i) expected[i] = std::sin(static_cast<double>(i));
  expected[5] = -HUGE_VAL;
  std::vector<double> rounded = expected;
  for (double& x : rounded) x *= 1 + 0x1p-8;
  CHECK(alike(expected, rounded, 0.02));
  for (const auto& [start, count, value] :
       {std::tuple(640, 64, 0.0), {9, 1, NAN}, {5, 1, 0.0}, {6, 1, HUGE_VAL}}) {
    std::vector<double> wrong = rounded;
    std::fill_n(wrong.begin() + start, count, value);
    CHECK_FALSE(alike(expected, wrong, 0.02));
  }
}

/// An entry of a little over 1 KiB that was last used `days` ago.
void add_entry(const Store& store, std::uint64_t number, int days) {
  store.write({1, number}, {std::string(1024, 'x')});
  const timespec then{std::time(nullptr) - days * 86400, 0};
  utimensat(AT_FDCWD, store.path_of({1, number}).c_str(), std::array{then, then}.data(), 0);
}

std::string numbers_in(const Store& store) {
  std::string text;
  for (const Store::File& file : store.entries()) text += std::to_string(file.key.low);
  return text;
}

TEST_CASE("the size limit evicts the least recently used kernels, and never warmed ones") {
  const Sandbox sandbox;
  const Store store(sandbox.path());
  for (const int number : {1, 2, 3, 4}) add_entry(store, number, number);
  store.add_warmed({{1, 4}});
  Child([&] {
    setenv("FLASHJIT_CACHE_LIMIT", " 2.5 KiB", 1);
    Cache cache(sandbox.path());
    for (const std::uint64_t number : {3, 5}) {
      cache.get({1, number}, "kernel", [] { return CacheEntry{std::string(1024, 'x')}; });
    }
    return true;
  }).finish();
  std::string left = numbers_in(store);
  std::ranges::sort(left);
  CHECK(left == "345");
  for (const char* size : {"5 GB of it", "-1", "M", "nan"}) {
    CHECK_THROWS_WITH_AS(prune_cache(sandbox.path(), {size}), Contains("such as 500M"),
                         InvalidArgument);
  }
}

TEST_CASE("verifying, pruning and clearing touch only the cache's own files") {
  const Sandbox sandbox;
  const Store store(sandbox.path());
  for (const int number : {1, 2, 3, 4, 5}) add_entry(store, number, 10 * number);
  store.add_warmed({{1, 5}, {1, 6}});
  overwrite(store.path_of({1, 1}), "cut");
  const std::vector<std::string> foreign{sandbox.path() + "/notes",
                                         store.entries_folder() + "/my.unfinished",
                                         store.path_of({1, 7}) + ".bak"};
  for (const std::string& path : foreign) {
    overwrite(path, "mine");
    utimensat(AT_FDCWD, path.c_str(), std::array<timespec, 2>{}.data(), 0);
  }
  REQUIRE(symlink(foreign[0].c_str(), store.path_of({1, 8}).c_str()) == 0);

  const std::vector<CachedKernel> kernels = inspect_cache(sandbox.path()).kernels;
  REQUIRE(kernels.size() == 6);
  CHECK(kernels.front().state == CachedKernel::State::damaged);
  CHECK(kernels.back().state == CachedKernel::State::missing);
  CHECK(prune_cache(sandbox.path(), {.max_idle_seconds = 35 * 86400}).kernels == 2);
  CHECK(numbers_in(store) == "235");
  prune_cache(sandbox.path(), {"2k"});
  CHECK(numbers_in(store) == "25");
  CHECK(clear_cache(sandbox.path()).kernels == 2);
  CHECK(inspect_cache(sandbox.path()).kernels.empty());
  for (const std::string& path : foreign) CHECK(read_file(path) == "mine");
  CHECK(read_file(store.path_of({1, 8})) == "mine");
}

}  // namespace
}  // namespace flashjit::test
