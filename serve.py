"""Serve a model: one turn of a conversation, from sound in to sound out (Apriel Voice, 3.1).

A voice activity detector (VAD) scores every 32 ms of sound, and three states make turns of it:

    quiet --started--> speaking --paused--> pausing --stopped--> quiet
                           ^------resumed------'

    started    barge-in: cancel the reply. Prefill the KV cache with the conversation so far.
    paused     after 96 ms of silence: draft a reply, and synthesise its first clause
    resumed    the caller goes on: discard the draft, which the client never saw
    stopped    after 500 ms of silence: add the turn to the conversation, and send the draft

Drafting is ours. It hides the model's work in the silence that confirms the end of a turn.

The events are those of OpenAI's Realtime protocol, so existing clients work. Sessions run on one
event loop and need no locks. The model and the text-to-speech (TTS) run in threads.
"""

import asyncio
import os
import re
import signal
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from aiohttp import web

from generate import Context, fuse
from model import load
from support.formats.config import InputError, cli, located
from support.formats.released import model_type
from support.formats.silero import FRAME_MS, load_silero
from support.server import completions
from support.server.engine import Engine, Job, launch
from support.server.guard import Gate, check_key, connect, listen
from support.server.history import History, Item, as_chat, fit_prompt, spoken_item
from support.server.page import find_app, page_for
from support.server.protocol import (
    MAX_AUDIO_SECONDS,
    BaseSession,
    Detection,
    Refusal,
    Send,
    SessionFactory,
    Settings,
    describe_error,
    new_id,
    offered,
)
from support.server.response import BUSY, Request, Response, parse_request
from support.server.vad import AudioBuffer
from support.synthesis import spoken, tts

QUICKSTART = "runs/quickstart/model"
VOICE = "piper:en_US-ljspeech-medium"
CONTEXT_TOKENS = 32_768

# Turn detection. Time is counted in audio, so the size and timing of packets change nothing.

ONSET_MS = 64  # a click is shorter than this, and "yes" is longer
PAUSE_MS = 96
HYSTERESIS = 0.7  # a silence begins only when the score falls to this share of the threshold
IDLE_MS = 30_000  # the audio kept while nobody speaks, in case the client commits it


@dataclass
class TurnDetector:
    audio: AudioBuffer  # the caller's sound that is not yet in the conversation
    state: str = "quiet"
    run_ms: int = 0  # when quiet, how long there has been speech; otherwise, how long silence

    def step(self, score: float, detection: Detection) -> str | None:
        """One frame's probability of speech -> the transition that it causes, if any."""
        speech = score >= detection.threshold
        if self.state == "quiet":
            self.run_ms = self.run_ms + FRAME_MS if speech else 0
            if self.run_ms >= ONSET_MS:
                self.enter("speaking")
                return "started"
        elif speech:
            was_pausing = self.state == "pausing"
            self.enter("speaking")
            return "resumed" if was_pausing else None
        elif self.run_ms or score < HYSTERESIS * detection.threshold:
            self.run_ms += FRAME_MS
            if self.run_ms >= detection.silence_duration_ms:
                self.enter("quiet")
                return "stopped"
            if self.state == "speaking" and self.run_ms >= PAUSE_MS:
                self.state = "pausing"  # the count of silence goes on
                return "paused"
        return None

    def enter(self, state: str) -> None:
        self.state, self.run_ms = state, 0

    def transitions(self, detection: Detection) -> Iterator[str | None]:
        """Step through the buffer's new frames, and trim it so that it starts with the turn."""
        for score in self.audio.scores():
            transition = self.step(score, detection)
            now_ms = self.audio.now_ms
            full = now_ms + FRAME_MS - self.audio.start_ms > MAX_AUDIO_SECONDS * 1000
            if transition == "started":  # the padding keeps a soft first sound that the VAD missed
                self.audio.drop(now_ms - ONSET_MS - detection.prefix_padding_ms)
            elif self.state != "quiet" and full:
                self.enter("quiet")
                transition = "stopped"
            elif self.state == "quiet" and transition is None:
                self.audio.drop(now_ms - IDLE_MS)
            yield transition


# Clauses. The caller's wait ends with the first sound, so the first clause may end at a comma.
# Later ones are synthesised while it plays. They are whole sentences, which sound better.

