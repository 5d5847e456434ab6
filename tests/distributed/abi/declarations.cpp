// Compares our declarations of NCCL with its own header.
#include <nccl.h>

#include <cstddef>
#include <type_traits>

#include "runtime/distributed/transport/nccl_api.hpp"

#if NCCL_VERSION_CODE >= 21700

namespace flashjit::detail::nccl {
namespace {

/// What one of NCCL's types is to us.
template <class T>
struct Ours {
  using Type = std::conditional_t<std::is_enum_v<T>, int, T>;
  static_assert(sizeof(Type) == sizeof(T));
};
template <class T>
struct Ours<T*> {
  using Type = typename Ours<T>::Type*;
};
template <class Result, class... Parameters>
struct Ours<Result (*)(Parameters...)> {
  using Type = typename Ours<Result>::Type (*)(typename Ours<Parameters>::Type...);
};
#define MAP(theirs, ours) \
  template <>             \
  struct Ours<theirs> {   \
    using Type = ours;    \
  };
MAP(ncclComm_t, Comm)
MAP(cudaStream_t, Stream)
MAP(ncclUniqueId, Id)
MAP(ncclConfig_t, Config)
MAP(const void*, const void*)
MAP(void*, void*)

#define CHECK_FUNCTION(name, symbol, result, parameters) \
  static_assert(std::is_same_v<decltype(Api::name), Ours<decltype(&(symbol))>::Type>);
FLASHJIT_NCCL_FUNCTIONS(CHECK_FUNCTION)

static_assert(kSuccess == ncclSuccess && kInProgress == ncclInProgress && kUint8 == ncclUint8);
static_assert(kOldestVersion == NCCL_VERSION(2, 17, 0));
static_assert(sizeof(Id) == sizeof(ncclUniqueId) && alignof(Id) == alignof(ncclUniqueId));
static_assert(std::is_trivially_copyable_v<Id>);

constexpr ncclConfig_t kDefaults = NCCL_CONFIG_INITIALIZER;
static_assert(Config{}.magic == kDefaults.magic && Config::kUndefined == kDefaults.blocking);
static_assert(offsetof(Config, magic) == offsetof(ncclConfig_t, magic));
static_assert(offsetof(Config, version) == offsetof(ncclConfig_t, version));
static_assert(offsetof(Config, blocking) == offsetof(ncclConfig_t, blocking));
static_assert(offsetof(Config, cluster_size) == offsetof(ncclConfig_t, cgaClusterSize));
static_assert(offsetof(Config, min_blocks) == offsetof(ncclConfig_t, minCTAs));
static_assert(offsetof(Config, max_blocks) == offsetof(ncclConfig_t, maxCTAs));
static_assert(offsetof(Config, network) == offsetof(ncclConfig_t, netName));
static_assert(sizeof(Config) == offsetof(ncclConfig_t, netName) + sizeof(void*));

}  // namespace
}  // namespace flashjit::detail::nccl

#endif
