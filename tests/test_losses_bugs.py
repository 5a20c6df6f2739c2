"""Bugs that other fused losses have shipped, then the ways a trainer calls ours, what it costs, and what it refuses.

As in test_losses.py, a test of what the loss does not depend on compares it with itself.
The 32-bit offset and torch.compile bugs need a GPU, and are in test_loss_kernel.py.
"""

import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from test_losses import (
    CUDA,
    INTERPRETER,
    arguments,
    evaluate,
    on_every_path,
    on_fused_paths,
    oracle,
    problem,
    running,
    same,
)
from torch.utils.flop_counter import FlopCounterMode

import losses
from benchmarks.timing import peak_bytes


def error(got, want):
    return float((got.cpu().double() - want).norm() / want.norm())


def in_dtype(x, dtype):
    names = "hidden", "head", "teacher_hidden", "teacher_head"
    return replace(x, **{name: getattr(x, name).to(dtype) for name in names})


def from_logits(z, t, kinds, **changes):
    eye = torch.eye(z.shape[1], dtype=z.dtype)
    return replace(problem(kinds, len(eye)), hidden=z, head=eye, teacher_hidden=t, teacher_head=eye, **changes)


@on_every_path
@pytest.mark.parametrize(("kinds", "dtype"), [("nnn", torch.float32), ("nnn", torch.bfloat16), ("", torch.float32)])
def test_with_no_supervised_row_the_loss_is_zero_and_still_reaches_every_parameter(path, kinds, dtype):
    """Not 0/0 (Automodel 3796), and not a missing gradient, for which the other ranks would wait forever (TRL 6859)."""
    hidden, head, *rest = arguments(path, problem(kinds))
    layer = torch.nn.Linear(5, 5, device=head.device)
    with running(path) as loss_of:
        loss, ce, kl = loss_of(layer(hidden).to(dtype), head, *rest)
    loss.backward()
    assert loss == 0 and ce.tolist() == kl.tolist() == [0] * len(kinds)
    for parameter in head, *layer.parameters():
        assert torch.equal(parameter.grad, torch.zeros_like(parameter))


@on_every_path
@pytest.mark.parametrize("kinds", ["cncc", "knkk"])
def test_either_term_may_be_absent(path, kinds):
    same(evaluate(path, problem(kinds)), oracle(problem(kinds)))


@on_every_path
def test_the_mask_applies_to_the_kl_term_too(path):
    """Liger 974."""
    x = problem("bnbcb")
    changed = replace(x, teacher_hidden=x.teacher_hidden + 9 * (x.b == 0)[:, None])
    same(evaluate(path, changed), evaluate(path, x))


@on_fused_paths
def test_each_chunk_gets_its_own_labels_with_an_uneven_mask_and_a_ragged_end(path):
    """Liger 330."""
    x = problem("nnnbckbnncbkkcbc")
    same(evaluate(path, x, chunk=4), oracle(x))


@on_every_path
def test_each_row_keeps_its_own_weight_under_a_scaled_upstream_gradient(path):
    """Liger 1298."""
    x = problem()
    same(evaluate(path, x, upstream=3.0)[3:], [3 * grad for grad in evaluate(path, x)[3:]])


@on_fused_paths
def test_a_confident_row_keeps_its_gradient_in_bfloat16(path):
    """Liger 1329: 0.999 rounds to 1 in bfloat16, so the 1 has to be subtracted first. Random logits hide this."""
    z = torch.zeros(1, 37, dtype=torch.bfloat16)
    z[0, 20] = 10.5
    x = from_logits(z, z, "b", targets=torch.tensor([20]))
    torch.testing.assert_close(evaluate(path, x).grad_hidden, oracle(x).grad_hidden, rtol=2e-2, atol=0)


@pytest.mark.parametrize("path", ["fused", CUDA])
def test_the_error_in_bfloat16_does_not_grow_with_the_number_of_chunks(path):
    """Liger 830, cut-cross-entropy 14."""
    x = in_dtype(problem("b" * 400, V=16, scale=0.05), torch.bfloat16)
    one, many = (error(evaluate(path, x, chunk=chunk).grad_head, oracle(x).grad_head) for chunk in (400, 2))
    assert many < 1.5 * one < 1e-2


