"""A bug of ours surfaces as itself. It is never reported as the user's bad file, request or server."""

import json
import random
from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest

from support.formats import audio, config, tool_calls
from support.formats.config import InputError
from support.layers import architecture
from support.server import protocol
from support.synthesis import spans
from support.training import checkpoint

SIZES = "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
LLAMA = {"model_type": "llama"} | dict.fromkeys(SIZES, 2)


def bug(kind):
    def fail(*args, **kwargs):
        raise kind("our bug")

    return fail


def surfaces(kind, function, *args):
    with pytest.raises(kind, match="our bug") as caught:
        function(*args)
    assert caught.type is kind  # an InputError is a ValueError too


def tool(parameters):
    return {"type": "function", "function": {"name": "f", "parameters": parameters}}


def test_a_bug_is_not_a_missing_key_of_config_json(monkeypatch):
    with pytest.raises(InputError, match="'vocab_size' is missing"):
        architecture.DecoderConfig.from_hf({"model_type": "llama"})
    with pytest.raises(InputError, match="'factor' is missing"):
        architecture.DecoderConfig.from_hf(LLAMA | {"rope_scaling": {"rope_type": "llama3"}})
    monkeypatch.setattr(architecture, "read_rope", bug(KeyError))
    surfaces(KeyError, architecture.DecoderConfig.from_hf, LLAMA)


def test_a_bug_is_not_a_bad_recipe(tmp_path):
    @dataclass
    class Settings:
        __post_init__ = bug(ValueError)

    (tmp_path / "recipe.toml").touch()
    surfaces(ValueError, config.read_toml, Settings, tmp_path / "recipe.toml")


@pytest.mark.parametrize("name", ["tensors", "memory_checksum"])
@pytest.mark.parametrize("kind", [KeyError, ValueError])
def test_a_bug_is_not_a_damaged_checkpoint(tmp_path, monkeypatch, name, kind):
    (tmp_path / "checkpoint-1").mkdir()
    (tmp_path / "checkpoint-1/progress.json").write_text(json.dumps({"step": 1, "lanes": {}, "checksum": 0}))
    monkeypatch.setattr(checkpoint, "tensors", lambda *args: {})
    monkeypatch.setattr(checkpoint, "transfer", lambda *args, write: None)
    monkeypatch.setattr(checkpoint, name, bug(kind))
    student = SimpleNamespace(cluster=SimpleNamespace(gather=lambda value: [value]), model=None, optimizers=[])
    surfaces(kind, checkpoint.resume, tmp_path, student)


def test_a_bug_is_not_corrupt_audio(tmp_path, monkeypatch):
    audio.write(tmp_path / "clip.wav", np.zeros(100))
    monkeypatch.setattr(audio, "min", bug(ValueError), raising=False)
    surfaces(ValueError, audio.read, tmp_path / "clip.wav")


def test_a_bug_is_not_a_bad_schema(monkeypatch):
    for bad in [1], {"properties": [1]}, {"properties": {"a": {}}, "required": 1}, {"properties": {"a": {"enum": 1}}}:
        with pytest.raises(InputError, match="not a JSON schema"):
            protocol.offered([tool(bad)], None)
    monkeypatch.setattr(tool_calls, "write_type", bug(TypeError))
    surfaces(TypeError, protocol.offered, [tool({"properties": {"a": {}}})], None)


def test_a_bug_is_not_a_garbled_call():
    syntax = replace(tool_calls.COMPACT, read_call=bug(KeyError))
    surfaces(KeyError, syntax.read, "<call>f{}", True)


def test_a_bug_is_not_a_bad_reply_from_the_llm(monkeypatch):
    monkeypatch.setattr(spans.endpoint, "ask", lambda *args: '["Hello"]')
    monkeypatch.setattr(spans, "locate", bug(ValueError))
    surfaces(ValueError, spans.by_llm, "Hello", random.Random(0), "unused")
