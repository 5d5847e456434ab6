#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "flashjit/error.hpp"
#include "flashjit/expr.hpp"

namespace flashjit::detail {

/// A text that the user wrote, and what messages call it: "mask", "score".
struct SourceText {
  std::string label;
  std::string text;

  /// Throws InvalidArgument with the column of `offset`, and the line around it.
  [[noreturn]] void refuse(std::size_t offset, std::string_view problem) const;

  /// Runs `action`, and blames `offset` for what it refuses.
  template <class Action>
  auto blaming(std::size_t offset, const Action& action) const {
    try {
      return action();
    } catch (const InvalidArgument& error) {
      refuse(offset, error.what());
    }
  }
};

struct Token {
  enum class Kind : std::uint8_t { name, number, symbol, end };
  Kind kind;
  std::string_view text;
  std::size_t offset;
};

/// The last token is the end. The tokens point into `source`.
std::vector<Token> tokenize(const SourceText& source);

/// The value of a number token, negated first if `negative` so that INT64_MIN can be written.
Number read_number(std::string_view text, bool negative);

}  // namespace flashjit::detail
