"""Continuous batching equals the plain loop, on a GPU too."""

import asyncio
import copy
from unittest.mock import patch

import pytest
from tiny import asynchronous, eventually, question, tiny_model

from generate import Lockstep, plain_decode
from support.server import engine as engine_module
from support.server import pieces
from support.server.engine import Engine, Job

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("short_tokens, patience", [(512, 0), (512, 2), (7, 0)])
@asynchronous
async def test_jobs_that_join_late_get_the_plain_loops_replies(monkeypatch, short_tokens, patience, device):
    monkeypatch.setitem(engine_module.SHORT_TOKENS, device, short_tokens)
    monkeypatch.setitem(engine_module.PATIENCE, device, patience)
    monkeypatch.setitem(pieces.PIECE_ROWS, device, 9)
    engine = Engine(copy.deepcopy(tiny_model()).to(device), 2048)
    await engine.warm_up()
    prompts = [engine.prompt(question(text)) for text in ("z" * 40, "0123", "QQQQ QQQ!!", "")]
    jobs = [Job(prompt, max_tokens=30 - 5 * i) for i, prompt in enumerate(prompts)]

    async def late(i):
        await eventually(lambda: len(jobs[0].tokens) >= 4 * i or jobs[0].finish)
        await engine.complete(jobs[i])

    with patch.object(Lockstep, "step", autospec=True, side_effect=Lockstep.step) as lockstep:
        await asyncio.gather(*map(late, range(4)))
    assert lockstep.called
    alone = [plain_decode(tiny_model(), job.prompt, job.max_tokens) for job in jobs]
    assert [job.tokens for job in jobs] == alone and len({tuple(tokens[:9]) for tokens in alone}) > 1
