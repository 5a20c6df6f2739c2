"""The server on a loopback socket, with the official SDK as its client wherever that will do."""

import asyncio
import gc
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager

import aiohttp
import backbones
import numpy as np
import openai
import psutil
import pytest
import soundfile
import torch
from callers import CALL, EVENT, STORY, TIMER, b64, butler, scripted, silence, speech, user_text, words
from conftest import ROOT
from PIL import Image
from tiny import asynchronous, eventually, tiny_model

import serve
from generate import generate
from model import assemble, save
from serve import Draft, Gate, Pipeline, Session, serving
from support.formats.config import InputError
from support.formats.conversation import parse
from support.formats.released import Parts
from support.server import completions, guard
from support.server.engine import Engine
from support.server.protocol import PCM

HELLO = [{"role": "user", "content": "Hi."}]
TOOLS = [{"type": "function", "function": {key: TIMER[key] for key in ("name", "parameters")}}]


def wav():
    file = io.BytesIO()
    soundfile.write(file, PCM.decode(speech()), PCM.rate, format="WAV")
    return file.getvalue()


def audio_part():
    return {"type": "audio_url", "audio_url": {"url": f"data:audio/wav;base64,{b64(wav())}"}}


def image_part():
    Image.new("RGB", (8, 8), "red").save(file := io.BytesIO(), "PNG")
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{b64(file.getvalue())}"}}


@asynccontextmanager
async def sdk(pipeline):
    async with (
        serving(pipeline, Gate("secret")) as address,
        openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="secret", max_retries=0) as client,
    ):
        yield client


@asynccontextmanager
async def plain(pipeline, gate=None):
    async with serving(pipeline, gate or Gate()) as address, aiohttp.ClientSession(address) as client:
        yield client


@asynchronous
async def test_the_sdk_holds_a_spoken_conversation_with_a_tool_call_and_a_barge_in():
    pipeline = scripted(lambda prompt: [CALL, STORY, "Yes?"][prompt.count("assistant") - 1], lead_s=0.5)
    async with sdk(pipeline) as client, client.realtime.connect(model="any") as line:

        async def until(kind):
            while (event := EVENT.validate_json(await line.recv_bytes())).type != kind:
                assert event.type != "error"
            return event

        heard = {"input": {"transcription": {"model": "whisper-1"}}}
        await line.session.update(session={"type": "realtime", "tools": [TIMER], "audio": heard})
        await line.input_audio_buffer.append(audio=b64(speech() + silence(800)))
        [call] = (await until("response.done")).response.output
        await line.conversation.item.create(
            item={"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        )
        await line.response.create()
        item_id = (await until("response.output_audio.delta")).item_id
        await line.input_audio_buffer.append(audio=b64(speech("Wait a moment.")))
        assert (await until("response.done")).response.status_details.reason == "turn_detected"
        await line.conversation.item.truncate(item_id=item_id, content_index=0, audio_end_ms=400)
        await line.input_audio_buffer.append(audio=b64(silence(800)))
        assert (await until("response.output_audio_transcript.done")).transcript == "Yes?"
    assert call.name == "timer" and "Once" in pipeline.engine.prompt_text and "fox" not in pipeline.engine.prompt_text


@asynchronous
async def test_chat_takes_audio_and_tools_and_streamed_equals_whole():
    script = f"<think>Hmm.</think>Sure é. {CALL}"
    pipeline = scripted(lambda prompt: butler(prompt) if "ok!" in prompt else script)
    content = [{"type": "input_audio", "input_audio": {"data": b64(wav()), "format": "wav"}}]
    request = {"model": "any", "messages": [{"role": "user", "content": content}], "tools": TOOLS}
    async with sdk(pipeline) as client:
        whole = await client.chat.completions.create(**request)
        stream = await client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True})
        chunks = [chunk async for chunk in stream]
        message = whole.choices[0].message
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok!"}
        request["messages"] += [message.model_dump(), result]
        assert (await client.chat.completions.create(**request)).choices[0].message.content == "Timer set."
    for answer in (whole, *chunks):
        type(answer).model_validate(answer.to_dict())
    deltas = [chunk.choices[0].delta for chunk in chunks[:-1]]
    assert "".join(delta.content or "" for delta in deltas) == message.content == "Sure é."
    assert message.reasoning_content == "Hmm." and "~~~" in pipeline.engine.prompt_text
    assert deltas[-2].tool_calls[0].function.arguments == message.tool_calls[0].function.arguments == '{"minutes": 5}'
    assert chunks[-2].choices[0].finish_reason == whole.choices[0].finish_reason == "tool_calls"
    assert chunks[-1].usage == whole.usage


