#include "support/text.hpp"

namespace flashjit::detail {

std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& c : lower) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return lower;
}

std::string listed(std::span<const std::string_view> words, std::string_view before_last) {
  std::string text;
  for (const std::string_view& word : words) {
    if (!text.empty()) text += &word == &words.back() ? before_last : ", ";
    text += word;
  }
  return text;
}

}  // namespace flashjit::detail
