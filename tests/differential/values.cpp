// Values for the inputs and scalars of random variants, and odd places for tensors to lie.
#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "tests/differential/subject.hpp"

namespace flashjit::test::differential {
namespace {

using Int = std::int64_t;

enum class Content : std::uint8_t {
  normal,
  slopes,
  holes,
  truths,
  documents,
  key_count,
  query_count
};

struct Role {
  /// An input of lower rank has the last of them. Batch, head, a sequence's queries and keys, the
  /// rows of all packed Queries and Keys, and a table of 12.
  std::string_view axes;
  Content content = Content::normal;
  bool smooth = false;
};

std::string_view stem_of(std::string_view name) { return name.substr(0, name.find('_')); }

const Role& role_of(std::string_view name) {
  using enum Content;
  static const std::map<std::string_view, Role> roles{
      {"lengths", {"b", key_count}},    {"rows", {"b", query_count}},
      {"limit", {"q", key_count}},      {"ids", {"bK", documents}},
      {"qids", {"bQ", documents}},      {"dense", {"bhqk", truths}},
      {"blocks", {"tt", truths}},       {"keep", {"bk", truths}},
      {"gate", {"k", normal}},          {"slopes", {"h", slopes, true}},
      {"bias", {"bhqk", normal, true}}, {"table", {"ht", normal, true}},
      {"gain", {"h", normal, true}},    {"row", {"hq", normal, true}},
      {"column", {"bk", normal, true}}, {"image", {"htt", normal, true}},
      {"holes", {"bhqk", holes, true}}};
  return roles.at(stem_of(name));
}

Extents shape_of(const Input& input, const Sizes& s, Random& random) {
  const std::map<char, Int> extents{
      {'b', s.batch},  {'h', s.heads},   {'q', s.longest_q}, {'k', s.longest_kv},
      {'Q', s.q_rows}, {'K', s.kv_rows}, {'t', 12}};
  const std::string_view axes = role_of(input.name()).axes;
  Extents shape;
  for (const char axis : axes.substr(axes.size() - input.rank())) {
    // An axis of 1 broadcasts, and a short one clamps.
    const int divisor = random.pick({1, 1, 1, 1, 1, 1, 1, 1, 2, 1 << 20});
    shape.push_back(std::max<Int>(extents.at(axis) / divisor, 1));
  }
  return shape;
}

/// Rectangles of minus infinity, some of which are whole tiles.
void fill_with_holes(const Array& array, Random& random) {
  const int rows = random.pick({50, 64, 128, 200});
  const int columns = random.pick({64, 100, 128, 256});
  const int period = random.between(2, 4);
  array.generate([&](const Extents& at) {
    const Int block =
        at.front() * (at.size() > 2 ? 1 : 0) + at.end()[-2] / rows + at.back() / columns;
    return block % period == 0 ? random.between(-16, 16) / 8.0 : -HUGE_VAL;
  });
}

void fill(const Array& array, Content content, const Sizes& sizes, Random& random) {
  const int period = random.pick({2, 10, 70, 300});
  int run = 0;
  const auto next_run = [&] { return run += random.one_in(period) ? 1 : 0; };
  const auto up_to = [&](Int most) { return random.between(0, static_cast<int>(most) + 2); };
  if (content == Content::holes) fill_with_holes(array, random);
  if (content == Content::normal || content == Content::holes) return;
  array.generate([&](const Extents&) -> double {
    switch (content) {
      case Content::slopes: return std::exp2(-random.between(1, 8));
      case Content::truths:
        return array.host().num_elements() <= 144 ? up_to(0) : 1 - next_run() % 2;
      case Content::documents: return next_run();
      case Content::key_count: return up_to(sizes.longest_kv);
      default: return up_to(sizes.longest_q);
    }
  });
}

Number scalar_value(std::string_view stem, Random& random) {
  if (stem == "cap") return random.pick({1.5, 10.0, 50.0});
  if (stem == "factor") return random.pick({-1.0, 0.3, 1.0, 2.5});
  const int any = random.between(1, 300);
  return Int{random.pick({-1, 0, 1, 63, 64, 127, 128, 2147483647, any, any, any, any / 8})};
}

}  // namespace

std::vector<std::string> smooth_inputs(const Variant& variant) {
  std::vector<std::string> names;
  for (const Input& input : variant.inputs()) {
    if (role_of(input.name()).smooth) names.push_back(input.name());
  }
  return names;
}

void bind_randomly(Operands& operands, const Sizes& sizes, Random& random) {
  for (const Input& input : operands.variant.inputs()) {
    Array& array = operands.input(input.name(), shape_of(input, sizes, random));
    fill(array, role_of(input.name()).content, sizes, random);
    if (random.one_in(3)) restride(operands.engine, array, false, random);
  }
  for (const Scalar& scalar : operands.variant.scalars()) {
    std::visit([&](auto value) { operands.scalars.emplace_back(scalar.name(), value); },
               scalar_value(stem_of(scalar.name()), random));
  }
}

void restride(const Engine& engine, Array& array, bool vectors, Random& random) {
  if (!array.given() || array.host().num_elements() == 0) return;
  const Extents shape = array.shape();
  const DType dtype = array.host().dtype;
  const Int unit = vectors ? 16 / static_cast<Int>(size_of(dtype)) : 1;
  std::vector<std::size_t> inner_first(shape.size() - (vectors ? 1 : 0));
  std::iota(inner_first.begin(), inner_first.end(), 0);
  random.shuffle(inner_first);

  Extents strides(shape.size(), 1);
  Int covered = vectors ? shape.back() : 1;
  for (const std::size_t axis : inner_first) {
    strides[axis] = covered + unit * random.pick({0, 0, 1, 3});
    covered = strides[axis] * shape[axis];
  }
  const Int offset = unit * random.between(0, 3);
  const Array moved = Array(engine, dtype, {offset + covered}).view(shape, strides, offset);
  moved.set(array.values());
  array = moved;
}

}  // namespace flashjit::test::differential
