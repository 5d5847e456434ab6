"""Errors against float64, as multiples of FlashAttention-2's on the same inputs."""

import math
from collections.abc import Sequence

from torch import Tensor

from peers_suite.cases import Case, Data
from peers_suite.checking import by_name, reference
from peers_suite.contenders import PEERS, Peer

# Beyond this multiple a result is wrong, not merely inaccurate. A limit on the relative error
# would not do: under a sharp peak, dq and dk are mostly rounding error in any implementation.
_WRONG_RATIO = 10
_CHUNK_SCORES = 1 << 26


def baseline(case: Case) -> Peer:
    """PyTorch's flash back end."""
    return PEERS["fa2" if case.device == "cuda" else "torch"]


def _reference(case: Case, data: Data) -> list[Tensor]:
    """out, dq, dk and dv of the first sequence, which all the others repeat."""
    first = [x.detach()[0].transpose(0, 1).double() for x in data[:4]]
    chunk = max(_CHUNK_SCORES // (case.heads * case.seq_k), 1)
    return [x.transpose(0, 1) for x in reference(case, first, True, chunk)]


def _ratio(ours: float, theirs: float) -> float:
    if theirs == 0:
        return 1.0 if ours == 0 else math.inf
    return ours / theirs


class Accuracy:
    """For a case with `scores`. Every sequence and head of a result counts."""

    def __init__(self, case: Case, data: Data) -> None:
        self._expected = by_name(_reference(case, data))
        theirs = [x for name in ("fwd", "bwd") for x in baseline(case).bind(case, data, name)()]
        self._theirs = {name: self._sizes(name, x) for name, x in by_name(theirs).items()}

    def _sizes(self, name: str, result: Tensor) -> dict[str, float]:
        errors = (result.double() - self._expected[name]).abs()
        return {"rms": float(errors.square().mean().sqrt()), "largest": float(errors.max())}

    def errors(self, results: Sequence[Tensor]) -> dict[str, dict[str, float]]:
        """As `Result.errors`."""
        errors = {name: self._sizes(name, x) for name, x in by_name(results).items()}
        for name, sizes in errors.items():
            sizes |= {f"{x}_ratio": _ratio(sizes[x], self._theirs[name][x]) for x in sizes}
        return errors


def gross_error(errors: dict[str, dict[str, float]]) -> str | None:
    for name, sizes in errors.items():
        if not sizes["rms_ratio"] <= _WRONG_RATIO:  # NaN fails
            return f"{name} has {sizes['rms_ratio']:.3g} times the error of PyTorch's flash kernel"
    return None
