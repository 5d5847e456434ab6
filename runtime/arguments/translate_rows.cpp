#include "runtime/arguments/translate_rows.hpp"

#include <climits>

#include "runtime/arguments/views.hpp"
#include "support/dtype.hpp"
#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr int kMaxCacheWidth = 576;

bool is_wide_float(DType dtype) { return dtype == fp16 || dtype == bf16 || dtype == fp32; }

void check_floats(std::string_view name, const Tensor& tensor, bool may_be_fp8 = false) {
  const std::string_view expected =
      may_be_fp8 ? "fp16, bf16, fp32, e4m3 or e5m2" : "fp16, bf16 or fp32";
  if (!tensor.given()) fail("{} is missing; expected a tensor of {}", name, expected);
  if (!is_wide_float(tensor.dtype) && !(may_be_fp8 && is_fp8(tensor.dtype)))
    fail("{} has the type {}; expected {}", name, name_of(tensor.dtype), expected);
}

/// Of a tensor whose rank has been checked.
int width_of(std::string_view name, const Tensor& tensor, int most) {
  const std::int64_t width = tensor.shape[tensor.rank - 1];
  const int multiple = is_fp8(tensor.dtype) ? 16 : 8;
  if (width < 1 || width > most || width % multiple != 0) {
    fail("{} has the shape {}; expected a head size that is a multiple of {}, up to {}", name,
         shape_text(tensor), multiple, most);
  }
  return static_cast<int>(width);
}

Views views_for(const Device& device, Layout layout) {
  if (layout > Layout::thd)
    fail("layout is {}; expected bshd, bhsd or thd", static_cast<int>(layout));
  return {layout, device.row_alignment(), device};
}

struct NamedTensor {
  std::string_view name;
  const Tensor& tensor;
};

/// Checks the keys' or the values' side of an append.
class AppendSides {
 public:
  AppendSides(const Device& device, const AppendArguments& arguments)
      : rows_(views_for(device, Layout::thd)),
        pages_(
            views_for(device, arguments.layout == Layout::thd ? Layout::bshd : arguments.layout)) {
    check_floats("k_cache", arguments.k_cache, true);
    check_floats("k_new", arguments.k_new, true);
    cache_ = pages_.extents_of("k_cache", arguments.k_cache);
    fresh_ = {1, rows_.extents_of("k_new", arguments.k_new).rows, cache_.heads};
    if (cache_.batch * cache_.rows >= INT_MAX) {
      fail("k_cache has {} pages of {} rows; expected fewer than {} rows in all", cache_.batch,
           cache_.rows, INT_MAX);
    }
  }

  [[nodiscard]] fj::AppendPart part(NamedTensor fresh, NamedTensor cache,
                                    NamedTensor descale) const {
    check_floats(cache.name, cache.tensor, true);
    const DType stored = cache.tensor.dtype;
    const bool quantises =
        is_fp8(stored) && fresh.tensor.given() && is_wide_float(fresh.tensor.dtype);
    if (!quantises) check_type(fresh.name, fresh.tensor, stored, stored, ", as the cache has");
    (void)pages_.extents_of(cache.name, cache.tensor);
    const int width = width_of(cache.name, cache.tensor, kMaxCacheWidth);
    const fj::AppendPart result{
        {1, static_cast<int>(fresh_.rows), static_cast<int>(fresh_.heads), width},
        rows_.vectors(fresh.name, fresh.tensor, fresh_, width, Access::read),
        pages_.vectors(cache.name, cache.tensor, cache_, width, Access::write),
        per_head(descale, stored),
        0};
    check_apart({cache.name, result.target}, {{fresh.name, result.source}}, rows_.placeholder());
    return result;
  }

  [[nodiscard]] fj::SlotMapping mapping(const Tensor& slots) const {
    check_type("slot_mapping", slots, DType::int32, DType::int64);
    if (slots.rank != 1 || slots.shape[0] != fresh_.rows) {
      fail("slot_mapping has the shape {}; expected [{}], one for each token of k_new",
           shape_text(slots), fresh_.rows);
    }
    if (fresh_.rows > 0) {
      rows_.check_memory("slot_mapping", slots);
      check_contiguous("slot_mapping", slots);
    }
    return {slots.data, slots.dtype == DType::int64, static_cast<int>(fresh_.rows),
            static_cast<int>(cache_.batch * cache_.rows),
            fj::Divisor(static_cast<int>(cache_.rows))};
  }