@asynchronous
async def test_chat_about_an_image_and_a_clip_gives_the_reply_of_generate():
    gemma = backbones.config_json(backbones.reference("gemma4", vocab_size=263))
    parts = Parts(encoder=tiny_model().config["audio_config"], decoder=gemma, projector_width=16)
    model = assemble(parts, seed=0).build(torch.device("cpu"), torch.float32)
    messages = [{"role": "user", "content": [image_part(), audio_part()]}]
    [expected] = generate(model, [parse({"messages": messages}, None, "")], max_tokens=5)
    async with sdk(Pipeline(Engine(model, 2048), "espeak:en-us")) as client:
        answer = await client.chat.completions.create(model="any", messages=messages, max_tokens=5)
    assert answer.choices[0].message.content == expected.content and answer.usage.prompt_tokens > 70


@asynchronous
async def test_chat_stops_where_it_is_asked_to():
    async with sdk(scripted(STORY)) as client:
        for options, expected in [
            ({"max_tokens": 4}, ("Once", "length")),
            ({"max_completion_tokens": 3, "tools": None}, ("Onc", "length")),
            ({"stop": ["wood", " was"]}, ("Once there", "stop")),
        ]:
            [choice] = (await client.chat.completions.create(model="any", messages=HELLO, **options)).choices
            assert (choice.message.content, choice.finish_reason) == expected


@asynchronous
async def test_transcriptions_and_models():
    async with sdk(scripted()) as client:
        assert [model.id async for model in client.models.list()] == ["tiny"]
        transcribe = client.audio.transcriptions.create
        assert (await transcribe(model="any", file=("a.wav", wav()))).text == "Set a timer."
        assert await transcribe(model="any", file=("a.wav", wav()), response_format="text") == "Set a timer."
        with pytest.raises(openai.BadRequestError, match="not audio"):
            await transcribe(model="any", file=("a.wav", b"junk"))


@pytest.mark.parametrize("level", [0, 1e-4, 0.1])
@asynchronous
async def test_silence_and_hiss_are_transcribed_as_nothing(level):
    soundfile.write(file := io.BytesIO(), np.random.default_rng(0).normal(0, level, 48_000), 16_000, format="WAV")
    async with sdk(scripted()) as client:
        assert (await client.audio.transcriptions.create(model="any", file=("a.wav", file.getvalue()))).text == ""


@asynchronous
async def test_a_request_past_the_memory_budget_gets_503():
    pipeline = scripted()
    pipeline.engine.budget.tokens = 0
    async with plain(pipeline) as client, client.post("/v1/chat/completions", json={"messages": HELLO}) as response:
        assert response.status == 503 and (await response.json())["error"]["code"] == "server_overloaded"


STUCK_SERVER = """
import sys, threading, serve
warm_up = serve.Engine.warm_up
async def get_stuck(engine):
    await warm_up(engine)
    engine.thread.submit(threading.Event().wait)
serve.Engine.warm_up = get_stuck
serve.main(sys.argv[1], port=0, voice="espeak:en-us")
"""


