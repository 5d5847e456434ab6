"""Others' packages, unchanged, on flashjit. scripts/test-versions installs them.

Each runs in a process of its own, since they look for FlashAttention when they are imported.
"""

import enum
import importlib.util
import os
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import Any
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import flashjit
import flashjit.vllm


def diffusers_models() -> Any:
    """An image model and a video model, with their arguments."""
    import diffusers

    sizes = {"num_layers": 1, "attention_head_dim": 16, "num_attention_heads": 2, "in_channels": 4}
    image = diffusers.FluxTransformer2DModel(
        **sizes,
        num_single_layers=1,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 4, 8),
    )
    shared = {"encoder_hidden_states": torch.randn(2, 7, 32), "timestep": torch.ones(2)}
    positions = {"img_ids": torch.rand(20, 3), "txt_ids": torch.rand(7, 3)}
    of_image = {"hidden_states": torch.randn(2, 20, 4), "pooled_projections": torch.randn(2, 32)}
    yield image, shared | positions | of_image
    video = diffusers.WanTransformer3DModel(
        **sizes, out_channels=4, text_dim=32, freq_dim=32, ffn_dim=32, rope_max_seq_len=32
    )
    yield video, shared | {"hidden_states": torch.randn(2, 4, 2, 8, 8)}


def check_diffusers() -> None:
    from flashjit._native.launch import Launcher

    launches, run = [], Launcher.run
    Launcher.run = lambda *given: launches.append(run(*given))  # type: ignore[method-assign]
    for model, arguments in diffusers_models():

        def step(model: Any = model, arguments: Any = arguments) -> Any:
            out = model(**arguments).sample
            return out, torch.autograd.grad(
                out.square().mean(), [*model.parameters()], allow_unused=True
            )

        expected = step()
        with flashjit.replace_sdpa():
            torch.testing.assert_close(step(), expected)
        assert len(launches) == 4
        for backend in ("flash", "flash_varlen", "_flash_varlen_3"):
            model.set_attention_backend(backend)
            launches.clear()
            with torch.no_grad():
                torch.testing.assert_close(model(**arguments).sample, expected[0])
            assert len(launches) == 2
        model.set_attention_backend("native")
        launches.clear()


def ring_rank(rank: int, store: str) -> None:
    sys.modules["ring_flash_attn.adapters"] = mock.Mock()  # they import only with transformers 4
    import ring_flash_attn

    dist.init_process_group("gloo", store=dist.FileStore(store, 2), rank=rank, world_size=2)
    whole = torch.randn(1, 64, 3, 2, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    exact = whole.float().requires_grad_()
    expected = flashjit.flash_attn.flash_attn_qkvpacked_func(exact, causal=True)
    expected.square().sum().backward()
    quarters, edges = torch.arange(64).view(4, 16), torch.tensor([0, 32], dtype=torch.int32)
    orders = {"ring": [2 * rank, 2 * rank + 1], "zigzag_ring": [rank, 3 - rank]}
    for name, order in orders.items():
        for form in ("", "varlen_"):
            rows = quarters[order].flatten()
            own = whole[:, rows].requires_grad_()
            function = getattr(ring_flash_attn, f"{name}_flash_attn_{form}qkvpacked_func")
            out = function(*((own[0], edges, 32) if form else (own,)), causal=True)
            out.float().square().sum().backward()
            for actual, right in ((out, expected), (own.grad, exact.grad)):
                assert (actual - right[:, rows]).norm() < 2**-6 * right[:, rows].norm()


def check_ring_flash_attn() -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            ring_rank, (f"{folder}/store",), 2, start_method="fork"
        )


@pytest.mark.parametrize("package", ["diffusers", "ring_flash_attn"])
def test_package(package: str) -> None:
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"needs {package}")
    folder = str(Path(flashjit.__file__).parents[1])
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": folder}
    command = [sys.executable, __file__, package]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-6000:]


if __name__ == "__main__":
    torch.manual_seed(0)
    flashjit.replace_flash_attn()
    globals()[f"check_{sys.argv[1]}"]()


def test_the_plug_in_leaves_an_older_vllm_alone(monkeypatch: pytest.MonkeyPatch) -> None:
    registry = types.SimpleNamespace(AttentionBackendEnum=enum.Enum("Backends", ["FLASH_ATTN"]))
    for module in (registry, None):
        monkeypatch.setitem(sys.modules, "vllm.v1.attention.backends.registry", module)
        assert flashjit.vllm.register() is None