LONGEST_CLAUSE = 200  # characters
BREAKS = re.compile(
    r"""[.!?…]["'”’)*]*(?=\s)"""  # only once a space follows: "98." may yet become "98.6"
    r"|(?P<comma>(?<!\d)[,;:])(?=\s)"
    r"|[。！？]|(?<=\S)(?=[ \t]*\n)"
)
ABBREVIATION = spoken.one_of(spoken.ABBREVIATIONS)
NOT_AN_END = re.compile(rf"(?:\b{ABBREVIATION}|\b[A-Z]\.|(?:^|\n)\s*\d+\.)\Z")  # Dr., J., 1.


def clause_end(text: str, start: int, finished: bool) -> int:
    """Where the clause that begins at `start` ends, or `start` while it is too soon to tell."""
    limit = start + LONGEST_CLAUSE
    for match in BREAKS.finditer(text, start, limit):
        later_comma = match["comma"] and start > 0
        if match.end() > start and not later_comma and not NOT_AN_END.search(text[: match.end()]):
            return match.end()
    if len(text) > limit:
        space = text.rfind(" ", start + 1, limit)
        return space if space > 0 else limit
    return len(text) if finished else start


# The reply.


class Draft:
    """A reply that is decoded and synthesised in the background. It sends the client nothing."""

    def __init__(self, session: "Session", items: list[Item], settings: Settings) -> None:
        self.pipeline, self.settings = session.pipeline, settings
        self.question = as_chat(items, settings)
        self.job = Job([], session.context, settings.max_tokens, self.pipeline.engine.temperature)
        self.forgotten: list[Item] = []  # the oldest items, if the prompt has no room for them
        self.clauses: asyncio.Queue[tuple[str, bytes] | None] = asyncio.Queue()  # text and sound
        self.task = launch(self.write(list(items)))
        self.task.add_done_callback(lambda _: self.clauses.put_nowait(None))  # marks the end

    def answers(self, items: list[Item], settings: Settings) -> bool:
        """False if the client has changed the conversation or the settings since the pause."""
        return settings == self.settings and as_chat(items, settings) == self.question

    async def write(self, items: list[Item]) -> list[dict]:
        """Fill `clauses` as the model decodes, and return the reply's tool calls."""
        engine, settings = self.pipeline.engine, self.settings
        tools, must_call = offered(settings.tools, settings.tool_choice)
        # The turn is in the prompt as audio, which the model encodes. It needs no transcript.
        self.job.prompt = await fit_prompt(engine, items, settings, self.forgotten)
        self.job.tools = tools
        # A reply that must call a tool is given its first tokens.
        self.job.tokens = engine.chat.call_prefix(self.job.prompt, tools) if must_call else []
        aloud, start = settings.modality == "audio", 0
        # The engine decodes all sessions' jobs in one batch, and yields the reply as it grows.
        # Calls are parsed out even with no tools on offer, so that a stray one is never spoken.
        with engine.running(self.job, has_tools=aloud or bool(tools)) as replies:
            async for reply, finished in replies:
                text = reply.content
                while (end := clause_end(text, start, finished) if aloud else len(text)) > start:
                    # Wait for `task_done` in `deliver`: an unsent draft makes only one clause.
                    await self.clauses.join()
                    clause = text[start:end]
                    sound = await self.pipeline.speak(clause, settings) if aloud else b""
                    self.clauses.put_nowait((clause, sound))
                    start = end
        return reply.calls if tools else []


# The turn.

LONGEST_DRAFT_MS = 30_000  # each pause encodes the whole turn again, which is quadratic
CHUNK_MS = 100  # of sound in one event
HOLD_S = 2.0  # how long a response waits for the rest of its tools' results


