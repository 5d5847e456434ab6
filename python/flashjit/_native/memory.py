"""Where a tensor's elements lie, and how results and workspaces are allocated."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flashjit._errors import InvalidArgument

ALIGNMENT_BYTES = 16
# What compiled PyTorch code allocates with. They skip the dispatcher, which is most of the cost.
_guards = torch._C._dynamo.guards
_empty_on_cpu = _guards._empty_strided_cpu  # type: ignore[attr-defined]
_empty_on_current_gpu = _guards._empty_strided_cuda  # type: ignore[attr-defined]


class Geometry(NamedTuple):
    """All about a tensor but its address."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype


def geometry_of(tensor: Tensor) -> Geometry:
    return Geometry(tuple(tensor.shape), tensor.stride(), tensor.dtype)


def dense(shape: Sequence[int], dtype: torch.dtype, order: Sequence[int] = ()) -> Geometry:
    """Without gaps. `order` lists the axes from the outermost in, and by default is theirs."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order or range(len(shape))):
        strides[axis], size = step, shape[axis]
        step *= max(size, 1) if type(size) is int else torch.sym_max(size, 1)  # which is slow
    return Geometry(tuple(shape), tuple(strides), dtype)


def dense_like(tensor: Tensor) -> Geometry:
    """Keeps the order of the outer axes in memory, so that undoing a transposition stays free."""
    *outer, _ = tensor.stride()
    order = sorted(range(len(outer)), key=lambda axis: -(outer[axis] or math.inf))
    return dense(tensor.shape, tensor.dtype, (*order, len(outer)))


def allocate(geometry: Geometry, gpu: int | None) -> Tensor:
    """On the GPU with that index, or on the CPU."""
    tensor: Tensor
    if gpu is None:
        tensor = _empty_on_cpu(*geometry)
    elif gpu == torch._C._cuda_getDevice():
        tensor = _empty_on_current_gpu(*geometry)
    else:
        shape, strides, dtype = geometry
        tensor = torch.empty_strided(shape, strides, dtype=dtype, device=torch.device("cuda", gpu))
    return tensor


def is_aligned(tensor: Tensor) -> bool:
    """Whether the kernels can read the tensor's vectors where they lie."""
    *outer, last = tensor.stride()
    bits = tensor.data_ptr() | (outer[0] | outer[1] | outer[-1]) * tensor.element_size()
    return last == 1 and bits % ALIGNMENT_BYTES == 0 and 0 not in outer


def aligned(tensor: Tensor) -> Tensor:
    if is_aligned(tensor):
        return tensor
    shape, strides, _ = dense_like(tensor)
    return tensor.new_empty_strided(shape, strides).copy_(tensor)


def on_host(x: Tensor, copy: bool = False) -> Tensor:
    if x.is_meta:
        raise InvalidArgument(
            f"a tensor of shape {list(x.shape)} decides the tiles, but is on the meta device; "
            "expected all of the call's tensors on cpu or cuda"
        )
    # A broadcast axis would be copied in full.
    stored = x.detach()[tuple(slice(1 if stride == 0 else None) for stride in x.stride())]
    return stored.to("cpu", copy=copy).contiguous().expand(x.shape or (1,))
