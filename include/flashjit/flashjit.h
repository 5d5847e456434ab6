/* flashjit's C interface. docs/c.md has an example; the C++ headers give each member's meaning.
 *
 * Start every struct as all zeros, which means "the default" or "not given", and set its
 * `struct_size` to its `sizeof`. A program built against one release then works with every other,
 * as long as it leaves at zero what the older one lacks. */
#ifndef FLASHJIT_FLASHJIT_H
#define FLASHJIT_FLASHJIT_H

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): this is C. */

#include <stddef.h>
#include <stdint.h>

#include "flashjit/export.h"
#include "flashjit/version.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef enum flashjit_status {
  FLASHJIT_OK = 0,
  FLASHJIT_INVALID_ARGUMENT = 1, /* the caller's mistake */
  FLASHJIT_PLATFORM_ERROR = 2,   /* the machine lacks something, or a driver or compiler failed */
  FLASHJIT_INTERNAL_ERROR = 3,   /* a bug in flashjit */
  FLASHJIT_OUT_OF_MEMORY = 4     /* on the host */
} flashjit_status;

/* The message of this thread's latest failure, valid until its next one. Never null. */
FLASHJIT_API const char* flashjit_last_error(void);

enum {
  FLASHJIT_LOG_OFF = 0,
  FLASHJIT_LOG_WARNING = 1,
  FLASHJIT_LOG_INFO = 2,
  FLASHJIT_LOG_DEBUG = 3
};
typedef void (*flashjit_log_callback)(int32_t level, const char* message, void* user);

/* As flashjit::set_log. A null `callback` stands for the standard error. */
FLASHJIT_API flashjit_status flashjit_set_log(int32_t level, flashjit_log_callback callback,
                                              void* user);

/* ---- Tensors ---- */

enum {
  FLASHJIT_NOT_GIVEN = 0,
  FLASHJIT_BOOL = 1,
  FLASHJIT_INT8 = 2,
  FLASHJIT_UINT8 = 3,
  FLASHJIT_INT16 = 4,
  FLASHJIT_INT32 = 5,
  FLASHJIT_INT64 = 6,
  FLASHJIT_FP16 = 7,
  FLASHJIT_BF16 = 8,
  FLASHJIT_FP32 = 9,
  FLASHJIT_FP64 = 10,
  FLASHJIT_E4M3 = 11,
  FLASHJIT_E5M2 = 12
};

#define FLASHJIT_MAX_RANK 6

/* A strided view of memory that the caller owns. Strides count elements and are always given. */
typedef struct flashjit_tensor {
  void* data;
  int32_t dtype;
  int32_t rank;
  int64_t shape[FLASHJIT_MAX_RANK];
  int64_t strides[FLASHJIT_MAX_RANK];
} flashjit_tensor;

/* ---- Engines ---- */

typedef struct flashjit_engine flashjit_engine;

enum { FLASHJIT_DEVICE_AUTO = 0, FLASHJIT_DEVICE_CUDA = 1, FLASHJIT_DEVICE_CPU = 2 };

typedef struct flashjit_engine_options {
  size_t struct_size;
  int32_t device;
  int32_t device_index;
  const char* cache_dir;
  int64_t cpu_threads;
} flashjit_engine_options;

typedef struct flashjit_engine_info {
  size_t struct_size;
  int64_t device;          /* FLASHJIT_DEVICE_CUDA or FLASHJIT_DEVICE_CPU */
  const char* device_name; /* lives as long as the engine */
  /* Where the engine's kernels have come from so far. */
  int64_t compiled;
  int64_t from_disk;
  int64_t from_memory;
} flashjit_engine_info;

/* `options` may be null. */
FLASHJIT_API flashjit_status flashjit_engine_create(const flashjit_engine_options* options,
                                                    flashjit_engine** engine);
FLASHJIT_API flashjit_status flashjit_engine_get_info(const flashjit_engine* engine,
                                                      flashjit_engine_info* info);
/* Every destroy function accepts null. Plans may outlive their engine and their variant. */
/* Fails if the GPU has found a wrong length, index or cu_seqlens in an earlier call on this engine,
 * and forgets it. It does not wait. flashjit_forward, _backward and _decode do this first. */
