"""DTensors on a mesh of 2 x 2 forked ranks, against the same calls on whole tensors."""

import sys
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch._dynamo  # once, before the fork
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import flashjit
from flashjit import scaled_dot_product_attention as sdpa
from flashjit.flash_attn.layers import rotary

BOTH, HEADS, WHOLE = (Shard(0), Shard(1)), (Shard(1), Shard(1)), (Replicate(), Replicate())


def check(mesh: Any, function: Callable[..., Any], *given: tuple[Tensor, Any]) -> Any:
    """Each tensor comes with its placements, or None to stay plain. Returns those of `out`."""
    whole = [x.clone().requires_grad_(x.is_floating_point()) for x, _ in given]
    parts = [distribute_tensor(x.clone(), mesh, how) if how else x.clone() for x, how in given]
    parts = [x.requires_grad_(x.is_floating_point()) for x in parts]
    expected, out = function(*whole), function(*parts)
    torch.testing.assert_close(out.full_tensor(), expected)
    expected.square().sum().backward()
    out.square().sum().full_tensor().backward()
    for part, x in zip(parts, whole, strict=True):
        if x.requires_grad:
            gradient = getattr(part.grad, "full_tensor", part.grad.clone)()
            torch.testing.assert_close(gradient, x.grad, atol=1e-4, rtol=1e-5)
    return out.placements


