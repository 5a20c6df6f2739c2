import dataclasses

import backbones
import pytest
import torch

from support.layers.architecture import DecoderConfig
from support.layers.moe import Experts

CONFIG = DecoderConfig.from_hf({"model_type": "gemma4_text", "vocab_size": 9} | backbones.GEMMA4_TEXT)


def routed(tokens, idle, device="cpu"):
    """Rows, and two experts for each, of which none is in `idle`."""
    scores = torch.rand(tokens, CONFIG.experts, device=device)
    scores[:, idle] = -1
    weights, chosen = scores.topk(2)
    return torch.randn(tokens, CONFIG.hidden_size, device=device).requires_grad_(), chosen, weights.requires_grad_()


def output_and_gradients(experts, forward, x, chosen, weights):
    out = forward(x, chosen, weights)
    return out, *torch.autograd.grad(out.square().sum(), [x, weights, *experts.parameters()])


@pytest.mark.parametrize(("tokens", "idle"), [(37, []), (37, [0, 2, 4]), (1, [])])
@pytest.mark.parametrize("expert_size", [24, 13])
def test_grouped_equals_the_plain_loop(tokens, idle, expert_size):
    experts, inputs = Experts(dataclasses.replace(CONFIG, expert_size=expert_size)), routed(tokens, idle)
    ours, plain = (output_and_gradients(experts, forward, *inputs) for forward in (experts, experts.plain))
    torch.testing.assert_close(ours, plain, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_idle_experts_get_no_gradient_whatever_freed_memory_holds(device):
    """grouped_mm has left rows unwritten, and given idle experts garbage (pytorch issues 154557 and 172439)."""
    experts, idle = Experts(CONFIG).to(device), [0, 2, 4]
    inputs = routed(301, idle, device)
    plain = output_and_gradients(experts, experts.plain, *inputs)
    for _ in range(2):
        litter = [torch.full((2**size,), torch.nan, device=device) for size in range(7, 19) for _ in range(8)]
        del litter
        with torch.autocast(device, torch.bfloat16):
            ours = output_and_gradients(experts, experts, *inputs)
        for got, expected in zip(ours, plain):
            assert (got - expected).norm() < 0.02 * expected.norm()
        assert not ours[-1][idle].any() and not ours[-2][idle].any()
