"""What a user names reaches neither generated source nor a picture."""

import json
from pathlib import Path

import pytest
from test_cli import flashjit, refusal

SPECIAL = ['a"; asm("trap;"); //', "a*/", "a\n#error", "<b>&'", "a\0b", "{}", "é", ""]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)


def variant(path: str, tensor: str, number: str, local: str, comment: str) -> tuple[str, str]:
    text = f"let {local} = {tensor}[kv] * {number}; # {comment}\n"
    document = {
        "mask": f"{text} causal && {local} < {tensor}[q]",
        "score": f"{text} score + {local}",
        "inputs": {tensor: {"dtype": "fp32"}},
        "scalars": {number: {"type": "float", "default": 2}},
    }
    Path(path).write_text(json.dumps(document))
    return ("--variant", path)


def outputs(path: str, tensor: str, number: str, local: str, comment: str) -> list[str]:
    flags = variant(path, tensor, number, local, comment)
    passes = (["forward"], ["backward", "--grad", tensor], ["decode"])
    units = [json.loads(flashjit("emit", *flags, "--json", "--pass", *p).stdout) for p in passes]
    flashjit("schedule", *flags, "--ranks", "2", "--svg", "t.svg", "--trace", "t.json")
    texts = [json.dumps(report["units"]) for report in units]
    return [*texts, Path("t.svg").read_text(), Path("t.json").read_text()]


def test_kernels_and_timelines_are_the_same_whatever_the_names() -> None:
    plain = outputs("v.json", "alpha", "beta", "gamma", "")
    assert outputs("<b>&'.json", "asm", "__global__", "t0", '*/ "; <b> \\') == plain


@pytest.mark.parametrize("name", SPECIAL)
def test_a_name_that_is_no_identifier_is_refused(name: str) -> None:
    for kind, fields in (("inputs", {"dtype": "int32"}), ("scalars", {"type": "int"})):
        Path("v.json").write_text(json.dumps({kind: {name: fields}}))
        assert "cannot name" in refusal("emit", "--variant", "v.json")
