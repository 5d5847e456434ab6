#include "safetensors.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <set>

#include <fmt/ranges.h>
#include <nlohmann/json.hpp>

#include "files.hpp"
#include "flags.hpp"
#include "support/file.hpp"

namespace flashjit::cli {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// In the order of DType.
constexpr std::array<std::string_view, 12> kTypeNames{
    "BOOL", "I8", "U8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2"};
constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kMaxTensors = 4096;
constexpr std::size_t kMaxValues = std::size_t{1} << 18;

/// A tensor as the header describes it.
struct Entry {
  std::string name;
  HostTensor tensor;
  std::size_t begin, end;
};

/// Fit for a message: short, and in ASCII.
std::string shown(const json& value) {
  constexpr std::size_t kShown = 64;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() > kShown ? text.substr(0, kShown) + "..." : text;
}

std::string tensor_named(const std::string& name) {
  const std::string text = shown(name);
  return fmt::format("the tensor '{}'", text.substr(1, text.size() - (text.back() == '"' ? 2 : 1)));
}

json parse_header(const std::vector<char>& text) {
  using Event = json::parse_event_t;
  constexpr std::string_view kNoObject =
      "the header is not a JSON object; expected a safetensors file";
  std::set<std::string> names;
  std::set<std::string> fields;
  std::size_t values = 0;
  // The parser searches a container each time an object in it ends, so few objects are let in.
  const auto watch = [&](int depth, Event event, const json& value) {
    if (event == Event::array_start && depth == 0) fail("{}", kNoObject);
    if (depth > 3 || (event == Event::object_start && depth > 1)) {
      fail("the header is nested too deeply for safetensors");
    }
    if (++values > kMaxValues) fail("the header has more than {} values", kMaxValues);
    if (event != Event::key) return true;
    if (depth == 1) fields.clear();
    if (!(depth == 1 ? names : fields).insert(value).second) {
      fail("the header has the key {} twice", shown(value));
    }
    if (names.size() > kMaxTensors) fail("the header has more than {} tensors", kMaxTensors);
    return true;
  };
  json header = json::parse(text, watch, /*allow_exceptions=*/false);
  if (!header.is_object()) fail("{}", kNoObject);
  return header;
}

json read_header(InputFile& file) {
  const std::vector<char> prefix = file.take(kLengthBytes);
  if (prefix.size() < kLengthBytes) fail("it has {} bytes; expected safetensors", prefix.size());
  std::uint64_t length = 0;
  std::memcpy(&length, prefix.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail("its header claims {} bytes; expected safetensors with a header of at most {} MiB", length,
         kMaxJsonBytes >> 20);
  }
  const std::vector<char> text = file.take(length);
  if (text.size() < length) {
    fail("its header claims {} bytes, but only {} follow; it is cut short or not safetensors",
         length, text.size());
  }
  return parse_header(text);
}

Extents counts(const json& fields, const char* key) {
  const auto is_count = [](const json& x) {
    return x.is_number_unsigned() && std::in_range<std::int64_t>(x.get<std::uint64_t>());
  };
  const json list = fields.is_object() ? fields.value(key, json()) : json();
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    fail("its {} is {}; expected a list of integers from 0 up", key, shown(list));
  }
  return list.get<Extents>();
}

Entry unusable(const std::string& name, const Extents& offsets, const std::string& reason) {
  const HostTensor bytes{.dtype = DType::uint8,
                         .shape = {offsets[1] - offsets[0]},
                         .obstacle = tensor_named(name) + ": " + reason};
  return {name, bytes, std::size_t(offsets[0]), std::size_t(offsets[1])};
}

Entry read_entry(const std::string& name, const json& fields) try {
  const Extents shape = counts(fields, "shape");
  const Extents offsets = counts(fields, "data_offsets");
  const json type = fields.value("dtype", json());
  if (!type.is_string()) fail("its dtype is {}; expected a name such as BF16", shown(type));
  if (offsets.size() != 2 || offsets[1] < offsets[0]) {
    fail("its data_offsets are {}; expected a start and an end", shown(offsets));
  }
  const auto* found = std::ranges::find(kTypeNames, type.get<std::string>());
  if (found == kTypeNames.end()) {
    return unusable(name, offsets,
                    fmt::format("its dtype is {}; expected one of {}", shown(type),
                                fmt::join(kTypeNames, ", ")));
  }
  if (std::cmp_greater(shape.size(), Tensor::kMaxRank)) {
    return unusable(
        name, offsets,
        fmt::format("it has {} axes; expected at most {}", shape.size(), Tensor::kMaxRank));
  }
  const HostTensor tensor{static_cast<DType>(found - kTypeNames.begin()), shape};
  const std::size_t bytes = tensor.bytes();
  if (std::cmp_not_equal(offsets[1] - offsets[0], bytes)) {
    fail("its data_offsets are {}, but {} {} takes {} bytes", shown(offsets), *found,
         text_of(shape), bytes);
  }
  return {name, tensor, std::size_t(offsets[0]), std::size_t(offsets[1])};
} catch (const InvalidArgument& error) {
  fail("{}: {}", tensor_named(name), error.what());
}

/// In the order of their data, which they cover without a gap.
std::vector<Entry> entries_in(const json& header) {
  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() != "__metadata__") entries.push_back(read_entry(item.key(), item.value()));
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  std::size_t used = 0;
  for (const Entry& entry : entries) {
    if (entry.begin != used) {
      fail("{} starts at byte {} of the data; expected {}, with no gap or overlap",
           tensor_named(entry.name), entry.begin, used);
    }
    used = entry.end;
  }
  return entries;
}

}  // namespace

Tensors read_safetensors(const std::string& path) try {
  InputFile file(path);
  Tensors tensors;
  for (Entry& entry : entries_in(read_header(file))) {
    entry.tensor.data = file.take(entry.end - entry.begin);
    if (const std::size_t end = entry.begin + entry.tensor.data.size(); end < entry.end) {
      fail("{} ends at byte {} of the data, but the file has only {}; it may be cut short",
           tensor_named(entry.name), entry.end, end);
    }
    tensors[entry.name] = std::move(entry.tensor);
  }
  if (!file.take(1).empty()) fail("more bytes follow the last tensor");
  return tensors;
} catch (const InvalidArgument& error) {
  fail("cannot read {}: {}", path, error.what());
}

void write_safetensors(const std::string& path, const Tensors& tensors) {
  json fields = json::object();
  std::vector<std::string_view> pieces(2);
  std::size_t offset = 0;
  // The widest elements first, so that every tensor is aligned where a reader maps the file.
  for (const std::size_t width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (size_of(tensor.dtype) != width) continue;
      fields[name] = {{"dtype", kTypeNames.at(static_cast<std::size_t>(tensor.dtype))},
                      {"shape", tensor.shape},
                      {"data_offsets", {offset, offset + tensor.data.size()}}};
      pieces.emplace_back(tensor.data.data(), tensor.data.size());
      offset += tensor.data.size();
    }
  }
  std::string header = fields.dump();
  header.resize((header.size() + 7) / 8 * 8, ' ');
  const auto length = std::bit_cast<std::array<char, kLengthBytes>>(std::uint64_t{header.size()});
  pieces[0] = {length.data(), length.size()};
  pieces[1] = header;
  detail::write_file(path, pieces);
}

}  // namespace flashjit::cli
