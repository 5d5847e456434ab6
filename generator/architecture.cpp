#include "generator/architecture.hpp"

#include <algorithm>
#include <charconv>
#include <utility>

#include "support/fail.hpp"
#include "support/quote.hpp"

namespace flashjit::detail {
namespace {

constexpr int kKibibyte = 1024;
constexpr int kDriverSharedBytes = kKibibyte;  // which each resident block takes besides its own
constexpr int kLeastSharedKibibytes = 99;

/// The shared memory that a block can have, by compute capability.
constexpr std::pair<int, int> kSharedKibibytes[] = {{80, 163},  {86, 99},   {87, 163},  {88, 99},
                                                    {89, 99},   {90, 227},  {100, 227}, {101, 227},
                                                    {103, 227}, {110, 227}, {120, 99},  {121, 99}};

}  // namespace

int Architecture::shared_bytes_each(int blocks) const {
  return (max_shared_bytes + kDriverSharedBytes) / blocks - kDriverSharedBytes;
}

std::string architecture_name(int capability) {
  return fmt::format("sm_{}{}", capability, capability == 90 ? "a" : "");
}

Architecture find_architecture(std::string_view name, std::string_view card) {
  int capability = 0;
  if (name.starts_with("sm_")) std::from_chars(name.begin() + 3, name.end(), capability);
  const auto* found = std::ranges::find(kSharedKibibytes, capability, &std::pair<int, int>::first);
  const bool is_listed = found != std::end(kSharedKibibytes);
  // A card newer than the table is taken to have as little as any has had.
  const bool is_newer = capability >= kFirstOpenCapability || !card.empty();
  if (name != architecture_name(capability) || (!is_listed && !is_newer)) {
    fail(
        "arch: there are no kernels for {}; expected sm_90a for Hopper (H100, H200), or another "
        "since Ampere, such as sm_80, sm_86, sm_89, sm_100 or sm_120",
        in_quotes(name));
  }
  return {card.empty() ? std::string(name) : fmt::format("the {} ({})", card, name), capability,
          (is_listed ? found->second : kLeastSharedKibibytes) * kKibibyte};
}

}  // namespace flashjit::detail
