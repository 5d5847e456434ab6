// The accuracy rule against a model of a flash kernel, with and without faults. Needs no device.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/reference/elements.hpp"
#include "tests/attention/common.hpp"
#include "tests/support/peaks.hpp"

namespace flashjit::test {
namespace {

using Values = std::vector<double>;

/// What the weights are relative to when they are rounded, and what their product with V is
/// divided by.
enum class Way : std::uint8_t {
  true_maximum,
  stale_maximum,  ///< the fault: a dominant weight is rounded for P V, but summed as it was
  stale_maximum_and_rounded_sum,
};

const Engine& host() {
  static const Engine engine({.device = DeviceKind::cpu});
  return engine;
}

/// Sets the results of a problem with one head and no score function to a flash kernel's.
void model_flash_kernel(Problem& p, Way way, bool causal) {
  const auto rounded = [&](double x) { return detail::reference::round_to(p.variant.dtype(), x); };
  const std::int64_t width = p.variant.head_dim();
  const auto dot = [&](const double* a, const double* b) {
    float sum = 0;
    for (std::int64_t d = 0; d < width; ++d) sum += static_cast<float>(a[d] * b[d]);
    return double{sum};
  };
  const auto add = [&](double* sum, double factor, const double* x) {
    for (std::int64_t d = 0; d < width; ++d) sum[d] += factor * x[d];
  };
  const Values q = p.q.values(), k = p.k.values(), v = p.v.values(), dout = p.dout.values();
  Values out(q.size()), dq(q.size()), dk(k.size()), dv(v.size()), lse;
  for (std::int64_t row = 0; row < p.description.seq_q; ++row) {
    const std::int64_t at = row * width;
    Values scores(causal ? row + 1 : p.description.seq_k);
    for (std::int64_t key = 0; key < std::ssize(scores); ++key) {
      scores[key] = dot(&q[at], &k[key * width]) * p.variant.scale();
    }
    const double top =
        way == Way::true_maximum ? std::ranges::max(scores) : scores[scores.size() / 2];
    double sum = 0, rounded_sum = 0;
    for (std::int64_t key = 0; key < std::ssize(scores); ++key) {
      const double weight = std::exp(scores[key] - top);
      sum += weight;
      rounded_sum += rounded(weight);
      add(&out[at], rounded(weight), &v[key * width]);
    }
    const double divisor = way == Way::stale_maximum_and_rounded_sum ? rounded_sum : sum;
    for (std::int64_t d = 0; d < width; ++d) out[at + d] = rounded(out[at + d] / divisor);
    lse.push_back(top + std::log(sum));

    const double delta = std::inner_product(&dout[at], &dout[at] + width, &out[at], 0.0);
    for (std::int64_t key = 0; key < std::ssize(scores); ++key) {
      const double weight = std::exp(scores[key] - lse.back());
      const double ds = rounded(weight * (dot(&dout[at], &v[key * width]) - delta));
      add(&dv[key * width], rounded(weight), &dout[at]);
      add(&dq[at], ds * p.variant.scale(), &k[key * width]);
      add(&dk[key * width], ds * p.variant.scale(), &q[at]);
    }
  }
  p.out.set(out);
  p.lse.set(lse);
  p.dq.set(dq);
  p.dk.set(dk);
  p.dv.set(dv);
}

/// The names of the results that the rule refuses, each followed by a space.
std::string refused(const Problem& p, const check::Reference& reference) {
  std::string names;
  for (const auto& [name, array] : p.results()) {
    if (!reference.compare(name, array.host()).passed()) names += name + " ";
  }
  return names;
}

double error_norm(const Problem& p, const check::Reference& reference, const std::string& name) {
  const Values exact = check::read(reference.exact(name));
  const Values actual = p.results().at(name).values();
  double sum = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) sum += std::pow(actual[i] - exact[i], 2);
  return std::sqrt(sum);
}

}  // namespace

TEST_SUITE_BEGIN("reference");

TEST_CASE("the rule allows a dominant key's value no error in the last place") {
  Problem p(Variant().head_dim(64), {.seq_q = 64}, host());
  impose({Peaks::Kind::sink, 18}, p);
  p.v.generate([](const Extents& at) { return at[1] == 0 ? 1.875 : 0; });
  p.dout.fill(1);
  const check::Reference reference = p.reference();
  model_flash_kernel(p, Way::stale_maximum, false);
  CHECK(refused(p, reference) == "dk dq out ");

  model_flash_kernel(p, Way::true_maximum, false);
  CHECK(refused(p, reference) == "");
  CHECK(reference.compare("out", p.out.host()).allowance < 0x1p-8);
  CHECK(reference.compare("dq", p.dq.host()).allowance < 0.1);
}

