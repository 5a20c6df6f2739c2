"""Sound files <-> waveforms, and waveforms -> the log-mel spectrogram that Whisper reads.

A waveform is float32, mono, 16,000 samples a second. The file libraries are imported where they are
used, so that a model also runs on a machine without them.

Shapes: N samples, F spectrogram columns, M mel bands.
"""

import functools
import io
import math
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from support.formats.config import InputError

RATE = 16_000
WINDOW = RATE * 25 // 1000  # each column of the spectrogram looks at 25 ms,
HOP = RATE * 10 // 1000  # and there is one every 10 ms
MAX_SECONDS = 3600
# FFmpeg also knows playlists, which open other files and URLs. Only these containers hold nothing but sound.
CONTAINERS = "wav,w64,flac,mp3,ogg,mov,matroska,aac,aiff,caf,au,nistsphere"
Blocks = Generator[tuple[np.ndarray, int], None, None]  # (N, channels) samples, and their rate


@dataclass(eq=False)
class Clip:
    """A stretch of sound: a file, a file's bytes or a waveform. Nothing is read until it is needed."""

    source: Path | bytes | np.ndarray = field(repr=False)
    offset: float = 0.0
    duration: float | None = None
    max_seconds: float = MAX_SECONDS  # a small file can unpack to hours, so decoding stops here

    @functools.cached_property
    def waveform(self) -> np.ndarray:
        return self.at(RATE)

    def at(self, rate: int) -> np.ndarray:
        if isinstance(self.source, np.ndarray):
            return resample(self.source.astype(np.float32, copy=False), RATE, rate)
        return read(self.source, self.offset, self.duration, self.max_seconds, rate)


def read(
    source: Path | bytes,
    offset: float = 0.0,
    duration: float | None = None,
    max_seconds: float = MAX_SECONDS,
    to_rate: int = RATE,
    stereo: bool = False,
) -> np.ndarray:
    """Decode `duration` seconds from `offset` on, whatever the format and rate: (N,), or with `stereo` (N, 2)."""
    name = str(source) if isinstance(source, Path) else "the audio"
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{name} not found")
    pieces, rate, count = [], RATE, 0
    with closing(decode(source, offset, name)) as blocks:
        for block, rate in blocks:
            pieces.append(block.astype(np.float32) if stereo else block.mean(1, dtype=np.float32))
            count += len(block)
            if count > min(math.inf if duration is None else duration, max_seconds) * rate:
                break
    seconds = min(count / rate, math.inf if duration is None else duration)
    if seconds > max_seconds:
        raise InputError(f"{name} is longer than {max_seconds:g} s; cut it into shorter clips")
    if not seconds:
        raise InputError(f"{name} holds no sound" + (f" after {offset:g} s" if offset else ""))
    if duration is not None and seconds < duration - 0.5:  # more than rounding explains
        raise InputError(f"{name} ends at {offset + seconds:.2f} s, before offset + duration = {offset + duration:g} s")
    if stereo and (channels := {piece.shape[1] for piece in pieces} - {2}):
        raise InputError(f"{name} has {min(channels)} channel(s), and must be stereo, with one speaker on each side")
    samples = np.concatenate(pieces)[: round(seconds * rate)]
    if not (np.abs(samples) <= 2**31).all():
        raise InputError(f"{name} is corrupt: some samples are not finite, or are far too large")
    waveform = resample(samples, rate, to_rate)
    return waveform if len(waveform) else np.zeros_like(samples[:1])


def decode(source: Path | bytes, offset: float, name: str) -> Blocks:
    import av
    import soundfile

    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
            decoder = decode_big_endian if file.read(4) == b"RIFX" else decode_any
            file.seek(0)
            yield from decoder(file, offset)
    except (av.FFmpegError, soundfile.LibsndfileError, OSError, ValueError, OverflowError) as error:
        cause = getattr(error, "strerror", None) or getattr(error, "error_string", error)
        raise InputError(f"{name} is empty, corrupt or not audio ({cause})") from None


