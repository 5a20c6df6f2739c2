import io
import struct

import av
import numpy as np
import pytest
import soundfile
from conftest import ROOT

from support.formats import audio
from support.formats.audio import RATE, Clip
from support.formats.config import InputError


def sweep(seconds, rate):
    """A rising tone: no stretch of it looks like another, so a wrong offset shows."""
    t = np.arange(int(seconds * rate)) / rate
    return (0.5 * np.sin(2 * np.pi * (100 * t + 30 * t**2))).astype(np.float32)


def encode(path, codec, rate, layout):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.tile(sweep(5, rate), (stream.channels, 1)), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux(stream.encode(frame) + stream.encode(None))


@pytest.mark.parametrize(
    "suffix, codec, rate, layout",
    [
        ("wav", "pcm_s24le", 44100, "5.1"),
        ("flac", "flac", 8000, "mono"),
        ("mp3", "libmp3lame", 32000, "stereo"),
        ("opus", "libopus", 48000, "mono"),
        ("m4a", "aac", 44100, "stereo"),
        ("webm", "libopus", 48000, "stereo"),
    ],
)
def test_a_stretch_of_a_file_equals_that_stretch_of_the_whole(tmp_path, suffix, codec, rate, layout):
    encode(path := tmp_path / f"sweep.{suffix}", codec, rate, layout)
    whole = audio.read(path)
    assert whole.dtype == np.float32 and abs(len(whole) - 5 * RATE) < 500
    assert np.abs(whole[: 4 * RATE] - sweep(4, RATE)).mean() < 0.02
    for offset in (0.25, 3.5):
        stretch, start = audio.read(path.read_bytes(), offset, 1.0), int(offset * RATE)
        slack = 16 if suffix == "webm" else 0  # its timestamps are whole milliseconds
        gaps = [np.abs(stretch - whole[start + lag :][:RATE]).mean() for lag in range(-slack, slack + 1)]
        assert min(gaps) < 0.02


def test_real_files_agree_with_libsndfile(shared):
    compared = 0
    for path in (shared / "formats/audio").glob("*/*.*"):
        if path.suffix == ".txt":
            continue
        waveform = audio.read(path)
        assert waveform.dtype == np.float32 and len(waveform)
        if (
            path.suffix in (".wav", ".flac", ".mp3", ".ogg", ".sph")
            and "4byte-" not in path.name
            and "45" not in path.name
        ):
            samples, rate = soundfile.read(path, dtype="float32", always_2d=True)
            expected = audio.resample(samples.mean(1), rate, RATE)
            np.testing.assert_allclose(waveform[: len(expected)], expected, atol=1e-3, err_msg=path.name)
            compared += 1
    assert compared > 20


def test_a_flac_whose_last_frame_ffmpeg_repeats_is_read_whole():
    path = ROOT / "tests/digit.flac"  # one of synth.py's
    np.testing.assert_array_equal(audio.read(path), soundfile.read(path, dtype="float32")[0])


@pytest.mark.parametrize("shift", [0, 8])
def test_24_bits_in_4_bytes_are_integers(shift):
    data = (np.round(sweep(0.1, RATE) * 2**23).astype("<i4") << shift).tobytes()
    header = struct.pack("<4sI4s4sIHHIIHH", b"RIFF", 36 + len(data), b"WAVE", b"fmt ", 16, 1, 1, RATE, 4 * RATE, 4, 24)
    waveform = audio.read(header + struct.pack("<4sI", b"data", len(data)) + data)
    np.testing.assert_allclose(waveform, sweep(0.1, RATE), atol=1e-6)


def test_big_endian_wav_is_read_from_an_offset():
    soundfile.write(file := io.BytesIO(), sweep(3, RATE), RATE, "FLOAT", "BIG", "WAV")
    np.testing.assert_array_equal(audio.read(file.getvalue(), 2, 0.5), sweep(3, RATE)[2 * RATE :][: RATE // 2])


def test_bad_audio_is_refused_with_its_cause(tmp_path):
    audio.write(path := tmp_path / "a.flac", sweep(3, RATE))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.flac\n")
    soundfile.write(tmp_path / "nan.wav", np.full(99, np.nan), RATE, "FLOAT")
    for clip, cause in [
        (Clip(tmp_path / "gone.wav"), "gone.wav not found"),
        (Clip(b""), "empty, corrupt or not audio"),
        (Clip(b"RIFX and then nothing"), "empty, corrupt or not audio"),
        (Clip(tmp_path / "list.wav"), "not audio"),
        (Clip(tmp_path / "nan.wav"), "not finite"),
        (Clip(path, 9.0), "no sound after 9 s"),
        (Clip(path, 2.0, 5.0), "ends at 3.00 s"),
        (Clip(path, max_seconds=2), "longer than 2 s"),
    ]:
        with pytest.raises(InputError, match=cause):
            _ = clip.waveform
    assert len(Clip(path, 1.0, 2.0, max_seconds=2).waveform) == 2 * RATE
