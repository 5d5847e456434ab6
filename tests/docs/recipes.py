"""Each recipe against its definition in float64, with gradients, and the picture of its tiles."""

import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

import flashjit
import manual

Names = dict[str, Any]
BLOCKS = {(x.name, x.language): x for x in manual.read(manual.ROOT / "docs/recipes.md").blocks}
ROW, COLUMN = torch.arange(1024)[:, None], torch.arange(1024)
CAUSAL = COLUMN <= ROW


def start() -> Names:
    """What the page's first block makes, on the CPU."""
    names: Names = {}
    exec(BLOCKS["recipes", "python"].text, names)
    torch.manual_seed(0)
    tensors = torch.randn(3, *names["q"].shape, dtype=names["q"].dtype)
    return names | dict(zip("qkv", tensors, strict=True)) | {"device": "cpu", "position": COLUMN}


def scores(names: Names, part: slice = slice(None)) -> Tensor:
    q, k = (names[x].double()[..., part] for x in "qk")
    return torch.einsum("bqhd,bkhd->bhqk", q, k) / q.size(-1) ** 0.5


def softmax(logits: Tensor, seen: Tensor) -> Tensor:
    return logits.masked_fill(~seen, -torch.inf).softmax(-1)


def documents(names: Names) -> Tensor:
    same = torch.block_diag(*(torch.ones(n, n) for n in (400, 240, 384))).bool()
    return softmax(scores(names), same & CAUSAL)


def neighbourhoods(names: Names) -> Tensor:
    line = torch.zeros(32, 32)
    for i in range(32):
        first = min(max(i - 3, 0), 32 - 7)
        line[i, first : first + 7] = 1
    return softmax(scores(names), torch.kron(line, line).bool())


def gates(names: Names) -> Tensor:
    later = torch.where(COLUMN < ROW, names["gate_logits"].double().sigmoid()[..., None], 1)
    weights = scores(names).exp() * later.cumprod(-2) * CAUSAL
    return weights / weights.sum(-1, keepdim=True)


def pair_bias(names: Names) -> Tensor:
    return softmax(scores(names) + names["pair"], COLUMN < 1024 - 300)


def sigmoid(names: Names) -> Tensor:
    return CAUSAL / (1 + 1024 * (-scores(names)).exp())


def differential(names: Names) -> Tensor:
    first, second = (softmax(scores(names, x), CAUSAL) for x in (slice(32), slice(32, 64)))
    return first - names["strength"] * second


def top_k(names: Names) -> Tensor:
    means = scores(names).detach().view(1, 2, 8, 128, 8, 128).mean((3, 5))
    seen = torch.eye(8).repeat(1, 2, 1, 1)
    for row in range(1, 8):
        seen[:, :, row].scatter_(-1, means[:, :, row, :row].topk(min(row, 2)).indices, 1)
    return softmax(scores(names), torch.kron(seen, torch.ones(128, 128)).bool() & CAUSAL)


def top_k_for_each_query(names: Names) -> Tensor:
    relevance = scores(names, slice(16)).detach()[:, :1].masked_fill(~CAUSAL, -torch.inf)
    cutoff = relevance.sort(descending=True).values[..., 31:32]
    return softmax(scores(names), (relevance >= cutoff) & CAUSAL)


def check(weights_of: Callable[[Names], Tensor], learned: list[str], run: Any) -> None:
    names = start()
    names = run(**names | {x: names[x].requires_grad_() for x in "qkv"})
    expected = torch.einsum("bhqk,bkhd->bqhd", weights_of(names), names["v"].double())
    leaves, dout = [names[x] for x in (*"qkv", *learned)], torch.randn_like(names["out"])
    ours, theirs = (
        [out, *torch.autograd.grad(out, leaves, dout.to(out.dtype))]
        for out in (names["out"], expected)
    )
    for a, b in zip(ours, theirs, strict=True):
        assert (a.double() - b).norm() < 0.02 * b.norm()  # bfloat16 keeps 8 bits


def picture(name: str) -> str:
    names = start()
    exec(BLOCKS[name, "python"].text, names)
    report = flashjit.explain(*(names[x] for x in "qkv"), arch="sm_90a", **names["options"])
    return "".join(f"{row}\n" for row in report.tiles.picture)


def first_block(run: Any) -> None:
    assert run()["v"].shape == (1, 1024, 2, 64)


BY_NAME: dict[str, Callable[[Any], None]] = {
    "recipes": first_block,
    "recipes/documents": partial(check, documents, []),
    "recipes/neighbourhoods": partial(check, neighbourhoods, []),
    "recipes/gates": partial(check, gates, ["gate_logits"]),
    "recipes/pair-bias": partial(check, pair_bias, ["pair"]),
    "recipes/sigmoid-attention": partial(check, sigmoid, []),
    "recipes/differential-attention": partial(check, differential, ["strength"]),
    "recipes/top-k-by-blocks": partial(check, top_k, []),
    "recipes/top-k-for-each-query": partial(check, top_k_for_each_query, []),
}

if __name__ == "__main__":
    print(json.dumps({name: picture(name) for name, language in BLOCKS if language == "tiles"}))
