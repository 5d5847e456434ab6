"""The options that only FlashAttention-3 has."""

from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor

import flashjit
from drop_ins import check_call, with_kvcache
from flashjit import flash_attn_interface as fa3
from flashjit._drop_ins import flash_common
from reference import Problem, boundaries, random_descale, random_qkv, random_tensor
from serving import Requests


def chunks(size: int, shifts: list[int], device: str) -> Any:
    shift = torch.tensor(shifts, device=device)
    return lambda b, h, q, kv: (q + shift[b]) // size == kv // size


def test_chunks(device: str) -> None:
    options = {
        "scale": 0.3,
        "causal": True,
        "softcap": 4.0,
        "mask_mod": chunks(24, [35, 35], device),
    }
    check_call(
        Problem(*random_qkv((2, 4, 2, 55, 90), 64, device), options),
        lambda q, k, v: fa3.flash_attn_func(q, k, v, 0.3, True, attention_chunk=24, softcap=4.0),
    )


@pytest.mark.parametrize("dense", ["", "q", "k", "qk"])
def test_used_lengths(device: str, dense: str) -> None:
    """The unused rows hold NaN, and either side may be dense."""
    used_q, used_k = [20, 50], [70, 55]
    q, k, v = (x[0] for x in random_qkv((1, 4, 2, sum(used_q), sum(used_k)), 64, device))
    options = {
        "layout": "thd",
        "cu_seqlens_q": boundaries(used_q, device),
        "cu_seqlens_k": boundaries(used_k, device),
        "causal": True,
        "window": (17, 0),
        "mask_mod": chunks(24, [50, 5], device),
    }

    def spread(x: Tensor, used: list[int], side: str) -> Tensor:
        rows = [
            torch.cat([part, x.new_full((80, *x.shape[1:]), torch.nan)])[:80]
            for part in x.split(used)
        ]
        return torch.stack(rows) if side in dense else torch.cat(rows)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Any:
        edges = [None if side in dense else boundaries([80, 80], device) for side in "qk"]
        used = [torch.tensor(x, dtype=torch.int32, device=device) for x in (used_q, used_k)]
        # fmt: off
        out, lse = fa3.flash_attn_varlen_func(
            spread(q, used_q, "q"), spread(k, used_k, "k"), spread(v, used_k, "k"), edges[0],
            edges[1], 80, 80, used[0], used[1], causal=True, window_size=(17, -1),
            attention_chunk=24, return_attn_probs=True,
        )
        # fmt: on
        assert lse.shape == ((2, 4, 80) if "q" in dense else (4, 160))
        out, lse = out.view(160, 4, 64), lse.transpose(0, 1).flatten(1) if "q" in dense else lse
        rows = [*range(20), *range(80, 130)]
        assert not out[20:80].any()
        return out[rows], lse[:, rows]

    check_call(Problem(q, k, v, options), run)


def test_fp8(device: str) -> None:
    q, k, v = (x.to(torch.float8_e4m3fn) for x in random_qkv((2, 4, 2, 55, 90), 64, device))
    descales: Any = {f"{name}_descale": random_descale(2, 2, device) for name in "qkv"}
    assert torch.equal(
        fa3.flash_attn_func(q, k, v, **descales), flashjit.attention(q, k, v, **descales)
    )


def test_qv_has_gradients(device: str) -> None:
    """The reference gets q and qv side by side, and keys that hold the values."""
    q, k, _ = random_qkv((2, 4, 2, 55, 90), 128, device)
    problem = Problem(q, k, k[..., 64:].clone())
    leaves = [x.clone().requires_grad_() for x in (*q.chunk(2, -1), *k.chunk(2, -1))]
    out = fa3.flash_attn_func(leaves[0], leaves[2], leaves[3], qv=leaves[1])
    dq, dqv = torch.autograd.grad(out, leaves[:2], problem.dout)
    problem.check({"out": out.detach(), "dq": torch.cat([dq, dqv], dim=-1)})


