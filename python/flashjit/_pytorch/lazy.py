"""Tensors whose address does not lead to their values: subclasses, lazy views and wrappers.

The library is given plain tensors only. A call's signature tells the others from them, so only a
call that is not remembered has to look.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from flashjit._errors import Error, InvalidArgument

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
transforms_are_active = torch._C._are_functorch_transforms_active  # those of torch.func
_has_storage = torch._C._has_storage
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor


def under_func_grad() -> bool:
    """Whether torch.func is differentiating, however many other transforms lie between."""
    if not transforms_are_active():
        return False
    functorch = torch._C._functorch
    return any(x.key() == functorch.TransformType.Grad for x in functorch.get_interpreter_stack())


def is_plain(tensor: Tensor) -> bool:
    """Only complex tensors have the conjugate bit, and their types are refused."""
    return (
        type(tensor) in PLAIN_TYPES
        and _has_storage(tensor)
        and not (tensor.is_neg() or tensor._is_zerotensor() or tensor.is_nested)
        and not _is_transformed(tensor)
    )


def name_at(place: int, names: Sequence[str]) -> str:
    return names[place] if place < len(names) else "a captured tensor"


def lazy_arguments(tensors: Sequence[Any], names: Sequence[str]) -> dict[int, str]:
    """The names of the tensors that are not plain, by place."""
    return {
        place: name_at(place, names)
        for place, x in enumerate(tensors)
        if x is not None and isinstance(x, Tensor) and not is_plain(x)
    }


def refuse_layout(tensor: Tensor, name: str) -> None:
    if tensor.is_nested:
        raise InvalidArgument(
            f"{name} is a nested tensor; expected a dense one, such as its values with cu_seqlens"
        )
    if tensor.layout != torch.strided:
        raise InvalidArgument(
            f"{name} has the layout {tensor.layout}; expected a dense tensor, as to_dense() gives"
        )


def _refusal(tensors: Sequence[Any], lazy: dict[int, str], reason: str) -> InvalidArgument:
    def kind(tensor: Tensor) -> str:
        if type(tensor) not in PLAIN_TYPES:
            return f"of the class {type(tensor).__name__}"
        if _is_transformed(tensor) or not _has_storage(tensor):
            return "wrapped by a transform such as torch.vmap or torch.func.grad"
        return "a lazily negated view" if tensor.is_neg() else "a zero tensor without memory"

    listed = ", ".join(f"{name} is {kind(tensors[place])}" for place, name in lazy.items())
    return InvalidArgument(f"{listed}; expected a plain tensor, since {reason}")


@contextmanager
def naming_failures(tensors: Sequence[Any], lazy: dict[int, str]) -> Iterator[None]:
    """A subclass or a transform that cannot pass an operator on does not say which argument."""
    try:
        yield
    except (Error, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise _refusal(tensors, lazy, f"PyTorch could not resolve it: {error}") from error


def resolved(tensor: Tensor, name: str, may_copy: bool = True) -> Tensor:
    """A plain tensor with the same values, in the autograd graph. It waits for a collective."""
    if is_plain(tensor):
        return tensor
    refuse_layout(tensor, name)
    with naming_failures([tensor], {0: name}):
        # Any operation makes a subclass that only has __torch_function__ produce its values.
        result = tensor.view_as(tensor)
        if may_copy and not _is_in_memory(result):
            result = result.clone()
    if not _is_in_memory(result):
        reason = "a copy of it is none either" if may_copy else "a cache is never copied"
        raise _refusal([tensor], {0: name}, reason)
    return result.as_subclass(Tensor)


def _is_in_memory(tensor: Tensor) -> bool:
    dispatches = torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)
    return not dispatches and not _is_transformed(tensor) and is_plain(tensor.as_subclass(Tensor))


def all_resolved(
    tensors: Sequence[Any], names: Sequence[str], caches: Sequence[int] = ()
) -> tuple[Any, ...]:
    """`caches` are the places at which a copy would lose what is written."""
    results = list(tensors)
    for place, name in lazy_arguments(tensors, names).items():
        results[place] = resolved(tensors[place], name, place not in caches)
    return tuple(results)
