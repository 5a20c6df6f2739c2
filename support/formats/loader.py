"""Make batches in other processes, so that the one that trains does nothing in Python for a token or a clip.

    workers: read, decode, augment, tokenise  ->  one packer: choose, build the tree  ->  the training process

Examples are most of the work and do not depend on one another, so any number of workers share them. What goes into
a pack depends on the pack before it, so one process does all the packing. The sound arrives in shared memory.
The processes are forked: they inherit the open corpora and the tokenizer, and never touch the model's weights.
"""

import atexit
import multiprocessing
import os
import signal
import traceback
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from support.formats.config import InputError
from support.synthesis.workers import CORES, leave_with_parent

MOST_WORKERS = 8  # by default
AHEAD = 32  # examples for each worker: enough to keep it busy while the packer finishes a pack
SHARED_BYTES = 2**20  # a smaller tensor is copied through the pipe
BAD_SHARE = 0.1  # of a source's rows. With more, the fault is in the corpus as a whole.
Row = tuple[int, int]  # a source, and a row of its corpus


def default_workers(device: torch.device) -> int:
    """A CPU needs its cores for the step. Beside a GPU, a rank's cores are free, but for its own and the packer's."""
    cores = CORES // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(max(1, cores - 2), MOST_WORKERS) if device.type == "cuda" else 0


def start_process(*_: int) -> None:
    """A signal to stop may reach every process of a job. These must go on until the step has been saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    leave_with_parent()
    torch.set_num_threads(1)


@dataclass
class Calls(Dataset):
    function: Callable

    def __getitem__(self, key: tuple[int, Any]) -> tuple[int, Any]:
        stream, job = key
        return stream, self.function(job)


def map_streams(function: Callable, streams: list[Iterator], workers: int) -> list[Iterator]:
    """`map(function, stream)` for each of some endless streams, computed ahead by one set of workers."""
    ready: list[deque] = [deque() for _ in streams]
    ahead = [0] * len(streams)  # jobs that were handed out, and whose results have not been taken

    def jobs() -> Iterator[tuple[int, Any]]:
        while True:
            stream = ahead.index(min(ahead))  # so that results do not pile up for a stream that is read slowly
            ahead[stream] += 1
            yield stream, next(streams[stream])

    options: dict[str, Any] = {"multiprocessing_context": "fork", "worker_init_fn": start_process}
    options |= {"num_workers": workers, "prefetch_factor": AHEAD}
    arrivals = iter(DataLoader(Calls(function), batch_size=None, sampler=jobs(), collate_fn=tuple, **options))

    def results(stream: int) -> Iterator:
        while True:
            while not ready[stream]:
                owner, result = next(arrivals)
                ready[owner].append(result)
            ahead[stream] -= 1
            yield ready[stream].popleft()

    return [results(stream) for stream in range(len(streams))]


class Sender(ForkingPickler):
    """Torch shares every tensor through a file descriptor, of which a process may have only a thousand."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.nbytes < SHARED_BYTES:
            return torch.from_numpy, (value.numpy(),)
        return NotImplemented


def in_a_process(items: Iterator) -> Iterator:
    """The items of an endless generator, each made in another process while the one before is in use."""
    ours, theirs = multiprocessing.Pipe()

    def produce() -> None:
        start_process()
        try:
            for item in items:
                theirs.send_bytes(Sender.dumps(item))
                theirs.recv()  # rest until it is taken: handing over shared memory needs this process's attention
        except Exception as error:
            error.add_note(f"In the loader's process:\n{traceback.format_exc()}")
            theirs.send(error)
            theirs.recv()

    # Not a DataLoader's worker, because those may not have workers of their own.
    process = multiprocessing.get_context("fork").Process(target=produce)
    process.start()
    theirs.close()
    atexit.register(process.kill)  # Python waits for its children when it exits
    try:
        while True:
            try:
                item = ours.recv()
                ours.send("taken")
            except (EOFError, ConnectionError):
                raise OSError("the loader's process has died; if memory ran out, lower loader_workers") from None
            if isinstance(item, Exception):
                raise item
            yield item
    finally:
        process.kill()
        process.join()
        atexit.unregister(process.kill)


def too_many(bad_rows: dict[Row, str], mixture: Any) -> InputError | None:
    """The error that stops the run, if the last of these rows is more than it may skip."""
    by_source: Counter = Counter()
    for (source, _), cause in bad_rows.items():
        by_source[source] += 1
        if by_source.total() > mixture.max_bad_rows:
            return InputError(f"{cause} (a run skips max_bad_rows = {mixture.max_bad_rows} rows)")
        if by_source[source] > BAD_SHARE * len(mixture.corpora[source]):
            return InputError(f"{cause} (over {BAD_SHARE:.0%} of this source's rows are bad)")
    return None
