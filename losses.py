"""The objective: cross-entropy on the labels, plus forward KL to a frozen teacher (Apriel Voice, 6 and 7.3).

For one row, with student q = softmax(z), teacher p = softmax(t), target y and weights a and b:

    loss       = a * -log q[y]  +  b * sum(p * (log p - log q))
    dloss / dz = (a + b) * q  -  b * p  -  a * onehot(y)

The gradient of a row needs nothing but that row's logits. So `mixture_loss` takes the rows a chunk at a time, turns
their logits into the gradient where they lie, and multiplies it through the head at once. The paper keeps all N x V
logits; we keep one chunk, and rows without weight never meet the head. docs/loss.md has the derivation.

This file and loss_kernel.py need nothing else from the repository.

Shapes: N rows, H hidden width, V vocabulary.
"""

import math
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

# A chunk is big enough that arithmetic, and not reading the head and its gradient, sets the time of a matmul.
GPU_CHUNK_ROWS = 2048
CPU_CHUNK_ROWS = 512
CPU_TILE_WORDS = (
    2048  # A CPU takes the head in tiles too, so that casts and temporaries stay in its cache.
)
BLOCK_LOGITS = (
    2**19
)  # What `differentiate` takes at once, so that its many passes stay in a CPU's cache.


def plain_mixture_loss(
    hidden: Tensor,
    head: Tensor,
    targets: Tensor,
    ce_weight: Tensor,
    kl_weight: Tensor,
    teacher_hidden: Tensor | None = None,
    teacher_head: Tensor | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`mixture_loss` as the formula reads, with every logit in memory and the gradient left to autograd."""
    check(hidden, head, targets, ce_weight, kl_weight, teacher_hidden, teacher_head, softcap)

    def log_softmax(rows: Tensor, head: Tensor, used: Tensor) -> Tensor:
        rows = rows.where(
            used[:, None], 0
        )  # Multiplying by a weight of zero would let a NaN through.
        z = (rows @ head.to(rows.dtype).T).to(torch.promote_types(rows.dtype, torch.float32))
        return (z if softcap is None else softcap * torch.tanh(z / softcap)).log_softmax(1)

    taught = kl_weight != 0
    weighted = taught | (ce_weight != 0)
    labelled = weighted & (targets >= 0)
    log_q = log_softmax(hidden, head, weighted)
    ce = -log_q.gather(1, targets.long().where(labelled, 0)[:, None])[:, 0].where(labelled, 0)
    kl = torch.zeros_like(ce)
    if teacher_hidden is not None and teacher_head is not None:
        log_p = log_softmax(teacher_hidden.to(hidden.dtype), teacher_head, taught).detach()
        kl = (log_p.exp() * (log_p - log_q)).sum(1).where(taught, 0)
    return (ce_weight.detach() * ce + kl_weight.detach() * kl).sum(), ce.detach(), kl.detach()


@torch.compiler.disable  # The row counts depend on the data, and there is nothing left to fuse.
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
    """Return (loss, ce, kl), where loss is the sum of ce_weight * ce + kl_weight * kl and kl is KL(teacher || student).

    `hidden` is (N, H), `head` (V, H), and `targets` and the weights (N,). The weights carry the normaliser. The teacher
    may have another width. `softcap` squashes both models' logits, as Gemma does. Only `hidden` and `head` get
    gradients, which are zeros if no row has weight.

    `ce` and `kl` are (N,), unweighted and detached. `kl` is 0 where `kl_weight` is 0. `ce` is 0 where both weights are
    0; a row with only KL weight still reports its cross-entropy, or 0 if its target is negative (such as -100).

    The matmuls run in `hidden`'s dtype, whatever autocast says, and the softmax in at least float32. So bfloat16 rows
    may meet a float32 head, whose gradient is then float32.
    """
    check(hidden, head, targets, ce_weight, kl_weight, teacher_hidden, teacher_head, softcap)
    if (
        hidden.dtype == torch.float16
    ):  # Our gradient is made before a loss scaler can save it from underflow.
        hidden = hidden.float()
    # Rows that need the teacher come first, so that its matmul takes a prefix of a chunk.
    taught = (kl_weight != 0).nonzero()[:, 0]
    rows = torch.cat([taught, ((kl_weight == 0) & (ce_weight != 0)).nonzero()[:, 0]])
    precise = torch.promote_types(hidden.dtype, torch.float32)
    a, b = ce_weight.detach()[rows].to(precise), kl_weight.detach()[rows].to(precise)
    if teacher_hidden is None or teacher_head is None or not len(taught):
        teacher_hidden, teacher_head = hidden, head  # Of which no row is read.
    student = hidden[rows], head if torch.is_grad_enabled() else head.detach()
    teacher = teacher_hidden.detach()[taught].to(hidden.dtype), teacher_head.detach()
    with torch.autocast(hidden.device.type, enabled=False):
        loss, terms = Fused.apply(*student, *teacher, targets[rows].long(), a, b, softcap)
    ce, kl = terms.new_zeros(2, len(hidden)).index_copy_(1, rows, terms)
    return loss, ce, kl


class Fused(torch.autograd.Function):
    """The forward pass makes both gradients while each chunk's logits are at hand. The backward pass scales them."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        teacher_hidden: Tensor,  # For the first rows only.
        teacher_head: Tensor,
        targets: Tensor,
        a: Tensor,
        b: Tensor,
        softcap: float | None,
    ) -> tuple[Tensor, Tensor]:
        N, V = len(hidden), len(head)
        chunks = even_slices(N, GPU_CHUNK_ROWS if hidden.is_cuda else CPU_CHUNK_ROWS)
        tiles = even_slices(V, V if hidden.is_cuda else CPU_TILE_WORDS)
        grad_hidden = a.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        grad_head = None
        if ctx.needs_input_grad[1]:
            # Summing chunks in bfloat16 would add a rounding error with each of them.
            grad_head = a.new_empty(head.shape) if len(chunks) > 1 else head.new_empty(head.shape)
        if hidden.is_cuda:  # A CPU does better to cast each tile as it enters the cache.
            tied = teacher_head.is_set_to(head)
            head = head.to(hidden.dtype)
            teacher_head = head if tied else teacher_head.to(hidden.dtype)
        scratch = hidden.new_empty(chunks[0].stop, V)
        teacher_scratch = hidden.new_empty(len(teacher_hidden[chunks[0]]), V)
        terms = a.new_empty(2, N)

        for rows in chunks:
            h, teacher_h = hidden[rows], teacher_hidden[rows]
            logits, teacher_logits = scratch[: len(h)], teacher_scratch[: len(teacher_h)]
            for words in tiles:
                matmul(h, head[words].T, logits[:, words])
                matmul(teacher_h, teacher_head[words].T, teacher_logits[:, words])
            terms[:, rows] = differentiate(
                logits, teacher_logits, targets[rows], a[rows], b[rows], softcap
            )
            for words in tiles:
                if grad_hidden is not None:
                    matmul(logits[:, words], head[words], grad_hidden[rows], add=words.start > 0)
                if grad_head is not None:
                    matmul(logits[:, words].T, h, grad_head[words], add=rows.start > 0)

        terms[0].masked_fill_(targets < 0, 0)
        ctx.save_for_backward(grad_hidden, grad_head)
        ctx.mark_non_differentiable(terms)
        return (a * terms[0] + b * terms[1]).sum(), terms

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        unscaled = bool(
            upstream == 1
        )  # The usual case, which saves a pass over the head's gradient.
        grads = [
            grad if grad is None or unscaled else grad * upstream for grad in ctx.saved_tensors
        ]
        return *grads, None, None, None, None, None, None


