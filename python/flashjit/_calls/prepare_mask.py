"""The function that does once what every call would do for its mask."""

from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._calls.passes import ATTENTION
from flashjit._calls.prepared_mask import PreparedMask, Source, same_memory
from flashjit._errors import InvalidArgument
from flashjit._pytorch import lazy, routes

_BOUNDARIES = [ATTENTION.names.index(name) for name in ("cu_seqlens_q", "cu_seqlens_k")]


def prepare_mask(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> PreparedMask:
    """Works out which tiles and keys the mask of `attention(q, k, v, **options)` shows.

    Calls with the same mask, lengths and batch size take the result as `prepared_mask`, beside the
    mask's own options, and skip that work in both passes. It compiles as `precompile` does.
    """
    mask = PreparedMask()
    if torch.compiler.is_compiling() or routes.is_watched():
        return mask
    call = routes.from_keywords(ATTENTION, attention, {"q": q, "k": k, "v": v, **options})
    given, first = call[1], len(ATTENTION.names)
    if lazy.lazy_arguments(given, ATTENTION.names) or getattr(q, "is_meta", False):
        return mask
    passes, seen = ATTENTION.prepared(call)
    names = {
        place: f"a {ATTENTION.names[place]}" for place in _BOUNDARIES if given[place] is not None
    }
    # The mask is traced before the score, so its tensors come first.
    _, (_, *captured), _ = routes.traced((), (q,), None, options.get("mask_mod"))
    for place, x in enumerate(captured, first):
        if not same_memory(x, given[place]):
            raise InvalidArgument(
                f"mask_mod computes a tensor of shape {list(x.shape)} anew at each call, so it "
                "cannot be prepared; compute that outside the function"
            )
        names[place] = f"a captured tensor of shape {list(x.shape)}"
    if not any(given[place].is_inference() for place in names):  # those do not count their changes
        sources = [Source(x, i, given[i], given[i]._version, seen[i]) for i, x in names.items()]
        mask._fill(passes.prepare_mask(seen, call[2]), sources)
    return mask
