"""Stands in for vLLM's model runner: it lays out the caches, and describes each step."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import (
    AttentionSpec,
    KVCacheLayout,
    KVCacheTensor,
    compute_layout_strides,
    create_kv_cache_views,
)

PAGES_EACH = 8
REQUESTS = 4


def configured(model: Path, **arguments: Any) -> VllmConfig:
    """As `vllm serve MODEL --attention-backend flashjit` does."""
    arguments = {
        "max_model_len": 96,
        "enforce_eager": True,
        "skip_tokenizer_init": True,
    } | arguments
    return EngineArgs(str(model), attention_backend="flashjit", **arguments).create_engine_config()


class Runner:
    """For all the attention layers that have been made under `config`."""

    def __init__(self, config: VllmConfig, layout: KVCacheLayout = KVCacheLayout.LBNHC) -> None:
        self.config, self.rows = config, config.cache_config.block_size
        self.layers = config.compilation_config.static_forward_context
        first, names = next(iter(self.layers.values())), list(self.layers)
        spec = AttentionSpec(
            block_size=self.rows,
            num_kv_heads=first.num_kv_heads,
            head_size=first.head_size,
            head_size_v=first.head_size_v,
            dtype=first.kv_cache_torch_dtype,
        )
        pages = 1 + REQUESTS * PAGES_EACH  # the first is vLLM's null block
        size = len(names) * pages * spec.page_size_bytes
        nans = torch.full((size,), -1, dtype=torch.int8)
        strides = compute_layout_strides(spec, pages, len(names), layout)
        place = KVCacheTensor(size, names, layer_stride=strides[0], block_stride=strides[1])
        for name, cache in zip(
            names, create_kv_cache_views(nans, spec, pages, layout, place), strict=True
        ):
            self.layers[name].kv_cache = cache
        self.builder = first.attn_backend.get_builder_cls()(
            spec, names, config, torch.device("cpu")
        )
        self.table = 1 + torch.randperm(pages - 1, dtype=torch.int32).view(REQUESTS, PAGES_EACH)
        self.lengths = [0] * REQUESTS

    @contextmanager
    def step(self, counts: Sequence[int], spare: int = 0, **more: Any) -> Iterator[Tensor]:
        """Gives each request so many more tokens, and yields their positions.

        `spare` tokens and one request pad the batch, as for a CUDA graph.
        """
        owners = torch.arange(REQUESTS).repeat_interleave(torch.tensor(counts))
        positions = torch.cat(
            [torch.arange(n) + x for n, x in zip(counts, self.lengths, strict=True)]
        )
        slots = (
            self.table[owners, positions // self.rows].long() * self.rows + positions % self.rows
        )
        slots = torch.cat([slots, torch.full((spare,), -1)])
        self.lengths = [x + n for n, x in zip(counts, self.lengths, strict=True)]
        starts = torch.tensor([0, *itertools.accumulate([*counts, 0])], dtype=torch.int32)
        lengths = torch.tensor([*self.lengths, 0], dtype=torch.int32)
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=lengths,
            seq_lens_cpu_upper_bound=lengths,
            num_reqs=REQUESTS + 1,
            num_actual_tokens=len(slots),
            max_query_len=max(counts),
            max_seq_len=max(self.lengths),
            block_table_tensor=torch.cat([self.table, torch.zeros_like(self.table[:1])]),
            slot_mapping=slots,
            **more,
        )
        metadata = dict.fromkeys(self.layers, self.builder.build(0, common))
        with set_forward_context(
            metadata, self.config, slot_mapping=dict.fromkeys(self.layers, slots)
        ):
            yield torch.cat([positions, positions.new_zeros(spare)])
