"""Run a benchmark's rows in worker processes: compile side by side, then time one at a time on a quiet machine.

A row that fails, crashes or hangs is reported as failed, and the other rows still run.
"""

from __future__ import annotations

import argparse
import contextlib
import json
import multiprocessing
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]
Prepare = Callable[[Any], Callable[[], Row]]  # compiles a job, and returns the function that times it

CONTEXT = multiprocessing.get_context("spawn")
MEMORY_SLOTS = 5
memory_slot: contextlib.AbstractContextManager[Any] = contextlib.nullcontext()  # hold it to fill much of the GPU


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", type=int, default=1, help="processes that compile at once (first_s then suffers)")
    parser.add_argument("--timeout", type=float, default=300, help="seconds that one row may take to compile or time")
    parser.add_argument("--json", type=Path, help="rewritten after every row")


def save(rows: list[Row], path: Path | None) -> None:
    if path:
        path.write_text(json.dumps(rows, indent=1))


def device_is_healthy() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
    except RuntimeError:
        return False
    return True


def serve(prepare: Prepare, pipe: Connection, slot: contextlib.AbstractContextManager[Any]) -> None:
    """The first request for a job prepares it, and the second times it."""
    global memory_slot
    memory_slot = slot
    timers: dict[Hashable, Callable[[], Row]] = {}
    while (job := pipe.recv()) is not None:
        row = None
        try:
            if job in timers:
                row = timers.pop(job)()
            else:
                timers[job] = prepare(job)
        except Exception as failure:
            traceback.print_exc(limit=-6)
            row = {"failed": " ".join(f"{type(failure).__name__}: {failure}".split())[:300]}
        pipe.send((row, device_is_healthy()))


class Worker:
    def __init__(self, prepare: Prepare, slot: object, timeout: float) -> None:
        self.pipe, theirs = CONTEXT.Pipe()
        self.process = CONTEXT.Process(target=serve, args=(prepare, theirs, slot))
        self.process.start()
        theirs.close()
        self.timeout = timeout
        self.usable = True

    def advance(self, job: Hashable) -> Row | None:
        try:
            self.pipe.send(job)
            if self.pipe.poll(self.timeout):
                row, self.usable = self.pipe.recv()
            else:
                row, self.usable = {"failed": f"no answer in {self.timeout:g} s"}, False
        except (EOFError, ConnectionError):
            self.process.join()
            row, self.usable = {"failed": f"the process died with status {self.process.exitcode}"}, False
        if not self.usable:
            self.process.kill()  # a hung kernel would spoil the others' timings
        return row

    def prepare(self, jobs: Sequence[Hashable]) -> dict[Hashable, Row | None]:
        return {job: self.advance(job) for job in jobs if self.usable}

    def close(self) -> None:
        with contextlib.suppress(ConnectionError):
            self.pipe.send(None)

    def join(self) -> None:
        self.process.join(10)
        self.process.kill()


def run_rows(
    prepare: Prepare, jobs: Sequence[Hashable], processes: int, timeout: float, jobs_per_process: int | None = None
) -> Iterator[tuple[Any, Row]]:
    """Yield each job with its row. The jobs that a lost process held go to a new one."""
    pending = list(jobs)
    while pending:
        batch = pending[: processes * jobs_per_process] if jobs_per_process else pending[:]
        shares = [batch[i::processes] for i in range(min(processes, len(batch)))]
        slot = CONTEXT.Semaphore(MEMORY_SLOTS)
        workers = [Worker(prepare, slot, timeout) for _ in shares]
        try:
            with ThreadPoolExecutor(len(workers)) as pool:
                prepared = list(pool.map(Worker.prepare, workers, shares))
            for index, job in enumerate(batch):
                worker, failures = workers[index % processes], prepared[index % processes]
                if row := failures.get(job) or (worker.advance(job) if worker.usable else None):
                    pending.remove(job)
                    yield job, row
        finally:
            for worker in workers:
                worker.close()
            for worker in workers:
                worker.join()
