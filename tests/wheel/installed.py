"""Uses an installed flashjit as a user would. scripts/test-wheel runs it in a new environment."""

import importlib.metadata
import os
import subprocess
import sys
from pathlib import Path

import torch

import flashjit

NVIDIA_PACKAGES = str(Path(os.environ["NVIDIA_PACKAGES"]).resolve())


def command(*arguments: str, status: int = 0) -> str:
    done = subprocess.run(["flashjit", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode == status, done
    return done.stdout + done.stderr


assert Path(flashjit.__file__).is_relative_to(sys.prefix)
assert flashjit.__version__ == importlib.metadata.version("flashjit")
for device in ["cpu", "cuda"][: 1 + torch.cuda.is_available()]:
    q = torch.randn(1, 2, 100, 64, dtype=torch.bfloat16, device=device)
    torch.testing.assert_close(
        flashjit.scaled_dot_product_attention(q, q, q, is_causal=True).double(),
        torch.nn.functional.scaled_dot_product_attention(
            q.double(), q.double(), q.double(), is_causal=True
        ),
        atol=0.02,
        rtol=0.02,
    )
    print(f"attention works on {device}")

report = subprocess.run(["flashjit", "doctor"], capture_output=True, text=True, check=False).stdout
print(report)
for library in ("libnvrtc.so", "libnccl.so"):
    assert any(NVIDIA_PACKAGES in line and library in line for line in report.splitlines()), library
command("run", "--device", "cpu", "--causal", "--seq-q", "100", "--seq-k", "100", "--check")
command("warm", "--arch", "sm_90a", "--causal", "--head-dim", "64")
# An exception has to cross from the library's copy of the C++ runtime to the program's.
assert "column" in command("emit", "--mask", "q >= && kv", status=2)
print("the command line works")
