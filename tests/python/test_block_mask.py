"""What flashjit.create_block_mask gives, against PyTorch's BlockMask."""

import copy
import pickle
from collections.abc import Callable
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original

import flashjit

SIZES = (2, 3, 200, 300)
LISTS = [name for name in original.BlockMask.__annotations__ if name.endswith(("blocks", "ices"))]
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


def band(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return (kv <= q + 40 * b) & (kv >= q - 100 - 30 * h)


def narrower(b: Any, h: Any, q: Any, kv: Any) -> Any:
    return (kv <= q) & (kv >= q - 9)


def qkv(device: str, queries: int = 200) -> tuple[Tensor, ...]:
    return torch.randn(2, 3, queries, 16, device=device), *torch.randn(2, 2, 3, 300, 16).to(device)


def dense(tensors: tuple[Tensor, ...], mask_mod: Any) -> Tensor:
    seen = original.create_mask(mask_mod, *tensors[0].shape[:3], 300, tensors[0].device)
    return torch.nn.functional.scaled_dot_product_attention(*tensors, seen)


def assert_close(actual: Tensor, expected: Tensor) -> None:
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=1e-5)


def with_new_function(mask: Any) -> Any:
    mask.mask_mod = narrower
    return mask


STEPS: dict[str, Callable[[Any], Any]] = {
    "as made": lambda mask: mask,
    "moved": lambda mask: mask.to("cpu"),
    "one head": lambda mask: mask[1, -1],
    "rows": lambda mask: mask[:, :, 1:3].to("cpu")[0],
    "rows by a tensor": lambda mask: mask[:, :, torch.tensor([2])],
    "new function": with_new_function,
    "copied": lambda mask: pickle.loads(pickle.dumps(copy.deepcopy(mask))),
    "cropped": lambda mask: mask._adjust(128, 96),
}


@pytest.mark.parametrize("step", STEPS)
def test_it_holds_what_pytorchs_holds(device: str, step: str) -> None:
    ours, theirs = (
        STEPS[step](x.create_block_mask(band, *SIZES, device, (64, 32)))
        for x in (flashjit, original)
    )
    assert isinstance(ours, original.BlockMask)
    for name in ("shape", "seq_lengths", "BLOCK_SIZE", "mask_mod"):
        assert getattr(ours, name) == getattr(theirs, name)
    torch.testing.assert_close(*([getattr(x, name) for name in LISTS] for x in (ours, theirs)))
    assert (str(ours), repr(ours), ours.shape) == (str(theirs), repr(theirs), theirs.shape)


def test_keywords_of_later_versions() -> None:
    options = {"separate_full_blocks": False, "compute_dq_write_order": True, "dq_kv_order": False}
    mask = flashjit.create_block_mask(band, *SIZES, "cpu", 32, **options)
    assert mask.full_kv_indices is None
    assert torch.equal(
        mask.to_dense(), original.create_block_mask(band, *SIZES, "cpu", 32).to_dense()
    )


def test_attention_makes_no_lists(device: str) -> None:
    def only_traced(b: Any, h: Any, q: Any, kv: Any) -> Any:
        assert not isinstance(q, Tensor)
        return band(b, h, q, kv)

    tensors, mask = qkv(device), flashjit.create_block_mask(only_traced, *SIZES).to(device)
    assert_close(flashjit.flex_attention(*tensors, block_mask=mask), dense(tensors, band))
    mask.mask_mod = narrower
    assert_close(flashjit.flex_attention(*tensors, block_mask=mask), dense(tensors, narrower))
    assert mask[0].shape == (1, *SIZES[1:])


def test_reading_the_lists_changes_no_kernel(device: str) -> None:
    tensors, mask = qkv(device), flashjit.create_block_mask(band, *SIZES, device)
    before = flashjit.flex_attention(*tensors, block_mask=mask), flashjit.cache_statistics(device)
    with torch.inference_mode():
        assert 0 < mask.to_dense().sum() < mask.to_dense().numel()
    assert torch.equal(flashjit.flex_attention(*tensors, block_mask=mask.to(device)), before[0])
    assert flashjit.cache_statistics(device)[:2] == before[1][:2]


@pytest.mark.parametrize("in_place", [False, True])
def test_lists_that_are_changed_count(device: str, in_place: bool) -> None:
    tensors, outs = qkv(device), []
    for maker in (flashjit, original):
        mask = maker.create_block_mask(band, *SIZES, device, 64)
        if in_place:
            mask.kv_num_blocks.clamp_(max=1)
        else:
            mask.kv_num_blocks = torch.ones(2, 3, 4, dtype=torch.int32, device=device)
        outs.append(flashjit.flex_attention(*tensors, block_mask=mask.to(device)))
    assert torch.equal(*outs)
    assert not torch.allclose(outs[0], dense(tensors, band), atol=0.01)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("maker", [original, flashjit], ids=["torch's mask", "our mask"])
def test_decoding_with_a_slice(device: str, maker: Any, compiled: bool) -> None:
    def step(position: Tensor, *tensors: Tensor) -> Any:
        row = mask[:, :, position // 64]
        row.mask_mod = lambda b, h, q, kv: band(b, h, q + position[0], kv)
        row.seq_lengths = (1, 300)
        return flashjit.flex_attention(*tensors, block_mask=row)

    torch.compiler.reset()
    tensors, mask = qkv(device), maker.create_block_mask(band, *SIZES, device, 64)
    function = torch.compile(step, backend="aot_eager", fullgraph=True) if compiled else step
    for place in (5, 150):
        q = tensors[0][:, :, place : place + 1]
        out = function(torch.tensor([place], device=device), q, *tensors[1:])
        assert_close(out, dense(tensors, band)[:, :, place : place + 1])
    with pytest.raises(flashjit.InvalidArgument, match="a slice, which has no mask_mod"):
        flashjit.flex_attention(*tensors, block_mask=mask[:])


@pytest.mark.parametrize("compiled", [False, True])
def test_pytorchs_attention_takes_it(compiled: bool) -> None:
    torch.compiler.reset()
    tensors, mask = qkv("cpu"), flashjit.create_block_mask(band, *SIZES, "cpu")
    attend = original.flex_attention
    attend = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    assert_close(attend(*tensors, block_mask=mask), dense(tensors, band))
    assert_close(flashjit.flex_attention(*tensors, block_mask=mask), dense(tensors, band))


def test_it_is_an_argument_and_a_result_of_compiled_functions() -> None:
    torch.compiler.reset()
    tensors, options = qkv("cpu"), {"backend": "aot_eager", "fullgraph": True}
    mask = torch.compile(flashjit.create_block_mask, **options)(band, *SIZES, "cpu")
    attend = torch.compile(flashjit.flex_attention, **options)
    for _ in range(2):
        assert_close(attend(*tensors, block_mask=mask), dense(tensors, band))
        assert mask.kv_indices.shape == (2, 3, 2, 3)
