// From bytes to a JSON document of bounded size.

#include <iconv.h>

#include <cstdint>
#include <set>

#include <nlohmann/json.hpp>

#include "generator/json.hpp"
#include "support/fail.hpp"
#include "support/fork.hpp"
#include "support/quote.hpp"

namespace flashjit::detail {
namespace {

constexpr std::size_t kMaxDepth = 8;
constexpr std::size_t kMaxKeys = 1024;
constexpr std::size_t kMaxValues = std::size_t{1} << 18;

/// PowerShell and Notepad save UTF-16, after a byte order mark.
std::string as_utf8(std::string text, std::string_view what) {
  if (!text.starts_with("\xFE\xFF") && !text.starts_with("\xFF\xFE")) return text;
  std::string result(2 * text.size(), '\0');
  char* in = text.data();
  char* out = result.data();
  std::size_t unread = text.size();
  std::size_t room = result.size();
  const ForkGuard guard;  // glibc loads the converter as a shared library
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) == -1) {
    fail("{} is UTF-16, for which this system has no converter; save it as UTF-8", what);
  }
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  if (unread != 0) {
    fail("{}'s UTF-16 text has half a character at byte {}", what, text.size() - unread);
  }
  result.resize(result.size() - room);
  return result;
}

/// Whether a list or an object ends with `read`, right after a comma.
bool has_trailing_comma(std::string_view read) {
  if (!read.ends_with('}') && !read.ends_with(']')) return false;
  read.remove_suffix(1);
  return read.substr(0, read.find_last_not_of(" \t\r\n") + 1).ends_with(',');
}

/// A pass before the document is built. A callback of the library's own parser could do the same,
/// but would make that take quadratic time on a list of objects.
class Inspector final : public Json::json_sax_t {
 public:
  Inspector(std::string_view text, std::string_view what) : text_(text), what_(what) {}

  bool null() override { return count(); }
  bool boolean(bool) override { return count(); }
  bool number_integer(number_integer_t) override { return count(); }
  bool number_unsigned(number_unsigned_t) override { return count(); }
  bool number_float(number_float_t, const string_t&) override { return count(); }
  bool string(string_t&) override { return count(); }
  bool binary(binary_t&) override { return count(); }
  bool start_object(std::size_t) override { return open(); }
  bool start_array(std::size_t) override { return open(); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  /// Of a repeated key, the library would keep only the last.
  bool key(string_t& name) override {
    if (!keys_.back().insert(name).second) {
      fail("the key {} is given twice in {}", in_quotes(name), what_);
    }
    if (keys_.back().size() > kMaxKeys) {
      fail("an object in {}'s JSON has more than {} keys", what_, kMaxKeys);
    }
    return true;
  }

  bool parse_error(std::size_t position, const std::string& token,
                   const Json::exception& error) override {
    constexpr std::size_t kShown = 32;
    std::string message = error.what();
    // The library quotes all that it last read, however long and in whatever encoding.
    if (const auto at = message.rfind("'" + token + "'"); at != std::string::npos) {
      const std::size_t start = token.size() - std::min(token.size(), kShown);
      message.replace(at, token.size() + 2, in_quotes(token.substr(start)));
    }
    if (has_trailing_comma(text_.substr(0, position))) {
      message += "; JSON allows no comma after the last item";
    }
    fail("{} is not valid JSON: {}", what_, message.substr(message.find("] ") + 2));
  }

 private:
  bool count() {
    if (++values_ > kMaxValues) fail("{}'s JSON has more than {} values", what_, kMaxValues);
    return true;
  }

  bool open() {
    keys_.emplace_back();
    if (keys_.size() > kMaxDepth) fail("{}'s JSON is nested more than {} deep", what_, kMaxDepth);
    return count();
  }

  bool close() {
    keys_.pop_back();
    return true;
  }

  std::string_view text_;
  std::string_view what_;
  std::vector<std::set<std::string>> keys_;  // of each list and object that is open
  std::size_t values_ = 0;
};

}  // namespace

Json parse_json(std::string_view text, std::string_view what) {
  if (text.size() > kMaxJsonBytes)
    fail("{} has more than {} MiB of JSON", what, kMaxJsonBytes >> 20);
  const std::string bytes = as_utf8(std::string(text), what);
  if (bytes.empty()) fail("{} is not valid JSON: it is empty", what);
  // The JSON library would stop at it and ignore the rest.
  if (bytes.find('\0') != std::string::npos) {
    fail("{} is not valid JSON: it holds a zero byte; save it as UTF-8", what);
  }
  Inspector inspector(bytes, what);
  Json::sax_parse(bytes, &inspector, Json::input_format_t::json, /*strict=*/true,
                  /*ignore_comments=*/true);
  return Json::parse(bytes, nullptr, /*allow_exceptions=*/true, /*ignore_comments=*/true);
}

}  // namespace flashjit::detail
