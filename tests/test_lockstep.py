"""Fused weights and lockstep decoding give the plain decoder's logits."""

import copy
from types import SimpleNamespace

import backbones
import pytest
import torch

import generate
from generate import Batch, fuse
from model import Causal
from support.layers.attention import Cached, KVCache
from support.layers.fuse import fits_fp16, int8_product, product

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
    batch, found = Batch(SimpleNamespace(decoder=fast)), [[] for _ in starts]
    for step in range(max(steps)):
        running = [i for i in range(len(starts)) if step < steps[i]]
        new = [[int(tokens[i][starts[i] + step])] for i in running]
        for i, logits in zip(running, batch.forward([caches[i] for i in running], new, [1] * len(new))):
            found[i].append(logits.to("cpu", copy=True))
    assert bool(batch.lockstep.graph) == (device == "cuda" and family != "gemma4")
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
    narrow, exact = int8_product(weight), x.float() @ weight.float().T
    for found in narrow(x), torch.cat([narrow(row) for row in x.split(1)]):
        assert ((found - exact).norm(dim=0) <= 0.02 * exact.norm(dim=0)).all()


@pytest.mark.parametrize("capability", [torch.backends.cpu.get_cpu_capability(), "DEFAULT"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("size", [1e-7, 0.02, 1e3])
def test_fp32_products_keep_full_precision_however_the_weights_were_stored(size, stored, capability, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    weight = (size * torch.randn(70, 45)).to(stored).float()
    multiply = product(weight)
    for rows in 0, 1, 3, 130:
        x = (1e6 * torch.randn(rows, 90))[:, ::2]  # beyond fp16's range, and not contiguous
        found, exact = multiply(x), x.double() @ weight.double().T
        assert found.shape == exact.shape and (found - exact).norm() <= 1e-6 * exact.norm()


def test_fp16_holds_published_weights_but_not_one_trained_tiny_or_huge_row():
    published = (0.02 * torch.randn(64, 576)).bfloat16().float()
    assert fits_fp16(published)
    for row in published[0] * 1.0001, published[0] / 2**16, published[0] * 2**24:
        assert not fits_fp16(torch.cat([published, row[None]]))


@pytest.mark.parametrize("outputs", [1, 64, 150])
def test_int8_does_not_round_the_activations(outputs):
    weight, x = torch.randint(-127, 128, (outputs, 45)).float(), torch.randn(5, 45)
    weight[:, 0], weight[:, 1] = 127, 0  # so that rounding changes no weight, and the outlier adds nothing
    x[:, 1] = 3000
    narrow = int8_product(weight)
    for found in narrow(x), torch.cat([narrow(row) for row in x.split(1)]):
        torch.testing.assert_close(found, x @ weight.T, rtol=0, atol=0.1)  # 8-bit activations would be off by hundreds
