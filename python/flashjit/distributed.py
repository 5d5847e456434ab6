"""Attention over one sequence that is spread over the ranks of a torch.distributed group."""

import os
import zlib
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from flashjit._calls import block_lists, token_order
from flashjit._calls.attention import attention as on_one_device
from flashjit._calls.attention import results
from flashjit._calls.checks import Tensors
from flashjit._calls.options import finite_number, layout_of
from flashjit._calls.passes import ATTENTION
from flashjit._distributed import calls, groups, operators
from flashjit._distributed.groups import Group, member_of, refusal_by
from flashjit._distributed.sharding import Sharding, placement_of
from flashjit._errors import InvalidArgument
from flashjit._native.communicator import Ranges, ranges_of
from flashjit._pytorch import routes
from flashjit._tracing.mods import NO_MODS

__all__ = ["Sharding", "attention", "close", "shard", "tokens", "unshard"]

# NCCL then starts the kernels of all of a GPU's communicators in the order of the calls, which is
# the same on every rank. Without that, PyTorch's and ours could wait for each other.
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

_DEFAULTS: dict[str, Any] = dict(on_one_device.__kwdefaults__ or {})
_NOT_TAKEN = {
    "out": "out=; copy its result",
    "prepared_mask": "prepared_mask; leave it out",
    "return_max_score": "return_max_score; leave it out",
}


class _Deal:
    """The tokens of a sharding, or of a schedule's name on a group."""

    def __init__(self, sharding: Sharding | None, group: Group, schedule: str | None) -> None:
        self._placement = placement = placement_of(sharding, group, schedule)
        self.group = member_of(group) if placement is None else placement.group
        self.name = "auto" if schedule is None else schedule
        self.order = calls.order_of(placement, schedule)

    def ranges(self, length: int) -> Ranges:
        if self._placement is None:
            return ranges_of(self.name, length, self.group.size())
        if length != self._placement.length:
            raise InvalidArgument(
                f"there are {length} tokens; the sharding is for {self._placement.length}"
            )
        return self._placement.ranges

    def rows(self, x: Tensor, dim: int) -> Tensor:
        own = self.ranges(x.size(dim))[self.group.rank()] or (range(0),)
        return torch.cat([x.narrow(dim, each.start, len(each)) for each in own], dim)


def tokens(
    length: int | None = None,
    *,
    sharding: Sharding | None = None,
    group: Group = None,
    schedule: str | None = None,
) -> Tensor:
    """The positions of the tokens that this rank holds, such as rotary embeddings need."""
    if length is None:
        if not isinstance(sharding, Sharding):
            raise InvalidArgument("tokens needs a length or a sharding")
        length = sharding.length
    where: dict[str, Any] = {"sharding": sharding, "group": group, "schedule": schedule}
    positions: Tensor = shard(torch.arange(length), 0, **where)
    return positions


@torch.compiler.disable  # type: ignore[untyped-decorator]
def shard(
    x: Tensor,
    dim: int = 1,
    *,
    sharding: Sharding | None = None,
    group: Group = None,
    schedule: str | None = None,
) -> Tensor:
    """This rank's tokens of a whole tensor, which has them along `dim`. Sends nothing."""
    deal = _Deal(sharding, group, schedule)
    own = deal.rows(x, dim)
    token_order.note(own, dim, deal.group, deal.order)
    return own


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, deal: _Deal) -> Tensor:
        group = deal.group
        ctx.arguments = dim, deal
        notes = [torch.empty(2, dtype=torch.int64, device=x.device) for _ in range(group.size())]
        try:
            token_order.check(dim, group, deal.order, x=x)
        except InvalidArgument:
            dist.all_gather(notes, torch.tensor([-1, 0], device=x.device), group)
            raise
        order = zlib.crc32(deal.order.name.encode())
        dist.all_gather(notes, torch.tensor([x.size(dim), order], device=x.device), group)
        lengths, orders = torch.stack(notes).T.tolist()
        if -1 in lengths:
            raise refusal_by(lengths.index(-1))
        if len(set(orders)) > 1:
            raise InvalidArgument("the ranks disagree; name the same schedule or sharding on all")
        held = deal.ranges(sum(lengths))
        expected = [sum(map(len, ranges)) for ranges in held]
        if lengths != expected:
            raise InvalidArgument(f"the ranks hold {lengths} tokens; expected {expected}")

        own = x.movedim(dim, 0)
        padded = own.new_zeros(max(lengths), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in lengths]
        dist.all_gather(parts, padded, group)
        whole = x.new_empty((*x.shape[:dim], sum(lengths), *x.shape[dim:][1:]))
        for part, ranges in zip(parts, held, strict=True):
            pieces = part[: sum(map(len, ranges))].split([*map(len, ranges)]) if ranges else ()
            for each, piece in zip(ranges, pieces, strict=True):
                whole.narrow(dim, each.start, len(each)).copy_(piece.movedim(0, dim))
        return whole

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, deal = ctx.arguments
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=deal.group)
        return deal.rows(total, dim), None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unshard(
    x: Tensor,
    dim: int = 1,
    *,
    sharding: Sharding | None = None,
    group: Group = None,
    schedule: str | None = None,
) -> Tensor:
    """The whole tensor, on every rank. Its gradient is that of the sum of the ranks' losses."""
    whole: Tensor = _Unshard.apply(x, dim, _Deal(sharding, group, schedule))
    return whole


