"""The Realtime protocol, without sockets. A docstring names the bug report, from another server, that a test is for."""

import asyncio
import base64
import json
import time
from itertools import groupby

import numpy as np
import pytest
from callers import CALL, STORY, TIMER, Caller, b64, scripted, silence, speech, user_text, words
from tiny import asynchronous, eventually

import serve
from support.server import history, pieces
from support.server.protocol import FORMATS, PCM

TEXT = {"output_modalities": ["text"]}


def outline(caller):
    return [kind for kind, _ in groupby(event["type"] for event in caller.events)]


async def storyteller():
    """A caller in the middle of a long reply, and that reply's item."""
    caller = Caller(scripted(lambda prompt: "Yes?" if prompt.count("user") > 1 else STORY, lead_s=0.5))
    await caller.write("A story, please.")
    return caller, (await caller.next("output_audio.delta"))["item_id"]


@asynchronous
async def test_a_spoken_turn_has_every_event_in_order():
    caller = Caller(scripted())
    await caller.speak()
    assert words(await caller.done()) == "Hello."
    assert outline(caller) == [
        "session.created",
        *(f"input_audio_buffer.{name}" for name in ("speech_started", "speech_stopped", "committed")),
        *("conversation.item.added", "conversation.item.done"),
        *("response.created", "response.output_item.added", "conversation.item.added", "response.content_part.added"),
        *("response.output_audio_transcript.delta", "response.output_audio.delta"),
        *("response.output_audio.done", "response.output_audio_transcript.done", "response.content_part.done"),
        *("conversation.item.done", "response.output_item.done", "response.done"),
    ]
    assert len({event["item_id"] for event in caller.events[1:4]} | {caller.events[4]["item"]["id"]}) == 1


@pytest.mark.parametrize("kind", ["audio/pcmu", "audio/pcma"])
@asynchronous
async def test_a_telephone_is_heard_transcribed_and_answered_in_its_own_format(kind):
    caller, format = Caller(scripted()), FORMATS[kind]
    await caller.set(
        audio={"input": {"format": {"type": kind}, "transcription": {}}, "output": {"format": {"type": kind}}}
    )
    await caller.play(speech(format=format) + silence(800, format), 160)
    await caller.done()
    await eventually(lambda: caller.all("transcription.completed"))
    assert "".join(event["delta"] for event in caller.all("transcription.delta")) == "Set a timer."
    sound = format.decode(b"".join(base64.b64decode(event["delta"]) for event in caller.all("output_audio.delta")))
    assert 0.2 < len(sound) / 8000 < 1 and np.corrcoef(sound[1:], sound[:-1])[0, 1] > 0.5


@asynchronous
async def test_the_answer_is_made_during_the_pause_and_nothing_is_sent_until_it_ends():
    caller = Caller(scripted())
    await caller.play(speech() + silence(300))
    draft = caller.session.draft
    await draft.task
    assert outline(caller)[-1] == "input_audio_buffer.speech_started"
    caller.engine.script = None  # the model cannot be asked again
    await caller.play(silence(500))
    assert words(await caller.done()) == "Hello."


@asynchronous
async def test_the_history_is_prefilled_while_the_caller_speaks_and_no_token_is_sampled(monkeypatch):
    monkeypatch.setitem(pieces.PIECE_ROWS, "cpu", 7)
    monkeypatch.setattr("generate.sample", None)
    caller = Caller(scripted())
    await caller.set(instructions="Be brief.")
    await caller.play(speech()[:24_000])
    [prefill] = caller.session.tasks
    await prefill
    assert "Be brief.<|im_end|>\n<|im_start|>user" in caller.engine.show(caller.session.context.tokens)
    assert caller.session.draft is None and not caller.engine.jobs


@asynchronous
async def test_drafting_changes_no_event():
    """speech-to-speech 487."""
    seen = []
    for drafts in (True, False):
        caller = Caller(scripted(lambda prompt: f"{prompt.count('~')} slots.", drafts=drafts))
        await caller.play(speech() + silence(300))
        await asyncio.sleep(0.1)
        await caller.speak("And a second one.")
        times = [event.get("audio_start_ms", event.get("audio_end_ms")) for event in caller.events[:3]]
        seen.append((words(await caller.done()), outline(caller), times))
    assert seen[0] == seen[1] and seen[0][1].count("input_audio_buffer.speech_stopped") == 1


