"""A trained model's activations, from a safetensors file."""

from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

OPERANDS = ("q", "k", "v", "dout")
_LARGEST_HEAD_DIM = 256  # that FlashAttention-2 takes


@dataclass(frozen=True)
class Layer:
    name: str
    tensors: tuple[Tensor, ...] = field(compare=False)  # OPERANDS, each [1, tokens, heads, size]

    def __str__(self) -> str:
        return f"layer {self.name}"


def _layer(name: str, tensors: dict[str, Tensor]) -> Layer:
    keys = [f"{name}.{operand}" for operand in OPERANDS]
    for key in keys:
        if (x := tensors.get(key)) is None:
            raise ValueError(f"it lacks {key}")
        if x.dim() != 4 or len(x) != 1 or x.numel() == 0:
            raise ValueError(f"{key} is {list(x.shape)}; expected [1, tokens, heads, size]")
        if x.dtype not in (torch.bfloat16, torch.float16) or x.dtype != tensors[keys[0]].dtype:
            raise ValueError(f"{key} is {x.dtype}; expected a layer all in bf16 or all in fp16")
        if not x.isfinite().all():
            raise ValueError(f"{key} holds a NaN or an infinity")
    q, k, v, dout = (tensors[key] for key in keys)
    _, tokens, heads, size = q.shape
    grouped = k.shape == v.shape == (1, tokens, k.shape[2], size) and heads % k.shape[2] == 0
    if not grouped or dout.shape != q.shape:
        shapes = ", ".join(f"{key} is {list(tensors[key].shape)}" for key in keys)
        raise ValueError(f"{shapes}; expected one shape, but for heads of k and v that divide q's")
    if size % 8 or size > _LARGEST_HEAD_DIM:
        raise ValueError(
            f"{keys[0]} has a head size of {size}; expected a multiple of 8, "
            f"up to {_LARGEST_HEAD_DIM}"
        )
    return Layer(name, (q, k, v, dout))


def read_layers(path: Path) -> list[Layer]:
    """Raises a ValueError that names what is wrong with the file."""
    from safetensors import SafetensorError  # only this grid needs the package
    from safetensors.torch import load_file

    try:
        tensors = load_file(path)
    except (OSError, SafetensorError) as error:
        raise ValueError(f"it cannot be read as safetensors: {error}") from None
    parts = (key.rpartition(".") for key in tensors)
    names = {name for name, dot, operand in parts if dot and operand in OPERANDS}
    if not names:
        raise ValueError("it has no tensors named LAYER.q, LAYER.k, LAYER.v and LAYER.dout")
    return [_layer(name, tensors) for name in sorted(names, key=lambda x: (len(x), x))]
