"""`flashjit.append`, which writes by slot mapping."""

from typing import Any

import pytest
import torch
from torch import Tensor

import flashjit

SLOTS = [50, 51, -1, 0, 143, 7]


def arguments_for(device: str, dtype: torch.dtype = torch.bfloat16) -> dict[str, Any]:
    """K and V share pages of 48 rows, and the new rows come from one projection."""
    k_cache, v_cache = torch.zeros(3, 48, 2, 96, device=device).to(dtype).split([64, 32], dim=-1)
    k_new, v_new = torch.randn(6, 2, 96, device=device).bfloat16().split([64, 32], dim=-1)
    slots = torch.tensor(SLOTS, device=device)
    caches = {"k_cache": k_cache, "v_cache": v_cache}
    return caches | {"k_new": k_new, "v_new": v_new, "slot_mapping": slots}


def check(cache: Tensor, new: Tensor, slots: list[int] = SLOTS) -> None:
    expected = torch.zeros(144, *new.shape[1:], device=new.device)
    for row, slot in zip(new.to(cache.dtype).float(), slots, strict=True):
        if slot >= 0:
            expected[slot] = row
    assert torch.equal(cache.float().flatten(0, 1), expected)


@pytest.mark.parametrize("compiled", [False, True])
def test_rows_reach_their_slots(device: str, compiled: bool) -> None:
    append = flashjit.append
    if compiled:
        append = torch.compile(append, backend="aot_eager", fullgraph=True)
    given = arguments_for(device)
    version = given["k_cache"]._version
    append(**given)
    check(given["k_cache"], given["k_new"])
    check(given["v_cache"], given["v_new"])
    assert given["k_cache"]._version > version


def test_an_fp8_cache_with_its_heads_first(device: str) -> None:
    given = arguments_for(device, torch.float8_e4m3fn)
    swapped = {name: given[name].transpose(1, 2) for name in ("k_cache", "v_cache")}
    descale = torch.tensor([0.3, 2.0], device=device)
    flashjit.append(**given | swapped, layout="bhsd", k_descale=descale, v_descale=0.5)
    check(given["k_cache"], given["k_new"].float() / descale[:, None])
    check(given["v_cache"], given["v_new"].float() / 0.5)


def test_keys_alone_from_views_that_must_be_copied(device: str) -> None:
    cache = arguments_for(device)["k_cache"]
    new = torch.randn(6, 2, 65, device=device).bfloat16()[..., 1:]
    slots = torch.tensor(SLOTS, dtype=torch.int32, device=device).repeat_interleave(2)[::2]
    flashjit.append(cache, None, (-new)._neg_view(), None, slots)
    check(cache, new)


def test_decoding_reads_what_was_appended(device: str) -> None:
    given = arguments_for(device)
    flashjit.append(**given | {"slot_mapping": torch.arange(45, 51, device=device)})
    q = torch.randn(1, 1, 4, 64, device=device).bfloat16()
    table = torch.tensor([[0, 1]], dtype=torch.int32, device=device)
    caches = given["k_cache"], given["v_cache"]
    out = flashjit.decode(q, *caches, page_table=table, lengths=51, left_padding=45)
    assert torch.equal(out, flashjit.decode(q, given["k_new"][None], given["v_new"][None]))


@pytest.mark.parametrize(
    ("slot", "message"), [(144, r"slot_mapping\[2\] is 144"), (51, "tokens 1 and 2 the slot 51")]
)
def test_a_wrong_slot_is_an_error(device: str, slot: int, message: str) -> None:
    given = arguments_for(device)
    given["slot_mapping"][2] = slot

    def append(**options: Any) -> None:
        flashjit.append(**given, **options)
        given["slot_mapping"].cpu()
        flashjit.check_faults()

    with pytest.raises(flashjit.InvalidArgument, match=message):
        append()
    if slot == 51:
        given["k_new"][2] = given["k_new"][1]
        append(allow_repeats=True)
        check(given["k_cache"], given["k_new"])


@pytest.mark.gpu
def test_a_graph_follows_the_slots() -> None:
    given = arguments_for("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        flashjit.append(**given)
    slots = [9, -1, 100, 3, 2, 1]
    given["slot_mapping"].copy_(torch.tensor(slots))
    graph.replay()
    check(given["k_cache"], given["k_new"], slots)


REFUSED: list[tuple[dict[str, Any], str]] = [
    ({"slot_mapping": SLOTS}, "slot_mapping is a list; expected a tensor"),
    ({"slot_mapping": torch.zeros(6)}, "slot_mapping has the type fp32; expected int32 or int64"),
    ({"slot_mapping": torch.arange(6, device="meta")}, "slot_mapping is on meta, but k_new is on"),
    ({"k_new": torch.zeros(1, 6, 2, 64)}, r"k_new has the shape .*; expected \[token, kv_head"),
    ({"k_new": torch.zeros(6, 2, 64)}, "k_new has the type fp32; expected bf16"),
    ({"k_new": torch.zeros(6, 2, 64, requires_grad=True)}, "append has no gradients"),
    ({"v_new": None}, "v_new is missing"),
    ({"k_cache": torch.zeros(3, 48, 2, 64, dtype=torch.float8_e4m3fnuz)}, "fnuz"),
    ({"k_descale": 2.0}, "the cache is not fp8"),
    ({"k_descale": torch.ones(3)}, r"broadcasts to \[kv_heads\] = \[2\]"),
    ({"layout": "thd"}, "layout is 'thd'"),
]


@pytest.mark.parametrize(("changes", "message"), REFUSED, ids=[text for _, text in REFUSED])
def test_append_refuses(changes: dict[str, Any], message: str) -> None:
    with pytest.raises(flashjit.InvalidArgument, match=message):
        flashjit.append(**arguments_for("cpu") | changes)
