"""Functions that work on whole rows, or capture very many values, against eager PyTorch."""

import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.flex_attention import create_mask, or_masks

import flashjit
from flashjit._tracing.axis_operations import AXIS_OPERATIONS
from reference import random_qkv

COUNT = 6  # of the values of i and of j


def tensors(device: str) -> Any:
    generator = torch.Generator().manual_seed(0)
    made = {
        "x": torch.randn(COUNT, 3, generator=generator),
        "m": torch.randn(COUNT, 2, 3, generator=generator),
        "w": torch.randn(4, 3, generator=generator),
        "five": torch.randn(2, 3, COUNT, 2, COUNT, generator=generator),
        "ids": torch.randint(0, COUNT, (COUNT, 5), generator=generator),
        "edges": torch.tensor([0, 2, 2, 3, 5], dtype=torch.int32),
        "odd": torch.tensor([[1, math.nan, 3], [2, 2, 1], [-math.inf] * 3]),
    }
    return SimpleNamespace(**{name: x.to(device) for name, x in made.items()})


def in_place(t: Any, i: Any, j: Any) -> Any:
    difference = alias = t.x[i] - t.x[j]
    difference *= difference
    total = alias.add_(1).sum()
    for first, second, _ in t.m[i] * 1:
        first += 1
        total = total + first * second
    return total


def used_twice(t: Any, i: Any, j: Any) -> Any:
    row = t.x[i]
    for _ in range(40):
        row = (row + row) / 2
    return row[j % 3]


