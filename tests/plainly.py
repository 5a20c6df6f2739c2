"""The plain way to run a model, which the tests take as their oracle."""

import torch

from model import Causal


def hidden(model, tokens):
    """(T, D) for one sequence, through `plain_attention`."""
    return model.decoder(model.embed(model.inputs(tokens)), Causal(torch.arange(len(tokens))))


def hear(model, clips):
    """The clips' audio tokens, end to end."""
    return model.projector(model.encoder([model.waveform(clip) for clip in clips]))
