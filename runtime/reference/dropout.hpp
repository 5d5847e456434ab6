#pragma once

#include <cstdint>

namespace flashjit::detail::reference {

/// Which weights of one head are dropped. Written from the definition, apart from the back ends'.
class Dropout {
 public:
  Dropout(double rate, std::uint64_t seed, std::uint64_t offset, std::uint64_t batch,
          std::uint64_t head)
      : threshold_(static_cast<std::uint32_t>(rate * 0x1p32)), keep_scale_(1 / (1 - rate)) {
    for (const std::uint64_t word : {seed, seed >> 32, offset, offset >> 32, batch, head}) {
      a_ = mix(a_ ^ static_cast<std::uint32_t>(word));
      b_ = mix(b_ + a_);
    }
  }

  /// What the weight is multiplied by: 0 or 1 / (1 - rate).
  [[nodiscard]] double factor(std::int64_t q, std::int64_t kv) const {
    const std::uint32_t row = mix(static_cast<std::uint32_t>(q) + a_);
    const std::uint32_t column = mix(static_cast<std::uint32_t>(kv) ^ b_);
    return (row | 1) * (column | 1) < threshold_ ? 0 : keep_scale_;
  }

 private:
  static std::uint32_t mix(std::uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352dU;
    x = (x ^ x >> 15) * 0x846ca68bU;
    return x ^ x >> 16;
  }

  std::uint32_t threshold_;
  double keep_scale_;
  std::uint32_t a_ = 0x243f6a88;
  std::uint32_t b_ = 0x85a308d3;
};

}  // namespace flashjit::detail::reference
