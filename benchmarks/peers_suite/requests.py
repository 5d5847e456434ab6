"""The batches of the grid `serving`, whose requests differ in their keys and queries."""

import functools
import random
from typing import NamedTuple


class Requests(NamedTuple):
    """So many alike, with keys drawn evenly from a range. The keys include the queries' own."""

    number: int
    fewest_keys: int
    most_keys: int = 0  # by default `fewest_keys`
    queries: int = 1

    def __str__(self) -> str:
        queries = f"{self.queries}q" * (self.queries > 1)
        return f"{self.number}x{queries}{self.fewest_keys}" + f"..{self.most_keys}" * (
            self.most_keys > 0
        )


Batch = tuple[Requests, ...]


@functools.cache
def queries_and_keys(batch: Batch) -> list[tuple[int, int]]:
    generator = random.Random(0)
    return [
        (x.queries, x.fewest_keys + int(generator.random() * max(x.most_keys - x.fewest_keys, 0)))
        for x in batch
        for _ in range(x.number)
    ]


def pages_of(batch: Batch, page_size: int) -> list[int]:
    return [-(-keys // page_size) for _, keys in queries_and_keys(batch)]


_CHUNK = Requests(1, 2048, queries=2048)
# Query heads, KV heads and the batch. One KV head stands for MLA.
BATCHES: tuple[tuple[int, int, Batch], ...] = (
    (32, 8, (Requests(64, 8192),)),
    (32, 8, (Requests(256, 1024),)),
    (32, 8, (Requests(8, 8192),)),
    (28, 4, (Requests(16, 32768),)),
    (32, 8, (Requests(1, 2048),)),
    (32, 8, (Requests(1, 131072),)),
    (28, 4, (Requests(255, 256, 4096),)),
    (32, 8, (Requests(8, 4096, 65536),)),
    (32, 8, (Requests(1, 100_000), Requests(63, 1000))),
    (32, 8, (Requests(4, 16384), Requests(252, 0))),
    (28, 4, (_CHUNK, Requests(255, 256, 4096))),
    (32, 8, (_CHUNK, Requests(1, 131072))),
    (32, 8, (Requests(1, 32768 + 2048, queries=2048),)),
    (32, 8, (Requests(1, 32768 + 512, queries=512), Requests(255, 512))),
    (128, 1, (Requests(128, 4096),)),
    (128, 1, (Requests(128, 256, 4096),)),
    (16, 1, (Requests(128, 4096),)),
    (16, 1, (Requests(4, 16384),)),
)
