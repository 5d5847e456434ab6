"""Prepared calls: they allocate their results and launch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flashjit._calls import attention_checks, decode_checks
from flashjit._calls.attention_checks import MEMBERS, SINKS
from flashjit._calls.checks import Tensors
from flashjit._calls.options import AttentionOptions, DecodeOptions
from flashjit._calls.out import check_out
from flashjit._calls.prepared import Function, Results, plan_for, recogniser, signature
from flashjit._calls.prepared_mask import PreparedMask
from flashjit._calls.request import Checked, Request, describe, views_of
from flashjit._errors import InvalidArgument
from flashjit._native import memory
from flashjit._native.launch import Launcher, MaskLauncher, MaskTable, View
from flashjit._native.memory import Geometry, aligned, dense, dense_like, geometry_of, is_aligned
from flashjit._native.plans import Plan, is_capturing
from flashjit._pytorch.autograd import record
from flashjit._pytorch.lazy import all_resolved, resolved

# What follows a call's tensors in each pass.
_RESULTS = ("dropout_seed", "out", "lse", "lse_residual")
_INCOMING = ("dout", "dlse")
_SEED = dense((2,), torch.int64)
_MOST_LAUNCHERS = 8
_Backward = tuple[Launcher, list[Geometry], list[int]]


def draw_dropout_seed(device: torch.device) -> Tensor:
    """Drawn on the device by PyTorch's generator, which a CUDA graph advances at each replay."""
    return torch.randint(2**63 - 1, _SEED.shape, device=device)


def gradient_places(wanted: int, values_in_keys: bool) -> list[int]:
    """The tensors that the backward pass gives a gradient for: q, k, a v, and those wanted."""
    others = [place for place in range(SINKS, wanted.bit_length()) if wanted >> place & 1]
    return [0, 1, *others] if values_in_keys else [0, 1, 2, *others]


def gradient_geometry(tensors: Tensors, place: int, rounded: bool = True) -> Geometry:
    """Autograd rounds the fp32 ones. The library does it for a 16-bit bias, which may be large."""
    tensor = tensors[place]
    if place < SINKS:
        return dense_like(tensor)
    is_own_type = rounded and tensor.ndim > 1 and tensor.element_size() == 2
    return dense(tensor.shape, tensor.dtype if is_own_type else torch.float32)


def _members(tensors: Tensors, request: Request) -> dict[str, View | int]:
    seen = attention_checks.as_the_library_sees(request.entry["values_in_keys"], tensors)
    members = views_of(MEMBERS, seen, request.sizes)
    if "cu_seqlens_q" in members:
        members.setdefault("cu_seqlens_k", members["cu_seqlens_q"])
    return members


class _Forward:
    """The pass that gives the `Results`."""

    def __init__(
        self,
        plan: Plan,
        request: Request,
        tensors: Tensors,
        members: dict[str, View | int],
        dtype: torch.dtype,
        with_lse: bool,
    ) -> None:
        entry, device, sizes, bindings = self.request = request
        self._plan, self._gpu, self._drops = plan, device.index, "dropout" in entry
        self._out = seen = dense((*tensors[0].shape[:-1], sizes.value_head_dim), dtype)
        if len(seen.shape) > 4:  # the library sees no groups
            seen = dense((*seen.shape[:2], sizes.heads, sizes.value_head_dim), dtype)
        rows = dense(sizes.lse_shape(), torch.float32)
        self._lse = rows if with_lse else None
        self._max_score = rows if "max_score" in entry else None
        results = (_SEED if self._drops else None, seen, self._lse, self._lse, self._max_score)
        named = zip((*_RESULTS, "max_score"), results, strict=True)
        for place, (name, geometry) in enumerate(named, len(tensors)):
            if geometry is not None:
                members[name] = View(place, geometry)
        self._launcher_with = partial(Launcher, plan, entry["passes"][0], self._gpu, bindings)
        self._launcher, self._members = self._launcher_with(members), members
        self._launchers = {self._out.strides: self._launcher}  # by the strides of a given `out`

    def forward(
        self,
        tensors: Tensors,
        numbers: Sequence[float],
        seed: Tensor | None,
        out: Tensor | None = None,
        check: bool = False,
        mask: PreparedMask | None = None,
    ) -> Results:
        lse, gpu = self._lse, self._gpu
        if out is not None and (launcher := self._launcher_into(out, len(tensors) + 1)):
            increment_version(out)
        else:
            launcher, out = self._launcher, memory.allocate(self._out, gpu)
        results: Results
        results = out, lse and memory.allocate(lse, gpu), lse and memory.allocate(lse, gpu)
        if self._max_score:
            results += (memory.allocate(self._max_score, gpu),)
        table = None if mask is None else mask._table_for(tensors)
        launcher.run((*tensors, seed, *results), numbers, check, table)
        return results

    def _launcher_into(self, out: Tensor, place: int) -> Launcher | None:
        """None if the kernels cannot write `out` where it lies."""
        shape, _, dtype = self._out
        check_out(out, shape, dtype, self.request.device)
        if not is_aligned(out) or (out.ndim > 4 and out.stride() != self._out.strides):
            return None
        launcher = self._launchers.get(out.stride())
        if launcher is None:
            launcher = self._launcher_with(self._members | {"out": View(place, geometry_of(out))})
            if len(self._launchers) < _MOST_LAUNCHERS:
                self._launchers[out.stride()] = launcher
        return launcher


