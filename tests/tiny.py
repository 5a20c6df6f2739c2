"""A tiny model and some async helpers, which import no server or audio library: a bare GPU node may lack those."""

import asyncio
import functools
import tomllib
from pathlib import Path

import numpy as np
import torch

from model import assemble
from support.formats.audio import Clip
from support.formats.conversation import Conversation
from support.formats.released import Parts


def asynchronous(test):
    """Run an async test, and fail it rather than hang."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 600))

    return run


@functools.cache
def tiny_model():
    recipe = tomllib.loads((Path(__file__).parents[1] / "recipes/toy.toml").read_text())
    model = assemble(Parts(**recipe["model"]), seed=0).build(torch.device("cpu"), torch.float32)
    for layer in model.decoder.layers:  # loud enough for the context to decide the reply
        layer.self_attn.o_proj.weight.mul_(20)
    return model


async def eventually(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.002)


def question(text, seconds=0.7):
    clip = Clip(np.random.default_rng(len(text)).normal(0, 0.1, int(16000 * seconds)))
    return Conversation(
        [{"role": "user", "content": [{"type": "text", "text": text}, {"type": "audio", "clip": clip}]}]
    )
