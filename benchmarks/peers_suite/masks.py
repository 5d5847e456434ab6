"""The masks of the grid `masks`, written as their users write them, for any square length."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

MaskMod = Callable[..., Tensor]
_FRAMES = 16
_CHUNK_ROWS = 1024
_FLEX_BLOCK = 128


class Extents(NamedTuple):
    batch: int
    heads: int
    tokens: int
    device: str


class Mask(NamedTuple):
    mask_mod: MaskMod
    block_size: int = _FLEX_BLOCK
    indices: Tensor | None = None  # if it is given as lists of blocks
    dense: Tensor | None = None  # if it is given as a tensor


def _neighbourhood(side: int, pixel: Callable[[Tensor], tuple[Tensor, Tensor]]) -> Mask:
    """NATTEN's: 13 x 13 pixels round a centre that is clamped to the image."""
    kernel = 13

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        (q_x, q_y), (kv_x, kv_y) = pixel(q), pixel(kv)
        centre_x = q_x.clamp(kernel // 2, side - 1 - kernel // 2)
        centre_y = q_y.clamp(kernel // 2, side - 1 - kernel // 2)
        return ((centre_x - kv_x).abs() <= kernel // 2) & ((centre_y - kv_y).abs() <= kernel // 2)

    return Mask(mask_mod)


def _natten_tiled(extents: Extents) -> Mask:
    side, tile = math.isqrt(extents.tokens), 8

    def pixel(index: Tensor) -> tuple[Tensor, Tensor]:
        number, offset = index // (tile * tile), index % (tile * tile)
        x = number // (side // tile) * tile + offset // tile
        return x, number % (side // tile) * tile + offset % tile

    return _neighbourhood(side, pixel)


def _natten_morton(extents: Extents) -> Mask:
    def even_bits(x: Tensor) -> Tensor:
        x = x & 0x55555555
        x = (x | (x >> 1)) & 0x33333333
        x = (x | (x >> 2)) & 0x0F0F0F0F
        x = (x | (x >> 4)) & 0x00FF00FF
        return (x | (x >> 8)) & 0x0000FFFF

    return _neighbourhood(math.isqrt(extents.tokens), lambda i: (even_bits(i), even_bits(i >> 1)))


def _block_diffusion(extents: Extents) -> Mask:
    """The noised tokens come before their clean ones."""
    half, size = extents.tokens // 2, 32

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        q_clean, kv_clean = q >= half, kv >= half
        q_block = torch.where(q_clean, (q - half) // size, q // size)
        kv_block = torch.where(kv_clean, (kv - half) // size, kv // size)
        own = (q_block == kv_block) & (q_clean == kv_clean)
        earlier = (q_block > kv_block) & kv_clean & ~q_clean
        return own | earlier | ((q_block >= kv_block) & kv_clean & q_clean)

    return Mask(mask_mod)


def _sliding_tiles(extents: Extents) -> Mask:
    """A video of 8 x 4 x 4 tiles, each of which sees 3 x 3 x 3."""
    frames, rows, columns, window = 8, 4, 4, 3
    size = extents.tokens // (frames * rows * columns)

    def tile_of(index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        tile = index // size
        return tile // (rows * columns), tile % (rows * columns) // columns, tile % columns

    def near(q: Tensor, kv: Tensor, count: int) -> Tensor:
        return (q.clamp(window // 2, count - 1 - window // 2) - kv).abs() <= window // 2

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        (q_t, q_y, q_x), (kv_t, kv_y, kv_x) = tile_of(q), tile_of(kv)
        return near(q_t, kv_t, frames) & near(q_y, kv_y, rows) & near(q_x, kv_x, columns)

    return Mask(mask_mod)


def _radial(extents: Extents) -> Mask:
    """The window within a frame halves as the distance in time doubles. All see the first frame."""
    size = extents.tokens // _FRAMES

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        apart = (q // size - kv // size).abs()
        factor = torch.where(apart < 2, 1, torch.where(apart < 4, 2, torch.where(apart < 8, 4, 8)))
        return (((q % size - kv % size).abs() + 1) * factor <= size) | (kv < size)

    return Mask(mask_mod)


def _dilated(extents: Extents) -> Mask:
    window, dilation = extents.tokens // 16, 2

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        distance = (q - kv).abs()
        return (distance <= window) & (distance % dilation == 0)

    return Mask(mask_mod)


def _image_spans(extents: Extents) -> Mask:
    """Causal documents, in which the tokens of an image all see each other."""
    positions = torch.arange(extents.tokens, device=extents.device)
    ends = torch.tensor([0.11, 0.36, 0.43, 0.74], device=extents.device) * extents.tokens
    document = (positions[:, None] >= ends).sum(-1).int()
    period, size = extents.tokens * 3 // 37, extents.tokens // 28
    image = torch.where(positions % period < size, positions // period, -1).int()

    def mask_mod(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        same_image = (image[q] == image[kv]) & (image[q] >= 0)
        return (document[q] == document[kv]) & ((q >= kv) | same_image)

    return Mask(mask_mod)


def _random(extents: Extents, *shape: int) -> Tensor:
    generator = torch.Generator(extents.device).manual_seed(0)
    return torch.rand(shape, generator=generator, device=extents.device)


def _tenth_of_blocks(extents: Extents, size: int) -> Mask:
    blocks = extents.tokens // size
    order = _random(extents, extents.batch, extents.heads, blocks, blocks).argsort()
    indices = order[..., : max(blocks // 10, 1)]
    listed = torch.zeros_like(order, dtype=torch.bool).scatter_(-1, indices, True)
    return Mask(lambda b, h, q, kv: listed[b, h, q // size, kv // size], size, indices.int())


def _boolean(extents: Extents) -> Mask:
    dense = _random(extents, extents.batch, 1, extents.tokens, extents.tokens) < 0.5
    return Mask(lambda b, h, q, kv: dense[b, 0, q, kv], dense=dense)


FUNCTIONS: dict[str, Callable[[Extents], Mask]] = {
    "natten_tiled": _natten_tiled,
    "natten_morton": _natten_morton,
    "block_diffusion": _block_diffusion,
    "sliding_tiles": _sliding_tiles,
    "radial": _radial,
    "dilated": _dilated,
    "image_spans": _image_spans,
}
LISTS: dict[str, Callable[[Extents], Mask]] = {
    "blocks128": lambda extents: _tenth_of_blocks(extents, 128),
    "blocks64": lambda extents: _tenth_of_blocks(extents, 64),
}
BOOLEAN = "boolean"
MASKS = {**FUNCTIONS, **LISTS, BOOLEAN: _boolean}


def _ordered(listed: Tensor) -> tuple[Tensor, Tensor]:
    return listed.sum(-1).int(), listed.int().argsort(descending=True, stable=True).int()


def block_mask(mask: Mask, extents: Extents) -> Any:
    """What PyTorch's `create_block_mask` gives, without its gigabytes of temporaries."""
    from torch.nn.attention.flex_attention import BlockMask

    size, blocks = mask.block_size, extents.tokens // mask.block_size
    if mask.indices is not None:
        listed = mask.indices.new_zeros((*mask.indices.shape[:-1], blocks))
        listed.scatter_(-1, mask.indices.long(), 1)
        return BlockMask.from_kv_blocks(*_ordered(listed * 0), *_ordered(listed), BLOCK_SIZE=size)
    positions = torch.arange(extents.tokens, device=extents.device)
    seen = torch.cat(
        [
            mask.mask_mod(0, 0, rows[:, None], positions).view(-1, size, blocks, size).sum((1, 3))
            for rows in positions.split(_CHUNK_ROWS)
        ]
    )[None, None]
    full = seen == size * size
    return BlockMask.from_kv_blocks(
        *_ordered((seen > 0) & ~full), *_ordered(full), BLOCK_SIZE=size, mask_mod=mask.mask_mod
    )
