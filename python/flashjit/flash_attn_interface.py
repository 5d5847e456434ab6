"""The functions of FlashAttention-3's `flash_attn_interface`, with their signatures and meaning.

Tensors are [batch, seq, head, dim], or [token, head, dim] where `cu_seqlens` describe them.
`causal`, `window_size` and `attention_chunk` line the last query up with the last key.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._drop_ins import flash3
from flashjit._drop_ins.compatible import both, warn_of_hint
from flashjit._drop_ins.flash_common import decode_any_cache, infinite_if_empty, window_of
from flashjit._errors import InvalidArgument

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]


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

    window, mask_mod = window_of(window_size), None
    if attention_chunk or seqused_q is not None or seqused_k is not None:
        queries = flash3.lengths(q, cu_seqlens_q, seqused_q, "seqused_q")
        keys = flash3.lengths(k, cu_seqlens_k, seqused_k, "seqused_k")
        mask_mod = flash3.same_chunk(attention_chunk, keys - queries) if attention_chunk else None
        if seqused_q is not None or seqused_k is not None:
            mask_mod = both(mask_mod, flash3.used_part(queries, keys, causal, window))
            causal, window = False, None
    options: dict[str, Any] = {
        "cu_seqlens_q": cu_seqlens_q,
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "scale": softmax_scale,
        "causal": causal,
        "window": window,
        "softcap": softcap or None,
        "mask_mod": mask_mod,
        "return_lse": return_attn_probs,
    }
    if qv is None and v.shape[-1] <= flash3.MAX_HEAD_DIM:
        result = attention(
            q, k, v, cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, **options
        )
    else:
        result = flash3.latent_attention(
            q, qv, k, v, cu_seqlens_k, max_seqlen_k, deterministic, options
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
    if scheduler_metadata is not None:
        warn_of_hint("scheduler_metadata")
    dense_q = q.shape[:2] if cu_seqlens_q is None and cu_seqlens_k_new is not None else None
    if dense_q is not None:
        cu_seqlens_q, q, qv = flash3.packed(q, qv)
    elif cu_seqlens_q is not None and cu_seqlens_k_new is None and k is not None:
        cu_seqlens_k_new, k, v = flash3.packed(k, v)

    window, mask_mod = window_of(window_size), None
    advance = causal or window is not None or attention_chunk > 0
    latent = qv is not None or v_cache.shape[-1] > flash3.MAX_HEAD_DIM
    if rotary_seqlens is not None or (latent and rotary_cos is not None):
        starts = cache_seqlens if rotary_seqlens is None else rotary_seqlens
        if rotary_cos is None or rotary_sin is None or k is None or starts is None:
            raise InvalidArgument("rotation needs rotary_cos, rotary_sin, k, v and cache_seqlens")
        tables = rotary_cos, rotary_sin, rotary_interleaved
        q = flash3.rotated(q, cu_seqlens_q, starts, advance, *tables)
        k = flash3.rotated(k, cu_seqlens_k_new, starts, True, *tables)
        rotary_cos = rotary_sin = None

    if attention_chunk:
        capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[-1])
        keys: Any = capacity if cache_seqlens is None else cache_seqlens
        if k is not None:
            keys = keys + flash3.lengths(k, cu_seqlens_k_new)
        padding: Any = 0 if cache_leftpad is None else cache_leftpad
        shift = keys - padding - flash3.lengths(q, cu_seqlens_q)
        mask_mod = flash3.same_chunk(attention_chunk, shift, 0 if page_table is None else padding)
    if page_table is not None and cache_batch_idx is not None:
        page_table, cache_batch_idx = torch.index_select(page_table, 0, cache_batch_idx), None
    kernels = "automatic"
    if page_table is not None and cache_leftpad is not None:
        # Hopper's kernel reads whole pages, and the padding may hold NaN.
        kernels = "portable" if k_cache.is_cuda else kernels
        mask_mod, cache_leftpad = both(mask_mod, flash3.keys_from(cache_leftpad)), None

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
        "q_descale": q_descale,
        "k_descale": k_descale,
        "v_descale": v_descale,
        "scale": softmax_scale,
        "causal": causal,
        "window": window,
        "softcap": softcap or None,
        "mask_mod": mask_mod,
        "num_splits": num_splits,
        "kernels": kernels,
        "return_lse": return_softmax_lse,
    }
    if latent:
        result = flash3.latent_decode(q, qv, k_cache, v_cache, options)
    else:
        result = decode_any_cache(q, k_cache, v_cache, options)
    if dense_q is not None:
        result = flash3.unpacked(result, dense_q)
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _check_hints(pack_gqa: bool | None, sm_margin: int) -> None:
    if pack_gqa is not None:
        warn_of_hint("pack_gqa")
    if sm_margin:
        warn_of_hint("sm_margin")
