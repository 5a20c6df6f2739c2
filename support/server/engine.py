"""Many conversations, one forward pass: continuous batching, off the event loop.

Each step takes every job that is running, whether it is reading a short prompt or is deep in its reply, and moves
them all forward together. A job may join or leave between any two steps. A long prompt or clip would hold the step
up, so it is read in small pieces between the steps, and joins them when it is read.

A job brings its own `Context`, so a conversation that comes back with one more turn pays for that turn alone. The
only prefixes that callers share are read before the first of them arrives. So neither a reply's speed nor its count
of cached tokens depends on what another caller has sent.
"""

import asyncio
import json
import math
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from generate import GUESSED_TOKENS, SPARE_COLUMNS, Batch, Context, Generation, common_length
from model import SpeechModel
from support.formats.audio import RATE, Clip
from support.formats.chat import Chat, Slot, Token
from support.formats.config import InputError
from support.formats.conversation import Conversation, parse_tool, transcription
from support.formats.guesses import Guesser
from support.formats.silero import has_speech
from support.formats.tool_calls import Reply
from support.layers.attention import whole_pages
from support.server import pieces
from support.server.budget import Budget

MAX_REPLY_TOKENS = 4096
SHORT_TOKENS = {"cpu": 48, "cuda": 512}  # a prompt with more to read than this is read in pieces
STEP_SHARE = 3  # while both wait, the steps get this many seconds for each second of pieces
PATIENCE = {"cpu": 16, "cuda": 4}  # a lockstep pays sooner on a GPU, where it replays a graph
LOCKSTEP_TOKENS = {"cpu": 4096, "cuda": math.inf}  # to copy more into one would hold up a newcomer
SHARED_SHARE = 0.25  # of the budget: a larger shared prefix would crowd out the callers
LONGEST_TOKEN = 16  # characters, on average: longer text is refused without being tokenised


class TooLong(InputError):
    code = "context_length_exceeded"


class Overloaded(InputError):
    code, status = "server_overloaded", 503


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
class Job(Generation):
    max_tokens: int = MAX_REPLY_TOKENS  # 0 for a prefill
    tools: list[dict] = field(default_factory=list)  # on offer, so their calls can be guessed
    begun: bool = False
    cached: int = 0  # how much of the prompt did not have to be read
    pieces: Iterator[bool] | None = None  # the reading of a long prompt, until it is done
    error: Exception | None = None
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def size(self) -> int:
        """The most tokens that its cache holds after the next step."""
        return len(self.prompt) + max(len(self.tokens), min(len(self.tokens) + GUESSED_TOKENS, self.max_tokens))


