import asyncio
import copy

import numpy as np
import pytest
from callers import Scripted, asynchronous, eventually, tiny_model

from generate import generate
from support.formats.audio import Clip
from support.formats.chat import Chat
from support.formats.conversation import Conversation
from support.server import engine as engine_module
from support.server.engine import Engine, Job, TooLong


def question(text, seconds=0.7):
    clip = Clip(np.random.default_rng(len(text)).normal(0, 0.1, int(16000 * seconds)))
    return Conversation(
        [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "audio", "clip": clip}]}]
    )


async def answer(engine, conversation, **options):
    with engine.running(Job(engine.prompt(conversation), **options), False) as replies:
        return [reply.raw async for reply, _ in replies][-1]


@pytest.mark.parametrize("prefill_tokens", [512, 7])
@asynchronous
async def test_jobs_that_join_a_batch_late_get_the_replies_that_they_get_alone(monkeypatch, prefill_tokens):
    monkeypatch.setattr(engine_module, "PREFILL_TOKENS", prefill_tokens)
    engine, questions = Engine(tiny_model(), 2048), [question(text) for text in ("z" * 40, "0123", "QQQQ QQQ!!", "")]
    alone = [reply.raw for reply in generate(tiny_model(), questions, max_tokens=13, batch_size=1)]

    async def late(i):
        await asyncio.sleep(0.003 * i)
        return await answer(engine, questions[i], max_tokens=13)

    assert await asyncio.gather(*map(late, range(4))) == alone
    assert len(set(alone)) > 1


@asynchronous
async def test_concurrent_jobs_share_their_steps():
    engine = Scripted(lambda _: "Some words.")
    await asyncio.gather(*(answer(engine, question("hi")) for _ in range(5)))
    assert engine.largest_batch == 5


def test_a_long_prompt_is_never_cut_inside_a_clip(monkeypatch):
    monkeypatch.setattr(engine_module, "PREFILL_TOKENS", 10)
    last = Job(Engine(tiny_model(), 2048).prompt(question("a", seconds=3))).next_sequence()[-1]
    assert last.place == last.size - 1 > 10


@asynchronous
async def test_leaving_the_block_stops_the_job():
    engine = Scripted(lambda _: "a" * 1500)
    job = Job(engine.prompt(question("hi")))
    with engine.running(job, False) as replies:
        await anext(replies)
    await eventually(engine.worker.done)
    assert job.finish is None and not engine.jobs


@asynchronous
async def test_the_engine_outlives_a_step_that_fails():
    engine = Scripted(lambda prompt: {True: "Fine."}["good" in prompt])
    with pytest.raises(KeyError):
        await answer(engine, question("bad"))
    assert await answer(engine, question("good")) == "Fine."


@asynchronous
async def test_prompt_and_reply_stay_inside_the_context():
    engine = Scripted(lambda _: "a" * 500, context_tokens=64)
    assert len(engine.prompt(question("hi"))) + len(await answer(engine, question("hi"))) == 64
    for length in (64, 100_000):
        with pytest.raises(TooLong):
            engine.prompt(question("a" * length))


@asynchronous
async def test_a_thought_that_the_prompt_opened_is_never_part_of_the_content():
    engine = Scripted(lambda _: "Hm, well.</think>Yes.")
    engine.model = copy.deepcopy(engine.model)
    engine.model.tokenizer.template += "<think>"
    engine.chat = Chat(engine.model)
    with engine.running(Job(engine.prompt(question("Hi"))), False) as replies:
        stream = [reply async for reply, _ in replies]
    assert all("Yes.".startswith(reply.content) for reply in stream)
    assert (stream[-1].thinking, stream[-1].content) == ("Hm, well.", "Yes.")
