"""The library's communicator for a torch.distributed group, and the plans made on it."""

import collections
import ctypes
import datetime
import json
import weakref
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from flashjit._errors import Error, InvalidArgument, PlatformError
from flashjit._native import plans
from flashjit._native.explanation import input_array, read_by_mask, view_of
from flashjit._native.launch import current_stream
from flashjit._native.library import RUN_SIGNATURE, Input, Scalar, Shape, TensorView, check
from flashjit._native.library import library as _library
from flashjit._native.plans import Extents, Plan

_UNIQUE_ID_BYTES = 128
_FIRST_TAG = 0x464A0000  # away from the tags that programs use


Ranges = tuple[tuple[range, ...], ...]  # of tokens, for each rank


class Schedule(NamedTuple):
    name: str
    ulysses_degree: int = 1
    ranges: Ranges = ()  # only for "balanced"


class _TokenRange(ctypes.Structure):
    _fields_ = (("rank", c_int64), ("begin", c_int64), ("end", c_int64))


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
        ("cu_seqlens", TensorView),
        ("inputs", ctypes.POINTER(Input)),
        ("num_inputs", c_size_t),
        ("ranges", ctypes.POINTER(_TokenRange)),
        ("num_ranges", c_size_t),
        ("ulysses_degree", c_int64),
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
    "flashjit_choose_sharding": (c_char_p, c_void_p, c_int32, *(c_void_p,) * 4),
    "flashjit_make_unique_id": (c_void_p,),
    "flashjit_communicator_create": (c_void_p,) * 3,
    "flashjit_communicator_set_timeout": (c_void_p, c_double),
    "flashjit_communicator_all_gather": (c_void_p, c_void_p, c_size_t, c_void_p),
    "flashjit_communicator_refuse": (c_void_p, c_char_p, c_void_p),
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


def _encoded(schedule: str) -> bytes:
    if not isinstance(schedule, str) or not schedule.isprintable():
        raise InvalidArgument(f"schedule is {schedule!r}; expected a name such as 'auto'")
    return schedule.encode()


def ranges_of(schedule: str, length: int, ranks: int) -> Ranges:
    """Under a schedule that goes by the length alone."""
    name, bounds, everyone = _encoded(schedule), (c_int64 * 4)(), []
    for rank in range(ranks):
        check(library().flashjit_tokens_of(name, length, ranks, rank, bounds))
        everyone.append(tuple(filter(None, (range(*bounds[:2]), range(*bounds[2:])))))
    return tuple(everyone)


def _options(
    schedule: Schedule, cu_seqlens: Tensor | None, inputs: Mapping[str, Tensor]
) -> _Options:
    """The tensors are on the CPU."""
    ranges = [
        _TokenRange(rank, x.start, x.stop) for rank, own in enumerate(schedule.ranges) for x in own
    ]
    return _Options(
        ctypes.sizeof(_Options),
        _encoded(schedule.name),
        cu_seqlens=TensorView() if cu_seqlens is None else view_of(cu_seqlens),
        inputs=input_array(inputs),
        num_inputs=len(inputs),
        ranges=(_TokenRange * len(ranges))(*ranges),
        num_ranges=len(ranges),
        ulysses_degree=schedule.ulysses_degree,
    )


def choose_sharding(
    entry: Mapping[str, Any],
    shape: Extents,
    ranks: int,
    schedule: Schedule,
    cu_seqlens: Tensor | None,
    inputs: Mapping[str, Tensor],
) -> tuple[str, Ranges]:
    """The name of the schedule, and its tokens."""
    options = _options(schedule, cu_seqlens, {x: inputs[x] for x in read_by_mask(entry)[0]})
    options.reorder_tokens = True
    name, first, count = c_char_p(), ctypes.POINTER(_TokenRange)(), c_size_t()
    request = json.dumps(entry).encode(), ctypes.byref(Shape(*shape)), ranks
    check(
        library().flashjit_choose_sharding(
            *request, *map(ctypes.byref, (options, name, first, count))
        )
    )
    everyone: list[list[range]] = [[] for _ in range(ranks)]
    for each in first[: count.value]:
        everyone[each.rank].append(range(each.begin, each.end))
    return (name.value or b"").decode(), tuple(map(tuple, everyone))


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
        self._gpu, self._timeout = device.index, timeout
        # What calls keep goes with the communicator, and by sharding with that too.
        self.plans: dict[Any, Plan] = {}
        self.batch_plans: weakref.WeakKeyDictionary[Any, dict[Any, Plan]] = (
            weakref.WeakKeyDictionary()
        )
        self.calls: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()
        self.lengths: dict[tuple[int, int], tuple[int, int]] = {}  # the whole's, by this rank's
        self.captured: set[Any] = set()  # a CUDA graph may replay these at any time

    def set_timeout(self, seconds: float) -> None:
        if seconds != self._timeout:
            check(library().flashjit_communicator_set_timeout(self._handle, seconds))
            self._timeout = seconds

    def make_plan(
        self,
        entry: str,
        shape: Extents,
        schedule: Schedule,
        overlap: bool,
        cu_seqlens: Tensor | None,
        inputs: Mapping[str, Tensor],
    ) -> Plan:
        """`shape` is the whole problem's."""
        options = _options(schedule, cu_seqlens, inputs)
        options.no_overlap = not overlap
        function = library().flashjit_distributed_plan_from_json
        plan = plans.from_json(function, self._handle, entry, shape, ctypes.byref(options))
        return plan._replace(functions=_Passes(plan.handle, self._callback))

    def refuse(self, error: Exception) -> None:
        """In place of a call. `error` is the one to raise, whatever becomes of this."""
        reason = str(error).encode(errors="replace")
        library().flashjit_communicator_refuse(self._handle, reason, current_stream(self._gpu))

    def all_gather(self, *values: int) -> list[list[int]]:
        """For each of the values, every rank's."""
        count = len(values)
        own, everyone = (c_int64 * count)(*values), (c_int64 * (count * self._ranks))()
        check(library().flashjit_communicator_all_gather(self._handle, own, count, everyone))
        return [everyone[place::count] for place in range(count)]
