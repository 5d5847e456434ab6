"""The shapes and variants that are timed, and their data."""

import csv
import functools
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from peers_suite import masks, packings, score_functions
from peers_suite.activations import Layer
from peers_suite.peaks import ALL_PEAKS, SHARPER_PEAKS, Peaks
from peers_suite.requests import BATCHES, Batch, pages_of, queries_and_keys

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PASSES = ("fwd", "bwd", "det")  # det is the deterministic backward pass
MLA_HEAD_DIMS = (576, 512)
# Each query lists random blocks of keys for each KV head: how many, and of what size.
GATHERED = {"top2048": (2048, 1), "top16x128": (16, 128)}
KEY_PADDING = "key_padding"  # a variant: each sequence has from a quarter to all of the keys
# The grids that `flashjit bench` has too.
_TABLE = list(
    csv.DictReader((Path(__file__).parents[2] / "cli/grids.csv").read_text().splitlines())
)
_VARIANT_ROWS = {row["variant"]: row for row in _TABLE if row["grid"] == "variants"}
VARIANTS = tuple(_VARIANT_ROWS)
DOCUMENTS = tuple(map(int, _VARIANT_ROWS["document"]["lengths"].split()))


@dataclass(frozen=True)
class Case:
    batch: int
    heads: int
    kv_heads: int
    seq_q: int
    seq_k: int
    head_dim: int
    variant: str = "causal"  # "full", or in VARIANTS, GATHERED, masks.MASKS or score_functions.ROWS
    layout: str = "bshd"
    dtype: str = "bf16"
    device: str = "cuda"
    kind: str = "attention"  # or "decode", or "fp8" for the forward pass in several types
    page_size: int = 16  # of the contenders that decode from a paged cache
    window: tuple[int, int] | None = None  # left and right, on top of the variant
    given_lengths: tuple[int, ...] = ()  # if packed; by default drawn from 1 to seq_q
    scores: Peaks | Layer | None = None  # one such sequence, repeated; by default all is normal
    requests: Batch = ()  # in the grid `serving`, whose queries are packed and whose cache is paged
    model: str = ""  # the name of a row of the grid `models`
    narrower_values: int = 0  # V's head size, if V is a tensor of its own and not as wide as K
    sinks: bool = False  # a trained logit for each head

    @property
    def packed(self) -> bool:
        return self.layout == "thd"

    @property
    def passes(self) -> tuple[str, ...]:
        if self.variant in masks.MASKS or self.variant in GATHERED or self.row:
            return PASSES[:2]
        return PASSES if self.kind == "attention" else PASSES[:1]

    @property
    def row(self) -> score_functions.Row | None:
        """In the grid `scores`."""
        return score_functions.ROWS.get(self.variant)

    @property
    def plain(self) -> "Case":
        """Without that row's score function or dropout."""
        return replace(self, variant=self.row.mask) if self.row else self

    @property
    def extents(self) -> masks.Extents:
        return masks.Extents(self.batch, self.heads, self.seq_q, self.device)

    @property
    def is_mla(self) -> bool:
        """The values are then the front of the keys."""
        return self.head_dim == MLA_HEAD_DIMS[0]

    @property
    def value_head_dim(self) -> int:
        return MLA_HEAD_DIMS[1] if self.is_mla else self.narrower_values or self.head_dim

    @property
    def label(self) -> str:
        lengths = f"s<={self.seq_q}" if self.packed else f"s{self.seq_q}x{self.seq_k}"
        heads = f"h{self.heads}/{self.kv_heads}"
        pages = f" p{self.page_size}" if self.kind == "decode" else ""
        if self.requests:
            return f"{' + '.join(map(str, self.requests))} {heads} d{self.head_dim}{pages}"
        window = f" w{self.window[0]},{self.window[1]}" if self.window else ""
        form = f"{window}{pages}{' bhsd' * (self.layout == 'bhsd')}"
        form += f" {self.dtype} {self.scores}" if self.scores else ""
        dims = f"d{self.head_dim}" + f"/{self.narrower_values}" * bool(self.narrower_values)
        shape = f"b{self.batch} {heads} {lengths} {dims}"
        return f"{self.model} {shape} {self.variant}{form}{' sinks' * self.sinks}".lstrip()

    @property
    def lengths(self) -> list[int]:
        """Of the packed sequences. `random()` gives the same numbers in every Python."""
        generator = random.Random(0)
        drawn = (1 + int(generator.random() * self.seq_q) for _ in range(self.batch))
        return list(self.given_lengths or drawn)


