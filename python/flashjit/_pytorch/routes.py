"""Sends a call straight to the library, or through a custom operator if PyTorch has to see it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from flashjit._calls import block_lists, values
from flashjit._calls.checks import Tensors
from flashjit._calls.options import overrides, window_sides
from flashjit._calls.out import if_apart
from flashjit._calls.prepared import Call, Function
from flashjit._calls.prepared_mask import PreparedMask, check_prepared_mask
from flashjit._pytorch import jit, lazy, operators
from flashjit._pytorch.autograd import refuse_forward_mode
from flashjit._pytorch.lazy import PLAIN_TYPES, transforms_are_active
from flashjit._tracing.mods import NO_MODS, evaluate_eagerly, mods_of

_dispatch_modes = torch._C._len_torch_dispatch_stack
_NO_LISTS = {"block_q": 0, "block_kv": 0, **block_lists.BlockLists()._asdict()}


def is_watched() -> bool:
    """Whether a dispatch mode, a transform or torch.jit has to see each operator."""
    return bool(_dispatch_modes() or transforms_are_active() or torch._C._is_tracing())


def _refuse_forward_mode(tensors: Tensors) -> None:
    if any(
        isinstance(x, Tensor) and forward_ad.unpack_dual(x).tangent is not None for x in tensors
    ):
        refuse_forward_mode()


def traced(options: tuple[Any, ...], tensors: Tensors, score_mod: Any, mask_mod: Any) -> Call:
    """Completes the options and tensors with what the functions do and capture."""
    numbers: Sequence[float] = ()
    if (score_mod is None and mask_mod is None) or not isinstance(tensors[0], Tensor):
        options += NO_MODS
    else:
        score, results = evaluate_eagerly(score_mod, mask_mod, tensors)
        trace = score._trace
        options += mods_of(trace, results)
        tensors, numbers = (*tensors, *trace.tensors), trace.numbers
    if forward_ad._current_level >= 0:
        _refuse_forward_mode(tensors)
    return options, tensors, numbers


def _run_prepared(
    function: Function, call: Call, with_lse: bool, out: Tensor | None, mask: PreparedMask
) -> Any:
    options, tensors, numbers = call
    ready = function.remembered(options, tensors, with_lse)
    if ready is None:
        ready, tensors = function.prepared_from_plain(call, with_lse)
    return ready.run(tensors, numbers, out, mask)


def call(
    function: Function,
    options: tuple[Any, ...],
    tensors: Tensors,
    score_mod: Any,
    mask_mod: Any,
    with_lse: bool,
    out: Tensor | None,
    mask: PreparedMask | None = None,
) -> Any:
    """`Results`. The options lack the Mods, and the tensors those that the functions capture.

    The first result is `out` if that has been written. No operator writes it, or uses `mask`.
    """
    if mask is not None:
        check_prepared_mask(mask)
    if torch._C._is_any_autocast_enabled():
        tensors = function.steps.autocast(tensors)
    if is_dynamo_compiling():
        if score_mod is None and mask_mod is None and not transforms_are_active():
            return getattr(operators, function.name)(options + NO_MODS, tensors, ())
        from flashjit._pytorch.dynamo import call_operator

        return call_operator(function.name, options, tensors, score_mod, mask_mod)
    numbers: Sequence[float] = ()
    if score_mod is None and mask_mod is None and forward_ad._current_level < 0:
        options += NO_MODS  # as `traced` would, without the host time of a call
    else:
        options, tensors, numbers = traced(options, tensors, score_mod, mask_mod)
    if out is not None:
        out = if_apart(out, tensors, function.names)
    if (
        mask is not None
        and mask._table is not None
        and not (is_watched() or lazy.lazy_arguments(tensors, function.names))
    ):
        return _run_prepared(
            function, (options, mask._substituted(tensors), numbers), with_lse, out, mask
        )
    if type(tensors[0]) in PLAIN_TYPES and not (_dispatch_modes() or transforms_are_active()):
        ready = function.remembered(options, tensors, with_lse)
        if ready is not None:
            return ready.run(tensors, numbers, out)
    if torch._C._is_tracing():  # its sizes are tensors, so no call is remembered
        return jit.record(function, (options, tensors, numbers))
    names = lazy.lazy_arguments(tensors, function.names)
    if not names and not is_watched() and not getattr(tensors[0], "is_meta", False):
        ready, tensors = function.prepared_from_plain((options, tensors, numbers), with_lse)
        return ready.run(tensors, numbers, out)
    # The dispatcher resolves lazy views, and lets subclasses unwrap themselves.
    for place, name in names.items():
        lazy.refuse_layout(tensors[place], name)
    operator = getattr(operators, function.name)
    if _dispatch_modes() or not names:  # a tracer acts on the types of its own exceptions
        return operator(options, tensors, numbers)
    with lazy.naming_failures(tensors, names):
        return operator(options, tensors, numbers)


def from_keywords(
    function: Function, public: Callable[..., Any], arguments: Mapping[str, Any]
) -> Call:
    """The traced call that `public(**arguments)` would make, for those who do not run it."""
    bound = inspect.signature(public).bind(**arguments)
    bound.apply_defaults()
    given = bound.arguments
    return traced(*untraced(function, given), given["score_mod"], given["mask_mod"])


def untraced(function: Function, given: dict[str, Any]) -> tuple[tuple[Any, ...], Tensors]:
    """The options and tensors of a call with all these arguments, to which it adds its own."""
    window, config = given["window"], given["config"]
    sides = (-1, -1) if window is None else window_sides(window)
    given["window_left"], given["window_right"] = sides
    given["config_names"], given["config_values"] = (
        ((), ()) if config is None else overrides(config)
    )
    lists = given["indices"], given["block_size"]
    if lists[0] is None and lists[1] is None:
        given.update(_NO_LISTS)
    else:
        given.update(zip(_NO_LISTS, block_lists.spelled(*lists), strict=True))
    if "v" in given:
        given["v"], given["values_in_keys"] = values.spelled(
            given["k"], given["v"], given["value_head_dim"], given["block_q"] == 1
        )
    options = tuple([given[name] for name in function.options._fields[: -len(NO_MODS)]])
    tensors = function.steps.autocast(tuple([given[name] for name in function.names]))
    return options, tensors
