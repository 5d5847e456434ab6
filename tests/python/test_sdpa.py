"""flashjit.scaled_dot_product_attention against PyTorch's."""

import functools
import math
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as original

import flashjit
from drop_ins import check_like_torch
from flashjit import scaled_dot_product_attention as sdpa
from reference import Problem, boundaries, random_tensor

Shape = tuple[int, ...]


def qkv(device: str, *shapes: Shape) -> list[Tensor]:
    return [random_tensor(*shape, device=device) for shape in (*shapes, shapes[-1], shapes[-1])[:3]]


def check(*tensors: Tensor, **options: Any) -> None:
    ours, theirs = (functools.partial(function, **options) for function in (sdpa, original))
    check_like_torch(ours, theirs, *tensors)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(70, 70), (30, 150), (150, 30)])
def test_causal_is_top_left(device: str, seq_q: int, seq_k: int) -> None:
    tensors = qkv(device, (2, 4, seq_q, 64), (2, 2, seq_k, 64))
    check(*tensors, is_causal=True, scale=0.2, enable_gqa=True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(33, 64), (40, 64)],
        [(3, 33, 64), (3, 40, 64)],
        [(2, 3, 2, 33, 64), (2, 3, 2, 40, 64)],
        [(2, 3, 33, 64), (1, 1, 40, 64)],
        [(1, 33, 64), (2, 3, 40, 64), (40, 64)],
        [(2, 2, 33, 59), (2, 2, 40, 59), (2, 2, 40, 61)],
    ],
    ids=["rank 2", "rank 3", "rank 5", "shared keys", "shared queries", "odd head sizes"],
)
def test_shapes(device: str, shapes: list[Shape]) -> None:
    check(*qkv(device, *shapes))


def test_keys_and_values_in_different_groups(device: str) -> None:
    check(*qkv(device, (1, 6, 33, 64), (1, 2, 40, 64), (1, 3, 40, 64)), enable_gqa=True)


def test_strides_and_alignments(device: str) -> None:
    def viewing(function: Any) -> Any:
        return lambda q, k, v: function(q[..., 1:], k.mT, v[..., ::2])

    tensors = qkv(device, (2, 2, 33, 65), (2, 2, 64, 40), (2, 2, 40, 128))
    check_like_torch(viewing(sdpa), viewing(original), *tensors)


def test_output_lies_in_memory_as_the_query_does(device: str) -> None:
    x = random_tensor(2, 33, 4, 64, device=device).transpose(1, 2)
    assert sdpa(x, x, x).transpose(1, 2).is_contiguous()
    assert sdpa(x.contiguous(), x, x).is_contiguous()


@pytest.mark.parametrize("shape", [(2, 3, 33, 140), (2, 1, 1, 140), (33, 140), (1, 1)], ids=str)
def test_boolean_mask(device: str, shape: Shape) -> None:
    mask = torch.rand(shape, device=device) < (0.7 if shape[-1] > 1 else 2)
    if shape[-2] > 1:
        mask[..., 5, :] = False
    check(*qkv(device, (2, 3, 33, 64), (2, 3, 140, 64)), attn_mask=mask)


def test_mask_over_some_batch_axes(device: str) -> None:
    mask = torch.rand(3, 1, 1, 140, device=device) < 0.7
    check(*qkv(device, (2, 3, 2, 33, 64), (2, 3, 2, 140, 64)), attn_mask=mask)


def test_float_mask_and_its_gradient(device: str) -> None:
    mask = random_tensor(3, 33, 40, device=device)
    mask[:, :, 7], mask[:, :, 9] = -math.inf, torch.finfo(mask.dtype).min
    check_like_torch(sdpa, original, *qkv(device, (2, 3, 33, 64), (2, 3, 40, 64)), mask)


def test_mask_with_causal(device: str) -> None:
    mask = torch.rand(2, 1, 1, 40, device=device) < 0.7
    lower = torch.ones(33, 40, dtype=torch.bool, device=device).tril()
    check_like_torch(
        lambda q, k, v: sdpa(q, k, v, mask, 0.0, True),
        lambda q, k, v: original(q, k, v, mask & lower),
        *qkv(device, (2, 3, 33, 64), (2, 3, 40, 64)),
    )


