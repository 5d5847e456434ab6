#include "runtime/manifest/expansion.hpp"

#include <nlohmann/json.hpp>

#include "support/fail.hpp"

namespace flashjit::detail {
namespace {

constexpr std::size_t kMaxVariants = 4096;

[[noreturn]] void too_many(const std::string& path) {
  fail("with {}, the manifest stands for more than {} variants; shorten its lists or split it",
       path, kMaxVariants);
}

}  // namespace

Expansion::Expansion(const Field& entry) : path_(entry.path) {
  for (const auto& [name, field] : entry.members()) {
    const std::string key = normalised(name);
    std::vector<const Json*> values;
    const bool is_list = field.value.is_array();
    const bool is_pair =
        key == "block_size" && is_list && field.value.size() == 2 && !field.value[0].is_array();
    if (key == "passes" || key == "input_gradients" || is_pair || !is_list) {
      values.push_back(&field.value);
    } else {
      if (size_ * field.value.size() > kMaxVariants) too_many(path_);
      for (const Field& item : field.some_items()) values.push_back(&item.value);
    }
    size_ *= values.size();
    bytes_ += field.value.dump().size() / values.size();
    members_.push_back({name, std::move(values)});
  }
}

void Expansion::check_total(std::span<const Expansion> entries) {
  std::size_t variants = 0;
  std::size_t bytes = 0;
  for (const Expansion& entry : entries) {
    if ((variants += entry.size_) > kMaxVariants) too_many(entry.path_);
    if ((bytes += entry.size_ * entry.bytes_) > kMaxJsonBytes) {
      fail(
          "with {}, the manifest stands for more than {} MiB of text; shorten its lists or split "
          "it",
          entry.path_, kMaxJsonBytes >> 20);
    }
  }
}

Json Expansion::operator[](std::size_t index) const {
  Json entry = Json::object();
  std::size_t period = size_;
  for (const Member& member : members_) {
    period /= member.values.size();
    entry[member.key] = *member.values[index / period % member.values.size()];
  }
  return entry;
}

}  // namespace flashjit::detail
