/* The C interface, used from C99 on the CPU back end. */
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "flashjit/flashjit.h"

enum { kLength = 8, kDim = 8, kSkipped = 77, kWorkspaceAlignment = 256 };

static int failures = 0;

static void record(int passed, int line, const char* what) {
  if (passed) return;
  ++failures;
  printf("line %d: %s (last error: %s)\n", line, what, flashjit_last_error());
}

#define CHECK(condition) record(condition, __LINE__, #condition)
#define SUCCEEDS(call) CHECK((call) == FLASHJIT_OK)
#define REFUSED(call, words) \
  CHECK((call) == FLASHJIT_INVALID_ARGUMENT && strstr(flashjit_last_error(), words) != NULL)
#define NEAR(value, expected) CHECK(fabs((value) - (expected)) < 1e-5)

static const char kVariant[] =
    "{\"dtype\": \"fp32\", \"head_dim\": 8, \"mask\": \"window(left, 0)\","
    " \"score\": \"score + table[kv]\", \"scalars\": {\"left\": {\"type\": \"int\"}},"
    " \"inputs\": {\"table\": {\"dtype\": \"fp32\", \"rank\": 1}}}";

/* With q = 0 and v[j] = j, a row's output is the mean index of the keys that it sees. */
static struct {
  float zeros[kLength][kDim], v[kLength][kDim], out[kLength][kDim], dout[kLength][kDim];
  float dq[kLength][kDim], dk[kLength][kDim], dv[kLength][kDim];
  float lse[kLength], table[kLength], dtable[kLength];
} data;

static flashjit_tensor rows(void* memory) {
  const flashjit_tensor tensor = {
      memory, FLASHJIT_FP32, 4, {1, kLength, 1, kDim}, {(int64_t)kLength * kDim, kDim, kDim, 1}};
  return tensor;
}

static flashjit_input table(void* memory) {
  const flashjit_input input = {"table", {memory, FLASHJIT_FP32, 1, {kLength}, {1}}};
  return input;
}

static void* aligned(char* memory) { return memory + (-(uintptr_t)memory % kWorkspaceAlignment); }

static void check_backward(const flashjit_plan* plan, const flashjit_forward_arguments* forward) {
  const flashjit_input dtable = table(data.dtable);
  const flashjit_backward_arguments arguments = {.struct_size = sizeof arguments,
                                                 .q = forward->q,
                                                 .k = forward->k,
                                                 .v = forward->v,
                                                 .out = forward->out,
                                                 .lse = forward->lse,
                                                 .inputs = forward->inputs,
                                                 .num_inputs = 1,
                                                 .scalars = forward->scalars,
                                                 .num_scalars = 1,
                                                 .dout = rows(data.dout),
                                                 .dq = rows(data.dq),
                                                 .dk = rows(data.dk),
                                                 .dv = rows(data.dv),
                                                 .dinputs = &dtable,
                                                 .num_dinputs = 1};
  data.dout[kLength - 1][0] = 1;
  size_t bytes = 0;
  SUCCEEDS(flashjit_backward_workspace_bytes(plan, &arguments, &bytes));
  char* memory = malloc(bytes + kWorkspaceAlignment);
  SUCCEEDS(flashjit_backward(plan, &arguments, aligned(memory), bytes, NULL));
  free(memory);
  for (int j = 0; j < kLength; ++j) {
    const double weight = j >= 4 ? 0.25 : 0;
    NEAR(data.dv[j][0], weight);
    NEAR(data.dtable[j], weight * (j - 5.5));
  }
}

static void check_refused_calls(const flashjit_plan* plan, const flashjit_forward_arguments* good) {
  size_t bytes = 0;
  flashjit_forward_arguments bad = *good;
  bad.struct_size = 0;
  REFUSED(flashjit_forward(plan, &bad, NULL, 0, NULL), "struct_size is 0");
  bad = *good;
  bad.k.dtype = FLASHJIT_NOT_GIVEN;
  REFUSED(flashjit_forward(plan, &bad, NULL, 0, NULL), "k has the dtype 0");
  bad = *good;
  bad.v.rank = 7;
  REFUSED(flashjit_forward(plan, &bad, NULL, 0, NULL), "v has the rank 7");
  bad = *good;
  bad.inputs = NULL;
  REFUSED(flashjit_forward(plan, &bad, NULL, 0, NULL), "num_inputs is 1");
  bad = *good;
  bad.scale = 0.5;
  REFUSED(flashjit_forward(plan, &bad, NULL, 0, NULL), "has_scale");
  const flashjit_scalar fraction = {"left", 2.5};
  bad = *good;
  bad.scalars = &fraction;
  REFUSED(flashjit_forward(plan, &bad, NULL, 0, NULL), "left");
  REFUSED(flashjit_forward(NULL, good, NULL, 0, NULL), "plan is null");

  flashjit_forward_arguments earlier = *good;
  earlier.struct_size = offsetof(flashjit_forward_arguments, lse_residual);
  earlier.lse_residual.rank = 7; /* beyond the struct, and so not read */
  SUCCEEDS(flashjit_forward_workspace_bytes(plan, &earlier, &bytes));

  struct {
    flashjit_forward_arguments known;
    int64_t added_later;
  } grown = {*good, 0};
  grown.known.struct_size = sizeof grown;
  SUCCEEDS(flashjit_forward_workspace_bytes(plan, &grown.known, &bytes));
  grown.added_later = 1;
  REFUSED(flashjit_forward_workspace_bytes(plan, &grown.known, &bytes), "update the library");
}