def check_attention(mesh: Any) -> None:
    q, k, v = torch.randn(3, 2, 4, 6, 16)

    def causal(*tensors: Tensor) -> Tensor:
        return sdpa(*tensors, is_causal=True, enable_gqa=True)

    for how in (BOTH, HEADS, (Replicate(), Shard(1))):
        assert check(mesh, causal, (q, how), (k, how), (v, how)) == how
        parts = [distribute_tensor(x, mesh, how) for x in (q, k, v)]
        with CommDebugMode() as messages:
            causal(*parts)
        assert messages.get_total_counts() == 0
    tokens = Shard(0), Shard(2)
    assert check(mesh, causal, (q, tokens), (k, tokens), (v, BOTH)) == (Shard(0), Replicate())
    assert check(mesh, causal, (q, HEADS), (k[:, :1], WHOLE), (v[:, :1], None)) == HEADS
    assert check(mesh, causal, (q, HEADS), (k[:, :2], WHOLE), (v[:, :2], WHOLE))[1] == Replicate()
    assert check(mesh, causal, *[(x[:, :3], BOTH) for x in (q, k, v)]) == (Shard(0), Replicate())
    qkv = [(x, BOTH) for x in (q, k, v)]
    assert check(mesh, sdpa, *qkv, (torch.rand(2, 4, 6, 6) < 0.8, BOTH)) == BOTH
    assert check(mesh, sdpa, *qkv, (torch.randn(4, 6, 6), WHOLE)) == BOTH
    with flashjit.replace_sdpa():
        assert check(mesh, torch.nn.functional.scaled_dot_product_attention, *qkv) == BOTH

    def with_functions(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor, table: Tensor) -> Any:
        def scored(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
            return score + table[b, h, kv]

        out, lse = flashjit.attention(
            q, k, v, layout="bhsd", sinks=sinks, score_mod=scored, return_lse=True
        )
        return out + lse.unsqueeze(-1)

    more = (torch.randn(4), None), (torch.randn(2, 4, 6), None)
    assert check(mesh, with_functions, *qkv, *more) == BOTH
    if "--compiled" in sys.argv:
        compiled = torch.compile(with_functions, fullgraph=True, backend="aot_eager")
        assert check(mesh, compiled, *qkv, *more) == BOTH
        assert check(mesh, torch.compile(causal, fullgraph=True, backend="aot_eager"), *qkv) == BOTH

    def merged(q: Tensor, k: Tensor, v: Tensor) -> Any:
        halves = zip(k.chunk(2, dim=2), v.chunk(2, dim=2), strict=True)
        parts = [flashjit.attention(q, *x, layout="bhsd", return_lse=True) for x in halves]
        return flashjit.merge(*zip(*parts, strict=True), layout="bhsd")[0]

    assert check(mesh, merged, *qkv) == BOTH

    def packed(q: Tensor, k: Tensor, v: Tensor, edges: Tensor) -> Any:
        return flashjit.attention(q, k, v, cu_seqlens_q=edges)

    rows = [(x[0].transpose(0, 1), BOTH) for x in (q, k, v)]
    assert check(mesh, packed, *rows, (torch.tensor([0, 1, 6]), None)) == (Replicate(), Shard(1))


def check_decode(mesh: Any) -> None:
    how, lengths = (Shard(0), Shard(2)), torch.tensor([2, 5])
    whole = [*torch.randn(2, 2, 8, 2, 16), torch.randn(2, 1, 2, 16)]

    def step(k: Tensor, v: Tensor, x: Tensor) -> Any:
        return flashjit.decode(x, k, v, lengths=lengths, k_new=x, v_new=x)

    parts = [distribute_tensor(x.clone(), mesh, how) for x in whole]
    torch.testing.assert_close(step(*parts).full_tensor(), step(*whole))
    assert all(torch.equal(a.full_tensor(), b) for a, b in zip(parts, whole, strict=True))
    spare = torch.randn(4, 8, 2, 16)  # slots beyond the batch
    out = flashjit.decode(parts[2], *[distribute_tensor(spare, mesh, how)] * 2)
    torch.testing.assert_close(out.full_tensor(), flashjit.decode(whole[2], spare, spare))
    with pytest.raises(flashjit.InvalidArgument, match="v_cache has the placements"):
        step(parts[0], parts[1].redistribute(placements=WHOLE), parts[2])


def check_dropout(mesh: Any, rank: int) -> None:
    x = distribute_tensor(torch.eye(16).repeat(1, 2, 1, 1), mesh, (Replicate(), Shard(1)))
    for seed in (0, rank):
        torch.manual_seed(seed)
        own = sdpa(x, x, x, dropout_p=0.5).to_local()
        ranks = [torch.empty_like(own) for _ in range(4)]
        dist.all_gather(ranks, own)
        assert torch.equal(ranks[0], ranks[2])
        assert not torch.equal(ranks[0], ranks[1])


def check_rotary(mesh: Any) -> None:
    x, (cos, sin), starts = torch.randn(2, 6, 4, 16), torch.randn(2, 10, 6), torch.tensor([0, 3])

    def shifted(x: Tensor, cos: Tensor, sin: Tensor, starts: Tensor) -> Tensor:
        return rotary.apply_rotary_emb(x.clone(), cos, sin, True, True, starts)

    def packed(x: Tensor, edges: Tensor) -> Tensor:
        return rotary.apply_rotary_emb(x, cos, sin, cu_seqlens=edges)

    for how in ((Shard(0), Shard(2)), (Replicate(), Shard(1))):
        assert check(mesh, rotary.apply_rotary_emb, (x, how), (cos, None), (sin, WHOLE)) == how
        check(mesh, shifted, (x, how), (cos, WHOLE), (sin, None), (starts, (Shard(0), Replicate())))
        check(mesh, rotary.apply_rotary_emb_torch, (x, how), (cos[:6], None), (sin[:6], WHOLE))
        check(mesh, lambda qkv: rotary.RotaryEmbedding(8)(qkv.clone(), num_heads_q=2), (x, how))
        check(mesh, rotary.rotate_half, (x, how))
    kv = torch.randn(2, 6, 2, 4, 16), (Shard(0), Shard(3))
    check(mesh, lambda kv: rotary.apply_rotary_emb_kv_(kv.clone(), cos, sin), kv)
    check(mesh, packed, (x[0], BOTH), (torch.tensor([0, 1, 6], dtype=torch.int32), None))


def run(rank: int, store: str) -> None:
    dist.init_process_group("gloo", store=dist.FileStore(store, 4), rank=rank, world_size=4)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2, 2))
    check_attention(mesh)
    check_decode(mesh)
    check_rotary(mesh)
    check_dropout(mesh, rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), 4, start_method="fork")
    print("4 ranks passed")