class DecodePass(_Forward):
    def __init__(self, call: Checked[DecodeOptions], trained: int, with_lse: bool) -> None:
        options, tensors, numbers = call
        decode_checks.check_gradients(options, tensors, trained)
        sizes, dtype = decode_checks.measure(options, tensors), decode_checks.output_type(tensors)
        seen = decode_checks.as_the_library_sees(options.layout, tensors)
        call = options, seen, numbers
        request = describe(call, decode_checks.FIRST_INPUT, sizes, ["decode"], check_bias=True)
        members = views_of(decode_checks.MEMBERS, seen, sizes)
        members["halves"] = not options.rotary_interleaved
        members["fixed_queries"] = not options.rotary_advance_queries
        super().__init__(plan_for(request), request, tensors, members, dtype, with_lse)
        self._check, self._appends = options.check, "k_new" in members

    def run(self, tensors: Tensors, numbers: Sequence[float], out: Tensor | None = None) -> Results:
        if self._check and is_capturing(self.request.device):
            raise InvalidArgument(
                "check=True waits for the device, which a CUDA graph cannot capture; check in a "
                "call outside the capture"
            )
        results = self.forward(tensors, numbers, None, out, self._check)
        if self._appends:  # so that autograd notices if it has saved the cache
            increment_version(tensors[1 : 2 if tensors[2] is None else 3])
        return results


