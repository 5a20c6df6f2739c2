"""Sound files <-> waveforms, and waveforms -> the log-mel spectrogram that Whisper reads.

A waveform is float32, mono, 16,000 samples a second. The file libraries are imported where they are
used, so that a model also runs on a machine without them.

Shapes: N samples, C channels, F spectrogram columns, M mel bands.
"""

import functools
import io
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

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
SOUND_SUFFIX = r"\.(?i:wav|flac|mp3|ogg|oga|opus|m4a|mp4|aac|webm|aiff?|caf|au|sph)\b"
Decoded = tuple[np.ndarray, int]  # (N, C) samples, and their rate


class TooLong(InputError):
    """A clip is longer than its caller allows."""


@dataclass(eq=False)
class Clip:
    """A stretch of sound: a file, a file's bytes or a waveform. Nothing is read until it is needed."""

    source: Path | bytes | np.ndarray = field(repr=False)
    offset: float = 0.0
    duration: float | None = None
    max_seconds: float = MAX_SECONDS  # a small file can unpack to hours, so decoding stops here
    listed_seconds: float = 0.0  # how long a manifest says that the whole file is
    key: int = 0  # in training, the name under which its frames may be cached

    @functools.cached_property
    def waveform(self) -> np.ndarray:
        return self.at(RATE)

    def at(self, rate: int) -> np.ndarray:
        if isinstance(self.source, np.ndarray):
            return resample(self.source.astype(np.float32, copy=False), RATE, rate)
        return read(self.source, self.offset, self.duration, self.max_seconds, rate, listed_seconds=self.listed_seconds)


def read(
    source: Path | bytes,
    offset: float = 0.0,
    duration: float | None = None,
    max_seconds: float = MAX_SECONDS,
    to_rate: int = RATE,
    stereo: bool = False,
    listed_seconds: float = 0.0,
) -> np.ndarray:
    """Decode `duration` seconds from `offset` on, whatever the format and rate: (N,), or with `stereo` (N, 2)."""
    name = str(source) if isinstance(source, Path) else "the audio"
    if isinstance(source, Path) and not source.is_file():
        raise InputError(f"{name} not found")
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        samples, rate = Decoder(file, name, offset, math.inf if duration is None else duration, max_seconds).samples()
    seconds = len(samples) / rate
    if not seconds:
        raise InputError(f"{name} holds no sound" + (f" after {offset:g} s" if offset else ""))
    if seconds < (duration or listed_seconds) - 0.5:  # more than rounding explains
        end = offset + (duration or listed_seconds)
        raise InputError(f"{name} ends at {offset + seconds:.2f} s, but by its row's duration it runs to {end:g} s")
    if stereo and samples.shape[1] != 2:
        raise InputError(f"{name} has {samples.shape[1]} channel(s), and must be stereo, with one speaker on each side")
    if not -(2**31) <= samples.min() <= samples.max() <= 2**31:
        raise InputError(f"{name} is corrupt: some samples are not finite, or are far too large")
    samples = samples if stereo else to_mono(samples)
    waveform = resample(samples, rate, to_rate)
    return waveform if len(waveform) else np.zeros_like(samples[:1])


def to_mono(samples: np.ndarray) -> np.ndarray:
    """(N, C) -> (N,): the mean. A channel that was wired backwards cancels the others, and then the loudest is used."""
    if samples.shape[1] == 1:
        return samples[:, 0]
    total = sum(samples.T[1:], samples.T[0])
    powers = [channel.var() for channel in samples.T]
    if total.var() < sum(powers) / 4:  # the powers of unrelated channels would add up
        return samples[:, np.argmax(powers)].copy()
    return total / samples.shape[1]