@dataclass(eq=False)
class Engine:
    model: SpeechModel
    context_tokens: int
    name: str = "model"
    temperature: float = 0.0  # this and `thinking` are defaults, which a request may override
    thinking: bool = False
    cache_gib: float | None = None

    def __post_init__(self) -> None:
        self.chat, self.effort = Chat(self.model), "medium" if self.thinking else "none"
        self.budget = Budget(self.model, self.cache_gib)
        self.limit = min(self.context_tokens, self.model.decoder.config.max_position_embeddings, self.budget.tokens)
        self.batch = Batch(self.model, PATIENCE[self.model.device.type])
        self.shared: list[Context] = []  # never changed once they are here
        self.jobs: list[Job] = []  # the oldest first
        self.thread = ThreadPoolExecutor(1, "model")
        self.worker: asyncio.Task | None = None

    async def warm_up(self) -> None:
        """Read the prefixes that all callers may share: the template's own, without and with the model's tools."""
        own_tools: list[dict] = self.model.config.get("tools", [])
        for tools in [own_tools, []] if own_tools else [own_tools]:
            empty_turn = Conversation([{"role": "user", "content": []}], [parse_tool(tool) for tool in tools])
            prompt = self.chat.prompt(empty_turn, self.thinking)
            if len(prompt) < self.limit and whole_pages(len(prompt)) <= SHARED_SHARE * self.budget.tokens:
                await self.prefill(prompt, context := Context())
                self.shared.append(context)
                self.budget.pin(context)
        self.limit = min(self.limit, self.budget.tokens)
        await self.complete(Job([0, 0], max_tokens=2))

    def prompt(self, conversation: Conversation, thinking: bool = False) -> list[Token]:
        """This decodes clips and tokenises text, so call it in a thread."""
        text = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False, default=id)
        if len(text) < LONGEST_TOKEN * self.limit:
            prompt = self.chat.prompt(conversation, thinking)
            if len(prompt) < self.limit:
                return prompt
        raise TooLong(f"the prompt does not fit in the context of {self.limit} tokens")

    async def transcription_job(self, clip: Clip) -> Job:
        if not await asyncio.to_thread(lambda: has_speech(clip.waveform)):  # the model would make words up
            return Job([], finish="stop")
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
        job.max_tokens = min(job.max_tokens, self.limit - len(job.prompt))
        job.guesser = Guesser(self.chat, job.prompt, job.tools)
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
            if not job.finish:
                await job.changed.wait()
            job.changed.clear()
            if job.error:
                raise job.error
            finished = job.finish is not None
            yield self.chat.read(job.tokens, has_tools, finished, job.prompt), finished

    async def work(self) -> None:
        owed_s = 0.0  # the time that the steps may take before the next piece
        while (jobs := self.admit()) or self.batch.lockstep:
            new = [job for job in jobs if not job.begun]
            reading = [job for job in jobs if job.pieces]
            ready = [job for job in jobs if not job.pieces]
            start = time.monotonic()
            if self.batch.lockstep and (not ready or self.batch.lockstep.size > self.budget.free()):
                await self.attempt([], self.batch.release)  # it frees the padding
            elif new:
                await self.attempt(new[:1], self.begin, new[0])
            elif ready and (owed_s > 0 or not reading):
                await self.take_step(ready)
                owed_s = owed_s - (time.monotonic() - start) if reading else 0.0
            else:
                await self.read_piece(min(reading, key=lambda job: len(job.prompt) - len(job.context.tokens)))
                owed_s = (owed_s if ready else 0.0) + STEP_SHARE * (time.monotonic() - start)

    def admit(self) -> list[Job]:
        """The unfinished jobs. If their caches do not all fit in the budget, the newest are refused."""
        jobs = [job for job in self.jobs if not (job.finish or job.error)]
        refused = self.budget.reserve({job.context: job.size() for job in jobs})
        for job in jobs:
            if job.context in refused:
                self.fail(job, Overloaded("the memory for KV caches is full; try again, or raise --cache-gib"))
        return [job for job in jobs if not job.error]

    async def in_thread(self, work: Callable, *arguments: object) -> Any:
        return await asyncio.get_running_loop().run_in_executor(self.thread, torch.inference_mode()(work), *arguments)

    async def attempt(self, jobs: list[Job], work: Callable, *arguments: object) -> Any:
        """If the work fails, for lack of memory say, only these jobs fail, and the server goes on."""
        try:
            return await self.in_thread(work, *arguments)
        except Exception as error:
            for job in jobs:
                self.fail(job, error)
            return None

    def fail(self, job: Job, error: Exception) -> None:
        job.error, job.pieces = error, None
        self.budget.drop(job.context)
        job.changed.set()

    def begin(self, job: Job) -> None:
        """Start from the cache that holds most of the prompt, and decide how to read the rest."""
        best = max([job.context, *self.shared], key=lambda context: common_length(context.tokens, job.prompt))
        job.begun, job.cached = True, common_length(best.tokens, job.prompt)
        if best is not job.context:
            job.context.tokens, job.context.cache = best.tokens[: job.cached], best.cache.copy(job.cached)
        unread = job.prompt[job.cached :]
        # The encoder needs all of a clip, even if the cache has its first tokens.
        size = len(unread) + (unread[0].place if unread and isinstance(unread[0], Slot) else 0)
        if job.max_tokens == 0:
            job.pieces = pieces.read(self.model, job.context, job.prompt)
        elif size > SHORT_TOKENS[self.model.device.type]:
            job.pieces = pieces.read(self.model, job.context, job.prompt[:-1])  # the last gives the first logits

    async def read_piece(self, job: Job) -> None:
        if not await self.attempt([job], lambda pieces: next(pieces, False), job.pieces):
            job.pieces = None
            if job.max_tokens == 0 and not job.error:
                job.finish = "length"
                job.changed.set()

    async def take_step(self, jobs: list[Job]) -> None:
        half_padding = 2 * sum(job.size() + SPARE_COLUMNS for job in jobs)  # as beside one long sequence
        self.batch.room = min(self.budget.free(), half_padding, LOCKSTEP_TOKENS[self.model.device.type])
        try:
            steps = await self.in_thread(self.step, jobs)
        except Exception as error:
            if len(jobs) == 1:
                return self.fail(jobs[0], error)
        else:
            for job, tokens in zip(jobs, steps):
                self.accept(job, tokens)
            return
        for job in jobs:  # a failed step changes no reply, so each can try it again alone
            await self.take_step([job])

    def step(self, jobs: list[Job]) -> list[list[int]]:
        return self.batch.step(jobs)

    def accept(self, job: Job, tokens: list[int]) -> None:
        job.accept(tokens, self.model)
        job.changed.set()