class Session(BaseSession):
    """One caller's conversation.

    `BaseSession` reads the socket's events, and passes sound to `hear`, settings to `update` and
    the rest to `handle`. Its `emit` sends the caller an event.

        the caller       what is set       `tasks` run
        speaks                             the prefill
        pauses           turn, draft       the draft
        has stopped      draft, response   the draft, and `deliver`
    """

    def __init__(self, pipeline: "Pipeline", send: Send) -> None:
        self.pipeline, engine = pipeline, pipeline.engine
        voice = pipeline.voice.partition("@")[0]  # a remote voice's address stays private
        super().__init__(send, engine.name, voice, Settings(effort=engine.effort))
        self.detector = TurnDetector(AudioBuffer(self.settings.input_format))
        self.history = History(self.emit, engine)  # the messages, tool calls and results
        self.context = Context()  # the KV cache, which is kept from turn to turn
        self.turn_id = new_id("item")
        self.turn: Item | None = None  # the caller's clip, fixed when they pause
        self.draft: Draft | None = None
        self.response: Response | None = None  # the events of the reply that is being sent
        self.tasks: list[asyncio.Task] = []  # the prefill, the draft, or a draft and its sending
        self.unanswered = False  # a turn ended during a response that it may not interrupt
        self.held: asyncio.TimerHandle | None = None  # a response that waits for tool results

    async def hear(self, sound: bytes) -> None:
        detection = self.settings.detection  # None means push-to-talk
        self.detector.audio.append(sound, scored=detection is not None)
        if detection:
            for transition in self.detector.transitions(detection):
                self.on_transition(transition, detection)
                await asyncio.sleep(0)  # one event may hold minutes of sound: let others run

    def on_transition(self, transition: str | None, detection: Detection) -> None:
        audio = self.detector.audio
        if transition == "started":
            self.emit_turn("speech_started", audio_start_ms=audio.start_ms)
            self.barge_in(detection)
            if self.pipeline.drafts and not self.response:  # a response needs the KV cache
                self.discard_draft()
                self.tasks = [launch(self.prefill())]
        elif transition == "paused":
            self.turn = spoken_item(self.turn_id, audio.clip(audio.now_ms))
            short = audio.now_ms - audio.start_ms <= LONGEST_DRAFT_MS
            if self.pipeline.drafts and not self.response and short:
                self.start_draft([*self.history.items, self.turn], self.settings)
        elif transition == "resumed":
            self.turn = None
            self.discard_draft()
        elif transition == "stopped":
            self.emit_turn("speech_stopped", audio_end_ms=audio.now_ms)
            self.barge_in(detection)  # the client may have asked for a response during the turn
            self.commit(audio.now_ms)
            self.unanswered = detection.create_response
            if self.unanswered and not self.response:
                self.respond(Request(self.settings))

    def barge_in(self, detection: Detection) -> None:
        """Stop the reply. The client then truncates its item to what the caller really heard."""
        if detection.interrupt_response:
            self.unanswered = False
            self.release_hold()
            self.end_response("cancelled", reason="turn_detected")

    async def prefill(self) -> None:
        """Bring the KV cache up to the start of the caller's turn, while they speak."""
        empty_turn = Item({"type": "message", "role": "user", "content": []})
        engine = self.pipeline.engine
        prompt = await fit_prompt(engine, [*self.history.items, empty_turn], self.settings, [])
        await engine.prefill(prompt, self.context)

    def start_draft(self, items: list[Item], settings: Settings) -> Draft:
        self.discard_draft()
        self.draft = Draft(self, items, settings)
        self.tasks = [self.draft.task]
        return self.draft

    def discard_draft(self) -> None:
        """The KV cache needs no undoing: the next job keeps only the prefix that it shares."""
        if not self.response:  # a draft that is being sent ends only in `end_response`
            for task in self.tasks:
                task.cancel()
            self.draft, self.tasks = None, []

    def commit(self, end_ms: int) -> None:
        """Move the turn from the audio buffer to the conversation."""
        item = self.turn or spoken_item(self.turn_id, self.detector.audio.clip(end_ms))
        self.detector.audio.drop(end_ms)
        self.history.add(item)
        self.emit_turn("committed", previous_item_id=self.history.before(item))
        self.history.confirm(item, self.settings)
        self.turn, self.turn_id = None, new_id("item")

    def respond(self, request: Request) -> None:
        """Send the draft if it still answers the question, and otherwise a new one."""
        items = self.history.items if request.items is None else request.items
        draft = self.draft
        if not (draft and draft.answers(items, request.settings)):
            draft = self.start_draft(items, request.settings)
        self.release_hold()
        self.unanswered = False
        self.response = Response(request, self.history, draft.job, draft.forgotten)
        self.tasks.append(launch(self.deliver(draft, self.response)))

    async def deliver(self, draft: Draft, response: Response) -> None:
        """Send the clauses at the pace of speech, so that a barge-in leaves little to take back."""
        bytes_per_ms = draft.settings.output_format.bytes_per_ms
        playing_until = 0.0
        try:
            while clause := await draft.clauses.get():
                draft.clauses.task_done()  # lets the draft synthesise the next clause
                text, sound = clause
                response.send_text(text, duration_ms=len(sound) / bytes_per_ms)
                for start in range(0, len(sound), CHUNK_MS * bytes_per_ms):
                    chunk = sound[start : start + CHUNK_MS * bytes_per_ms]
                    response.send_audio(chunk)
                    now = time.monotonic()
                    playing_until = max(playing_until, now) + len(chunk) / bytes_per_ms / 1000
                    await asyncio.sleep(playing_until - now - self.pipeline.lead_s)
            calls = await draft.task
        except Exception as error:
            return self.end_response("failed", error=describe_error(error))
        response.send_calls(calls)  # the client runs them, adds the results, and asks again
        if draft.job.finish == "stop":
            return self.end_response("completed")
        self.end_response("incomplete", reason="max_output_tokens")

    def end_response(self, status: str, **details: object) -> None:
        """This never waits, so the next response can start at once."""
        if response := self.response:
            self.response = None
            self.discard_draft()  # stops the decoding, the synthesis and the sending
            response.end(status, **details)
            if self.unanswered:
                self.respond(Request(self.settings))

    def emit_turn(self, kind: str, **fields: object) -> None:
        self.emit(f"input_audio_buffer.{kind}", item_id=self.turn_id, **fields)

    # A client may also drive the turn by hand. A first reading can skip to `Pipeline`.

    def handle(self, event: dict) -> None:
        match event.get("type"):
            case "input_audio_buffer.commit":  # push-to-talk
                end_ms = self.detector.audio.commit_end_ms()
                if self.detector.state != "quiet":
                    self.emit_turn("speech_stopped", audio_end_ms=end_ms)
                self.commit(end_ms)
                self.detector.enter("quiet")
            case "input_audio_buffer.clear":
                self.clear()
                self.emit("input_audio_buffer.cleared")
            case "response.create":
                if self.response:
                    raise Refusal(BUSY, "a response is in progress; cancel it or wait")
                request = parse_request(event, self.settings, self.history)
                if self.held and not request.ordinary:
                    raise Refusal(BUSY, "a response is waiting for its tools' results")
                self.release_hold()
                # Some clients ask after each of several tool results, and mean one answer.
                if request.ordinary and self.history.awaits_results():
                    self.held = asyncio.get_running_loop().call_later(HOLD_S, self.respond, request)
                else:
                    self.respond(request)
            case "response.cancel" if self.held:
                self.release_hold()
            case "response.cancel":
                if not self.response or event.get("response_id") not in (None, self.response.id):
                    message = "Cancellation failed: no such response is active"
                    raise Refusal("response_cancel_not_active", message)
                self.end_response("cancelled", reason="client_cancelled")
            case _:
                self.history.edit(event, self.settings, self.stop_writing)

    def stop_writing(self, item: Item) -> None:
        """A reply that the client truncates or deletes must not go on growing."""
        if self.response and self.response.message is item:
            self.end_response("cancelled", reason="client_cancelled")

    def update(self, fields: dict) -> None:
        self.settings = self.settings.updated(fields)
        audio = self.detector.audio
        if self.settings.input_format != audio.format:
            self.clear()
            self.detector.audio = AudioBuffer(self.settings.input_format, audio.end_ms)
        if self.settings.detection is None:
            self.turn = None

    def clear(self) -> None:
        self.detector.audio.drop(self.detector.audio.end_ms)
        self.detector.enter("quiet")
        self.discard_draft()
        self.turn, self.turn_id = None, new_id("item")

    def release_hold(self) -> None:
        if self.held:
            self.held.cancel()
        self.held = None

    def close(self) -> None:
        """Stop all work, and free the large things without waiting for the garbage collector."""
        self.barge_in(Detection())
        self.clear()
        self.history.close()
        self.context = Context()


