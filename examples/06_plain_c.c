/* The C interface, on the CPU so that plain arrays will do; on a GPU the tensors are its memory.
 * Every query is zero and token t has the value t, so under a causal mask row t is t / 2. */
#include <flashjit/flashjit.h>

#include <stdio.h>
#include <stdlib.h>

enum { kTokens = 8, kDim = 16 };

static void must(flashjit_status status) {
  if (status == FLASHJIT_OK) return;
  fprintf(stderr, "%s\n", flashjit_last_error());
  exit(1);
}

static void show(int32_t level, const char* message, void* stream) {
  fprintf(stream, "log %d: %s\n", (int)level, message);
}

/* [batch, seq, head, dim] */
static flashjit_tensor rows(void* data) {
  return (flashjit_tensor){data, FLASHJIT_FP32, 4, {1, kTokens, 1, kDim}, {0, kDim, 0, 1}};
}

int main(void) {
  static float zeros[kTokens][kDim], v[kTokens][kDim], out[kTokens][kDim];
  for (int t = 0; t < kTokens; ++t) v[t][0] = (float)t;

  const flashjit_engine_options cpu = {.struct_size = sizeof cpu, .device = FLASHJIT_DEVICE_CPU};
  const flashjit_plan_options shape = {
      .struct_size = sizeof shape, .batch = 1, .heads = 1, .seq_q = kTokens};
  flashjit_engine* engine = NULL;
  flashjit_variant* variant = NULL;
  flashjit_plan* plan = NULL;
  size_t bytes = 0;
  must(flashjit_set_log(FLASHJIT_LOG_INFO, show, stdout));
  must(flashjit_engine_create(&cpu, &engine));
  must(flashjit_variant_from_json("{\"dtype\": \"fp32\", \"head_dim\": 16, \"mask\": \"causal\"}",
                                  &variant));
  must(flashjit_plan_create(engine, variant, &shape, &plan));
  must(flashjit_plan_workspace_bytes(plan, &bytes));
  void* workspace = aligned_alloc(256, (bytes / 256 + 1) * 256);

  const flashjit_forward_arguments call = {.struct_size = sizeof call,
                                           .q = rows(zeros),
                                           .k = rows(zeros),
                                           .v = rows(v),
                                           .out = rows(out)};
  must(flashjit_forward(plan, &call, workspace, bytes, NULL));
  const float last = out[kTokens - 1][0];
  printf("the last row is %g\n", last);

  free(workspace);
  flashjit_plan_destroy(plan);
  flashjit_variant_destroy(variant);
  flashjit_engine_destroy(engine);
  return last > 3.499F && last < 3.501F ? 0 : 1;
}
