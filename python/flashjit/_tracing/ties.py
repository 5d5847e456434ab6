"""The installed PyTorch's slopes at ties, which differ between its versions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _slope(function: Callable[[Tensor, Tensor], Any]) -> float:
    """Calls the node itself: autograd's engine would start threads, which a fork loses."""
    with torch.inference_mode(False), torch.enable_grad():
        one = torch.ones((), dtype=torch.float32, device="cpu")
        slopes = function(one.clone().requires_grad_(), one).grad_fn(one)
    return float((slopes[0] if isinstance(slopes, tuple) else slopes).detach())


# Where these are false, the first operand has the whole slope.
FMIN_SHARES = _slope(torch.fmin) == 0.5
CLAMP_SHARES_WITH_TENSORS = _slope(torch.clamp_min) == 0.5
CLAMP_IS_FLAT_AT_NUMBERS = _slope(lambda x, _: x.clamp_min(1)) == 0
