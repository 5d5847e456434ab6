#!/usr/bin/env python3
"""The `flashjit` command of a wheel: starts the package's program without importing PyTorch."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path


def _folders(package: str) -> list[Path]:
    spec = find_spec(package)
    return [Path(folder) for folder in (spec and spec.submodule_search_locations) or ()]


def main() -> None:
    programs = [path for folder in _folders("flashjit") for path in folder.glob("bin/flashjit")]
    if not programs:
        sys.exit(f"error: {sys.executable} finds no flashjit package that holds bin/flashjit")
    # PyTorch's NVRTC and NCCL may lie in another site-packages than ours. The user's come first.
    libraries = [os.environ.get("LD_LIBRARY_PATH", "")]
    libraries += [
        str(path) for folder in _folders("nvidia") for path in sorted(folder.glob("*/lib"))
    ]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, libraries))
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and that would be inherited
    os.execv(programs[0], ["flashjit", *sys.argv[1:]])


if __name__ == "__main__":
    main()
