"""Many conversations, one forward pass: continuous batching, off the event loop.

Each step takes every job that is running, whether it is reading its prompt or is deep in its reply, and moves
them all forward together. A job may join or leave between any two steps. It brings its own `Context`, so a
conversation that comes back with one more turn pays for that turn alone, and shares nothing with any other.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field

from generate import Context, common_length, next_logits, sample
from model import SpeechModel
from support.formats.audio import RATE, Clip
from support.formats.chat import Chat, Slot, Token
from support.formats.config import InputError
from support.formats.conversation import Conversation, transcription
from support.formats.tool_calls import Reply

MAX_REPLY_TOKENS = 4096
PREFILL_TOKENS = 512  # a long prompt is read in pieces, so that the other replies keep moving
LONGEST_TOKEN = 16  # characters, on average: longer text is refused without being tokenised


class TooLong(InputError):
    code = "context_length_exceeded"


@dataclass(eq=False)
class Job:
    prompt: list[Token]
    context: Context = field(default_factory=Context)
    max_tokens: int = MAX_REPLY_TOKENS
    temperature: float = 0.0
    tokens: list[int] = field(default_factory=list)  # the reply so far
    cached: int = 0  # how much of the prompt the context held already
    finish: str | None = None  # in the end "stop" or "length"
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def next_sequence(self) -> list[Token]:
        """As far as the next step goes, which is never to the middle of a clip or a picture."""
        sequence = self.prompt + self.tokens
        end = common_length(self.context.tokens, sequence) + PREFILL_TOKENS
        if end < len(sequence) and isinstance(slot := sequence[end], Slot):
            end += slot.size - slot.place
        return sequence[:end]


class Engine:
    def __init__(self, model: SpeechModel, context_tokens: int) -> None:
        self.model, self.chat = model, Chat(model)
        self.limit = min(context_tokens, model.decoder.config.max_position_embeddings)
        self.jobs: list[Job] = []
        self.thread = ThreadPoolExecutor(1, "model")
        self.worker: asyncio.Task | None = None

    def prompt(self, conversation: Conversation, thinking: bool = False) -> list[Token]:
        """This decodes clips and tokenises text, so call it in a thread."""
        characters = len(json.dumps([conversation.messages, conversation.tools], ensure_ascii=False, default=id))
        if characters < LONGEST_TOKEN * self.limit:
            prompt = self.chat.prompt(conversation, thinking)
            if len(prompt) < self.limit:
                return prompt
        raise TooLong(f"the prompt does not fit in the context of {self.limit} tokens")

    def opening(self, tools: list[dict], must_call: bool) -> list[int]:
        """A model that has to call a tool is handed the first tokens of a call, and the name if there is no choice."""
        syntax = self.chat.syntax
        name = syntax.naming % self.chat.escape(tools[0]["function"]["name"]) if len(tools) == 1 else ""
        return self.chat.encode(syntax.call + name, []).targets if must_call else []

    async def transcriber(self, clip: Clip) -> Job:
        prompt = await asyncio.to_thread(self.prompt, transcription(clip, None))
        return Job(prompt, max_tokens=32 + 16 * len(clip.waveform) // RATE)  # far more than anyone says

    @contextmanager
    def running(self, job: Job, has_tools: bool) -> Iterator[AsyncIterator[tuple[Reply, bool]]]:
        """The job runs while the block lasts. What it gives is the reply as it grows, and whether it is finished."""
        job.cached = common_length(job.context.tokens, job.prompt)
        self.jobs.append(job)
        if self.worker is None or self.worker.done():
            self.worker = asyncio.create_task(self.work())
        try:
            yield self.replies(job, has_tools)
        finally:
            self.jobs.remove(job)

    async def replies(self, job: Job, has_tools: bool) -> AsyncIterator[tuple[Reply, bool]]:
        finished = False
        while not finished:
            await job.changed.wait()
            job.changed.clear()
            if job.error:
                raise job.error
            finished = job.finish is not None
            yield self.chat.read(job.tokens, has_tools, finished), finished

    async def work(self) -> None:
        while batch := [job for job in self.jobs if not (job.finish or job.error)]:
            try:
                tokens = await asyncio.get_running_loop().run_in_executor(self.thread, self.step, batch)
            except Exception as error:  # out of memory, say: these jobs fail, and the server goes on
                for job in batch:
                    job.error = error
                    job.changed.set()
                continue
            for job, token in zip(batch, tokens):
                if token is not None:
                    self.accept(job, token)

    def step(self, batch: list[Job]) -> list[int | None]:
        """Each job's next token, or None for one that is still reading its prompt."""
        sequences = [job.next_sequence() for job in batch]
        logits = next_logits(self.model, [job.context for job in batch], sequences)
        return [
            sample(row[None], job.temperature)[0] if len(sequence) == len(job.prompt) + len(job.tokens) else None
            for job, sequence, row in zip(batch, sequences, logits)
        ]

    def accept(self, job: Job, token: int) -> None:
        job.tokens.append(token)
        if token in self.model.tokenizer.stops:
            job.finish = "stop"
        elif len(job.tokens) >= min(job.max_tokens, self.limit - len(job.prompt)):
            job.finish = "length"
        job.changed.set()
