/* The C form of flashjit/distributed.hpp, under the rules of flashjit/flashjit.h. */
#ifndef FLASHJIT_DISTRIBUTED_H
#define FLASHJIT_DISTRIBUTED_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C. */

#include "flashjit/flashjit.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The tokens [bounds[0], bounds[1]) and then [bounds[2], bounds[3]) are those that `rank` holds. */
FLASHJIT_API flashjit_status flashjit_tokens_of(const char* schedule, int64_t length, int32_t ranks,
                                                int32_t rank, int64_t bounds[4]);

/* ---- Communicators ---- */

typedef struct flashjit_communicator flashjit_communicator;

#define FLASHJIT_UNIQUE_ID_BYTES 128
FLASHJIT_API flashjit_status flashjit_make_unique_id(void* id);

typedef struct flashjit_message {
  void* data;
  size_t bytes;
  int32_t peer;
  int32_t is_send;
} flashjit_message;

/* Posts all messages and waits for them. On failure it writes a reason of fewer than `capacity`
 * characters to `error`, and returns anything but 0. */
typedef int32_t (*flashjit_exchange)(void* context, const flashjit_message* messages,
                                     size_t num_messages, double timeout_seconds, char* error,
                                     size_t capacity);

typedef struct flashjit_communicator_options {
  size_t struct_size;
  /* Exactly one of these three. An ncclComm_t brings its own `rank` and `ranks`. */
  const void* unique_id;
  void* nccl_communicator;
  flashjit_exchange exchange;
  void* context; /* for `exchange` */
  int32_t rank;
  int32_t ranks;
  double timeout_seconds;
  int64_t multiprocessors;
} flashjit_communicator_options;

FLASHJIT_API flashjit_status flashjit_communicator_create(
    const flashjit_engine* engine, const flashjit_communicator_options* options,
    flashjit_communicator** communicator);
FLASHJIT_API flashjit_status
flashjit_communicator_set_timeout(const flashjit_communicator* communicator, double seconds);
/* `all` gets `num_values` numbers from each rank. */
FLASHJIT_API flashjit_status
flashjit_communicator_all_gather(const flashjit_communicator* communicator, const int64_t* values,
                                 size_t num_values, int64_t* all);
/* Takes the place of a call that this rank cannot make, so that the others' fail too. */
FLASHJIT_API flashjit_status flashjit_communicator_refuse(const flashjit_communicator* communicator,
                                                          const char* reason, void* stream);
/* The communicator closes when its last plan is destroyed too. */
FLASHJIT_API void flashjit_communicator_destroy(flashjit_communicator* communicator);

/* ---- Plans ---- */

typedef struct flashjit_distributed_plan flashjit_distributed_plan;

/* `rank` holds the tokens [begin, end). */
typedef struct flashjit_token_range {
  int64_t rank;
  int64_t begin;
  int64_t end;
} flashjit_token_range;

typedef struct flashjit_distributed_options {
  size_t struct_size;
  const char* schedule; /* "auto" by default */
  int32_t reorder_tokens;
  int32_t no_overlap;
  const flashjit_scalar* scalars;
  size_t num_scalars;
  /* Copies in host memory of what every call will give. */
  flashjit_tensor cu_seqlens;
  const flashjit_input* inputs;
  size_t num_inputs;
  /* A sharding, for "balanced". Each rank's ranges rise. */
  const flashjit_token_range* ranges;
  size_t num_ranges;
  int64_t ulysses_degree;
} flashjit_distributed_options;

/* The schedule and the ranges that flashjit_distributed_plan_from_json would choose. They stay
 * valid until this thread's next call of this function. */
FLASHJIT_API flashjit_status flashjit_choose_sharding(const char* entry,
                                                      const flashjit_shape* shape, int32_t ranks,
                                                      const flashjit_distributed_options* options,
                                                      const char** schedule,
                                                      const flashjit_token_range** ranges,
                                                      size_t* num_ranges);

typedef struct flashjit_distributed_plan_info {
  size_t struct_size;
  const char* schedule;
  /* 0 for a pass that was not planned. */
  size_t forward_workspace_bytes;
  size_t backward_workspace_bytes;
} flashjit_distributed_plan_info;

/* The shape in `plan_options` is the whole problem's. `options` may be null. */
FLASHJIT_API flashjit_status flashjit_distributed_plan_create(
    const flashjit_communicator* communicator, const flashjit_variant* variant,
    const flashjit_plan_options* plan_options, const flashjit_distributed_options* options,
    flashjit_distributed_plan** plan);
/* As flashjit_plan_from_json. */
FLASHJIT_API flashjit_status flashjit_distributed_plan_from_json(
    const flashjit_communicator* communicator, const char* entry, const flashjit_shape* shape,
    const flashjit_distributed_options* options, const char** slots,
    flashjit_distributed_plan** plan);
FLASHJIT_API flashjit_status flashjit_distributed_plan_get_info(
    const flashjit_distributed_plan* plan, flashjit_distributed_plan_info* info);
FLASHJIT_API void flashjit_distributed_plan_destroy(flashjit_distributed_plan* plan);

FLASHJIT_API flashjit_status flashjit_distributed_forward(
    const flashjit_distributed_plan* plan, const flashjit_forward_arguments* arguments,
    void* workspace, size_t workspace_bytes, void* stream);
FLASHJIT_API flashjit_status flashjit_distributed_backward(
    const flashjit_distributed_plan* plan, const flashjit_backward_arguments* arguments,
    void* workspace, size_t workspace_bytes, void* stream);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */

#endif
