"""Times one round of calls."""

import time

import torch

from peers_suite.contenders import Run

CALLS_PER_ROUND = 6
REST_SECONDS = 0.03  # sustained load lowers the clocks
_FLUSH_BYTES = 256 << 20
_SPIN_CYCLES = (8_000_000, 32_000_000, 128_000_000)  # the first is about 4 ms


class CpuTimer:
    def round(self, run: Run) -> list[float]:
        time.sleep(REST_SECONDS)
        seconds = []
        for _ in range(CALLS_PER_ROUND):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        return seconds


class GpuTimer:
    """Queues the calls behind a spinning kernel, so that the host's time does not count."""

    def __init__(self) -> None:
        self._flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        self._events = [
            (torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True))
            for _ in range(CALLS_PER_ROUND)
        ]

    def round(self, run: Run) -> list[float]:
        for cycles in _SPIN_CYCLES:
            time.sleep(REST_SECONDS)
            torch.cuda._sleep(cycles)
            queued_ahead = []
            for start, end in self._events:
                self._flush.zero_()
                start.record()
                run()
                end.record()
                if not start.query():
                    queued_ahead.append((start, end))
            torch.cuda.synchronize()
            if len(queued_ahead) == CALLS_PER_ROUND:
                break
        if not queued_ahead:
            raise RuntimeError("the call waits for the GPU, so its time would include the host's")
        return [start.elapsed_time(end) / 1e3 for start, end in queued_ahead]


Timer = CpuTimer | GpuTimer
