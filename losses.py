"""The objective: cross-entropy plus forward KL to a frozen teacher (Apriel Voice, 6 and 7.3).

For one row, with student q = softmax(z), teacher p = softmax(t), target y and weights a and b:

    loss       = a * -log q[y]  +  b * sum(p * (log p - log q))
    dloss / dz = (a + b) * q  -  b * p  -  a * onehot(y)

`plain_mixture_loss` is the first line, with the gradient left to autograd. `mixture_loss` uses the
second, which needs only the row's own logits. It takes a chunk of rows, overwrites their logits
with the gradient, and multiplies that through the head at once. The paper keeps all N x V logits;
we keep one chunk, and rows without weight never meet the head. docs/loss.md has the derivation.

This file can be copied alone. It needs torch, and uses Triton on a GPU if that is installed.

Shapes: N rows, M of them that are distilled, H hidden width (D elsewhere), V vocabulary.
"""

import math
import os
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

try:
    import triton
    import triton.language as tl
except ImportError:
    triton = None

# A chunk is big enough that arithmetic, and not reading the head, sets the time of a matmul.
GPU_CHUNK_ROWS = 2048
CPU_CHUNK_ROWS = 512
CPU_TILE_WORDS = 2048  # a CPU takes the head in tiles too, so that casts stay in its cache
CPU_BLOCK_LOGITS = 2**19  # what `differentiate_in_torch` takes at once, to stay in the cache
KERNEL_TILE = 4096  # the words that the kernel holds on the chip at once
KERNEL_OPTIONS = {"num_warps": 8, "enable_fp_fusion": True}


def plain_mixture_loss(
    hidden: Tensor,  # (N, H)
    head: Tensor,  # (V, H)
    targets: Tensor,  # (N,)
    ce_weight: Tensor,  # (N,), with the normaliser in it
    kl_weight: Tensor,  # (N,), likewise
    teacher_hidden: Tensor | None = None,  # (N, H), where the teacher may have another H
    teacher_head: Tensor | None = None,  # (V, H)
    softcap: float | None = None,  # squashes both models' logits, as Gemma does
) -> tuple[Tensor, Tensor, Tensor]:
    """The formula as it reads. Edit this one to experiment: a recipe's `loss = "plain"` selects it.

    Returns the summed loss, and for the log each row's CE and KL, unweighted and detached. KL is 0
    in a row with no KL weight. CE is 0 in a row with no weight at all, or with a negative target.
    """
    check(hidden, head, targets, ce_weight, kl_weight, teacher_hidden, teacher_head, softcap)

    def log_probs(rows: Tensor, head: Tensor, used: Tensor) -> Tensor:
        rows = rows.where(used[:, None], 0)  # a weight of zero would not stop a NaN
        logits = rows @ head.to(rows.dtype).T
        logits = logits.to(torch.promote_types(rows.dtype, torch.float32))
        if softcap is not None:
            logits = softcap * torch.tanh(logits / softcap)
        return logits.log_softmax(1)

    distilled = kl_weight != 0
    weighted = distilled | (ce_weight != 0)
    labels = targets.long().where(weighted & (targets >= 0), -100)  # nll_loss gives 0 for -100
    log_q = log_probs(hidden, head, weighted)  # (N, V)
    ce = F.nll_loss(log_q, labels, reduction="none")  # (N,)
    kl = torch.zeros_like(ce)
    if teacher_hidden is not None and teacher_head is not None:
        log_p = log_probs(teacher_hidden.to(hidden.dtype), teacher_head, distilled).detach()
        kl = (log_p.exp() * (log_p - log_q)).sum(1)  # (N,)
        kl = kl.where(distilled, 0)
    loss = (ce_weight.detach() * ce + kl_weight.detach() * kl).sum()
    return loss, ce.detach(), kl.detach()


