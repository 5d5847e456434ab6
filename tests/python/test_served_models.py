"""The attention of real models in serving: at their own sizes on a GPU, cut down on the CPU."""

import math
import random
from typing import Any

import pytest
import torch
from torch import Tensor

from reference import assert_same_bits
from serving import UNUSED_ENTRY, Requests


def random_lengths(device: str, count: int, least: int, most: int) -> list[int]:
    generator = random.Random(count)
    if device == "cpu":
        count, least, most = min(count, 3), max(least // 16, 2), most // 16
    return [most, *(generator.randint(least, most) for _ in range(count - 1))]


@pytest.mark.parametrize("freed", [-1, UNUSED_ENTRY], ids=["unmapped", "holding NaN"])
@pytest.mark.parametrize("step", ["decode", "chunk"])
def test_mistral_with_pages_freed_behind_its_window(device: str, step: str, freed: int) -> None:
    window, chunk = (4096, 2048) if device == "cuda" else (256, 40)
    lengths, queries = random_lengths(device, 64, 1, 8192), 1
    if step == "chunk":
        lengths, queries = [window + chunk - 1, 2 * window + 77], chunk
    heads = (32, 8) if device == "cuda" else (4, 1)
    requests = Requests(device, heads, lengths, queries, page_size=16, append=True)
    table, first_seen = requests.arguments["page_table"], requests.arguments["lengths"] - window + 1
    page_ends = 16 * torch.arange(1, table.shape[1] + 1, device=device)
    table.masked_fill_(page_ends <= first_seen[:, None], freed)
    requests.check(causal=True, window=(window - 1, 0), check=True)


@pytest.mark.parametrize("window", [(127, 0), (-1, 0)], ids=["local", "global"])
def test_gpt_oss_counts_its_sinks_once(device: str, window: tuple[int, int]) -> None:
    lengths = [0, 1, *random_lengths(device, 5, 1, 4096), 131072 if device == "cuda" else 9]
    requests = Requests(device, (64, 8), lengths, dim=64, page_size=16)
    sinks = (3 * torch.randn(64, device=device)).bfloat16()
    options: dict[str, Any] = {"causal": True, "window": window, "scale": 1 / 8, "sinks": sinks}
    results = [requests.run(num_splits=n, **options) for n in (0, 1, 7)]
    assert_same_bits(requests.run(**{**options, "sinks": sinks.float()}), results[0])
    requests.check(*results, **options)


@pytest.mark.parametrize(("heads", "queries"), [(128, 1), (128, 2), (16, 1)])
def test_deepseek_v3_absorbed_mla(device: str, heads: int, queries: int) -> None:
    lengths = random_lengths(device, 127, 2, 4096) + ([131072] if device == "cuda" else [])
    shape: dict[str, Any] = {"dim": 576, "front_values": 512, "page_size": 64}
    requests = Requests(device, (heads, 1), lengths, queries, append=True, **shape)
    options: dict[str, Any] = {"causal": True, "scale": (1 + 0.1 * math.log(40)) ** 2 / 192**0.5}
    results = requests.run(**options)
    requests.check(results, **options)
    as_view = {"v_cache": requests.arguments["k_cache"][..., :512], "value_head_dim": None}
    assert_same_bits(requests.run(**as_view, **options), results)


@pytest.mark.parametrize(
    ("heads", "cache_dtype"),
    [((28, 4), None), ((28, 4), torch.float8_e4m3fn), ((7, 1), None)],
    ids=["bf16", "e4m3", "a quarter of the heads"],
)
def test_qwen2_5_with_a_prefill_chunk_among_decodes(
    device: str, heads: tuple[int, int], cache_dtype: torch.dtype | None
) -> None:
    chunk, longest = (2048, 32768) if device == "cuda" else (50, 300)
    decodes = [longest, *random_lengths(device, 254, 1, 1024)]
    lengths, queries = [2 * chunk + 5, *decodes, 0, 0], [chunk, *[1] * len(decodes), 0, 0]
    cache: dict[str, Any] = {"cache_dtype": cache_dtype, "page_size": 16}
    Requests(device, heads, lengths, queries, append=True, **cache).check(causal=True)


def random_trees(count: int, nodes: int, device: str) -> Tensor:
    """[tree, node, other]: whether the other is the node or one of its ancestors."""
    sees = torch.eye(nodes, dtype=torch.bool).repeat(count, 1, 1)
    for node in range(1, nodes):
        sees[:, node] |= sees[torch.arange(count), torch.randint(0, node, (count,))]
    return sees.to(device)


@pytest.mark.parametrize("count", [1, 32])
def test_eagle_verifies_a_new_tree_at_each_step(device: str, count: int) -> None:
    longest = (32768 if count == 1 else 4096) if device == "cuda" else 300
    count, heads = (count, (32, 8)) if device == "cuda" else (min(count, 2), (4, 1))
    cache: dict[str, Any] = {"page_size": 16, "capacity": longest + 60, "dtype": torch.float16}

    def step(most: int) -> Requests:
        lengths = [60 + most - i * most // (count + 8) for i in range(count)]
        return Requests(device, heads, lengths, 60, append=True, **cache)

    first, trees = step(longest // 4), random_trees(count, 60, device)
    prefix = first.arguments["lengths"]

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Any:
        return (kv < prefix[b]) | trees[b, q, (kv - prefix[b]).clamp_min(0)]

    graph, results = first.captured(mask_mod=mask_mod) if device == "cuda" else (None, {})
    for most in (longest, longest // 3):
        later = step(most)
        later.take_over(first)
        trees.copy_(random_trees(count, 60, device))
        if graph:
            graph.replay()
        later.check(results or later.run(mask_mod=mask_mod), mask_mod=mask_mod)
