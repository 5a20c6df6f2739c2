"""Call a function on every core: in processes, with torch's DataLoader as their pool, or in threads."""

import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from threading import Thread
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from support.formats.config import InputError

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass
class Calls(Dataset):
    """A dataset whose keys are arguments, and whose items are (result, error)."""

    function: Callable

    def __getitem__(self, arguments: tuple) -> tuple[Any, Exception | None]:
        try:
            return self.function(*arguments), None
        except (InputError, OSError) as error:  # the loader would bury its message in a traceback
            return None, error


def leave_with_parent(*_: int) -> None:
    """Without this, a worker whose parent is killed waits for ever to hand over its last result."""
    parent: Any = multiprocessing.parent_process()
    Thread(target=lambda: parent.join() or os._exit(1), daemon=True).start()


def in_order(function: Callable, jobs: Iterable[tuple], workers: int = CORES) -> Iterator:
    """`starmap` on many processes. Each runs at most 32 jobs ahead, so memory stays flat."""
    options: dict[str, Any] = {"worker_init_fn": leave_with_parent}
    if workers > 1:
        options.update(num_workers=workers, multiprocessing_context="spawn", prefetch_factor=32)
    loader = DataLoader(Calls(function), batch_size=None, sampler=jobs, collate_fn=tuple, **options)
    for result, error in loader:
        if error:
            raise error
        yield result


def on_threads(function: Callable, items: Iterable) -> Iterator:
    """`map`, for small tensors: each of torch's threads takes an item of its own, which beats sharing every matmul."""
    threads, remaining = torch.get_num_threads(), iter(items)
    try:
        with ThreadPoolExecutor(threads, initializer=torch.set_num_threads, initargs=(1,)) as pool:
            while some := list(islice(remaining, 32 * threads)):
                yield from pool.map(function, some)
    finally:
        torch.set_num_threads(threads)  # or every later thread would start with one
