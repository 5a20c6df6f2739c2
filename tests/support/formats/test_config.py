"""A recipe is read as people save it, and a mistake in one is named."""

import pytest
from conftest import ROOT

from support.formats.config import InputError, replacing
from support.training.recipe import read_recipe

TOY = (ROOT / "recipes/toy.toml").read_text()


def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path):
    (tmp_path / "r.toml").write_text(TOY, encoding="utf-8-sig", newline="\r\n")
    assert read_recipe(tmp_path / "r.toml") == read_recipe(ROOT / "recipes/toy.toml")


@pytest.mark.parametrize(
    "right, wrong, message",
    [
        ("learning_rate", "learning_rte", "unknown setting learning_rte; did you mean learning_rate"),
        ("weight = 2", "Weight = 2", r"sources\[0\].Weight; did you mean weight"),
        ("weight = 2", "weight = -2", "weight must be positive"),
        ("weight = 2", "weight = true", "weight must be float, not True"),
        ("\nsteps = ", "\n# ", "steps is missing"),
        ("[model]", "[model", r"line \d+"),
        ("[model]", '[model]\npath = "x"', "brings its own settings"),
    ],
)
def test_a_mistake_is_named(tmp_path, right, wrong, message):
    (tmp_path / "r.toml").write_text(TOY.replace(right, wrong))
    with pytest.raises(InputError, match=f"r.toml: .*{message}"):
        read_recipe(tmp_path / "r.toml")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(ZeroDivisionError), replacing(tmp_path / "a") as scratch:
        scratch.write_text("new")
        raise ZeroDivisionError
    assert (tmp_path / "a").read_text() == "old"


@pytest.mark.parametrize(
    "text",
    [
        "x = " + "[" * 5000 + "]" * 5000,
        "x = " + "{a = " * 100 + "1" + "}" * 100,
        "a." * 100_000 + "a = 1",
        "[" + '"a" . ' * 100_000 + "a]",
    ],
    ids=["lists", "tables", "dotted key", "header"],
)
def test_a_deep_recipe_is_refused(tmp_path, text):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(InputError, match="r.toml: .*nested more than 64 deep"):
        read_recipe(tmp_path / "r.toml")
