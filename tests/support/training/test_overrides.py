"""train.py --set."""

import json
import re
import sys
from dataclasses import replace
from unittest.mock import patch

import pytest
from runs import ROOT, toy

import train
from data import Source
from support.formats.config import InputError, cli
from support.training.recipe import model_type, read_recipe

TOY = ROOT / "recipes/toy.toml"


def read(*overrides):
    return read_recipe(TOY, overrides=overrides)


def test_values_are_toml_or_else_strings():
    recipe = read("learning_rate=1e-4", "muon=true", 'train=["projector"]', "teacher=runs/a=b/model", "steps=7")
    assert recipe == toy(learning_rate=1e-4, muon=True, train=["projector"], teacher="runs/a=b/model", steps=7)
    assert read("model.decoder.num_hidden_layers=3").model.decoder == toy().model.decoder | {"num_hidden_layers": 3}
    assert read("model.decoder=Qwen/Qwen3-0.6B").model.decoder == "Qwen/Qwen3-0.6B"
    assert read("save_every=").save_every == 100
    assert model_type(TOY, ["model.voila.voices=v"]) == "voila"


def test_sources_go_by_name_and_keep_their_order():
    first, calls, chats, _ = toy().sources
    changes = "sources.chats.kl=1", "sources.replay=", 'sources."v1.0"={path="a"}', 'sources."v1.0".weight=2'
    assert read(*changes).sources == [first, calls, replace(chats, kl=1.0), Source("v1.0", "a", 2.0)]
    assert read('sources.transcripts={path="b"}').sources[:2] == [Source("transcripts", "b"), calls]


@pytest.mark.parametrize(
    "override, message",
    [
        ("steps", "--set steps: write KEY=VALUE"),
        ("=3", "not a key"),
        ("#=3", "only a table has keys"),
        ("lerning_rate=1", "with --set: unknown setting lerning_rate; did you mean learning_rate"),
        ("steps=many", "steps must be int, not 'many'"),
        ("steps.more=1", "only a table has keys"),
        ("techer=", "has no techer to remove"),
        ("sources.chat.path=a", "no entry is named chat (there are: transcripts, calls, chats, replay)"),
        ("sources.chats=a", "such as chats.path"),
        ("sources.chats.kl=-1", "ce and kl not negative"),
    ],
)
def test_a_bad_override_is_named(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(override)


def test_the_flag_repeats_and_takes_several_and_the_run_records_them(tmp_path, monkeypatch):
    flags = "--set", "steps=1", "seed=7", "--out", str(tmp_path), "--set", "sources.chats.weight=3"
    monkeypatch.setattr(sys, "argv", ["train.py", str(TOY), *flags])
    with patch("support.training.metrics.plot"):
        cli(train.main)
    run = json.loads((tmp_path / "run.json").read_text())
    assert (run["steps"], run["seed"], run["sources"][2]["weight"]) == (1, 7, 3)
