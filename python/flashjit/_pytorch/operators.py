"""The passes as PyTorch's custom operators, for torch.compile and all else that watches operators.

An operator takes a checked call, spelled out, and runs it as an eager call is run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from flashjit._calls import attention_checks, decode_checks
from flashjit._calls.checks import Tensors
from flashjit._calls.options import AttentionOptions, DecodeOptions, layout_of
from flashjit._calls.passes import (
    ATTENTION,
    DECODE,
    draw_dropout_seed,
    gradient_geometry,
    gradient_places,
)
from flashjit._calls.prepared import Call, Function, Results, trained_places
from flashjit._errors import InvalidArgument
from flashjit._native.memory import aligned
from flashjit._pytorch import batching
from flashjit._pytorch.autograd import refuse_forward_mode, refuse_second_derivative
from flashjit._pytorch.flops import forward_flops
from flashjit._pytorch.lazy import name_at, under_func_grad
from flashjit._pytorch.sharded import Shards, is_sharded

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
_SAVED = 4  # beside the call: the seed, out, lse and its residual
# A schema fixes the number of results, so each operator that gives `Results` has a twin.
_TWIN = "_with_max_score"
_RETURNS = {"": "(Tensor, Tensor, Tensor)", _TWIN: "(Tensor, Tensor, Tensor, Tensor)"}
_MAX_SCORE = AttentionOptions._fields.index("return_max_score")  # as in DecodeOptions


def _operator(name: str, options: tuple[Any, ...]) -> Any:
    return getattr(torch.ops.flashjit, name + _TWIN if options[_MAX_SCORE] else name).default


def _parameters(tensors: Sequence[str], options: Any, **types: str) -> str:
    """A call's part of a schema. Tensors are optional unless `types` says otherwise."""
    listed = [f"{types.get(name, 'Tensor?')} {name}" for name in tensors]
    plain = [f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in options.__annotations__.items()]
    return ", ".join([*listed, "Tensor[] captured", "Scalar[] numbers", *plain])


def spelled(
    names: Sequence[str], options: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float]
) -> tuple[Any, ...]:
    return (*tensors[: len(names)], list(tensors[len(names) :]), list(numbers), *options)


def gathered(names: Sequence[str], arguments: Sequence[Any]) -> Call:
    """The options, tensors and numbers that were `spelled`."""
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


def empty_results(function: Function, *call: Any) -> Results:
    options, tensors, _ = gathered(function.names, call)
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
    return out, lse, *(torch.empty_like(lse) for _ in range(1 + options[_MAX_SCORE]))


def _forward(seed: Tensor | None, *call: Any) -> Any:
    options, tensors, numbers = gathered(ATTENTION.names, call)
    passes, tensors = ATTENTION.prepared((options, tensors, numbers), trained=0)
    return passes.forward(tensors, numbers, seed)


def _fake_forward(seed: Tensor | None, *call: Any) -> Results:
    return empty_results(ATTENTION, *call)


def _backward(wanted: int, dout: Any, dlse: Any, *arguments: Any) -> Any:
    options, tensors, numbers = gathered(ATTENTION.names, arguments[_SAVED:])
    passes, tensors = ATTENTION.prepared((options, tensors, numbers), trained=wanted)
    seed, out, lse, residual = arguments[:_SAVED]
    saved = (*tensors, seed, aligned(out), lse.contiguous(), residual.contiguous())
    return passes.backward(saved, numbers, dout, dlse)


def _fake_backward(wanted: int, dout: Any, dlse: Any, *arguments: Any) -> list[Tensor]:
    options, tensors, _ = gathered(ATTENTION.names, arguments[_SAVED:])
    places = gradient_places(wanted, AttentionOptions(*options).values_in_keys)
    geometries = (gradient_geometry(tensors, x) for x in places)
    return [tensors[0].new_empty_strided(x.shape, x.strides, dtype=x.dtype) for x in geometries]


def _keep(ctx: Any, seed: Tensor | None, call: Call, results: Results) -> None:
    ctx.options, tensors, ctx.numbers = call
    ctx.save_for_backward(seed, *results[:3], *tensors)
    ctx.mark_non_differentiable(*results[2:])
    ctx.set_materialize_grads(False)


