#include "operands.hpp"

#include <algorithm>

#include "flashjit/check.hpp"

namespace flashjit::cli {
namespace {

constexpr std::int64_t kMaxHeads = 1 << 16;

HostTensor boundaries_of(const Extents& lengths) {
  std::vector<double> sums{0};
  for (const std::int64_t length : lengths) sums.push_back(sums.back() + double(length));
  within("the number of packed tokens", static_cast<std::int64_t>(sums.back()), 0, kMaxLength);
  return tensor_of(DType::int32, {std::ssize(sums)}, sums);
}

std::int64_t last_of(const HostTensor& boundaries) {
  return static_cast<std::int64_t>(check::read(boundaries.view()).back());
}

void take_boundaries(Tensors& file, Operands& result) {
  const HostTensor queries = take(file, "cu_seqlens_q", "the layout thd");
  const bool same_rows = result.shape.seq_q == result.shape.seq_k;
  const HostTensor keys = same_rows && !file.contains("cu_seqlens_k")
                              ? queries
                              : take(file, "cu_seqlens_k", "a k of another length than q");
  result.tensors["cu_seqlens_q"] = checked_boundaries("cu_seqlens_q", queries, result.shape.seq_q);
  result.tensors["cu_seqlens_k"] = checked_boundaries("cu_seqlens_k", keys, result.shape.seq_k);
  if (keys.shape != queries.shape) {
    fail("cu_seqlens_k has {} entries; expected {}, as cu_seqlens_q has", keys.shape[0],
         queries.shape[0]);
  }
  result.shape.batch = queries.shape[0] - 1;
}

Operands shape_from_file(const ProblemFlags& flags, const Variant& variant, Tensors& file) {
  const Layout layout = variant.layout();
  Operands result;
  for (const std::string& name : tensor_names(variant)) {
    const Extents& shape = (result.tensors[name] = take(file, name, "attention")).shape;
    if (shape.size() != (layout == Layout::thd ? 3 : 4)) {
      fail(
          "{} has the shape {}, but the layout is {}; thd has 3 axes and needs cu_seqlens_q, "
          "and the others have 4",
          name, text_of(shape), name_of(layout));
    }
  }
  const Extents& q = result.tensors["q"].shape;
  const Extents& k = result.tensors["k"].shape;
  const std::size_t heads = layout == Layout::bshd ? 2 : 1;
  const std::size_t rows = layout == Layout::thd ? 0 : 3 - heads;
  result.shape = {q[0], q[heads], k[heads], q[rows], k[rows]};
  if (q[heads] == 0 || k[heads] == 0 || q[heads] % k[heads] != 0) {
    fail("in the layout {}, k has {} heads; expected a divisor of the {} heads of q",
         name_of(layout), k[heads], q[heads]);
  }
  if (layout == Layout::thd) take_boundaries(file, result);
  check_shape_flags(flags, result.shape);
  return result;
}

/// The types and shapes that the call needs, apart from the boundaries.
Tensors expected_operands(const Variant& variant, const Shape& shape, bool backward) {
  const Layout layout = variant.layout();
  const auto keys = [&](DType dtype, int width) {
    return HostTensor{dtype, extents(layout, shape.batch, shape.seq_k, shape.kv_heads, width)};
  };
  Tensors expected{{"q", {variant.dtype(), query_extents(layout, shape, variant.head_dim())}},
                   {"k", keys(variant.key_dtype(), variant.head_dim())},
                   {"v", keys(variant.value_dtype(), variant.value_head_dim())}};
  if (variant.values_in_keys()) expected.erase("v");
  if (backward) {
    expected["dout"] = {variant.dtype(), query_extents(layout, shape, variant.value_head_dim())};
  }
  if (variant.sinks()) expected["sinks"] = {fp32, {shape.heads}};
  return expected;
}

void check_like(const std::string& name, const HostTensor& given, const HostTensor& expected) {
  const bool any_float = name == "sinks" && (given.dtype == fp16 || given.dtype == bf16);
  if (given.shape == expected.shape && (given.dtype == expected.dtype || any_float)) return;
  fail("{} is {} {}; expected {} {}", name, name_of(given.dtype), text_of(given.shape),
       name_of(expected.dtype), text_of(expected.shape));
}

}  // namespace

std::vector<std::string> tensor_names(const Variant& variant) {
  if (variant.values_in_keys()) return {"q", "k"};
  return {"q", "k", "v"};
}

Extents extents(Layout layout, std::int64_t batch, std::int64_t rows, std::int64_t heads,
                std::int64_t width) {
  if (layout == Layout::thd) return {rows, heads, width};
  if (layout == Layout::bhsd) return {batch, heads, rows, width};
  return {batch, rows, heads, width};
}

HostTensor take(Tensors& file, const std::string& name, std::string_view needed_by) {
  auto node = file.extract(name);
  if (node.empty()) fail("--input has no tensor '{}', which {} needs", name, needed_by);
  require_usable(node.mapped());
  return std::move(node.mapped());
}

void take_optional(Tensors& file, std::initializer_list<const char*> names, Tensors& into) {
  for (const char* name : names) {
    if (file.contains(name)) into.emplace(name, take(file, name, ""));
  }
}

Extents parse_lengths(std::string_view flag, std::string_view text) {
  const std::string what = fmt::format("one of {}", flag);
  Extents lengths;
  for (const std::string& item : split(text, ',')) {
    lengths.push_back(within(what, parse_integer(what, item), 0, kMaxLength));
  }
  return lengths;
}

HostTensor checked_boundaries(std::string_view name, const HostTensor& given, std::int64_t rows) {
  if (is_floating(given.dtype) || given.shape.size() != 1 || given.shape[0] == 0) {
    fail("{} is {} {}; expected integers, one more than there are sequences", name,
         name_of(given.dtype), text_of(given.shape));
  }
  const std::vector<double> values = check::read(given.view());
  for (std::size_t i = 0; i < values.size(); ++i) {
    const double least = i == 0 ? 0 : values[i - 1];
    if (values[i] < least || values[i] > double(rows)) {
      fail("{}[{}] is {}; expected from {} to the {} rows", name, i, values[i], least, rows);
    }
  }
  return tensor_of(DType::int32, given.shape, values);
}

Operands shape_from_flags(const ProblemFlags& flags, Layout layout) {
  Operands result;
  Shape& shape = result.shape;
  shape.batch = within("--batch", flags.batch.value_or(1), 1, kMaxLength);
  shape.heads = within("--heads", flags.heads.value_or(8), 1, kMaxHeads);
  shape.kv_heads = within("--kv-heads", flags.kv_heads.value_or(shape.heads), 1, kMaxHeads);
  shape.seq_q = within("--seq-q", flags.seq_q.value_or(1024), 1, kMaxLength);
  shape.seq_k = within("--seq-k", flags.seq_k.value_or(shape.seq_q), 1, kMaxLength);
  if (shape.heads % shape.kv_heads != 0) {
    fail("--kv-heads is {}; expected a divisor of the {} heads", shape.kv_heads, shape.heads);
  }
  if (flags.lengths && (layout != Layout::thd || flags.batch || flags.seq_q || flags.seq_k)) {
    fail("--lengths needs the layout thd, and replaces --batch, --seq-q and --seq-k");
  }
  if (layout != Layout::thd) return result;

  Extents queries(shape.batch, shape.seq_q);
  Extents keys(shape.batch, shape.seq_k);
  if (flags.lengths) keys = queries = parse_lengths("--lengths", *flags.lengths);
  shape.batch = std::ssize(queries);
  shape.seq_q = last_of(result.tensors["cu_seqlens_q"] = boundaries_of(queries));
  shape.seq_k = last_of(result.tensors["cu_seqlens_k"] = boundaries_of(keys));
  return result;
}

void check_shape_flags(const ProblemFlags& flags, const Shape& shape) {
  const auto agree = [](std::string_view flag, std::optional<std::int64_t> wanted,
                        std::string_view tensor, std::int64_t found) {
    if (wanted.value_or(found) == found) return;
    fail("{} is {}, but {} in --input has {}; leave the flag out", flag, *wanted, tensor, found);
  };
  agree("--batch", flags.batch, "q", shape.batch);
  agree("--heads", flags.heads, "q", shape.heads);
  agree("--seq-q", flags.seq_q, "q", shape.seq_q);
  agree("--kv-heads", flags.kv_heads, "k", shape.kv_heads);
  agree("--seq-k", flags.seq_k, "k", shape.seq_k);
  if (flags.lengths) fail("--lengths is for random data; put cu_seqlens_q into --input");
}

Extents query_extents(Layout layout, const Shape& shape, std::int64_t width) {
  return extents(layout, shape.batch, shape.seq_q, shape.heads, width);
}

Extents lse_extents(Layout layout, const Shape& shape) {
  if (layout == Layout::thd) return {shape.heads, shape.seq_q};
  return {shape.batch, shape.heads, shape.seq_q};
}

Operands operands_from(const ProblemFlags& flags, const Variant& variant, Tensors& file) {
  const Layout layout = variant.layout();
  if (file.contains("k_cache") && !file.contains("k")) {
    fail("--input has k_cache, which is for decoding; add --decode (for emit, --pass decode)");
  }
  const bool given = file.contains("q") || file.contains("k") || file.contains("v") ||
                     file.contains("cu_seqlens_q");
  Operands result = given ? shape_from_file(flags, variant, file) : shape_from_flags(flags, layout);

  Tensors expected = expected_operands(variant, result.shape, flags.backward);
  if (flags.backward && file.contains("dlse")) {
    expected["dlse"] = {fp32, lse_extents(layout, result.shape)};
  }
  if (variant.dropout() > 0) {
    expected["dropout_seed"] = {DType::int64, {2}};
    HostTensor seed = expected["dropout_seed"];
    seed.allocate();
    *reinterpret_cast<std::int64_t*>(seed.data.data()) = flags.seed.value_or(0);
    file.emplace("dropout_seed", seed);
  }
  for (const auto& [name, wanted] : expected) {
    if (!result.tensors.contains(name)) {
      const std::string_view needed_by = name == "dout" ? "the backward pass" : "the variant";
      result.tensors[name] = given || file.contains(name) ? take(file, name, needed_by) : wanted;
    }
    check_like(name, result.tensors[name], wanted);
  }
  take_optional(file, {"q_descale", "k_descale", "v_descale"}, result.tensors);
  return result;
}

}  // namespace flashjit::cli
