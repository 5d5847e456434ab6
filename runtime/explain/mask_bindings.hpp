#pragma once

#include <string>
#include <vector>

#include "generator/analysis/interpreter.hpp"

namespace flashjit::detail {

/// The score function has no say in verdicts, so its inputs need no values.
Analysis analyse_mask(const Variant& variant);

/// What a query gives the mask. `analysis` is from analyse_mask.
struct MaskBindings {
  MaskBindings(const Variant& variant, const Analysis& analysis, const TileQuery& query);

  HostBindings values{};
  std::vector<std::string> unbound;
  bool has_scalars = false;
};

}  // namespace flashjit::detail
