// The tensors of a decode call, from a file or at random.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>
#include <random>

#include "flashjit/check.hpp"
#include "operands.hpp"

namespace flashjit::cli {
namespace {

using Int = std::int64_t;

Layout cache_layout(Layout layout) { return layout == Layout::bhsd ? layout : Layout::bshd; }

/// Any integer type will do in a file.
HostTensor as_int32(const std::string& name, const HostTensor& given) {
  if (is_floating(given.dtype)) fail("{} is {}; expected integers", name, name_of(given.dtype));
  const std::vector<double> values = check::read(given.view());
  using Limits = std::numeric_limits<int>;
  for (const double value : values) {
    if (value < Limits::min() || value > Limits::max()) {
      fail("{} holds {}; expected numbers that fit 32 bits", name, value);
    }
  }
  return tensor_of(DType::int32, given.shape, values);
}

Shape shape_of(const Tensors& tensors, Layout layout) {
  const Extents& q = tensors.at("q").shape;
  const Extents& k = tensors.at("k_cache").shape;
  if (q.size() != (layout == Layout::thd ? 3 : 4) || k.size() != 4) {
    fail("q and k_cache have the shapes {} and {}; expected 4 axes each, or with thd 3 for q",
         text_of(q), text_of(k));
  }
  const bool heads_first = layout == Layout::bhsd;
  Shape shape{q[0], q[heads_first ? 1 : q.size() - 2], k[heads_first ? 1 : 2],
              q[heads_first ? 2 : q.size() - 3], k[heads_first ? 2 : 1]};
  if (layout == Layout::thd) shape.batch = tensors.at("cu_seqlens_q").shape[0] - 1;
  if (const auto table = tensors.find("page_table"); table != tensors.end()) {
    const Extents& pages = table->second.shape;
    if (pages.size() != 2 || pages[1] > kMaxLength || shape.seq_k > kMaxLength) {
      fail("page_table has the shape {}; expected [requests, pages for each]", text_of(pages));
    }
    shape.seq_k *= pages[1];
  }
  return shape;
}

Operands from_file(const ProblemFlags& flags, const Variant& variant, Tensors& file) {
  if (flags.page_size || flags.cache_lengths || flags.append) {
    fail("{} is for random data; --input has the cache", flags.page_size ? "--page-size"
                                                         : flags.append  ? "--append"
                                                                         : "--cache-lengths");
  }
  Tensors tensors;
  for (const char* name : {"q", "k_cache"}) tensors[name] = take(file, name, "decoding");
  if (!variant.values_in_keys()) tensors["v_cache"] = take(file, "v_cache", "decoding");
  if (variant.sinks()) tensors["sinks"] = take(file, "sinks", "the variant");
  if (flags.rotary || flags.hold_queries) {
    tensors["rotary_cos"] = take(file, "rotary_cos", flags.rotary ? "--rotary" : "--hold-queries");
  }
  take_optional(file, {"k_new", "v_new", "rotary_cos", "rotary_sin"}, tensors);
  for (const char* name :
       {"cache_lengths", "cache_slots", "left_padding", "page_table", "cu_seqlens_new"}) {
    if (file.contains(name)) tensors[name] = as_int32(name, take(file, name, ""));
  }
  if (variant.layout() == Layout::thd) {
    tensors["cu_seqlens_q"] = checked_boundaries(
        "cu_seqlens_q", take(file, "cu_seqlens_q", "the layout thd"), tensors["q"].shape[0]);
  }
  const Shape shape = shape_of(tensors, variant.layout());
  check_shape_flags(flags, shape);
  return {shape, std::move(tensors)};
}

/// Each request's keys, the appended ones included.
Extents keys_from(const ProblemFlags& flags, Int requests) {
  if (!flags.cache_lengths) {
    return Extents(requests, within("--seq-k", flags.seq_k.value_or(1024), 1, kMaxLength));
  }
  Extents keys = parse_lengths("--cache-lengths", *flags.cache_lengths);
  if (flags.seq_k || std::ssize(keys) != requests) {
    fail("--cache-lengths replaces --seq-k, and needs a number for each of {} requests", requests);
  }
  return keys;
}

/// The queries' boundaries and shape, as for a forward call.
Operands queries_from(ProblemFlags flags, Layout layout) {
  flags.seq_k.reset();
  if (!flags.lengths) {
    flags.seq_q = flags.seq_q.value_or(1);
    if (flags.cache_lengths && !flags.batch) flags.batch = split(*flags.cache_lengths, ',').size();
  }
  Operands result = shape_from_flags(flags, layout);
  result.tensors.erase("cu_seqlens_k");
  return result;
}

HostTensor lengths_before(const ProblemFlags& flags, const Operands& queries, const Extents& keys) {
  std::vector<double> lengths(keys.begin(), keys.end());
  const auto found = queries.tensors.find("cu_seqlens_q");
  const std::vector<double> starts =
      found == queries.tensors.end() ? std::vector<double>() : check::read(found->second.view());
  for (std::size_t i = 0; flags.append && i < keys.size(); ++i) {
    const double fresh = starts.empty() ? double(queries.shape.seq_q) : starts[i + 1] - starts[i];
    if (fresh > lengths[i]) {
      fail("--append adds {} keys to request {}, which is to have {} in all", fresh, i, keys[i]);
    }
    lengths[i] -= fresh;
  }
  return tensor_of(DType::int32, {std::ssize(keys)}, lengths);
}

HostTensor shuffled_pages(Int requests, Int pages_each, Int seed) {
  std::vector<double> pages(within("the number of pages", requests * pages_each, 1, kMaxLength));
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937_64(seed));
  return tensor_of(DType::int32, {requests, pages_each}, pages);
}

void add_rotary_tables(Tensors& tensors, Int positions, int head_dim) {
  const int pairs = std::max(head_dim / 16, 1) * 8;
  std::vector<double> cos;
  std::vector<double> sin;
  for (Int position = 0; position < positions; ++position) {
    for (int pair = 0; pair < pairs; ++pair) {
      const double angle = static_cast<double>(position) * std::pow(1e4, -double(pair) / pairs);
      cos.push_back(std::cos(angle));
      sin.push_back(std::sin(angle));
    }
  }
  tensors["rotary_cos"] = tensor_of(fp32, {positions, pairs}, cos);
  tensors["rotary_sin"] = tensor_of(fp32, {positions, pairs}, sin);
}

Operands from_flags(const ProblemFlags& flags, const Variant& variant, Tensors& file) {
  if (flags.rotary && !flags.append) fail("--rotary needs new keys; add --append");
  if (flags.hold_queries && !flags.rotary) fail("--hold-queries needs --rotary");
  const Layout layout = variant.layout();
  Operands result = queries_from(flags, layout);
  Shape& shape = result.shape;
  Tensors& tensors = result.tensors;
  const Extents keys = keys_from(flags, shape.batch);
  tensors["cache_lengths"] = lengths_before(flags, result, keys);
  const Int longest = std::max<Int>(std::ranges::max(keys), 1);
  const Int rows = within("--page-size", flags.page_size.value_or(longest), 1, kMaxLength);
  const Int pages = (longest + rows - 1) / rows;
  shape.seq_k = pages * rows;
  if (flags.page_size) {
    tensors["page_table"] = shuffled_pages(shape.batch, pages, flags.seed.value_or(0));
  }

  tensors["q"] = {variant.dtype(), query_extents(layout, shape, variant.head_dim())};
  const auto add = [&](const std::string& name, DType dtype, int width) {
    tensors[name + "_cache"] = {
        dtype, extents(cache_layout(layout), shape.batch * pages, rows, shape.kv_heads, width)};
    if (!flags.append) return;
    tensors[name + "_new"] = {variant.dtype(),
                              extents(layout, shape.batch, shape.seq_q, shape.kv_heads, width)};
  };
  add("k", variant.key_dtype(), variant.head_dim());
  if (!variant.values_in_keys()) add("v", variant.value_dtype(), variant.value_head_dim());
  if (flags.rotary) add_rotary_tables(tensors, shape.seq_k, variant.head_dim());
  if (variant.sinks()) {
    take_optional(file, {"sinks"}, tensors);
    tensors.emplace("sinks", HostTensor{fp32, {shape.heads}});
  }
  return result;
}

}  // namespace

Operands decode_operands_from(const ProblemFlags& flags, const Variant& variant, Tensors& file) {
  const bool given = file.contains("q") || file.contains("k_cache") || file.contains("v_cache");
  Operands result = given ? from_file(flags, variant, file) : from_flags(flags, variant, file);
  take_optional(file, {"q_descale", "k_descale", "v_descale"}, result.tensors);
  return result;
}

}  // namespace flashjit::cli