@asynchronous
async def test_a_draft_is_not_used_if_the_question_changed_during_the_pause():
    caller = Caller(scripted(lambda prompt: "Ahoy." if "pirate" in prompt else "Hello."))
    await caller.play(speech() + silence(300))
    await caller.session.draft.task
    await caller.send("conversation.item.create", item=user_text("Be a pirate.", role="system"))
    await caller.play(silence(500))
    assert words(await caller.done()) == "Ahoy."


@asynchronous
async def test_the_next_turn_finds_the_last_in_its_cache():
    caller = Caller(scripted())
    await caller.speak()
    first = (await caller.done())["usage"]
    second = (await caller.ask("More."))["usage"]
    assert second["input_token_details"]["cached_tokens"] == first["total_tokens"] - 1


@asynchronous
async def test_a_tool_call_has_no_audio_and_its_result_is_answered():
    """speech-to-speech 438."""
    caller = Caller(scripted())
    await caller.set(tools=[TIMER])
    [call] = (await caller.ask("Five minutes."))["output"]
    assert (call["name"], json.loads(call["arguments"])) == ("timer", {"minutes": 5})
    assert not [kind for kind in outline(caller) if "audio" in kind or "content_part" in kind]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}
    await caller.send("conversation.item.create", item=result)
    await caller.send("response.create")
    assert words(await caller.done()) == "Timer set."
    assert f"{CALL}<|im_end|>\n<|im_start|>tool\nok" in caller.engine.prompt_text


@pytest.mark.parametrize("tools", [[TIMER], []])
@asynchronous
async def test_thoughts_and_calls_are_never_spoken_and_the_stream_matches_the_output(tools):
    caller, said = Caller(scripted(f"<think>Hmm. Well.</think>One moment. {CALL}{CALL}")), []
    caller.session.pipeline.speak = lambda text, _: asyncio.sleep(0, said.append(text) or silence(100))
    response = await caller.ask("Go.", tools=tools)
    assert said == ["One moment."] and len(response["output"]) == 1 + 2 * len(tools)
    streamed = [(event["output_index"], event["item"]) for event in caller.all("output_item.done")]
    assert streamed == list(enumerate(response["output"]))


@pytest.mark.parametrize("asks_again", [True, False])
@asynchronous
async def test_a_request_after_each_of_two_results_gets_one_answer(monkeypatch, asks_again):
    monkeypatch.setattr(serve, "HOLD_S", 0.05)
    caller = Caller(scripted(lambda prompt: f"{prompt.count('ok!')} done." if "ok!" in prompt else 2 * CALL))
    await caller.set(tools=[TIMER])
    for call, asks in zip((await caller.ask("Two timers."))["output"], (True, asks_again)):
        result = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok!"}
        await caller.send("conversation.item.create", item=result)
        if asks:
            await caller.send("response.create")
    assert words(await caller.done()) == "2 done."
    await asyncio.sleep(0.1)
    assert len(caller.all("response.created")) == 2 and not caller.all("error")


@asynchronous
async def test_a_request_that_waits_for_results_can_be_cancelled(monkeypatch):
    monkeypatch.setattr(serve, "HOLD_S", 0.05)
    caller = Caller(scripted(lambda prompt: 2 * CALL))
    await caller.set(tools=[TIMER])
    call = (await caller.ask("Two timers."))["output"][0]
    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}
    await caller.send("conversation.item.create", item=result)
    await caller.send("response.create")
    await caller.send("response.cancel")
    await asyncio.sleep(0.1)
    assert len(caller.all("response.created")) == 1 and not caller.all("error")


@asynchronous
async def test_tool_choice_hides_the_tools_or_starts_the_call():
    caller = Caller(scripted())
    await caller.set(tools=[TIMER, TIMER | {"name": "alarm"}])
    assert words(await caller.ask("Hi.", tool_choice="none")) == "Hello."
    caller.engine.script = lambda _: "Hello there" + CALL.removeprefix("<call>timer")  # eleven tokens are not its own
    response = await caller.ask("Hi.", tool_choice={"type": "function", "name": "timer"})
    assert [item["type"] for item in response["output"]] == ["function_call"]
    assert "alarm" not in caller.engine.prompt_text