# The routes.


@dataclass
class Pipeline:
    """The session factory: the model and the voice, which all sessions share."""

    engine: Engine
    voice: str = VOICE
    lead_s: float = 0.5  # how far sound is sent ahead of its playing
    drafts: bool = True  # whether to prefill and draft before the turn ends
    pool: ThreadPoolExecutor = field(default_factory=partial(ThreadPoolExecutor, os.cpu_count()))

    def new_session(self, send: Send) -> Session:
        return Session(self, send)

    async def speak(self, text: str, settings: Settings) -> bytes:
        def synthesise() -> bytes:
            words = tts.spell_for(self.voice, text.strip())
            words = re.sub(r"[*_`#]", " ", words)  # Markdown is not spoken
            format = settings.output_format
            return format.encode(tts.speak(words, self.voice, settings.speed, rate=format.rate))

        return await asyncio.get_running_loop().run_in_executor(self.pool, synthesise)

    def describe(self) -> dict:
        config = self.engine.model.config
        tools = config.get("tools", [])
        hints, _ = find_app(tools)
        return {"id": self.engine.name, "tools": tools, "examples": config.get("examples", hints)}

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/chat/completions", partial(completions.chat, self.engine)),
            web.post("/v1/audio/transcriptions", partial(completions.transcriptions, self.engine)),
        ]

    async def warm_up(self) -> None:
        """Run the VAD, the voice and the model once, so that the first caller waits for none."""
        load_silero()
        with located("--voice (espeak:en-us needs no download)"):
            await self.speak("Hello.", Settings())
        await self.engine.warm_up()


