#pragma once

#include <memory>
#include <optional>

#include "flashjit/variant.hpp"
#include "generator/expr/node.hpp"
#include "generator/expr/syntax.hpp"

namespace flashjit {

struct Variant::State {
  /// The mask or the score function.
  struct Part {
    Expr expr;
    std::shared_ptr<const detail::Syntax> text{};  ///< what `expr` is built from, if it was text
  };

  /// Types the texts and checks the whole. Follows every change to a part or a declaration.
  void resolve();

  DType dtype = DType::bf16;
  std::optional<DType> key_dtype;
  std::optional<DType> value_dtype;
  bool values_in_keys = false;
  int head_dim = 128;
  std::optional<int> value_head_dim;
  Layout layout = Layout::bshd;
  std::optional<double> scale;
  Softmax softmax = Softmax::exp2;
  bool sinks = false;
  double dropout = 0;
  bool max_score = false;
  BlockSize block_size{};
  bool full_blocks = false;

  Part mask{true};
  Part score{detail::variable(detail::Variable::score)};
  detail::Symbols declared;
  detail::Symbols used;
};

}  // namespace flashjit
