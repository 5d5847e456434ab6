// Halves the plane of queries and keys until the tile analysis calls a box empty or full, so the
// time goes by the length of the mask's outline and not by its area.
#include "runtime/distributed/schedule/survey.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>

#include "runtime/arguments/check_cache.hpp"
#include "runtime/arguments/views.hpp"
#include "runtime/distributed/schedule/waves.hpp"
#include "runtime/explain/mask_bindings.hpp"
#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

constexpr int kLeastRowsForRank = 16;
constexpr int kMostRows = 1 << 14;
/// What is still undecided after so many verdicts counts as visible.
constexpr std::size_t kSpareVerdicts = 1 << 15;
constexpr std::size_t kVerdictsForCell = 16;
/// A tensor with an element for each pair takes seconds to read beyond this.
constexpr double kMostDensePairs = 1 << 24;

int cell_size(const Shape& shape, int ranks) {
  const auto wanted = static_cast<unsigned>(shape.seq_q / ranks / kLeastRowsForRank);
  int cell = std::clamp(static_cast<int>(std::bit_floor(wanted)), 1, kTile);
  while (std::max(shape.seq_q, shape.seq_k) / cell > kMostRows) cell *= 2;
  return cell;
}

bool is_dense(const Analysis& analysis) {
  return std::ranges::any_of(analysis.tiles.summaries, along_both, &Summary::axis);
}

Contents copy_of(std::string input, const Tensor& tensor) {
  Contents contents{std::move(input), {}, static_cast<int>(size_of(tensor.dtype)), {}};
  const std::int64_t width = contents.element_bytes;
  contents.sizes.assign(tensor.shape.begin(), tensor.shape.begin() + tensor.rank);
  contents.bytes.resize(tensor.num_elements() * width);
  std::byte* next = contents.bytes.data();
  const auto copy = [&](const auto& self, const std::byte* source, int axis) -> void {
    const bool last = axis == tensor.rank - 1;
    if (axis == tensor.rank || (last && tensor.strides[axis] == 1)) {
      next = std::copy_n(source, width * (last ? tensor.shape[axis] : 1), next);
      return;
    }
    for (std::int64_t i = 0; i < tensor.shape[axis]; ++i) {
      self(self, source + i * tensor.strides[axis] * width, axis + 1);
    }
  };
  copy(copy, static_cast<const std::byte*>(tensor.data), 0);
  return contents;
}

/// The sides of the mask's conjunction that `query` has all values for, and that are quick to read.
Expr known_part(const Variant& variant, const Expr& mask, const TileQuery& query, double pairs) {
  const Analysis analysis = analyse_mask(variant.mask(mask));
  if (MaskBindings(variant, analysis, query).unbound.empty() &&
      (pairs <= kMostDensePairs || !is_dense(analysis))) {
    return mask;
  }
  const Node& node = node_of(mask);
  if (node.op != Op::bit_and) return true;
  return known_part(variant, node.operands[0], query, pairs) &&
         known_part(variant, node.operands[1], query, pairs);
}

std::vector<int> boundaries_of(const Tensor& cu_seqlens, const Shape& shape, Survey& survey) {
  check_type("Options::cu_seqlens", cu_seqlens, DType::int32, DType::int32);
  if (cu_seqlens.rank != 1 || cu_seqlens.shape[0] < 1 || cu_seqlens.shape[0] > shape.batch + 1) {
    fail("Options::cu_seqlens has the shape {}; expected from 1 to batch + 1 = {} boundaries",
         shape_text(cu_seqlens), shape.batch + 1);
  }
  Views().check_memory("Options::cu_seqlens", cu_seqlens);
  const Contents& contents = survey.contents.emplace_back(copy_of({}, cu_seqlens));
  std::vector<int> boundaries(cu_seqlens.shape[0]);
  std::memcpy(boundaries.data(), contents.bytes.data(), contents.bytes.size());
  const auto length = static_cast<int>(shape.seq_q);
  fj::Problem problem{};
  problem.q = problem.kv = {boundaries.data(), length, 0, length};
  problem.batch = static_cast<int>(boundaries.size()) - 1;
  check_sequences(problem);
  return boundaries;
}

/// The first summary that is the same function of one token, as document[q] is of document[kv].
std::size_t first_twin(const std::vector<Summary>& all, const Summary& summary) {
  const Expr function = renamed(summary.value, Variable::kv, Variable::q);
  const auto is_twin = [&](const Summary& other) {
    return !along_both(other.axis) &&
           same(renamed(other.value, Variable::kv, Variable::q), function);
  };
  return std::ranges::find_if(all, is_twin) - all.begin();
}

/// Adds one head of one sequence after another to the rows of a survey.
class Surveyor {
 public:
  Surveyor(const Analysis& analysis, const HostBindings& bindings, const Visibility& outer,
           Survey& survey)
      : analysis_(analysis),
        outer_(outer),
        survey_(survey),
        classifier_(analysis),
        verdict_(analysis, std::array{analysis.tiles.maybe_visible, analysis.tiles.all_visible}),
        bounds_(analysis.tiles.summaries.size()),
        trees_(bounds_.size()),
        at_{.bindings = &bindings, .summaries = bounds_},
        is_dense_(is_dense(analysis)) {
    for (const Summary& summary : analysis.tiles.summaries) {
      summarisers_.emplace_back(analysis, std::span(&summary.value, 1));
      twins_.push_back(first_twin(analysis.tiles.summaries, summary));
    }
  }