class Passes(_Forward):
    """Both passes of `attention`."""

    rounds_gradients = True  # a distributed call adds to them, and so needs fp32

    def __init__(
        self, plan: Plan, request: Request, tensors: Tensors, wanted: int, with_lse: bool
    ) -> None:
        members, dtype = _members(tensors, request), attention_checks.output_type(tensors)
        super().__init__(plan, request, tensors, members, dtype, with_lse or wanted != 0)
        self._gradient_places = (
            gradient_places(wanted, request.entry["values_in_keys"]) if wanted else []
        )
        # By signature: hooks may give saved tensors back with other strides, and dout has its own.
        self._backward: dict[Any, _Backward] = {}
        self._usual: tuple[Callable[..., bool], _Backward] | None = None  # is quicker to recognise
        self.only_out = not (with_lse or self._max_score)

    def run(
        self,
        tensors: Tensors,
        numbers: Sequence[float],
        out: Tensor | None = None,
        mask: PreparedMask | None = None,
    ) -> Results:
        """The forward pass, which autograd records if a gradient is wanted."""
        seed = draw_dropout_seed(tensors[0].device) if self._drops else None
        if not self._gradient_places:
            if out is not None and out.shape[-1:] != self._out.shape[-1:]:
                out = None  # the head size may have been padded
            return self.forward(tensors, numbers, seed, out, False, mask)
        differentiable = [tensors[place] for place in self._gradient_places]
        recorded = record((self, tensors, numbers, seed, mask), *differentiable)
        results: Results = (recorded, None, None) if self.only_out else recorded
        return results

    def prepare_mask(self, tensors: Tensors, numbers: Sequence[float]) -> MaskTable:
        members = _members(tensors, self.request)
        seed = memory.allocate(_SEED, self._gpu) if self._drops else None  # checked, and not read
        if seed is not None:
            members["dropout_seed"] = View(len(tensors), _SEED)
        launcher = MaskLauncher(self._plan, "forward", self._gpu, self.request.bindings, members)
        launcher.run((*tensors, seed), numbers)
        return launcher.table

    def backward(
        self,
        saved: Tensors,
        numbers: Sequence[float],
        dout: Tensor | None,
        dlse: Tensor | None,
        mask: PreparedMask | None = None,
    ) -> list[Tensor]:
        """`saved` holds the call's tensors, the seed and the results. Follows `gradient_places`."""
        given, usual = (*saved, dout, dlse), self._usual
        if (
            usual is not None
            and dout is not None
            and dlse is None
            and usual[0](*[x for x in given if x is not None])
            and dout.data_ptr() % memory.ALIGNMENT_BYTES == 0
        ):
            launcher, geometries, unwritten = usual[1]
        else:
            given, (launcher, geometries, unwritten) = self._backward_for(saved, dout, dlse)
        gradients = [memory.allocate(geometry, self._gpu) for geometry in geometries]
        table = None if mask is None else mask._table_for(given)
        launcher.run((*given, *gradients), numbers, False, table)
        for index in unwritten:
            gradients[index].zero_()
        return gradients

    def _backward_for(
        self, saved: Tensors, dout: Tensor | None, dlse: Tensor | None
    ) -> tuple[Tensors, _Backward]:
        dout = torch.zeros_like(saved[-3]) if dout is None else dout
        dlse = None if dlse is None else resolved(dlse, "dlse").contiguous()
        given = (*saved, aligned(resolved(dout, "dout")), dlse)
        ready = self._backward.get(signature(given))
        if ready is None:  # hooks may also give a saved tensor back as a subclass
            given = all_resolved(given, ("a saved tensor",) * len(given))
            ready = self._backward.get(signature(given)) or self._prepare_backward(given)
            if len(self._backward) >= _MOST_LAUNCHERS:
                self._backward.clear()
            self._backward[signature(given)] = ready
            if dlse is None:
                self._usual = recogniser([x for x in given if x is not None]), ready
        return given, ready

    def _prepare_backward(self, given: Tensors) -> _Backward:
        """Also the gradients that nothing writes, since simplifying dropped their inputs."""
        bindings, names = self.request.bindings, (*_RESULTS, *_INCOMING)
        members = _members(given, self.request)
        for place, name in enumerate(names, len(given) - len(names)):
            if given[place] is not None:
                members[name] = View(place, geometry_of(given[place]))
        inputs = {
            name: View(place, geometry_of(given[place]) if given[place].ndim else geometry)
            for name, (place, geometry) in bindings.inputs.items()
        }
        indices = {place: index for index, place in enumerate(self._gradient_places)}
        geometries = [gradient_geometry(given, place, self.rounds_gradients) for place in indices]
        for place, index in indices.items():
            if place < len(MEMBERS):
                members[f"d{MEMBERS[place]}"] = View(len(given) + index, geometries[index])
        dinputs = {
            name: View(
                len(given) + indices[place], dense(geometry.shape, geometries[indices[place]].dtype)
            )
            for name, (place, geometry) in inputs.items()
            if place in indices
        }
        written = self._plan.slots["dinputs"]
        unwritten = [x.place - len(given) for name, x in dinputs.items() if name not in written]
        bindings = bindings._replace(inputs=inputs)
        launcher = Launcher(self._plan, "backward", self._gpu, bindings, members, dinputs)
        return launcher, geometries, unwritten


def _prepare(call: Checked[AttentionOptions], trained: int, with_lse: bool) -> Passes:
    options, tensors, _ = call
    wanted = attention_checks.gradients(options, tensors, trained)
    request = attention_checks.request_of(call, wanted)
    return Passes(plan_for(request), request, tensors, wanted, with_lse)


ATTENTION = Function("attention", AttentionOptions, attention_checks, _prepare)
DECODE = Function("decode", DecodeOptions, decode_checks, DecodePass)
