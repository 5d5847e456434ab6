"""benchmarks/peers.py, as far as the CPU can exercise it."""

import json
import math
import sys
from pathlib import Path
from typing import Any

import pytest

import peers
from peers_suite.cases import VARIANTS, Case, forward_flops, make_data
from peers_suite.checking import Checker
from peers_suite.contenders import Flashjit


def test_a_run_times_every_contender_and_leaves_refused_overrides_blank(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    command = (
        "peers.py --shape 1,2,2,96,96 --head-dims 64 --device cpu --rounds 1 --config absent=1"
    )
    monkeypatch.setattr(sys, "argv", [*command.split(), "--json", str(tmp_path / "results.json")])
    assert peers.main() == 0
    assert "geometric mean / torch, 1 of 1 cases" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert len(results) == 8
    for result in results:
        refused = result["contender"] == "fj1"
        assert result["status"] == ("refused" if refused else "ok")
        assert (result["tflops"] is None) == refused


def run_peers(arguments: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> dict[str, Any]:
    command = f"peers.py --device cpu --rounds 1 {arguments} --json".split()
    monkeypatch.setattr(sys, "argv", [*command, str(tmp_path / "results.json")])
    assert peers.main() == 0
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert {result["status"] for result in results} == {"ok"}
    return {result["contender"]: result for result in results}


def test_decoding_counts_the_bytes_of_each_cache(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    arguments = "--kind decode --shape 2,6,2,1,100 --splits 3 --config storage=paged_fp8_kv"
    results = run_peers(arguments, tmp_path, monkeypatch)
    sizes = {name: result["bytes"] / (2 * 2 * 100 * 2 * 128) for name, result in results.items()}
    assert sizes == {"torch": 2, "fj": 2, "paged": 2, "fp8_kv": 1, "fj1": 1, "s3": 2}


def test_fp8_reports_its_error_with_and_without_the_rounding_of_its_inputs(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    results = run_peers("--kind fp8 --shape 2,4,2,96,96", tmp_path, monkeypatch)
    assert list(results) == ["torch", "fj", "e4m3", "e4m3_vt", "mixed"]
    assert 0 < results["fj"]["error"] == results["fj"]["total_error"] < 0.005
    assert results["mixed"]["error"] < 0.005 < results["mixed"]["total_error"]
    assert results["mixed"]["total_error"] < results["e4m3"]["total_error"] < 0.08


@pytest.mark.parametrize("damage", [0.0, math.nan])
def test_one_wrong_row_in_any_head_is_noticed(damage: float) -> None:
    case = Case(3, 4, 1, 200, 200, 128, packed=True, device="cpu")
    data = make_data(case)
    checker = Checker(case, data, backward=True)
    dq, dk, dv = Flashjit("fj").bind(case, data, "bwd")()
    assert checker.fault("first", (dq, dk, dv)) is None
    for row, against in ((5, "first"), (-5, "the reference")):
        wrong = dk.clone()
        wrong[row] = damage
        assert f"dk differs from {against}" in str(checker.fault("second", (dq, wrong, dv)))


def test_flops_count_visible_pairs() -> None:
    def pairs(seq_q: int, seq_k: int, variant: str) -> float:
        return forward_flops(Case(1, 1, 1, seq_q, seq_k, 1, variant, device="cpu")) / 4

    assert [pairs(2, 5, "causal"), pairs(5, 2, "causal"), pairs(2, 5, "full")] == [9, 3, 10]
    assert {pairs(100, 100, variant) for variant in VARIANTS if variant != "prefix2048"} == {5050}
    assert pairs(1026, 1026, "window1024") == 1024 * 1025 / 2 + 2 * 1024