  void add(const Sequence& sequence, double weight) {
    if (sequence.q_len == 0 || sequence.kv_len == 0) return;
    start(sequence);
    const Part q = root_of(q_);
    const Part kv = root_of(kv_);
    for (std::size_t i = 0; i < trees_.size(); ++i) {
      const Axis axis = analysis_.tiles.summaries[i].axis;
      if (along_both(axis)) continue;
      if (twins_[i] < i && q_ == kv_) {
        trees_[i] = trees_[twins_[i]];
        continue;
      }
      const Part& root = along_q(axis) ? q : kv;
      trees_[i].resize(std::size_t{4} * root.cells.size());
      summarise(i, root);
    }
    std::size_t budget = kSpareVerdicts + kVerdictsForCell * (q.cells.size() + kv.cells.size());
    // Breadth first, so that a spent budget leaves the whole plane equally coarse.
    for (std::deque boxes{std::pair(q, kv)}; !boxes.empty(); boxes.pop_front()) {
      const auto [rows, columns] = boxes.front();
      const Block block = band_.trim({tokens_of(rows, q_), tokens_of(columns, kv_), {0, 1}});
      if (block.empty()) continue;
      const Verdict verdict = budget > 0 ? judge(rows, columns) : Verdict::full;
      if (budget > 0 && !is_dense_) --budget;
      if (verdict == Verdict::empty) continue;
      if (verdict == Verdict::full || (rows.is_leaf() && columns.is_leaf())) {
        record(block, weight);
      } else if (rows.cells.size() >= columns.cells.size()) {
        for (const Part& half : rows.halves()) boxes.emplace_back(half, columns);
      } else {
        for (const Part& half : columns.halves()) boxes.emplace_back(rows, half);
      }
    }
  }

 private:
  /// A node of the binary tree over one axis's cells.
  struct Part {
    Extent cells;
    int node;

    [[nodiscard]] bool is_leaf() const { return cells.size() == 1; }
    [[nodiscard]] std::array<Part, 2> halves() const {
      const int middle = cells.begin + cells.size() / 2;
      return {{{{cells.begin, middle}, 2 * node}, {{middle, cells.end}, 2 * node + 1}}};
    }
  };

  void start(const Sequence& sequence) {
    at_.sequence = sequence;
    q_ = Extent{0, sequence.q_len}.shifted(sequence.q_start);
    kv_ = Extent{0, sequence.kv_len}.shifted(sequence.kv_start);
    classifier_.start(*at_.bindings, sequence);
    const BandLimits& limits = classifier_.band();
    band_.q = outer_.q.within(Extent{limits.q_min, limits.q_max + 1}.shifted(q_.begin));
    band_.kv = outer_.kv.within(Extent{limits.kv_min, limits.kv_max + 1}.shifted(kv_.begin));
    band_.diagonals = outer_.diagonals.within({limits.diagonal_min, limits.diagonal_max + 1});
  }

  [[nodiscard]] Part root_of(Extent tokens) const {
    return {{tokens.begin / survey_.cell, (tokens.end - 1) / survey_.cell + 1}, 1};
  }
  [[nodiscard]] Extent tokens_of(const Part& part, Extent sequence) const {
    return sequence.within({part.cells.begin * survey_.cell, part.cells.end * survey_.cell});
  }
  [[nodiscard]] Extent positions_of(const Part& part, Extent sequence) const {
    return tokens_of(part, sequence).shifted(-sequence.begin);
  }

  ValueBounds bounds_on(std::size_t summary, Extent q, Extent kv) {
    Interpreter& interpreter = summarisers_[summary];
    at_.q = q.begin;
    at_.kv = kv.begin;
    ValueBounds bounds = ValueBounds::of(interpreter.run(at_)[0]);
    for (; at_.q < q.end; ++at_.q) {
      for (at_.kv = kv.begin; at_.kv < kv.end; ++at_.kv) bounds.include(interpreter.run(at_)[0]);
    }
    return bounds;
  }

  ValueBounds summarise(std::size_t summary, const Part& part) {
    const Axis axis = analysis_.tiles.summaries[summary].axis;
    ValueBounds& bounds = trees_[summary][part.node];
    if (part.is_leaf()) {
      return bounds = bounds_on(summary, along_q(axis) ? positions_of(part, q_) : Extent{0, 1},
                                along_kv(axis) ? positions_of(part, kv_) : Extent{0, 1});
    }
    bounds = summarise(summary, part.halves()[0]);
    const ValueBounds second = summarise(summary, part.halves()[1]);
    bounds.include(second.min);
    bounds.include(second.max);
    return bounds;
  }

