"""benchmarks/peers.py, as far as the CPU can exercise it."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.attention.flex_attention import create_block_mask

import chart
import peers
from peers_suite import masks, report, tuning
from peers_suite.accuracy import Accuracy, gross_error
from peers_suite.activations import read_layers
from peers_suite.cases import GRIDS, VARIANTS, Case, Data, case_of_layer, forward_flops, make_data
from peers_suite.checking import Checker
from peers_suite.contenders import PEERS, Flashjit
from peers_suite.peaks import ALL_PEAKS, Peaks
from peers_suite.results import Result, write_json
from peers_suite.score_checking import ScoreChecker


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


def test_an_uneven_batch_is_checked_and_counts_its_true_lengths(tmp_path, monkeypatch):
    results = run_peers("serving --match 252x0", tmp_path, monkeypatch)
    sizes = {name: result["bytes"] / (4 * 16384 * 8 * 256) for name, result in results.items()}
    assert sizes == {"fj": 2, "fp8_kv": 1, "invariant": 2}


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
    case = Case(3, 4, 1, 200, 200, 128, layout="thd", device="cpu")
    data = make_data(case)
    checker = Checker(case, data, backward=True)
    dq, dk, dv = Flashjit("fj").bind(case, data, "bwd")()
    assert checker.fault("first", (dq, dk, dv)) is None
    for row, against in ((5, "first"), (-5, "the reference")):
        wrong = dk.clone()
        wrong[row] = damage
        assert f"dk differs from {against}" in str(checker.fault("second", (dq, wrong, dv)))


def activations_file(tmp_path, changes=()):
    heads = {"q": 6, "k": 2, "v": 2, "dout": 6}
    tensors = {
        f"{layer}.{name}": torch.randn(1, 96, count, 64).bfloat16()
        for layer in (14, 4)
        for name, count in heads.items()
    } | dict(changes)
    path = tmp_path / "layers.safetensors"
    save_file({name: x for name, x in tensors.items() if x is not None}, path)
    return path


@pytest.mark.parametrize("rounds", [0, 1])
def test_activations_give_each_contenders_errors_beside_its_speed(
    rounds, tmp_path, monkeypatch, capsys
):
    arguments = f"activations --activations {activations_file(tmp_path)} --rounds {rounds}"
    run_peers(f"{arguments} --config softmax=exp", tmp_path, monkeypatch)
    results = json.loads((tmp_path / "results.json").read_text())["results"]
    assert list(dict.fromkeys(x["case"].split()[-1] for x in results)) == ["4", "14"]
    assert len(results) == 2 * (6 + 2 * rounds)
    for result in results:
        assert (result["tflops"] is None) == (rounds == 0)
        tensors = ["out"] if result["pass_name"] == "fwd" else ["dq", "dk", "dv"]
        assert list(result["errors"]) == tensors
        for errors in result["errors"].values():
            assert 0 < errors["rms"] < errors["largest"] < 0.1
            assert (errors["rms_ratio"] == 1) == (result["contender"] == "torch")
    printed = capsys.readouterr().out
    assert all(printed.count(f"  error of {x} / torch") == 2 for x in ("out", "dq", "dk", "dv"))
    assert "highest ratios of errors of fj1 in activations" in printed


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"4.dout": None}, "it lacks 4.dout"),
        ({"4.k": torch.zeros(96, 2, 64)}, "4.k is [96, 2, 64]; expected [1, tokens"),
        ({"4.v": torch.zeros(1, 96, 2, 64).half()}, "4.v is torch.float16; expected"),
        ({"4.v": torch.zeros(1, 95, 2, 64).bfloat16()}, "4.v is [1, 95, 2, 64], "),
        ({f"4.{x}": torch.zeros(1, 96, 4, 64).bfloat16() for x in "kv"}, "that divide q's"),
        ({"4.q": torch.full((1, 96, 6, 64), math.nan).bfloat16()}, "4.q holds a NaN"),
        ({f"0.{x}": torch.zeros(1, 1, 1, 12).half() for x in ("q", "k", "v", "dout")}, "of 12"),
        (b"\2\0\0\0\0\0\0\0{}", "no tensors named LAYER.q"),
        (b"something else", "cannot be read as safetensors"),
        (None, "No such file"),
    ],
)
def test_a_bad_file_of_activations_is_refused(changes, message, tmp_path, monkeypatch, capsys):
    path = activations_file(tmp_path, changes) if isinstance(changes, dict) else tmp_path / "other"
    if isinstance(changes, bytes):
        path.write_bytes(changes)
    with pytest.raises(SystemExit, match="2"):
        run_peers(f"activations --activations {path}", tmp_path, monkeypatch)
    assert message in capsys.readouterr().err


def test_the_tuner_gets_the_activations_and_its_winners_run_together(tmp_path, monkeypatch):
    layer = read_layers(activations_file(tmp_path))[0]
    assert case_of_layer(layer).batch == 910
    case = replace(case_of_layer(layer), batch=3, device="cpu")

    def tune(command, **_):
        given = load_file(command[command.index("--input") + 1])
        assert torch.equal(given["k"], layer.tensors[1].expand(3, -1, -1, -1))
        report = {
            name: {
                "before": {"config": {}},
                "after": {"seconds": 1, "config": {f"{name}.stages": 3}},
                "timed": 2,
                "untried": 0,
            }
            for name in ("forward", "backward")
        }
        return subprocess.CompletedProcess(command, 0, json.dumps(report))

    monkeypatch.setattr(tuning, "_share_kernels", lambda *_: None)
    monkeypatch.setattr(subprocess, "run", tune)
    _, backward = tuning.tuned_contenders(case, ("fwd", "bwd"), 1)
    assert backward.overrides == {"config": {"forward.stages": 3, "backward.stages": 3}}


@pytest.mark.parametrize("peaks", ALL_PEAKS, ids=str)
def test_peaked_scores_are_what_they_are_called(peaks):
    data = make_data(Case(2, 2, 2, 256, 256, 256, device="cpu", scores=peaks))
    scores = torch.einsum("qhd,khd->hqk", data.q[1].float(), data.k[1].float()).detach() / 16
    if peaks.kind == "retrieved":
        scores -= torch.full((256, 256), math.inf).triu(1)
    amount = {
        "sink": scores[..., 0].mean(),
        "retrieved": scores.amax(-1).mean(),
        "diagonal": scores.diagonal(dim1=1, dim2=2).mean(),
        "large": scores.std(),
        "rising": (scores[..., -1] - scores[..., 0]).mean(),
        "falling": (scores[..., 0] - scores[..., -1]).mean(),
    }[peaks.kind]
    assert float(amount) == pytest.approx(peaks.amount, abs=0.3)


def test_errors_are_held_against_those_of_pytorch_in_every_sequence():
    case = Case(2, 2, 2, 96, 96, 64, device="cpu", scores=Peaks("sink", 4))
    data = make_data(case)
    accuracy = Accuracy(case, data)
    (out,) = PEERS["torch"].bind(case, data, "fwd")()
    exact = torch.nn.functional.scaled_dot_product_attention(
        *(x.detach().double().transpose(1, 2) for x in data[:3]), is_causal=True
    ).transpose(1, 2)
    worse = out.double()
    worse[1] += 6 * (out - exact)[1]
    errors = accuracy.errors([worse])
    assert [errors["out"]["rms_ratio"], errors["out"]["largest_ratio"]] == pytest.approx([5, 7])
    assert gross_error(errors) is None
    worse[1, 5] = math.nan
    assert "out has nan times" in gross_error(accuracy.errors([worse]))


def test_flops_count_visible_pairs() -> None:
    def pairs(seq_q: int, seq_k: int, variant: str) -> float:
        return forward_flops(Case(1, 1, 1, seq_q, seq_k, 1, variant, device="cpu")) / 4

    assert [pairs(2, 5, "causal"), pairs(5, 2, "causal"), pairs(2, 5, "full")] == [9, 3, 10]
    assert {pairs(100, 100, variant) for variant in VARIANTS if variant != "prefix2048"} == {5050}
    assert pairs(1026, 1026, "window1024") == 1024 * 1025 / 2 + 2 * 1024
    windowed = Case(1, 1, 1, 5, 5, 1, "full", device="cpu", window=(1, 2))
    assert forward_flops(windowed) / 4 == 3 + 4 + 4 + 3 + 2


@pytest.mark.parametrize(
    "arguments",
    [
        "--shape 3,4,2,90,90 --lengths 90,1,33 --window 7,0",
        "--shape 2,4,2,50,70 --layout bhsd --variant full,alibi --window 9,-1",
        "--shape 2,4,2,2,70 --layout bhsd --kind decode --page-size 8",
        "--shape 2,4,2,48,48 --layout bhsd --kind fp8",
    ],
)
def test_custom_windows_and_layouts_pass_their_checks(
    arguments: str, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    assert run_peers(arguments, tmp_path, monkeypatch)["fj"]["tflops"] > 0


@pytest.mark.parametrize("name", ["natten_morton", "blocks64", "boolean"])
def test_each_kind_of_mask_passes_its_checks(name, tmp_path, monkeypatch):
    results = run_peers(f"masks --match {name} --rounds 0", tmp_path, monkeypatch)
    assert list(results) == (["fj"] if name == "boolean" else ["fj", "fj_bm"])
    pairs = {"natten_morton": 1024 * 13 * 13, "blocks64": 1024 * 64, "boolean": 1024 * 1024}[name]
    tolerance = 0.005 if name == "boolean" else 0
    assert results["fj"]["flops"] == pytest.approx(2.5 * 4 * 128 * 2 * pairs, rel=tolerance)


@pytest.mark.parametrize("name", masks.FUNCTIONS)
def test_the_block_masks_are_those_of_pytorch(name):
    extents = masks.Extents(1, 1, 1024, "cpu")
    mask = masks.MASKS[name](extents)
    ours = masks.block_mask(mask, extents)
    theirs = create_block_mask(mask.mask_mod, None, None, 1024, 1024, "cpu")
    for member in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert torch.equal(getattr(ours, member), getattr(theirs, member))


def test_each_kind_of_mask_is_summarised_alone():
    cases = [x for x in GRIDS["masks"] if x.variant in ("radial", "dilated", "blocks64")]
    results = [
        Result("masks", case.label, "fwd", name, 1e12, seconds=[seconds])
        for case, theirs in zip(cases, (8, 2, 1), strict=True)
        for name, seconds in (("flex", theirs), ("fj", 1))
    ]
    table = report.Table("masks", [("fwd", "flex"), ("fwd", "fj")], results, cases)
    lines = table.summary([case.label for case in cases])
    assert [float(line.split()[-1]) for line in lines] == [4, 2, 1, 1, 1]


def test_flash_attention_2_is_called_as_its_packed_operator_expects() -> None:
    assert all(map(PEERS["fa2"].supports, GRIDS["varlen"]))
    case = replace(GRIDS["varlen"][0], device="cpu")
    data = make_data(case, filled=False)
    q, k, v, dout, boundaries = (x.detach().to("meta") for x in data if x is not None)
    data = Data(q.requires_grad_(), k.requires_grad_(), v.requires_grad_(), dout, boundaries)
    gradients = PEERS["fa2"].bind(case, data, "bwd")()
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


def test_saved_runs_are_joined_summarised_and_drawn(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    def run(name: str, times: dict[str, tuple[float, float]]) -> str:
        results = [
            Result("<grid>", case, "fwd", contender, 1.0, seconds=[seconds])
            for case, pair in times.items()
            for contender, seconds in zip(("cudnn", "fj"), pair, strict=True)
        ]
        write_json(tmp_path / name, {"gpu": "A & B"}, results)
        return str(tmp_path / name)

    files = [run("old", {"a": (1, 9), "b": (1, 2)}), run("new", {"a": (8, 1), "c": (2, 1)})]
    monkeypatch.setattr(sys, "argv", ["chart.py", *files, "--output", str(tmp_path / "c.svg")])
    chart.main()
    _, mean, losses, loss = (line.split() for line in capsys.readouterr().out.splitlines())
    assert (mean[5], losses[-1], loss[-2:]) == ("2.000", "1", ["b", "0.500"])
    picture = ElementTree.parse(tmp_path / "c.svg").getroot()
    assert len(picture.findall("{*}circle")) == 3
    assert {"<grid>", "2.00\N{MULTIPLICATION SIGN}"} <= set(picture.itertext())

    monkeypatch.setattr(sys, "argv", ["chart.py", *files, "--grids", "dense"])
    with pytest.raises(SystemExit):
        chart.main()
    assert "no results of the grid `dense`" in capsys.readouterr().err


def test_the_grid_of_scores_gives_microseconds_and_ratios(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys: pytest.CaptureFixture[str]
) -> None:
    assert set(run_peers("scores --head-dims 32,64", tmp_path, monkeypatch)) == {
        "fj",
        "plain",
        "torch",
    }
    printed = capsys.readouterr().out
    assert printed.count("microseconds") == printed.count("speed / plain") == 8
    assert printed.count("speed / torch") == 1


@pytest.mark.parametrize("variant", ["gate", "slopes", "pair_bias", "dropout"])
def test_a_wrong_gradient_of_a_score_function_is_noticed(variant: str) -> None:
    case = Case(2, 4, 4, 128, 128, 64, variant, device="cpu")
    data = make_data(case)
    checker = ScoreChecker(case, data, backward=True)
    *others, last = Flashjit("fj").bind(case, data, "bwd")()
    assert checker.fault("fj", (*others, last)) is None
    assert "differs" in str(checker.fault("fj", (*others, last * 0.9)))
    if variant == "dropout":
        assert "noise" in str(checker.fault("fj", Flashjit("fj").bind(case.plain, data, "fwd")()))
