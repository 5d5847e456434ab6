#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "flashjit/plan.hpp"
#include "tests/support/operands.hpp"
#include "tests/support/random.hpp"

namespace flashjit::test::differential {

/// All that decides the kernels. One compile serves many cases.
struct Subject {
  Variant variant;
  PlanOptions options{};

  [[nodiscard]] std::string str() const;
};

/// The variant depends on the seed alone, and the configuration also on the kind of device.
Subject random_subject(unsigned seed);

/// Subjects that between them launch every kind of kernel.
std::vector<Subject> tour();

/// `variant` with a random mask and score function.
Variant with_random_expressions(const Variant& variant, Random& random);

/// `variant` with a mask that also does much arithmetic on each query and on each key.
Variant with_costly_mask(const Variant& variant, Random& random);
/// Adds a read of any place to the score, or a bias that hides whole tiles.
Variant with_placed_read(const Variant& variant, Random& random);

/// The inputs that may be differentiated.
std::vector<std::string> smooth_inputs(const Variant& variant);

/// What the axes of inputs can count.
struct Sizes {
  std::int64_t batch, heads, longest_q, longest_kv, q_rows, kv_rows;
};

/// Gives each input and scalar a value that suits its name, such as `slopes_2`.
void bind_randomly(Operands& operands, const Sizes& sizes, Random& random);

/// Moves the values to memory with its axes in another order and poisoned gaps. With `vectors`, the
/// last axis stays contiguous, and starts on 16 bytes.
void restride(const Engine& engine, Array& array, bool vectors, Random& random);

}  // namespace flashjit::test::differential
