#include "lists.hpp"

#include <algorithm>
#include <numeric>
#include <random>

#include "flashjit/check.hpp"
#include "operands.hpp"

namespace flashjit::cli {
namespace {

constexpr std::int64_t kMaxListed = 1 << 22;
constexpr double kMaxEntries = 1 << 28;

std::int64_t ceil_div(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }

HostTensor as_int32(std::string_view name, const HostTensor& given) {
  if (given.dtype == DType::int32) return given;
  if (is_floating(given.dtype) || given.dtype == DType::boolean) {
    fail("{} is {} {}; expected integers", name, name_of(given.dtype), text_of(given.shape));
  }
  const std::vector<double> values = check::read(given.view());
  HostTensor narrow = tensor_of(DType::int32, given.shape, values);
  if (check::read(narrow.view()) != values)
    fail("{} has a number that does not fit in int32", name);
  return narrow;
}

Extents integers_of(const Problem& problem, const char* name) {
  const auto found = problem.operands.find(name);
  if (found == problem.operands.end()) return {};
  const std::vector<double> values = check::read(found->second.view());
  return {values.begin(), values.end()};
}

/// The keys of each sequence; in decoding, less those that the call appends.
Extents keys_of(const Problem& problem) {
  Extents keys(problem.shape.batch, problem.shape.seq_k);
  const Extents starts = integers_of(problem, "cu_seqlens_k");
  const Extents lengths = integers_of(problem, "cache_lengths");
  const Extents padding = integers_of(problem, "left_padding");
  for (std::size_t i = 0; i < keys.size(); ++i) {
    if (i + 1 < starts.size()) keys[i] = starts[i + 1] - starts[i];
    if (i < lengths.size()) keys[i] = std::min(keys[i], lengths[i]);
    if (i < padding.size()) keys[i] -= std::max<std::int64_t>(padding[i], 0);
  }
  return keys;
}

/// For each batch entry and block of queries, how many blocks of keys its longest sequence has.
std::vector<Extents> listable_blocks(const Problem& problem) {
  const auto [q_block, kv_block] = problem.variant.block_size();
  const Extents keys = keys_of(problem);
  const Extents starts = integers_of(problem, "cu_seqlens_q");
  const bool packed = !starts.empty();
  std::vector blocks(packed ? 1 : keys.size(), Extents(ceil_div(problem.shape.seq_q, q_block)));
  for (std::size_t i = 0; i < keys.size(); ++i) {
    const std::int64_t first = packed ? starts[i] : 0;
    const std::int64_t end = packed ? starts[i + 1] : problem.shape.seq_q;
    Extents& rows = blocks[packed ? 0 : i];
    for (std::int64_t row = first / q_block; first < end && row < ceil_div(end, q_block); ++row) {
      rows[row] = std::max(rows[row], ceil_div(keys[i], kv_block));
    }
  }
  return blocks;
}

}  // namespace

Tensors take_lists(const ProblemFlags& flags, const Variant& variant, Tensors& file) {
  Tensors lists;
  if (variant.block_size().q == 0) {
    if (flags.listed) fail("--listed needs --block-size");
    return lists;
  }
  within("--listed", flags.listed.value_or(0), 0, kMaxListed);
  take_optional(file, {"indices", "counts", "full_indices", "full_counts"}, lists);
  for (auto& [name, tensor] : lists) {
    if (!lists.contains("indices")) fail("--input has {}; expected indices with it", name);
    if (flags.listed) fail("--listed is for random lists, but --input has indices; leave it out");
    tensor = as_int32(name, tensor);
  }
  return lists;
}

Tensors random_lists(const Problem& problem) {
  const std::int64_t rows = ceil_div(problem.shape.seq_q, problem.variant.block_size().q);
  const bool packed = problem.variant.layout() == Layout::thd;
  const std::int64_t planes = (packed ? 1 : problem.shape.batch) * problem.shape.kv_heads;
  if (double(planes) * double(rows) > kMaxEntries) {
    fail("there would be over {} random lists; lower the batch size or the length", kMaxEntries);
  }
  const std::vector<Extents> blocks = listable_blocks(problem);
  std::int64_t most = 0;
  for (const Extents& entry : blocks) {
    if (!entry.empty()) most = std::max(most, std::ranges::max(entry));
  }
  const std::int64_t count = std::min(problem.listed.value_or(ceil_div(most, 8)), most);
  const std::int64_t full = problem.variant.full_blocks() ? count / 2 : 0;
  if (double(planes) * double(rows) * double(count) > kMaxEntries) {
    fail("random lists of {} blocks would have over {} entries; lower --listed", count,
         kMaxEntries);
  }

  std::mt19937_64 random(problem.seed);
  std::vector<double> cut_entries;
  std::vector<double> full_entries;
  std::vector<double> deck;
  for (std::int64_t i = 0; i < planes * rows; ++i) {
    if (const std::int64_t size = blocks[i / rows / problem.shape.kv_heads][i % rows];
        size != std::ssize(deck)) {
      deck.resize(size);
      std::iota(deck.begin(), deck.end(), 0);
    }
    for (std::int64_t place = 0; place < count; ++place) {
      const std::int64_t left = std::ssize(deck) - place;
      if (left > 0) std::swap(deck[place], deck[place + random() % left]);
      (place < count - full ? cut_entries : full_entries).push_back(left > 0 ? deck[place] : -1);
    }
  }
  const auto tensor = [&](std::int64_t width, const std::vector<double>& entries) {
    Extents shape{problem.shape.kv_heads, rows, width};
    if (!packed) shape.insert(shape.begin(), problem.shape.batch);
    return tensor_of(DType::int32, shape, entries);
  };
  Tensors lists{{"indices", tensor(count - full, cut_entries)}};
  if (problem.variant.full_blocks()) lists["full_indices"] = tensor(full, full_entries);
  return lists;
}

}  // namespace flashjit::cli
