"""Remembers calls and plans, so that a call like an earlier one is neither checked nor planned.

A call is a tuple of plain options, a tuple of tensors, and the numbers that its functions captured.
All that is decided before a launch follows from the options and the tensors' `signature`.
"""

import json
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.checks import Tensors
from flashjit._calls.request import Request
from flashjit._errors import PlatformError
from flashjit._native.plans import Plan, is_capturing, make_plan, shape_class
from flashjit._pytorch.lazy import all_resolved
from flashjit._tracing.trace import OPTION_INPUTS

Plain = tuple[Any, ...]  # of numbers, texts and tuples of those
Call = tuple[Plain, Tensors, Sequence[float]]
# out; lse and its residual, or None if nobody needs them; and only if it is asked for, max_score.
Results = tuple[Any, ...]

_MOST_CALLS = 4096
_calls: dict[tuple[Any, ...], Any] = {}
# Making a plan again compiles nothing. Each dropout rate needs its own, and a rate that follows a
# schedule never comes back, so fewer of those are kept: enough for one in each layer of a model.
_MOST_PLANS = 2048
_MOST_DROPOUT_RATES = 128
_plans: dict[tuple[Any, ...], Plan] = {}
_deterministic_algorithms = torch._C._get_deterministic_algorithms


def forget() -> None:
    _plans.clear()
    _calls.clear()  # they hold their plans


def plan_for(request: Request) -> Plan:
    """Compiles on a miss. No lock is held meanwhile, so threads compile side by side."""
    entry, device, sizes, _ = request
    key = device, json.dumps(entry), shape_class(sizes[:5]), entry.get("dropout")
    if plan := _plans.get(key):
        return plan
    capturing = is_capturing(device)
    try:
        plan = make_plan(*key[:3])
    except PlatformError as error:
        if not capturing:
            raise
        warm_up = "precompile_decode" if "decode" in entry["passes"] else "precompile"
        raise PlatformError(
            f"{error}; this was a kernel's first use, inside the capture of a CUDA graph: "
            f"call flashjit.{warm_up} with the same arguments before the capture"
        ) from error
    if len(_plans) >= _MOST_PLANS or len({x[-1] for x in list(_plans)}) > _MOST_DROPOUT_RATES:
        forget()
    return _plans.setdefault(key, plan)


def signature(tensors: Iterable[Tensor | None]) -> tuple[Any, ...]:
    """Outside torch.func, no tensor with an address has that of a plain one unless it is plain."""
    # fmt: off
    return tuple([
        x if x is None else (
            x.shape, x.stride(), x.dtype, x.requires_grad,
            x.get_device() if x.is_cuda else x.device,  # a number is quicker to hash and compare
            type(x), x.is_neg(), x._is_zerotensor(),
        )
        for x in tensors
    ])
    # fmt: on


def recogniser(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Tells whether as many other tensors have the `signature` of these, in a fifth of its time."""
    sizes: Any = [list(x.shape) for x in tensors]
    strides: Any = [list(x.stride()) for x in tensors]
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def trained_places(tensors: Tensors) -> int:
    """Bit i is set if autograd wants a gradient for tensor i."""
    places = 0
    if torch.is_grad_enabled():
        for place, x in enumerate(tensors):
            if x is not None and x.requires_grad:
                places |= 1 << place
    return places


class Function:
    """How `attention` or `decode` gets from its arguments to a launch.

    Args:
        name: that of its function in `operators`.
        options: the NamedTuple that names the options.
        steps: the module with `autocast`; `checked`, which refuses and converts and reads no
            address, so that torch.compile can trace it; `placed`, which copies what the kernels
            cannot read where it lies; and `placement`, all that is concluded from addresses.
        prepare: takes the checked call, the trained places and `with_lse`.
    """

    def __init__(self, name: str, options: Any, steps: Any, prepare: Callable[..., Any]) -> None:
        self.name, self.options, self.steps, self._prepare = name, options, steps, prepare
        # Of the tensors, as parameters. Captured ones follow them.
        self.names = tuple(steps.PARAMETERS.get(x, x) for x in (*steps.MEMBERS, *OPTION_INPUTS))
        self._caches = [place for place, x in enumerate(self.names) if x.endswith("_cache")]

    def key(self, options: Plain, tensors: Tensors, with_lse: bool, trained: int | None) -> Plain:
        gradients = torch.is_grad_enabled() if trained is None else (trained,)
        mode = _deterministic_algorithms()
        return options, signature(tensors), self.steps.placement(tensors), gradients, mode, with_lse

    def remembered(
        self, options: Plain, tensors: Tensors, with_lse: bool, trained: int | None = None
    ) -> Any:
        """The prepared call, or None. `trained` overrides `trained_places`.

        Calls are remembered only in the form that resolving, checking and placing leave as it is.
        So whatever is found needs none of them, and whatever needs one is never found at first.
        """
        try:
            return _calls.get(self.key(options, tensors, with_lse, trained))
        except Exception:  # a number for a tensor, or something that is refused by name later
            return None

    def prepared_from_plain(
        self, call: Call, with_lse: bool, trained: int | None = None
    ) -> tuple[Any, Tensors]:
        """`prepared`, for a call that is not `remembered` and has only plain tensors."""
        options, tensors, numbers = call
        options, tensors = self.steps.checked(self.options(*options), tensors)
        tensors = self.steps.placed(options, tensors)
        key = self.key(options, tensors, with_lse, trained)
        ready = _calls.get(key)
        if ready is None:
            places = trained_places(tensors) if trained is None else trained
            ready = self._prepare((options, tensors, numbers), places, with_lse)
            if len(_calls) >= _MOST_CALLS:
                _calls.clear()
            _calls[key] = ready
        return ready, tensors

    def prepared(self, call: Call, trained: int | None = None) -> tuple[Any, Tensors]:
        """The prepared call, which gives all `Results`, and the tensors to `run` it with."""
        options, tensors, numbers = call
        if ready := self.remembered(options, tensors, True, trained):
            return ready, tensors
        tensors = all_resolved(tensors, self.names, self._caches)
        return self.prepared_from_plain((options, tensors, numbers), True, trained)
