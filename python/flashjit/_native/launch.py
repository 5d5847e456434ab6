"""Runs one of the library's passes, with all that does not change between calls written once."""

import array
import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._native import faults, memory
from flashjit._native.library import (
    DTYPE_CODES,
    STRUCTS,
    WRITE_VIEW,
    Input,
    PreparedMask,
    Scalar,
    check,
    library,
)
from flashjit._native.memory import Geometry
from flashjit._native.plans import Plan

_WORKSPACE_ALIGNMENT = 256
_WORD_BYTES = 8
_write_double = struct.Struct("d").pack_into


class View(NamedTuple):
    """How the library sees the memory of the tensor at some place in a call's list."""

    place: int
    geometry: Geometry


class Bindings(NamedTuple):
    """What the variant's expressions read."""

    scale: float
    inputs: dict[str, View]
    scalars: dict[str, float]
    captured_numbers: int  # so many of the first scalars come anew with each call


class MaskTable(NamedTuple):
    """A prepared mask, as the library takes it."""

    memory: Tensor
    words: "array.array[int]"  # of its struct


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
        dinputs: Mapping[str, View] | None = None,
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

        self._layout = layout = STRUCTS[name]
        plain = {member: x for member, x in members.items() if not isinstance(x, View)}
        header = layout(ctypes.sizeof(layout), scale=bindings.scale, has_scale=1, **plain)
        self._words = array.array("Q", bytes(header))
        for member, view in members.items():
            if isinstance(view, View):
                self._write_view(getattr(layout, member).offset, view)
        self._add_inputs("inputs", bindings.inputs)
        if dinputs:
            self._add_inputs("dinputs", dinputs)
        self._start_array("scalars", len(plan.slots["scalars"]))
        for place, (scalar, value) in enumerate(bindings.scalars.items()):
            if slot := plan.slots["scalars"].get(scalar):
                offset = self._add(Scalar(slot, value))
                if place < bindings.captured_numbers:
                    self._numbers.append((offset + Scalar.value.offset, place))

    def _write_view(self, offset: int, view: View) -> None:
        shape, strides, dtype = view.geometry
        rank = len(shape)
        WRITE_VIEW[rank](self._words, offset, 0, DTYPE_CODES[dtype], rank, *shape, *strides)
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

    def _add_inputs(self, member: str, views: Mapping[str, View]) -> None:
        slots = self._plan.slots[member]
        self._start_array(member, len(slots))
        for name, slot in slots.items():
            self._write_view(self._add(Input(slot)) + Input.tensor.offset, views[name])

    def _measure_workspace(self, arguments: int) -> None:
        size = ctypes.c_size_t()
        check(self._measure(self._plan.handle, arguments, ctypes.addressof(size)))
        if size.value:
            self._workspace = memory.dense((size.value + _WORKSPACE_ALIGNMENT,), torch.uint8)
        self._workspace_bytes = size.value

    def run(
        self,
        tensors: Sequence[Any],
        numbers: Sequence[float],
        checking: bool = False,
        mask: MaskTable | None = None,
    ) -> None:
        """Launches on the current stream. `checking`: first checks a decoding call's cache."""
        if faults.flags:
            faults.report()
        words, gpu = self._words[:], self._gpu
        arguments = words.buffer_info()[0]
        for word, place in self._addresses:
            words[word] = tensors[place].data_ptr()
        for word, offset in self._arrays:
            words[word] = arguments + offset
        for offset, place in self._numbers:
            _write_double(words, offset, numbers[place])
        handle, stream, address = self._plan.handle, current_stream(gpu), 0
        if checking:
            check(library().flashjit_check_cache(handle, arguments, stream))
        if self._workspace_bytes < 0:
            self._measure_workspace(arguments)
        if mask is not None:  # only now, so that the workspace also serves calls without one
            first = self._layout.prepared_mask.offset // _WORD_BYTES
            words[first : first + len(mask.words)] = mask.words
        if self._workspace is not None:
            # PyTorch gives a freed block only to later work on this stream, so it can go on return.
            workspace: Tensor = memory.allocate(self._workspace, gpu)
            address = workspace.data_ptr()
            address += -address % _WORKSPACE_ALIGNMENT
        if status := self._launch(handle, arguments, address, self._workspace_bytes, stream):
            check(status)


class MaskLauncher(Launcher):
    """Takes the forward pass's arguments once, and prepares their mask in place of that pass."""

    table: MaskTable  # after `run`

    def _measure_workspace(self, arguments: int) -> None:
        self._workspace_bytes, self._launch = 0, self._prepare

    def _prepare(self, handle: int, arguments: int, _: int, __: int, stream: int | None) -> int:
        size = ctypes.c_size_t()
        check(library().flashjit_mask_bytes(handle, arguments, ctypes.addressof(size)))
        geometry = memory.dense((size.value + _WORKSPACE_ALIGNMENT,), torch.uint8)
        owner = memory.allocate(geometry, self._gpu)
        mask = PreparedMask(owner.data_ptr() + -owner.data_ptr() % _WORKSPACE_ALIGNMENT, size.value)
        status: int = library().flashjit_prepare_mask(
            handle, arguments, ctypes.addressof(mask), stream
        )
        self.table = MaskTable(owner, array.array("Q", bytes(mask)))
        return status
