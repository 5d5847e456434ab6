"""The options `indices` and `block_size`. torch.compile traces these."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flashjit._calls import checks
from flashjit._calls.checks import Tensors
from flashjit._calls.options import whole_number
from flashjit._errors import InvalidArgument

BlockSize = int | Sequence[int]
_UNIT, _LARGEST = 64, 4096
GATHERED_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # of a block of keys, where each query has a list


class BlockLists(NamedTuple):
    """The library's whole form, which the FlexAttention drop-in passes as `indices`."""

    indices: Any = None
    counts: Any = None  # how many entries of each list are read
    full_indices: Any = None  # blocks that the mask does not cut
    full_counts: Any = None


def is_block_size(size: int) -> bool:
    return _UNIT <= size <= _LARGEST and size % _UNIT == 0


def spelled(indices: Any, block_size: Any) -> tuple[Any, ...]:
    """The sizes of a block of queries and of keys, followed by the members of `BlockLists`."""
    if indices is None or block_size is None:
        given, missing = ("block_size", "indices") if indices is None else ("indices", "block_size")
        raise InvalidArgument(f"{given} is given without {missing}; expected both or neither")
    pair = block_size if isinstance(block_size, (tuple, list)) else (block_size, block_size)
    sizes = [whole_number(x, "block_size", 1, _LARGEST) for x in pair]
    if len(sizes) != 2 or not (
        (sizes[0] == 1 and sizes[1] in GATHERED_SIZES)
        or (is_block_size(sizes[0]) and is_block_size(sizes[1]))
    ):
        raise InvalidArgument(
            f"block_size is {block_size!r}; expected (queries, keys) or one number for both, "
            f"each a multiple of {_UNIT}, or (1, a power of two up to {GATHERED_SIZES[-1]})"
        )
    return *sizes, *(indices if isinstance(indices, BlockLists) else BlockLists(indices))


def checked(lists: Tensors, packed: bool, device: torch.device) -> Tensors:
    """The library checks the sizes."""
    rows = f"{'' if packed else 'batch, '}groups, blocks of queries"
    results = []
    for name, x in zip(BlockLists._fields, lists, strict=False):
        axes = f"[{rows}, count]" if name.endswith("indices") else f"[{rows}]"
        results.append(
            x if x is None else checks.indices(x, name, axes.count(",") + 1, axes, device)
        )
    return tuple(results)


def refuse(what: str, indices: Any, block_size: Any) -> None:
    if indices is not None or block_size is not None:
        raise InvalidArgument(
            f"{what} takes no indices and no block_size; look the blocks up in a mask_mod"
        )
