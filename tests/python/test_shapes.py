"""Lengths, head counts and head sizes that fit no tile."""

import math

import pytest
import torch

import flashjit
from reference import Problem, boundaries, check, random_qkv, random_tensor

Shape = tuple[int, int, int, int, int]  # batch, heads, kv_heads, seq_q, seq_k

RAGGED: list[Shape] = [
    *((2, 4, 4, length, length) for length in (19, 997, 1021, 3989, 8080)),
    (1, 16, 16, 16281, 7),
    (2, 16, 16, 8122, 2159),
    (2, 8, 8, 3996, 9639),
    (2, 48, 48, 2001, 2048),
]
RAGGED_ON_CPU: list[Shape] = [
    (2, 2, 2, 19, 19),
    (1, 1, 1, 997, 997),
    (1, 2, 2, 1281, 7),
    (1, 2, 2, 522, 159),
    (2, 1, 1, 196, 439),
]


@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("dim", [16, 32, 64, 128])
def test_ragged_lengths(device: str, dim: int, causal: bool) -> None:
    for shape in RAGGED if device == "cuda" else RAGGED_ON_CPU:
        print(shape)  # shown if it fails
        check(*random_qkv(shape, dim, device), causal=causal)
    for scale in (0.5, 1.3):
        print(scale)
        length = 1021 if device == "cuda" else 221
        check(*random_qkv((1, 2, 2, length, length), dim, device), causal=causal, scale=scale)


@pytest.mark.parametrize(
    ("shape", "causal"),
    [
        ((2, 32, 8, 8192, 8192), True),
        ((1, 4, 1, 8192, 8192), True),
        ((2, 48, 48, 1021, 1021), False),
        ((4, 16, 16, 4097, 4097), True),
        ((2, 8, 8, 1989, 15344), False),
        ((4, 16, 16, 4097, 163), False),
    ],
    ids=str,
)
def test_odd_shapes_of_the_benchmarks(device: str, shape: Shape, causal: bool) -> None:
    if device == "cpu":
        _, heads, kv_heads, seq_q, seq_k = shape
        shape = (1, heads // kv_heads, 1, seq_q // 32 + 1, seq_k // 32 + 1)
    check(*random_qkv(shape, 128, device), causal=causal)


def test_both_softmax_kinds_and_backward_forms_in_fp16(device: str) -> None:
    problem = Problem(*random_qkv((2, 6, 2, 200, 333), 64, device, torch.float16), {"causal": True})
    problem.check(
        problem.run(backward_form="fused"),
        problem.run(backward_form="split"),
        problem.run(softmax="exp"),
    )


def test_fp32_with_heads_first_on_the_cpu() -> None:
    qkv = (x.transpose(1, 2) for x in random_qkv((2, 3, 1, 130, 77), 32, "cpu", torch.float32))
    check(*qkv, layout="bhsd", window=(20, 5))


def test_heads_first(device: str) -> None:
    qkv = (x.transpose(1, 2).contiguous() for x in random_qkv((2, 7, 1, 130, 277), 64, device))
    check(*qkv, layout="bhsd", causal=True)


def test_head_sizes_are_padded_but_the_scale_is_not(device: str) -> None:
    q, k, v = random_qkv((2, 2, 2, 70, 90), 27, device, v_dim=30)
    assert flashjit.attention(q, k, v).shape == (2, 70, 2, 30)
    check(q, k, v)


def test_packed_sequences_may_be_empty_on_either_side(device: str) -> None:
    of_q, of_k = [0, 120, 84, 0, 33], [253, 174, 0, 307, 5]
    q = random_tensor(sum(of_q), 4, 128, device=device)
    k, v = random_tensor(2, sum(of_k), 1, 128, device=device)
    packing = {
        "cu_seqlens_q": boundaries(of_q, device),
        "cu_seqlens_k": boundaries(of_k, device).long(),
    }
    check(q, k, v, layout="thd", causal=True, **packing)
    by_default = flashjit.attention(q, k, v, causal=True, **packing)  # type: ignore[arg-type]
    assert by_default.shape == q.shape


@pytest.mark.parametrize("shape", [(0, 2, 2, 5, 5), (2, 2, 2, 0, 5), (2, 2, 2, 5, 0)], ids=str)
def test_empty_tensors(device: str, shape: Shape) -> None:
    q, k, v = (x.requires_grad_() for x in random_qkv(shape, 64, device))
    out, lse = flashjit.attention(q, k, v, return_lse=True)
    assert out.shape == q.shape
    assert bool((lse == -math.inf).all())
    for zeros in (out, *torch.autograd.grad(out.sum(), (q, k, v))):
        assert bool((zeros == 0).all())


@pytest.mark.gpu
def test_a_million_tokens_with_a_window_take_linear_memory() -> None:
    q, k, v = random_qkv((1, 2, 1, 1_000_000, 1_000_000), 64, "cuda")
    problem = Problem(q, k, v, {"causal": True, "window": (127, 0)})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = problem.run()
    assert torch.cuda.max_memory_allocated() - before < 16 * q.nbytes
    problem.check(results)
