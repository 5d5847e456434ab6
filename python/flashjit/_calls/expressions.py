"""Turns the options that shape the mask and the scores into the expression language."""

from collections.abc import Sequence

from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._native.library import MAX_LENGTH

Scalars = dict[str, float]  # each function adds the run-time numbers that its text reads


def mask_text(scalars: Scalars, causal: bool, left: int, right: int, mask_mod: str) -> str:
    """A window's sides are scalars, so that all windows share their kernels."""
    conditions = []
    if left >= 0 or (right >= 0 and not causal):
        scalars.update(left=min(left, MAX_LENGTH), right=min(right, MAX_LENGTH))
        conditions.append("window(left, 0)" if causal else "window(left, right)")
    elif causal:
        conditions.append("causal")
    if mask_mod:
        conditions.append(f"({mask_mod})")
    return " && ".join(conditions) or "true"


def _check_floats(tensor: Tensor, name: str) -> None:
    if not tensor.is_floating_point():
        raise InvalidArgument(
            f"{name} has the type {tensor.dtype}; expected floats (a mask goes in mask_mod)"
        )


def with_softcap(scalars: Scalars, score: str, cap: float) -> str:
    if not 1e-37 <= cap <= 1e37:  # float32 must hold its reciprocal too
        raise InvalidArgument(
            f"softcap is {cap:g}; expected a positive number from 1e-37 to 1e37, or 0 for none"
        )
    scalars["cap"] = cap
    return f"softcap(cap, {score})"


def with_alibi(score: str, slopes: Tensor, batch: int, heads: int) -> str:
    _check_floats(slopes, "alibi_slopes")
    if slopes.shape not in ((heads,), (batch, heads), (1, heads)):
        raise InvalidArgument(
            f"alibi_slopes has the shape {list(slopes.shape)}; "
            f"expected [{heads}] or [{batch}, {heads}]"
        )
    return f"alibi(alibi_slopes[{', '.join(('batch', 'head')[-slopes.ndim :])}], {score})"


def check_bias_shape(bias: Tensor, extents: Sequence[int]) -> None:
    """`extents` are the batch size, the heads and the two lengths."""
    sizes = list(zip(reversed(bias.shape), reversed(extents), strict=False))
    if bias.ndim > len(extents) or any(size not in (1, extent) for size, extent in sizes):
        raise InvalidArgument(
            f"bias has the shape {list(bias.shape)}, which does not broadcast to "
            f"[batch, heads, seq_q, seq_k] = {list(extents)}"
        )


def with_bias(score: str, bias: Tensor, extents: Sequence[int] | None) -> str:
    """Without `extents`, the caller checks the shape."""
    _check_floats(bias, "bias")
    if extents is not None:
        check_bias_shape(bias, extents)
    if bias.numel() == 0:  # then there is no score either
        return score
    # Indices are clamped, so an axis of size 1 broadcasts by itself. Along q and kv a constant
    # index saves loads, too.
    rows, columns = (1, 1, *bias.shape)[-2:]
    indices = ("batch", "head", "q" if rows > 1 else "0", "kv" if columns > 1 else "0")
    return f"{score} + bias[{', '.join(indices[-max(bias.ndim, 1) :])}]"
