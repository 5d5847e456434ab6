"""Traced functions against the same functions run by PyTorch."""

import contextlib
import itertools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks

import flashjit
from reference import Problem, check, random_qkv


def in_place(x: Tensor, i: Tensor, j: Tensor) -> Tensor:
    x, i, seen = x + 0 * i + 0 * j, i + 0 * j, i + j > 0
    alias = x
    x *= 2
    x -= i
    x /= 4
    i //= 3
    i %= 5
    i **= 2
    i <<= 1
    seen &= j < 0
    seen |= i == 2
    alias.clamp_(min=-1).add_(seen)
    return x + i


# x is a float, a multiple of 1/4 from -5 to 5; i and j are integers of either sign, j never 0.
OPERATIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "arithmetic": lambda x, i, j: (3 - x) * i / j + -x + (+i) - 1 / (abs(x) + 1),
    "floor division": lambda x, i, j: i // j * 8 + i % j + 100 // j - 7 % j,
    "float division": lambda x, i, j: x // 2 + x % -2 + torch.fmod(x, 2) + torch.fmod(i, j),
    "rounding modes": lambda x, i, j: (
        i.div(j, rounding_mode="trunc") * 8 + torch.div(i, j, rounding_mode="floor")
    ),
    "powers": lambda x, i, j: x**2 + j**3 + x**0 + 2 ** abs(j) + 2.0**j + (abs(x) + 1) ** 0.5,
    "bits": lambda x, i, j: (i & j) + (i | 3) + (5 ^ j) + ~i + (i << 2) + (i >> 1) + (1 << abs(j)),
    "comparisons": lambda x, i, j: (
        (i < j) * 1 + (i <= j) * 2 + (x > j) * 4 + (x <= 1) * 8 + (i == j) * 16 + (i != 0) * 32
    ),
    "truth values": lambda x, i, j: (
        ((i > 0) + (j > 0)) * 1 + ((i > 0) * (j > 0)) * 2 + ((i > 0) ^ ~(j > 0)) * 4
    ),
    "logical": lambda x, i, j: (
        torch.logical_and(i, x).int()
        + 2 * i.logical_or(x > 0)
        + 4 * torch.logical_not(i)
        + 8 * torch.logical_xor(i, j > 0)
    ),
    "where": lambda x, i, j: torch.where(i > j, x, 2) + x.where(j > 0, i) + i.masked_fill(j < 0, 9),
    "bounds": lambda x, i, j: (
        torch.min(i, j)
        + torch.maximum(x, j)
        + x.clamp(-1, 2)
        + torch.clip(i, max=3)
        + j.clamp_min(0)
    ),
    "casts": lambda x, i, j: (
        x.long() + i.to(x.dtype) / 2 + x.to(torch.bool) + (x * 3).type_as(i) + i.to(x.device)
    ),
    "rounding": lambda x, i, j: (
        x.floor() + 3 * x.ceil() + 9 * x.round() + 27 * x.trunc() + i.floor()
    ),
    "signs": lambda x, i, j: x.sign() + 3 * i.sign() + torch.nn.functional.relu(x) + x.square(),
    "exponentials": lambda x, i, j: (x / 2).exp() + torch.exp2(-abs(j)) + torch.expm1(x / 4),
    "logarithms": lambda x, i, j: (
        abs(j).log() + torch.log2(x + 6) + (x + 6).log10() + abs(x).log1p()
    ),
    "roots": lambda x, i, j: abs(i).sqrt() + torch.rsqrt(x + 6) + (x + 6).reciprocal(),
    "curves": lambda x, i, j: (
        x.tanh() + torch.sigmoid(x * 30) + x.sin() + torch.cos(x) + torch.special.erf(x)
    ),
    "fills": lambda x, i, j: (
        torch.full_like(i, 2.5) + torch.ones_like(x) + torch.zeros_like(j) + x.new_full((), 0.5)
    ),
    "activations": lambda x, i, j: (
        functional.softplus(x, beta=2)
        + functional.silu(x)
        + functional.leaky_relu(x, 0.25)
        + functional.elu(x)
        + functional.hardtanh(x, -2, 3)
        + functional.logsigmoid(x)
    ),
    "more curves": lambda x, i, j: (
        functional.gelu(x)
        + functional.gelu(x, approximate="tanh") / 2
        + (x / 4).tan()
        + (x / 2).sinh()
        - (x / 3).cosh()
        + x.erfc()
    ),
    "blends": lambda x, i, j: (
        torch.lerp(x, i / 4, 0.25) + torch.logaddexp(x, j * 1.0) + x.hypot(j * 1.0) + x.frac()
    ),
    "special values": lambda x, i, j: (
        (1 / x).isinf() + 2 * (x / x).isnan() + 4 * torch.isfinite(x.log()) + x.new_tensor(3)
    ),
    "in place": in_place,
    "alpha": lambda x, i, j: torch.add(x, i, alpha=3) - torch.sub(i, j, alpha=2),
    "scalar tensors": lambda x, i, j: torch.tensor(2) * j - torch.tensor(1.5).where(i > 0, x),
    "numpy": lambda x, i, j: np.float32(0.5) * x + np.int64(3) * i,
}


