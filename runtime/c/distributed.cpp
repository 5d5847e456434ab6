// The functions that flashjit/distributed.h declares.
#include "flashjit/distributed.h"

#include <algorithm>
#include <cstring>

#include "flashjit/distributed.hpp"
#include "runtime/c/boundary.hpp"
#include "runtime/distributed/schedule/token_map.hpp"
#include "runtime/manifest/manifest.hpp"

// NOLINTBEGIN(readability-identifier-naming): the C interface names these.
struct flashjit_communicator {
  flashjit::distributed::Communicator communicator;
};

struct flashjit_distributed_plan {
  flashjit::distributed::Plan plan;
  flashjit::PlanOptions options;
  std::string schedule;
  std::string slots;
};
// NOLINTEND(readability-identifier-naming)

namespace flashjit::detail::c {
namespace {

using distributed::Communicator;

static_assert(sizeof(distributed::UniqueId) == FLASHJIT_UNIQUE_ID_BYTES);

distributed::Exchange to_exchange(flashjit_exchange exchange, void* context) {
  using Messages = std::span<const distributed::Message>;
  return [exchange, context](Messages sends, Messages receives, double timeout_seconds) {
    std::vector<flashjit_message> messages;
    for (const auto& [peer, data, bytes] : sends) messages.push_back({data, bytes, peer, 1});
    for (const auto& [peer, data, bytes] : receives) messages.push_back({data, bytes, peer, 0});
    std::array<char, 1024> error{};
    if (exchange(context, messages.data(), messages.size(), timeout_seconds, error.data(),
                 error.size() - 1) != 0) {
      fail<PlatformError>("passing messages to the other ranks failed: {}", error.data());
    }
  };
}

Communicator open(const Engine& engine, const flashjit_communicator_options& given) {
  const std::array means{given.unique_id != nullptr, given.nccl_communicator != nullptr,
                         given.exchange != nullptr};
  if (std::ranges::count(means, true) != 1) {
    fail("expected exactly one of unique_id, nccl_communicator and exchange");
  }
  distributed::CommunicatorOptions options;
  if (given.timeout_seconds != 0) options.timeout_seconds = given.timeout_seconds;
  if (given.multiprocessors != 0)
    options.multiprocessors = to_int(given.multiprocessors, "multiprocessors");
  if (given.exchange != nullptr) {
    return Communicator::over(engine, to_exchange(given.exchange, given.context), given.rank,
                              given.ranks, options);
  }
  if (given.nccl_communicator != nullptr) {
    if (given.rank != 0 || given.ranks != 0)
      fail("nccl_communicator has its own rank and ranks; expected both to be 0");
    return Communicator::nccl(engine, given.nccl_communicator, options);
  }
  distributed::UniqueId id{};
  std::memcpy(id.data(), given.unique_id, id.size());
  return Communicator::nccl(engine, id, given.rank, given.ranks, options);
}

distributed::Schedule to_schedule(const char* name) {
  return distributed::parse_schedule(name != nullptr ? name : "auto");
}

distributed::Options to_options(const flashjit_distributed_options* pointer, int ranks) {
  distributed::Options options;
  if (pointer == nullptr) return options;
  const auto given =
      checked(pointer, "options", offsetof(flashjit_distributed_options, cu_seqlens));
  options.schedule = to_schedule(given.schedule);
  options.reorder_tokens = given.reorder_tokens != 0;
  options.overlap = given.no_overlap == 0;
  options.scalars = copied<ScalarBinding>(to_scalars(given.scalars, given.num_scalars));
  options.cu_seqlens = to_tensor(given.cu_seqlens, "cu_seqlens");
  options.inputs = copied<InputBinding>(to_inputs(given.inputs, given.num_inputs, "inputs"));
  for (const auto& [rank, begin, end] : array_of(given.ranges, given.num_ranges, "ranges")) {
    distributed::detail::check_rank(to_int(rank, "a range's rank"), ranks);
    options.sharding.tokens.resize(ranks);
    options.sharding.tokens[rank].push_back({begin, end});
  }
  if (given.ulysses_degree != 0)
    options.ulysses_degree = to_int(given.ulysses_degree, "ulysses_degree");
  return options;
}

flashjit_distributed_plan make_plan(const flashjit_communicator* communicator,
                                    const Request& request, const Shape& shape,
                                    const flashjit_distributed_options* given) {
  const Communicator& ranks = required(communicator, "communicator").communicator;
  distributed::Options options = to_options(given, ranks.ranks());
  options.plan = request.options;
  options.times_steps = false;  // nothing here reads them
  const distributed::Plan plan(ranks, request.variant, shape, options);
  return {plan, request.options, std::string(name_of(plan.schedule())), slots_text(request)};
}

}  // namespace
}  // namespace flashjit::detail::c

using namespace flashjit::detail::c;  // NOLINT(google-build-using-namespace)
namespace distributed = flashjit::distributed;

flashjit_status flashjit_tokens_of(const char* schedule, int64_t length, int32_t ranks,
                                   int32_t rank, int64_t* bounds) {
  return guarded([&] {
    std::vector<distributed::TokenRange> tokens =
        tokens_of(to_schedule(schedule), length, ranks, rank);
    tokens.resize(2);
    std::ranges::copy(std::array{tokens[0].begin, tokens[0].end, tokens[1].begin, tokens[1].end},
                      &required(bounds, "bounds"));
  });
}

