"""Checks whole results in the grid `scores`, where a gradient may sum over the batch."""

import math

import torch
from torch import Tensor

from peers_suite.cases import Case, Data, define, function_of
from peers_suite.checking import Checker, difference
from peers_suite.contenders import Plain

_NAMES = ("out", "dq", "dk", "dv")


def _reference(case: Case, data: Data, backward: bool) -> list[Tensor]:
    """Out and the gradients without dropout, in fp32 and one head at a time."""
    _, mask_mod, score_mod = define(case)
    q, k, v = (x.detach().float().requires_grad_() for x in data[:3])
    leaves = (q, k, v, *function_of(case).trained) if backward else ()
    out, *sums = (torch.zeros_like(x, dtype=torch.float32) for x in (data.dout, *leaves))
    b = torch.arange(case.batch, device=case.device)[:, None, None]
    kv = torch.arange(case.seq_k, device=case.device)
    for h in range(case.heads):
        scores = q[:, :, h] @ k[:, :, h].mT * case.head_dim**-0.5
        if score_mod:
            scores = score_mod(scores, b, h, kv[:, None], kv)
        if mask_mod:
            scores = scores.masked_fill(~mask_mod(b, h, kv[:, None], kv), -math.inf)
        head = scores.softmax(-1) @ v[:, :, h]
        out[:, :, h] = head.detach()
        if backward:
            parts = torch.autograd.grad(head, leaves, data.dout[:, :, h].float())
            for total, part in zip(sums, parts, strict=True):
                total += part
    return [out, *sums]


def _dropout_difference(actual: Tensor, expected: Tensor, rate: float) -> str | None:
    """Each contender drops other weights. On normal data the mean and the noise are still known."""
    energy = expected.square().sum()
    gain = float((actual * expected).sum() / energy)
    noise = float((actual - expected).square().sum() / energy) / (rate / (1 - rate))
    if abs(gain - 1) < rate / 2 and 0.7 < noise < 1.5:  # NaN fails
        return None
    return f"with a gain of {gain:.3g} and {noise:.2g} times dropout's noise"


class ScoreChecker:
    def __init__(self, case: Case, data: Data, backward: bool) -> None:
        self._plain = Checker(case.plain, data, backward)
        self._rate = function_of(case).dropout
        self._expected = _reference(case, data, backward)

    def fault(self, contender: str, results: tuple[Tensor, ...], fp8: bool = False) -> str | None:
        if contender == Plain.name:
            return self._plain.fault(contender, results, fp8)
        places = [0] if len(results) == 1 else range(1, len(self._expected))
        for place, actual in zip(places, results, strict=True):
            expected = self._expected[place]
            if self._rate:
                how = _dropout_difference(actual.float(), expected, self._rate)
            else:
                how = difference(actual, expected)
            if how:
                trained = f"the gradient of the trained tensor {list(expected.shape)}"
                name = _NAMES[place] if place < len(_NAMES) else trained
                return f"{name} differs from the reference {how}"
        return None
