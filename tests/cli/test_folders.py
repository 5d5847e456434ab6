"""Each folder uses only what the table in docs/architecture.md allows it."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

SUPPORT = ("include/", "support/")
GENERATOR = (*SUPPORT, "generator/", "templates/common/")
DEVICE = ("templates/ptx/", "templates/common/")

# Apart from a folder's own files. The longest name that matches decides.
MAY_USE = {
    "include/": (),
    "support/": SUPPORT,
    "cache/": SUPPORT,
    "generator/": GENERATOR,
    "generator/expr/": (*SUPPORT, "templates/common/"),
    "generator/analysis/": (*SUPPORT, "templates/common/", "generator/expr/"),
    "generator/hopper/": (*GENERATOR, "templates/hopper/"),
    "runtime/": (*GENERATOR, "cache/"),
    # It judges the kernels and the analysis, and so shares nothing with them.
    "runtime/reference/": (*SUPPORT, "generator/expr/"),
    "templates/ptx/": ("templates/common/problem.cuh",),
    "templates/common/": DEVICE,
    "templates/hopper/": DEVICE,
    "templates/portable/": DEVICE,
    "cli/": SUPPORT,
    "examples/": ("include/",),
    "benchmarks/": ("include/", "examples/"),
}


def sources(folder: str) -> list[Path]:
    found = [x for x in (ROOT / folder).rglob("*") if re.fullmatch(r"\.(c|h)(pp|uh)?", x.suffix)]
    assert found, f"{folder} has no sources"
    return found


def code_of(source: Path) -> str:
    """Without comments, and without the raw strings that hold emitted code."""
    return re.sub(r'R"(\w*)\(.*?\)\1"|//[^\n]*', "", source.read_text(), flags=re.DOTALL)


def includes(source: Path) -> Iterator[tuple[str, str]]:
    """Each directive's name, and the project's file that it means, if any."""
    for name in re.findall(r'^\s*#\s*include\s*[<"](.*)[>"]', code_of(source), re.MULTILINE):
        folders = (source.parent, ROOT, ROOT / "include", ROOT / "templates", ROOT / "examples")
        found = [x / name for x in folders if (x / name).is_file()]
        yield name, os.path.relpath(found[0], ROOT) if found else ""


@pytest.mark.parametrize("folder", MAY_USE)
def test_includes_follow_the_table(folder: str) -> None:
    stray = []
    for source in sources(folder):
        path = str(source.relative_to(ROOT))
        if max((x for x in MAY_USE if path.startswith(x)), key=len) == folder:
            used = [file for _, file in includes(source) if file]
            stray += [(path, x) for x in used if not x.startswith((folder, *MAY_USE[folder]))]
    assert not stray


@pytest.mark.parametrize("family", ["hopper", "portable"])
def test_only_a_familys_own_folders_include_it(family: str) -> None:
    files = [x for folder in ("generator", "runtime", "templates") for x in sources(folder)]
    users = {x.parent for x in files for _, file in includes(x) if f"/{family}/" in file}
    assert users == {ROOT / "generator" / family, ROOT / "templates" / family}


def test_tuning_does_not_know_warming() -> None:
    used = {file for x in sources("runtime/tuning") for _, file in includes(x)}
    assert not {x for x in used if x.startswith("runtime/warming/")}


def test_public_headers_need_only_the_standard_library() -> None:
    foreign = {name for x in sources("include") for name, file in includes(x) if not file}
    assert not {x for x in foreign if not re.fullmatch(r"[a-z_]+|std[a-z]+\.h", x)}


def test_device_code_needs_no_header_but_the_generated_one() -> None:
    foreign = {name for x in sources("templates") for name, file in includes(x) if not file}
    assert foreign <= {"ptx/wgmma_shapes.cuh"}


def test_inline_assembly_stays_in_ptx() -> None:
    users = {x.parent.name for x in sources("templates") if re.search(r"\basm\b", code_of(x))}
    assert users == {"ptx"}


def test_only_the_cpu_module_includes_llvm() -> None:
    users = {x.parent for x in sources("runtime") for name, _ in includes(x) if name[:4] == "llvm"}
    assert users == {ROOT / "runtime/cpu/llvm"}


def test_importing_the_package_needs_only_torch() -> None:
    names: set[str] = set()
    only_for_vllm = ROOT / "python/flashjit/_drop_ins/vllm_backend.py"  # which imports it by name
    for module in set((ROOT / "python/flashjit").rglob("*.py")) - {only_for_vllm}:
        for node in ast.parse(module.read_text()).body:
            if isinstance(node, ast.Import):
                names.update(x.name for x in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module:
                names.update(f"{node.module}.{x.name}" for x in node.names)
    assert not [x for x in names if only_for_vllm.stem in x]
    assert {x.partition(".")[0] for x in names} - sys.stdlib_module_names == {"flashjit", "torch"}
