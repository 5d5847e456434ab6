"""The functions of FlashAttention-2, with their signatures and meaning.

Tensors are [batch, seq, head, dim], or [token, head, dim] for `varlen`. `causal` and `window_size`
line the last query up with the last key. The `max_seqlen` bounds are not needed: the kernels read
each length on the device.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.passes import draw_dropout_seed
from flashjit._drop_ins import flash2, single_passes
from flashjit._drop_ins.flash_common import (
    cap_of,
    decode_any_cache,
    infinite_if_empty,
    splits_of,
    unstacked,
    window_of,
)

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
    """Returns `out`, or with `return_attn_probs` `(out, lse, S_dmask)`."""
    options = flash2.options_of(
        None, None, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    )
    return _attend(q, k, v, options, deterministic, return_attn_probs)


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
    k, v = unstacked(kv, "kv", 5)
    # fmt: off
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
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
    q, k, v = unstacked(qkv, "qkv", 5)
    # fmt: off
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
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
    options = flash2.options_of(
        cu_seqlens_q,
        cu_seqlens_k,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
    )
    return _attend(
        q,
        k,
        v,
        options,
        deterministic,
        return_attn_probs,
        (max_seqlen_q, max_seqlen_k),
        block_table,
    )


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
    k, v = unstacked(kv, "kv", 4)
    # fmt: off
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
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
    q, k, v = unstacked(qkv, "qkv", 4)
    # fmt: off
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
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
        "softcap": cap_of(softcap),
        "alibi_slopes": alibi_slopes,
        "num_splits": splits_of(num_splits),
        "return_lse": return_softmax_lse,
    }
    result = decode_any_cache(q, k_cache, v_cache, options)
    return (result[0], infinite_if_empty(result[1])) if return_softmax_lse else result


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: flash2.Options,
    deterministic: bool,
    return_attn_probs: bool,
    longest: Sequence[int] | None = None,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is not None:
        result = flash2.over_cache(q, k, v, options, block_table, 0, return_lse=return_attn_probs)
    elif return_attn_probs and options["dropout"]:
        seed = draw_dropout_seed(q.device)
        out, lse = single_passes.seeded(q, k, v, seed, options | {"deterministic": deterministic})
        return out, infinite_if_empty(lse), flash2.signed_weights(q, k, seed, options, longest)
    else:
        result = attention(
            q, k, v, deterministic=deterministic, return_lse=return_attn_probs, **options
        )
    if not return_attn_probs:
        return result
    out, lse = result
    return out, infinite_if_empty(lse), out.new_empty(0)


# The original's private functions, on which others build. Some read their parameters' names.


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns `out`, `lse`, `S_dmask` and `rng_state`, outside autograd."""
    # fmt: off
    return _flash_attn_varlen_forward(
        q, k, v, None, None, q.shape[1], k.shape[1], dropout_p, softmax_scale, causal,
        window_size_left, window_size_right, softcap, alibi_slopes, return_softmax,
    )
    # fmt: on


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    window = window_size_left, window_size_right
    options = flash2.options_of(
        cu_seqlens_q, cu_seqlens_k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes
    )
    out, lse, seed = flash2.forward(
        q, k, v, options, block_table, max_seqlen_k, seqused_k, leftpad_k
    )
    if return_softmax and dropout_p:
        longest = max_seqlen_q, max_seqlen_k
        return out, lse, flash2.signed_weights(q, k, seed, options, longest), seed
    return out, lse, out.new_empty(0), seed


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv. Returns an empty tensor for the original's scratch `softmax_d`."""
    # fmt: off
    return _flash_attn_varlen_backward(
        dout, q, k, v, out, softmax_lse, dq, dk, dv, None, None, 0, 0, dropout_p, softmax_scale,
        causal, window_size_left, window_size_right, softcap, alibi_slopes, deterministic,
        rng_state,
    )
    # fmt: on


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    window = window_size_left, window_size_right
    options = flash2.options_of(
        cu_seqlens_q, cu_seqlens_k, dropout_p, softmax_scale, causal, window, softcap, alibi_slopes
    )
    options["deterministic"] = deterministic
    gradients = single_passes.backward((q, k, v), out, softmax_lse, rng_state, dout, None, options)
    single_passes.store(gradients, (dq, dk, dv))
    return softmax_lse.new_empty(0)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """How many keys share a scale in `S_dmask`."""
    return flash2.BLOCK


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
