"""Runs the contenders on one case after another, and outlives their failures."""

import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.process import BaseProcess
from typing import NoReturn

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import flashjit
from peers_suite.accuracy import Accuracy, gross_error
from peers_suite.cases import Case, Data, cache_elements, forward_flops, make_data
from peers_suite.checking import FP8_KERNEL_LIMIT, Checker, relative_error
from peers_suite.contenders import PEERS, Contender, Flashjit, Run, load_flex_compiler
from peers_suite.results import Result
from peers_suite.score_checking import ScoreChecker
from peers_suite.serving import ServingChecker
from peers_suite.storage import as_seen, in_fp8
from peers_suite.timing import CpuTimer, GpuTimer, Timer

_BACKWARD_FLOPS_FACTOR = 2.5
_HANG_SECONDS = 10
_MOST_FLEX_COMPILERS, _FLEX_SECONDS = 8, 120


def _new_thread() -> ThreadPoolExecutor:
    """One that also runs its own backward passes."""
    return ThreadPoolExecutor(
        1, initializer=torch.autograd.set_multithreading_enabled, initargs=(False,)
    )


@dataclass
class Job:
    grid: str
    case: Case
    contenders: list[Contender]
    # PyTorch keeps cuDNN's plans for each thread. With a thread to each job, all plans can be
    # built side by side, and are still there when the jobs are timed one by one.
    thread: ThreadPoolExecutor = field(default_factory=_new_thread)


def _fill_flex_cache(work: Sequence[tuple[Case, str]]) -> None:
    for case, pass_name in work:
        with suppress(Exception):
            PEERS["flex"].precompile(case, pass_name)
    os._exit(0)  # an orderly exit takes seconds


def _start_flex_compilers(work: Sequence[tuple[Case, str]], cores: int) -> list[BaseProcess]:
    """Processes that leave FlexAttention's kernels on disk, where the timing process finds them."""
    count = min(len(work), cores, _MOST_FLEX_COMPILERS)
    spawn = multiprocessing.get_context("spawn")
    processes: list[BaseProcess] = [
        spawn.Process(target=_fill_flex_cache, args=(work[i::count],), daemon=True)
        for i in range(count)
    ]
    for process in processes:
        process.start()
    return processes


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
        cores = len(os.sched_getaffinity(0))
        entries = [(job.case, *entry) for job in jobs for entry in self.entries(job)]
        flex = {case: name for case, name, contender in entries if contender is PEERS["flex"]}
        flex_compilers = _start_flex_compilers(list(flex.items()), cores)
        turns = threading.Semaphore(cores)
        # The choice of back end is the whole process's: threads must all restore the same one.
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), ThreadPoolExecutor(cores) as threads:
            plans = [job.thread.submit(self._build_cudnn_plans, job, turns) for job in jobs]
            futures = {
                (case, pass_name, contender.name): threads.submit(
                    contender.precompile, case, pass_name
                )
                for case, pass_name, contender in entries
                if isinstance(contender, Flashjit)
            }
            if flex:
                with suppress(Exception):  # it shows again, and is reported, when flex is timed
                    load_flex_compiler()
            wait(plans)
        for process in flex_compilers:  # they launch kernels too, which would disturb the timing
            process.join(_FLEX_SECONDS)
            process.kill()
        for key, future in futures.items():
            if error := future.exception():
                self._compile_errors[key] = error.with_traceback(None)

    def _build_cudnn_plans(self, job: Job, turns: threading.Semaphore) -> None:
        passes = [name for name, contender in self.entries(job) if contender is PEERS["cudnn"]]
        if passes:
            with turns, suppress(Exception):
                torch.cuda.synchronize()  # gives a new thread its context
                PEERS["cudnn"].precompile(job.case, passes[-1])

    def measure(self, job: Job) -> None:
        job.thread.submit(self._measure, job).result()
        job.thread.shutdown()

    def _measure(self, job: Job) -> None:
        if not (entries := self.entries(job)):
            return
        case, data = job.case, make_data(job.case)
        flops = forward_flops(case)
        backward = any(name != "fwd" for name, _ in entries)
        checking = ScoreChecker if case.row else ServingChecker if case.requests else Checker
        checker = Accuracy(case, data) if case.scores else checking(case, data, backward)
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
        self,
        case: Case,
        data: Data,
        contender: Contender,
        result: Result,
        checker: Checker | ScoreChecker | ServingChecker | Accuracy,
    ) -> Run | None:
        with self._attempt(case, contender, result):
            if error := self._compile_errors.get((case, result.pass_name, contender.name)):
                raise error
            run = contender.bind(case, data, result.pass_name)
            first = run()
            if isinstance(checker, Accuracy):
                result.errors = checker.errors(first)
                fault = gross_error(result.errors)
            else:
                fault = checker.fault(contender.name, first, in_fp8(contender.storage, "q"))
            if case.kind == "decode":
                size = 1 if in_fp8(contender.storage, "k") else data.k.element_size()
                result.bytes = cache_elements(case) * size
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
