"""A mask's table, kept for many calls, and the tests of whether it is still that mask's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashjit._calls.checks import Tensors
from flashjit._errors import InvalidArgument
from flashjit._native.launch import MaskTable


class Source(NamedTuple):
    """A tensor that the table was made from. Holding it keeps its address from being reused."""

    name: str
    place: int
    given: Tensor
    version: int
    seen: Tensor  # by the library, which may be a converted copy

    def is_given_as(self, x: Any) -> bool:
        return x is self.given or same_memory(x, self.given)

    def is_unchanged(self) -> bool:
        return bool(self.given._version == self.version)


def same_memory(x: Any, y: Tensor) -> bool:
    return (
        isinstance(x, Tensor)
        and x.data_ptr() == y.data_ptr()
        and (x.shape, x.stride(), x.dtype) == (y.shape, y.stride(), y.dtype)
    )


def _is_capturing(q: Tensor) -> bool:
    return q.is_cuda and torch.cuda.is_current_stream_capturing()


class PreparedMask:
    """What `flashjit.prepare_mask` gives, and `flashjit.attention` takes as `prepared_mask`."""

    def __init__(self) -> None:
        """Without a table, each call works on the mask itself."""
        self._table: MaskTable | None = None
        self._sources: list[Source] = []
        self._captured = False

    def _fill(self, table: MaskTable, sources: list[Source]) -> None:
        self._table, self._sources = table, sources
        self._captured = _is_capturing(table.memory)

    def _substituted(self, tensors: Tensors) -> Tensors:
        """A call's plain tensors, with the mask's as the library saw them, or a refusal."""
        if self._table is None or not isinstance(tensors[0], Tensor):
            return tensors
        if tensors[0].device != self._table.memory.device:
            raise InvalidArgument(
                f"prepared_mask is on {self._table.memory.device}, but q is on {tensors[0].device}"
            )
        results = list(tensors)
        for source in self._sources:
            if source.place >= len(tensors) or not source.is_given_as(tensors[source.place]):
                raise InvalidArgument(
                    f"prepared_mask was made with {source.name} that this call does not have; "
                    "expected the same mask_mod, with the very same tensors"
                )
            if not source.is_unchanged():
                raise InvalidArgument(
                    f"prepared_mask is stale: it was made with {source.name} that has been changed "
                    "in place since; call prepare_mask again"
                )
            if source.seen is not source.given:
                results[source.place] = source.seen
        return tuple(results)

    def _table_for(self, tensors: Tensors) -> MaskTable | None:
        """None unless it suits these tensors, which hooks may have moved since the forward pass.

        A replay would not notice that a table from outside its graph is stale, and one from inside
        is not filled before a replay.
        """
        suits = self._captured == _is_capturing(tensors[0]) and all(
            x.is_unchanged()
            and (tensors[x.place] is x.seen or same_memory(tensors[x.place], x.seen))
            for x in self._sources
        )
        return self._table if suits else None


def check_prepared_mask(mask: Any) -> None:
    if not isinstance(mask, PreparedMask):
        raise InvalidArgument(
            f"prepared_mask is a {type(mask).__name__}; expected the result of prepare_mask"
        )
