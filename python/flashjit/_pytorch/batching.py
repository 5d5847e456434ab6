"""The operators under torch.vmap: one call over a larger batch where that means the same."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from flashjit._calls.passes import ATTENTION
from flashjit._calls.prepared import Call
from flashjit._pytorch.axes import BATCH, axis_of

Mapped = tuple[Any, int]  # an operator's results, and their mapped axis


def one_by_one(operator: Callable[..., Any], size: int, axes: Any, arguments: Any) -> Mapped:
    """`axes` has the structure of `arguments`: the mapped axis of each, or None."""

    def entry(index: int) -> Any:
        chosen = tree_map(lambda x, a: x if a is None else x.select(a, index), arguments, axes)
        return operator(*chosen)

    return tree_map(lambda *parts: torch.stack(parts), *map(entry, range(size))), 0


def can_join(call: Call, axes: tuple[Any, ...]) -> bool:
    """Whether only q, k and v tell the entries of a batch apart. `axes` are the tensors'."""
    options, tensors = ATTENTION.options(*call[0]), call[1]
    return not (
        options.dropout
        or "batch" in options.score_mod + options.mask_mod
        or any(
            axes[place] is not None
            or axis_of(ATTENTION, options.layout, place, tensors[place], BATCH) is not None
            for place in range(3, len(tensors))
        )
    )


def joined(
    operator: Callable[..., Any], size: int, axes: Any, arguments: Any, count: int
) -> Mapped:
    """The tensors among the first `count` arguments, and the results, begin with the batch."""
    batch = 0

    def join(x: Any, axis: int | None) -> Any:
        nonlocal batch
        if not isinstance(x, Tensor):
            return x
        x = x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        batch = x.shape[1]
        return x.flatten(0, 1)

    results = operator(*map(join, arguments[:count], axes), *arguments[count:])
    return tree_map(lambda x: x.unflatten(0, (size, batch)), results), 0
