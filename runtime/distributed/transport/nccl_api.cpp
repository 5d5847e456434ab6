#include "runtime/distributed/transport/nccl_api.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "runtime/cuda/libraries.hpp"
#include "support/environment.hpp"
#include "support/fail.hpp"
#include "support/log.hpp"

namespace flashjit::detail::nccl {
namespace {

constexpr const char* kSoname = "libnccl.so.2";

void* open_library() {
  // A second copy could not use the caller's communicators.
  if (void* loaded = dlopen(kSoname, RTLD_NOW | RTLD_NOLOAD)) return loaded;
  for (const std::string& file : nvidia_library_candidates(kSoname)) {
    if (void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  }
  fail<PlatformError>(
      "{} was not found: install libnccl2, or run `pip install nvidia-nccl-cu13` in the active "
      "environment",
      kSoname);
}

template <class Function>
void resolve(void* library, const char* symbol, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr)
    fail<PlatformError>("{} lacks {}: install NCCL 2.17 or later", kSoname, symbol);
}

Api load() {
  void* const library = open_library();
  Api loaded;
#define FLASHJIT_RESOLVE(name, symbol, result, parameters) resolve(library, #symbol, loaded.name);
  FLASHJIT_NCCL_FUNCTIONS(FLASHJIT_RESOLVE)
#undef FLASHJIT_RESOLVE
  int version = 0;
  if (loaded.get_version(&version) != kSuccess || version < kOldestVersion) {
    fail<PlatformError>("{} has the version code {}: install NCCL 2.17 or later", kSoname, version);
  }
  return loaded;
}

/// As NCCL reads it: 0 if it is unset or no number.
long number_in(const char* variable) {
  return std::strtol(environment(variable).c_str(), nullptr, 0);
}

}  // namespace

const Api& api() {
  static const Api loaded = load();
  return loaded;
}

void check(Result result, const char* action) {
  if (result == kSuccess || result == kInProgress) return;
  const char* const detail = api().last_error(nullptr);
  const bool has_detail = detail != nullptr && *detail != '\0';
  fail<PlatformError>("NCCL failed while {}: {}{}{}", action, api().error_string(result),
                      has_detail ? ". " : "", has_detail ? detail : "");
}

bool settled(Comm comm) {
  Result state = kSuccess;
  check(api().async_error(comm, &state), "asking for the communicator's state");
  check(state, "talking to the other ranks");
  return state == kSuccess;
}

int multiprocessors_for(int wanted) {
  constexpr int kMostWanted = 32;
  constexpr long kMostChannels = 64;
  // NCCL rounds its channels up to a power of two, and would then take more than were left free.
  if (wanted < 1 || wanted > kMostWanted || !std::has_single_bit(static_cast<unsigned>(wanted))) {
    fail("multiprocessors is {}; it must be a power of two from 1 to {}", wanted, kMostWanted);
  }
  long count = number_in("NCCL_MAX_CTAS") > 0 ? number_in("NCCL_MAX_CTAS") : wanted;
  for (const char* least : {"NCCL_MIN_CTAS", "NCCL_MIN_NCHANNELS", "NCCL_MIN_P2P_NCHANNELS"}) {
    count = std::max(count, number_in(least));
  }
  return static_cast<int>(std::bit_ceil(static_cast<unsigned>(std::min(count, kMostChannels))));
}

void warn_of_environment() {
  if (number_in("NCCL_CGA_CLUSTER_SIZE") > 1) {
    warn_unless_silenced(
        "NCCL_CGA_CLUSTER_SIZE is above 1, so messages may wait for attention's kernels and not "
        "overlap with them; unset it");
  }
  if (number_in("NCCL_LAUNCH_ORDER_IMPLICIT") == 0) {
    log(LogLevel::warning,
        "if another communicator runs beside flashjit's, set NCCL_LAUNCH_ORDER_IMPLICIT=1");
  }
}

}  // namespace flashjit::detail::nccl

namespace flashjit::distributed {

UniqueId make_unique_id() {
  namespace nccl = flashjit::detail::nccl;
  nccl::Id id{};
  nccl::check(nccl::api().get_unique_id(&id), "making an id");
  return id.bytes;
}

}  // namespace flashjit::distributed
