#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json_fwd.hpp>

#include "flashjit/tensor.hpp"

/// JSON as people write it, with errors that give the place.
namespace flashjit::detail {

using Json = nlohmann::ordered_json;

inline constexpr std::size_t kMaxJsonBytes = std::size_t{16} << 20;

/// Takes comments, a byte order mark and UTF-16, and refuses a repeated key. `what` is for
/// messages.
Json parse_json(std::string_view text, std::string_view what);

/// Keys and named choices ignore case, and `-` stands for `_` as it does in a flag.
std::string normalised(std::string_view word);

/// Those that Variant::from_json takes.
std::vector<std::string_view> variant_keys();

/// A value, and the keys that lead to it. Each reader refuses a value of another kind.
struct Field {
  const Json& value;
  std::string path;

  [[noreturn]] void refuse(std::string_view expected) const;

  /// Without the spaces around it.
  [[nodiscard]] std::string text(std::string_view expected) const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] double number() const;
  [[nodiscard]] int integer() const;
  /// The place of the value among `choices`.
  [[nodiscard]] std::size_t choice(const std::vector<std::string_view>& choices) const;
  [[nodiscard]] DType dtype() const;
  [[nodiscard]] std::string expression() const;

  /// An object's, by their keys as written.
  [[nodiscard]] std::vector<std::pair<std::string, Field>> members() const;
  /// A list's; any other value counts as a list of one.
  [[nodiscard]] std::vector<Field> items() const;
  /// Likewise, but an empty list is refused.
  [[nodiscard]] std::vector<Field> some_items() const;
  /// The member that `key` names in any spelling. A null counts as not given.
  [[nodiscard]] std::optional<Field> find(std::string_view key) const;
  [[nodiscard]] Field require(std::string_view key) const;
  void allow_only(const std::vector<std::string_view>& keys) const;
  /// Comes before `allow_only`, since a newer version may have keys that this one lacks.
  void check_version(int newest) const;
};

}  // namespace flashjit::detail
