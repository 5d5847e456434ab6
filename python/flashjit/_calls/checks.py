"""Checks the tensors of a call, and brings the small ones into the form that the library takes."""

from typing import Any

import torch
from torch import Tensor

from flashjit._calls.options import finite_number
from flashjit._errors import InvalidArgument
from flashjit._native.library import FP8_TYPES

Tensors = tuple[Any, ...]  # tensors and Nones; until they are checked, anything
Descale = Tensor | float | None

FLOAT_TYPES = (torch.bfloat16, torch.float16, torch.float32)
AXES = {
    "bshd": "[batch, seq, head, dim]",
    "bhsd": "[batch, head, seq, dim]",
    "thd": "[token, head, dim]",
}
_HALF_TYPES = FLOAT_TYPES[:2]


def check_tensor(tensor: Any, name: str, rank: int, axes: str, device: torch.device | None) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidArgument(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.ndim != rank:
        raise InvalidArgument(f"{name} has the shape {list(tensor.shape)}; expected {axes}")
    if device is not None and tensor.device != device:
        raise InvalidArgument(f"{name} is on {tensor.device}, but q is on {device}")


def check_optional(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and not isinstance(tensor, Tensor):
            raise InvalidArgument(f"{name} is a {type(tensor).__name__}; expected a tensor")


def autocast_type(q: Any) -> torch.dtype | None:
    """What autocast asks of this q. It leaves fp8 and float64 alone."""
    if isinstance(q, Tensor) and q.dtype in FLOAT_TYPES:
        kind = "cuda" if q.is_cuda else "cpu"
        if torch.is_autocast_enabled(kind):
            return torch.get_autocast_dtype(kind)
    return None


def cast(tensor: Any, dtype: torch.dtype) -> Any:
    differs = isinstance(tensor, Tensor) and tensor.dtype != dtype and tensor.dtype in FLOAT_TYPES
    return tensor.to(dtype) if differs else tensor


def refuse_fnuz(dtype: torch.dtype, name: str) -> None:
    if str(dtype).endswith("fnuz"):
        raise InvalidArgument(
            f"{name} has the type {dtype}, one of AMD's fnuz formats, whose bits mean other "
            "numbers; expected torch.float8_e4m3fn or torch.float8_e5m2"
        )


def result_type(q: torch.dtype, k: torch.dtype, v: torch.dtype, cached: bool) -> torch.dtype:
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


def _boundaries(cu_seqlens: Any, name: str, device: torch.device) -> Tensor:
    result = indices(cu_seqlens, name, 1, "[sequences + 1]", device)
    if result.shape[0] == 0:
        raise InvalidArgument(f"{name} is empty; expected the shape [sequences + 1]")
    return result


def packing(given: Tensors, name: str, device: torch.device) -> Tensors:
    """The boundaries of the queries, and the optional other ones, which have that name."""
    of_queries, other = given
    if of_queries is None:
        raise InvalidArgument("the layout 'thd' needs cu_seqlens_q")
    of_queries = _boundaries(of_queries, "cu_seqlens_q", device)
    return of_queries, None if other is None else _boundaries(other, name, device)


def _descale(
    given: Descale, name: str, shape: tuple[int, int], device: torch.device
) -> Tensor | None:
    if given is None:
        return None
    if not isinstance(given, Tensor):
        return torch.full((), finite_number(given, name), dtype=torch.float32, device=device)
    if given.device != device:
        raise InvalidArgument(f"{name} is on {given.device}, but q is on {device}")
    own = given.shape
    sizes = zip(own[::-1], shape[::-1], strict=False)
    if given.dtype == torch.float32 and len(own) <= 2 and all(a == b or a == 1 for a, b in sizes):
        return given
    raise InvalidArgument(
        f"{name} is {given.dtype} of shape {list(own)}; expected a number, or float32 that "
        f"broadcasts to [batch, kv_heads] = {list(shape)}"
    )


def descales(given: Tensors, shape: tuple[int, int], device: torch.device) -> Tensors:
    q, k, v = given
    return (
        _descale(q, "q_descale", shape, device),
        _descale(k, "k_descale", shape, device),
        _descale(v, "v_descale", shape, device),
    )


def wanted_gradients(trained: int, first_input: int, sources: int) -> int:
    """An input that only the mask reads has no gradient, as it would have none in plain PyTorch."""
    return trained & ((sources << first_input) | ((1 << first_input) - 1))


def refuse_gradients(what: str, tensors: Tensors, wanted: int) -> None:
    """A result that lacked its graph would leave the gradients at these places silently wrong."""
    for place, x in enumerate(tensors):
        if wanted >> place & 1:
            raise InvalidArgument(
                f"{what} has no gradients, but one is required for a {x.dtype} tensor of shape "
                f"{list(x.shape)}; detach it, or call under torch.no_grad()"
            )
