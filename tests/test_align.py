"""After aligning, a clip's tokens are nearest to the embeddings of its words."""

from dataclasses import replace
from itertools import groupby

import plainly
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT

import align as aligning
from align import Alignment, Coarse, align, plain
from data import Source
from model import assemble, load
from support.formats import toy
from support.formats.config import InputError
from support.formats.released import Parts
from support.layers.hardware import hardware
from support.training import heard
from support.training.recipe import read_recipe


def test_what_cannot_be_heard_is_dropped():
    assert plain("What's 15 miles from Paris?") == " what's 15 miles from Paris"
    assert plain("HE SAID SO") == " he said so"
    assert plain("I'm in.") == " I'm in"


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


@pytest.fixture
def recipe(monkeypatch):
    monkeypatch.setattr(aligning, "SHARD", 8)
    monkeypatch.setattr(aligning, "SAVE_EVERY", 3)
    parts = read_recipe(ROOT / "recipes/toy.toml").model
    return Alignment(parts, [Source("a", "toy:transcripts", augment=True)], clips=20, steps=8, batch_size=4)


def counting(monkeypatch, name, stop_at=None):
    """The arguments of each call of one of align.py's functions. Call number `stop_at` is interrupted."""
    calls, function = [], getattr(aligning, name)

    def counted(*arguments):
        calls.append(arguments)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return function(*arguments)

    monkeypatch.setattr(aligning, name, counted)
    return calls


def test_resumed_equals_uninterrupted_and_repeats_no_finished_work(tmp_path, monkeypatch, recipe):
    align(recipe, tmp_path / "unbroken")
    shards, losses = counting(monkeypatch, "encode", stop_at=2), counting(monkeypatch, "alignment_loss", stop_at=5)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            align(recipe, tmp_path / "resumed")
    with pytest.raises(InputError, match="resumed.unfinished holds other work"):
        align(replace(recipe, seed=1), tmp_path / "resumed")
    align(recipe, tmp_path / "resumed")
    assert (len(shards), len(losses)) == (3 + 1, 8 + 2)
    unbroken, resumed = (load(tmp_path / name, "fp32").state_dict() for name in ("unbroken", "resumed"))
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "unbroken"]


def test_a_step_meets_only_its_own_words_and_a_fixed_number_of_rivals(monkeypatch, recipe):
    monkeypatch.setattr(aligning, "RIVALS", 5)
    losses, model = counting(monkeypatch, "alignment_loss"), aligning.new_model(recipe)
    clips = [heard.Heard(torch.randn(40, model.encoder.width).half(), [i, i + 1], 0) for i in range(40, 240, 2)]
    aligning.fit(model, clips, recipe)
    assert all(5 < len(table) <= 1 + 2 * recipe.batch_size + 5 for _, _, table, *_ in losses)


def test_a_saved_model_learns_on_from_what_it_knew(tmp_path, recipe):
    align(recipe, tmp_path / "first")
    align(replace(recipe, model=Parts(str(tmp_path / "first")), learning_rate=1e-9), tmp_path / "second")
    first, second = (load(tmp_path / name, "fp32").state_dict() for name in ("first", "second"))
    torch.testing.assert_close(second, first)
