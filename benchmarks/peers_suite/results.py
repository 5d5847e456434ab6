"""The measurements, and their JSON file. Reading them needs neither PyTorch nor a GPU."""

import json
import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_RATES = ("tflops", "terabytes_per_second")


@dataclass
class Result:
    grid: str
    case: str
    pass_name: str
    contender: str
    flops: float
    # "ok", "wrong", "refused" (an override), "failed", or "fatal" (it cost the process its GPU)
    status: str = "ok"
    message: str = ""
    seconds: list[float] = field(default_factory=list)
    bytes: int = 0  # of K and V, in decoding
    # Relative, against float64: on the contender's own inputs, and on those before any rounding.
    error: float | None = None
    total_error: float | None = None
    # On peaked scores and activations, for each of the pass's tensors: the "rms" and the "largest"
    # error against float64, and as "rms_ratio" and "largest_ratio" those over FlashAttention-2's.
    errors: dict[str, dict[str, float]] = field(default_factory=dict)

    @property
    def tflops(self) -> float | None:
        return self.flops / statistics.median(self.seconds) / 1e12 if self.seconds else None

    @property
    def terabytes_per_second(self) -> float | None:
        return self.bytes / self.flops * self.tflops if self.tflops and self.bytes else None


def write_json(path: Path, header: dict[str, Any], results: Sequence[Result]) -> None:
    entries = [{**asdict(r), **{name: getattr(r, name) for name in _RATES}} for r in results]
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps({"version": FORMAT_VERSION, **header, "results": entries}) + "\n")
    draft.replace(path)


def read_json(path: Path) -> tuple[dict[str, Any], list[Result]]:
    """The header and the results."""
    try:
        header = json.loads(path.read_bytes())
        if header["version"] != FORMAT_VERSION:
            raise SystemExit(f"{path} does not have the format version {FORMAT_VERSION}")
        entries = header.pop("results")
        return header, [Result(**{k: v for k, v in x.items() if k not in _RATES}) for x in entries]
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise SystemExit(f"cannot read results from {path}: {error}") from None
