"""What both versions of FlashAttention's interface share."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls import head_sizes
from flashjit._calls.decode import decode
from flashjit._drop_ins.compatible import is_readable
from flashjit._drop_ins.inference import for_inference
from flashjit._errors import InvalidArgument

OVER_A_CACHE = "attention over a KV cache or a page table"
MAX_SPLITS = 256


def window_of(window_size: Sequence[int]) -> tuple[int, int] | None:
    """Any negative side is open."""
    if len(window_size) != 2:
        raise InvalidArgument(f"window_size is {window_size!r}; expected (left, right)")
    left, right = window_size
    return None if left < 0 and right < 0 else (max(left, -1), max(right, -1))


def cap_of(softcap: float | None) -> float | None:
    """0 or less is none."""
    return None if softcap is None or softcap <= 0 else softcap


def splits_of(num_splits: int) -> int:
    """0 or less is automatic."""
    return min(max(num_splits, 0), MAX_SPLITS)


def unstacked(stacked: Tensor, name: str, rank: int) -> tuple[Tensor, ...]:
    """The tensors that the letters of `name` stand for."""
    if stacked.ndim != rank or stacked.shape[-3] != len(name):
        rows = "batch, seq" if rank == 5 else "token"
        raise InvalidArgument(
            f"{name} has the shape {list(stacked.shape)}; expected [{rows}, {len(name)}, head, dim]"
        )
    return stacked.unbind(-3)


def split_qkv(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    """Of [batch, seq, 3, head, dim], or of [batch, seq, the heads of q, k and v, dim]."""
    if qkv.ndim != 4:
        return unstacked(qkv, "qkv", 5)
    heads = qkv.shape[2]
    if num_heads_q is None or not 0 < num_heads_q < heads or (heads - num_heads_q) % 2:
        raise InvalidArgument(
            f"qkv has {heads} heads and num_heads_q is {num_heads_q}; expected it to leave as many "
            "heads for k as for v"
        )
    return qkv.tensor_split([num_heads_q, (heads + num_heads_q) // 2], dim=2)


def pages_of_one_row(starts: Tensor, longest: int) -> Tensor:
    """The page table by which packed keys are a cache."""
    return starts[:, None] + torch.arange(longest, dtype=starts.dtype, device=starts.device)


def decode_any_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, options: dict[str, Any]) -> Any:
    """`decode` for every head size and stride, through a copy where there is no view."""
    return for_inference(OVER_A_CACHE, _decode_any_cache, (q, k_cache, v_cache), options)


def _decode_any_cache(q: Tensor, k_cache: Tensor, v_cache: Tensor, **options: Any) -> Any:
    if k_cache.ndim != 4 or v_cache.ndim != 4:
        raise InvalidArgument(
            f"the caches have the shapes {list(k_cache.shape)} and {list(v_cache.shape)}; expected "
            "[slot or page, row, kv_head, dim]"
        )
    dims = k_cache.shape[-1], v_cache.shape[-1]
    sizes = head_sizes.padded(*dims, k_cache.element_size() == 1)
    if sizes == dims and is_readable(k_cache) and is_readable(v_cache):
        return decode(q, k_cache, v_cache, **options)

    if q.shape[-1] != k_cache.shape[-1]:
        raise InvalidArgument(
            f"q has the head size {q.shape[-1]} and k_cache {k_cache.shape[-1]}; they must be equal"
        )
    if options.get("scale") is None:
        options["scale"] = q.shape[-1] ** -0.5
    caches = (k_cache, v_cache)
    extra = [size - dim for size, dim in zip(sizes, dims, strict=True)]
    used = [
        _padded_copy(x, count) if count or not is_readable(x) else x
        for x, count in zip(caches, extra, strict=True)
    ]
    for name, count in zip(("k_new", "v_new"), extra, strict=True):
        if options.get(name) is not None:
            options[name] = _padded_copy(options[name], count)
    result = decode(_padded_copy(q, extra[0]), *used, **options)
    if options.get("k_new") is not None:
        for cache, copy in zip(caches, used, strict=True):
            if copy is not cache:
                cache.copy_(copy[..., : cache.shape[-1]])
    if options.get("return_lse"):
        return result[0][..., : dims[1]].contiguous(), result[1]
    return result[..., : dims[1]].contiguous()


def _padded_copy(tensor: Tensor, extra: int) -> Tensor:
    copy = tensor.new_zeros((*tensor.shape[:-1], tensor.shape[-1] + extra))
    copy[..., : tensor.shape[-1]] = tensor
    return copy


def infinite_if_empty(lse: Tensor) -> Tensor:
    """FlashAttention's mark on a row that sees no key is plus infinity."""
    return lse.masked_fill(lse == -math.inf, math.inf)
