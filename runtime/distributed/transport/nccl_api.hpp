#pragma once

#include <cstddef>
#include <limits>

#include "flashjit/distributed.hpp"

/// The part of NCCL's ABI that flashjit uses, so that building needs no NCCL.
/// tests/distributed compares it with nccl.h where that is installed.
namespace flashjit::detail::nccl {

using Result = int;
using Comm = void*;

constexpr Result kSuccess = 0;
constexpr Result kInProgress = 7;
constexpr int kUint8 = 1;
constexpr int kOldestVersion = 21700;

/// Passed by value.
struct Id {
  distributed::UniqueId bytes;
};

/// `ncclConfig_t` as of 2.17. Later releases read `size` and keep their defaults for the rest.
struct Config {
  static constexpr int kUndefined = std::numeric_limits<int>::min();

  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = kOldestVersion;
  int blocking = kUndefined;
  int cluster_size = kUndefined;
  int min_blocks = kUndefined;
  int max_blocks = kUndefined;
  const char* network = nullptr;
};

// X(our name, exported symbol, result, parameters)
#define FLASHJIT_NCCL_FUNCTIONS(X)                                                       \
  X(get_version, ncclGetVersion, Result, (int* version))                                 \
  X(get_unique_id, ncclGetUniqueId, Result, (Id * id))                                   \
  X(error_string, ncclGetErrorString, const char*, (Result result))                      \
  X(last_error, ncclGetLastError, const char*, (Comm comm))                              \
  X(init, ncclCommInitRankConfig, Result,                                                \
    (Comm * comm, int ranks, Id id, int rank, Config* config))                           \
  X(finalize, ncclCommFinalize, Result, (Comm comm))                                     \
  X(destroy, ncclCommDestroy, Result, (Comm comm))                                       \
  X(abort, ncclCommAbort, Result, (Comm comm))                                           \
  X(async_error, ncclCommGetAsyncError, Result, (Comm comm, Result * state))             \
  X(count, ncclCommCount, Result, (Comm comm, int* ranks))                               \
  X(user_rank, ncclCommUserRank, Result, (Comm comm, int* rank))                         \
  X(group_start, ncclGroupStart, Result, ())                                             \
  X(group_end, ncclGroupEnd, Result, ())                                                 \
  X(send, ncclSend, Result,                                                              \
    (const void* data, std::size_t count, int type, int peer, Comm comm, Stream stream)) \
  X(receive, ncclRecv, Result,                                                           \
    (void* data, std::size_t count, int type, int peer, Comm comm, Stream stream))       \
  X(all_gather, ncclAllGather, Result,                                                   \
    (const void* mine, void* all, std::size_t count, int type, Comm comm, Stream stream))

struct Api {
  // NOLINTNEXTLINE(bugprone-macro-parentheses)
#define FLASHJIT_DECLARE(name, symbol, result, parameters) result(*name) parameters = nullptr;
  FLASHJIT_NCCL_FUNCTIONS(FLASHJIT_DECLARE)
#undef FLASHJIT_DECLARE
};

/// The copy of libnccl.so.2 that the process has loaded, such as PyTorch's, else the first one
/// found. Throws PlatformError, saying how to mend it.
const Api& api();

/// Throws PlatformError unless `result` is a success or, from a non-blocking call, one to come.
void check(Result result, const char* action);

/// Whether the communicator's latest non-blocking call is complete. Throws on its faults.
bool settled(Comm comm);

/// What a communicator that is limited to `wanted` takes, once NCCL's variables have had their say.
int multiprocessors_for(int wanted);

/// Names the variables that undo a setting of ours and that nothing can make up for.
void warn_of_environment();

}  // namespace flashjit::detail::nccl
