"""flashjit.distributed on CPU tensors. scripts/test-nccl runs the same checks on GPUs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import flashjit
import flashjit.distributed


def torchrun(ranks: int, script: str, *arguments: str) -> str:
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(Path(__file__).with_name(script)), *arguments]
    package = str(Path(flashjit.__file__).parents[1])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": package}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    result = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300, check=False
    )
    assert result.returncode == 0, result.stderr[-6000:]
    return result.stdout


def test_three_ranks_under_torchrun() -> None:
    output = torchrun(3, "distributed_ranks.py", "cpu", "--dead-peer")
    assert "rank 0 of 3 passed" in output
    assert "rank 2 of 3 passed" in output


def test_a_pretrained_model_trains_as_in_one_process(tmp_path: Path) -> None:
    """Its first two layers, which saves a minute. The first run downloads 270 MB."""
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=2).save_pretrained(
        tmp_path
    )
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(tmp_path)
    output = torchrun(2, "training_ranks.py", str(tmp_path))
    assert "rank 0 passed" in output
    assert "rank 1 passed" in output


def test_a_process_group_is_needed() -> None:
    x = torch.zeros(1, 4, 1, 8)
    with pytest.raises(flashjit.InvalidArgument, match="init_process_group"):
        flashjit.distributed.attention(x, x, x)
