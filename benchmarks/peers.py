#!/usr/bin/env python3
"""Times flashjit beside cuDNN, FlashAttention, FlexAttention and FlashInfer, in one process.

    benchmarks/peers.py dense odd
    benchmarks/peers.py dense --head-dims 128 --passes bwd --form fused --form split
    benchmarks/peers.py odd --passes fwd --config forward.tile_keys=176,forward.stages=2
    benchmarks/peers.py --shape 2,16,4,4096,4096 --variant full --peers cudnn
    benchmarks/peers.py decode mla fp8
    benchmarks/peers.py decode --splits 4,16 --config storage=paged,splits=8
    benchmarks/peers.py --shape 8,32,8,4,8192 --kind decode --page-size 1
    benchmarks/peers.py --shape 3,16,4,4096,4096 --lengths 4096,17,900 --window 255,0
    benchmarks/peers.py dense odd variants varlen --chart chart.svg
    benchmarks/peers.py odd --peers none --tune 20
    benchmarks/peers.py dense --portable --peers fa2
    benchmarks/peers.py activations --activations layers.safetensors
    benchmarks/peers.py peaked --rounds 0
    benchmarks/peers.py masks --match natten --peers none
    benchmarks/peers.py scores --match bias
    benchmarks/peers.py models --match gpt-oss --peers fa4

Each result is checked before it is timed. Contenders take turns in rounds of six calls, after a
rest, with the L2 cache flushed before each call and the host's time left out. A rate is from the
median, and only ratios within one run mean anything. In the table, `fj` is flashjit, `det` the
deterministic backward pass, `!` marks a wrong result and `~` a mean that lacks some cases.

FlashAttention-4 (`fa4`) and FlashInfer take part if flash-attn-4 and flashinfer-python are
installed. Each compiles its kernels in its first calls. FlashInfer runs packed sequences forward,
and decodes from shuffled pages; `fi_batch` is its BatchAttention. Its planning is not timed.

In the grid `models`, a row named by a range packs 32768 tokens in sequences of such lengths. With
sinks, the backward pass includes their gradient. FLOPs count the visible pairs.

In decoding, `fj` reads a contiguous cache, `paged` shuffled pages, and `fp8_kv` an e4m3 cache under
the same queries; a head size of 576 is MLA. In the fp8 grid, `fj` and the peers run in bf16, `e4m3`
has a row-major V, `e4m3_vt` a column-major one, and `mixed` a bf16 one. Every "speed" and mean is a
ratio of times. An error is the root mean square of sampled rows' relative errors against float64.

In the grid `serving` every cache is paged, and the queries are packed. A label such as
1x512q33280 + 255x256..4096 is one request of 512 queries and 33280 keys, and 255 of one query whose
keys are drawn from that range. PyTorch has no kernel for these, so FlashInfer is the only peer.

In the grid `masks`, `fj` is given a function, or lists of blocks as `indices`, and `fj_bm` is the
FlexAttention drop-in with PyTorch's BlockMask. Every BlockMask is built beforehand, while
flashjit's own work on a mask is timed. FLOPs count the visible pairs.

In the grid `wide`, each query of a row named `top...` lists that many random tokens, or blocks of
tokens, for each KV head. FLOPs count the listed pairs, and PyTorch has no peer for those rows.

In the grid `scores`, `plain` is flashjit on the same shape and mask without the score function or
dropout, and `efficient` is PyTorch's memory-efficient SDPA. The backward pass includes the trained
tensors' gradients. With dropout, only a result's mean and noise can be checked. FlexAttention's
backward pass takes minutes there, so it runs only if --peers names it.

The grids `peaked` and `activations` repeat one sequence along the batch, to fill the GPU. Under
each rate they give the errors of out, dq, dk and dv over those of FlashAttention-2. Here an error
is the root mean square against float64, of all elements; the JSON file also has the largest errors.
"""

import argparse
import os
import platform
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "python"))

import torch  # noqa: E402

from peers_suite import drawing, report, standings  # noqa: E402
from peers_suite.cases import PASSES, Case  # noqa: E402
from peers_suite.contenders import PEERS, Contender, Flashjit, FlexDropIn, Plain  # noqa: E402
from peers_suite.masks import MASKS  # noqa: E402
from peers_suite.options import chosen_grids, make_parser  # noqa: E402
from peers_suite.results import read_json, write_json  # noqa: E402
from peers_suite.session import Job, Session  # noqa: E402
from peers_suite.storage import STORAGES  # noqa: E402
from peers_suite.tuning import tuned_contenders  # noqa: E402


def _passes_changed_by(overrides: dict[str, Any]) -> tuple[str, ...]:
    """A setting's name starts with its kernel's, as in forward.stages."""
    names = [*overrides.get("config", ()), *(name for name in overrides if name != "config")]
    if names != ["kernels"]:
        names = [name for name in names if name != "kernels"]
    if all(name.startswith("forward.") for name in names):
        return PASSES[:1]
    return PASSES[1:] if all(name.startswith("backward") for name in names) else PASSES


