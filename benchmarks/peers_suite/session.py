"""Runs the contenders on one case after another, and outlives their failures."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import NoReturn

import torch

import flashjit
from peers_suite.cases import Case, Data, cache_elements, forward_flops, make_data
from peers_suite.checking import FP8_KERNEL_LIMIT, Checker, relative_error
from peers_suite.contenders import PEERS, Contender, Flashjit, Run, fill_flex_cache
from peers_suite.report import Result
from peers_suite.storage import as_seen, cache_element_bytes, rounds_queries
from peers_suite.timing import CpuTimer, GpuTimer, Timer

_BACKWARD_FLOPS_FACTOR = 2.5
_HANG_SECONDS = 10


@dataclass
class Job:
    grid: str
    case: Case
    contenders: Sequence[Contender]


@dataclass
class Session:
    passes: Sequence[str]
    rounds: int
    results: list[Result]
    # A faulting or hanging kernel takes the process's GPU context with it.
    restart: Callable[[], NoReturn]
    _compile_errors: dict[tuple[Case, str, str], BaseException] = field(default_factory=dict)

    def entries(self, job: Job) -> list[tuple[str, Contender]]:
        """The passes and contenders that this job still has to run."""
        settled = {
            (r.pass_name, r.contender)
            for r in self.results
            if r.status == "fatal" or (r.grid, r.case) == (job.grid, job.case.label)
        }
        broken = {r.contender for r in self.results if (r.status, r.pass_name) == ("fatal", "fwd")}
        return [
            (pass_name, contender)
            for pass_name in self.passes
            if pass_name in job.case.passes
            for contender in job.contenders
            if pass_name in contender.passes and contender.supports(job.case)
            if (pass_name, contender.name) not in settled and contender.name not in broken
        ]

    def compile(self, jobs: Sequence[Job]) -> None:
        """Does the slow part of every first call up front, on all cores."""
        entries = [(job.case, *entry) for job in jobs for entry in self.entries(job)]
        cores = len(os.sched_getaffinity(0))
        flex = {case for case, _, contender in entries if contender is PEERS["flex"]}
        with ExitStack() as pools:
            if len(flex) > 1:
                spawn = multiprocessing.get_context("spawn")
                processes = pools.enter_context(ProcessPoolExecutor(min(cores, 8), spawn))
                for case in flex:  # a failure here shows again, and is reported, when it is timed
                    processes.submit(
                        fill_flex_cache, case, "bwd" in self.passes and "bwd" in case.passes
                    )
            threads = pools.enter_context(ThreadPoolExecutor(cores))
            futures = {
                (case, pass_name, contender.name): threads.submit(
                    contender.precompile, case, pass_name
                )
                for case, pass_name, contender in entries
                if isinstance(contender, Flashjit)
            }
        for key, future in futures.items():
            if error := future.exception():
                self._compile_errors[key] = error.with_traceback(None)

    def measure(self, job: Job) -> None:
        if not (entries := self.entries(job)):
            return
        case, data = job.case, make_data(job.case)
        flops = forward_flops(case)
        checker = Checker(case, data, backward=any(name != "fwd" for name, _ in entries))
        timer: Timer = GpuTimer() if case.device == "cuda" else CpuTimer()
        for pass_name in self.passes:
            work = flops * (1 if pass_name == "fwd" else _BACKWARD_FLOPS_FACTOR)
            contenders = [contender for name, contender in entries if name == pass_name]
            results = [Result(job.grid, case.label, pass_name, c.name, work) for c in contenders]
            runs = [
                self._prepare(case, data, contender, result, checker)
                for contender, result in zip(contenders, results, strict=True)
            ]
            for _ in range(self.rounds):
                for contender, result, run in zip(contenders, results, runs, strict=True):
                    if run is not None and result.status != "failed":
                        with self._attempt(case, contender, result):
                            result.seconds += timer.round(run)
            self.results += results

    def _prepare(
        self, case: Case, data: Data, contender: Contender, result: Result, checker: Checker
    ) -> Run | None:
        with self._attempt(case, contender, result):
            if error := self._compile_errors.get((case, result.pass_name, contender.name)):
                raise error
            run = contender.bind(case, data, result.pass_name)
            first = run()
            fault = checker.fault(contender.name, first, rounds_queries(contender.storage))
            if case.kind == "decode":
                result.bytes = cache_elements(case) * cache_element_bytes(data, contender.storage)
            if case.kind == "fp8":
                result.error = relative_error(case, as_seen(case, data, contender.storage), *first)
                result.total_error = relative_error(case, data[:3], *first)
                if not result.error <= FP8_KERNEL_LIMIT:
                    fault = fault or f"out is off by {result.error:.2g} on its own inputs"
            if result.pass_name == "det" and not all(map(torch.equal, first, run())):
                fault = fault or "two runs give different bits"
            if fault:
                result.status, result.message = "wrong", fault
            return run
        return None

    @contextmanager
    def _attempt(self, case: Case, contender: Contender, result: Result) -> Iterator[None]:
        """Records a failure in `result` and carries on."""
        ours_on_gpu = isinstance(contender, Flashjit) and case.device == "cuda"
        hang = f"did not end within {_HANG_SECONDS} s"
        watchdog = threading.Timer(_HANG_SECONDS, self._abandon, (result, hang))
        if ours_on_gpu:
            watchdog.start()
        try:
            yield
        except Exception as error:
            overridden = isinstance(contender, Flashjit) and bool(contender.overrides)
            refused = overridden and isinstance(error, flashjit.InvalidArgument)
            result.status = "refused" if refused else "failed"
            result.message = f"{type(error).__name__}: {error}"
            error.__traceback__ = None  # which would keep the case's tensors alive
            if case.device == "cuda" and not _gpu_works():
                self._abandon(result, result.message)
        finally:
            watchdog.cancel()

    def _abandon(self, result: Result, message: str) -> NoReturn:
        result.status, result.message = "fatal", message
        self.results.append(result)
        self.restart()


def _gpu_works() -> bool:
    try:
        torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True
