"""`flashjit schedule` and `flashjit run --ranks`."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest
from test_cli import (  # noqa: F401
    PROGRAM,
    RUN,
    SMALL,
    _in_a_folder_of_its_own,
    flashjit,
    refusal,
    report,
)

CAUSAL = ("schedule", "--causal", "--heads", "8", "--seq-q", "65536")


@pytest.mark.parametrize("schedule", ["lightseq", "ring", "zigzag", "ulysses", "balanced", "auto"])
def test_run_on_ranks_passes_the_check(schedule: str) -> None:
    words = ("--causal", "--sinks", "--backward", "--check", "--ranks", "3", "--schedule", schedule)
    result = report(*RUN, *SMALL, *words)
    assert result["check"]["passed"]
    assert result["ranks"]["schedule"] == schedule or schedule == "auto"
    assert result["ranks"]["backward_bytes_sent"] > result["ranks"]["forward_bytes_sent"] > 0


def test_run_distributes_packed_documents() -> None:
    words = ("--lengths", "9,8,8,12,8,12", "--head-dim", "16", "--causal", "--backward", "--check")
    assert "2 under" in flashjit(*RUN, *words, "--ranks", "2", "--sync").stdout


def test_balanced_follows_the_documents() -> None:
    def schedule(*words: str) -> tuple[float, int]:
        result = report(
            "schedule", "--causal", "--lengths", "40000,3000,20000,2536", "--ranks", "4", *words
        )
        assert sum(b - a for a, b in result["ranks"][0]["tokens"]) == 16384
        flops = [rank["flops"] for rank in result["ranks"]]
        return max(flops) * 4 / sum(flops), result["bytes_sent"]

    assert schedule("--schedule", "balanced")[0] < 1.03 < schedule("--schedule", "zigzag")[0]
    assert schedule("--schedule", "balanced", "--ulysses-degree", "2")[0] < 1.03
    assert "must divide" in refusal(*CAUSAL, "--ranks", "4", "--ulysses-degree", "3")


def test_the_table_shows_who_helps_whom() -> None:
    text = flashjit(*CAUSAL, "--ranks", "4", "--schedule", "lightseq").stdout
    assert "   2     0  compute 49152:65536 x 0:16384" in text
    assert "passed" in text


def test_slower_links_and_no_overlap_take_longer() -> None:
    def seconds(*words: str) -> float:
        result = report(*CAUSAL, "--ranks", "16", "--schedule", "zigzag", *words)
        return float(result["predicted_seconds"])

    usual = seconds()
    for slower in (("--sync",), ("--network", "1"), ("--link", "1"), ("--backward",)):
        assert seconds(*slower) > usual


def test_a_thousand_ranks() -> None:
    result = report(
        "schedule",
        "--mask",
        "window(4095, 0)",
        "--seq-q",
        "8388608",
        "--ranks",
        "1024",
        "--schedule",
        "ring",
    )
    assert len(result["ranks"]) == 1024
    assert result["bytes_sent"] == 1023 * 4095 * 8 * 2 * 128 * 2


def test_timelines_have_a_bar_for_all_that_happens() -> None:
    result = report(*CAUSAL, "--ranks", "3", "--svg", "t.svg", "--trace", "t.json")
    steps = [step for rank in result["ranks"] for step in rank["steps"]]
    bars = sum((step["kernel_seconds"] > 0) + (step["transfer_seconds"] > 0) for step in steps)
    events = [e for e in json.loads(Path("t.json").read_text())["traceEvents"] if e["ph"] == "X"]
    assert len(events) == bars == len(ElementTree.parse("t.svg").findall(".//{*}title"))
    end = max(event["ts"] + event["dur"] for event in events)
    assert end == pytest.approx(result["predicted_seconds"] * 1e6, abs=0.01)


def test_bad_flags_are_refused_by_name() -> None:
    assert "--ranks" in refusal("schedule")
    assert "1024" in refusal("schedule", "--ranks", "1025")
    assert "zigzag" in refusal("schedule", "--ranks", "2", "--schedule", "striped")
    assert "--link" in refusal("schedule", "--ranks", "2", "--link", "0")
    assert "--schedule needs --ranks" in refusal(*RUN, *SMALL, "--schedule", "ring")


@pytest.mark.parametrize(("code", "usable"), [("21700", True), ("21605", False)])
def test_doctor_takes_only_an_nccl_that_a_run_would(
    code: str, usable: bool, monkeypatch: pytest.MonkeyPatch
) -> None:
    folder = PROGRAM.parents[1] / "mock_nccl"
    if not folder.exists():
        pytest.skip("this build has no mock of NCCL")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=":")
    monkeypatch.setenv("FLASHJIT_MOCK_NCCL_VERSION", code)
    (found,) = (x for x in report("doctor")["findings"] if x["component"] == "nccl")
    assert found["usable"] == usable
    assert ("version 2.17.0 at" if usable else "install NCCL 2.17 or later") in found["detail"]


def test_the_help_names_every_schedule() -> None:
    names = refusal("schedule", "--ranks", "2", "--schedule", "stripe").partition("; use ")[2]
    offered = flashjit("schedule", "--help").stdout.partition("--schedule NAME")[2]
    assert "ring" in names
    for name in names.replace(",", "").split():
        assert name in offered.partition("--sync")[0]
