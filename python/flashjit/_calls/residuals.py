"""A log-sum-exp's residual, which travels as its attribute `residual`.

Beside a huge maximum, float32 has no room for the logarithm of the sum, and `merge` needs it.
"""

import math

import torch
from torch import Tensor


def attach(lse: Tensor, residual: Tensor) -> Tensor:
    lse.residual = residual  # type: ignore[attr-defined]
    return lse


def read(lse: Tensor) -> Tensor:
    residual: Tensor | None = getattr(lse, "residual", None)
    return torch.full_like(lse, math.nan) if residual is None else residual


def _tell_dynamo() -> None:
    """It cannot trace attributes, and so must put those two functions into its graph whole."""
    if torch.compiler.is_dynamo_compiling():
        import flashjit._pytorch.dynamo  # noqa: F401


def with_residual(lse: Tensor, residual: Tensor) -> Tensor:
    _tell_dynamo()
    return attach(lse, residual)


def residual_of(lse: Tensor) -> Tensor:
    """NaN where it is not known."""
    _tell_dynamo()
    return read(lse)
