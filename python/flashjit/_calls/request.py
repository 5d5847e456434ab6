"""What `attention` and `decode` share: a checked call as a request for a plan, and its bindings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._calls import expressions
from flashjit._calls.checks import FLOAT_TYPES, Tensors, check_tensor
from flashjit._calls.options import Either, Options, entry_keys
from flashjit._errors import InvalidArgument
from flashjit._native.launch import Bindings, View
from flashjit._native.library import DTYPE_NAMES, FP8_TYPES
from flashjit._native.memory import Geometry, geometry_of
from flashjit._tracing.terms import INT, REAL
from flashjit._tracing.trace import INCOMING, OPTION_INPUTS, input_name, number_name

Checked = tuple[Either, Tensors, Sequence[float]]  # a call's options, tensors and captured numbers

_MAX_INPUT_RANK = 4
_INPUT_TYPES = {dtype: name for dtype, name in DTYPE_NAMES.items() if dtype not in FP8_TYPES}


class Sizes(NamedTuple):
    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_k: int
    head_dim: int
    value_head_dim: int
    layout: str

    def lse_shape(self) -> tuple[int, ...]:
        rows = (self.heads, self.seq_q)
        return rows if self.layout == "thd" else (self.batch, *rows)


class Request(NamedTuple):
    entry: dict[str, Any]  # of a manifest: with the device and the sizes, all that decides a plan
    device: torch.device
    sizes: Sizes
    bindings: Bindings


def _check_sinks(sinks: Tensor, heads: int, device: torch.device) -> None:
    check_tensor(sinks, "sinks", 1, f"[{heads}]", device)
    if sinks.dtype not in FLOAT_TYPES or len(sinks) != heads:
        raise InvalidArgument(
            f"sinks is {sinks.dtype} of shape {list(sinks.shape)}; expected bfloat16, float16 or "
            f"float32 of shape [{heads}], one for each query head"
        )


def input_geometry(tensor: Tensor, number: int, device: torch.device) -> Geometry:
    is_option = number < len(OPTION_INPUTS)
    what = input_name(number) if is_option else f"a captured tensor of shape {list(tensor.shape)}"
    if tensor.device != device:
        raise InvalidArgument(f"{what} is on {tensor.device}, but q is on {device}")
    if tensor.dtype not in _INPUT_TYPES:
        known = ", ".join(_INPUT_TYPES.values())
        raise InvalidArgument(f"{what} has the type {tensor.dtype}; expected one of {known}")
    if tensor.ndim > _MAX_INPUT_RANK:
        raise InvalidArgument(f"{what} has more than {_MAX_INPUT_RANK} axes; merge some")
    return geometry_of(tensor) if tensor.ndim else Geometry((1,), (1,), tensor.dtype)


def _score_text(
    scalars: expressions.Scalars,
    options: Options,
    sizes: Sizes,
    alibi_slopes: Tensor | None,
    bias: Tensor | None,
    check_bias: bool,
) -> str:
    score = "score"
    if options.softcap:
        score = expressions.with_softcap(scalars, score, options.softcap)
    if alibi_slopes is not None:
        score = expressions.with_alibi(score, alibi_slopes, sizes.batch, sizes.heads)
    if bias is not None:
        if sizes.layout == "thd":
            raise InvalidArgument(
                "bias needs the layout 'bshd' or 'bhsd'; with packed sequences, index it in a "
                "score_mod, as in score + bias[b, h, q, kv]"
            )
        extents = (sizes.batch, sizes.heads, sizes.seq_q, sizes.seq_k)
        score = expressions.with_bias(score, bias, extents if check_bias else None)
    return f"let {INCOMING.template} = {score}; {options.score_mod}"


def captured_scalars(numbers: Sequence[float]) -> expressions.Scalars:
    return {number_name(i, INT if type(x) is int else REAL): x for i, x in enumerate(numbers)}


def describe(
    call: Checked[Either], first_input: int, sizes: Sizes, passes: list[str], check_bias: bool
) -> Request:
    """The tensors start with q, k and v, and end with the inputs.

    The sinks come just before the inputs. v is None if the values are the front of the keys.
    """
    options, tensors, numbers = call
    q, k, v = tensors[:3]
    sinks, alibi_slopes, bias = tensors[first_input - 1 : first_input + len(OPTION_INPUTS)]
    device = q.device
    if sinks is not None:
        _check_sinks(sinks, sizes.heads, device)
    scalars = captured_scalars(numbers)
    score = _score_text(scalars, options, sizes, alibi_slopes, bias, check_bias)
    sides = options.window_left, options.window_right
    mask = expressions.mask_text(scalars, options.causal, *sides, options.mask_mod)
    inputs = {
        input_name(number): View(first_input + number, input_geometry(x, number, device))
        for number, x in enumerate(tensors[first_input:])
        if x is not None
    }
    entry = {
        "passes": passes,
        "dtype": DTYPE_NAMES[q.dtype],
        "key_dtype": DTYPE_NAMES[k.dtype],
        "value_dtype": DTYPE_NAMES[(k if v is None else v).dtype],
        "values_in_keys": v is None,
        "head_dim": sizes.head_dim,
        "value_head_dim": sizes.value_head_dim,
        "layout": sizes.layout,
        "mask": mask,
        "score": score,
        "sinks": sinks is not None,
        "inputs": {
            name: {"dtype": DTYPE_NAMES[x.dtype], "rank": len(x.shape)}
            for name, (_, x) in inputs.items()
        },
        "scalars": {name: {"type": type(x).__name__} for name, x in scalars.items()},
        **entry_keys(options),
    }
    scale = sizes.head_dim**-0.5 if options.scale is None else options.scale
    return Request(entry, device, sizes, Bindings(scale, inputs, scalars, len(numbers)))


def views_of(names: Sequence[str], tensors: Tensors, sizes: Sizes) -> dict[str, View | int]:
    """The first tensors, as the struct's members of these names."""
    views: dict[str, View | int] = {}
    for place, (name, x) in enumerate(zip(names, tensors, strict=False)):
        if x is not None:
            whole = x.expand(sizes.batch, sizes.kv_heads) if name.endswith("_descale") else x
            views[name] = View(place, geometry_of(whole))
    return views