 private:
  [[nodiscard]] fj::Descale per_head(NamedTensor descale, DType stored) const {
    const auto& [name, tensor] = descale;
    if (!is_fp8(stored)) refuse_if_given(name, tensor, "the cache is not fp8");
    if (!tensor.given()) return {};
    check_type(name, tensor, fp32, fp32);
    if (tensor.rank != 1 || tensor.shape[0] != cache_.heads) {
      fail("{} has the shape {}; expected [{}], one for each KV head", name, shape_text(tensor),
           cache_.heads);
    }
    rows_.check_memory(name, tensor);
    return {static_cast<const float*>(tensor.data), 0, cache_.heads > 1 ? tensor.strides[0] : 0};
  }

  Views rows_;
  Views pages_;
  Extents cache_{};
  Extents fresh_{};
};

fj::MergePart view_of(const Views& views, const Partial& part, Extents extents, int width,
                      Access access) {
  check_floats("out", part.out);
  fj::MergePart view{views.vectors("out", part.out, extents, width, access), {}};
  if (access == Access::write && !part.lse.given()) {
    refuse_if_given("lse_residual", part.lse_residual, "lse is not given");
    return view;
  }
  view.lse.rounded = views.numbers("lse", part.lse, extents, access);
  if (!part.lse_residual.given()) return view;
  view.lse.residual = views.numbers("lse_residual", part.lse_residual, extents, access);
  check_apart({"lse_residual", view.lse.residual}, {{"lse", view.lse.rounded}},
              views.placeholder());
  return view;
}

}  // namespace

SlotAppendCall translate(const Device& device, const AppendArguments& arguments) {
  const AppendSides sides(device, arguments);
  SlotAppendCall call{};
  call.k = sides.part({"k_new", arguments.k_new}, {"k_cache", arguments.k_cache},
                      {"k_descale", arguments.k_descale});
  if (arguments.v_cache.given()) {
    call.v = sides.part({"v_new", arguments.v_new}, {"v_cache", arguments.v_cache},
                        {"v_descale", arguments.v_descale});
    check_apart({"v_cache", call.v.target}, {{"k_cache", call.k.target}}, device.placeholder());
  } else {
    refuse_if_given("v_new", arguments.v_new, "v_cache is not");
    refuse_if_given("v_descale", arguments.v_descale, "v_cache is not");
  }
  call.mapping = sides.mapping(arguments.slot_mapping);
  call.allows_repeats = arguments.allow_repeats;
  return call;
}

void check_part_count(std::size_t count) {
  if (count >= 1 && count <= fj::kMaxMergeParts) return;
  fail("there are {} parts; expected from 1 to {}. Merge more in groups, through fp32 results",
       count, fj::kMaxMergeParts);
}

MergeCall translate(const Device& device, const MergeArguments& arguments,
                    std::span<const Partial> parts) {
  check_part_count(parts.size());
  const Views views = views_for(device, arguments.layout);
  check_floats("out", arguments.out);
  const Extents extents = views.extents_of("out", arguments.out);
  const int width = width_of("out", arguments.out, fj::kMaxLength);
  const auto [out, lse] = view_of(views, {arguments.out, arguments.lse, arguments.lse_residual},
                                  extents, width, Access::write);
  MergeCall call{};
  call.extents = {static_cast<int>(extents.batch), static_cast<int>(extents.rows),
                  static_cast<int>(extents.heads), width};
  call.out = out;
  call.lse = lse;
  for (const Partial& given : parts) {
    try {
      const fj::MergePart part = view_of(views, given, extents, width, Access::read);
      check_same_or_apart({"out", part.out}, {"out", out}, views.placeholder());
      check_same_or_apart({"lse", part.lse.rounded}, {"lse", lse.rounded}, views.placeholder());
      if (lse.residual.data != nullptr) {
        check_same_or_apart({"lse_residual", part.lse.residual}, {"lse_residual", lse.residual},
                            views.placeholder());
      }
      call.parts[call.count] = part;
    } catch (const InvalidArgument& error) {
      fail("parts[{}].{}", call.count, error.what());
    }
    ++call.count;
  }
  return call;
}

}  // namespace flashjit::detail
