#include "generator/expr/tokens.hpp"

#include <algorithm>
#include <array>
#include <charconv>

#include "generator/expr/names.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr std::size_t kMaxTextBytes = std::size_t{1} << 20;
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kNoBreakSpace = "\xC2\xA0";  // comes with text pasted from a page
constexpr std::string_view kSpaces = " \t\r\n";
constexpr std::string_view kSingleSymbols = "+-*/%<>!&|^~()[],;:=?";
constexpr std::array<std::string_view, 10> kDoubleSymbols{
    "**", "//", "<<", ">>", "<=", ">=", "==", "!=", "&&", "||"};

bool is_hexadecimal(std::string_view text) {
  return text.starts_with("0x") || text.starts_with("0X");
}

/// Takes trailing letters too, so that `30f` is one bad number and not two tokens.
std::size_t number_length(std::string_view rest) {
  std::size_t length = 1;
  for (; length < rest.size(); ++length) {
    const char c = rest[length];
    const bool in_exponent = (rest[length - 1] == 'e' || rest[length - 1] == 'E') &&
                             (c == '+' || c == '-') && !is_hexadecimal(rest);
    if (!is_name_character(c) && c != '.' && !in_exponent) break;
  }
  return length;
}

Token token_at(const SourceText& source, std::size_t offset) {
  const std::string_view rest = std::string_view(source.text).substr(offset);
  if (is_digit(rest[0]) || (rest.size() > 1 && rest[0] == '.' && is_digit(rest[1]))) {
    return {Token::Kind::number, rest.substr(0, number_length(rest)), offset};
  }
  if (is_name_character(rest[0])) {
    const auto* end = std::ranges::find_if_not(rest, is_name_character);
    return {Token::Kind::name, {rest.begin(), end}, offset};
  }
  if (std::ranges::count(kDoubleSymbols, rest.substr(0, 2)) > 0) {
    return {Token::Kind::symbol, rest.substr(0, 2), offset};
  }
  if (kSingleSymbols.find(rest[0]) == std::string_view::npos) {
    source.refuse(offset, fmt::format("expected a name, a number or an operator in ASCII, found {}",
                                      in_quotes(rest.substr(0, 1))));
  }
  return {Token::Kind::symbol, rest.substr(0, 1), offset};
}

template <class T, class... Base>
T read_whole(std::string_view digits, std::string_view text, Base... base) {
  T value{};
  const char* const end = digits.data() + digits.size();
  const auto [stop, error] = std::from_chars(digits.data(), end, value, base...);
  if (stop != end || error == std::errc::invalid_argument) {
    fail("expected a number such as 128, 0x7f, 0.5 or 1e-3, found {}", in_quotes(text));
  }
  if (error != std::errc{}) {
    fail("{} does not fit {}", in_quotes(text), std::integral<T> ? "64 bits" : "fp32");
  }
  return value;
}

}  // namespace

void SourceText::refuse(std::size_t offset, std::string_view problem) const {
  constexpr std::size_t kContext = 40;
  const std::string_view before = std::string_view(text).substr(0, offset);
  const auto line = std::ranges::count(before, '\n') + 1;
  std::size_t line_start = line > 1 ? before.rfind('\n') + 1 : 0;
  if (line == 1 && before.starts_with(kByteOrderMark)) line_start = kByteOrderMark.size();

  const std::size_t first = offset - std::min(offset - line_start, kContext);
  const std::size_t last = std::min(text.find_first_of("\r\n", offset), offset + kContext);
  std::string excerpt = text.substr(first, last - first);
  for (char& c : excerpt) {
    if (c < ' ' || c > '~') c = c == '\t' ? ' ' : '?';
  }
  fail("{}, {}column {}: {}\n  {}\n  {:>{}}", label, line > 1 ? fmt::format("line {}, ", line) : "",
       offset - line_start + 1, problem, excerpt, '^', offset - first + 1);
}

std::vector<Token> tokenize(const SourceText& source) {
  const std::string_view text = source.text;
  if (text.size() > kMaxTextBytes) {
    fail("{}: the text has {} bytes; at most {} are supported", source.label, text.size(),
         kMaxTextBytes);
  }
  std::vector<Token> tokens;
  std::size_t offset = text.starts_with(kByteOrderMark) ? kByteOrderMark.size() : 0;
  while ((offset = text.find_first_not_of(kSpaces, offset)) != std::string_view::npos) {
    if (text[offset] == '#') {
      offset = text.find_first_of("\r\n", offset);
    } else if (text.substr(offset).starts_with(kNoBreakSpace)) {
      offset += kNoBreakSpace.size();
    } else {
      tokens.push_back(token_at(source, offset));
      offset += tokens.back().text.size();
    }
  }
  tokens.push_back({Token::Kind::end, {}, text.find_last_not_of(kSpaces) + 1});
  return tokens;
}

Number read_number(std::string_view text, bool negative) {
  const bool hexadecimal = is_hexadecimal(text);
  if (!hexadecimal && text.find_first_of(".eE") != std::string_view::npos) {
    const auto value = read_whole<double>(text, text);
    return negative ? -value : value;
  }
  const std::uint64_t magnitude = hexadecimal ? read_whole<std::uint64_t>(text.substr(2), text, 16)
                                              : read_whole<std::uint64_t>(text, text);
  if (!hexadecimal && text[0] == '0' && magnitude != 0) {
    fail("{} could be meant as octal; leave out the leading 0", in_quotes(text));
  }
  constexpr std::uint64_t kSignBit = std::uint64_t{1} << 63;
  if (magnitude > (negative ? kSignBit : kSignBit - 1)) {
    fail("{} does not fit a signed integer of 64 bits", in_quotes(text));
  }
  return static_cast<std::int64_t>(negative ? -magnitude : magnitude);
}

}  // namespace flashjit::detail
