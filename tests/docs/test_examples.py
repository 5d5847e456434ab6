"""Runs every fenced block of the manual, as it is written there.

A fragment gets the names that it uses, and has its results checked, in `surroundings.py`, `.cpp` or
`.c`. A block that cannot be run fails until `exemptions.py` accounts for it.
"""

import dataclasses
import functools
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import pytest
import torch
from safetensors.torch import save_file

import flashjit
import manual
import surroundings
from exemptions import COMPILE_MUCH, NEED_A_GPU, NOT_RUN
from manual import ROOT, Block

HERE = Path(__file__).parent
BUILD = ROOT / "build"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
COMPILERS = {"cpp": "c++ -std=c++20", "c": "cc -std=c99"}


def commands_of(block: Block) -> Iterator[Block]:
    for number, line in enumerate(re.split(r"(?<!\\)\n", block.text.strip()), start=1):
        yield dataclasses.replace(block, name=manual.numbered(block.name, number), text=line)


BLOCKS = [block for path in manual.PAGES for block in manual.read(path).blocks]
EXAMPLES = [
    x for block in BLOCKS for x in (commands_of(block) if block.language == "sh" else [block])
]


def label(block: Block) -> str:
    return f"{block.name}.{block.language}"


def shell(command: str, status: int = 0, **variables: str) -> str:
    """Gives the standard error."""
    environment = os.environ | {"PATH": f"{BUILD}/bin:{os.environ['PATH']}"} | variables
    done = subprocess.run(
        ["bash", "-c", command], env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, f"{command}\n{done.stdout}{done.stderr}"
    return done.stderr


@pytest.fixture(scope="module")
def shared(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return tmp_path_factory.mktemp("manual")


@pytest.fixture(autouse=True)
def _in_a_readers_folder(shared: Path, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLASHJIT_CACHE_DIR", str(shared / "cache"))
    Path("manifests").symlink_to(ROOT / "manifests")
    shutil.copytree(ROOT / "tests/cli/stored/version-1/cache", "kernels")
    Path("SmolLM2-135M").mkdir()
    model = {"model_type": "llama", "dtype": "bfloat16", "head_dim": 64, "num_key_value_heads": 3}
    Path("SmolLM2-135M/config.json").write_text(json.dumps(model))
    torch.manual_seed(0)
    tensors = {name: torch.randn(1, 40, 2, 16) for name in ("q", "k", "v", "dout")}
    save_file(tensors | {"bias": torch.randn(40, 40)}, "in.safetensors")


@functools.cache
def program(language: str, folder: Path) -> Path:
    """The surroundings, with all the language's blocks included."""
    source = HERE / f"surroundings.{language}"
    for block in BLOCKS:
        if block.language == language:
            include = folder / f"{label(block)}.inc"
            include.parent.mkdir(exist_ok=True)
            include.write_text(f'#line {block.line} "{block.path}"\n{block.text}')
    shell(
        f"{COMPILERS[language]} -Wall -Werror '{source}' -o '{folder}/{language}-examples' "
        f"-I '{folder}' -I '{ROOT}/include' -I '{ROOT}/examples' "
        f"-L '{BUILD}/lib' -Wl,-rpath,'{BUILD}/lib' -lflashjit"
    )
    return folder / f"{language}-examples"


def run_compiled(block: Block, shared: Path, **variables: str) -> None:
    if block.name == "README":  # a whole program, whose first line says how to run it
        Path("first.cpp").write_text(block.text)
        for folder in ("include", "build"):
            Path(folder).symlink_to(ROOT / folder)
        shell(block.text.splitlines()[0].removeprefix("// "), 0, **variables)
        return
    directive = f'#include "{label(block)}.inc"'
    source = f"surroundings.{block.language}"
    assert directive in (HERE / source).read_text(), f"{source} lacks {directive}"
    shell(f"'{program(block.language, shared)}' {block.name}", 0, **variables)


def run_shell(block: Block, shared: Path, **variables: str) -> None:
    assert block.text.startswith("flashjit "), "only flashjit is run; see exemptions.py"
    shell(block.text, 0, **variables)


def run_python(block: Block, shared: Path, **variables: str) -> None:
    def run(**names: Any) -> dict[str, Any]:
        names |= {"torch": torch, "flashjit": flashjit}
        exec(compile("\n" * (block.line - 1) + block.text, block.path, "exec"), names)
        return names

    assert block.name in surroundings.BY_NAME, f"surroundings.py lacks {block.name}"
    surroundings.BY_NAME[block.name](run)


def run_json(block: Block, shared: Path, **variables: str) -> None:
    for key, file in (('"variants"', "warmed.json"), ('"entries"', "tuning.json")):
        if key in block.text:
            Path(file).write_text(block.text)
            shell("flashjit cache verify --cache-dir .")
            return
    Path("variant.json").write_text(block.text)
    shell("flashjit emit --variant variant.json")


def run_expression(block: Block, shared: Path, **variables: str) -> None:
    shell('flashjit emit --score "$TEXT"', TEXT=block.text)


@functools.cache
def pictures(folder: Path) -> dict[str, str]:
    """From a process without NVRTC, since `explain` would otherwise compile every kernel."""
    command = f"'{sys.executable}' '{HERE}/recipes.py' >'{folder}/pictures'"
    shell(command, FLASHJIT_NVRTC="/absent", PYTHONPATH=os.pathsep.join(sys.path), **NO_GPU)
    return json.loads((folder / "pictures").read_text())


def run_picture(block: Block, shared: Path, **variables: str) -> None:
    drawn = pictures(shared)[block.name]
    assert block.text == drawn, f"{block.path}:{block.line} should be\n{drawn}"


RUNNERS: dict[str, Callable[..., None]] = {
    "c": run_compiled,
    "cpp": run_compiled,
    "sh": run_shell,
    "python": run_python,
    "json": run_json,
    "jsonc": run_json,
    "flashjit": run_expression,
    "tiles": run_picture,
}
ON_A_GPU = [block for block in EXAMPLES if block.text.startswith(NEED_A_GPU)]
UNFINISHED = [block for block in EXAMPLES if block.text.startswith(NEED_A_GPU + COMPILE_MUCH)]


@pytest.mark.parametrize("block", [x for x in EXAMPLES if x not in UNFINISHED], ids=label)
def test_runs(block: Block, shared: Path) -> None:
    for reason, starts in NOT_RUN.items():
        if block.text.startswith(starts):
            pytest.skip(reason)
    assert block.language in RUNNERS, f"{block.path}:{block.line} has no runner; see exemptions.py"
    RUNNERS[block.language](block, shared, **NO_GPU)


@pytest.mark.parametrize("block", UNFINISHED, ids=label)
def test_stops_only_for_want_of_a_gpu_or_nvrtc(block: Block, shared: Path) -> None:
    command = block.text
    if block.language in COMPILERS:
        command = f"'{program(block.language, shared)}' {block.name}"
    # Bad input would give the status 2.
    errors = shell(command, 1, FLASHJIT_NVRTC="/absent", **NO_GPU)
    assert re.search("GPU|driver" if block in ON_A_GPU else "NVRTC", errors)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("block", ON_A_GPU, ids=label)
def test_runs_on_a_gpu(block: Block, shared: Path) -> None:
    RUNNERS[block.language](block, shared)


def test_nothing_is_kept_for_an_example_that_is_gone() -> None:
    starts = [*NEED_A_GPU, *COMPILE_MUCH, *(start for some in NOT_RUN.values() for start in some)]
    assert [x for x in starts if not any(block.text.startswith(x) for block in EXAMPLES)] == []
    assert set(surroundings.BY_NAME) <= {block.name for block in BLOCKS}
