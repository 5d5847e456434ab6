#pragma once

#include "runtime/binder.hpp"
#include "runtime/call.hpp"
#include "runtime/device.hpp"
#include "runtime/views.hpp"

namespace flashjit::detail {

/// Checks the arguments of one plan's calls and restates them for its back end. A call that passes
/// allocates and formats nothing; one that fails throws InvalidArgument with the argument's name.
class Translator {
 public:
  Translator(const Analysis& analysis, const PlanOptions& options, const Device& device);

  [[nodiscard]] ForwardCall translate(const ForwardArguments& arguments) const;
  [[nodiscard]] BackwardCall translate(const BackwardArguments& arguments) const;

  /// Calls of the whole of `shape` with every optional tensor given, to size a workspace by.
  [[nodiscard]] ForwardCall largest_forward(const Shape& shape) const;
  [[nodiscard]] BackwardCall largest_backward(const Shape& shape) const;

 private:
  /// The extents of q and of k.
  struct Sides {
    Extents q, kv;
  };

  template <class Arguments, class Call>
  Sides translate_shared(const Arguments& arguments, Call& call) const;
  template <class Call>
  void fill_largest(const Shape& shape, Call& call) const;
  /// A tensor of the variant's type; of fp32 too if `may_be_fp32`.
  [[nodiscard]] fj::Rows operand(std::string_view name, const Tensor& tensor, Extents extents,
                                 int width, bool may_be_fp32 = false) const;
  /// A result in the variant's type or fp32; in fp32 alone if there is a `reason` for that.
  [[nodiscard]] fj::Rows result(std::string_view name, const Tensor& tensor, Extents extents,
                                int width, std::string_view reason) const;
  void continue_from(const Partial& previous, Extents extents, ForwardCall& call) const;
  [[nodiscard]] fj::PerHead sinks(const Tensor& tensor, const fj::Problem& problem) const;
  [[nodiscard]] fj::Dropout dropout(const Tensor& seed) const;

  Views views_;
  DType dtype_;
  int head_dim_;
  int value_head_dim_;
  double scale_;
  double dropout_;
  bool sinks_;
  bool forward_;
  bool backward_;
  Binder binder_;
};

}  // namespace flashjit::detail
