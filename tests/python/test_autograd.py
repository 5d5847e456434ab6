"""Gradients, and the tensors that PyTorch really hands over."""

import math
from typing import Any
from unittest import mock

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import flashjit
from flashjit._native import rows
from reference import Problem, assert_same_bits, random_qkv, random_tensor

SMALL = (2, 4, 2, 70, 90)


def leaves(device: str) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = random_qkv(SMALL, 64, device)
    return q.requires_grad_(), k.requires_grad_(), v.requires_grad_()


def test_every_trained_option_at_once_and_through_the_lse(device: str) -> None:
    def capture(gain: Tensor, **options: Tensor) -> dict[str, Any]:
        return {"score_mod": lambda score, b, h, q, kv: score * gain, **options}

    trained = {
        "alibi_slopes": torch.rand(2, 16, device=device) / 8,
        "bias": random_tensor(2, 1, 1, 90, device=device),
        "sinks": torch.randn(16, device=device),
        "gain": torch.tensor(0.9, device=device),
    }
    qkv = random_qkv((2, 16, 2, 70, 90), 64, device)
    Problem(*qkv, {"softcap": 5.0}, trained, capture, lse_gradient=True).check()


def test_a_loss_of_the_lse_alone_gives_v_a_zero_gradient(device: str) -> None:
    q, k, v = leaves(device)
    problem = Problem(q, k, v, lse_gradient=True)
    problem.dout.zero_()
    problem.dlse.fill_(1)
    _, lse = flashjit.attention(q, k, v, return_lse=True)
    dq, dk, dv = torch.autograd.grad(lse.sum(), (q, k, v))
    problem.check({"dq": dq, "dk": dk, "dv": dv})
    assert not dv.any()


def test_misaligned_tensors_and_a_bias_with_odd_strides(device: str) -> None:
    shape = (1, 43, 16, 128)
    q, k, v = (random_tensor(math.prod(shape) + 1, device=device)[1:].view(shape) for _ in "qkv")
    Problem(q, k, v, trained={"bias": random_tensor(1, 16, 43, 43, device=device)}).check()


def test_odd_strides_give_the_same_bits(device: str) -> None:
    q, k, v = random_qkv(SMALL, 64, device)
    k = k[:1].expand_as(k)
    packed = Problem(q, k.contiguous(), v, {"deterministic": True})
    expected = packed.run()
    packed.q = q.mT.contiguous().mT
    packed.k = k
    packed.v = torch.nn.functional.pad(v, (0, 3))[..., :-3]
    assert_same_bits(packed.run(), expected)


def test_the_layout_of_dout_does_not_matter(device: str) -> None:
    problem = Problem(*random_qkv(SMALL, 64, device), {"deterministic": True})
    dout, expected = problem.dout, problem.run()
    for problem.dout in (
        dout.transpose(1, 2).contiguous().transpose(1, 2),
        dout.mT.contiguous().mT,
        torch.cat([dout, dout], dim=-1)[..., 64:],
        dout.repeat_interleave(2, dim=-1)[..., ::2],
    ):
        assert_same_bits(problem.run(), expected)
    problem.dout = torch.ones_like(dout)
    expected = problem.run()
    problem.dout = dout.new_ones(()).expand_as(dout)
    assert_same_bits(problem.run(), expected)


def test_only_the_inputs_and_results_are_saved(device: str) -> None:
    q, k, v = leaves(device)
    saved = []

    def record(tensor: Tensor) -> Tensor:
        saved.append(tensor.data_ptr())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        out, lse = flashjit.attention(q, k, v, return_lse=True)
    assert saved == [x.data_ptr() for x in (q, k, v, out, lse, lse.residual)]


def test_checkpointing_repeats_the_dropout(device: str) -> None:
    qkv = leaves(device)

    def attend(*qkv: Tensor) -> Any:
        return flashjit.attention(*qkv, dropout=0.3, deterministic=True)

    gradients = []
    for run in (attend, lambda *qkv: checkpoint(attend, *qkv, use_reentrant=False)):
        torch.manual_seed(1)
        gradients.append(torch.autograd.grad(run(*qkv).square().sum(), qkv))
    assert all(map(torch.equal, *gradients))


