#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "runtime/manifest/manifest.hpp"

/// A model's config.json, as Hugging Face transformers saves it, in place of a manifest.
namespace flashjit::detail {

/// Each replaces what the model has.
struct ModelTypes {
  std::optional<DType> dtype;
  std::optional<DType> key_dtype;  ///< of the cache
};

struct Model {
  Manifest manifest;
  std::string summary;  ///< of what was read
};

/// Nothing if `text` is no model's configuration. `passes` is as for read_manifest, and by default
/// those of inference.
std::optional<Model> read_model(std::string_view text, const std::string& name,
                                const ModelTypes& types, const std::optional<PlanOptions>& passes);

}  // namespace flashjit::detail
