#include <cmath>
#include <limits>
#include <map>
#include <thread>

#include "generator/expr/value.hpp"
#include "tests/language/helpers.hpp"

using namespace flashjit::dsl;
using flashjit::Expr;
using flashjit::ValueType;
using flashjit::Variant;
using flashjit::test::check_same;
namespace detail = flashjit::detail;

namespace {

constexpr std::int64_t kMin = std::numeric_limits<std::int64_t>::min();
constexpr std::int64_t kMax = std::numeric_limits<std::int64_t>::max();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Made before main, and destroyed after it.
const Variant kStatic = Variant{}.mask("window(3, 0)").score(softcap(30));

/// Every variable that is not listed is 0, and every input is `table`.
detail::Value evaluate(const Expr& expr, const std::map<std::string_view, int>& variables,
                       const std::vector<int>& table = {}) {
  std::map<const detail::Node*, detail::Value> values;
  for (const Expr& part : detail::topological_order({&expr, 1})) {
    const detail::Node& node = detail::node_of(part);
    std::vector<detail::Value> operands;
    operands.reserve(node.operands.size());
    for (const Expr& operand : node.operands)
      operands.push_back(values.at(&detail::node_of(operand)));
    if (node.op == detail::Op::variable) {
      const auto found = variables.find(detail::variable_name(node.variable));
      const int value = found == variables.end() ? 0 : found->second;
      values[&node] = {value, static_cast<float>(value)};
    } else if (node.op == detail::Op::load) {
      values[&node] = {table.at(operands.back().integer), 0};
    } else {
      values[&node] = detail::apply(node, operands);
    }
  }
  return values.at(&detail::node_of(expr));
}

/// A row for each query, with '#' for the keys that it sees.
std::string picture(const Expr& mask, int rows, int columns, const std::vector<int>& table = {}) {
  std::string text;
  for (int row = 0; row < rows; ++row) {
    if (row > 0) text += ' ';
    for (int column = 0; column < columns; ++column) {
      const auto value =
          evaluate(mask, {{"q", row}, {"kv", column}, {"q_len", rows}, {"kv_len", columns}}, table);
      text += value.integer != 0 ? '#' : '.';
    }
  }
  return text;
}

}  // namespace

TEST_CASE("integers wrap, floor and never trap") {
  check_same(Expr(kMax) + 1, kMin);
  check_same(Expr(kMax) * 2, -2);
  check_same(-Expr(kMin), kMin);
  check_same(abs(Expr(kMin)), kMin);
  check_same(floor_div(-7, 2), -4);
  check_same(floor_div(7, -2), -4);
  check_same(floor_div(-8, -2), 4);
  check_same(Expr(-7) % 3, 2);
  check_same(Expr(7) % -3, -2);
  check_same(floor_div(7, 0), 0);
  check_same(Expr(7) % 0, 0);
  check_same(floor_div(kMin, -1), kMin);
  check_same(Expr(kMin) % -1, 0);
  check_same(Expr(1) << 200, kMin);
  check_same(Expr(5) << -1, 5);
  check_same(Expr(-8) >> 200, -1);
  check_same(pow(Expr(3), 39), 4052555153018976267);
}

TEST_CASE("floats follow Python's floor and fp32's limits") {
  check_same(Expr(7) / 2, 3.5);
  check_same(Expr(1) / 0, inf);
  check_same(floor_div(1.0, 0.1), 9.0);
  check_same(floor_div(-7.5, 2), -4.0);
  check_same(Expr(-7.5) % 2, 0.5);
  check_same(Expr(4.0) % -2, -0.0);
  check_same(Expr(1.0) % 0, kNan);
  check_same(pow(Expr(2), -1), 0.5);
  check_same(min(kNan, 1), 1.0);
  check_same(max(1, kNan), 1.0);
  check_same(Expr(kNan) == kNan, false);
  check_same(Expr(kNan) != kNan, true);
  check_same(to_int(-2.9), -2);
  check_same(to_int(1e30), kMax);
  check_same(to_int(-inf), kMin);
  check_same(to_int(kNan), 0);
  check_same(sigmoid(0), 0.5);
  check_same(sigmoid(-200), 0.0);
  check_same(sigmoid(200), 1.0);
  CHECK_REFUSED(Expr(1e39), "does not fit fp32");
}

