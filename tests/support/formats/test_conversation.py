import base64
import contextlib
import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from support.formats.config import InputError
from support.formats.conversation import parse

CALL = {"name": "add", "arguments": {"a": 1}}
ENCODED = {"name": "add", "arguments": '{"a": 1}'}
ASK = {"role": "user", "content": "Add."}


def user(*parts):
    return {"messages": [{"role": "user", "content": list(parts)}]}


@pytest.mark.parametrize(
    "call, result, tools",
    [
        (
            {"tool_calls": [{"id": "x", "type": "function", "function": ENCODED}]},
            {"role": "tool", "tool_call_id": "x", "content": "[2]"},
            {"tools": [{"type": "function", "function": {"name": "add"}}]},
        ),
        (
            {"tool_calls": [{"function": CALL}], "content": ""},
            {"role": "tool", "name": "add", "content": [2]},
            {"tools": json.dumps([{"name": "add"}])},
        ),
        ({"function_call": ENCODED}, {"role": "function", "content": "[2]"}, {"functions": [{"name": "add"}]}),
    ],
    ids=["openai", "trl", "legacy"],
)
def test_dialects_of_tool_use_become_one(call, result, tools):
    chat = parse({"messages": [ASK, {"role": "assistant"} | call, result]} | tools, None, "")
    [made] = chat.messages[1]["tool_calls"]
    assert made["function"] == CALL and chat.messages[1]["content"] == []
    text = [{"type": "text", "text": "[2]"}]
    assert chat.messages[2] == {"role": "tool", "content": text, "tool_call_id": made["id"], "name": "add"}
    assert chat.tools[0]["function"]["name"] == "add"


def test_results_without_ids_answer_parallel_calls_in_turn():
    calls = {"role": "assistant", "tool_calls": [{"name": "first"}, {"name": "second"}]}
    chat = parse({"messages": [ASK, calls, *2 * [{"role": "tool", "content": "ok"}]]}, None, "")
    assert [message["name"] for message in chat.messages[2:]] == ["first", "second"]


def test_sound_and_images_arrive_in_base64_under_the_callers_limit():
    soundfile.write(sound := io.BytesIO(), np.zeros(16000), 8000, format="WAV")
    Image.new("L", (3, 5)).save(image := io.BytesIO(), "PNG")
    row = user(
        {"type": "input_audio", "input_audio": {"data": base64.b64encode(sound.getvalue()).decode(), "format": "wav"}},
        {
            "type": "image_url",
            "image_url": {"url": "data:image/png;base64," + base64.b64encode(image.getvalue()).decode()},
        },
    )
    heard, seen = parse(row, None, "").messages[0]["content"]
    assert len(heard["clip"].waveform) == 32000
    assert (seen["picture"].image.size, seen["picture"].image.mode) == ((3, 5), "RGB")
    with pytest.raises(InputError, match="longer than 1 s"):
        _ = parse(row, None, "", max_seconds=1).parts("audio")[0]["clip"].waveform


@pytest.mark.parametrize(
    "part",
    [
        {"type": "audio", "path": "a.wav"},
        {"type": "image", "path": "a.png"},
        {"type": "audio_url", "audio_url": {"url": "file:///a.wav"}},
        {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}},
    ],
)
def test_a_request_may_name_no_file(part):
    with pytest.raises(InputError, match="cannot name a path or a URL"):
        parse(user(part), None, "request")


@pytest.mark.parametrize(
    "row, cause",
    [
        ({"messages": []}, "messages is empty"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, r"messages\[0\]: role must be"),
        ({"messages": [{"role": "user"}]}, "content.* is missing"),
        ({"messages": [ASK, {"role": "tool", "content": "x"}]}, "answers no earlier tool call"),
        (
            {"messages": [{"role": "assistant", "function_call": {"name": "f", "arguments": "{"}}]},
            "of f: not valid JSON",
        ),
        (user({"type": "video"}), "not a content part"),
        (user({"type": "text", "text": "\ud800"}), "surrogate"),
        (user({"type": "audio", "path": "a.wav", "offset": -1}), "offset must be"),
    ],
)
def test_a_bad_row_is_refused_with_its_place_and_cause(row, cause):
    with pytest.raises(InputError, match=f"chats.jsonl, line 4: .*{cause}"):
        parse(row, Path(), "chats.jsonl, line 4")


KEYS = ["role", "content", "type", "text", "path", "tool_calls", "function", "name", "arguments", "id", "tool_call_id"]
LEAVES = st.sampled_from([None, 0, True, "", "user", "assistant", "tool", "text", "audio", "{}"])
JSON = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.sampled_from(["user", "assistant", "tool"]), st.dictionaries(st.sampled_from(KEYS), JSON, max_size=3))
def test_any_json_is_either_refused_or_well_formed(role, message):
    with contextlib.suppress(InputError):
        chat = parse({"messages": [{"role": "assistant", "tool_calls": [CALL]}, message | {"role": role}]}, Path(), "")
        assert all(isinstance(part["text"], str) for part in chat.parts("text"))


def test_other_tools_keys_on_a_message_are_honoured_or_refused():
    replies = [{"content": "a", "loss": False}, {"content": "b", "train": False}, {"content": None, "refusal": "No."}]
    chat = parse({"messages": [{"role": "assistant"} | reply for reply in replies]}, None, "")
    assert [message.get("weight") for message in chat.messages] == [0, 0, None]
    assert chat.parts("text")[-1]["text"] == "No."
    with pytest.raises(InputError, match="images beside content"):
        parse({"messages": [ASK | {"images": ["a.png"]}]}, None, "")


def test_a_limit_on_sound_counts_all_of_a_chats_clips(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(16000), 8000)
    row = user(*3 * [{"type": "audio", "path": "a.wav"}])
    parse(row, tmp_path, "").read_clips(6, "")
    with pytest.raises(InputError, match="over 5 s, too much"):
        parse(row, tmp_path, "").read_clips(5, "too much")