static void check_calls(const flashjit_plan* plan) {
  for (int j = 0; j < kLength; ++j) data.v[j][0] = (float)j;
  const flashjit_input input = table(data.table);
  const flashjit_scalar left = {"left", 3};
  const flashjit_forward_arguments arguments = {
      .struct_size = sizeof arguments,
      .q = rows(data.zeros),
      .k = rows(data.zeros),
      .v = rows(data.v),
      .out = rows(data.out),
      .lse = {data.lse, FLASHJIT_FP32, 3, {1, 1, kLength}, {kLength, kLength, 1}},
      .inputs = &input,
      .num_inputs = 1,
      .scalars = &left,
      .num_scalars = 1};
  size_t bytes = 0;
  size_t planned_bytes = 0;
  SUCCEEDS(flashjit_forward_workspace_bytes(plan, &arguments, &bytes));
  SUCCEEDS(flashjit_plan_workspace_bytes(plan, &planned_bytes));
  CHECK(bytes <= planned_bytes);
  char* memory = malloc(bytes + kWorkspaceAlignment);
  SUCCEEDS(flashjit_forward(plan, &arguments, aligned(memory), bytes, NULL));
  free(memory);
  NEAR(data.out[kLength - 1][0], 5.5);
  NEAR(data.lse[kLength - 1], log(4));

  check_backward(plan, &arguments);
  check_refused_calls(plan, &arguments);
}

/* Five rows lie in pages 1 and 0, of four rows each; a sixth is appended. 0x38 is 1 in e4m3. */
static void check_decoding(const flashjit_plan* plan) {
  enum { kWide = 16, kPage = 4, kOne = 0x38, kTwo = 0x40 };
  static uint8_t zeros[kWide], keys[2][kPage][kWide], values[2][kPage][kWide], twos[kWide];
  float out[kWide] = {0};
  float lse = 0;
  float descale = 3;
  int32_t length = 5;
  int32_t pages[2] = {1, 0};
  memset(values, kOne, sizeof values);
  memset(twos, kTwo, sizeof twos);
  const flashjit_tensor row = {zeros, FLASHJIT_E4M3, 4, {1, 1, 1, kWide}, {kWide, kWide, kWide, 1}};
  const flashjit_tensor cache = {
      keys, FLASHJIT_E4M3, 4, {2, kPage, 1, kWide}, {sizeof keys[0], kWide, kWide, 1}};
  flashjit_decode_arguments arguments = {
      .struct_size = sizeof arguments,
      .q = row,
      .out = row,
      .lse = {&lse, FLASHJIT_FP32, 3, {1, 1, 1}, {1, 1, 1}},
      .cache = {.k = cache,
                .v = cache,
                .lengths = {&length, FLASHJIT_INT32, 1, {1}, {1}},
                .page_table = {pages, FLASHJIT_INT32, 2, {1, 2}, {2, 1}}},
      .k_new = row,
      .v_new = row,
      .descales.v = {&descale, FLASHJIT_FP32, 2, {1, 1}, {0, 0}}};
  arguments.out.data = out;
  arguments.out.dtype = FLASHJIT_FP32;
  arguments.cache.v.data = values;
  arguments.v_new.data = twos;

  size_t bytes = 0;
  SUCCEEDS(flashjit_check_cache(plan, &arguments, NULL));
  SUCCEEDS(flashjit_decode_workspace_bytes(plan, &arguments, &bytes));
  char* memory = malloc(bytes + kWorkspaceAlignment);
  SUCCEEDS(flashjit_decode(plan, &arguments, aligned(memory), bytes, NULL));
  free(memory);
  CHECK(values[0][0][0] == kOne && values[0][1][0] == kTwo && values[0][2][0] == kOne);
  NEAR(out[0], 3 * (5 + 2) / 6.0);
  NEAR(lse, log(6));

  pages[1] = 2;
  REFUSED(flashjit_check_cache(plan, &arguments, NULL), "page_table[0][1] is 2");
  memory = malloc(bytes + kWorkspaceAlignment);
  REFUSED(flashjit_decode(plan, &arguments, aligned(memory), bytes, NULL), "page_table[0][1] is 2");
  free(memory);
}