@on_fused_paths
@pytest.mark.parametrize("banned", [slice(0, 16), slice(16, 32), slice(1, 36)])
def test_whole_tiles_of_minus_infinity_are_probability_zero(path, banned):
    """flash-attention 1930. A matmul's backward pass cannot take infinities, so this starts from the logits."""
    z, t = torch.randn(2, 2, 37)
    z[:, banned] = t[:, banned] = -1e30
    x = from_logits(z, t, "bb", targets=torch.tensor([36, 36]))
    z, _, targets, a, b, t, *_ = arguments(path, x)
    z, t = (logits.detach().masked_fill(logits == -1e30, -torch.inf) for logits in (z, t))
    with running(path):
        ce, kl = sys.modules["losses"].differentiate(z, t, targets, a, b, None)
    same((ce.cpu(), kl.cpu(), z.cpu()), oracle(x)[1:4])


@on_every_path
def test_a_probability_that_underflows_to_zero_adds_nothing(path):
    """TRL 7221, Liger 1453: float32 has no exp(-104)."""
    z, t = 150 * torch.randn(2, 3, 37)
    x = from_logits(z, t, "bkb")
    assert (t.softmax(1) == 0).any() and (z.softmax(1) == 0).any()
    same(evaluate(path, x), oracle(x))


@on_every_path
def test_the_softcap_applies_to_both_models_far_past_the_cap(path):
    """TRL 6629."""
    z, t = 60 * torch.randn(2, 3, 37)
    x = from_logits(z, t, "bkc", softcap=30.0)
    same(evaluate(path, x), oracle(x), tolerance=3e-4)


@on_every_path
def test_kl_runs_from_teacher_to_student_with_no_temperature(path):
    """TRL 5731. By hand, 0.9 ln(0.9 / 0.5) + 0.1 ln(0.1 / 0.5) = 0.36806; the reverse would be 0.51083."""
    x = from_logits(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[0.9, 0.1]]).log(), "k", b=torch.ones(1))
    assert evaluate(path, x).loss.item() == pytest.approx(0.36806, abs=1e-5)


@on_every_path
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_evaluates_without_gradients(path, mode):
    """Liger 931."""
    x = problem()
    args = arguments(path, x)
    with running(path) as loss_of, mode():
        got = [value.cpu() for value in loss_of(*args)]
    same(got, evaluate(path, x)[:3])


@on_every_path
@pytest.mark.parametrize("trained", [0, 1], ids=["frozen head", "frozen hidden"])
def test_either_input_may_be_frozen(path, trained):
    x = problem()
    args = arguments(path, x)
    args[1 - trained].requires_grad_(False)
    with running(path) as loss_of:
        loss_of(*args)[0].backward()
    same(args[trained].grad.cpu(), evaluate(path, x)[3 + trained])


@on_every_path
def test_ranks_and_micro_batches_of_unequal_size_give_the_mean_over_all_tokens(path):
    """TRL 4719 and 6452, torchtitan 2206: the loss divides by nothing, so the caller's one count is the only one."""
    x = problem("bnnnbbbb")
    x = replace(x, a=(x.a != 0) / 5, b=(x.b != 0) / 5)
    few, many, whole = (evaluate(path, x.take(rows)) for rows in (slice(0, 4), slice(4, 8), slice(0, 8)))
    same(few.loss + many.loss, (whole.ce + whole.kl)[x.a != 0].mean())
    same(few.grad_head + many.grad_head, whole.grad_head)


# How a trainer calls it.


@on_every_path
def test_a_head_tied_to_the_embeddings_and_shared_with_the_teacher_gets_only_the_students_gradient(path):
    x, tokens = problem(), torch.randint(37, (7,))
    x = replace(x, hidden=x.head[tokens], teacher_hidden=x.hidden, teacher_head=x.head)
    _, head, targets, a, b, teacher_hidden, *_ = arguments(path, x)
    with running(path) as loss_of:
        loss_of(head[tokens], head, targets, a, b, teacher_hidden, head)[0].backward()
    want = evaluate(path, x)
    same(head.grad.cpu(), want.grad_head.index_add(0, tokens, want.grad_hidden))


