"""FlashAttention-2's options, in terms of those that `attention` and `decode` have."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flashjit._calls.attention import attention
from flashjit._drop_ins import single_passes
from flashjit._drop_ins.flash_common import (
    cap_of,
    decode_any_cache,
    infinite_if_empty,
    pages_of_one_row,
    window_of,
)
from flashjit._drop_ins.rotation import places_of
from flashjit._errors import InvalidArgument

BLOCK = 128  # S_dmask's sides are multiples of it, and so many of its keys share a scale
Options = dict[str, Any]


def options_of(
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    dropout_p: float,
    scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> Options:
    return {
        "cu_seqlens_q": cu_seqlens_q,
        "cu_seqlens_k": cu_seqlens_k,
        "dropout": dropout_p,
        "scale": scale,
        "causal": causal,
        "window": window_of(window_size),
        "softcap": cap_of(softcap),
        "alibi_slopes": alibi_slopes,
    }


def over_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    block_table: Tensor | None,
    max_seqlen_k: int,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    **more: Any,
) -> Any:
    """Packed queries over pages, or over a part of each sequence's keys. `more` is for `decode`."""
    options = options | more
    cu_seqlens_k = options.pop("cu_seqlens_k")
    if options.pop("dropout"):
        raise InvalidArgument(
            "block_table, seqused_k and leftpad_k are for inference; expected dropout_p=0 with them"
        )
    if cu_seqlens_k is None and (seqused_k is None or block_table is None):
        raise InvalidArgument("without cu_seqlens_k, both block_table and seqused_k are needed")
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    if block_table is None:
        starts = cu_seqlens_k[:-1]
        if leftpad_k is not None:
            starts, lengths = starts + leftpad_k, lengths - leftpad_k
        block_table, k, v = pages_of_one_row(starts, max_seqlen_k), k.unsqueeze(1), v.unsqueeze(1)
    elif leftpad_k is not None:
        raise InvalidArgument("leftpad_k cannot be used with a block_table")
    return decode_any_cache(q, k, v, options | {"page_table": block_table, "lengths": lengths})


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    block_table: Tensor | None = None,
    max_seqlen_k: int = 0,
    seqused_k: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    **more: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """`out`, `lse` and `rng_state`, outside autograd."""
    if block_table is None and seqused_k is None and leftpad_k is None:
        out, lse, seed = single_passes.forward(q, k, v, options)
    else:
        cache = block_table, max_seqlen_k, seqused_k, leftpad_k
        with torch.no_grad():
            out, lse = over_cache(q, k, v, options, *cache, return_lse=True, **more)
        seed = q.new_empty(2, dtype=torch.int64)
    return out, infinite_if_empty(lse), seed


@torch.no_grad()
def signed_weights(
    q: Tensor, k: Tensor, seed: Tensor, options: Options, longest: Sequence[int] | None
) -> Tensor:
    """`S_dmask`: [batch, head, query, key], negative where dropped. `longest` is for packed rows.

    The kernels store no weights, but values that are one-hot show a block of them at a time.
    """
    seq_q, seq_k = (q.shape[1], k.shape[1]) if longest is None else longest
    cu_seqlens_q, cu_seqlens_k = options["cu_seqlens_q"], options["cu_seqlens_k"]
    if cu_seqlens_k is None:
        batch, keys = q.shape[0], torch.arange(seq_k, device=q.device)
    else:
        batch, keys = len(cu_seqlens_k) - 1, places_of(len(k), cu_seqlens_k)[1]
    sides = [-(-x // BLOCK) * BLOCK for x in (seq_q, seq_k)]
    result = q.new_zeros(batch, q.shape[-2], *sides)
    q, k, greatest = q.float(), k.float(), q.new_zeros((), dtype=torch.float32)
    undropped: Options = options | {"dropout": 0.0}
    unmasked = {name: options[name] for name in ("cu_seqlens_q", "cu_seqlens_k", "dropout")}
    for first in range(sides[1] - BLOCK, -1, -BLOCK):
        chosen = keys[:, None, None] == torch.arange(first, first + BLOCK, device=q.device)
        v = chosen.expand(*k.shape[:-1], BLOCK).float()
        weights = attention(q, k, v, **undropped)
        kept, _ = single_passes.seeded(torch.zeros_like(q), k, v, seed, unmasked)
        # The original stores each block relative to the greatest weight from there to the end.
        greatest = torch.maximum(greatest, weights.amax(-1, keepdim=True))
        block = (torch.where(kept > 0, weights, -weights) / greatest).nan_to_num(0)
        into = result[..., first : first + BLOCK].transpose(1, 2)
        if cu_seqlens_q is None:
            into[:, :seq_q] = block
        else:
            sequence, row, used = places_of(len(q), cu_seqlens_q)
            into[sequence[used], row[used]] = block[used].to(into.dtype)
    return result