FLASHJIT_API flashjit_status flashjit_engine_check_faults(const flashjit_engine* engine);
FLASHJIT_API void flashjit_engine_destroy(flashjit_engine* engine);

/* ---- Variants ---- */

typedef struct flashjit_variant flashjit_variant;

FLASHJIT_API flashjit_status flashjit_variant_from_json(const char* json,
                                                        flashjit_variant** variant);
/* `*json` lives as long as the variant. */
FLASHJIT_API flashjit_status flashjit_variant_to_json(const flashjit_variant* variant,
                                                      const char** json);
FLASHJIT_API void flashjit_variant_destroy(flashjit_variant* variant);

/* ---- Plans ---- */

typedef struct flashjit_plan flashjit_plan;

enum { FLASHJIT_PASS_FORWARD = 1, FLASHJIT_PASS_BACKWARD = 2, FLASHJIT_PASS_DECODE = 4 };
enum { FLASHJIT_BACKWARD_AUTO = 0, FLASHJIT_BACKWARD_FUSED = 1, FLASHJIT_BACKWARD_SPLIT = 2 };
enum { FLASHJIT_KERNELS_AUTO = 0, FLASHJIT_KERNELS_PORTABLE = 1 };

/* One of a plan's input gradients (name, greatest number of elements) or overrides (name, value).
 */
typedef struct flashjit_setting {
  const char* name;
  int64_t value;
} flashjit_setting;

typedef struct flashjit_plan_options {
  size_t struct_size;
  /* The largest problem that the plan is meant for. With the layout `thd`, `batch` counts sequences
   * and the lengths count all their tokens. `kv_heads` defaults to `heads`, `seq_k` to `seq_q`.
   * In decoding, `seq_k` is the most keys that one request can have. */
  int64_t batch;
  int64_t heads;
  int64_t kv_heads;
  int64_t seq_q;
  int64_t seq_k;
  int32_t passes; /* FLASHJIT_PASS_ bits; forward by default */
  int32_t backward_form;
  int32_t deterministic;
  int32_t sm_margin;
  const flashjit_setting* input_gradients;
  size_t num_input_gradients;
  const flashjit_setting* config;
  size_t num_config;
  int32_t num_splits; /* these two are for decoding */
  int32_t batch_invariant;
  int32_t kernels;    /* FLASHJIT_KERNELS_ */
  int32_t allow_tf32; /* only with fp32 */
} flashjit_plan_options;

/* Does all that is slow: analyses, compiles on a cache miss, and loads. */
FLASHJIT_API flashjit_status flashjit_plan_create(const flashjit_engine* engine,
                                                  const flashjit_variant* variant,
                                                  const flashjit_plan_options* options,
                                                  flashjit_plan** plan);

/* As in flashjit_plan_options. */
typedef struct flashjit_shape {
  int64_t batch, heads, kv_heads, seq_q, seq_k;
} flashjit_shape;

/* The same from an entry of a manifest, which gives the variant and the options. `*slots`, unless
 * `slots` is null, gets the names that a call binds, and lives as long as the plan:
 * {"inputs": [...], "scalars": [...], "dinputs": [...]}. */
FLASHJIT_API flashjit_status flashjit_plan_from_json(const flashjit_engine* engine,
                                                     const char* entry, const flashjit_shape* shape,
                                                     const char** slots, flashjit_plan** plan);
/* Rounds `shape` up to the largest that gets the same kernels, so that one plan serves them all. */
FLASHJIT_API flashjit_status flashjit_shape_class(flashjit_shape* shape);
/* Enough for every call within the planned shape. */
FLASHJIT_API flashjit_status flashjit_plan_workspace_bytes(const flashjit_plan* plan,
                                                           size_t* bytes);
FLASHJIT_API void flashjit_plan_destroy(flashjit_plan* plan);

/* ---- Calls ---- */

typedef struct flashjit_input {
  const char* name;
  flashjit_tensor tensor;
} flashjit_input;

/* An integer scalar takes a whole number. */
typedef struct flashjit_scalar {
  const char* name;
  double value;
} flashjit_scalar;

