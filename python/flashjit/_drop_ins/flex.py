"""PyTorch's flex_attention."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import noop_mask

from flashjit._calls.block_lists import BlockLists, is_block_size
from flashjit._drop_ins.block_mask import LazyBlockMask
from flashjit._drop_ins.compatible import MaskMod, attend_heads_first, element_of, warn_of_hint
from flashjit._errors import InvalidArgument
from flashjit._native.library import MAX_LENGTH

# What a BlockMask's lists say. First [batch, head, row, column]: 1 for a partial block and 2 for a
# full one. Then, if it can have full ones, [batch, head, 1, 3]: their least and greatest kv - q,
# and their greatest kv.
_Blocks = tuple[Tensor, Tensor | None]
# What was last read from each of PyTorch's BlockMasks, with the state of the lists it came from.
_tables: weakref.WeakKeyDictionary[Any, tuple[list[Tensor], list[tuple[int, int]], _Blocks]]
_tables = weakref.WeakKeyDictionary()


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Any] | None = None,
    block_mask: Any = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: Any = None,
) -> Any:
    """As `torch.nn.attention.flex_attention.flex_attention`, and needs no `torch.compile`.

    Tensors are [batch, head, seq, dim]. `block_mask` is PyTorch's `BlockMask`, or comes from
    `flashjit.create_block_mask`.
    """
    of_q, of_k = query.shape, key.shape
    if len(of_q) != 4 or len(of_k) != 4 or (of_q[1] != of_k[1] and not enable_gqa):
        raise InvalidArgument(
            f"query has the shape {list(of_q)} and key {list(of_k)}; expected [batch, head, seq, "
            "dim], with equal heads unless enable_gqa=True"
        )
    if of_k[0] == 1 and of_q[0] != 1:
        key, value = key.expand(of_q[0], -1, -1, -1), value.expand(of_q[0], -1, -1, -1)
    if return_aux is not None and return_lse:
        raise InvalidArgument("give return_aux or return_lse, not both")
    if kernel_options:
        warn_of_hint("kernel_options")
    with_lse = return_lse if return_aux is None else return_aux.lse
    with_max = return_aux is not None and return_aux.max_scores
    result = attend_heads_first(
        query,
        key,
        value,
        scale=scale,
        score_mod=score_mod,
        return_lse=with_lse,
        return_max_score=with_max,
        **({} if block_mask is None else options_of(block_mask, query, of_k[2])),
    )
    if return_aux is None:
        return result
    from torch.nn.attention.flex_attention import AuxOutput

    if not (with_lse or with_max):
        return result, AuxOutput()
    return result[0], AuxOutput(result[1] if with_lse else None, result[-1] if with_max else None)


def options_of(block_mask: Any, query: Tensor, seq_k: int) -> dict[str, Any]:
    """A BlockMask as options of `attention`: its own lists, if the kernels can take them."""
    _check(block_mask, query, seq_k)
    rows, columns = block_mask.BLOCK_SIZE
    if _is_its_function(block_mask) or not (is_block_size(rows) and is_block_size(columns)):
        return {"mask_mod": mask_of(block_mask, query, seq_k)}
    blocks = -(-query.shape[2] // rows), -(-seq_k // columns)
    lists = _fitted(block_mask.kv_indices, block_mask.kv_num_blocks, *blocks)
    if block_mask.full_kv_num_blocks is not None:
        lists += _fitted(block_mask.full_kv_indices, block_mask.full_kv_num_blocks, *blocks)
    return {
        "mask_mod": None if block_mask.mask_mod is noop_mask else block_mask.mask_mod,
        "indices": BlockLists(*lists),
        "block_size": (rows, columns),
    }


def _fitted(indices: Tensor, counts: Tensor, rows: int, columns: int) -> tuple[Tensor, ...]:
    """With all axes, and cut to the call's blocks, which are fewer after `seq_lengths` was set."""
    if indices.ndim < 4:
        missing = (None,) * (4 - indices.ndim)
        indices, counts = indices[missing], counts[missing]
    if indices.shape[2] > rows:
        indices, counts = indices[:, :, :rows], counts[:, :, :rows]
    if indices.shape[3] > columns:
        indices = torch.where(indices < columns, indices, -1)
    if torch.is_grad_enabled() and not torch.compiler.is_compiling() and counts.is_inference():
        return indices.clone(), counts.clone()  # autograd cannot save them
    return indices, counts


def _is_its_function(block_mask: Any) -> bool:
    return isinstance(block_mask, LazyBlockMask) and block_mask.is_its_function()


