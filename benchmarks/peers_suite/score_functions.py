"""The score functions of the grid `scores`, with the tensors that they train."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peers_suite.masks import Extents

_IMAGE_WIDTH = 64
_T5_BUCKETS, _T5_DISTANCE = 32, 128


class ScoreFunction(NamedTuple):
    score_mod: Callable[..., Tensor] | None = None
    trained: tuple[Tensor, ...] = ()
    bias: Tensor | None = None  # if the function only adds it
    dropout: float = 0.0

    @property
    def options(self) -> dict[str, Any]:
        if self.bias is not None:
            return {"bias": self.bias}
        return {"score_mod": self.score_mod, "dropout": self.dropout}


def _normal(device: str, *shape: int, dtype: torch.dtype = torch.float32, seed: int = 1) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=dtype, device=device)


def _gate(extents: Extents) -> ScoreFunction:
    batch, heads, tokens, device = extents
    forgotten = torch.nn.functional.logsigmoid(_normal(device, batch, heads, tokens) + 5)
    c = forgotten.cumsum(-1).requires_grad_()
    return ScoreFunction(lambda s, b, h, q, kv: s + c[b, h, q] - c[b, h, kv], (c,))


def _slopes(extents: Extents) -> ScoreFunction:
    _, heads, _, device = extents
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads).requires_grad_()
    return ScoreFunction(lambda s, b, h, q, kv: s + slopes[h] * (kv - q), (slopes,))


def _temperature(extents: Extents) -> ScoreFunction:
    _, heads, _, device = extents
    factors = torch.linspace(0.5, 1.5, heads, device=device).requires_grad_()
    return ScoreFunction(lambda s, b, h, q, kv: s * factors[h], (factors,))


def _t5(extents: Extents) -> ScoreFunction:
    _, heads, n, device = extents
    offsets, exact = torch.arange(-n, n, device=device), _T5_BUCKETS // 4
    distance = offsets.abs()
    far = exact + exact * torch.log(distance.clamp_min(1) / exact) / math.log(_T5_DISTANCE / exact)
    one_side = torch.where(distance < exact, distance, far.long().clamp_max(2 * exact - 1))
    bucket = (one_side + 2 * exact * (offsets > 0)).int()
    table = _normal(device, heads, _T5_BUCKETS).requires_grad_()
    return ScoreFunction(lambda s, b, h, q, kv: s + table[h, bucket[kv - q + n]], (table,))


def _swin(extents: Extents) -> ScoreFunction:
    _, heads, tokens, device = extents
    rows, w = tokens // _IMAGE_WIDTH, _IMAGE_WIDTH
    table = _normal(device, heads, 2 * rows - 1, 2 * w - 1).requires_grad_()

    def score_mod(s: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return s + table[h, q // w - kv // w + (rows - 1), q % w - kv % w + (w - 1)]

    return ScoreFunction(score_mod, (table,))


def _sam(extents: Extents) -> ScoreFunction:
    (batch, heads, tokens, device), w = extents, _IMAGE_WIDTH
    rel_h = _normal(device, batch, heads, tokens, tokens // w).requires_grad_()
    rel_w = _normal(device, batch, heads, tokens, w, seed=2).requires_grad_()

    def score_mod(s: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return s + rel_h[b, h, q, kv // w] + rel_w[b, h, q, kv % w]

    return ScoreFunction(score_mod, (rel_h, rel_w))


def _bias(extents: Extents, trained: bool = True, shared: bool = False) -> ScoreFunction:
    batch, heads, tokens, device = extents
    bias = _normal(device, 1 if shared else batch, heads, tokens, tokens, dtype=torch.bfloat16)
    return ScoreFunction(
        lambda s, b, h, q, kv: s + bias[0 if shared else b, h, q, kv],
        (bias.requires_grad_(),) if trained else (),
        bias,
    )


class Row(NamedTuple):
    make: Callable[[Extents], ScoreFunction]
    batch: int
    heads: int
    tokens: int
    head_dims: tuple[int, ...]
    mask: str = "full"
    peers: tuple[str, ...] = ("flex",)


ROWS = {
    "gate": Row(_gate, 2, 16, 4096, (128,), "causal"),
    "slopes": Row(_slopes, 2, 16, 4096, (128,), "causal"),
    "temperature": Row(_temperature, 4, 16, 2048, (64,)),
    "t5_table": Row(_t5, 4, 16, 2048, (64,)),
    "swin_table": Row(_swin, 4, 16, 2048, (64,)),
    "sam_tables": Row(_sam, 4, 16, 2048, (64,)),
    "fixed_bias": Row(
        lambda x: _bias(x, trained=False),
        2,
        16,
        2048,
        (64,),
        peers=("cudnn", "efficient", "flex", "torch"),
    ),
    "trained_bias": Row(_bias, 2, 16, 2048, (64,), peers=("efficient", "flex")),
    "pair_bias": Row(
        lambda x: _bias(x, shared=True), 384, 4, 384, (32,), peers=("efficient", "flex")
    ),
    "dropout": Row(
        lambda _: ScoreFunction(dropout=0.1), 4, 16, 4096, (64, 128), "causal", ("cudnn", "fa2")
    ),
}