@dataclass
class Decoder:
    """One reading of a stretch of a file. soundfile is several times faster; FFmpeg reads more, and survives damage."""

    file: BinaryIO
    name: str
    offset: float
    duration: float  # infinite, for all the rest
    max_seconds: float
    expected: float = 0.0  # the file's length in seconds, by soundfile

    def check_length(self, seconds_left: float) -> None:
        if min(seconds_left, self.duration) > self.max_seconds:
            raise TooLong(f"{self.name} is longer than {self.max_seconds:g} s; cut it into shorter clips")

    def check_whole(self, end: float, stated: float) -> None:
        """Half a file must not pass with its whole transcript. A stretch that lies before the cut is sound."""
        if falls_short(end, min(stated, self.offset + self.duration)):
            raise InputError(f"{self.name} is cut short: it ends at {end:.2f} s, and its header says {stated:.2f} s")

    def check_last_page(self) -> None:
        """Ogg states no length. But each page states its own, in a table of bytes, and a cut leaves half a page."""
        size = self.file.seek(0, io.SEEK_END)
        self.file.seek(max(0, size - 2**16))  # no page is longer
        page = self.file.read().rpartition(b"OggS\0")[2]  # 21 more bytes of header, the table's size, the table
        table_size = sum(page[21:22])
        if len(page) < 22 + table_size + sum(page[22 : 22 + table_size]):
            raise InputError(f"{self.name} is cut short: it ends in the middle of an Ogg page")

    def samples(self) -> Decoded:
        if self.file.read(4) == b"OggS" and self.duration == math.inf:
            self.check_last_page()
        return self.with_soundfile() or self.with_ffmpeg()

    def with_soundfile(self) -> Decoded | None:
        """None, unless the samples are sure to be right."""
        import soundfile

        self.file.seek(0)
        with suppress(soundfile.LibsndfileError), soundfile.SoundFile(self.file) as sound:
            rate, log = sound.samplerate, sound.extra_info
            seconds = self.expected = sound.frames / rate
            # Both libraries shorten a WAV's length to fit the file; only the log keeps the header's. A WAV that was
            # written to a pipe has a huge number there, which means nothing.
            if sizes := re.search(
                r"^(?:data|riff|  Riff size) : (\d{1,9}) \(should be ([1-9]\d*)\)", log, re.MULTILINE
            ):
                self.check_whole(seconds, seconds * int(sizes[1]) / int(sizes[2]))

            lossy = sound.format in ("MP3", "OGG")
            if not (sound.format in ("WAV", "WAVEX", "FLAC") or lossy and not self.offset):  # lossy seeks are inexact
                return None
            if not 0 < sound.frames < 2**36 or "hole" in log:  # it does not know its length, or has lost a page
                return None
            if re.search(rf"Block Align +: {4 * sound.channels}\s+Bit Width +: 24", log):  # 24 bits in 4 bytes
                return None
            wanted = max(0, min(seconds - self.offset, self.duration))
            if sound.format == "MP3" and wanted > self.max_seconds:  # its length may be a guess from the first packet
                return None
            self.check_length(wanted)
            if self.offset:
                sound.seek(min(round(self.offset * rate), sound.frames))
            samples = sound.read(round(wanted * rate), "float32", always_2d=True)  # at once: MP3 clicks between reads
            # libsndfile stops at the length that it expects, which is too soon for joined files and for some MP3s.
            stopped_early = lossy and wanted < self.duration and len(self.file.read(256)) == 256  # a tag takes 128
            if not (falls_short(len(samples) / rate, wanted) or stopped_early):
                return samples, rate
        return None

    def with_ffmpeg(self) -> Decoded:
        import av

        self.file.seek(0)
        try:
            with av.open(self.file, "r", options={"format_whitelist": CONTAINERS}) as media:
                if not media.streams.audio:
                    raise InputError(f"{self.name} has no sound track")
                return self.gather(media)
        except (av.FFmpegError, OSError) as error:
            raise InputError(f"{self.name} is empty, corrupt or not audio ({error.strerror})") from None

    def gather(self, media: Any) -> Decoded:
        stated = self.stated_seconds(media)
        self.check_length(stated - self.offset)
        if self.offset >= (stated or math.inf) or self.offset > 2**31:
            return np.zeros((0, 1), np.float32), RATE
        if seek := self.offset > 1:  # land early: lossy decoders need a run-up
            media.seek(round((self.offset - 1) * 1e6))  # in microseconds
        blocks: list[np.ndarray] = []
        rate, start, end, count = RATE, 0.0, 0.0, 0
        for block, rate, time in sound_blocks(media):
            if not blocks and seek:
                start = time
            blocks.append(block)
            count += len(block)
            end = max(start + count / rate, time + len(block) / rate)  # the clock runs on over lost packets
            self.check_length(start + count / rate - self.offset)
            if start + count / rate > self.offset + self.duration:
                break
        self.check_whole(end, stated)
        if (lost := end - start - count / rate) > max(0.3, (end - start) / 4):
            raise InputError(f"{self.name} is corrupt: {lost:.2f} s of it cannot be decoded")
        samples = np.concatenate(blocks or [np.zeros((0, 1), np.float32)])
        samples = samples[max(0, round((self.offset - start) * rate)) :]
        return samples[: round(min(self.duration * rate, len(samples)))], rate

    def stated_seconds(self, media: Any) -> float:
        """The length in the file's header, or 0. Where there is none, FFmpeg offers a guess from the file's size."""
        stream, kind = media.streams.audio[0], media.format.name
        if kind == "mp3":  # only the encoder's own header gives a start, and it gives the length too
            return self.expected if stream.start_time else 0
        if "matroska" in kind:  # its one length is that of its longest track
            return (media.duration or 0) / 1e6 if len(media.streams) == 1 and not stream.duration else 0
        return 0 if kind in ("aac", "caf", "wav", "w64") else float((stream.duration or 0) * stream.time_base)


