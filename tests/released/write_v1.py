"""Write the files of v1/ with the code of commit dfe824d. README.md says how to run it."""

import io
import json
import os
import shutil
import signal
import sys
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

# By name, because these are the modules of dfe824d and not those of this checkout.
NAMES = "audio codec encode export generate optimizer speak synth train train_codec"
audio, codec, encode, export, generate, optimizer, speak, synth, train, train_codec = map(import_module, NAMES.split())
RELEASE = Path(train.__file__).resolve().parent

CHATS = [("Hello.", "hi"), ("Good night.", "bye"), ("Wait 5 minutes.", "ok"), ("Thank you.", "welcome")]
CLIPS = ["speech/clips/0/0-0.flac", "speech/clips/0/1-0.flac"]
DECODER = """
[model.decoder]
model_type = "qwen3"
hidden_size = 16
intermediate_size = 16
num_hidden_layers = 1
num_attention_heads = 2
head_dim = 8
tie_word_embeddings = true
"""
STAGE1 = f"""\
train = ["projector", "decoder"]
steps = 150
learning_rate = 2e-2
pack_tokens = 128
sources = [{{ name = "speech", path = "speech" }}]

[model]
projector_width = 16

[model.encoder]
model_type = "whisper"
num_mel_bins = 80
d_model = 8
encoder_layers = 1
encoder_attention_heads = 2
encoder_ffn_dim = 8
{DECODER}vocab_size = 259
"""
STAGE2 = """\
train = ["projector", "decoder"]
steps = 6
learning_rate = 2e-3
pack_tokens = 256
packs_per_step = 3
precision = "fp32"
sources = [
    { name = "speech", path = "speech", weight = 2, augment = true },
    { name = "calls", path = "toy:calls" },
    { name = "chats", path = "toy:chats", ce = 0.5, kl = 0.5 },
    { name = "replay", path = "chats.jsonl", ce = 0, kl = 1 },
]

[model]
path = "model"
"""
VOILA1 = f"""\
train = ["decoder", "audio_transformer", "voice_projector"]
steps = 150
learning_rate = 2e-2
pack_tokens = 128
sources = [{{ name = "turns", path = "codes.jsonl" }}]
{DECODER}max_position_embeddings = 128

[model.voila]
voices = "scratch/voices"
codec = "scratch/codec"
voice_width = 4
audio_layers = 1
audio_width = 32
"""
VOILA2 = """\
train = ["decoder", "audio_transformer", "voice_projector"]
steps = 6
learning_rate = 2e-3
code_noise = 0.35
pack_tokens = 128
packs_per_step = 2
precision = "fp32"
sources = [
    { name = "turns", path = "codes.jsonl", weight = 2, augment = true },
    { name = "calls", path = "call-codes.jsonl", ce = 0.6 },
]

[model]
path = "voila-model"
"""


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def read_rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def exchange(asked, answer):
    return {"messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]}


def printed(command, *args, **flags):
    with redirect_stdout(io.StringIO()) as output:
        command(*args, **flags)
    return output.getvalue()


def signal_after(owner, name, calls, number):
    """Send this process a signal once a method has returned `calls` times."""
    original, done = getattr(owner, name), []

    def counted(*args):
        done.append(original(*args))
        if len(done) == calls:
            signal.raise_signal(number)
        return done[-1]

    return patch.object(owner, name, counted)


def losses(recipe, steps=None):
    out = Path("scratch", Path(recipe).stem)
    train.main(Path(recipe), out=out, steps=steps)
    return [row["loss"] for row in read_rows(out / "metrics.jsonl")]


def write_model(recipe, folder):
    Path("scratch/first.toml").write_text(recipe)
    train.main(Path("scratch/first.toml"), out=Path("scratch", folder))
    shutil.move(Path("scratch", folder, "model"), folder)


def write_stopped_run(recipe, path, out):
    """Returns the losses of the same run, uninterrupted."""
    Path(path).write_text(recipe)
    with signal_after(optimizer.Optimizer, "update", 3, signal.SIGTERM), suppress(train.InputError):
        train.main(Path(path), out=Path(out))
    return losses(path)


def write_speech():
    """Returns the rows of the same command, uninterrupted."""
    write_rows("chats.jsonl", [exchange(*chat) for chat in CHATS])
    flags = {"voices": ("espeak",), "recogniser": None, "workers": 1}
    with signal_after(export.Folder, "keep", 2, signal.SIGINT), suppress(KeyboardInterrupt):
        synth.main(Path("chats.jsonl"), Path("speech"), **flags)
    synth.main(Path("chats.jsonl"), Path("scratch/speech"), **flags)
    return read_rows("scratch/speech/conversations.jsonl")


def write_codec_and_voices():
    torch.manual_seed(0)
    tiny = train_codec.fresh(codec.CodecConfig(2, 8, 8, 1, 8, 7, 8, 4)).requires_grad_(False)
    for name, tensor in tiny.named_parameters():
        if name.endswith("conv.bias"):
            tensor.zero_()  # or the biases would drown the sound, and rounding would choose the codes
    sound = np.concatenate([audio.read(Path(clip), to_rate=codec.RATE) for clip in CLIPS])
    # Many frames, none of them a clip's own: entries that fit a frame exactly would leave ties for the later levels.
    sound = np.concatenate([gain * sound[delay:] for gain in (0.5, 0.8, 1.2) for delay in (300, 700, 1100, 1500)])
    sound = np.pad(sound, (0, -len(sound) % codec.FRAME))
    tiny.quantizer.encode(tiny.analyse(torch.from_numpy(sound)[None], {}))  # the first call fills the codebooks
    Path("scratch/codec").mkdir()
    train_codec.save(tiny.eval(), Path("scratch/codec"))
    Path("scratch/voices").mkdir()
    Path("scratch/voices/ada.json").write_text("[1, 0, -1, 0.5]")
    Path("scratch/voices/bob.json").write_text("[0, 1, 0.5, -1]")


def write_codes():
    hello = {"type": "audio", "path": CLIPS[0], "text": "Hello.", "starts": [0]}
    night = {"type": "audio", "path": CLIPS[1], "text": "Good night.", "starts": [0, 0.25]}
    rows = [exchange([hello], "hi"), exchange([night], "bye")]
    rows += [exchange([hello], [night]) | {"voice": "ada"}, exchange([night], [hello]) | {"voice": "bob"}]
    write_rows("spoken.jsonl", rows)
    encode.main(Path("spoken.jsonl"), Path("codes.jsonl"), codec="scratch/codec")

    call = np.zeros((3 * codec.RATE, 2), np.float32)
    user, own = (audio.read(Path(clip), to_rate=codec.RATE)[: codec.RATE] for clip in CLIPS)
    call[: len(user), 1] = user
    call[3 * codec.RATE // 2 :][: len(own), 0] = own
    audio.write(Path("scratch/call.wav"), call, codec.RATE)
    words = [["Good", [1.5, 1.75], "SPEAKER_MAIN"], ["night.", [1.75, 2.2], "SPEAKER_MAIN"]]
    write_rows("scratch/call.json", [{"alignments": words}])
    write_rows("scratch/calls.jsonl", [{"path": "call.wav", "voice": "ada"}])
    encode.main(Path("scratch/calls.jsonl"), Path("call-codes.jsonl"), stereo=True, codec="scratch/codec")


def main(folder):
    folder.mkdir()
    os.chdir(folder)  # so that every stored path is relative
    Path("scratch").mkdir()
    expected = {"speech": write_speech()}

    write_model(STAGE1, "model")
    expected["replies"] = {clip: printed(generate.main, "model", Path(clip), max_tokens=12) for clip in CLIPS}
    expected["stage2"] = write_stopped_run(STAGE2, "stage2.toml", "stopped")

    write_codec_and_voices()
    write_codes()
    write_model(VOILA1, "voila-model")
    reply = {"out": Path("voila-reply.flac"), "voice": "ada", "direct": True}
    expected["voila-reply"] = printed(speak.main, "voila-model", Path(CLIPS[0]), **reply)
    expected["voila2"] = write_stopped_run(VOILA2, "voila2.toml", "voila-stopped")

    for name in "toy", "toy-gemma":
        expected[name] = losses(RELEASE / "recipes" / f"{name}.toml", steps=20)
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    shutil.rmtree("scratch")
    for lock in Path().glob("*/.lock"):
        lock.unlink()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
