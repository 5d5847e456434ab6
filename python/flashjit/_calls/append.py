"""Writes keys and values into a cache, each token's to the slot that is named for it."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from flashjit._calls import checks
from flashjit._calls.checks import Descale, Tensors
from flashjit._calls.options import finite_number, one_of
from flashjit._calls.prepared import trained_places
from flashjit._errors import InvalidArgument
from flashjit._native import rows
from flashjit._native.library import DTYPE_CODES
from flashjit._native.memory import aligned
from flashjit._pytorch import lazy
from flashjit._pytorch.routes import is_watched

_NAMES = ("k_new", "v_new", "k_cache", "v_cache", "slot_mapping", "k_descale", "v_descale")
_CACHES = (2, 3)
_ROWS = 3, "[token, kv_head, dim]"
_SHAPES = {
    layout: (_ROWS, _ROWS, (4, cache), (4, cache), (1, "[token]"))
    for layout, cache in (
        ("bshd", "[page, row, kv_head, dim]"),
        ("bhsd", "[page, kv_head, row, dim]"),
    )
}


def _check(tensors: Tensors, layout: str) -> None:
    """What the library cannot see. It refuses all else that is wrong."""
    shapes = _SHAPES[one_of(layout, "layout", _SHAPES)]
    for name, x, (rank, axes) in zip(_NAMES, tensors, shapes, strict=False):
        if x is not None or name[0] != "v":
            checks.check_tensor(x, name, rank, axes, None)
    device = tensors[0].device
    for name, x in zip(_NAMES, tensors, strict=True):
        if not isinstance(x, Tensor):
            continue
        if x.device != device:
            raise InvalidArgument(f"{name} is on {x.device}, but k_new is on {device}")
        if x.dtype not in DTYPE_CODES:
            checks.refuse_fnuz(x.dtype, name)
            raise InvalidArgument(f"{name} has the type {x.dtype}, which flashjit does not know")
    if trained := trained_places(tensors[:4]):
        checks.refuse_gradients("append", tensors, trained)


def _per_head(given: Descale, name: str, k_new: Tensor) -> Tensor | None:
    if given is None:
        return None
    heads = k_new.shape[1]
    if not isinstance(given, Tensor):
        return k_new.new_full((heads,), finite_number(given, name), dtype=torch.float32)
    if given.ndim > 1 or given.numel() not in (1, heads):
        raise InvalidArgument(
            f"{name} has the shape {list(given.shape)}; expected a number, or float32 that "
            f"broadcasts to [kv_heads] = [{heads}]"
        )
    return given.expand(heads)


def _run(*arguments: Any) -> None:
    *tensors, layout, allow_repeats = arguments
    k_new, v_new, k_cache, v_cache, slots, *descales = lazy.all_resolved(tensors, _NAMES, _CACHES)
    new_rows = aligned(k_new), None if v_new is None else aligned(v_new)
    rows.append((*new_rows, k_cache, v_cache, slots.contiguous(), *descales), layout, allow_repeats)


_operator = torch.library.custom_op(
    "flashjit::append",
    _run,
    mutates_args=("k_cache", "v_cache"),
    schema="(Tensor k_new, Tensor? v_new, Tensor(a!) k_cache, Tensor(b!)? v_cache, "
    "Tensor slot_mapping, Tensor? k_descale, Tensor? v_descale, str layout, bool allow_repeats) "
    "-> ()",
)


def append(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k_new: Tensor,
    v_new: Tensor | None,
    slot_mapping: Tensor,
    *,
    layout: str = "bshd",
    k_descale: Descale = None,
    v_descale: Descale = None,
    allow_repeats: bool = False,
) -> None:
    """Writes each token's keys and values into the caches, in place and with one kernel.

    Args:
        k_cache, v_cache: [pages, page size, kv_heads, dim], as for `decode`. MLA has no values.
        k_new, v_new: [tokens, kv_heads, dim], in the caches' type unless that is fp8.
        slot_mapping: int32 or int64 [tokens]: page * page size + row. Negative ones are skipped.
        layout: "bshd", or "bhsd" if the caches have their heads before their rows.
        k_descale, v_descale: what the rows are divided by on their way into an fp8 cache: a
            number, or float32 that broadcasts to [kv_heads].
        allow_repeats: tokens may share a slot, which then holds any mix of them.
    """
    tensors: Tensors = k_new, v_new, k_cache, v_cache, slot_mapping
    _check((*tensors, k_descale, v_descale), layout)
    tensors += _per_head(k_descale, "k_descale", k_new), _per_head(v_descale, "v_descale", k_new)
    options = layout, bool(allow_repeats)
    if torch.compiler.is_compiling() or is_watched() or k_new.is_meta:
        _operator(*tensors, *options)
        return
    _run(*tensors, *options)
    increment_version(tensors[2 : 3 if v_cache is None else 4])
