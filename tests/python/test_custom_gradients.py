"""An autograd.Function in a score function is refused wherever its backward would count."""

import sys
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit
from reference import random_qkv

REFUSAL = r"backward of an autograd\.Function cannot be traced"


class Rounded(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x + x.round()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return 2 * gradient


class Reversed(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return -gradient


def attending(kind: Any, mode: str) -> Callable[..., Any]:
    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, gain: Tensor) -> Any:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
            if mode == "graph break":
                torch._dynamo.graph_break()
            return kind.apply(score * gain[h])

        return flashjit.attention(q, k, v, bias=bias, score_mod=score_mod)

    torch.compiler.reset()
    if mode == "eager":
        return attend
    return torch.compile(attend, backend="aot_eager", fullgraph=mode == "compiled")


def operands(trained: str) -> dict[str, Tensor]:
    tensors = (*random_qkv((1, 1, 1, 9, 9), 16, "cpu"), torch.randn(1, 1, 9, 9), torch.ones(1))
    names = ("q", "k", "v", "bias", "gain")
    return {name: x.requires_grad_(name == trained) for name, x in zip(names, tensors, strict=True)}


@pytest.mark.parametrize("mode", ["eager", "compiled", "graph break"])
@pytest.mark.parametrize("kind", [Rounded, Reversed])
def test_it_is_refused_where_it_would_count(kind: Any, mode: str) -> None:
    tracer = sys.gettrace()
    for trained in ("q", "k", "bias", "gain"):
        with pytest.raises(Exception, match=REFUSAL):  # Dynamo has exceptions of its own
            attending(kind, mode)(**operands(trained))
    assert sys.gettrace() is tracer


@pytest.mark.parametrize("mode", ["eager", "compiled"])
@pytest.mark.parametrize("kind", [Rounded, Reversed])
def test_it_runs_where_no_gradient_passes_it(kind: Any, mode: str) -> None:
    given = operands("v")
    q, k, v, bias, _ = given.values()
    expected = flashjit.attention(
        q, k, v, bias=bias, score_mod=lambda s, *_: s + s.round() if kind is Rounded else s
    )
    actual = attending(kind, mode)(**given)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), v) for x in (actual, expected)))
    with torch.no_grad():
        q.requires_grad_()
        torch.testing.assert_close(attending(kind, mode)(**given), expected)


@pytest.mark.parametrize("mapped", [False, True])
def test_it_is_refused_under_transforms(mapped: bool) -> None:
    q, k, *others = operands("").values()

    def loss(k: Tensor) -> Any:
        return attending(Reversed, "eager")(q, k, *others).float().sum()

    with pytest.raises(flashjit.InvalidArgument, match=REFUSAL):
        torch.func.grad(lambda k: torch.vmap(loss)(k[None]).sum() if mapped else loss(k))(k)


@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_captured_tensor_alone_it_is_honoured(compiled: bool) -> None:
    q, k, v, _, gain = operands("gain").values()
    runs = []

    def attend(change: Callable[[Tensor], Any]) -> Any:
        return flashjit.attention(q, k, v, score_mod=lambda s, b, h, *_: s * change(gain)[h])

    def counted(gain: Tensor) -> Any:
        runs.append(None)
        return Reversed.apply(gain).clone()

    q.requires_grad_()
    (plain,) = torch.autograd.grad(attend(counted).sum(), gain)
    assert len(runs) == 1
    run = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    (twice,) = torch.autograd.grad(run(lambda x: Reversed.apply(Reversed.apply(x))).sum(), gain)
    assert plain != 0
    torch.testing.assert_close(twice, -plain)