@torch.compiler.disable  # the row counts depend on the data, and there is nothing left to fuse
def mixture_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    ce_weight: Tensor,
    kl_weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_head: Tensor | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`plain_mixture_loss`, a chunk at a time. Only `hidden` and `head` get gradients.

    The matmuls run in `hidden`'s dtype, whatever autocast says, and the softmax in at least
    float32. So bfloat16 rows may meet a float32 head, whose gradient is then float32.
    """
    check(hidden, head, targets, ce_weight, kl_weight, teacher_hidden, teacher_head, softcap)
    if hidden.dtype == torch.float16:
        hidden = hidden.float()  # the gradient is made before a loss scaler can stop its underflow
    if not torch.is_grad_enabled():
        head = head.detach()  # or its gradient would be made all the same

    # Keep the rows with weight. The distilled come first, so the teacher takes a prefix of a chunk.
    distilled = (kl_weight != 0).nonzero()[:, 0]  # (M,)
    ce_only = ((kl_weight == 0) & (ce_weight != 0)).nonzero()[:, 0]
    rows = torch.cat([distilled, ce_only])
    precise = torch.promote_types(hidden.dtype, torch.float32)
    a = ce_weight.detach()[rows].to(precise)
    b = kl_weight.detach()[rows].to(precise)
    if teacher_hidden is None or teacher_head is None or not len(distilled):
        teacher_hidden, teacher_head = hidden, head  # placeholders: with M = 0 they are never read
    teacher_hidden = teacher_hidden.detach()[distilled].to(hidden.dtype)  # (M, H)
    labels = targets[rows].long()

    with torch.autocast(hidden.device.type, enabled=False):
        loss, terms = Chunked.apply(
            hidden[rows], head, teacher_hidden, teacher_head.detach(), labels, a, b, softcap
        )
    ce, kl = terms.new_zeros(2, len(hidden)).index_copy_(1, rows, terms)  # back in their places
    return loss, ce, kl


class Chunked(torch.autograd.Function):
    """Forward makes both gradients while a chunk's logits are at hand. Backward scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,  # (N, H)
        head: Tensor,
        teacher_hidden: Tensor,  # (M, H), for the first M rows
        teacher_head: Tensor,
        targets: Tensor,
        a: Tensor,
        b: Tensor,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor]:
        N, V = len(hidden), len(head)
        chunks = even_slices(N, GPU_CHUNK_ROWS if hidden.is_cuda else CPU_CHUNK_ROWS)
        tiles = even_slices(V, V if hidden.is_cuda else CPU_TILE_WORDS)

        # The head's gradient is kept in float32, unless it is a single chunk's in bfloat16. A sum
        # in bfloat16 would round at every chunk, and float16 would underflow before a loss scaler.
        grad_dtype = head.dtype if head.dtype == torch.bfloat16 and len(chunks) == 1 else a.dtype
        grad_hidden = a.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        grad_head = a.new_empty(head.shape, dtype=grad_dtype) if ctx.needs_input_grad[1] else None
        if hidden.is_cuda:  # a CPU does better to cast each tile as it enters the cache
            tied = teacher_head.is_set_to(head)
            head = head.to(hidden.dtype)
            teacher_head = head if tied else teacher_head.to(hidden.dtype)
        buffer = hidden.new_empty(chunks[0].stop, V)  # every chunk's logits go here in turn
        teacher_buffer = hidden.new_empty(len(teacher_hidden[chunks[0]]), V)
        terms = a.new_empty(2, N)  # each row's CE and KL

        for rows in chunks:
            h, teacher_h = hidden[rows], teacher_hidden[rows]
            z, t = buffer[: len(h)], teacher_buffer[: len(teacher_h)]
            for words in tiles:
                matmul(h, head[words].T, out=z[:, words])
                matmul(teacher_h, teacher_head[words].T, out=t[:, words])
            terms[:, rows] = differentiate(z, t, targets[rows], a[rows], b[rows], softcap)
            for words in tiles:  # z now holds dloss / dz
                if grad_hidden is not None:
                    matmul(z[:, words], head[words], out=grad_hidden[rows], add=words.start > 0)
                if grad_head is not None:
                    matmul(z[:, words].T, h, out=grad_head[words], add=rows.start > 0)

        ce, kl = terms
        ce.masked_fill_(targets < 0, 0)  # a row with only KL weight may have no label
        ctx.save_for_backward(grad_hidden, grad_head)
        ctx.mark_non_differentiable(terms)
        return (a * ce + b * kl).sum(), terms

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        # create_graph=True: autograd would take our gradients, which have no graph, for constants.
        if torch.is_grad_enabled():
            raise RuntimeError("mixture_loss cannot take create_graph=True: use plain_mixture_loss")
        grads = ctx.saved_tensors
        if upstream != 1:  # it is usually 1, which saves a pass over the head's gradient
            grads = [None if grad is None else grad * upstream for grad in grads]
        return *grads, None, None, None, None, None, None


