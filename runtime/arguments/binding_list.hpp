#pragma once

#include <cstddef>
#include <string_view>
#include <utility>
#include <vector>

#include "flashjit/arguments.hpp"

namespace flashjit::detail {

/// A view of an array of named values, C++'s or C's, so that a call from either copies no name.
template <class Value>
class BindingList {
 public:
  using Entry = std::pair<std::string_view, Value>;
  using Read = Entry (*)(const void* array, std::size_t index);

  BindingList() = default;
  BindingList(const void* array, std::size_t size, Read read)
      : array_(array), size_(size), read_(read) {}
  template <class Binding>
  BindingList(const std::vector<Binding>& given)  // NOLINT(google-explicit-constructor)
      : BindingList(given.data(), given.size(), [](const void* array, std::size_t index) {
          const auto& [name, value] = static_cast<const Binding*>(array)[index];
          return Entry{name, value};
        }) {}

  [[nodiscard]] std::size_t size() const { return size_; }
  Entry operator[](std::size_t index) const { return read_(array_, index); }

 private:
  const void* array_ = nullptr;
  std::size_t size_ = 0;
  Read read_ = nullptr;
};

/// Stands for the members of these names in a call's arguments.
struct BindingLists {
  BindingList<Tensor> inputs;
  BindingList<Number> scalars;
  BindingList<Tensor> dinputs{};
};

template <class Arguments>
BindingLists lists_of(const Arguments& arguments) {
  BindingLists lists{arguments.inputs, arguments.scalars};
  if constexpr (requires { arguments.dinputs; }) lists.dinputs = arguments.dinputs;
  return lists;
}

}  // namespace flashjit::detail
