"""The names of PyTorch's functions, and what to say of one that cannot be traced."""

from typing import Any

import torch

from flashjit._errors import InvalidArgument
from flashjit._tracing.axis_operations import AXIS_OPERATIONS
from flashjit._tracing.operations import OPERATIONS
from flashjit._tracing.terms import memoised

_ALTERNATIVES = {
    **dict.fromkeys(("item", "tolist"), "use the value as it is"),
    "equal": "it gives a Python truth value, so write (x == y).all()",
}


@memoised
def name_of(function: Any) -> str:
    """Another library's operator keeps its prefix: it may mean anything, whatever its name."""
    if isinstance(function, (torch._ops.OpOverload, torch._ops.OpOverloadPacket)):
        return str(getattr(function, "overloadpacket", function)).removeprefix("aten.")
    name: str = getattr(function, "__name__", None) or str(function)
    return name.strip("_") if name.endswith("__") else name.removeprefix("special_")


def unknown(name: str) -> InvalidArgument:
    if name.removesuffix("_") in OPERATIONS or name.removeprefix("i") in OPERATIONS:
        advice = "it would change a captured tensor in place, so write x = f(x) instead"
    else:
        known = sorted(x for x in OPERATIONS | AXIS_OPERATIONS if hasattr(torch.Tensor, x))
        advice = _ALTERNATIVES.get(name) or (
            "compute it beforehand into a tensor and index that, or build it from: "
            + ", ".join(known)
        )
    return InvalidArgument(f"`{name}` cannot be traced in a mask or score function; {advice}")


def cannot_take(name: str, error: Exception) -> InvalidArgument:
    return InvalidArgument(f"`{name}` cannot be traced with these arguments ({error})")
