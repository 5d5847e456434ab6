"""Remembers the order in which tokens were sharded, so that a schedule with another is refused.

A shard itself is known by its memory. What a model computes from shards carries no mark, so there
the orders in which shards of its length were last made have to stand for it.
"""

import functools
import weakref
from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._pytorch.lazy import is_plain

_IN_ORDER, _ZIGZAG = "a schedule that keeps the tokens in order", "the schedule 'zigzag'"


class _History:
    """Of the shards with one number of tokens. A round of sharding ends when they are used."""

    def __init__(self) -> None:
        self.round: set[str] = set()
        self.has_ended = False
        self.awaited: set[str] = set()  # those of the round that no call has used yet
        self.used: str | None = None  # by the last call
        self.latest: str | None = None  # made or used
        self.alive: weakref.WeakKeyDictionary[torch.UntypedStorage, str]
        self.alive = weakref.WeakKeyDictionary()

    def make(self, order: str) -> None:
        if self.has_ended:
            self.round, self.awaited, self.has_ended = set(), set(), False
        self.round.add(order)
        if order != self.used:  # otherwise it may be for the last call, as its dout is
            self.awaited.add(order)
        self.latest = order

    def use(self, order: str) -> None:
        self.round.add(order)
        self.awaited.discard(order)
        self.used = self.latest = order

    def allows(self, order: str, named: bool) -> bool:
        """Where both orders are about, a schedule that the caller names is believed."""
        if not named:
            return self.latest != _ZIGZAG and _ZIGZAG not in self.awaited
        return order in self.round or (not self.awaited and order in self.alive.values())


@functools.lru_cache(maxsize=1024)
def _history(ranks: tuple[int, ...], tokens: int) -> _History:
    return _History()


forget = _history.cache_clear


def _history_of(x: Tensor, dim: int, group: dist.ProcessGroup) -> _History:
    return _history(tuple(dist.get_process_group_ranks(group)), x.size(dim))


def _order_of(schedule: str | None, group: dist.ProcessGroup) -> str:
    return _ZIGZAG if schedule == "zigzag" and group.size() > 1 else _IN_ORDER


def _is_run_of_whole(x: Tensor, dim: int, ranks: int) -> bool:
    """Whether x is a view such as `tensor_split` gives."""
    whole = x._base
    if whole is None or whole.stride() != x.stride():
        return False
    return abs(whole.size(dim) - ranks * x.size(dim)) < ranks


def note(shard: Tensor, dim: int, group: dist.ProcessGroup, schedule: str) -> None:
    history, order = _history_of(shard, dim, group), _order_of(schedule, group)
    history.make(order)
    if is_plain(shard):
        history.alive[shard.untyped_storage()] = order


def check(
    tensors: Mapping[str, Tensor], dim: int, group: dist.ProcessGroup, schedule: str | None
) -> None:
    """`schedule` is None if the caller has not named one."""
    order = _order_of(schedule, group)
    histories = [_history_of(x, dim, group) for x in tensors.values()]
    for (name, x), history in zip(tensors.items(), histories, strict=True):
        history.has_ended = True
        if history.latest is None or x.size(dim) == 0:
            continue
        known = history.alive.get(x.untyped_storage()) if is_plain(x) else None
        if known is None and order == _IN_ORDER and _is_run_of_whole(x, dim, group.size()):
            known = order
        if known == order or (known is None and history.allows(order, schedule is not None)):
            continue
        made = _IN_ORDER if order == _ZIGZAG else _ZIGZAG
        source = "was" if known else f"has {x.size(dim)} tokens, and so many were last"
        given = "no schedule is given" if schedule is None else f"the schedule is {schedule!r}"
        raise InvalidArgument(
            f"{name} {source} sharded for {made}, but {given}; give shard, tokens, attention and "
            "unshard the same schedule, or call tokens with it after sharding by other means"
        )
    for history in histories:
        if history.latest is not None:  # a call alone proves nothing about the order
            history.use(order)
