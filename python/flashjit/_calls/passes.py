"""The two passes of a prepared attention call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls import attention_checks as _call
from flashjit._calls.attention_checks import MEMBERS, SINKS
from flashjit._calls.options import AttentionOptions
from flashjit._calls.prepared import Results, Steps, Tensors, signature
from flashjit._calls.request import Description, views_of
from flashjit._native import memory as _memory
from flashjit._native.launch import Launcher, View
from flashjit._native.memory import Geometry, aligned, dense, dense_like, geometry_of
from flashjit._native.plans import Plan, plan_for
from flashjit._pytorch.lazy import all_resolved, resolved
from flashjit._tracing.trace import OPTION_INPUTS

_NAMES = (*MEMBERS, *OPTION_INPUTS)
# What follows a call's tensors in each pass.
_RESULTS = ("dropout_seed", "out", "lse", "lse_residual")
_INCOMING = ("dout", "dlse")
_SEED = dense((2,), torch.int64)
_MOST_BACKWARD_SIGNATURES = 8


def draw_dropout_seed(device: torch.device) -> Tensor:
    """Drawn on the device by PyTorch's generator, which a CUDA graph advances at each replay."""
    return torch.randint(2**63 - 1, _SEED.shape, device=device)


def gradient_places(wanted: int) -> list[int]:
    """The tensors that the backward pass gives a gradient for: q, k, v, and those wanted."""
    return [0, 1, 2, *(place for place in range(SINKS, wanted.bit_length()) if wanted >> place & 1)]


def gradient_geometry(tensors: Tensors, place: int) -> Geometry:
    """Autograd rounds the fp32 ones."""
    tensor = tensors[place]
    return dense_like(tensor) if place < SINKS else dense(tensor.shape, torch.float32)


class Passes:
    def __init__(
        self, plan: Plan, description: Description, tensors: Tensors, wanted: int, with_lse: bool
    ) -> None:
        request, _, sizes = self._description = description
        self._plan = plan
        self._gpu = request.device.index
        self._out = dense(
            (*tensors[0].shape[:-1], sizes.value_head_dim), _call.output_type(tensors)
        )
        self._lse = dense(sizes.lse_shape(), torch.float32) if with_lse or wanted else None
        self.drops = request.variant.dropout != 0
        self.gradient_places = gradient_places(wanted) if wanted else []

        members = self._members(tensors)
        results = (_SEED if self.drops else None, self._out, self._lse, self._lse)
        for place, (name, geometry) in enumerate(zip(_RESULTS, results, strict=True), len(tensors)):
            if geometry is not None:
                members[name] = View(place, geometry)
        self._forward = Launcher(plan, "forward", self._gpu, description.bindings, members)
        # By signature: hooks may give saved tensors back with other strides, and dout has its own.
        self._backward: dict[Any, tuple[Launcher, list[Geometry], list[int]]] = {}

    def _members(self, tensors: Tensors) -> dict[str, View | int]:
        members = views_of(MEMBERS, tensors, self._description.sizes)
        if "cu_seqlens_q" in members:
            members.setdefault("cu_seqlens_k", members["cu_seqlens_q"])
        return members

    def forward(self, tensors: Tensors, numbers: Sequence[float], seed: Tensor | None) -> Results:
        results = _memory.allocate_results(self._out, self._lse, self._gpu)
        self._forward.run((*tensors, seed, *results), numbers)
        return results

    def backward(
        self, saved: Tensors, numbers: Sequence[float], dout: Tensor | None, dlse: Tensor | None
    ) -> list[Tensor]:
        """`saved` holds the call's tensors, the seed and the results. Follows `gradient_places`."""
        dout = torch.zeros_like(saved[-3]) if dout is None else dout
        dlse = None if dlse is None else resolved(dlse, "dlse").contiguous()
        given = (*saved, aligned(resolved(dout, "dout")), dlse)
        ready = self._backward.get(signature(given))
        if ready is None:  # hooks may also give a saved tensor back as a subclass
            given = all_resolved(given, ("a saved tensor",) * len(given))
            ready = self._backward.get(signature(given)) or self._prepare_backward(given)
            if len(self._backward) >= _MOST_BACKWARD_SIGNATURES:
                self._backward.clear()
            self._backward[signature(given)] = ready
        launcher, geometries, unwritten = ready
        gradients = [_memory.allocate(geometry, self._gpu) for geometry in geometries]
        launcher.run((*given, *gradients), numbers)
        for index in unwritten:
            gradients[index].zero_()
        return gradients

    def _prepare_backward(self, given: Tensors) -> tuple[Launcher, list[Geometry], list[int]]:
        """Also the gradients that nothing writes, since simplifying dropped their inputs."""
        bindings, names = self._description.bindings, (*_RESULTS, *_INCOMING)
        members = self._members(given)
        for place, name in enumerate(names, len(given) - len(names)):
            if given[place] is not None:
                members[name] = View(place, geometry_of(given[place]))
        inputs = [
            View(place, geometry_of(given[place])) if given[place].ndim else View(place, geometry)
            for place, geometry in bindings.inputs
        ]
        indices = {place: index for index, place in enumerate(self.gradient_places)}
        geometries = [gradient_geometry(given, place) for place in indices]
        for place, index in indices.items():
            if place < len(MEMBERS):
                members[f"d{MEMBERS[place]}"] = View(len(given) + index, geometries[index])
        of_inputs = {
            i: View(len(given) + indices[place], dense(geometry.shape, torch.float32))
            for i, (place, geometry) in enumerate(inputs)
            if place in indices
        }
        written = dict(self._plan.input_gradients)
        unwritten = [view.place - len(given) for i, view in of_inputs.items() if i not in written]
        bindings = bindings._replace(inputs=inputs)
        launcher = Launcher(self._plan, "backward", self._gpu, bindings, members, of_inputs)
        return launcher, geometries, unwritten


def _prepare(
    options: AttentionOptions,
    tensors: Tensors,
    numbers: Sequence[float],
    trained: int,
    with_lse: bool,
) -> Passes:
    wanted = _call.wanted_gradients(options, tensors, trained)
    description = _call.describe(options, tensors, numbers, wanted)
    return Passes(plan_for(description.request), description, tensors, wanted, with_lse)


STEPS = Steps(AttentionOptions, _NAMES, (), _call.checked, _call.placed, _call.placement, _prepare)
