"""Scores with the peaks that trained models have, and normal random data lacks."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# What all queries share, for a key to answer. Were it much larger than their other coordinates,
# a sink's dk would be one number for each head, and its error a matter of chance.
_SHARED_COORDINATE = 2.0


@dataclass(frozen=True)
class Peaks:
    """`amount` is one key's margin over the rest, the standard deviation, or the whole drift."""

    kind: Literal["sink", "retrieved", "diagonal", "large", "rising", "falling"]
    amount: int

    def __str__(self) -> str:
        return f"{self.kind} {self.amount}"

    def impose(self, q: Tensor, k: Tensor, generator: torch.Generator) -> None:
        """Changes normal q and k of one shape, [1, tokens, heads, size], in place."""
        _, tokens, heads, size = q.shape
        product = self.amount * size**0.5
        if self.kind == "large":
            q *= self.amount
        elif self.kind in ("retrieved", "diagonal"):
            chosen = torch.arange(tokens, device=q.device)[:, None].expand(tokens, heads)
            if self.kind == "retrieved":
                chosen = (chosen * q.new_empty(tokens, heads).uniform_(generator=generator)).long()
            keys = k[:, chosen, torch.arange(heads, device=q.device)]
            q += product * keys / keys.square().sum(-1, keepdim=True)
        else:
            if self.kind == "sink":
                profile = (torch.arange(tokens, device=q.device) == 0).float()
            else:
                first = -0.5 if self.kind == "rising" else 0.5
                profile = torch.linspace(first, -first, tokens, device=q.device)
            q[..., 0] = _SHARED_COORDINATE
            k[..., 0] = profile[:, None] * (product / _SHARED_COORDINATE)


ALL_PEAKS = (
    *(Peaks(kind, x) for kind in ("sink", "retrieved", "diagonal") for x in (4, 6, 8, 16)),
    Peaks("large", 3),
    Peaks("large", 8),
    Peaks("rising", 12),
    Peaks("rising", 48),
    Peaks("falling", 48),
)
SHARPER_PEAKS = tuple(peaks for peaks in ALL_PEAKS if peaks.amount in (8, 16, 48))