static flashjit_plan* make_decoding_plan(const flashjit_engine* engine) {
  flashjit_variant* variant = NULL;
  flashjit_plan* plan = NULL;
  flashjit_plan_options options = {
      .struct_size = sizeof options, .seq_q = 1, .seq_k = kLength, .num_splits = 2};
  SUCCEEDS(flashjit_engine_check_faults(engine));
  REFUSED(flashjit_engine_check_faults(NULL), "engine");
  SUCCEEDS(flashjit_variant_from_json("{\"dtype\": \"e4m3\", \"head_dim\": 16}", &variant));
  REFUSED(flashjit_plan_create(engine, variant, &options, &plan), "num_splits");
  options.passes = FLASHJIT_PASS_DECODE;
  SUCCEEDS(flashjit_plan_create(engine, variant, &options, &plan));
  flashjit_variant_destroy(variant);
  return plan;
}

/* `spare` is declared, and asked a gradient for, but nothing reads it. */
static void check_plan_from_json(const flashjit_engine* engine) {
  static const char kEntry[] =
      "{\"dtype\": \"fp32\", \"head_dim\": 8, \"mask\": \"window(left, 0)\","
      " \"score\": \"score + table[kv]\", \"scalars\": {\"left\": {\"type\": \"int\"}},"
      " \"inputs\": {\"table\": {\"dtype\": \"fp32\"}, \"spare\": {\"dtype\": \"fp32\"}},"
      " \"passes\": [\"forward\", \"backward\"], \"input_gradients\": {\"spare\": 1, \"table\": "
      "8}}";
  flashjit_shape shape = {.seq_q = kLength - 1};
  flashjit_plan* plan = NULL;
  const char* slots = "";
  SUCCEEDS(flashjit_shape_class(&shape));
  CHECK(shape.batch == 1 && shape.kv_heads == 1 && shape.seq_q == 8 && shape.seq_k == 8);
  REFUSED(flashjit_plan_from_json(engine, "{\"pases\": 1}", &shape, &slots, &plan), "'passes'");
  CHECK(plan == NULL && slots == NULL);
  REFUSED(flashjit_plan_from_json(engine, kEntry, NULL, NULL, &plan), "shape is null");
  SUCCEEDS(flashjit_plan_from_json(engine, kEntry, &shape, &slots, &plan));
  if (plan == NULL) return;
  CHECK(strcmp(slots, "{\"inputs\":[\"table\"],\"scalars\":[\"left\"],\"dinputs\":[\"table\"]}") ==
        0);
  check_calls(plan);
  flashjit_plan_destroy(plan);
}

enum { kQueries = 70, kKeys = 150 };

/* With q = 0, a row's log-sum-exp is the log of the number of keys that it sees. */
static flashjit_forward_arguments counting_call(float* lse) {
  static float zeros[kKeys][kDim], out[kQueries][kDim];
  flashjit_forward_arguments call = {
      .struct_size = sizeof call,
      .q = rows(zeros),
      .k = rows(zeros),
      .out = rows(out),
      .lse = {NULL, FLASHJIT_FP32, 3, {1, 1, kQueries}, {kQueries, kQueries, 1}}};
  call.lse.data = lse;
  call.q.shape[1] = call.out.shape[1] = kQueries;
  call.k.shape[1] = kKeys;
  call.v = call.k;
  return call;
}

static flashjit_status run_forward(const flashjit_plan* plan,
                                   const flashjit_forward_arguments* call) {
  size_t bytes = 0;
  flashjit_status status = flashjit_forward_workspace_bytes(plan, call, &bytes);
  if (status != FLASHJIT_OK) return status;
  char* memory = malloc(bytes + kWorkspaceAlignment);
  status = flashjit_forward(plan, call, aligned(memory), bytes, NULL);
  free(memory);
  return status;
}

