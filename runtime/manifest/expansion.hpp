#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "generator/json.hpp"

namespace flashjit::detail {

/// An entry of a manifest, in which a list stands for each of its values.
class Expansion {
 public:
  explicit Expansion(const Field& entry);

  /// Refuses entries that together stand for too much. It expands nothing, so it is quick.
  static void check_total(std::span<const Expansion> entries);

  [[nodiscard]] const std::string& path() const { return path_; }
  [[nodiscard]] std::size_t size() const { return size_; }
  /// One combination of the lists' values. The last list changes fastest.
  [[nodiscard]] Json operator[](std::size_t index) const;

 private:
  struct Member {
    std::string key;
    std::vector<const Json*> values;
  };

  std::string path_;
  std::vector<Member> members_;
  std::size_t size_ = 1;
  std::size_t bytes_ = 0;  // of the mean combination, as text
};

}  // namespace flashjit::detail