def differentiate(
    logits: Tensor,
    teacher_logits: Tensor,
    targets: Tensor,
    a: Tensor,
    b: Tensor,
    softcap: float | None,
) -> Tensor:
    """Overwrite logits (N, V) with the gradient of a * ce + b * kl, and return ce and kl as (2, N).

    `teacher_logits` covers the first rows. The other rows must have b = 0.
    """
    on_gpu = logits.is_cuda or os.environ.get("TRITON_INTERPRET") == "1"
    if on_gpu and logits.dtype != torch.float64 and find_spec("triton"):
        loss_kernel = import_module(f"{__package__}.loss_kernel" if __package__ else "loss_kernel")
        return loss_kernel.differentiate(logits, teacher_logits, targets, a, b, softcap)

    def exponentiate(logits: Tensor, room: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        z, exp = room[:, : len(logits)]
        z.copy_(logits)
        if softcap is not None:
            z.div_(softcap).tanh_().mul_(softcap)
        peak = z.amax(1, keepdim=True)
        torch.mul(
            z.sub_(peak), math.log2(math.e), out=exp
        ).exp2_()  # On a CPU, exp2 can be 4 times as fast as exp.
        return z, peak, exp, exp.sum(1, keepdim=True)

    N, V = logits.shape
    blocks = even_slices(N, max(2, BLOCK_LOGITS // V))
    room, teacher_room = a.new_empty(
        2, 2, blocks[0].stop, V
    )  # Reused: fresh pages cost more than the arithmetic.
    terms = a.new_zeros(2, N)
    ce, kl, a, b, targets = (column[:, None] for column in (*terms, a, b, targets.clamp(min=0)))
    for rows in blocks:
        z, peak, z_exp, z_sum = exponentiate(
            logits[rows], room
        )  # From here on, z and t have their peak at 0.
        ce[rows] = z_sum.log() - z.gather(1, targets[rows])
        grad = z_exp.mul_((a[rows] + b[rows]) / z_sum).scatter_add_(1, targets[rows], -a[rows])
        if M := len(teacher_logits[rows]):
            t, _, t_exp, t_sum = exponentiate(teacher_logits[rows], teacher_room)
            gap = t.sub_(z[:M]).mul_(t_exp).nansum(1, keepdim=True)  # 0 log 0 is 0.
            kl[rows][:M] = gap / t_sum + (z_sum[:M] / t_sum).log()
            grad[:M].addcmul_(t_exp, -b[rows][:M] / t_sum)
        if softcap is not None:
            grad.addcmul_(grad, z.add_(peak).square_(), value=-1 / softcap**2)
        logits[rows] = grad
    return terms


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
    """Cut range(count) into the fewest slices of at most `most`, of even size. Nothing gives one empty slice."""
    size = math.ceil(count / math.ceil(count / most)) if count else 1
    return [slice(start, min(start + size, count)) for start in range(0, max(1, count), size)]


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
    if hidden.ndim != 2 or head.ndim != 2 or hidden.shape[1] != head.shape[1]:
        raise ValueError(
            f"hidden must be (N, H) and head (V, H), not {tuple(hidden.shape)} and {tuple(head.shape)}"
        )
    N, V = len(hidden), len(head)
    for name, tensor in ("targets", targets), ("ce_weight", ce_weight), ("kl_weight", kl_weight):
        if tensor.shape != (N,):
            raise ValueError(
                f"{name} must be ({N},), one for each row of hidden, not {tuple(tensor.shape)}"
            )
    if targets.is_floating_point():
        raise ValueError(f"targets must be integer token ids, not {targets.dtype}")
    if softcap is not None and not 0 < softcap < math.inf:
        raise ValueError(f"softcap must be a positive number or None, not {softcap}")
    if teacher_hidden is None or teacher_head is None:
        if kl_weight.any():
            raise ValueError(
                "kl_weight is not all zero, so both teacher_hidden and teacher_head are needed"
            )
    elif (
        teacher_head.ndim != 2
        or len(teacher_head) != V
        or teacher_hidden.shape != (N, teacher_head.shape[1])
    ):
        shapes = f"{tuple(teacher_hidden.shape)} and {tuple(teacher_head.shape)}"
        raise ValueError(f"teacher_hidden must be ({N}, H) and teacher_head ({V}, H), not {shapes}")
    bad = ((ce_weight != 0) & (targets < 0)) | (
        ((ce_weight != 0) | (kl_weight != 0)) & (targets >= V)
    )
    if bad.any():
        row = int(bad.nonzero()[0])
        raise ValueError(
            f"row {row} has weight, but its target {int(targets[row])} is outside the vocabulary of {V}"
        )
