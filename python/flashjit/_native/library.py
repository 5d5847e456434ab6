"""Finds libflashjit.so and mirrors flashjit/flashjit.h."""

import ctypes
import functools
import os
import struct
from ctypes import c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

import torch

from flashjit._errors import InternalError, InvalidArgument, PlatformError

MAX_RANK = 6
MAX_LENGTH = 1 << 28  # of a sequence
MAX_HEADS = 1 << 16
MAX_MERGE_PARTS = 16
DEVICE_KINDS = {"cuda": 1, "cpu": 2}
LAYOUT_CODES = {"bshd": 0, "bhsd": 1, "thd": 2}

# By their names in a variant's JSON, in the order of the header's constants.
DTYPE_NAMES = {
    torch.bool: "bool",
    torch.int8: "int8",
    torch.uint8: "uint8",
    torch.int16: "int16",
    torch.int32: "int32",
    torch.int64: "int64",
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float64: "fp64",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
}
FP8_TYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPE_NAMES, start=1)}
_EXCEPTIONS: dict[int, type[Exception]] = {1: InvalidArgument, 2: PlatformError, 4: MemoryError}


def _members(ctype: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, ctype) for name in names.split()]


class TensorView(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_members(c_int32, "dtype rank"),
        *_members(c_int64 * MAX_RANK, "shape strides"),
    )


# For each rank: writes a TensorView, given a buffer, an offset and its members, spelled out.
WRITE_VIEW = [
    struct.Struct(f"Qii{n}q{8 * (MAX_RANK - n)}x{n}q").pack_into for n in range(MAX_RANK + 1)
]


class EngineOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *_members(c_int32, "device device_index"),
        ("cache_dir", c_char_p),
        ("cpu_threads", c_int64),
    )


class EngineInfo(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("device", c_int64),
        ("device_name", c_char_p),
        *_members(c_int64, "compiled from_disk from_memory"),
    )


class Shape(ctypes.Structure):
    _fields_ = _members(c_int64, "batch heads kv_heads seq_q seq_k")


class Input(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("tensor", TensorView))


class Scalar(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("value", c_double))


class Placement(ctypes.Structure):
    _fields_ = _members(c_int64, "q_start q_total kv_start kv_total batch_offset head_offset")


class PreparedMask(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("bytes", c_size_t), ("key", c_uint64))


_NUMBER_MEMBERS = (
    ("inputs", ctypes.POINTER(Input)),
    ("num_inputs", c_size_t),
    ("scalars", ctypes.POINTER(Scalar)),
    ("num_scalars", c_size_t),
    ("scale", c_double),
)
_SHARED_MEMBERS = (
    ("struct_size", c_size_t),
    *_members(TensorView, "q k v out lse cu_seqlens_q cu_seqlens_k sinks dropout_seed"),
    *_NUMBER_MEMBERS,
    ("has_scale", c_int32),
)
_SPARSITY_MEMBERS = (
    *_members(TensorView, "indices counts full_indices full_counts"),
    ("prepared_mask", PreparedMask),
)


class ForwardArguments(ctypes.Structure):
    _fields_ = (
        *_SHARED_MEMBERS,
        ("partial", c_int32),
        ("placement", Placement),
        *_members(TensorView, "previous_out previous_lse q_descale k_descale v_descale"),
        *_members(TensorView, "lse_residual previous_lse_residual"),
        *_SPARSITY_MEMBERS,
        ("max_score", TensorView),
    )


class BackwardArguments(ctypes.Structure):
    _fields_ = (
        *_SHARED_MEMBERS,
        ("accumulate", c_int32),
        ("placement", Placement),
        *_members(TensorView, "dout dlse dq dk dv dsinks"),
        ("dinputs", ctypes.POINTER(Input)),
        ("num_dinputs", c_size_t),
        ("lse_residual", TensorView),
        *_SPARSITY_MEMBERS,
    )


class DecodeArguments(ctypes.Structure):
    """With the header's nested structs spelled out."""

    _fields_ = (
        ("struct_size", c_size_t),
        *_members(TensorView, "q out lse k v lengths slots left_padding page_table k_new v_new"),
        *_members(TensorView, "cu_seqlens_q cu_seqlens_new sinks q_descale k_descale v_descale"),
        *_members(TensorView, "cos sin"),
        *_members(c_int32, "halves fixed_queries"),
        *_NUMBER_MEMBERS,
        ("has_scale", c_int64),
        *_members(TensorView, "lse_residual max_score indices counts full_indices full_counts"),
    )


class AppendArguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        *_members(TensorView, "k_new v_new k_cache v_cache slot_mapping k_descale v_descale"),
        *_members(c_int32, "layout allow_repeats"),
    )


class Partial(ctypes.Structure):
    _fields_ = _members(TensorView, "out lse lse_residual")


class MergeArguments(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("parts", ctypes.POINTER(Partial)),
        ("num_parts", c_size_t),
        *_members(TensorView, "out lse lse_residual"),
        ("layout", c_int64),
    )


STRUCTS: dict[str, Any] = {
    "forward": ForwardArguments,
    "backward": BackwardArguments,
    "decode": DecodeArguments,
}
RUN_SIGNATURE = (c_void_p, c_void_p, c_void_p, c_size_t, c_void_p)
# The functions that return a status.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "flashjit_engine_create": (c_void_p,) * 2,
    "flashjit_engine_get_info": (c_void_p,) * 2,
    "flashjit_engine_check_faults": (c_void_p,),
    "flashjit_variant_from_json": (c_char_p, c_void_p),
    "flashjit_variant_to_json": (c_void_p,) * 2,
    "flashjit_shape_class": (c_void_p,),
    "flashjit_plan_from_json": (c_void_p, c_char_p, c_void_p, c_void_p, c_void_p),
    "flashjit_forward_workspace_bytes": (c_void_p,) * 3,
    "flashjit_backward_workspace_bytes": (c_void_p,) * 3,
    "flashjit_forward": RUN_SIGNATURE,
    "flashjit_backward": RUN_SIGNATURE,
    "flashjit_decode_workspace_bytes": (c_void_p,) * 3,
    "flashjit_decode": RUN_SIGNATURE,
    "flashjit_mask_bytes": (c_void_p,) * 3,
    "flashjit_prepare_mask": (c_void_p,) * 4,
    "flashjit_explain": (c_char_p, c_void_p, c_char_p, c_void_p, c_void_p),
    "flashjit_check_cache": (c_void_p,) * 3,
    "flashjit_append": (c_void_p,) * 3,
    "flashjit_merge": (c_void_p,) * 3,
}


def _library_path() -> Path:
    if named := os.environ.get("FLASHJIT_LIBRARY"):
        return Path(named).absolute()
    package = Path(__file__).resolve().parents[1]
    places = [
        folder / "libflashjit.so" for folder in (package, package.parent.parent / "build/lib")
    ]
    for place in places:
        if place.is_file():
            return place
    raise PlatformError(
        f"there is neither {places[0]} nor {places[1]}; build the library, "
        "or set FLASHJIT_LIBRARY to the path of libflashjit.so"
    )


def program_path() -> Path:
    """The command line that belongs to the library: in a wheel, or in a tree with `lib`."""
    folder = _library_path().parent
    for place in (folder / "bin/flashjit", folder.parent / "bin/flashjit"):
        if place.is_file():
            return place
    raise PlatformError(f"there is no bin/flashjit in or beside {folder}; build it too")


@functools.cache
def library() -> ctypes.CDLL:
    """Loads the library on first use. Its calls release the interpreter's lock."""
    path = _library_path()
    try:
        loaded = ctypes.CDLL(str(path))
        for name, argument_types in _SIGNATURES.items():
            getattr(loaded, name).argtypes = argument_types
        for kind in ("engine", "variant", "plan"):
            destroy = getattr(loaded, f"flashjit_{kind}_destroy")
            destroy.argtypes, destroy.restype = (c_void_p,), None
        loaded.flashjit_last_error.restype = c_char_p
        loaded.flashjit_set_log(1, None, None)  # warnings, to the standard error
    except (OSError, AttributeError) as error:
        raise PlatformError(
            f"cannot use {path} ({error}); FLASHJIT_LIBRARY, if set, must name libflashjit.so"
        ) from error
    return loaded


def version() -> str:
    function = library().flashjit_version
    function.restype = c_char_p
    return str(function().decode())


def check(status: int) -> None:
    if status:
        message = library().flashjit_last_error().decode(errors="replace")
        raise _EXCEPTIONS.get(status, InternalError)(message)
