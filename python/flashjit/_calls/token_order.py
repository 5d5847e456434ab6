"""Refuses a schedule that may not match the order in which tokens were sharded.

A shard is known by its memory. What a model computes from shards carries no mark and may have any
length, so it may be in any order that its ranks have ever used.
"""

import weakref
from collections import defaultdict
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._pytorch.lazy import is_plain


class Order(NamedTuple):
    name: str  # empty if the tokens are in order
    is_named: bool
    is_a_value: bool = False  # it comes from a Sharding


# What each set of ranks has used. Tensors outlive groups and `close`.
_seen: defaultdict[frozenset[int], set[str]] = defaultdict(set)
_ranks: weakref.WeakKeyDictionary[dist.ProcessGroup, frozenset[int]] = weakref.WeakKeyDictionary()
_marks: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[tuple[int, ...], str]]
_marks = weakref.WeakKeyDictionary()  # the order of the tokens along an axis


def of_schedule(schedule: str | None) -> Order:
    is_zigzag = isinstance(schedule, str) and schedule.lower() == "zigzag"
    return Order("zigzag" if is_zigzag else "", schedule is not None)


def _seen_by(group: dist.ProcessGroup) -> set[str]:
    if group not in _ranks:
        _ranks[group] = frozenset(dist.get_process_group_ranks(group))
    return _seen[_ranks[group]]


def _axis(x: Tensor, dim: int) -> tuple[int, ...] | None:
    """It changes when x is written to. None if writes are not counted."""
    counted = is_plain(x) and not x.is_inference()
    return (x.size(dim), x.stride(dim), x._version) if counted else None


def _words(name: str) -> str:
    if not name:
        return "a schedule that keeps the tokens in order"
    return "'zigzag'" if name == "zigzag" else "a balanced sharding"


def note(x: Tensor, dim: int, group: dist.ProcessGroup, order: Order) -> None:
    if order.name or not order.is_named:
        _seen_by(group).add("reordered" if order.name else "default")
    if axis := _axis(x, dim):
        _marks[x.untyped_storage()] = {axis: order.name}


def check(dim: int, group: dist.ProcessGroup, order: Order, **tensors: Tensor) -> None:
    seen = _seen_by(group)
    if not (order.name or "reordered" in seen) or group.size() == 1:  # there is only one order
        return
    # A name is believed, unless it is 'zigzag' and the tokens seem to have been dealt by default.
    doubtful = not order.is_named if "reordered" in seen else "default" in seen
    for name, x in tensors.items():
        known = _marks.get(x.untyped_storage(), {}).get(axis) if (axis := _axis(x, dim)) else None
        if known is None and doubtful and not order.is_a_value:
            made = f"may have been sharded for {_words('') if order.name else 'another order'}"
        elif known is not None and known != order.name:
            made = f"was sharded for {_words(known)}"
        else:
            continue
        given = "another order is given" if order.is_named else "no schedule is given"
        raise InvalidArgument(
            f"{name} {made}, but {given}; name the same schedule or sharding in shard, tokens, "
            "attention and unshard"
        )
