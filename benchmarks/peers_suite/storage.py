"""The forms in which a contender of ours may be given a case's data."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from peers_suite.cases import Case, Data
from peers_suite.serving import tables_of

# By the kind of case.
STORAGES = {
    "attention": ("plain",),
    "decode": ("plain", "paged", "fp8_kv", "paged_fp8_kv"),
    "fp8": ("plain", "e4m3", "e4m3_vt", "mixed"),
}
_E4M3 = torch.float8_e4m3fn
_IN_FP8 = {"fp8_kv": "kv", "paged_fp8_kv": "kv", "e4m3": "qkv", "e4m3_vt": "qkv", "mixed": "qk"}


class Stored(NamedTuple):
    tensors: tuple[Tensor, ...]  # q, k and, unless it is the front of k, v
    options: dict[str, Any]


def in_fp8(storage: str, operand: str) -> bool:
    """If q is, the products run in fp8, and on other numbers than the case's own."""
    return operand in _IN_FP8.get(storage, "")


def _by_kv_head(x: Tensor, kv_heads: int) -> Tensor:
    return x.detach().reshape(*x.shape[:2], kv_heads, -1)


def _quantised(x: Tensor, kv_heads: int) -> tuple[Tensor, Tensor]:
    """With the least power of two that fits each batch entry and KV head, as its descale."""
    grouped = _by_kv_head(x, kv_heads)
    largest = torch.maximum(grouped.amax(dim=(1, 3)), -grouped.amin(dim=(1, 3))).float()
    descale = (largest.clamp_min(1e-3) / torch.finfo(_E4M3).max).log2().ceil().exp2().to(x.dtype)
    return (grouped / descale[:, None, :, None]).to(_E4M3).reshape(x.shape), descale.float()


def as_seen(case: Case, data: Data, storage: str) -> list[Tensor]:
    """The numbers that q, k and v stand for once they are stored, in the case's type."""

    def rounded(x: Tensor) -> Tensor:
        stored, descale = _quantised(x, case.kv_heads)
        grouped = _by_kv_head(stored.to(x.dtype), case.kv_heads)
        return (grouped * descale.to(x.dtype)[:, None, :, None]).reshape(x.shape)

    named = zip("qkv", data[:3], strict=True)
    return [rounded(x) if in_fp8(storage, name) else x for name, x in named]


def _paged(case: Case, caches: list[Tensor]) -> tuple[list[Tensor], Tensor]:
    """The caches in shuffled pages, and the page table."""
    pages_each = -(-case.seq_k // case.page_size)
    places = torch.randperm(case.batch * pages_each, generator=torch.Generator().manual_seed(0))
    sources = places.argsort().to(case.device)

    def shuffled(cache: Tensor) -> Tensor:
        raw = cache.view(torch.uint8)  # not every operation takes fp8
        if spare := pages_each * case.page_size - case.seq_k:
            raw = torch.nn.functional.pad(raw, (0, 0, 0, 0, 0, spare))
        pages = raw.reshape(len(places), case.page_size, *raw.shape[2:])
        return pages.index_select(0, sources).view(cache.dtype)

    table = places.view(case.batch, pages_each).to(case.device, torch.int32)
    return [shuffled(cache) for cache in caches], table


def swap_to_layout(case: Case, x: Tensor) -> Tensor:
    """From the axes of `Data` to those of the case's layout, and back."""
    return x.transpose(1, 2) if case.layout == "bhsd" else x


def store(case: Case, data: Data, storage: str) -> Stored:
    tensors = [data.q, data.k] if case.is_mla else [data.q, data.k, data.v]
    options: dict[str, Any] = {}
    if case.requests:
        tensors[1:] = [x.to(_E4M3) if in_fp8(storage, "k") else x for x in tensors[1:]]
        options = {"layout": case.layout, "value_head_dim": case.value_head_dim}
        return Stored(tuple(tensors), options | tables_of(case))
    for place, name in enumerate("qkv"[: len(tensors)]):
        if in_fp8(storage, name):
            tensors[place], options[f"{name}_descale"] = _quantised(tensors[place], case.kv_heads)
    if storage.startswith("paged"):
        tensors[1:], options["page_table"] = _paged(case, tensors[1:])
    tensors = [swap_to_layout(case, x).contiguous() for x in tensors]
    if storage == "e4m3_vt":
        raw = swap_to_layout(case, tensors[2]).view(torch.uint8).permute(0, 2, 3, 1).contiguous()
        tensors[2] = swap_to_layout(case, raw.permute(0, 3, 1, 2).view(_E4M3))
    options["layout"] = case.layout
    if case.kind == "decode":
        lengths = torch.full((case.batch,), case.seq_k, dtype=torch.int32, device=case.device)
        options["lengths"] = lengths
    if case.is_mla:
        options["value_head_dim"] = case.value_head_dim
    return Stored(tuple(tensors), options)
