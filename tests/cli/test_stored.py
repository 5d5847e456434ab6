"""Every release must open the files in stored/. Add a folder for a new version; never edit one."""

import json
import shutil
from pathlib import Path

import pytest
from test_cli import RUN, flashjit, refusal, report

KEY = "0123456789abcdeffedcba9876543210"


@pytest.fixture(autouse=True)
def _in_a_copy_of_version_1(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored/version-1", tmp_path / "1"))
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", "cache")


def test_a_variant_means_what_these_flags_do() -> None:
    call = (*RUN, "--heads", "2", "--seq-q", "20", "--fill", "ids=runs:8,12")
    flashjit(*call, "--variant", "variant.json", "--output", "from-file")
    flashjit(
        *(*call, "--dtype", "fp16", "--head-dim", "32", "--value-head-dim", "16"),
        *("--layout", "bhsd", "--scale", "0.125", "--softmax", "exp", "--sinks"),
        *("--mask", "input ids: int64; window(3, 0) && same_document(ids)", "--dropout", "0.25"),
        *("--score", "scalar cap: float = 30; softcap(cap)", "--output", "from-flags"),
    )
    assert Path("from-file").read_bytes() == Path("from-flags").read_bytes()


def test_a_manifest_gives_its_plans(monkeypatch: pytest.MonkeyPatch) -> None:
    # Warming lists the plans before it compiles the first.
    monkeypatch.setenv("FLASHJIT_NO_COMPILE", "1")
    assert "NO_COMPILE" in flashjit("warm", "manifest.json", "--output", "to", status=1).stderr
    plans = json.loads(Path("to/warmed.json").read_text())["variants"]
    assert [(plan["dtype"], plan["head_dim"], *plan["passes"]) for plan in plans] == [
        ("bf16", 16, "forward"),
        ("fp16", 16, "forward"),
        ("bf16", 16, "backward"),
        ("bf16", 16, "decode"),
    ]
    assert plans[1]["config"] == {"forward.tile_keys": 64}
    backward = {"input_gradients": ["b"], "deterministic": True, "backward_form": "split"}
    assert backward.items() <= plans[2].items()
    assert (plans[3]["num_splits"], plans[3]["batch_invariant"]) == (2, True)


def test_a_cache_gives_its_kernel_and_its_tuned_configuration() -> None:
    contents = report("cache", "list")
    (kernel,) = (x for x in contents["kernels"] if x["state"] != "missing")
    assert (kernel["key"], kernel["state"], kernel["warmed"]) == (KEY, "intact", True)
    assert kernel["description"] == "forward, sm_90a, NVRTC 13.0"
    (tuned,) = contents["tuned"]
    assert tuned.startswith("A sample GPU, batch 2, 8/2 heads, 4096 x 2048 tokens: 100 us for 200")
    assert '"forward.tile_keys":64' in tuned


def test_a_later_version_is_refused_and_left_as_it_is() -> None:
    paths = list(Path().glob("**/*.json"))
    later = json.dumps({"version": 2, "new": True})
    for path in paths:
        path.write_text(later)
    message = "has format version 2, but this flashjit reads up to 1; upgrade flashjit"
    assert message in refusal("emit", "--variant", "variant.json")
    assert message in refusal("warm", "manifest.json")
    problems = report("cache", "verify", status=1)["problems"]
    assert [message in problem for problem in problems] == [True, True]
    assert message in flashjit("warm", status=1).stderr
    assert [path.read_text() for path in paths] == [later] * 4


def test_a_kernel_of_another_version_is_not_used() -> None:
    entry = Path("cache/kernels-v1", KEY)
    whole = entry.read_bytes()
    entry.write_bytes(whole[:8] + b"\2" + whole[9:])
    assert report("cache", "verify", status=1)["intact"] == 0