@pytest.mark.parametrize("width", [320, 512])
def test_wide_qv_has_gradients(device: str, width: int) -> None:
    """v's gradient is the sum of two of the reference's, which `attention` gives as k's."""
    q, k, _ = random_qkv((1, 4, 1, 20, 40), width + 64, device)
    problem = Problem(q, k, k[..., :width])

    def run(q: Tensor, k: Tensor) -> Any:
        (qv, q), (v, k) = (x.split([width, 64], dim=-1) for x in (q, k))
        return fa3.flash_attn_func(q, k, v, qv=qv)

    leaves = [x.clone().requires_grad_() for x in (q, k)]
    out = run(*leaves)
    dq, dk = torch.autograd.grad(out, leaves, problem.dout)
    problem.check({"out": out.detach(), "dq": dq}, {"out": run(q, k)})
    expected = flashjit.attention(*leaves, value_head_dim=width)
    torch.testing.assert_close(dk, torch.autograd.grad(expected, leaves[1], problem.dout)[0])


@pytest.mark.parametrize("form", ["dense", "packed", "without qv"])
def test_wide_values(device: str, form: str) -> None:
    q, k, _ = random_qkv((2, 16, 1, 3, 40), 576, device)
    options: dict[str, Any] = {"causal": True}
    packing: list[Any] = [None] * 4
    if form == "packed":
        q, k = q.flatten(0, 1), k.flatten(0, 1)
        packing = [boundaries([1, 5], device), boundaries([33, 47], device), 5, 47]
        options |= {"layout": "thd", "cu_seqlens_q": packing[0], "cu_seqlens_k": packing[1]}
    qv, q_rest, v, k_rest = q[..., :512], q[..., 512:], k[..., :512], k[..., 512:]
    given = None if form == "without qv" else qv
    out = fa3.flash_attn_varlen_func(q_rest, k_rest, v, *packing, causal=True, qv=given)  # type: ignore[misc]
    if given is None:
        q, k = q_rest, k_rest
    Problem(q, k, v, options, backward=False).check({"out": out})


@pytest.mark.parametrize("apart", [False, True], ids=["one cache", "two caches"])
@pytest.mark.parametrize("page_size", [16, 48])
def test_latent_cache(device: str, apart: bool, page_size: int) -> None:
    requests = Requests(
        device, (16, 1), [2, 130], dim=576, front_values=512, page_size=page_size, append=True
    )
    del requests.arguments["value_head_dim"]
    q, cache, new = (requests.arguments[name] for name in ("q", "k_cache", "k_new"))
    v_cache, k_cache = (x.clone() if apart else x for x in cache.split([512, 64], dim=-1))
    parts = {"q": q[..., 512:], "qv": q[..., :512], "k": new[..., 512:], "v": new[..., :512]}
    results = with_kvcache(fa3, requests, k_cache=k_cache, v_cache=v_cache, causal=True, **parts)
    cache.view(torch.int16).copy_(torch.cat([v_cache, k_cache], dim=-1).view(torch.int16))
    requests.check(results, causal=True)


@pytest.mark.parametrize("page_size", [0, 16])
def test_cache_with_packed_queries_chunks_and_left_padding(device: str, page_size: int) -> None:
    cache: dict[str, Any] = {"page_size": page_size, "left_padding": [3, 0, 21], "append": True}
    requests = Requests(device, (4, 2), [2, 130, 57], [1, 70, 5], 64, **cache)
    options: dict[str, Any] = {"cu_seqlens_k_new": requests.cu_seqlens_q}
    if page_size:
        options["page_table"] = requests.arguments["page_table"].flip(0)
        options["cache_batch_idx"] = torch.tensor([2, 1, 0], dtype=torch.int32, device=device)
    results = with_kvcache(fa3, requests, causal=True, attention_chunk=24, **options)
    requests.check(results, causal=True, mask_mod=chunks(24, [1, 60, 52], device))


def test_pages_of_48_rows_behind_their_heads_are_read_in_place(device: str) -> None:
    requests = Requests(device, (4, 2), [2, 130, 57], 2, 64, page_size=48, append=True)
    caches = {
        name: requests.arguments[name].transpose(1, 2).contiguous().transpose(1, 2)
        for name in ("k_cache", "v_cache")
    }
    with mock.patch.object(flash_common, "decode", wraps=flashjit.decode) as decode:
        results = with_kvcache(fa3, requests, causal=True, **caches)
    for seen, (name, cache) in zip(decode.call_args.args[1:], caches.items(), strict=True):
        assert seen is cache
        requests.arguments[name].view(torch.int16).copy_(cache.view(torch.int16))
    requests.check(results, causal=True)


