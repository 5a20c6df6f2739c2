"""The Triton kernel behind `losses.mixture_loss`: logits in, their gradient out, in place (Apriel Voice, 7.3).

A row of 262,144 logits does not fit on the chip, so one program walks it in tiles, twice. The first walk finds the
two softmax normalisers and the KL. The second turns each tile into its gradient. No probability is ever stored: a
logit costs four reads and one write, and the kernel runs at the speed of memory.

`losses.differentiate` is the same algorithm in torch. With TRITON_INTERPRET=1 this one runs on a CPU, under a debugger.

Shapes: N rows, V vocabulary.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

TILE = 4096
OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


@triton.jit
def load(row: tl.tensor, columns: tl.tensor, V: tl.constexpr, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Capped logits in float32. Columns past the vocabulary are -inf, which is probability zero."""
    inside = columns < V
    z = tl.load(row + columns, mask=inside, other=0.0).to(tl.float32)
    if SOFTCAP is not None:
        z = SOFTCAP - 2 * SOFTCAP / (1 + tl.exp(z * (2 / SOFTCAP)))  # SOFTCAP * tanh(z / SOFTCAP)
    return tl.where(inside, z, -float("inf"))


@triton.jit
def advance(z: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: the new peak, exp(z - peak), and the factor that rescales earlier sums to it."""
    new_peak = tl.maximum(peak, tl.max(z))
    return new_peak, tl.exp(z - new_peak), tl.exp(peak - new_peak)


@triton.jit(do_not_specialize_on_alignment=["targets", "ce_weight", "kl_weight", "ce", "kl"])
def kernel(
    logits: tl.tensor,
    teacher_logits: tl.tensor,
    targets: tl.tensor,
    ce_weight: tl.tensor,
    kl_weight: tl.tensor,
    ce: tl.tensor,
    kl: tl.tensor,
    V: tl.constexpr,
    SOFTCAP: tl.constexpr,  # A constant, since torch.compile would pass a Python float as float64.
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)  # row * V passes 2**31 at 8,192 rows of Gemma's vocabulary.
    student = logits + row * V
    target, a, b = tl.load(targets + row), tl.load(ce_weight + row), tl.load(kl_weight + row)
    z_target = load(student, tl.maximum(target, 0), V, SOFTCAP)

    # The peaks start finite, or a first tile that is all -inf would give exp(-inf + inf).
    z_peak, t_peak = -3e38, -3e38
    z_sum, t_sum, gap = 0.0, 0.0, 0.0
    for start in range(0, V, TILE):
        columns = start + tl.arange(0, TILE)
        z = load(student, columns, V, SOFTCAP)
        z_peak, z_exp, rescale = advance(z, z_peak)
        z_sum = z_sum * rescale + tl.sum(z_exp)
        if teacher_logits is not None:
            t = load(teacher_logits + row * V, columns, V, SOFTCAP)
            t_peak, t_exp, rescale = advance(t, t_peak)
            t_sum = t_sum * rescale + tl.sum(t_exp)
            gap = gap * rescale + tl.sum(
                tl.where(t_exp == 0, 0.0, t_exp * (t - z))
            )  # 0 log 0 is 0.
    tl.store(ce + row, z_peak - z_target + tl.log(z_sum))
    if teacher_logits is not None:
        tl.store(kl + row, gap / t_sum + (z_peak - t_peak) + tl.log(z_sum / t_sum))

    # Walk back, since the end of the row is still in the cache.
    for start in range(0, V, TILE):
        columns = (V - 1) // TILE * TILE - start + tl.arange(0, TILE)
        z = load(student, columns, V, SOFTCAP)
        grad = (a + b) / z_sum * tl.exp(z - z_peak) - tl.where(columns == target, a, 0.0)
        if teacher_logits is not None:
            grad -= b / t_sum * tl.exp(load(teacher_logits + row * V, columns, V, SOFTCAP) - t_peak)
        if SOFTCAP is not None:
            grad *= 1 - z * z * (1 / SOFTCAP**2)
        # Rounded only now: a probability of 0.999 is 1 in bfloat16, and its gradient would vanish.
        tl.store(student + columns, grad, mask=columns < V)


def differentiate(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor,
    a: Tensor,
    b: Tensor,
    softcap: float | None,
) -> Tensor:
    """Launch one program for each row: first the rows that have a teacher, then a leaner kernel on the rest."""
    (N, V), M = logits.shape, len(teacher_logits)
    terms = a.new_zeros(2, N)
    with torch.cuda.device_of(logits):
        for start, stop, teacher in (0, M, teacher_logits), (M, N, None):
            if start < stop:
                per_row = (tensor[start:] for tensor in (targets, a, b, *terms))
                kernel[(stop - start,)](
                    logits[start:], teacher, *per_row, V, softcap, TILE, **OPTIONS
                )
    return terms
