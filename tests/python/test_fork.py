"""Forks while other threads load the library, compile and run."""

import itertools
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch

import flashjit

FORKS = 8


def is_right(period: int, q: torch.Tensor) -> bool:
    """Each period is a constant of the mask, and so another variant to compile."""

    def mask(b, h, row, column):
        return (row + column) % period != 1

    out = flashjit.attention(q, q, q, mask_mod=mask)
    x, places = q.transpose(1, 2), torch.arange(q.shape[1])
    scores = (x @ x.mT / 4).masked_fill(~mask(0, 0, places[:, None], places), -torch.inf)
    return torch.allclose(out.transpose(1, 2), scores.softmax(-1) @ x, atol=1e-4)


def main() -> None:
    """Runs in a process of its own, in which nothing has been loaded yet."""
    torch.set_num_threads(2)
    q = torch.randn(1, 24, 2, 16)
    periods, finished = [3], threading.Event()

    def compile_more() -> None:
        for period in itertools.takewhile(lambda _: not finished.is_set(), itertools.count(3)):
            periods.append(period)
            assert is_right(period, q)

    thread = threading.Thread(target=compile_more)
    thread.start()
    children = []
    for number in range(FORKS):
        # From the first call, which loads LLVM, to later ones.
        time.sleep(0.001 * 2**number)
        if (child := os.fork()) == 0:
            signal.alarm(30)
            torch.set_num_threads(1)  # as in a DataLoader's worker: OpenMP does not survive a fork
            os._exit(0 if is_right(periods[-1], q) and is_right(2, q) else 1)
        children.append(child)
    finished.set()
    thread.join()
    print([os.waitpid(child, 0)[1] for child in children])


def test_a_child_runs_a_new_variant_and_the_one_that_was_being_compiled() -> None:
    environment = os.environ | {"PYTHONPATH": str(Path(flashjit.__file__).parents[1])}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stdout.strip() == str([0] * FORKS), done.stderr
    assert "Traceback" not in done.stderr


if __name__ == "__main__":
    main()
