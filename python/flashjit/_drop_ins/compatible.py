"""What the drop-ins share: masks given as tensors, single queries, and tuning hints."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.decode import decode
from flashjit._calls.head_sizes import need_no_padding
from flashjit._errors import InvalidArgument
from flashjit._native.memory import ALIGNMENT_BYTES
from flashjit._pytorch.lazy import PLAIN_TYPES, transforms_are_active

MaskMod = Any  # (b, h, q, kv) -> bool, or None


def warn_of_hint(name: str) -> None:
    """For an argument that only steers the original's kernels, and cannot change a result."""
    warnings.warn(
        f"{name} tunes another library's kernels and has no effect on flashjit's; leave it out",
        stacklevel=3,
    )


# As torch.compiler.assume_constant_result does, which takes seconds to import: Dynamo then warns
# while it traces.
warn_of_hint._dynamo_marked_constant = True  # type: ignore[attr-defined]


def both(first: MaskMod, second: MaskMod) -> MaskMod:
    if first is None or second is None:
        return second if first is None else first
    return lambda b, h, q, kv: first(b, h, q, kv) & second(b, h, q, kv)


def element_of(tensor: Tensor) -> MaskMod:
    """Reads a tensor of four axes that broadcasts.

    The index 0 on an axis of size 1 tells the tile analysis that nothing depends on that axis.
    """
    # torch.jit.trace has sizes that may change without its knowing. Indices are clamped.
    varies = [isinstance(size, Tensor) or size != 1 for size in tensor.shape]

    def element(b: Any, h: Any, q: Any, kv: Any) -> Any:
        if not any(varies):
            return (q >= 0) & tensor
        return tensor[
            b if varies[0] else 0,
            h if varies[1] else 0,
            q if varies[2] else 0,
            kv if varies[3] else 0,
        ]

    return element


def check_mask(mask: Tensor, name: str, scores_shape: Sequence[int]) -> None:
    if not isinstance(mask, Tensor):
        raise InvalidArgument(f"{name} is a {type(mask).__name__}; expected a tensor")
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise InvalidArgument(f"{name} has the type {mask.dtype}; expected bool or floats")
    pairs = zip(mask.shape[::-1], scores_shape[::-1], strict=False)
    if mask.ndim > len(scores_shape) or any(own != 1 and own != full for own, full in pairs):
        raise InvalidArgument(
            f"{name} has the shape {list(mask.shape)}, which does not broadcast to that of the "
            f"scores, {list(scores_shape)}"
        )


def is_readable(cache: Tensor) -> bool:
    """Whether a tensor of four axes lies in memory as `decode`, which never copies, needs it."""
    if not (cache.is_contiguous() and cache.shape[-1] % 16 == 0):  # the usual case, and quicker
        outer, middle, inner, last = cache.stride()
        step = ALIGNMENT_BYTES // cache.element_size()
        if last != 1 or outer % step + middle % step + inner % step != 0:
            return False
    if torch.compiler.is_compiling():
        return True
    if type(cache) in PLAIN_TYPES and not transforms_are_active():
        return cache.data_ptr() % ALIGNMENT_BYTES == 0
    return cache.storage_offset() * cache.element_size() % ALIGNMENT_BYTES == 0  # it has no address


def attend_heads_first(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    """The output lies in memory as q does, which callers of PyTorch's functions rely on."""
    if q.stride(1) >= q.stride(2) or v.ndim != q.ndim:
        return attention(q, k, v, layout="bhsd", **options)
    result = attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options)
    if isinstance(result, Tensor):
        return result.transpose(1, 2)
    return result[0].transpose(1, 2), *result[1:]


def attend_or_decode(
    q: Tensor, k: Tensor, v: Any, layout: str, dropout: float, **options: Any
) -> Tensor:
    """A step of generation goes to `decode`, which spreads long keys over the whole GPU.

    In the layout "bshd", `value_head_dim` may stand for v.
    """
    axis = 1 if layout == "bshd" else 2
    width = options["value_head_dim"] if v is None else v.shape[-1]
    if (
        q.shape[axis] == 1
        and not torch.is_grad_enabled()
        and not dropout
        and q.dtype == k.dtype
        and not torch.is_autocast_enabled("cuda" if q.is_cuda else "cpu")
        and q.numel() * k.numel() > 0
        and need_no_padding(k.shape[-1], width, k.element_size() == 1)
        and is_readable(k)
        and (v is None or is_readable(v))
    ):
        out: Tensor = decode(q, k, v, layout=layout, **options)
    elif layout == "bhsd":
        out = attend_heads_first(q, k, v, dropout=dropout, **options)
    else:
        out = attention(q, k, v, dropout=dropout, **options)
    return out
