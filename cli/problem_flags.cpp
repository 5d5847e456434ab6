#include "problem_flags.hpp"

namespace flashjit::cli {

void ProblemFlags::declare(Flags& flags) {
  flags.group("Variant");
  flags.add("--variant", "FILE.json", variant, "A variant, which the flags below change");
  flags.add("--dtype", "bf16|fp16|fp32|e4m3|e5m2", dtype, "Default: q's, else bf16");
  flags.add("--key-dtype", "TYPE", key_dtype, "Default: k's, else as --dtype");
  flags.add("--value-dtype", "TYPE", value_dtype, "Default: v's, else as --key-dtype");
  flags.add("--head-dim", head_dim, "A multiple of 8 up to 576; default: q's, else 128");
  flags.add("--value-head-dim", value_head_dim, "Default: v's, else the head size");
  flags.add("--values-in-keys", values_in_keys, "V is the front of K, as in MLA");
  flags.add("--layout", "bshd|bhsd|thd", layout, "Default: bshd; thd for packed sequences");
  flags.add("--causal", causal, "Also hide later keys, aligned at the bottom right");
  flags.add("--mask", "EXPR", mask, "True where a query sees a key: 'window(1023, 0)'");
  flags.add("--score", "EXPR", score, "Replaces the scaled product: '30 * tanh(score / 30)'");
  flags.add("--scale", scale, "Default: 1 / sqrt(head size)");
  flags.add("--softmax", "exp2|exp", softmax, "How exponentials are taken; default: exp2");
  flags.add("--sinks", sinks, "Give each query head a sink logit");
  flags.add("--max-score", max_score, "Also give each row's greatest score");
  flags.add("--dropout", dropout, "The share of weights to drop");
  flags.add("--block-size", "Q[,KV]", block_size,
            "Attend only to listed blocks of this size; 1,N: for each query");

  flags.group("Shape, where no file gives it");
  flags.add("--batch", batch, "Default: 1");
  flags.add("--heads", heads, "Query heads; default: 8");
  flags.add("--kv-heads", kv_heads, "Default: as --heads");
  flags.add("--seq-q", seq_q, "Queries in each sequence; default: 1024, in decoding 1");
  flags.add("--seq-k", seq_k, "Keys in each sequence; default: as --seq-q, or 1024");
  flags.add("--lengths", "N,N,...", lengths, "Packed sequences of these lengths");

  flags.group("Data");
  flags.add("--input", "FILE.safetensors", input, "q, k, v and the expressions' inputs, by name");
  flags.add("--fill", "NAME=RULE", fills, "An input as normal:8x64, values:1,2,3 or runs:300,200");
  flags.add("--scalar", "NAME=X", scalars, "The value of a run-time scalar");
  flags.add("--listed", listed, "Blocks in each random list; default: an eighth of all");
  flags.add("--seed", seed, "Of random data and dropout; default: 0");

  flags.group("Decoding");
  flags.add("--page-size", page_size, "Rows in a page of the cache; default: contiguous");
  flags.add("--cache-lengths", "N,N,...", cache_lengths,
            "Each request's keys, in place of --seq-k");
  flags.add("--append", append, "The call appends a key and a value for each query");
  flags.add("--rotary", "interleaved|halves", rotary, "Rotate the queries and the new keys");
  flags.add("--hold-queries", hold_queries, "Rotate all of a request's queries as its first");
  flags.add("--splits", splits, "Blocks that share a request's keys; default: automatic");
  flags.add("--batch-invariant", batch_invariant, "A request's bits do not depend on the others");

  flags.group("Kernels");
  flags.add("--grad", "NAME", gradients, "Also take the gradient of this input");
  flags.add("--deterministic", deterministic, "Gradients keep their bits from run to run");
  flags.add("--backward-form", "auto|fused|split", backward_form, "Default: auto");
  flags.add("--kernels", "auto|portable", kernels,
            "portable: those for sm_80 and later, on Hopper too");
  flags.add("--allow-tf32", allow_tf32, "fp32 operands may be rounded to tf32");
  flags.add("--config", "NAME=N", config, "Override a choice that `explain` prints");
}

void DeviceFlags::declare(Flags& flags) {
  flags.add("--device", "auto|cuda|cpu", device, "Default: the GPU if there is one");
  flags.add("--threads", threads, "CPU threads; default: one for each core");
}

EngineOptions DeviceFlags::options() const {
  const auto kind = parse_choice("--device", device.value_or("auto"), {"auto", "cuda", "cpu"});
  return {.device = static_cast<DeviceKind>(kind),
          .cpu_threads = threads ? within("--threads", *threads, 1, 4096) : 0};
}

}  // namespace flashjit::cli
