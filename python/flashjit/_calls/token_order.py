"""Refuses a schedule that may not match the order in which tokens were sharded.

A shard is known by its memory. What a model computes from shards carries no mark and may have any
length, so it may be in any order that its ranks have ever used.
"""

import weakref
from collections import defaultdict

import torch
import torch.distributed as dist
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._pytorch.lazy import is_plain

# The schedules of each set of ranks, with None for the default. Tensors outlive groups and `close`.
_seen: defaultdict[frozenset[int], set[str | None]] = defaultdict(set)
_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], bool]]
_marks = weakref.WeakKeyDictionary()  # whether the tokens along an axis are in zigzag order


def _axis(x: Tensor, dim: int) -> tuple[int, ...] | None:
    """It changes when x is written to. None if writes are not counted."""
    counted = is_plain(x) and not x.is_inference()
    return (x.size(dim), x.stride(dim), x._version) if counted else None


def note(x: Tensor, dim: int, group: dist.ProcessGroup, schedule: str | None) -> None:
    _seen[frozenset(dist.get_process_group_ranks(group))].add(schedule)
    if axis := _axis(x, dim):
        _marks[x.untyped_storage()] = {axis: schedule == "zigzag"}


def check(dim: int, group: dist.ProcessGroup, schedule: str | None, **tensors: Tensor) -> None:
    seen, zigzag = _seen[frozenset(dist.get_process_group_ranks(group))], schedule == "zigzag"
    if not (zigzag or "zigzag" in seen) or group.size() == 1:  # there is only one order
        return
    # A name is believed, unless it is 'zigzag' and the tokens seem to have been dealt by default.
    doubtful = schedule is None if "zigzag" in seen else zigzag and None in seen
    for name, x in tensors.items():
        known = _marks.get(x.untyped_storage(), {}).get(axis) if (axis := _axis(x, dim)) else None
        if doubtful if known is None else known != zigzag:
            made = "a schedule that keeps the tokens in order" if zigzag else "'zigzag'"
            given = "no schedule is given" if schedule is None else f"the schedule is {schedule!r}"
            raise InvalidArgument(
                f"{name} {'may have been' if known is None else 'was'} sharded for {made}, but "
                f"{given}; name the same schedule in shard, tokens, attention and unshard"
            )
