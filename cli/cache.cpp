#include "flashjit/cache.hpp"

#include <array>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "report.hpp"

namespace flashjit::cli {
namespace {

enum class Action : std::uint8_t { list, verify, prune, clear };

constexpr double kDay = 86400;
constexpr std::array kStates{"intact", "damaged", "missing"};

class CacheCommand final : public Command {
 public:
  void declare(Flags& flags) override {
    flags.add("action", "list|verify|prune|clear", action_, "What to do with the cache");
    flags.add("--cache-dir", "FOLDER", folder_, "Default: FLASHJIT_CACHE_DIR, else the user's");
    flags.add("--max-size", "SIZE", max_size_, "For prune: 500M; default: FLASHJIT_CACHE_LIMIT");
    flags.add("--older-than", days_, "For prune: also remove what was unused for so many days");
  }

  int run() override {
    const auto action = static_cast<Action>(
        parse_choice("the action", action_.value_or(""), {"list", "verify", "prune", "clear"}));
    if (action != Action::prune && (max_size_ || days_)) {
      fail("{} is for `flashjit cache prune`", max_size_ ? "--max-size" : "--older-than");
    }
    const std::string folder = folder_.value_or("");
    if (action == Action::clear) return report(clear_cache(folder));
    if (action != Action::prune) return report(inspect_cache(folder), action == Action::verify);
    PruneOptions options{.max_size = max_size_.value_or("")};
    if (days_) options.max_idle_seconds = *days_ * kDay;
    return report(prune_cache(folder, options));
  }

 private:
  [[nodiscard]] int report(const Removed& removed) const {
    if (json_) {
      print_json({{"removed", removed.kernels}, {"bytes", removed.bytes}});
    } else {
      print_line("removed",
                 fmt::format("{} kernels, {}", removed.kernels, bytes_text(removed.bytes)));
    }
    return kSuccess;
  }

  [[nodiscard]] int report(const CacheContents& contents, bool verifying) const {
    std::int64_t bytes = 0;
    std::array<int, kStates.size()> counts{};
    Json kernels = Json::array();
    if (!json_) print_line("cache", contents.directory);
    for (const CachedKernel& kernel : contents.kernels) {
      const auto state = static_cast<std::size_t>(kernel.state);
      const bool intact = kernel.state == CachedKernel::State::intact;
      bytes += kernel.bytes;
      ++counts[state];
      kernels.push_back({{"key", kernel.key},
                         {"state", kStates[state]},
                         {"description", kernel.description},
                         {"bytes", kernel.bytes},
                         {"idle_seconds", kernel.idle_seconds},
                         {"warmed", kernel.warmed}});
      if (json_ || (verifying && intact)) continue;
      print_line(intact ? (kernel.warmed ? "warmed" : "kernel") : kStates[state],
                 fmt::format("{} {:>9} {:5.1f} days  {}", kernel.key, bytes_text(kernel.bytes),
                             kernel.idle_seconds / kDay, kernel.description));
    }
    if (json_) {
      Json all{{"directory", contents.directory}, {"bytes", bytes}};
      for (std::size_t i = 0; i < counts.size(); ++i) all[kStates[i]] = counts[i];
      all.update(
          {{"kernels", kernels}, {"tuned", contents.tuned}, {"problems", contents.problems}});
      print_json(all);
    } else {
      for (const std::string& line : contents.tuned) print_line("tuned", line);
      for (const std::string& line : contents.problems) print_line("problem", line);
      print_line("total", fmt::format("{} intact, {} damaged, {} missing; {}", counts[0], counts[1],
                                      counts[2], bytes_text(bytes)));
    }
    const bool sound = counts[0] == std::ssize(contents.kernels) && contents.problems.empty();
    return verifying && !sound ? kFailure : kSuccess;
  }

  std::optional<std::string> action_, folder_, max_size_;
  std::optional<double> days_;
};

}  // namespace

std::unique_ptr<Command> make_cache() { return std::make_unique<CacheCommand>(); }

}  // namespace flashjit::cli
