"""The keywords by which a model of transformers lists each query's keys."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._calls.block_lists import GATHERED_SIZES
from flashjit._drop_ins.compatible import MaskMod, both
from flashjit._drop_ins.packing import Shape
from flashjit._errors import InvalidArgument

KEYWORDS = ("indices", "block_indices")
# Reading a key takes about as long as its products with so many rows.
_ROWS_FOR_A_READ = 128


class ListedKeys(NamedTuple):
    """Stands in for a mask that hides nothing but the keys outside these `indices`."""

    indices: Tensor


def given(
    module: torch.nn.Module, keywords: dict[str, Any], shape: Shape, kv_heads: int
) -> tuple[MaskMod, dict[str, Any]]:
    """A mask function, and the options that list keys. Either may be empty."""
    keys, blocks = keywords.get("indices"), keywords.get("block_indices")
    lists = [] if keys is None else [_by_keys(keys, shape)]
    lists += [] if blocks is None else [_by_blocks(module, blocks, shape)]
    mask_mod: MaskMod = None
    options: dict[str, Any] = {}
    for indices, size in lists:
        if not options and _is_worth_gathering(indices, size, shape, kv_heads):
            exists = indices < -(-shape[3] // size)
            options = {"indices": torch.where(exists, indices, -1), "block_size": (1, size)}
        else:
            mask_mod = both(mask_mod, _as_mask(indices, size, shape))
    return mask_mod, options


def _is_worth_gathering(indices: Tensor, size: int, shape: Shape, kv_heads: int) -> bool:
    """A gathered key serves only the heads of one query, and a masked one a tile of queries."""
    _, heads, seq_q, seq_k = shape
    sharing = heads // max(kv_heads, indices.shape[1])
    reads = indices.shape[-1] * size * min(seq_q, _ROWS_FOR_A_READ)
    return size in GATHERED_SIZES and reads <= seq_k * sharing


def _as_mask(indices: Tensor, size: int, shape: Shape) -> MaskMod:
    """An entry outside the keys, such as -1, only fills its list."""
    columns, group = -(-shape[3] // size), shape[1] // indices.shape[1]
    places = torch.where((indices >= 0) & (indices < columns), indices, columns).long()
    table = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    listed = table.scatter_(-1, places, True)[..., :columns]
    if size == 1 and indices.shape[1] == 1:
        return lambda b, h, q, kv: listed[b, 0, q, kv]
    return lambda b, h, q, kv: listed[b, h // group, q, kv // size]


def _by_keys(indices: Tensor, shape: Shape) -> tuple[Tensor, int]:
    batch, _, seq_q, _ = shape
    if indices.shape[:-1] != (batch, seq_q) or indices.is_floating_point():
        raise InvalidArgument(
            f"indices is {indices.dtype} of shape {list(indices.shape)}; expected integers of "
            f"shape [{batch}, {seq_q}, keys for each query]"
        )
    return indices[:, None], 1


def _by_blocks(module: torch.nn.Module, indices: Tensor, shape: Shape) -> tuple[Tensor, int]:
    batch, heads, seq_q, _ = shape
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or indices.shape[:-1:2] != (batch, seq_q) or heads % indices.shape[1]:
        raise InvalidArgument(
            f"block_indices has the shape {list(indices.shape)}; expected [{batch}, groups of "
            f"heads, {seq_q}, blocks for each query], from a layer with an indexer.block_size"
        )
    return indices, size
