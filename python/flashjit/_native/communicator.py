"""The library's communicator for a torch.distributed group, and the plans made on it."""

import collections
import ctypes
import datetime
import weakref
from collections.abc import Sequence
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from functools import cache, lru_cache, partial
from typing import Any

import torch
import torch.distributed as dist

from flashjit._errors import Error, PlatformError
from flashjit._native import plans
from flashjit._native.library import RUN_SIGNATURE, Scalar, check
from flashjit._native.library import library as _library
from flashjit._native.plans import Extents, Plan

_UNIQUE_ID_BYTES = 128
_MOST_PLANS = 64
_FIRST_TAG = 0x464A0000  # away from the tags that programs use


class _Message(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("peer", c_int32), ("is_send", c_int32))


_Exchange = ctypes.CFUNCTYPE(
    c_int32, c_void_p, ctypes.POINTER(_Message), c_size_t, c_double, c_void_p, c_size_t
)


class _CommunicatorOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("unique_id", c_char_p),
        ("nccl_communicator", c_void_p),
        ("exchange", _Exchange),
        ("context", c_void_p),
        ("rank", c_int32),
        ("ranks", c_int32),
        ("timeout_seconds", c_double),
        ("multiprocessors", c_int64),
    )


class _Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("schedule", c_char_p),
        ("reorder_tokens", c_int32),
        ("no_overlap", c_int32),
        ("scalars", ctypes.POINTER(Scalar)),
        ("num_scalars", c_size_t),
    )


class _PlanInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("schedule", c_char_p),
        ("forward_workspace_bytes", c_size_t),
        ("backward_workspace_bytes", c_size_t),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "flashjit_tokens_of": (c_char_p, c_int64, c_int32, c_int32, c_void_p),
    "flashjit_make_unique_id": (c_void_p,),
    "flashjit_communicator_create": (c_void_p,) * 3,
    "flashjit_communicator_set_timeout": (c_void_p, c_double),
    "flashjit_communicator_all_gather": (c_void_p, c_void_p, c_size_t, c_void_p),
    "flashjit_communicator_destroy": (c_void_p,),
    "flashjit_distributed_plan_from_json": (c_void_p, c_char_p, *(c_void_p,) * 4),
    "flashjit_distributed_plan_get_info": (c_void_p,) * 2,
    "flashjit_distributed_plan_destroy": (c_void_p,),
    "flashjit_distributed_forward": RUN_SIGNATURE,
    "flashjit_distributed_backward": RUN_SIGNATURE,
}


@cache
def library() -> ctypes.CDLL:
    """The library, with the signatures of flashjit/distributed.h."""
    loaded = _library()
    for name, argument_types in _SIGNATURES.items():
        getattr(loaded, name).argtypes = argument_types
    return loaded


def _exchange_over(group: dist.ProcessGroup) -> Any:
    """Passes the messages of CPU tensors through the group itself."""

    def exchange(messages: Sequence[_Message], seconds: float) -> None:
        sequence: collections.Counter[tuple[int, int]] = collections.Counter()
        works = []
        for message in messages:
            memory = (ctypes.c_ubyte * message.bytes).from_address(message.data)
            post = group.send if message.is_send else group.recv
            channel = (message.peer, message.is_send)
            tensor = torch.frombuffer(memory, dtype=torch.uint8)
            works.append(post([tensor], message.peer, _FIRST_TAG + sequence[channel]))
            sequence[channel] += 1
        for work in works:
            work.wait(datetime.timedelta(seconds=max(seconds, 0.001)))

    def callback(_: Any, messages: Any, count: int, seconds: float, error: int, room: int) -> int:
        try:
            exchange(messages[:count], seconds)
        except BaseException as failure:  # ctypes would drop it, and report success
            reason = f"{type(failure).__name__}: {failure}".encode(errors="replace")[: room - 1]
            ctypes.memmove(error, reason + b"\0", len(reason) + 1)
            return 1
        return 0

    return _Exchange(callback)


def _shared_id(group: dist.ProcessGroup, device: torch.device) -> bytes:
    """Rank 0's NCCL id, or its reason for having none."""
    shared: list[bytes | str] = [b""]
    if group.rank() == 0:
        unique_id = ctypes.create_string_buffer(_UNIQUE_ID_BYTES)
        try:
            check(library().flashjit_make_unique_id(unique_id))
            shared[0] = unique_id.raw
        except Error as error:
            shared[0] = str(error)
    with torch.cuda.device(device):
        dist.broadcast_object_list(shared, dist.get_global_rank(group, 0), group)
    if isinstance(shared[0], str):
        raise PlatformError(shared[0])
    return shared[0]


class _Passes:
    """Stands in for the library's functions on a distributed plan, and owns that plan."""

    def __init__(self, handle: int, callback: Any) -> None:
        c = library()
        weakref.finalize(self, c.flashjit_distributed_plan_destroy, handle)
        self._callback = callback  # the plan may outlive its Communicator object
        self._info = _PlanInfo(ctypes.sizeof(_PlanInfo))
        check(c.flashjit_distributed_plan_get_info(handle, ctypes.byref(self._info)))
        self.flashjit_forward = c.flashjit_distributed_forward
        self.flashjit_backward = c.flashjit_distributed_backward

    def flashjit_forward_workspace_bytes(self, _plan: int, _arguments: int, size: int) -> int:
        c_size_t.from_address(size).value = self._info.forward_workspace_bytes
        return 0

    def flashjit_backward_workspace_bytes(self, _plan: int, _arguments: int, size: int) -> int:
        c_size_t.from_address(size).value = self._info.backward_workspace_bytes
        return 0


def _make_plan(
    communicator: int, callback: Any, entry: str, shape: Extents, schedule: str, overlap: bool
) -> Plan:
    """`shape` is the whole problem's."""
    options = _Options(ctypes.sizeof(_Options), schedule.encode(), no_overlap=not overlap)
    function = library().flashjit_distributed_plan_from_json
    plan = plans.from_json(function, communicator, entry, shape, ctypes.byref(options))
    return plan._replace(functions=_Passes(plan.handle, callback))


class Communicator:
    """Making one is collective, and so is every method but `set_timeout`."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float) -> None:
        self._ranks = group.size()
        options = _CommunicatorOptions(
            ctypes.sizeof(_CommunicatorOptions),
            rank=group.rank(),
            ranks=self._ranks,
            timeout_seconds=timeout,
        )
        engine = plans.engine(device)
        self._callback = None
        if device.type == "cpu":
            options.exchange = self._callback = _exchange_over(group)
        else:
            options.unique_id = _shared_id(group, device)
        c = library()
        self._handle = plans.create(c.flashjit_communicator_create, engine, ctypes.byref(options))
        weakref.finalize(self, c.flashjit_communicator_destroy, self._handle)
        # Not a method, whose cycle would put off destroying the communicator.
        self.plan_for = lru_cache(_MOST_PLANS)(partial(_make_plan, self._handle, self._callback))

    def set_timeout(self, seconds: float) -> None:
        check(library().flashjit_communicator_set_timeout(self._handle, seconds))

    def all_gather(self, *values: int) -> list[list[int]]:
        """For each of the values, every rank's."""
        count = len(values)
        own, everyone = (c_int64 * count)(*values), (c_int64 * (count * self._ranks))()
        check(library().flashjit_communicator_all_gather(self._handle, own, count, everyone))
        return [everyone[place::count] for place in range(count)]
