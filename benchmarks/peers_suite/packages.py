"""The calls of the peers that PyTorch does not bring: FlashAttention-4 and FlashInfer.

Each is imported in its first call, so a broken installation fails that peer alone.
"""

import functools
import importlib
import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from peers_suite.cases import DTYPES, KEY_PADDING, Case, Data, define, key_lengths_of
from peers_suite.storage import store

FLASH_ATTENTION_4, FLASHINFER = "flash-attn-4", "flashinfer-python"
_WORKSPACE_BYTES = 256 << 20


@functools.cache
def is_installed(package: str) -> bool:
    return next(iter(importlib.metadata.distributions(name=package)), None) is not None


def suits_flash_attention_4(case: Case) -> bool:
    variants = ("full", "causal", "window1024", "softcap50", KEY_PADDING)
    return case.kind != "decode" and case.variant in variants


def _with_padding_cleared_once(x: Tensor, lengths: Tensor) -> Tensor:
    """FlashAttention-4 leaves the gradients of keys past `seqused_k` unwritten.

    They are zeroed in the first backward pass, which is checked, and not in those that are timed.
    """

    def clear(gradient: Tensor) -> Tensor:
        hook.remove()
        padding = torch.arange(x.shape[1], device=x.device) >= lengths[:, None]
        return gradient.masked_fill(padding[..., None, None], 0)

    view = x.view_as(x)  # the other contenders share x
    hook = view.register_hook(clear)
    return view


def flash_attention_4(case: Case, data: Data) -> Callable[[], Tensor]:
    cute, ours = importlib.import_module("flash_attn.cute"), define(case).options
    options = {
        "causal": ours.get("causal", False),
        "window_size": tuple(None if x < 0 else x for x in ours.get("window", (-1, -1))),
        "softcap": ours.get("softcap", 0.0),
        "learnable_sink": ours.get("sinks"),
        "return_lse": True,
    }
    function, k, v = cute.flash_attn_varlen_func, data.k, data.v
    if case.packed:
        options |= dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), data.cu_seqlens)
        options |= dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), max(case.lengths))
    elif case.variant == KEY_PADDING:
        options["seqused_k"] = key_lengths_of(case)
        k, v = (_with_padding_cleared_once(x, key_lengths_of(case)) for x in (k, v))
    else:
        function = cute.flash_attn_func
    return lambda: function(data.q, k, v, **options)[0]


def suits_flashinfer(case: Case) -> bool:
    """Packed sequences and caches. It has no backward pass."""
    plain = case.variant in ("full", "causal") and not case.window and not case.sinks
    serves = case.packed or (case.kind == "decode" and case.layout == "bshd")
    return plain and serves and (case.is_mla or case.head_dim in (64, 128, 256))


def suits_flashinfer_batch(case: Case) -> bool:
    return suits_flashinfer(case) and case.kind == "decode" and not case.is_mla


class _PagedBatch(NamedTuple):
    """A decoding case as FlashInfer takes it: packed queries, and a ragged list of pages."""

    q: Tensor
    caches: tuple[Tensor, ...]
    query_starts: Tensor
    page_starts: Tensor
    pages: Tensor
    lengths: Tensor
    last_page_lengths: Tensor


def _starts(counts: Tensor) -> Tensor:
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()


def _paged_batch(case: Case, data: Data) -> _PagedBatch:
    (q, *caches), options = store(case, data, "paged")
    table, lengths = options["page_table"], options["lengths"]
    queries = lengths.new_tensor(case.lengths if case.packed else [case.seq_q] * case.batch)
    counts = -(-lengths // case.page_size)
    pages = table[torch.arange(table.shape[1], device=case.device) < counts[:, None]]
    last = lengths - (counts - 1).clamp_min(0) * case.page_size
    starts = _starts(queries), _starts(counts)
    return _PagedBatch(q.flatten(0, -3), tuple(caches), *starts, pages, lengths, last)


def _workspace(case: Case) -> Tensor:
    return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=case.device)


def _types(case: Case) -> dict[str, torch.dtype]:
    return dict.fromkeys(("q_data_type", "kv_data_type"), DTYPES[case.dtype])


def _packed(case: Case, data: Data) -> Callable[[], Tensor]:
    wrapper = importlib.import_module("flashinfer").BatchPrefillWithRaggedKVCacheWrapper(
        _workspace(case)
    )
    wrapper.plan(
        *(data.cu_seqlens, data.cu_seqlens, case.heads, case.kv_heads, case.head_dim),
        head_dim_vo=case.value_head_dim,
        causal=case.variant == "causal",
        **_types(case),
    )
    q, k, v = (x.detach() for x in data[:3])
    return lambda: wrapper.run(q, k, v, return_lse=True)[0]


def _latent(case: Case, data: Data) -> Callable[[], Tensor]:
    mla, batch = importlib.import_module("flashinfer.mla"), _paged_batch(case, data)
    wrapper = mla.BatchMLAPagedAttentionWrapper(_workspace(case))
    wrapper.plan(
        metadata=mla.MLAPlanMetadata.csr(
            batch.query_starts, batch.page_starts, batch.pages, batch.lengths
        ),
        num_heads=case.heads,
        head_dim_ckv=case.value_head_dim,
        head_dim_kpe=case.head_dim - case.value_head_dim,
        page_size=case.page_size,
        causal=case.variant == "causal",
        sm_scale=case.head_dim**-0.5,
        **_types(case),
    )
    cache = batch.caches[0].squeeze(2)
    return lambda: wrapper.run(query=batch.q, kv_cache=cache).view(data.dout.shape)


def _paged(case: Case, data: Data) -> Callable[[], Tensor]:
    package, batch = importlib.import_module("flashinfer"), _paged_batch(case, data)
    pages = batch.page_starts, batch.pages, batch.last_page_lengths
    sizes = case.heads, case.kv_heads, case.head_dim, case.page_size
    if case.seq_q == 1:
        wrapper = package.BatchDecodeWithPagedKVCacheWrapper(
            _workspace(case), use_tensor_cores=True
        )
        wrapper.plan(*pages, *sizes, **_types(case))
    else:
        wrapper = package.BatchPrefillWithPagedKVCacheWrapper(_workspace(case))
        causal = case.variant == "causal"
        wrapper.plan(batch.query_starts, *pages, *sizes, causal=causal, **_types(case))
    return lambda: wrapper.run(batch.q, batch.caches).view(data.dout.shape)


def flashinfer(case: Case, data: Data) -> Callable[[], Tensor]:
    """Its planning on the host is not timed."""
    return (_packed if case.kind != "decode" else _latent if case.is_mla else _paged)(case, data)


def flashinfer_batch(case: Case, data: Data) -> Callable[[], Tensor]:
    """The persistent kernel that it has for batches of chunks and single queries together."""
    batch = _paged_batch(case, data)
    wrapper = importlib.import_module("flashinfer").BatchAttention(device=case.device)
    wrapper.plan(
        *(batch.query_starts, batch.page_starts, batch.pages, batch.lengths),
        *(case.heads, case.kv_heads, case.head_dim, case.value_head_dim, case.page_size),
        causal=case.variant == "causal",
        **_types(case),
    )
    return lambda: wrapper.run(batch.q, batch.caches)[0].view(data.dout.shape)
