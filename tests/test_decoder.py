import copy
import json
from functools import cache

import backbones
import pytest
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed._composable import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from model import Decoder
from support.formats.config import InputError
from support.layers.architecture import DecoderConfig
from support.layers.attention import BLOCK, AttentionSpec, Cached, KVCache, Mask, Packed
from support.training.parallel import compile_layers

families = pytest.mark.parametrize("family", backbones.FAMILIES)
reference = cache(backbones.reference)
close = torch.testing.assert_close


def alone(length, device="cpu"):
    return Packed(torch.arange(length, device=device), torch.full((length,), length, device=device))


def tree(node, depth=0, start=0):
    """(tokens in this node, *children) -> positions, ends, and the indices on each path from the root to a leaf."""
    count, *children = node
    own = list(range(start, start + count))
    positions, ends, paths = list(range(depth, depth + count)), [], []
    for child in children:
        below = tree(child, depth + count, start + len(positions))
        positions, ends, paths = positions + below[0], ends + below[1], paths + below[2]
    return positions, [start + len(positions)] * count + ends, [own + path for path in paths or [[]]]


def logits(decoder, tokens, view):
    raw, cap = decoder(decoder.embed(tokens), view) @ decoder.head.T, decoder.config.softcap
    return cap * torch.tanh(raw / cap) if cap else raw


def gradients(loss, module):
    named = dict(module.named_parameters())
    return dict(zip(named, torch.autograd.grad(loss, list(named.values()), materialize_grads=True)))


def error(ours, exact):
    return ((ours.cpu().float() - exact).norm() / exact.norm()).item()


@families
def test_logits_and_gradients_equal_transformers(family):
    model, tokens = reference(family), torch.randint(1, 100, (BLOCK + 3 * backbones.WINDOW,))
    decoder = backbones.decoder_like(model)
    ours, theirs = logits(decoder, tokens, alone(len(tokens))), model(tokens[None]).logits[0]
    close(ours, theirs, atol=1e-4, rtol=1e-4)
    expected = gradients(F.cross_entropy(theirs, tokens.roll(-1)), model)
    for name, gradient in gradients(F.cross_entropy(ours, tokens.roll(-1)), decoder).items():
        prefix = "" if name == "lm_head.weight" else "model.language_model." if family == "gemma4" else "model."
        assert error(gradient, expected[prefix + name]) < 1e-4, name


