"""Guards against timing a wrong result. The accuracy rule proper is the tests' job."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from peers_suite.cases import Case, Data, define

# Relative errors in bf16: of a whole tensor, and of its worst row. Rounding gives about 0.004.
_WHOLE_LIMIT, _ROW_LIMIT = 0.02, 0.1
_LIMIT_FACTORS = {"bf16": 1.0, "fp16": 0.25, "fp32": 0.005}
_CHUNK_ROWS, _CHUNK_SCORES = 2048, 1 << 29
# Rounding to e4m3 moves a number by about 0.027. The weights are rounded, and before them q, k, v.
FP8_KERNEL_LIMIT = 0.04
_FP8_LIMIT_FACTOR = 4.0
_ERROR_ROWS = 256


def by_name(results: Sequence[Tensor]) -> dict[str, Tensor]:
    """The results of the forward pass, of the backward pass, or of both. MLA has no dv."""
    names = ("out", "dq", "dk", "dv")
    return dict(zip(names[1:] if len(results) in (2, 3) else names, results, strict=False))


def _sample(case: Case, tensor: Tensor) -> Tensor:
    """[head, seq, dim] of the last sequence's last key-value head and its query heads."""
    rows = tensor[-case.lengths[-1] :] if case.packed else tensor[-1]
    return rows[:, -(rows.shape[1] // case.kv_heads) :].detach().transpose(0, 1).float()


def _attend(case: Case, rows: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Plain attention of some rows of the last sequence's last heads, as [head, row, dim]."""
    options, mask_mod, score_mod = define(case)
    k, v = (x.repeat_interleave(len(q) // len(x), dim=0) if len(x) > 1 else x for x in (k, v))
    heads = torch.arange(case.heads - len(q), case.heads, device=q.device)[:, None, None]
    indices = (case.batch - 1, heads, rows[:, None], torch.arange(k.shape[1], device=q.device))
    scores: Tensor = (q[:, rows] * case.head_dim**-0.5) @ k.transpose(1, 2)
    if score_mod:
        scores = score_mod(scores, *indices)
    share: Tensor | float = 1.0  # of each row's weight, that which goes to keys
    if mask_mod:
        visible: Tensor = mask_mod(*indices)
        share = visible.any(-1, keepdim=True)
        scores = scores.masked_fill(~visible & share, -math.inf)
    if case.sinks:
        margin = scores.logsumexp(-1, keepdim=True) - options["sinks"].detach()[heads]
        share = margin.sigmoid() * share
    return scores.softmax(-1) @ v * share


def reference(case: Case, tensors: Sequence[Tensor], backward: bool, chunk: int) -> list[Tensor]:
    """From q, k, v and dout to out, and perhaps dq, dk and dv, `chunk` rows at a time."""
    q, k, v = (x.clone().requires_grad_(backward) for x in tensors[:3])
    outs = []
    for rows in torch.arange(q.shape[1], device=q.device).split(chunk):
        out = _attend(case, rows, q, k, v)
        if backward:
            out.backward(tensors[3][:, rows])
        outs.append(out.detach())
    return [torch.cat(outs, dim=1), *(x.grad for x in (q, k, v) if x.grad is not None)]


def relative_error(case: Case, qkv: Sequence[Tensor], out: Tensor) -> float:
    """The root mean square of sampled rows' relative errors, against float64 on these inputs."""
    q, k, v, actual = (_sample(case, x).double() for x in (*qkv, out))
    step = max(q.shape[1] // _ERROR_ROWS, 1)
    rows = torch.arange(q.shape[1] - 1, -1, -step, device=q.device)
    expected = _attend(case, rows, q, k, v)
    errors = (actual[:, rows] - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return float(errors.square().mean().sqrt())


def difference(actual: Tensor, expected: Tensor, factor: float = 1.0) -> str | None:
    errors = (actual.float() - expected).norm(dim=-1)
    sizes = expected.float().norm(dim=-1)
    typical = sizes.square().mean().sqrt() + 1e-4
    whole = float(errors.square().mean().sqrt() / typical)
    row = float((errors / (sizes + typical)).max())
    if whole <= _WHOLE_LIMIT * factor and row <= _ROW_LIMIT * factor:  # NaN fails
        return None
    return f"by {whole:.2g} overall and {row:.2g} in its worst row"


class Checker:
    """Compares a sample with the reference, and all the rest with the first good result."""

    def __init__(self, case: Case, data: Data, backward: bool) -> None:
        self._case = case
        sample = [_sample(case, x) for x in data[:4]]
        chunk = min(_CHUNK_ROWS, max(_CHUNK_SCORES // (len(sample[0]) * case.seq_k), 1))
        self._expected = by_name(reference(case, sample, backward, chunk))
        if case.is_mla and backward:
            self._expected["dk"][..., : case.value_head_dim] += self._expected.pop("dv")
        self._accepted: dict[str, tuple[str, Tensor]] = {}

    def fault(self, contender: str, results: tuple[Tensor, ...], fp8: bool = False) -> str | None:
        factor = _FP8_LIMIT_FACTOR if fp8 else _LIMIT_FACTORS[self._case.dtype]
        named = by_name(results)
        for name, result in named.items():
            source, whole = self._accepted.get(name, ("itself", result))
            for against, actual, expected in (
                ("the reference", _sample(self._case, result), self._expected[name]),
                (source, result, whole),
            ):
                if how := difference(actual, expected, factor):
                    return f"{name} differs from {against} {how}"
        for name, result in () if fp8 else named.items():
            self._accepted.setdefault(name, (contender, result))
        return None
