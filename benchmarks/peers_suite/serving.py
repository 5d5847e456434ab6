"""The page tables of the grid `serving`, and the check of its results."""

import functools
import math

import torch
from torch import Tensor

from peers_suite.cases import Case, Data
from peers_suite.checking import difference
from peers_suite.requests import pages_of, queries_and_keys

_CHECKED_QUERIES = 8  # of each request


@functools.cache
def tables_of(case: Case) -> dict[str, Tensor]:
    """As `flashjit.decode` names them. The pages are shuffled."""
    pages = pages_of(case.requests, case.page_size)
    places = torch.randperm(sum(pages), generator=torch.Generator().manual_seed(0))
    table = torch.nn.utils.rnn.pad_sequence(list(places.split(pages)), True, -1)
    lengths = torch.tensor([keys for _, keys in queries_and_keys(case.requests)])
    named = {"lengths": lengths, "page_table": table}
    return {name: x.to(case.device, torch.int32) for name, x in named.items()}


class ServingChecker:
    """Compares some queries of every request with the reference."""

    def __init__(self, case: Case, data: Data, backward: bool = False) -> None:
        table, tokens, outs, first = tables_of(case)["page_table"], [], [], 0
        for request, (queries, keys) in enumerate(queries_and_keys(case.requests)):
            rows = torch.linspace(0, queries - 1, min(queries, _CHECKED_QUERIES)).long()
            rows = rows.to(case.device)
            pages = table[request, : -(-keys // case.page_size)].long()
            k, v = (x[pages].flatten(0, 1)[:keys].float() for x in (data.k, data.v))
            q = data.q[first + rows].float().unflatten(1, (case.kv_heads, -1))
            scores = torch.einsum("qghd,kgd->ghqk", q, k) * case.head_dim**-0.5
            hidden = torch.arange(keys, device=case.device) > rows[:, None] + keys - queries
            weights = scores.masked_fill(hidden, -math.inf).softmax(-1)
            outs.append(torch.einsum("ghqk,kgd->qghd", weights, v).flatten(1, 2))
            tokens.append(first + rows)
            first += queries
        self._tokens, self._expected = torch.cat(tokens), torch.cat(outs)

    def fault(self, contender: str, results: tuple[Tensor, ...], fp8: bool = False) -> str | None:
        how = difference(results[0][self._tokens], self._expected)
        return how and f"out differs from the reference {how}"
