"""The host time of a repeated small call, beside that of PyTorch's own attention.

The tensors are so small that a GPU keeps up with the host. The queue is emptied between short
bursts of calls, so that no launch waits for room in it. On the CPU a call includes its computation.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import flashjit

BURST = 100
Call = Callable[[], Any]


class Empty(torch.autograd.Function):
    """What autograd itself takes for a function of three tensors that is written in Python."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        ctx.save_for_backward(q, k, v)
        return torch.empty_like(q)

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(torch.empty_like, ctx.saved_tensors))


def cases(device: str, length: int, compiled: bool) -> Iterator[tuple[str, Call, Call | None]]:
    """A name, flashjit's call, and PyTorch's if it has one that does the same."""
    q, k, v = (torch.randn(1, 2, length, 64, dtype=torch.bfloat16, device=device) for _ in "qkv")
    tq, tk, tv = trained = [x.clone().requires_grad_() for x in (q, k, v)]
    pq, pk, pv = (x[0].transpose(0, 1).contiguous() for x in (q, k, v))
    bounds = torch.tensor([0, length], dtype=torch.int32, device=device)
    document = torch.zeros(length, dtype=torch.int32, device=device)
    bias = torch.zeros(1, 2, length, length, dtype=q.dtype, device=device)
    token, lengths, cap = q[:, :, :1].clone(), bounds[1:] - 1, 30.0
    attention, decode, sdpa = flashjit.attention, flashjit.decode, scaled_dot_product_attention

    def same_document(b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return (q >= kv) & (document[q] == document[kv])

    def capped(score: Tensor, b: Tensor, h: Tensor, q: Tensor, kv: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    def with_gradients(forward: Call) -> Call:
        return lambda: torch.autograd.grad(forward(), trained, q)

    def of(**options: Any) -> Call:
        return partial(attention, q, k, v, layout="bhsd", **options)

    recorded = partial(attention, tq, tk, tv, layout="bhsd", causal=True)
    theirs = partial(sdpa, tq, tk, tv, is_causal=True)
    yield "plain", of(), partial(sdpa, q, k, v)
    yield "causal", of(causal=True), partial(sdpa, q, k, v, is_causal=True)
    yield "causal, recorded by autograd", recorded, theirs
    yield "causal, forward and backward", with_gradients(recorded), with_gradients(theirs)
    yield "an empty function, both passes", with_gradients(partial(Empty.apply, *trained)), None
    yield "window and softcap", of(causal=True, window=(31, 0), softcap=cap), None
    yield "bias", of(bias=bias), partial(sdpa, q, k, v, bias)
    yield "packed", partial(attention, pq, pk, pv, cu_seqlens_q=bounds, causal=True), None
    yield "mask_mod, causal", of(mask_mod=lambda b, h, q, kv: q >= kv), None
    yield "mask_mod, causal documents", of(mask_mod=same_document), None
    yield "score_mod, softcap", of(score_mod=capped), None
    step = partial(decode, token, k, v, layout="bhsd", lengths=lengths)
    yield "decode", step, partial(sdpa, token, k, v)
    yield "decode with an append", partial(step, k_new=token, v_new=token), None
    drop_in = partial(flashjit.scaled_dot_product_attention, q, k, v, is_causal=True)
    yield "causal, as SDPA", drop_in, partial(sdpa, q, k, v, is_causal=True)
    if compiled:
        ours = torch.compile(lambda *x: attention(*x, layout="bhsd", causal=True), fullgraph=True)
        other = torch.compile(lambda q, k, v: sdpa(q, k, v, is_causal=True), fullgraph=True)
        yield "causal, compiled", partial(ours, q, k, v), partial(other, q, k, v)


def burst(call: Call, device: str) -> float:
    """Microseconds for each call."""
    call()
    if device != "cpu":
        torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(BURST):
        call()
    return (time.perf_counter() - start) / BURST * 1e6


def microseconds(calls: list[Call], device: str, bursts: int) -> dict[Call, float]:
    """The medians. The calls take turns, as a host's speed drifts."""
    rounds = [[burst(call, device) for call in calls] for _ in range(1 + bursts)]
    return dict(zip(calls, map(statistics.median, zip(*rounds[1:], strict=True)), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--length", type=int, default=128, help="of the queries and the keys")
    parser.add_argument("--bursts", type=int, default=21, help=f"each of {BURST} calls")
    parser.add_argument("--compiled", action="store_true", help="adds a case under torch.compile")
    parser.add_argument("--json", type=Path, help="where to write the figures too")
    arguments = parser.parse_args()
    device = arguments.device
    listed = list(cases(device, arguments.length, arguments.compiled))
    with ThreadPoolExecutor() as pool:  # compiles side by side; a failure shows again below
        for name, call, _ in listed:
            if "compiled" not in name:
                pool.submit(call)

    machine = "the CPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"Microseconds of host time for each call, on {machine}, PyTorch {torch.__version__}")
    print(f"{'':32}{'flashjit':>10}{'SDPA':>10}")
    every_call = [call for _, *calls in listed for call in calls if call]
    medians = microseconds(every_call, device, arguments.bursts)
    figures = {name: [call and medians[call] for call in calls] for name, *calls in listed}
    for name, row in figures.items():
        print(f"{name:32}", *(f"{x:10.1f}" for x in row if x is not None), sep="")
    if arguments.json:
        rows = {name: {"flashjit": ours, "sdpa": other} for name, (ours, other) in figures.items()}
        arguments.json.write_text(json.dumps({"device": machine, "microseconds": rows}, indent=2))


if __name__ == "__main__":
    main()
