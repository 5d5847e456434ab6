"""Which rank holds which tokens, as a value."""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flashjit._calls import checks, expressions
from flashjit._calls.options import MaskMod, Window, whole_number, window_sides
from flashjit._calls.request import captured_scalars, input_geometry
from flashjit._distributed.groups import Group, member_of
from flashjit._errors import InvalidArgument
from flashjit._native.communicator import Ranges, Schedule, choose_sharding, ranges_of
from flashjit._native.library import DTYPE_NAMES, MAX_LENGTH
from flashjit._native.memory import on_host
from flashjit._pytorch import routes
from flashjit._tracing.trace import OPTION_INPUTS, input_name


@dataclass(frozen=True, eq=False)
class Placement:
    """What a Sharding decides. Plans and operators hold this, and so never keep its ticket."""

    group: dist.ProcessGroup
    length: int
    ranges: Ranges
    schedule: Schedule
    order: str  # equal for the placements that deal out the same tokens
    contents: tuple[Tensor, ...]  # host copies of the tensors that its mask read


# An operator takes no objects, so it is given a tensor that holds a key to this.
placements: dict[int, Placement] = {}
_tickets = itertools.count()


def _mask_entry(
    causal: bool, window: Window | None, mask_mod: MaskMod | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A manifest's entry with the scalars' values, and host copies of its inputs."""
    (_, text, _), (_, *captured), numbers = routes.traced((), (torch.empty(0),), None, mask_mod)
    scalars = captured_scalars(numbers)
    sides = (-1, -1) if window is None else window_sides(window)
    mask = expressions.mask_text(scalars, bool(causal), *sides, text)
    inputs = {}
    for number, x in enumerate(captured, len(OPTION_INPUTS)):
        input_geometry(x, number, x.device)
        inputs[input_name(number)] = on_host(x, copy=True)
    entry = {
        "passes": ["forward", "backward"],
        "mask": mask,
        "inputs": {
            name: {"dtype": DTYPE_NAMES[x.dtype], "rank": x.ndim} for name, x in inputs.items()
        },
        "scalars": {name: {"type": type(x).__name__, "default": x} for name, x in scalars.items()},
    }
    return entry, inputs


def _checked_ranges(ranges: Sequence[Sequence[range]], ranks: int) -> Ranges:
    given = tuple(tuple(own) if isinstance(own, (list, tuple)) else (None,) for own in ranges)
    if len(given) != ranks or not all(
        isinstance(x, range) and x.step == 1 for own in given for x in own
    ):
        raise InvalidArgument(
            f"ranges is {ranges!r}; expected a list of ranges with the step 1 for each of {ranks} "
            "ranks"
        )
    return given


class Sharding:
    """Which rank of `group` holds which of `length` tokens. Every rank must make the same one.

    Making one sends nothing and compiles nothing. A balanced one is for one batch and all its
    layers, so give it the mask of those that see the most.

    Args:
        schedule: "balanced" deals the tokens out by the mask's cost. "auto" is the schedule that
            is predicted to be fastest, and needs `heads`. The others go by the length alone.
        causal, window, mask_mod, cu_seqlens: the mask, as `flashjit.attention` takes it.
        batch, heads, kv_heads, head_dim: of the calls. They refine the costs, and matter if the
            mask depends on the batch entry or the head.
        ranges: each rank's tokens, in rising order, for "balanced" to take as they are.
        ulysses_degree: so many neighbouring ranks, such as a node's, divide their tokens' heads
            among them, and act as one rank of the schedule.
    """

    def __init__(
        self,
        length: int,
        *,
        group: Group = None,
        schedule: str = "balanced",
        causal: bool = False,
        window: Window | None = None,
        mask_mod: MaskMod | None = None,
        cu_seqlens: Tensor | None = None,
        batch: int = 1,
        heads: int | None = None,
        kv_heads: int | None = None,
        head_dim: int = 128,
        ranges: Sequence[Sequence[range]] | None = None,
        ulysses_degree: int = 1,
    ) -> None:
        members = member_of(group)
        ranks, length = members.size(), whole_number(length, "length", 1, MAX_LENGTH)
        if schedule == "auto" and heads is None:
            raise InvalidArgument("the schedule 'auto' needs heads, and kv_heads if they are fewer")
        entry, inputs = _mask_entry(causal, window, mask_mod)
        entry["head_dim"] = whole_number(head_dim, "head_dim", 1, MAX_LENGTH)
        if cu_seqlens is not None:
            device = getattr(cu_seqlens, "device", torch.device("cpu"))
            cu_seqlens = on_host(checks.packing((cu_seqlens, None), "", device)[0], copy=True)
            entry["layout"], batch = "thd", max(len(cu_seqlens) - 1, 1)
        if heads is None:  # those of many models
            heads, kv_heads = 32, 8
        sizes = {
            "batch": batch,
            "heads": heads,
            "kv_heads": heads if kv_heads is None else kv_heads,
        }
        shape = (
            *(whole_number(x, name, 1, MAX_LENGTH) for name, x in sizes.items()),
            length,
            length,
        )
        wanted = Schedule(
            schedule,
            whole_number(ulysses_degree, "ulysses_degree", 1, ranks),
            () if ranges is None else _checked_ranges(ranges, ranks),
        )
        name, chosen = choose_sharding(entry, shape, ranks, wanted, cu_seqlens, inputs)
        if name == "balanced":
            kept = Schedule(name, wanted.ulysses_degree, chosen)
            contents = (*inputs.values(), *(() if cu_seqlens is None else (cu_seqlens,)))
            in_order = chosen == ranges_of("auto", length, ranks)
            order = "" if in_order else f"balanced {zlib.crc32(repr(chosen).encode())}"
        else:
            kept, contents = Schedule(name, wanted.ulysses_degree), ()
            order = "zigzag" if name == "zigzag" else ""
        self._placement = Placement(members, length, chosen, kept, order, contents)
        number = next(_tickets)
        placements[number] = self._placement
        with torch.inference_mode(False):
            self._ticket = torch.tensor([number], device="cpu")
        # A backward pass that has saved the ticket may come after the sharding has gone.
        weakref.finalize(self._ticket.untyped_storage(), placements.pop, number).atexit = False

    @property
    def length(self) -> int:
        return self._placement.length

    @property
    def schedule(self) -> str:
        """Never "auto"."""
        return self._placement.schedule.name

    @property
    def ranges(self) -> Ranges:
        """Each rank's tokens, in the order of its tensors' rows."""
        return self._placement.ranges

    def __repr__(self) -> str:
        return f"Sharding({self.length}, schedule={self.schedule!r}, ranges={self.ranges})"


def placement_of(sharding: Sharding | None, group: Group, schedule: str | None) -> Placement | None:
    if sharding is None:
        return None
    if not isinstance(sharding, Sharding):
        raise InvalidArgument(f"sharding is a {type(sharding).__name__}; expected a Sharding")
    if group is not None or schedule is not None:
        raise InvalidArgument("a sharding has its own group and schedule; leave those out")
    return sharding._placement
