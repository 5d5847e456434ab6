"""The passes as PyTorch's custom operators, for torch.compile and all else that watches operators.

An operator takes a checked call, spelled out, and runs it as an eager call is run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls import attention_checks, decode_checks
from flashjit._calls.checks import Tensors
from flashjit._calls.options import AttentionOptions, DecodeOptions
from flashjit._calls.passes import (
    ATTENTION,
    DECODE,
    draw_dropout_seed,
    gradient_geometry,
    gradient_places,
)
from flashjit._calls.prepared import Call, Function, Results, trained_places
from flashjit._errors import InvalidArgument
from flashjit._pytorch.autograd import refuse_second_derivative
from flashjit._pytorch.lazy import name_at

_SCHEMA_TYPES = {
    str: "str",
    bool: "bool",
    int: "SymInt",
    float: "float",
    int | None: "SymInt?",
    float | None: "float?",
    tuple[str, ...]: "str[]",
    tuple[int, ...]: "int[]",
}
_SAVED = 4  # beside the call: the seed and the results


def _parameters(tensors: Sequence[str], options: Any, **types: str) -> str:
    """A call's part of a schema. Tensors are optional unless `types` says otherwise."""
    listed = [f"{types.get(name, 'Tensor?')} {name}" for name in tensors]
    plain = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in options.__annotations__.items()]
    return ", ".join([*listed, "Tensor[] captured", "Scalar[] numbers", *plain])


def _spelled(
    names: Sequence[str], options: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float]
) -> tuple[Any, ...]:
    return (*tensors[: len(names)], list(tensors[len(names) :]), list(numbers), *options)


def _gathered(names: Sequence[str], arguments: Sequence[Any]) -> Call:
    """The options, tensors and numbers that were `_spelled`."""
    captured, numbers, *options = arguments[len(names) :]
    plain = tuple([tuple(x) if type(x) is list else x for x in options])
    return plain, (*arguments[: len(names)], *captured), numbers


def _define(
    name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any], *changed: str
) -> Any:
    operator = torch.library.custom_op(
        f"flashjit::{name}", run, mutates_args=changed, schema=schema
    )
    operator.register_fake(fake)
    return operator


def _empty_results(function: Function, *call: Any) -> Results:
    options, tensors, _ = _gathered(function.names, call)
    q, sizes = tensors[0], function.steps.measure(function.options(*options), tensors)
    if not q.is_meta and any(x is not None and x.is_meta for x in tensors):
        # One meta tensor brings a real call here, where nothing is computed.
        place = [x is not None and x.is_meta for x in tensors].index(True)
        raise InvalidArgument(
            f"{name_at(place, function.names)} is on meta, but q is on {q.device}"
        )
    out = q.new_empty(
        (*q.shape[:-1], sizes.value_head_dim), dtype=function.steps.output_type(tensors)
    )
    lse = q.new_empty(sizes.lse_shape(), dtype=torch.float32)
    return out, lse, torch.empty_like(lse)


def _forward(seed: Tensor | None, *call: Any) -> Any:
    options, tensors, numbers = _gathered(ATTENTION.names, call)
    passes, tensors = ATTENTION.prepared((options, tensors, numbers), trained=0)
    return passes.forward(tensors, numbers, seed)


def _fake_forward(seed: Tensor | None, *call: Any) -> Results:
    return _empty_results(ATTENTION, *call)


def _backward(wanted: int, dout: Any, dlse: Any, *arguments: Any) -> Any:
    options, tensors, numbers = _gathered(ATTENTION.names, arguments[_SAVED:])
    passes, tensors = ATTENTION.prepared((options, tensors, numbers), trained=wanted)
    return passes.backward((*tensors, *arguments[:_SAVED]), numbers, dout, dlse)


