"""A tiny random codec, library and Voila model, and a corpus for them."""

import json
from itertools import cycle

import numpy as np
import torch
from safetensors.torch import save_file

from data import Source
from model import save
from support.formats import audio
from support.formats.tables import write_rows
from voila import codec, train_codec
from voila.speaker import SpeakerEncoder
from voila.train import VoilaParts, VoilaRecipe, VoilaSettings, with_codes

TINY = codec.CodecConfig(2, 16, 32, 2, 8, 7, 16, 8)
DECODER = {"model_type": "qwen3", "hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2}
DECODER |= {"num_attention_heads": 3, "head_dim": 16, "max_position_embeddings": 160}


def noise(frames, seed=0):
    """Of changing loudness, so that its frames differ."""
    rng = np.random.default_rng(seed)
    return (rng.normal(0, 0.2, (frames, codec.FRAME)) * rng.random((frames, 1))).astype(np.float32).ravel()


def tiny_codec():
    torch.manual_seed(0)
    tokenizer = train_codec.fresh(TINY).requires_grad_(False)
    for name, tensor in tokenizer.named_parameters():
        if name.endswith(".scale"):
            tensor.fill_(0.1)  # or attention would hardly count
    tokenizer.quantizer.encode(tokenizer.analyse(torch.from_numpy(noise(200))[None], {}))
    return tokenizer.eval()


def tiny_parts(folder, decoder=DECODER):
    for name in "codec", "voices":
        (folder / name).mkdir()
    train_codec.save(tiny_codec(), folder / "codec")
    save_file(SpeakerEncoder().state_dict(), folder / "voices/encoder.safetensors")
    for name in "ada", "bob":
        (folder / f"voices/{name}.json").write_text(json.dumps(torch.randn(64).tolist()))
    (folder / "words.txt").write_text("Hello there, yes no Say Transcribe")
    voila = VoilaSettings(str(folder / "voices"), str(folder / "codec"), 64, 1, 32, str(folder / "words.txt"))
    return VoilaParts(decoder=decoder, voila=voila)


def tiny_voila(folder):
    save(with_codes(DECODER, tiny_parts(folder).voila, 0).build(torch.device("cpu"), torch.float32), folder / "model")
    return folder / "model"


def frames(*firsts):
    return [[(first + level) % 16 for level in range(4)] for first in firsts]


def spoken_part(text, codes, first_frames, **more):
    return {"type": "codes", "codes": codes, "text": text, "first_frames": first_frames, **more}


def turn(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


QUIET, LOUD, ANSWERS = 0, 9, {"ada": (1, 2, 3, 4, 5, 6), "bob": (6, 5, 4, 3, 2, 1)}


def toy_call(lead, voice, interrupted):
    """The answer starts two frames after the caller stops, and ends one frame after they start again."""
    heard = [QUIET] * lead + [LOUD] * 3 + [QUIET] * 4 + [LOUD if interrupted else QUIET] + [QUIET] * 5
    part = spoken_part("Hello there", frames(*ANSWERS[voice]), [0, 3], at=lead + 5)
    part = part | {"text": "Hello", "codes": part["codes"][:3], "first_frames": [0]} if interrupted else part
    messages = [turn("user", {"type": "codes", "codes": frames(*heard)}), turn("assistant", part)]
    return {"messages": messages, "voice": voice, "duplex": True}


def toy_recipe(folder, **changes):
    calls = [toy_call(lead, voice, cut) for lead in range(1, 6) for voice in ANSWERS for cut in (False, True)]
    said = {voice: spoken_part("Hello there", frames(*codes), [0, 3]) for voice, codes in ANSWERS.items()}
    chats = [{"messages": [turn("user", "Say: Hello there"), turn("assistant", said[v])], "voice": v} for v in said]
    for word, code in zip(["yes", "no"] * 2, cycle([7, 8])):
        chats.append({"messages": [turn("user", "Transcribe: ", {"type": "codes", "codes": frames(code, code)})]})
        chats[-1]["messages"].append(turn("assistant", word))
    write_rows(folder / "calls.jsonl", calls), write_rows(folder / "chats.jsonl", chats)
    sources = [Source(name, str(folder / f"{name}.jsonl")) for name in ("calls", "chats")]
    settings = {"steps": 150, "learning_rate": 1e-2, "pack_tokens": 128, "precision": "fp32", "warmup": 0.1}
    trained = ["decoder", "audio_transformer", "voice_projector"]
    return VoilaRecipe(tiny_parts(folder), sources, train=trained, **settings | changes)


def write_call(folder, alignments, seconds=4, channels=2):
    count = round(seconds / codec.FRAME_SECONDS)
    audio.write(folder / "call.wav", np.stack([noise(count, seed) for seed in range(channels)], 1), codec.RATE)
    (folder / "call.json").write_text(json.dumps({"alignments": alignments}))
    write_rows(folder / "calls.jsonl", [{"path": "call.wav", "duration": seconds, "voice": "ada"}])
    return folder / "calls.jsonl"


def follow_a_script(pipeline, monkeypatch):
    """The model listens for two frames, says a word in three, and starts again."""
    m = pipeline.model.marks
    choices = cycle([m.listen, m.voila, *pipeline.chat.text("Hello"), m.frame, m.frame, m.frame, m.eos])
    monkeypatch.setattr(pipeline.model, "choose", lambda *args, **kwargs: next(choices))
    return pipeline
