#pragma once

#include "flashjit/plan.hpp"
#include "host_tensor.hpp"
#include "problem_flags.hpp"

namespace flashjit::cli {

/// q, k, v and what goes with them, and the shape that they make.
struct Operands {
  Shape shape;
  Tensors tensors;  ///< those to be drawn at random are not allocated
};

/// Takes out of `file` what it uses. Without q, k and v there, the flags give the shape.
Operands operands_from(const ProblemFlags& flags, const Variant& variant, Tensors& file);

/// The same for decoding, whose Shape::seq_k is the cache's capacity for one request.
Operands decode_operands_from(const ProblemFlags& flags, const Variant& variant, Tensors& file);

// What those two share.

constexpr std::int64_t kMaxLength = 1 << 28;

Extents extents(Layout layout, std::int64_t batch, std::int64_t rows, std::int64_t heads,
                std::int64_t width);
HostTensor take(Tensors& file, const std::string& name, std::string_view needed_by);
/// Moves those of `names` that the file has. The library checks them.
void take_optional(Tensors& file, std::initializer_list<const char*> names, Tensors& into);
/// The value of a flag such as --lengths.
Extents parse_lengths(std::string_view flag, std::string_view text);
/// A kernel cannot report bad boundaries, so they are checked here. Any integer type will do.
HostTensor checked_boundaries(std::string_view name, const HostTensor& given, std::int64_t rows);
Operands shape_from_flags(const ProblemFlags& flags, Layout layout);
/// Refuses a flag that contradicts the input file.
void check_shape_flags(const ProblemFlags& flags, const Shape& shape);

/// The shape of a tensor with one vector for each query and head, and of the log-sum-exp.
/// "q", "k" and, unless it lies in the keys, "v".
std::vector<std::string> tensor_names(const Variant& variant);
Extents query_extents(Layout layout, const Shape& shape, std::int64_t width);
Extents lse_extents(Layout layout, const Shape& shape);

}  // namespace flashjit::cli
