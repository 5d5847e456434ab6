// Random shapes, strides and ways to call.
#include "tests/differential/case.hpp"

#include <algorithm>
#include <numeric>
#include <optional>

#include <doctest/doctest.h>
#include <fmt/ranges.h>

#include "tests/support/decoding.hpp"
#include "tests/support/peaks.hpp"
#include "tests/support/ranks.hpp"

namespace flashjit::test::differential {
namespace {

using Numbers = std::vector<int>;
using Comparisons = std::vector<check::Comparison>;

int random_length(Random& random) {
  const int tile = random.pick({16, 64, 64, 128, 128, 176, 192});
  switch (random.between(0, 7)) {
    case 0: return random.between(1, 9);
    case 1:
    case 2: return tile * random.between(1, 3) + tile % 3 - 1;
    case 3: return tile + random.between(-1, 1);
    case 4: return random.between(300, 1500);
    default: return random.between(1, 400);
  }
}

int sum(const Numbers& numbers) { return std::reduce(numbers.begin(), numbers.end()); }

/// Head counts, and each sequence's lengths.
struct Lengths {
  int group, kv_heads;
  Numbers q{}, kv{};

  [[nodiscard]] int heads() const { return group * kv_heads; }
  [[nodiscard]] Sizes sizes(bool packed) const {
    const int longest_q = std::ranges::max(q);
    const int longest_kv = std::ranges::max(kv);
    return {std::ssize(q),
            heads(),
            longest_q,
            longest_kv,
            packed ? sum(q) + 9 : longest_q,
            packed ? sum(kv) + 9 : longest_kv};
  }

