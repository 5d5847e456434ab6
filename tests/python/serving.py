"""Random requests, laid into a KV cache that holds NaN everywhere else and lies between guards."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import flashjit
from reference import Problem, Results, boundaries, quantised, random_descale, random_tensor

UNUSED_ENTRY = 0  # a slot or page that no request has
_NAN_BYTE = 0xFF  # in every type


@dataclass
class Requests:
    device: str
    heads: tuple[int, int]
    lengths: Sequence[int]  # after the append
    queries: int | Sequence[int] = 1  # a list packs them
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    cache_dtype: torch.dtype | None = None
    front_values: int = 0  # the size of values that are the front of the keys
    page_size: int = 0
    capacity: int = 0  # giving it also makes room for every request to reach it
    left_padding: Sequence[int] | None = None
    append: bool = False  # a row for each query

    def __post_init__(self) -> None:
        count = len(self.lengths)
        counts = [self.queries] * count if isinstance(self.queries, int) else list(self.queries)
        self.cu_seqlens_q = boundaries(counts, self.device)
        self.cu_seqlens_k = boundaries(self.lengths, self.device)
        self.q = self._random(sum(counts), self.heads[0])
        self.arguments: dict[str, Any] = {"q": self._as_queries(self.q)}
        if not isinstance(self.queries, int):
            self.arguments["cu_seqlens_q"] = self.cu_seqlens_q

        lengths = torch.tensor(self.lengths)
        before = lengths - torch.tensor(counts) * self.append
        assert bool((before >= 0).all())
        padding = torch.tensor(self.left_padding or [0] * count)
        self.arguments["lengths"] = (padding + before).to(self.device, torch.int32)
        if self.left_padding:
            self.arguments["left_padding"] = padding.to(self.device, torch.int32)
        owners = torch.arange(count).repeat_interleave(lengths)
        self.positions = torch.arange(len(owners)) - (lengths.cumsum(0) - lengths)[owners]
        self.new = (self.positions >= before[owners]).nonzero()[:, 0].to(self.device)
        self._owners = owners.to(self.device)
        self._place(owners, self.positions + padding[owners], padding + lengths)

        self.memory: list[Tensor] = []
        self._final_memory: list[Tensor] = []
        self.k = self._fill("k")
        self.v = self.k[..., : self.front_values] if self.front_values else self._fill("v")
        if self.front_values:
            self.arguments["value_head_dim"] = self.front_values

    def _random(self, tokens: int, heads: int) -> Tensor:
        return random_tensor(tokens, heads, self.dim, device=self.device, dtype=self.dtype)

    def _as_queries(self, x: Tensor) -> Tensor:
        return x.unflatten(0, (len(self.lengths), -1)) if isinstance(self.queries, int) else x

    def _place(self, owners: Tensor, rows: Tensor, ends: Tensor) -> None:
        """Shuffles the slots or pages, and finds each token's (entry, row)."""
        capacity = self.capacity or int(ends.max()) + 3
        self._rows = self.page_size or capacity
        starts = torch.arange(0, capacity, self._rows)
        used = starts < (ends[:, None] if self.page_size else torch.ones(len(ends), 1))
        self._entries = 1 + (used.numel() if self.capacity else int(used.sum()))
        table = torch.full(used.shape, -1)
        table[used] = 1 + torch.randperm(self._entries - 1)[: int(used.sum())]
        indices = {"page_table": table} if self.page_size else {"slots": table[:, 0]}
        self.arguments |= {name: x.to(self.device, torch.int32) for name, x in indices.items()}
        places = table[owners, rows // self._rows] * self._rows + rows % self._rows
        self._places = places.to(self.device) + self._rows  # past the first guard

    def _fill(self, name: str) -> Tensor:
        """Makes one of the caches, and gives the numbers that all its tokens stand for."""
        stored = values = self._random(len(self._places), self.heads[1])
        if self.cache_dtype:
            descale = random_descale(len(self.lengths), self.heads[1], self.device)
            self.arguments[f"{name}_descale"] = descale
            stored, values = quantised(values, self.cache_dtype, descale[self._owners, :, None])
        raw = stored.view(torch.uint8)
        shape = ((self._entries + 2) * self._rows, *raw.shape[1:])
        memory = torch.full(shape, _NAN_BYTE, dtype=torch.uint8, device=self.device)
        memory[self._places] = raw
        self._final_memory.append(memory.clone())
        if self.append:
            memory[self._places[self.new]] = _NAN_BYTE
            self.arguments[f"{name}_new"] = self._as_queries(values[self.new])
        self.memory.append(memory)
        cache = memory.view(stored.dtype).unflatten(0, (-1, self._rows))
        self.arguments[f"{name}_cache"] = cache[1:-1]
        return values

    def run(self, **options: Any) -> Results:
        out, lse = flashjit.decode(**{**self.arguments, **options}, return_lse=True)
        return {"out": out, "lse": lse}

    def check(self, *all_results: Results, **options: Any) -> None:
        """Holds results, by default those of `run`, to the accuracy rule, and checks the cache."""
        all_results = all_results or (self.run(**options),)
        for memory, final in zip(self.memory, self._final_memory, strict=True):
            assert torch.equal(memory, final), "the cache or a guard is not as it should be"
        if isinstance(self.queries, int):
            all_results = tuple(
                {"out": x["out"].flatten(0, 1), "lse": x["lse"].transpose(0, 1).flatten(1)}
                for x in all_results
            )
        packing = {"cu_seqlens_q": self.cu_seqlens_q, "cu_seqlens_k": self.cu_seqlens_k}
        options = {**options, **packing, "layout": "thd"}
        Problem(self.q, self.k, self.v, options, backward=False).check(*all_results)

    def take_over(self, other: "Requests") -> None:
        """Moves into the tensors of other requests of the same sizes, as a graph's replay needs."""
        for name, target in other.arguments.items():
            if isinstance(target, Tensor) and not name.endswith("_cache"):
                target.copy_(self.arguments[name])
        for target, source in zip(other.memory, self.memory, strict=True):
            target.copy_(source)
        self.arguments, self.memory = other.arguments, other.memory

    def captured(self, **options: Any) -> tuple[torch.cuda.CUDAGraph, Results]:
        flashjit.precompile_decode(**self.arguments, **options)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = self.run(**options)
        return graph, results
