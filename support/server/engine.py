"""Many conversations, one forward pass: continuous batching, off the event loop.

Each step takes every job that is running, whether it is reading its prompt or is deep in its reply, and moves
them all forward together. A job may join or leave between any two steps. It brings its own `Context`, so a
conversation that comes back with one more turn pays for that turn alone, and shares nothing with any other.
"""

import asyncio
import json
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch

from generate import Context, advance, common_length, sample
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


def launch(work: Coroutine) -> asyncio.Task:
    """A cancelled task keeps its frames, and so a KV cache, until its result is read. This reads it at once."""

    def read_result(task: asyncio.Task) -> None:
        with suppress(asyncio.CancelledError):
            if task.cancelled():
                task.result()

    task = asyncio.create_task(work)
    task.add_done_callback(read_result)
    return task


@dataclass(eq=False)
class Job:
    prompt: list[Token]
    context: Context = field(default_factory=Context)
    max_tokens: int = MAX_REPLY_TOKENS  # 0 for a prefill
    temperature: float = 0.0
    tokens: list[int] = field(default_factory=list)  # the reply so far
    cached: int = 0  # how much of the prompt the context held already
    finish: str | None = None  # in the end "stop" or "length"
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def next_sequence(self) -> list[Token]:
        """The tokens up to the end of the next step, which never splits a clip or a picture."""
        sequence = self.prompt + self.tokens
        end = common_length(self.context.tokens, sequence) + PREFILL_TOKENS
        if end < len(sequence) and isinstance(slot := sequence[end], Slot):
            end += slot.size - slot.place
        return sequence[:end]


@dataclass(eq=False)
class Engine:
    model: SpeechModel
    context_tokens: int
    name: str = "model"
    temperature: float = 0.0  # this and `thinking` are defaults, which a request may override
    thinking: bool = False

    def __post_init__(self) -> None:
        self.chat, self.effort = Chat(self.model), "medium" if self.thinking else "none"
        self.limit = min(self.context_tokens, self.model.decoder.config.max_position_embeddings)
        self.jobs: list[Job] = []
        self.thread = ThreadPoolExecutor(1, "model")
        self.worker: asyncio.Task | None = None

    def prompt(self, conversation: Conversation, thinking: bool = False) -> list[Token]:
        """This decodes clips and tokenises text, so call it in a thread."""
        text = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False, default=id)
        if len(text) < LONGEST_TOKEN * self.limit:
            prompt = self.chat.prompt(conversation, thinking)
            if len(prompt) < self.limit:
                return prompt
        raise TooLong(f"the prompt does not fit in the context of {self.limit} tokens")

    async def transcription_job(self, clip: Clip) -> Job:
        prompt = await asyncio.to_thread(self.prompt, transcription(clip, None))
        max_tokens = 32 + 16 * len(clip.waveform) // RATE  # far more than anyone says
        return Job(prompt, max_tokens=max_tokens)

    async def complete(self, job: Job) -> str:
        with self.running(job, has_tools=False) as replies:
            return [reply.content async for reply, finished in replies if finished][0]

    async def prefill(self, prompt: list[Token], context: Context) -> None:
        """Put the prompt in the KV cache. No logits are computed, and no token is sampled."""
        await self.complete(Job(prompt, context, max_tokens=0))

    @contextmanager
    def running(self, job: Job, has_tools: bool) -> Iterator[AsyncIterator[tuple[Reply, bool]]]:
        """Run the job while the block lasts. Yields the reply as it grows, and whether it is finished."""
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
            yield self.chat.read(job.tokens, has_tools, finished, job.prompt), finished

    async def work(self) -> None:
        loop = asyncio.get_running_loop()
        while batch := [job for job in self.jobs if not (job.finish or job.error)]:
            try:
                tokens = await loop.run_in_executor(self.thread, self.step, batch)
            except Exception as error:  # out of memory, say: these jobs fail, and the server goes on
                for job in batch:
                    job.error = error
                    job.changed.set()
                continue
            for job, token in zip(batch, tokens):
                if token is not None:
                    self.accept(job, token)
                elif job.max_tokens == 0 and job.context.tokens == job.prompt:
                    job.finish = "length"
                    job.changed.set()

    @torch.inference_mode()
    def step(self, batch: list[Job]) -> list[int | None]:
        """Each job's next token, or None for one that is only reading its prompt."""
        sequences = [job.next_sequence() for job in batch]
        hidden = advance(self.model, [job.context for job in batch], sequences)  # (B, D)
        unread = [len(job.prompt) + len(job.tokens) - len(s) for job, s in zip(batch, sequences)]
        decoding = [i for i, job in enumerate(batch) if job.max_tokens and not unread[i]]
        tokens: list[int | None] = [None] * len(batch)
        if decoding:
            for i, logits in zip(decoding, self.model.decoder.logits(hidden[decoding])):
                [tokens[i]] = sample(logits[None], batch[i].temperature)
        return tokens

    def accept(self, job: Job, token: int) -> None:
        job.tokens.append(token)
        if token in self.model.tokenizer.stops:
            job.finish = "stop"
        elif len(job.tokens) >= min(job.max_tokens, self.limit - len(job.prompt)):
            job.finish = "length"
        job.changed.set()