TEST_CASE("the rule refuses a stale maximum that rounds a dominant weight, and only that") {
  using enum Peaks::Kind;
  for (const Peaks peaks :
       {Peaks{sink, 16}, Peaks{sink, 12}, Peaks{retrieved, 16}, Peaks{diagonal, 12}}) {
    INFO(peaks.str());
    Problem p(Variant().head_dim(64).mask("causal"), {.seq_q = 200}, host());
    impose(peaks, p);
    const check::Reference reference = p.reference();
    model_flash_kernel(p, Way::stale_maximum_and_rounded_sum, true);
    CHECK(refused(p, reference) == "");
    model_flash_kernel(p, Way::true_maximum, true);
    CHECK(refused(p, reference) == "");
    const double right = error_norm(p, reference, "dq");
    model_flash_kernel(p, Way::stale_maximum, true);
    CHECK(refused(p, reference).ends_with(peaks.amount == 16 ? "dk dq out " : "dq out "));
    // The lower peaks show that even a fault of this size is found.
    if (peaks.amount < 16) CHECK(error_norm(p, reference, "dq") < 1.6 * right);
  }
}

TEST_CASE("with a single key the rule allows dq and dk only rounding error") {
  Problem p(Variant().head_dim(128), {.seq_q = 300, .seq_k = 1}, host());
  const check::Reference reference = p.reference();
  model_flash_kernel(p, Way::true_maximum, false);
  CHECK(refused(p, reference) == "");
  p.dq.slice(1, 7, 1).fill(1e-4);
  p.dk.fill(1e-3);
  CHECK(refused(p, reference) == "dk dq ");
}

TEST_CASE("over few elements the rule does not depend on the plain implementation's luck") {
  int lucky = 0;
  for (unsigned seed = 1; seed <= 200; ++seed) {
    Problem p(Variant().head_dim(8), {.seq_q = 1, .seq_k = 2, .seed = seed}, host());
    const check::Reference reference = p.reference(1);
    model_flash_kernel(p, Way::true_maximum, false);
    CHECK(refused(p, reference) == "");
    const check::Comparison dq = reference.compare("dq", p.dq.host());
    lucky += dq.error > 3 * dq.plain_error + 1e-5 ? 1 : 0;
    CHECK(dq.allowance < 0.1);
  }
  CHECK(lucky > 10);
}

TEST_CASE("a huge bias on a whole row buys no allowance") {
  Problem p(Variant().head_dim(8).score("score - 1e9"), {.seq_q = 1, .seq_k = 4}, host());
  p.q.fill(0);
  p.dout.fill(1);
  const check::Reference reference = p.reference();
  p.dv.fill(0.25);
  CHECK(reference.compare("dv", p.dv.host()).passed());
  p.dv.fill(0.26);
  CHECK_FALSE(reference.compare("dv", p.dv.host()).passed());
}

TEST_CASE("peaked problems have their peaks") {
  using enum Peaks::Kind;
  const Variant variant = Variant().head_dim(256).layout(Layout::bhsd);
  // The mean log-sum-exp, which over 32 normal scores is 4.
  for (const auto& [peaks, lse] : {std::pair{Peaks{sink, 16}, 16},
                                   {{retrieved, 16}, 16},
                                   {{diagonal, 16}, 16},
                                   {{large, 8}, 17},
                                   {{drift, 48}, 23}}) {
    const Peaks chosen = peaks;
    INFO(chosen.str());
    Problem p(variant, {.heads = 8, .kv_heads = 2, .seq_q = 4, .seq_k = 32}, host());
    Decoding d(
        variant,
        {.heads = 8, .kv_heads = 2, .lengths = {28}, .queries = {4}, .fresh = {4}, .page_size = 8},
        host());
    impose(peaks, p);
    impose(peaks, d);
    for (const check::Reference& reference :
         {p.reference(), check::Reference(variant, d.arguments(Side::host))}) {
      const Values all = check::read(reference.exact("lse"));
      CHECK(std::abs(std::reduce(all.begin(), all.end()) / 32 - lse) < 2);
    }
  }
}

TEST_SUITE_END();

}  // namespace flashjit::test
