"""Values that are the front of the keys. torch.compile traces these."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from flashjit._calls.head_sizes import NARROW
from flashjit._calls.options import whole_number
from flashjit._errors import InvalidArgument
from flashjit._pytorch.lazy import PLAIN_TYPES, transforms_are_active

_SLICING = ("SliceBackward0", "SplitBackward0", "SplitWithSizesBackward0", "AliasBackward0")


def is_front(v: Tensor, k: Tensor) -> bool:
    return (
        v.shape[-1] <= k.shape[-1]
        and (v.data_ptr(), v.dtype, v.stride()) == (k.data_ptr(), k.dtype, k.stride())
        and v.shape[:-1] == k.shape[:-1]
    )


def _is_slice_for_autograd(v: Tensor, k: Tensor) -> bool:
    """Sharing memory is not enough: either may be detached, or have a history of its own."""
    if v is k or not (torch.is_grad_enabled() and (v.requires_grad or k.requires_grad)):
        return True
    node: Any = v.grad_fn if k.requires_grad else None
    while node is not None and node.name() in _SLICING:
        node, output = node.next_functions[0]
        if (node, output) == get_gradient_edge(k)[:2]:
            return True
    return False


def spelled(k: Any, v: Any, value_head_dim: Any, gathers: bool) -> tuple[Any, bool]:
    """v, and whether the library takes it from k. It then only stands for its shape."""
    if not _has_heads(k):
        return v, False
    if v is None and value_head_dim is not None:
        size = whole_number(value_head_dim, "value_head_dim", 1, k.shape[-1])
        return k.detach()[..., :size], True
    if not _has_heads(v):
        return v, False
    if value_head_dim is not None and value_head_dim != v.shape[-1]:
        raise InvalidArgument(f"value_head_dim is {value_head_dim!r}, but v's is {v.shape[-1]}")
    if (
        (gathers or k.shape[-1] > NARROW)
        and _has_address(k)
        and _has_address(v)
        and k.element_size() > 1
        and is_front(v, k)
        and _is_slice_for_autograd(v, k)
    ):
        return v.detach(), True
    return v, False


def _has_heads(x: Any) -> bool:
    """Anything else is refused later, by its name."""
    return isinstance(x, Tensor) and x.ndim > 0 and x.layout == torch.strided and not x.is_nested


def _has_address(x: Tensor) -> bool:
    """A tracer's graph may be run again on tensors that lie apart."""
    return (
        not torch.compiler.is_compiling()
        and not (transforms_are_active() or torch._C._len_torch_dispatch_stack() > 0)
        and not torch._C._is_tracing()
        and type(x) in PLAIN_TYPES
        and not (x.is_meta or x.is_neg() or x._is_zerotensor())
    )
