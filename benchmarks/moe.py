"""Forward plus backward through six layers of Gemma 4 26B-A4B, five sliding and one full, beside `transformers`.

Both sides get the same random weights and the same conversations, packed. Neither runs the head or an optimizer.
On the CPU the layers are narrow and nothing is compiled. The weights are bf16 where that is native, and else fp32.
"""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers
from torch.distributed._composable import checkpoint

from benchmarks.timing import race, result
from model import Decoder
from support.layers.architecture import DecoderConfig
from support.layers.attention import Packed
from support.layers.hardware import hardware
from support.training.metrics import H100_FLOPS
from support.training.parallel import compile_layers

GEMMA4 = {
    "model_type": "gemma4_text",
    "vocab_size": 262144,
    "hidden_size": 2816,
    "num_hidden_layers": 30,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "sliding_window": 1024,
    "num_global_key_value_heads": 2,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "intermediate_size": 2112,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
}
NARROW = {"hidden_size": 256, "head_dim": 32, "global_head_dim": 64, "sliding_window": 128}
NARROW |= {"intermediate_size": 192, "num_experts": 32, "moe_intermediate_size": 64}
ROWS = 4  # the peer takes a batch, which makes its masks smaller; we take the same tokens flat
ROW_TOKENS = {"cpu": 512, "cuda": 4096}
# FlexAttention's own choice of tiles does not fit in shared memory at head size 512.
TILES = {"BLOCK_M": 32, "BLOCK_N": 32, "num_stages": 1, "num_warps": 4}
TILES |= {"BLOCK_M1": 32, "BLOCK_N1": 32, "BLOCK_M2": 32, "BLOCK_N2": 32}


def conversation_lengths(row: int) -> list[int]:
    """Lengths from a sixteenth of a row to most of one, that fill ROWS rows exactly, so that the peer pads nothing."""
    draw, lengths = random.Random(0), []
    for _ in range(ROWS):
        room = row
        while room:
            lengths.append(min(room, round(row * 2 ** draw.uniform(-4, 0))))
            room -= lengths[-1]
    return lengths


def ours(hf: dict, weights: dict, view: Packed, recompute: bool) -> Callable:
    with torch.device("meta"):
        decoder = Decoder(DecoderConfig.from_hf(hf))
    decoder.load_state_dict(weights, assign=True)
    if view.ends.is_cuda:
        compile_layers(decoder, len(view.ends))
    for layer in decoder.layers if recompute else []:
        checkpoint(layer)
    return lambda embeds: decoder(embeds, view)


def peer(hf: dict, weights: dict, view: Packed, attention: str, compiled: bool) -> Callable:
    config = transformers.AutoConfig.for_model(**hf)
    options = {"attn_implementation": attention, "experts_implementation": "grouped_mm"}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config, **options)
    model.load_state_dict(weights, assign=True)
    model.rotary_emb = type(model.rotary_emb)(config).to(view.ends.device)
    if attention == "flex_attention":
        full = model.layers[-1].self_attn
        full.forward = partial(full.forward, kernel_options=TILES)
    for layer in model.layers if compiled else []:
        layer.compile(dynamic=False)
    # Positions that start again at 0 are how `transformers` is told of packing.
    call = partial(model, position_ids=view.positions.view(ROWS, -1), use_cache=False)
    return lambda x: call(inputs_embeds=x.unflatten(0, (ROWS, -1))).last_hidden_state.flatten(0, 1)


def run() -> list[dict[str, Any]]:
    device, dtype = hardware()
    cuda = device.type == "cuda"
    hf = GEMMA4 | {"num_hidden_layers": 6, "vocab_size": 8} | ({} if cuda else NARROW)
    config, lengths = DecoderConfig.from_hf(hf), conversation_lengths(ROW_TOKENS[device.type])
    T, flops = sum(lengths), 3 * sum(length * config.flops_per_token(length) for length in lengths)
    torch.manual_seed(0)
    with device:
        weights = Decoder(config).to(dtype).state_dict(keep_vars=True)
        # Gemma does not scale its attention scores, so its trained norms do.
        for i, layer in enumerate(config.layers):
            weights[f"layers.{i}.self_attn.k_norm.weight"].data *= layer.head_dim**-0.5
        ends = torch.tensor(lengths).cumsum(0).repeat_interleave(torch.tensor(lengths))
        view = Packed(torch.cat([torch.arange(length) for length in lengths]), ends)
        x, upstream = torch.randn(2, T, config.hidden_size, dtype=dtype)

    models = {"ours": ours(hf, weights, view, False)}
    peers = {"transformers, SDPA": peer(hf, weights, view, "sdpa", False)}
    if cuda:
        models["recomputed"] = ours(hf, weights, view, True)
        flex = peer(hf, weights, view, "flex_attention", True)
        peers["transformers, FlexAttention, compiled"] = flex
    trained = [w for name, w in weights.items() if w.requires_grad and "embed" not in name]
    x.requires_grad_()
    outputs = {}

    def step(name: str) -> None:
        hidden = (models | peers)[name](x)
        torch.autograd.grad(hidden, [x, *trained], upstream)
        outputs[name] = hidden.detach()

    seconds = race({name: partial(step, name) for name in models | peers})
    for name, hidden in outputs.items():
        # Rounding sends a few tokens to other experts, so the median row is compared, and not the worst.
        if not torch.cosine_similarity(hidden.float(), outputs["ours"].float()).median() > 0.9:
            raise RuntimeError(f"{name} and ours compute different things")

    def row(case: str, mine: str, theirs: str, headline: bool) -> dict[str, Any]:
        ours_s, peer_s = seconds[mine], seconds[theirs]
        row = result(f"{T} tokens, {case}", theirs, peer_s / ours_s, headline)
        row |= {"ms": 1000 * ours_s, "peer_ms": 1000 * peer_s, "tokens_per_s": round(T / ours_s)}
        mfu = flops / ours_s / H100_FLOPS if cuda else None
        return row | {"tflop_per_s": flops / ours_s / 1e12, "mfu_of_h100": mfu}

    best = min(peers, key=seconds.__getitem__)
    case = f"width {config.hidden_size}"
    rows = [row(case, "ours", name, cuda and name == best) for name in peers]
    if cuda:
        rows.append(row("with activation checkpointing", "recomputed", "ours", False))
    return rows
