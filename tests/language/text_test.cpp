#include <algorithm>
#include <bit>
#include <limits>
#include <random>

#include "generator/expr/operations.hpp"
#include "tests/language/helpers.hpp"

using namespace flashjit::dsl;
using flashjit::Expr;
using flashjit::ValueType;
using flashjit::Variant;
using flashjit::test::check_same;
namespace detail = flashjit::detail;

namespace {

Expr mask_of(std::string_view text) { return Variant{}.mask(text).mask(); }
Expr score_of(std::string_view text) { return Variant{}.score(text).score(); }

std::string inputs_of(const Variant& variant) {
  std::string text;
  for (const auto& input : variant.inputs()) {
    text += input.name() + ":" + std::string(name_of(input.dtype())) + "/" +
            std::to_string(input.rank()) + " ";
  }
  return text;
}

/// Grows a graph by applying random operations to what is there already.
Expr random_expression(std::mt19937& random) {
  std::vector<Expr> pool{score,
                         q,
                         kv,
                         head,
                         q_len,
                         true,
                         0,
                         1,
                         2,
                         -3,
                         -0.0,
                         0.1,
                         -inf,
                         to_double(-0.1),
                         to_double(1e300),
                         to_double(inf),
                         std::numeric_limits<std::int64_t>::min(),
                         std::bit_cast<float>(static_cast<std::uint32_t>(random())),
                         scalar<int>("t0"),
                         scalar<float>("causal", -0.0F),
                         scalar<double>("input", 0.1)};
  const auto pick = [&] {
    const std::size_t range = random() % 2 == 0 ? 3 : pool.size();
    return pool[pool.size() - 1 - random() % range];
  };
  for (int step = 0; step < 30; ++step) {
    const detail::Operation& entry = detail::operations()[random() % detail::operations().size()];
    if (entry.typing == detail::Typing::given) {
      const Expr index = to_int(pick());
      pool.push_back(input<bool>("keep")(index));
      pool.push_back(input<double>("time")(index));
      pool.push_back(input("t1", flashjit::bf16, 2)(head, index));
      continue;
    }
    const bool bits =
        entry.typing == detail::Typing::bitwise || entry.typing == detail::Typing::shift;
    std::vector<Expr> operands;
    for (std::size_t i = 0; i < entry.arity; ++i) {
      const Expr operand = pick();
      operands.push_back(bits && detail::is_real(operand.type()) ? operand < 1 : operand);
    }
    if (entry.op == detail::Op::select)
      operands[0] = detail::convert(operands[0], ValueType::boolean);
    pool.push_back(detail::make(entry.op, operands));
  }
  const Expr last = pool.back();
  return to_float(last + pick());
}

}  // namespace

TEST_CASE("text means what the same C++ means") {
  const auto document = input<int>("document");
  check_same(mask_of("q >= kv && document[q] == document[kv]"),
             q >= kv && document(q) == document(kv));
  check_same(score_of("30 * tanh(score / 30)"), softcap(30));
  check_same(mask_of("causal"), causal());
  check_same(mask_of("causal() && (window(1023, 0) || sink_tokens(4))"),
             causal() && (window(1023, 0) || sink_tokens(4)));
  check_same(mask_of("same_document(document) && chunks(8)"), same_document(document) && chunks(8));
  check_same(score_of("add_bias(b, alibi(0.5))"), add_bias(input<float>("b", 4), alibi(0.5)));
  check_same(mask_of("let d = q - kv; d >= 0 && d < 4"), q - kv >= 0 && q - kv < 4);
  check_same(mask_of("let d = 1; (let d = q; d < 4) && kv < d;"), q < 4 && kv < 1);
  check_same(score_of("scalar cap: float = 30; softcap(cap)"), softcap(scalar<float>("cap", 30)));
  check_same(score_of("b[q][kv]"), input<float>("b", 2)(q, kv));
  check_same(mask_of("\xEF\xBB\xBFq\xC2\xA0< 0x10 # the first rows\r\n\t|| kv < .5e1\r\n"),
             q < 16 || kv < 5.0);
}

