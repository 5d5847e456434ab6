#include <algorithm>

#include <nlohmann/json.hpp>

#include "command.hpp"
#include "flashjit/platform.hpp"
#include "report.hpp"

namespace flashjit::cli {
namespace {

std::vector<std::string> working_devices(const std::vector<Finding>& findings) {
  const auto has = [&](std::string_view component) {
    return std::ranges::any_of(findings, [&](const Finding& finding) {
      return finding.component == component && finding.usable;
    });
  };
  std::vector<std::string> devices;
  if (has("gpu") && has("nvrtc")) devices.emplace_back("cuda");
  if (has("llvm")) devices.emplace_back("cpu");
  return devices;
}

class Doctor final : public Command {
 public:
  int run() override {
    const std::vector<Finding> findings = diagnose();
    const std::vector<std::string> devices = working_devices(findings);
    if (json_) {
      Json list = Json::array();
      for (const Finding& f : findings) {
        list.push_back({{"component", f.component}, {"usable", f.usable}, {"detail", f.detail}});
      }
      print_json({{"devices", devices}, {"findings", list}});
    } else {
      for (const Finding& f : findings) {
        print_line(f.component, (f.usable ? "ok: " : "not usable: ") + f.detail);
      }
      std::string summary = devices.empty() ? "none: mend the GPU and NVRTC, or LLVM" : devices[0];
      if (devices.size() > 1) summary += ", " + devices[1];
      print_line("devices", summary);
    }
    return devices.empty() ? kFailure : kSuccess;
  }
};

}  // namespace

std::unique_ptr<Command> make_doctor() { return std::make_unique<Doctor>(); }

}  // namespace flashjit::cli
