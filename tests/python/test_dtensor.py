"""DTensors. The checks are in dtensor_ranks.py."""

import os
import subprocess
import sys
from pathlib import Path

import flashjit


def test_four_ranks(tmp_path: Path) -> None:
    command = [sys.executable, Path(__file__).with_name("dtensor_ranks.py"), tmp_path / "store"]
    command += ["--compiled"] if os.environ.get("FLASHJIT_TEST_SLOW") else []
    package = str(Path(flashjit.__file__).parents[1])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": package}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert "4 ranks passed" in done.stdout, done.stderr[-6000:]