flashjit_status flashjit_choose_sharding(const char* entry, const flashjit_shape* shape,
                                         int32_t ranks, const flashjit_distributed_options* options,
                                         const char** schedule, const flashjit_token_range** ranges,
                                         size_t* num_ranges) {
  return guarded([&] {
    const auto request = flashjit::detail::parse_request(&required(entry, "entry"));
    distributed::Options chosen = to_options(&required(options, "options"), ranks);
    chosen.plan = request.options;
    const distributed::Sharding sharding =
        choose_sharding(request.variant, to_shape(required(shape, "shape")), ranks, chosen);
    thread_local std::string name;
    name = name_of(sharding.schedule);
    required(schedule, "schedule") = name.c_str();
    thread_local std::vector<flashjit_token_range> all;
    all.clear();
    for (int rank = 0; rank < ranks; ++rank) {
      for (const auto& [begin, end] : sharding.tokens[rank]) all.push_back({rank, begin, end});
    }
    required(ranges, "ranges") = all.data();
    required(num_ranges, "num_ranges") = all.size();
  });
}

flashjit_status flashjit_make_unique_id(void* id) {
  return guarded([&] {
    std::byte& first = required(static_cast<std::byte*>(id), "id");
    std::ranges::copy(distributed::make_unique_id(), &first);
  });
}

flashjit_status flashjit_communicator_create(const flashjit_engine* engine,
                                             const flashjit_communicator_options* options,
                                             flashjit_communicator** communicator) {
  return create(communicator, "communicator", [&] {
    return flashjit_communicator{
        open(required(engine, "engine").engine, checked(options, "options"))};
  });
}

flashjit_status flashjit_communicator_set_timeout(const flashjit_communicator* communicator,
                                                  double seconds) {
  return guarded([&] { required(communicator, "communicator").communicator.set_timeout(seconds); });
}

flashjit_status flashjit_communicator_all_gather(const flashjit_communicator* communicator,
                                                 const int64_t* values, size_t num_values,
                                                 int64_t* all) {
  return guarded([&] {
    if (num_values > 0) required(all, "all");
    std::ranges::copy(required(communicator, "communicator")
                          .communicator.all_gather(array_of(values, num_values, "values")),
                      all);
  });
}

flashjit_status flashjit_communicator_refuse(const flashjit_communicator* communicator,
                                             const char* reason, void* stream) {
  return guarded([&] {
    required(communicator, "communicator").communicator.refuse(&required(reason, "reason"), stream);
  });
}

void flashjit_communicator_destroy(flashjit_communicator* communicator) { delete communicator; }

flashjit_status flashjit_distributed_plan_create(const flashjit_communicator* communicator,
                                                 const flashjit_variant* variant,
                                                 const flashjit_plan_options* plan_options,
                                                 const flashjit_distributed_options* options,
                                                 flashjit_distributed_plan** plan) {
  return create(plan, "plan", [&] {
    const flashjit_plan_options given = checked(plan_options, "plan_options");
    return make_plan(communicator, {required(variant, "variant").variant, to_plan_options(given)},
                     to_shape(given), options);
  });
}

flashjit_status flashjit_distributed_plan_from_json(const flashjit_communicator* communicator,
                                                    const char* entry, const flashjit_shape* shape,
                                                    const flashjit_distributed_options* options,
                                                    const char** slots,
                                                    flashjit_distributed_plan** plan) {
  const flashjit_status status = create(plan, "plan", [&] {
    return make_plan(communicator, flashjit::detail::parse_request(&required(entry, "entry")),
                     to_shape(required(shape, "shape")), options);
  });
  if (slots != nullptr) *slots = status == FLASHJIT_OK ? (*plan)->slots.c_str() : nullptr;
  return status;
}

flashjit_status flashjit_distributed_plan_get_info(const flashjit_distributed_plan* plan,
                                                   flashjit_distributed_plan_info* info) {
  return guarded([&] {
    checked(info, "info");
    const auto& [made, options, schedule, slots] = required(plan, "plan");
    info->schedule = schedule.c_str();
    info->forward_workspace_bytes =
        options.forward ? made.workspace_bytes(distributed::Pass::forward) : 0;
    info->backward_workspace_bytes =
        options.backward ? made.workspace_bytes(distributed::Pass::backward) : 0;
  });
}

void flashjit_distributed_plan_destroy(flashjit_distributed_plan* plan) { delete plan; }

flashjit_status flashjit_distributed_forward(const flashjit_distributed_plan* plan,
                                             const flashjit_forward_arguments* arguments,
                                             void* workspace, size_t workspace_bytes,
                                             void* stream) {
  return guarded([&] {
    required(plan, "plan")
        .plan.forward(to_arguments(arguments), {workspace, workspace_bytes}, stream);
  });
}

flashjit_status flashjit_distributed_backward(const flashjit_distributed_plan* plan,
                                              const flashjit_backward_arguments* arguments,
                                              void* workspace, size_t workspace_bytes,
                                              void* stream) {
  return guarded([&] {
    required(plan, "plan")
        .plan.backward(to_arguments(arguments), {workspace, workspace_bytes}, stream);
  });
}
