"""Runs tests on each device, with poison in all the memory that flashjit allocates."""

import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

# Otherwise PyTorch's idle threads spin on the cores that flashjit's threads need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from flashjit._native import memory

os.environ.setdefault("FLASHJIT_CACHE_DIR", str(Path(__file__).parents[2] / "build/test-cache"))
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(min(2, torch.get_num_threads()))


def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request: pytest.FixtureRequest) -> str:
    return str(request.param)


def _poisoned(allocate: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def poisoned(*args: Any, **kwargs: Any) -> torch.Tensor:
        tensor = allocate(*args, **kwargs)
        if tensor.is_floating_point() or tensor.dtype == torch.uint8:
            tensor.detach().fill_(math.nan if tensor.is_floating_point() else 0xFF)
        return tensor

    return poisoned


@pytest.fixture(autouse=True)
def _isolate(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    """Outputs start as NaN and workspaces as 0xFF, so that what is left unwritten shows."""
    monkeypatch.setattr(memory, "allocate", _poisoned(memory.allocate))
    torch.manual_seed(0)
    yield
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()  # other processes may be testing on the same GPU
