"""FlashAttention-3's own options, in terms of those that `attention` and `decode` have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.decode import decode
from flashjit._calls.head_sizes import NARROW, need_no_padding
from flashjit._drop_ins.compatible import MaskMod, both, is_readable
from flashjit._drop_ins.flash_common import pages_of_one_row
from flashjit._errors import InvalidArgument
from flashjit._native.library import FP8_TYPES
from flashjit._pytorch.lazy import is_plain

PerSequence = Any  # a tensor with an entry for each sequence, or one number for all


def packed(rows: Tensor, companion: Tensor | None) -> tuple[Tensor, Tensor, Any]:
    """The boundaries and packed forms of dense tensors, for a call whose other side is packed."""
    if rows.ndim != 4:
        raise InvalidArgument(
            f"a tensor of shape {list(rows.shape)} has no cu_seqlens; expected them, or the shape "
            "[batch, seq, head, dim]"
        )
    edges = torch.arange(rows.shape[0] + 1, dtype=torch.int32, device=rows.device) * rows.shape[1]
    return edges, rows.flatten(0, 1), None if companion is None else companion.flatten(0, 1)


def unpacked(result: Any, rows: Sequence[int]) -> Any:
    """`out` or `(out, lse)` for queries that `packed` took from [batch, seq] = `rows`."""
    if isinstance(result, Tensor):
        return result.unflatten(0, rows)
    return result[0].unflatten(0, rows), result[1].unflatten(1, rows).transpose(0, 1).contiguous()


def lengths(
    rows: Tensor, cu_seqlens: Tensor | None, used: Tensor | None = None, name: str = ""
) -> PerSequence:
    if used is None:
        return rows.shape[1] if cu_seqlens is None else cu_seqlens.diff()
    batch = rows.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    if used.shape != (batch,) or used.is_floating_point():
        raise InvalidArgument(
            f"{name} is {used.dtype} of shape {list(used.shape)}; expected int32 of shape [{batch}]"
        )
    return used


def _of(values: PerSequence, b: Any) -> Any:
    return values[b] if isinstance(values, Tensor) and values.ndim else values


def same_chunk(size: int, shift: PerSequence) -> MaskMod:
    """Query q stands at q + shift among the keys."""
    return lambda b, h, q, kv: (q + _of(shift, b)) // size == kv // size


def used_part(
    queries: PerSequence, keys: PerSequence, causal: bool, window: tuple[int, int] | None
) -> MaskMod:
    """Hides all past the used lengths, with which `causal` and `window` then align."""
    left, right = (-1, -1) if window is None else window
    if causal:
        right = 0

    def sees(b: Any, h: Any, q: Any, kv: Any) -> Any:
        position = q + _of(keys, b) - _of(queries, b)
        seen = (q < _of(queries, b)) & (kv < _of(keys, b))
        if left >= 0:
            seen = seen & (kv >= position - left)
        return seen & (kv <= position + right) if right >= 0 else seen

    return sees


def masks(
    q: Tensor,
    k: Tensor,
    cu_seqlens: tuple[Tensor | None, Tensor | None],
    seqused: tuple[Tensor | None, Tensor | None],
    causal: bool,
    window: tuple[int, int] | None,
    chunk: int = 0,
) -> dict[str, Any]:
    """The options that say which keys a query sees. The pairs are of q and of k."""
    mask_mod, partly_used = None, seqused[0] is not None or seqused[1] is not None
    if chunk > 0 or partly_used:
        queries = lengths(q, cu_seqlens[0], seqused[0], "seqused_q")
        keys = lengths(k, cu_seqlens[1], seqused[1], "seqused_k")
        mask_mod = same_chunk(chunk, keys - queries) if chunk > 0 else None
        if partly_used:
            mask_mod = both(mask_mod, used_part(queries, keys, causal, window))
            causal, window = False, None
    return {"causal": causal, "window": window, "mask_mod": mask_mod}


def descales(tensors: Sequence[Tensor], factors: Sequence[Tensor | None]) -> dict[str, Any]:
    """Of q, k and v. The original reads them only with fp8."""
    q, k, v = tensors
    return {
        "q_descale": factors[0] if q.dtype in FP8_TYPES else None,
        "k_descale": factors[1] if k.dtype in FP8_TYPES else None,
        "v_descale": factors[2] if v.dtype in FP8_TYPES else None,
    }


# q.k + qv.v is the product of [qv, q] with [v, k], whose front is the value.


def _latent_query(q: Tensor, qv: Tensor, v: Tensor) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    if qv.shape != shape or qv.dtype != q.dtype or q.element_size() == 1:
        raise InvalidArgument(
            f"qv is {qv.dtype} of shape {list(qv.shape)}; expected q's type, which may not be fp8, "
            f"and the shape {list(shape)}"
        )
    return torch.cat([qv, q], dim=-1)


def latent_attention(
    q: Tensor,
    qv: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_k: int | None,
    deterministic: bool,
    options: dict[str, Any],
) -> Any:
    q, keys = _latent_query(q, qv, v), torch.cat([v, k], dim=-1)
    if keys.shape[-1] <= NARROW:
        return attention(
            q, keys, v, cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, **options
        )
    options["value_head_dim"] = v.shape[-1]
    trains = torch.is_grad_enabled() and (q.requires_grad or keys.requires_grad)
    if trains or not need_no_padding(keys.shape[-1], v.shape[-1]):
        return attention(q, keys, cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, **options)
    if cu_seqlens_k is not None:  # packed keys are a cache with pages of one row
        longest = keys.shape[0] if max_seqlen_k is None else max_seqlen_k
        options["page_table"] = pages_of_one_row(cu_seqlens_k[:-1], longest)
        options["lengths"], keys = cu_seqlens_k.diff(), keys.unsqueeze(1)
    return decode(q, keys, **options)


def _joined_view(v: Tensor, k: Tensor) -> Tensor | None:
    """[v, k] without a copy, if they are the two parts of one cache, as servers keep it."""
    if (
        torch.compiler.is_compiling()
        or not (is_plain(v) and is_plain(k))
        or (v.dtype, v.stride(), v.shape[:-1]) != (k.dtype, k.stride(), k.shape[:-1])
        or v.untyped_storage().data_ptr() != k.untyped_storage().data_ptr()
        or v.storage_offset() + v.shape[-1] != k.storage_offset()
        or not is_readable(v)
    ):
        return None
    return v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())


def latent_decode(q: Tensor, qv: Tensor, k_cache: Tensor, v_cache: Tensor, **options: Any) -> Any:
    q, dim = _latent_query(q, qv, v_cache), v_cache.shape[-1]
    k_new, v_new = options.pop("k_new"), options.pop("v_new")
    if (k_new is None) != (v_new is None):
        raise InvalidArgument("give both k and v to append, or neither")
    new = None if k_new is None else torch.cat([v_new, k_new], dim=-1)
    view = _joined_view(v_cache, k_cache)
    cache = torch.cat([v_cache, k_cache], dim=-1) if view is None else view
    result = decode(q, cache, k_new=new, value_head_dim=dim, **options)
    if new is not None and view is None:
        v_cache.copy_(cache[..., :dim])
        k_cache.copy_(cache[..., dim:])
    return result
