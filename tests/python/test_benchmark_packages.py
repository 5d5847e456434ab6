"""The grid `models`, and the peers that are packages of their own.

Those need a GPU, so on the CPU stand-ins with their signatures compute what the arguments ask for.
"""

import json
import math
import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import peers
from peers_suite import packages
from peers_suite.cases import GRIDS, Case, forward_flops, make_data
from peers_suite.checking import Checker
from peers_suite.contenders import PEERS, Flashjit
from peers_suite.requests import Requests
from peers_suite.serving import ServingChecker

PACKAGED = [name for name, peer in PEERS.items() if peer.package]


def attend(q, k, v, causal, window_size=(None, None), learnable_sink=None, softcap=0.0):
    """One sequence, as [token, head, dim]."""
    k, v = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = torch.einsum("qhd,khd->hqk", q.float(), k) * q.shape[-1] ** -0.5
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    hidden = (behind < 0) & causal | (behind > (window_size[0] or math.inf))
    sinks = torch.full((q.shape[1],), -math.inf) if learnable_sink is None else learnable_sink
    logits = [scores.masked_fill(hidden, -math.inf), sinks[:, None, None].expand(-1, len(q), 1)]
    return torch.einsum("hqk,khd->qhd", torch.cat(logits, -1).softmax(-1)[..., :-1], v).to(q.dtype)


def split(x, starts):
    return [x[a:b] for a, b in pairwise(starts.tolist())]


def flash_attn_func(q, k, v, *, return_lse, **options):
    return torch.stack([attend(*x, **options) for x in zip(q, k, v, strict=True)]), None


def flash_attn_varlen_func(q, k, v, *, return_lse, seqused_k=None, **options):
    if seqused_k is not None:
        rows = zip(q, k, v, seqused_k, strict=True)
        return torch.stack([attend(q, k[:n], v[:n], **options) for q, k, v, n in rows]), None
    qs, starts = split(q, options.pop("cu_seqlens_q")), options.pop("cu_seqlens_k")
    assert options.pop("max_seqlen_q") == options.pop("max_seqlen_k") == max(map(len, qs))
    rows = zip(qs, split(k, starts), split(v, starts), strict=True)
    return torch.cat([attend(*x, **options) for x in rows]), None


class Wrapper:
    def __init__(self, float_workspace_buffer=None, use_tensor_cores=False, device=None):
        pass


class Ragged(Wrapper):
    def plan(self, qo_indptr, kv_indptr, heads, kv_heads, dim, *, causal, **_):
        self.starts, self.causal = (qo_indptr, kv_indptr, kv_indptr), causal

    def run(self, q, k, v, return_lse):
        rows = zip(*map(split, (q, k, v), self.starts), strict=True)
        return torch.cat([attend(*x, self.causal) for x in rows]), None


class Batch(Wrapper):
    def plan(self, qo_indptr, kv_indptr, kv_indices, kv_len_arr, *_, causal, **__):
        assert {x.dtype for x in (qo_indptr, kv_indptr, kv_indices, kv_len_arr)} == {torch.int32}
        self.starts, self.causal = qo_indptr, causal
        self.requests = list(zip(split(kv_indices, kv_indptr), kv_len_arr, strict=True))

    def run(self, q, kv_cache):
        caches = [[x[pages].flatten(0, 1)[:n] for x in kv_cache] for pages, n in self.requests]
        rows = zip(split(q, self.starts), caches, strict=True)
        return torch.cat([attend(q, k, v, self.causal) for q, (k, v) in rows]), None


class Prefill(Batch):
    def plan(self, qo_indptr, indptr, indices, last_page_len, heads, kv_heads, dim, page, **given):
        lengths = (indptr.diff() - 1).clamp_min(0) * page + last_page_len
        super().plan(qo_indptr, indptr, indices, lengths, **given)

    def run(self, q, paged_kv_cache):
        return super().run(q, paged_kv_cache)[0]


class Decode(Prefill):
    def plan(self, indptr, *others, **types):
        super().plan(torch.arange(len(indptr)).int(), indptr, *others, causal=False, **types)


class Latent(Batch):
    def plan(self, *, metadata, head_dim_ckv, **others):
        self.width = head_dim_ckv
        super().plan(*metadata, **others)

    def run(self, *, query, kv_cache):
        return super().run(query, (kv_cache[:, :, None], kv_cache[:, :, None, : self.width]))[0]


