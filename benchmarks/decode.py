"""The first token, and tokens a second after it, beside `transformers` and, if it is installed, llama.cpp.

All get the same random weights, at SmolLM2-135M's shape on a CPU and Qwen3-1.7B's on a GPU, and start with nothing in
their caches. A step must read every weight and every cached key and value once: `bandwidth` is that, as a share of
what the memory can deliver.
"""

import copy
import logging
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.timing import bandwidth, result
from generate import Context, decode, fuse, next_logits
from model import SpeechModel
from support.formats.released import DEFAULTS, SMALL_DECODER
from support.layers.hardware import hardware, now
from support.training.plan import on_meta, part_config

DECODERS = {"cpu": SMALL_DECODER, "cuda": "Qwen/Qwen3-1.7B"}
NEW_TOKENS = 64
ROUNDS = 3
CASES = [(1, 32), (1, 2000), (16, 32), (16, 2000)]  # sequences, and tokens in each prompt
COMPILED = "transformers, compiled"
# For each way to hold the weights: what it adds to a case's name, and the bytes in a weight. The keys are GGUF's.
KINDS = {"F32": ("", 4), "BF16": ("", 2), "F16": (", 16-bit checkpoint", 2), "Q8_0": (", int8 weights", 1)}
Lap = tuple[float, float]  # the seconds to the first token, and for each later step


def lap(start: float, ticks: list[float]) -> Lap:
    assert len(ticks) == NEW_TOKENS
    return ticks[0] - start, (ticks[-1] - ticks[0]) / (NEW_TOKENS - 1)


def ours(model: SpeechModel, prompts: torch.Tensor) -> Lap:
    return lap(now(), [now() for _ in decode(model, prompts.tolist(), NEW_TOKENS, 0, Context())])


def peer(model: Any, prompts: torch.Tensor, **options: Any) -> Lap:
    ticks, start = [], now()

    def tick(*args: Any, **kwargs: Any) -> bool:
        ticks.append(now())
        return False

    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "stopping_criteria": [tick]}
    model.generate(prompts, attention_mask=torch.ones_like(prompts), **settings, **options)
    return lap(start, ticks)


def write_gguf(model: Any, path: Path, kind: str) -> None:
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        stored = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        values = gguf.quantize(tensor.float().numpy(), stored)
        writer.add_tensor(str(names.get_name(name, [".weight"])), values, raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path: Path, prompts: torch.Tensor) -> Lap:
    """Through llama.cpp's C interface, because its Python class takes one sequence at a time."""
    import llama_cpp as llama

    logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
    B, T = prompts.shape
    settings = llama.llama_context_default_params()
    settings.n_seq_max, settings.n_ctx, settings.n_batch = B, B * (T + 256), B * T
    settings.n_threads = settings.n_threads_batch = torch.get_num_threads()
    model = llama.llama_model_load_from_file(bytes(path), llama.llama_model_default_params())
    context, batch = llama.llama_init_from_model(model, settings), llama.llama_batch_init(B * T, 0, 1)
    V = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    new = [(row, position, token) for row, ids in enumerate(prompts.tolist()) for position, token in enumerate(ids)]
    ticks, start = [], now()
    for last in range(T - 1, T - 1 + NEW_TOKENS):
        batch.n_tokens = len(new)
        for i, (row, position, token) in enumerate(new):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, position == last
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, row
        if llama.llama_decode(context, batch):
            raise RuntimeError("llama.cpp could not decode the batch")
        logits = np.ctypeslib.as_array(llama.llama_get_logits(context), (B, V))
        new = [(row, last + 1, token) for row, token in enumerate(logits.argmax(1).tolist())]
        ticks.append(now())
    llama.llama_batch_free(batch)
    llama.llama_free(context)
    llama.llama_model_free(model)
    return lap(start, ticks)


def variants(model: SpeechModel) -> dict[str, SpeechModel]:
    """The fused model, by its kind of weights. Random fp32 weights use every bit, as those trained in fp32 do."""
    in_fp32 = model.decoder.head.dtype == torch.float32
    others = {}
    if model.device.type == "cpu":
        if in_fp32:
            others["F16"] = fuse(copy.deepcopy(model).bfloat16().float())
        others["Q8_0"] = fuse(copy.deepcopy(model), int8=True)
    return {"F32" if in_fp32 else "BF16": fuse(model), **others}


def compare(case: str, peer: str, B: int, mine: Lap, theirs: Lap, floor_s: float) -> dict:
    (first, step), (peer_first, peer_step) = mine, theirs
    row = result(case, peer, peer_step / step, headline=B == 1 and peer == "transformers")
    row |= {"tokens_per_s": B / step, "peer_tokens_per_s": B / peer_step}
    row["bandwidth"] = floor_s / step
    return row | {"first_token_ms": 1000 * first, "peer_first_token_ms": 1000 * peer_first}


def run() -> list[dict[str, Any]]:
    (device, dtype), rows = hardware(), []
    hf = part_config(DECODERS[device.type])
    with torch.device(device):
        config = transformers.AutoConfig.for_model(**hf, eos_token_id=None)
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    theirs.requires_grad_(False).eval()
    model = on_meta(DEFAULTS | {"text_config": hf})
    model.decoder.load_state_dict(theirs.model.state_dict(), assign=True)
    model.requires_grad_(False).tokenizer.stops = set()
    models, peak = variants(model), bandwidth(device)
    their_logits = theirs(torch.tensor([[1, 2, 3]], device=device)).logits[:, -1]
    assert torch.cosine_similarity(next_logits(model, [Context()], [[1, 2, 3]]), their_logits) > 0.99
    weight_count = sum(parameter.numel() for parameter in theirs.parameters())
    kv_width = sum(layer.kv_heads * layer.head_dim for layer in model.decoder.config.layers)
    token_bytes = 2 * kv_width * dtype.itemsize

    with tempfile.TemporaryDirectory() as folder:
        contenders: dict = {("ours", kind): partial(ours, fused) for kind, fused in models.items()}
        contenders["transformers", None] = partial(peer, theirs)  # None: the peer of every kind
        if device.type == "cuda":
            contenders[COMPILED, None] = partial(peer, theirs, cache_implementation="static")
        elif find_spec("llama_cpp") and find_spec("gguf"):
            for kind in models:
                write_gguf(theirs, path := Path(folder, f"{kind}.gguf"), kind)
                contenders["llama.cpp", kind] = partial(llama_cpp, path)
        for B, T in CASES:
            print(f"timing {B} x {T}", file=sys.stderr)
            prompts = torch.randint(config.vocab_size, (B, T), device=device)
            slow = device.type == "cpu" and B * T > 10_000
            # In the slow case, llama.cpp would take a quarter of an hour.
            laps: dict = {(name, kind): [] for name, kind in contenders if not (slow and name == "llama.cpp")}
            for _ in range(1 if slow else ROUNDS):
                for key in laps:
                    laps[key].append(contenders[key](prompts))
            best = {key: tuple(map(min, zip(*timed))) for key, timed in laps.items()}
            cached = B * (T + NEW_TOKENS / 2) * token_bytes
            for kind in models:
                suffix, weight_size = KINDS[kind]
                case = f"batch {B}, {T}-token prompts{suffix}"
                floor_s = (weight_count * weight_size + cached) / peak
                for (name, peer_kind), peer_lap in best.items():
                    if name != "ours" and peer_kind in (kind, None):
                        rows.append(compare(case, name, B, best["ours", kind], peer_lap, floor_s))
            contenders.pop((COMPILED, None), None)  # it takes a minute to compile for each shape
    return rows
