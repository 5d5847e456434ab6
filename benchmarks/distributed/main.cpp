#include <algorithm>
#include <charconv>
#include <cstdio>
#include <set>

#include <fmt/core.h>

#include "flashjit/flashjit.hpp"
#include "launch.hpp"
#include "workload.hpp"

namespace {

using bench::Settings;
using flashjit::InvalidArgument;

constexpr const char* kUsage =
    R"(Times distributed attention in bf16 with a head size of 128, forward and backward.

  bench_distributed [FLAGS]                              plays all ranks on one device
  mpirun -n 8 bench_distributed --id-file FILE [FLAGS]   runs one rank on each GPU, over NCCL

  --id-file FILE     a new file that all ranks can see
  --lengths N,...    default: 131072
  --heads N          default: 32
  --kv-heads N,...   default: 32,8
  --schedules A,...  default: zigzag,lightseq,ring,ulysses
  --mask EXPR        default: causal
  --repeats N        the fastest counts; default: 2
  --ranks N,...      when playing; default: 8
  --margins N,...    when playing: the multiprocessors left free; default: 0,8
  --grid long        lengths from 4096 to 262144, and when playing 1, 2, 4 and 8 ranks
)";

std::vector<std::string_view> items_of(std::string_view list) {
  std::vector<std::string_view> items;
  for (std::size_t start = 0; start <= list.size(); start += items.back().size() + 1) {
    items.push_back(list.substr(start, list.find(',', start) - start));
  }
  return items;
}

std::int64_t number_of(std::string_view flag, std::string_view text, int least) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.begin(), text.end(), value);
  if (error != std::errc{} || end != text.end() || value < least) {
    throw InvalidArgument(
        fmt::format("{} has '{}'; expected a whole number from {}", flag, text, least));
  }
  return value;
}

std::vector<std::int64_t> numbers_of(std::string_view flag, std::string_view list, int least = 1) {
  std::vector<std::int64_t> numbers;
  for (const std::string_view item : items_of(list))
    numbers.push_back(number_of(flag, item, least));
  return numbers;
}

void set(Settings& settings, std::string_view flag, std::string_view value) {
  if (flag == "--id-file") {
    settings.id_file = value;
  } else if (flag == "--lengths") {
    settings.lengths = numbers_of(flag, value);
  } else if (flag == "--heads") {
    settings.heads = number_of(flag, value, 1);
  } else if (flag == "--kv-heads") {
    settings.kv_heads = numbers_of(flag, value);
  } else if (flag == "--ranks") {
    settings.ranks = numbers_of(flag, value);
  } else if (flag == "--margins") {
    settings.margins = numbers_of(flag, value, 0);
  } else if (flag == "--repeats") {
    settings.repeats = number_of(flag, value, 1);
  } else if (flag == "--mask") {
    settings.variant = settings.variant.mask(value);
  } else if (flag == "--schedules") {
    settings.schedules.clear();
    for (const std::string_view name : items_of(value))
      settings.schedules.push_back(bench::fd::parse_schedule(name));
  } else if (flag == "--grid" && value == "long") {
    settings.lengths = {4096, 8192, 16384, 32768, 65536, 131072, 262144};
    settings.ranks = {1, 2, 4, 8};
  } else {
    throw InvalidArgument(fmt::format("'{} {}' is not understood; see --help", flag, value));
  }
}

Settings parse(const std::vector<std::string_view>& words, const launch::Process& process) {
  Settings settings{flashjit::Variant{}.mask(flashjit::dsl::causal())};
  std::set<std::string_view> given;
  for (std::size_t i = 0; i < words.size(); i += 2) {
    if (i + 1 == words.size()) throw InvalidArgument(fmt::format("{} needs a value", words[i]));
    set(settings, words[i], words[i + 1]);
    given.insert(words[i]);
  }
  if (settings.id_file.empty() && process.ranks > 1)
    throw InvalidArgument("several processes need --id-file");
  if (!settings.id_file.empty() && (given.contains("--ranks") || given.contains("--margins"))) {
    throw InvalidArgument("--ranks and --margins are for playing; expected no --id-file with them");
  }
  return settings;
}

void run(const std::vector<std::string_view>& words) {
  const launch::Process process;
  const Settings settings = parse(words, process);
  if (settings.id_file.empty()) {
    bench::play(flashjit::Engine(), settings);
    return;
  }
  const flashjit::Engine engine(
      {.device = flashjit::DeviceKind::cuda, .device_index = process.gpu});
  const launch::SharedId id(settings.id_file, process.rank);
  bench::run_rank(engine,
                  bench::fd::Communicator::nccl(engine, id.get(), process.rank, process.ranks),
                  settings);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const std::vector<std::string_view> words(argv + 1, argv + argc);
    if (std::ranges::count(words, "--help") > 0) {
      std::fputs(kUsage, stdout);
    } else {
      run(words);
    }
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "bench_distributed: %s\n", error.what());
    return dynamic_cast<const InvalidArgument*>(&error) != nullptr ? 2 : 1;
  }
}
