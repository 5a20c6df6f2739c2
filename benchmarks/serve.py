"""How long a caller waits: from the true end of their speech to the first sound of the answer (Apriel Voice, 8.4).

The peer is a cascade of the same parts: Whisper writes the turn down, and the same trained LLM reads it, both in
`transformers`. It runs inside our server, so the socket, the detector, the pause, the voice and speaking from the
first clause are the same for both. It batches whatever is waiting, and keeps its KV cache.
"""

import asyncio
import base64
import io
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import numpy as np
import soundfile
import torch
import transformers

import serve
from generate import common_length, fuse
from model import SpeechModel, load
from model import main as save_backbone
from support.formats import audio, weights
from support.formats.chat import Slot, Token
from support.formats.config import InputError
from support.formats.released import SMALL_ENCODER
from support.server.engine import Engine, Job
from support.server.protocol import PCM, Detection
from support.synthesis import tts

REQUESTS = {  # a request that needs a tool is answered only after a second pass, on the tool's result
    "plain": ["Good morning.", "What is your name?", "How are you today?", "Thank you very much."],
    "tool": ["Set a timer for ten minutes.", "Turn on the kitchen lights.", "Play some jazz."],
}
MODEL, VOICE = serve.QUICKSTART, serve.VOICE
CHUNK_MS, PAUSE_MS = 20, Detection().silence_duration_ms


class Load(NamedTuple):
    callers: int
    turns: int  # for each caller
    period_s: float  # from the start of one of them to the start of the next, at least
    pause_ms: int = PAUSE_MS


# Each kind of request gets 20 turns or more at the default pause, which is the fewest that have a 95th percentile.
LOADS = [Load(1, 40, 0), Load(4, 10, 4), Load(16, 3, 8), Load(1, 6, 0, pause_ms=200)]
LONG_CLIP_S = 299


class Cascade(Engine):
    def __init__(self, model: SpeechModel, name: str) -> None:
        super().__init__(model, serve.CONTEXT_TOKENS)
        self.loop = asyncio.get_running_loop()
        dtype, whisper = model.decoder.head.dtype, weights.fetch(SMALL_ENCODER)
        self.processor = transformers.AutoProcessor.from_pretrained(whisper)
        self.whisper = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(whisper, dtype=dtype).to(model.device)
        with tempfile.TemporaryDirectory() as folder:
            save_backbone(name, llm := Path(folder, "llm"))
            self.llm = transformers.AutoModelForCausalLM.from_pretrained(llm, dtype=dtype).to(model.device)
        self.heard: dict[object, list[int]] = {}
        self.cache, self.cached = transformers.DynamicCache(), list[Token]()

    def transcribe(self, clips: list) -> None:
        features = self.processor([clip.waveform for clip in clips], sampling_rate=audio.RATE, return_tensors="pt")
        mel = features.input_features.to(self.whisper.device, self.whisper.dtype)
        texts = self.processor.batch_decode(self.whisper.generate(mel, language="en"), skip_special_tokens=True)
        self.heard |= {clip: self.model.tokenizer.encode(text.strip()) for clip, text in zip(clips, texts)}

    def as_text(self, job: Job) -> list[Token]:
        pieces = ([t] if not isinstance(t, Slot) else [] if t.place else self.heard[t.media] for t in job.prompt)
        return [token for piece in pieces for token in piece]

    def begin(self, job: Job) -> None:
        job.begun = True  # it has its own cache, and reads any prompt in one step

    def step(self, batch: list[Job]) -> list[list[int]]:
        """Take a batch to its end, handing over each token as it comes. Padding goes after the cached prefix."""
        if clips := {t.media for job in batch for t in job.prompt if isinstance(t, Slot)} - self.heard.keys():
            self.transcribe(list(clips))
        prompts = [self.as_text(job) for job in batch]
        kept, width = min(common_length(self.cached, prompt[:-1]) for prompt in prompts), max(map(len, prompts))
        self.cache.crop(kept - self.cache.get_seq_length())
        self.cache.batch_repeat_interleave(len(batch))
        padded = torch.tensor([p[:kept] + [-1] * (width - len(p)) + p[kept:] for p in prompts], device=self.llm.device)
        new, mask, running = padded[:, kept:].clamp(min=0), padded >= 0, set(range(len(batch)))
        longest = max(range(len(batch)), key=lambda i: len(prompts[i]))  # it has no padding, so its cache can be kept
        self.cached = prompts[longest]
        while True:
            positions = (mask.cumsum(1) - 1)[:, -new.shape[1] :]
            output = self.llm(new, mask, positions, self.cache, logits_to_keep=1)
            new, mask = output.logits.argmax(-1), torch.nn.functional.pad(mask, (0, 1), value=True)
            for i in running:
                self.loop.call_soon_threadsafe(self.accept, batch[i], [int(new[i])])
            fits = mask.shape[1] - width < batch[0].max_tokens
            if not (running := {i for i in running if fits and int(new[i]) not in self.model.tokenizer.stops}):
                self.cache.batch_select_indices(torch.tensor([longest]))
                return [[] for _ in batch]
            self.cached.append(int(new[longest]))


