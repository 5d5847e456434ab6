#include "files.hpp"

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <set>
#include <system_error>

#include <nlohmann/json.hpp>

#include "flags.hpp"
#include "flashjit/platform.hpp"

namespace flashjit::cli {
namespace {

using nlohmann::json;

static_assert(std::endian::native == std::endian::little, "safetensors is little-endian");

// In the order of DType.
constexpr std::array<std::string_view, 12> kTypeNames{
    "BOOL", "I8", "U8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64", "F8_E4M3", "F8_E5M2"};
constexpr std::size_t kLengthBytes = 8;

/// A tensor as the header describes it.
struct Entry {
  std::string name;
  HostTensor tensor;
  std::size_t begin, end;
};

json parse_header(std::string_view text) {
  std::set<std::string> names;
  const auto watch = [&](int depth, json::parse_event_t event, const json& value) {
    if (depth > 3) refuse("the header is nested too deeply for safetensors");
    if (depth == 1 && event == json::parse_event_t::key && !names.insert(value).second) {
      refuse("the header has the tensor {} twice", value.dump());
    }
    return true;
  };
  json header = json::parse(text, watch, /*allow_exceptions=*/false);
  if (!header.is_object()) refuse("the header is not a JSON object; expected a safetensors file");
  return header;
}

Extents counts(const json& fields, const char* key) {
  const auto is_count = [](const json& x) { return x.is_number_unsigned() && x <= INT64_MAX; };
  const json list = fields.is_object() ? fields.value(key, json()) : json();
  if (!list.is_array() || !std::all_of(list.begin(), list.end(), is_count)) {
    refuse("its {} is {}; expected a list of integers from 0 up", key, list.dump());
  }
  return list.get<Extents>();
}

Entry read_entry(const std::string& name, const json& fields, std::size_t available) try {
  const Extents shape = counts(fields, "shape");
  const Extents offsets = counts(fields, "data_offsets");
  const json type = fields.value("dtype", json());
  const auto* found =
      std::ranges::find(kTypeNames, type.is_string() ? type.get<std::string>() : "");
  if (found == kTypeNames.end()) {
    refuse(
        "its dtype is {}; expected BF16, F16, F32, F64, F8_E4M3, F8_E5M2, I8, U8, I16, I32, I64 or "
        "BOOL",
        type.dump());
  }
  const HostTensor tensor{static_cast<DType>(found - kTypeNames.begin()), shape};
  if (offsets.size() != 2 || std::cmp_not_equal(offsets[1] - offsets[0], tensor.bytes())) {
    refuse("its data_offsets are {}, but {} {} takes {} bytes", text_of(offsets), *found,
           text_of(shape), tensor.bytes());
  }
  if (std::cmp_greater(offsets[1], available)) {
    refuse("it ends at byte {} of the data, but the file has only {}; it may be cut short",
           offsets[1], available);
  }
  return {name, tensor, std::size_t(offsets[0]), std::size_t(offsets[1])};
} catch (const InvalidArgument& error) {
  refuse("the tensor '{}': {}", name, error.what());
}

Tensors decode(std::string_view bytes) {
  std::uint64_t header_bytes = 0;
  if (bytes.size() < kLengthBytes) refuse("it has {} bytes; expected safetensors", bytes.size());
  std::memcpy(&header_bytes, bytes.data(), kLengthBytes);
  bytes.remove_prefix(kLengthBytes);
  if (header_bytes > bytes.size()) {
    refuse("its header claims {} bytes, but only {} follow; it is cut short or not safetensors",
           header_bytes, bytes.size());
  }
  const json header = parse_header(bytes.substr(0, header_bytes));
  const std::string_view data = bytes.substr(header_bytes);

  std::vector<Entry> entries;
  for (const auto& item : header.items()) {
    if (item.key() == "__metadata__") continue;
    entries.push_back(read_entry(item.key(), item.value(), data.size()));
  }
  std::ranges::sort(entries, {}, [](const Entry& e) { return std::pair(e.begin, e.end); });
  Tensors tensors;
  std::size_t used = 0;
  for (Entry& entry : entries) {
    if (entry.begin != used) {
      refuse("the tensor '{}' starts at byte {} of the data; expected {}, with no gap or overlap",
             entry.name, entry.begin, used);
    }
    entry.tensor.data.assign(data.begin() + entry.begin, data.begin() + entry.end);
    tensors[entry.name] = std::move(entry.tensor);
    used = entry.end;
  }
  if (used != data.size()) refuse("{} bytes follow the last tensor", data.size() - used);
  return tensors;
}

}  // namespace

std::string read_file(const std::string& path) {
  const auto close = [](std::FILE* file) { std::fclose(file); };
  const std::unique_ptr<std::FILE, decltype(close)> file(std::fopen(path.c_str(), "rb"));
  std::string bytes;
  std::vector<char> chunk(1 << 20);
  while (file && std::feof(file.get()) == 0 && std::ferror(file.get()) == 0) {
    bytes.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get()));
  }
  if (!file || std::ferror(file.get()) != 0) {
    refuse("cannot read {}: {}", path, std::generic_category().message(errno));
  }
  return bytes;
}

Tensors read_safetensors(const std::string& path) {
  const std::string bytes = read_file(path);
  try {
    return decode(bytes);
  } catch (const InvalidArgument& error) {
    refuse("{}: {}", path, error.what());
  }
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
  write_file(path, pieces);
}

void refuse_overwriting(std::string_view flag, const std::string& output,
                        const std::optional<std::string>& source) {
  struct stat a{};
  struct stat b{};
  if (source && stat(output.c_str(), &a) == 0 && stat(source->c_str(), &b) == 0 &&
      a.st_dev == b.st_dev && a.st_ino == b.st_ino) {
    refuse("{} would replace {}, which is read; expected another file", flag, *source);
  }
}

}  // namespace flashjit::cli
