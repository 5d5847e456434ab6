"""Remembers calls, so that one like an earlier one is neither checked nor described again.

A call is a tuple of plain options, a tuple of tensors, and the numbers that its functions captured.
All that is decided before a launch follows from the options and the tensors' `signature`.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._pytorch.lazy import all_resolved

Tensors = tuple[Any, ...]  # tensors and Nones; until they are checked, anything
Results = tuple[Tensor, Any, Any]  # out; and, unless nobody needs them, lse and its residual

_MOST_CALLS = 4096
_calls: dict[tuple[Any, ...], Any] = {}
_deterministic_algorithms = torch._C._get_deterministic_algorithms


class Steps(NamedTuple):
    """How one of the public functions gets from its arguments to a launch."""

    options: Any  # the NamedTuple that names the options
    names: tuple[str, ...]  # of the tensors, as parameters; captured ones follow them
    caches: tuple[int, ...]  # the places of those that are never copied
    # Refuses and converts. It reads no address, so that torch.compile can trace it.
    checked: Callable[[Any, Tensors], tuple[Any, Tensors]]
    # Copies what the kernels cannot read where it lies.
    placed: Callable[[Any, Tensors], Tensors]
    # All that `placed` and `prepare` conclude from addresses.
    placement: Callable[[Tensors], Any]
    # Takes the options, the tensors, the numbers, the trained places and `with_lse`.
    prepare: Callable[[Any, Tensors, Sequence[float], int, bool], Any]


def forget() -> None:
    _calls.clear()


def signature(tensors: Iterable[Tensor | None]) -> tuple[Any, ...]:
    """Outside torch.func, no tensor with an address has that of a plain one unless it is plain."""
    # fmt: off
    return tuple([
        x if x is None else (
            x.shape, x.stride(), x.dtype, x.requires_grad,
            x.get_device() if x.is_cuda else x.device,  # a number is quicker to hash and compare
            type(x), x.is_neg(), x._is_zerotensor(),
        )
        for x in tensors
    ])
    # fmt: on


def trained_places(tensors: Tensors) -> int:
    """Bit i is set if autograd wants a gradient for tensor i."""
    places = 0
    if torch.is_grad_enabled():
        for place, x in enumerate(tensors):
            if x is not None and x.requires_grad:
                places |= 1 << place
    return places


def _key(
    steps: Steps, options: tuple[Any, ...], tensors: Tensors, trained: int | None, with_lse: bool
) -> tuple[Any, ...]:
    gradients = torch.is_grad_enabled() if trained is None else (trained,)
    mode = _deterministic_algorithms()
    return options, signature(tensors), steps.placement(tensors), gradients, mode, with_lse


def remembered(
    steps: Steps,
    options: tuple[Any, ...],
    tensors: Tensors,
    with_lse: bool,
    trained: int | None = None,
) -> Any:
    """The prepared call, or None. `trained` overrides `trained_places`.

    Calls are remembered only in the form that resolving, checking and placing leave as it is. So
    whatever is found needs none of them, and whatever needs one is never found at first.
    """
    try:
        return _calls.get(_key(steps, options, tensors, trained, with_lse))
    except Exception:  # a number for a tensor, or something that is refused by name later
        return None


def prepared_from_plain(
    steps: Steps,
    options: tuple[Any, ...],
    tensors: Tensors,
    numbers: Sequence[float],
    with_lse: bool,
    trained: int | None = None,
) -> tuple[Any, Tensors]:
    """`prepared`, for a call that is not `remembered` and has only plain tensors."""
    options, tensors = steps.checked(steps.options(*options), tensors)
    tensors = steps.placed(options, tensors)
    key = _key(steps, options, tensors, trained, with_lse)
    call = _calls.get(key)
    if call is None:
        places = trained_places(tensors) if trained is None else trained
        call = steps.prepare(options, tensors, numbers, places, with_lse)
        if len(_calls) >= _MOST_CALLS:
            forget()
        _calls[key] = call
    return call, tensors


def prepared(
    steps: Steps,
    options: tuple[Any, ...],
    tensors: Tensors,
    numbers: Sequence[float],
    with_lse: bool,
    trained: int | None = None,
) -> tuple[Any, Tensors]:
    """The prepared call, and the tensors to give it."""
    call = remembered(steps, options, tensors, with_lse, trained)
    if call is not None:
        return call, tensors
    tensors = all_resolved(tensors, steps.names, steps.caches)
    return prepared_from_plain(steps, options, tensors, numbers, with_lse, trained)