async def answered(socket: aiohttp.ClientWebSocketResponse) -> float:
    """Play the client's part in one turn. Returns when its first sound came."""
    first = None
    while True:
        event = await socket.receive_json(timeout=120)
        if event["type"] == "response.output_audio.delta":
            first = first or time.perf_counter()
        elif event["type"] == "response.done" and event["response"]["status"] != "cancelled":
            calls = [item for item in event["response"]["output"] if item["type"] == "function_call"]
            if first and not calls:
                return first
            if not calls:
                raise RuntimeError(f"a turn got no answer: {event}")
            for call in calls:
                result = {"type": "function_call_output", "call_id": call["call_id"], "output": "ok"}
                await socket.send_json({"type": "conversation.item.create", "item": result})
            await socket.send_json({"type": "response.create"})


async def turn(http: aiohttp.ClientSession, settings: dict, waveform: np.ndarray) -> float:
    """Ring up, say one thing at the pace of a microphone, and stay on the line. Returns the wait in seconds."""
    last_sound_s = np.flatnonzero(np.abs(waveform) > 0.01 * np.abs(waveform).max())[-1] / PCM.rate
    sound, size = PCM.encode(waveform), CHUNK_MS * PCM.bytes_per_ms
    async with http.ws_connect("/v1/realtime") as socket:
        await socket.send_json({"type": "session.update", "session": settings})
        answer, start, sent = asyncio.create_task(answered(socket)), time.perf_counter(), 0
        while not answer.done():
            chunk, sent = sound[sent * size :][:size].ljust(size, b"\0"), sent + 1
            await asyncio.sleep(start + sent * CHUNK_MS / 1000 - time.perf_counter())
            await socket.send_json({"type": "input_audio_buffer.append", "audio": base64.b64encode(chunk).decode()})
        return answer.result() - start - last_sound_s


