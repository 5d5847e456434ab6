"""PyTorch's create_block_mask, with a BlockMask that makes its lists only if they are read."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as original
from torch.nn.attention.flex_attention import BlockMask

from flashjit._errors import InvalidArgument

_AT_HAND = ("seq_lengths", "BLOCK_SIZE", "mask_mod")
# The lists, and whatever else this version of PyTorch derives with them.
_DERIVED = tuple(name for name in BlockMask.__annotations__ if name not in _AT_HAND)
_KEYWORDS = tuple(inspect.signature(original.create_block_mask).parameters)
_LISTS = ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices")
_LISTS_BY_KEY = ("q_num_blocks", "q_indices", "full_q_num_blocks", "full_q_indices")

# The arguments of `create_block_mask`, and each method that was then called, with its argument.
_Recipe = tuple[dict[str, Any], tuple[tuple[str, Any], ...]]


def create_block_mask(
    mask_mod: Callable[..., Any],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """As PyTorch's function, but the lists of blocks are not made until they are read.

    `flashjit.flex_attention` does not read them: it needs only `mask_mod`.
    """
    if not callable(mask_mod):
        raise InvalidArgument(f"mask_mod is a {type(mask_mod).__name__}; expected a function")
    block = tuple(BLOCK_SIZE) if isinstance(BLOCK_SIZE, (tuple, list)) else (BLOCK_SIZE,) * 2
    if len(block) != 2 or block[0] < 1 or block[1] < 1:
        raise InvalidArgument(f"BLOCK_SIZE is {BLOCK_SIZE}; expected one or two positive integers")
    arguments = {
        "mask_mod": mask_mod,
        "B": B,
        "H": H,
        "Q_LEN": Q_LEN,
        "KV_LEN": KV_LEN,
        "device": device,
        "BLOCK_SIZE": block,
        "separate_full_blocks": separate_full_blocks,
        "compute_dq_write_order": compute_dq_write_order,
        "dq_kv_order": dq_kv_order,
    }
    grid = (1 if B is None else B, 1 if H is None else H, -(-Q_LEN // block[0]))
    return LazyBlockMask((arguments, ()), grid, (Q_LEN, KV_LEN), block, mask_mod)


class LazyBlockMask(BlockMask):
    """Its lists are those that PyTorch gives after the same calls."""

    # The inherited methods call this one to make a mask that has lists.
    from_kv_blocks = staticmethod(BlockMask.from_kv_blocks)

    def __init__(
        self, recipe: _Recipe, grid: tuple[int, ...], lengths: Any, block: Any, mask_mod: Any
    ) -> None:
        """`grid` is the shape of `kv_num_blocks`."""
        self._recipe = recipe
        self._grid = grid
        self._has_lists = False
        self._as_made: list[tuple[str, Tensor, int]] = []  # each list, with its version
        self.seq_lengths = lengths
        self.BLOCK_SIZE = block
        self.mask_mod = mask_mod

    def is_its_function(self) -> bool:
        """Whether no list has been replaced or changed in place. A graph could not tell later."""
        if not self._has_lists:
            return not any(name in self.__dict__ for name in _LISTS)
        return (
            not torch.compiler.is_compiling()
            and bool(self._as_made)
            and all(getattr(self, name) is x and _version(x) == v for name, x, v in self._as_made)
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _DERIVED or self._has_lists:
            raise AttributeError(f"a BlockMask has no attribute {name!r}")
        if torch.compiler.is_compiling():
            made = _follow(self._recipe)
        else:
            with torch.inference_mode(False):  # inference tensors have no version
                made = _follow(self._recipe)
            self._as_made = [(x, getattr(made, x), _version(getattr(made, x))) for x in _LISTS]
        for derived in _DERIVED:
            if derived not in self.__dict__:
                setattr(self, derived, getattr(made, derived))
        self._has_lists = True
        return getattr(self, name)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_its_function():
            return (*self._grid[:-1], *self.seq_lengths)
        return (*self.kv_indices.shape[:-2], *self.seq_lengths)

    def to(self, device: torch.device | str) -> BlockMask:
        if not self.is_its_function():
            return super().to(device)
        return self._after("to", device, self._grid, self)

    def __getitem__(self, index: Any) -> BlockMask:
        if not self.is_its_function():
            return super().__getitem__(index)
        entries = index if isinstance(index, tuple) else (index,)
        # PyTorch's versions differ in what a slice keeps, so one slices a mask without data.
        counts = torch.empty(self._grid, dtype=torch.int32, device="meta")
        lists: dict[str, Any] = dict.fromkeys(_LISTS + _LISTS_BY_KEY)
        lists.update(kv_num_blocks=counts, kv_indices=counts[..., None])
        hollow = BlockMask(
            self.seq_lengths, **lists, BLOCK_SIZE=self.BLOCK_SIZE, mask_mod=self.mask_mod
        )[tuple(x.to("meta") if isinstance(x, Tensor) else x for x in entries)]
        kept = tuple(x.clone() if isinstance(x, Tensor) else x for x in entries)
        return self._after("__getitem__", kept, tuple(hollow.kv_num_blocks.shape), hollow)

    def _after(self, method: str, argument: Any, grid: tuple[int, ...], like: Any) -> BlockMask:
        arguments, steps = self._recipe
        recipe = arguments, (*steps, (method, argument))
        return LazyBlockMask(recipe, grid, like.seq_lengths, like.BLOCK_SIZE, like.mask_mod)


def _version(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor._version


def _follow(recipe: _Recipe) -> BlockMask:
    arguments, steps = recipe
    mask = original.create_block_mask(**{x: arguments[x] for x in arguments if x in _KEYWORDS})
    if not arguments["separate_full_blocks"] and mask.full_kv_indices is not None:
        listed = mask.to_dense()
        mask = BlockMask.from_kv_blocks(
            listed.sum(-1, dtype=torch.int32),
            listed.argsort(dim=-1, descending=True, stable=True).int(),
            BLOCK_SIZE=mask.BLOCK_SIZE,
            mask_mod=mask.mask_mod,
            seq_lengths=mask.seq_lengths,
        )
    for method, argument in steps:
        mask = getattr(mask, method)(argument)
    return mask
