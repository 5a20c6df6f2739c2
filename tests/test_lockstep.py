"""Fused weights and lockstep decoding give the plain decoder's logits."""

import copy
from types import SimpleNamespace

import backbones
import pytest
import torch

import generate
from generate import Lockstep, fuse
from model import Causal
from support.layers.attention import Cached, KVCache
from support.layers.fuse import product

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", backbones.FAMILIES)
@torch.no_grad()
def test_lockstep_equals_uncached_as_sequences_end_and_room_runs_out(family, dtype, device, monkeypatch):
    monkeypatch.setattr(generate, "SPARE_COLUMNS", 3)
    plain = backbones.decoder_like(backbones.reference(family)).float().requires_grad_(False)
    fast = fuse(SimpleNamespace(decoder=copy.deepcopy(plain).to(device, dtype))).decoder
    starts, steps = [11, 1, 4, 9, 2], [3, 20, 7, 14, 7]
    tokens, caches = [torch.randint(100, (a + b,)) for a, b in zip(starts, steps)], [KVCache() for _ in starts]
    prompts = torch.cat([row[:start] for row, start in zip(tokens, starts)]).to(device)
    fast(fast.embed(prompts), Cached(caches, starts, device))
    batch, found = Lockstep(fast, caches), [[] for _ in starts]
    for step in range(max(steps)):
        new = {i: int(row[start + step]) for i, (row, start) in enumerate(zip(tokens, starts)) if step < steps[i]}
        for i, logits in zip(new, batch.step(new)):
            found[i].append(logits.to("cpu", copy=True))
    assert bool(batch.graph) == (device == "cuda" and family != "gemma4")
    for row, start, logits in zip(tokens, starts, found):
        view = Causal(torch.arange(len(row)))
        expected = plain.logits(plain(plain.embed(row), view))[start:]
        errors = (torch.stack(logits) - expected).norm(dim=1) / expected.norm(dim=1)
        # In bf16, rounding sends a token to another expert now and then.
        assert errors.max() < 1e-4 if dtype == torch.float32 else errors.median() < 0.05


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int8_weights_are_near_the_real_ones_and_the_same_for_few_rows_as_for_many(dtype):
    weight, x = (torch.randn(40, 64) * torch.logspace(-3, 1, 40)[:, None]).to(dtype), torch.randn(9, 64).to(dtype)
    weight[0] = 0
    narrow, exact = product(weight, int8=True), x.float() @ weight.float().T
    for found in narrow(x), torch.cat([narrow(row) for row in x.split(1)]):
        assert ((found - exact).norm(dim=0) <= 0.02 * exact.norm(dim=0)).all()
