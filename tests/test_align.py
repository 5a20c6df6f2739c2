"""After aligning, a clip's tokens are nearest to the embeddings of its words."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT

import store
from align import Alignment, align, plain
from config import InputError
from data import Source
from recipe import read_recipe
from toy import beeps


def test_what_cannot_be_heard_is_dropped():
    assert plain("What's 15 miles from Paris?") == " what's 15 miles from Paris"
    assert plain("HE SAID SO") == " he said so"


def test_an_aligned_projector_spells_out_a_word_it_never_heard(tmp_path):
    parts = read_recipe(ROOT / "recipes/toy.toml").model
    recipe = Alignment(parts, [Source("a", "toy:transcripts")], clips=101, steps=150, learning_rate=5e-3)
    align(recipe, tmp_path / "model")
    model = store.load(tmp_path / "model", "fp32")
    cosines = F.normalize(model.hear([beeps("hgfedcba")]), dim=-1) @ F.normalize(model.decoder.head, dim=-1).T
    assert model.tokenizer.decode(cosines.argmax(-1).tolist()) == "hgfedcba"
    assert cosines.max(-1).values.mean() > 0.7
    untouched = store.assemble(parts, recipe.seed).build(*store.hardware())
    assert torch.equal(model.decoder.head, untouched.decoder.head.float())

    align(recipe, tmp_path / "model")  # the same again is no error
    with pytest.raises(InputError, match="holds other work"):
        align(replace(recipe, steps=1), tmp_path / "model")
