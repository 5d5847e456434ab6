"""Bad arguments are refused by name."""

import math
from typing import Any

import pytest
import torch

import flashjit

X = torch.zeros(2, 5, 4, 64, dtype=torch.bfloat16)
PACKED = {"q": X[0], "k": X[0], "v": X[0], "cu_seqlens_q": torch.tensor([0, 5])}

REFUSED: list[tuple[dict[str, Any], str]] = [
    ({"q": [1.0]}, "q is a list; expected a tensor"),
    ({"k": X[0]}, r"k has the shape \[5, 4, 64\]; expected \[batch, seq, head, dim\]"),
    ({"v": X.to("meta")}, "v is on meta, but q is on cpu"),
    ({"k": X.half()}, "torch.bfloat16, torch.float16 and torch.bfloat16"),
    (dict.fromkeys("qkv", X.double()), "torch.float64; expected all to be bfloat16"),
    ({"q": X[..., :62]}, "q has the head size 62 and k 64"),
    (dict.fromkeys("qkv", X.repeat(1, 1, 1, 10)), "head_dim is 640; expected .* to 5"),
    ({"k": X[:, :, :3], "v": X[:, :, :3]}, "kv_heads is 3; expected a divisor of the 4"),
    ({"k": X[:, :, :0], "v": X[:, :, :0]}, r"k has the shape \[2, 5, 0, 64\]"),
    ({"v": X[:, :4]}, r"v has the shape \[2, 4, 4, 64\]; expected \[2, 5, 4, 64\]"),
    ({"k": X[:1], "v": X[:1]}, r"k has the shape \[1, 5, 4, 64\]"),
    ({"layout": "sbhd"}, "layout is 'sbhd'; expected one of"),
    ({"causal": "top_left"}, "causal is 'top_left'; expected True or False"),
    ({"window": 128}, r"window is 128; expected \(left, right\)"),
    ({"window": (-2, 0)}, r"window is \(-2, 0\)"),
    ({"window": (1.5, 0)}, r"window is \(1.5, 0\)"),
    ({"scale": math.nan}, "scale is nan; expected a finite number"),
    ({"scale": torch.ones(())}, "scale is a Tensor; expected a number"),
    ({"softcap": -1}, "softcap is -1; expected a positive number"),
    ({"dropout": 1.0}, "dropout is 1; expected at least 0 and less than 1"),
    ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes has the shape \[3\]; expected \[4\]"),
    ({"bias": torch.ones(2, 5, 5)}, r"bias has the shape \[2, 5, 5\], which does not broadcast"),
    ({"bias": torch.ones(5, 5) > 0}, "bias has the type torch.bool.*mask_mod"),
    ({"sinks": torch.ones(5)}, r"sinks is torch.float32 of shape \[5\]; expected .* \[4\]"),
    ({"mask_mod": torch.ones(5, 5)}, "mask_mod is a Tensor; expected the function"),
    ({"mask_mod": lambda b, h, q, kv: q - kv}, "mask_mod returns a number"),
    ({"softmax": "fast"}, "softmax is 'fast'; expected one of"),
    ({"backward_form": "both"}, "backward_form is 'both'"),
    ({"config": {"stages": 1.5}}, "config is .*expected a dict of names and 32-bit integers"),
    ({"config": {"forward.absent": 1}}, "forward.absent(?!.*32-bit)"),
    ({**PACKED, "cu_seqlens_q": None, "layout": "thd"}, "'thd' needs cu_seqlens_q"),
    ({**PACKED, "layout": "bhsd"}, "cu_seqlens describe the layout 'thd'"),
    ({**PACKED, "cu_seqlens_q": torch.zeros(2)}, "cu_seqlens_q is torch.float32"),
    ({**PACKED, "q": X[0, :3]}, "give cu_seqlens_k too"),
    ({**PACKED, "cu_seqlens_k": torch.tensor([0, 2, 5])}, "cu_seqlens_k has 3 entries; expected 2"),
    ({**PACKED, "bias": torch.ones(5, 5)}, "bias needs the layout 'bshd' or 'bhsd'"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[text for _, text in REFUSED])
def test_attention_refuses(changes: dict[str, Any], message: str) -> None:
    arguments: dict[str, Any] = {"q": X, "k": X, "v": X, **changes}
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.attention(**arguments)


@pytest.mark.gpu
def test_the_gpu_refuses_tensors_on_the_cpu() -> None:
    x = X.cuda()
    with pytest.raises(flashjit.InvalidArgument, match="bias is on cpu, but q is on cuda:0"):
        flashjit.attention(x, x, x, bias=torch.ones(5, 5))


def test_merge_refuses_parts_that_do_not_match() -> None:
    lse = torch.zeros(2, 4, 5)
    with pytest.raises(ValueError, match="2 outs and 1 lses"):
        flashjit.merge([X, X], [lse])
    with pytest.raises(ValueError, match=r"lses\[1\].*expected floats of shape \[2, 4, 5\]"):
        flashjit.merge([X, X], [lse, lse.mT])
