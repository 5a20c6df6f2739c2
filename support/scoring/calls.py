"""Whole tasks, in the manner of τ-Voice (Apriel Voice, 8.4): a caller talks to the server, and the outcome decides.

A task is an ordinary chat. The caller speaks its user's turns into one Realtime session, at the pace of a microphone,
and waits for each answer. Tools change a small state. The task is passed if that ends up as it would after the
chat's own calls, by whatever route. Unlike τ-Voice's caller, ours follows its script whatever it is told.
"""

import asyncio
import base64
import itertools
import os
import time
from dataclasses import dataclass, field

import aiohttp
import numpy as np

import serve
from examples import home
from model import SpeechModel
from support.formats import audio
from support.formats.config import InputError
from support.formats.conversation import Conversation, parse, parse_call
from support.scoring.intervals import SLOW_S
from support.scoring.questions import text_of
from support.scoring.scoring import canonical
from support.server.engine import MAX_REPLY_TOKENS, Engine
from support.server.protocol import PCM
from support.synthesis import spoken, tts

VOICE = "piper:en_GB-cori-high"  # the one that the quickstart never trains on
CHUNK_MS, PATIENCE_S = 20, 60
SETTINGS = {"timer", "thermostat", "weather", "music", "lights"}  # of home.py: a later call undoes an earlier one


def state_after(calls: list[dict]) -> dict[str, list[str]]:
    """Any other tool, such as one that dials or orders, does something that cannot be taken back."""
    state: dict[str, list[str]] = {}
    for call in calls:
        slot = f"{call['name']} {call['arguments'].get('room', '')}".strip()
        earlier = [] if call["name"] in SETTINGS else state.get(slot, [])
        state[slot] = sorted([*earlier, canonical(call["arguments"])])
    return state


def home_tasks() -> list[Conversation]:
    """Thirty tasks for the quickstart's assistant, all in sentences that are kept out of its training."""
    requests = iter(home.chats(home.command, 400, test=True))
    talk = itertools.cycle({chat[0]["content"]: chat for chat in home.chats(home.small_talk, 40, test=True)}.values())

    def tool(exchange: list[dict]) -> str:
        return exchange[1]["tool_calls"][0]["function"]["name"]

    def change_of_mind() -> list[list[dict]]:
        first = next(exchange for exchange in requests if tool(exchange) in ("timer", "thermostat", "music"))
        return [first, next(requests), next(exchange for exchange in requests if tool(exchange) == tool(first))]

    scripts = {
        "three requests": lambda: [next(requests) for _ in range(3)],
        "a change of mind": change_of_mind,
        "a request amid talk": lambda: [next(talk), next(requests), next(talk)],
    }
    return [
        parse({"messages": sum(script(), []), "tools": home.TOOLS}, None, f"home:tasks, {name} {number}")
        for number in range(1, 11)
        for name, script in scripts.items()
    ]


def utterance(message: dict, voice: str) -> bytes:
    """A user's turn as sound, cut at its last word, from which the wait is counted."""
    pieces = [
        part["clip"].waveform if part["type"] == "audio" else tts.speak(spoken.spell(part.get("text", "")), voice)
        for part in message["content"]
    ]
    waveform = audio.resample(np.concatenate([np.zeros(1, np.float32), *pieces]), audio.RATE, PCM.rate)
    loud = np.flatnonzero(np.abs(waveform) >= 0.01 * np.abs(waveform).max())
    return PCM.encode(waveform[: loud[-1] + 1])


