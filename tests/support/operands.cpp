#include "tests/support/operands.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include <doctest/doctest.h>
#include <fmt/core.h>

#include "support/environment.hpp"

namespace flashjit::test {
namespace {

/// Processes that share the folder FLASHJIT_TEST_LOCKS take turns with like variants, so that one
/// compiles and the others find its kernels.
class CompileTurn {
 public:
  CompileTurn(const Variant& variant, const PlanOptions& options) {
    const std::string folder = detail::environment("FLASHJIT_TEST_LOCKS");
    if (folder.empty()) return;
    const std::size_t hash =
        std::hash<std::string>()(variant.scale(1).sinks(false).layout(Layout::bshd).to_json());
    const std::string path = fmt::format("{}/{:x}-{}", folder, hash, options.decode);
    file_ = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    flock(file_, LOCK_EX);  // a failure costs only a compile
  }
  ~CompileTurn() {
    if (file_ >= 0) close(file_);
  }
  CompileTurn(const CompileTurn&) = delete;
  CompileTurn& operator=(const CompileTurn&) = delete;

 private:
  int file_ = -1;
};

}  // namespace

Tensor on(Side side, const Array& array) {
  return side == Side::host ? array.host() : array.device();
}

std::vector<InputBinding> bindings(Side side, const std::map<std::string, Array>& arrays) {
  std::vector<InputBinding> list;
  list.reserve(arrays.size());
  for (const auto& [name, array] : arrays) list.emplace_back(name, on(side, array));
  return list;
}

Operands::Operands(Variant variant, const Engine& engine, std::uint64_t seed)
    : engine(engine), variant(std::move(variant)), seed_(seed) {}

Array& Operands::input(const std::string& name, const Extents& shape) {
  const std::vector<Input> declared = variant.inputs();
  const auto found = std::ranges::find(declared, name, &Input::name);
  REQUIRE_MESSAGE((found != declared.end()), "the variant has no input ", name);
  Array& array = inputs[name] = Array(engine, found->dtype(), shape);
  array.fill_normal(seed_ * 100 + 50 + (found - declared.begin()));
  return array;
}

void Operands::make_descales(std::int64_t sequences, std::int64_t kv_heads,
                             const std::vector<int>& ids) {
  const auto make = [&](DType dtype, std::int64_t offset) {
    if (size_of(dtype) != 1) return Array();
    Array descale(engine, fp32, {sequences, kv_heads});
    descale.generate([&](const Extents& at) {
      const std::int64_t id = ids.empty() ? at[0] : ids[at[0]];
      return 0.4137 + 0.0931 * static_cast<double>((id * 3 + at[1] * 5 + offset) % 11);
    });
    return descale;
  };
  q_descale = make(variant.dtype(), 2);
  k_descale = make(variant.key_dtype(), 9);
  v_descale = variant.values_in_keys() ? Array() : make(variant.value_dtype(), 4);
}

void Operands::draw_list(Array& list, Array& lengths, const Extents& shape, std::int64_t width,
                         bool counted, std::mt19937_64& random,
                         const std::function<std::int64_t(const Extents&)>& blocks_at) const {
  const Array drawn(engine, DType::int32, shape);
  std::vector<double> entries;
  drawn.generate([&](const Extents& at) {
    const std::int64_t blocks = blocks_at(at);
    const std::int64_t length = random() % 2 == 0 ? width : random() % (width + 1);
    for (std::int64_t i = 0; i < width; ++i) {
      const bool pads = blocks == 0 || i >= length || random() % 5 == 0;
      const double padding =
          counted && i >= length ? 1 << 30 : -1 - static_cast<int>(random() % 3 * 1000);
      entries.push_back(pads ? padding : static_cast<double>(random() % blocks));
    }
    return static_cast<double>(length);
  });
  lengths = counted ? drawn : Array();
  Extents whole = shape;
  whole.push_back(width);
  list = {engine, DType::int32, whole};
  list.set(entries);
}

Descales Operands::descales(Side side) const {
  return {on(side, q_descale), on(side, k_descale), on(side, v_descale)};
}

PlanOptions& Operands::options() {
  plan_.reset();
  return options_;
}

const Plan& Operands::plan() {
  Shape shape = planned_shape();
  for (std::int64_t* extent : {&shape.batch, &shape.seq_q, &shape.seq_k}) {
    *extent = std::max<std::int64_t>(*extent, 1);
  }
  if (!plan_) {
    const CompileTurn turn(variant, options_);
    plan_ = engine.plan(variant, shape, options_);
  }
  return *plan_;
}

std::map<std::string, Array> Operands::outputs() const {
  std::map<std::string, Array> all{{"out", out}, {"lse", lse}};
  if (max_score.given()) all["max_score"] = max_score;
  return all;
}

std::map<std::string, Array> Operands::arrays() const {
  std::map<std::string, Array> all = results();
  all.merge(own_arrays());
  all.insert({{"q", q}, {"k", k}, {"v", v}, {"sinks", sinks}, {"cu_seqlens_q", cu_seqlens_q}});
  all.insert({{"q_descale", q_descale}, {"k_descale", k_descale}, {"v_descale", v_descale}});
  for (const auto& [name, array] : inputs) all["input " + name] = array;
  return all;
}

void Operands::upload() const {
  for (const auto& entry : arrays()) entry.second.upload();
}

void Operands::collect(const std::map<std::string, Array>& written) const {
  for (const auto& entry : written) entry.second.fetch();
  for (const auto& entry : arrays()) {
    CHECK_MESSAGE(entry.second.unchanged(), "a stray write in or next to ", entry.first);
  }
}

void Operands::check_results(const check::Reference& reference) const {
  const Shape shape = planned_shape();
  const std::string problem = fmt::format(
      "{} x {} x {} {}/{}, batch {}, heads {}/{}, lengths {} and {}, mask {}, score {}",
      name_of(variant.dtype()), name_of(variant.key_dtype()), name_of(variant.value_dtype()),
      variant.head_dim(), variant.value_head_dim(), shape.batch, shape.heads, shape.kv_heads,
      shape.seq_q, shape.seq_k, variant.mask().str(), variant.score().str());
  INFO(problem);
  for (const auto& entry : results()) {
    const check::Comparison comparison = reference.compare(entry.first, entry.second.host());
    CHECK_MESSAGE(comparison.passed(), comparison.str());
  }
}

}  // namespace flashjit::test
