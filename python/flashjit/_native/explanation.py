"""Asks the library what a GPU would do for a call."""

import ctypes
import json
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from flashjit._native.library import (
    DTYPE_CODES,
    ForwardArguments,
    Input,
    Scalar,
    Shape,
    TensorView,
    check,
    library,
)
from flashjit._native.plans import create


def read_by_mask(entry: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The names of the inputs and of the scalars that are left in the simplified mask."""
    mask = json.dumps({key: entry[key] for key in ("mask", "inputs", "scalars")})
    variant, text = create(library().flashjit_variant_from_json, mask.encode()), ctypes.c_char_p()
    try:
        check(library().flashjit_variant_to_json(variant, ctypes.byref(text)))
        normal = json.loads(text.value or b"")
    finally:
        library().flashjit_variant_destroy(variant)
    return list(normal["inputs"]), list(normal["scalars"])


def view_of(x: Tensor) -> TensorView:
    return TensorView(x.data_ptr(), DTYPE_CODES[x.dtype], x.ndim, tuple(x.shape), x.stride())


def input_array(inputs: Mapping[str, Tensor]) -> Any:
    return (Input * len(inputs))(*(Input(n.encode(), view_of(x)) for n, x in inputs.items()))


def report(
    entry: Mapping[str, Any],
    shape: Sequence[int],
    arch: str,
    members: Mapping[str, Tensor],
    inputs: Mapping[str, Tensor],
    scalars: Mapping[str, float],
    is_prepared: bool,
) -> Any:
    """The JSON of `flashjit_explain`. The tensors are on the CPU."""
    arguments = ForwardArguments(
        struct_size=ctypes.sizeof(ForwardArguments),
        inputs=input_array(inputs),
        num_inputs=len(inputs),
        scalars=(Scalar * len(scalars))(*(Scalar(n.encode(), x) for n, x in scalars.items())),
        num_scalars=len(scalars),
        **{name: view_of(x) for name, x in members.items()},
    )
    arguments.prepared_mask.key = is_prepared
    request, text = (json.dumps(entry).encode(), ctypes.byref(Shape(*shape))), ctypes.c_char_p()
    check(
        library().flashjit_explain(
            *request, arch.encode(), ctypes.byref(arguments), ctypes.byref(text)
        )
    )
    return json.loads(text.value or b"")