static void check_lists(const flashjit_engine* engine) {
  static const char kEntry[] = "{\"dtype\": \"fp32\", \"head_dim\": 8, \"block_size\": [64, 64]}";
  const flashjit_shape shape = {.seq_q = kQueries, .seq_k = kKeys};
  flashjit_plan* plan = NULL;
  SUCCEEDS(flashjit_plan_from_json(engine, kEntry, &shape, NULL, &plan));
  float lse[kQueries] = {0};
  int32_t indices[2][3] = {{2, -1, 0}, {1, 1, 3}};
  int32_t counts[2] = {3, 2};
  flashjit_forward_arguments call = counting_call(lse);
  REFUSED(run_forward(plan, &call), "blocks.indices");
  call.blocks.indices = (flashjit_tensor){indices, FLASHJIT_INT32, 4, {1, 1, 2, 3}, {6, 6, 3, 1}};
  REFUSED(run_forward(plan, &call), "hold 3; the keys have 3 blocks");
  call.blocks.counts = (flashjit_tensor){counts, FLASHJIT_INT32, 3, {1, 1, 2}, {2, 2, 1}};
  SUCCEEDS(run_forward(plan, &call));
  NEAR(lse[63], log(22 + 64));
  NEAR(lse[64], log(2 * 64));
  flashjit_plan_destroy(plan);

  const char* json = NULL;
  SUCCEEDS(flashjit_explain(kEntry, &shape, "sm_80", &call, &json));
  CHECK(json != NULL && strstr(json, "\"visible_pairs\":6272,") != NULL); /* 64 * 86 + 6 * 128 */
  SUCCEEDS(flashjit_explain(kEntry, &shape, "sm_80", NULL, &json));
  CHECK(json != NULL && strstr(json, "without values for indices") != NULL);
  REFUSED(flashjit_explain(kEntry, &shape, "sm_10", NULL, &json), "sm_10");
  CHECK(json == NULL);
}

static void check_prepared_mask(const flashjit_engine* engine) {
  static const char kEntry[] =
      "{\"dtype\": \"fp32\", \"head_dim\": 8, \"mask\": \"(q + kv) % every == 0\","
      " \"scalars\": {\"every\": {\"type\": \"int\"}}}";
  const flashjit_shape shape = {.seq_q = kQueries, .seq_k = kKeys};
  flashjit_plan* plan = NULL;
  SUCCEEDS(flashjit_plan_from_json(engine, kEntry, &shape, NULL, &plan));
  float lse[kQueries] = {0};
  flashjit_scalar every = {"every", 3};
  flashjit_forward_arguments call = counting_call(lse);
  call.scalars = &every;
  call.num_scalars = 1;
  flashjit_prepared_mask prepared = {NULL, 0, 0};
  SUCCEEDS(flashjit_mask_bytes(plan, &call, &prepared.bytes));
  char* memory = malloc(prepared.bytes + kWorkspaceAlignment);
  prepared.data = aligned(memory);
  REFUSED(flashjit_prepare_mask(plan, &call, NULL, NULL), "prepared is null");
  SUCCEEDS(flashjit_prepare_mask(plan, &call, &prepared, NULL));
  CHECK(prepared.key != 0);
  call.prepared_mask = prepared;
  SUCCEEDS(run_forward(plan, &call));
  NEAR(lse[kQueries - 1], log(kKeys / 3.0));
  every.value = 5;
  REFUSED(run_forward(plan, &call), "prepared_mask was made for another call");
  free(memory);
  flashjit_plan_destroy(plan);
}

