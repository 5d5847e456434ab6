"""What each rank checks of flashjit.distributed. Start it with torchrun, and name the device."""

import gc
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
from flashjit._calls import token_order
from flashjit._distributed import groups
from flashjit._distributed.sharding import placements
from flashjit._native.communicator import Communicator
from flashjit._native.launch import Launcher

DEVICE = sys.argv[1]
SCHEDULES = ("auto", "lightseq", "ring", "zigzag", "ulysses")
LENGTH = 45 if DEVICE == "cpu" else 601
# So few tokens would otherwise stay in order, since fetching keys would cost more than it gains.
CHEAP_KEYS = {"heads": 32, "kv_heads": 1}


def random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(*shape).to(DEVICE, dtype).requires_grad_()


def assert_close(actual: Tensor, expected: Tensor, name: str) -> None:
    """Both are rounded to bfloat16, and so are their weights: two roundings of the largest."""
    error = (actual.float() - expected.float()).abs().max()
    assert error <= 2**-6 * expected.abs().max(), f"{name} is off by {error}"


def compare(
    shape: tuple[int, ...],
    schedule: Any,
    group: Any = None,
    attend: Any = distributed.attention,
    dim: int = 64,
    **options: Any,
) -> None:
    """`shape` is that of q without its heads. The whole problem on one device is the reference."""
    deal = (
        {"group": group, "schedule": schedule}
        if isinstance(schedule, str)
        else {"sharding": schedule}
    )
    where: dict[str, Any] = {"dim": len(shape) - 1, **deal}
    qkv = [random(*shape, heads, dim) for heads in (6, 2, 2)[: 3 - ("value_head_dim" in options)]]
    shared = [x for x in options.values() if isinstance(x, Tensor) and x.requires_grad]
    expected = flashjit.attention(*qkv, **options)
    dout = random(*expected.shape).detach()
    wanted = torch.autograd.grad(expected, [*qkv, *shared], dout)

    own = [distributed.shard(x, **where) for x in qkv]
    out = attend(*own, **deal, timeout=40, **options)
    assert_close(distributed.unshard(out.cpu(), **where), expected.cpu(), f"out of {schedule}")
    shares = torch.autograd.grad(out, [*qkv, *shared], distributed.shard(dout, **where))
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


def check_values_in_keys() -> None:
    latent: dict[str, Any] = {"dim": 576, "value_head_dim": 512, "causal": True}
    for schedule in SCHEDULES[1:]:
        compare((1, LENGTH), schedule, **latent)
    compiled = torch.compile(distributed.attention, fullgraph=True, backend="aot_eager")
    for attend in (distributed.attention, compiled):
        compare((1, LENGTH), distributed.Sharding(LENGTH, causal=True), attend=attend, **latent)
        compare((1, LENGTH), "ring", attend=attend, dim=44, value_head_dim=20)  # both are padded
    token_order._seen.clear()


def documents(*starts: float) -> tuple[Tensor, Tensor]:
    """cu_seqlens, and each token's document."""
    boundaries = torch.tensor([0, *(int(x * LENGTH) for x in starts), LENGTH], device=DEVICE)
    return boundaries, torch.bucketize(torch.arange(LENGTH, device=DEVICE), boundaries, right=True)


def within(ids: Tensor) -> Any:
    return lambda b, h, q, kv: ids[q] == ids[kv]


