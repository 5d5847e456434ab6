"""The command line, and the cases that it asks for."""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from peers_suite.activations import read_layers
from peers_suite.cases import DTYPES, GRIDS, PASSES, VARIANTS, Case, case_of_layer
from peers_suite.contenders import PEERS
from peers_suite.storage import STORAGES

_ALL_STORAGES = list(dict.fromkeys(name for names in STORAGES.values() for name in names))
_WORDS = {"form": "backward_form", **{x: x for x in ("softmax", "kernels", "storage")}}
_SCORED_GRIDS = ("peaked", "activations")
_UNTUNED_GRIDS = ("masks", "models", "scores", "serving", "wide")
_GRIDS_ON_ANY_DEVICE = (*_SCORED_GRIDS, *_UNTUNED_GRIDS)


def _integers(text: str) -> list[int]:
    values = [int(word) for word in text.split(",")]
    if min(values) < 1:
        raise argparse.ArgumentTypeError("expected positive integers")
    return values


def _window(text: str) -> tuple[int, int]:
    left, right = (int(word) for word in text.split(","))
    if min(left, right) < -1:
        raise argparse.ArgumentTypeError("expected LEFT,RIGHT, each -1 or more")
    return left, right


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
        words: dict[str, Any] = {option: settings.pop(x, None) for x, option in _WORDS.items()}
        words["num_splits"] = int(settings.pop("splits", 0))
        options = {**words, "config": {name: int(value) for name, value in settings.items()}}
    except ValueError:
        raise argparse.ArgumentTypeError("expected NAME=INTEGER,NAME=INTEGER,...") from None
    if words["storage"] not in (None, *_ALL_STORAGES):
        raise argparse.ArgumentTypeError(f"expected a storage of {','.join(_ALL_STORAGES)}")
    return {name: value for name, value in options.items() if value}


def make_parser(description: str, default_json: Path) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    repeated: dict[str, Any] = {"action": "append", "default": []}
    number: dict[str, Any] = {"type": int, "metavar": "N"}
    add("grids", nargs="*", metavar="GRID", help=", ".join(GRIDS))
    add(
        "--activations",
        type=Path,
        metavar="FILE",
        help="for the grid `activations`: a safetensors file with LAYER.q, .k, .v and .dout of\n"
        "causal attention, each [1, tokens, heads, size] in bf16 or fp16",
    )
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
        help=f"of {','.join(PEERS)}, or none;\n"
        "by default all that are installed, but flex only for variants and masks",
    )
    add(
        "--config",
        type=_overrides,
        **repeated,
        metavar="NAME=VALUE,...",
        help="adds flashjit with these overrides; form=, softmax=, splits=, kernels= and storage= "
        "work too.\n"
        f"A storage is one of {','.join(_ALL_STORAGES)}; e4m3 by default in the fp8 grid",
    )
    add("--splits", type=_integers, default=[], metavar="N,...", help="adds these split counts")
    add(
        "--form",
        choices=("fused", "split"),
        **repeated,
        help="adds flashjit with this backward form",
    )
    add(
        "--portable",
        action="store_true",
        help="adds flashjit's kernels for sm_80 and later, to be held against fa2",
    )
    add(
        "--tune",
        type=float,
        metavar="SECONDS",
        help="adds `tuned`, the winner of so long a `flashjit tune` on each case",
    )
    add(
        "--rounds",
        **number,
        choices=range(100),
        default=3,
        help="3 by default; 0 times nothing, and only checks",
    )
    add("--json", type=Path, default=default_json, help="default: build/peers.json")
    add("--chart", type=Path, metavar="FILE.svg", help="also draws the results, as chart.py does")
    add("--resume", action="store_true", help="continues the run that wrote the JSON file")
    add = parser.add_argument_group("a custom shape").add_argument
    add("--shape", type=_integers, **repeated, metavar="B,H,KV_H,SEQ_Q,SEQ_K")
    add("--variant", type=_some_of(("full", *VARIANTS)), help=f"of full,{','.join(VARIANTS)}")
    add("--window", type=_window, metavar="LEFT,RIGHT", help="on top of the variant; -1: no limit")
    add("--layout", choices=("bshd", "bhsd", "thd"), help="thd packs lengths from 1 to SEQ_Q")
    add("--lengths", type=_integers, metavar="N,...", help="the B packed lengths; implies thd")
    add("--kind", choices=STORAGES, help="attention by default")
    add("--page-size", **number, choices=[2**i for i in range(13)], help="16 by default")
    add("--dtype", choices=DTYPES)
    add(
        "--device",
        choices=("cuda", "cpu"),
        help=f"also for {', '.join(_GRIDS_ON_ANY_DEVICE)}",
    )
    return parser


