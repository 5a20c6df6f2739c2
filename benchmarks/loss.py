"""`losses.mixture_loss` beside its peers: the time and the peak memory of forward plus backward.

Every contender maps the same batch to (loss, hidden's gradient, head's gradient), and must agree with ours before
it is timed, but for those that compute KL only. Scratch is the peak of memory less one gradient of the head.
Packaged peers join where they are installed: `pip install -e ".[bench]"`.

Shapes: N rows, H hidden width, V vocabulary.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

import losses
from benchmarks.timing import peak_bytes, race

CE, KL = 0.3, 0.7
CPU_SMALL, CPU_LARGE = (8192, 64, 4096), (1024, 576, 49152)  # N, H, V
GPU_SMALL, GPU_LARGE = (8192, 576, 49152), (8192, 2816, 262144)
Result = tuple[Tensor, Tensor, Tensor]


@dataclass
class Case:
    N: int
    H: int
    V: int
    dtype: torch.dtype
    supervised: float = 1.0
    softcap: float | None = None  # Liger's and FLA's KL have none, and sit such a case out.
    headline: bool = True

    def __str__(self) -> str:
        rows = "dense" if self.supervised == 1 else f"{self.supervised:.0%} supervised"
        dtype = str(self.dtype).removeprefix("torch.")
        return f"N={self.N} H={self.H} V={self.V} {dtype} {rows}" + (" softcap" if self.softcap else "")


def cases(device: torch.device) -> list[Case]:
    if device.type == "cuda":
        small, large = Case(*GPU_SMALL, torch.bfloat16, headline=False), Case(*GPU_LARGE, torch.bfloat16)
        return [
            small,
            replace(small, supervised=0.15),
            large,
            replace(large, supervised=0.15),
            replace(large, softcap=30),
        ]
    small, large = Case(*CPU_SMALL, torch.float32, headline=False), Case(*CPU_LARGE, torch.float32)
    native = [replace(large, dtype=torch.bfloat16)] if torch.cpu._is_avx512_bf16_supported() else []
    return [small, replace(small, supervised=0.15), large, replace(large, supervised=0.15), *native]


@dataclass
class Batch:
    hidden: Tensor
    head: Tensor
    teacher_hidden: Tensor
    teacher_head: Tensor
    targets: Tensor  # -100 where a row is not supervised.
    weight: Tensor
    softcap: float | None

    def take(self, rows: Tensor | slice) -> "Batch":
        names = "hidden", "teacher_hidden", "targets", "weight"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def compact(self) -> "Batch":
        return self.take(self.weight.nonzero()[:, 0])


def make_batch(case: Case, device: torch.device) -> Batch:
    torch.manual_seed(0)
    hidden, teacher_hidden = torch.randn(2, case.N, case.H, dtype=case.dtype, device=device)
    head, teacher_head = torch.randn(2, case.V, case.H, dtype=case.dtype, device=device).mul_(3 / case.H**0.5)
    used = torch.randperm(case.N, device=device) < round(case.supervised * case.N)
    targets = torch.randint(case.V, (case.N,), device=device).where(used, -100)
    student = hidden.clone().requires_grad_(), head.clone().requires_grad_()
    return Batch(*student, teacher_hidden.clone(), teacher_head.clone(), targets, used / used.sum(), case.softcap)


def backward(loss: Callable[[Batch], Tensor], x: Batch, compact: bool = False) -> Result:
    value = loss(x.compact() if compact else x)
    grad_hidden, grad_head = torch.autograd.grad(value, (x.hidden, x.head))
    return value.detach(), grad_hidden, grad_head


def mixture(x: Batch, loss: Callable[..., Result] = losses.mixture_loss) -> Tensor:
    return loss(x.hidden, x.head, x.targets, CE * x.weight, KL * x.weight, x.teacher_hidden, x.teacher_head, x.softcap)[
        0
    ]


def plain(x: Batch) -> Tensor:
    return mixture(x, losses.plain_mixture_loss)


@torch.compile
def reductions(
    logits: Tensor, teacher_logits: Tensor, targets: Tensor, weight: Tensor, softcap: float | None
) -> Tensor:
    """The loss from logits, in a form that lets the compiler keep nothing of their size but the logits themselves."""
    z, t = (x.float() if softcap is None else softcap * (x.float() / softcap).tanh() for x in (logits, teacher_logits))
    log_q, log_p = z.log_softmax(1), t.log_softmax(1)
    ce = torch.nn.functional.nll_loss(log_q, targets, reduction="none")
    return (weight * (CE * ce + KL * (log_p.exp() * (log_p - log_q)).sum(1))).sum()


def paper(x: Batch) -> Tensor:
    """Section 7.3: fused reductions over logits that are all in memory."""
    return reductions(x.hidden @ x.head.T, x.teacher_hidden @ x.teacher_head.T, x.targets, x.weight, x.softcap)


def compiled_chunks(whole: Batch) -> Result:
    """Our own schedule with torch.compile in place of the kernel, and the head's gradient summed in its own dtype."""
    with torch.no_grad():
        x, head = whole.compact(), whole.head.detach()
    loss, grads, grad_head = x.weight.new_zeros(()), [], torch.empty_like(head)
    for rows in losses.even_slices(len(x.hidden), 2048):
        chunk = x.take(rows)
        logits = (chunk.hidden @ head.T).requires_grad_()
        part = reductions(logits, chunk.teacher_hidden @ x.teacher_head.T, chunk.targets, chunk.weight, x.softcap)
        (logits,) = torch.autograd.grad(part, logits)
        loss += part.detach()
        grads.append(logits @ head)
        grad_head.addmm_(logits.T, chunk.hidden, beta=rows.start > 0)
    return loss, torch.zeros_like(whole.hidden).index_put_((whole.weight != 0,), torch.cat(grads)), grad_head