  /// Of the residual alone.
  Verdict judge(const Part& rows, const Part& columns) {
    if (is_dense_ && !(rows.is_leaf() && columns.is_leaf())) return Verdict::partial;
    const Extent q = positions_of(rows, q_);
    const Extent kv = positions_of(columns, kv_);
    for (std::size_t i = 0; i < bounds_.size(); ++i) {
      const Axis axis = analysis_.tiles.summaries[i].axis;
      bounds_[i] = along_both(axis) ? bounds_on(i, q, kv)
                                    : trees_[i][along_q(axis) ? rows.node : columns.node];
    }
    at_.box = {q.begin, q.end - 1, kv.begin, kv.end - 1};
    const std::span<const Value> values = verdict_.run(at_);
    if (values[0].integer == 0) return Verdict::empty;
    return values[1].integer != 0 ? Verdict::full : Verdict::partial;
  }

  void record(const Block& block, double weight) {
    const Extent cells = root_of(block.q).cells;
    for (int cell = cells.begin; cell < cells.end; ++cell) {
      const Block part = band_.trim({tokens_of({{cell, cell + 1}, 0}, block.q), block.kv, {0, 1}});
      Survey::Row& row = survey_.rows[cell];
      row.keys.push_back(part.kv);
      row.pairs += weight * static_cast<double>(band_.pairs(part));
    }
  }

  const Analysis& analysis_;
  const Visibility& outer_;
  Survey& survey_;
  TileClassifier classifier_;
  Interpreter verdict_;
  std::vector<Interpreter> summarisers_;
  std::vector<std::size_t> twins_;
  std::vector<ValueBounds> bounds_;
  std::vector<std::vector<ValueBounds>> trees_;  ///< by summary and node
  Environment at_;
  bool is_dense_;
  Extent q_;  ///< the tokens of the current sequence
  Extent kv_;
  Visibility band_;  ///< its band, in tokens
};

void finish_rows(Survey& survey, const Visibility& band, int length) {
  for (int index = 0; index < std::ssize(survey.rows); ++index) {
    Survey::Row& row = survey.rows[index];
    row.keys = united(std::move(row.keys));
    const Extent q = Extent{0, length}.piece(index, survey.cell);
    std::int64_t inside = 0;
    for (const Extent kv : row.keys) inside += band.pairs(band.trim({q, kv, {0, 1}}));
    if (inside > 0) row.density = row.pairs / static_cast<double>(inside);
  }
}

}  // namespace

Survey survey_of(const Variant& variant, const Shape& shape, int ranks, const Options& options,
                 Visibility band) {
  band.may_see = {};
  const bool packed = variant.layout() == Layout::thd;
  if (!packed) refuse_if_given("Options::cu_seqlens", options.cu_seqlens, "the layout is not thd");
  const auto seq_q = static_cast<int>(shape.seq_q);
  const auto seq_k = static_cast<int>(shape.seq_k);
  const int cell = cell_size(shape, ranks);
  Survey survey{cell, std::vector<Survey::Row>(Extent{0, seq_q}.num_pieces(cell))};

  const auto count = [](const Expr& mask, Variable variable, std::int64_t all) {
    return depends_on(mask, use_of(variable)) ? static_cast<int>(all) : 1;
  };
  const auto planes = [&](const Expr& mask) {
    return 1.0 * count(mask, Variable::head, shape.heads) *
           (packed ? 1 : count(mask, Variable::batch, shape.batch));
  };
  const TileQuery query{
      .seq_q = seq_q, .seq_k = seq_k, .inputs = options.inputs, .scalars = options.scalars};
  // Without the boundaries nobody knows a token's position.
  const bool has_positions = !packed || options.cu_seqlens.given();
  const Expr mask = has_positions ? known_part(variant, variant.mask(), query,
                                               planes(variant.mask()) * seq_q * seq_k)
                                  : Expr(true);
  const Analysis analysis = analyse_mask(variant.mask(mask));
  const MaskBindings bound(variant, analysis, query);
  for (const Input& input : analysis.inputs) {
    const auto given = std::ranges::find(options.inputs, input.name(), &InputBinding::name);
    survey.contents.push_back(copy_of(input.name(), given->tensor));
  }
  survey.reads_indices = depends_on(mask, use_of(Variable::batch) | use_of(Variable::head));

  std::vector<Sequence> sequences;
  if (options.cu_seqlens.given()) {
    const std::vector<int>& starts = survey.boundaries =
        boundaries_of(options.cu_seqlens, shape, survey);
    for (int i = 0; i + 1 < std::ssize(starts); ++i) {
      const int length = starts[i + 1] - starts[i];
      sequences.push_back({i, 0, length, length, starts[i], starts[i]});
    }
  } else {
    for (int i = 0; i < count(mask, Variable::batch, shape.batch); ++i) {
      sequences.push_back({i, 0, seq_q, seq_k});
    }
  }
  Surveyor surveyor(analysis, bound.values, band, survey);
  for (Sequence sequence : sequences) {
    for (; sequence.head < count(mask, Variable::head, shape.heads); ++sequence.head) {
      surveyor.add(sequence, 1 / planes(mask));
    }
  }
  finish_rows(survey, band, seq_q);
  return survey;
}

}  // namespace flashjit::distributed::detail