def _check(block_mask: Any, query: Tensor, seq_k: int) -> None:
    if not hasattr(block_mask, "mask_mod"):
        raise InvalidArgument(
            f"block_mask is a {type(block_mask).__name__}; expected the result of create_block_mask"
        )
    batch, heads, seq_q, _ = query.shape
    shape = (1, 1, *block_mask.shape)[-4:]
    if (
        (shape[0] != 1 and shape[0] != batch)
        or (shape[1] != 1 and shape[1] != heads)
        or shape[2] != seq_q
        or shape[3] != seq_k
    ):
        raise InvalidArgument(
            f"block_mask was made for the shape {list(shape)}, but the scores have "
            f"{[batch, heads, seq_q, seq_k]}; make a new one"
        )
    if getattr(block_mask.mask_mod, "__name__", "") == "_sliced_mask_mod_error":
        raise InvalidArgument(
            "block_mask is a slice, which has no mask_mod; set one that adds the slice's offset to "
            "the query's index"
        )


def mask_of(block_mask: Any, query: Tensor, seq_k: int) -> MaskMod:
    """A BlockMask as one function, which looks its blocks up in a dense table."""
    _check(block_mask, query, seq_k)
    if _is_its_function(block_mask):
        return block_mask.mask_mod
    table, reach = _blocks_of(block_mask)
    state_of = element_of(table)
    row, column = (_block_number(size) for size in block_mask.BLOCK_SIZE)

    def mask_mod(b: Any, h: Any, q: Any, kv: Any) -> Any:
        """As in PyTorch's kernels, the function cuts only the blocks that are listed as partial."""
        state = state_of(b, h, row(q), column(kv))
        if reach is None:
            return (state > 0) & block_mask.mask_mod(b, h, q, kv)
        # The limits hold in every full block. Spelling them out keeps the function's band.
        limit, first = element_of(reach), 0 * b
        is_full = (
            (state > 1)
            & (kv - q >= limit(b, h, 0, first))
            & (kv - q <= limit(b, h, 0, first + 1))
            & (kv <= limit(b, h, 0, first + 2))
        )
        return (state > 0) & (is_full | block_mask.mask_mod(b, h, q, kv))

    return mask_mod


def _block_number(size: int) -> Callable[[Any], Any]:
    """The size reaches the kernel at run time, when a shift is far cheaper than a division."""
    shift = size.bit_length() - 1
    return (lambda index: index >> shift) if size == 1 << shift else (lambda index: index // size)


def _blocks_of(block_mask: Any) -> _Blocks:
    lists = [block_mask.kv_num_blocks, block_mask.kv_indices]
    if block_mask.full_kv_num_blocks is not None:
        lists += [block_mask.full_kv_num_blocks, block_mask.full_kv_indices]
    sizes = block_mask.shape[-1], block_mask.BLOCK_SIZE
    # A graph has to follow later changes of the lists, and inference tensors do not count theirs.
    if (
        torch.compiler.is_compiling()
        or any(x.is_inference() for x in lists)
        or (lists[0].is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return _read_lists(lists, *sizes)
    state = [(id(x), x._version) for x in lists]
    known = _tables.get(block_mask)
    if known is None or known[1] != state:
        with torch.inference_mode(False):  # a later call may have to save it for its backward pass
            known = _tables[block_mask] = lists, state, _read_lists(lists, *sizes)
    return known[2]


def _read_lists(lists: list[Tensor], keys: int, block: tuple[int, int]) -> _Blocks:
    columns = -(-keys // block[1])
    table = lists[0].new_zeros((*lists[0].shape, columns + 1), dtype=torch.int8)
    for state, (counts, indices) in enumerate(zip(lists[::2], lists[1::2], strict=True), start=1):
        used = torch.arange(indices.shape[-1], device=counts.device) < counts[..., None]
        # Unused entries go to a spare column.
        table = table.scatter(
            -1, torch.where(used, indices, columns).clamp(0, columns).long(), state
        )
    table = table[(None,) * (4 - table.ndim)][..., :columns]
    return table, _reach(table > 1, block) if len(lists) > 2 and table.numel() else None


def _reach(is_full: Tensor, block: tuple[int, int]) -> Tensor:
    first_q, first_kv = (
        torch.arange(count, dtype=torch.int32, device=is_full.device) * size
        for count, size in zip(is_full.shape[2:], block, strict=True)
    )
    diagonal = first_kv - first_q[:, None]
    least, greatest, last = (
        torch.where(is_full, x, -MAX_LENGTH).amax((2, 3))
        for x in (block[0] - 1 - diagonal, diagonal + block[1] - 1, first_kv + block[1] - 1)
    )
    return torch.stack((-least, greatest, last), -1)[:, :, None]
