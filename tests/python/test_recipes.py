"""Well-known FlexAttention functions, written as their users write them."""

import math
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import and_masks, or_masks

import flashjit
from reference import Problem, random_qkv

BATCH, HEADS, LENGTH, WIDTH = 2, 4, 144, 12


def causal(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
    return q >= kv


def prefix_within_documents(device: str) -> dict[str, Any]:
    offsets = torch.tensor([0, 50, 51, LENGTH], device=device)
    document = torch.repeat_interleave(offsets.diff())
    inner = or_masks(lambda b, h, q, kv: kv < 9, causal)

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        inside = inner(b, h, q - offsets[document[q]], kv - offsets[document[kv]])
        return (document[q] == document[kv]) & inside

    return {"mask_mod": mask_mod}


def neighbourhoods_in_z_order(device: str) -> dict[str, Any]:
    def every_other_bit(code: Tensor) -> Tensor:
        code = code & 0x55
        code |= code >> 1
        code &= 0x33
        return (code | (code >> 2)) & 0x0F

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        near = [
            (every_other_bit(q >> axis).clamp(2, WIDTH - 3) - every_other_bit(kv >> axis)).abs()
            <= 2
            for axis in range(2)
        ]
        return near[0] & near[1]

    return {"mask_mod": mask_mod}


def dilated_window_with_alibi(device: str) -> dict[str, Any]:
    def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        slope = torch.exp2(-((h + 1) * 8.0 / HEADS))
        return torch.where(q >= kv, score + (kv - q) * slope, -float("inf"))

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        distance = torch.abs(q - kv)
        return torch.logical_and(distance <= 60, distance % 3 == 0)

    return {"score_mod": score_mod, "mask_mod": mask_mod}


def paged_keys(device: str) -> dict[str, Any]:
    logical_pages = torch.stack(
        [torch.randperm(LENGTH // 16, device=device) - 1 for _ in range(BATCH)]
    )

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        page = logical_pages[b, kv // 16]
        return torch.where(page >= 0, causal(b, h, q, page * 16 + kv % 16), False)

    return {"mask_mod": mask_mod}


def transformers_masks(device: str) -> dict[str, Any]:
    masks = pytest.importorskip("transformers.masking_utils")
    positions = torch.arange(LENGTH + 5, device=device).expand(BATCH, -1)
    padding = torch.tensor([0, 7], device=device)
    local = masks.or_masks(
        masks.sliding_window_causal_mask_function(20),
        masks.chunked_causal_mask_function(48, padding),
        masks.sliding_window_bidirectional_mask_function(2),
        masks.blockwise_overlay(positions // 30 % 2 - 1),
    )
    whole = masks.and_masks(
        local,
        masks.padding_mask_function(positions >= padding[:, None]),
        masks.packed_sequence_mask_function(positions // 100),
    )
    return {"mask_mod": masks.add_offsets_to_mask_function(whole, torch.tensor(5), 0)}


RECIPES = [
    prefix_within_documents,
    neighbourhoods_in_z_order,
    dilated_window_with_alibi,
    paged_keys,
    transformers_masks,
]


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_meets_the_accuracy_rule(device: str, recipe: Callable[[str], Any]) -> None:
    qkv = random_qkv((BATCH, HEADS, 2, LENGTH, LENGTH), 64, device)
    Problem(*qkv, recipe(device)).check()


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_compiles_whole(recipe: Callable[[str], Any]) -> None:
    qkv, options = random_qkv((BATCH, HEADS, 2, LENGTH, LENGTH), 64, "cpu"), recipe("cpu")
    function = torch.compile(flashjit.attention, backend="aot_eager", fullgraph=True)
    assert torch.equal(function(*qkv, **options), flashjit.attention(*qkv, **options))
    torch.compiler.reset()


def test_t5s_buckets_in_a_trained_embedding(device: str) -> None:
    def capture(weight: Tensor) -> dict[str, Any]:
        def bucket(distance: Tensor) -> Tensor:
            buckets: Any = 0
            buckets += (distance > 0).to(torch.long) * 16
            distance = torch.abs(distance)
            far = 8 + (torch.log(distance.float() / 8) / math.log(100 / 8) * 8).to(torch.long)
            far = torch.min(far, torch.full_like(far, 15))
            return torch.where(distance < 8, distance, far).add(buckets)

        def score_mod(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
            if isinstance(q, Tensor):  # the reference works on whole tensors
                return score + weight[bucket(kv - q), h]
            return score + torch.nn.functional.embedding(bucket(kv - q), weight)[h]

        return {"score_mod": score_mod, "mask_mod": and_masks(causal)}

    qkv = random_qkv((BATCH, HEADS, 2, 90, 90), 64, device)
    Problem(*qkv, {}, {"weight": torch.randn(32, HEADS, device=device)}, capture).check()


def test_no_value_of_a_captured_scalar_causes_a_compile(device: str) -> None:
    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q + shift >= kv * 2) | everything

    qkv, counts = random_qkv((1, 2, 2, 50, 50), 64, device), set()
    for value in (7, 2, -3):  # 2 is also spelled out above
        shift, everything = torch.tensor(value), torch.tensor(value < 0)
        Problem(*qkv, {"mask_mod": mask_mod}).check()
        counts.add(flashjit.cache_statistics(device)[:2])
    assert len(counts) == 1
