"""Stopwatch and scales for the benchmarks: how long a call takes, and how much memory it holds at its peak."""

import math
import statistics
import timeit
from collections.abc import Callable, Mapping

import torch
from torch.profiler import ProfilerActivity, profile

from support.layers.hardware import now


def race(
    calls: Mapping[str, Callable[[], object]], rounds: int = 5, warmup: int = 1, patience_s: float = math.inf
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
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
