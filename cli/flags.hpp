#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "support/fail.hpp"
#include "support/within.hpp"

namespace flashjit::cli {

using detail::fail;
using detail::within;

struct Flag {
  std::string name;         ///< with its dashes
  std::string placeholder;  ///< what the help shows for the value; empty for a switch
  std::string help;
  std::string group;
  bool repeats = false;
  std::function<void(const std::string&)> set;  ///< called for each use
};

/// A command's flags as data, so that only main.cpp includes the parser.
class Flags {
 public:
  /// The heading in the help for the flags that follow.
  void group(std::string title) { group_ = std::move(title); }

  void add(const char* name, bool& target, const char* help);
  void add(const char* name, std::optional<std::int64_t>& target, const char* help);
  void add(const char* name, std::optional<double>& target, const char* help);
  void add(const char* name, const char* placeholder, std::optional<std::string>& target,
           const char* help);
  /// May be given many times.
  void add(const char* name, const char* placeholder, std::vector<std::string>& target,
           const char* help);

  [[nodiscard]] const std::vector<Flag>& all() const { return flags_; }

 private:
  std::string group_ = "Options";
  std::vector<Flag> flags_;
};

// Each takes the whole of `text`, and names `what` when it refuses.
std::int64_t parse_integer(std::string_view what, std::string_view text);
double parse_real(std::string_view what, std::string_view text);
/// The place of `text` among `choices`, ignoring case.
std::size_t parse_choice(std::string_view what, std::string_view text,
                         std::initializer_list<std::string_view> choices);
/// The NAME=VALUE pairs of a flag that repeats. A name may come once.
std::vector<std::pair<std::string, std::string>> parse_assignments(
    std::string_view what, const std::vector<std::string>& texts);

std::vector<std::string> split(std::string_view text, char separator);

}  // namespace flashjit::cli