def close() -> None:
    """Drops the communicators that calls have made. The next call makes a new one."""
    groups.communicators.clear()


def _spelled(
    q: Tensor, k: Tensor, v: Tensor | None, options: dict[str, Any]
) -> tuple[Any, Tensors]:
    for name, value in options.items():
        if name not in _DEFAULTS:
            raise TypeError(f"attention() got an unexpected keyword argument {name!r}")
        if name in _NOT_TAKEN and value is not None and value is not False:
            raise InvalidArgument(f"distributed attention takes no {_NOT_TAKEN[name]}")
    block_lists.refuse("distributed attention", options.get("indices"), options.get("block_size"))
    return routes.untraced(ATTENTION, {**_DEFAULTS, **options, "q": q, "k": k, "v": v})


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    sharding: Sharding | None = None,
    group: Group = None,
    schedule: str | None = None,
    overlap: bool = True,
    timeout: float = 300.0,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`flashjit.attention` over the tokens of all ranks. Every rank must call it.

    q, k, v and the results hold this rank's tokens, as `shard` gives them. All other tensors are
    whole and the same on every rank, and their gradients are this rank's share of the sum.

    Args:
        sharding: which rank holds which tokens. With it, calls on GPUs only enqueue. Without it,
            each call waits to learn the other ranks' lengths.
        group: without a sharding, any process group; all ranks by default. CUDA tensors travel
            over a NCCL communicator of flashjit's own, and CPU tensors over the group.
        schedule: without a sharding, "lightseq", "ring", "ulysses", "zigzag", or "auto" for the one
            of the first three that is predicted to be fastest. By default "auto", but once tokens
            have been reordered, computed tensors need a name.
        overlap: whether messages travel while kernels run.
        timeout: the seconds after which a call that waits for another rank fails.
        options: those of `flashjit.attention`.
    """
    if not isinstance(q, Tensor):
        raise InvalidArgument(f"q is a {type(q).__name__}; expected a tensor")
    timeout = finite_number(timeout, "timeout")
    if timeout <= 0:
        raise InvalidArgument(f"timeout is {timeout}; expected seconds above 0")
    placement = placement_of(sharding, group, schedule)
    mods = options.get("score_mod"), options.get("mask_mod")
    ticket = None if sharding is None else sharding._ticket
    if is_dynamo_compiling():
        plain, tensors = _spelled(q, k, v, options)
        named = ticket, "" if group is None else group.group_name, schedule or "", overlap, timeout
        if mods[0] is None and mods[1] is None:
            given = operators.attention(plain + NO_MODS, tensors, (), *named)
        else:
            from flashjit._pytorch.dynamo import call_operator

            given = call_operator("distributed", plain, tensors, *mods, named)
        return results(given, tensors[2].shape[-1], return_lse)

    members = member_of(group) if placement is None else placement.group
    site = calls.Site(placement, members, schedule, bool(overlap), timeout, q.device)
    is_watched = routes.is_watched()
    with site.refusing():
        call = routes.traced(*_spelled(q, k, v, options), *mods)
        if is_watched:
            calls.checked(call)
    if is_watched:
        named = ticket, members.group_name, schedule or "", bool(overlap), timeout
        given = operators.attention(*call, *named)
    else:
        passes, tensors = site.prepared(call)
        given = passes.run(tensors, call[2])
    given = results(given, call[1][2].shape[-1], return_lse)
    layout = layout_of(options.get("layout", "bshd"), options.get("cu_seqlens_q") is not None)
    out = given[0] if return_lse else given
    token_order.note(
        out, calls.TOKEN_AXES[layout], members, calls.order_of(placement, schedule or "auto")
    )
    return given
