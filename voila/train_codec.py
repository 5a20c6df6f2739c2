"""Train a small voice tokenizer, to see how one learns (Voila, 3.1). For real use there is Mimi. The loss is

    reconstruction    the spectra of the result and the original agree, at three resolutions
    commitment        the encoder's output stays near the entries that it chose
    distillation      the first level alone predicts Whisper's features, which is what makes it semantic

Voila names no teacher, and Whisper is our choice. Mimi also has an adversarial loss, without which speech buzzes.

Shapes: B clips, N samples, T frames, L levels.
"""

import json
import random
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import trange

from model import Encoder
from support.formats import audio, weights
from support.formats.config import InputError, cli, located
from support.formats.corpora import Corpus, open_corpus
from support.formats.released import FORMAT_VERSION, open_encoder
from support.layers.hardware import hardware, tune_process
from voila.codec import FRAME, RATE, STRIDES, Codec, CodecConfig

SMALL = CodecConfig(8, 128, 256, 1, 32, 250, 256, 32)
LOUDNESS = 0.07  # the usual RMS of speech, where a network wants 1
CROP_FRAMES, BATCH_SIZE, COMMITMENT = 12, 8, 0.25


def fresh(config: CodecConfig) -> Codec:
    """Each convolution starts by keeping its input's scale. torch's default biases would swamp the signal."""
    codec = Codec(config)
    for conv in codec.modules():
        if isinstance(conv, nn.Conv1d | nn.ConvTranspose1d):
            taps = 2 if conv.transposed else conv.kernel_size[0]
            nn.init.normal_(conv.weight, std=0.9 * (conv.in_channels // conv.groups * taps) ** -0.5)
            if conv.bias is not None:
                nn.init.zeros_(conv.bias)
    first, last = codec.encoder.layers[0], codec.decoder.layers[-1]
    first.get_parameter("conv.weight").data /= LOUDNESS
    last.get_parameter("conv.weight").data *= LOUDNESS
    return codec


def reconstruction(made: Tensor, real: Tensor) -> Tensor:
    def log_spectrum(x: Tensor, size: int) -> Tensor:
        window = torch.hann_window(size, device=x.device)
        return (torch.stft(x, size, window=window, return_complex=True).abs() + 0.01).log()

    losses = [F.l1_loss(log_spectrum(made, n), log_spectrum(real, n)) for n in (128, 512, 2048)]
    return torch.stack(losses).mean()


def draw(corpus: Corpus, rng: random.Random) -> np.ndarray:
    row = corpus[rng.randrange(len(corpus))]
    with located(row.where):
        if not row.parts("audio"):
            raise InputError("the row has no clip")
        return rng.choice(row.parts("audio"))["clip"].at(RATE)


def crop(waveform: np.ndarray, rng: random.Random) -> np.ndarray:
    N = CROP_FRAMES * FRAME
    return np.pad(waveform, (0, N))[rng.randint(0, max(0, len(waveform) - N)) :][:N]


def objective(
    codec: Codec, to_teacher: nn.Linear, teacher: Encoder, crops: np.ndarray
) -> tuple[dict[str, Tensor], Tensor]:
    """(B, N) -> the three losses, and the codes (B, T, L)."""
    real = torch.from_numpy(crops).to(to_teacher.weight.device)
    latents = codec.analyse(real, {})
    # Each part gives its latents, its codes and its commitment loss.
    semantic, acoustic = (part(latents) for part in codec.quantizer.parts)
    with torch.no_grad():
        sounds = [torch.from_numpy(audio.resample(x, RATE, audio.RATE)) for x in crops]
        frames = torch.stack(teacher(sounds))
        wanted = frames.unflatten(1, (CROP_FRAMES, -1)).mean(2)  # 50 a second -> 12.5
        wanted = wanted - wanted.mean(0)  # what all clips share, such as the position, says nothing
    losses = {
        "reconstruction": reconstruction(codec.synthesise(semantic[0] + acoustic[0], {}), real),
        "commitment": COMMITMENT * (semantic[2] + acoustic[2]),
        "distillation": 1 - F.cosine_similarity(to_teacher(semantic[0]), wanted, dim=-1).mean(),
    }
    return losses, torch.cat([semantic[1], acoustic[1]], -1)


def fit(codec: Codec, teacher: Encoder, corpus: Corpus, steps: int, log: Path) -> None:
    rng, device = random.Random(0), hardware()[0]
    tune_process(device)
    to_teacher = nn.Linear(codec.config.hidden_size, teacher.width, bias=False)
    trained = nn.ModuleList([codec, to_teacher]).to(device)
    optimizer, recent = torch.optim.AdamW(trained.parameters(), betas=(0.8, 0.95)), list[Tensor]()
    teacher.to(device)
    size = codec.config.codebook_size
    with log.open("w", buffering=1) as file:
        for step in (bar := trange(1, steps + 1, mininterval=1)):
            crops = np.stack([crop(draw(corpus, rng), rng) for _ in range(BATCH_SIZE)])
            losses, codes = objective(codec, to_teacher, teacher, crops)
            torch.stack(list(losses.values())).sum().backward()
            nn.utils.clip_grad_norm_(trained.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = 2e-3 * min(step / 20, 1.02 - step / steps)
            optimizer.step()
            optimizer.zero_grad()
            recent = [*recent[-49:], codes.flatten(0, 1)]
            use = [len(level.unique()) / size for level in torch.cat(recent).T]
            figures = {name: loss.item() for name, loss in losses.items()}
            print(json.dumps({"step": step, **figures, "codebook_use": use}), file=file)
            shares = " ".join(f"{share:.0%}" for share in use)
            bar.set_postfix(figures | {"codebook use": shares}, refresh=False)


def save(codec: Codec, folder: Path) -> None:
    weights.write(codec.state_dict().items(), folder)
    config = {"model_type": "mimi", "upsampling_ratios": STRIDES[::-1]} | asdict(codec.config)
    config["format_version"] = FORMAT_VERSION
    (folder / "config.json").write_text(json.dumps(config, indent=1))


def main(corpus: Path, out: Path, /, steps: int = 1500, teacher: str = "openai/whisper-tiny") -> None:
    """Train a small codec into OUT, with its log in metrics.jsonl and a few clips before and after.

    Args:
        corpus: Any corpus with sound.
        out: The folder to make.
        steps: Each takes eight clips of a second.
        teacher: The Whisper model that the first level learns from.
    """
    # A run that was stopped leaves only its log, and may be started again.
    if steps < 1 or out.is_dir() and {*out.iterdir()} - {out / "metrics.jsonl"}:
        raise InputError(f"--steps must be positive, and {out} a new or empty folder")
    clips, folder = open_corpus(corpus), weights.fetch(teacher)
    whisper = Encoder(weights.read_config(folder))
    weights.fill(whisper.state_dict().items(), open_encoder(folder))
    torch.manual_seed(0)
    codec, rng = fresh(SMALL), random.Random(1)
    out.mkdir(parents=True, exist_ok=True)
    fit(codec, whisper, clips, steps, out / "metrics.jsonl")
    save(codec.eval(), out)
    for i in range(4):
        audio.write(out / f"{i}-original.flac", waveform := draw(clips, rng), RATE)
        audio.write(out / f"{i}-rebuilt.flac", codec.decode(codec.encode(waveform)), RATE)


if __name__ == "__main__":
    cli(main)
