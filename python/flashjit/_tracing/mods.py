"""Runs a call's `score_mod` and `mask_mod`, and gives their text."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from flashjit._errors import InvalidArgument
from flashjit._native.library import MAX_LENGTH
from flashjit._tracing.custom_gradients import has_stray_nodes, nodes_made, refuse_in
from flashjit._tracing.promotion import convert
from flashjit._tracing.proxy import Proxy, term_of
from flashjit._tracing.terms import BOOL, KIND_NAMES, Term, memoised, text_of
from flashjit._tracing.trace import INCOMING, Trace

# The text of `score_mod`, that of `mask_mod`, and the inputs that the score has a gradient for.
Mods = tuple[str, str, int]
NO_MODS: Mods = (INCOMING.template, "", INCOMING.sources)

_BATCH, _HEAD, _Q, _KV = (
    Term(name, torch.int64, bounds=(0, MAX_LENGTH)) for name in ("batch", "head", "q", "kv")
)


def indices_beside(score: Proxy) -> tuple[Proxy, ...]:
    """Each function gets its own, since it may change them in place."""
    trace = score._trace
    return Proxy(trace, _BATCH), Proxy(trace, _HEAD), Proxy(trace, _Q), Proxy(trace, _KV)


def _not_a_function(value: Any, name: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name} is a {type(value).__name__}; expected the function itself "
        "(there is no block mask to build)"
    )


def evaluate(
    score_mod: Any, mask_mod: Any, score: Any, indices: Callable[[Any], Any] = indices_beside
) -> tuple[Any, ...]:
    """The new score, followed by the mask if there is one.

    The mask runs first, so that what it captures has the same names beside any score function.
    """
    mask: tuple[Any, ...] = ()
    if mask_mod is not None:
        if not callable(mask_mod):
            raise _not_a_function(mask_mod, "mask_mod")
        mask = (mask_mod(*indices(score)),)
    if score_mod is None:
        return score, *mask
    if not callable(score_mod):
        raise _not_a_function(score_mod, "score_mod")
    return score_mod(score, *indices(score)), *mask


def evaluate_eagerly(
    score_mod: Any, mask_mod: Any, given: Sequence[Any]
) -> tuple[Proxy, tuple[Any, ...]]:
    """The incoming score and the results, for a call with the tensors `given`."""
    trace, first = Trace(given), nodes_made()
    score = Proxy(trace, INCOMING)
    results = evaluate(score_mod, mask_mod, score)
    if (
        nodes_made() != first
        and score_mod is not None
        and trace.trains
        and has_stray_nodes(first, trace.tensors)
    ):
        refuse_in(lambda: evaluate(score_mod, None, Proxy(Trace(given), INCOMING)))
    return score, results


@memoised
def _texts(score: Term, mask: Term | None) -> Mods:
    if score.kind == BOOL:
        raise InvalidArgument("score_mod returns a truth value; a mask goes in mask_mod")
    if mask is not None and mask.kind != BOOL:
        raise InvalidArgument(
            f"mask_mod returns a number ({KIND_NAMES[mask.kind]}); expected a truth value, "
            "such as x != 0"
        )
    return (
        text_of(convert(score, torch.float32)),
        "" if mask is None else text_of(mask),
        score.sources,
    )


def mods_of(trace: Trace, results: tuple[Any, ...]) -> Mods:
    """Takes what `evaluate` gave, and completes the trace's tensors."""
    mask = term_of(trace, results[1]) if len(results) > 1 else None
    score = term_of(trace, results[0])
    trace.finish()
    return _texts(score, mask)
