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
  template <class Arguments, class Call>
  void translate_shared(const Arguments& arguments, Call& call) const;
  template <class Call>
  void fill_largest(const Shape& shape, Call& call) const;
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
