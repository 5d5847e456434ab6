"""`explain`: its counts are those of the mask, computed in PyTorch."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask

import flashjit
from flashjit import InvalidArgument


@pytest.fixture
def _no_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("FLASHJIT_NO_COMPILE", "1")


without_compiling = pytest.mark.usefixtures("_no_compiler")


def empty_qkv(*shape: int, device: str = "cpu") -> list[Tensor]:
    return [torch.empty(shape, dtype=torch.bfloat16, device=device)] * 3


def assert_counts(report: flashjit.Explanation, visible: Tensor) -> None:
    tiles = report.tiles
    size = tiles.tile_queries, tiles.tile_keys
    needed = torch.max_pool2d(visible[None].float(), size, ceil_mode=True)
    assert (tiles.needed, tiles.visible_pairs) == (int(needed.sum()), int(visible.sum()))


def test_it_gives_the_kernels_and_prints_them(device: str) -> None:
    q, k, v = empty_qkv(1, 512, 2, 64, device=device)
    report = flashjit.explain(q, k, v, causal=True, config={"forward.tile_keys": 64})
    assert_counts(report, torch.ones(512, 512).tril())
    assert (len(report.band), report.residual) == (1, "true")
    (kernel,) = report.kernels
    assert kernel.config["forward.tile_keys"] == report.tiles.tile_keys == 64
    assert kernel.spill_bytes == 0 < (kernel.registers or 0)
    for words in (report.tiles.picture[-1], f"{report.tiles.needed} needed", "0 bytes spilled"):
        assert words in str(report)


@without_compiling
def test_the_architecture_and_the_gradients_choose_the_kernels() -> None:
    q = torch.empty(1, 64, 1, 24, dtype=torch.float16, requires_grad=True)
    report = flashjit.explain(q, q, q, arch="sm_86", deterministic=True)
    assert [x.name for x in report.kernels][:3] == ["forward", "backward", "backward_dq"]
    assert all(x.shared_bytes <= 99 * 1024 for x in report.kernels)
    assert report.kernels[0].registers is None
    assert "FLASHJIT_NO_COMPILE" in (report.kernels[0].not_compiled or "")


@without_compiling
def test_it_reads_what_the_mask_captures(device: str) -> None:
    ids, reach = torch.arange(700, device=device) // 150, 90
    keep = (torch.rand(700, device=device) > 0.5).expand(700, 700)

    def mask_mod(b: Any, h: Any, q: Any, kv: Any) -> Any:
        return (ids[q] == ids[kv]) & (q - kv < reach) & keep[q, kv]

    q, k, v = empty_qkv(2, 700, 2, 64, device=device)
    bias = torch.empty(700, 700, device=device)
    report = flashjit.explain(q, k, v, mask_mod=mask_mod, window=(-1, 9), bias=bias, softcap=30)
    row, column = torch.arange(700, device=device)[:, None], torch.arange(700, device=device)
    assert_counts(report, mask_mod(0, 0, row, column) & (column <= row + 9))


@without_compiling
def test_a_neighbourhood_on_a_large_image_is_skipped_exactly() -> None:
    def near(b: Any, h: Any, q: Any, kv: Any) -> Any:
        return ((q % 128 - kv % 128).abs() <= 6) & ((q // 128 - kv // 128).abs() <= 6)

    tiles = flashjit.explain(*empty_qkv(1, 16384, 16, 128, device="meta"), mask_mod=near).tiles
    along_one_side = 128 * 13 - 6 * 7
    assert tiles.has_table
    assert tiles.computed == tiles.needed == along_one_side
    assert tiles.visible_pairs == along_one_side**2


@without_compiling
def test_a_prepared_mask_has_a_table(monkeypatch: pytest.MonkeyPatch) -> None:
    q, k, v = empty_qkv(1, 1024, 1, 128)
    options = {"mask_mod": lambda b, h, q, kv: (q ^ kv) & 256 == 0}
    with monkeypatch.context() as patch:
        patch.delenv("FLASHJIT_NO_COMPILE")
        mask = flashjit.prepare_mask(q, k, v, **options)
    assert flashjit.explain(q, k, v, **options).tiles.computed == 64
    assert flashjit.explain(q, k, v, prepared_mask=mask, **options).tiles.computed == 32


@without_compiling
def test_packed_lists_have_tiles_where_their_blocks_are(device: str) -> None:
    boundaries = torch.tensor([40, 200, 256], device=device)
    indices = torch.tensor([[[0, -1], [1, 1], [-1, 2], [0, 1]]], device=device)
    q, k, v = empty_qkv(256, 1, 64, device=device)
    tiles = flashjit.explain(q, k, v, cu_seqlens_q=boundaries, indices=indices, block_size=64).tiles
    assert tiles.picture == ["#..", ".#.", "..#", "##."]
    assert (tiles.computed, tiles.visible_pairs) == (6, 24 * 64 + 2 * 64 * 64 + 64 * 32 + 8 * 128)


@without_compiling
def test_a_block_mask_is_explained_as_its_lists(device: str) -> None:
    def mask_mod(b: Any, h: Any, q: Any, kv: Any) -> Any:
        return (kv <= q) & ((q - kv < 200) | (kv < 4))

    block_mask = create_block_mask(mask_mod, None, None, 640, 640, device=device)
    report = flashjit.explain(*empty_qkv(1, 2, 640, 128, device=device), block_mask=block_mask)
    assert_counts(report, mask_mod(0, 0, torch.arange(640)[:, None], torch.arange(640)))
    assert report.tiles.computed == int(block_mask.to_dense().sum())


@without_compiling
def test_mistakes_are_named() -> None:
    q, k, v = empty_qkv(1, 64, 1, 64)
    cases: list[tuple[dict[str, Any], str]] = [
        ({"arch": "sm_10"}, "no kernels for 'sm_10'"),
        ({"arch": 90}, "arch is 90"),
        ({"indices": torch.tensor([[[[1]]]]), "block_size": 64}, "the keys have 1 blocks"),
        ({"indices": torch.zeros(1, 1, 2, 1).int(), "block_size": 64}, "indices has the shape"),
        ({"block_mask": 1}, "block_mask is a int"),
        ({"block_mask": 1, "layout": "bshd"}, "expected 'bhsd' with a block_mask"),
        ({"block_mask": 1, "block_size": 64}, "both block_mask and block_size"),
        ({"prepared_mask": 1}, "prepared_mask is a int"),
    ]
    for options, message in cases:
        with pytest.raises(InvalidArgument, match=message):
            flashjit.explain(q, k, v, **options)
    ids = torch.empty(64, device="meta")
    with pytest.raises(InvalidArgument, match="on the meta device"):
        flashjit.explain(
            *empty_qkv(1, 64, 1, 64, device="meta"), mask_mod=lambda b, h, q, kv: ids[kv] > 0
        )


@without_compiling
def test_it_places_each_read_and_names_the_slow_ones() -> None:
    q, k, v = empty_qkv(1, 256, 2, 64)
    slopes, gates, table = (torch.zeros(n, requires_grad=True) for n in (2, 256, 512))
    first, second = (torch.zeros(256, 256) for _ in range(2))

    def reads(score_mod: Any, **options: Any) -> list[tuple[str, bool, bool]]:
        report = flashjit.explain(q, k, v, score_mod=score_mod, **options)
        assert ("slow in" in str(report)) == any(x.slow for x in report.reads)
        return sorted((x.place, bool(x.slow), x.gradient is not None) for x in report.reads)

    assert reads(lambda s, b, h, q, kv: s * slopes[h] + gates[q] - gates[kv] + table[kv - q]) == [
        (place, False, True) for place in ("diagonal", "key", "query", "uniform")
    ]
    assert reads(lambda s, b, h, q, kv: s + table[q ^ kv]) == [("scattered", True, True)]
    assert reads(lambda s, b, h, q, kv: s + table[q // 16 - kv // 16]) == [
        ("separable", False, True)
    ]
    assert reads(None, bias=first, arch="sm_80") == [("tile", False, False)]
    four = reads(
        lambda s, b, h, q, kv: s * first[q, kv] + second[q, kv] + first[kv, q] + second[kv, q]
    )
    assert sum(slow for _, slow, _ in four) == 1  # one is staged, and two have their addresses kept

    def chain(steps: int) -> Any:
        def score_mod(s: Any, b: Any, h: Any, q: Any, kv: Any) -> Any:
            for i in range(steps):
                s = s * s + gates[kv + i]
            return s

        return score_mod

    assert sum(slow for _, slow, _ in reads(chain(6))) == 2  # four values for each key are kept
    assert all(slow for _, slow, _ in reads(chain(40)))


@without_compiling
def test_it_says_when_a_bias_can_hide_tiles() -> None:
    q, k, v = empty_qkv(1, 256, 2, 64)
    report = flashjit.explain(q, k, v, bias=torch.zeros(256, 256))
    assert "bias" in (report.finite_scores or "")
    assert "the mask alone" in str(report)
    assert flashjit.explain(q, k, v, alibi_slopes=torch.ones(2)).finite_scores is None
