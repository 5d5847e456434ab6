"""`prepare_mask`: its result reaches the library, and is never used when it is stale."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import flashjit
from flashjit._native.launch import Launcher
from reference import Problem, boundaries, random_qkv
from test_block_lists import SHAPE, assert_same, both_passes, draw


def documents(device: str, reach: int = 150) -> tuple[Tensor, Any]:
    ids = torch.arange(300, device=device) // 70
    return ids, lambda b, h, q, kv: (ids[q] == ids[kv]) & (q - kv < reach)


@pytest.fixture
def used(monkeypatch: pytest.MonkeyPatch) -> list[bool]:
    """For each pass, whether the library was given a table."""
    record, run = [], Launcher.run

    def recording(self: Launcher, *arguments: Any) -> None:
        if type(self) is Launcher:
            record.append(arguments[3] is not None)
        run(self, *arguments)

    monkeypatch.setattr(Launcher, "run", recording)
    return record


def test_one_mask_serves_different_layers(device: str, used: list[bool]) -> None:
    (_, mask_mod), slopes, factor = documents(device), torch.rand(6, device=device), 0.3
    mask = flashjit.prepare_mask(*random_qkv(SHAPE, 64, device), mask_mod=mask_mod, dropout=0.1)
    for heads, dim, score_mod in (
        (4, 64, None),
        (6, 32, lambda score, b, h, q, kv: score * factor + slopes[h] * (kv % 3)),
    ):
        qkv = random_qkv((2, heads, 2, 200, 300), dim, device)
        problem = Problem(*qkv, {"mask_mod": mask_mod, "score_mod": score_mod})
        problem.check(problem.run(prepared_mask=mask), problem.run())
    assert used == [True, True, False, False] * 2


@pytest.mark.parametrize("kind", ["int64 boundaries", "lists"])
def test_beside_other_options(device: str, kind: str, used: list[bool]) -> None:
    qkv = random_qkv(SHAPE, 64, device)
    options = {"mask_mod": documents(device)[1], "deterministic": True}
    if kind == "lists":
        options |= {"indices": draw(device, 2, 4, 4), "block_size": 64}
    else:
        qkv = qkv[0][0], qkv[1][0, :200], qkv[2][0, :200]
        options["cu_seqlens_q"] = boundaries([90, 110], device).long()
    mask = flashjit.prepare_mask(*qkv, **options)
    actual = both_passes(lambda *x: flashjit.attention(*x, **options, prepared_mask=mask), *qkv)
    assert used == [True, True]
    assert_same(actual, both_passes(lambda *x: flashjit.attention(*x, **options), *qkv))


def test_another_or_a_changed_mask_is_refused(device: str) -> None:
    (q, k, v), (ids, mask_mod) = random_qkv(SHAPE, 64, device), documents(device)
    mask = flashjit.prepare_mask(q, k, v, mask_mod=mask_mod)

    def refused(message: str, q: Tensor = q, **changes: Any) -> None:
        with pytest.raises(flashjit.InvalidArgument, match=message):
            flashjit.attention(q, k, v, **{"mask_mod": mask_mod, "prepared_mask": mask, **changes})

    refused("prepared_mask was made for another call", q[:, :100])
    refused("prepared_mask was made for another call", causal=True)
    refused("that this call does not have", mask_mod=documents(device)[1])
    refused("that this call does not have", mask_mod=None)
    refused("prepared_mask is a Tensor", prepared_mask=q)
    ids[5:7] = 1
    refused(r"stale: .* shape \[300\]")
    with pytest.raises(flashjit.InvalidArgument, match="anew at each call"):
        flashjit.prepare_mask(q, k, v, mask_mod=lambda b, h, q, kv: (ids + 1)[q] > 1)


def test_it_is_left_aside_where_it_cannot_be_trusted(device: str, used: list[bool]) -> None:
    qkv, (_, mask_mod) = random_qkv(SHAPE, 64, device), documents(device)
    options = {"mask_mod": mask_mod, "deterministic": True}
    expected = both_passes(lambda *x: flashjit.attention(*x, **options), *qkv)
    mask = flashjit.prepare_mask(*qkv, **options)

    def attend(*x: Tensor) -> Any:
        return flashjit.attention(*x, **options, prepared_mask=mask)

    def prepare_and_attend(*x: Tensor) -> Any:
        return flashjit.attention(*x, **options, prepared_mask=flashjit.prepare_mask(*x, **options))

    def offloaded(*x: Tensor) -> Any:
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
            return attend(*x)

    for route, tables in (
        (offloaded, [True, False]),
        (lambda *x: checkpoint(attend, *x, use_reentrant=False), [True] * 3),
        (torch.compile(attend, backend="aot_eager", fullgraph=True), [False] * 2),
        (torch.compile(prepare_and_attend, backend="aot_eager", fullgraph=True), [False] * 2),
    ):
        used.clear()
        assert_same(both_passes(route, *qkv), expected)
        assert used == tables
    with torch.inference_mode():
        options["mask_mod"] = documents(device)[1]
        assert_same([prepare_and_attend(*qkv)], expected[:1])
    assert not used[-1]


@pytest.mark.gpu
@pytest.mark.parametrize("inside", [False, True])
def test_a_graph_follows_the_masks_tensors(inside: bool, used: list[bool]) -> None:
    qkv, (ids, mask_mod) = random_qkv(SHAPE, 64, "cuda"), documents("cuda")
    options = {"mask_mod": mask_mod, "deterministic": True}
    mask = flashjit.prepare_mask(*qkv, **options)
    both_passes(lambda *x: flashjit.attention(*x, **options), *qkv)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        mask = flashjit.prepare_mask(*qkv, **options) if inside else mask
        results = both_passes(
            lambda *x: flashjit.attention(*x, **options, prepared_mask=mask), *qkv
        )
    assert used[-2:] == [inside] * 2
    ids //= 2
    graph.replay()
    assert_same(results, both_passes(lambda *x: flashjit.attention(*x, **options), *qkv))
