"""The keywords by which a model of transformers lists each query's keys, as mask functions."""

from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins.compatible import MaskMod, both
from flashjit._drop_ins.packing import Shape
from flashjit._errors import InvalidArgument

KEYWORDS = ("indices", "block_indices")


def given(module: torch.nn.Module, keywords: dict[str, Any], shape: Shape) -> MaskMod:
    keys, blocks = keywords.get("indices"), keywords.get("block_indices")
    return both(
        None if keys is None else _by_keys(keys, shape),
        None if blocks is None else _by_blocks(module, blocks, shape),
    )


def _table(indices: Tensor, columns: int) -> Tensor:
    """True at the listed columns. An entry outside them, such as -1, only fills its list."""
    places = torch.where((indices >= 0) & (indices < columns), indices, columns).long()
    table = indices.new_zeros((*indices.shape[:-1], columns + 1), dtype=torch.bool)
    return table.scatter_(-1, places, True)[..., :columns]


def _by_keys(indices: Tensor, shape: Shape) -> MaskMod:
    batch, _, seq_q, seq_k = shape
    if indices.shape[:-1] != (batch, seq_q) or indices.is_floating_point():
        raise InvalidArgument(
            f"indices is {indices.dtype} of shape {list(indices.shape)}; expected integers of "
            f"shape [{batch}, {seq_q}, keys for each query]"
        )
    listed = _table(indices, seq_k)
    return lambda b, h, q, kv: listed[b, q, kv]


def _by_blocks(module: torch.nn.Module, indices: Tensor, shape: Shape) -> MaskMod:
    batch, heads, seq_q, seq_k = shape
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if size is None or indices.shape[:-1:2] != (batch, seq_q) or heads % indices.shape[1]:
        raise InvalidArgument(
            f"block_indices has the shape {list(indices.shape)}; expected [{batch}, groups of "
            f"heads, {seq_q}, blocks for each query], from a layer with an indexer.block_size"
        )
    listed, group = _table(indices, -(-seq_k // size)), heads // indices.shape[1]
    return lambda b, h, q, kv: listed[b, h // group, q, kv // size]
