"""Attention in plain PyTorch, and the accuracy rule.

Against float64 on the same rounded inputs, the largest error may be twice (for gradients, three
times) that of a plain implementation in the input type, plus 1e-5. Large problems are compared on
a sample of their (sequence, key-value head) pairs, and must be finite everywhere.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flashjit

_SAMPLE_SCORES = 1 << 29
_MAX_SAMPLE = 16
_CHUNK_SCORES = 1 << 25
_MAX_CHUNK_ROWS = 4096
Results = dict[str, Tensor]  # out, lse, and "d" + name for each trained tensor


class Unit(NamedTuple):
    """One sequence's key-value head, with its query heads."""

    batch: int
    kv_head: int
    queries: range  # rows in memory
    keys: range


def random_tensor(*shape: int, device: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(*shape, device=device, dtype=dtype)


def random_qkv(
    shape: Sequence[int], dim: int, device: str, dtype: torch.dtype = torch.bfloat16, v_dim: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    """`shape` is (batch, heads, kv_heads, seq_q, seq_k)."""
    batch, heads, kv_heads, seq_q, seq_k = shape
    return (
        random_tensor(batch, seq_q, heads, dim, device=device, dtype=dtype),
        random_tensor(batch, seq_k, kv_heads, dim, device=device, dtype=dtype),
        random_tensor(batch, seq_k, kv_heads, v_dim or dim, device=device, dtype=dtype),
    )


def boundaries(lengths: Sequence[int], device: str) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


@dataclass
class Problem:
    q: Tensor
    k: Tensor
    v: Tensor
    options: dict[str, Any] = field(default_factory=dict)
    # Tensors whose gradients are checked. They are options, unless `capture` turns them into some.
    trained: dict[str, Tensor] = field(default_factory=dict)
    capture: Callable[..., dict[str, Any]] = dict
    lse_gradient: bool = False
    kept: Tensor | None = None  # [batch, head, q, kv]: the weights that dropout keeps
    backward: bool = True  # without it, no pair is left out of the comparison

    def __post_init__(self) -> None:
        self.layout = self.options.get("layout", "bshd")
        self.heads, self.kv_heads = (x.shape[self.layout.index("h")] for x in (self.q, self.k))
        self.dout = torch.randn(
            *self.q.shape[:-1], self.v.shape[-1], dtype=self.q.dtype, device=self.q.device
        )
        rows = self.dout[..., 0].float()
        self.dlse = torch.randn_like(rows if self.layout == "bhsd" else rows.transpose(-1, -2))
        self.units = self._sample()

    def _sample(self) -> list[Unit]:
        if self.layout == "thd":
            of_q = self.options["cu_seqlens_q"]
            edges = (of_q.tolist(), self.options.get("cu_seqlens_k", of_q).tolist())
            queries, keys = ([range(*pair) for pair in itertools.pairwise(x)] for x in edges)
        else:
            axis = self.layout.index("s")
            queries, keys = ([range(x.shape[axis])] * len(x) for x in (self.q, self.k))
        units = [
            Unit(b, h, queries[b], keys[b]) for b in range(len(keys)) for h in range(self.kv_heads)
        ]
        scores = max(len(u.queries) * len(u.keys) for u in units) * self.heads // self.kv_heads
        count = min(max(_SAMPLE_SCORES // max(scores, 1), 1), _MAX_SAMPLE)
        if count >= len(units) or not self.backward:
            return units
        sample = [units[-1], *random.Random(0).sample(units[:-1], count - 1)]
        if self.trained:  # their gradients sum over all units, so only the sample may contribute
            assert not self.lse_gradient
            dout, self.dout = self.dout, torch.zeros_like(self.dout)
            for unit in sample:
                self.part(self.dout, unit).copy_(self.part(dout, unit))
        return sample

    def part(self, tensor: Tensor, unit: Unit, of_keys: bool = False) -> Tensor:
        """A unit's [head, row, dim] view, or [head, row] for a tensor like the log-sum-exp."""
        rows, group = (unit.keys, 1) if of_keys else (unit.queries, self.heads // self.kv_heads)
        is_vectors = tensor.ndim == len(self.layout)
        tensor = tensor if self.layout == "thd" else tensor[unit.batch]
        if is_vectors and self.layout != "bhsd":
            tensor = tensor.transpose(0, 1)
        return tensor[unit.kv_head * group : (unit.kv_head + 1) * group, rows.start : rows.stop]

    def run(self, **overrides: Any) -> Results:
        """flashjit's forward and backward pass."""
        trained = {name: x.detach().requires_grad_() for name, x in self.trained.items()}
        q, k, v = (x.detach().requires_grad_() for x in (self.q, self.k, self.v))
        options = {**self.options, **self.capture(**trained), **overrides}
        out, lse = flashjit.attention(q, k, v, return_lse=True, **options)
        leaves, count = {"q": q, "k": k, "v": v, **trained}, 1 + self.lse_gradient
        gradients = torch.autograd.grad(
            (out, lse)[:count], list(leaves.values()), (self.dout, self.dlse)[:count]
        )
        named = zip((f"d{name}" for name in leaves), gradients, strict=True)
        return {"out": out.detach(), "lse": lse.detach(), **dict(named)}

    def check(self, *all_results: Results) -> None:
        """Holds results, by default those of `run`, to the accuracy rule."""
        all_results = all_results or (self.run(),)
        exact, plain = (_Plain(self, dtype).results() for dtype in (torch.float64, self.q.dtype))
        for results in all_results:
            for name, result in results.items():
                assert bool((result < math.inf if name == "lse" else result.isfinite()).all()), name
                actual = [result]
                if name[1:] not in self.trained:
                    actual = [self.part(result, unit, name in ("dk", "dv")) for unit in self.units]
                error, baseline = _error(actual, exact[name]), _error(plain[name], exact[name])
                limit = (3 if name.startswith("d") else 2) * baseline + 1e-5
                assert error <= limit < math.inf, f"{name} is off by {error:.3g}; limit {limit:.3g}"
            if not self.backward:
                self._check_each_unit(results["out"], exact["out"], plain["out"])

    def _check_each_unit(self, out: Tensor, exact: list[Tensor], plain: list[Tensor]) -> None:
        """A long sequence's outputs are so small that a short one's errors would cover for them."""
        excess = [
            (self.part(out, unit) - right).norm() - 3 * (usual - right).norm()
            for unit, right, usual in zip(self.units, exact, plain, strict=True)
        ]
        wrong = (torch.stack(excess) > 1e-5).tolist()
        assert list(itertools.compress(self.units, wrong)) == []


def _error(actual: list[Tensor], exact: list[Tensor]) -> float:
    """Minus infinity has to match exactly."""
    a, b = (torch.cat([x.flatten().double() for x in parts]) for parts in (actual, exact))
    return float(torch.where(a == b, 0, (a - b).abs()).max()) if len(a) else 0.0


def _product(a: Tensor, b: Tensor) -> Tensor:
    """Most CPUs are very slow at 16-bit products, whose sums are in fp32 anyway."""
    return (a.float() @ b.float()).to(a.dtype) if a.is_cpu and a.element_size() == 2 else a @ b


class _Plain:
    """The textbook formula with every step rounded to one type, a chunk of rows at a time."""

    def __init__(self, problem: Problem, dtype: torch.dtype) -> None:
        self.problem, self.dtype = problem, dtype
        self.wide = torch.promote_types(dtype, torch.float32)
        self.trained = {
            n: x.detach().to(self.wide).requires_grad_() for n, x in problem.trained.items()
        }
        self.options = {**problem.options, **problem.capture(**self.trained)}
        left, right = self.options.get("window", (-1, -1))
        self.left = math.inf if left < 0 else left
        self.right = 0 if self.options.get("causal") else math.inf if right < 0 else right

    def results(self) -> dict[str, list[Tensor]]:
        names = ("out", "lse", "dq", "dk", "dv")
        parts = zip(*map(self._unit, self.problem.units), strict=True)
        results = {name: list(part) for name, part in zip(names, parts, strict=True)}
        for name, x in self.trained.items():
            assert x.grad is not None
            stored = self.wide if self.wide == torch.float64 else self.problem.trained[name].dtype
            results[f"d{name}"] = [x.grad.to(stored)]
        return results

    def _chunks(self, group: int, seq_q: int, seq_k: int) -> Iterator[tuple[slice, slice]]:
        """Rows, with all the keys that `causal` and `window` may let them see."""
        width = int(min(seq_k, self.left + self.right + _MAX_CHUNK_ROWS))
        step = min(max(_CHUNK_SCORES // (group * max(width, 1)), 1), _MAX_CHUNK_ROWS)
        for start in range(0, seq_q if seq_k else 0, step):
            stop, shift = min(start + step, seq_q), seq_k - seq_q
            first = int(max(start + shift - self.left, 0))
            end = int(min(stop + shift + self.right, seq_k))
            yield slice(start, stop), slice(first, max(end, first + 1))

    def _unit(self, unit: Unit) -> list[Tensor]:
        p = self.problem
        q, dout = (p.part(x, unit).detach().to(self.dtype) for x in (p.q, p.dout))
        k, v = (p.part(x, unit, of_keys=True).detach().to(self.dtype) for x in (p.k, p.v))
        out, dq, dk, dv = (torch.zeros_like(x, dtype=self.wide) for x in (dout, q, k, v))
        lse = torch.full_like(out[..., 0], -math.inf)
        if "sinks" in self.options and not unit.keys:
            lse[:] = self.options["sinks"].detach().view(-1, len(q), 1)[unit.kv_head]
        for rows, keys in self._chunks(len(q), len(unit.queries), len(unit.keys)):
            parts = (q[:, rows], k[:, keys], v[:, keys])
            leaves = [x.detach().requires_grad_(p.backward) for x in parts]
            outputs = self._attend(unit, rows, keys, *leaves)
            out[:, rows], lse[:, rows] = (x.detach() for x in outputs)
            if not p.backward:
                continue
            incoming = (dout[:, rows], p.part(p.dlse, unit)[:, rows].to(self.wide))
            count = 1 + p.lse_gradient
            torch.autograd.backward(outputs[:count], incoming[:count])
            for total, leaf in zip((dq[:, rows], dk[:, keys], dv[:, keys]), leaves, strict=True):
                assert leaf.grad is not None
                total.add_(leaf.grad)
        return [out, lse, *(x.to(self.dtype) for x in (dq, dk, dv))]

    def _attend(self, unit: Unit, rows: slice, keys: slice, *qkv: Tensor) -> tuple[Tensor, Tensor]:
        q, k, v = qkv
        b = torch.full((), unit.batch, device=q.device)
        h = torch.arange(len(q), device=q.device)[:, None, None] + unit.kv_head * len(q)
        i = torch.arange(rows.start, rows.stop, device=q.device)[:, None]
        j = torch.arange(keys.start, keys.stop, device=q.device)
        scores = _product(q, (k * self.options.get("scale", q.shape[-1] ** -0.5)).mT)
        scores = self._modified(scores, unit, (b, h, i, j))
        if "sinks" in self.options:
            sinks = self.options["sinks"][h].to(self.dtype)
            scores = torch.cat([scores, sinks.expand(-1, len(i), 1)], dim=-1)
        empty = (scores == -math.inf).all(dim=-1, keepdim=True)
        scores = scores.masked_fill(empty, 0)
        weights = scores.softmax(dim=-1)[..., : len(j)]
        if self.problem.kept is not None:
            weights = weights * self.problem.kept[b, h, i, j] / (1 - self.options["dropout"])
        lse = scores.to(self.wide).logsumexp(dim=-1).masked_fill(empty[..., 0], -math.inf)
        return _product(weights, v).masked_fill(empty, 0), lse

    def _modified(self, scores: Tensor, unit: Unit, indices: tuple[Tensor, ...]) -> Tensor:
        options, (b, h, i, j) = self.options, indices
        position = i + len(unit.keys) - len(unit.queries)
        if cap := options.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        if (slopes := options.get("alibi_slopes")) is not None:
            slope = slopes[h] if slopes.ndim == 1 else slopes[b, h]
            scores = scores - slope * (position - j).abs()
        if (bias := options.get("bias")) is not None:
            places = zip(indices[-bias.ndim :], bias.shape, strict=True)
            scores = scores + bias[tuple(index * (size > 1) for index, size in places)]
        if score_mod := options.get("score_mod"):
            scores = score_mod(scores, *indices)
        scores = scores.to(self.dtype)
        if self.left < math.inf:
            scores = scores.masked_fill(j < position - self.left, -math.inf)
        if self.right < math.inf:
            scores = scores.masked_fill(j > position + self.right, -math.inf)
        if mask_mod := options.get("mask_mod"):
            scores = scores.masked_fill(~mask_mod(*indices), -math.inf)
        return scores


def check(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
    """Forward and backward against the accuracy rule."""
    Problem(q, k, v, options).check()


def quantised(x: Tensor, dtype: torch.dtype, descale: Tensor) -> tuple[Tensor, Tensor]:
    """x as stored, and the numbers that it then stands for: exactly, if descale is a power of 2."""
    stored = (x / descale).to(dtype)
    return stored, (stored.float() * descale).to(x.dtype)


def random_descale(batch: int, kv_heads: int, device: str) -> Tensor:
    return torch.exp2(torch.randint(-5, 1, (batch, kv_heads))).to(device)


def assert_same_bits(actual: Results, expected: Results) -> None:
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def kept_by_dropout(shape: Sequence[int], dim: int, device: str, rate: float, seed: int) -> Tensor:
    """The weights kept by the first call after manual_seed(seed), read through one-hot values."""
    q, k, _ = random_qkv(shape, dim, device)
    columns = []
    for first in range(0, k.shape[1], dim):
        keys = torch.arange(k.shape[1], device=device)[:, None, None]
        v = (keys == first + torch.arange(dim, device=device)).to(k.dtype).expand_as(k)
        torch.manual_seed(seed)
        columns.append(flashjit.attention(q * 0, k, v, dropout=rate).transpose(1, 2) > 0)
    return torch.cat(columns, dim=-1)[..., : k.shape[1]]