@pytest.mark.parametrize(
    "family, changes",
    [
        ("gemma4", {"enable_moe_block": False, "attention_k_eq_v": False}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
    ],
)
def test_a_familys_other_sizes_equal_transformers(family, changes):
    model = backbones.reference(family, **changes)
    tokens = torch.randint(1, 100, (23,))
    close(logits(backbones.decoder_like(model), tokens, alone(23)), model(tokens[None]).logits[0], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_smollm2_equals_transformers_on_its_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        with open(hf_hub_download(name, "config.json")) as file:
            config = DecoderConfig.from_hf(json.load(file))
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"needs {name}")
    with torch.device("meta"):
        decoder = Decoder(config)
    decoder.load_state_dict(model.model.state_dict(), assign=True)
    tokens = torch.randint(config.vocab_size, (19,))
    close(logits(decoder, tokens, alone(19)), model(tokens[None]).logits[0], atol=1e-3, rtol=1e-3)


@families
def test_packed_with_shared_prefixes_equals_alone(family):
    decoder = backbones.decoder_like(reference(family))
    positions, ends, paths = tree((0, (5, (3, (BLOCK,), (1,)), (11,)), (17,), (20, (2,), (9,))))
    tokens, weights = torch.randint(1, 100, (len(ends),)), torch.randn(len(ends), 101)
    pack = logits(decoder, tokens, Packed(torch.tensor(positions), torch.tensor(ends)))
    ours = torch.cat([pack[path] for path in paths])
    separate = torch.cat([logits(decoder, tokens[path], alone(len(path))) for path in paths])
    close(ours, separate, atol=1e-4, rtol=1e-4)
    weights = weights[sum(paths, [])]
    expected = gradients((separate * weights).sum(), decoder)
    for name, gradient in gradients((ours * weights).sum(), decoder).items():
        assert error(gradient, expected[name]) < 1e-4, name


def test_a_block_that_sees_many_keys_keeps_no_weights_and_gives_the_same_gradient(monkeypatch):
    def backward(kept_keys):
        monkeypatch.setattr("support.layers.attention.KEPT_KEYS", kept_keys)
        [attend], saved = alone(512).attention([AttentionSpec(4, 1, 0.5)]), []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.numel()) or x, lambda x: x):
            out = attend(*qkv)
        return sum(saved), torch.autograd.grad(out.square().sum(), qkv)

    qkv = torch.randn(3, 512, 8, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    (many, wanted), (few, got) = backward(512), backward(0)
    assert few < many / 4
    close(got, wanted)


def test_padding_a_pack_changes_neither_its_rows_nor_the_gradients():
    decoder, embeds, weights = backbones.decoder_like(reference("gemma4")), *torch.randn(2, 21, 48)
    exact = decoder(embeds, alone(21))
    decoder.pack_tokens = 50
    padded = decoder(embeds, alone(21))
    close(padded, exact)
    close(*(gradients((hidden * weights).sum(), decoder.layers) for hidden in (padded, exact)), atol=1e-4, rtol=1e-4)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(
    st.recursive(st.tuples(st.integers(1, 400)), lambda node: st.tuples(st.integers(0, 300), node, node), max_leaves=4),
    st.sampled_from([None, 5, 129, 300]),
)
def test_no_block_in_sight_is_skipped_and_no_mixed_block_goes_unmasked(shape, window):
    positions, ends, _ = (torch.tensor(x) if i < 2 else x for i, x in enumerate(tree(shape)))
    index = torch.arange(len(ends))
    images = torch.where((positions > 100) & (positions < 270), ends, -1)
    mask = Mask(AttentionSpec(16, 1, 1.0, window, two_way_images=window is not None), positions, ends, images)
    some, every = mask.blocks()
    for i, rows in enumerate(mask.sees(index[:, None], index).split(BLOCK)):
        for j, block in enumerate(rows.split(BLOCK, 1)):
            assert every[i, j] <= block.all() <= block.any() <= some[i, j]


@families
@torch.no_grad()
def test_cached_equals_uncached_with_prefill_and_decoding_in_one_batch(family):
    decoder = backbones.decoder_like(reference(family))
    sequences, steps = torch.randint(1, 100, (2, 30)), [(12, 1), (1, 1), (1, 17), (15, 10), (1, 1)]
    caches, outs = [KVCache(), KVCache()], []
    for counts in steps:
        new = [tokens[kv.length : kv.length + count] for tokens, kv, count in zip(sequences, caches, counts)]
        outs.append(logits(decoder, torch.cat(new), Cached(caches, list(counts), "cpu")).split(counts))
    for tokens, pieces in zip(sequences, zip(*outs)):
        close(torch.cat(pieces), logits(decoder, tokens, alone(30)), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_cropped_copy_of_a_cache_goes_its_own_way():
    decoder, first = backbones.decoder_like(reference("gemma4")), KVCache()
    a, b = torch.randint(1, 100, (2, 21))
    b[:9] = a[:9]
    logits(decoder, a[:20], Cached([first], [20], "cpu"))
    second = first.copy()
    second.crop(9)
    for tokens, kv, start in (b, second, 9), (a, first, 20):
        rest = logits(decoder, tokens[start:], Cached([kv], [21 - start], "cpu"))
        close(rest, logits(decoder, tokens, alone(21))[start:], atol=1e-4, rtol=1e-4)


@families
@pytest.mark.filterwarnings("error")
def test_bf16_and_autocast_stay_near_fp32(family):
    decoder, tokens = backbones.decoder_like(reference(family)), torch.randint(1, 100, (33,))
    exact = logits(decoder, tokens, alone(33))
    with torch.autocast("cpu", torch.bfloat16):
        mixed = logits(decoder, tokens, alone(33))
    for rough in mixed, logits(decoder.bfloat16(), tokens, alone(33)):
        assert rough.dtype == torch.bfloat16
        assert (rough - exact).abs().median() < 0.03


@families
def test_a_fresh_decoder_learns_with_its_layers_checkpointed(family):
    decoder = Decoder(DecoderConfig.from_hf(backbones.config_json(reference(family))))
    for layer in decoder.layers:
        checkpoint(layer)
    tokens, optimizer, losses = torch.randperm(100)[:24], torch.optim.AdamW(decoder.parameters(), 1e-2), []
    for _ in range(15):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(logits(decoder, tokens, alone(24)), tokens.roll(-1)))
        losses[-1].backward()
        optimizer.step()
    assert 4 < losses[0] < 6 and losses[-1] < losses[0] / 2


def test_both_spellings_of_the_rope_settings_agree():
    new = backbones.config_json(reference("llama"))
    scaling = dict(new["rope_parameters"])
    old = new | {"rope_parameters": None, "rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    assert DecoderConfig.from_hf(old) == DecoderConfig.from_hf(new)


@pytest.mark.parametrize(
    ("family", "change", "named"),
    [
        ("llama", {"model_type": "mixtral"}, "model_type = 'mixtral'"),
        ("llama", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("qwen2", {"use_sliding_window": True}, "use_sliding_window"),
        ("llama", {"attention_bias": True}, "attention_bias"),
        ("llama", {"hidden_act": "relu"}, "hidden_act = 'relu'"),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2}}, "rope_type = 'linear'"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("qwen3", {"use_sliding_window": True}, "use_sliding_window"),
        ("qwen3", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("gemma4", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gemma4", {"hidden_size_per_layer_input": 256}, "hidden_size_per_layer_input"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("gemma4", {"per_layer_config": {"1": {"intermediate_size": 8}}}, "intermediate_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(family, change, named):
    hf = backbones.config_json(reference(family))
    hf.get("text_config", hf).update(change)
    with pytest.raises(InputError, match=named):
        DecoderConfig.from_hf(hf)


def test_flops_per_token_counts_the_products_that_a_cached_pass_makes():
    decoder = backbones.decoder_like(reference("gemma4"))
    for layer in decoder.layers:
        layer.experts.forward = layer.experts.plain
    kv, math = KVCache(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with torch.no_grad(), math, FlopCounterMode(display=False) as counter:
        for _ in range(11):
            decoder(torch.randn(1, 48), Cached([kv], [1], "cpu"))
    assert counter.get_total_flops() == pytest.approx(11 * decoder.config.flops_per_token(11))


@cache
def real_heads():
    """Gemma 4's own head sizes, which decide the kernels. Every token takes every expert, so rounding reroutes none."""
    sizes = dict(head_dim=256, global_head_dim=512, sliding_window=300, top_k_experts=5)
    decoder = backbones.decoder_like(backbones.reference("gemma4", **sizes))
    for layer in decoder.layers:
        layer.self_attn.k_norm.weight.data *= layer.self_attn.head_dim**-0.5
    return decoder


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_cuda_equals_cpu_on_packs_of_changing_length_with_an_image(compiled):
    decoder = real_heads()
    fast = copy.deepcopy(decoder).cuda()
    if compiled:
        compile_layers(fast, 1280)
        for layer in fast.layers:
            checkpoint(layer)
    for last in 77, 301, 150:
        positions, ends, _ = tree((0, (290, (450,), (33, (1,), (140,))), (last,)))
        index = torch.arange(len(ends))
        layout = torch.tensor(positions), torch.tensor(ends), torch.where((index > 100) & (index < 270), 0, -1)
        embeds, weights = torch.randn(2, len(ends), 48)
        exact = decoder(embeds, Packed(*layout))
        with torch.autocast("cuda", torch.bfloat16):
            ours = fast(embeds.cuda(), Packed(*(x.cuda() for x in layout)))[: len(embeds)]
        assert error(ours, exact) < 0.02
        expected = gradients((exact * weights).sum(), decoder.layers)
        for name, gradient in gradients((ours * weights.cuda()).sum(), fast.layers).items():
            assert error(gradient, expected[name]) < 0.1, name


@pytest.mark.gpu
@torch.no_grad()
def test_cached_on_cuda_equals_uncached_on_cpu():
    decoder, kv, embeds = real_heads(), KVCache(), torch.randn(333, 48)
    fast = copy.deepcopy(decoder).cuda().bfloat16()
    pieces = [fast(x, Cached([kv], [len(x)], "cuda")) for x in embeds.cuda().bfloat16().split([310, 1, 21, 1])]
    assert error(torch.cat(pieces), decoder(embeds, alone(333))) < 0.03


@pytest.mark.gpu
@torch.no_grad()
def test_a_long_pack_on_cuda_needs_less_memory_than_its_dense_mask():
    decoder, T = copy.deepcopy(real_heads()).cuda().bfloat16(), 2**17
    index = torch.arange(T, device="cuda")
    embeds, view = torch.randn(T, 48, device="cuda").bfloat16(), Packed(index % 1024, index - index % 1024 + 1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    decoder(embeds, view)
    assert torch.cuda.max_memory_allocated() - before < T * T / 2
