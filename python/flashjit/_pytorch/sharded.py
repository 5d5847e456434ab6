"""DTensors. Each rank attends to its own part of the batch and the heads, and gathers all else."""

import re
from collections.abc import Callable
from typing import Any

from torch import Tensor

from flashjit._calls.prepared import Call, Function
from flashjit._errors import InvalidArgument
from flashjit._pytorch.axes import BATCH, HEAD, WHOLE, Axis, axis_of
from flashjit._pytorch.lazy import name_at
from flashjit._tracing.terms import INT
from flashjit._tracing.trace import number_name

_INDEX_NAMES = {BATCH: "batch", HEAD: "head"}


def is_sharded(tensor: Any) -> bool:
    """Without importing DTensor, which takes a second."""
    return isinstance(tensor, Tensor) and hasattr(tensor, "placements")


def whole(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def by_rows(function: Callable[..., Tensor], x: Any, *tables: Tensor) -> Tensor:
    """For a function of each vector of `x`, and of plain tables whose rows broadcast to it."""
    if not is_sharded(x):
        return function(x, *tables)
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh, cuts = x.device_mesh, [Shard(axis) for axis in range(x.ndim - 1)]
    kept = [how if how in cuts else Replicate() for how in x.placements]
    rows = [DTensor.from_local(y, mesh, run_check=False).expand(*x.shape[:-1], -1) for y in tables]
    operands: list[Any] = [x, *rows]
    local = function(*(y.redistribute(mesh, kept).to_local() for y in operands))
    strides = local.new_empty(x.shape, device="meta").stride()
    return DTensor.from_local(local.contiguous(), mesh, kept, shape=x.shape, stride=strides)


def on_shards(function: Callable[..., Tensor], x: Any, other: Any) -> Tensor:
    """For a function that DTensors do not know, and whose result is laid out as `x` is."""
    if not is_sharded(x):
        return function(x, other)
    local = function(x.to_local(), other.to_local())
    result: Tensor = x.from_local(
        local, x.device_mesh, x.placements, shape=x.shape, stride=x.stride()
    )
    return result


class Shards:
    """How one call is divided over its mesh. A plain tensor counts as replicated."""

    def __init__(self, function: Function, layout: str, tensors: tuple[Any, ...], appends: bool):
        from torch.distributed import tensor as dtensor

        self._dtensor, self._names, self._appends = dtensor, function.names, appends
        self._mesh = next(x for x in tensors if is_sharded(x)).device_mesh
        self._tensors = [self._distributed(x, place) for place, x in enumerate(tensors)]
        self._axes = [
            [axis_of(function, layout, place, x, kind) for kind in (BATCH, HEAD)]
            for place, x in enumerate(tensors)
        ]
        # For BATCH and HEAD: the number of parts, and which of them is this rank's.
        self._parts, self._own = [1, 1], [0, 0]
        self._kinds = [self._cut(axis) for axis in range(self._mesh.ndim)]

    def _distributed(self, x: Any, place: int) -> Any:
        if not is_sharded(x):
            return self._dtensor.DTensor.from_local(x, self._mesh) if isinstance(x, Tensor) else x
        if x.device_mesh != self._mesh:
            raise InvalidArgument(
                f"{name_at(place, self._names)} lies on another mesh than the call's first "
                "DTensor; expected one mesh"
            )
        return x

    def _cut(self, mesh_axis: int) -> int | None:
        """Follows q or a cache that is written, if every tensor then divides evenly."""
        ranks = self._mesh.size(mesh_axis)
        for leader in (0, 1) if self._appends else (0,):
            placement = self._tensors[leader].placements[mesh_axis]
            axis = placement.dim if type(placement) is self._dtensor.Shard else WHOLE
            for kind in (BATCH, HEAD):
                if axis == self._axes[leader][kind] and self._divides(kind, ranks):
                    self._parts[kind] *= ranks
                    self._own[kind] = self._own[kind] * ranks + self._mesh.get_local_rank(mesh_axis)
                    return kind
        return None

    def _divides(self, kind: int, ranks: int) -> bool:
        axes = [each[kind] for each in self._axes]
        if WHOLE in axes:
            return False
        sizes = [x.shape[a] for x, a in zip(self._tensors, axes, strict=True) if a is not None]
        if kind == BATCH and any(size != sizes[0] for size in sizes):  # a cache with spare slots
            return False
        return all(size % (self._parts[kind] * ranks) == 0 for size in sizes)

    def _placements(self, axes: list[Axis], shared: Any) -> tuple[Any, ...]:
        """`shared` stands where the call is cut and the tensor is not."""
        placements = []
        for kind in self._kinds:
            axis = None if kind is None else axes[kind]
            whole = self._dtensor.Replicate() if kind is None else shared
            placements.append(self._dtensor.Shard(axis) if isinstance(axis, int) else whole)
        return tuple(placements)

    def _local(self, place: int) -> Any:
        x, axes = self._tensors[place], self._axes[place]
        if not is_sharded(x):
            return x
        name = name_at(place, self._names)
        wanted = self._placements(axes, self._dtensor.Replicate())
        if self._appends and name.endswith("_cache") and x.placements != wanted:
            raise InvalidArgument(
                f"{name} has the placements {x.placements}, and a cache that is appended to is "
                f"never moved; expected {wanted}, or even shards of the heads for q and the caches"
            )
        of_gradient = self._placements(axes, self._dtensor.Partial())
        return x.redistribute(placements=wanted).to_local(grad_placements=of_gradient)

    def local_call(self, options: Any, numbers: Any) -> Call:
        """Mask and score functions go on seeing the indices of the whole."""
        score, mask, numbers = options.score_mod, options.mask_mod, list(numbers)
        for kind, index in _INDEX_NAMES.items():
            if self._parts[kind] > 1 and index in score + mask:
                shifted = f"({index} + {number_name(len(numbers), INT)})"
                score, mask = (re.sub(rf"\b{index}\b", shifted, x) for x in (score, mask))
                size = self._tensors[0].shape[self._axes[0][kind]] // self._parts[kind]
                numbers.append(self._own[kind] * size)
        tensors = tuple([self._local(place) for place in range(len(self._tensors))])
        return tuple(options._replace(score_mod=score, mask_mod=mask)), tensors, numbers

    def local_seed(self, drawn: Tensor) -> Tensor:
        """Replicas must drop the same weights and parts others, however the ranks were seeded."""
        partial = [self._dtensor.Partial()] * self._mesh.ndim
        shared: Tensor = self._dtensor.DTensor.from_local(drawn, self._mesh, partial).full_tensor()
        part = self._own[BATCH] * self._parts[HEAD] + self._own[HEAD]
        return shared ^ (part << 20)

    def joined(self, results: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        """Takes `Results`."""
        of_lse: list[Axis] = [0, results[1].ndim - 2]
        return tuple(
            [
                self._dtensor.DTensor.from_local(x, self._mesh, self._placements(axes, None))
                for x, axes in zip(results, (self._axes[0], of_lse, of_lse, of_lse), strict=False)
            ]
        )
