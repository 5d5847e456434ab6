"""Activation checkpointing that does not compute attention twice."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import create_selective_checkpoint_contexts

from flashjit._calls.checks import Tensors
from flashjit._calls.passes import Passes
from flashjit._calls.prepared import Results

_pending: dict[int, Callable[[], Results]] = {}


@torch.library.custom_op("flashjit::_pending_forward", mutates_args=())
def _pending_forward(q: Tensor, ticket: int) -> tuple[Tensor, Tensor, Tensor]:
    return _pending[ticket]()


class KeepablePasses(Passes):
    """For distributed calls, which no operator's arguments could describe.

    Checkpointing keeps only the results of operators, so the forward pass hides behind one.
    """

    def forward(self, tensors: Tensors, *rest: Any, **named: Any) -> Results:
        forward = functools.partial(super().forward, tensors, *rest, **named)
        if not torch._C._len_torch_dispatch_stack():
            return forward()
        _pending[id(forward)] = forward
        try:
            results: Results = _pending_forward(tensors[0], id(forward))
        finally:
            del _pending[id(forward)]
        return results


def keep_attention() -> tuple[Any, Any]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint`, with `use_reentrant=False`.

    The output and the log-sum-exp of each attention call are kept, and all else is recomputed.
    """
    operators = torch.ops.flashjit
    contexts: tuple[Any, Any] = create_selective_checkpoint_contexts(
        [
            operators.attention.default,
            operators.attention_with_max_score.default,
            operators._pending_forward.default,
        ]
    )
    return contexts