def test_ctrl_c_ends_the_server_even_if_the_model_never_returns(tmp_path):
    save(tiny_model(), tmp_path / "model")
    command = [sys.executable, "-c", STUCK_SERVER, tmp_path / "model"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert "Ctrl-C" in server.stdout.readline()
            server.send_signal(signal.SIGINT)
            assert server.wait(60) == 130
        finally:
            server.kill()


@asynchronous
async def test_chat_refuses_what_it_cannot_do_and_opens_nothing_that_it_is_told_of(tmp_path, monkeypatch):
    monkeypatch.setattr(completions, "MAX_AUDIO_SECONDS", 3)
    (path := tmp_path / "a.wav").write_bytes(wav())
    async with sdk(scripted()) as client:
        for content, options, cause in [
            ([{"type": "audio", "path": str(path)}], {}, "cannot name a path"),
            ([{"type": "image_url", "image_url": {"url": str(client.base_url)}}], {}, "cannot name a path"),
            ([image_part()], {}, "no vision tower"),
            ([image_part()] * 9, {}, "more than 8 images"),
            ([audio_part()] * 3, {}, "more than 3 s"),
            ("a" * 3000, {}, "does not fit"),
            ("Hi.", {"n": 2}, "n must be 1"),
            ("Hi.", {"temperature": -1}, "temperature"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                await client.chat.completions.create(
                    model="m", messages=[{"role": "user", "content": content}], **options
                )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Authorization": "Bearer secret"}, 200),
        ({"Sec-WebSocket-Protocol": "realtime, openai-insecure-api-key.secret"}, 200),
        ({"Authorization": "Bearer secret", "Host": "voice.test:1", "Origin": "https://voice.test:1"}, 200),
        ({}, 401),
        ({"Authorization": "Bearer sécret"}, 401),
        ({"Authorization": "Bearer secret", "Host": "other.test"}, 403),
        ({"Authorization": "Bearer secret", "Host": "localhost.other.test"}, 403),
        ({"Authorization": "Bearer secret", "Origin": "http://other.test"}, 403),
        ({"Authorization": "Bearer secret", "Origin": "http://localhost:1"}, 403),
        ({"Authorization": "Bearer secret", "Origin": "null"}, 403),
    ],
)
@asynchronous
async def test_the_gate_checks_key_host_and_origin(headers, status):
    async with plain(scripted(), Gate("secret", ["voice.test"])) as client:
        assert (await client.get("/v1/models", headers=headers)).status == status
        if status != 200:
            with pytest.raises(aiohttp.WSServerHandshakeError, match=str(status)):
                await client.ws_connect("/v1/realtime", headers=headers)


@pytest.mark.parametrize("host", ["0.0.0.0", "", "::", "voice.test"])
def test_any_address_but_loopback_needs_a_key(host, monkeypatch, tmp_path):
    monkeypatch.delenv("NANOVOICE_API_KEY", raising=False)
    with pytest.raises(InputError, match="NANOVOICE_API_KEY"):
        serve.main(str(tmp_path), host=host)  # and there is no model, so nothing could be served


@asynchronous
async def test_size_and_connections_are_limited(monkeypatch):
    monkeypatch.setattr(guard, "MAX_MESSAGE_BYTES", 10_000)

    async def unannounced():
        yield b" " * 20_000

    async with plain(scripted(), gate := Gate(capacity=1)) as client:
        for data in (b" " * 20_000, unannounced()):
            assert (await client.post("/v1/chat/completions", data=data)).status == 413
        async with client.ws_connect("/v1/realtime") as line:
            assert (await client.get("/v1/models")).status == 429
            await line.send_bytes(b"\x00")
            await line.send_str(" " * 20_000)
            assert [json.loads(message.data)["type"] async for message in line] == ["session.created", "error"]
            assert line.close_code == aiohttp.WSCloseCode.MESSAGE_TOO_BIG
        await eventually(lambda: gate.inside == 0)


@pytest.mark.parametrize("streams", [True, False])
@asynchronous
async def test_a_chat_client_that_leaves_stops_its_job(streams):
    pipeline = scripted(" ".join(map(str, range(480))))
    async with plain(pipeline) as client:

        async def ask():
            async with client.post("/v1/chat/completions", json={"messages": HELLO, "stream": streams}) as response:
                await response.read()

        asking = asyncio.create_task(ask())
        await eventually(lambda: pipeline.engine.jobs)
        [job] = pipeline.engine.jobs
        asking.cancel()
        await eventually(lambda: not pipeline.engine.jobs)
        assert job.finish is None


async def never_read(client):
    """Ask for large events, and take none, until the server hangs up."""
    line = await client.ws_connect("/v1/realtime")
    line.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    with pytest.raises(ConnectionError):
        await line.send_json({"type": "conversation.item.create", "item": user_text("a" * 200_000, id="big")})
        for _ in range(500):
            await line.send_json({"type": "conversation.item.retrieve", "item_id": "big"})
            await asyncio.sleep(0.002)
    await line.close()


@asynchronous
async def test_many_turns_leave_nothing_behind_and_nothing_crosses_over():
    """SOAK_TURNS=1000 is the full run. A reply names every secret in its KV cache. Calls end in mid-reply."""
    rounds, sizes = max(1, int(os.environ.get("SOAK_TURNS", 0)) // 20), []
    pipeline = scripted(lambda prompt: " ".join(sorted(set(re.findall(r"§\w+", prompt)))) + ". Bye.")

    async def call(client, secret):
        async with client.ws_connect("/v1/realtime") as line:
            await line.send_json({"type": "session.update", "session": {"instructions": f" {secret} "}})
            for last in (False, False, False, False, True):
                await line.send_json({"type": "input_audio_buffer.append", "audio": b64(speech("Yes.") + silence(800))})
                ending = "response.output_audio.delta" if last else "response.done"
                while (event := await line.receive_json(timeout=30))["type"] != ending:
                    assert event["type"] != "error"
                assert last or words(event["response"]) == f"{secret}. Bye."
            line.get_extra_info("socket").shutdown(socket.SHUT_RDWR)

    async with plain(pipeline, gate := Gate()) as client:
        for i in range(rounds):
            await asyncio.gather(never_read(client), *(call(client, f"§{i}x{j}") for j in range(4)))
            await eventually(lambda: gate.inside == 0 and pipeline.engine.worker.done())
            sizes.append(psutil.Process().memory_info().rss / 2**20)
        # A cancelled task takes a turn of the event loop to end, and its callbacks another.
        await eventually(lambda: not any(task.cancelling() for task in asyncio.all_tasks()))
        await asyncio.sleep(0)
        # A draft holds a KV cache, which must not wait for the garbage collector.
        assert not [thing for thing in gc.get_objects() if type(thing) is Draft and thing.pipeline is pipeline]
        gc.collect()
        sessions = [thing for thing in gc.get_objects() if type(thing) is Session and thing.pipeline is pipeline]
        sockets = [thing for thing in gc.get_objects() if type(thing) is aiohttp.web.WebSocketResponse]
        assert not sessions and not pipeline.engine.jobs and len(sockets) < 4
    print(
        f"{20 * rounds} turns; MiB in memory after each tenth:",
        *map(round, sizes[rounds // 10 :: max(1, rounds // 10)]),
    )
    assert sizes[-1] - sizes[rounds // 5] < 30
