"""The attention of real models in training: at their own sizes on a GPU, cut down on the CPU."""

import math
from typing import Any

import pytest
import torch
from torch import Tensor

from reference import (
    Problem,
    assert_same_bits,
    boundaries,
    check,
    kept_by_dropout,
    random_qkv,
    random_tensor,
)


def model_shape(device: str, batch: int, heads: int, kv_heads: int, *lengths: int) -> list[int]:
    if device == "cuda":
        return [batch, heads, kv_heads, *lengths]
    return [1, heads // kv_heads, 1, *(min(length, 200 + length % 61) for length in lengths)]


def causal_window(device: str, keys: int) -> dict[str, Any]:
    return {"causal": True, "window": (keys - 1 if device == "cuda" else keys // 40, 0)}


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (64, 8), (4, 1)])
def test_llama3_on_packed_documents(device: str, heads: int, kv_heads: int) -> None:
    lengths = [3000, 1, 211, 1900, 640, 2300, 140]
    if device == "cpu":
        heads, kv_heads, lengths = heads // kv_heads, 1, [n // 20 + 1 for n in lengths]
    projection = random_tensor(sum(lengths), heads + 2 * kv_heads, 128, device=device)
    q, k, v = projection.split([heads, kv_heads, kv_heads], dim=1)
    options = {"layout": "thd", "cu_seqlens_q": boundaries(lengths, device), "causal": True}
    problem = Problem(q, k, v, options)
    problem.check(problem.run(), problem.run(deterministic=True))


@pytest.mark.parametrize("lengths", [(32768, 32768), (2048, 6143)], ids=["whole", "chunk"])
def test_mistral_sliding_window(device: str, lengths: tuple[int, int]) -> None:
    shape = model_shape(device, 1, 32, 8, *lengths)
    check(*random_qkv(shape, 128, device), **causal_window(device, 4096))


@pytest.mark.parametrize(
    ("heads", "dim", "scale"), [(16, 256, 1 / 16), (32, 128, 1 / 12)], ids=["9b", "27b"]
)
def test_gemma2_softcap_with_window(device: str, heads: int, dim: int, scale: float) -> None:
    q, k, v = random_qkv(model_shape(device, 1, heads, heads // 2, 8192, 8192), dim, device)
    options = {"softcap": 50.0, "scale": scale, **causal_window(device, 4096)}
    problem = Problem(q * 12, k, v, options)  # scores large enough for the cap to matter
    first = problem.run(deterministic=True)
    assert_same_bits(problem.run(deterministic=True), first)
    problem.check(first, problem.run())


@pytest.mark.parametrize(
    ("heads", "dim", "scale", "window"),
    [((4, 1), 256, 1 / 16, 512), ((32, 16), 128, 168**-0.5, 1024)],
    ids=["1b", "27b"],
)
def test_gemma3_local_layers(
    device: str, heads: tuple[int, int], dim: int, scale: float, window: int
) -> None:
    qkv = random_qkv(model_shape(device, 1, *heads, 16384, 16384), dim, device)
    check(*qkv, scale=scale, **causal_window(device, window))


@pytest.mark.parametrize(
    ("local", "dtype"), [(True, torch.bfloat16), (False, torch.float32)], ids=["local", "global"]
)
def test_gpt_oss_learned_sinks(device: str, local: bool, dtype: torch.dtype) -> None:
    q, k, v = random_qkv(model_shape(device, 2, 64, 8, 4096, 4096), 64, device)
    options = {"causal": True, "scale": 1 / 8, "window": (127 if local else -1, 0)}
    sinks = 2 * random_tensor(q.shape[2], device=device, dtype=dtype)
    Problem(q, k, v, options, trained={"sinks": sinks}).check()


def test_deepseek_v3_with_smaller_values(device: str) -> None:
    qkv = random_qkv(model_shape(device, 1, 128, 128, 4096, 4096), 192, device, v_dim=128)
    check(*qkv, causal=True, scale=(1 + 0.1 * math.log(40)) ** 2 / math.sqrt(192))


def test_dit_with_head_size_72(device: str) -> None:
    batch, heads = (32, 16) if device == "cuda" else (1, 3)
    check(*random_tensor(batch, 256, 3, heads, 72, device=device).unbind(2))


def test_pixart_cross_attention_to_padded_text(device: str) -> None:
    _, heads, _, seq_q, _ = model_shape(device, 2, 16, 16, 4096, 120)
    words = torch.tensor([120, 17], device=device)
    qkv = random_qkv((2, heads, heads, seq_q, 120), 72, device)
    check(*qkv, mask_mod=lambda b, h, q, kv: kv < words[b])


def test_qwen2_vl_vision_tower_on_packed_images(device: str) -> None:
    heads, patches = (16, [5476, 1024, 4, 2916]) if device == "cuda" else (2, [196, 64, 4, 100])
    q, k, v = random_tensor(sum(patches), 3, heads, 80, device=device).unbind(1)
    check(q, k, v, layout="thd", cu_seqlens_q=boundaries(patches, device))


def t5_encoder_buckets(length: int, device: str) -> Tensor:
    """By kv - q + length - 1."""
    starts = torch.tensor([1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91], device=device)
    offsets = torch.arange(1 - length, length, device=device)
    return torch.bucketize(offsets.abs(), starts, right=True) + 16 * (offsets > 0)


@pytest.mark.parametrize("form", ["table", "bias"])
def test_t5_learned_bias_with_padding_and_dropout(device: str, form: str) -> None:
    batch, heads, length = (32, 8, 512) if device == "cuda" else (2, 2, 128)
    shape, rate, seed = (batch, heads, heads, length, length), 0.1, 7
    buckets = t5_encoder_buckets(length, device)
    tokens = torch.randint(length // 2, length + 1, (batch,), device=device)

    def look_up(table: Tensor) -> dict[str, Any]:
        return {"score_mod": lambda s, b, h, q, kv: s + table[buckets[kv - q + length - 1], h]}

    q, k, v = random_qkv(shape, 64, device)
    size = (32, heads) if form == "table" else (1, heads, length, length)
    problem = Problem(
        *(q / 4, k, v),
        {"scale": 1.0, "dropout": rate, "mask_mod": lambda b, h, q, kv: kv < tokens[b]},
        trained={form: random_tensor(*size, device=device, dtype=torch.float32)},
        capture=look_up if form == "table" else dict,
        kept=kept_by_dropout(shape, 64, device, rate, seed),
    )

    def seeded_run(**options: Any) -> dict[str, Tensor]:
        torch.manual_seed(seed)
        return problem.run(**options)

    first = seeded_run(deterministic=True)
    assert_same_bits(seeded_run(deterministic=True), first)
    problem.check(first, seeded_run())


def test_wan_video_with_one_fused_projection(device: str) -> None:
    tokens, heads = (75600, 40) if device == "cuda" else (315, 2)
    projection = random_tensor(2, tokens, 3, heads, 128, device=device)
    assert device == "cpu" or projection.numel() > 2**31
    check(*projection.unbind(2))


def test_wan_cross_attention_to_text(device: str) -> None:
    check(*random_qkv(model_shape(device, 2, 40, 40, 32760, 512), 128, device))
