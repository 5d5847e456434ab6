#include "generator/analysis/documents.hpp"

#include <algorithm>

#include "generator/expr/node.hpp"

namespace flashjit::detail {
namespace {

/// Such reads are quick only in aligned tiles.
bool reads_pairs(const Expr& score) {
  const Axes axes({&score, 1});
  return std::ranges::any_of(topological_order({&score, 1}), [&](const Expr& part) {
    return node_of(part).op == Op::load && axes(part) == Axis::pair;
  });
}

}  // namespace

std::optional<DocumentIds> document_ids(const Analysis& analysis) {
  const Expr& residual = analysis.tiles.residual;
  const Node& node = node_of(residual);
  if (node.op != Op::equal || !depends_on(residual, kUsesInput) ||
      depends_on(residual, Variable::head) || analysis.tiles.only_skips ||
      analysis.variant.layout() == Layout::thd) {
    return std::nullopt;
  }
  const Axes axes({&residual, 1});
  const Expr& a = node.operands[0];
  const Expr& b = node.operands[1];
  if (axes(a) == Axis::query && axes(b) == Axis::key) return DocumentIds{a, b};
  if (axes(b) == Axis::query && axes(a) == Axis::key) return DocumentIds{b, a};
  return std::nullopt;
}

bool follows_documents(const Analysis& analysis) {
  return document_ids(analysis) && !analysis.has_lists() && !reads_pairs(analysis.variant.score());
}

}  // namespace flashjit::detail