TEST_CASE("types widen, and a wrong one is refused") {
  check_same(Expr(true) + true, 2);
  check_same(~Expr(true), false);
  check_same(~Expr(5), -6);
  check_same(Expr(true) & 3, 1);
  CHECK((q / kv).type() == ValueType::real);
  CHECK(where(q < kv, q, 0.5).type() == ValueType::real);
  CHECK(where(q < kv, q < 1, false).type() == ValueType::boolean);
  CHECK_REFUSED(q && q < kv, "write `x != 0`");
  CHECK_REFUSED(!score, "got a float");
  CHECK_REFUSED(where(q, 1, 2), "condition of 'where'");
  CHECK_REFUSED(score & 1, "'&' needs integers");
  CHECK_REFUSED(input<int>("ids")(q / 2), "index 1 of the input 'ids' is a float");
  CHECK_REFUSED(input<int>("ids")(q, kv), "has rank 1, but is given 2 indices");
  CHECK_REFUSED(input<int>("ids", 5), "expected 1 to 4");
  CHECK_REFUSED(input<int>("a b"), "cannot name an input");
  CHECK_REFUSED(scalar<int>("kv"), "word of the language");
  CHECK_REFUSED(scalar<std::int64_t>("n", kMax), "fits 32 bits");
}

TEST_CASE("only exact simplifications are made") {
  check_same(true && q < kv, q < kv);
  check_same(q < kv || true, true);
  check_same(where(true, q, 0.5), to_float(q));
  check_same((q + 0) * 1, q);
  check_same(score - 0, score);
  check_same(!!(q < kv), q < kv);
  check_same(q > kv, kv < q);
  CHECK(detail::node_of(score * 0).op == detail::Op::multiply);
  CHECK(detail::node_of(score + 0).op == detail::Op::add);
  CHECK(detail::node_of(score - -0.0).op == detail::Op::subtract);
  CHECK(detail::node_of(score == score).op == detail::Op::equal);
}

TEST_CASE("the library's masks") {
  const auto ids = input<int>("ids");
  CHECK(picture(causal(), 2, 5) == "####. #####");
  CHECK(picture(causal(), 4, 2) == ".. .. #. ##");
  CHECK(picture(causal_top_left(), 2, 5) == "#.... ##...");
  CHECK(picture(window(1, 1), 3, 5) == ".###. ..### ...##");
  CHECK(picture(window(0, -1), 2, 3) == ".## ..#");
  CHECK(picture(window(kMax, kMax), 2, 3) == "### ###");
  CHECK(picture(window(q_len - 3, 0), 2, 3) == "##. ###");
  CHECK(picture(window(0, 0) || sink_tokens(1), 2, 4) == "#.#. #..#");
  CHECK(picture(chunks(2), 3, 4) == "##.. ..## ..##");
  CHECK(picture(prefix(2), 4, 4) == "##.. ##.. ###. ####");
  CHECK(picture(key_padding(ids), 1, 4, {3}) == "###.");
  CHECK(picture(same_document(ids), 3, 3, {0, 1, 1}) == "#.. .## .##");
  CHECK(picture(same_document(ids), 1, 3, {0, 1, 1}) == ".##");
  check_same(same_document(ids, input<int>("keys", 2)),
             ids(q_start + q) == input<int>("keys", 2)(batch, kv));
  check_same(window(-1, 0), causal());
  check_same(kStatic.mask(), window(3, 0));
  CHECK_REFUSED(window(1.5, 0), "expected an integer");
  CHECK_REFUSED(chunks(0), "at least 1");
}

TEST_CASE("the library's score functions") {
  const auto at = [](const Expr& expr) {
    return evaluate(expr, {{"score", 8}, {"q", 1}, {"kv", 0}, {"q_len", 2}, {"kv_len", 4}}).real;
  };
  CHECK(at(alibi(0.5)) == 6.5F);
  CHECK(at(alibi(0.5, softcap(4))) == doctest::Approx(4 * std::tanh(2.0) - 1.5));
  check_same(softcap(30), 30 * tanh(score / 30));
  check_same(add_bias(input<float>("b", 3)), score + input<float>("b", 3)(head, q, kv));
  CHECK_REFUSED(softcap(0), "above 0");
}

TEST_CASE("deep and heavily shared graphs need no stack and linear time") {
  Expr shared = q;
  for (int i = 0; i < 200; ++i) shared = shared * shared;
  CHECK(detail::topological_order({&shared, 1}).size() == 201);
  check_same(Variant{}.mask((shared < kv).str()).mask(), shared < kv);

  Expr deep = q;
  for (int i = 0; i < 100'000; ++i) deep = deep + kv;
  CHECK(detail::depth_of(deep) == 100'001);
  CHECK(detail::depends_on(deep, detail::Variable::q));
  CHECK_FALSE(detail::depends_on(deep, detail::Variable::head));
  CHECK_REFUSED(Variant{}.score(deep), "at most 4096");
}

TEST_CASE("threads that make and drop equal graphs get the same nodes") {
  const auto graph = [](int i) { return abs(q - kv) % (i % 7 + 2) < i % 3; };
  std::vector<Expr> results(4, false);
  {
    std::vector<std::jthread> threads;
    threads.reserve(results.size());
    for (Expr& result : results) {
      threads.emplace_back([&] {
        for (int i = 0; i <= 1000; ++i) result = graph(i);
      });
    }
  }
  for (const Expr& result : results) check_same(result, graph(1000));
}
