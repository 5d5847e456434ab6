"""Where a call's tensors have the batch and the heads, along which it can be cut or joined."""

from typing import Any, Literal

from torch import Tensor

from flashjit._calls.prepared import Function

BATCH, HEAD = 0, 1
# An axis; None if every part needs the whole tensor; or WHOLE if the call cannot be cut.
Axis = int | Literal["whole"] | None
WHOLE: Literal["whole"] = "whole"

_OPERANDS = ("q", "k", "v", "k_new", "v_new", "k_cache", "v_cache")
_OF_OPERANDS: dict[str, tuple[Axis, Axis]] = {"bshd": (0, 2), "bhsd": (0, 1), "thd": (WHOLE, -2)}
# From the right, as these broadcast. A tensor that is not listed forbids every cut.
_OF_OTHERS: dict[str, tuple[Axis, Axis]] = {
    **dict.fromkeys(("bias", "indices", "full_indices"), (-4, -3)),
    **dict.fromkeys(("counts", "full_counts"), (-3, -2)),
    "sinks": (None, -1),
    **dict.fromkeys(("alibi_slopes", "q_descale", "k_descale", "v_descale"), (-2, -1)),
    **dict.fromkeys(("lengths", "left_padding"), (-1, None)),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), (None, None)),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_new"), (WHOLE, None)),
    **dict.fromkeys(("slots", "page_table"), (WHOLE, None)),
}


def axis_of(function: Function, layout: str, place: int, tensor: Any, kind: int) -> Axis:
    """`kind` is BATCH or HEAD. Captured tensors are indexed as wholes."""
    if place >= len(function.names) or not isinstance(tensor, Tensor):
        return None
    name = function.names[place]
    operand = name in _OPERANDS
    axis = (_OF_OPERANDS.get(layout) if operand else _OF_OTHERS.get(name)) or (WHOLE, WHOLE)
    found = axis[kind]
    if not isinstance(found, int):
        return found
    if not -tensor.ndim <= found < tensor.ndim:
        return None
    broadcasts = place > 0 and (kind == HEAD or not operand)
    return None if broadcasts and tensor.shape[found] == 1 else found % tensor.ndim