@asynchronous
async def test_speaking_interrupts_the_reply_and_closes_all_that_was_open():
    """speech-to-speech 457, and stdapi.ai 152."""
    caller, _ = await storyteller()
    await caller.speak("Wait.")
    await caller.next("speech_started")
    cancelled = await caller.done()
    assert cancelled["status_details"] == {"type": "cancelled", "reason": "turn_detected"}
    assert cancelled["output"][0]["status"] == "incomplete"
    assert not [event for event in caller.events[caller.read :] if event.get("response_id") == cancelled["id"]]
    assert words(await caller.done()) == "Yes?"
    for name in ("output_item", "content_part", "conversation.item"):
        assert len(caller.all(f"{name}.added")) == len(caller.all(f"{name}.done"))
    assert all("status_details" in event["response"] for event in caller.events if "response" in event)


@asynchronous
async def test_silence_and_noise_never_interrupt():
    """unmute 135."""
    caller, _ = await storyteller()
    hum = 0.3 * np.sin(np.arange(24000) * 2 * np.pi * 120 / 24000)
    await caller.play(
        silence(1000) + PCM.encode(np.random.default_rng(0).normal(0, 0.1, 24000)) + PCM.encode(hum), 9600
    )
    assert not caller.all("speech_started")
    assert "cancelled" not in [event["response"]["status"] for event in caller.all("response.done")]


@asynchronous
async def test_a_turn_that_may_not_interrupt_is_answered_afterwards():
    caller = Caller(scripted("Hello there, my friend.", lead_s=0.0))
    await caller.detect({"type": "server_vad", "interrupt_response": False})
    await caller.write("Hi.")
    await caller.speak("Wait.")
    assert (await caller.done())["status"] == "completed"
    await caller.next("response.created")


@asynchronous
async def test_sound_is_sent_only_a_little_ahead_of_its_playing():
    start = time.monotonic()
    caller, _ = await storyteller()
    await asyncio.sleep(0.3)
    sent_s = sum(len(base64.b64decode(event["delta"])) for event in caller.all("output_audio.delta")) / 48_000
    assert sent_s <= time.monotonic() - start + 0.6


@asynchronous
async def test_what_was_not_heard_leaves_the_models_context():
    caller = Caller(scripted(STORY))
    item_id = (await caller.ask("A story."))["output"][0]["id"]
    (_, first_ms), (_, second_ms), *_ = caller.session.history.items[-1].clauses
    await caller.send("conversation.item.truncate", item_id=item_id, audio_end_ms=int(first_ms + second_ms / 2))
    await caller.ask("Go on.", max_output_tokens=1)
    assert "Once there was a fox. It lived in a<|im_end|>" in caller.engine.prompt_text


@asynchronous
async def test_truncating_past_the_end_is_clamped_and_the_next_turn_speaks():
    """pipecat 3677."""
    caller = Caller(scripted())
    item_id = (await caller.ask("Hi."))["output"][0]["id"]
    await caller.send("conversation.item.truncate", item_id=item_id, content_index=0, audio_end_ms=99_000)
    assert (await caller.next("truncated"))["audio_end_ms"] < 2000
    assert words(await caller.ask("Again.")) == "Hello." and "Hello." in caller.engine.prompt_text
    assert not caller.all("error")


@pytest.mark.parametrize("action", ["truncate", "delete"])
@asynchronous
async def test_a_reply_of_which_nothing_was_heard_can_be_taken_back(action):
    """livekit 6157."""
    caller, item_id = await storyteller()
    await caller.send(f"conversation.item.{action}", item_id=item_id, content_index=0, audio_end_ms=0)
    assert (await caller.done())["status"] == "cancelled"
    await caller.next(f"{action}d")
    assert words(await caller.ask("Stop.")) == "Yes?" and "Once" not in caller.engine.prompt_text


@asynchronous
async def test_a_response_can_follow_a_cancel_at_once_and_the_turn_is_still_there():
    """livekit 2064, and sglang-omni 1344."""
    caller = Caller(scripted(lambda prompt: "Heard." if "~" in prompt else "Lost.", lead_s=0.0))
    await caller.speak()
    await caller.send("response.cancel")
    await caller.send("response.create", response={"metadata": {"client_event_id": "x"}})
    assert (await caller.done())["status_details"]["reason"] == "client_cancelled"
    assert (await caller.next("response.created"))["response"]["metadata"] == {"client_event_id": "x"}
    assert words(await caller.done()) == "Heard." and not caller.all("error")


@asynchronous
async def test_a_request_that_races_a_turns_own_response_is_refused_by_name():
    """livekit 6817."""
    caller = Caller(scripted(STORY, lead_s=0.0))
    await caller.speak()
    await caller.send("response.create", event_id="mine")
    [error] = [event["error"] for event in caller.all("error")]
    assert (error["code"], error["event_id"]) == ("conversation_already_has_active_response", "mine")
    assert len(caller.all("response.created")) == 1


