"""What the benchmarks share: the form of a result, how long a call takes, and its peak memory."""

import math
import statistics
import timeit
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

from support.layers.hardware import now


def result(case: str, peer: str, speedup: float, headline: bool, **columns: object) -> dict:
    """One row of bench.py's table."""
    return {"case": case, "peer": peer, "speedup": speedup, "headline": headline, **columns}


def race(
    calls: Mapping[str, Callable], rounds: int = 5, warmup: int = 1, patience_s: float = math.inf
) -> dict[str, float]:
    """The median seconds of each call. They take turns, so that heat or a busy neighbour slows all of them alike.

    A call drops out once its timed laps add up to `patience_s`.
    """
    laps: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(warmup + rounds):
        for name, call in calls.items():
            if sum(laps[name][warmup:]) < patience_s:
                start = now()
                call()
                laps[name].append(now() - start)
    return {name: statistics.median(seconds[warmup:]) for name, seconds in laps.items()}


def bandwidth(device: torch.device) -> float:
    """The bytes that can be read in a second, from far more memory than any cache holds."""
    x = torch.rand(2**28, device=device)
    return x.nbytes / min(timeit.repeat(x.sum, timer=now, repeat=5, number=1))


def peak_bytes(call: Callable[[], object], device: torch.device) -> int:
    """The most that torch holds on `device` during the call, beyond what it held before."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        if event.name() == "[memory]":
            held += event.nbytes()
            peak = max(peak, held)
    return peak