def _fake_backward(wanted: int, dout: Any, dlse: Any, *arguments: Any) -> list[Tensor]:
    _, tensors, _ = _gathered(ATTENTION.names, arguments[_SAVED:])
    geometries = (gradient_geometry(tensors, x) for x in gradient_places(wanted))
    return [tensors[0].new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in geometries]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    ctx.options, tensors, ctx.numbers = _gathered(ATTENTION.names, inputs[1:])
    ctx.wanted = sum(1 << i for i, x in enumerate(tensors) if x is not None and x.requires_grad)
    ctx.save_for_backward(inputs[0], *output, *tensors)
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, _: Any) -> tuple[Any, ...]:
    saved = ctx.saved_tensors
    tensors = saved[_SAVED:]
    call = _spelled(ATTENTION.names, ctx.options, tensors, ctx.numbers)
    given = torch.ops.flashjit.attention_backward(ctx.wanted, dout, dlse, *saved[:_SAVED], *call)
    gradients: list[Tensor | None] = [None] * len(tensors)
    for place, gradient in zip(gradient_places(ctx.wanted), given, strict=True):
        gradients[place] = gradient
    # PyTorch takes an empty list, of whatever type, for a list of tensors.
    others: list[Any] = [
        [] if type(x) in (list, tuple) and not x else None for x in (ctx.numbers, *ctx.options)
    ]
    count = len(ATTENTION.names)
    return None, *gradients[:count], gradients[count:], *others


def _decode(*call: Any) -> Any:
    options, tensors, numbers = _gathered(DECODE.names, call)
    step, tensors = DECODE.prepared((options, tensors, numbers), trained=0)
    return step.run(tensors, numbers)


def _fake_decode(*call: Any) -> Results:
    return _empty_results(DECODE, *call)


def _define_all() -> None:
    results = "(Tensor, Tensor, Tensor)"
    call = _parameters(ATTENTION.names, AttentionOptions, q="Tensor", k="Tensor", v="Tensor")
    forward = _define("attention", f"(Tensor? seed, {call}) -> {results}", _forward, _fake_forward)
    forward.register_autograd(_differentiate, setup_context=_save)
    saved = "Tensor? seed, Tensor out, Tensor lse, Tensor lse_residual"
    own = f"int wanted, Tensor? dout, Tensor? dlse, {saved}"
    backward = _define(
        "attention_backward", f"({own}, {call}) -> Tensor[]", _backward, _fake_backward
    )
    backward.register_autograd(refuse_second_derivative)

    # Two operators, since a compiler may copy a cache that it believes to be written.
    call = _parameters(DECODE.names, DecodeOptions, q="Tensor", k_cache="Tensor")
    _define("decode", f"({call}) -> {results}", _decode, _fake_decode)
    call = _parameters(
        DECODE.names, DecodeOptions, q="Tensor", k_cache="Tensor(a!)", v_cache="Tensor(b!)?"
    )
    _define(
        "append_and_decode", f"({call}) -> {results}", _decode, _fake_decode, "k_cache", "v_cache"
    )


_define_all()


def _only_trained(tensors: Tensors, wanted: int) -> Tensors:
    return tuple(
        x.detach() if x is not None and x.requires_grad and not wanted >> place & 1 else x
        for place, x in enumerate(tensors)
    )


def attention(plain: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float]) -> Any:
    """The `Results`, with out's head size still padded."""
    options, tensors = attention_checks.checked(AttentionOptions(*plain), tensors)
    tensors = _only_trained(
        tensors, attention_checks.gradients(options, tensors, trained_places(tensors))
    )
    seed = draw_dropout_seed(tensors[0].device) if options.dropout else None
    call = _spelled(ATTENTION.names, options, tensors, numbers)
    return torch.ops.flashjit.attention.default(seed, *call)


def decode(plain: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float]) -> Any:
    options, tensors = decode_checks.checked(DecodeOptions(*plain), tensors)
    decode_checks.check_gradients(options, tensors, trained_places(tensors))
    call = _spelled(DECODE.names, options, _only_trained(tensors, 0), numbers)
    if tensors[decode_checks.K_NEW] is None:
        return torch.ops.flashjit.decode.default(*call)
    return torch.ops.flashjit.append_and_decode.default(*call)