@pytest.fixture
def stand_ins(monkeypatch):
    modules = {
        "flash_attn.cute": SimpleNamespace(
            flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func
        ),
        "flashinfer": SimpleNamespace(
            BatchPrefillWithRaggedKVCacheWrapper=Ragged,
            BatchPrefillWithPagedKVCacheWrapper=Prefill,
            BatchDecodeWithPagedKVCacheWrapper=Decode,
            BatchAttention=Batch,
        ),
        "flashinfer.mla": SimpleNamespace(
            BatchMLAPagedAttentionWrapper=Latent, MLAPlanMetadata=SimpleNamespace(csr=lambda *x: x)
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    for name in PACKAGED:
        monkeypatch.setitem(PEERS, name, replace(PEERS[name], device="cpu"))
    monkeypatch.setattr(packages, "is_installed", lambda _: True)
    monkeypatch.setattr(packages, "_WORKSPACE_BYTES", 1)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def results(arguments):
        path = tmp_path / "results.json"
        command = f"peers.py --device cpu --passes fwd,bwd {arguments} --json".split()
        monkeypatch.setattr(sys, "argv", [*command, str(path)])
        assert peers.main() == 0
        return json.loads(path.read_text())["results"]

    return results


@pytest.mark.usefixtures("stand_ins")
def test_every_row_of_models_passes_its_checks(run):
    results = run("models --rounds 0 --peers fa4,flashinfer,torch")
    assert {x["status"] for x in results} == {"ok"}
    rows = {
        name: len({x["case"] for x in results if x["contender"] == name})
        for name in ("fj", "fa4", "flashinfer", "torch")
    }
    assert rows == {"fj": len(GRIDS["models"]), "fa4": 16, "flashinfer": 8, "torch": 4}


def test_documents_as_a_mask_are_held_against_the_same_documents_packed(run, capsys):
    assert len({forward_flops(replace(x, device="cpu")) for x in GRIDS["models"][-2:]}) == 1
    run("models --match documents --rounds 1")
    assert "documents as a mask / packed" in capsys.readouterr().out


def test_a_result_without_its_sinks_is_noticed():
    case = Case(1, 4, 1, 200, 200, 64, window=(127, 0), sinks=True, device="cpu")
    data = make_data(case)
    without = Flashjit("fj").bind(replace(case, sinks=False), data, "fwd")()
    assert "out differs" in Checker(case, data, backward=False).fault("fj", without)


def served(kv_heads, dim, *requests):
    queries = tuple(x.queries for x in requests for _ in range(x.number))
    case = Case(len(queries), 4, kv_heads, max(queries), 80, dim, layout="thd", kind="decode")
    return replace(case, given_lengths=queries, requests=requests)


@pytest.mark.usefixtures("stand_ins")
@pytest.mark.parametrize(
    "case",
    [
        served(2, 128, Requests(3, 1, 80), Requests(1, 32)),
        served(2, 128, Requests(1, 50, queries=20), Requests(2, 17, 80)),
        served(1, 576, Requests(3, 1, 80)),
        Case(2, 4, 2, 1, 70, 128, "full", kind="decode"),
        Case(2, 4, 1, 2, 70, 576, kind="decode", page_size=64),
        Case(2, 4, 2, 40, 70, 64, "softcap50"),
    ],
    ids=lambda case: case.label,
)
def test_the_packages_are_asked_for_what_a_case_describes(case):
    case = replace(case, device="cpu")
    data = make_data(case)
    checker = (ServingChecker if case.requests else Checker)(case, data, backward=False)
    faults = {
        name: checker.fault(name, PEERS[name].bind(case, data, "fwd")())
        for name in PACKAGED
        if PEERS[name].supports(case)
    }
    names = ["flashinfer", "fi_batch"][: 2 - case.is_mla] if case.kind == "decode" else ["fa4"]
    assert faults == dict.fromkeys(names)


@pytest.mark.usefixtures("stand_ins")
def test_a_peer_that_cannot_be_imported_is_reported_and_the_rest_go_on(run, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flash_attn.cute", None)
    statuses = {(x["contender"], x["status"]) for x in run("models --match vit --rounds 1")}
    assert statuses == {("fa4", "failed"), ("torch", "ok"), ("fj", "ok")}
    assert "fa4 fwd failed (1x), first at vit" in capsys.readouterr().out


@pytest.mark.usefixtures("stand_ins")
def test_an_absent_peer_is_left_out_unless_it_is_named(run, monkeypatch, capsys):
    monkeypatch.setattr(packages, "is_installed", lambda _: False)
    assert {x["contender"] for x in run("models --match vit --rounds 1")} == {"torch", "fj"}
    with pytest.raises(SystemExit, match="2"):
        run("models --peers fa4")
    assert "needs the package flash-attn-4" in capsys.readouterr().err


def test_a_package_is_found_by_the_name_that_pip_takes():
    assert packages.is_installed("typing-extensions")
    assert not packages.is_installed("typing-extensions-absent")
