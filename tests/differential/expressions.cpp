// Random masks and score functions. Masks are exact on every back end, and score functions are
// smooth in the score and of moderate size, so that any large difference is a fault.
#include <fmt/core.h>

#include "flashjit/dsl.hpp"
#include "tests/differential/subject.hpp"

namespace flashjit::test::differential {
namespace {

using fmt::format;
using std::string;

// The order in which arguments are evaluated differs between compilers, so no call here has two
// that draw.
class Writer {
 public:
  Writer(Variant variant, Random& random) : variant(std::move(variant)), random_(random) {}

  string mask() {
    switch (random_.between(0, 9)) {
      case 0:
      case 1: return "true";
      case 2:
      case 3: return "causal";
      case 4:
      case 5: return band();
      case 6:
      case 7: {
        const string limits = band();
        return format("{} && {}", limits, condition(1));
      }
      default: return condition(2);
    }
  }

  string score() {
    string text = "score";
    for (int layers = random_.pick({0, 0, 0, 0, 1, 1, 2, 3}); layers > 0; --layers) {
      text = changed(text);
    }
    return text;
  }

  Variant variant;  ///< with the declarations

 private:
  string fresh(std::string_view role) { return format("{}_{}", role, names_++); }

  string input(std::string_view role, std::initializer_list<DType> dtypes, int rank) {
    const string name = fresh(role);
    variant = variant.declare(Input(name, random_.pick(dtypes), rank));
    return name;
  }
  string integers(std::string_view role, int rank = 1) {
    return input(role, {DType::int32, DType::int32, DType::int64, DType::int16}, rank);
  }
  string reals(std::string_view role, int rank = 1) {
    return input(role, {fp32, fp32, bf16, fp16, DType::fp64}, rank);
  }
  string truths(std::string_view role, int rank) { return input(role, {DType::boolean}, rank); }

  template <class T>
  string scalar(std::string_view role) {
    const string name = fresh(role);
    variant = variant.declare(dsl::scalar<T>(name));
    return name;
  }
  string count() {
    if (random_.one_in(2)) return scalar<int>("count");
    return std::to_string(random_.pick({1, 3, 16, 31, 64, 100, 127, 128, 200}));
  }

  string band() {
    switch (random_.between(0, 7)) {
      case 0: return "causal";
      case 1: return "causal_top_left";
      case 2: return format("window({}, 0)", count());
      case 3: return format("key_padding({})", integers("lengths"));
      case 4: return format("causal && q < {}[batch]", integers("rows"));
      case 5: return format("kv >= q - {}", count());
      default: {
        const string left = count();
        return format("window({}, {})", left, count());
      }
    }
  }

  string pattern() {
    const int number = random_.between(2, 7);
    switch (random_.between(0, 9)) {
      case 0: return format("sink_tokens({})", count());
      case 1: return format("chunks({})", count());
      case 2: return format("prefix({})", count());
      case 3: return format("(q - kv) % {} == 0", number);
      case 4: return format("kv <= q + head * {} - batch", number * number);
      case 5: return format("abs({} * q - kv) < {}", number - 4, count());
      case 6: return format("(q ^ kv) < {}", 4 << number);
      case 7: return format("kv * {} < kv_len + q_len", number);
      case 8: return format("((kv >> {}) + head & 1) == 0", number);
      default: return format("kv * q_len <= (q + {}) * kv_len", number);
    }
  }

  string lookup() {
    const int rank = random_.between(1, 2);
    switch (random_.between(0, 7)) {
      case 0: return format("same_document({})", integers("ids", rank));
      case 1: {
        const string of_queries = integers("qids", rank);
        return format("same_document({}, {})", of_queries, integers("ids", rank));
      }
      case 2:
        return format("{}[{}q, kv]", truths("dense", 2 * rank), rank > 1 ? "batch, head, " : "");
      case 3: return format("{}[q // {}, kv // 64]", truths("blocks", 2), 50 * rank);
      case 4: return format("{}[{}kv]", truths("keep", rank), rank > 1 ? "batch, " : "");
      case 5: return format("kv {} {}[q]", rank > 1 ? "<=" : ">", integers("limit"));
      case 6: return format("{}[kv] > -0.5", reals("gate"));
      default: return format("kv < kv_len - q_len || {}[q, kv - kv_len]", truths("dense", 2));
    }
  }

