"""What PyTorch's FLOP counter counts: the products of plain attention, whatever a mask hides."""

from typing import Any

from torch import Tensor

from flashjit._calls.prepared import Call, Function
from flashjit._pytorch.lazy import is_plain


def _lengths(cu_seqlens: Any, rows: int, batch: int) -> list[Any]:
    """Packed sequences whose boundaries have no values count as equally long."""
    if cu_seqlens is None:
        return [rows] * batch
    return (
        cu_seqlens.diff().tolist() if _has_values(cu_seqlens) else [rows // max(batch, 1)] * batch
    )


def _has_values(tensor: Tensor | None) -> bool:
    return tensor is not None and is_plain(tensor) and not tensor.is_meta


def forward_flops(function: Function, call: Call) -> int:
    """The backward pass has twice as many."""
    sizes = function.steps.measure(function.options(*call[0]), call[1])
    given = dict(zip(function.names, call[1], strict=False))
    of_queries = given["cu_seqlens_q"]
    queries = _lengths(of_queries, sizes.seq_q, sizes.batch)
    if "k" in given:
        of_keys = of_queries if given["cu_seqlens_k"] is None else given["cu_seqlens_k"]
        keys = _lengths(of_keys, sizes.seq_k, sizes.batch)
    elif _has_values(given["lengths"]):
        keys = given["lengths"].tolist()
        if given["k_new"] is not None:
            of_new = of_queries if given["cu_seqlens_new"] is None else given["cu_seqlens_new"]
            rows = given["k_new"].shape[{"thd": 0, "bhsd": 2}.get(sizes.layout, 1)]
            keys = [a + b for a, b in zip(keys, _lengths(of_new, rows, sizes.batch), strict=False)]
    else:
        keys = [sizes.seq_k] * sizes.batch
    pairs = sum(a * b for a, b in zip(queries, keys, strict=False))
    count: int = 2 * sizes.heads * pairs * (sizes.head_dim + sizes.value_head_dim)
    return count
