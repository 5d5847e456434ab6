"""The function that says what a GPU does for a call."""

from typing import Any

import torch
from torch import Tensor

from flashjit._calls import attention_checks, checks
from flashjit._calls.attention import attention
from flashjit._calls.block_lists import BlockLists
from flashjit._calls.passes import ATTENTION
from flashjit._calls.prepared import trained_places
from flashjit._calls.prepared_mask import check_prepared_mask
from flashjit._drop_ins.flex import options_of
from flashjit._errors import InvalidArgument
from flashjit._explanation import Explanation, explanation_of
from flashjit._native.explanation import read_by_mask, report
from flashjit._native.memory import on_host
from flashjit._pytorch import lazy, routes

_DECIDING = ("cu_seqlens_q", "cu_seqlens_k", *BlockLists._fields)


def _architecture(device: torch.device) -> str:
    major, minor = torch.cuda.get_device_capability(device) if device.type == "cuda" else (9, 0)
    return f"sm_{major}{minor}{'a' if (major, minor) == (9, 0) else ''}"


def _with_block_mask(options: dict[str, Any], block_mask: Any, q: Any, k: Any) -> dict[str, Any]:
    if options.get("layout", "bhsd") != "bhsd":
        raise InvalidArgument(f"layout is {options['layout']!r}; expected 'bhsd' with a block_mask")
    for name in ("mask_mod", "indices", "block_size"):
        if options.get(name) is not None:
            raise InvalidArgument(f"both block_mask and {name} are given; expected one of them")
    checks.check_tensor(q, "q", 4, checks.AXES["bhsd"], None)
    checks.check_tensor(k, "k", 4, checks.AXES["bhsd"], q.device)
    return options | options_of(block_mask, q, k.shape[2]) | {"layout": "bhsd"}


def explain(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    arch: str | None = None,
    block_mask: Any = None,
    **options: Any,
) -> Explanation:
    """What a GPU does for `attention(q, k, v, **options)`. It runs nothing, and needs no GPU.

    Args:
        arch: such as "sm_80". By default that of q's GPU, or else "sm_90a".
        block_mask: as `flex_attention` takes it. The layout is then "bhsd".
    """
    if arch is not None and not (isinstance(arch, str) and arch.isprintable()):
        raise InvalidArgument(f"arch is {arch!r}; expected a name such as 'sm_90a'")
    if block_mask is not None:
        options = _with_block_mask(options, block_mask, q, k)
    if (mask := options.get("prepared_mask")) is not None:
        check_prepared_mask(mask)
    plain, given, numbers = routes.from_keywords(
        ATTENTION, attention, {"q": q, "k": k, "v": v, **options}
    )
    given = lazy.all_resolved(given, ATTENTION.names)
    checked, tensors = attention_checks.checked(ATTENTION.options(*plain), given)
    wanted = attention_checks.gradients(checked, tensors, trained_places(tensors))
    entry, device, sizes, bindings = attention_checks.request_of(
        (checked, tensors, numbers), wanted
    )

    named = zip(attention_checks.MEMBERS, tensors, strict=False)
    members = {name: on_host(x) for name, x in named if name in _DECIDING and x is not None}
    if "cu_seqlens_q" in members:
        members.setdefault("cu_seqlens_k", members["cu_seqlens_q"])
    input_names, scalar_names = read_by_mask(entry)
    inputs = {name: on_host(tensors[bindings.inputs[name].place]) for name in input_names}
    scalars = {name: bindings.scalars[name] for name in scalar_names}
    arch = _architecture(device) if arch is None else arch
    is_prepared = mask is not None and mask._table is not None
    return explanation_of(
        report(entry, sizes[:5], arch, members, inputs, scalars, is_prepared), arch
    )