def check_shardings(ranks: int) -> None:
    boundaries, ids = documents(0.1, 0.8)
    packed = distributed.Sharding(LENGTH, causal=True, cu_seqlens=boundaries.cpu(), **CHEAP_KEYS)
    by_ids = distributed.Sharding(LENGTH, causal=True, mask_mod=within(ids), **CHEAP_KEYS)
    assert all(any(len(own) > 1 for own in x.ranges) for x in (packed, by_ids))
    with mock.patch.object(
        Communicator, "make_plan", autospec=True, side_effect=Communicator.make_plan
    ) as plans:
        for _ in range(2):
            compare((LENGTH,), packed, causal=True, cu_seqlens_q=boundaries)
            compare((LENGTH,), packed, causal=True, window=(4, 0), cu_seqlens_q=boundaries)
            compare((2, LENGTH), by_ids, causal=True, mask_mod=within(ids))
    assert plans.call_count == 3
    assert all(call.args[-1] or call.args[-2] is not None for call in plans.call_args_list)
    # Other masks are right too, since a plan relies only on what the sharding has seen.
    compare((1, LENGTH), by_ids, mask_mod=within(documents(0.5)[1]))
    compare((LENGTH,), packed, cu_seqlens_q=documents(0.3, 0.4)[0])

    by_hand = [[range(3), range(20, LENGTH)], *[[]] * (ranks - 2), [range(3, 20)]]
    for sharding in (
        distributed.Sharding(LENGTH, ranges=by_hand),
        distributed.Sharding(LENGTH, schedule="auto", causal=True, heads=6, kv_heads=2),
        distributed.Sharding(LENGTH, schedule="zigzag", ulysses_degree=2 if ranks == 4 else ranks),
    ):
        compare((1, LENGTH), sharding, causal=True)

    whole = random(1, LENGTH, 2, 64).detach()
    x = distributed.shard(whole, sharding=by_ids)
    for words, mistake in {
        "a balanced sharding": lambda: distributed.attention(x, x, x, schedule="ring"),
        "no schedule is given": lambda: distributed.attention(x * 1, x * 1, x * 1),
        "its own group": lambda: distributed.shard(whole, sharding=by_ids, schedule="ring"),
        "the sharding is for": lambda: distributed.shard(whole[:, 1:], sharding=by_ids),
        "depend on the mask": lambda: distributed.shard(whole, schedule="balanced"),
        "to no rank": lambda: distributed.Sharding(LENGTH + 1, ranges=by_hand),
        "needs heads": lambda: distributed.Sharding(LENGTH, schedule="auto"),
        "takes no out": lambda: distributed.attention(x, x, x, sharding=by_ids, out=x),
    }.items():
        with pytest.raises(flashjit.InvalidArgument, match=words):
            mistake()

    def attend() -> None:
        distributed.attention(x, x, x, sharding=by_ids, causal=True, mask_mod=within(ids))
        if DEVICE != "cpu":
            torch.cuda.synchronize()
            flashjit.check_faults()

    attend()
    dist.barrier()
    ids[-1] = 1
    with pytest.raises(flashjit.InvalidArgument, match="other contents"):
        attend()
    distributed.close()
    token_order._seen.clear()


def check_compiling() -> None:
    """Each batch has its own documents and sharding, and all run in one graph."""

    def layer(x: Tensor, sharding: Any, ids: Tensor) -> Any:
        y = distributed.attention(x * 2, x, x, sharding=sharding, causal=True, mask_mod=within(ids))
        return distributed.attention(y, x, x, sharding=sharding, window=(3, 0)) * 3

    compiled = torch.compile(
        layer, fullgraph=True, backend="aot_eager" if DEVICE == "cpu" else "inductor"
    )
    before = set(placements)
    for batch, starts in enumerate([(0.7,), (0.2, 0.3), (0.1,)]):
        ids = documents(*starts)[1]
        sharding = distributed.Sharding(LENGTH, causal=True, mask_mod=within(ids), **CHEAP_KEYS)
        x = distributed.shard(random(1, LENGTH, 2, 64), sharding=sharding).detach().requires_grad_()
        expected = layer(x, sharding, ids)
        with torch._dynamo.config.patch(error_on_recompile=batch > 0):
            actual = compiled(x, sharding, ids)
        del sharding
        assert_close(actual, expected, "the compiled output")
        gradients = [torch.autograd.grad(y, x, expected.detach())[0] for y in (actual, expected)]
        assert_close(*gradients, "the compiled gradient")
    gc.collect()
    assert len(set(placements) - before) <= 1  # Dynamo keeps its example

    def checkpointed(x: Tensor) -> Any:
        return checkpoint(by_name, x, use_reentrant=False)

    def by_name(x: Tensor) -> Any:
        return distributed.attention(x, x, x, schedule="ring", causal=True)

    x = (x.detach() * 1).requires_grad_()
    outputs = torch.compile(checkpointed, fullgraph=True, backend="aot_eager")(x), by_name(x)
    assert_close(*(torch.autograd.grad(y.square().sum(), x)[0] for y in outputs), "dx by name")
    token_order._seen.clear()


