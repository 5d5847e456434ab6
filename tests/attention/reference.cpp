// The judge itself: hand-worked values, finite differences and the accuracy rule. Needs no device.
#include <cmath>
#include <numeric>

#include "tests/attention/common.hpp"

namespace flashjit::test {
namespace {

using Values = std::vector<double>;

Tensor doubles(const Values& values, const Extents& shape) {
  return {values.data(), DType::fp64, shape};
}

Values normal(std::int64_t count, std::uint64_t seed) {
  Values values(count);
  check::fill_normal(doubles(values, {count}), seed);
  // On a coarse grid, so that small steps stay exact in fp32.
  for (double& value : values) value = std::round(value * 256) / 256;
  return values;
}

/// One query of zeros over `keys` keys whose values are their indices.
struct Probe {
  explicit Probe(const Variant& variant, std::int64_t keys = 4)
      : zeros(keys * 8), indices(keys * 8), reference(run(variant.head_dim(8), keys)) {}

  check::Reference run(const Variant& variant, std::int64_t keys) {
    for (std::size_t i = 0; i < indices.size(); ++i) indices[i] = std::floor(double(i) / 8);
    return {variant, ForwardArguments{.q = doubles(zeros, {1, 1, 1, 8}),
                                      .k = doubles(zeros, {1, keys, 1, 8}),
                                      .v = doubles(indices, {1, keys, 1, 8})}};
  }
  [[nodiscard]] double first(const std::string& name) const {
    return check::read(reference.exact(name))[0];
  }

