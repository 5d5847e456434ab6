"""What each rank checks of flashjit.distributed. Start it with torchrun, and name the device."""

import os
import sys
import time
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import flashjit
from flashjit import distributed
from flashjit._native.launch import Launcher

DEVICE = sys.argv[1]
SCHEDULES = ("auto", "lightseq", "ring", "zigzag", "ulysses")
LENGTH = 45 if DEVICE == "cpu" else 601


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(*shape).to(DEVICE, dtype).requires_grad_()


def assert_close(actual: Tensor, expected: Tensor, name: str) -> None:
    """Both are rounded to bfloat16, and so are their weights: two roundings of the largest."""
    error = (actual.float() - expected.float()).abs().max()
    assert error <= 2**-6 * expected.abs().max(), f"{name} is off by {error}"


def compare(shape: tuple[int, ...], schedule: str, group: Any = None, **options: Any) -> None:
    """`shape` is that of q without its heads. The whole problem on one device is the reference."""
    where: dict[str, Any] = {"dim": len(shape) - 1, "group": group, "schedule": schedule}
    q, k, v = (random(*shape, heads, 64) for heads in (6, 2, 2))
    shared = [x for x in options.values() if isinstance(x, Tensor) and x.requires_grad]
    dout = random(*q.shape).detach()
    expected = flashjit.attention(q, k, v, **options)
    wanted = torch.autograd.grad(expected, [q, k, v, *shared], dout)

    own = [distributed.shard(x, **where) for x in (q, k, v)]
    out = distributed.attention(*own, group=group, schedule=schedule, timeout=40, **options)
    assert_close(distributed.unshard(out.cpu(), **where), expected.cpu(), f"out of {schedule}")
    shares = torch.autograd.grad(out, [q, k, v, *shared], distributed.shard(dout, **where))
    for place, (share, gradient) in enumerate(zip(shares, wanted, strict=True)):
        total = share.float().cpu()
        dist.all_reduce(total, group=group)
        assert_close(total, gradient.cpu(), f"gradient {place} of {schedule}")


def check_results() -> None:
    sinks = random(6, dtype=torch.float32)
    for schedule in SCHEDULES:
        compare((2, LENGTH), schedule, causal=True, sinks=sinks)
    for left in (3, 30):
        compare((1, LENGTH), "ring", window=(left, 0))
    compare((1, LENGTH), "zigzag", bias=random(6, LENGTH, LENGTH, dtype=torch.float32))
    boundaries = torch.tensor([0, 9, 17, LENGTH], device=DEVICE)
    compare((LENGTH,), "lightseq", causal=True, cu_seqlens_q=boundaries)


def check_hidden_rows() -> None:
    """A finite bias leaves float32's log-sum-exp no room for the number of keys."""
    bias = torch.full((3,), torch.finfo(torch.float32).min, device=DEVICE)
    q, k, v = torch.zeros(3, 1, 3, 2, 64, dtype=torch.bfloat16, device=DEVICE)
    v[:, 2] = 3
    for schedule in SCHEDULES:
        own = [distributed.shard(x, schedule=schedule).clone().requires_grad_() for x in (q, k, v)]
        out = distributed.attention(*own, schedule=schedule, bias=bias)
        out.sum().backward()
        for result in (out, own[2].grad):
            torch.testing.assert_close(result, torch.ones_like(result))


def check_checkpointing(x: Tensor) -> None:
    def block(x: Tensor) -> Any:
        return (
            distributed.attention(x * 2, x, x, schedule="ring", deterministic=True).square().sum()
        )

    x = x.clone().requires_grad_()
    (expected,) = torch.autograd.grad(block(x), x)
    with mock.patch.object(Launcher, "run", autospec=True, side_effect=Launcher.run) as launches:
        loss = checkpoint(block, x, use_reentrant=False, context_fn=flashjit.keep_attention)
        assert_close(torch.autograd.grad(loss, x)[0], expected, "the checkpointed gradient")
    assert launches.call_count == 2


def check_sharding() -> None:
    positions = distributed.tokens(7, schedule="zigzag").double().requires_grad_()
    whole = distributed.unshard(positions, 0, schedule="zigzag")
    assert whole.tolist() == list(range(7))
    (whole * whole).sum().backward()
    assert positions.grad is not None
    assert torch.equal(positions.grad, 2 * dist.get_world_size() * positions)


