"""The arms differ only in their coefficients, and the summary pairs them."""

from dataclasses import replace

import numpy as np
import pytest

from examples import ablation, quickstart, steps
from support.training.recipe import Recipe


def test_the_arms_differ_only_in_how_the_sources_are_scored():
    recipe = steps.recipe_for(Recipe, "quickstart-2.toml", quickstart.OUT)
    arms = {arm: ablation.variant(recipe, arm) for arm in ablation.ARMS}
    assert all(replace(arm, sources=recipe.sources) == recipe for arm in arms.values())
    terms = {arm: {(s.name == "replay", s.ce > 0, s.kl > 0) for s in r.sources} for arm, r in arms.items()}
    assert terms == {
        "ce": {(False, True, False)},
        "ce-replay": {(False, True, False), (True, True, False)},
        "kl": {(False, False, True), (True, False, True)},
        "mixture": {(False, True, False), (True, False, True)},
    }


def test_an_arm_with_half_the_drift_on_every_row_is_seen_to_have_exactly_half(tmp_path):
    rng = np.random.default_rng(0)
    accuracy, kl = ([[[value, 1] for value in rng.random(20)] for _ in range(3)] for _ in range(2))

    def seeds(share):
        return [{"accuracy": a, "kl": np.multiply(k, [share, 1]), "agreement": a} for a, k in zip(accuracy, kl)]

    report = ablation.summarise({"ce": seeds(1), "mixture": seeds(0.5)})
    low, high = report["mixture"]["kl"]["interval"]
    assert low < np.mean(kl, (0, 1))[0] / 2 < high and high - low > 0.02
    assert report["mixture"]["kl_over_ce"]["interval"] == pytest.approx([0.5, 0.5])
    assert "0.50 [0.50, 0.50]" in ablation.table(report).splitlines()[-1]
    ablation.plot(report, tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