def check_graphs() -> None:
    boundaries = documents(0.1, 0.8)[0].int()
    sharding = distributed.Sharding(LENGTH, causal=True, cu_seqlens=boundaries)
    x = distributed.shard(random(LENGTH, 2, 64), 0, sharding=sharding).detach().requires_grad_()

    def passes() -> tuple[Tensor, Tensor]:
        out = distributed.attention(
            x, x, x, sharding=sharding, causal=True, cu_seqlens_q=boundaries
        )
        return out.detach(), torch.autograd.grad(out, x, out.detach())[0]

    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        passes()
        torch.cuda._sleep(1 << 30)
        asleep = stream.record_event()
        passes()
        assert not asleep.query(), "the host has waited for the device"
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        captured = passes()
    for _ in range(2):
        x.detach().normal_()
        graph.replay()
        with torch.cuda.stream(stream):
            stream.wait_stream(torch.cuda.default_stream())
            expected = passes()
        torch.cuda.synchronize()
        for actual, wanted in zip(captured, expected, strict=True):
            assert_close(actual, wanted, "a replay")

    # No call follows a replay that could raise an error, so its results must show the failure.
    dist.barrier()
    boundaries[1] += 1
    graph.replay()
    torch.cuda.synchronize()
    assert all(bool(each.isnan().all()) for each in captured)
    with pytest.raises(flashjit.InvalidArgument, match="other contents"):
        flashjit.check_faults()
    del graph
    distributed.close()
    token_order._seen.clear()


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
    start_anew = token_order._seen.clear  # as in a new process

    def attend(x: Tensor, **schedule: str) -> None:
        out = distributed.attention(x, x, x, causal=True, **schedule)
        assert_close(gather(out, **schedule), expected, f"out of {schedule}")

    def gather(x: Tensor, **schedule: str) -> Tensor:
        return distributed.unshard(x.cpu(), **schedule)

    def refusal(x: Tensor, **schedule: str) -> None:
        words = "name the same schedule|rank 1 was given"
        with pytest.raises(flashjit.InvalidArgument, match=words):
            distributed.attention(x, x, x, causal=True, **schedule)
        with pytest.raises(flashjit.InvalidArgument, match=words):
            gather(x, **schedule)

    # The shards, what is computed from them, and what is picked by their positions.
    for make in (
        lambda **schedule: distributed.shard(whole, **schedule),
        lambda **schedule: distributed.shard(whole, **schedule) * 1,
        lambda **schedule: whole[:, distributed.tokens(whole.shape[1], **schedule)],
    ):
        start_anew()
        in_order, by_hand = make(), whole.tensor_split(ranks, dim=1)[rank]
        attend(in_order)
        attend(by_hand)
        refusal(in_order, schedule="zigzag")
        zigzag = make(schedule="zigzag")
        refusal(zigzag)
        attend(zigzag, schedule="zigzag")
        attend(make(schedule="ring"), schedule="ring")
        refusal(zigzag)  # although the other order was the last to be made and used
        attend(by_hand, schedule="auto")
        distributed.close()
        refusal(zigzag * 1)

    for change in (
        lambda x: x[:, ::2] * 1,
        lambda x: x.repeat_interleave(2, dim=1),
        lambda x: x.chunk(ranks, dim=1)[0],
        lambda x: (x * 1).chunk(ranks, dim=1)[0],
        lambda x: distributed.shard(whole).copy_(x),
        lambda x: distributed.shard(x.expand(ranks, -1, -1, -1), 0),
    ):
        start_anew()
        refusal(change(distributed.shard(whole, schedule="zigzag")))
    with torch.inference_mode():
        refusal(distributed.shard(whole).copy_(distributed.shard(whole, schedule="zigzag")))

    # Shards and results are known whatever else the program holds.
    x = distributed.shard(whole)
    out = distributed.attention(x, x, x, causal=True)
    if DEVICE == "cpu":  # gloo gathers on the CPU, and a copy is not known
        assert_close(gather(out), expected, "out by default")
        refusal(out, schedule="zigzag")
        refusal(distributed.shard(whole, schedule="zigzag"), schedule="ring")

    start_anew()
    by_hand = whole.chunk(2 * ranks, dim=1)
    zigzag = torch.cat([by_hand[rank], by_hand[-1 - rank]], dim=1)
    attend(zigzag, schedule="zigzag")
    refusal(zigzag)

    start_anew()
    refusal(distributed.shard(whole, schedule="zigzag" if rank == 1 else "ring"))
    start_anew()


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
        counts.add(len(groups.communicators))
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
    refusal("takes no indices", indices=torch.zeros(1, 1, 1, 1).int(), block_size=64)
    refusal("takes no return_max_score", return_max_score=True)
    refusal("takes no prepared_mask", prepared_mask=flashjit.prepare_mask(x, x, x, causal=True))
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
    check_shardings(ranks)
    check_compiling()
    if DEVICE != "cpu":
        check_graphs()
    check_results()
    check_values_in_keys()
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