Case = Callable[[Any, Any, Any], Any]
CASES: dict[str, Case] = {
    "count": lambda t, i, j: (t.edges <= i).sum() + 8 * torch.count_nonzero(j > t.edges[:3]),
    "any and all": lambda t, i, j: (t.ids[i] == j).any() + 2 * torch.all(t.ids[i] != j // 2, -1),
    "bytes": lambda t, i, j: t.ids[i].byte().all() * 255 + t.ids[j].byte().any(),
    "distance": lambda t, i, j: ((t.x[i] - t.x[j]) ** 2).sum(-1) + (1 - t.x[i]).abs().mean(),
    "product": lambda t, i, j: (t.ids[i] + 1).prod() + (2 / t.x[j]).prod(0, keepdim=True)[0],
    "extremes": lambda t, i, j: t.x[i].max() + torch.min(t.ids[j]) + t.m[i].amax((0, 1)) * 2,
    "both forms": lambda t, i, j: torch.max(t.x[i], t.x[j]).amin() + t.x[i].min(other=t.x[0])[1],
    "with places": lambda t, i, j: (
        t.ids[i].max(0).values + t.ids[i].max(dim=-1).indices * 8 + t.m[j].min(1)[0].sum()
    ),
    "places": lambda t, i, j: t.m[i].argmax() + 8 * t.ids[j].argmin(0),
    "NaN": lambda t, i, j: t.odd[i % 3].argmax() + 4 * t.odd[j % 3].amin().isnan(),
    "dot": lambda t, i, j: torch.dot(t.x[i], t.x[j]) + t.x[i] @ t.w[0] + t.w[1] @ t.x[j],
    "matrices": lambda t, i, j: (t.m[i] @ t.m[j].T)[i % 2, 1] + t.x[j] @ t.w.T @ (t.w @ t.x[i]),
    "vecdot": lambda t, i, j: torch.linalg.vecdot(t.m[i], t.x[j])[1] + t.m[i].mT.mm(t.m[j])[2, 0],
    "linear": lambda t, i, j: functional.linear(t.x[i] - j, t.w, t.w[:, 0]).relu().sum(),
    "norms": lambda t, i, j: (
        (t.x[i] - t.x[j]).norm() + torch.linalg.norm(t.m[i]) + torch.dist(t.x[i], t.x[j], 1)
    ),
    "angles": lambda t, i, j: (
        functional.cosine_similarity(t.x[i], t.x[j], dim=0)
        + functional.normalize(t.x[i], dim=-1)[1]
        + torch.linalg.vector_norm(t.x[j], math.inf)
    ),
    "softmax": lambda t, i, j: (
        (t.m[i] * 99).logsumexp(1).sum() / 99
        + functional.softmax(t.x[j], -1)[0]
        + t.odd[1 + i % 2].logsumexp(0).isinf()
    ),
    "cumsum": lambda t, i, j: t.ids[i].cumsum(0)[j - 1] + t.m[j].cumsum(-1)[1, 2],
    "isin": lambda t, i, j: (
        torch.isin(i, t.edges)
        + 2 * torch.isin(j, t.ids[i], invert=True)
        + 4 * torch.isin(t.ids[i], j).sum()
        + 32 * torch.isin(3, t.ids[j])
    ),
    "bucketize": lambda t, i, j: (
        torch.bucketize(i, t.edges) + 8 * torch.bucketize(j - 0.5 * i, t.edges, right=True)
    ),
    "searchsorted": lambda t, i, j: (
        torch.searchsorted(t.ids[i].cumsum(0), 3 * j, side="right", out_int32=True)
        + torch.searchsorted(t.edges, t.ids[j]).sum()
    ),
    "stack": lambda t, i, j: (torch.stack([i, j, i * 0.5]) * t.x[j]).sum() + torch.stack((i, j))[1],
    "cat": lambda t, i, j: torch.cat([t.x[i], t.ids[j], i[None]])[i - j],
    "slices": lambda t, i, j: (
        t.ids[i, 1::2].sum() + t.ids[:, j % 5][2:][i % 4 - 4] + t.m[..., 0][i, 1]
    ),
    "other axes": lambda t, i, j: (
        t.m[:, i % 2, -2:][j].sum() + t.m[i][None, ..., 1:].sum((0, 2))[1]
    ),
    "lists of indices": lambda t, i, j: t.x[t.ids[i], j % 3].sum() + t.x[i][[2, 0]][j % 2],
    "parted indices": lambda t, i, j: t.five[1][:, t.ids[i, :2], :, t.ids[j, :2]][1, 2, 0],
    "a row as the index": lambda t, i, j: t.x[t.ids[i]][j % 5, 1] + t.x[j][t.ids[i] % 3].sum(),
    "gather": lambda t, i, j: (
        t.ids[i].gather(0, t.ids[j, :2] % 5)[-1]
        + t.x.take(i + j)
        + t.x.index_select(0, j.view(1)).squeeze()[1]
    ),
    "reshape": lambda t, i, j: t.m[i].view(3, -1)[j % 3, -1] + t.m[j].t().flatten().dot(t.x[:, 0]),
    "transpose": lambda t, i, j: t.five[1, 2, i].permute(1, 0).transpose(0, 1).select(1, -2)[j % 2],
    "expand": lambda t, i, j: (t.x[i].expand(2, -1) + j.expand_as(t.m[0])).sum(axis=0)[1],
    "parts": lambda t, i, j: (
        t.ids[i].split([2, 3])[1][0] + t.ids[j].chunk(2)[1].sum() + t.m[i].unbind(1)[2].flip(0)[0]
    ),
    "pairs": lambda t, i, j: (t.ids[i].unsqueeze(-1) == t.ids[j][None]).any(1).sum(),
    "choices": lambda t, i, j: (
        torch.where(t.edges > i, t.ids[j], -1).clamp(min=i - 3, max=j).sum() + (-t.x[i])[0]
    ),
    "types of others": lambda t, i, j: (
        i.to(t.x) / 4 + t.ids[i].type_as(t.x).mean() + t.x[j].new_ones(())
    ),
    "a row sets the type": lambda t, i, j: (t.x[i].bfloat16() * t.x[j, 0]).float().sum(),
    "narrow": lambda t, i, j: (t.ids[i].char() * (j + 40)).amax() + t.x[i].bfloat16().sum().float(),
    "nothing": lambda t, i, j: (t.edges[:0] < i).sum() + (t.edges[:0] < j).all() + i.sum(),
    "five axes": lambda t, i, j: t.five[i % 2, j % 3 - 3, i, -1, j] + t.five[-1][i % 3][j][0][i],
    "five apart": lambda t, i, j: t.five.permute(4, 3, 2, 1, 0)[i - 6, j % 2 - 1, j, 2, i % 2],
    "six axes": lambda t, i, j: t.five[:, :, :, None][1, i % 3, i, 0, j % 2, j],
    "einsum": lambda t, i, j: (
        torch.einsum("d,d->", t.x[i], t.x[j])
        + torch.einsum("ad,ed,d->ea", t.m[i], t.w, t.x[j])[3, 1]
        + torch.einsum("ca,cb", [t.m[i], t.m[j]])[2, 0]
    ),
    "neighbours": lambda t, i, j: (
        torch.outer(t.x[i], t.x[j]).diff().narrow(0, -2, 2)[0, 1]
        + functional.pairwise_distance(t.x[i], t.x[j].view_as(t.x[i]))
    ),
    "in place": in_place,
    "used twice": used_twice,
}
GROUPS = [list(CASES)[first : first + 4] for first in range(0, len(CASES), 4)]


def traced(cases: list[Case], t: Any, device: str) -> Tensor:
    """[i, case, j]. With one key, the log-sum-exp is the score."""

    def score_mod(score: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
        for head, case in enumerate(cases):
            score = torch.where(h == head, case(t, b, q), score)
        return score

    q = torch.zeros(COUNT, COUNT, len(cases), 16, device=device)
    key = q[:, :1, :1]
    return flashjit.attention(q, key, key, score_mod=score_mod, return_lse=True)[1]


def eagerly(cases: list[Case], t: Any) -> Tensor:
    places = torch.arange(COUNT)
    scores = [case(t, i, j).float() for i in places for case in cases for j in places]
    return torch.stack(scores).view(COUNT, -1, COUNT)


@pytest.mark.parametrize("names", GROUPS, ids=", ".join)
def test_each_operation_equals_pytorch(device: str, names: list[str]) -> None:
    cases = [CASES[name] for name in names]
    actual, expected = traced(cases, tensors(device), device), eagerly(cases, tensors("cpu"))
    right = torch.isclose(actual.cpu(), expected, rtol=1e-5, atol=1e-5).all(dim=2).all(dim=0)
    assert [name for name, ok in zip(names, right, strict=True) if not ok] == []


def test_the_cases_use_every_operation(monkeypatch: pytest.MonkeyPatch) -> None:
    unused = {operation: name for name, operation in AXIS_OPERATIONS.items()}

    def noting(operation: Any) -> Any:
        return lambda *args, **named: (unused.pop(operation, None), operation(*args, **named))[1]

    for name, operation in AXIS_OPERATIONS.items():
        monkeypatch.setitem(AXIS_OPERATIONS, name, noting(operation))
    for names in GROUPS:
        traced([CASES[name] for name in names], tensors("cpu"), "cpu")
    assert list(unused.values()) == []


@pytest.mark.parametrize("names", GROUPS, ids=", ".join)
def test_each_operation_comes_through_a_graph(names: list[str]) -> None:
    torch.compiler.reset()
    cases, t = [CASES[name] for name in names], tensors("cpu")
    compiled = torch.compile(traced, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(cases, t, "cpu"), eagerly(cases, t), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "names", [("distance", "dot", "norms"), ("extremes", "softmax", "five axes", "five apart")]
)
def test_gradients(device: str, names: tuple[str, ...]) -> None:
    """A token's distance from itself is among them, where a square root has no slope."""
    cases, weights, found = [CASES[x] for x in names], torch.randn(COUNT, len(names), COUNT), []
    for t, run in ((tensors(device), lambda *x: traced(*x, device)), (tensors("cpu"), eagerly)):
        leaves = [x.requires_grad_() for x in (t.x, t.m, t.w, t.five)]
        loss = (run(cases, t).cpu() * weights).sum()
        found.append([x.cpu() for x in torch.autograd.grad(loss, leaves, materialize_grads=True)])
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


def check_mask(mask_mod: Any, device: str, attend: Any = flashjit.attention) -> None:
    qkv = random_qkv((1, 1, 1, 200, 200), 16, device, torch.float32)
    seen = create_mask(mask_mod, 1, 1, 200, 200, device)
    expected = functional.scaled_dot_product_attention(*[x.transpose(1, 2) for x in qkv], seen)
    actual = attend(*qkv, mask_mod=mask_mod).transpose(1, 2)
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def compiles(device: str) -> Any:
    return flashjit.cache_statistics(device)[:2]


def spans(ends: Any) -> Any:
    def span(first: Any, end: Any) -> Any:
        return lambda b, h, q, kv: (q >= first) & (q < end) & (kv >= first) & (kv < end)

    return or_masks(lambda b, h, q, kv: q == kv, *[span(first, end) for first, end in ends])


@pytest.mark.parametrize("kind", ["integers", "floats", "tensors"])
def test_many_captured_values_may_change_without_a_compile(device: str, kind: str) -> None:
    counts = []
    for _ in range(2):
        ends = torch.randint(0, 200, (40,), device=device).sort().values.view(20, 2)
        given = {"integers": ends.tolist(), "floats": (ends + 0.5).tolist(), "tensors": ends}[kind]
        check_mask(spans(given), device)
        counts.append(compiles(device))
    assert counts[0] == counts[1]


def test_many_numbers_leave_room_for_the_options(device: str) -> None:
    mask_mod = spans([(x, x + 9) for x in range(0, 200, 10)])
    qkv = random_qkv((1, 1, 1, 200, 200), 16, device)
    seen = create_mask(mask_mod, 1, 1, 200, 200, device)[0, 0]
    actual, expected = (
        flashjit.attention(*qkv, window=(3, 4), softcap=2.0, mask_mod=x)
        for x in (mask_mod, lambda b, h, q, kv: seen[q, kv])
    )
    torch.testing.assert_close(actual, expected)


def test_many_lone_elements_get_their_gradients(device: str) -> None:
    def case(weights: Tensor, i: Any, j: Any) -> Any:
        return sum(weight * (i + j > place) for place, weight in enumerate(weights))

    weights = torch.randn(20, requires_grad=True)
    results = traced([case], weights.to(device), device), eagerly([case], weights)
    torch.testing.assert_close(*(torch.autograd.grad(x.sum(), weights) for x in results))


@pytest.mark.gpu
def test_a_cuda_graph_keeps_many_numbers() -> None:
    qkv, graph = random_qkv((1, 1, 1, 200, 200), 16, "cuda"), torch.cuda.CUDAGraph()
    first, second = (spans([(x, x + n) for x in range(0, 200, 10)]) for n in (9, 4))
    expected = flashjit.attention(*qkv, mask_mod=first)
    with torch.cuda.graph(graph):
        out = flashjit.attention(*qkv, mask_mod=first)
    flashjit.attention(*qkv, mask_mod=second)
    graph.replay()
    assert torch.equal(out, expected)


def test_a_morton_order_as_a_loop_over_bits(device: str) -> None:
    def place(index: Any) -> tuple[Any, Any]:
        x = y = 0
        for bit in range(8):
            x, y = x | (index >> 2 * bit & 1) << bit, y | (index >> 2 * bit + 1 & 1) << bit
        return x, y

    def near(b: Any, h: Any, q: Any, kv: Any) -> Any:
        return (torch.stack(place(q)) - torch.stack(place(kv))).abs().max() <= 2

    check_mask(near, device)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("searching", [False, True])
def test_a_list_may_grow_without_a_compile(device: str, searching: bool, compiled: bool) -> None:
    def documents(edges: Tensor) -> Any:
        if searching:
            return lambda b, h, q, kv: torch.bucketize(q, edges) == torch.bucketize(kv, edges)
        return lambda b, h, q, kv: (edges <= q).sum() == (edges <= kv).sum()

    torch.compiler.reset()
    attend, counts = flashjit.attention, []
    if compiled:
        attend = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for count in (9, 15, 12):
        check_mask(documents(torch.randperm(200, device=device)[:count].sort()[0]), device, attend)
        counts.append(compiles(device))
    assert len(set(counts)) == 1


def test_many_integers_that_a_graph_has_made_dynamic() -> None:
    torch.compiler.reset()
    attend = torch.compile(flashjit.attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for width in (9, 4):
        check_mask(spans([(x, x + width) for x in range(2, 200, 20)]), "cpu", attend)
