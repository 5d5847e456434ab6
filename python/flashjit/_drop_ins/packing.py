"""The keywords by which transformers marks the sequences of a packed batch, as mask functions."""

from typing import Any

import torch
from torch import Tensor

from flashjit._drop_ins.compatible import MaskMod
from flashjit._errors import InvalidArgument

KEYWORDS = ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx", "position_ids")

Shape = tuple[int, ...]  # of the scores: batch, heads, queries, keys


def given(keywords: dict[str, Any], shape: Shape, device: torch.device) -> MaskMod:
    """From `cu_seq_lens_q` and `cu_seq_lens_k`, which run through all rows, or from `seq_idx`."""
    batch, _, seq_q, seq_k = shape
    edges_q, edges_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    index = keywords.get("seq_idx")
    if edges_q is None and edges_k is not None:
        raise InvalidArgument("cu_seq_lens_k is given without cu_seq_lens_q; expected both")
    if edges_q is None and index is None:
        return None
    if seq_q != seq_k:
        raise InvalidArgument(
            f"{'seq_idx' if edges_q is None else 'cu_seq_lens_q'} is for self-attention without "
            f"earlier keys, but there are {seq_q} queries and {seq_k} keys"
        )
    if edges_q is not None:
        tokens = torch.arange(batch * seq_q, device=device).view(batch, seq_q)

        def numbers(edges: Tensor) -> Tensor:
            return torch.bucketize(tokens, edges.to(device), right=True, out_int32=True)

        of_q = numbers(edges_q)
        of_k = of_q if edges_k is None or edges_k is edges_q else numbers(edges_k)
    else:
        assert index is not None
        if index.shape != (batch, seq_q):
            raise InvalidArgument(
                f"seq_idx has the shape {list(index.shape)}; expected {[batch, seq_q]}"
            )
        of_q = of_k = index.to(device)
    return lambda b, h, q, kv: of_q[b, q] == of_k[b, kv]


def _starts(keywords: dict[str, Any], shape: Shape) -> Tensor | None:
    """As in transformers' flash path, a single row starts anew wherever its position is least."""
    batch, _, seq_q, seq_k = shape
    positions = keywords.get("position_ids")
    if positions is None or batch != 1 or seq_q != seq_k or seq_q < 2:
        return None
    return positions[0] == positions.min() if positions.shape == (1, seq_q) else None


def positions_restart(keywords: dict[str, Any], shape: Shape) -> bool:
    """Waits for the device."""
    starts = _starts(keywords, shape)
    return starts is not None and bool(starts[1:].any())


def by_positions(
    keywords: dict[str, Any], shape: Shape, padding: Tensor | None, device: torch.device
) -> MaskMod:
    """A row with padding is not packed: its padding tokens repeat a position too."""
    starts = _starts(keywords, shape)
    if starts is None:
        return None
    starts = starts.to(device) if padding is None else starts.to(device) & padding.all()
    numbers = starts.cumsum(0, dtype=torch.int32)
    return lambda b, h, q, kv: numbers[q] == numbers[kv]
