import asyncio
import copy
import io

import backbones
import numpy as np
import pytest
import torch
from callers import TIMER, Caller, Scripted
from PIL import Image
from tiny import asynchronous, eventually, question, tiny_model

from generate import Context, advance, plain_decode
from model import assemble
from serve import Pipeline
from support.formats.audio import Clip
from support.formats.chat import Chat
from support.formats.config import InputError
from support.formats.conversation import Picture, parse_tool
from support.formats.released import Parts
from support.layers.attention import CACHE_PAGE
from support.server import pieces
from support.server.engine import Engine, Job, Overloaded, TooLong

COUNTING = " ".join(map(str, range(480)))
PAGE_GIB = CACHE_PAGE * 2 * 2 * 32 * 4 / 2**30  # the tiny model has 2 layers of 32 channels


async def answer(engine, conversation, **options):
    with engine.running(Job(engine.prompt(conversation), **options), False) as replies:
        return [reply.raw async for reply, _ in replies][-1]


def held_gib(contexts):
    stores = {x.untyped_storage().data_ptr(): x.untyped_storage() for c in contexts for x in c.cache.layers.values()}
    return sum(store.nbytes() for store in stores.values()) / 2**30


@asynchronous
async def test_a_greedy_reply_stays_greedy_beside_one_that_samples():
    engine = Engine(tiny_model(), 2048)
    prompt = engine.prompt(question("0123"))
    hot, greedy = (Job(prompt, max_tokens=12, temperature=temperature) for temperature in (2.0, 0.0))
    await asyncio.gather(engine.complete(hot), engine.complete(greedy))
    assert hot.tokens != greedy.tokens == plain_decode(tiny_model(), prompt, 12)


@asynchronous
async def test_concurrent_jobs_share_their_steps():
    engine = Scripted(lambda _: "Some words.")
    await asyncio.gather(*(answer(engine, question("hi")) for _ in range(5)))
    assert engine.largest_batch == 5


@torch.inference_mode()
def test_reading_in_pieces_equals_reading_at_once_wherever_it_was_left_off(monkeypatch):
    monkeypatch.setitem(pieces.PIECE_ROWS, "cpu", 13)
    gemma = backbones.config_json(backbones.reference("gemma4", vocab_size=263))
    encoder = tiny_model().config["audio_config"] | {"max_source_positions": 40}  # so that a clip has several chunks
    model = assemble(Parts(encoder=encoder, decoder=gemma, projector_width=16), 0).build(
        torch.device("cpu"), torch.float32
    )
    rng = np.random.default_rng(0)
    clip = model.slots(Clip(rng.normal(0, 0.1, 41_000)))
    Image.fromarray(rng.integers(0, 255, (8, 8, 3), np.uint8)).save(file := io.BytesIO(), "PNG")
    picture = model.slots(Picture(file.getvalue()))
    tokens = [1, 2, 3, *clip, 4, *picture, 5, *clip, 6]
    expected, count = advance(model, [Context()], [tokens]), len(list(pieces.read(model, Context(), tokens[:-1])))
    for done in range(0, count + 1, 5):
        context = Context()
        for _ in zip(range(done), pieces.read(model, context, tokens[:-1])):
            pass
        list(pieces.read(model, context, tokens[:-1]))
        assert context.tokens == tokens[:-1]
        torch.testing.assert_close(advance(model, [context], [tokens]), expected, atol=1e-4, rtol=1e-4)


@asynchronous
async def test_short_and_middling_requests_are_answered_while_a_long_clip_is_still_being_encoded():
    engine = Scripted(lambda _: "Yes.", 4096)
    long = Job(engine.prompt(question("", seconds=299)))
    with engine.running(long, False):
        await eventually(lambda: long.pieces)
        assert [await answer(engine, question(text)) for text in ("hi", "hi " * 40)] == ["Yes.", "Yes."]
        assert long.pieces and not long.tokens