TEST_CASE("only what meets a double keeps more than the bits of fp32") {
  const auto time = input<double>("time");
  const Expr difference = to_double(time(q)) - to_double(time(kv));
  CHECK(time(q).type() == ValueType::real);
  CHECK(detail::node_of(detail::node_of(difference).operands[0]).op == detail::Op::load);
  check_same(mask_of("input time: fp64; double(time[q]) - time[kv] < double(0.1)"),
             difference < to_double(0.1));
  check_same(score_of("double(1700000001.0) - double(1700000000)"), 1.0);
  check_same(score_of("1700000001.0 - double(1700000000)"), 0.0);
  check_same(score_of("double(-1e300)"), -inf);
}

TEST_CASE("rounding to 16 bits goes to the nearest value, ties to even") {
  check_same(score_of("round_bf16(257)"), 256.0);
  check_same(score_of("round_bf16(-259)"), -260.0);
  check_same(score_of("round_bf16(3.4e38)"), inf);
  check_same(score_of("round_fp16(65519)"), 65504.0);
  check_same(score_of("round_fp16(-65520)"), -inf);
  check_same(score_of("round_fp16(4e-8)"), 0x1p-24);
  check_same(score_of("round_fp16(-2e-8)"), -0.0);
}

TEST_CASE("operators bind as in Python, whose spellings are accepted") {
  check_same(mask_of("not q < 1 and True or kv < 2 and not False"), !(q < 1) || kv < 2);
  check_same(score_of("q - kv - 1 + q // 2 * 3 % 5"),
             to_float(q - kv - 1 + floor_div(q, 2) * 3 % 5));
  check_same(score_of("1 | q ^ kv & head << 1 + q"), to_float(1 | (q ^ (kv & (head << (1 + q))))));
  check_same(score_of("-2 ** 2"), -4.0);
  check_same(score_of("2 ** 3 ** 2"), 512.0);
  check_same(score_of("2 ** -1 * 4"), 2.0);
  check_same(score_of("-7 // 2"), -4.0);
  check_same(mask_of("(q - kv) ** 2 < 9"), (q - kv) * (q - kv) < 9);
}

TEST_CASE("an undeclared input takes its type and rank from its use") {
  CHECK(inputs_of(Variant{}.mask("keep[q, kv] & (ids[q] > 0)")) == "keep:bool/2 ids:int32/1 ");
  CHECK(inputs_of(Variant{}.score("let i = bucket[q - kv]; score + table[head, i]")) ==
        "bucket:int32/1 table:fp32/2 ");
  CHECK(inputs_of(Variant{}.score("where(keep[kv] & (w[kv] > 0.5), score, bits[q] >> 1)")) ==
        "keep:bool/1 w:fp32/1 bits:int32/1 ");
  CHECK(inputs_of(Variant{}.score("score + ids[q]").mask("ids[kv] > 0")) == "ids:int32/1 ");
}

TEST_CASE("a declaration works before or after the text") {
  const auto ids = input<std::int64_t>("ids", 2);
  check_same(Variant{}.declare(ids).mask("same_document(ids)").mask(), same_document(ids));
  check_same(Variant{}.mask("same_document(ids)").declare(ids).mask(), same_document(ids));

  const auto weights = input<float>("w");
  const auto guessed = Variant{}.mask("w[q] * 2 > 1");
  check_same(guessed.declare(input<int>("w")).declare(weights).mask(), weights(q) * 2 > 1);
  CHECK(inputs_of(guessed) == "w:int32/1 ");

  const auto left = scalar<int>("window");
  check_same(Variant{}.declare(left).mask("window(window, 0)").mask(), window(left, 0));
  CHECK_REFUSED(guessed.declare(input<int>("w", 2)), "column 1: the input 'w' has rank 2");
  CHECK_REFUSED(Variant{}.mask("input w: int8; w[q] > 0").declare(weights),
                "one name has one type");
}

