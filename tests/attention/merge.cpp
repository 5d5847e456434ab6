// Engine::merge.
#include <cmath>

#include "tests/attention/common.hpp"
#include "tests/support/peaks.hpp"

namespace flashjit::test {
namespace {

using doctest::Contains;

struct Result {
  Result(DType dtype, const Extents& shape, const Extents& numbers)
      : out(engine(), dtype, shape),
        lse(engine(), fp32, numbers),
        residual(engine(), fp32, numbers) {}

  [[nodiscard]] Partial device() const { return {out.device(), lse.device(), residual.device()}; }
  [[nodiscard]] Partial uploaded() const {
    for (const Array& array : {out, lse, residual}) array.upload();
    return device();
  }

  Array out, lse, residual;
};

/// Three tokens of two heads.
Result constant(double value, double lse, double residual = 0, DType dtype = fp32) {
  Result result(dtype, {3, 2, 72}, {2, 3});
  result.out.fill(value);
  result.lse.fill(lse);
  result.residual.fill(residual);
  return result;
}

void merge(const std::vector<Partial>& parts, const Result& into) {
  const auto [out, lse, residual] = into.device();
  engine().merge({parts, out, lse, residual, Layout::thd});
  engine().synchronize();
  for (const Array& array : {into.out, into.lse, into.residual}) {
    array.fetch();
    CHECK(array.unchanged());
  }
}

bool all_near(const Array& array, double value) {
  return largest_difference(array.values(), std::vector(array.values().size(), value)) <=
         1e-6 * std::max(std::abs(value), 1.0);
}

}  // namespace

TEST_SUITE_BEGIN("small");

TEST_CASE("merged parts agree with attention over all their keys") {
  for (const auto& [count, layout] :
       {std::pair{2, Layout::bshd}, {5, Layout::bhsd}, {16, Layout::bshd}}) {
    CAPTURE(count);
    Problem p(shared::full().layout(layout),
              {.batch = 2, .heads = 3, .seq_q = 19, .seq_k = 160, .backward = false});
    impose({Peaks::Kind::retrieved, 12}, p);
    p.upload();
    const ForwardArguments whole = p.forward_arguments();
    const Buffer workspace = p.engine.allocate(p.plan().workspace_bytes());
    std::vector<Result> results;
    MergeArguments arguments{.out = whole.out, .lse = whole.lse, .layout = layout};
    for (int i = 0; i < count; ++i) {
      const Partial part = results.emplace_back(fp32, p.out.shape(), p.lse.shape()).device();
      ForwardArguments call = whole;
      for (Tensor* keys : {&call.k, &call.v})
        *keys = keys->slice(layout == Layout::bhsd ? 2 : 1, i * 160 / count, 160 / count);
      call.out = part.out;
      call.lse = part.lse;
      call.lse_residual = part.lse_residual;
      p.plan().forward(call, workspace);
      arguments.parts.push_back(part);
    }
    p.engine.merge(arguments);
    p.engine.synchronize();
    p.collect({{"out", p.out}, {"lse", p.lse}});
    const check::Reference reference = p.reference();
    CHECK(reference.compare("out", p.out.host()).passed());
    CHECK(reference.compare("lse", p.lse.host()).passed());
  }
}

TEST_CASE("a merge takes any types, never reads an empty part, and may replace a part") {
  const Result first = constant(1, 0);
  const Result second = constant(5, std::log(3), 0, bf16);
  const Result empty = constant(NAN, kMinusInfinity, NAN, fp16);
  merge({empty.uploaded(), first.uploaded(), second.uploaded()}, first);
  CHECK(all_near(first.out, 4));
  CHECK(all_near(first.lse, std::log(4)));

  merge({empty.device(), empty.device()}, second);
  CHECK(all_equal(second.out, 0));
  CHECK(all_equal(second.lse, kMinusInfinity));
  CHECK(all_equal(second.residual, 0));

  const Result broken = constant(1, NAN);
  merge({empty.device(), broken.uploaded()}, first);
  CHECK(std::isnan(first.out.values()[0]));
}

TEST_CASE("a merge of large log-sum-exps goes by their residuals, and is refused without") {
  const Result two_keys = constant(0, -1e9, std::log(2));
  const Result one_key = constant(3, -1e9);
  const Result visible = constant(8, 0);
  const Result result = constant(0, 0);
  merge({two_keys.uploaded(), one_key.uploaded()}, result);
  CHECK(all_near(result.out, 1));
  CHECK(all_near(result.residual, std::log(3)));

  const Partial bare{one_key.out.device(), one_key.lse.device()};
  CHECK_THROWS_WITH_AS(merge({two_keys.device(), bare}, result),
                       Contains("part 1 of a merge has the log-sum-exp -1"), InvalidArgument);
  merge({bare, visible.uploaded()}, result);
  CHECK(all_near(result.out, 8));
  // Alone it is right, but what it lacks is still lacking in the next merge.
  merge({bare}, result);
  CHECK(all_near(result.out, 3));
  CHECK_THROWS_WITH_AS(merge({result.device(), two_keys.device()}, visible),
                       Contains("part 0 of a merge"), InvalidArgument);
}

TEST_CASE("a merge names a wrong argument") {
  const Result result = constant(0, 0);
  const Result other = constant(0, 0);
  const Partial part = other.device();
  const auto refused = [&](const std::vector<Partial>& parts, const char* message) {
    CHECK_THROWS_WITH_AS(merge(parts, result), Contains(message), InvalidArgument);
  };
  refused({}, "there are 0 parts; expected from 1 to 16");
  refused(std::vector(17, part), "there are 17 parts");
  refused({part, {part.out}}, "parts[1].lse is missing");
  refused({{part.out.slice(0, 0, 2), part.lse}}, "parts[0].out has the shape [2, 2, 72]");
  Partial retyped = result.device();
  retyped.out.dtype = bf16;
  refused({retyped}, "parts[0].out starts at the same address as out");
}

TEST_SUITE_END();

}  // namespace flashjit::test
