"""FlashAttention-3's own options, in terms of those that `attention` and `decode` have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.decode import decode
from flashjit._drop_ins.compatible import MaskMod, is_readable
from flashjit._drop_ins.flash_common import finer_table, smaller_pages
from flashjit._errors import InvalidArgument
from flashjit._native.faults import unless
from flashjit._pytorch.lazy import is_plain

MAX_HEAD_DIM = 256  # beyond it, values have to be the front of the keys
_OUTSIDE_TABLES = "a rotary position lies outside rotary_cos and rotary_sin"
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
    return values[b] if isinstance(values, Tensor) else values


def same_chunk(size: int, shift: PerSequence, first_key: PerSequence = 0) -> MaskMod:
    """Query q stands at q + shift among the keys, which count from `first_key`."""
    if size < 0:
        raise InvalidArgument(f"attention_chunk is {size}; expected a size, or 0 for none")
    return lambda b, h, q, kv: (q + _of(shift, b)) // size == (kv - _of(first_key, b)) // size


def keys_from(first: Tensor) -> MaskMod:
    return lambda b, h, q, kv: kv >= first[b]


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


def rotated(
    x: Tensor,
    cu_seqlens: Tensor | None,
    starts: PerSequence,
    advance: bool,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> Tensor:
    """The rotary embedding, for the cases that `decode` leaves to its caller."""
    rows = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        sequence, used = torch.arange(x.shape[0], device=x.device)[:, None], rows >= 0
    else:
        used = (rows >= cu_seqlens[0]) & (rows < cu_seqlens[-1])
        sequence = torch.bucketize(rows, cu_seqlens[1:-1], right=True)
        rows = rows - cu_seqlens[sequence]
    wanted = _of(starts, sequence) + rows * int(advance)
    positions = wanted.clamp(0, cos.shape[0] - 1)
    positions = unless(used & (positions != wanted), _OUTSIDE_TABLES, positions)
    cos, sin = cos[positions].unsqueeze(-2).float(), sin[positions].unsqueeze(-2).float()
    half, axis = cos.shape[-1], -1 if interleaved else -2
    pairs = x[..., : 2 * half].float().unflatten(-1, (half, 2) if interleaved else (2, half))
    a, b = pairs.unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], dim=-1)


# q.k + qv.v is the product of [qv, q] with [v, k], whose front is the value.


def _latent_query(q: Tensor, qv: Tensor | None, v: Tensor, options: dict[str, Any]) -> Tensor:
    shape = (*q.shape[:-1], v.shape[-1])
    if qv is None:
        qv = q.new_zeros(shape)
        if options["scale"] is None:
            options["scale"] = q.shape[-1] ** -0.5
    elif qv.shape != shape or qv.dtype != q.dtype or q.element_size() == 1:
        raise InvalidArgument(
            f"qv is {qv.dtype} of shape {list(qv.shape)}; expected q's type, which may not be fp8, "
            f"and the shape {list(shape)}"
        )
    return torch.cat([qv, q], dim=-1)


def latent_attention(
    q: Tensor,
    qv: Tensor | None,
    k: Tensor,
    v: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_k: int | None,
    deterministic: bool,
    options: dict[str, Any],
) -> Any:
    q, keys = _latent_query(q, qv, v, options), torch.cat([v, k], dim=-1)
    if keys.shape[-1] <= MAX_HEAD_DIM:
        return attention(
            q, keys, v, cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, **options
        )
    if cu_seqlens_k is not None:  # packed keys are a cache with pages of one row
        longest = keys.shape[0] if max_seqlen_k is None else max_seqlen_k
        rows = torch.arange(longest, dtype=cu_seqlens_k.dtype, device=q.device)
        options["page_table"] = cu_seqlens_k[:-1, None] + rows
        options["lengths"], keys = cu_seqlens_k.diff(), keys.unsqueeze(1)
    return decode(q, keys, value_head_dim=v.shape[-1], **options)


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


def latent_decode(
    q: Tensor, qv: Tensor | None, k_cache: Tensor, v_cache: Tensor, options: dict[str, Any]
) -> Any:
    q, dim, rows = _latent_query(q, qv, v_cache, options), v_cache.shape[-1], v_cache.shape[1]
    k_new, v_new = options.pop("k_new"), options.pop("v_new")
    if (k_new is None) != (v_new is None):
        raise InvalidArgument("give both k and v to append, or neither")
    new = None if k_new is None else torch.cat([v_new, k_new], dim=-1)
    odd_pages = options["page_table"] is not None and rows & (rows - 1) != 0
    view = _joined_view(v_cache, k_cache)
    if view is not None and odd_pages and view.stride(0) != rows * view.stride(1):
        view = None
    cache = used = torch.cat([v_cache, k_cache], dim=-1) if view is None else view
    if odd_pages:
        used, options["page_table"] = smaller_pages(cache), finer_table(options["page_table"], rows)
    result = decode(q, used, k_new=new, value_head_dim=dim, **options)
    if new is not None and view is None:
        v_cache.copy_(cache[..., :dim])
        k_cache.copy_(cache[..., dim:])
    return result