async def waits(pipeline: serve.Pipeline, sounds: dict, traffic: Load) -> dict[str, list]:
    found: dict[str, list[float]] = {kind: [] for kind in sounds}
    heard = {"turn_detection": {"type": "server_vad", "silence_duration_ms": traffic.pause_ms}}
    settings = {"tools": pipeline.engine.model.config["tools"], "max_output_tokens": 48, "audio": {"input": heard}}
    async with serve.serving(pipeline, serve.Gate()) as address, aiohttp.ClientSession(address) as http:
        start = time.perf_counter()

        async def call(caller: int) -> None:
            for i in range(traffic.turns):
                await asyncio.sleep(start + (i + caller / traffic.callers) * traffic.period_s - time.perf_counter())
                kind = [*sounds][(caller + i) % 2]
                found[kind].append(await turn(http, settings, sounds[kind][(caller + i) // 2 % len(sounds[kind])]))

        await asyncio.gather(*map(call, range(traffic.callers)))
    return found


async def beside_a_long_clip(pipeline: serve.Pipeline, sounds: dict) -> dict:
    """A short chat request, over and over: alone, and then for as long as another caller's transcription takes."""
    speech = np.concatenate([waveform for kind in sounds.values() for waveform in kind])
    soundfile.write(file := io.BytesIO(), np.resize(speech, LONG_CLIP_S * PCM.rate), PCM.rate, format="WAV")
    form = aiohttp.FormData({"file": io.BytesIO(file.getvalue())})
    question = {"messages": [{"role": "user", "content": "Hi."}], "max_tokens": 4}
    async with serve.serving(pipeline, serve.Gate()) as address, aiohttp.ClientSession(address) as http:

        async def post(route: str, **body: Any) -> float:
            start = time.perf_counter()
            async with http.post(route, raise_for_status=True, **body) as response:
                await response.read()
            return time.perf_counter() - start

        async def ask() -> float:
            await asyncio.sleep(0.3)
            return await post("/v1/chat/completions", json=question)

        alone, beside = [await ask() for _ in range(20)], list[float]()
        long = asyncio.create_task(post("/v1/audio/transcriptions", data=form))
        while not long.done():
            beside.append(await ask())
    row = {"case": f"a short request beside a {LONG_CLIP_S} s clip", "peer": "floor", "headline": False}
    figures = {"speedup": np.median(alone) / np.median(beside), "turns": len(beside), "clip_s": long.result()}
    return row | figures | {"worst_ms": round(1000 * max(beside))} | summary(beside) | summary(alone, "peer_")


def summary(seconds: list[float], prefix: str = "") -> dict:
    score = 100 * np.clip((4 - np.mean(seconds)) / (4 - 0.25), 0, 1)  # the paper's: 100 at 0.25 s, 0 at 4 s
    figures = {"median_ms": 1000 * np.median(seconds), "p95_ms": 1000 * np.percentile(seconds, 95), "score": score}
    return {prefix + name: round(value) for name, value in figures.items()}


async def measure(name: str) -> list[dict]:
    model, rows = fuse(load(name)), list[dict]()
    sounds = {kind: [tts.speak(text, VOICE, rate=PCM.rate) for text in texts] for kind, texts in REQUESTS.items()}
    sides = [
        serve.Pipeline(Engine(model, serve.CONTEXT_TOKENS), VOICE, lead_s=np.inf),
        serve.Pipeline(Cascade(model, name), VOICE, lead_s=np.inf, drafts=False),
    ]
    await sides[0].warm_up()
    for side in sides:
        await waits(side, sounds, Load(2, 1, 0))  # warm up
    for traffic in LOADS:
        ours, peers = [await waits(side, sounds, traffic) for side in sides]
        for kind in REQUESTS:
            row: dict = {"case": f"{traffic.callers} at once, {kind}, {traffic.pause_ms} ms pause", "peer": "cascade"}
            row |= {"speedup": np.median(peers[kind]) / np.median(ours[kind]), "headline": traffic.pause_ms == PAUSE_MS}
            rows.append(row | {"turns": len(ours[kind])} | summary(ours[kind]) | summary(peers[kind], "peer_"))
    floor = {"peer": "floor", "speedup": PAUSE_MS / rows[0]["median_ms"], "headline": False, "peer_median_ms": PAUSE_MS}
    return [*rows, {"case": rows[0]["case"]} | floor, await beside_a_long_clip(sides[0], sounds)]


def run() -> list[dict]:
    if not Path(MODEL).is_dir():
        raise InputError(f"this benchmark talks to {MODEL}: run `make quickstart` first")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return asyncio.run(measure(MODEL))
