#include "runtime/reference/problem.hpp"

#include <algorithm>
#include <utility>

#include <fmt/ranges.h>

#include "runtime/reference/elements.hpp"
#include "support/fail.hpp"

namespace flashjit::detail::reference {

Extents shape_of(const Tensor& tensor) {
  return {tensor.shape.begin(), tensor.shape.begin() + std::max(tensor.rank, 0)};
}

Extents vectors_shape(Layout layout, const Vectors& like, std::int64_t width) {
  if (layout == Layout::thd) return {like.rows(), like.heads(), width};
  if (layout == Layout::bhsd) return {like.entries(), like.heads(), like.rows(), width};
  return {like.entries(), like.rows(), like.heads(), width};
}

void require_shape(std::string_view name, const Tensor& tensor, const Extents& shape) {
  if (!tensor.given()) fail("{} is missing; expected a tensor of shape {}", name, shape);
  if (shape_of(tensor) != shape) {
    fail("{} has the shape {}; expected {}", name, shape_of(tensor), shape);
  }
}

Extents boundaries(std::string_view name, const Tensor& tensor, std::int64_t rows) {
  if (tensor.rank != 1 || tensor.shape[0] == 0) fail("{} must be [sequences + 1]", name);
  Extents values;
  for (std::int64_t i = 0; i < tensor.shape[0]; ++i) {
    values.push_back(load_integer(tensor, i * tensor.strides[0]));
  }
  if (values.front() < 0 || values.back() > rows || !std::ranges::is_sorted(values)) {
    fail("{} must not decrease, and must lie between 0 and the {} rows", name, rows);
  }
  return values;
}

void require_shapes(const Descales& descales, std::int64_t sequences, std::int64_t kv_heads) {
  for (const Tensor& descale : {descales.q, descales.k, descales.v}) {
    if (!descale.given()) continue;
    require_shape("a descale", descale,
                  {descale.shape[0] == 1 ? 1 : sequences, descale.shape[1] == 1 ? 1 : kv_heads});
  }
}

double descale_at(const Tensor& descale, std::int64_t sequence, std::int64_t kv_head) {
  if (!descale.given()) return 1;
  return load_real(descale, sequence % descale.shape[0] * descale.strides[0] +
                                kv_head % descale.shape[1] * descale.strides[1]);
}

namespace {

Extents numbers_shape(Layout layout, const Vectors& like) {
  if (layout == Layout::thd) return {like.heads(), like.rows()};
  return {like.entries(), like.heads(), like.rows()};
}

std::vector<Sequence> find_sequences(const Problem& problem) {
  std::vector<Sequence> sequences;
  if (problem.variant.layout() != Layout::thd) {
    for (std::int64_t entry = 0; entry < problem.q.entries(); ++entry) {
      sequences.push_back({entry, 0, problem.q.rows(), 0, problem.k.rows()});
    }
    return sequences;
  }
  const Extents q = boundaries("cu_seqlens_q", problem.arguments.cu_seqlens_q, problem.q.rows());
  require_shape("cu_seqlens_k", problem.arguments.cu_seqlens_k, {std::ssize(q)});
  const Extents k = boundaries("cu_seqlens_k", problem.arguments.cu_seqlens_k, problem.k.rows());
  for (std::size_t i = 0; i + 1 < q.size(); ++i) {
    sequences.push_back({0, q[i], q[i + 1] - q[i], k[i], k[i + 1] - k[i]});
  }
  return sequences;
}

void require_lists(const Problem& problem) {
  const int q_block = problem.variant.block_size().q;
  if (q_block == 0) return;
  const auto& [indices, counts, full_indices, full_counts] = problem.arguments.blocks;
  const bool packed = problem.variant.layout() == Layout::thd;
  const std::int64_t groups = indices.shape[packed ? 0 : 1];
  Extents rows{groups > 0 && problem.q.heads() % groups == 0 ? groups : 1,
               (problem.q.rows() + q_block - 1) / q_block};
  if (!packed) rows.insert(rows.begin(), indices.shape[0] == 1 ? 1 : problem.q.entries());
  const auto require = [&](std::string_view name, const Tensor& list, const Tensor& lengths) {
    if (lengths.given()) require_shape(fmt::format("the counts of {}", name), lengths, rows);
    Extents shape = rows;
    shape.push_back(list.shape[rows.size()]);
    require_shape(name, list, shape);
  };
  require("blocks.indices", indices, counts);
  if (problem.variant.full_blocks()) require("blocks.full_indices", full_indices, full_counts);
}

Array zeros(const Extents& shape) {
  return {shape, std::vector<double>(Tensor(nullptr, DType::fp64, shape).num_elements())};
}

}  // namespace

Vectors::Vectors(const Tensor& given, Layout layout) : tensor(given) {
  if (layout == Layout::bhsd) {
    std::swap(tensor.shape[1], tensor.shape[2]);
    std::swap(tensor.strides[1], tensor.strides[2]);
  } else if (layout == Layout::thd) {
    tensor.shape = {1, given.shape[0], given.shape[1], given.shape[2]};
    tensor.strides = {0, given.strides[0], given.strides[1], given.strides[2]};
  }
}

Vectors Vectors::front(std::int64_t width) const {
  Vectors result = *this;
  result.tensor.shape[3] = width;
  return result;
}

Vectors Vectors::numbers(const Tensor& tensor, Layout layout) {
  const Tensor by_head = layout == Layout::thd ? Vectors(tensor, Layout::thd).tensor : tensor;
  Vectors result(by_head, Layout::bhsd);
  result.tensor.shape[3] = 1;
  return result;
}

Problem::Problem(const Variant& variant, const BackwardArguments& arguments,
                 const Descales& descales, const Vectors& k, const Vectors& v,
                 std::vector<Sequence> sequences)
    : variant(variant),
      arguments(arguments),
      descales(descales),
      q(arguments.q, variant.layout()),
      k(k),
      v(v),
      dout(arguments.dout, variant.layout()),
      dlse(Vectors::numbers(arguments.dlse, variant.layout())),
      sequences(std::move(sequences)) {
  require_shape("q", arguments.q, vectors_shape(variant.layout(), q, variant.head_dim()));
  if (q.heads() > 0 && (k.heads() == 0 || q.heads() % k.heads() != 0)) {
    fail("k has {} heads, which does not divide the {} of q", k.heads(), q.heads());
  }
  if (variant.sinks()) require_shape("sinks", arguments.sinks, {q.heads()});
  if (variant.dropout() > 0) require_shape("dropout_seed", arguments.dropout_seed, {2});
  require_lists(*this);
}

Problem::Problem(const Variant& variant, const BackwardArguments& arguments,
                 const Descales& descales)
    : Problem(variant, arguments, descales, {arguments.k, variant.layout()},
              {arguments.v, variant.layout()}, {}) {
  const Layout layout = variant.layout();
  require_shape("k", arguments.k, vectors_shape(layout, k, variant.head_dim()));
  if (variant.values_in_keys()) {
    v = k.front(std::min(variant.value_head_dim(), variant.head_dim()));
  } else {
    require_shape("v", arguments.v, vectors_shape(layout, k, variant.value_head_dim()));
  }
  if (k.entries() != q.entries()) fail("k has a batch of {}, q of {}", k.entries(), q.entries());
  if (backward()) require_shape("dout", arguments.dout, vectors_shape(layout, q, v.width()));
  if (arguments.dlse.given()) require_shape("dlse", arguments.dlse, numbers_shape(layout, q));
  sequences = find_sequences(*this);
  require_shapes(descales, std::ssize(sequences), k.heads());
}

double Problem::sink(std::int64_t head) const {
  if (!variant.sinks()) return -kInfinity;
  return load_real(arguments.sinks, head * arguments.sinks.strides[0]);
}

void Problem::count_listed(std::int64_t sequence, std::int64_t head, std::int64_t query,
                           std::vector<Listed>& times) const {
  const Sequence& s = sequences[sequence];
  const auto [q_block, kv_block] = variant.block_size();
  times.assign((s.kv_len + kv_block - 1) / kv_block, {});
  const auto count = [&, row = (s.q_start + query) / q_block](
                         const Tensor& indices, const Tensor& counts, std::int64_t Listed::* kind) {
    const int last = indices.rank - 1;
    const auto start = [&](const Tensor& of) {
      const std::int64_t group = head / (q.heads() / of.shape[last - 2]);
      return (last == 3 && of.shape[0] > 1 ? s.entry * of.strides[0] : 0) +
             group * of.strides[last - 2] + row * of.strides[last - 1];
    };
    const std::int64_t length =
        counts.given() ? load_integer(counts, start(counts)) : indices.shape[last];
    for (std::int64_t i = 0; i < std::min(length, indices.shape[last]); ++i) {
      const std::int64_t block = load_integer(indices, start(indices) + i * indices.strides[last]);
      if (block >= 0 && block < std::ssize(times)) ++(times[block].*kind);
    }
  };
  const BlockLists& lists = arguments.blocks;
  count(lists.indices, lists.counts, &Listed::cut);
  if (variant.full_blocks()) count(lists.full_indices, lists.full_counts, &Listed::full);
}

Results Problem::empty_results() const {
  Results results;
  results["out"] = zeros(vectors_shape(variant.layout(), q, v.width()));
  std::vector<double>& lse = (results["lse"] = zeros(numbers_shape(variant.layout(), q))).values;
  for (std::int64_t i = 0; i < std::ssize(lse); ++i) lse[i] = sink(i / q.rows() % q.heads());
  if (variant.max_score()) {
    results["max_score"] = {results["lse"].shape, std::vector(lse.size(), -kInfinity)};
  }
  if (!backward()) return results;

  results["dq"] = zeros(shape_of(arguments.q));
  results["dk"] = zeros(shape_of(arguments.k));
  if (!variant.values_in_keys()) results["dv"] = zeros(shape_of(arguments.v));
  if (variant.sinks()) results["dsinks"] = zeros({q.heads()});
  for (const InputBinding& wanted : arguments.dinputs) {
    const auto input = std::ranges::find(arguments.inputs, wanted.name, &InputBinding::name);
    if (input == arguments.inputs.end())
      fail("dinputs names '{}', but inputs does not", wanted.name);
    results[gradient_name(wanted.name)] = zeros(shape_of(input->tensor));
  }
  return results;
}

}  // namespace flashjit::detail::reference
