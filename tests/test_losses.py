"""The loss as a lesson: each test is an identity, checked on every path that computes it.

Only the first section compares the loss with float64. The other two compare it with itself, so that a changed loss
fails just the properties that it has lost.

The paths are the plain loss, the fused one in torch, the Triton kernel in its interpreter, and the kernel on a GPU.
Chunks and tiles are shrunk, so that a handful of rows and words crosses every boundary.
"""

import sys
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import Tensor

import losses  # noqa: F401  (`evaluate` finds it by name, so that a test can put a faulty copy in its place.)

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
INTERPRETER = pytest.param("interpreter", marks=pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"))
on_every_path = pytest.mark.parametrize("path", ["plain", "fused", INTERPRETER, CUDA])
on_fused_paths = pytest.mark.parametrize("path", ["fused", INTERPRETER, CUDA])


@dataclass
class Problem:
    """The arguments of `mixture_loss`, with a for the CE weight and b for the KL weight."""

    hidden: Tensor
    head: Tensor
    targets: Tensor
    a: Tensor
    b: Tensor
    teacher_hidden: Tensor
    teacher_head: Tensor
    softcap: float | None = None

    def take(self, rows):
        names = "hidden", "targets", "a", "b", "teacher_hidden"
        return replace(self, **{name: getattr(self, name)[rows] for name in names})

    def logits(self):
        pair = self.hidden.double() @ self.head.double().T, self.teacher_hidden.double() @ self.teacher_head.double().T
        return [z if self.softcap is None else self.softcap * torch.tanh(z / self.softcap) for z in pair]


class Outcome(NamedTuple):
    loss: Tensor
    ce: Tensor
    kl: Tensor
    grad_hidden: Tensor
    grad_head: Tensor


def problem(kinds="bcknbkc", V=37, softcap=None, seed=0, scale=1.0):
    """One row for each letter, weighted for CE (c), KL (k), both (b) or neither (n). The teacher is narrower."""
    torch.manual_seed(seed)
    N = len(kinds)
    a, b = ((0.1 + torch.rand(N)) * torch.tensor([kind in used for kind in kinds]) for used in ("cb", "kb"))
    student, teacher = ((scale * torch.randn(N, H), torch.randn(V, H)) for H in (5, 3))
    return Problem(*student, torch.randint(V, (N,)), a, b, *teacher, softcap)


def problems(kinds="bckn", softcaps=(None, 2.5)):
    words, scales = st.sampled_from([37, 16, 2]), st.sampled_from([1.0, 0.05, 4.0])
    rows = st.text(kinds, min_size=1, max_size=5).map(lambda letters: "b" + letters)
    return st.builds(problem, rows, words, st.sampled_from(softcaps), st.integers(0, 999), scales)


def for_all(**strategies):
    # No shrinking: the examples are tiny already, and a planted fault should fail at once.
    quick = settings(
        max_examples=12,
        deadline=None,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    return lambda test: quick(given(**strategies)(test))


@contextmanager
def running(path, chunk=3, tile=16):
    """Yield the loss function of a path. `chunk` counts rows and `tile` words."""
    module = sys.modules["losses"]
    sizes = {"CPU_CHUNK_ROWS": chunk, "GPU_CHUNK_ROWS": chunk, "CPU_TILE_WORDS": tile, "KERNEL_TILE": tile}
    triton_mode = interpreting() if path == "interpreter" else nullcontext()
    with patch.multiple(module, **sizes, CPU_BLOCK_LOGITS=1), triton_mode:
        yield module.plain_mixture_loss if path == "plain" else module.mixture_loss


@contextmanager
def interpreting():
    """TRITON_INTERPRET=1 for a while. Triton itself reads it only on import, and other tests need the compiler."""
    import triton.language as tl
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction, _patch_lang

    methods = {
        "run": lambda self, *args, **kwargs: InterpretedFunction(self.fn).run(*args, **kwargs),
        "__call__": lambda self, *args, **kwargs: InterpretedFunction(self.fn).rewrite()(*args, **kwargs),
    }
    scope = _patch_lang(tl.sum.fn)
    try:
        with patch.multiple(JITFunction, **methods), patch.dict("os.environ", TRITON_INTERPRET="1"):  # noqa: SIM117
            with np.errstate(all="ignore"):
                yield
    finally:
        scope.restore()


def arguments(path, x):
    """Fresh tensors on the path's device, of which the student's two want gradients."""
    *tensors, softcap = vars(x).values()
    hidden, head, *rest = (tensor.detach().to("cuda" if path == "cuda" else "cpu", copy=True) for tensor in tensors)
    return [hidden.requires_grad_(), head.requires_grad_(), *rest, softcap]


def evaluate(path, x, upstream=1.0, **sizes):
    args = arguments(path, x)
    with running(path, **sizes) as loss_of:
        loss, ce, kl = loss_of(*args)
    grads = torch.autograd.grad(upstream * loss, args[:2])
    return Outcome(*(tensor.detach().cpu().double() for tensor in (loss, ce, kl, *grads)))


def oracle(x, objective=None):
    """The loss in float64, from torch's own cross-entropy and KL, or else from `objective(logits, teacher_logits)`."""
    x = replace(x, hidden=x.hidden.double().requires_grad_(), head=x.head.double().requires_grad_())
    z, t = x.logits()
    ce = F.cross_entropy(z, x.targets, reduction="none") * ((x.a != 0) | (x.b != 0))
    kl = F.kl_div(z.log_softmax(1), t.softmax(1), reduction="none").sum(1) * (x.b != 0)
    loss = objective(z, t) if objective else (x.a * ce + x.b * kl).sum()
    return Outcome(loss.detach(), ce.detach(), kl.detach(), *torch.autograd.grad(loss, (x.hidden, x.head)))


def same(got, want, tolerance=3e-5):
    torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance, check_dtype=False)


def entropy(logits):
    return torch.special.entr(logits.softmax(1)).sum(1)


# What the loss is: it equals float64.


@on_every_path
@for_all(x=problems())
def test_the_loss_is_weighted_cross_entropy_plus_forward_kl(path, x):
    same(evaluate(path, x), oracle(x))


@on_every_path
@for_all(x=problems(), a=st.floats(0.125, 2), b=st.floats(0.125, 2))
def test_with_one_mask_and_normaliser_it_is_cross_entropy_with_a_soft_target(path, x, a, b):
    """Section 6.3: a CE + b KL = (a + b) CE(soft target) - b H(teacher). The last term has no gradient."""
    N, V = len(x.hidden), len(x.head)
    x = replace(x, a=torch.full((N,), a / N), b=torch.full((N,), b / N))

    def soft(z, t):
        target = (a * F.one_hot(x.targets, V) + b * t.softmax(1)) / (a + b)
        return (a + b) * F.cross_entropy(z, target) - b * entropy(t).mean()

    same(evaluate(path, x), oracle(x, soft))


@on_every_path
@for_all(x=problems("bck"))
def test_with_a_mask_and_normaliser_for_each_term_every_row_has_its_own_mixture(path, x):
    """Coefficients of 1 and 1 no longer mean half and half: the term that covers fewer rows weighs more on each."""
    labelled, taught = x.a != 0, x.b != 0
    x = replace(x, a=labelled / labelled.sum(), b=taught / taught.sum())

    def soft(z, t):
        share = (x.a / (x.a + x.b))[:, None]
        target = share * F.one_hot(x.targets, len(x.head)) + (1 - share) * t.softmax(1)
        return ((x.a + x.b) * F.cross_entropy(z, target, reduction="none") - x.b * entropy(t)).sum()

    got = evaluate(path, x)
    same(got, oracle(x, soft))
    same(got.loss, got.ce[labelled].mean() + got.kl[taught].mean())


@on_every_path
@for_all(x=problems(softcaps=[None]))
def test_the_logit_gradient_is_the_student_less_the_mixture(path, x):
    V = len(x.head)
    x = replace(x, hidden=x.hidden @ x.head.T, head=torch.eye(V))  # Now the hidden rows are the logits.
    q, p = (logits.softmax(1) for logits in x.logits())
    a, b = x.a[:, None], x.b[:, None]
    same(evaluate(path, x).grad_hidden, (a + b) * q - b * p - a * F.one_hot(x.targets, V))


# What follows from that.


@on_every_path
@for_all(x=problems(softcaps=[None]))
def test_the_logit_gradient_sums_to_zero(path, x):
    grad = evaluate(path, replace(x, hidden=x.hidden @ x.head.T, head=torch.eye(len(x.head)))).grad_hidden
    same(grad.sum(1), torch.zeros(len(grad)))


@on_every_path
@for_all(x=problems("k"))
def test_kl_is_never_negative(path, x):
    assert evaluate(path, x).kl.min() > -1e-6


@on_every_path
@for_all(x=problems("k"))
def test_kl_vanishes_with_its_gradient_between_equal_models(path, x):
    got = evaluate(path, replace(x, a=0 * x.a, teacher_hidden=x.hidden, teacher_head=x.head))
    for value in got.kl, got.grad_hidden, got.grad_head:
        same(value, 0 * value)


@on_every_path
@for_all(x=problems("b", softcaps=[None]))
def test_a_one_hot_teacher_turns_kl_into_cross_entropy(path, x):
    V = len(x.head)
    x = replace(x, teacher_hidden=200.0 * F.one_hot(x.targets, V), teacher_head=torch.eye(V))
    by_kl, by_ce = evaluate(path, replace(x, a=0 * x.a)), evaluate(path, replace(x, a=x.b, b=0 * x.b))
    same(by_kl, by_ce._replace(kl=by_ce.ce))


@on_every_path
@for_all(x=problems(), u=st.floats(-2, 2), v=st.floats(-2, 2))
def test_the_loss_is_linear_in_the_weights(path, x, u, v):
    ce, kl = evaluate(path, replace(x, b=0 * x.b)), evaluate(path, replace(x, a=0 * x.a))
    got = evaluate(path, replace(x, a=u * x.a, b=v * x.b))
    for name in "loss", "grad_hidden", "grad_head":
        same(getattr(got, name), u * getattr(ce, name) + v * getattr(kl, name))


# What it does not depend on.


@on_every_path
@for_all(x=problems(softcaps=[None]), shift=st.sampled_from([-150.0, 3.0, 150.0]))
def test_shifting_a_row_of_logits_changes_nothing(path, x, shift):
    """exp(150) overflows float32 and exp(-150) is zero, so this holds only if the peak is subtracted first."""
    z, t = x.logits()
    x = replace(x, hidden=z.float(), head=torch.eye(len(x.head)))
    shifted = replace(x, hidden=(z + shift).float(), teacher_hidden=(t - shift).float(), teacher_head=x.head)
    same(evaluate(path, shifted)[:4], evaluate(path, x)[:4], tolerance=3e-4)


@on_every_path
@for_all(x=problems())
def test_the_order_of_rows_and_of_words_changes_nothing(path, x):
    rows, words = torch.randperm(len(x.hidden)), torch.randperm(len(x.head))
    shuffled = replace(x, head=x.head[words], teacher_head=x.teacher_head[words], targets=words.argsort()[x.targets])
    loss, ce, kl, grad_hidden, grad_head = evaluate(path, x)
    same(evaluate(path, shuffled.take(rows)), (loss, ce[rows], kl[rows], grad_hidden[rows], grad_head[words]))


@on_fused_paths
@for_all(x=problems(), chunk=st.integers(1, 7), tile=st.sampled_from([8, 16, 64]))
def test_the_size_of_chunks_and_tiles_changes_nothing(path, x, chunk, tile):
    same(evaluate(path, x, chunk=chunk, tile=tile), evaluate(path, x))


@on_every_path
@for_all(x=problems())
def test_any_split_into_micro_batches_adds_up_to_the_whole(path, x):
    owner, whole = torch.randint(3, (len(x.hidden),)), evaluate(path, x)
    parts = [evaluate(path, x.take(owner == i)) for i in range(3)]  # Some are empty.
    same(sum(part.loss for part in parts), whole.loss)
    same(sum(part.grad_head for part in parts), whole.grad_head)
    same(torch.cat([part.grad_hidden for part in parts]), whole.grad_hidden[owner.argsort(stable=True)])


@on_every_path
@for_all(x=problems())
def test_what_has_no_weight_is_never_read_even_if_it_is_nan(path, x):
    unused, untaught = (x.a == 0) & (x.b == 0), x.b == 0
    poisoned = replace(
        x,
        hidden=x.hidden.masked_fill(unused[:, None], torch.nan),
        teacher_hidden=x.teacher_hidden.masked_fill(untaught[:, None], torch.nan),
        targets=x.targets.masked_fill(unused, 10**9),
    )
    same(evaluate(path, poisoned), evaluate(path, x))


@on_every_path
def test_the_teacher_and_the_weights_get_no_gradient_and_no_input_changes(path):
    x = problem()
    args = arguments(path, x)
    frozen = [tensor.requires_grad_() for tensor in args[3:7]]
    with running(path) as loss_of:
        loss, ce, kl = loss_of(*args)
    loss.backward()
    assert all(tensor.grad is None for tensor in frozen) and not ce.requires_grad and not kl.requires_grad
    assert all(torch.equal(after.cpu(), before) for after, before in zip(args[:7], vars(x).values()))
