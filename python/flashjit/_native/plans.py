"""The engine of each device, and the plans made so far."""

import ctypes
import json
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from flashjit._calls import prepared as _prepared
from flashjit._errors import InvalidArgument, PlatformError
from flashjit._native import library as _library
from flashjit._native.library import check, library


class Variant(NamedTuple):
    """All that decides the kernels' source. It holds no value that may change between calls."""

    dtype: str
    key_dtype: str
    value_dtype: str
    values_in_keys: bool
    head_dim: int
    value_head_dim: int
    layout: str
    mask: str
    score: str
    softmax: str
    sinks: bool
    inputs: tuple[tuple[str, str, int], ...]  # name, dtype, rank
    scalars: tuple[tuple[str, str], ...]  # name, "int" or "float"
    dropout: float = 0.0

    def to_json(self) -> str:
        members = self._asdict()
        members["inputs"] = {name: {"dtype": t, "rank": rank} for name, t, rank in self.inputs}
        members["scalars"] = {name: {"type": kind} for name, kind in self.scalars}
        return json.dumps(members)


class Decoding(NamedTuple):
    num_splits: int
    batch_invariant: bool


class Request(NamedTuple):
    """All that decides a plan."""

    variant: Variant
    device: torch.device
    shape: tuple[int, int, int, int, int]  # batch, heads, kv_heads, seq_q, seq_k
    backward: bool
    backward_form: str
    deterministic: bool
    input_gradients: tuple[int, ...]  # places in variant.inputs
    config: tuple[tuple[str, int], ...]
    decoding: Decoding | None = None  # takes the place of the forward pass
    kernels: str = "automatic"
    allow_tf32: bool = False


class Plan(NamedTuple):
    """A loaded plan, with the (place, name) of each binding that it takes.

    Those can be fewer than the request declares: simplifying an expression may drop a use.
    """

    handle: int
    inputs: tuple[tuple[int, bytes], ...]
    scalars: tuple[tuple[int, bytes], ...]
    input_gradients: tuple[tuple[int, bytes], ...]
    functions: Any = None  # takes the library's place for a distributed plan
    owner: Any = None  # the library's plan lives as long as this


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
# Making a plan again compiles nothing. Each dropout rate needs its own, and a rate that follows a
# schedule never comes back, so fewer of those are kept: enough for one in each layer of a model.
_plans: dict[Request, Plan] = {}
_MOST_PLANS = 2048
_MOST_DROPOUT_RATES = 128


def create(function: Any, *arguments: Any) -> int:
    handle = ctypes.c_void_p()
    check(function(*arguments, ctypes.byref(handle)))
    assert handle.value is not None
    return handle.value


def engine(device: torch.device) -> int:
    """The handle of a device's engine."""
    if device.type not in _library.DEVICE_KINDS:
        raise InvalidArgument(f"the device is {device}; flashjit runs on cuda and cpu")
    # No lock, which the child of a fork might find held.
    if device not in _engines:
        options = _library.EngineOptions(
            struct_size=ctypes.sizeof(_library.EngineOptions),
            device=_library.DEVICE_KINDS[device.type],
            device_index=device.index or 0,
            cpu_threads=torch.get_num_threads() if device.type == "cpu" else 0,
        )
        made = create(library().flashjit_engine_create, ctypes.byref(options))
        if _engines.setdefault(device, made) != made:
            library().flashjit_engine_destroy(made)
    return _engines[device]


def cache_statistics(device: torch.device | str) -> CacheStatistics:
    """How many kernels this process has compiled for `device`, and how many it has found."""
    info = _library.EngineInfo(struct_size=ctypes.sizeof(_library.EngineInfo))
    exact_device = torch.empty(0, device=device).device
    check(library().flashjit_engine_get_info(engine(exact_device), ctypes.byref(info)))
    return CacheStatistics(info.compiled, info.from_disk, info.from_memory)


def open_engines() -> list[int]:
    return list(_engines.values())


@contextmanager
def parsed(variant: Variant) -> Iterator[int]:
    """The library's handle on a variant."""
    handle = create(library().flashjit_variant_from_json, variant.to_json().encode())
    try:
        yield handle
    finally:
        library().flashjit_variant_destroy(handle)


def bindings_of(request: Request, variant_handle: int) -> Plan:
    """Which of the request's bindings the parsed variant uses, as a plan without a handle."""
    text = ctypes.c_char_p()
    check(library().flashjit_variant_to_json(variant_handle, ctypes.byref(text)))
    used = json.loads(text.value or b"{}")

    def select(declared: Iterable[tuple[Any, ...]], key: str) -> tuple[tuple[int, bytes], ...]:
        names = enumerate(entry[0] for entry in declared)
        return tuple((place, name.encode()) for place, name in names if name in used.get(key, ()))

    inputs = select(request.variant.inputs, "inputs")
    gradients = tuple(entry for entry in inputs if entry[0] in request.input_gradients)
    return Plan(0, inputs, select(request.variant.scalars, "scalars"), gradients)


def plan_options(request: Request, bindings: Plan) -> _library.PlanOptions:
    def settings(entries: list[Any]) -> tuple[Any, int]:
        return (_library.Setting * len(entries))(*entries), len(entries)

    options = _library.PlanOptions(ctypes.sizeof(_library.PlanOptions), *request.shape)
    options.passes = _library.PASS_FORWARD | (_library.PASS_BACKWARD if request.backward else 0)
    if request.decoding is not None:
        options.passes = _library.PASS_DECODE
        options.num_splits, options.batch_invariant = request.decoding
    options.backward_form = _library.BACKWARD_FORMS[request.backward_form]
    options.kernels = _library.KERNELS[request.kernels]
    options.allow_tf32 = request.allow_tf32
    options.deterministic = request.deterministic
    # No greatest size is given, since every call asks for its own workspace size.
    options.input_gradients, options.num_input_gradients = settings(
        [(name, 0) for _, name in bindings.input_gradients]
    )
    options.config, options.num_config = settings(
        [(name.encode(), value) for name, value in request.config]
    )
    return options


def _make_plan(request: Request) -> Plan:
    with parsed(request.variant) as variant:
        bindings = bindings_of(request, variant)
        options = ctypes.byref(plan_options(request, bindings))
        handle = create(library().flashjit_plan_create, engine(request.device), variant, options)
    return bindings._replace(handle=handle, owner=_Owner(handle))


def is_capturing(device: torch.device) -> bool:
    """Whether work for `device` would go into a CUDA graph."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def _make_room() -> None:
    rates = {request.variant.dropout for request in list(_plans)}
    if len(_plans) >= _MOST_PLANS or len(rates) > _MOST_DROPOUT_RATES:
        _plans.clear()
        _prepared.forget()  # the calls hold their plans


def plan_for(request: Request) -> Plan:
    """Compiles on a miss. No lock is held meanwhile, so threads compile side by side."""
    plan = _plans.get(request)
    if plan is None:
        capturing = is_capturing(request.device)
        try:
            made = _make_plan(request)
        except PlatformError as error:
            if not capturing:
                raise
            warm_up = "precompile" if request.decoding is None else "precompile_decode"
            raise PlatformError(
                f"{error}; this was a kernel's first use, inside the capture of a CUDA graph: "
                f"call flashjit.{warm_up} with the same arguments before the capture"
            ) from error
        _make_room()
        plan = _plans.setdefault(request, made)
    return plan
