// What the mock compiler hands to the mock driver in place of a cubin: this header, then a shared
// object. It is no ELF file and no PTX, so a real driver refuses it.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace fj::harness {

/// The files of twin/, by the name in an include directive.
inline std::map<std::string, std::string> twin_headers() {
  return {
#include "embedded_twin.inc"
  };
}

inline std::uint64_t twin_version() {
  std::string text = FLASHJIT_HARNESS_COMMAND;
  for (const auto& [name, content] : twin_headers()) text += name + content;
  return std::hash<std::string>{}(text);
}

struct ImageHeader {
  std::array<char, 16> magic = {"flashjit twin 1"};
  std::uint64_t version = twin_version();
  std::uint64_t object_bytes = 0;
};

}  // namespace fj::harness