@pytest.mark.parametrize("first", range(0, len(OPERATIONS), 3))
def test_each_operation_equals_pytorch(device: str, first: int) -> None:
    # A head for each of a few operations, and small tiles: a kernel holds a copy of the function
    # for each score of a thread, so a long one takes minutes to compile.
    names = list(OPERATIONS)[first : first + 3]
    config = {"forward.tile_keys": 32} if device == "cuda" else None

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        x, i, j = score + (q - 20) / 4, q - 17, torch.where(b < 3, b - 3, b - 2)
        for head, name in enumerate(names):
            score = torch.where(h == head, OPERATIONS[name](x, i, j), score)
        return score

    # With one key, the log-sum-exp is the score.
    q, k, v = random_qkv((7, len(names), 1, 41, 1), 16, device)
    _, lse = flashjit.attention(q * 0, k, v, score_mod=score_mod, return_lse=True, config=config)
    b, h, rows = torch.meshgrid(*map(torch.arange, lse.shape), indexing="ij")
    expected = score_mod(torch.zeros(lse.shape), b, h, rows, rows * 0)
    tolerance = 1e-5 if device == "cpu" else 1e-3  # the GPU's tanh has 11 bits
    right = torch.isclose(lse.cpu(), expected, rtol=1e-5, atol=tolerance).all(dim=2).all(dim=0)
    assert [name for name, ok in zip(names, right, strict=True) if not ok] == []


def test_a_clamp_has_pytorchs_slope_at_a_tie() -> None:
    clamps: list[Callable[[Tensor, Tensor], Tensor]] = [
        lambda x, bound: x.clamp(min=bound),
        lambda x, bound: torch.clamp(x, max=bound),
        lambda x, bound: x.clamp_min(1) + 2 * x.clamp_max(1),
        lambda x, bound: x.clamp(1, 2) + 2 * x.clamp(0, 1),
        lambda x, bound: x.clamp(bound, bound + 1) + 2 * x.clamp(bound - 1, bound),
        lambda x, bound: x.clamp(1, 1) + 2 * x.clamp(2, 1) + 4 * x.clamp(bound + 1, bound),
        lambda x, bound: torch.maximum(x, bound) + 2 * x.fmin(bound) + 4 * x.fmax(bound),
    ]
    x = torch.arange(3.0).repeat(len(clamps), 1).requires_grad_()
    bound = torch.ones_like(x, requires_grad=True)

    def score_mod(score: Tensor, b: Any, h: Tensor, q: Tensor, kv: Any) -> Tensor:
        for head, clamp in enumerate(clamps):
            score = torch.where(h == head, clamp(x[h, q], bound[h, q]), score)
        return score

    # With one key, the log-sum-exp is the score.
    qkv = random_qkv((1, len(clamps), 1, 3, 1), 16, "cpu")
    _, lse = flashjit.attention(*qkv, score_mod=score_mod, return_lse=True)
    expected = score_mod(x * 0, 0, torch.arange(len(clamps))[:, None], torch.arange(3), 0)
    gradients = (torch.autograd.grad(y.sum(), (x, bound)) for y in (lse, expected))
    torch.testing.assert_close(*gradients)


