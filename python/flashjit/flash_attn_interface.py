"""The functions of FlashAttention-3's `flash_attn_interface`, with their signatures and meaning.

Tensors are [batch, seq, head, dim], or [token, head, dim] where `cu_seqlens` describe them.
`causal`, `window_size` and `attention_chunk` line the last query up with the last key.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.merge import merge
from flashjit._calls.out import filled
from flashjit._drop_ins import flash3, single_passes
from flashjit._drop_ins.compatible import warn_of_hint
from flashjit._drop_ins.flash_common import (
    OVER_A_CACHE,
    cap_of,
    decode_any_cache,
    infinite_if_empty,
    split_qkv,
    splits_of,
    window_of,
)
from flashjit._drop_ins.inference import for_inference
from flashjit._drop_ins.rotation import rotated
from flashjit._errors import InvalidArgument
from flashjit._native.library import FP8_TYPES

__all__ = [
    "flash_attn_combine",
    "flash_attn_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "get_scheduler_metadata",
]


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """qkv is [batch, seq, 3, head, dim], or with `num_heads_q` [batch, seq, all heads, dim]."""
    q, k, v = split_qkv(qkv, num_heads_q)
    # fmt: off
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, 1, None, deterministic, sm_margin, return_attn_probs,
    )
    # fmt: on


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `out`, or with `return_attn_probs` `(out, lse)`."""
    # fmt: off
    return flash_attn_varlen_func(
        q, k, v, None, None, None, None, None, None, softmax_scale, causal, qv, q_descale,
        k_descale, v_descale, window_size, attention_chunk, softcap, num_splits, pack_gqa,
        deterministic, sm_margin, return_attn_probs,
    )
    # fmt: on


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | None,
    max_seqlen_k: int | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Packed sequences, of which `seqused_q` and `seqused_k` may leave the ends unused."""
    _check_hints(pack_gqa, sm_margin)
    if num_splits > 1:
        warn_of_hint("num_splits")
    dense_q = q.shape[:2] if cu_seqlens_q is None and cu_seqlens_k is not None else None
    if dense_q is not None:
        cu_seqlens_q, q, qv = flash3.packed(q, qv)
    elif cu_seqlens_q is not None and cu_seqlens_k is None:
        cu_seqlens_k, k, v = flash3.packed(k, v)

    packing, used = (cu_seqlens_q, cu_seqlens_k), (seqused_q, seqused_k)
    options: dict[str, Any] = {
        **flash3.masks(q, k, packing, used, causal, window_of(window_size), attention_chunk),
        **flash3.descales((q, k, v), (q_descale, k_descale, v_descale)),
        "cu_seqlens_q": cu_seqlens_q,
        "scale": softmax_scale,
        "softcap": cap_of(softcap),
        "return_lse": return_attn_probs,
    }
    if qv is not None:
        result = flash3.latent_attention(
            q, qv, k, v, cu_seqlens_k, max_seqlen_k, deterministic, options
        )
    elif q.dtype in FP8_TYPES:
        options["cu_seqlens_k"] = cu_seqlens_k
        result = for_inference("attention in fp8", attention, (q, k, v), options)
    else:
        result = attention(
            q, k, v, cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, **options
        )
    if dense_q is not None:
        result = flash3.unpacked(result, dense_q)
    if return_attn_probs and k.numel() == 0:
        return result[0], infinite_if_empty(result[1])
    return result


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, which is not updated, and attends.

    With `return_softmax_lse`, returns `out`, `lse` and two empty tensors for the accumulators.
    """
    _check_hints(pack_gqa, sm_margin)
    if scheduler_metadata is not None and scheduler_metadata.numel():
        warn_of_hint("scheduler_metadata")
    if k is None:
        cu_seqlens_k_new = None
    dense_q = q.shape[:2] if cu_seqlens_q is None and cu_seqlens_k_new is not None else None
    if dense_q is not None:
        cu_seqlens_q, q, qv = flash3.packed(q, qv)
    elif cu_seqlens_q is not None and cu_seqlens_k_new is None and k is not None:
        cu_seqlens_k_new, k, v = flash3.packed(k, v)

    window, mask_mod = window_of(window_size), None
    advance = causal or window is not None or attention_chunk > 0
    if rotary_cos is not None and (qv is not None or rotary_seqlens is not None):
        starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
        if rotary_sin is None or k is None or starts is None:
            raise InvalidArgument("rotation needs rotary_cos, rotary_sin, k, v and cache_seqlens")
        tables = rotary_cos, rotary_sin, rotary_interleaved
        q = rotated(q, cu_seqlens_q, starts, advance, *tables)
        k = rotated(k, cu_seqlens_k_new, starts, True, *tables)
        rotary_cos = rotary_sin = None

    if attention_chunk > 0:
        capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[-1])
        keys: Any = capacity if cache_seqlens is None else cache_seqlens
        if k is not None:
            keys = keys + flash3.lengths(k, cu_seqlens_k_new)
        padding: Any = 0 if cache_leftpad is None else cache_leftpad
        shift = keys - padding - flash3.lengths(q, cu_seqlens_q)
        mask_mod = flash3.same_chunk(attention_chunk, shift)
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = torch.index_select(page_table, 0, cache_batch_idx), None

    options: dict[str, Any] = {
        "lengths": cache_seqlens,
        "slots": cache_batch_idx,
        "left_padding": cache_leftpad,
        "page_table": page_table,
        "k_new": k,
        "v_new": v,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "rotary_interleaved": rotary_interleaved,
        "rotary_advance_queries": advance,
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_new": cu_seqlens_k_new,
        **flash3.descales((q, k_cache, v_cache), (q_descale, k_descale, v_descale)),
        "scale": softmax_scale,
        "causal": causal,
        "window": window,
        "softcap": cap_of(softcap),
        "mask_mod": mask_mod,
        "num_splits": splits_of(num_splits),
        "return_lse": return_softmax_lse,
    }
    if qv is not None:
        result = for_inference(
            OVER_A_CACHE, flash3.latent_decode, (q, qv, k_cache, v_cache), options
        )
    else:
        result = decode_any_cache(q, k_cache, v_cache, options)
    if dense_q is not None:
        result = flash3.unpacked(result, dense_q)
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Merges [part, batch, seq, head, dim] and [part, batch, seq, head] over the parts."""
    # An infinite log-sum-exp of either sign marks a part that saw no key.
    lses = lse_partial.masked_fill(lse_partial == math.inf, -math.inf)
    # With the layout "bhsd", lse has the axes of out in whatever order they are.
    result, lse = merge(out_partial, lses, layout="bhsd")
    result = result.to(out_partial.dtype if out_dtype is None else out_dtype)
    return result if out is None else filled(out, result.to(out.dtype)), lse


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty tensor: flashjit's kernels order their work themselves, within each call."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


# The original's private functions, on which others build. Some read their parameters' names.


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    qv: Tensor | None = None,
    out_: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    page_table: Tensor | None = None,
    kv_batch_idx: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    seqlens_rotary: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `out`, `lse`, and two empty tensors for the accumulators."""
    window = window_size_left, window_size_right
    # fmt: off
    if all(x is None for x in (k_new, page_table, kv_batch_idx, leftpad_k, rotary_cos)):
        out, lse = flash_attn_varlen_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q, seqused_k,
            softmax_scale, causal, qv, q_descale, k_descale, v_descale, window, attention_chunk,
            softcap, num_splits, pack_gqa, False, sm_margin, True,
        )
    elif cu_seqlens_k is None and seqused_q is None:
        out, lse, _, _ = flash_attn_with_kvcache(
            q, k, v, k_new, v_new, qv, rotary_cos, rotary_sin, seqused_k, kv_batch_idx, leftpad_k,
            page_table, cu_seqlens_q, cu_seqlens_k_new, max_seqlen_q, seqlens_rotary, q_descale,
            k_descale, v_descale, softmax_scale, causal, window, attention_chunk, softcap,
            rotary_interleaved, scheduler_metadata, num_splits, pack_gqa, sm_margin, True,
        )
    else:
        raise InvalidArgument(
            "cu_seqlens_k and seqused_q cannot be used with k_new, page_table, kv_batch_idx, "
            "leftpad_k or rotary_cos"
        )
    # fmt: on
    if out_ is not None:
        out = filled(out_, out.detach())
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    sequed_q: Tensor | None = None,  # as the original spells them
    sequed_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dq: Tensor | None = None,
    dk: Tensor | None = None,
    dv: Tensor | None = None,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> Tensor:
    """Writes dq, dk and dv. Returns an empty tensor for the original's scratch `softmax_d`."""
    _check_hints(None, sm_margin)
    packing, window = (cu_seqlens_q, cu_seqlens_k), window_of((window_size_left, window_size_right))
    options = {
        **flash3.masks(q, k, packing, (sequed_q, sequed_k), is_causal, window),
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "scale": softmax_scale,
        "softcap": cap_of(softcap),
        "deterministic": deterministic,
    }
    gradients = single_passes.backward((q, k, v), out, softmax_lse, None, dout, None, options)
    single_passes.store(gradients, (dq, dk, dv))
    return softmax_lse.new_empty(0)


def _check_hints(pack_gqa: bool | None, sm_margin: int) -> None:
    if pack_gqa is not None:
        warn_of_hint("pack_gqa")
    if sm_margin:
        warn_of_hint("sm_margin")