def _custom_cases(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Case]:
    traits = {
        name: value
        for name in ("window", "layout", "lengths", "kind", "page_size", "dtype", "device")
        if (value := getattr(args, name))
    }
    if not args.shape and set(args.grids) <= set(_GRIDS_ON_ANY_DEVICE):
        traits.pop("device", None)
    if not args.shape and (traits or args.variant):
        flag = next(iter(traits), "variant").replace("_", "-")
        parser.error(f"--{flag} describes a --shape; --match filters a grid")
    if any(len(shape) != 5 or shape[1] % shape[2] for shape in args.shape):
        parser.error("expected five numbers in --shape, with H a multiple of KV_H")
    if args.page_size and args.kind != "decode":
        parser.error("--page-size describes a --shape of --kind decode")
    if args.window and "window1024" in (args.variant or ()):
        parser.error("the variant window1024 has a window already; leave out --window")
    if lengths := traits.pop("lengths", None):
        traits = {"layout": "thd", **traits, "given_lengths": tuple(lengths)}
        fit = all(len(lengths) == b and max(lengths) <= sq for b, _, _, sq, _ in args.shape)
        if not fit or traits["layout"] != "thd":
            parser.error("--lengths takes B lengths of at most SEQ_Q, and no layout but thd")
    cases = [
        Case(b, h, kv, sq, sk, dim, variant, **traits)
        for b, h, kv, sq, sk in args.shape
        for dim in args.head_dims or [128]
        for variant in args.variant or ["full" if sq == 1 else "causal"]
    ]
    if any(
        case.packed and (case.seq_q != case.seq_k or case.kind != "attention") for case in cases
    ):
        parser.error("packed sequences take SEQ_Q equal to SEQ_K, and --kind attention")
    return cases


def _small_model(case: Case) -> Case:
    small = replace(case, heads=2, kv_heads=1 + (case.heads == case.kv_heads), device="cpu")
    if not case.packed:
        tokens = min(case.seq_q, 256 + case.seq_q // 256)  # so that the labels still differ
        return replace(small, batch=min(case.batch, 2), seq_q=tokens, seq_k=tokens)
    lengths = tuple(min(x, 256) for x in case.lengths[:3])
    return replace(small, batch=3, seq_q=max(lengths), seq_k=max(lengths), given_lengths=lengths)


def _named_grid(parser: argparse.ArgumentParser, args: argparse.Namespace, name: str) -> list[Case]:
    cases = GRIDS[name]
    if name == "activations":
        try:
            cases = [case_of_layer(layer) for layer in read_layers(args.activations)]
        except ValueError as error:
            parser.error(f"--activations {args.activations}: {error}")
    if name in _SCORED_GRIDS and args.device == "cpu":
        return [replace(case, batch=1, device="cpu") for case in cases]
    if name == "masks" and args.device == "cpu":
        small: dict[str, Any] = {"heads": 2, "kv_heads": 2, "seq_q": 1024, "seq_k": 1024}
        return [replace(case, **small, device="cpu") for case in cases]
    if name == "wide" and args.device == "cpu":
        small = {"heads": 4, "kv_heads": 1, "seq_q": 64, "seq_k": 2304}
        return [replace(case, **small, device="cpu") for case in cases]
    if name == "scores" and args.device == "cpu":
        small = {"batch": 2, "heads": 4, "kv_heads": 4, "seq_q": 128, "seq_k": 128}
        return [replace(case, **small, device="cpu") for case in cases]
    if name == "models" and args.device == "cpu":
        return [_small_model(case) for case in cases]
    if name == "serving" and args.device == "cpu":
        return [replace(case, device="cpu") for case in cases]
    return cases


def chosen_grids(
    parser: argparse.ArgumentParser, args: argparse.Namespace
) -> dict[str, list[Case]]:
    if not set(args.grids) <= set(GRIDS):
        parser.error(f"expected grids of {', '.join(GRIDS)}")
    if ("activations" in args.grids) != bool(args.activations):
        parser.error("the grid `activations` and --activations FILE go together")
    if args.chart and not args.rounds:
        parser.error("--chart draws times, and --rounds 0 takes none")
    for peer in (PEERS[name] for name in args.peers or ()):
        if not peer.is_installed:
            parser.error(f"the peer {peer.name} needs the package {peer.package}")
    grids = {name: _named_grid(parser, args, name) for name in args.grids}
    grids["custom"] = _custom_cases(parser, args)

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
    if args.tune is not None and (args.tune <= 0 or args.device == "cpu" or "cpu" in grids):
        parser.error("--tune takes a positive number of seconds, and cases on a GPU")
    if args.tune and (unknown := sorted(grids.keys() & set(_UNTUNED_GRIDS))):
        parser.error(f"--tune does not know the grid `{unknown[0]}`; try settings with --config")
    return grids
