"""The machine at hand: its device, its native precision, its clock and its matmul rate."""

import ctypes
import functools
import os
import platform
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4  # from malloc.h


def native_dtype(device: torch.device) -> torch.dtype:
    """bf16 where the hardware multiplies it. Elsewhere it is emulated, and many times slower than fp32."""
    native = torch.cuda.is_bf16_supported(False) if device.type == "cuda" else torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if native else torch.float32


def unusable_gpu() -> str | None:
    """If the machine has a GPU that torch cannot use, the reason. torch itself would go on without it."""
    present = any(Path("/dev").glob("nvidia[0-9]*")) or os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0"
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not present or torch.cuda.is_available():
        return None
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the first, an old driver the second
        cause = str(error).strip().partition("\n")[0]
        return (
            f"{platform.node()} has a GPU that torch {torch.__version__} cannot use ({cause}). Install a driver and a "
            "build of torch that match: CUDA 13 needs driver 580. To use the CPU instead, set CUDA_VISIBLE_DEVICES=-1"
        )
    return None


@functools.cache
def warn_once(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)


def hardware(precision: str = "auto") -> tuple[torch.device, torch.dtype]:
    """A GPU if there is one, and the dtype that `precision` names: "auto", "bf16" or "fp32"."""
    if reason := unusable_gpu():
        warn_once(f"running on the CPU: {reason}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return device, {"auto": native_dtype(device), "bf16": torch.bfloat16, "fp32": torch.float32}[precision]


def tune_process(device: torch.device) -> None:
    """Two settings of the whole process, for models whose input lengths never repeat."""
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        # glibc would hand each step's tensors back to the system, and fresh pages cost more than most of their uses.
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def keep_freed_memory(device: torch.device) -> None:
    """Never hand memory back to the system, however much is free: the next training step needs as much again."""
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)


def to_device(value: Any, device: torch.device) -> Any:
    """A tensor, or lists and named tuples of tensors."""
    if isinstance(value, Tensor):
        return value.to(device)
    moved = [to_device(item, device) for item in value]
    return moved if isinstance(value, list) else type(value)(*moved)


def record_graph(forward: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
    """The kernels that `forward` launches, and the tensor that each replay of them fills."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()  # libraries set themselves up on first use, which must not be recorded
        graph.capture_begin(capture_error_mode="thread_local")
        result = forward()
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, result


def now() -> float:
    """The clock, once the GPU has finished what it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """The best rate of a large matmul, so call it while idle."""
    x = torch.randn([8192 if device.type == "cuda" else 1024] * 2, device=device, dtype=dtype)
    return 2 * len(x) ** 3 / min(timeit.repeat(lambda: x @ x, timer=now, repeat=20, number=1))