@pytest.mark.parametrize("name", ["causal_upper_left", "causal_lower_right"])
def test_causal_bias(name: str) -> None:
    from torch.nn.attention import bias

    tensors = qkv("cpu", (2, 4, 30, 64), (2, 2, 150, 64))
    check(*tensors, attn_mask=getattr(bias, name)(30, 150), enable_gqa=True)


@pytest.mark.parametrize("is_causal", [False, True])
def test_single_query(device: str, is_causal: bool) -> None:
    mask = None if is_causal else torch.rand(2, 1, 1, 700, device=device) < 0.7
    with torch.no_grad():
        tensors = qkv(device, (2, 4, 1, 64), (2, 2, 700, 64))
        check(*tensors, attn_mask=mask, is_causal=is_causal, enable_gqa=True)


def test_dropout(device: str) -> None:
    q = torch.zeros(2, 4, 200, 64, dtype=torch.bfloat16, device=device)
    one_hot = torch.eye(64, dtype=q.dtype, device=device).expand(2, 4, 64, 64)
    weights = sdpa(q, one_hot, one_hot, None, 0.5) * 64
    assert weights.unique().tolist() == [0, 2]
    assert float(weights.float().mean()) == pytest.approx(1, abs=0.02)


def test_jagged_tensors(device: str) -> None:
    offsets = boundaries([30, 1, 77], device).long()
    options = {"layout": "thd", "cu_seqlens_q": offsets, "causal": True}
    q, k, v = qkv(device, (108, 2, 64))
    problem = Problem(q, k, v, options)
    leaves = [x.detach().requires_grad_() for x in (problem.q, problem.k, problem.v)]
    nested = [torch.nested.nested_tensor_from_jagged(x, offsets).transpose(1, 2) for x in leaves]
    result = sdpa(nested[0], nested[1], nested[2], is_causal=True)
    assert result.shape == nested[0].shape
    out = result.transpose(1, 2).values()
    dq, dk, dv = torch.autograd.grad(out, leaves, problem.dout)
    problem.check({"out": out.detach(), "dq": dq, "dk": dk, "dv": dv})


@pytest.mark.parametrize(("seq_q", "seq_k"), [(0, 5), (5, 0), (1, 0)])
def test_empty_tensors(device: str, seq_q: int, seq_k: int) -> None:
    q, k, v = qkv(device, (2, 2, seq_q, 64), (2, 2, seq_k, 64))
    with torch.no_grad():
        out = sdpa(q, k, v, torch.ones(seq_q, seq_k, dtype=torch.bool, device=device))
    assert torch.equal(out, torch.zeros_like(q))


@pytest.mark.parametrize(
    ("shapes", "mask", "message"),
    [
        ([(2, 4, 8, 64), (2, 2, 8, 64)], None, "enable_gqa=True"),
        ([(2, 2, 8, 64), (3, 2, 8, 64)], None, "batch axes that broadcast"),
        ([(64,)], None, r"\[\.\.\., head, seq, dim\]"),
        ([(2, 2, 8, 64)], torch.ones(8, 7, dtype=torch.bool), "attn_mask .* does not broadcast"),
        ([(2, 2, 8, 64)], torch.ones(8, 8, dtype=torch.int32), "attn_mask has the type"),
    ],
)
def test_refusals(shapes: list[Shape], mask: Tensor | None, message: str) -> None:
    q, k, v = qkv("cpu", *shapes)
    with pytest.raises(flashjit.InvalidArgument, match=message):
        sdpa(q, k, v, mask)


def test_jagged_results_keep_their_lengths(device: str) -> None:
    rows = [random_tensor(length, 2, 64, device=device) for length in (3, 7, 5)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)
    assert sdpa(x, x, x).transpose(1, 2).to_padded_tensor(0.0).shape == (3, 7, 2, 64)
