"""The quickstart never trains on what it tests, and its recipes fit together."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import ROOT

from align import Alignment
from examples import everyday, home, quickstart, steps, wordings
from model import load
from support.formats.config import read_toml
from support.formats.conversation import parse
from support.formats.released import SMALL_DECODER
from support.synthesis import tts
from support.training.recipe import Recipe
from voila.train import VoilaRecipe

KINDS = wordings.kinds(["apple", "pear"])


def test_test_sentences_and_voices_are_kept_out_of_training():
    def cores(chats):
        return {re.sub("please|hey|okay|[ ,.?]", "", chat[0]["content"].lower()) for chat in chats}

    trained = cores(home.chats(home.practice, 3000) + home.chats(home.general, 500))
    trained |= cores(home.chats(KINDS["request"], 5000, seed="a"))
    tested = cores(home.chats(home.command, 200, test=True) + home.unseen())
    assert len(cores(home.unseen())) == 32
    assert len(tested) > 150 and not trained & tested
    training, test = ({voice.split("+")[-1] for voice in voices} for voices in tts.split_voices())
    assert len(training) > 50 and len(test) > 5 and not training & test


def test_every_call_fits_its_tool_and_every_argument_is_used():
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in home.TOOLS}
    kinds, used = {int: "integer", str: "string", bool: "boolean"}, set()
    for row in quickstart.dialogues(home.chats(KINDS["typed_request"], 400, seed="a")):
        for call in (c["function"] for m in parse(row, None, "").messages for c in m.get("tool_calls", [])):
            schema, arguments = schemas[call["name"]], call["arguments"]
            assert all(schema["properties"][key] == {"type": kinds[type(value)]} for key, value in arguments.items())
            assert arguments and arguments.keys() >= {*schema["required"]}
            used |= {(call["name"], key) for key in arguments}
    assert used == {(name, key) for name, schema in schemas.items() for key in schema["properties"]}


def test_a_request_says_the_values_of_its_call():
    for asked, made, *_ in home.chats(KINDS["typed_request"], 2000, seed="a"):
        text = asked["content"].lower().replace("half an hour", "30 minutes").replace("half hour", "30 minutes")
        text = text.replace("an hour", "1 hour")
        for key, value in made["tool_calls"][0]["function"]["arguments"].items():
            said = f"{value} {key[:-1]}" if key in ("hours", "minutes", "seconds") else str(value).lower()
            assert isinstance(value, bool) or said in text


def as_pattern(grammar, words, order=""):
    """A regular expression for all that a grammar can say, with no spaces or punctuation."""
    duration = r"(?:\d+(?:hour|minute|second)s?(?:and)?)+|halfanhour|halfhour|anhour"
    slots = {"room": wordings.ROOMS, "city": wordings.CITIES, "genre": wordings.GENRES, "on": ["on", "off"]}
    slots = {name: "|".join({*values}).lower().replace(" ", "") for name, values in slots.items()}
    slots |= {"count": r"\d+", "degrees": r"\d+", "duration": duration, "durations": duration, "order": order}
    pattern = re.sub("[ ,]", "", grammar.lower()).replace("[", "(?:").replace("]", ")").replace("*", f"(?:{words})")
    return re.sub(r"\{(\w+)\}", lambda slot: f"(?:{slots[slot[1]]})", pattern)


@pytest.mark.slow
def test_no_grammar_can_produce_a_sentence_of_the_unseen_wordings():
    words = "|".join(everyday.common_words(load(SMALL_DECODER), wordings.WORDS)).lower()
    orders, wishes = ("|".join(sum(kind.values(), [])) for kind in (wordings.ORDERS, wordings.WISHES))
    misses = "|".join(grammar for _, _, grammar in wordings.NEAR_MISSES)
    requests = f"{wordings.BEFORE}[{wordings.POLITE}[{orders}]|{wishes}]{wordings.AFTER}"
    grammar = f"[{requests}|{wordings.MISS_BEFORE}{wordings.POLITE}[{misses}]{wordings.MISS_AFTER}]"
    pattern = re.compile(as_pattern(grammar, words, as_pattern(orders, words)))
    assert pattern.fullmatch("couldyouturnthekitchenlightsoff") and pattern.fullmatch("don'tplaysomejazz")
    for row in map(json.loads, (ROOT / "recipes/home-wordings.jsonl").read_bytes().splitlines()):
        assert not pattern.fullmatch(re.sub(r"[^\w']", "", row["text"].lower()))


def test_the_recipes_follow_the_run_to_another_folder():
    recipe = steps.recipe_for(Recipe, "quickstart-2.toml", Path("elsewhere"))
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