@asynchronous
async def test_a_commit_during_speech_makes_one_turn():
    """speaches 567."""
    caller = Caller(scripted())
    await caller.play(speech()[:48_000])
    await caller.send("input_audio_buffer.commit")
    await caller.play(silence(1000))
    [started], [stopped], [committed] = map(caller.all, ("speech_started", "speech_stopped", "committed"))
    assert started["item_id"] == stopped["item_id"] == committed["item_id"] and not caller.all("response.created")


@asynchronous
async def test_manual_turns_survive_an_empty_commit_and_a_stall():
    """betalgo 674, and pipecat 5769."""
    caller, sound = Caller(scripted()), speech()[:48_000]
    await caller.detect(None)
    await caller.play(sound)
    await caller.send("input_audio_buffer.clear")
    await caller.send("input_audio_buffer.commit")
    assert (await caller.next("error"))["error"]["code"] == "input_audio_buffer_commit_empty"
    await caller.play(sound[:10_001])
    await asyncio.sleep(0.25)
    await caller.play(sound[10_001:])
    await caller.send("input_audio_buffer.commit")
    await caller.send(
        "conversation.item.create", item=user_text("", content=[{"type": "input_audio", "audio": b64(sound)}])
    )
    streamed, whole = (item.clips[0].waveform for item in caller.session.history.items)
    assert np.array_equal(streamed, whole) and not caller.all("speech_started") and not caller.all("response.created")


@asynchronous
async def test_nothing_passes_between_sessions():
    """speech-to-speech 555."""
    pipeline = scripted()
    one, two = Caller(pipeline), Caller(pipeline)
    await one.set(instructions="The password is swordfish.", audio={"output": {"speed": 1.5}})
    await one.ask("Hi.")
    await one.play(speech()[:48_000])
    await two.play(silence(1000))
    response = await two.ask("Hi.")
    assert not two.all("speech_stopped") and response["usage"]["input_token_details"]["cached_tokens"] == 0
    assert "swordfish" not in pipeline.engine.show(two.session.context.tokens) and two.session.settings.speed == 1


@asynchronous
async def test_closing_in_mid_reply_stops_all_work():
    """speech-to-speech 226."""
    caller = Caller(scripted(10 * STORY, lead_s=0.0))
    await caller.set(audio={"input": {"transcription": {}}})
    await caller.speak()
    caller.session.close()
    count = len(caller.events)
    await eventually(lambda: len(asyncio.all_tasks()) <= 2)  # this test, and its timeout
    assert len(caller.events) == count and not caller.engine.jobs


@asynchronous
async def test_a_conversation_that_outgrows_the_context_forgets_its_oldest_turns():
    caller = Caller(scripted(context_tokens=400))
    await caller.send("conversation.item.create", item=user_text("Be brief.", role="system"))
    usages = [(await caller.ask(f"Turn {i}.", **TEXT))["usage"] for i in range(20)]
    prompt = caller.engine.prompt_text
    assert "Be brief." in prompt and "Turn 18." in prompt and "Turn 9." not in prompt
    assert max(usage["total_tokens"] for usage in usages) < 400 and len(caller.session.history.items) < 20
    assert sum(usage["input_token_details"]["cached_tokens"] > usage["input_tokens"] / 2 for usage in usages) > 12


@asynchronous
async def test_one_turn_too_long_for_the_context_fails_and_the_next_is_answered():
    caller = Caller(scripted(context_tokens=100))
    assert (await caller.ask("a" * 200))["status_details"]["error"]["code"] == "context_length_exceeded"
    assert words(await caller.ask("Hi.")) == "Hello."


@asynchronous
async def test_items_keep_their_ids_and_places_and_their_number_is_bounded(monkeypatch):
    monkeypatch.setattr(history, "MAX_ITEMS", 4)
    caller = Caller(scripted())
    for name, after in (("b", None), ("d", None), ("a", "root"), ("c", "b")):
        await caller.send("conversation.item.create", item=user_text(name, id=name), previous_item_id=after)
    assert [event["previous_item_id"] for event in caller.all("item.added")] == [None, "b", None, "b"]
    await caller.send("conversation.item.create", item=user_text("again", id="a"))
    assert (await caller.next("error"))["error"]["code"] == "item_create_duplicate_item_id"
    await caller.send("conversation.item.create", item=user_text("e", id="e"))
    assert [event["item_id"] for event in caller.all("deleted")] == ["a", "b"]
    await caller.send("conversation.item.retrieve", item_id="c")
    assert (await caller.next("retrieved"))["item"]["content"] == [{"type": "input_text", "text": "c"}]


