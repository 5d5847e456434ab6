/* For each C block of the manual: the names that it uses, and whether it gave what it must.
 * test_examples.py writes the blocks to the .inc files, and names the one to run. */
#include <string.h>

#include "c.c.inc"

enum { kHeads = 16, kElements = kHeads * 128, kOne = 0x3F80 };

/* With a single key, the output is its value. */
static uint16_t ones[kElements], result[kElements];
static char workspace[1 << 24] __attribute__((aligned(256)));

static flashjit_status forward(void) {
  return attend(make_plan(), ones, ones, ones, result, 1, workspace, sizeof workspace, NULL);
}

static flashjit_status decode(void) {
  const flashjit_plan_options options = {
      .struct_size = sizeof options, .heads = kHeads, .seq_q = 1, .passes = FLASHJIT_PASS_DECODE};
  flashjit_engine* engine = NULL;
  flashjit_variant* variant = NULL;
  flashjit_plan* plan = NULL;
  flashjit_engine_create(NULL, &engine);
  flashjit_variant_from_json("{\"key_dtype\": \"e4m3\"}", &variant);
  flashjit_plan_create(engine, variant, &options, &plan);

  static uint8_t pages[2][kElements];
  int32_t zero = 0;
  float half = 0.5F;
  const flashjit_tensor q = rows(ones, 1), k = q, v = q, out = rows(result, 1);
  flashjit_tensor k_pages = rows(pages[0], 1), v_pages = rows(pages[1], 1);
  k_pages.dtype = v_pages.dtype = FLASHJIT_E4M3;
  const flashjit_tensor lengths = {&zero, FLASHJIT_INT32, 1, {1}, {1}};
  const flashjit_tensor page_table = {&zero, FLASHJIT_INT32, 2, {1, 1}, {1, 1}};
  const flashjit_tensor k_descale = {&half, FLASHJIT_FP32, 2, {1, kHeads}, {0, 0}};
  const flashjit_tensor v_descale = k_descale;
  const size_t bytes = sizeof workspace;
  void* stream = NULL;
#include "c/decoding-and-fp8.c.inc"
  return status;
}

int main(int argc, char** argv) {
  for (int i = 0; i < kElements; ++i) ones[i] = kOne;
  if (argc == 2 && (strcmp(argv[1], "c") == 0 ? forward() : decode()) != FLASHJIT_OK) {
    fprintf(stderr, "%s\n", flashjit_last_error());
  }
  return memcmp(result, ones, sizeof ones) != 0;
}
