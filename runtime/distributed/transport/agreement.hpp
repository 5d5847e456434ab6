#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/distributed/transport/transport.hpp"

namespace flashjit::distributed::detail {

/// What a rank is about to do, as named values that must be the same on every rank.
class Intent {
 public:
  explicit Intent(std::string_view operation) { add("the call", operation); }

  void add(std::string_view name, std::string_view value);
  void add(std::string_view name, std::int64_t value) { add(name, std::to_string(value)); }
  /// Adds all but the operation of `other`.
  void extend(const Intent& other);

  [[nodiscard]] const std::string& text() const { return text_; }

 private:
  std::string text_;
};

/// Every collective operation that waits begins here, in one protocol, so ranks that make different
/// calls find out. Throws on all ranks or on none: what `prepare` threw, or else an error that
/// quotes another rank's or names what differs. The transport stays usable.
void agree(Transport& transport, const std::function<Intent()>& prepare);

/// Every rank's bytes, of any length, in order. The ranks must have agreed to call it.
std::vector<std::string> gather_texts(Transport& transport, const std::string& mine);

}  // namespace flashjit::distributed::detail