def falls_short(seconds: float, expected: float) -> bool:
    """By more than a packet or two."""
    return seconds < expected - min(0.3, expected / 5)


def sound_blocks(media: Any) -> Iterator[tuple[np.ndarray, int, float]]:
    """Each packet's (N, C) samples, their rate and their time. A bad packet is skipped, as a player skips it."""
    import av

    stream, first, converters = media.streams.audio[0], None, {}
    origin = float((stream.start_time or 0) * stream.time_base)
    for packet in media.demux(stream):
        if packet.pts is None and media.format.name == "flac":
            continue  # now and then FFmpeg's parser hands over a piece of the last frame again
        try:
            frames = packet.decode()
        except av.FFmpegError:
            continue
        for frame in frames:
            first = first or frame
            form = (frame.format.name, frame.layout.name, frame.sample_rate)  # joined files may differ in these
            if form not in converters:
                converters[form] = av.AudioResampler("flt", first.layout, first.sample_rate)
            pieces: list[np.ndarray]
            if stream.codec_context.name == "pcm_f24le":
                # FFmpeg takes 24-bit integers in 4 bytes for floats. Windows puts them at the top, ALSA at the bottom.
                integers = np.frombuffer(bytes(packet), "<i4", frame.samples * frame.layout.nb_channels)
                pieces = [(integers << 8 if (integers & 0xFF).any() else integers).astype(np.float32) / 2**31]
            else:
                pieces = [piece.to_ndarray() for piece in converters[form].resample(frame)]
            for piece in pieces:
                yield piece.reshape(-1, first.layout.nb_channels), first.sample_rate, (frame.time or 0) - origin


def write(path: Path, waveform: np.ndarray, rate: int = RATE) -> None:
    import soundfile

    # Python writes the bytes: on a full disk libsndfile names no cause, or cuts the file short and says nothing.
    soundfile.write(encoded := io.BytesIO(), waveform.clip(-1, 1), rate, format=Path(path).suffix[1:])
    Path(path).write_bytes(encoded.getvalue())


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
    spectra = torch.stft(waveform, WINDOW, HOP, window=window, return_complex=True)[:, :-1].T
    mel = log_power(spectra, bands)
    return scale_to_peak(mel, mel.max())


def log_power(spectra: Tensor, bands: int) -> Tensor:
    """(F, WINDOW / 2 + 1) complex numbers -> (F, M), the logarithm of the power in each band."""
    power = spectra.real.square() + spectra.imag.square()
    with torch.autocast(spectra.device.type, enabled=False):
        mel = power @ torch.from_numpy(mel_filters(bands)).to(spectra.device).T
    return mel.clamp(min=1e-10).log10()


def scale_to_peak(mel: Tensor, peak: Tensor) -> Tensor:
    return (mel.maximum(peak - 8) + 4) / 4  # keep 80 dB, and scale to about [-1, 1]
