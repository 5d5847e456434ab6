"""Finds an `autograd.Function` that hands a traced value through, and whose backward would be lost.

One that computes with the value is noticed by the Proxy, since its forward runs without gradients.
"""

import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from flashjit._tracing.proxy import Proxy
from flashjit._tracing.trace import refuse_custom_gradient

# Counts this thread's nodes of autograd. Every Function makes one, even if it is given no tensor.
nodes_made = torch._C._autograd._get_sequence_nr


def has_stray_nodes(first: int, captured: Sequence[Tensor | None]) -> bool:
    """Whether a node from number `first` on leads to no captured tensor."""
    found, pending = set(), [x.grad_fn for x in captured if x is not None]
    last = nodes_made()
    while pending:
        node = pending.pop()
        if node is not None and node not in found and first <= node._sequence_nr() < last:
            found.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return len(found) < last - first


def _flat(values: Any) -> list[Any]:
    if isinstance(values, (tuple, list)):
        return [x for value in values for x in _flat(value)]
    return [values]


def _watch(frame: FrameType, event: str, _: Any) -> Any:
    module = frame.f_globals.get("__name__", "")
    if torch.is_grad_enabled() or module.startswith(("flashjit.", "torch.")):
        return None
    given = _flat(list(frame.f_locals.values()))

    def check_result(frame: FrameType, event: str, result: Any) -> Any:
        for x in _flat(result) if event == "return" else ():
            if isinstance(x, Proxy) and x.is_floating_point():
                if any(isinstance(y, Tensor) and y.requires_grad for y in given):
                    refuse_custom_gradient()
                if any(x is y for y in given):
                    x.sum()  # any operation is refused here if the value is trained
        return check_result

    return check_result


def refuse_in(run: Callable[[], Any]) -> None:
    """PyTorch has no hook for `apply`, so this watches Python's own calls, which is slow."""
    before = sys.gettrace()
    sys.settrace(_watch)
    try:
        run()
    finally:
        sys.settrace(before)
