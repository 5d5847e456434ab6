"""Allocates a pass's results and workspace, and runs it on the current stream."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._call import Call, Operands
from flashjit._library import (
    BackwardArguments,
    DecodeArguments,
    ForwardArguments,
    Input,
    Scalar,
    library,
    raise_last_error,
    write_tensors,
)
from flashjit._options import Numbers
from flashjit._plans import Plan
from flashjit._tensors import NO_DESCALES, aligned

_WORKSPACE_ALIGNMENT = 256
_SHARED_TENSORS = ForwardArguments.q.offset
_DESCALES = ForwardArguments.q_descale.offset
_GRADIENT_TENSORS = BackwardArguments.dout.offset


class Results(NamedTuple):
    out: Tensor
    lse: Tensor | None
    dropout_seed: Tensor | None


def current_stream(device: torch.device) -> int | None:
    if device.index is None:
        return None
    # The public torch.cuda.current_stream builds an object, which takes as long as a launch.
    return torch._C._cuda_getCurrentRawStream(device.index)


def input_array(names: Sequence[tuple[int, bytes]], tensors: Sequence[Tensor | None]) -> Any:
    array = (Input * len(names))()
    for entry, (place, name) in zip(array, names, strict=True):
        entry.name = name
        write_tensors(entry, Input.tensor.offset, tensors[place])
    return array


def fill_shared(
    arguments: ForwardArguments | BackwardArguments,
    plan: Plan,
    operands: Operands,
    inputs: Sequence[Tensor],
    numbers: Numbers,
    results: Results,
) -> None:
    """Sets the members that the two passes share. The caller keeps the tensors alive."""
    q, k, v, cu_seqlens_q, cu_seqlens_k, sinks = operands
    out, lse, seed = results
    write_tensors(
        arguments, _SHARED_TENSORS, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, sinks, seed
    )
    fill_numbers(arguments, plan, inputs, numbers)


def fill_numbers(
    arguments: ForwardArguments | BackwardArguments | DecodeArguments,
    plan: Plan,
    inputs: Sequence[Tensor],
    numbers: Numbers,
) -> None:
    """Sets the size, the scale and the variant's bindings."""
    arguments.struct_size = ctypes.sizeof(arguments)
    arguments.scale = numbers.scale
    arguments.has_scale = 1
    if plan.inputs:
        arguments.inputs = input_array(plan.inputs, inputs)
        arguments.num_inputs = len(plan.inputs)
    if plan.scalars:
        entries: list[Any] = [(name, numbers.scalars[place]) for place, name in plan.scalars]
        arguments.scalars = (Scalar * len(entries))(*entries)
        arguments.num_scalars = len(entries)


def run(measure: Any, launch: Any, handle: int, arguments: Any, device: torch.device) -> None:
    """Calls one of the library's passes with the workspace that `measure` asks for."""
    pointer = ctypes.addressof(arguments)
    size = ctypes.c_size_t()
    if status := measure(handle, pointer, ctypes.addressof(size)):
        raise_last_error(status)
    address = 0
    if size.value:
        # PyTorch gives a freed block only to later work on this stream, so it can go on return.
        memory = torch.empty(size.value + _WORKSPACE_ALIGNMENT, dtype=torch.uint8, device=device)
        address = memory.data_ptr()
        address += -address % _WORKSPACE_ALIGNMENT
    if status := launch(handle, pointer, address, size.value, current_stream(device)):
        raise_last_error(status)


def draw_dropout_seed(device: torch.device) -> Tensor:
    """Drawn on the device by PyTorch's generator, which a CUDA graph advances at each replay."""
    return torch.empty(2, dtype=torch.int64, device=device).random_()


def allocate_lse(numbers: Numbers, device: torch.device) -> Tensor:
    return torch.empty(*numbers.lse_shape, dtype=torch.float32, device=device)


def allocate_results(call: Call, with_lse: bool) -> Results:
    q, variant, device = call.operands.q, call.request.variant, call.request.device
    return Results(
        torch.empty(*q.shape[:-1], variant.value_head_dim, dtype=call.out_dtype, device=device),
        allocate_lse(call.numbers, device) if with_lse else None,
        draw_dropout_seed(device) if variant.dropout else None,
    )


def forward(plan: Plan, call: Call, with_lse: bool) -> Results:
    results = allocate_results(call, with_lse)
    arguments = ForwardArguments()
    fill_shared(arguments, plan, call.operands, call.inputs, call.numbers, results)
    if call.descales is not NO_DESCALES:
        write_tensors(arguments, _DESCALES, *call.descales)
    c = plan.functions or library()
    run(
        c.flashjit_forward_workspace_bytes,
        c.flashjit_forward,
        plan.handle,
        arguments,
        call.request.device,
    )
    return results


def _fp32_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=torch.float32, device=tensor.device)


def backward(
    plan: Plan,
    operands: Operands,
    inputs: Sequence[Tensor],
    numbers: Numbers,
    results: Results,
    dout: Tensor | None,
    dlse: Tensor | None,
    with_dsinks: bool,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, k, v, the sinks and each input. Autograd rounds the fp32 ones."""
    q, k, v, _, _, sinks = operands
    dout = torch.zeros_like(results.out) if dout is None else aligned(dout)
    dlse = None if dlse is None else dlse.contiguous()
    dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    dsinks = _fp32_like(sinks) if sinks is not None and with_dsinks else None
    dinputs: list[Tensor | None] = [None] * len(inputs)
    for place, _name in plan.input_gradients:
        dinputs[place] = _fp32_like(inputs[place])

    arguments = BackwardArguments()
    fill_shared(arguments, plan, operands, inputs, numbers, results)
    write_tensors(arguments, _GRADIENT_TENSORS, dout, dlse, dq, dk, dv, dsinks)
    if plan.input_gradients:
        arguments.dinputs = input_array(plan.input_gradients, dinputs)
        arguments.num_dinputs = len(plan.input_gradients)
    c = plan.functions or library()
    run(c.flashjit_backward_workspace_bytes, c.flashjit_backward, plan.handle, arguments, q.device)
    return dq, dk, dv, dsinks, *dinputs