def decode_any(file: BinaryIO, offset: float) -> Blocks:
    import av

    with av.open(file, "r", options={"format_whitelist": CONTAINERS}, metadata_errors="ignore") as container:
        if not container.streams.audio:
            raise ValueError("it has no sound track")
        stream, to_float, skip = container.streams.audio[0], av.AudioResampler(format="flt"), None
        if seek := offset > 1:  # land early: lossy decoders need a run-up
            container.seek(int((offset - 1) * av.time_base))
        # Now and then FFmpeg's FLAC parser hands over a piece of the last frame again, with no time. It is not sound.
        packets = (p for p in container.demux(stream) if p.pts is not None or container.format.name != "flac")
        frames = ((packet, frame) for packet in packets for frame in packet.decode())
        for packet, frame in frames:
            if skip is None:
                landed = (frame.time or 0) - (stream.start_time or 0) * (stream.time_base or 0) if seek else 0
                skip = round((offset - landed) * frame.sample_rate)
            if stream.codec_context.name == "pcm_f24le":
                # FFmpeg takes 24-bit integers in 4 bytes for floats. Windows puts them at the top, ALSA at the bottom.
                integers = np.frombuffer(bytes(packet), "<i4", frame.samples * frame.layout.nb_channels)
                samples = (integers << 8 if (integers & 0xFF).any() else integers) / 2**31
            else:
                samples = np.concatenate([piece.to_ndarray() for piece in to_float.resample(frame)], axis=1)
            yield samples.reshape(frame.samples, -1)[skip:], frame.sample_rate
            skip = max(skip - frame.samples, 0)


def decode_big_endian(file: BinaryIO, offset: float) -> Blocks:
    """The one kind of WAV that FFmpeg refuses."""
    import soundfile

    with soundfile.SoundFile(file) as sound:
        sound.seek(min(round(offset * sound.samplerate), sound.frames))
        for block in sound.blocks(2**14, always_2d=True):
            yield block, sound.samplerate


def write(path: Path, waveform: np.ndarray, rate: int = RATE) -> None:
    import soundfile

    soundfile.write(path, waveform.clip(-1, 1), rate)


def resample(waveform: np.ndarray, from_rate: float, to_rate: float) -> np.ndarray:
    if from_rate == to_rate:
        return waveform
    import soxr

    return soxr.resample(waveform, from_rate, to_rate)


def trim(waveform: np.ndarray) -> np.ndarray:
    """Drop the silence at both ends and set the peak, so that neither changes what a model hears (ours)."""
    margin = RATE // 10
    if not waveform.any():
        return np.zeros(2 * margin, np.float32)
    padded = np.pad(waveform / np.abs(waveform).max(), margin + WINDOW)
    total = np.cumsum(np.square(padded, dtype=np.float64))
    energy = total[WINDOW:] - total[:-WINDOW]
    loud = np.flatnonzero(energy > energy.max() * 1e-4)  # within 40 dB of the loudest moment
    return 0.5 * padded[loud[0] - margin + WINDOW // 2 : loud[-1] + margin + WINDOW // 2]


def pad(waveform: np.ndarray, lead_in: bool) -> np.ndarray:
    """At least one window long. With `lead_in`, as in the released model, 3 s of silence precede a clip under 2 s."""
    before = 3 * RATE if lead_in and len(waveform) < 2 * RATE else 0
    return np.pad(waveform, (before, max(0, WINDOW - len(waveform))))


@functools.cache
def mel_filters(bands: int) -> np.ndarray:
    """(M, WINDOW / 2 + 1) triangles of equal area on Slaney's scale: linear up to 1 kHz (mel 15), then logarithmic."""
    step = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(RATE / 2 / 1000) / step, bands + 2)
    edges = np.where(mels < 15, mels / 15, np.exp((mels - 15) * step))[:, None] * 1000
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    triangles = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(min=0)
    return (triangles * 2 / (high - low)).astype(np.float32)


def log_mel(waveform: Tensor, bands: int) -> Tensor:
    """(N,) -> (F, M), with F = N // HOP."""
    window = torch.hann_window(WINDOW, device=waveform.device)
    power = torch.view_as_real(torch.stft(waveform, WINDOW, HOP, window=window, return_complex=True)).square().sum(-1)
    with torch.autocast(waveform.device.type, enabled=False):
        mel = power[:, :-1].T @ torch.from_numpy(mel_filters(bands)).to(waveform.device).T
    mel = mel.clamp(min=1e-10).log10()
    return (mel.maximum(mel.max() - 8) + 4) / 4  # keep 80 dB, and scale to about [-1, 1]
