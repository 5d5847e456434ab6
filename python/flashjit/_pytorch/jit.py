"""torch.jit.trace, which records only simple arguments, and makes every size a tensor.

So a call is recorded unchecked, as a text and a list of tensors, and checked when it is run.
"""

import json
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.prepared import Call, Function
from flashjit._errors import InvalidArgument
from flashjit._pytorch import operators

_TENSOR = "tensor"


def _run(name: str, text: str, tensors: list[Tensor]) -> Any:
    options, places, numbers = json.loads(text)
    plain, given = tuple(tuple(x) if type(x) is list else x for x in options), iter(tensors)
    arguments = tuple(next(given) if x == _TENSOR else x for x in places)
    return list(getattr(operators, name)(plain, arguments, numbers))


_SCHEMA = "(str name, str call, Tensor[] tensors) -> Tensor[]"
torch.library.define("flashjit::traced", _SCHEMA)
torch.library.impl("flashjit::traced", "CompositeImplicitAutograd", _run)


def _number(value: Any) -> Any:
    """An option that was computed from a size becomes a constant, as it does in PyTorch's SDPA."""
    if not hasattr(value, "item"):
        raise InvalidArgument(f"torch.jit.trace cannot record an argument that is {value!r}")
    return value.item()


def record(function: Function, call: Call) -> Any:
    options, tensors, numbers = call
    if dict(zip(function.names, tensors, strict=False)).get("k_new") is not None:
        raise InvalidArgument("torch.jit.trace cannot record an append; use torch.export")
    places = [_TENSOR if isinstance(x, Tensor) else x for x in tensors]
    text = json.dumps([options, places, numbers], default=_number)
    given = [x for x in tensors if isinstance(x, Tensor)]
    return tuple(torch.ops.flashjit.traced(function.name, text, given))
