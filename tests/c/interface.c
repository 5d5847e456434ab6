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
  flashjit_engine_destroy(engine);
  if (plan != NULL) check_calls(plan);
  flashjit_plan_destroy(plan);

  printf("%d failures\n", failures);
  return failures == 0 ? 0 : 1;
}
