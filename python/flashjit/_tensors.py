"""Checks the tensors of a call, and brings the small ones into the form that the library takes."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from flashjit._errors import InvalidArgument
from flashjit._expressions import finite_number
from flashjit._library import FP8_TYPES

Descale = Tensor | float | None
Descales = tuple[Tensor | None, Tensor | None, Tensor | None]

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
AXES = {
    "bshd": "[batch, seq, head, dim]",
    "bhsd": "[batch, head, seq, dim]",
    "thd": "[token, head, dim]",
}
NO_DESCALES: Descales = (None, None, None)
_ALIGNMENT_BYTES = 16
_HALF_TYPES = FLOAT_TYPES[:2]


def check_tensor(tensor: Any, name: str, rank: int, axes: str, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.ndim != rank:
        raise InvalidArgument(f"{name} has the shape {list(tensor.shape)}; expected {axes}")
    if device is not None and tensor.device != device:
        raise InvalidArgument(f"{name} is on {tensor.device}, but q is on {device}")


def is_aligned(tensor: Tensor) -> bool:
    """Whether the kernels can read the tensor's vectors where they lie."""
    *outer, last = tensor.stride()
    bits = tensor.data_ptr() | (outer[0] | outer[1] | outer[-1]) * tensor.element_size()
    return last == 1 and bits % _ALIGNMENT_BYTES == 0 and 0 not in outer


def aligned(tensor: Tensor) -> Tensor:
    return tensor if is_aligned(tensor) else tensor.clone(memory_format=torch.contiguous_format)


def refuse_fnuz(dtype: torch.dtype, name: str) -> None:
    if str(dtype).endswith("fnuz"):
        raise InvalidArgument(
            f"{name} has the type {dtype}, one of AMD's fnuz formats, whose bits mean other "
            "numbers; expected torch.float8_e4m3fn or torch.float8_e5m2"
        )


def output_type(q: torch.dtype, k: torch.dtype, v: torch.dtype, cached: bool) -> torch.dtype:
    """Refuses types that do not go together. `cached`: k and v are a KV cache."""
    if q in FLOAT_TYPES:
        if q == k == v or (cached and q in _HALF_TYPES and k in FP8_TYPES and v == k):
            return q
    elif q in FP8_TYPES and k == q:
        if v == q:
            return torch.bfloat16
        if v in _HALF_TYPES and not cached:
            return v
    names = ("q", "k_cache", "v_cache") if cached else ("q", "k", "v")
    for name, dtype in zip(names, (q, k, v), strict=True):
        refuse_fnuz(dtype, name)
    mixed = "16-bit q over an fp8 cache" if cached else "fp8 q and k with 16-bit v"
    raise InvalidArgument(
        f"q, {names[1]} and {names[2]} have the types {q}, {k} and {v}; expected all to be "
        f"bfloat16, float16, float32, float8_e4m3fn or float8_e5m2 alike, or {mixed}"
    )


def indices(tensor: Any, name: str, rank: int, axes: str, device: torch.device) -> Tensor:
    """As int32 with a last stride of 1, converted on the device if need be."""
    check_tensor(tensor, name, rank, axes, device)
    result: Tensor = tensor
    if result.dtype != torch.int32:
        if result.dtype != torch.int64:
            raise InvalidArgument(
                f"{name} is {result.dtype} of shape {list(result.shape)}; "
                f"expected int32 or int64 of shape {axes}"
            )
        # A number that is far out of range must not wrap around into it.
        result = result.clamp(-(2**31), 2**31 - 1).to(torch.int32)
    return result if result.stride(-1) == 1 else result.contiguous()


def boundaries(cu_seqlens: Any, name: str, device: torch.device) -> Tensor:
    result = indices(cu_seqlens, name, 1, "[sequences + 1]", device)
    if result.shape[0] == 0:
        raise InvalidArgument(f"{name} is empty; expected the shape [sequences + 1]")
    return result


def _descale(
    given: Descale, name: str, shape: tuple[int, int], device: torch.device
) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(given, Tensor):
        factor = finite_number(given, name)
        return torch.full((), factor, dtype=torch.float32, device=device).expand(shape)
    if given.device != device:
        raise InvalidArgument(f"{name} is on {given.device}, but q is on {device}")
    own = given.shape
    if given.dtype == torch.float32:
        if own == shape:
            return given
        if len(own) <= 2 and all(a in (1, b) for a, b in zip(own[::-1], shape[::-1], strict=False)):
            return given.expand(shape)
    raise InvalidArgument(
        f"{name} is {given.dtype} of shape {list(own)}; expected a number, or float32 that "
        f"broadcasts to [batch, kv_heads] = {list(shape)}"
    )


def descales(
    q: Descale, k: Descale, v: Descale, batch: int, kv_heads: int, device: torch.device
) -> Descales:
    if q is None and k is None and v is None:
        return NO_DESCALES
    shape = batch, kv_heads
    return (
        _descale(q, "q_descale", shape, device),
        _descale(k, "k_descale", shape, device),
        _descale(v, "v_descale", shape, device),
    )


def refuse_gradients(what: str, tensors: Iterable[Tensor | None]) -> None:
    """A result that lacked its graph would leave these tensors' gradients silently wrong."""
    backward, forward = torch.is_grad_enabled(), forward_ad._current_level >= 0
    for x in tensors if backward or forward else ():
        if x is None:
            continue
        if (backward and x.requires_grad) or (
            forward and forward_ad.unpack_dual(x).tangent is not None
        ):
            raise InvalidArgument(
                f"{what} has no gradients, but one is required for a {x.dtype} tensor of shape "
                f"{list(x.shape)}; detach it, or call under torch.no_grad()"
            )
