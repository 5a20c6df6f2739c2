"""Do the loss's tests have teeth? Plant one fault at a time in a copy of the source, and watch a named test fail.

Then make the changes that the docs suggest, and see that each fails only the properties that it breaks.
"""

import importlib.util
import re
import sys

import pytest
import test_loss_kernel as machine_code
import test_losses as lesson
import test_losses_bugs as bugs
import torch
from conftest import ROOT

definition = lesson.test_the_loss_is_weighted_cross_entropy_plus_forward_kl
infinities = bugs.test_whole_tiles_of_minus_infinity_are_probability_zero
confident = bugs.test_a_confident_row_keeps_its_gradient_in_bfloat16
softcap = bugs.test_the_softcap_applies_to_both_models_far_past_the_cap
chunks = bugs.test_each_chunk_gets_its_own_labels_with_an_uneven_mask_and_a_ragged_end
upstream = bugs.test_each_row_keeps_its_own_weight_under_a_scaled_upstream_gradient
rounding = bugs.test_the_error_in_bfloat16_does_not_grow_with_the_number_of_chunks
scaler = bugs.test_a_float16_gradient_is_rounded_only_after_the_loss_is_scaled
shift = lesson.test_shifting_a_row_of_logits_changes_nothing
no_rows = bugs.test_with_no_supervised_row_the_loss_is_zero_and_still_reaches_every_parameter
linearity = lesson.test_the_loss_is_linear_in_the_weights
offsets = machine_code.test_the_offset_of_a_row_has_64_bits

# The fault: the right code, the wrong code, and the test that catches it, with any further arguments.
KERNEL = {
    "sum not rescaled": ("z_sum * rescale", "z_sum", definition),
    "KL not rescaled": ("gap * rescale", "gap", definition),
    "padding is a word": ('tl.where(inside, z, -float("inf"))', "z", definition),
    "first tile not written": ("(V - 1) // TILE * TILE -", "V // TILE * TILE + TILE -", definition),
    "target off by one": ("columns == target", "columns == target + 1", definition),
    "every row has the first teacher": ("t = load(teacher_logits + row * V", "t = load(teacher_logits", definition),
    "peaks start at -inf": ("-3e38, -3e38", '-float("inf"), -float("inf")', infinities, slice(0, 16)),
    "0 log 0": ("tl.where(t_exp == 0, 0.0, t_exp * (t - z))", "t_exp * (t - z)", infinities, slice(16, 32)),
    "rounded early": ("/ z_sum * tl.exp(z - z_peak)", "* (tl.exp(z - z_peak) / z_sum).to(tl.bfloat16)", confident),
    "no slope of the softcap": ("grad *= 1 - z * z * (1 / SOFTCAP**2)", "pass", softcap),
    "teacher not capped": ("V, SOFTCAP) - t_peak", "V, None) - t_peak", softcap),
}
WRAPPER = {
    "labels of the first chunk": ("z, t, targets[rows]", "z, t, targets[: len(h)]", chunks),
    "last chunk overwrites": ("add=rows.start > 0", "add=False", chunks),
    "last tile overwrites": ("add=words.start > 0", "add=False", chunks),
    "upstream ignored": ("grad * upstream", "grad", upstream),
    "chunks summed in bfloat16": (" and len(chunks) == 1", "", rounding),
    "rounded to float16 early": ("head.dtype == torch.bfloat16 and ", "", scaler, 2.0**24, torch.float16, 7),
    "peak not subtracted": ("z.amax(1, keepdim=True)", "0 * z[:, :1]", shift),
    "KL left out of the scale": ("(a[rows] + b[rows]) / z_sum", "a[rows] / z_sum", definition),
    "negative weights dropped": ("(kl_weight != 0).nonzero", "(kl_weight > 0).nonzero", linearity),
    "mean for sum": ("b * kl).sum()", "b * kl).mean()", no_rows, "nnn", torch.float32),
    "no slope of the softcap": ("value=-1 / softcap**2", "value=0", softcap),
}


@pytest.fixture
def plant(tmp_path, monkeypatch):
    def plant(right, wrong):
        source = (ROOT / "losses.py").read_text()
        assert source.count(right) == 1, "the source has changed, so restate this fault"
        (tmp_path / "losses.py").write_text(source.replace(right, wrong))
        spec = importlib.util.spec_from_file_location("losses", tmp_path / "losses.py")
        monkeypatch.setitem(sys.modules, "losses", importlib.util.module_from_spec(spec))
        spec.loader.exec_module(sys.modules["losses"])

    return plant


@pytest.mark.parametrize(
    ("path", "fault"),
    [pytest.param("interpreter", fault, id=f"kernel: {key}") for key, fault in KERNEL.items()]
    + [pytest.param("fused", fault, id=f"wrapper: {key}") for key, fault in WRAPPER.items()],
)
def test_a_planted_fault_is_caught(plant, path, fault):
    right, wrong, test, *args = fault
    plant(right, wrong)
    with pytest.raises(AssertionError):
        test(path, *args)


def test_a_32_bit_offset_is_caught_without_a_gpu(plant):
    plant(".to(tl.int64)", "")
    with pytest.raises(AssertionError):
        offsets((90, "bf16", False, None))


FLOAT64 = {
    definition,
    lesson.test_with_one_mask_and_normaliser_it_is_cross_entropy_with_a_soft_target,
    lesson.test_with_a_mask_and_normaliser_for_each_term_every_row_has_its_own_mixture,
    lesson.test_the_logit_gradient_is_the_student_less_the_mixture,
}
one_hot = lesson.test_a_one_hot_teacher_turns_kl_into_cross_entropy


def broken(path):
    """The tests of test_losses.py that fail on this path."""
    failed = set()
    for name, test in vars(lesson).items():
        if name.startswith("test_"):
            try:
                test(path)
            except AssertionError:
                failed.add(test)
    return failed


@pytest.mark.parametrize("index", [0, 1], ids=["temperature", "reverse KL"])
def test_another_divergence_from_the_docs_keeps_every_invariance(plant, index):
    diff = re.findall(r"(?s)```diff\n(.*?)```", (ROOT / "docs/loss.md").read_text())[index]
    removed, added = ("".join(line[1:] for line in diff.splitlines(True) if line[0] == sign) for sign in "-+")
    plant(removed, added)
    assert broken("plain") == FLOAT64 | {one_hot}


def test_the_answer_to_the_first_exercise(plant):
    plant("grad[:M].addcmul_(t_exp, -b[rows][:M] / t_sum)  # - b * p", "")
    assert broken("fused") == FLOAT64 | {
        one_hot,
        lesson.test_the_logit_gradient_sums_to_zero,
        lesson.test_kl_vanishes_with_its_gradient_between_equal_models,
    }
