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
        channels = av.AudioLayout(layout).nb_channels
        frame = av.AudioFrame.from_ndarray(np.tile(sweep(5, rate), (channels, 1)), "fltp", layout)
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


def test_real_files_agree_with_libsndfile(shared, monkeypatch):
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
            with monkeypatch.context() as patch:  # and so does FFmpeg, which reads them when they are damaged
                patch.setattr(audio.Decoder, "with_soundfile", lambda self: None)
                if path.read_bytes()[:4] != b"RIFX":
                    np.testing.assert_allclose(audio.read(path), waveform, atol=1e-3, err_msg=path.name)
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


def saved(samples, kind, subtype=None):
    soundfile.write(file := io.BytesIO(), samples, RATE, subtype, format=kind)
    return file.getvalue()


def noisy(seconds):
    """It does not compress, so each part of the file holds the same share of the sound."""
    return sweep(seconds, RATE) + np.random.default_rng(0).normal(0, 0.05, seconds * RATE).astype(np.float32)


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "MP3", "OGG"])
def test_a_sound_file_of_a_common_kind_needs_no_ffmpeg(kind, monkeypatch):
    data = saved(noisy(5), kind)
    monkeypatch.setattr(audio.Decoder, "with_soundfile", lambda self: None)
    by_ffmpeg = audio.read(data)
    monkeypatch.undo()
    monkeypatch.delattr(av, "open")
    np.testing.assert_allclose(audio.read(data), by_ffmpeg, atol=1e-4)


@pytest.mark.parametrize("kind", ["WAV", "RF64", "W64", "AIFF", "AU", "NIST", "FLAC", "MP3", "OGG"])
def test_half_a_file_is_refused_but_a_stretch_before_the_cut_is_read(kind):
    data = saved(noisy(8), kind)
    with pytest.raises(InputError, match="cut short"):
        audio.read(data[: len(data) // 2])
    np.testing.assert_allclose(audio.read(data[: len(data) // 2], 0.5, 1), audio.read(data, 0.5, 1), atol=1e-4)


def test_a_title_that_is_not_utf8_does_not_matter(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.aiff", "w", RATE, 1) as file:
        file.title = "cafe au lait"
        file.write(sweep(1, RATE))
    data = (tmp_path / "a.aiff").read_bytes()
    latin1 = data.replace(b"cafe", "café".encode("latin-1"))
    assert latin1 != data and np.array_equal(audio.read(latin1), audio.read(data))


def test_half_a_webm_is_refused(tmp_path):
    encode(path := tmp_path / "a.webm", "libopus", 48000, "mono")
    with pytest.raises(InputError, match="cut short"):
        audio.read(path.read_bytes()[: path.stat().st_size // 2])


@pytest.mark.parametrize("size", [0, 0x7FFFF000, 0xFFFFFFFF])
def test_a_wav_that_was_written_to_a_pipe_is_whole(size):
    data = saved(sweep(1, RATE), "WAV")
    piped = data[:4] + struct.pack("<I", size) + data[8:40] + struct.pack("<I", size) + data[44:]
    np.testing.assert_array_equal(audio.read(piped), audio.read(data))


@pytest.mark.parametrize(
    "suffix, codec", [("mp3", "libmp3lame"), ("m4a", "aac"), ("aac", "aac"), ("flac", "flac"), ("opus", "libopus")]
)
def test_a_bad_packet_costs_only_itself(tmp_path, suffix, codec):
    encode(path := tmp_path / f"a.{suffix}", codec, 48000, "mono")
    data, whole = path.read_bytes(), audio.read(path)
    middle = len(data) // 2
    heard = audio.read(data[:middle] + b"\xaa" * 100 + data[middle + 100 :])
    assert len(whole) - len(heard) <= {"opus": 1, "flac": 0.5}.get(suffix, 0.25) * RATE  # a page; a few frames
    np.testing.assert_allclose(heard[: RATE // 2], whole[: RATE // 2], atol=1e-2)
    one_sample = np.abs(np.diff(whole)).max()  # a lost packet need not be a whole number of samples at 16 kHz
    np.testing.assert_allclose(heard[-RATE // 2 :], whole[-RATE // 2 :], atol=one_sample)
    assert abs(len(audio.read(data + b"a tag " * 3000)) - len(whole)) < RATE / 10


def test_files_that_libsndfile_would_end_early_are_read_to_the_end():
    loud_then_silent = saved(noisy(6) * (np.arange(6 * RATE) < RATE), "MP3")
    no_header = loud_then_silent[loud_then_silent.index(b"\xff\xf3", 100) :]  # so the length is a guess
    joined = [2 * saved(noisy(3), kind) for kind in ("MP3", "OGG")]
    for data in (no_header, *joined):
        assert len(audio.read(data)) / RATE == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize(
    "gains, heard", [([1, -1], 1), ([-0.8, 1], 1), ([1, -1, 0.1], 1), ([1, 0], 0.5), ([1, 0.5], 0.75), ([0, 0], 0)]
)
def test_channels_are_averaged_unless_they_cancel(gains, heard):
    data = saved(np.outer(sweep(1, RATE), gains), "WAV", "FLOAT")
    np.testing.assert_allclose(audio.read(data), heard * sweep(1, RATE), atol=1e-6)


@pytest.mark.parametrize("kind", ["FLAC", "MP3", "AIFF"])
def test_a_long_clip_is_refused_by_its_header(kind, monkeypatch):
    data = saved(sweep(5, RATE), kind)
    monkeypatch.delattr(audio, "sound_blocks")
    monkeypatch.delattr(soundfile.SoundFile, "read")
    with pytest.raises(InputError, match="longer than 4 s"):
        audio.read(data, max_seconds=4)


@pytest.mark.parametrize("kind, step", [("WAV", "check_length"), ("AIFF", "check_whole")])
def test_a_bug_of_ours_is_not_blamed_on_the_file(kind, step, monkeypatch):
    monkeypatch.setattr(audio.Decoder, step, lambda *_: int("a bug"))
    with pytest.raises(ValueError, match="^invalid literal"):
        audio.read(saved(sweep(1, RATE), kind))
