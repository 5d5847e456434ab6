"""The rotary embedding in PyTorch's own operations, for the cases that `decode` does not cover."""

from functools import partial

import torch
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._native.faults import unless
from flashjit._pytorch.sharded import by_rows, whole

_OUTSIDE_TABLES = "a rotary position lies outside rotary_cos and rotary_sin"


def turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """The tables have a row for each of x's."""
    half = cos.shape[-1]
    if cos.shape != sin.shape or 2 * half > x.shape[-1]:
        raise InvalidArgument(
            f"the rotary tables have {half} and {sin.shape[-1]} columns; expected equal shapes, "
            f"and at most half the head size, {x.shape[-1]}"
        )
    tables = whole(cos).unsqueeze(-2), whole(sin).unsqueeze(-2)
    return by_rows(partial(_turned, interleaved=interleaved), x, *tables)


def _turned(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half, axis = cos.shape[-1], -1 if interleaved else -2
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    cos, sin = cos.to(wide), sin.to(wide)
    trained = cos.requires_grad or sin.requires_grad  # then x is saved, and may be overwritten
    pairs = (
        x[..., : 2 * half]
        .to(wide, copy=trained)
        .unflatten(-1, (half, 2) if interleaved else (2, half))
    )
    a, b = pairs.unbind(axis)
    front = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2)
    return torch.cat([front.to(x.dtype), x[..., 2 * half :]], dim=-1)


def places_of(rows: int, cu_seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each packed row: its sequence, its position there, and whether a sequence holds it."""
    row = torch.arange(rows, device=cu_seqlens.device)
    sequence = torch.bucketize(row, cu_seqlens[1:-1], right=True)
    return sequence, row - cu_seqlens[sequence], (row >= cu_seqlens[0]) & (row < cu_seqlens[-1])


def rotated(
    x: Tensor,
    cu_seqlens: Tensor | None,
    starts: Tensor | int,
    advance: bool,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool,
) -> Tensor:
    """Each sequence begins at its position in `starts`, and stays there unless `advance`."""
    cu_seqlens, starts, cos, sin = whole(cu_seqlens), whole(starts), whole(cos), whole(sin)
    if cu_seqlens is None:
        rows = torch.arange(x.shape[-3], device=x.device)
        sequence, used = torch.arange(x.shape[0], device=x.device)[:, None], rows >= 0
    else:
        sequence, rows, used = places_of(x.shape[0], cu_seqlens)
    wanted = (starts[sequence] if isinstance(starts, Tensor) else starts) + rows * int(advance)
    positions = wanted.clamp(0, cos.shape[0] - 1)
    positions = unless(used & (positions != wanted), _OUTSIDE_TABLES, positions)
    return turned(x, cos[positions], sin[positions], interleaved)