/* Where a call lies within a larger problem. With a total of 0, the call's rows end the whole. */
typedef struct flashjit_placement {
  int64_t q_start;
  int64_t q_total;
  int64_t kv_start;
  int64_t kv_total;
  int64_t batch_offset;
  int64_t head_offset;
} flashjit_placement;

/* What fp8 tensors are multiplied by: fp32 [batch, kv_heads], strides of 0 allowed. */
typedef struct flashjit_descales {
  flashjit_tensor q, k, v;
} flashjit_descales;

/* int32 lists of blocks, for a variant with a block size. */
typedef struct flashjit_block_lists {
  flashjit_tensor indices, counts, full_indices, full_counts;
} flashjit_block_lists;

typedef struct flashjit_prepared_mask {
  void* data;
  size_t bytes;
  uint64_t key;
} flashjit_prepared_mask;

typedef struct flashjit_forward_arguments {
  size_t struct_size;
  flashjit_tensor q, k, v, out, lse;
  flashjit_tensor cu_seqlens_q, cu_seqlens_k;
  flashjit_tensor sinks;
  flashjit_tensor dropout_seed;
  const flashjit_input* inputs;
  size_t num_inputs;
  const flashjit_scalar* scalars;
  size_t num_scalars;
  double scale; /* overrides the variant's if `has_scale` */
  int32_t has_scale;
  int32_t partial;
  flashjit_placement placement;
  flashjit_tensor previous_out, previous_lse;
  flashjit_descales descales;
  flashjit_tensor lse_residual, previous_lse_residual;
  flashjit_block_lists blocks;
  flashjit_prepared_mask prepared_mask;
  flashjit_tensor max_score;
} flashjit_forward_arguments;

enum { FLASHJIT_ACCUMULATE_DQ = 1, FLASHJIT_ACCUMULATE_DKV = 2, FLASHJIT_ACCUMULATE_INPUTS = 4 };

typedef struct flashjit_backward_arguments {
  size_t struct_size;
  flashjit_tensor q, k, v, out, lse;
  flashjit_tensor cu_seqlens_q, cu_seqlens_k;
  flashjit_tensor sinks;
  flashjit_tensor dropout_seed;
  const flashjit_input* inputs;
  size_t num_inputs;
  const flashjit_scalar* scalars;
  size_t num_scalars;
  double scale;
  int32_t has_scale;
  int32_t accumulate; /* FLASHJIT_ACCUMULATE_ bits */
  flashjit_placement placement;
  flashjit_tensor dout, dlse, dq, dk, dv, dsinks;
  const flashjit_input* dinputs;
  size_t num_dinputs;
  flashjit_tensor lse_residual;
  flashjit_block_lists blocks;
  flashjit_prepared_mask prepared_mask;
} flashjit_backward_arguments;

typedef struct flashjit_kv_cache {
  flashjit_tensor k, v;
  flashjit_tensor lengths, slots, left_padding, page_table;
} flashjit_kv_cache;

typedef struct flashjit_rotary {
  flashjit_tensor cos, sin;
  int32_t halves;        /* pairs are in the two halves, not neighbours */
  int32_t fixed_queries; /* all of a request's queries are at its first new position */
} flashjit_rotary;

typedef struct flashjit_decode_arguments {
  size_t struct_size;
  flashjit_tensor q, out, lse;
  flashjit_kv_cache cache;
  flashjit_tensor k_new, v_new;
  flashjit_tensor cu_seqlens_q, cu_seqlens_new;
  flashjit_tensor sinks;
  flashjit_descales descales;
  flashjit_rotary rotary;
  const flashjit_input* inputs;
  size_t num_inputs;
  const flashjit_scalar* scalars;
  size_t num_scalars;
  double scale;
  int64_t has_scale;
  flashjit_tensor lse_residual;
  flashjit_tensor max_score;
  flashjit_block_lists blocks;
} flashjit_decode_arguments;

/* Enough for this call, which may exceed the planned shape. */
FLASHJIT_API flashjit_status flashjit_forward_workspace_bytes(
    const flashjit_plan* plan, const flashjit_forward_arguments* arguments, size_t* bytes);
