#include "runtime/arguments/mask_key.hpp"

#include <array>
#include <functional>
#include <string_view>

#include "generator/expr/node.hpp"

namespace flashjit::detail {
namespace {

template <class T>
std::int64_t hash_of(const T* first, std::size_t count) {
  const std::string_view bytes(reinterpret_cast<const char*>(first), count * sizeof(T));
  return static_cast<std::int64_t>(std::hash<std::string_view>()(bytes));
}

}  // namespace

MaskKey::MaskKey(const Analysis& analysis)
    : reads_batch_(depends_on(analysis.variant.mask(), Variable::batch)),
      reads_head_(depends_on(analysis.variant.mask(), Variable::head)) {
  const Variant& whole = analysis.variant;
  const Variant mask = Variant()
                           .mask(whole.mask())
                           .full_blocks(whole.full_blocks())
                           .layout(whole.layout() == Layout::thd ? Layout::thd : Layout::bshd);
  of_variant_ = std::hash<std::string>()(mask.to_json());
  inputs_ = mask.inputs().size();
  scalars_ = mask.scalars().size();
}

std::uint64_t MaskKey::of(const fj::Problem& p, const Bindings& bindings, Workspace memory) const {
  const auto address = [](const void* data) { return reinterpret_cast<std::int64_t>(data); };
  const std::array<std::int64_t, 17> words{static_cast<std::int64_t>(of_variant_),
                                           hash_of(bindings.inputs, inputs_),
                                           hash_of(bindings.scalars, scalars_),
                                           address(p.q.cu_seqlens),
                                           p.q.rows,
                                           p.q.start,
                                           p.q.total,
                                           address(p.kv.cu_seqlens),
                                           p.kv.rows,
                                           p.kv.start,
                                           p.kv.total,
                                           p.batch,
                                           reads_batch_ ? p.batch_offset : 0,
                                           reads_head_ ? p.heads : 0,
                                           reads_head_ ? p.head_offset : 0,
                                           address(memory.data),
                                           static_cast<std::int64_t>(memory.bytes)};
  return static_cast<std::uint64_t>(hash_of(words.data(), words.size())) | 1;
}

}  // namespace flashjit::detail
