"""Times the host's part of flashjit.distributed on packed documents. Start it with torchrun."""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from flashjit import distributed


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """Microseconds until it returns, from an idle device."""
    torch.cuda.synchronize()
    dist.barrier()
    start = time.perf_counter()
    result = work()
    return (time.perf_counter() - start) * 1e6, result


def measure(schedule: str, settings: argparse.Namespace) -> dict[str, float]:
    torch.manual_seed(0)
    ends = (64 + torch.empty(1000).log_normal_(8, 1.5)).cumsum(0).int()
    edges = torch.tensor([0, *ends[ends < settings.length].tolist(), settings.length]).int()
    sharding = distributed.Sharding(
        settings.length, schedule=schedule, causal=True, cu_seqlens=edges
    )
    rows = len(distributed.tokens(sharding=sharding))
    q, k, v = (
        torch.randn(rows, heads, 128, dtype=torch.bfloat16, device="cuda", requires_grad=True)
        for heads in (settings.heads, settings.kv_heads, settings.kv_heads)
    )
    options: dict[str, Any] = {"sharding": sharding, "causal": True, "cu_seqlens_q": edges.cuda()}

    def both() -> tuple[float, float]:
        forward, out = timed(lambda: distributed.attention(q, k, v, **options))
        return forward, timed(lambda: torch.autograd.grad(out, (q, k, v), out))[0]

    both()
    forward, backward = zip(*[both() for _ in range(settings.repeats)], strict=True)
    return {"forward": statistics.median(forward), "backward": statistics.median(backward)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for flag, default in {"length": 131072, "heads": 32, "kv-heads": 8, "repeats": 9}.items():
        parser.add_argument(f"--{flag}", type=int, default=default)
    parser.add_argument("--schedules", default="balanced,zigzag")
    settings = parser.parse_args()
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("gloo")
    for schedule in settings.schedules.split(","):
        for name, own in measure(schedule, settings).items():
            everyone = [0.0] * dist.get_world_size()
            dist.all_gather_object(everyone, round(own))
            if dist.get_rank() == 0:
                print(f"{schedule} {name}, each rank's microseconds: {everyone}", flush=True)
    distributed.close()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
