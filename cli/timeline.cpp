// The text here comes from the library and holds only plain words and numbers, so none is escaped.
#include "timeline.hpp"

#include <cmath>
#include <functional>

#include <fmt/core.h>

namespace flashjit::cli {
namespace {

using distributed::Simulation;

struct Bar {
  int rank;
  int step;
  bool messages;
  double start;
  double seconds;
  std::string actions;
};

void for_each_bar(const Simulation& simulation, int ranks,
                  const std::function<void(const Bar&)>& draw) {
  for (int rank = 0; rank < ranks; ++rank) {
    int step = 0;
    for (const distributed::StepRecord& record : simulation.steps(rank)) {
      Bar kernels{rank, step, false, record.compute_start, record.compute_seconds, {}};
      Bar messages{rank, step, true, record.transfer_start, record.transfer_seconds, {}};
      for (const std::string& action : simulation.describe(rank, step++)) {
        const bool is_message = action.starts_with("send") || action.starts_with("receive");
        std::string& list = (is_message ? messages : kernels).actions;
        list += (list.empty() ? "" : "; ") + action;
      }
      if (!kernels.actions.empty()) draw(kernels);
      if (!messages.actions.empty()) draw(messages);
    }
  }
}

}  // namespace

std::string timeline_svg(const Simulation& simulation, int ranks) {
  constexpr int kLeft = 72;
  constexpr int kTop = 40;
  constexpr int kWidth = 900;
  constexpr int kMargin = 40;
  constexpr int kRow = 32;
  constexpr int kKernelsHeight = 18;
  constexpr int kMessagesHeight = 7;
  constexpr int kTicks = 5;
  const int bottom = kTop + ranks * kRow;
  const double scale = simulation.seconds() > 0 ? kWidth / simulation.seconds() : 0;

  std::string svg = fmt::format(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{}' height='{}' font-family='sans-serif' "
      "font-size='12'>\n"
      "<rect width='100%' height='100%' fill='white'/>\n"
      "<text x='{}' y='22'>{} on {} ranks, predicted: kernels in blue, messages in orange</text>\n",
      kLeft + kWidth + kMargin, bottom + kMargin, kLeft, name_of(simulation.schedule()), ranks);
  for (int tick = 0; tick <= kTicks; ++tick) {
    svg += fmt::format(
        "<path d='M{0} {1}V{2}' stroke='#ddd'/><text x='{0}' y='{3}' text-anchor='middle'>{4:.3g} "
        "ms</text>\n",
        kLeft + kWidth * tick / kTicks, kTop, bottom, bottom + kMargin / 2,
        simulation.seconds() * 1e3 * tick / kTicks);
  }
  for (int rank = 0; rank < ranks; ++rank) {
    svg += fmt::format("<text x='8' y='{}'>rank {}</text>\n", kTop + rank * kRow + kRow / 2, rank);
  }
  for_each_bar(simulation, ranks, [&](const Bar& bar) {
    const char* blue = bar.step % 2 == 0 ? "#3b6fb6" : "#7fa6d9";
    const char* orange = bar.step % 2 == 0 ? "#d9822b" : "#f0b878";
    svg += fmt::format(
        "<rect x='{:.2f}' y='{}' width='{:.2f}' height='{}' fill='{}'><title>step {}: "
        "{}</title></rect>\n",
        kLeft + bar.start * scale, kTop + bar.rank * kRow + (bar.messages ? kKernelsHeight + 1 : 0),
        bar.seconds * scale, bar.messages ? kMessagesHeight : kKernelsHeight,
        bar.messages ? orange : blue, bar.step, bar.actions);
  });
  return svg + "</svg>\n";
}

std::string timeline_trace(const Simulation& simulation, int ranks) {
  std::string events;
  const auto add = [&](const std::string& event) {
    events += (events.empty() ? "\n" : ",\n") + event;
  };
  const auto name = [&](const char* kind, int rank, int lane, const std::string& text) {
    add(fmt::format(R"({{"ph":"M","name":"{}_name","pid":{},"tid":{},"args":{{"name":"{}"}}}})",
                    kind, rank, lane, text));
  };
  for (int rank = 0; rank < ranks; ++rank) {
    name("process", rank, 0, fmt::format("rank {}", rank));
    name("thread", rank, 0, "kernels");
    name("thread", rank, 1, "messages");
  }
  for_each_bar(simulation, ranks, [&](const Bar& bar) {
    // Whole nanoseconds, so that rounding never makes a bar overlap the next.
    const auto microseconds = [](double seconds) { return std::round(seconds * 1e9) / 1e3; };
    const double start = microseconds(bar.start);
    add(fmt::format(
        R"({{"ph":"X","name":"step {}","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f},"args":{{"actions":"{}"}}}})",
        bar.step, bar.rank, bar.messages ? 1 : 0, start,
        microseconds(bar.start + bar.seconds) - start, bar.actions));
  });
  return R"({"displayTimeUnit":"ms","traceEvents":[)" + events + "\n]}\n";
}

}  // namespace flashjit::cli