@on_every_path
@pytest.mark.parametrize("chunk", [3, 7])
@pytest.mark.parametrize("head_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rows_meet_a_head_of_either_precision(path, dtype, head_dtype, chunk):
    x = in_dtype(problem(scale=0.5, softcap=2.5), torch.bfloat16)
    x = replace(in_dtype(x, head_dtype), hidden=x.hidden.to(dtype))
    assert max(map(error, evaluate(path, x, chunk=chunk), oracle(x))) < 2e-2


@on_fused_paths
@pytest.mark.parametrize("chunk", [3, 7])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("scale", [2.0**24, 2.0**-20], ids=["underflow", "overflow"])
def test_a_float16_gradient_is_rounded_only_after_the_loss_is_scaled(path, scale, dtype, chunk):
    """Before the scale, these gradients lie outside float16's range, which is 6e-8 to 65,504."""
    x = in_dtype(problem(scale=0.5), torch.bfloat16)
    x = replace(x, hidden=x.hidden.to(dtype), head=x.head.half())
    got = evaluate(path, replace(x, a=x.a / scale, b=x.b / scale), upstream=scale, chunk=chunk)
    assert all(error(*grads) < 2e-2 for grads in zip(got[3:], oracle(x)[3:]))


@on_fused_paths
def test_autocast_does_not_lower_the_precision(path):
    with torch.autocast("cuda" if path == "cuda" else "cpu", torch.bfloat16):
        got = evaluate(path, problem())
    same(got, evaluate(path, problem()))


@on_fused_paths
def test_float64_stays_float64(path):
    x = in_dtype(problem(softcap=2.5), torch.float64)
    same(evaluate(path, x), oracle(x), tolerance=1e-12)


@on_fused_paths
def test_a_retained_graph_gives_the_same_gradient_again(path):
    x = problem()
    args = arguments(path, x)
    with running(path) as loss_of:
        loss = loss_of(*args)[0]
    for scale in 1, 2, 1:
        (scale * loss).backward(retain_graph=True)
    same(args[1].grad.cpu(), 4 * evaluate(path, x).grad_head)


@on_every_path
def test_strided_inputs_and_narrow_integers_are_read_rightly(path):
    x = problem()
    *tensors, _ = arguments(path, replace(x, targets=x.targets.int()))
    with running(path) as loss_of:
        loss = loss_of(*(torch.stack([tensor, tensor], -1)[..., 0] for tensor in tensors))[0]
    same([grad.cpu() for grad in torch.autograd.grad(loss, tensors[:2])], evaluate(path, x)[3:])


@on_every_path
def test_a_kl_only_row_reports_its_cross_entropy_unless_it_has_no_label(path):
    x = replace(problem("kkc"), targets=torch.tensor([-100, 4, 5]))
    got = evaluate(path, x)
    assert got.ce[0] == 0 < got.ce[1]
    labelled = evaluate(path, replace(x, targets=torch.tensor([3, 4, 5])))
    same(got, labelled._replace(ce=oracle(x).ce))


@on_every_path
@pytest.mark.filterwarnings("ignore:All-NaN")
@pytest.mark.parametrize("name", ["hidden", "teacher_hidden"])
def test_a_nan_in_a_weighted_row_reaches_the_loss(path, name):
    x = problem("kb")
    getattr(x, name)[0, 0] = torch.nan
    assert evaluate(path, x).loss.isnan()


ALONE = """
import sys

path = sys.argv[1]
if path == "no Triton":
    sys.modules["triton"] = None  # Importing it now fails.
import torch
from other import losses

torch.manual_seed(0)
if path == "interpreter":
    del losses.differentiate_in_torch  # Only the kernel can pass.
hidden, head = torch.randn(2, 3, requires_grad=True), torch.randn(9, 3)
x = hidden, head, torch.tensor([1, 8]), torch.ones(2), torch.tensor([0.0, 1.0]), torch.randn(2, 3), head
fused, plain = losses.mixture_loss(*x), losses.plain_mixture_loss(*x)
torch.testing.assert_close(fused, plain)
torch.testing.assert_close(torch.autograd.grad(fused[0], hidden), torch.autograd.grad(plain[0], hidden))
"""


@pytest.mark.parametrize("path", ["no Triton", INTERPRETER])
def test_the_file_works_alone_in_another_projects_package(path, tmp_path):
    (tmp_path / "other").mkdir()
    shutil.copy(losses.__file__, tmp_path / "other")
    env = os.environ | {"TRITON_INTERPRET": "1", "PYTHONPATH": ""}
    subprocess.run([sys.executable, "-c", ALONE, path], cwd=tmp_path, env=env, check=True)


# What it costs.


@pytest.mark.parametrize(
    ("kinds", "trained", "grad", "products"),
    [("bbnkn", True, True, 3 * 4), ("bcncn", True, True, 4 + 2 * 3), ("bbnnn", False, True, 2 * 3)]
    + [("bbnnn", True, False, 2 * 2)],
)
def test_a_row_costs_four_products_with_the_head_less_those_it_does_not_need(kinds, trained, grad, products):
    x = problem(kinds)
    args = arguments("fused", replace(x, teacher_hidden=x.hidden, teacher_head=x.head))
    args[1].requires_grad_(trained)
    in_place = {torch.ops.aten.addmm_: lambda _, x, y, **__: 2 * x[0] * x[1] * y[1]}
    counter = FlopCounterMode(display=False, custom_mapping=in_place)
    with running("fused") as loss_of, counter, torch.set_grad_enabled(grad):
        loss = loss_of(*args)[0]
        if grad:
            loss.backward()
    assert counter.get_total_flops() == products * 2 * x.head.numel()


@pytest.mark.parametrize("path", ["fused", CUDA])
def test_more_rows_need_no_more_room_for_logits(path):
    V = 4096

    def peak(N):
        args = arguments(path, problem("b" * N, V))
        with running(path, chunk=16, tile=V) as loss_of:
            return peak_bytes(lambda: loss_of(*args)[0].backward(), args[0].device)

    one_row_of_logits = 4 * V
    assert peak(96) - peak(32) < one_row_of_logits


# What it refuses.


@pytest.mark.parametrize("path", ["plain", "fused", CUDA])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": torch.zeros(1, 3, 5)}, r"hidden must be \(N, H\)"),
        ({"head": torch.zeros(5, 37)}, r"head \(V, H\), not \(3, 5\) and \(5, 37\)"),
        ({"a": torch.ones(1)}, r"ce_weight must be \(3,\)"),
        ({"b": torch.ones(3, 1)}, r"kl_weight must be \(3,\)"),
        ({"targets": torch.zeros(3)}, "integer token ids"),
        ({"targets": torch.tensor([0, 37, 0])}, "row 1 has weight, but its target 37 is outside the vocabulary of 37"),
        ({"targets": torch.tensor([0, 0, -100])}, "row 2 has weight, but its target -100"),
        ({"teacher_hidden": torch.zeros(4, 3)}, r"teacher_hidden must be \(3, H\)"),  # ms-swift 10073: unequal views.
        ({"teacher_head": torch.zeros(36, 3)}, r"teacher_head \(37, H\)"),
        ({"softcap": 0.0}, "softcap must be a positive number"),
    ],
)
def test_a_wrong_argument_is_named(path, change, message):
    with pytest.raises(ValueError, match=message):
        evaluate(path, replace(problem("bkc"), **change))