@dataclass
class Caller:
    socket: aiohttp.ClientWebSocketResponse
    results: dict[str, str]  # what the script's calls return; any other gets "ok"
    calls: list[dict] = field(default_factory=list)
    heard: list[str] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)

    async def microphone(self, sound: bytes, start: float) -> None:
        size = CHUNK_MS * PCM.bytes_per_ms
        for i in itertools.count():
            await asyncio.sleep(start + (i + 1) * CHUNK_MS / 1000 - time.perf_counter())
            chunk = base64.b64encode(sound[i * size : (i + 1) * size].ljust(size, b"\0")).decode()
            await self.socket.send_json({"type": "input_audio_buffer.append", "audio": chunk})

    async def turn(self, sound: bytes) -> None:
        """A turn that gets no sound back counts as a wait of at least SLOW_S."""
        start, first_sound = time.perf_counter(), None
        end = start + len(sound) / PCM.bytes_per_ms / 1000
        microphone = asyncio.create_task(self.microphone(sound, start))
        try:
            async with asyncio.timeout(end - start + PATIENCE_S):
                while True:
                    event = await self.socket.receive_json()
                    has_spoken = time.perf_counter() > end  # an answer may also come in a pause
                    if event["type"] == "error" and "active_response" not in str(event["error"].get("code")):
                        raise InputError(f"the server says: {event['error'].get('message')}")
                    if event["type"] == "response.output_audio.delta" and has_spoken:
                        first_sound = first_sound or time.perf_counter()
                    if event["type"] == "response.done" and await self.is_final(event["response"]) and has_spoken:
                        return
        finally:
            microphone.cancel()
            self.waits.append(first_sound - end if first_sound else max(SLOW_S, time.perf_counter() - end))

    async def is_final(self, response: dict) -> bool:
        """Run the response's calls. If there were any, another response follows."""
        if response["status"] == "failed":
            raise InputError(f"a response failed: {response.get('status_details')}")
        self.heard += [part.get("transcript") for item in response["output"] for part in item.get("content", [])]
        calls = [item for item in response["output"] if item["type"] == "function_call"]
        for item in calls:
            self.calls.append(call := parse_call(item, "call")["function"])
            result = {"call_id": item["call_id"], "output": self.results.get(canonical(call), "ok")}
            await self.socket.send_json(
                {"type": "conversation.item.create", "item": {"type": "function_call_output", **result}}
            )
        if calls:
            await self.socket.send_json({"type": "response.create"})
        return not calls and response["status"] != "cancelled"


async def ring(name: str, task: Conversation, voice: str, max_tokens: int, thinking: bool) -> dict:
    """Make one call to the server that `name` gives as MODEL@URL."""
    sounds = [utterance(message, voice) for message in task.messages if message["role"] == "user"]
    due, results = [], {}
    for message in task.messages:
        due += message.get("tool_calls", [])
        if message["role"] == "tool":
            answered = next(call for call in reversed(due) if call["id"] == message["tool_call_id"])
            results[canonical(answered["function"])] = text_of(message)
    session: dict = {
        "type": "realtime",
        "max_output_tokens": min(max_tokens, MAX_REPLY_TOKENS),
        "instructions": "\n".join(text_of(message) for message in task.messages if message["role"] == "system"),
        "tools": [{"type": "function", **tool["function"]} for tool in task.tools],
    } | ({"reasoning": {"effort": "medium"}} if thinking else {})
    (model, _, url), key, outcome = name.rpartition("@"), os.environ.get("OPENAI_API_KEY"), dict()
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {key}"} if key else None) as http:
        try:
            socket = await http.ws_connect(f"{url.rstrip('/')}/realtime", params={"model": model})
        except aiohttp.ClientError as error:
            raise ConnectionError(f"{url} opened no Realtime session ({error})") from None
        caller = Caller(socket, results)
        try:
            await socket.send_json({"type": "session.update", "session": session})
            for sound in sounds:
                await caller.turn(sound)
        except TimeoutError:
            outcome["error"] = f"{task.where}: turn {len(caller.waits)} was not over after {PATIENCE_S} s"
        except (InputError, ConnectionError, aiohttp.WSMessageTypeError) as error:
            outcome["error"] = f"{task.where}: the call broke off ({error})"
        await socket.close()
    goal, state = state_after([call["function"] for call in due]), state_after(caller.calls)
    waits = [sum(caller.waits), len(caller.waits)]
    marks = {"pass@1": [state == goal, 1], "latency_s": waits, "responsiveness": waits}
    return outcome | {"wanted": goal, "got": {"state": state, "heard": caller.heard}, "marks": marks}


async def ring_own(model: SpeechModel, task: Conversation, voice: str, max_tokens: int, thinking: bool) -> dict:
    """The same, to a server of our own on a free local port."""
    pipeline = serve.Pipeline(Engine(model, serve.CONTEXT_TOKENS), serve.VOICE)
    await pipeline.warm_up()
    async with serve.serving(pipeline, serve.Gate()) as address:
        return await ring(f"{address}/v1", task, voice, max_tokens, thinking)
