"""Lists of blocks on the command line, and what `explain` counts."""

from pathlib import Path
from typing import Any

import numpy as np
import pytest
from numpy.typing import NDArray
from safetensors.numpy import save_file
from test_cli import (  # noqa: F401
    FILE,
    RUN,
    _in_a_folder_of_its_own,
    flashjit,
    normal,
    refusal,
    report,
    run_on,
)

LISTED = ("--heads", "2", "--head-dim", "16", "--block-size", "64")
TILES = ("--config", "forward.tile_queries=128", "--config", "forward.tile_keys=96")


@pytest.fixture
def _no_compiler(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("FLASHJIT_NO_COMPILE", "1")


def tiles_with_any(visible: NDArray[Any], rows: int, columns: int) -> NDArray[Any]:
    padded = np.pad(visible, [(0, -len(visible) % rows), (0, -visible.shape[1] % columns)])
    return np.asarray(padded.reshape(-1, rows, padded.shape[1] // columns, columns).any((1, 3)))


def test_a_file_gives_the_lists() -> None:
    data: dict[str, NDArray[Any]] = {
        "q": np.zeros((1, 70, 1, 16), np.float32),
        "k": normal(1, 150, 1, 16),
        "v": normal(1, 150, 1, 16, seed=1),
        "indices": np.array([[[[2, -1, 0], [1, 1, 9]]]]),
        "counts": np.array([[[3, 2]]], np.int32),
    }
    got = run_on(data, "--block-size", "64")
    assert np.exp(got["lse"][0, 0, [0, 69]]) == pytest.approx([22 + 64, 2 * 64])
    assert got["out"][0, 69, 0] == pytest.approx(data["v"][0, 64:128, 0].mean(0), abs=1e-6)

    full = {"full_indices": np.array([[[[1], [-1]]]], np.int32)}
    got = run_on(data | full, "--block-size", "64,64", "--mask", "kv < 3")
    assert np.exp(got["lse"][0, 0, [0, 69]]) == pytest.approx([3 + 64, 0])

    words = (*RUN, *FILE, "--block-size", "64")
    assert "--listed is for random lists" in refusal(*words, "--listed", "1")
    for change, message in [
        ({"counts": np.array([[[3, 3]]])}, "hold 9; the keys have 3 blocks"),
        ({"indices": data["indices"] << 32}, "does not fit in int32"),
        ({"indices": normal(1, 1, 2, 3)}, "expected integers"),
        ({"indices": data["indices"][0]}, "blocks.indices has the shape [1, 2, 3]"),
    ]:
        save_file(data | change, "in.safetensors")
        assert message in refusal(*words)
        assert message in refusal("explain", *FILE, "--block-size", "64")


def test_random_lists_have_different_blocks_of_each_sequence() -> None:
    words = (*RUN, *LISTED, "--check", "--backward", "--listed", "3")
    assert report(*words, "--seq-q", "320")["visible_pairs"] == 2 * 320 * 3 * 64
    packed = report(*words, "--lengths", "128,0,256")
    assert packed["visible_pairs"] == 2 * (128 * 128 + 256 * 3 * 64)
    assert report(*words, "--lengths", "70,5,0,200,0")["check"]["passed"]
    timed = report("bench", "--device", "cpu", *LISTED, "--seconds", ".01", "--no-plan-times")
    assert timed["cases"][0]["visible_pairs"] == 2 * 1024 * 128


def test_emit_and_warm_take_a_block_size() -> None:
    units = report("emit", "--block-size", "128,64", "--pass", "backward")["units"]
    assert "kKeyBlock = 64" in units[0]["source"]
    Path("m.json").write_text('{"variants": [{"head_dim": 16, "block_size": [64, 64]}]}')
    assert report("warm", *LISTED, "--cache-dir", "warmed")["compiled"] > 0
    assert report("warm", "m.json", "--cache-dir", "warmed")["compiled"] == 0


@pytest.mark.parametrize("words", ["--backward --values-in-keys", "--decode --seq-q 2"])
def test_each_query_gets_a_random_list(words: str) -> None:
    shape = "--heads 2 --head-dim 16 --seq-k 200 --block-size 1,4 --check"
    assert "passed" in flashjit(*RUN, *shape.split(), *words.split()).stdout


def test_what_takes_no_lists_refuses_them() -> None:
    assert "lists only for single queries" in refusal(*RUN, *LISTED, "--decode")
    assert "takes no lists of blocks" in refusal(*RUN, *LISTED, "--ranks", "2")
    assert "takes no lists of blocks" in refusal("schedule", *LISTED, "--ranks", "2")
    assert "--listed needs --block-size" in refusal(*RUN, "--listed", "2")
    assert "--listed is -1" in refusal(*RUN, *LISTED, "--listed", "-1")
    assert "multiples of 64" in refusal(*RUN, "--block-size", "100")
    assert "expected Q,KV" in refusal(*RUN, "--block-size", "64,64,64")


@pytest.mark.usefixtures("_no_compiler")
def test_explain_counts_what_numpy_counts() -> None:
    q, kv = np.ogrid[:700, :900]
    dense = (normal(11, 15) > 0.8).repeat(64, 0).repeat(60, 1)[:700] & (normal(700, 900) > 0)
    save_file({"seen": dense}, "in.safetensors")
    words = ("explain", "--seq-q", "700", "--seq-k", "900", *TILES)
    tiles = report(*words, *FILE, "--mask", "seen[q, kv] && kv <= q + 150")["tiles"]
    band = kv <= q + 150
    # A tile that is no multiple of a cell is computed if a cell that it touches holds anything.
    cells = tiles_with_any(dense, 64, 64) & tiles_with_any(band, 64, 64)
    computed = tiles_with_any(cells.repeat(64, 0).repeat(64, 1)[:700, :900], 128, 96)
    computed &= tiles_with_any(band, 128, 96)
    assert tiles["has_table"]
    assert [[mark != "." for mark in line] for line in tiles["picture"]] == computed.tolist()
    assert tiles["computed"] == computed.sum()
    assert tiles["needed"] == tiles_with_any(dense & band, 128, 96).sum() < computed.sum()
    assert tiles["visible_pairs"] == (dense & band).sum()
    assert tiles["computed_pairs"] == computed.repeat(128, 0).repeat(96, 1)[:700, :900].sum()

    causal = report(*words, "--causal")["tiles"]
    assert causal["computed"] == causal["needed"] == tiles_with_any(kv <= q + 200, 128, 96).sum()
    assert causal["visible_pairs"] == (kv <= q + 200).sum()
    unbound = report(*words, "--mask", "same_document(ids)")["tiles"]
    assert unbound["needed"] is None
    assert "without values for ids" in unbound["uncounted"]


@pytest.mark.usefixtures("_no_compiler")
def test_explain_tells_a_table_from_bounds() -> None:
    words = ("explain", "--heads", "1", "--mask", "((q ^ kv) & 256) == 0")
    by_bounds = report(*words)["tiles"]
    assert not by_bounds["has_table"]
    assert (by_bounds["computed"], by_bounds["needed"]) == (64, 32)
    assert "64 tiles computed, 32 needed; 50% of" in flashjit(*words).stdout
    by_table = report(*words, "--prepared-mask")["tiles"]
    assert by_table["picture"][0] == "##..##.."
    assert by_table["computed"] == 32
    assert report(*words, "--batch", "256")["tiles"] == by_table


@pytest.mark.usefixtures("_no_compiler")
def test_explain_counts_only_listed_tiles() -> None:
    lists = {
        "indices": np.array([[[[0, 2, -1], [1, 0, 0], [-1, -1, -1]]]], np.int32),
        "full_indices": np.array([[[[-1], [-1], [2]]]], np.int32),
    }
    save_file(lists, "in.safetensors")
    tiles = report("explain", *FILE, "--block-size", "64", "--seq-q", "192", "--causal")["tiles"]
    assert tiles["picture"] == ["+..", "#+.", "..#"]
    assert (tiles["computed"], tiles["visible_pairs"]) == (5, 64 * 65 + 3 * 64 * 64)
    packed = report("explain", "--block-size", "64", "--lengths", "256,640", "--listed", "2")
    assert [line.count("#") for line in packed["tiles"]["picture"]] == [2] * 4
