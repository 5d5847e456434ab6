"""Attention over one sequence that is spread over the ranks of a torch.distributed group."""

import ctypes
import json
import re
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _world

from flashjit._calls import attention_checks, block_lists, token_order
from flashjit._calls.attention import attention as on_one_device
from flashjit._calls.attention import results
from flashjit._calls.checks import Tensors
from flashjit._calls.expressions import check_bias_shape
from flashjit._calls.options import AttentionOptions, finite_number
from flashjit._calls.passes import ATTENTION
from flashjit._calls.prepared import trained_places
from flashjit._calls.request import Request
from flashjit._errors import InvalidArgument
from flashjit._native.communicator import Communicator, library
from flashjit._native.library import FP8_TYPES, check
from flashjit._native.plans import Extents, shape_class
from flashjit._pytorch.checkpointing import KeepablePasses
from flashjit._pytorch.lazy import all_resolved
from flashjit._pytorch.routes import from_keywords

__all__ = ["attention", "close", "shard", "tokens", "unshard"]

Group = dist.ProcessGroup | None

_TOKEN_AXES = {"bshd": 1, "bhsd": 2, "thd": 0}
_communicators: dict[tuple[dist.ProcessGroup, torch.device], Communicator] = {}


def _member_of(group: Group) -> dist.ProcessGroup:
    if not dist.is_initialized():
        raise InvalidArgument("there is no process group; call init_process_group first")
    chosen = dist.group.WORLD if group is None else group
    if not isinstance(chosen, dist.ProcessGroup):
        raise InvalidArgument(f"group is {group!r}; expected a process group that holds this rank")
    return chosen


def _named(schedule: str | None) -> str:
    return "auto" if schedule is None else schedule


def _ranges(schedule: str, length: int, ranks: int, rank: int) -> list[range]:
    if not isinstance(schedule, str) or "\0" in schedule:
        raise InvalidArgument(f"schedule is {schedule!r}; expected a name such as 'auto'")
    bounds = (ctypes.c_int64 * 4)()
    check(library().flashjit_tokens_of(schedule.encode(), length, ranks, rank, bounds))
    return [range(bounds[0], bounds[1]), range(bounds[2], bounds[3])]


def _rows(x: Tensor, dim: int, group: dist.ProcessGroup, schedule: str) -> Tensor:
    ranges = _ranges(schedule, x.size(dim), group.size(), group.rank())
    return torch.cat([x.narrow(dim, each.start, len(each)) for each in ranges], dim)


def tokens(length: int, *, group: Group = None, schedule: str | None = None) -> Tensor:
    """The positions of the tokens that this rank holds, such as rotary embeddings need."""
    positions: Tensor = shard(torch.arange(length), 0, group=group, schedule=schedule)
    return positions


@torch.compiler.disable  # type: ignore[untyped-decorator]
def shard(x: Tensor, dim: int = 1, *, group: Group = None, schedule: str | None = None) -> Tensor:
    """This rank's tokens of a whole tensor, which has them along `dim`. Sends nothing."""
    members = _member_of(group)
    own = _rows(x, dim, members, _named(schedule))
    token_order.note(own, dim, members, schedule)
    return own


def _refusal_by(rank: int) -> InvalidArgument:
    return InvalidArgument(f"rank {rank} was given a bad argument; see its error")


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dim: int, group: dist.ProcessGroup, given: str | None
    ) -> Tensor:
        schedule, ranks = _named(given), group.size()
        ctx.arguments = dim, group, schedule
        sizes = [torch.empty(1, dtype=torch.int64, device=x.device) for _ in range(ranks)]
        try:
            token_order.check(dim, group, given, x=x)
        except InvalidArgument:
            dist.all_gather(sizes, torch.tensor([-1], device=x.device), group)
            raise
        dist.all_gather(sizes, torch.tensor([x.size(dim)], device=x.device), group)
        lengths = [int(size) for size in sizes]
        if -1 in lengths:
            raise _refusal_by(lengths.index(-1))
        held = [_ranges(schedule, sum(lengths), ranks, rank) for rank in range(ranks)]
        expected = [sum(map(len, ranges)) for ranges in held]
        if lengths != expected:
            raise InvalidArgument(
                f"the ranks hold {lengths} tokens; {schedule!r} expects {expected}"
            )

        own = x.movedim(dim, 0)
        padded = own.new_zeros(max(lengths), *own.shape[1:])
        padded[: len(own)] = own
        parts = [torch.empty_like(padded) for _ in range(ranks)]
        dist.all_gather(parts, padded, group)
        pieces = [
            (tokens.start, piece)
            for part, length, ranges in zip(parts, lengths, held, strict=True)
            for tokens, piece in zip(ranges, part[:length].split([*map(len, ranges)]), strict=True)
        ]
        pieces.sort(key=lambda entry: entry[0])
        return torch.cat([piece.movedim(0, dim) for _, piece in pieces], dim).contiguous()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        dim, group, schedule = ctx.arguments
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return _rows(total, dim, group, schedule), None, None, None


@torch.compiler.disable  # type: ignore[untyped-decorator]
def unshard(x: Tensor, dim: int = 1, *, group: Group = None, schedule: str | None = None) -> Tensor:
    """The whole tensor, on every rank. Its gradient is that of the sum of the ranks' losses."""
    whole: Tensor = _Unshard.apply(x, dim, _member_of(group), schedule)
    return whole


