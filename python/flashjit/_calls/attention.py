"""The attention function."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from flashjit._calls import values
from flashjit._calls.block_lists import BlockSize, spelled
from flashjit._calls.checks import Descale, Tensors
from flashjit._calls.head_sizes import FP8_MULTIPLE, NARROW
from flashjit._calls.options import MaskMod, ScoreMod, Window, overrides, window_sides
from flashjit._calls.out import filled
from flashjit._calls.passes import ATTENTION
from flashjit._calls.prepared import Results
from flashjit._calls.prepared_mask import PreparedMask
from flashjit._calls.results import with_row_numbers
from flashjit._pytorch import routes


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    layout: str = "bshd",
    value_head_dim: int | None = None,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    score_mod: ScoreMod | None = None,
    mask_mod: MaskMod | None = None,
    indices: Tensor | None = None,
    block_size: BlockSize | None = None,
    prepared_mask: PreparedMask | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    q_descale: Descale = None,
    k_descale: Descale = None,
    v_descale: Descale = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_score: bool = False,
    out: Tensor | None = None,
    softmax: str = "exp2",
    backward_form: str = "automatic",
    config: Mapping[str, int] | None = None,
    kernels: str = "automatic",
    allow_tf32: bool = False,
) -> Any:
    """Differentiable attention on CUDA or CPU tensors.

    Returns `out`, or a tuple of `out` and those of `lse` and `max_score` that are asked for.
    A score is scaled and then passes through softcap, ALiBi, the bias and `score_mod`. A key is
    seen if `causal`, `window`, `mask_mod` and `indices` all allow it. A row that sees none gives 0.

    Args:
        q, k, v: bfloat16, float16 or float32. k and v may have fewer heads than q,
            and v another head size. Or, without gradients, fp8; v may then stay in 16 bits.
        layout: the order of their axes: "bshd", "bhsd", or "thd" for packed sequences.
        value_head_dim: without v, the values are this many leading elements of the keys, as in MLA.
        causal: the last query sees the last key and all before it.
        window: (left, right) keys seen beside the one that `causal` aligns with; -1 is no limit.
        scale: 1 / sqrt(head size) by default.
        softcap: c in c * tanh(score / c).
        alibi_slopes: [heads] or [batch, heads].
        bias: broadcasts to [batch, heads, seq_q, seq_k].
        sinks: [heads] logits that join the softmax and have no value.
        dropout: the share of weights to drop, drawn from PyTorch's generator.
        score_mod: (score, b, h, q, kv) -> score, as for FlexAttention.
        mask_mod: (b, h, q, kv) -> whether the key is seen, as for FlexAttention.
        indices: [batch, groups of heads, blocks of queries, count], without the batch if packed:
            the blocks of keys that each block of queries sees. Negative entries are padding.
        block_size: (queries, keys) in such a block, or one number for both; multiples of 64.
            Or (1, n), with n a power of two up to 128, for a list for each query.
        prepared_mask: from `prepare_mask` with the same mask; it saves the work on that mask.
        cu_seqlens_q, cu_seqlens_k: [sequences + 1] boundaries of packed sequences.
        q_descale, k_descale, v_descale: what fp8 tensors are multiplied by: a number, or float32
            that broadcasts to [batch, kv_heads].
        deterministic: gradients are bit-identical from run to run.
        return_lse: also give the log-sum-exp: float32 [batch, heads, seq_q], or [heads, tokens].
        return_max_score: also give each row's greatest score, shaped as lse, without a gradient.
        out: takes the output, and is returned. There are no gradients then.
        softmax: "exp2", or "exp", which never folds the scale into the exponent and is slower.
        backward_form: "automatic", "fused" or "split".
        config: overrides of the kernel configuration, by the names that `flashjit explain` prints.
        kernels: "automatic", or "portable" for those of sm_80 and later, on Hopper too.
        allow_tf32: float32 operands may be rounded to tf32, for speed.
    """
    left, right = (-1, -1) if window is None else window_sides(window)
    names, settings = ((), ()) if config is None else overrides(config)
    block_q = block_kv = 0
    counts = full_indices = full_counts = None
    if indices is not None or block_size is not None:
        block_q, block_kv, indices, counts, full_indices, full_counts = spelled(indices, block_size)
    v, values_in_keys = values.spelled(k, v, value_head_dim, block_q == 1)
    # fmt: off
    options = (  # as in AttentionOptions
        layout, causal, left, right, scale, softcap, softmax, names, settings, kernels, allow_tf32,
        return_max_score, dropout, deterministic, backward_form, block_q, block_kv, values_in_keys,
    )
    tensors: Tensors = (  # as in attention_checks.MEMBERS
        q, k, v, cu_seqlens_q, cu_seqlens_k, q_descale, k_descale, v_descale,
        indices, counts, full_indices, full_counts, sinks, alibi_slopes, bias,
    )
    # fmt: on
    given = routes.call(
        ATTENTION, options, tensors, score_mod, mask_mod, return_lse, out, prepared_mask
    )
    return results(given, tensors[2].shape[-1], return_lse, out)


def results(
    given: Results, value_head_dim: int, return_lse: bool, out: Tensor | None = None
) -> Any:
    result = given[0]
    may_be_padded = value_head_dim % FP8_MULTIPLE != 0 or value_head_dim > NARROW
    if may_be_padded and value_head_dim != result.shape[-1]:
        result = result[..., :value_head_dim].contiguous()
    if out is not None:
        result = filled(out, result)
    return with_row_numbers(result, given, return_lse) if return_lse or len(given) > 3 else result


def precompile(q: Tensor, k: Tensor, v: Tensor | None = None, **options: Any) -> None:
    """Compiles and loads all that `attention` would need for these arguments, without running it.

    That includes the backward pass if a gradient is required. Threads compile side by side.
    """
    arguments = {"q": q, "k": k, "v": v, **options}
    ATTENTION.prepared(routes.from_keywords(ATTENTION, attention, arguments))
