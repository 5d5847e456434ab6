"""The functions of FlashAttention-2's `flash_attn`, with their signatures and meaning.

Tensors are [batch, seq, head, dim], or [token, head, dim] for `varlen`. `causal` and `window_size`
line the last query up with the last key. The `max_seqlen` bounds are not needed: the kernels read
each length on the device.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._drop_ins.flash_common import decode_any_cache, infinite_if_empty, window_of
from flashjit._errors import InvalidArgument

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Returns `out`, or with `return_attn_probs` `(out, lse, an empty tensor)`."""
    # fmt: off
    return _attend(
        q, k, v, None, None, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )
    # fmt: on


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv of shape [batch, seq, 2, head, dim]."""
    k, v = _unpacked(kv, "kv", 5)
    # fmt: off
    return _attend(
        q, k, v, None, None, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )
    # fmt: on


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv of shape [batch, seq, 3, head, dim]."""
    q, k, v = _unpacked(qkv, "qkv", 5)
    # fmt: off
    return _attend(
        q, k, v, None, None, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )
    # fmt: on


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Packed sequences. With `block_table`, k and v are paged, and there are no gradients."""
    # fmt: off
    return _attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, block_table,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )
    # fmt: on


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv of shape [token, 2, head, dim]."""
    k, v = _unpacked(kv, "kv", 4)
    # fmt: off
    return _attend(
        q, k, v, cu_seqlens_q, cu_seqlens_k, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )
    # fmt: on


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv of shape [token, 3, head, dim]."""
    q, k, v = _unpacked(qkv, "qkv", 4)
    # fmt: off
    return _attend(
        q, k, v, cu_seqlens, cu_seqlens, None,
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )
    # fmt: on


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v into the caches at `cache_seqlens`, which is not updated, and attends."""
    window = window_of(window_size)
    options = {
        "lengths": cache_seqlens,
        "slots": cache_batch_idx,
        "left_padding": cache_leftpad,
        "page_table": block_table,
        "k_new": k,
        "v_new": v,
        "rotary_cos": rotary_cos,
        "rotary_sin": rotary_sin,
        "rotary_interleaved": rotary_interleaved,
        "rotary_advance_queries": causal or window is not None,
        "scale": softmax_scale,
        "causal": causal,
        "window": window,
        "softcap": softcap or None,
        "alibi_slopes": alibi_slopes,
        "num_splits": num_splits,
        "return_lse": return_softmax_lse,
    }
    result = decode_any_cache(q, k_cache, v_cache, options)
    return (result[0], infinite_if_empty(result[1])) if return_softmax_lse else result


def _unpacked(packed: Tensor, name: str, rank: int) -> tuple[Tensor, ...]:
    if packed.ndim != rank or packed.shape[-3] != len(name):
        rows = "batch, seq" if rank == 5 else "token"
        raise InvalidArgument(
            f"{name} has the shape {list(packed.shape)}; expected [{rows}, {len(name)}, head, dim]"
        )
    return packed.unbind(-3)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Any,
    block_table: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    return_attn_probs: bool,
) -> Any:
    if dropout_p and return_attn_probs:
        raise InvalidArgument(
            "return_attn_probs with dropout_p > 0 asks for S_dmask, which is never stored; "
            "flashjit.attention(..., dropout=p, return_lse=True) gives the log-sum-exp"
        )
    if dropout_p and block_table is not None:
        raise InvalidArgument("block_table is for inference; expected dropout_p=0 with it")
    options: dict[str, Any] = {
        "cu_seqlens_q": cu_seqlens_q,
        "scale": scale,
        "causal": causal,
        "window": window_of(window_size),
        "softcap": softcap or None,
        "alibi_slopes": alibi_slopes,
        "return_lse": return_attn_probs,
    }
    if block_table is None:
        result = attention(
            q,
            k,
            v,
            cu_seqlens_k=cu_seqlens_k,
            dropout=dropout_p,
            deterministic=deterministic,
            **options,
        )
    else:
        options["page_table"], options["lengths"] = block_table, cu_seqlens_k.diff()
        result = decode_any_cache(q, k, v, options)
    if not return_attn_probs:
        return result
    out, lse = result
    return out, infinite_if_empty(lse), out.new_empty(0)