def test_masks_joined_by_flex_attentions_helpers(device: str) -> None:
    document = torch.randint(0, 4, (2, 300), device=device).sort().values
    prefix = torch.tensor(11, device=device)
    stripes = torch.rand(3, 8, device=device) > 0.3
    mask_mod = or_masks(
        and_masks(
            lambda b, h, q, kv: q >= kv,
            lambda b, h, q, kv: document[b, q] == document[b][kv],
            noop_mask,
        ),
        lambda b, h, q, kv: (prefix > kv) & stripes[h, -1 - kv % 8] & stripes[0][q % 8],
    )
    check(*random_qkv((2, 3, 3, 300, 300), 64, device), mask_mod=mask_mod)


def test_gradients_reach_captured_tensors_through_pytorchs_own_operations(device: str) -> None:
    def capture(gate: Tensor, shift: Tensor) -> dict[str, Any]:
        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            gated = torch.sigmoid(gate)[h, q] * score + shift[b][kv] ** 2 * gate[0, 0]
            return torch.where(kv % 5 == 4, -math.inf, gated)

        return {"score_mod": score_mod}

    trained = {
        "gate": torch.randn(2, 60, device=device),
        "shift": torch.randn(2, 80, device=device),
    }
    Problem(*random_qkv((2, 2, 2, 60, 80), 64, device), {}, trained, capture).check()


