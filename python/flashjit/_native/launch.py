"""Runs one of the library's passes, with all that does not change between calls written once."""

import array
import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._native import faults as _faults
from flashjit._native import library as _library
from flashjit._native import memory as _memory
from flashjit._native.library import DTYPE_CODES, MAX_RANK, Input, Scalar, library, raise_last_error
from flashjit._native.memory import Geometry
from flashjit._native.plans import Plan

_WORKSPACE_ALIGNMENT = 256
_WORD_BYTES = 8
_STRUCTS: dict[str, Any] = {
    "forward": _library.ForwardArguments,
    "backward": _library.BackwardArguments,
    "decode": _library.DecodeArguments,
}
# A TensorView without its address, for each rank.
_VIEWS = [struct.Struct(f"8xii{n}q{8 * (MAX_RANK - n)}x{n}q") for n in range(MAX_RANK + 1)]
_write_double = struct.Struct("d").pack_into


class View(NamedTuple):
    """How the library sees the memory of the tensor at some place in a call's list."""

    place: int
    geometry: Geometry


class Bindings(NamedTuple):
    """What the variant's expressions read."""

    scale: float
    inputs: list[View]  # in the order of Variant.inputs
    scalars: list[float]  # in the order of Variant.scalars
    captured_numbers: int  # so many of the first scalars come anew with each call


def current_stream(gpu: int | None) -> int | None:
    # The public torch.cuda.current_stream builds an object, which takes as long as a launch.
    return None if gpu is None else torch._C._cuda_getCurrentRawStream(gpu)


class Launcher:
    """Holds the pass's struct, followed by its arrays, as words. A call fills in its own copy."""

    def __init__(
        self,
        plan: Plan,
        name: str,
        gpu: int | None,
        bindings: Bindings,
        members: Mapping[str, View | int],
        input_gradients: Mapping[int, View] | None = None,  # by their places in Variant.inputs
    ) -> None:
        functions = plan.functions or library()
        self._plan = plan  # owns the names that the words point to
        self._measure = getattr(functions, f"flashjit_{name}_workspace_bytes")
        self._launch = getattr(functions, f"flashjit_{name}")
        self._gpu = gpu
        self._workspace_bytes = -1  # until the first call, since measuring it takes addresses
        self._workspace: Geometry | None = None
        self._addresses: list[tuple[int, int]] = []  # a word, and its tensor's place
        self._arrays: list[tuple[int, int]] = []  # a word, and its array's offset
        self._numbers: list[tuple[int, int]] = []  # an offset, and its number's place

        self._layout = layout = _STRUCTS[name]
        plain = {member: x for member, x in members.items() if not isinstance(x, View)}
        header = layout(ctypes.sizeof(layout), scale=bindings.scale, has_scale=1, **plain)
        self._words = array.array("Q", bytes(header))
        for member, view in members.items():
            if isinstance(view, View):
                self._write_view(getattr(layout, member).offset, view)
        self._add_inputs("inputs", [(x, bindings.inputs[place]) for place, x in plan.inputs])
        if input_gradients:
            gradients = [(x, input_gradients[place]) for place, x in plan.input_gradients]
            self._add_inputs("dinputs", gradients)
        self._start_array("scalars", len(plan.scalars))
        for place, scalar_name in plan.scalars:
            offset = self._add(Scalar(scalar_name, bindings.scalars[place]))
            if place < bindings.captured_numbers:
                self._numbers.append((offset + Scalar.value.offset, place))

    def _write_view(self, offset: int, view: View) -> None:
        shape, strides, dtype = view.geometry
        rank = len(shape)
        _VIEWS[rank].pack_into(self._words, offset, DTYPE_CODES[dtype], rank, *shape, *strides)
        self._addresses.append((offset // _WORD_BYTES, view.place))

    def _start_array(self, member: str, count: int) -> None:
        if count:
            word = getattr(self._layout, member).offset // _WORD_BYTES
            self._arrays.append((word, len(self._words) * _WORD_BYTES))
            self._words[getattr(self._layout, f"num_{member}").offset // _WORD_BYTES] = count

    def _add(self, entry: ctypes.Structure) -> int:
        offset = len(self._words) * _WORD_BYTES
        self._words.frombytes(bytes(entry))
        return offset

    def _add_inputs(self, member: str, entries: list[tuple[bytes, View]]) -> None:
        self._start_array(member, len(entries))
        for name, view in entries:
            self._write_view(self._add(Input(name)) + Input.tensor.offset, view)

    def _measure_workspace(self, arguments: int) -> None:
        size = ctypes.c_size_t()
        _library.check(self._measure(self._plan.handle, arguments, ctypes.addressof(size)))
        if size.value:
            self._workspace = _memory.dense((size.value + _WORKSPACE_ALIGNMENT,), torch.uint8)
        self._workspace_bytes = size.value

    def run(self, tensors: Sequence[Any], numbers: Sequence[float], check: bool = False) -> None:
        """Launches on the current stream. `check`: first checks a decoding call's cache."""
        if _faults.flags:
            _faults.report()
        words, gpu = self._words[:], self._gpu
        arguments = words.buffer_info()[0]
        for word, place in self._addresses:
            words[word] = tensors[place].data_ptr()
        for word, offset in self._arrays:
            words[word] = arguments + offset
        for offset, place in self._numbers:
            _write_double(words, offset, numbers[place])
        handle, stream, address = self._plan.handle, current_stream(gpu), 0
        if check:
            _library.check(library().flashjit_check_cache(handle, arguments, stream))
        if self._workspace_bytes < 0:
            self._measure_workspace(arguments)
        if self._workspace is not None:
            # PyTorch gives a freed block only to later work on this stream, so it can go on return.
            workspace: Tensor = _memory.allocate(self._workspace, gpu)
            address = workspace.data_ptr()
            address += -address % _WORKSPACE_ALIGNMENT
        if status := self._launch(handle, arguments, address, self._workspace_bytes, stream):
            raise_last_error(status)
