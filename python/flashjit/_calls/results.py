"""What `attention` and `decode` return."""

from typing import Any

from torch import Tensor

from flashjit._calls.prepared import Results
from flashjit._calls.residuals import with_residual


def with_row_numbers(out: Tensor, given: Results, return_lse: bool) -> tuple[Any, ...]:
    """`out`, and after it the numbers for each row that were asked for."""
    if return_lse:
        return out, with_residual(given[1], given[2]), *given[3:]
    return out, *given[3:]