@asynchronous
async def test_a_responses_own_settings_last_for_it_alone_and_an_aside_leaves_no_trace():
    caller = Caller(scripted())
    options = {"conversation": "none", "input": [user_text("Psst.")], "instructions": "Whisper.", **TEXT}
    response = await caller.ask("Hi.", max_output_tokens=3, **options)
    assert (response["status"], words(response)) == ("incomplete", "Hel") and not caller.all("output_audio.delta")
    assert "Psst." in caller.engine.prompt_text and "Hi." not in caller.engine.prompt_text
    assert words(await caller.ask("Again.")) == "Hello."
    assert not any(word in caller.engine.prompt_text for word in ("Psst", "Whisper", "Hel"))


@asynchronous
async def test_an_update_is_partial_and_ignores_what_it_does_not_know():
    caller = Caller(scripted())
    await caller.set(instructions="Be kind.", tools=[TIMER], model="any", tracing=None, max_output_tokens="inf")
    await caller.detect({"type": "semantic_vad", "eagerness": "high", "create_response": None})
    described = caller.all("session.updated")[-1]["session"]
    assert (described["instructions"], described["tools"]) == ("Be kind.", [TIMER])
    assert described["audio"]["input"]["turn_detection"]["silence_duration_ms"] == 300


BAD_SETTINGS = [
    {"instructions": 5},
    {"instructions": "\ud800"},
    {"tools": [{"type": "function"}]},
    {"tools": [TIMER | {"parameters": {"properties": [1]}}]},
    {"tool_choice": "required"},
    {"tool_choice": "sometimes"},
    {"output_modalities": ["audio", "text"]},
    {"max_output_tokens": 0},
    {"audio": []},
    {"input_audio_format": "g711_ulaw"},
    {"tools": [TIMER | {"parameters": {"properties": {"\ud800": {}}}}]},
    {"audio": {"input": {"format": {"type": "audio/pcm", "rate": 16000}}}},
    {"audio": {"input": {"turn_detection": {"threshold": float("nan")}}}},
    {"audio": {"input": {"turn_detection": "on"}}},
    {"audio": {"output": {"speed": 9}}},
]
BAD_ITEMS = [
    {"type": "message", "role": "wizard", "content": []},
    {"type": "message", "role": "user", "content": "hi"},
    {"type": "message", "role": "user", "content": [{"type": "audio", "path": "clip.wav"}]},
    {"type": "message", "role": "user", "content": [{"type": "input_audio", "audio": "AA=="}]},
    {"type": "function_call", "name": "timer", "arguments": "{"},
    {"type": "function_call", "name": "timer", "arguments": '{"a":' * 900 + "1" + "}" * 900},
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "a" * 2**21}]},
    {"type": "function_call_output", "call_id": "nobody", "output": "ok"},
]
BAD_EVENTS = [
    *([], {}, {"type": ["x"]}, {"type": "dance"}, {"type": "response.cancel"}, {"type": "session.update"}),
    *({"type": "session.update", "session": {"instructions": "changed"} | fields} for fields in BAD_SETTINGS),
    *({"type": "conversation.item.create", "item": item} for item in BAD_ITEMS),
    *({"type": f"conversation.item.{action}", "item_id": "x"} for action in ("delete", "retrieve", "truncate")),
    *({"type": "input_audio_buffer.append", "audio": audio} for audio in ("?", None, 3)),
    *({"type": "response.create", "response": options} for options in (1, {"metadata": {"a": 1}}, {"input": [1]})),
]
BAD_JSON = [b"", b"\xff", b"[" * 50_000, b'{"a":' * 70 + b"1" + b"}" * 70, b'{"a":[' + b"1," * 300_000 + b"1]}"]


@asynchronous
async def test_each_malformed_event_gets_one_error_and_changes_nothing():
    caller = Caller(scripted())
    for data in BAD_JSON + [json.dumps(event).encode() for event in BAD_EVENTS]:
        count = len(caller.events)
        await caller.session.receive(data)
        assert [event.get("error", {}).get("type") for event in caller.events[count:]] == ["invalid_request_error"], (
            data
        )
    assert words(await caller.ask("Hi.")) == "Hello." and "changed" not in caller.engine.prompt_text
