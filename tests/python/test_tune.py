"""flashjit.tune and flashjit.__version__."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import load_file

import flashjit
from flashjit._calls.passes import ATTENTION, DECODE
from flashjit._calls.tune import problem_flags
from flashjit._native.library import program_path
from flashjit._pytorch.routes import from_keywords
from reference import boundaries, random_qkv

ROOT = Path(__file__).parents[2]


def test_the_version_is_the_same_everywhere() -> None:
    printed = subprocess.run([program_path(), "--version"], capture_output=True, text=True).stdout
    assert printed.split() == ["flashjit", flashjit.__version__]
    header = (ROOT / "include/flashjit/version.h").read_text()
    assert re.findall(r"FLASHJIT_VERSION_\w+ (\d+)", header) == flashjit.__version__.split(".")


def training() -> dict[str, Any]:
    q, k, v = (x[0].requires_grad_() for x in random_qkv((1, 4, 2, 40, 40), 60, "cpu"))
    table, period, gain = torch.randn(40, requires_grad=True), int(torch.randint(5, 6, ())), 0.5
    options = {"q": q, "k": k, "v": v, "cu_seqlens_q": boundaries([9, 31], "cpu"), "scale": 0.2}
    return options | {
        "window": (7, 2),
        "softcap": 5.0,
        "sinks": torch.randn(4),
        "deterministic": True,
        "indices": torch.tensor([[[0, -1, 0]], [[-1, 0, -1]]]),
        "block_size": 64,
        "score_mod": lambda score, b, h, q, kv: score + gain * table[kv],
        "mask_mod": lambda b, h, q, kv: kv % period != 1,
    }


def serving() -> dict[str, Any]:
    q, k, v = random_qkv((2, 4, 2, 2, 2), 64, "cpu")
    caches, angles = torch.randn(2, 3, 16, 2, 64).to(torch.float8_e4m3fn), torch.rand(16, 8)
    options = {"q": q, "k_cache": caches[0], "v_cache": caches[1], "k_new": k, "v_new": v}
    options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": False}
    return options | {"lengths": 5, "slots": torch.tensor([2, 0]), "k_descale": 0.5, "causal": True}


@pytest.mark.parametrize("decodes", [False, True], ids=["attention", "decode"])
def test_the_command_line_gets_the_same_problem(tmp_path: Path, decodes: bool) -> None:
    """`run` takes the flags of `tune`, and needs no GPU."""
    function, public = (DECODE, flashjit.decode) if decodes else (ATTENTION, flashjit.attention)
    arguments = serving() if decodes else training()
    flags = problem_flags(function, from_keywords(function, public, arguments), tmp_path)
    command = [program_path(), "run", "--device=cpu", f"--output={tmp_path}/results", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results, expected = load_file(tmp_path / "results"), public(**arguments)
    assert torch.equal(results["out"][..., : expected.shape[-1]], expected)
    assert ("dcaptured2" in results) != decodes


def test_refusals(tmp_path: Path) -> None:
    with pytest.raises(flashjit.InvalidArgument, match="only a GPU's kernels"):
        flashjit.tune(**training())
    with pytest.raises(flashjit.InvalidArgument, match="seconds is 0"):
        flashjit.tune_decode(**serving(), seconds=0)
    call = from_keywords(DECODE, flashjit.decode, serving() | {"num_splits": 2})
    with pytest.raises(flashjit.InvalidArgument, match="num_splits has made its own choice"):
        problem_flags(DECODE, call, tmp_path)


ON_A_GPU = """
import json, torch, flashjit
q, k, v = torch.randn(3, 2, 1024, 8, 64, device="cuda").bfloat16()
options = {"causal": True, "window": (300, 0)}
before = flashjit.attention(q, k, v, **options)
reports = [flashjit.tune_decode(q[:, :1], k, v, lengths=900, seconds=3)]
reports.append(flashjit.tune(q.requires_grad_(), k, v, seconds=6, **options))
torch.testing.assert_close(flashjit.attention(q, k, v, **options), before, atol=2e-2, rtol=0)
print(json.dumps(reports))
"""


@pytest.mark.gpu
def test_on_a_gpu(tmp_path: Path) -> None:
    environment = os.environ | {"FLASHJIT_CACHE_DIR": str(tmp_path)}  # no other test is tuned
    environment["PYTHONPATH"] = str(Path(flashjit.__file__).parents[1])
    command = [sys.executable, "-c", ON_A_GPU]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    serving, training = json.loads(done.stdout)
    passes = serving["decode"], training["forward"], training["backward"]
    assert all(x["before"]["seconds"] > 0 and x["wrong"] == 0 for x in passes)
    assert (tmp_path / "tuning.json").exists() == any(x["stored"] for x in passes)