TEST_CASE("a bad text is refused with its column and what was expected") {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "column 1: expected a number, a name or '(', found the end"},
      {"q >= && kv",
       "mask, column 6: expected a number, a name or '(', found '&&'\n  q >= && kv\n       ^"},
      {"(q < kv ", "column 8: expected an operator or ')', found the end"},
      {"q = kv", "column 3: expected an operator or the end, found '='; equality is '=='"},
      {"q < 1 ? true : false", "where(condition"},
      {"0 <= q < 4", "column 8: comparisons cannot be chained"},
      {"q < 1 & kv < 1", "column 3: a comparison beside '&'"},
      {"casual", "column 1: unknown name 'casual'; did you mean 'causal'?"},
      {"q < threshold", "column 5: unknown name 'threshold'; expected score, batch"},
      {"(let d = q; d < 1) && d < 2", "column 23: unknown name 'd'"},
      {"windw(1, 0)", "unknown function 'windw'; did you mean 'window'?"},
      {"window(1)", "'window' takes 2 arguments, but is given 1"},
      {"window", "'window' is a function"},
      {"ids[q] == ids", "column 11: 'ids' is an input"},
      {"ids[q] == ids[q, kv]", "column 11: the input 'ids' has rank 1"},
      {"ids[q / 2] > 0", "is a float"},
      {"ids[]", "column 5: expected a number"},
      {"q[0] > 0", "'q' cannot name an input"},
      {"let q = 1; true", "column 5: 'q' cannot name a value"},
      {"let d = q", "column 10: expected ';'"},
      {"let a = true;\r\n  a && q", "line 2, column 5: the right side of '&&' needs a truth value"},
      {"q < 30f", "column 5: expected a number such as"},
      {"q < 010", "octal"},
      {"q < 1e39", "column 5: 1e+39 does not fit fp32"},
      {"q < 9223372036854775808", "does not fit"},
      {"q \xE2\x89\xA5 kv", "column 3: expected a name, a number or an operator in ASCII"},
      {"scalar n: int = 0.5; q < n", "column 8: the default of the integer scalar 'n' is 0.5"},
      {"q - kv", "a mask needs a truth value"},
      {"score > 0", "a mask cannot read 'score'"},
      {std::string(100'000, '('), "nested more than 512 deep"},
      {std::string(100'000, '!'), "nested more than 512 deep"},
  };
  for (const auto& entry : cases) CHECK_REFUSED(mask_of(entry.first), entry.second.c_str());
}

TEST_CASE("printed text is plain, and names what is shared") {
  CHECK(causal().str() == "kv <= q + kv_len - q_len");
  CHECK(softcap(30).str() == "30.0 * tanh(score / 30.0)");
  CHECK((abs(q - kv) * (q - kv)).str() == "let t0 = q - kv; abs(t0) * t0");
  CHECK((input<int>("a", 2)(q, kv) < scalar<int>("n", 3)).str() ==
        "input a: int32 rank 2; scalar n: int = 3; a[q, kv] < n");
}

TEST_CASE("printed text parses back to the same graph") {
  // The shortest digits of the first, read as a double, round to its neighbour.
  for (const float value : {7.038531e-26F, 1e-45F, 3.4028235e38F, 16777216.0F}) {
    check_same(score_of(Expr(value).str()), value);
  }
  Expr nested = score;
  for (int i = 0; i < 1000; ++i) nested = 1 - nested;
  check_same(score_of(nested.str()), nested);

  std::mt19937 random(1);
  for (int round = 0; round < 500; ++round) {
    const Expr expr = random_expression(random);
    check_same(score_of(expr.str()), expr);
    check_same(Variant::from_json(Variant{}.score(expr).to_json()).score(), expr);
  }
}