def _gradients(ctx: Any, trained: int, run: Callable[..., Any], *incoming: Any) -> list[Any]:
    """For each of the call's tensors. `run` takes the arguments of `_backward_of`."""
    saved = ctx.saved_tensors
    tensors = saved[_SAVED:]
    options = AttentionOptions(*ctx.options)
    wanted = attention_checks.gradients(options, tensors, trained)
    given = run(_Plain(ctx.options, ctx.numbers, wanted), *incoming, *saved)
    gradients: list[Tensor | None] = [None] * len(tensors)
    for place, gradient in zip(gradient_places(wanted, options.values_in_keys), given, strict=True):
        gradients[place] = gradient
    return gradients


@dataclass
class _Plain:
    """A call's part that holds no tensor. Not a tuple, which torch.func would take apart."""

    options: tuple[Any, ...]
    numbers: Sequence[float]
    wanted: int = 0


def _forward_of(plain: _Plain, seed: Tensor | None, *tensors: Any) -> Any:
    call = spelled(ATTENTION.names, plain.options, tensors, plain.numbers)
    return _operator("attention", plain.options)(seed, *call)


def _backward_of(plain: _Plain, dout: Any, dlse: Any, *saved: Any) -> Tensors:
    call = spelled(ATTENTION.names, plain.options, saved[_SAVED:], plain.numbers)
    operator = torch.ops.flashjit.attention_backward.default
    return tuple(operator(plain.wanted, dout, dlse, *saved[:_SAVED], *call))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
    call = gathered(ATTENTION.names, inputs[1:])
    ctx.trained = sum(1 << i for i, x in enumerate(call[1]) if x is not None and x.requires_grad)
    _keep(ctx, inputs[0], call, output)


def _differentiate(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
    return None, *spelled_gradients(ctx, _gradients(ctx, ctx.trained, _backward_of, dout, dlse))


def spelled_gradients(ctx: Any, gradients: list[Any]) -> tuple[Any, ...]:
    """Those of a call's tensors, as those of the arguments that it was `spelled` into."""
    # PyTorch takes an empty list, of whatever type, for a list of tensors.
    others: list[Any] = [
        [] if type(x) in (list, tuple) and not x else None for x in (ctx.numbers, *ctx.options)
    ]
    count = len(ATTENTION.names)
    return *gradients[:count], gradients[count:], *others


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(_backward_of)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(refuse_second_derivative)
    jvp = staticmethod(refuse_forward_mode)


class _Transformable(torch.autograd.Function):
    """For torch.func.grad and its kin, which cannot use an operator's own derivative."""

    generate_vmap_rule = True
    forward = staticmethod(_forward_of)
    jvp = staticmethod(refuse_forward_mode)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Results) -> None:
        plain, seed, *tensors = inputs
        _keep(ctx, seed, (plain.options, tuple(tensors), plain.numbers), output)

    @staticmethod
    def backward(ctx: Any, dout: Tensor | None, dlse: Tensor | None, *_: Any) -> tuple[Any, ...]:
        trained = sum(1 << i for i, needed in enumerate(ctx.needs_input_grad[2:]) if needed)
        return None, None, *_gradients(ctx, trained, _Gradients.apply, dout, dlse)


def _mapped(operator: Any, own: int, info: Any, axes: Any, *arguments: Any) -> Any:
    """A pass under torch.vmap. The operator has `own` arguments before the call."""
    call, (_, of_tensors, _) = (gathered(ATTENTION.names, x[own:]) for x in (arguments, axes))
    # A gradient beyond those of q, k and v would be summed over the joined entries.
    if (own == 1 or arguments[0] < 1 << 3) and batching.can_join(call, of_tensors):
        return batching.joined(operator, info.batch_size, axes, arguments, own + 3)
    return batching.one_by_one(operator, info.batch_size, axes, arguments)


def _mapped_decode(info: Any, axes: Any, *arguments: Any) -> Any:
    """Checks each call anew, since a mapped tensor hides that it requires a gradient."""
    return batching.one_by_one(
        lambda *call: decode(*gathered(DECODE.names, call)), info.batch_size, axes, arguments
    )


def _count(operator: Any, function: Function, own: int, factor: int = 1) -> None:
    def flops(*arguments: Any, out_val: Any) -> int:
        return factor * forward_flops(function, gathered(function.names, arguments[own:]))

    register_flop_formula(operator, get_raw=True)(flops)


def _decode(*call: Any) -> Any:
    options, tensors, numbers = gathered(DECODE.names, call)
    step, tensors = DECODE.prepared((options, tensors, numbers), trained=0)
    return step.run(tensors, numbers)


def _fake_decode(*call: Any) -> Results:
    return empty_results(DECODE, *call)


CALL = _parameters(ATTENTION.names, AttentionOptions, q="Tensor", k="Tensor", v="Tensor")


