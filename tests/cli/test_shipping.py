"""`flashjit warm`, `tune` and `cache`, as real processes."""

import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from test_cli import PROGRAM, RUN, SMALL, flashjit, refusal, report

HARNESS = PROGRAM.parents[1] / "harness/run"


@pytest.fixture(autouse=True)
def _with_a_cache_of_its_own(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", str(tmp_path / "usual"))


def test_a_recorded_manifest_is_warmed_despite_a_kill_and_its_copy_needs_no_compiler(
    monkeypatch: pytest.MonkeyPatch,
) -> None:
    monkeypatch.setenv("FLASHJIT_RECORD", "recorded.json")
    flashjit(*RUN, *SMALL, "--scale", "2")
    monkeypatch.delenv("FLASHJIT_RECORD")
    assert json.loads(Path("recorded.json").read_text())["variants"] == [
        {"dtype": "bf16", "head_dim": 16, "passes": ["forward"]}
    ]

    warm = ("warm", "recorded.json", "--output", "built")
    with subprocess.Popen([PROGRAM, *warm, "--threads", "1"]) as killed:
        while killed.poll() is None and not list(Path().glob("built/*/" + "?" * 32)):
            time.sleep(0.01)
        killed.kill()
    left = report("cache", "list", "--cache-dir", "built")
    counts = report(*warm)
    kernels = counts["kernels"]  # the shared ones, and a forward kernel for each kind of shape
    assert left["intact"] + left["missing"] == kernels > 2
    assert (counts["compiled"], counts["cached"]) == (left["missing"], left["intact"])

    shutil.copytree("built", "copy")
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", "copy")
    monkeypatch.setenv("FLASHJIT_NVRTC", "absent.so")
    for source in (["copy/warmed.json"], ["--head-dim", "16", "--arch", "SM_90A"]):
        counts = report("warm", *source)
        assert (counts["compiled"], counts["cached"]) == (0, kernels)
    assert "forward, sm_90a, NVRTC" in flashjit("cache", "list").stdout

    next(Path().glob("copy/*/" + "?" * 32)).write_bytes(b"")
    assert report("cache", "verify", status=1)["damaged"] == 1
    assert report("cache", "prune", "--max-size", "0")["removed"] == 1
    assert report("cache", "clear")["removed"] == kernels - 1
    assert report("cache", "verify")["kernels"] == []


def test_mistakes_are_refused_before_anything_is_written() -> None:
    Path("m.json").write_text('{"variants": [{"head_dims": 64}]}')
    assert "entry 1 of 'variants' of m.json; did you mean 'head_dim'" in refusal("warm", "m.json")
    assert "expected no flag" in refusal("warm", "m.json", "--causal")
    assert "absent.json" in refusal("warm", "absent.json")
    assert "expected sm_90a" in refusal("warm", "--arch", "sm_70")
    assert "absent.json" in refusal("warm", "--tuning", "absent.json")
    assert "list, verify, prune, clear" in refusal("cache", "wipe")
    assert "prune" in refusal("cache", "clear", "--max-size", "1G")
    assert "above 0" in refusal("tune", "--seconds", "0")
    assert "itself" in refusal("tune", "--config", "forward.stages=2")
    assert "no folder" in flashjit("cache", "verify", "--cache-dir", "absent", status=1).stdout
    assert not Path("usual").exists()


@pytest.mark.skipif(not HARNESS.exists(), reason="needs the harness")
def test_the_tuner_checks_and_times_candidates_and_stores_only_a_faster_one() -> None:
    shape = ("--heads", "1", "--head-dim", "16", "--seq-q", "20", "--causal")
    flags = ("--cache-dir", "tuned", "--threads", "1", "--json")
    command = [str(HARNESS), str(PROGRAM), "tune", *shape, *flags]
    # The first run compiles the default, which may take all its time.
    for seconds in ("0.01", "6"):
        done = subprocess.run([*command, "--seconds", seconds], capture_output=True, check=True)
    result = json.loads(done.stdout)["forward"]
    assert result["timed"] > 0
    assert result["wrong"] == 0
    assert len(report("cache", "list", "--cache-dir", "tuned")["tuned"]) == result["stored"]
    if result["stored"]:
        assert result["after"]["seconds"] < result["before"]["seconds"]
    else:
        assert result["after"] == result["before"]
