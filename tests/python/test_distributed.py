"""flashjit.distributed on CPU tensors. scripts/test-nccl runs the same checks on GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashjit
import flashjit.distributed


def test_three_ranks_under_torchrun() -> None:
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(Path(__file__).with_name("distributed_ranks.py")), "cpu", "--dead-peer"]
    package = str(Path(flashjit.__file__).parents[1])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": package}
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr[-6000:]
    assert "rank 0 of 3 passed" in result.stdout
    assert "rank 2 of 3 passed" in result.stdout


def test_a_process_group_is_needed() -> None:
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(flashjit.InvalidArgument, match="init_process_group"):
        flashjit.distributed.attention(x, x, x)