  /// Halves one thing after another, so that each is sometimes left large.
  void shrink(const Case& c, Random& random) {
    const Variant& variant = c.subject.variant;
    const std::int64_t each = variant.head_dim() + variant.value_head_dim() + 128;
    const auto work = [&] {
      // A row costs as much to make and to compare as some dozens of pairs.
      std::int64_t pairs = 40 * (std::int64_t{sum(q)} * heads() + std::int64_t{sum(kv)} * kv_heads);
      // A list of its own costs a query a whole tile, however few the keys are.
      const int least_keys = variant.block_size().q == 1 ? 1000 : 0;
      for (std::size_t i = 0; i < q.size(); ++i)
        pairs += std::int64_t{q[i]} * std::max(kv[i], least_keys) * heads();
      return pairs * each;
    };
    const auto halve = [](int& x) { x = (x + 1) / 2; };
    while (work() > c.work) {
      const int choice = random.between(0, 7);
      const bool same = q == kv;
      if (choice < 2) halve(group);
      if (choice == 2 || choice == 3) halve(kv_heads);
      if (choice == 4 || choice == 5) {
        for (Numbers* side : {&q, &kv}) side->resize((side->size() + 1) / 2);
      }
      if (choice == 6) std::ranges::for_each(q, halve);
      if (choice == 7) std::ranges::for_each(kv, halve);
      if (same) (choice == 7 ? q : kv) = choice == 7 ? kv : q;
    }
  }
};

Lengths random_lengths(const Case& c, bool same, Random& random) {
  const bool packed = c.subject.variant.layout() == Layout::thd;
  const bool decode = c.subject.options.decode;
  Lengths n{random.pick({1, 1, 2, 3, 4, 7, decode ? 16 : 1, decode ? 80 : 8}),
            random.pick({1, 1, 2, 3, 5})};
  if (c.subject.variant.block_size().q == 1) n.group = random.pick({1, 3, 16, 20, 64, 96});
  const int batch = random.pick({1, 1, 2, 3, 5, 40});
  for (int i = 0; i < batch; ++i) {
    int keys = random_length(random) * (decode ? random.pick({1, 1, 4}) : 1);
    int queries =
        decode && !random.one_in(8) ? random.pick({1, 1, 1, 2, 5}) : random_length(random);
    if (batch > 5 && keys > 9) keys /= 5;
    if (batch > 5 && queries > 9) queries /= 5;
    if (i > 0 && (packed || decode) && random.one_in(6)) keys = 0;
    if (i > 0 && packed && random.one_in(6)) queries = 0;
    n.kv.push_back(i > 0 && !packed && !decode ? n.kv[0] : keys);
    n.q.push_back(same ? n.kv[i] : i > 0 && !packed ? n.q[0] : queries);
  }
  n.shrink(c, random);
  return n;
}

/// The options, inputs, scale and strides.
void prepare(Operands& p, Case& c, const Lengths& n, const std::map<std::string, Array*>& movable,
             Random& random) {
  p.options() = c.subject.options;
  p.options().input_gradients.clear();
  bind_randomly(p, n.sizes(p.variant.layout() == Layout::thd && !p.options().decode), random);
  if (random.one_in(4)) p.scale = random.pick({0.01, 0.5, 1.3, -0.2});
  // With few blocks, each takes many work items.
  const int blocks = random.pick({0, 0, 1, 2, 3, 7});
  if (on_gpu() && blocks > 0) p.options().sm_margin = std::max(multiprocessors() - blocks, 0);
  c.description += fmt::format("\n  scale {}, sm_margin {}", p.scale.value_or(p.variant.scale()),
                               p.options().sm_margin);

  const auto describe = [&](const std::string& name, const Array& array) {
    const Tensor& t = array.host();
    c.description += fmt::format("; {} {} by {}", name, array.shape(),
                                 Extents(t.strides.begin(), t.strides.begin() + t.rank));
  };
  const bool moves = random.one_in(2);
  for (const auto& [name, array] : movable) {
    if (!array->given() || !moves || random.one_in(3)) continue;
    restride(p.engine, *array, true, random);
    describe(name, *array);
  }
  for (const auto& [name, array] : p.inputs) describe(name, array);
  for (const ScalarBinding& scalar : p.scalars) {
    std::visit([&](auto x) { c.description += fmt::format("; {} {}", scalar.name, x); },
               scalar.value);
  }
}

Comparisons compare(const Operands& p, const check::Reference& reference) {
  Comparisons all;
  for (const auto& [name, array] : p.results())
    all.push_back(reference.compare(name, array.host()));
  return all;
}

void check_same_bits(const std::map<std::string, Array>& results) {
  for (const auto& entry : results) {
    CHECK_MESSAGE(entry.second.unchanged(), entry.first, " differs in a second run");
  }
}

Description describe_attention(const Case& c, const Lengths& n, Random& random) {
  const Variant& variant = c.subject.variant;
  const bool alone = c.kind != Kind::schedule;
  Description d{std::ssize(n.q), n.heads(), n.kv_heads, n.q[0], n.kv[0]};
  if (variant.layout() == Layout::thd) {
    const auto pack = [&](const Numbers& lengths, Numbers& boundaries) {
      const int before = alone ? random.pick({0, 0, 0, 5}) : 0;
      boundaries = cumulative(lengths);
      for (int& boundary : boundaries) boundary += before;
      return boundaries.back() + (alone ? random.pick({0, 0, 0, 4}) : 0);
    };
    d.seq_q = pack(n.q, d.cu_seqlens_q);
    d.seq_k = pack(n.kv, d.cu_seqlens_k);
  }
  d.backward = c.subject.options.backward;
  d.dlse = random.one_in(4) && d.backward;
  d.fp32_results = random.one_in(6) && alone;
  const bool can_share = d.seq_q == d.seq_k && variant.head_dim() == variant.value_head_dim() &&
                         variant.dtype() == variant.value_dtype();
  if (random.one_in(4) && can_share && d.cu_seqlens_q == d.cu_seqlens_k) {
    d.memory = Memory::projection;
  }
  if (random.one_in(3) && size_of(variant.value_dtype()) == 1) d.memory = Memory::column_major_v;
  return d;
}

/// For lists of single queries.
int random_list_width(const Variant& variant, Random& random) {
  return random.pick({0, 5, 64, 100, 200, 300}) / variant.block_size().kv + random.between(0, 2);
}

void draw_lists(Problem& p, Case& c, Random& random) {
  const Description& d = p.description;
  const std::int64_t groups = random.pick({std::int64_t{1}, d.kv_heads, d.heads});
  int width = random.one_in(12) ? random.pick({0, 35}) : random.pick({1, 2, 3, 6});
  if (p.variant.block_size().q == 1) width = random_list_width(p.variant, random);
  const bool counted = random.one_in(2);
  const bool shared = random.one_in(3) && p.variant.layout() != Layout::thd;
  p.draw_lists(groups, width, counted);
  for (Array* list : {&p.indices, &p.counts, &p.full_indices, &p.full_counts}) {
    if (shared && list->given()) *list = list->slice(0, 0, 1);
  }
  c.description += fmt::format("\n  lists {}, counted {}", p.indices.shape(), counted);
}

void run_alone(Problem& p, Case& c, Random& random) {
  if (p.variant.block_size().q != 0) draw_lists(p, c, random);
  const bool prepares = random.one_in(3);
  const int eighths = random.pick({8, 8, 4, 2, 1});
  if (prepares) c.description += fmt::format("\n  a mask prepared in {}/8 of its memory", eighths);
  p.plan();
  c.on_device([&] {
    if (prepares) p.prepare_mask(p.plan().mask_bytes(p.forward_arguments()) / 8 * (8 - eighths));
    p.forward();
    if (!p.description.backward) return;
    p.backward();
    if (!c.subject.options.deterministic) return;
    p.launch(p.backward_arguments());
    check_same_bits(p.gradients());
  });
}

void run_distributed(Problem& p, Case& c, Random& random) {
  using enum distributed::Schedule;
  const int ranks = random.between(2, 7);
  const distributed::Options options{
      .schedule = random.pick({lightseq, ring, zigzag, ulysses, balanced, balanced}),
      .overlap = !random.one_in(4),
      .ulysses_degree = ranks % 2 == 0 && random.one_in(2) ? 2 : 1};
  c.description +=
      fmt::format("\n  {} on {} ranks in teams of {}, overlap {}", name_of(options.schedule), ranks,
                  options.ulysses_degree, options.overlap);
  const distributed::Rehearsal rehearsal = plan_ranks(p, ranks, options);
  c.on_device([&] { run_ranks(p, rehearsal); });
}

/// For half the cases after a subject's first. No other draw depends on them.
std::optional<Peaks> random_peaks(Case& c) {
  using enum Peaks::Kind;
  Random random(~c.seed);
  c.peaked = c.index > 0 && random.one_in(2);
  if (!c.peaked) return std::nullopt;
  const Peaks::Kind kind = random.pick({sink, sink, retrieved, retrieved, diagonal, large, drift});
  const int amount = kind == large   ? random.pick({3, 8, 30})
                     : kind == drift ? random.pick({-48, 12, 48, 200})
                                     : random.pick({4, 6, 8, 12, 16, 16, 30});
  const Peaks peaks{kind, static_cast<double>(amount), c.seed};
  c.description += "; " + peaks.str();
  return peaks;
}

Comparisons run_attention(Case& c, Random& random) {
  const Variant& variant = c.subject.variant;
  c.kind = c.subject.options.backward ? Kind::backward : Kind::forward;
  const bool distributes =
      size_of(variant.dtype()) > 1 && variant.block_size().q == 0 && !variant.max_score();
  if (c.index % 4 == 2 && distributes) c.kind = Kind::schedule;
  const bool must_match = c.kind == Kind::schedule && variant.layout() == Layout::thd;
  const Lengths n = random_lengths(c, random.one_in(2) || must_match, random);
  Description d = describe_attention(c, n, random);
  d.seed = std::uint64_t{c.seed} * 64;
  c.description = fmt::format(
      "heads {}/{}, queries {}, keys {}, rows {} and {}, backward {}, dlse {}, fp32 results {}, "
      "memory {}",
      d.heads, d.kv_heads, n.q, n.kv, d.seq_q, d.seq_k, d.backward, d.dlse, d.fp32_results,
      static_cast<int>(d.memory));

  Problem p(variant, d);
  std::map<std::string, Array*> movable{{"q", &p.q},     {"k", &p.k},       {"v", &p.v},
                                        {"out", &p.out}, {"dout", &p.dout}, {"dq", &p.dq},
                                        {"dk", &p.dk},   {"dv", &p.dv}};
  if (d.memory == Memory::column_major_v) movable.erase("v");
  prepare(p, c, n, movable, random);
  if (const auto peaks = random_peaks(c)) impose(*peaks, p);
  for (const InputGradient& gradient : c.subject.options.input_gradients) {
    const DType own = p.inputs.at(gradient.name).host().dtype;
    const bool is_own = size_of(own) == 2 && c.kind != Kind::schedule && c.index % 2 == 1;
    p.differentiate(gradient.name, is_own ? own : fp32);
    if (is_own) c.description += fmt::format("; d{} in {}", gradient.name, name_of(own));
  }
  c.kind == Kind::schedule ? run_distributed(p, c, random) : run_alone(p, c, random);
  return compare(p, p.reference(1));
}

Requests describe_requests(const Case& c, const Lengths& n, Random& random) {
  const Variant& variant = c.subject.variant;
  const bool packed = variant.layout() == Layout::thd;
  Requests r{.heads = n.heads(), .kv_heads = n.kv_heads, .lengths = n.kv, .queries = n.q};
  if (c.index % 2 == 1)
    r.page_size = random.pick({1, 2, 8, 16, 16, 64, 256, 48, random.between(3, 150)});
  if (c.index % 3 != 0) {
    r.fresh = n.q;
    if (random.one_in(4)) r.fresh.assign(n.q.size(), random.between(1, 4));
    if (packed && random.one_in(4)) r.fresh.back() += 2;
    r.quantise = !random.one_in(3);
    const bool rotates = size_of(variant.dtype()) > 1 && !variant.values_in_keys() &&
                         (r.quantise || size_of(variant.key_dtype()) > 1);
    if (random.one_in(2) && rotates) r.rotated = 16 * random.between(0, variant.head_dim() / 16);
  }
  if (r.rotated > 0) {
    // The rotary tables have a row for each of the cache's, and must reach the last query.
    const std::int64_t unit = std::max<std::int64_t>(r.page_size, 1);
    for (std::size_t i = 0; i < n.q.size(); ++i) {
      const std::int64_t end = n.kv[i] + std::max(n.q[i], r.fresh[i]);
      r.capacity = std::max(r.capacity, (end + unit - 1) / unit * unit);
    }
  }
  if (r.page_size == 0 && random.one_in(3)) {
    r.slots.resize(n.q.size() + 1);
    std::iota(r.slots.begin(), r.slots.end(), 0);
    random.shuffle(r.slots);
    r.slots.pop_back();
  }
  if (random.one_in(3)) {
    for (const int length : n.kv) r.left_padding.push_back(random.between(0, length));
  }
  r.grouped = random.one_in(4) && variant.layout() == Layout::bshd;
  r.fp32_out = random.one_in(6);
  r.splits = random.pick({0, 0, 0, 1, 2, 3, 7, 40});
  return r;
}

Comparisons run_decoding(Case& c, Random& random) {
  c.kind = Kind::decoding;
  const Lengths n = random_lengths(c, false, random);
  Requests r = describe_requests(c, n, random);
  r.ids.resize(n.q.size());
  std::iota(r.ids.begin(), r.ids.end(), static_cast<int>(c.seed % 4096 * 64) * 64);
  const bool interleaved = random.one_in(2);
  const bool advance = !random.one_in(4);
  c.description = fmt::format(
      "heads {}/{}, queries {}, lengths {}, new rows {}, quantise {}, pages of {}, slots {}, left "
      "padding {}, rotated {} (interleaved {}, advancing {}), grouped {}, fp32 out {}, splits {}",
      r.heads, r.kv_heads, r.queries, r.lengths, r.fresh, r.quantise, r.page_size, r.slots,
      r.left_padding, r.rotated, interleaved, advance, r.grouped, r.fp32_out, r.splits);

  Decoding p(c.subject.variant, r);
  p.interleaved = interleaved;
  p.advance_queries = advance;
  prepare(p, c, n,
          {{"q", &p.q},
           {"k", &p.k},
           {"v", &p.v},
           {"out", &p.out},
           {"k_new", &p.k_new},
           {"v_new", &p.v_new}},
          random);
  if (const auto peaks = random_peaks(c)) impose(*peaks, p);
  if (p.variant.block_size().q != 0) {
    const std::int64_t groups = random.pick({std::int64_t{1}, r.kv_heads, r.heads});
    const int width = random_list_width(p.variant, random);
    p.draw_lists(groups, width, random.one_in(2));
    c.description += fmt::format("\n  lists {}", p.indices.shape());
  }
  p.options().num_splits = r.splits;
  const check::Reference reference(p.variant, p.arguments(Side::host), 1);
  p.plan();
  c.on_device([&] {
    p.run();
    p.launch(p.arguments());
    check_same_bits(p.outputs());
  });
  return compare(p, reference);
}

}  // namespace

std::vector<check::Comparison> Case::run() {
  Random random(seed);
  return (subject.options.decode ? run_decoding : run_attention)(*this, random);
}

}  // namespace flashjit::test::differential
