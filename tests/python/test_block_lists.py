"""`indices` and `block_size`, and the BlockMasks that become them."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

import flashjit
from drop_ins import check_call
from flashjit import huggingface
from flashjit._drop_ins.flex import options_of
from reference import Problem, boundaries, random_qkv

SHAPE = (2, 4, 2, 200, 300)


def draw(device: str, *rows: int, blocks: int = 5) -> Tensor:
    """Unsorted and padded, with an empty list."""
    indices = torch.rand(*rows, blocks, device=device).argsort()[..., :3]
    indices = torch.where(torch.rand(indices.shape, device=device) < 0.25, -1, indices)
    indices[..., 1, :] = -1
    return indices.int()


def as_function(indices: Tensor, rows: int, columns: int) -> Any:
    listed = (indices[..., None] == torch.arange(5, device=indices.device)).any(-2)
    listed = listed.expand(2, -1, -1, -1).repeat_interleave(4 // listed.shape[-3], 1)
    return lambda b, h, q, kv: listed[b, h, q // rows, kv // columns]


def both_passes(function: Any, *qkv: Tensor) -> list[Tensor]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, qkv[0])]


def listing(indices: Tensor) -> Any:
    options = {"indices": indices, "block_size": 64, "deterministic": True}
    return lambda q, k, v: flashjit.attention(q, k, v, **options)


def assert_same(actual: list[Tensor], expected: list[Tensor]) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("size", "leading", "dtype"),
    [
        (64, (2, 4), torch.int32),
        ((128, 128), (1, 2), torch.int64),
        ((128, 64), (2, 1), torch.int32),
    ],
    ids=str,
)
def test_lists_join_a_mask_and_may_change(device: str, size: Any, leading: Any, dtype: Any) -> None:
    rows, columns = (size, size) if isinstance(size, int) else size
    for _ in range(2):
        indices = draw(device, *leading, -(-200 // rows), blocks=-(-300 // columns)).to(dtype)
        options = {"causal": True, "mask_mod": as_function(indices, rows, columns)}
        check_call(
            Problem(*random_qkv(SHAPE, 64, device), options),
            lambda q, k, v, x=indices: flashjit.attention(
                q, k, v, causal=True, indices=x, block_size=size, return_lse=True
            ),
        )


def test_packed_lists_count_blocks_within_their_sequence(device: str) -> None:
    q, k, v = (x[0] for x in random_qkv((1, 4, 2, 320, 320), 64, device))
    packing = {"layout": "thd", "cu_seqlens_q": boundaries([128, 192], device)}
    indices = torch.ones(1, 5, 1, dtype=torch.int32, device=device)
    check_call(
        Problem(q, k, v, {**packing, "mask_mod": lambda b, h, q, kv: kv // 64 == 1}),
        lambda q, k, v: flashjit.attention(q, k, v, **packing, indices=indices, block_size=64),
    )


def test_every_route_gives_the_same_bits(device: str) -> None:
    qkv, indices = random_qkv(SHAPE, 64, device), draw(device, 2, 4, 4)
    attend = listing(indices)
    routes = [
        torch.compile(attend, backend="aot_eager", fullgraph=True),
        lambda *x: checkpoint(attend, *x, use_reentrant=False, context_fn=flashjit.keep_attention),
        lambda *x: listing((-indices)._neg_view())(*x),
        lambda *x: listing(indices.mT.contiguous().mT)(*x),
    ]
    for _ in range(2):
        expected = both_passes(attend, *qkv)
        for route in routes:
            assert_same(both_passes(route, *qkv), expected)
        indices.copy_(draw(device, 2, 4, 4))
    other = draw(device, 2, 4, 4)
    pair = listing(TwoTensor(indices, other))(*qkv)
    mapped = torch.vmap(lambda x: listing(x)(*qkv))(torch.stack([indices, other]))
    assert_same([pair.a, pair.b, *mapped], [attend(*qkv), listing(other)(*qkv)] * 2)


def test_precompile_leaves_nothing_to_compile(device: str) -> None:
    qkv = random_qkv(SHAPE, 40, device)
    options = {"indices": draw(device, 1, 1, 4), "block_size": 64}
    flashjit.precompile(*qkv, **options)
    before = flashjit.cache_statistics(device)
    flashjit.attention(*qkv, **options)
    assert flashjit.cache_statistics(device) == before


def test_a_change_before_the_backward_pass_raises(device: str) -> None:
    (q, k, v), indices = random_qkv(SHAPE, 64, device), draw(device, 2, 4, 4)
    out = listing(indices)(q.requires_grad_(), k, v)
    indices.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
def test_a_graph_follows_the_lists() -> None:
    qkv, indices = random_qkv(SHAPE, 64, "cuda"), draw("cuda", 2, 4, 4)
    both_passes(listing(indices), *qkv)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = both_passes(listing(indices), *qkv)
    indices.copy_(draw("cuda", 2, 4, 4))
    graph.replay()
    assert_same(results, both_passes(listing(indices), *qkv))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"indices": None}, "block_size is given without indices"),
        ({"block_size": None}, "indices is given without block_size"),
        ({"block_size": 96}, "block_size is 96"),
        ({"block_size": (1, 48)}, "or .1, a power of two"),
        ({"block_size": (1, 64)}, "a list for each query"),
        ({"block_size": (64, 64, 64)}, r"block_size is \(64, 64, 64\)"),
        ({"indices": [0]}, "indices is a list"),
        ({"indices": torch.zeros(2, 4, 4, 1)}, "indices is torch.float32"),
        ({"indices": torch.zeros(4, 4, 1).int()}, "indices has the shape"),
        ({"indices": torch.zeros(2, 3, 4, 1).int()}, "groups that divide"),
        ({"indices": torch.full((2, 4, 4, 1), 2**32)}, "block"),
    ],
)
def test_refusals(options: dict[str, Any], message: str) -> None:
    options = {"indices": draw("cpu", 2, 4, 4), "block_size": 64, **options}
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.attention(*random_qkv(SHAPE, 64, "cpu"), **options)


@pytest.mark.parametrize("function", [flashjit.decode, flashjit.precompile_decode])
def test_decoding_takes_no_lists_for_blocks_of_queries(function: Any) -> None:
    with pytest.raises(
        flashjit.InvalidArgument, match="decode takes lists only for single queries"
    ):
        function(*random_qkv(SHAPE, 64, "cpu"), indices=draw("cpu", 2, 4, 4), block_size=64)


def test_a_block_mask_is_passed_on_as_it_is() -> None:
    mask = original.create_block_mask(original.noop_mask, None, 4, 200, 300, "cpu")
    options = options_of(mask, torch.empty(2, 4, 200, 64), 300)
    lists = mask.kv_indices, mask.kv_num_blocks, mask.full_kv_indices, mask.full_kv_num_blocks
    assert all(x is y for x, y in zip(options["indices"], lists, strict=True))
    assert (options["mask_mod"], options["block_size"]) == (None, (128, 128))


@pytest.mark.parametrize("kind", ["larger", "inference", "no function", "two axes"])
def test_unusual_block_masks(device: str, kind: str) -> None:
    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return q <= kv

    visible: Any = mask_mod
    with torch.inference_mode(kind == "inference"):
        lengths = (512, 640) if kind == "larger" else (200, 300)
        mask = original.create_block_mask(mask_mod, None, None, *lengths, device, BLOCK_SIZE=64)
    mask.seq_lengths = (200, 300)
    if kind == "no function":
        mask.mask_mod, visible = original.noop_mask, lambda b, h, q, kv: q // 64 <= kv // 64
    if kind == "two axes":
        lists = mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices
        mask = original.BlockMask.from_kv_blocks(
            *(x[0, 0] for x in lists), 64, mask_mod, seq_lengths=(200, 300)
        )
    q, k, v = (x.transpose(1, 2) for x in random_qkv(SHAPE, 64, device))
    check_call(
        Problem(q, k, v, {"layout": "bhsd", "mask_mod": visible}),
        lambda q, k, v: flashjit.flex_attention(q, k, v, None, mask, None, True, True),
    )


@pytest.mark.parametrize("selected", [False, True])
def test_in_transformers_other_masks_cut_full_blocks(device: str, selected: bool) -> None:
    mask = original.create_block_mask(lambda b, h, q, kv: q >= kv, 1, 1, 200, 300, device, 64)
    others = (
        {"indices": torch.arange(0, 300, 2, device=device).expand(2, 200, -1)} if selected else {}
    )
    options = {"mask_mod": lambda b, h, q, kv: (q >= kv) & (kv % (1 + selected) == 0)}
    check_call(
        Problem(*random_qkv(SHAPE, 64, device), options),
        lambda **qkv: huggingface._attention(
            torch.nn.Module(), *(x.transpose(1, 2) for x in qkv.values()), mask, **others
        )[0],
    )
