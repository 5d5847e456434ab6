"""Faults in values that only the device can read: the library's, and those that Python finds."""

import ctypes

import torch
from torch import Tensor

from flashjit._errors import InvalidArgument
from flashjit._native.library import check, library
from flashjit._native.plans import open_engines


class _Flag:
    """Stays set on the device, which copies it to pinned memory for a later call to see."""

    def __init__(self, device: torch.device) -> None:
        with torch.inference_mode(False):
            self._on_device = torch.zeros((), dtype=torch.bool, device=device)
            self._on_host = torch.zeros((), dtype=torch.bool, device="cpu", pin_memory=True)
        self.copy = ctypes.c_bool.from_address(self._on_host.data_ptr())

    def set_if(self, faulty: Tensor) -> None:
        self._on_host.copy_(self._on_device.logical_or_(faulty), non_blocking=True)

    def clear(self) -> None:
        self._on_device.zero_()
        self.copy.value = False


flags: dict[tuple[torch.device, str], _Flag] = {}


def report() -> None:
    for (_, message), flag in list(flags.items()):
        if flag.copy.value:
            flag.clear()
            raise InvalidArgument(f"an earlier call on this GPU gave wrong results: {message}")


@torch.library.custom_op("flashjit::_unless", mutates_args=())
def unless(faulty: Tensor, message: str, x: Tensor) -> Tensor:
    """A copy of `x`, so that no compiler drops the check. It does not wait for a GPU."""
    if not faulty.is_cuda:
        if faulty.any():
            raise InvalidArgument(message)
        return x.clone()
    report()
    key = faulty.device, message
    (flags.get(key) or flags.setdefault(key, _Flag(faulty.device))).set_if(faulty.any())
    return x.clone()


unless.register_fake(lambda faulty, message, x: torch.empty_like(x))
unless.register_vmap(lambda _, axes, *arguments: (unless(*arguments), axes[2]))


def check_faults() -> None:
    """Raises `InvalidArgument` if a GPU has found a wrong length or index in an earlier call.

    It does not wait, so synchronise first. The next call on that GPU would raise it too.
    """
    for handle in open_engines():
        check(library().flashjit_engine_check_faults(handle))
    report()