def close() -> None:
    """Drops the communicators that calls have made. The next call makes a new one."""
    _communicators.clear()


def _communicator(group: Group, q: Tensor, timeout: float) -> Communicator:
    if not isinstance(q, Tensor):
        raise InvalidArgument(f"q is a {type(q).__name__}; expected a tensor")
    if finite_number(timeout, "timeout") <= 0:
        raise InvalidArgument(f"timeout is {timeout}; expected seconds above 0")
    key = _member_of(group), q.device
    if key not in _communicators:
        for old in [x for x in _communicators if x[0] not in _world.pg_map]:  # destroyed groups
            del _communicators[old]
        _communicators[key] = Communicator(*key, timeout)
    _communicators[key].set_timeout(timeout)
    return _communicators[key]


def _describe(
    communicator: Communicator, group: Group, schedule: str | None, options: dict[str, Any]
) -> tuple[Request, Extents, Tensors, int]:
    """The request, the whole problem's shape, the tensors, and the places that get a gradient.

    `options` include q, k and v. What one rank refuses is an error on all.
    """
    q, k, v = options["q"], options["k"], options["v"]
    try:
        _ranges(_named(schedule), 0, 1, 0)
        if options.get("out") is not None:
            raise InvalidArgument("distributed attention takes no out=; copy its result")
        if options.get("prepared_mask") is not None:
            raise InvalidArgument("distributed attention takes no prepared_mask; leave it out")
        if options.get("return_max_score"):
            raise InvalidArgument("distributed attention takes no return_max_score; leave it out")
        block_lists.refuse(
            "distributed attention", options.get("indices"), options.get("block_size")
        )
        plain, tensors, numbers = from_keywords(ATTENTION, on_one_device, options)
        tensors = all_resolved(tensors, ATTENTION.names)
        checked, tensors = attention_checks.checked(AttentionOptions(*plain), tensors)
        if q.dtype in FP8_TYPES or any(options.get(f"{x}_descale") is not None for x in "qkv"):
            raise InvalidArgument("distributed attention takes no fp8 tensors and no descales")
        tensors = attention_checks.placed(checked, tensors)
        wanted = attention_checks.gradients(checked, tensors, trained_places(tensors))
        request = attention_checks.request_of((checked, tensors, numbers), wanted, check_bias=False)
        sequences, heads, kv_heads, _, _ = shape_class(request.sizes[:5])
        axis = _TOKEN_AXES[request.sizes.layout]
        token_order.check(axis, _member_of(group), schedule, q=q, k=k, v=v)
    except Exception:
        communicator.all_gather(1, 0, 0)
        raise
    refused, queries, keys = communicator.all_gather(0, q.size(axis), k.size(axis))
    if any(refused):
        raise _refusal_by(refused.index(1))
    if sum(keys) == 0 < sum(queries):
        raise InvalidArgument("no rank has a key; expected at least one")
    batch = sequences if request.sizes.layout == "thd" else len(q)
    if options.get("bias") is not None:
        check_bias_shape(options["bias"], (batch, heads, sum(queries), sum(keys)))
    return request, (batch, heads, kv_heads, sum(queries), sum(keys)), tensors, wanted


@torch.compiler.disable  # type: ignore[untyped-decorator]
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: Group = None,
    schedule: str | None = None,
    overlap: bool = True,
    timeout: float = 300.0,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """`flashjit.attention` over the tokens of all ranks of `group`. Every rank must call it.

    q, k, v and the results hold this rank's tokens, as `shard` gives them. All other tensors are
    whole and the same on every rank, and their gradients are this rank's share of the sum.

    Args:
        group: any process group; all ranks by default. CUDA tensors travel over a NCCL
            communicator of flashjit's own, and CPU tensors over the group.
        schedule: "lightseq", "ring", "ulysses", "zigzag", or "auto" for the one of the first three
            that is predicted to be fastest. Only "zigzag" changes which rank holds which tokens.
            By default "auto", but after "zigzag", computed tensors need a name.
        overlap: whether messages travel while kernels run.
        timeout: the seconds after which waiting for another rank raises PlatformError.
        options: those of `flashjit.attention`.
    """
    communicator = _communicator(group, q, timeout)
    options |= {"q": q, "k": k, "v": v}
    request, shape, tensors, wanted = _describe(communicator, group, schedule, options)
    entry, (_, inputs, scalars, _) = request.entry, request.bindings
    # The schedule skips blocks by the mask's scalars, and its workspace is sized in advance.
    for name in scalars.keys() & re.findall(r"\w+", entry["mask"]):
        entry["scalars"][name]["default"] = scalars[name]
    trained = entry.get("input_gradients", ())
    entry["input_gradients"] = {name: tensors[inputs[name].place].numel() for name in trained}
    plan = communicator.plan_for(json.dumps(entry), shape, _named(schedule), bool(overlap))
    passes = KeepablePasses(plan, request, tensors, wanted, with_lse=True)
    passes.rounds_gradients = False
    given = results(passes.run(tensors, list(scalars.values())), v, return_lse)
    out = given[0] if return_lse else given
    token_order.note(out, _TOKEN_AXES[request.sizes.layout], _member_of(group), _named(schedule))
    return given
