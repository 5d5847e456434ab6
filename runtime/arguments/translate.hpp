#pragma once

#include "runtime/arguments/binder.hpp"
#include "runtime/arguments/mask_key.hpp"
#include "runtime/arguments/views.hpp"
#include "runtime/backend/call.hpp"
#include "runtime/backend/device.hpp"

namespace flashjit::detail {

/// Checks the arguments of one plan's calls and restates them for its back end. A call that passes
/// allocates and formats nothing; one that fails throws InvalidArgument with the argument's name.
class Translator {
 public:
  Translator(const Analysis& analysis, const PlanOptions& options, const Device& device);

  [[nodiscard]] ForwardCall translate(const ForwardArguments& arguments,
                                      const BindingLists& lists) const;
  [[nodiscard]] BackwardCall translate(const BackwardArguments& arguments,
                                       const BindingLists& lists) const;
  [[nodiscard]] DecodeCall translate(const DecodeArguments& arguments,
                                     const BindingLists& lists) const;
  template <class Arguments>
  [[nodiscard]] auto translate(const Arguments& arguments) const {
    return translate(arguments, lists_of(arguments));
  }

  /// Only the problem, less its lists, and the bindings.
  [[nodiscard]] ForwardCall translate_mask(const ForwardArguments& arguments,
                                           const BindingLists& lists) const;
  [[nodiscard]] const MaskKey& mask_key() const { return mask_key_; }

  /// Calls of the whole of `shape` with every optional tensor given, to size a workspace by.
  [[nodiscard]] ForwardCall largest_forward(const Shape& shape) const;
  [[nodiscard]] BackwardCall largest_backward(const Shape& shape) const;
  [[nodiscard]] DecodeCall largest_decode(const Shape& shape) const;

 private:
  /// The extents of q and of k.
  struct Sides {
    Extents q, kv;
  };

  template <class Arguments, class Call>
  Sides translate_shared(const Arguments& arguments, const BindingLists& lists, Call& call) const;
  template <class Arguments, class Call>
  void translate_sparsity(const Arguments& arguments, Call& call) const;
  [[nodiscard]] fj::BlockLists block_lists(const BlockLists& given,
                                           const fj::Problem& problem) const;
  /// With values_in_keys: the call's `k`, once `v` is seen to be left out.
  [[nodiscard]] static fj::Rows values_in(const fj::Rows& k, const Tensor& v);
  [[nodiscard]] fj::BlockLists largest_lists(const fj::Problem& problem) const;
  template <class Call>
  void fill_largest(const Shape& shape, Call& call) const;
  /// A tensor of Q's type; of fp32 too if `may_be_fp32`.
  [[nodiscard]] fj::Rows operand(std::string_view name, const Tensor& tensor, Extents extents,
                                 int width, bool may_be_fp32 = false) const;
  /// A result in the variant's output type or fp32; in fp32 alone if there is a `reason` for that.
  [[nodiscard]] fj::Rows result(std::string_view name, const Tensor& tensor, Extents extents,
                                int width, std::string_view reason) const;
  [[nodiscard]] fj::LseRows log_sum_exps(bool is_previous, const Tensor& lse,
                                         const Tensor& residual, Extents extents,
                                         Access access) const;
  [[nodiscard]] fj::Rows max_scores(const Tensor& tensor, Extents extents,
                                    const fj::LseRows& lse) const;
  void continue_from(const Partial& previous, Extents extents, ForwardCall& call) const;
  [[nodiscard]] fj::PerHead sinks(const Tensor& tensor, const fj::Problem& problem) const;
  [[nodiscard]] fj::Dropout dropout(const Tensor& seed) const;
  [[nodiscard]] float scale(std::optional<double> given) const;
  [[nodiscard]] fj::Descales descales(const Descales& given, const fj::Problem& problem) const;

  // The parts of a decoding call, in the order in which they build on each other.
  Extents translate_queries(const DecodeArguments& arguments, DecodeCall& call) const;
  void translate_cache(const DecodeArguments& arguments, DecodeCall& call) const;
  void translate_new_rows(const DecodeArguments& arguments, DecodeCall& call) const;
  [[nodiscard]] fj::Rotary rotary(const DecodeArguments& arguments) const;

  Views views_;
  Views cache_views_;  ///< a cache has slots or pages even if the queries are packed
  Variant variant_;
  PlanOptions options_;
  Binder binder_;
  MaskKey mask_key_;
};

}  // namespace flashjit::detail
