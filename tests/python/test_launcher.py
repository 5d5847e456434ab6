"""The `flashjit` command of a wheel, over a stand-in package; see also scripts/test-wheel."""

import subprocess
import sys
from pathlib import Path

LAUNCHER = Path(__file__).parents[2] / "python/launcher.py"


def test_starts_the_program_with_pytorchs_libraries_in_reach(tmp_path: Path) -> None:
    program, libraries = tmp_path / "a b/flashjit/bin/flashjit", tmp_path / "other/nvidia/nccl/lib"
    program.parent.mkdir(parents=True)
    libraries.mkdir(parents=True)
    program.write_text('#!/bin/sh\necho "$LD_LIBRARY_PATH $# $1"\nexit 2\n')
    program.chmod(0o755)
    (program.parents[1] / "__init__.py").write_text("raise ImportError('importing takes seconds')")
    environment = {"PYTHONPATH": f"{tmp_path}/a b:{tmp_path}/other", "LD_LIBRARY_PATH": "/mine"}
    command = [sys.executable, "-S", "-", "q >= kv"]
    done = subprocess.run(
        command, input=LAUNCHER.read_text(), env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (2, f"/mine:{libraries} 1 q >= kv\n")
