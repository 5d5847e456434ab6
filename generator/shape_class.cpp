#include "generator/shape_class.hpp"

#include <bit>

namespace flashjit::detail {

Shape shape_class(Shape shape) {
  const auto power_of_two = [](std::int64_t extent) {
    return static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(extent)));
  };
  shape.batch = power_of_two(shape.batch);
  shape.seq_q = power_of_two(shape.seq_q);
  const bool may_fit_one_tile = shape.seq_k > 128 && shape.seq_k < 256;
  shape.seq_k = may_fit_one_tile ? (shape.seq_k + 15) / 16 * 16 : power_of_two(shape.seq_k);
  return shape;
}

}  // namespace flashjit::detail