def differentiate(
    z: Tensor, t: Tensor, targets: Tensor, a: Tensor, b: Tensor, softcap: float | None
) -> Tensor:
    """Overwrite z (N, V) with dloss / dz, and return CE and KL as (2, N). t is (M, V)."""
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs kernels on a CPU
    has_kernel = triton and (z.is_cuda or interpreted)
    if not has_kernel or z.dtype == torch.float64:  # the kernel computes in float32
        return differentiate_in_torch(z, t, targets, a, b, softcap)
    (N, V), M = z.shape, len(t)
    terms = a.new_zeros(2, N)
    with torch.cuda.device_of(z):
        # One program for each row. Rows with no teacher get a leaner build of the kernel.
        for start, stop, teacher in (0, M, t), (M, N, None):
            if start < stop:
                per_row = [tensor[start:] for tensor in (targets, a, b, *terms)]
                launch = kernel[(stop - start,)]
                launch(z[start:], teacher, *per_row, V, softcap, KERNEL_TILE, **KERNEL_OPTIONS)
    return terms


if triton:  # without Triton, `differentiate_in_torch` below takes the kernel's place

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
        SOFTCAP: tl.constexpr,  # a constant, since torch.compile would pass a float as float64
        TILE: tl.constexpr,
    ) -> None:
        """A row of 262,144 logits does not fit on the chip, so walk it in tiles, twice.

        No probability is stored. A logit costs four reads and one write, at the speed of memory.
        """
        row = tl.program_id(0).to(tl.int64)  # row * V passes 2**31 at 8,192 rows of that size
        student = logits + row * V
        target, a, b = tl.load(targets + row), tl.load(ce_weight + row), tl.load(kl_weight + row)
        z_target = load(student, tl.maximum(target, 0), V, SOFTCAP)

        # The first walk finds each softmax's peak and sum, and gap = t_sum * sum(p * (t - z)).
        z_peak, t_peak = -3e38, -3e38  # finite, or a tile of -inf would give exp(-inf + inf)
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
                # A word with p = 0 adds nothing, even where t - z is not finite.
                gap = gap * rescale + tl.sum(tl.where(t_exp == 0, 0.0, t_exp * (t - z)))
        tl.store(ce + row, z_peak - z_target + tl.log(z_sum))
        if teacher_logits is not None:
            tl.store(kl + row, gap / t_sum + (z_peak - t_peak) + tl.log(z_sum / t_sum))

        # The second writes the gradient. It goes backwards, as the row's end is still in the cache.
        for start in range(0, V, TILE):
            columns = (V - 1) // TILE * TILE - start + tl.arange(0, TILE)
            z = load(student, columns, V, SOFTCAP)
            grad = (a + b) / z_sum * tl.exp(z - z_peak) - tl.where(columns == target, a, 0.0)
            if teacher_logits is not None:
                grad -= (
                    b / t_sum * tl.exp(load(teacher_logits + row * V, columns, V, SOFTCAP) - t_peak)
                )
            if SOFTCAP is not None:
                grad *= 1 - z * z * (1 / SOFTCAP**2)  # the slope of the softcap
            # Rounded only now: q = 0.999 is 1 in bfloat16, and its gradient would vanish.
            tl.store(student + columns, grad, mask=columns < V)

    @triton.jit
    def load(
        row: tl.tensor, columns: tl.tensor, V: tl.constexpr, SOFTCAP: tl.constexpr
    ) -> tl.tensor:
        """Capped logits in float32. Columns past the vocabulary are -inf, or probability zero."""
        inside = columns < V
        z = tl.load(row + columns, mask=inside, other=0.0).to(tl.float32)
        if SOFTCAP is not None:  # SOFTCAP * tanh(z / SOFTCAP), written with exp
            z = SOFTCAP - 2 * SOFTCAP / (1 + tl.exp(z * (2 / SOFTCAP)))
        return tl.where(inside, z, -float("inf"))

    @triton.jit
    def advance(z: tl.tensor, peak: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
        """Online softmax: the new peak, exp(z - peak), and the factor for the sums so far."""
        new_peak = tl.maximum(peak, tl.max(z))
        return new_peak, tl.exp(z - new_peak), tl.exp(peak - new_peak)


def differentiate_in_torch(
    logits: Tensor, teacher: Tensor, targets: Tensor, a: Tensor, b: Tensor, softcap: float | None
) -> Tensor:
    """The kernel's work, for a CPU: a few rows at a time and in place, to stay in the cache."""

    def exponentiate(logits: Tensor, buffers: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the capped logits less their peak, the peak, their exp, and its sum."""
        z, exp = buffers[:, : len(logits)]
        z.copy_(logits)
        if softcap is not None:
            z.div_(softcap).tanh_().mul_(softcap)
        peak = z.amax(1, keepdim=True)
        z -= peak
        torch.mul(z, math.log2(math.e), out=exp).exp2_()  # exp2 can be 4 times as fast as exp
        return z, peak, exp, exp.sum(1, keepdim=True)

    N, V = logits.shape
    blocks = even_slices(N, max(2, CPU_BLOCK_LOGITS // V))
    # Every block reuses these, since fresh pages of memory cost more than the arithmetic.
    buffers, teacher_buffers = a.new_empty(2, 2, blocks[0].stop, V)
    terms = a.new_zeros(2, N, 1)
    ce, kl = terms
    a, b, targets = a[:, None], b[:, None], targets.clamp(min=0)[:, None]  # (N, 1)

    for rows in blocks:
        z, peak, z_exp, z_sum = exponentiate(logits[rows], buffers)
        ce[rows] = z_sum.log() - z.gather(1, targets[rows])
        grad = z_exp.mul_((a[rows] + b[rows]) / z_sum)  # (a + b) * q
        grad.scatter_add_(1, targets[rows], -a[rows])  # - a * onehot(y)
        M = len(teacher[rows])  # the block's first M rows are distilled
        if M:
            t, _, t_exp, t_sum = exponentiate(teacher[rows], teacher_buffers)
            gap = t.sub_(z[:M]).mul_(t_exp).nansum(1, keepdim=True)  # nansum, as 0 log 0 is 0
            kl[rows][:M] = gap / t_sum + (z_sum[:M] / t_sum).log()
            grad[:M].addcmul_(t_exp, -b[rows][:M] / t_sum)  # - b * p
        if softcap is not None:
            z += peak
            grad.addcmul_(grad, z.square_(), value=-1 / softcap**2)  # * (1 - (z / softcap)^2)
        logits[rows] = grad
    return terms[:, :, 0]


def matmul(x: Tensor, y: Tensor, out: Tensor, add: bool = False) -> None:
    """out = x @ y, or out += x @ y. It runs in x's dtype, though `out` may be wider."""
    if not len(out):
        return
    y = y.to(x.dtype)
    if x.dtype == out.dtype:
        out.addmm_(x, y, beta=int(add))
    elif x.is_cuda and out.dtype == torch.float32:
        torch.addmm(out, x, y, out_dtype=out.dtype, beta=int(add), out=out)
    elif add:
        out += x @ y
    else:
        out.copy_(x @ y)


def even_slices(count: int, most: int) -> list[slice]:
    """Cut range(count) into the fewest even slices of at most `most`. 0 gives one empty slice."""
    if count == 0:
        return [slice(0, 0)]
    pieces = math.ceil(count / most)
    size = math.ceil(count / pieces)
    return [slice(start, min(start + size, count)) for start in range(0, count, size)]


def check(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    ce_weight: Tensor,
    kl_weight: Tensor,
    teacher_hidden: Tensor | None,
    teacher_head: Tensor | None,
    softcap: float | None,
) -> None:
    """Refuse what would otherwise broadcast silently, or read outside a row."""
    if hidden.ndim != 2 or head.shape[1:] != hidden.shape[1:]:
        shapes = f"{tuple(hidden.shape)} and {tuple(head.shape)}"
        raise ValueError(f"hidden must be (N, H) and head (V, H), not {shapes}")
    N, V = len(hidden), len(head)
    for name, tensor in ("targets", targets), ("ce_weight", ce_weight), ("kl_weight", kl_weight):
        if tensor.shape != (N,):
            raise ValueError(f"{name} must be ({N},), one for each row, not {tuple(tensor.shape)}")
    if targets.is_floating_point():
        raise ValueError(f"targets must be integer token ids, not {targets.dtype}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")
    if teacher_hidden is None or teacher_head is None:
        if kl_weight.any():
            raise ValueError("kl_weight is not zero, so teacher_hidden and teacher_head are needed")
    elif teacher_hidden.shape[:-1] != (N,) or teacher_head.shape != (V, teacher_hidden.shape[1]):
        shapes = f"{tuple(teacher_hidden.shape)} and {tuple(teacher_head.shape)}"
        raise ValueError(f"teacher_hidden must be ({N}, H) and teacher_head ({V}, H), not {shapes}")
    weighted = (ce_weight != 0) | (kl_weight != 0)
    bad = ((ce_weight != 0) & (targets < 0)) | (weighted & (targets >= V))
    if bad.any():
        row = int(bad.nonzero()[0])
        reason = f"its target {int(targets[row])} is outside the vocabulary of {V}"
        raise ValueError(f"row {row} has weight, but {reason}")
