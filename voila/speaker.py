"""A voice is a vector, made from about ten seconds of speech, and a library is a folder of them (Voila, 3.3).

    encoder.safetensors    the speaker encoder, unless every vector comes from an outside one
    NAME.json              one voice, as a list of numbers

Voila takes its vectors from WeSpeaker. Ours is a small network of the same kind: convolutions over the spectrogram,
then their mean and spread over time, which forgets what was said. It learns by naming the speakers of a corpus.

Shapes: B clips, F spectrogram columns, M mel bands, E the voice's width.
"""

import functools
import json
import re
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor, nn
from tqdm import trange

from support.formats import audio, weights
from support.formats.config import InputError, cli, located, replacing
from support.formats.conversation import from_json
from support.formats.corpora import open_corpus

BANDS, CHANNELS, WIDTH = 64, 128, 64
SHORTEST_S = 3.0  # of speech in a reference
STEPS, COLUMNS, CLIPS_EACH = 1500, 128, 200  # training: steps, crop length, clips per speaker
Vector = tuple[float, ...]


class SpeakerEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.Sequential()
        for inputs, kernel, stride in (BANDS, 5, 2), (CHANNELS, 3, 2), (CHANNELS, 3, 1):
            self.convs.extend([nn.Conv1d(inputs, CHANNELS, kernel, stride), nn.ReLU()])
        self.out = nn.Linear(2 * CHANNELS, WIDTH)

    def forward(self, mel: Tensor) -> Tensor:
        """(B, F, M) -> (B, E), of length 1."""
        x = self.convs(4 * (mel - mel.mean((1, 2), keepdim=True)).mT)
        return F.normalize(self.out(torch.cat([x.mean(2), (x.var(2) + 1e-5).sqrt()], 1)))


def speech_columns(waveform: np.ndarray) -> Tensor:
    """(F, M), without the pauses: the columns within 30 dB of the loud ones, and above a whisper."""
    waveform = np.pad(waveform, (0, audio.WINDOW))
    mel = audio.log_mel(torch.from_numpy(waveform), BANDS)
    level = np.square(waveform[: len(mel) * audio.HOP]).reshape(len(mel), -1).mean(1)
    return mel[torch.from_numpy(level > max(np.quantile(level, 0.99) * 1e-3, 1e-6))]


def learn(corpus: Path, steps: int) -> SpeakerEncoder:
    """Each speaker has a direction, and a crop must be nearer to its own than to any other, by a margin."""
    clips: dict[str, list[Tensor]] = {}
    for row in open_corpus(corpus):
        with located(row.where):
            if not (row.speaker and row.parts("audio")):
                raise InputError('the speaker encoder learns from clips that name their "speaker"')
            if len(own := clips.setdefault(row.speaker, [])) < CLIPS_EACH:
                own.append(speech_columns(row.parts("audio")[0]["clip"].waveform).half())
    speech = [mel for own in clips.values() if len(mel := torch.cat(own)) > COLUMNS]
    if len(speech) < 2:
        raise InputError(f"{corpus} needs two speakers or more, each with some seconds of speech")
    torch.manual_seed(0)
    encoder, directions = SpeakerEncoder(), nn.Parameter(torch.randn(len(speech), WIDTH))
    optimizer = torch.optim.AdamW([*encoder.parameters(), directions])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps)
    for _ in trange(steps, desc="speaker encoder", mininterval=1):
        who = torch.randint(len(speech), (48,))
        starts = [torch.randint(len(speech[i]) - COLUMNS, ()) for i in who]
        crops = torch.stack([speech[i][start:][:COLUMNS] for i, start in zip(who, starts)])
        cosines = encoder(crops.float()) @ F.normalize(directions).T
        F.cross_entropy(20 * (cosines - 0.2 * F.one_hot(who, len(speech))), who).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return encoder


def as_vector(numbers: Any) -> Vector:
    listed = isinstance(numbers, list) and all(type(x) in (int, float) and abs(x) < 1e30 for x in numbers)
    if not (listed and any(numbers)):
        raise InputError("a voice must be a list of finite numbers, not all zero")
    return tuple((np.array(numbers, float) / np.linalg.norm(np.array(numbers, float))).tolist())


class Library:
    def __init__(self, folder: Path) -> None:
        self.folder, self.saved = folder, functools.lru_cache(4096)(self.read)

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.json"))

    def path(self, name: str) -> Path:
        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise InputError(f"a voice's name has only letters, digits, _ and -, unlike {name!r:.80}")
        return self.folder / f"{name}.json"

    def read(self, name: str) -> Vector:
        if not self.path(name).is_file():
            raise InputError(f"there is no voice {name!r}; there are: {', '.join(self.names()[:20]) or 'none'}")
        return self.make(self.path(name))

    def make(self, source: Path) -> Vector:
        """From a recording, or from a .json file that holds a vector."""
        if source.suffix.lower() == ".json":
            with located(str(source)):
                return as_vector(from_json(source.read_text("utf-8-sig", "replace")))
        return self.measure(audio.read(source), str(source))

    def measure(self, waveform: np.ndarray, name: str) -> Vector:
        mel = speech_columns(waveform)
        if (seconds := len(mel) * audio.HOP / audio.RATE) < SHORTEST_S:
            found = f"has {seconds:.1f} s of speech" if seconds else "is silent"
            raise InputError(f"{name} {found}; a voice needs {SHORTEST_S:g} s at least, and is best with ten")
        if not (self.folder / "encoder.safetensors").exists():
            raise InputError(f"{self.folder} has no speaker encoder, so it takes only vectors, in .json files")
        encoder = SpeakerEncoder().requires_grad_(False)
        weights.fill(encoder.state_dict().items(), weights.open_tensors(self.folder))
        return as_vector(encoder(mel[None])[0].tolist())

    def add(self, name: str, source: Path) -> None:
        vector, path = self.make(source), self.path(name)
        if path.exists():
            raise InputError(f"{path} exists already; remove it, or choose another name")
        if (others := self.names()) and len(vector) != (width := len(self.saved(others[0]))):
            raise InputError(f"{source} gives {len(vector)} numbers, and the voices in {self.folder} have {width}")
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(vector))

    def train(self, corpus: Path, steps: int = STEPS) -> None:
        if (self.folder / "encoder.safetensors").exists() or self.names():
            raise InputError(f"{self.folder} is a library already, and a new encoder would not match its voices")
        self.folder.mkdir(parents=True, exist_ok=True)
        with replacing(self.folder / "encoder.safetensors") as scratch:
            save_file(learn(corpus, steps).state_dict(), scratch)
            scratch.chmod(self.folder.stat().st_mode & 0o666)


def main(action: Literal["add", "train"], library: Path, source: Path, /, name: str = "") -> None:
    """Add a voice to a library, or start a library by training its speaker encoder.

    Args:
        action: What to do.
        library: The folder. A model's own is MODEL/voices.
        source: To add: ten seconds of speech, or a .json vector. To train: a corpus whose rows name their speaker.
        name: The new voice's name. By default, its file's.
    """
    if action == "train":
        return Library(library).train(source)
    Library(library).add(name or source.stem, source)
    print(f"{library} now has the voice {name or source.stem}")


if __name__ == "__main__":
    cli(main)
