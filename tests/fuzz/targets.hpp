#pragma once

#include <span>
#include <string_view>

/// Each target reads some bytes as a user's input, and checks what must hold for any that it
/// accepts. It throws InvalidArgument if the product refuses them; any other exception is a fault.
namespace flashjit::fuzz {

void expression(std::string_view bytes);
void variant(std::string_view bytes);
void manifest(std::string_view bytes);
void tuning(std::string_view bytes);
void safetensors(std::string_view bytes);
void cache(std::string_view bytes);

struct Target {
  std::string_view name;  ///< also that of its folder in corpus/
  void (*read)(std::string_view bytes);

  /// False after a refusal, whose message must be short and printable.
  [[nodiscard]] bool accepts(std::string_view bytes) const;
};

std::span<const Target> targets();

/// Throws std::logic_error unless `holds`.
void require(bool holds, std::string_view claim);
void require_readable(std::string_view message);

}  // namespace flashjit::fuzz