def _extras(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    extras = {f"fj{i}": overrides for i, overrides in enumerate(args.config, start=1)}
    extras |= {form: {"backward_form": form} for form in args.form}
    extras |= {"portable": {"kernels": "portable"}} if args.portable else {}
    return extras | {f"s{count}": {"num_splits": count} for count in args.splits}


def _our_contenders(args: argparse.Namespace, example: Case) -> list[Flashjit]:
    forms = {"decode": ("paged", "fp8_kv"), "fp8": STORAGES["fp8"][1:]}.get(example.kind, ())
    ours = [Flashjit("fj"), *(Flashjit(x, storage=x) for x in forms[bool(example.requests) :])]
    if example.requests:
        ours.append(Flashjit("invariant", {"batch_invariant": True}))
    if example.variant in MASKS:
        ours.append(FlexDropIn("fj_bm"))
    if example.row:
        ours.append(Plain())
    for name, extra in _extras(args).items():
        overrides = dict(extra)
        storage = overrides.pop("storage", "e4m3" if example.kind == "fp8" else "plain")
        passes = _passes_changed_by(overrides)
        if example.scores and "fwd" in passes:
            passes = PASSES  # the gradients' errors depend on the forward kernel too
        ours.append(Flashjit(name, overrides, passes, storage))
    return ours


def _peers(args: argparse.Namespace, cases: list[Case]) -> list[Contender]:
    has_variants = any(x.window or x.plain.variant not in ("full", "causal") for x in cases)
    installed = [name for name, peer in PEERS.items() if peer.is_installed]
    usual = [name for name in installed if args.rounds and (name != "flex" or has_variants)]
    return [PEERS[name] for name in (usual if args.peers is None else args.peers)]


def _machine(grids: dict[str, list[Case]]) -> dict[str, Any]:
    machine: dict[str, Any] = {"torch": torch.__version__}
    devices = {cases[0].device for cases in grids.values()}
    if "cuda" in devices:
        machine |= {"gpu": torch.cuda.get_device_name(), "cudnn": torch.backends.cudnn.version()}
    if "cpu" in devices:
        machine |= {"cpu": platform.machine(), "threads": torch.get_num_threads()}
    return machine


def _run_grid(session: Session, jobs: list[Job], save: Any) -> None:
    columns = [
        (pass_name, contender.name)
        for pass_name in session.passes
        if pass_name in jobs[0].case.passes
        for contender in jobs[0].contenders
        if pass_name in contender.passes and any(contender.supports(job.case) for job in jobs)
    ]
    table = report.Table(jobs[0].grid, columns, session.results, [job.case for job in jobs])
    print(table.header(), flush=True)
    for job in jobs:
        session.measure(job)
        save()
        print(table.row(job.case.label), flush=True)
    print("\n".join(table.summary([job.case.label for job in jobs])), flush=True)


def main() -> int:
    parser = make_parser(__doc__, ROOT / "build/peers.json")
    args = parser.parse_args()
    grids, start = chosen_grids(parser, args), time.perf_counter()
    jobs = {
        name: [
            Job(name, case, [*_peers(args, cases), *_our_contenders(args, cases[0])])
            for case in cases
        ]
        for name, cases in grids.items()
    }
    all_jobs = [job for grid in jobs.values() for job in grid]
    header = {**_machine(grids), **_extras(args)}
    results = read_json(args.json)[1] if args.resume else []

    def save() -> None:
        write_json(args.json, header, results)

    def restart() -> NoReturn:
        save()
        print(*report.notes(results[-1:]), sep="\n", flush=True)
        if not any(isinstance(c, Flashjit) for job in all_jobs for _, c in session.entries(job)):
            os._exit(1)
        print("starting a new process, without that contender's pass", flush=True)
        os.execv(sys.executable, [sys.executable, *sys.argv, "--resume"])

    session = Session(args.passes, args.rounds, results, restart)
    print("; ".join(f"{name}: {value}" for name, value in header.items()), flush=True)
    for job in all_jobs if args.tune else ():
        if session.entries(job):
            job.contenders += tuned_contenders(job.case, args.passes, args.tune)
    session.compile(all_jobs)
    print(f"compiled in {time.perf_counter() - start:.1f} s", flush=True)
    for grid in jobs.values():
        _run_grid(session, grid, save)
    print("", *standings.summary(results), sep="\n")
    print(*report.least_accurate(results), *report.notes(results), sep="\n")
    if args.chart:
        drawing.write_chart(args.chart, results, [header])
    print(f"took {time.perf_counter() - start:.0f} s; wrote {args.json}", flush=True)
    return int(any(r.status not in ("ok", "refused") for r in results if r.contender not in PEERS))


if __name__ == "__main__":
    sys.exit(main())
