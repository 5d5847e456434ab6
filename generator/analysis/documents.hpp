#pragma once

#include <optional>

#include "generator/analysis/analysis.hpp"

namespace flashjit::detail {

/// The two sides of a residual such as `document[q] == document[kv]`. Only their values can show
/// that they agree and divide a sequence into runs, so the GPU checks that in each call.
struct DocumentIds {
  Expr of_query = 0;
  Expr of_key = 0;
};

/// It depends on the mask and the layout alone, as a prepared mask must.
std::optional<DocumentIds> document_ids(const Analysis& analysis);

/// Whether the GPU's kernels start their tiles where such documents do.
bool follows_documents(const Analysis& analysis);

}  // namespace flashjit::detail
