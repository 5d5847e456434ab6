#!/usr/bin/env python3
"""Times flashjit beside cuDNN, FlashAttention-2 and FlexAttention, in one process.

    benchmarks/peers.py dense odd
    benchmarks/peers.py dense --head-dims 128 --passes bwd --form fused --form split
    benchmarks/peers.py odd --passes fwd --config forward.tile_keys=176,forward.stages=2
    benchmarks/peers.py --shape 2,16,4,4096,4096 --variant full --peers cudnn
    benchmarks/peers.py decode mla fp8
    benchmarks/peers.py decode --splits 4,16 --config storage=paged,splits=8
    benchmarks/peers.py --shape 8,32,8,4,8192 --kind decode --page-size 1

Each result is checked before it is timed. Contenders take turns in rounds of six calls, after a
rest, with the L2 cache flushed before each call and the host's time left out. A rate is from the
median, and only ratios within one run mean anything. In the table, `fj` is flashjit, `det` the
deterministic backward pass, `!` marks a wrong result and `~` a mean that lacks some cases.

In decoding, `fj` reads a contiguous cache, `paged` shuffled pages, and `fp8_kv` an e4m3 cache under
the same queries; a head size of 576 is MLA. In the fp8 grid, `fj` and the peers run in bf16, `e4m3`
has a row-major V, `e4m3_vt` a column-major one, and `mixed` a bf16 one. Every "speed" and mean is a
ratio of times. An error is the root mean square of sampled rows' relative errors against float64.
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

from peers_suite import report  # noqa: E402
from peers_suite.cases import DTYPES, GRIDS, PASSES, VARIANTS, Case  # noqa: E402
from peers_suite.contenders import PEERS, Contender, Flashjit  # noqa: E402
from peers_suite.session import Job, Session  # noqa: E402
from peers_suite.storage import STORAGES  # noqa: E402

_ALL_STORAGES = list(dict.fromkeys(name for names in STORAGES.values() for name in names))


def _integers(text: str) -> list[int]:
    values = [int(word) for word in text.split(",")]
    if min(values) < 1:
        raise argparse.ArgumentTypeError("expected positive integers")
    return values


def _some_of(known: Any) -> Any:
    def parse(text: str) -> list[str]:
        names = [] if text == "none" else text.split(",")
        if not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"expected some of {','.join(known)}")
        return [name for name in known if name in names]

    return parse


def _overrides(text: str) -> dict[str, Any]:
    try:
        settings = dict(entry.split("=") for entry in text.split(","))
        words = {
            "backward_form": settings.pop("form", None),
            "softmax": settings.pop("softmax", None),
            "storage": settings.pop("storage", None),
            "num_splits": int(settings.pop("splits", 0)),
        }
        options = {**words, "config": {name: int(value) for name, value in settings.items()}}
    except ValueError:
        raise argparse.ArgumentTypeError("expected NAME=INTEGER,NAME=INTEGER,...") from None
    if words["storage"] not in (None, *_ALL_STORAGES):
        raise argparse.ArgumentTypeError(f"expected a storage of {','.join(_ALL_STORAGES)}")
    return {name: value for name, value in options.items() if value}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("grids", nargs="*", metavar="GRID", help=", ".join(GRIDS))
    add(
        "--head-dims",
        type=_integers,
        metavar="D,...",
        help="only these; for --shape, 128 by default",
    )
    add("--match", default="", metavar="TEXT", help="only the cases whose label contains this")
    add("--passes", type=_some_of(PASSES), default=PASSES, help="of fwd,bwd,det; all by default")
    add(
        "--peers",
        type=_some_of(PEERS),
        help=f"of {','.join(PEERS)}, or none; by default all, but flex only for variants",
    )
    add(
        "--config",
        type=_overrides,
        action="append",
        default=[],
        metavar="NAME=VALUE,...",
        help="adds flashjit with these overrides; form=, softmax=, splits= and storage= work too.\n"
        f"A storage is one of {','.join(_ALL_STORAGES)}; e4m3 by default in the fp8 grid",
    )
    add("--splits", type=_integers, default=[], metavar="N,...", help="adds these split counts")
    add(
        "--form",
        choices=("fused", "split"),
        action="append",
        default=[],
        help="adds flashjit with this backward form",
    )
    add("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    add("--json", type=Path, default=ROOT / "build/peers.json", help="default: build/peers.json")
    add("--resume", action="store_true", help="continues the run that wrote the JSON file")
    add = parser.add_argument_group("a custom shape").add_argument
    add("--shape", type=_integers, action="append", default=[], metavar="B,H,KV_H,SEQ_Q,SEQ_K")
    add("--variant", type=_some_of(("full", *VARIANTS)), help=f"of full,{','.join(VARIANTS)}")
    add("--kind", choices=STORAGES, help="attention by default")
    add(
        "--page-size",
        type=int,
        choices=[2**i for i in range(13)],
        metavar="N",
        help="16 by default",
    )
    add("--dtype", choices=DTYPES)
    add("--device", choices=("cuda", "cpu"))
    return parser


def _grids(parser: argparse.ArgumentParser, args: argparse.Namespace) -> dict[str, list[Case]]:
    if not set(args.grids) <= set(GRIDS) or any(len(shape) != 5 for shape in args.shape):
        parser.error(f"expected grids of {', '.join(GRIDS)}, and five numbers in --shape")
    if not args.shape and (args.variant or args.dtype or args.device or args.kind):
        parser.error(
            "--variant, --kind, --dtype and --device describe a --shape; --match filters a grid"
        )
    if args.page_size and args.kind != "decode":
        parser.error("--page-size describes a --shape of --kind decode")
    rest = (args.dtype or "bf16", args.device or "cuda", args.kind or "attention")
    grids = {name: GRIDS[name] for name in args.grids}
    grids["custom"] = [
        Case(b, h, kv, sq, sk, dim, variant, False, *rest, args.page_size or Case.page_size)
        for b, h, kv, sq, sk in args.shape
        for dim in args.head_dims or [128]
        for variant in args.variant or ["full" if sq == 1 else "causal"]
    ]

    def wanted(case: Case) -> bool:
        named = args.match in case.label and case.head_dim in (args.head_dims or [case.head_dim])
        return named and any(name in case.passes for name in args.passes)

    grids = {name: kept for name, cases in grids.items() if (kept := list(filter(wanted, cases)))}
    if not grids or not args.passes:
        parser.error(f"nothing to run; name some of {', '.join(GRIDS)}, or give --shape")
    if not torch.cuda.is_available() and any(c[0].device == "cuda" for c in grids.values()):
        parser.error("PyTorch finds no GPU; only the grid `cpu` and --device cpu run without one")
    if args.splits and not any(cases[0].kind == "decode" for cases in grids.values()):
        parser.error("--splits needs a grid or a shape that decodes")
    return grids


def _passes_changed_by(overrides: dict[str, Any]) -> tuple[str, ...]:
    """A setting's name starts with its kernel's, as in forward.stages."""
    names = [*overrides.get("config", ()), *(name for name in overrides if name != "config")]
    if all(name.startswith("forward.") for name in names):
        return PASSES[:1]
    return PASSES[1:] if all(name.startswith("backward") for name in names) else PASSES


def _extras(args: argparse.Namespace) -> dict[str, dict[str, Any]]:
    extras = {f"fj{i}": overrides for i, overrides in enumerate(args.config, start=1)}
    extras |= {form: {"backward_form": form} for form in args.form}
    return extras | {f"s{count}": {"num_splits": count} for count in args.splits}


def _our_contenders(args: argparse.Namespace, example: Case) -> list[Flashjit]:
    forms = {"decode": ("paged", "fp8_kv"), "fp8": STORAGES["fp8"][1:]}.get(example.kind, ())
    ours = [
        Flashjit("fj"),
        *(Flashjit(x, storage=x) for x in forms[: 1 if example.is_mla else None]),
    ]
    for name, extra in _extras(args).items():
        overrides = dict(extra)
        storage = overrides.pop("storage", "e4m3" if example.kind == "fp8" else "plain")
        ours.append(Flashjit(name, overrides, _passes_changed_by(overrides), storage))
    return ours


def _peers(args: argparse.Namespace, cases: list[Case]) -> list[Contender]:
    has_variants = any(case.variant not in ("full", "causal") for case in cases)
    usual = [name for name in PEERS if name != "flex" or has_variants]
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
    table = report.Table(jobs[0].grid, columns, session.results, jobs[0].case)
    print(table.header(), flush=True)
    for job in jobs:
        session.measure(job)
        save()
        print(table.row(job.case.label), flush=True)
    print("\n".join(table.summary([job.case.label for job in jobs])), flush=True)


def main() -> int:
    parser = _parser()
    args = parser.parse_args()
    grids, start = _grids(parser, args), time.perf_counter()
    jobs = {
        name: [
            Job(name, case, [*_peers(args, cases), *_our_contenders(args, cases[0])])
            for case in cases
        ]
        for name, cases in grids.items()
    }
    all_jobs = [job for grid in jobs.values() for job in grid]
    header = {**_machine(grids), **_extras(args)}
    results = report.read_json(args.json) if args.resume else []

    def save() -> None:
        report.write_json(args.json, header, results)

    def restart() -> NoReturn:
        save()
        print(*report.notes(results[-1:]), sep="\n", flush=True)
        if not any(isinstance(c, Flashjit) for job in all_jobs for _, c in session.entries(job)):
            os._exit(1)
        print("starting a new process, without that contender's pass", flush=True)
        os.execv(sys.executable, [sys.executable, *sys.argv, "--resume"])

    session = Session(args.passes, args.rounds, results, restart)
    print("; ".join(f"{name}: {value}" for name, value in header.items()), flush=True)
    session.compile(all_jobs)
    print(f"compiled in {time.perf_counter() - start:.1f} s", flush=True)
    for grid in jobs.values():
        _run_grid(session, grid, save)
    print("", *report.notes(results), sep="\n")
    print(f"took {time.perf_counter() - start:.0f} s; wrote {args.json}", flush=True)
    return int(any(r.status not in ("ok", "refused") for r in results if r.contender not in PEERS))


if __name__ == "__main__":
    sys.exit(main())
