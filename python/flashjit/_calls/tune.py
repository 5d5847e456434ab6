"""Tuning for a call. The command line does the search, since it also has the float64 reference."""

import ctypes
import json
import math
import os
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from flashjit._calls import attention_checks, decode_checks, prepared
from flashjit._calls.attention import attention
from flashjit._calls.decode import decode
from flashjit._calls.options import finite_number
from flashjit._calls.passes import ATTENTION, DECODE
from flashjit._calls.prepared import Call, Function
from flashjit._errors import InternalError, InvalidArgument, PlatformError
from flashjit._native.library import DTYPE_NAMES, program_path
from flashjit._pytorch import routes

_CHOSEN = ("config", "backward_form", "num_splits", "batch_invariant")
_SWITCHES = ("deterministic", "allow_tf32")
_NAMES_IN_FILE = {"lengths": "cache_lengths", "slots": "cache_slots"}
_TYPES_IN_FILE = dict(
    zip(DTYPE_NAMES, "BOOL I8 U8 I16 I32 I64 F16 BF16 F32 F64 F8_E4M3 F8_E5M2".split(), strict=True)  # noqa: SIM905
)
_USAGE_ERROR = 2


def _save(path: Path, tensors: dict[str, Tensor]) -> None:
    """As safetensors, one tensor at a time."""
    header, end = {}, 0
    for name, x in tensors.items():
        start, end = end, end + x.nbytes
        kind = _TYPES_IN_FILE[x.dtype]
        header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": (start, end)}
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for x in tensors.values():
            on_host = x.detach().cpu().contiguous()
            file.write((ctypes.c_char * on_host.nbytes).from_address(on_host.data_ptr()))


def problem_flags(function: Function, call: Call, folder: Path) -> list[str]:
    """The call as the command line takes it, with its variant and its tensors in `folder`."""
    ready, tensors = function.prepared(call)
    options, (entry, device, sizes, bindings) = function.options(*call[0]), ready.request
    if chosen := [name for name in _CHOSEN if name in entry]:
        raise InvalidArgument(f"a call with {chosen[0]} has made its own choice; leave it out")
    variant = dict(entry, scale=bindings.scale)
    passes = variant.pop("passes")
    flags = ["--kernels", variant.pop("kernels", "auto")]
    flags += [f"--{name}" for name in passes if name != "forward"]
    flags += [f"--{name.replace('_', '-')}" for name in _SWITCHES if variant.pop(name, False)]
    flags += [f"--grad={name}" for name in variant.pop("input_gradients", ())]
    values = bindings.scalars | dict(zip(bindings.scalars, call[2], strict=False))
    variant["scalars"] = {
        name: {"type": type(x).__name__, "default": x if math.isfinite(x) else str(x)}
        for name, x in values.items()
    }

    if function is DECODE:
        tensors = decode_checks.as_the_library_sees(options.layout, tensors)
    else:
        tensors = attention_checks.as_the_library_sees(options.values_in_keys, tensors)
    members = zip(function.names[: len(function.steps.MEMBERS)], tensors, strict=False)
    data = {
        _NAMES_IN_FILE.get(name, name): (
            x.expand(sizes.batch, sizes.kv_heads) if name.endswith("_descale") else x
        )
        for name, x in members
        if x is not None
    }
    data |= {name: torch.atleast_1d(tensors[x.place]) for name, x in bindings.inputs.items()}
    if "backward" in passes:
        shape, generator = (*data["q"].shape[:-1], sizes.value_head_dim), torch.Generator(device)
        data["dout"] = data["q"].new_empty(shape).normal_(generator=generator)
    if "rotary_cos" in data:
        flags += ["--rotary", "interleaved" if options.rotary_interleaved else "halves"]
        flags += [] if options.rotary_advance_queries else ["--hold-queries"]
    (folder / "variant.json").write_text(json.dumps(variant))
    _save(folder / "input.safetensors", data)
    return [*flags, f"--variant={folder}/variant.json", f"--input={folder}/input.safetensors"]


def _environment(gpu: int) -> dict[str, str]:
    """The program uses the first GPU, and has to find the NVRTC that came with PyTorch."""
    visible, spec = os.environ.get("CUDA_VISIBLE_DEVICES"), find_spec("nvidia")
    packages = (spec and spec.submodule_search_locations) or ()
    libraries = [str(path) for folder in packages for path in sorted(Path(folder).glob("*/lib"))]
    paths = filter(None, [os.environ.get("LD_LIBRARY_PATH"), *libraries])
    return os.environ | {
        "CUDA_VISIBLE_DEVICES": visible.split(",")[gpu] if visible else str(gpu),
        "LD_LIBRARY_PATH": os.pathsep.join(paths),
    }


def _tune(function: Function, call: Call, seconds: float) -> dict[str, Any]:
    if not 0 < finite_number(seconds, "seconds") <= 86400:
        raise InvalidArgument(f"seconds is {seconds}; expected above 0, up to 86400")
    q = call[1][0]
    if isinstance(q, Tensor) and not q.is_cuda:
        raise InvalidArgument(f"q is on {q.device}; only a GPU's kernels can be tuned")
    with tempfile.TemporaryDirectory() as folder:
        command = [str(program_path()), "tune", "--json", f"--seconds={seconds}"]
        command += problem_flags(function, call, Path(folder))
        environment = _environment(q.device.index)
        done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    prepared.forget()  # a plan reads the database when it is made
    if done.returncode == 0:
        report: dict[str, Any] = json.loads(done.stdout)
        return report
    message = f"tuning ended with the status {done.returncode}: {done.stderr.strip()}"
    if done.returncode == _USAGE_ERROR:
        raise InvalidArgument(message)
    # A report with a failure means that a candidate gave wrong results.
    raise (InternalError if '"wrong"' in done.stdout else PlatformError)(message)


def tune(
    q: Tensor, k: Tensor, v: Tensor | None = None, *, seconds: float = 30, **options: Any
) -> dict[str, Any]:
    """Searches for faster kernels for this call of `attention`, and stores them for all processes.

    The backward pass is tuned too if a gradient is required. Returns the report of
    `flashjit tune --json`, which has `before`, `after` and `stored` under each pass's name.
    """
    arguments = {"q": q, "k": k, "v": v, **options}
    return _tune(ATTENTION, routes.from_keywords(ATTENTION, attention, arguments), seconds)


def tune_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor | None = None,
    *,
    seconds: float = 30,
    **options: Any,
) -> dict[str, Any]:
    """As `tune`, for `decode`. It works on a copy of the cache, and appends nothing."""
    arguments = {"q": q, "k_cache": k_cache, "v_cache": v_cache, **options}
    return _tune(DECODE, routes.from_keywords(DECODE, decode, arguments), seconds)
