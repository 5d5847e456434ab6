"""Activation checkpointing that does not compute attention twice."""

from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

# By name, since the last one exists only once flashjit.distributed has been imported.
_KEPT = ("attention", "attention_with_max_score", "distributed_attention")
_NAMES = frozenset(f"flashjit::{name}" for name in _KEPT)


def _policy(context: Any, operator: Any, *arguments: Any, **named: Any) -> CheckpointPolicy:
    is_kept = isinstance(operator, torch._ops.OpOverload) and operator.name() in _NAMES
    return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE


def keep_attention() -> tuple[Any, Any]:
    """A `context_fn` for `torch.utils.checkpoint.checkpoint`, with `use_reentrant=False`.

    The output and the log-sum-exp of each attention call are kept, and all else is recomputed.
    """
    contexts: tuple[Any, Any] = create_selective_checkpoint_contexts(_policy)
    return contexts
