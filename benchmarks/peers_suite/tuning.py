"""The tuner's winners as contenders, to show how far the defaults are from them."""

import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from peers_suite.activations import OPERANDS
from peers_suite.cases import DOCUMENTS, Case, make_data
from peers_suite.contenders import Flashjit

_BUILT_LIBRARY = Path(__file__).resolve().parents[2] / "build/lib/libflashjit.so"
_DOCUMENT_RUNS = ",".join(map(str, DOCUMENTS))
_VARIANT_FLAGS = {
    "full": "",
    "causal": "--causal",
    "causal_by_hand": "--causal",
    "window1024": "--mask window(1023,0)",
    "document": f"--causal --mask same_document(ids) --fill ids=runs:{_DOCUMENT_RUNS}",
    "prefix2048": "--mask prefix(2048)",
    "alibi": "--causal --score alibi(exp2(-8*(head+1)/{heads}))",
    "softcap50": "--causal --score softcap(50)",
}


def problem_flags(case: Case) -> list[str]:
    """The case, as the command line `flashjit` takes it."""
    flags = _VARIANT_FLAGS[case.variant].format(heads=case.heads).split()
    if case.window and "--mask" in flags:
        flags[flags.index("--mask") + 1] += f" && window{case.window}"
    elif case.window:
        flags += ["--mask", f"window{case.window}"]
    sizes = f"--batch {case.batch} --seq-q {case.seq_q} --seq-k {case.seq_k}"
    if case.packed:
        sizes = f"--lengths {','.join(map(str, case.lengths))}"
    heads = f"--heads {case.heads} --kv-heads {case.kv_heads} --head-dim {case.head_dim}"
    form = f"--layout {case.layout} --dtype {'e4m3' if case.kind == 'fp8' else case.dtype}"
    if case.is_mla:
        form += f" --values-in-keys --value-head-dim {case.value_head_dim}"
    return flags + f"{sizes} {heads} {form}".split()


def data_flags(case: Case, folder: Path) -> list[str]:
    """Which kernel is fastest depends on the scores, so the tuner gets the case's own."""
    if not case.scores:
        return []
    from safetensors.torch import save_file

    path, tensors = folder / "input.safetensors", make_data(case)[:4]
    save_file({name: x.detach() for name, x in zip(OPERANDS, tensors, strict=True)}, path)
    return ["--input", str(path)]


def _share_kernels(program: Path, cache: Path) -> None:
    """Links the usual cache's kernels into `cache`, so that no case compiles them anew."""
    listing = subprocess.run([program, "cache", "list", "--json"], capture_output=True, check=True)
    for folder in Path(json.loads(listing.stdout)["directory"]).glob("kernels-*"):
        (cache / folder.name).symlink_to(folder.resolve())


def tuned_contenders(case: Case, passes: Sequence[str], seconds: float) -> list[Flashjit]:
    """One for each pass. Where the tuner finds nothing better, it is the default once more."""
    tuned = {"fwd": "decode" if case.kind == "decode" else "forward", "bwd": "backward"}
    tuned = {ours: name for ours, name in tuned.items() if ours in passes and ours in case.passes}
    if not tuned:
        return []
    program = Path(os.environ.get("FLASHJIT_LIBRARY", _BUILT_LIBRARY)).parent / "../bin/flashjit"
    # In the usual cache, the winners would become the defaults that they are compared with.
    with tempfile.TemporaryDirectory() as cache:
        _share_kernels(program, Path(cache))
        command = [str(program), "tune", "--json", "--seconds", str(seconds), "--cache-dir", cache]
        command += ["--pass", ",".join(tuned.values()), *problem_flags(case)]
        command += data_flags(case, Path(cache))
        finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode != 0:
        print(f"tuning {case.label} failed: {finished.stderr.strip()}", flush=True)
        return []
    report = json.loads(finished.stdout)
    contenders: list[Flashjit] = []
    for pass_name, name in tuned.items():
        before, winner = report[name]["before"], report[name]["after"]
        del winner["seconds"]
        changes = dict(winner["config"].items() - before["config"].items())
        changes |= {k: v for k, v in winner.items() if k != "config" and v != before[k]}
        counts = f"{report[name]['timed']} timed, {report[name]['untried']} left"
        print(f"tuned {case.label} {pass_name} ({counts}): {changes or 'the default'}", flush=True)
        if case.scores and contenders:  # the gradients' errors depend on the forward kernel too
            forward = contenders[0].overrides["config"]
            winner["config"] |= {k: v for k, v in forward.items() if k.startswith("forward.")}
        storage = "e4m3" if case.kind == "fp8" else "plain"
        contenders.append(Flashjit("tuned", winner, (pass_name,), storage))
    return contenders
