#include "runtime/distributed/transport/agreement.hpp"

#include <algorithm>
#include <exception>
#include <utility>

#include "support/fail.hpp"

namespace flashjit::distributed::detail {
namespace {

/// Ends each name and each value. Neither is a C string with this in it.
constexpr char kSeparator = '\0';
constexpr std::string_view kBadArgument = "a bad argument";
constexpr std::string_view kFault = "a fault";
constexpr int kMostDifferences = 4;
constexpr std::size_t kLongestQuote = 300;
/// Far above any intent: a longer one means that the peer speaks another protocol.
constexpr std::uint64_t kLongestText = std::uint64_t{1} << 28;

using Entries = std::vector<std::pair<std::string_view, std::string_view>>;

Entries entries_of(std::string_view text) {
  const auto next = [&] {
    const std::string_view word = text.substr(0, text.find(kSeparator));
    text.remove_prefix(std::min(word.size() + 1, text.size()));
    return word;
  };
  Entries entries;
  while (!text.empty()) {
    const std::string_view name = next();
    entries.emplace_back(name, next());
  }
  return entries;
}

std::string_view value_of(const Entries& entries, std::string_view name) {
  const auto found = std::ranges::find(entries, name, &Entries::value_type::first);
  return found != entries.end() ? found->second : "not given";
}

std::string quote(std::string_view value) {
  return fmt::format("{}{}", value.substr(0, kLongestQuote),
                     value.size() > kLongestQuote ? "..." : "");
}

/// Names what first differs between rank 0 and another rank.
std::string differences(const std::vector<Entries>& all) {
  const auto other = std::ranges::find_if(all, [&](const Entries& each) { return each != all[0]; });
  std::string text;
  int count = 0;
  for (const auto& [name, value] : all[0]) {
    const std::string_view theirs = value_of(*other, name);
    if (value == theirs || count == kMostDifferences) continue;
    text += fmt::format("{}{} is {} on rank 0 but {} on rank {}", count++ > 0 ? "; " : "", name,
                        quote(value), quote(theirs), other - all.begin());
  }
  return count > 0 ? text
                   : fmt::format("rank {} has settings that rank 0 lacks", other - all.begin());
}

}  // namespace

void Intent::add(std::string_view name, std::string_view value) {
  text_.append(name).append(1, kSeparator).append(value).append(1, kSeparator);
}

void Intent::extend(const Intent& other) {
  const std::size_t operation_end = other.text_.find(kSeparator, other.text_.find(kSeparator) + 1);
  text_.append(other.text_, operation_end + 1);
}

std::vector<std::string> gather_texts(Transport& transport, const std::string& mine) {
  if (transport.ranks() == 1) return {mine};
  // The first message of every collective operation is a note, so any two operations match.
  const fj::Note own{static_cast<fj::u64>(fj::CallKind::waiting), mine.size(),
                     std::hash<std::string>{}(mine)};
  std::vector<fj::Note> notes(transport.ranks());
  transport.all_gather(&own, notes.data(), sizeof(fj::Note));
  bool all_equal = true;
  std::uint64_t longest = 0;
  for (int rank = 0; rank < transport.ranks(); ++rank) {
    const auto& [kind, bytes, hash] = notes[rank];
    if (kind != own.kind) {
      throw InvalidArgument(describe_calls(transport.rank(), fj::CallKind::waiting, rank,
                                           static_cast<fj::CallKind>(kind & 3)));
    }
    all_equal = all_equal && bytes == mine.size() && hash == own.values;
    longest = std::max<std::uint64_t>(longest, bytes);
  }
  std::vector<std::string> texts(transport.ranks(), all_equal ? mine : "");
  if (all_equal) return texts;

  if (longest > kLongestText) fail<PlatformError>("a peer sent something that is not flashjit's");
  std::string padded = mine;
  padded.resize(longest);
  for (std::size_t done = 0; done < longest; done += Transport::kMaxGatherBytes) {
    const std::size_t bytes = std::min(longest - done, Transport::kMaxGatherBytes);
    std::string pieces(bytes * texts.size(), '\0');
    transport.all_gather(padded.data() + done, pieces.data(), bytes);
    for (std::size_t rank = 0; rank < texts.size(); ++rank)
      texts[rank].append(pieces, rank * bytes, bytes);
  }
  for (std::size_t rank = 0; rank < texts.size(); ++rank) texts[rank].resize(notes[rank].plan);
  return texts;
}

void agree(Transport& transport, const std::function<Intent()>& prepare) {
  std::string mine;
  std::exception_ptr failure;
  try {
    mine = prepare().text();
  } catch (const std::exception& error) {
    failure = std::current_exception();
    const bool by_caller = dynamic_cast<const InvalidArgument*>(&error) != nullptr;
    mine = fmt::format("{}{}{}", by_caller ? kBadArgument : kFault, kSeparator, error.what());
  }
  std::vector<std::string> texts;
  transport.guard([&] { texts = gather_texts(transport, mine); });
  if (failure) std::rethrow_exception(failure);
  if (std::ranges::count(texts, mine) == transport.ranks()) return;

  std::vector<Entries> all;
  for (const std::string& text : texts) {
    const std::size_t rank = all.size();
    const Entries& entries = all.emplace_back(entries_of(text));
    if (entries.size() != 1) continue;
    const auto& [kind, message] = entries.front();
    if (kind == kBadArgument) fail("rank {} was given a bad argument: {}", rank, message);
    if (kind == kFault) fail<PlatformError>("rank {} failed: {}", rank, message);
  }
  fail("the ranks disagree: {}", differences(all));
}

}  // namespace flashjit::distributed::detail
