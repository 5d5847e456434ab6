"""The `out=` of `attention` and `decode`.

The kernels write to it where they can. Otherwise the result is copied there afterwards.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.checks import Tensors
from flashjit._errors import InvalidArgument
from flashjit._pytorch.lazy import is_plain, name_at, refuse_layout

_share_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


def check_out(
    out: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device, trained: bool = False
) -> None:
    """The others describe the result. `trained`: it needs a gradient."""
    if not isinstance(out, Tensor):
        raise InvalidArgument(f"out is a {type(out).__name__}; expected a tensor")
    refuse_layout(out, "out")
    if out.shape != shape or out.dtype != dtype or out.device != device:
        raise InvalidArgument(
            f"out is {out.dtype} of shape {list(out.shape)} on {out.device}; expected {dtype} of "
            f"shape {list(shape)} on {device}"
        )
    if trained or (out.requires_grad and torch.is_grad_enabled()):
        raise InvalidArgument(
            f"out= has no gradients, but {'an argument' if trained else 'out'} requires one; "
            "leave it out, or call under torch.no_grad()"
        )
    strides = out.stride()
    if 0 in strides and any(size > 1 and x == 0 for size, x in zip(shape, strides, strict=True)):
        raise InvalidArgument(
            f"out has the strides {list(strides)}, so its elements overlap; expected them apart"
        )


def filled(out: Tensor, result: Tensor) -> Tensor:
    if result is not out:
        check_out(out, result.shape, result.dtype, result.device, result.requires_grad)
        out.copy_(result)
    return out


def _span(tensor: Tensor) -> range:
    last = sum((size - 1) * x for size, x in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def if_apart(out: Any, tensors: Tensors, names: Sequence[str]) -> Tensor | None:
    """`out`, if it is plain and lies apart from all that the call reads.

    As in PyTorch, an overlap is refused where it is certain. Views with gaps may only interleave.
    """
    if not isinstance(out, Tensor) or not is_plain(out) or out.numel() == 0:
        return None
    apart = True
    for place, x in enumerate(tensors):
        if x is not None and isinstance(x, Tensor) and _share_memory(out, x) and x.numel():
            ours, theirs = _span(out), _span(x)
            if ours.start >= theirs.stop or theirs.start >= ours.stop:
                continue
            if ours.start == theirs.start or (len(ours), len(theirs)) == (out.nbytes, x.nbytes):
                name = name_at(place, names)
                raise InvalidArgument(f"out overlaps {name}; expected memory of its own")
            apart = False
    return out if apart else None
