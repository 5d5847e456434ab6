// A libnccl.so.2 for host memory, strict about NCCL's rules. An id names a folder, and a message is
// a file in it, which the receiver removes: so, as in NCCL, a send lasts until its receive runs.
// Nothing moves until the communicator is polled, and it is in progress until everything has.
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "runtime/distributed/transport/nccl_api.hpp"

namespace {

using namespace flashjit::detail::nccl;

constexpr Result kSystemError = 2;
constexpr Result kInvalidArgument = 4;
constexpr Result kInvalidUsage = 5;

struct Operation {
  bool send;
  std::string file;
  char* data;
  std::size_t bytes;
  bool written = false;
};

struct Communicator {
  std::string folder;
  int rank;
  int ranks;
  bool blocking;
  std::map<std::string, int> sequence{};
  std::vector<Operation> pending{};
  Result fault = kSuccess;
  std::atomic<bool> aborted = false;
  std::atomic<bool> waiting = false;

  Operation operation(bool send, const char* kind, int peer, const void* data, std::size_t bytes) {
    const std::string channel = folder + "/" + kind + std::to_string(send ? rank : peer) + "-" +
                                std::to_string(send ? peer : rank);
    const int number = sequence[channel + (send ? "s" : "r")]++;
    return {send, channel + "-" + std::to_string(number),
            static_cast<char*>(const_cast<void*>(data)), bytes};
  }

  bool advance(Operation& each) {
    if (each.send) {
      if (each.written) return access(each.file.c_str(), F_OK) != 0;
      const std::string draft = each.file + ".draft";
      std::ofstream(draft, std::ios::binary)
          .write(each.data, static_cast<std::streamsize>(each.bytes));
      if (std::rename(draft.c_str(), each.file.c_str()) != 0) fault = kSystemError;
      each.written = true;
      return false;
    }
    std::ifstream file(each.file, std::ios::binary | std::ios::ate);
    if (!file) return false;
    if (static_cast<std::size_t>(file.tellg()) != each.bytes) fault = kInvalidUsage;
    file.seekg(0).read(each.data, static_cast<std::streamsize>(each.bytes));
    std::remove(each.file.c_str());
    return true;
  }

  Result poll() {
    std::vector<Operation> left;
    for (Operation& each : pending) {
      if (!advance(each)) left.push_back(each);
    }
    pending = left;
    return fault != kSuccess ? fault : pending.empty() ? kSuccess : kInProgress;
  }

  Result start(std::vector<Operation> operations) {
    if (!pending.empty()) return fault = kInvalidArgument;
    pending = std::move(operations);
    if (!blocking) return kInProgress;
    waiting = true;
    while (!aborted && poll() == kInProgress) usleep(100);
    const Result result = aborted ? kSystemError : fault;
    waiting = false;
    return result;
  }

  Result gather(const void* mine, void* all, std::size_t bytes) {
    std::vector<Operation> operations;
    for (int peer = 0; peer < ranks; ++peer) {
      operations.push_back(operation(true, "gather", peer, mine, bytes));
      operations.push_back(
          operation(false, "gather", peer, static_cast<char*>(all) + peer * bytes, bytes));
    }
    return start(operations);
  }
};

Communicator& of(Comm comm) { return *static_cast<Communicator*>(comm); }

thread_local bool grouping = false;
thread_local Communicator* group_owner = nullptr;
thread_local std::vector<Operation> group;

Result post(bool send, const void* data, std::size_t bytes, int type, int peer, Comm comm) {
  if (!grouping) return kInvalidUsage;
  if (type != kUint8 || data == nullptr || bytes == 0 || peer < 0 || peer >= of(comm).ranks)
    return kInvalidArgument;
  group_owner = &of(comm);
  group.push_back(of(comm).operation(send, "message", peer, data, bytes));
  return kSuccess;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NCCL names these.
#pragma GCC visibility push(default)
extern "C" {

Result ncclGetVersion(int* version) {
  const char* pretended = std::getenv("FLASHJIT_MOCK_NCCL_VERSION");
  *version = pretended != nullptr ? std::stoi(pretended) : kOldestVersion;
  return kSuccess;
}

Result ncclGetUniqueId(Id* id) {
  const char* parent = std::getenv("TMPDIR");
  auto* path = reinterpret_cast<char*>(id->bytes.data());
  std::snprintf(path, sizeof(Id), "%s/nccl-XXXXXX", parent != nullptr ? parent : "/tmp");
  return mkdtemp(path) != nullptr ? kSuccess : kSystemError;
}

const char* ncclGetErrorString(Result result) {
  return result == kSystemError ? "system error" : "invalid usage";
}
const char* ncclGetLastError(Comm /*comm*/) { return ""; }

Result ncclCommInitRankConfig(Comm* comm, int ranks, Id id, int rank, Config* config) {
  if (config->magic != Config{}.magic || config->size != sizeof(Config)) return kInvalidArgument;
  const char* forced = std::getenv("NCCL_COMM_BLOCKING");
  *comm = new Communicator{reinterpret_cast<const char*>(id.bytes.data()), rank, ranks,
                           (forced != nullptr ? std::stoi(forced) : config->blocking) != 0};
  static char nothing = 0;
  return of(*comm).gather(&nothing, &nothing, 0);
}

Result ncclCommFinalize(Comm comm) { return of(comm).start({}); }

Result ncclCommAbort(Comm comm) {
  of(comm).aborted = true;
  while (of(comm).waiting) usleep(100);
  delete &of(comm);
  return kSuccess;
}

Result ncclCommDestroy(Comm comm) {
  return of(comm).pending.empty() ? ncclCommAbort(comm) : kInvalidUsage;
}

Result ncclCommGetAsyncError(Comm comm, Result* state) {
  *state = of(comm).poll();
  return kSuccess;
}

Result ncclCommCount(Comm comm, int* ranks) {
  *ranks = of(comm).ranks;
  return kSuccess;
}

Result ncclCommUserRank(Comm comm, int* rank) {
  *rank = of(comm).rank;
  return kSuccess;
}

Result ncclGroupStart() { return std::exchange(grouping, true) ? kInvalidUsage : kSuccess; }

Result ncclGroupEnd() {
  if (!std::exchange(grouping, false)) return kInvalidUsage;
  return group.empty() ? kSuccess : group_owner->start(std::exchange(group, {}));
}

Result ncclSend(const void* data, std::size_t count, int type, int peer, Comm comm,
                void* /*stream*/) {
  return post(true, data, count, type, peer, comm);
}

Result ncclRecv(void* data, std::size_t count, int type, int peer, Comm comm, void* /*stream*/) {
  return post(false, data, count, type, peer, comm);
}

Result ncclAllGather(const void* mine, void* all, std::size_t count, int type, Comm comm,
                     void* /*stream*/) {
  return type == kUint8 ? of(comm).gather(mine, all, count) : kInvalidArgument;
}

}  // extern "C"
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)