static void check_append_and_merge(const flashjit_engine* engine) {
  static float fresh[2][kDim] = {{1}, {5}}, cache[2][3][kDim], lses[2] = {0, 1.0986123F};
  static float out[kDim], lse;
  int64_t slots[2] = {4, -1};
  flashjit_append_arguments append = {
      .struct_size = sizeof append,
      .k_new = {fresh, FLASHJIT_FP32, 3, {2, 1, kDim}, {kDim, kDim, 1}},
      .k_cache = {cache, FLASHJIT_FP32, 4, {2, 1, 3, kDim}, {(int64_t)3 * kDim, kDim, kDim, 1}},
      .slot_mapping = {slots, FLASHJIT_INT64, 1, {2}, {1}},
      .layout = FLASHJIT_LAYOUT_BHSD};
  SUCCEEDS(flashjit_append(engine, &append, NULL));
  CHECK(cache[1][1][0] == 1);
  slots[1] = 4;
  REFUSED(flashjit_append(engine, &append, NULL), "tokens 0 and 1 the slot 4");
  append.allow_repeats = 1;
  SUCCEEDS(flashjit_append(engine, &append, NULL));
  append.layout = 3;
  REFUSED(flashjit_append(engine, &append, NULL), "layout is 3");

  flashjit_partial parts[2] = {{.out = {fresh[0], FLASHJIT_FP32, 3, {1, 1, kDim}, {kDim, kDim, 1}},
                                .lse = {&lses[0], FLASHJIT_FP32, 2, {1, 1}, {1, 1}}}};
  parts[1] = parts[0];
  parts[1].out.data = fresh[1];
  parts[1].lse.data = &lses[1];
  flashjit_merge_arguments merge = {.struct_size = sizeof merge,
                                    .parts = parts,
                                    .num_parts = 2,
                                    .out = parts[0].out,
                                    .lse = parts[0].lse,
                                    .layout = FLASHJIT_LAYOUT_THD};
  merge.out.data = out;
  merge.lse.data = &lse;
  SUCCEEDS(flashjit_merge(engine, &merge, NULL));
  NEAR(out[0], 4);
  NEAR(lse, log(4));
  merge.num_parts = 17;
  REFUSED(flashjit_merge(engine, &merge, NULL), "there are 17 parts");
  merge.num_parts = 2;
  merge.parts = NULL;
  REFUSED(flashjit_merge(engine, &merge, NULL), "parts is null");
}

static void* fail_in_another_thread(void* unused) {
  CHECK(strcmp(flashjit_last_error(), "") == 0);
  REFUSED(flashjit_engine_create(NULL, NULL), "engine is null");
  return unused;
}

static void check_variants_and_messages(void) {
  flashjit_variant* variant = NULL;
  const char* json = "";
  SUCCEEDS(flashjit_variant_from_json(kVariant, &variant));
  SUCCEEDS(flashjit_variant_to_json(variant, &json));
  CHECK(strstr(json, "table[kv]") != NULL);
  flashjit_variant_destroy(variant);

  REFUSED(flashjit_variant_from_json("{\"maks\": \"causal\"}", &variant), "maks");
  CHECK(variant == NULL);
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, fail_in_another_thread, NULL) == 0 &&
        pthread_join(thread, NULL) == 0);
  CHECK(strstr(flashjit_last_error(), "maks") != NULL);
}

static flashjit_plan* make_plan(const flashjit_engine* engine) {
  flashjit_variant* variant = NULL;
  flashjit_plan* plan = NULL;
  const flashjit_setting gradient = {"table", kLength};
  flashjit_plan_options options = {.struct_size = sizeof options,
                                   .seq_q = kLength,
                                   .passes = FLASHJIT_PASS_FORWARD | FLASHJIT_PASS_BACKWARD,
                                   .backward_form = 3,
                                   .input_gradients = &gradient,
                                   .num_input_gradients = 1};
  SUCCEEDS(flashjit_variant_from_json(kVariant, &variant));
  REFUSED(flashjit_plan_create(engine, variant, &options, &plan), "backward_form is 3");
  options.backward_form = FLASHJIT_BACKWARD_AUTO;
  SUCCEEDS(flashjit_plan_create(engine, variant, &options, &plan));
  flashjit_variant_destroy(variant);

  flashjit_engine_info info = {.struct_size = sizeof info};
  SUCCEEDS(flashjit_engine_get_info(engine, &info));
  CHECK(info.device == FLASHJIT_DEVICE_CPU && strlen(info.device_name) > 0);
  CHECK(info.compiled + info.from_disk > 0);
  return plan;
}

int main(void) {
  check_variants_and_messages();

  flashjit_engine* engine = NULL;
  const flashjit_engine_options options = {.struct_size = sizeof options,
                                           .device = FLASHJIT_DEVICE_CPU};
  if (flashjit_engine_create(&options, &engine) == FLASHJIT_PLATFORM_ERROR) {
    printf("no CPU back end: %s\n", flashjit_last_error());
    return failures == 0 ? kSkipped : 1;
  }
  flashjit_plan* plan = make_plan(engine);
  check_plan_from_json(engine);
  check_lists(engine);
  check_prepared_mask(engine);
  check_append_and_merge(engine);
  flashjit_plan* decoding_plan = make_decoding_plan(engine);
  flashjit_engine_destroy(engine);
  if (plan != NULL) check_calls(plan);
  if (decoding_plan != NULL) check_decoding(decoding_plan);
  flashjit_plan_destroy(plan);
  flashjit_plan_destroy(decoding_plan);

  printf("%d failures\n", failures);
  return failures == 0 ? 0 : 1;
}