@asynchronous
async def test_a_long_prompt_is_read_while_another_reply_goes_on():
    engine = Scripted(lambda prompt: "Yes." if "long" in prompt else COUNTING)
    with engine.running(other := Job(engine.prompt(question("hi"))), False):
        assert await answer(engine, question("long " * 60)) == "Yes." and not other.finish


@asynchronous
async def test_idle_caches_are_dropped_oldest_first_and_lose_only_time():
    engine = Engine(tiny_model(), 2048, cache_gib=3 * PAGE_GIB)
    contexts, prompts = [Context() for _ in range(5)], [engine.prompt(question(str(i))) for i in range(5)]
    for i in (0, 1, 2, 0, 3, 4):
        await engine.complete(Job(prompts[i], contexts[i], max_tokens=20))
        assert 0 < held_gib(contexts) <= 3 * PAGE_GIB
    assert [bool(context.tokens) for context in contexts] == [True, False, False, True, True]
    await engine.complete(job := Job(prompts[1], contexts[1], max_tokens=5))
    assert job.cached == 0 and job.tokens == plain_decode(tiny_model(), prompts[1], 5)


@asynchronous
async def test_past_the_budget_the_newest_reply_is_refused_and_the_others_go_on():
    engine = Scripted(lambda prompt: COUNTING[:150], cache_gib=3 * PAGE_GIB)  # each reply grows to two pages
    first, second = await asyncio.gather(*(answer(engine, question("hi")) for _ in range(2)), return_exceptions=True)
    assert first == COUNTING[:150] and isinstance(second, Overloaded) and "--cache-gib" in str(second)
    assert await answer(engine, question("hi")) == first
    with pytest.raises(TooLong):
        engine.prompt(question("a" * 3 * CACHE_PAGE))
    with pytest.raises(InputError, match="at least"):
        Engine(tiny_model(), 2048, cache_gib=PAGE_GIB / 2)


@asynchronous
async def test_only_the_models_own_tools_are_shared_so_no_caller_can_tell_that_another_was_there():
    model = copy.deepcopy(tiny_model())
    model.config["tools"] = [parse_tool(TIMER)]
    pipeline = Pipeline(Engine(model, 2048), "espeak:en-us")
    await pipeline.warm_up()
    shared = copy.deepcopy(pipeline.engine.shared)

    async def cached(**settings):
        caller = Caller(pipeline)
        await caller.set(**settings)
        response = await caller.ask("Hi.", output_modalities=["text"], max_output_tokens=3)
        return response["usage"]["input_token_details"]["cached_tokens"]

    kinds = [{"tools": [TIMER]}, {"tools": [TIMER | {"name": "secret"}]}, {"instructions": "Secret."}]
    first, again = [[await cached(**settings) for settings in kinds] for _ in range(2)]
    assert first == again and first[0] > first[1] > first[2]
    for before, after in zip(shared, pipeline.engine.shared, strict=True):
        assert before.tokens == after.tokens
        assert torch.equal(*(c.cache.layers[1][:, :, : len(c.tokens)] for c in (before, after)))


@asynchronous
async def test_a_looping_reply_is_ended():
    engine = Scripted(lambda _: "The sea. " * 200)
    await engine.complete(job := Job(engine.prompt(question("A poem."))))
    assert job.finish == "length" and len(job.tokens) < 100


@asynchronous
async def test_leaving_the_block_stops_the_job():
    engine = Scripted(lambda _: COUNTING)
    job = Job(engine.prompt(question("hi")))
    with engine.running(job, False) as replies:
        await anext(replies)
    await eventually(engine.worker.done)
    assert job.finish is None and not engine.jobs


@asynchronous
async def test_a_reply_that_fails_fails_alone():
    engine = Scripted(lambda prompt: {True: "Fine."}["good" in prompt])
    asked = [answer(engine, question(text)) for text in ("good", "bad", "good")]
    first, second, third = await asyncio.gather(*asked, return_exceptions=True)
    assert engine.largest_batch == 3 and first == third == "Fine." and isinstance(second, KeyError)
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