@pytest.mark.parametrize("packed", ["q", "k"])
def test_cache_with_one_side_packed(packed: str) -> None:
    requests = Requests("cpu", (4, 2), [2, 130, 57], 2, 64, append=True)
    flat = {name[0]: requests.arguments[name].flatten(0, 1) for name in ("q", "k_new", "v_new")}
    if packed == "k":
        edges = requests.cu_seqlens_q
        results = with_kvcache(fa3, requests, k=flat["k"], v=flat["v"], cu_seqlens_k_new=edges)
    else:
        out = with_kvcache(fa3, requests, q=flat["q"], cu_seqlens_q=requests.cu_seqlens_q)["out"]
        results = {"out": out.view(3, 2, 4, 64), "lse": requests.run()["lse"]}
    requests.check(results)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("flag", [False, True], ids=["halves", "interleaved and causal"])
def test_rotary_seqlens(packed: bool, flag: bool) -> None:
    """Positions 7 further on are those of tables that start 7 rows later."""
    q, k, v = random_qkv((2, 4, 2, 3, 3), 64, "cpu", torch.float32)
    caches, angles = random_tensor(2, 2, 40, 2, 64, device="cpu").float(), torch.rand(47, 16) * 6
    lengths = torch.tensor([5, 30], dtype=torch.int32)
    options: dict[str, Any] = {"cache_seqlens": lengths, "rotary_interleaved": flag, "causal": flag}
    if packed:
        q, k, v = (x.flatten(0, 1) for x in (q, k, v))
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k_new"), boundaries([2, 4], "cpu"))

    def run(angles: Tensor, **more: Any) -> tuple[Tensor, Tensor]:
        k_cache, v_cache = caches.clone()
        more |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), **options}
        return fa3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, **more), k_cache

    torch.testing.assert_close(run(angles, rotary_seqlens=lengths + 7), run(angles[7:]))
    with pytest.raises(flashjit.InvalidArgument, match="rotary position lies outside"):
        run(angles, rotary_seqlens=lengths + len(angles))


@pytest.mark.parametrize("hint", [{"pack_gqa": True}, {"sm_margin": 8}, {"num_splits": 4}], ids=str)
def test_hints_are_not_passed_over_in_silence(hint: dict[str, Any]) -> None:
    with pytest.warns(UserWarning, match=next(iter(hint))):
        fa3.flash_attn_func(*random_qkv((1, 2, 2, 5, 5), 64, "cpu"), **hint)


def test_refusals() -> None:
    q, k, v = random_qkv((1, 2, 2, 5, 5), 64, "cpu")
    with pytest.raises(flashjit.InvalidArgument, match="qv is"):
        fa3.flash_attn_func(q, k, v, qv=q[..., :8])
    with pytest.raises(flashjit.InvalidArgument, match="seqused_k"):
        fa3.flash_attn_varlen_func(q, k, v, None, None, 5, 5, None, torch.tensor([1, 2]))
    with pytest.raises(flashjit.InvalidArgument, match="rotary_sin"):
        fa3.flash_attn_with_kvcache(q, k, v, rotary_cos=q, rotary_seqlens=torch.tensor([1]))
    with pytest.raises(flashjit.InvalidArgument, match="num_heads_q is None"):
        fa3.flash_attn_qkvpacked_func(q)


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_qkv_in_one_tensor(device: str, kv_heads: int) -> None:
    def run(q: Tensor, k: Tensor, v: Tensor) -> Any:
        qkv = (torch.stack if kv_heads == 4 else torch.cat)([q, k, v], dim=2)
        return fa3.flash_attn_qkvpacked_func(qkv, 0.3, True, num_heads_q=4, return_attn_probs=True)

    tensors = random_qkv((2, 4, kv_heads, 40, 40), 64, device)
    check_call(Problem(*tensors, {"scale": 0.3, "causal": True}), run)


def test_combine(device: str) -> None:
    q, k, v = random_qkv((2, 4, 4, 7, 40), 16, device, torch.float32)
    parts = [
        fa3.flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in (slice(0, 11), slice(11, 11), slice(11, 40))
    ]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = fa3.flash_attn_combine(outs, lses.mT)
    torch.testing.assert_close((out, lse.mT), fa3.flash_attn_func(q, k, v, return_attn_probs=True))
    given = torch.empty_like(q, dtype=torch.float16)
    assert fa3.flash_attn_combine(outs, lses.mT, given, given.dtype)[0] is given
    assert torch.equal(given, out.half())