def check_token_order(rank: int, ranks: int) -> None:
    whole = random(1, 12 * ranks, 2, 64).detach()
    expected = flashjit.attention(whole, whole, whole, causal=True).cpu()

    def attend(x: Tensor, **schedule: str) -> None:
        out = distributed.attention(x, x, x, causal=True, **schedule)
        assert_close(distributed.unshard(out.cpu(), **schedule), expected, f"out of {schedule}")

    def refusal(x: Tensor, function: Any = attend, **schedule: str) -> None:
        with pytest.raises(flashjit.InvalidArgument, match="sharded for"):
            function(x, **schedule)

    # The shards, what is computed from them, and what is picked by their positions.
    for make in (
        lambda schedule: distributed.shard(whole, schedule=schedule),
        lambda schedule: distributed.shard(whole, schedule=schedule) * 1,
        lambda schedule: whole[:, distributed.tokens(whole.shape[1], schedule=schedule)],
    ):
        zigzag = make("zigzag")
        refusal(zigzag)
        attend(zigzag, schedule="zigzag")
        refusal(zigzag)
        refusal(zigzag, schedule="ring")
        refusal(zigzag.cpu(), distributed.unshard)
        attend(whole.tensor_split(ranks, dim=1)[rank])
        del zigzag
        refusal(make("ring"), schedule="zigzag")
        attend(make("auto"))
        both = {schedule: make(schedule) for schedule in ("zigzag", "lightseq")}
        refusal(both["zigzag"])
        for schedule in (*both, *both):
            attend(both[schedule], schedule=schedule)
        del both

    x = distributed.shard(whole, schedule="zigzag" if rank == 1 else "ring")
    for function, given in ((attend, x), (distributed.unshard, x.cpu())):
        with pytest.raises(flashjit.InvalidArgument, match=r"sharded for|rank 1 was given"):
            function(given)


def check_collective_results(x: Tensor) -> None:
    """x is the same on every rank, so any rank's part of what they gather is x."""

    def gathered(part: Tensor) -> Tensor:
        if DEVICE != "cpu":  # gloo gathers on the CPU
            return collectives.AsyncCollectiveTensor(torch.cat([part, part]))[1:2]
        return collectives.all_gather_tensor(part, 0, dist.group.WORLD)[1:2]

    q = x.clone().requires_grad_()
    for attention in (flashjit.attention, distributed.attention):
        expected, actual = attention(q, x, x), attention(q, gathered(x), x)
        assert torch.equal(actual, expected)
        (wanted,) = torch.autograd.grad(expected, q, x, retain_graph=True)
        for out in (expected, actual):
            assert_close(torch.autograd.grad(out, q, gathered(x))[0], wanted, "dq")


def check_destroyed_groups_are_dropped(x: Tensor) -> None:
    counts = set()
    for _ in range(2):
        group = dist.new_group()
        distributed.attention(x, x, x, group=group)
        counts.add(len(distributed._communicators))
        dist.barrier()
        dist.destroy_process_group(group)
    assert len(counts) == 1


def check_subgroups(rank: int, ranks: int) -> None:
    halves = [dist.new_group(list(range(parity, ranks, 2))) for parity in (0, 1)]
    torch.manual_seed(1 + rank % 2)
    compare((2, LENGTH), "zigzag", halves[rank % 2], causal=True, sinks=random(6))


def check_disagreements(rank: int, x: Tensor) -> None:
    def refusal(words: str, q: Tensor = x, **options: Any) -> None:
        with pytest.raises(flashjit.InvalidArgument, match=words):
            distributed.attention(q, q, q, **options)

    distributed.attention(x, x, x, schedule="ring")  # so that one rank calls while another plans
    refusal("ring on rank 0 but zigzag on rank 1", schedule="zigzag" if rank == 1 else "ring")
    refusal("the mask is .* on rank 0 but .* on rank 1", causal=rank == 1)
    refusal("heads is 2 on rank 0 but 1 on rank 1", x[:, :, :1] if rank == 1 else x)
    refusal("tokens; expected", x[:, :4] if rank == 0 else x)
    refusal("layout is 'x'|rank 1 was given a bad argument", layout="x" if rank == 1 else "bshd")
    refusal("does not broadcast", bias=random(16, 16))


def check_dead_peer(rank: int, x: Tensor) -> None:
    dist.barrier()
    if rank == 1:
        os._exit(0)
    start = time.monotonic()
    with pytest.raises(flashjit.PlatformError):
        distributed.attention(x, x, x, schedule="ring", timeout=2)
    assert time.monotonic() - start < 20
    with pytest.raises(flashjit.PlatformError, match="make a new one"):
        distributed.attention(x, x, x, schedule="ring")


def main() -> None:
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = random(1, 16, 2, 64).detach()
    check_results()
    check_hidden_rows()
    check_checkpointing(x)
    check_sharding()
    check_token_order(rank, ranks)
    check_collective_results(x)
    check_destroyed_groups_are_dropped(x)
    check_subgroups(rank, ranks)
    check_disagreements(rank, x)
    if "--dead-peer" in sys.argv:
        check_dead_peer(rank, x)
    else:
        dist.barrier()
        distributed.close()
        dist.destroy_process_group()
    print(f"rank {rank} of {ranks} passed", flush=True)


if __name__ == "__main__":
    main()
