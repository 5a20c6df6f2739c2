"""Use every core for work that Python does itself, such as synthesis."""

import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import TypeVar

import torch

T = TypeVar("T")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def leave_with_parent() -> None:
    """A pool's worker would otherwise outlive a parent that is killed."""

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def start_worker() -> None:
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    leave_with_parent()


def in_order(function: Callable[..., T], jobs: Iterable[tuple], workers: int) -> Iterator[T]:
    """`starmap` on many processes, running only a little ahead of the reader, so that memory stays flat."""
    if workers == 1:
        yield from itertools.starmap(function, jobs)
        return
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), start_worker)
    pending: deque[Future] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(function, *job))
            if len(pending) > 16 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
    finally:
        pool.shutdown(cancel_futures=True)