def _scored(tokens: int, heads: int, kv_heads: int, dim: int, **traits: Any) -> Case:
    """With about as many elements of q as in the grid `dense`."""
    batch = max(16384 * 2048 // (tokens * heads * dim), 1)
    return Case(batch, heads, kv_heads, tokens, tokens, dim, **traits)


def case_of_layer(layer: Layer) -> Case:
    q, k = layer.tensors[:2]
    _, tokens, heads, dim = q.shape
    dtype = next(name for name, known in DTYPES.items() if known == q.dtype)
    return _scored(tokens, heads, k.shape[2], dim, dtype=dtype, scores=layer)


def _tabled(row: dict[str, str]) -> Case:
    sizes = ("batch", "heads", "kv_heads", "seq_q", "seq_k", "head_dim")
    batch, heads, kv_heads, seq_q, seq_k, dim = (int(row[name]) for name in sizes)
    case = Case(batch, heads, kv_heads, seq_q, seq_k, dim, row["variant"])
    if row["grid"] == "varlen":
        return replace(case, layout="thd", given_lengths=tuple(map(int, row["lengths"].split())))
    return replace(case, kind=row["grid"]) if row["grid"] in ("decode", "fp8") else case


def _served(heads: int, kv_heads: int, requests: Batch) -> Case:
    queries, keys = zip(*queries_and_keys(requests), strict=True)
    dim, page_size = (MLA_HEAD_DIMS[0], 64) if kv_heads == 1 else (128, 16)
    case = Case(len(keys), heads, kv_heads, max(queries), max(keys), dim, "causal", "thd")
    return replace(
        case, kind="decode", page_size=page_size, given_lengths=queries, requests=requests
    )


def _packing(name: str, lengths: tuple[int, ...], heads: int = 16, **traits: Any) -> Case:
    case = Case(len(lengths), heads, heads, max(lengths), max(lengths), 128, layout="thd")
    return replace(case, model=name, given_lengths=lengths, **traits)


_GPT_OSS = Case(1, 64, 8, 8192, 8192, 64, model="gpt-oss", sinks=True)
_SHORT, _LONG_TAIL = packings.uniform(16, 512), packings.long_tail()
DOCUMENTS_AS_MASK, DOCUMENTS_PACKED = "documents", "documents packed"
_MODELS = [
    replace(_GPT_OSS, window=(127, 0)),
    _GPT_OSS,
    Case(1, 128, 128, 4096, 4096, 192, model="deepseek", narrower_values=128),
    Case(64, 16, 16, 256, 256, 72, "full", model="dit"),
    Case(4, 16, 16, 4096, 4096, 72, "full", model="dit"),
    Case(256, 12, 12, 197, 197, 64, "full", model="vit"),
    Case(64, 12, 12, 512, 512, 64, KEY_PADDING, model="bert"),
    Case(2, 16, 8, 8192, 8192, 256, window=(1023, 0), model="gemma"),
    _packing("16..512", _SHORT),
    _packing("16..512", _SHORT, variant="full"),
    _packing("16..512", _SHORT, 32, kv_heads=8),
    _packing("16..512", _SHORT, 12, head_dim=64, variant="full"),
    _packing("16..128", packings.uniform(16, 128)),
    _packing("longtail", _LONG_TAIL),
    _packing("longtail", _LONG_TAIL, 32, kv_heads=8),
    Case(2, 16, 16, sum(DOCUMENTS), sum(DOCUMENTS), 128, "document", model=DOCUMENTS_AS_MASK),
    _packing(DOCUMENTS_PACKED, DOCUMENTS * 2),
]
_PEAKED = (
    (1000, "causal", "bf16", ALL_PEAKS),
    (4096, "causal", "bf16", ALL_PEAKS),
    (4096, "full", "bf16", SHARPER_PEAKS),
    (1000, "causal", "fp16", SHARPER_PEAKS),
)
_MLA = ((16, 1, "full"), (128, 1, "full"), (128, 2, "causal"))
_MASK_SIZES = {"block_diffusion": (1, 8192), masks.BOOLEAN: (2, 4096)}  # batch and tokens
GRIDS: dict[str, list[Case]] = {
    **{
        grid: [_tabled(row) for row in _TABLE if row["grid"] == grid]
        for grid in dict.fromkeys(row["grid"] for row in _TABLE)
    },
    "mla": [
        Case(128, heads, 1, queries, 4096, MLA_HEAD_DIMS[0], variant, kind="decode", page_size=64)
        for heads, queries, variant in _MLA
    ],
    "serving": [_served(*row) for row in BATCHES],
    "models": _MODELS,
    "wide": [
        Case(1, 32, 4, 8192, 8192, 512),
        Case(1, 128, 1, 8192, 8192, MLA_HEAD_DIMS[0], "top2048"),
        Case(1, 64, 4, 32768, 32768, 128, "top16x128"),
    ],
    "peaked": [
        _scored(length, 16, 16, dim, variant=variant, dtype=dtype, scores=peaks)
        for dim in (64, 128, 256)
        for length, variant, dtype, chosen in _PEAKED
        for peaks in chosen
    ],
    "masks": [
        Case(batch, 16, 16, tokens, tokens, 128, name)
        for name in masks.MASKS
        for batch, tokens in [_MASK_SIZES.get(name, (1, 16384))]
    ],
    "scores": [
        Case(x.batch, x.heads, x.heads, x.tokens, x.tokens, dim, name)
        for name, x in score_functions.ROWS.items()
        for dim in x.head_dims
    ],
    "activations": [],  # a case for each layer of a file
    "cpu": [Case(1, 8, 8, 2048, 2048, 64, dtype="fp32", device="cpu")],
}


class Definition(NamedTuple):
    """A variant as flashjit's options, and as the functions of FlexAttention and the reference."""

    options: dict[str, Any]
    mask_mod: Callable[..., Tensor] | None = None
    score_mod: Callable[..., Tensor] | None = None


def _causal(case: Case) -> Callable[..., Tensor]:
    offset = case.seq_k - case.seq_q
    if offset == 0:
        return lambda b, h, q, kv: q >= kv
    return lambda b, h, q, kv: q + offset >= kv


def _documents(case: Case) -> Definition:
    pattern = torch.arange(len(DOCUMENTS)).repeat_interleave(torch.tensor(DOCUMENTS))
    positions = torch.arange(max(case.seq_q, case.seq_k))
    ids = pattern[positions % len(pattern)] + positions // len(pattern) * len(DOCUMENTS)
    document, causal = ids.to(case.device, torch.int32), _causal(case)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return causal(b, h, q, kv) & (document[q] == document[kv])

    return Definition({"mask_mod": mask_mod}, mask_mod)


def _gathered(case: Case) -> Definition:
    count, size = GATHERED[case.variant]
    blocks, group = -(-case.seq_k // size), case.heads // case.kv_heads
    shape = (case.batch, case.kv_heads, case.seq_q, blocks)
    generator = torch.Generator(case.device).manual_seed(1)
    draws = torch.rand(shape, generator=generator, device=case.device)
    indices = draws.topk(min(count, blocks)).indices
    listed = torch.zeros_like(draws, dtype=torch.bool).scatter_(-1, indices, True)
    return Definition(
        {"indices": indices.int(), "block_size": (1, size)},
        lambda b, h, q, kv: listed[b, h // group, q, kv // size],
    )


def _windowed(case: Case, window: tuple[int, int], inner: Definition) -> Definition:
    left, right = (case.seq_q + case.seq_k if side < 0 else side for side in window)
    offset, inner_mask = case.seq_k - case.seq_q, inner.mask_mod

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        near = (q + offset - kv <= left) & (kv - q - offset <= right)
        return near & inner_mask(b, h, q, kv) if inner_mask else near

    return Definition({**inner.options, "window": window}, mask_mod, inner.score_mod)


@functools.cache
def mask_of(case: Case) -> masks.Mask:
    return masks.MASKS[case.variant](case.extents)


@functools.cache
def block_mask_of(case: Case) -> Any:
    return masks.block_mask(mask_of(case), case.extents)


@functools.cache
def function_of(case: Case) -> score_functions.ScoreFunction:
    return case.row.make(case.extents) if case.row else score_functions.ScoreFunction()


@functools.cache
def key_lengths_of(case: Case) -> Tensor:
    """Under the variant KEY_PADDING."""
    generator, fewest = random.Random(0), -(-case.seq_k // 4)
    spread = case.seq_k + 1 - fewest
    lengths = [fewest + int(generator.random() * spread) for _ in range(case.batch)]
    return torch.tensor(lengths, dtype=torch.int32, device=case.device)


def _padded(case: Case) -> Definition:
    lengths = key_lengths_of(case)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return kv < lengths[b]

    return Definition({"mask_mod": mask_mod}, mask_mod)


@functools.cache
def define(case: Case) -> Definition:
    if case.sinks:
        inner = define(replace(case, sinks=False))
        sinks = torch.linspace(-1, 5, case.heads, device=case.device).requires_grad_()
        return inner._replace(options=inner.options | {"sinks": sinks})
    if case.variant == KEY_PADDING:
        return _padded(case)
    if case.row:
        plain, function = define(case.plain), function_of(case)
        return Definition(plain.options | function.options, plain.mask_mod, function.score_mod)
    if case.variant in masks.MASKS:
        mask_mod, size, indices, _ = mask_of(case)
        listed = {"indices": indices, "block_size": size}
        return Definition({"mask_mod": mask_mod} if indices is None else listed, mask_mod)
    if case.variant in GATHERED:
        return _gathered(case)
    if case.window:
        return _windowed(case, case.window, define(replace(case, window=None)))
    causal, offset = _causal(case), case.seq_k - case.seq_q
    slopes = torch.exp2(-8 * torch.arange(1, case.heads + 1) / case.heads).to(case.device)

    def window(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return causal(b, h, q, kv) & (q + offset - kv < 1024)

    def prefix(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return causal(b, h, q, kv) | (kv < 2048)

    def alibi(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return score + slopes[h] * (kv - q - offset)

    def softcap(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return 50 * torch.tanh(score / 50)

    if case.variant == "document":
        return _documents(case)
    return {
        "full": Definition({}),
        "causal": Definition({"causal": True}, causal),
        "causal_by_hand": Definition({"mask_mod": causal}, causal),
        "window1024": Definition({"causal": True, "window": (1023, 0)}, window),
        "prefix2048": Definition({"mask_mod": prefix}, prefix),
        "alibi": Definition({"causal": True, "alibi_slopes": slopes}, causal, alibi),
        "softcap50": Definition({"causal": True, "softcap": 50.0}, causal, softcap),
    }[case.variant]


def _visible_pairs(case: Case) -> int:
    """Of one head, in all sequences together."""
    if case.requests:
        return sum(q * k - q * (q - 1) // 2 for q, k in queries_and_keys(case.requests) if k)
    if case.packed:
        return sum(
            _visible_pairs(replace(case, batch=1, seq_q=length, seq_k=length, layout="bshd"))
            for length in case.lengths
        )
    if case.variant == "full" and not case.window:
        return case.batch * case.seq_q * case.seq_k
    if case.variant == "causal" and not case.window:
        rows = min(case.seq_q, case.seq_k)
        return case.batch * (rows * case.seq_k - rows * (rows - 1) // 2)
    if case.variant == KEY_PADDING:
        return case.seq_q * int(key_lengths_of(case).sum())
    mask_mod = define(case).mask_mod
    assert mask_mod is not None
    keys = torch.arange(case.seq_k, device=case.device)
    chunks = torch.arange(case.seq_q, device=case.device).split(2048)
    entries = range(case.batch if case.variant in masks.MASKS else 1)
    pairs = sum(int(mask_mod(b, 0, rows[:, None], keys).sum()) for b in entries for rows in chunks)
    return pairs * case.batch // len(entries)


def forward_flops(case: Case) -> float:
    return 2.0 * (case.head_dim + case.value_head_dim) * case.heads * _visible_pairs(case.plain)


def cache_elements(case: Case) -> int:
    """Of K and V together."""
    keys = sum(k for _, k in queries_and_keys(case.requests)) or case.batch * case.seq_k
    return keys * case.kv_heads * case.head_dim * (1 if case.is_mla else 2)


class Data(NamedTuple):
    """[batch, seq, head, dim] however they lie in memory, or [token, head, dim] if packed.

    Unless decoding, q, k and v have gradients.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    dout: Tensor
    cu_seqlens: Tensor | None


def _repeated(case: Case, scores: Peaks | Layer, generator: torch.Generator) -> Data:
    if isinstance(scores, Layer):
        q, k, v, dout = scores.tensors
    else:
        shape = (4, 1, case.seq_q, case.heads, case.head_dim)
        q, k, v, dout = torch.randn(shape, generator=generator, device=case.device)
        scores.impose(q, k, generator)
    q, k, v, dout = (
        x.to(case.device, DTYPES[case.dtype]).repeat(case.batch, 1, 1, 1) for x in (q, k, v, dout)
    )
    return Data(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), dout, None)


def make_data(case: Case, filled: bool = True) -> Data:
    generator = torch.Generator(case.device).manual_seed(0)
    if case.scores and filled:
        return _repeated(case, case.scores, generator)

    def tensor(length: int, heads: int, dim: int = case.head_dim, paged: bool = False) -> Tensor:
        rows = (sum(case.lengths),) if case.packed else (case.batch, length)
        if paged:
            rows = (sum(pages_of(case.requests, case.page_size)), case.page_size)
        x = torch.empty(*rows, heads, dim, dtype=DTYPES[case.dtype], device=case.device)
        if case.layout == "bhsd":
            x = x.view(case.batch, heads, length, dim).transpose(1, 2).detach()
        return x.normal_(generator=generator) if filled else x

    cache = functools.partial(tensor, case.seq_k, case.kv_heads, paged=bool(case.requests))
    q, k = tensor(case.seq_q, case.heads), cache()
    v = k[..., : case.value_head_dim] if case.is_mla else cache(case.value_head_dim)
    if case.kind != "decode":
        q, k = q.requires_grad_(), k.requires_grad_()
        v = k[..., : case.value_head_dim] if case.is_mla else v.requires_grad_()
    elif filled:
        # With numbers that e4m3 holds exactly, every form of cache has the same right result.
        for x in (k, v):
            x.copy_(x.to(torch.float8_e4m3fn))
    boundaries = [0, *itertools.accumulate(case.lengths)]
    return Data(
        q,
        k,
        v,
        tensor(case.seq_q, case.heads, case.value_head_dim),
        torch.tensor(boundaries, dtype=torch.int32, device=case.device) if case.packed else None,
    )