  string condition(int depth) {
    if (depth == 0 || random_.one_in(2)) {
      const int kind = random_.between(0, 4);
      return format("({})", kind == 0 ? band() : kind <= 2 ? pattern() : lookup());
    }
    const string first = condition(depth - 1);
    if (random_.one_in(5)) return format("(!{})", first);
    const char* joint = random_.pick({"&&", "||", "||", "!="});
    return format("({} {} {})", first, joint, condition(depth - 1));
  }

  string changed(const string& s) {
    switch (random_.between(0, 13)) {
      case 0: return format("softcap({}, {})", random_.pick({2, 30, 50}), s);
      case 1: return format("softcap({}, {})", scalar<float>("cap"), s);
      case 2:
      case 3: return format("alibi({}[head], {})", reals("slopes"), s);
      case 4:
      case 5: return format("add_bias({}, {})", reals("bias", random_.between(2, 4)), s);
      case 6: return format("({} + {}[head, clamp(kv - q, -6, 5)])", s, reals("table", 2));
      case 7: return format("({} * (1 + {}[head] / 4))", s, reals("gain"));
      case 8: return format("({} * {})", s, scalar<float>("factor"));
      case 9: return format("({0} * where({1}, 0.5, 1.0))", s, condition(0));
      case 10: return format("where({}, {}, -1e4)", "kv % 5 != 3", s);
      case 11: return format("({} - log(1 + abs(q - kv)))", s);
      case 12: {
        const string by_row = reals("row", 2);
        return format("({} + {}[head, q] * {}[batch, kv])", s, by_row, reals("column", 2));
      }
      default:
        return format("(3 * {}({} / 2))", random_.pick({"sin", "sigmoid", "erf", "tanh"}), s);
    }
  }

  Random& random_;
  int names_ = 0;
};

/// Of a token, in steps that intervals bound poorly.
Expr coordinate(const Expr& token, int kind, int width) {
  switch (kind) {
    case 0: {  // in Morton order
      Expr x = token & 0x5555;
      x = (x | x >> 1) & 0x3333;
      x = (x | x >> 2) & 0x0f0f;
      return (x | x >> 4) & 0x00ff;
    }
    case 1: return dsl::floor_div(token % (width * width), width) + token % width;
    case 2: return (((token >> 5) * 40503 + dsl::head) ^ (token >> 7)) % width;
    default: return ((token + dsl::batch) ^ (token >> 1)) % (4 * width) + dsl::kv_len % 3;
  }
}

}  // namespace

Variant with_random_expressions(const Variant& variant, Random& random) {
  Writer writer(variant, random);
  const string mask = writer.mask();
  string score = writer.score();
  if (random.one_in(16)) score = format("where((q + kv) % 3 == 0, -inf, {})", score);
  return writer.variant.mask(mask).score(score);
}

Variant with_placed_read(const Variant& variant, Random& random) {
  using dsl::batch, dsl::floor_div, dsl::head, dsl::kv, dsl::q;
  const DType type = random.pick({fp32, bf16, bf16, fp16});
  const int width = random.pick({3, 8, 13, 64});
  const auto input = [&](const string& role, int rank) {
    return Input(role + "_last", type, rank);
  };
  const auto read = [&]() -> Expr {
    switch (random.between(0, 9)) {
      case 0: return input("gain", 1)(head) * ((q + kv) % 3);
      case 1: return input("row", 2)(head, floor_div(q, width)) * (kv % 2);
      case 2: return input("column", 2)(batch, q) - input("column", 2)(batch, kv);
      case 3: return input("table", 2)(head, floor_div(kv - q, width) + 6);
      case 4: return input("bias", 2)(floor_div(q, 2), kv + (width - 8));
      case 5: return input("bias", 3)(head, q, floor_div(kv, width));
      case 6:
        return input("image", 3)(head, floor_div(q, width) - floor_div(kv, width) + 6,
                                 q % width - kv % width + 6);
      case 7: return input("holes", 2)(q, kv);
      default: return input("holes", 4)(batch, head, q, kv);
    }
  };
  return variant.score(variant.score() + read());
}

Variant with_costly_mask(const Variant& variant, Random& random) {
  const int kind = random.between(0, 3);
  const int width = random.pick({5, 13, 16, 24});
  const int radius = random.pick({0, 1, 3, 6});
  const Expr near =
      dsl::abs(coordinate(dsl::q, kind, width) - coordinate(dsl::kv, kind, width)) <= radius;
  return variant.mask(random.one_in(4) ? variant.mask() != near : variant.mask() && near);
}

}  // namespace flashjit::test::differential
