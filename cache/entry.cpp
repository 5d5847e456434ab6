#include "cache/entry.hpp"

#include <array>
#include <bit>
#include <cstring>
#include <type_traits>

namespace flashjit::detail {
namespace {

constexpr std::array<char, 8> kMagic{'f', 'l', 'a', 's', 'h', 'j', 'i', 't'};
constexpr std::uint64_t kVersion = 1;

struct Header {
  std::array<char, 8> magic;
  std::uint64_t version;
  CacheKey key;
  CacheKey checksum;
  std::array<std::uint64_t, 3> lengths;  // of the compiler's name, the log and the binary
};
static_assert(sizeof(Header) == 72 && std::is_trivially_copyable_v<Header>);
static_assert(std::endian::native == std::endian::little);

using Fields = std::array<std::string_view, 3>;

}  // namespace

std::string encode_entry(const CacheKey& key, const CacheEntry& entry) {
  const Fields fields{entry.compiler, entry.log, entry.binary};
  const Header header{kMagic,
                      kVersion,
                      key,
                      CacheKey::of(fields),
                      {fields[0].size(), fields[1].size(), fields[2].size()}};
  std::string bytes(reinterpret_cast<const char*>(&header), sizeof header);
  for (const std::string_view field : fields) bytes += field;
  return bytes;
}

std::optional<CacheEntry> decode_entry(const CacheKey& key, std::string_view bytes) {
  Header header{};
  if (bytes.size() < sizeof header) return std::nullopt;
  std::memcpy(&header, bytes.data(), sizeof header);
  bytes.remove_prefix(sizeof header);
  if (header.magic != kMagic || header.version != kVersion || header.key != key) {
    return std::nullopt;
  }
  Fields fields;
  for (std::size_t i = 0; i < fields.size(); ++i) {
    if (header.lengths[i] > bytes.size()) return std::nullopt;
    fields[i] = bytes.substr(0, header.lengths[i]);
    bytes.remove_prefix(header.lengths[i]);
  }
  if (!bytes.empty() || header.checksum != CacheKey::of(fields)) return std::nullopt;
  return CacheEntry{std::string(fields[2]), std::string(fields[0]), std::string(fields[1])};
}

}  // namespace flashjit::detail
