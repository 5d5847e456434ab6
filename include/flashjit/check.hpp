#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "flashjit/arguments.hpp"
#include "flashjit/variant.hpp"

/// Checks results against attention in float64. Every tensor here is in host memory.
namespace flashjit::check {

/// The elements, last axis fastest.
FLASHJIT_API std::vector<double> read(const Tensor& tensor);
/// Stores one value for each element, rounded to the tensor's type.
FLASHJIT_API void write(std::span<const double> values, const Tensor& tensor);
/// Stores normal random values, which depend on the seed and the shape but not on the strides.
FLASHJIT_API void fill_normal(const Tensor& tensor, std::uint64_t seed, double deviation = 1);

/// One tensor judged by the accuracy rule, which gives each element an allowance of its own. If all
/// keep to it, these are the largest error and the largest allowance. Otherwise they are those of
/// the element that exceeds its allowance by most.
struct FLASHJIT_API Comparison {
  std::string tensor;
  double error = 0;        ///< infinite for a NaN or a mismatched infinity
  double plain_error = 0;  ///< the largest of a plain implementation in the input type
  double allowance = 0;
  std::vector<std::int64_t> worst{};  ///< the place of that error
  double actual = 0;                  ///< the two values there
  double expected = 0;

  [[nodiscard]] bool passed() const { return error <= allowance; }
  [[nodiscard]] std::string str() const;
};

/// What a call should give. It takes a whole problem: no placement, partial result or accumulation.
/// The results are `out`, `lse`, and `max_score` if the variant has it; for a backward call also
/// `dq`, `dk`, `dv`, `dsinks`, and `d[x]` for each input x named in `dinputs`; for decoding with
/// new rows also `k_cache` and `v_cache`, whose other rows must keep their values exactly. No
/// tensor of the arguments is written.
class FLASHJIT_API Reference {
 public:
  /// `threads` 0 means one for each core.
  Reference(const Variant& variant, const ForwardArguments& arguments, int threads = 0);
  Reference(const Variant& variant, const BackwardArguments& arguments, int threads = 0);
  /// Takes the cache as it is before the append.
  Reference(const Variant& variant, const DecodeArguments& arguments, int threads = 0);

  [[nodiscard]] Comparison compare(const std::string& name, const Tensor& actual) const;
  /// A result as a contiguous fp64 tensor, which lives as long as this object.
  [[nodiscard]] Tensor exact(const std::string& name) const;

 private:
  struct Results;
  std::shared_ptr<const Results> results_;
};

}  // namespace flashjit::check
