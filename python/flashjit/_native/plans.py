"""The engine of each device, and plans made from the entries of a manifest."""

import ctypes
import json
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from flashjit._errors import InvalidArgument
from flashjit._native.library import DEVICE_KINDS, EngineInfo, EngineOptions, Shape, check, library

Extents = tuple[int, ...]  # batch, heads, kv_heads, seq_q, seq_k


class Plan(NamedTuple):
    handle: int
    # The names that a call binds in `inputs`, `scalars` and `dinputs`, each as C takes it too.
    # They can be fewer than the entry declares: simplifying an expression may drop a use.
    slots: dict[str, dict[str, bytes]]
    owner: Any = None  # the library's plan lives as long as this
    functions: Any = None  # takes the library's place for a distributed plan


class CacheStatistics(NamedTuple):
    """Where this process's kernels for one device have come from so far."""

    compiled: int
    from_disk: int
    from_memory: int


class _Owner:
    def __init__(self, handle: int) -> None:
        # Not at exit, when other threads may still be running the plan.
        weakref.finalize(self, library().flashjit_plan_destroy, handle).atexit = False


# Never emptied: an engine keeps the kernels, which a CUDA graph may replay at any later time.
_engines: dict[torch.device, int] = {}


def create(function: Any, *arguments: Any) -> int:
    handle = ctypes.c_void_p()
    check(function(*arguments, ctypes.byref(handle)))
    assert handle.value is not None
    return handle.value


def engine(device: torch.device) -> int:
    """The handle of a device's engine."""
    if device.type not in DEVICE_KINDS:
        raise InvalidArgument(f"the device is {device}; flashjit runs on cuda and cpu")
    # No lock, which the child of a fork might find held.
    if device not in _engines:
        options = EngineOptions(
            struct_size=ctypes.sizeof(EngineOptions),
            device=DEVICE_KINDS[device.type],
            device_index=device.index or 0,
            cpu_threads=torch.get_num_threads() if device.type == "cpu" else 0,
        )
        made = create(library().flashjit_engine_create, ctypes.byref(options))
        if _engines.setdefault(device, made) != made:
            library().flashjit_engine_destroy(made)
    return _engines[device]


def cache_statistics(device: torch.device | str) -> CacheStatistics:
    """How many kernels this process has compiled for `device`, and how many it has found."""
    info = EngineInfo(struct_size=ctypes.sizeof(EngineInfo))
    exact_device = torch.empty(0, device=device).device
    check(library().flashjit_engine_get_info(engine(exact_device), ctypes.byref(info)))
    return CacheStatistics(info.compiled, info.from_disk, info.from_memory)


def open_engines() -> list[int]:
    return list(_engines.values())


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` would go into a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def shape_class(extents: Sequence[int]) -> Extents:
    """The largest shape that gets the same kernels."""
    shape = Shape(*extents)
    check(library().flashjit_shape_class(ctypes.byref(shape)))
    return shape.batch, shape.heads, shape.kv_heads, shape.seq_q, shape.seq_k


def from_json(function: Any, planner: int, entry: str, shape: Extents, *options: Any) -> Plan:
    """Calls `flashjit_plan_from_json` or its distributed twin. Nothing owns the result yet."""
    text = ctypes.c_char_p()
    request = entry.encode(), ctypes.byref(Shape(*shape)), *options
    handle = create(function, planner, *request, ctypes.byref(text))
    slots = json.loads(text.value or b"")
    return Plan(handle, {key: {x: x.encode() for x in names} for key, names in slots.items()})


def make_plan(device: torch.device, entry: str, shape: Extents) -> Plan:
    plan = from_json(library().flashjit_plan_from_json, engine(device), entry, shape)
    return plan._replace(owner=_Owner(plan.handle))
