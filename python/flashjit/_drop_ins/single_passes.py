"""Each pass of `attention` alone, for callers that join them in an autograd function of their own.

Options are keywords of `attention`. The seed of dropout is the caller's to keep.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention, results
from flashjit._calls.passes import ATTENTION, draw_dropout_seed
from flashjit._calls.prepared import Call
from flashjit._errors import InvalidArgument
from flashjit._pytorch import operators, routes


def _call(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Call:
    return routes.from_keywords(ATTENTION, attention, {"q": q, "k": k, "v": v, **options})


def seeded(q: Tensor, k: Tensor, v: Tensor, seed: Tensor, options: dict[str, Any]) -> Any:
    """`(out, lse)`, differentiable, with the pattern of dropout that belongs to `seed`."""
    return results(operators.attention(*_call(q, k, v, options), seed), v.shape[-1], True)


def forward(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> tuple[Tensor, ...]:
    """`out`, `lse` and the seed, which means nothing without dropout."""
    with torch.no_grad():
        if not options.get("dropout"):
            out, lse = attention(q, k, v, **options, return_lse=True)
            return out, lse, q.new_empty(2, dtype=torch.int64)
        seed = draw_dropout_seed(q.device)
        return *seeded(q, k, v, seed, options), seed


def backward(
    qkv: Sequence[Tensor],
    out: Tensor,
    lse: Tensor,
    seed: Tensor | None,
    dout: Tensor,
    dlse: Tensor | None,
    options: dict[str, Any],
) -> list[Tensor]:
    """dq, dk and dv. `out` and `lse` may be those over more keys than k holds, as in a ring."""
    if not options.get("dropout"):
        seed = None
    elif seed is None:
        raise InvalidArgument("dropout_p is above 0, so rng_state must be the forward pass's")
    q, k, v = qkv
    with torch.no_grad():
        lse = lse.masked_fill(lse == math.inf, -math.inf)
        given = operators.attention_backward(_call(q, k, v, options), seed, out, lse, dout, dlse)
        return [dx[..., : x.shape[-1]] for dx, x in zip(given, qkv, strict=True)]


def store(gradients: Sequence[Tensor], buffers: Sequence[Tensor | None]) -> None:
    for name, gradient, buffer in zip(("dq", "dk", "dv"), gradients, buffers, strict=True):
        if buffer is None:
            continue
        if buffer.shape != gradient.shape:
            raise InvalidArgument(
                f"{name} has the shape {list(buffer.shape)}; expected {list(gradient.shape)}"
            )
        buffer.detach().copy_(gradient)
