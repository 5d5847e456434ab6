"""The lengths of the sequences that the grid `models` packs together."""

import math
import random
import statistics
from collections.abc import Callable

TOKENS = 32768


def _packed(quantile: Callable[[float], float]) -> tuple[int, ...]:
    """The last sequence is cut to fit. `random()` gives the same numbers in every Python."""
    generator, left = random.Random(0), TOKENS
    lengths = []
    while left:
        lengths.append(min(int(quantile(generator.random())), left))
        left -= lengths[-1]
    return tuple(lengths)


def uniform(shortest: int, longest: int) -> tuple[int, ...]:
    return _packed(lambda share: shortest + share * (longest + 1 - shortest))


def long_tail() -> tuple[int, ...]:
    """Most sequences have a few hundred tokens, and most of the work is in those with thousands."""
    logarithms = statistics.NormalDist(5, 2)
    return _packed(lambda share: 16 + math.exp(logarithms.inv_cdf(share)))
