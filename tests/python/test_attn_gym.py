"""Every mask and score function of the attn-gym package, against eager FlexAttention."""

import inspect
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import flex_attention as original

import flashjit

masks, mods, causal, vsa = (
    pytest.importorskip(f"attn_gym.{name}")
    for name in ("masks", "mods", "masks.causal", "masks.vsa")
)
HEADS, LENGTH = 2, 256
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def offsets() -> Tensor:
    return torch.tensor([0, 70, 71, 200, LENGTH])


def top_tiles() -> Tensor:
    return torch.rand(1, HEADS, 8, 8).argsort()[..., :3].int()


def tile_sizes() -> Tensor:
    return torch.tensor([32, 9, 32, 1, 32, 32, 20, 32])


def pairs(*shape: int) -> Tensor:
    return torch.randint(0, 3, (1, LENGTH, LENGTH, *shape), dtype=torch.int32)


# The arguments of each maker. Tensors are made on the device under test.
MASKS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "batchify_mask_mod": lambda: (masks.causal_mask, 50),
    "generate_block_diffusion_mask": lambda: (128, 16),
    "generate_dilated_sliding_window": lambda: (40, 3),
    "generate_doc_mask_mod": lambda: (masks.causal_mask, offsets()),
    "generate_global_sliding_window": lambda: (9, torch.rand(LENGTH) < 0.05),
    "generate_jetspec_training_mask_mod": lambda: (40, 8),
    "generate_jetspec_tree_causal_mask_mod": lambda: (9, torch.rand(LENGTH, LENGTH) < 0.2),
    "generate_morton_natten": lambda: (16, 16, 5, 5),
    "generate_natten": lambda: (16, 16, 5, 3),
    "generate_packed_causal_doc_mask_mod": lambda: (offsets(),),
    "generate_prefix_lm_mask": lambda: (30,),
    "generate_shared_prefix_mask_mod": lambda: (offsets(), torch.tensor([0, 0, 0, 3])),
    "generate_sliding_window": lambda: (20,),
    "generate_spatial_head_mask_mod": lambda: (16, 4, 60, 1, True, 16),
    "generate_sta_mask_mod_2d": lambda: ((12, 20), (6, 12), (2, 4), 10),
    "generate_sta_mask_mod_3d": lambda: ((6, 4, 10), (2, 4, 6), (2, 2, 2), 10),
    "generate_temporal_head_mask_mod": lambda: (16, 4, 60, 1),
    "generate_tiled_natten": lambda: (16, 16, 5, 5, 4, 4),
    "generate_vision_cross_attention_mask_mod": lambda: (torch.tensor([[0, 99], [80, 250]]), 128),
    "generate_vsa_mask_mod": lambda: (top_tiles(), 32, tile_sizes()),
}
SCORES: dict[str, Callable[[], tuple[Any, ...]]] = {
    "generate_activation_score_mod": lambda: (),
    "generate_alibi_bias": lambda: (HEADS,),
    "generate_graphormer_edge_bias": lambda: (torch.randn(HEADS, 2, 3), pairs(2), pairs()),
    "generate_graphormer_spatial_bias": lambda: (torch.randn(HEADS, 3), pairs()),
    "generate_mla_rope_score_mod": lambda: (
        torch.randn(1, HEADS, LENGTH, 16),
        torch.randn(1, 1, LENGTH, 16),
        HEADS,
        0.25,
    ),
    "generate_sandwich_bias": lambda: (HEADS, LENGTH, 16, torch.get_default_device()),
    "generate_tanh_softcap": lambda: (2,),
}


def qkv(device: str) -> list[Tensor]:
    return list(torch.randn(3, 1, HEADS, LENGTH, 16, device=device))


def assert_same(actual: Tensor, expected: Tensor, exact: bool = True) -> None:
    tolerance = 1e-4 if exact or actual.is_cpu else 2e-3  # the GPU's tanh has 11 bits
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


def check_mask(mask_mod: Any, block_mask: Any, device: str) -> None:
    tensors, seen = qkv(device), original.create_mask(mask_mod, 1, HEADS, LENGTH, LENGTH, device)
    assert 0 < seen.sum() < seen.numel()
    expected = functional.scaled_dot_product_attention(*tensors, seen)
    assert_same(flashjit.flex_attention(*tensors, block_mask=block_mask), expected)


def test_no_maker_is_left_out() -> None:
    for module, known in ((masks, MASKS), (mods, SCORES)):
        makers = {
            name
            for name, function in inspect.getmembers(module, inspect.isfunction)
            if "_mod_signature" in inspect.getsource(function)
        }
        assert makers == known.keys()


@pytest.mark.parametrize("name", MASKS)
def test_mask(device: str, name: str) -> None:
    with torch.device(device):
        mask_mod = getattr(masks, name)(*MASKS[name]())
    check_mask(mask_mod, flashjit.create_block_mask(mask_mod, 1, HEADS, LENGTH, LENGTH), device)


def test_masks_that_come_as_lists(device: str) -> None:
    fast = causal.create_causal_block_mask_fast(1, HEADS, LENGTH, LENGTH, device, 64)
    check_mask(masks.causal_mask, fast, device)
    tiles, sizes = top_tiles().to(device), tile_sizes().to(device)
    mask_mod = vsa.generate_vsa_mask_mod(tiles, 32, sizes)
    check_mask(mask_mod, vsa.create_vsa_block_mask(tiles, 32, 8, sizes), device)
    check_mask(mask_mod, vsa.create_vsa_flash_block_mask(tiles, 32, 8, 16, sizes), device)


@pytest.mark.parametrize("name", SCORES)
def test_score(device: str, name: str) -> None:
    with torch.device(device):
        score_mod = getattr(mods, name)(*SCORES[name]())
    tensors = qkv(device)
    if "edge_bias" in name:  # PyTorch 2.10 cannot trace it, but it broadcasts
        indices = torch.meshgrid(
            *[torch.arange(x, device=device) for x in (1, HEADS, LENGTH, LENGTH)], indexing="ij"
        )
        expected = functional.scaled_dot_product_attention(*tensors, score_mod(0, *indices))
    else:
        torch.compiler.reset()  # PyTorch's function compiles even when it is called eagerly
        expected = original.flex_attention(*tensors, score_mod)
    assert_same(flashjit.flex_attention(*tensors, score_mod), expected, "softcap" not in name)


@pytest.mark.parametrize("compiled", [False, True])
def test_soft_cap_with_an_operator_of_its_own(device: str, compiled: bool) -> None:
    def attend(q: Tensor, score_mod: Any) -> Any:
        return flashjit.flex_attention(q, k, v, score_mod)

    q, k, v = qkv(device)
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    outs = [function(q.requires_grad_(), mods.generate_tanh_softcap(2, x)) for x in (True, False)]
    assert torch.equal(*outs)
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out in outs))