SECOND_ORDER = {
    "gradient penalty": lambda f, x: torch.autograd.grad(f(x.requires_grad_()), x, create_graph=True),
    "Hessian": torch.autograd.functional.hessian,  # It reads a gradient with no graph as a Hessian of zero.
    "Hessian times a vector": lambda f, x: torch.autograd.functional.hvp(f, x, x),
}


@on_fused_paths
@pytest.mark.parametrize("of", [0, 1], ids=["hidden", "head"])
@pytest.mark.parametrize("use", SECOND_ORDER)
def test_a_second_derivative_is_refused_and_the_plain_loss_is_named(path, of, use):
    args = arguments(path, problem())
    with running(path) as loss_of, pytest.raises(RuntimeError, match="plain_mixture_loss"):
        SECOND_ORDER[use](lambda x: loss_of(*args[:of], x.tanh(), *args[of + 1 :])[0], args[of].detach())


def test_the_plain_loss_has_the_right_second_derivatives():
    hidden, head, *rest = arguments("plain", in_dtype(problem(V=7, softcap=2.5), torch.float64))
    assert torch.autograd.gradgradcheck(lambda *x: losses.plain_mixture_loss(*x, *rest)[0], (hidden, head))


@on_every_path
def test_a_teacher_is_needed_only_for_kl(path):
    with running(path) as loss_of:
        same(loss_of(*arguments(path, problem("cnc"))[:5])[0].detach().cpu(), oracle(problem("cnc")).loss)
        with pytest.raises(ValueError, match="teacher_hidden and teacher_head are needed"):
            loss_of(*arguments(path, problem("cnk"))[:6])
