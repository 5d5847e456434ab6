"""Attention on fp8 tensors."""

from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit
from reference import Problem, boundaries, quantised, random_descale, random_qkv

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def in_fp8(
    qkv: tuple[Tensor, ...], dtype: torch.dtype, names: str = "qkv"
) -> tuple[list[Tensor], dict[str, Any], list[Tensor]]:
    """The tensors with those named in fp8, their descales, and the numbers that they stand for."""
    batch, _, kv_heads, _ = qkv[1].shape
    stored, descales, values = list(qkv), {}, list(qkv)
    for i, name in enumerate(names):
        descale = descales[f"{name}_descale"] = random_descale(batch, kv_heads, qkv[i].device.type)
        each_head = descale.repeat_interleave(qkv[i].shape[2] // kv_heads, dim=1)
        stored[i], values[i] = quantised(qkv[i], dtype, each_head[:, None, :, None])
    return stored, descales, values


def column_major(v: Tensor) -> Tensor:
    """With room after each column, which holds NaN."""
    batch, keys, heads, dim = v.shape
    memory = torch.full((batch, heads, dim, keys + 16 - keys % 16), 0xFF, device=v.device).byte()
    return memory[..., :keys].permute(0, 3, 1, 2).copy_(v.view(torch.uint8)).view(v.dtype)


@pytest.mark.parametrize(("dtype", "dim"), [(E4M3, 128), (E5M2, 56)], ids=["e4m3", "e5m2"])
def test_values_by_row_or_by_column(device: str, dtype: torch.dtype, dim: int) -> None:
    (q, k, v), descales, values = in_fp8(random_qkv((2, 4, 2, 150, 333), dim, device), dtype)
    results = [
        flashjit.attention(q, k, x, causal=True, return_lse=True, **descales)
        for x in (v, column_major(v))
    ]
    assert results[0][0].dtype == torch.bfloat16
    q, k, v = values
    problem = Problem(q, k, v, {"causal": True}, backward=False)
    problem.check(*({"out": out, "lse": lse} for out, lse in results))


def test_packed_sequences_with_16_bit_values(device: str) -> None:
    qkv = random_qkv((3, 4, 2, 150, 150), 128, device, torch.float16)
    stored, descales, values = in_fp8(qkv, E4M3, "qk")
    options: dict[str, Any] = {"cu_seqlens_q": boundaries([150] * 3, device), "layout": "thd"}
    q, k, v = (x.flatten(0, 1) for x in stored)
    out, lse = flashjit.attention(q, k, v, return_lse=True, **options, **descales)
    assert out.dtype == torch.float16
    q, k, v = (x.flatten(0, 1) for x in values)
    Problem(q, k, v, options, backward=False).check({"out": out, "lse": lse})


def test_a_descale_may_be_a_number_or_broadcast(device: str) -> None:
    q, k, v = (x.to(E4M3) for x in random_qkv((2, 4, 2, 20, 40), 128, device))
    per_head = torch.tensor([0.3, 1.7], device=device)
    brief: dict[str, Any] = {"q_descale": 0.5, "k_descale": per_head, "v_descale": per_head[1]}
    whole: dict[str, Any] = {name: torch.ones(2, 2, device=device) * x for name, x in brief.items()}
    out = flashjit.attention(q, k, v, causal=True, **brief)
    assert torch.equal(out, flashjit.attention(q, k, v, causal=True, **whole))
    assert not torch.equal(out, flashjit.attention(q, k, v, causal=True))


@pytest.mark.parametrize("values", ["ones", "uniform"])
@pytest.mark.parametrize("path", ["attention", "1 split", "16 splits", "bf16 queries"])
def test_the_error_stays_small_at_long_context(device: str, path: str, values: str) -> None:
    errors = []
    for keys in (1024, 8192, 32768, 131072) if device == "cuda" else (1024, 4096):
        q, k, v = random_qkv((1, 1, 1, 128, keys), 128, device)
        v = torch.ones_like(v) if values == "ones" else 2 * torch.rand_like(v)
        q, k, v = (x.to(E4M3) for x in (q, k, v))
        if path == "attention":
            out = flashjit.attention(q, k, v)
        elif path == "bf16 queries":
            out = flashjit.decode(q.bfloat16(), k, v)
        else:
            out = flashjit.decode(q, k, v, num_splits=int(path.split()[0]))
        q, k, v, out = (x[0, :, 0].float().double() for x in (q, k, v, out))
        expected = (q @ k.T * 128**-0.5).softmax(-1) @ v
        errors.append(float((out / expected - 1).abs().max()))
    assert all(error <= 0.01 for error in errors), errors
    assert max(errors) <= errors[0] + 2**-8, errors  # one rounding to bf16


X = torch.zeros(2, 5, 4, 128).to(E4M3)
REFUSED: list[tuple[dict[str, Any], str]] = [
    (dict.fromkeys("qkv", X.to(torch.float8_e4m3fnuz)), "q has the type .*e4m3fnuz, one of AMD's"),
    ({"v": X.to(torch.float8_e5m2fnuz)}, "v has the type .*e5m2fnuz, one of AMD's"),
    ({"q": X.bfloat16()}, "or fp8 q and k with 16-bit v"),
    ({"k": X.float().to(E5M2)}, "torch.float8_e4m3fn, torch.float8_e5m2 and"),
    ({"q": X.clone().requires_grad_()}, "attention in fp8 has no gradients"),
    ({"v": X.bfloat16().requires_grad_()}, "one is required for a torch.bfloat16 tensor"),
    ({"k_descale": torch.ones(4, requires_grad=True)}, r"no gradients.*shape \[4\]"),
    ({"k_descale": torch.ones(2)}, r"k_descale is torch.float32 of shape \[2\].*\[2, 4\]"),
    ({"q_descale": torch.ones(4).half()}, "q_descale is torch.float16"),
    ({"v": X.bfloat16(), "v_descale": 2.0}, "only fp8 has one"),
    ({"dropout": 0.1}, "dropout is 0.1; expected none with e4m3"),
    ({"bias": X[0, :, 0, :1]}, "bias has the type torch.float8_e4m3fn"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[text for _, text in REFUSED])
def test_fp8_attention_refuses(changes: dict[str, Any], message: str) -> None:
    arguments: dict[str, Any] = {"q": X, "k": X, "v": X, **changes}
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.attention(**arguments)
