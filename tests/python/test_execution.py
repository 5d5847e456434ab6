"""Threads, streams, CUDA graphs, repeatability, and what causes a compile."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit
from reference import Problem, assert_same_bits, boundaries, check, random_qkv, random_tensor


def kernels_loaded(device: str) -> int:
    statistics = flashjit.cache_statistics(device)
    return statistics.compiled + statistics.from_disk


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_deterministic_gradients_repeat_bit_for_bit(device: str, dim: int) -> None:
    shape, runs = ((2, 16, 2, 4096, 4096), 200) if device == "cuda" else ((1, 4, 1, 200, 200), 3)
    problem = Problem(*random_qkv(shape, dim, device), {"causal": True, "deterministic": True})
    first = problem.run()
    # One wait at the end, since a GPU that is shared between processes makes each wait long.
    differences = torch.zeros((), dtype=torch.int64, device=device)
    for _ in range(runs):
        for name, result in problem.run().items():
            differences += (result != first[name]).any()
    assert int(differences) == 0
    problem.check(first)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["automatic", "fused", "split"])
def test_deterministic_backward_ends_while_other_streams_hold_multiprocessors(form: str) -> None:
    lengths = [1, 700, 4096]
    q = random_tensor(sum(lengths), 16, 128, device="cuda")
    k, v = random_tensor(2, sum(lengths), 2, 128, device="cuda")
    packing = {"layout": "thd", "cu_seqlens_q": boundaries(lengths, "cuda")}
    problem = Problem(q, k, v, {"window": (127, 0), **packing})
    alone = problem.run(deterministic=True, backward_form=form)
    torch.cuda.synchronize()
    for _ in range(6):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(100_000_000)
    crowded = problem.run(deterministic=True, backward_form=form)
    torch.cuda.synchronize()
    assert_same_bits(crowded, alone)
    problem.check(crowded)


def test_fresh_threads_on_their_own_streams_agree(device: str) -> None:
    # No other test uses this variant, so the threads also race to plan it.
    problem = Problem(*random_qkv((2, 4, 2, 150, 150), 40, device), {"deterministic": True})
    streams = [torch.cuda.Stream() if device == "cuda" else None for _ in range(8)]
    if device == "cuda":
        torch.cuda.synchronize()

    def run(stream: torch.cuda.Stream | None) -> dict[str, Tensor]:
        if stream is None:
            return problem.run()
        with torch.cuda.stream(stream):
            results = problem.run()
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(streams)) as pool:
        first, *others = pool.map(run, streams)
    problem.check(first)
    for results in others:
        assert_same_bits(results, first)
    with ThreadPoolExecutor(1) as pool:
        out = pool.submit(flashjit.attention, problem.q, problem.k, problem.v).result()
    assert torch.equal(out, first["out"])


@pytest.mark.gpu
def test_work_is_ordered_on_the_current_stream() -> None:
    q, k, v = random_qkv((1, 2, 2, 200, 200), 64, "cuda")
    expected, late_v = flashjit.attention(q, k, v), torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = flashjit.attention(q, k, late_v.copy_(v))
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


def captured(problem: Problem) -> tuple[torch.cuda.CUDAGraph, dict[str, Tensor]]:
    problem.run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = problem.run()
    return graph, results


@pytest.mark.gpu
def test_a_graph_follows_new_data_lengths_and_masks() -> None:
    q, k, v = random_tensor(3, 1000, 4, 64, device="cuda")
    cu_seqlens, first_key = boundaries([250] * 4, "cuda"), torch.zeros(4, device="cuda").int()
    options = {
        "layout": "thd",
        "cu_seqlens_q": cu_seqlens,
        "causal": True,
        "mask_mod": lambda b, h, q, kv: kv >= first_key[b],
    }
    problem = Problem(q, k, v, options)
    graph, results = captured(problem)
    q.normal_()
    cu_seqlens.copy_(boundaries([1, 0, 700, 299], "cuda"))
    first_key.copy_(torch.tensor([0, 0, 300, 5]))
    graph.replay()
    changed = Problem(q, k, v, options)
    changed.dout = problem.dout
    changed.check(results)


@pytest.mark.gpu
def test_a_graph_outlives_its_plan() -> None:
    problem = Problem(*random_qkv((1, 2, 2, 200, 200), 64, "cuda"))
    graph, results = captured(problem)
    for step in range(1, 140):  # so many rates push every plan out
        flashjit.attention(problem.q, problem.k, problem.v, dropout=step / 1000)
    for result in results.values():
        result.detach().zero_()
    graph.replay()
    problem.check(results)


def one_hot_problem(device: str) -> Problem:
    """Its output is the matrix of weights, so it shows which of them dropout kept."""
    q, k, v = random_qkv((4, 2, 2, 200, 64), 64, device)
    identity = torch.eye(64, device=device, dtype=v.dtype)[:, None]
    return Problem(q, k, identity.expand_as(v).contiguous(), {"dropout": 0.1})


def check_dropout(problem: Problem, results: dict[str, Tensor]) -> Tensor:
    problem.kept = results["out"].transpose(1, 2) > 0
    assert abs(float(problem.kept.float().mean()) - 0.9) < 0.005
    problem.check(results)
    return problem.kept


def test_dropout_follows_the_generator_and_is_the_same_in_both_passes(device: str) -> None:
    problem, masks = one_hot_problem(device), []
    for seed in (1, None, 1):
        if seed:
            torch.manual_seed(seed)
        masks.append(check_dropout(problem, problem.run()))
    assert torch.equal(masks[0], masks[2])
    assert not torch.equal(masks[0], masks[1])


@pytest.mark.gpu
def test_dropout_in_a_graph_draws_a_new_mask_at_each_replay() -> None:
    problem, masks = one_hot_problem("cuda"), []
    graph, results = captured(problem)
    for _ in range(2):
        graph.replay()
        masks.append(check_dropout(problem, results))
    assert not torch.equal(*masks)


def test_new_values_cause_no_compile_and_no_stale_result(device: str) -> None:
    qkv = random_qkv((1, 2, 2, 150, 150), 64, device)
    state: dict[str, Any] = {}

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return (q // state["chunk"] >= kv // state["chunk"]) & state["valid"][kv]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return score * state["gain"]

    counts = set()
    for step, window in enumerate([(90, 7), (0, 0), (-1, 30), (2**40, -1)], start=1):
        valid = torch.rand(150 + step, device=device) > 0.2
        state.update(chunk=step**2, gain=1 / step, valid=valid)
        numbers: dict[str, Any] = {"window": window, "softcap": 4.0 * step, "scale": 0.1 * step}
        check(*qkv, mask_mod=mask_mod, score_mod=score_mod, **numbers)
        counts.add(kernels_loaded(device))
    assert len(counts) == 1


def test_precompile_leaves_nothing_for_the_first_call(device: str) -> None:
    q, k, v = random_qkv((1, 2, 2, 50, 50), 24, device)
    options: dict[str, Any] = {"mask_mod": lambda b, h, q, kv: q + 23 >= kv}  # no other test's
    before = kernels_loaded(device)
    flashjit.precompile(q.requires_grad_(), k, v, **options)
    after = kernels_loaded(device)
    check(q, k, v, **options)
    assert before < after == kernels_loaded(device)


def test_a_missing_library_is_reported_on_first_use(tmp_path: Path) -> None:
    environment = {
        **os.environ,
        "PYTHONPATH": str(Path(flashjit.__file__).parents[1]),
        "FLASHJIT_LIBRARY": str(tmp_path / "absent.so"),
    }
    program = "import flashjit; print('imported'); flashjit.cache_statistics('cpu')"
    done = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    assert done.stdout == "imported\n"
    assert f"PlatformError: cannot use {tmp_path / 'absent.so'}" in done.stderr


def test_a_repeated_call_follows_whatever_changes(device: str) -> None:
    """Calls are remembered by their options and geometry, and these keep all of that but one."""
    memory = random_tensor(2 * 40 * 2 * 64 + 8, device=device)
    q, k, v = random_qkv((2, 2, 2, 40, 40), 64, device)
    for first in (0, 8, 1, 0):  # the third is misaligned
        check(memory[first:][: q.numel()].view(q.shape), k, v)
    check(q.transpose(0, 2).contiguous().transpose(0, 2), k, v)
    trained = q.clone().requires_grad_()
    for enabled in (True, False, True):
        with torch.set_grad_enabled(enabled):
            assert flashjit.attention(trained, k, v).requires_grad == enabled
            assert not flashjit.attention(q, k, v).requires_grad
    for values in (k[..., :32], v[..., :32]):  # only the first is the front of the keys
        out, lse = flashjit.decode(q, k, values, return_lse=True)
        Problem(q, k, values, backward=False).check({"out": out, "lse": lse})


def test_saved_tensors_may_come_back_with_other_strides(device: str) -> None:
    q, k, v = (x.transpose(1, 2) for x in random_qkv((2, 4, 2, 70, 90), 64, device))
    problem = Problem(q, k, v, {"layout": "bhsd"}, {"bias": torch.randn(90, 70, device=device).T})
    with torch.autograd.graph.saved_tensors_hooks(Tensor.contiguous, lambda x: x):
        results = problem.run()
    problem.check(results, problem.run())
