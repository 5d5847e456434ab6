"""`return_max_score`, by every route that a call can take."""

import math
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original
from torch.utils.checkpoint import checkpoint

import flashjit


def operands(device: str) -> list[Tensor]:
    """The first four queries see no key."""
    return [torch.randn(2, n, 2, 16, device=device, requires_grad=True) for n in (24, 20, 20)]


def expected(q: Tensor, k: Tensor) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q.detach().double(), k.detach().double()) / 4
    seen = torch.ones_like(scores, dtype=torch.bool).tril(k.shape[1] - q.shape[1])
    return scores.masked_fill(~seen, -math.inf).amax(-1).float()


def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    return flashjit.attention(q, k, v, causal=True, return_max_score=True, **options)


ROUTES = {
    "eager": lambda *x: attend(*x),
    "compiled": lambda *x: torch.compile(attend, backend="aot_eager", fullgraph=True)(*x),
    "compiled with a function": lambda *x: torch.compile(
        attend, backend="aot_eager", fullgraph=True
    )(*x, score_mod=lambda s, b, h, q, kv: s + 0 * q),
    "mapped": lambda *x: [y[0] for y in torch.vmap(attend)(*(y[None] for y in x))],
    "traced": lambda *x: torch.jit.trace(lambda *y: attend(*y), x)(*x),
    "kept": lambda *x: checkpoint(
        attend, *x, use_reentrant=False, context_fn=flashjit.keep_attention
    ),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("route", ROUTES)
def test_it_is_right_and_leaves_the_gradients_alone(device: str, route: str) -> None:
    q, k, v = operands(device)
    out, greatest = ROUTES[route](q, k, v)
    torch.testing.assert_close(greatest, expected(q, k))
    assert greatest.is_contiguous()
    assert not greatest.requires_grad
    plain = flashjit.attention(q, k, v, causal=True)
    gradients = [torch.autograd.grad(x.square().sum(), (q, k, v)) for x in (out, plain)]
    torch.testing.assert_close(*gradients)


def test_it_follows_the_lse_and_leaves_out_the_sink(device: str) -> None:
    q, k, v = operands(device)
    _, lse, greatest = attend(q, k, v, sinks=torch.full((2,), 50.0, device=device), return_lse=True)
    assert lse.requires_grad
    assert lse.min() >= 50
    torch.testing.assert_close(greatest, expected(q, k))


def test_it_is_an_auxiliary_result_of_func_grad(device: str) -> None:
    q, k, v = (x.detach() for x in operands(device))

    def loss(q: Tensor) -> tuple[Tensor, Tensor]:
        out, greatest = attend(q, k, v)
        return out.sum(), greatest

    torch.testing.assert_close(torch.func.grad(loss, has_aux=True)(q)[1], expected(q, k))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("appends", [False, True])
def test_decoding(device: str, compiled: bool, appends: bool) -> None:
    q, k, v = (x.detach() for x in operands(device))
    new = {"k_new": k[:, 18:].clone(), "v_new": v[:, 18:].clone(), "lengths": 18} if appends else {}

    def step(q: Tensor) -> Any:
        return flashjit.decode(q, k, v, causal=True, return_max_score=True, num_splits=2, **new)

    run = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    torch.testing.assert_close(run(q[:, :2])[1], expected(q[:, :2], k))


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("lse", [False, True])
def test_flex_attention_has_the_meaning_of_pytorch(
    device: str, lse: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    # PyTorch's uncompiled function computes them anywhere, but this helper refuses the CPU.
    monkeypatch.setattr(original, "_apply_kernel_options", lambda *_: {})
    qkv = [x.detach().transpose(1, 2) for x in operands(device)]
    mask = original.create_block_mask(lambda b, h, q, kv: q > kv, None, None, 24, 20, device)
    request = original.AuxRequest(lse=lse, max_scores=True)
    ours, theirs = (
        function(*qkv, lambda s, b, h, q, kv: 2 * s - kv, mask, return_aux=request)[1]
        for function in (flashjit.flex_attention, original.flex_attention)
    )
    torch.testing.assert_close(ours, theirs)