def _define_attention(name: str, results: str) -> None:
    forward = _define(name, f"(Tensor? seed, {CALL}) -> {results}", _forward, _fake_forward)
    forward.register_autograd(_differentiate, setup_context=_save)
    operator = getattr(torch.ops.flashjit, name)
    forward.register_vmap(partial(_mapped, operator, 1))
    _count(operator, ATTENTION, 1)


def _define_backward() -> None:
    saved = "Tensor? seed, Tensor out, Tensor lse, Tensor lse_residual"
    schema = f"(int wanted, Tensor? dout, Tensor? dlse, {saved}, {CALL}) -> Tensor[]"
    backward = _define("attention_backward", schema, _backward, _fake_backward)
    backward.register_autograd(refuse_second_derivative)
    operator, own = torch.ops.flashjit.attention_backward, 3 + _SAVED
    backward.register_vmap(partial(_mapped, operator, own))
    _count(operator, ATTENTION, own, factor=2)


def _define_decoding(name: str, results: str) -> None:
    """Two operators, since a compiler may copy a cache that it believes to be written."""
    call = _parameters(DECODE.names, DecodeOptions, q="Tensor", k_cache="Tensor")
    _define(name, f"({call}) -> {results}", _decode, _fake_decode).register_vmap(_mapped_decode)
    call = _parameters(
        DECODE.names, DecodeOptions, q="Tensor", k_cache="Tensor(a!)", v_cache="Tensor(b!)?"
    )
    appending = f"append_and_{name}"
    _define(appending, f"({call}) -> {results}", _decode, _fake_decode, "k_cache", "v_cache")
    _count([getattr(torch.ops.flashjit, x) for x in (name, appending)], DECODE, 0)


_define_backward()
for _suffix, _results in _RETURNS.items():
    _define_attention(f"attention{_suffix}", _results)
    _define_decoding(f"decode{_suffix}", _results)


def only_trained(tensors: Tensors, wanted: int) -> Tensors:
    return tuple(
        x.detach() if x is not None and x.requires_grad and not wanted >> place & 1 else x
        for place, x in enumerate(tensors)
    )


def _shards(function: Function, options: Any, tensors: Tensors, appends: bool) -> Shards | None:
    if not any(is_sharded(x) for x in tensors):
        return None
    packed = tensors[function.names.index("cu_seqlens_q")] is not None
    return Shards(function, layout_of(options.layout, packed), tensors, appends)


def attention(
    plain: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float], seed: Tensor | None = None
) -> Any:
    """The `Results`, with out's head size still padded. A seed is drawn unless one is given."""
    options = AttentionOptions(*plain)
    if shards := _shards(ATTENTION, options, tensors, appends=False):
        if options.dropout:
            seed = shards.local_seed(draw_dropout_seed(tensors[0].device))
        return shards.joined(attention(*shards.local_call(options, numbers), seed))
    options, tensors = attention_checks.checked(options, tensors)
    tensors = only_trained(
        tensors, attention_checks.gradients(options, tensors, trained_places(tensors))
    )
    if options.dropout and seed is None:
        seed = draw_dropout_seed(tensors[0].device)
    run = _Transformable.apply if under_func_grad() else _forward_of
    return run(_Plain(options, numbers), seed, *tensors)


def attention_backward(
    call: Call, seed: Tensor | None, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None
) -> Tensors:
    """dq, dk and dv, with their head sizes still padded, for an `lse` without a residual."""
    options, tensors = attention_checks.checked(AttentionOptions(*call[0]), call[1])
    if extra := tensors[2].shape[-1] - call[1][2].shape[-1]:
        out, dout = (torch.nn.functional.pad(x, (0, extra)) for x in (out, dout))
    saved = seed, out, lse, torch.zeros_like(lse), *tensors
    return _backward_of(_Plain(options, call[2], wanted=0b111), dout, dlse, *saved)


def decode(plain: tuple[Any, ...], tensors: Tensors, numbers: Sequence[float]) -> Any:
    options, appends = DecodeOptions(*plain), tensors[decode_checks.K_NEW] is not None
    if shards := _shards(DECODE, options, tensors, appends):
        return shards.joined(decode(*shards.local_call(options, numbers)))
    options, tensors = decode_checks.checked(options, tensors)
    decode_checks.check_gradients(options, tensors, trained_places(tensors))
    call = spelled(DECODE.names, options, only_trained(tensors, 0), numbers)
    return _operator("append_and_decode" if appends else "decode", options)(*call)
