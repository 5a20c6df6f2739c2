"""The quickstart never trains on what it tests, and its recipes fit together."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from align import Alignment
from examples import home, quickstart
from support.formats.config import read_toml
from support.formats.conversation import parse
from support.synthesis import tts
from support.training.recipe import Recipe
from voila.train import VoilaRecipe


def test_test_sentences_and_voices_are_kept_out_of_training():
    def cores(chats):
        return {re.sub("please|hey|okay|[ ,.?]", "", chat[0]["content"].lower()) for chat in chats}

    trained = cores(home.chats(home.practice, 3000) + home.chats(home.general, 500))
    tested = cores(home.chats(home.command, 200, test=True) + home.unseen())
    assert len(cores(home.unseen())) == 32
    assert len(tested) > 150 and not trained & tested
    training, test = ({voice.split("+")[-1] for voice in voices} for voices in tts.split_voices())
    assert len(training) > 50 and len(test) > 5 and not training & test


def test_every_call_fits_its_tool():
    schemas = {tool["function"]["name"]: tool["function"]["parameters"]["properties"] for tool in home.TOOLS}
    kinds, used = {int: "integer", str: "string", bool: "boolean"}, set()
    for row in quickstart.dialogues(home.chats(home.practice, 200)):
        for call in (c["function"] for m in parse(row, None, "").messages for c in m.get("tool_calls", [])):
            assert {k: {"type": kinds[type(v)]} for k, v in call["arguments"].items()} == schemas[call["name"]]
            used.add(call["name"])
    assert used == set(schemas)


def test_the_recipes_follow_the_run_to_another_folder():
    recipe = quickstart.recipe_for(Recipe, "quickstart-2.toml", Path("elsewhere"))
    assert recipe.model.path == "elsewhere/stage1/model"
    assert all(path.startswith("elsewhere/data/") for path in [recipe.tools, *(s.path for s in recipe.sources)])


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.toml")), ids=lambda path: path.name)
def test_every_shipped_recipe_reads(path):
    kind = VoilaRecipe if path.stem.startswith("voila") else Alignment if path.stem.endswith("-0") else Recipe
    assert read_toml(kind, path).sources


def test_the_installed_command_trains_the_toy_from_any_folder(tmp_path):
    command = [sys.executable, ROOT / "__main__.py", "train", "recipes/toy.toml", "--out", "run", "--steps", "2"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "run/model/config.json").exists()
