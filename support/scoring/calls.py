"""Whole tasks, in the manner of τ-Voice (Apriel Voice, 8.4): a caller talks to the server, and the outcome decides.

A task is an ordinary chat. The caller speaks its user's turns into one Realtime session, at the pace of a microphone,
and waits for each answer. Tools change a small state. The task is passed if that ends up as it would after the
chat's own calls, by whatever route. Unlike τ-Voice's caller, ours follows its script whatever it is told.
"""

import asyncio
import base64
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import aiohttp
import numpy as np

import serve
from model import SpeechModel
from support.formats import audio, endpoint
from support.formats.config import InputError, located
from support.formats.conversation import expect, parse_call
from support.scoring.backends import Run
from support.scoring.questions import Item, text_of
from support.scoring.scoring import canonical
from support.server.engine import MAX_REPLY_TOKENS, Engine
from support.server.protocol import PCM
from support.synthesis import tts

VOICE = "piper:en_GB-cori-high"  # the one that the quickstart never trains on
CHUNK_MS, PATIENCE_S = 20, 60
FAST_S, SLOW_S = 0.25, 4.0  # the waits that get full and no responsiveness


def state_after(calls: list[dict], latest_wins: dict[str, list[str]]) -> dict[str, list[str]]:
    """Calls pile up, as orders do. But for a tool in `latest_wins`, such as {"lights": ["room"]},
    a call replaces the earlier one that has the same values of the listed arguments.
    """
    state: dict[str, list[str]] = {}
    for call in calls:
        name, arguments = call["name"], call["arguments"]
        keys = expect(latest_wins.get(name, []), list, f"latest_call_wins.{name}")
        slot = " ".join([name, *(str(arguments.get(str(key))) for key in keys)])
        earlier = [] if name in latest_wins else state.get(slot, [])
        state[slot] = sorted([*earlier, canonical(arguments)])
    return state


def utterance(message: dict, voice: str) -> bytes:
    """A user's turn as sound, cut at its last word, from which the wait is counted."""
    pieces = [np.zeros(1, np.float32)]
    for part in message["content"]:
        if part["type"] == "audio":
            pieces.append(part["clip"].waveform)
        else:
            pieces.append(tts.speak(tts.spell_for(voice, part.get("text", "")), voice))
    waveform = audio.resample(np.concatenate(pieces), audio.RATE, PCM.rate)
    loud = np.flatnonzero(np.abs(waveform) >= 0.01 * np.abs(waveform).max())
    return PCM.encode(waveform[: loud[-1] + 1])


@dataclass
class Caller:
    socket: aiohttp.ClientWebSocketResponse
    results: dict[str, str]  # what the script's calls return; any other gets "ok"
    calls: list[dict] = field(default_factory=list)
    heard: list[str] = field(default_factory=list)
    waits: list[float] = field(default_factory=list)
    cut: bool = False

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
                    kind, now = event["type"], time.perf_counter()
                    # A second response.create while one is running is refused, and does no harm.
                    if kind == "error" and "active_response" not in str(event["error"].get("code")):
                        raise InputError(f"the server says: {event['error'].get('message')}")
                    # An answer that comes in a pause, before the last word, does not count.
                    if kind == "response.output_audio.delta" and now > end:
                        first_sound = first_sound or now
                    is_final = kind == "response.done" and await self.is_final(event["response"])
                    if is_final and now > end:
                        return
        finally:
            microphone.cancel()
            unanswered = max(SLOW_S, time.perf_counter() - end)
            self.waits.append(first_sound - end if first_sound else unanswered)

    async def is_final(self, response: dict) -> bool:
        """Run the response's calls. If there were any, another response follows."""
        if response["status"] == "failed":
            raise InputError(f"a response failed: {response.get('status_details')}")
        self.cut |= response["status"] == "incomplete"
        parts = [part for item in response["output"] for part in item.get("content", [])]
        self.heard += [part.get("transcript") for part in parts]
        calls = [item for item in response["output"] if item["type"] == "function_call"]
        for item in calls:
            self.calls.append(call := parse_call(item, "call")["function"])
            result = {"type": "function_call_output", "call_id": item["call_id"]}
            result["output"] = self.results.get(canonical(call), "ok")
            await self.socket.send_json({"type": "conversation.item.create", "item": result})
        if calls:
            await self.socket.send_json({"type": "response.create"})
        return not calls and response["status"] != "cancelled"


async def call_server(name: str, run: Run, item: Item) -> None:
    """Speak one task to the server that `name` gives as MODEL@URL, and mark the outcome."""
    [task], latest_wins = item.questions, item.wanted
    sounds = [utterance(m, run.voice) for m in task.messages if m["role"] == "user"]
    due, results = [], {}
    for message in task.messages:
        due += message.get("tool_calls", [])
        if message["role"] == "tool":
            answered = next(call for call in reversed(due) if call["id"] == message["tool_call_id"])
            results[canonical(answered["function"])] = text_of(message)
    session: dict = {
        "type": "realtime",
        "max_output_tokens": min(run.max_tokens, MAX_REPLY_TOKENS),
        "instructions": "\n".join(text_of(m) for m in task.messages if m["role"] == "system"),
        "tools": [{"type": "function", **tool["function"]} for tool in task.tools],
    } | ({"reasoning": {"effort": "medium"}} if run.thinking else {})
    model, _, url = name.rpartition("@")
    async with aiohttp.ClientSession(headers=endpoint.authorization(url)) as http:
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
            item.error = f"{task.where}: turn {len(caller.waits)} was not over after {PATIENCE_S} s"
        except (InputError, ConnectionError, aiohttp.WSMessageTypeError) as error:
            item.error = f"{task.where}: the call broke off ({error})"
        await socket.close()
    item.wanted = state_after([call["function"] for call in due], latest_wins)
    state = state_after(caller.calls, latest_wins)
    item.got = {"state": state, "heard": caller.heard}
    item.cut = caller.cut
    waits = [sum(caller.waits), len(caller.waits)]
    item.marks = {"pass@1": [state == item.wanted, 1], "latency_s": waits, "responsiveness": waits}


async def call_model(model: SpeechModel, run: Run, item: Item) -> None:
    """The same, to a server of our own on a free local port."""
    pipeline = serve.Pipeline(Engine(model, serve.CONTEXT_TOKENS), serve.VOICE)
    await pipeline.warm_up()
    async with serve.serving(pipeline, serve.Gate()) as address:
        await call_server(f"{address}/v1", run, item)


def mark(run: Run, model: SpeechModel | str, items: list[Item]) -> None:
    call: Callable = call_server if isinstance(model, str) else call_model
    for item in items:
        if not item.error:
            with item.recording_errors(), located(item.where):
                asyncio.run(call(model, run, item))
