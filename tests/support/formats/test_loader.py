"""Work in other processes gives the same items, in bounded memory, and leaves no process behind."""

import os
import signal
from itertools import count, islice

import psutil
import pytest
import torch

from support.formats import loader


def test_streams_that_are_read_at_different_rates_stay_in_order_and_do_not_pile_up():
    slow_jobs = count()
    fast, slow = loader.map_streams(str, [count(), slow_jobs], 2)
    assert list(islice(fast, 500)) == list(map(str, range(500)))
    assert list(islice(slow, 3)) == ["0", "1", "2"]
    assert next(slow_jobs) <= 2 * loader.AHEAD + 4


def test_large_and_small_tensors_arrive_and_only_the_large_are_shared():
    size = loader.SHARED_BYTES
    items = loader.in_a_process((torch.full((size,), i), torch.tensor([i])) for i in count())
    for i, (large, small) in enumerate(list(islice(items, 3))):
        assert large.unique().tolist() == small.tolist() == [i]
        assert large.is_shared() and not small.is_shared()


def test_an_error_in_a_worker_surfaces_as_itself():
    def items():
        yield from loader.map_streams(lambda job: 1 / job, [count()], 1)[0]

    with pytest.raises(ZeroDivisionError):
        next(loader.in_a_process(items()))


@pytest.mark.parametrize("killed", [False, True])
def test_the_workers_leave_with_the_packer(killed):
    def pids():
        for worker in loader.map_streams(lambda job: os.getpid(), [count()], 1)[0]:
            yield os.getpid(), worker

    items = loader.in_a_process(pids())
    packer, worker = map(psutil.Process, next(items))
    if killed:
        packer.send_signal(signal.SIGKILL)
        with pytest.raises(OSError, match="the loader's process has died"):
            list(items)
    items.close()
    _, alive = psutil.wait_procs([packer, worker], timeout=5)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in alive)