  Values zeros, indices;
  check::Reference reference;
};

/// The value of an integer expression at kv = 0, which the constant folder cannot know.
double value_of(const Expr& expr) {
  return Probe(Variant().score(dsl::to_float(expr)), 1).first("lse");
}

double dot(const Tensor& a, const Values& b) {
  const Values values = check::read(a);
  return std::inner_product(b.begin(), b.end(), values.begin(), 0.0);
}

}  // namespace

TEST_SUITE_BEGIN("reference");

TEST_CASE("narrow types round to nearest, ties to even") {
  const auto stored = [](DType dtype, double value) {
    std::uint16_t bits = 0;
    check::write(Values{value}, Tensor(&bits, dtype, {1}));
    return Values{double(bits), check::read(Tensor(&bits, dtype, {1}))[0]};
  };
  CHECK(stored(bf16, 1 + 0x1p-8) == Values{0x3f80, 1});
  CHECK(stored(bf16, -1 - 0x3p-8) == Values{0xbf82, -1 - 0x1p-6});
  CHECK(stored(fp16, 65519) == Values{0x7bff, 65504});
  CHECK(stored(fp16, -65520) == Values{0xfc00, kMinusInfinity});
  CHECK(stored(fp16, 0x3p-25) == Values{2, 0x1p-23});
  CHECK(std::isnan(stored(fp16, std::nan(""))[1]));
}

TEST_CASE("fp8 rounds to nearest, ties to even, and saturates") {
  const auto stored = [](DType dtype, double value) {
    std::uint8_t bits = 0;
    check::write(Values{value}, Tensor(&bits, dtype, {1}));
    return Values{double(bits), check::read(Tensor(&bits, dtype, {1}))[0]};
  };
  CHECK(stored(e4m3, 1 + 0x1p-4) == Values{0x38, 1});
  CHECK(stored(e4m3, -1 - 0x3p-4) == Values{0xba, -1.25});
  CHECK(stored(e4m3, 0x3p-10) == Values{2, 0x1p-8});
  CHECK(stored(e4m3, 1000) == Values{0x7e, 448});
  CHECK(stored(e5m2, 1.375) == Values{0x3e, 1.5});
  CHECK(stored(e5m2, 0x1p-16) == Values{1, 0x1p-16});
  CHECK(stored(e5m2, kMinusInfinity) == Values{0xfb, -57344});
  CHECK(std::isnan(stored(e4m3, std::nan(""))[1]));
  CHECK(std::isnan(stored(e5m2, std::nan(""))[1]));
}

TEST_CASE("the rule for fp8 stays tight over many keys") {
  const Probe probe(Variant().dtype(e4m3), 4096);
  const Values zeros(8);
  CHECK(probe.reference.compare("out", doubles(zeros, {1, 1, 1, 8})).allowance < 20);
}

TEST_CASE("decoding appends a rotated key to its page and attends to the request's rows") {
  // Pages of two rows; the request has page 2, then page 0. Every element of row j holds j.
  Values cache(48);
  for (std::size_t i = 0; i < cache.size(); ++i) cache[i] = std::floor(double(i) / 8);
  const std::array<int, 3> numbers{2, 2, 0};
  const Values zeros(8);
  const Values fresh{1, 2, 3, 4, 5, 6, 7, 8};
  const Values cos{1, 1, 1, 1, 0, 1};
  const Values sin{0, 0, 0, 0, 1, 0};
  const Values two{2};
  DecodeArguments call{.q = doubles(zeros, {1, 1, 1, 8}),
                       .cache = {.k = doubles(cache, {3, 2, 1, 8}),
                                 .v = doubles(cache, {3, 2, 1, 8}),
                                 .lengths = Tensor(numbers.data(), DType::int32, {1}),
                                 .page_table = Tensor(&numbers[1], DType::int32, {1, 2})},
                       .k_new = doubles(fresh, {1, 1, 1, 8}),
                       .v_new = doubles(fresh, {1, 1, 1, 8}),
                       .rotary = {doubles(cos, {3, 2}), doubles(sin, {3, 2})},
                       .descales = {.v = doubles(two, {1, 1})}};
  const auto first = [&](const std::string& name) {
    Values values = check::read(check::Reference(Variant().head_dim(8), call).exact(name));
    values.resize(5);
    return values;
  };
  CHECK(first("k_cache") == Values{-2, 1, 3, 4, 5});
  CHECK(first("out")[2] == doctest::Approx(2.0 * (4 + 5 + 3) / 3));
  CHECK(first("lse")[0] == doctest::Approx(std::log(3)));
  call.rotary.interleaved = false;
  CHECK(first("k_cache") == Values{-3, 2, 1, 4, 5});

  const check::Reference reference(Variant().head_dim(8), call);
  Values after = check::read(reference.exact("v_cache"));
  CHECK(reference.compare("v_cache", doubles(after, {3, 2, 1, 8})).passed());
  after[20] += 1e-9;
  CHECK_FALSE(reference.compare("v_cache", doubles(after, {3, 2, 1, 8})).passed());
}

TEST_CASE("the evaluator follows the language's integer rules") {
  using dsl::kv;
  CHECK(value_of(dsl::floor_div(kv - 7, 2)) == -4);
  CHECK(value_of((kv + 7) % -3) == -2);
  CHECK(value_of(dsl::floor_div(5, kv) + 5 % kv) == 0);
  CHECK(value_of((kv + 1) << (kv + 200)) == -0x1p63);
  CHECK(value_of((kv + 3) >> (kv - 1)) == 3);
  CHECK(value_of(dsl::to_int(kv - 2.75)) == -2);
  CHECK(value_of(dsl::to_int(kv / kv)) == 0);
  CHECK(value_of(dsl::to_int(1 / kv)) == 0x1p63);
  CHECK(value_of(dsl::to_int((kv + 16777216) + 1.0)) == 16777216);
}

TEST_CASE("equal scores give the mean of the visible values") {
  const Probe probe(Variant().mask(dsl::window(3, 0)), 8);
  CHECK(probe.first("out") == 5.5);
  CHECK(probe.first("lse") == doctest::Approx(std::log(4)).epsilon(1e-14));
}

TEST_CASE("every gradient matches a central difference") {
  using namespace dsl;
  const Input table = input<double>("table");
  const Variant variant = Variant()
                              .head_dim(8)
                              .mask(causal())
                              .score(softcap(2, score * table(kv - q)) + sin(table(head)) * kv)
                              .sinks(true)
                              .dropout(0.25);
  std::map<std::string, Values> data{{"dq", normal(48, 1)},
                                     {"dk", normal(32, 2)},
                                     {"dv", normal(32, 3)},
                                     {"dsinks", normal(2, 4)},
                                     {"d[table]", normal(3, 5)}};
  const Values dout = normal(48, 6);
  const Values dlse = normal(6, 7);
  const std::array<std::int64_t, 2> seed{11, 12};
  const BackwardArguments call{.q = doubles(data["dq"], {1, 3, 2, 8}),
                               .k = doubles(data["dk"], {1, 4, 1, 8}),
                               .v = doubles(data["dv"], {1, 4, 1, 8}),
                               .dout = doubles(dout, {1, 3, 2, 8}),
                               .dlse = doubles(dlse, {1, 2, 3}),
                               .sinks = doubles(data["dsinks"], {2}),
                               .dropout_seed = Tensor(seed.data(), DType::int64, {2}),
                               .inputs = {{table, doubles(data["d[table]"], {3})}},
                               .dinputs = {{table, Tensor()}}};
  const auto loss_with = [&](double& element, double step) {
    element += step;
    const check::Reference moved(variant, call, 1);
    element -= step;
    return dot(moved.exact("out"), dout) + dot(moved.exact("lse"), dlse);
  };
  const check::Reference reference(variant, call);
  for (auto& entry : data) {
    Values differences;
    for (double& element : entry.second) {
      differences.push_back((loss_with(element, 0x1p-16) - loss_with(element, -0x1p-16)) / 0x1p-15);
    }
    INFO(entry.first);
    CHECK(largest_difference(check::read(reference.exact(entry.first)), differences) < 1e-7);
  }
}

TEST_CASE("the rule fails a wrong element or a NaN, and says where") {
  const Probe probe(Variant(), 3);
  // The plain weights are bf16(1/3), whose sum over 0, 1 and 2 still rounds to 1.
  Values out(8, 1);
  const auto judged = [&] { return probe.reference.compare("out", doubles(out, {1, 1, 1, 8})); };
  CHECK(judged().passed());
  CHECK(judged().allowance < 1.1e-5);
  for (const double wrong : {1.0001, std::nan(""), kMinusInfinity}) {
    out[5] = wrong;
    CHECK_FALSE(judged().passed());
    CHECK(judged().worst == Extents{0, 0, 0, 5});
  }
}

TEST_CASE("minus infinity must match exactly") {
  const Probe probe(Variant().mask(dsl::kv < 0));
  CHECK(probe.reference.compare("lse", doubles({kMinusInfinity}, {1, 1, 1})).passed());
  CHECK_FALSE(probe.reference.compare("lse", doubles({-3e38}, {1, 1, 1})).passed());
}

TEST_CASE("an overflow in the plain implementation allows nothing extra") {
  const Values large(8, 200);
  const Tensor tensor = doubles(large, {1, 1, 1, 8});
  const check::Reference reference(Variant().dtype(fp16).head_dim(8),
                                   ForwardArguments{.q = tensor, .k = tensor, .v = tensor});
  CHECK(reference.compare("out", tensor).allowance < 0.02);  // fp16 has steps of 0.125 there
}

TEST_CASE("a wrong shape is refused by name") {
  const Values zeros(16);
  const ForwardArguments call{.q = doubles(zeros, {1, 1, 1, 8}),
                              .k = doubles(zeros, {1, 2, 1, 8}),
                              .v = doubles(zeros, {1, 1, 1, 8})};
  CHECK_THROWS_WITH_AS(check::Reference(Variant().head_dim(8), call),
                       "v has the shape [1, 1, 1, 8]; expected [1, 2, 1, 8]", InvalidArgument);
}

TEST_SUITE_END();

}  // namespace flashjit::test
