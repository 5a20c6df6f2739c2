"""What users stored with commit dfe824d still opens, and gives what it gave then. See released/README.md.

These tests call only the commands' `main` functions, so they hold however the code behind them is arranged.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import generate
import synth
import train
from voila import encode, speak

RECIPES = Path(__file__).parents[1] / "recipes"
V1 = Path(__file__).parent / "released" / "v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())
RUNS = [("stage2", "stopped"), ("voila2", "voila-stopped")]  # a recipe, and the folder of its stopped run


@pytest.fixture(autouse=True)
def in_a_copy_on_the_cpu(tmp_path, monkeypatch):
    """The stored paths are relative, and the results were recorded on a CPU in fp32."""
    monkeypatch.chdir(shutil.copytree(V1, tmp_path / "v1"))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def assert_losses(out, name):
    losses = [row["loss"] for row in rows(Path(out, "metrics.jsonl"))]
    assert losses == pytest.approx(EXPECTED[name], abs=1e-5)


@pytest.mark.parametrize("clip", EXPECTED["replies"])
def test_a_model_gives_the_same_reply(clip, capsys):
    generate.main("model", Path(clip), max_tokens=12)
    assert capsys.readouterr().out == EXPECTED["replies"][clip]


def test_a_voila_model_says_the_same_words_with_the_same_sound(capsys):
    speak.main("voila-model", Path("speech/clips/0/0-0.flac"), out=Path("reply.flac"), voice="ada", direct=True)
    assert capsys.readouterr().out == EXPECTED["voila-reply"]
    assert soundfile.info("reply.flac").samplerate == soundfile.info("voila-reply.flac").samplerate == 24_000
    np.testing.assert_allclose(soundfile.read("reply.flac")[0], soundfile.read("voila-reply.flac")[0], atol=1e-4)


def test_a_codec_gives_the_same_codes():
    encode.main(Path("spoken.jsonl"), Path("again.jsonl"), codec="voila-model/codec")
    again = rows("again.jsonl")
    for part in (part for row in again for m in row["messages"] if m["role"] == "user" for part in m["content"]):
        part.pop("first_frames", None)  # format version 1 kept only the assistant's
    assert again == rows("codes.jsonl")


def test_a_synthesised_folder_resumes_to_the_same_rows():
    clips = {path: path.stat().st_mtime_ns for path in Path("speech").rglob("*.flac")}
    assert len(clips) == len(rows("speech/conversations.jsonl")) == 2
    synth.main(Path("chats.jsonl"), Path("speech"), voices=("espeak",), recogniser=None, workers=1)
    assert rows("speech/conversations.jsonl") == EXPECTED["speech"]
    assert {path: path.stat().st_mtime_ns for path in clips} == clips  # they were not spoken again
    for row in EXPECTED["speech"]:
        [part] = row["messages"][0]["content"]
        assert soundfile.info(Path("speech", part["path"])).duration > 0.2


@pytest.mark.parametrize("recipe, out", RUNS)
def test_a_stopped_run_resumes_to_the_same_losses(recipe, out):
    before = rows(Path(out, "metrics.jsonl"))
    train.main(Path(f"{recipe}.toml"), out=Path(out))
    assert_losses(out, recipe)
    assert rows(Path(out, "metrics.jsonl"))[:3] == before  # a run that started again would have other timings


@pytest.mark.parametrize("recipe", [recipe for recipe, _ in RUNS])
def test_a_new_run_from_a_stored_model_and_stored_data_has_the_same_losses(recipe):
    train.main(Path(f"{recipe}.toml"), out=Path("new"))
    assert_losses("new", recipe)


@pytest.mark.parametrize("recipe", ["toy", "toy-gemma"])
def test_a_toy_recipe_has_the_same_losses(recipe):
    train.main(RECIPES / f"{recipe}.toml", out=Path("new"), steps=20)
    assert_losses("new", recipe)
