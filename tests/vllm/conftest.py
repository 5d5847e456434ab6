"""Runs vLLM's classes on the CPU, for which its wheel has no operators, and so no engine."""

import os
from collections.abc import Iterator
from typing import Any

os.environ |= {"VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1"}
os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_HOST_IP": "127.0.0.1",
    "OMP_WAIT_POLICY": "PASSIVE",
}

import pytest
import torch
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability


def _choose_as_for_cuda(backend: Any, attn_selector_config: Any, num_heads: Any = None) -> str:
    """The CPU's platform would ignore the choice."""
    reasons = backend.get_class().validate_configuration(
        device_capability=DeviceCapability(9, 0), **attn_selector_config._asdict()
    )
    if reasons:
        raise ValueError(reasons)
    return backend.get_path()


@pytest.fixture(autouse=True)
def _isolate(monkeypatch: pytest.MonkeyPatch) -> Iterator[None]:
    monkeypatch.setattr(current_platform, "get_attn_backend_cls", _choose_as_for_cuda)
    # This prepares for the CPU's own worker, which is not started.
    monkeypatch.setattr(current_platform, "check_and_update_config", lambda config: None)
    torch.manual_seed(0)
    with torch.inference_mode():
        yield
