"""What only a model that understands speech can show. SERVE_MODEL names one, such as runs/quickstart/model."""

import asyncio
import json
import os
from statistics import mean

import aiohttp
import openai
import pytest
from callers import EVENT, b64, silence
from tiny import asynchronous

from eval import evaluate
from generate import fuse
from model import load
from serve import CONTEXT_TOKENS, VOICE, Gate, Pipeline, serving
from support.formats import audio
from support.formats.corpora import open_corpus
from support.scoring.questions import text_of
from support.scoring.scoring import recognition
from support.server.engine import Engine
from support.server.protocol import PCM
from support.synthesis import tts

pytestmark = pytest.mark.skipif("SERVE_MODEL" not in os.environ, reason="needs SERVE_MODEL: see docs/development.md")


@pytest.fixture(scope="module")
def model():
    return fuse(load(os.environ["SERVE_MODEL"]))


def served(model):
    return serving(Pipeline(Engine(model, CONTEXT_TOKENS, "trained"), VOICE), Gate())


async def transcript(client, waveform):
    """Whatever the detector makes of a clip between two silences: no turn, one or several."""
    sound = silence(500) + PCM.encode(audio.resample(waveform, audio.RATE, PCM.rate)) + silence(800)
    heard = {"transcription": {}, "turn_detection": {"type": "server_vad", "create_response": False}}
    async with client.ws_connect("/v1/realtime") as line:
        await line.send_json({"type": "session.update", "session": {"audio": {"input": heard}}})
        for start in range(0, len(sound), 4800):
            await line.send_json({"type": "input_audio_buffer.append", "audio": b64(sound[start : start + 4800])})
        await line.send_json({"type": "input_audio_buffer.clear"})  # its answer comes after every turn's commit
        kinds, texts = [], []
        while "cleared" not in kinds or len(texts) < kinds.count("committed"):
            event = await line.receive_json(timeout=60)
            kinds.append(event["type"].rpartition(".")[2])
            texts += [event["transcript"]] if kinds[-1] == "completed" else []
        return " ".join(texts)


@pytest.mark.parametrize("name", ["fsdd", "commands"])
@asynchronous
async def test_human_clips_score_through_the_socket_as_they_do_in_eval(model, shared, name):
    corpus = open_corpus(shared / "speech" / "digits" / f"{name}.jsonl")
    rows, texts = [corpus[i] for i in range(len(corpus))], []
    async with served(model) as address, aiohttp.ClientSession(address) as client:
        for start in range(0, len(rows), 32):
            clips = [row.parts("audio")[0]["clip"] for row in rows[start : start + 32]]
            texts += await asyncio.gather(*(transcript(client, clip.waveform) for clip in clips))
    streamed = mean(recognition(text_of(row.messages[-1]), text)["exact"][0] for text, row in zip(texts, rows))
    whole = evaluate("asr", model, rows)["exact"]
    print(f"{name}: {streamed:.3f} exact through the socket, {whole:.3f} in eval.py")
    assert whole > 0.5 and streamed >= whole - 0.03


@asynchronous
async def test_the_sdk_sets_a_timer_by_voice_and_then_interrupts(model):
    tools = [{"type": "function", **tool["function"]} for tool in model.config["tools"]]
    async with (
        served(model) as address,
        openai.AsyncOpenAI(base_url=f"{address}/v1", api_key="none") as client,
        client.realtime.connect(model="any") as line,
    ):

        async def until(kind):
            while (event := EVENT.validate_json(await asyncio.wait_for(line.recv_bytes(), 60))).type != kind:
                assert event.type != "error"
            return event

        timer, lights = (
            b64(PCM.encode(tts.speak(text, VOICE, rate=PCM.rate)) + silence(800))
            for text in ("Set a timer for ten minutes.", "Turn on the kitchen lights.")
        )
        await line.session.update(session={"type": "realtime", "tools": tools})
        await line.input_audio_buffer.append(audio=timer)
        [call] = (await until("response.done")).response.output
        assert (call.name, json.loads(call.arguments)) == ("timer", {"minutes": 10})
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
        await line.conversation.item.create(item=result)
        await line.response.create()
        await until("response.output_audio.delta")
        await line.input_audio_buffer.append(audio=lights)
        assert (await until("response.done")).response.status == "cancelled"
        [call] = (await until("response.done")).response.output
        assert (call.name, json.loads(call.arguments)) == ("lights", {"room": "kitchen", "on": True})
