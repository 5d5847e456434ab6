"""From a distributed call to its passes. One like an earlier one is neither checked nor planned."""

import json
import re
import weakref
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from flashjit._calls import attention_checks, token_order
from flashjit._calls.checks import Tensors
from flashjit._calls.expressions import check_bias_shape
from flashjit._calls.options import AttentionOptions
from flashjit._calls.passes import ATTENTION, Passes
from flashjit._calls.prepared import Call, trained_places
from flashjit._calls.request import Request
from flashjit._distributed.groups import communicator_of, refusal_by
from flashjit._distributed.sharding import Placement
from flashjit._errors import Error, InvalidArgument
from flashjit._native.communicator import Communicator, Schedule, ranges_of
from flashjit._native.explanation import read_by_mask
from flashjit._native.library import FP8_TYPES
from flashjit._native.memory import on_host
from flashjit._native.plans import Plan, is_capturing, shape_class
from flashjit._pytorch.lazy import all_resolved

TOKEN_AXES = {"bshd": 1, "bhsd": 2, "thd": 0}
_BIAS, _BOUNDARIES = ATTENTION.names.index("bias"), ATTENTION.names.index("cu_seqlens_q")
_DESCALES = [ATTENTION.names.index(f"{x}_descale") for x in "qkv"]
_MOST_CALLS = 256
_MOST_PLANS = 64


class _Passes(Passes):
    rounds_gradients = False
    communicator: "weakref.ref[Communicator]"

    def _refuse(self, error: Exception) -> None:
        """The library has told the other ranks of its own errors."""
        if not isinstance(error, Error) and (communicator := self.communicator()):
            communicator.refuse(error)

    def _keep_if_captured(self) -> None:
        is_captured = self._gpu is not None and torch._C._cuda_isCurrentStreamCapturing()
        if is_captured and (communicator := self.communicator()):
            communicator.captured.add(self)

    def forward(self, *arguments: Any, **named: Any) -> Any:
        self._keep_if_captured()
        try:
            return super().forward(*arguments, **named)
        except Exception as error:
            self._refuse(error)
            raise

    def backward(self, *arguments: Any, **named: Any) -> Any:
        self._keep_if_captured()
        try:
            return super().backward(*arguments, **named)
        except Exception as error:
            self._refuse(error)
            raise


def checked(call: Call) -> tuple[AttentionOptions, Tensors]:
    """torch.compile traces this."""
    options, tensors = attention_checks.checked(AttentionOptions(*call[0]), call[1])
    if tensors[0].dtype in FP8_TYPES or any(tensors[place] is not None for place in _DESCALES):
        raise InvalidArgument("distributed attention takes no fp8 tensors and no descales")
    return options, tensors


def order_of(placement: Placement | None, schedule: str | None) -> token_order.Order:
    if placement is None:
        return token_order.of_schedule(schedule)
    return token_order.Order(placement.order, is_named=True, is_a_value=True)