def test_a_second_derivative_is_refused_even_for_a_constant_dout(device: str) -> None:
    q, k, v = leaves(device)
    (dq,) = torch.autograd.grad(flashjit.attention(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(flashjit.InvalidArgument, match="no second derivative"):
        (dq.square().sum() + q.sum()).backward()


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
def test_forward_mode_is_refused() -> None:
    q, k, v = random_qkv(SMALL, 64, "cpu")
    with forward_ad.dual_level(), pytest.raises(flashjit.InvalidArgument, match="jvp"):
        flashjit.attention(forward_ad.make_dual(q, q), k, v)


def test_a_tensor_that_only_the_mask_reads_has_no_gradient_and_may_not_change() -> None:
    q, k, v = leaves("cpu")
    gate = torch.randn(90, requires_grad=True)
    out = flashjit.attention(q, k, v, mask_mod=lambda b, h, q, kv: gate[kv] > 0)
    out.sum().backward(retain_graph=True)
    assert gate.grad is None
    gate.detach().neg_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_merged_parts_equal_the_whole(device: str) -> None:
    q, k, v = leaves(device)
    problem = Problem(q, k, v, lse_gradient=True)
    cuts = (slice(0, 37), slice(37, 37), slice(37, 90))
    parts = [flashjit.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    out, lse = flashjit.merge(*zip(*parts, strict=True))
    dq, dk, dv = torch.autograd.grad((out, lse), (q, k, v), (problem.dout, problem.dlse))
    problem.check({"out": out.detach(), "lse": lse.detach(), "dq": dq, "dk": dk, "dv": dv})


@pytest.mark.parametrize("count", [1, 3, 16, 17])
def test_merging_without_gradients_is_one_call_of_the_library(device: str, count: int) -> None:
    q, k, v = (x.detach() for x in leaves(device))
    q = q * 4  # peaked, so that the parts' weights differ widely
    parts = [
        flashjit.attention(q.float(), keys, values, return_lse=True)
        for keys, values in zip(*(x.float().tensor_split(count, 1) for x in (k, v)), strict=True)
    ]
    with mock.patch.object(rows, "merge", wraps=rows.merge) as kernel:
        out, lse = flashjit.merge(*zip(*parts, strict=True))
    assert kernel.call_count == (count <= 16)
    Problem(q.float(), k.float(), v.float(), backward=False).check({"out": out, "lse": lse})


@pytest.mark.parametrize(
    ("layout", "shape", "lse_shape"),
    [
        ("bshd", (1, 3, 2, 4), (1, 2, 3)),
        ("bhsd", (1, 2, 3, 4), (1, 2, 3)),
        ("thd", (3, 2, 4), (2, 3)),
    ],
)
def test_merge_weighs_by_the_lse_and_ignores_empty_parts(
    layout: str, shape: tuple[int, ...], lse_shape: tuple[int, ...]
) -> None:
    outs = [torch.full(shape, x, requires_grad=True) for x in (1.0, 5.0, math.nan)]
    lses = [torch.full(lse_shape, x, requires_grad=True) for x in (0.0, math.log(3), -math.inf)]
    out, lse = flashjit.merge(outs, lses, layout=layout)
    torch.testing.assert_close(out, torch.full(shape, 4.0))
    torch.testing.assert_close(lse, torch.full(lse_shape, math.log(4)))

    out, lse = flashjit.merge([outs[2]] * 2, [lses[2]] * 2, layout=layout)
    assert not out.any()
    assert bool((lse == -math.inf).all())
    assert not any(x.any() for x in torch.autograd.grad(out.sum() + lse.sum(), (outs[2], lses[2])))


def test_a_repeated_backward_pass_notices_how_its_tensors_lie(device: str) -> None:
    q, k, v, dout = (x.requires_grad_() for x in torch.randn(4, 1, 9, 3, 16, device=device))
    out = flashjit.attention(q, k, v, deterministic=True)

    def gradients(dout: torch.Tensor) -> list[torch.Tensor]:
        return list(torch.autograd.grad(out, (q, k, v), dout.detach(), retain_graph=True))

    expected = gradients(dout)
    shifted = torch.cat([dout.new_zeros(1), dout.flatten()])[1:].view(dout.shape)
    for same in (dout, shifted, (-dout)._neg_view()):
        assert all(map(torch.equal, gradients(same), expected))
    k.data = k.data.transpose(1, 2).contiguous().transpose(1, 2)  # as offloading may do
    assert all(map(torch.equal, gradients(dout), expected))