def serving(
    factory: SessionFactory, gate: Gate, host: str = "127.0.0.1", port: int = 0
) -> AbstractAsyncContextManager[str]:
    """`async with serving(...) as address` serves while the block lasts."""

    async def page(request: web.Request) -> web.StreamResponse:
        return page_for(factory.describe()["tools"])

    async def models(request: web.Request) -> web.StreamResponse:
        model = {"object": "model", "created": int(time.time()), "owned_by": "nanovoice"}
        return web.json_response({"object": "list", "data": [model | factory.describe()]})

    realtime = partial(connect, factory)  # gives each WebSocket a new session
    routes = [web.get("/", page), web.get("/v1/models", models), web.get("/v1/realtime", realtime)]
    return listen([*routes, *factory.routes()], gate, host, port)


def main(
    model: str = QUICKSTART,
    /,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    names: tuple[str, ...] = (),
    voice: str | None = None,
    thinking: bool = False,
    temperature: float | None = None,
    context: int = CONTEXT_TOKENS,
    connections: int = 64,
    cache_gib: float | None = None,
    int8: bool = False,
) -> None:
    """Serve a model: a page to talk to, and OpenAI's Realtime, chat and transcription endpoints.

    Args:
        model: A saved model's folder, or a Hugging Face name.
        host: The address to listen on. Any but a loopback one needs an API key.
        port: 0 takes any free one.
        api_key: What clients must send. NANOVOICE_API_KEY keeps it out of the process list.
        names: The host names by which clients reach this server, other than localhost.
        voice: piper:NAME, espeak:ACCENT+VARIANT or openai:MODEL/VOICE@URL; by default
            piper:en_US-ljspeech-medium. For a Voila model, a name in MODEL/voices.
        thinking: Let a model that can think do so first, unless a client says otherwise.
        temperature: 0, the default, takes the likeliest token. For Voila, that of the codes.
        context: The most tokens that a conversation keeps, if the model takes as many.
        connections: The most sockets and requests at once.
        cache_gib: The memory budget for all KV caches, in GiB. By default a quarter of the
            machine's memory, or half of what the model leaves free on a GPU.
        int8: Round the decoder's weights to 8 bits, which a CPU decodes faster for a few callers.
    """
    key = api_key or os.environ.get("NANOVOICE_API_KEY")
    check_key(key, host)
    if not (0 <= port < 2**16 and 0 <= (temperature or 0) <= 2):
        raise InputError("--port is 0 to 65535, and --temperature 0 to 2")
    if context < 64 or connections < 1:
        raise InputError("--context is 64 or more, and --connections 1 or more")
    if cache_gib is not None and not 0 < cache_gib < 2**20:
        raise InputError("--cache-gib is a number of GiB above 0")
    if model == QUICKSTART and not Path(model).is_dir():
        raise InputError(f"there is no {model} yet: run `make quickstart`, or name another model")
    factory: SessionFactory
    if model_type(model) == "voila":
        from voila.serve import DuplexFactory

        if int8 or thinking or cache_gib or context != CONTEXT_TOKENS:
            raise InputError("a Voila model takes no --int8, --thinking, --context or --cache-gib")
        factory = DuplexFactory(model, voice, temperature)
    else:
        fused = fuse(load(model), int8)
        engine = Engine(fused, context, Path(model).name, temperature or 0.0, thinking, cache_gib)
        factory = Pipeline(engine, voice or VOICE)
    gate = Gate(key, [name.lower() for name in (host, *names) if name], connections)

    async def run() -> None:
        # There is nothing to save, and a normal exit would wait for the threads' work to end.
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, os._exit, 130)
        await factory.warm_up()
        async with serving(factory, gate, host, port) as address:
            url = f"{address}/#key=YOUR_KEY" if key else address
            print(f"Open {url} and talk. Ctrl-C stops the server.", flush=True)
            await asyncio.Event().wait()

    asyncio.run(run())


if __name__ == "__main__":
    cli(main)
