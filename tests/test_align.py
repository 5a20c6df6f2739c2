"""After aligning, a clip's tokens are nearest to the embeddings of its words."""

from dataclasses import replace
from itertools import groupby

import plainly
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT

from align import Alignment, Coarse, align, plain
from data import Source
from model import assemble, load
from support.formats import toy
from support.formats.config import InputError
from support.layers.hardware import hardware
from support.training.recipe import read_recipe


def test_what_cannot_be_heard_is_dropped():
    assert plain("What's 15 miles from Paris?") == " what's 15 miles from Paris"
    assert plain("HE SAID SO") == " he said so"


@pytest.mark.parametrize("words", ["बत्ती जलाओ", "விளக்கை ஏற்று", "เปิดไฟ", "مَرْحَبًا", "می\u200cروم", "cafe\u0301"])
def test_vowel_signs_and_other_marks_are_part_of_a_word(words):
    assert plain(f"{words}! \u2764\ufe0f") == f" {words}"


def test_the_coarse_layer_equals_the_full_one_that_it_becomes():
    coarse, stacks = Coarse(torch.nn.Linear(8 * 5, 6), 8), torch.randn(3, 8 * 5)
    torch.testing.assert_close(coarse(stacks), F.linear(stacks, coarse.full_weight()))


def test_an_aligned_projector_spells_out_a_word_it_never_heard(tmp_path, monkeypatch):
    beeps = toy.beeps
    monkeypatch.setattr(toy, "beeps", lambda word: beeps("".join(3 * letter for letter in word)))  # room for blanks
    parts = replace(read_recipe(ROOT / "recipes/toy.toml").model, encoder="openai/whisper-tiny", projector_width=128)
    recipe = Alignment(parts, [Source("a", "toy:transcripts")], clips=101, steps=200, learning_rate=5e-3)
    align(recipe, tmp_path / "model")
    model = load(tmp_path / "model", "fp32")
    cosines = (
        F.normalize(plainly.hear(model, [toy.beeps("hgfcba")]), dim=-1) @ F.normalize(model.decoder.head, dim=-1).T
    )
    nearest = [token for token, _ in groupby(cosines.argmax(-1).tolist())]
    assert model.tokenizer.decode(nearest).replace(" ", "") == "hgfcba"
    assert cosines.max(-1).values.mean() > 0.7
    untouched = assemble(parts, recipe.seed).build(*hardware())
    assert torch.equal(model.decoder.head, untouched.decoder.head.float())

    align(recipe, tmp_path / "model")  # the same again is no error
    with pytest.raises(InputError, match="holds other work"):
        align(replace(recipe, steps=1), tmp_path / "model")
