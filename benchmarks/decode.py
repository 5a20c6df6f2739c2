"""The first token, and tokens a second after it, beside `transformers` and, if it is installed, llama.cpp.

All get the same random weights, at SmolLM2-135M's shape on a CPU and Qwen3-1.7B's on a GPU, and start with nothing in
their caches. A step must read every weight and every cached key and value once: `bandwidth` is that, as a share of
what the memory can deliver.
"""

import copy
import json
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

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
CASES = [(1, 32), (1, 2000), (16, 32), (16, 2000)]  # sequences, and tokens in each prompt
COMPILED = "transformers, compiled"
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


def write_gguf(model: Any, path: Path) -> None:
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
        values, kind = tensor.float(), None
        if tensor.ndim == 2 and tensor.dtype == torch.bfloat16:
            values, kind = tensor.view(torch.uint8), gguf.GGMLQuantizationType.BF16
        writer.add_tensor(str(names.get_name(name, [".weight"])), values.numpy(), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(path: Path, B: int, T: int) -> Lap:
    flags = f"-npl {B} -npp {T} -ntg {NEW_TOKENS} -c {B * (T + 256)} -t {torch.get_num_threads()} --output-format jsonl"
    command = ["llama-batched-bench", "-m", str(path), *flags.split()]
    output = subprocess.check_output(command, stderr=subprocess.DEVNULL)
    [row] = [json.loads(line) for line in output.splitlines() if line.startswith(b"{")]
    return row["t_pp"], row["t_tg"] / NEW_TOKENS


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
    quantized = None if device.type == "cuda" else fuse(copy.deepcopy(model), int8=True)
    model, peak = fuse(model), bandwidth(device)
    their_logits = theirs(torch.tensor([[1, 2, 3]], device=device)).logits[:, -1]
    assert torch.cosine_similarity(next_logits(model, [Context()], [[1, 2, 3]]), their_logits) > 0.99
    weight_bytes = sum(parameter.nbytes for parameter in theirs.parameters())
    kv_width = sum(layer.kv_heads * layer.head_dim for layer in model.decoder.config.layers)
    token_bytes = 2 * kv_width * dtype.itemsize

    with tempfile.TemporaryDirectory() as folder:
        contenders: dict = {"ours": partial(ours, model), "transformers": partial(peer, theirs)}
        if device.type == "cuda":
            contenders[COMPILED] = partial(peer, theirs, cache_implementation="static")
        elif shutil.which("llama-batched-bench") and find_spec("gguf"):
            write_gguf(theirs, path := Path(folder, "model.gguf"))
            contenders["llama.cpp"] = lambda x: llama_cpp(path, *x.shape)
        for B, T in CASES:
            print(f"timing {B} x {T}", file=sys.stderr)
            prompts = torch.randint(config.vocab_size, (B, T), device=device)
            laps: dict[str, list[Lap]] = {}
            if slow := device.type == "cpu" and B * T > 10_000:
                contenders.pop("llama.cpp", None)  # it would take a quarter of an hour
            for _ in range(1 if slow else 3):
                for name, contender in contenders.items():
                    laps.setdefault(name, []).append(contender(prompts))
                if quantized and B == 1:
                    laps.setdefault("int8", []).append(ours(quantized, prompts))
            best = {name: tuple(map(min, zip(*timed))) for name, timed in laps.items()}
            cached = B * (T + NEW_TOKENS / 2) * token_bytes
            for mine, read in ("ours", weight_bytes), ("int8", weight_bytes / dtype.itemsize):
                case = f"batch {B}, {T}-token prompts" + ", int8 weights" * (mine == "int8")
                floor_s = (read + cached) / peak
                for name in contenders:
                    if mine in best and name != "ours":
                        rows.append(compare(case, name, B, best[mine], best[name], floor_s))
            contenders.pop(COMPILED, None)  # it takes a minute to compile for each shape
    return rows