class Site(NamedTuple):
    """Where a call runs: on a placement, or on a group under the name of a schedule."""

    placement: Placement | None
    group: dist.ProcessGroup
    schedule: str | None
    overlap: bool
    timeout: float
    device: torch.device

    def communicator(self) -> Communicator:
        return communicator_of(self.group, self.device, self.timeout)

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """What one rank refuses is an error on all."""
        try:
            yield
        except Exception as error:
            if self.placement is None and not is_capturing(self.device):
                self.communicator().all_gather(1, 0, 0, 0)
            else:
                self.communicator().refuse(error)
            raise

    def prepared(self, call: Call, trained: int | None = None) -> tuple[Passes, Tensors]:
        """`trained` overrides `trained_places`."""
        communicator, placement = self.communicator(), self.placement
        plain, tensors, numbers = call
        if placement is None:
            with self.refusing():
                request, tensors, wanted = self._described(call, trained)
            return self._passes(communicator, request, tensors, wanted), tensors

        calls = communicator.calls.setdefault(placement, {})
        try:
            key = ATTENTION.key(plain, tensors, True, trained), *numbers, self.overlap
            passes: Passes | None = calls.get(key)
        except Exception:  # it is refused by name below
            passes = None
        with self.refusing():
            if passes is not None:
                self._check_order(passes.request, tensors)
                return passes, tensors
            request, placed, wanted = self._described(call, trained)
        passes = self._passes(communicator, request, placed, wanted)
        if all(a is b for a, b in zip(placed, tensors, strict=True)):  # nothing was converted
            if len(calls) >= _MOST_CALLS:
                calls.clear()
            calls[key] = passes
        return passes, placed

    def _check_order(self, request: Request, tensors: Tensors) -> None:
        axis, (q, k, v) = TOKEN_AXES[request.sizes.layout], tensors[:3]
        token_order.check(axis, self.group, order_of(self.placement, self.schedule), q=q, k=k, v=v)

    def _described(self, call: Call, trained: int | None) -> tuple[Request, Tensors, int]:
        """The request, the tensors, and the places that get a gradient."""
        plain, given, numbers = call
        if self.placement is None:
            ranges_of("auto" if self.schedule is None else self.schedule, 0, 1)
        options, tensors = checked((plain, all_resolved(given, ATTENTION.names), numbers))
        tensors = attention_checks.placed(options, tensors)
        trained = trained_places(tensors) if trained is None else trained
        wanted = attention_checks.gradients(options, tensors, trained)
        request = attention_checks.request_of((options, tensors, numbers), wanted, check_bias=False)
        self._check_order(request, given)
        if self.placement is not None:
            _check_bias(request, tensors, (self.placement.length,) * 2)
        return request, tensors, wanted

    def _lengths(
        self, communicator: Communicator, request: Request, key: Any
    ) -> tuple[int, int, bool]:
        """Of the whole queries and keys, and whether all ranks have the same `key`."""
        if self.placement is not None:
            return self.placement.length, self.placement.length, True
        own = request.sizes.seq_q, request.sizes.seq_k
        if is_capturing(self.device):  # the ranks compare their plans when the graph runs
            if own not in communicator.lengths:
                raise _not_warmed_up()
            return *communicator.lengths[own], True
        refused, queries, keys, hashes = communicator.all_gather(
            0, *own, zlib.crc32(repr(key).encode())
        )
        if any(refused):
            raise refusal_by(refused.index(1))
        if sum(keys) == 0 < sum(queries):
            raise InvalidArgument("no rank has a key; expected at least one")
        agree = len(set(hashes)) == 1
        for name, held in (("q", queries), ("k", keys)) if agree else ():
            expected = [
                sum(map(len, x)) for x in ranges_of(self.schedule or "auto", sum(held), len(held))
            ]
            if held != expected:
                raise InvalidArgument(f"the ranks' {name} have {held} tokens; expected {expected}")
        if len(communicator.lengths) >= _MOST_CALLS:
            communicator.lengths.clear()
        communicator.lengths[own] = sum(queries), sum(keys)
        return *communicator.lengths[own], agree

    def _passes(
        self, communicator: Communicator, request: Request, tensors: Tensors, wanted: int
    ) -> Passes:
        entry, _, _, (_, inputs, scalars, _) = request
        # The schedule skips blocks by the mask's scalars, and its workspace is sized in advance.
        for name in scalars.keys() & re.findall(r"\w+", entry["mask"]):
            entry["scalars"][name]["default"] = scalars[name]
        trained = entry.get("input_gradients", ())
        entry["input_gradients"] = {name: tensors[inputs[name].place].numel() for name in trained}
        passes = _Passes(
            self._plan(communicator, request, tensors), request, tensors, wanted, with_lse=True
        )
        passes.communicator = weakref.ref(communicator)
        return passes

    def _plan(self, communicator: Communicator, request: Request, tensors: Tensors) -> Plan:
        placement, sizes, text = self.placement, request.sizes, json.dumps(request.entry)
        schedule = Schedule(self.schedule or "auto") if placement is None else placement.schedule
        outer = (shape_class(sizes[:5])[0] if sizes.layout == "thd" else sizes.batch, *sizes[1:3])
        seq_q, seq_k, agree = self._lengths(
            communicator, request, (text, outer, schedule, self.overlap)
        )
        _check_bias(request, tensors, (seq_q, seq_k))
        key = text, (*outer, seq_q, seq_k), schedule, self.overlap
        plans, contents = communicator.plans, () if placement is None else placement.contents
        if contents:  # such plans are of no use to another batch
            plans = communicator.batch_plans.setdefault(placement, {})
        plan = plans.pop(key, None) if agree else None  # planning names what differs
        if plan is None:
            if is_capturing(self.device):
                raise _not_warmed_up()
            plan = communicator.make_plan(*key, *_known(request, tensors, contents))
        plans[key] = plan  # as the latest
        if len(plans) > _MOST_PLANS:
            del plans[next(iter(plans))]
        return plan


def _not_warmed_up() -> InvalidArgument:
    return InvalidArgument(
        "planning waits for the other ranks, which a CUDA graph cannot capture; make the same call "
        "once before the capture"
    )


def _check_bias(request: Request, tensors: Tensors, lengths: tuple[int, int]) -> None:
    if tensors[_BIAS] is not None:
        check_bias_shape(tensors[_BIAS], (*request.sizes[:2], *lengths))


def _known(
    request: Request, tensors: Tensors, contents: tuple[Tensor, ...]
) -> tuple[Tensor | None, dict[str, Tensor]]:
    """cu_seqlens and the mask's inputs, where the sharding was made from the same.

    Any other may differ from layer to layer, so no plan relies on it.
    """

    def copy_of(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        alike = [y for y in contents if y.dtype == x.dtype and y.shape == (x.shape or (1,))]
        given = on_host(x) if alike else x
        return next((y for y in alike if torch.equal(y, given)), None)

    names = read_by_mask(request.entry)[0] if contents else []
    inputs = {name: copy_of(tensors[request.bindings.inputs[name].place]) for name in names}
    return copy_of(tensors[_BOUNDARIES]), {name: x for name, x in inputs.items() if x is not None}