FLASHJIT_API flashjit_status flashjit_backward_workspace_bytes(
    const flashjit_plan* plan, const flashjit_backward_arguments* arguments, size_t* bytes);
FLASHJIT_API flashjit_status flashjit_decode_workspace_bytes(
    const flashjit_plan* plan, const flashjit_decode_arguments* arguments, size_t* bytes);

/* `workspace` lies on the plan's device, aligned to 256 bytes. `stream` is a cudaStream_t or a
 * CUstream; null is the legacy default stream, and the CPU ignores it. */
FLASHJIT_API flashjit_status flashjit_forward(const flashjit_plan* plan,
                                              const flashjit_forward_arguments* arguments,
                                              void* workspace, size_t workspace_bytes,
                                              void* stream);
FLASHJIT_API flashjit_status flashjit_backward(const flashjit_plan* plan,
                                               const flashjit_backward_arguments* arguments,
                                               void* workspace, size_t workspace_bytes,
                                               void* stream);
FLASHJIT_API flashjit_status flashjit_decode(const flashjit_plan* plan,
                                             const flashjit_decode_arguments* arguments,
                                             void* workspace, size_t workspace_bytes, void* stream);

/* Fills `prepared->data`, which has `prepared->bytes`, and sets `prepared->key`. */
FLASHJIT_API flashjit_status flashjit_prepare_mask(const flashjit_plan* plan,
                                                   const flashjit_forward_arguments* arguments,
                                                   flashjit_prepared_mask* prepared, void* stream);
FLASHJIT_API flashjit_status flashjit_mask_bytes(const flashjit_plan* plan,
                                                 const flashjit_forward_arguments* arguments,
                                                 size_t* bytes);

/* As flashjit::explain, for a manifest's entry and the call's own `shape`. It needs no GPU. `arch`
 * may be null for "sm_90a", and so may `arguments`. Of those it reads the cu_seqlens, inputs,
 * scalars and blocks, all in host memory, and whether `prepared_mask.key` is set. `*json` has the
 * members of `flashjit explain --json` and the report as "text", and is valid until this thread's
 * next call. */
FLASHJIT_API flashjit_status flashjit_explain(const char* entry, const flashjit_shape* shape,
                                              const char* arch,
                                              const flashjit_forward_arguments* arguments,
                                              const char** json);

/* Waits for `stream`, and fails if a length, slot or page of this call lies outside its cache.
 * flashjit_decode fails for them too, but on a GPU only by way of a later call. */
FLASHJIT_API flashjit_status flashjit_check_cache(const flashjit_plan* plan,
                                                  const flashjit_decode_arguments* arguments,
                                                  void* stream);

/* ---- Calls without a plan ---- */

enum { FLASHJIT_LAYOUT_BSHD = 0, FLASHJIT_LAYOUT_BHSD = 1, FLASHJIT_LAYOUT_THD = 2 };

typedef struct flashjit_append_arguments {
  size_t struct_size;
  flashjit_tensor k_new, v_new, k_cache, v_cache;
  flashjit_tensor slot_mapping;
  flashjit_tensor k_descale, v_descale;
  int32_t layout; /* FLASHJIT_LAYOUT_, of the cache */
  int32_t allow_repeats;
} flashjit_append_arguments;

typedef struct flashjit_partial {
  flashjit_tensor out, lse, lse_residual;
} flashjit_partial;

typedef struct flashjit_merge_arguments {
  size_t struct_size;
  const flashjit_partial* parts;
  size_t num_parts;
  flashjit_tensor out, lse, lse_residual;
  int64_t layout; /* FLASHJIT_LAYOUT_ */
} flashjit_merge_arguments;

/* An engine's first call of either loads the kernels of both. */
FLASHJIT_API flashjit_status flashjit_append(const flashjit_engine* engine,
                                             const flashjit_append_arguments* arguments,
                                             void* stream);
FLASHJIT_API flashjit_status flashjit_merge(const flashjit_engine* engine,
                                            const flashjit_merge_arguments* arguments,
                                            void* stream);

#ifdef __cplusplus
}
#endif

/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */

#endif