@pytest.mark.parametrize("compiled", [False, True])
def test_a_row_of_a_captured_tensor_is_a_sequence(compiled: bool) -> None:
    table = torch.tensor([[1, 4], [2, 7]])
    spans = torch.tensor([[[0, 1], [5, 7], [8, 9]], [[3, 4], [4, 4], [0, 1]]])

    def mask_mod(b: Any, h: Any, q: Any, kv: Any) -> Any:
        seen = (kv == q + len(spans[b])) | (kv + spans[b].shape[1] * spans[b].ndim == q)
        for place in itertools.islice(table[b], 3):  # without a limit, a fault would never end
            seen = seen | (kv == place)
        for first, end in spans[b]:
            seen = seen | ((q >= first) & (q < end) & (kv == sum(table[b]) // 2))
        return seen

    def attend(*qkv: Tensor) -> Any:
        return flashjit.attention(*qkv, mask_mod=mask_mod)

    places = torch.arange(9)
    visible = torch.stack([mask_mod(b, 0, places[:, None], places) for b in range(2)])
    qkv = random_qkv((2, 1, 1, 9, 9), 16, "cpu")
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    expected = flashjit.attention(*qkv, mask_mod=lambda b, h, q, kv: visible[b, q, kv])
    assert torch.equal(function(*qkv), expected)


def test_a_loop_that_waits_for_an_index_error_ends() -> None:
    table, rounds = torch.zeros(1, 3), []

    def score_mod(score: Tensor, b: Tensor, h: Any, q: Any, kv: Any) -> Tensor:
        with contextlib.suppress(IndexError):
            for place in range(9):
                score = score + table[b][place]
                rounds.append(place)
        return score

    flashjit.attention(*random_qkv((1, 1, 1, 4, 4), 16, "cpu"), score_mod=score_mod)
    assert rounds == [0, 1, 2]


def test_a_value_that_is_used_twice_is_traced_once() -> None:
    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        for _ in range(100):
            score = (score + score) / 2
        return score

    q, k, v = random_qkv((1, 1, 1, 9, 9), 64, "cpu")
    same = flashjit.attention(q, k, v, score_mod=lambda score, b, h, q, kv: (score + score) / 2)
    assert torch.equal(flashjit.attention(q, k, v, score_mod=score_mod), same)


def test_a_tensor_that_the_result_does_not_need_is_left_out() -> None:
    unused = torch.randn(9, requires_grad=True)

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        _ = unused[kv] * len(unused)
        return score

    q, k, v = random_qkv((1, 1, 1, 9, 9), 64, "cpu")
    out = flashjit.attention(q, k, v, score_mod=score_mod)
    assert torch.equal(out, flashjit.attention(q, k, v))
    assert not out.requires_grad


TABLE = torch.zeros(4, 4)
REFUSED: list[tuple[Callable[..., Any], str]] = [
    (lambda s, b, h, q, kv: s if q >= kv else -math.inf, r"Python `if`.*torch\.where"),
    (lambda s, b, h, q, kv: s * (0 <= q - kv < 4), "chained comparison"),
    (lambda s, b, h, q, kv: s + min(q, kv), r"torch\.minimum"),
    (lambda s, b, h, q, kv: s + [1, 2][h], "list indexing"),
    (lambda s, b, h, q, kv: math.tanh(s), "`math`.*torch's functions"),
    (lambda s, b, h, q, kv: torch.lgamma(s), "`lgamma` cannot be traced.*build it from: abs"),
    (lambda s, b, h, q, kv: TABLE[q].sort()[0][0], "`sort` cannot be traced"),
    (lambda s, b, h, q, kv: q.add_(s), "`add` in place would turn int into float"),
    (lambda s, b, h, q, kv: TABLE[0, 0].add_(s), "`add_`.*captured tensor in place"),
    (lambda s, b, h, q, kv: s.detach(), "`detach`.*before it is indexed"),
    (lambda s, b, h, q, kv: s + TABLE[q].sum(1), r"shape \[4\] has no axis 1"),
    (lambda s, b, h, q, kv: torch.ops.prims.exp(s), r"`prims\.exp` cannot be traced"),
    (lambda s, b, h, q, kv: torch.stack([s, s]), r"shape \[2\] is used where one element"),
    (lambda s, b, h, q, kv: s + torch.equal(TABLE[q], TABLE[kv]), "`equal`.*all"),
    (lambda s, b, h, q, kv: torch.where(s > 0), "`where`.*with these arguments"),
    (lambda s, b, h, q, kv: s + TABLE, r"shape \[4, 4\] is used where one element"),
    (lambda s, b, h, q, kv: TABLE, "is used as a whole"),
    (lambda s, b, h, q, kv: s + TABLE[h, q, kv], "needs 2 indices, not 3"),
    (lambda s, b, h, q, kv: s + TABLE[h, :q].sum(), "has no Python value"),
    (lambda s, b, h, q, kv: s + TABLE[q / 2, kv], r"indexed with a float; write i\.long"),
    (lambda s, b, h, q, kv: s + TABLE.to("meta")[q, kv], "is on meta, but q is on cpu"),
    (lambda s, b, h, q, kv: s + TABLE[q, 4], "no index 4 on axis 1"),
    (lambda s, b, h, q, kv: sum(s), "a single element is iterated"),
    (lambda s, b, h, q, kv: s.to(torch.float8_e5m2), "has the type torch.float8_e5m2"),
    (lambda s, b, h, q, kv: s + TABLE.cfloat().conj()[q, kv], "has the type torch.complex64"),
    (lambda s, b, h, q, kv: s + q % 2**64, "does not fit int64"),
    (lambda s, b, h, q, kv: (TABLE[q] + TABLE[q, :3]).sum(), "do not broadcast"),
    (lambda s, b, h, q, kv: TABLE[q][TABLE[q] > 0].sum(), "indexed with a bool"),
    (lambda s, b, h, q, kv: TABLE[q].view(3)[0], r"cannot become \[3\]"),
    (lambda s, b, h, q, kv: TABLE[q, :0].max(), "no element to choose"),
    (lambda s, b, h, q, kv: TABLE[q].norm(3), "not 1, 2 or inf"),
    (lambda s, b, h, q, kv: (torch.zeros(2000) + q).sum(), "at most 1024"),
    (lambda s, b, h, q, kv: s + (kv in TABLE[q]), "`in` gives a Python truth value"),
    (lambda s, b, h, q, kv: s + torch.tensor([q, kv]).sum(), "torch.stack"),
    (lambda s, b, h, q, kv: (x := TABLE[q], x[0].add_(1), x.sum())[2], "a value and a part"),
    (lambda s, b, h, q, kv: (x := TABLE[q], y := x[:2], x.add_(1), y.sum())[3], "both in use"),
    (lambda s, b, h, q, kv: s.data, "`data` cannot be traced"),
    (lambda s, b, h, q, kv: s & 1, "needs integers or truth values"),
    (lambda s, b, h, q, kv: s + 3**q, "integer power"),
    (lambda s, b, h, q, kv: s + math.nan, "uses NaN"),
    (lambda s, b, h, q, kv: q >= kv, "a mask goes in mask_mod"),
    (lambda s, b, h, q, kv: None, "gives or uses a NoneType"),
]


@pytest.mark.parametrize(("score_mod", "message"), REFUSED, ids=[text for _, text in REFUSED])
def test_what_cannot_be_traced_is_refused(score_mod: Callable[..., Any], message: str) -> None:
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.attention(*random_qkv((1, 2, 2, 4, 4), 64, "cpu"), score_mod=score_mod)