def liger_chunked(x: Batch, chunk_size: int = 1024) -> Tensor:
    from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

    loss = LigerFusedLinearJSDLoss(CE, KL, beta=0.0, compiled=True, chunk_size=chunk_size)
    return loss(x.hidden, x.head, x.teacher_hidden, x.teacher_head, x.targets)


def liger_triton(x: Batch) -> Tensor:
    from liger_kernel.transformers.fused_linear_jsd import LigerFusedLinearJSD

    return LigerFusedLinearJSD(jsd_beta=0.0)(x.hidden, x.head, x.teacher_hidden, x.teacher_head, x.targets)


def fla(x: Batch) -> Tensor:
    from fla.modules import FusedKLDivLoss

    return FusedKLDivLoss(accumulate_grad_in_fp32=False)(x.hidden, x.teacher_hidden, x.head, x.teacher_head)


def trl(x: Batch) -> Tensor:
    from trl.kernels import ChunkedLogProbFunction
    from trl.kernels.chunked_divergence import ChunkedDivergenceFunction

    models = x.hidden, x.head, None, x.teacher_hidden, x.teacher_head, None
    kl = ChunkedDivergenceFunction.apply(*models, 0.0, 1.0, 1.0, x.softcap, 1.0, x.softcap, None)[0]
    options = 1.0, 32768, x.softcap, 1.0, (), None, None, None
    ce = -ChunkedLogProbFunction.apply(x.hidden, x.head, None, x.targets, *options)[0]
    return (x.weight * (CE * ce + KL * kl)).sum()


def floor(x: Batch) -> Callable[[], object]:
    """The four matmuls that nothing can avoid, on the supervised rows, with the logits' memory already in hand."""
    hidden, head, teacher_hidden = x.compact().hidden.detach(), x.head.detach(), x.compact().teacher_hidden
    logits = hidden @ head.T

    def matmuls() -> object:
        torch.mm(teacher_hidden, x.teacher_head.T, out=logits)
        torch.mm(hidden, head.T, out=logits)
        return logits @ head, logits.T @ hidden

    return matmuls


def contenders(case: Case, x: Batch) -> dict[str, tuple[Callable[[], Any], bool]]:
    """Each peer's call, and whether a target is stated for it."""
    dense, cuda = case.supervised == 1, x.hidden.is_cuda
    packaged: dict[str, Callable[..., Tensor]] = {}
    if find_spec("liger_kernel") and not case.softcap:
        packaged["Liger chunked"] = liger_chunked
        if cuda:
            packaged["Liger chunked, 4096 rows"] = partial(liger_chunked, chunk_size=4096)
            packaged["Liger Triton (KL only)"] = liger_triton
    if find_spec("fla") and cuda and not case.softcap:
        packaged["FLA (KL only)"] = fla
    peers: dict[str, tuple[Callable[[], Any], bool]] = {"floor": (floor(x), dense)}
    for name, loss in ({"plain autograd": plain, "paper": paper} | packaged).items():
        peers[name] = partial(backward, loss, x), dense or name in packaged
        if not dense:
            peers[f"{name}, compacted"] = partial(backward, loss, x, compact=True), False
    peers["compiled chunks"] = partial(compiled_chunks, x), dense
    if find_spec("trl"):  # Its trainer compacts the rows itself.
        peers["TRL"] = partial(backward, trl, x, compact=True), True
    return peers


def measure(case: Case, device: torch.device) -> list[dict[str, Any]]:
    x = make_batch(case, device)
    peers = contenders(case, x)
    calls = {name: call for name, (call, _) in peers.items()} | {"ours": partial(backward, mixture, x)}
    expected = calls["ours"]()
    scratch_mb = {}
    for name, call in calls.items():
        result = call()  # Also compiles, and warms up.
        if name != "floor" and "KL only" not in name:
            errors = [float(torch.dist(got, want) / want.norm()) for got, want in zip(result, expected)]
            assert all(error < (1e-3 if case.dtype == torch.float32 else 5e-2) for error in errors), (name, errors)
        del result
        scratch_mb[name] = round((peak_bytes(call, device) - x.head.nbytes) / 1e6)
    seconds = race(calls, rounds=9, warmup=0, patience_s=2.5)
    return [
        {
            "case": str(case),
            "peer": name,
            "speedup": seconds[name] / seconds["ours"],
            "headline": case.headline and stated,
        }
        | {"peer_ms": 1000 * seconds[name], "ms": 1000 * seconds["ours"]}
        | {"peer_scratch_mb": None if name == "floor" else scratch_mb[name], "scratch_mb": scratch_mb["ours"]}
        for name, (_, stated) in peers.items()
    ]


def run() -> list[dict[str, Any]]:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = []
    # Compiled peers get code made for each exact shape, which is their fastest.
    with torch._dynamo.config.patch(automatic_dynamic_shapes=False, recompile_limit=64):
        for case in cases(device):
            print(f"timing {case}", file=sys.stderr)
            rows += measure(case, device)
    return rows
