"""The library's calls that need no plan. Their tensors are plain, and lie on one device."""

import ctypes
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._native import faults
from flashjit._native.launch import current_stream
from flashjit._native.library import (
    DTYPE_CODES,
    LAYOUT_CODES,
    WRITE_VIEW,
    AppendArguments,
    MergeArguments,
    Partial,
    TensorView,
    check,
    library,
)
from flashjit._native.plans import engine

_VIEW_BYTES = ctypes.sizeof(TensorView)


def _write_views(target: Any, offset: int, tensors: Iterable[Tensor | None]) -> None:
    """To members that follow each other."""
    for x in tensors:
        if x is not None:
            code, rank = DTYPE_CODES[x.dtype], x.ndim
            WRITE_VIEW[rank](target, offset, x.data_ptr(), code, rank, *x.shape, *x.stride())
        offset += _VIEW_BYTES


def _run(function: Any, arguments: ctypes.Structure, device: torch.device) -> None:
    if faults.flags:
        faults.report()
    check(function(engine(device), ctypes.addressof(arguments), current_stream(device.index)))


def append(tensors: Sequence[Any], layout: str, allow_repeats: bool) -> None:
    """`tensors` are in the order of AppendArguments."""
    arguments = AppendArguments(ctypes.sizeof(AppendArguments))
    arguments.layout, arguments.allow_repeats = LAYOUT_CODES[layout], allow_repeats
    _write_views(arguments, AppendArguments.k_new.offset, tensors)
    _run(library().flashjit_append, arguments, tensors[0].device)


def merge(parts: Sequence[Sequence[Any]], results: Sequence[Tensor], layout: str) -> None:
    """Each part, like `results`, is an out, a log-sum-exp and its residual."""
    views = (Partial * len(parts))()
    _write_views(views, 0, [x for part in parts for x in part])
    arguments = MergeArguments(ctypes.sizeof(MergeArguments), views, len(parts))
    arguments.layout = LAYOUT_CODES[layout]
    _write_views(arguments, MergeArguments.out.offset, results)
    _run(library().flashjit_merge, arguments, results[0].device)
