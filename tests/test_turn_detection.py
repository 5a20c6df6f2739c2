import numpy as np
import pytest
from callers import silence, speech

import serve
from serve import TurnDetector
from support.formats import audio
from support.server import vad
from support.server.protocol import FORMATS, PCM, Detection, Refusal
from support.server.vad import AudioBuffer


def changes(frames, silence_ms=320):
    """One character for each frame: # is speech, - is doubtful, . is silence."""
    turns, detection = TurnDetector(AudioBuffer(PCM)), Detection(silence_duration_ms=silence_ms)
    steps = [turns.step({"#": 0.9, "-": 0.4, ".": 0.1}[frame], detection) for frame in frames]
    return [(i, change) for i, change in enumerate(steps) if change]


def test_a_turn_starts_pauses_and_stops():
    assert changes("..####............") == [(3, "started"), (8, "paused"), (15, "stopped")]


def test_speech_during_the_pause_resumes_the_same_turn():
    expected = [(1, "started"), (4, "paused"), (7, "resumed"), (10, "paused"), (17, "stopped")]
    assert changes("##.....#..........") == expected


def test_a_click_is_no_turn_and_a_short_gap_is_no_pause():
    assert changes(".#..#.---.") == []
    assert changes("##..##..#") == [(1, "started")]


def test_doubtful_frames_neither_start_a_silence_nor_end_one():
    assert changes("##------------") == [(1, "started")]
    assert changes("##.---------") == [(1, "started"), (4, "paused"), (11, "stopped")]


def test_a_silence_shorter_than_the_pause_stops_the_turn_directly():
    assert changes("##..", silence_ms=0) == [(1, "started"), (2, "stopped")]


def turns_in(sound, format, size):
    buffer, found = AudioBuffer(format), []
    detector = TurnDetector(buffer)
    for start in range(0, len(sound), size):
        buffer.append(sound[start : start + size])
        for change in detector.transitions(Detection()):
            if change == "stopped":
                found.append((buffer.start_ms, buffer.now_ms, buffer.clip(buffer.now_ms).waveform))
                buffer.drop(buffer.now_ms)
    return found


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_any_chunking_gives_the_same_turns_and_they_equal_the_audio_resampled_whole(format):
    """sglang-omni 1322 lost the second turn of an append, and pipecat 2070 resampled each chunk alone."""
    sound = 2 * (silence(500, format) + speech(format=format) + silence(900, format))
    whole = turns_in(sound, format, len(sound))
    assert len(whole) == 2
    for (start, end, heard), pieces in zip(whole, turns_in(sound, format, 333), strict=True):
        original = format.decode(sound[start * format.bytes_per_ms : end * format.bytes_per_ms])
        assert (start, end) == pieces[:2]
        assert np.array_equal(heard, pieces[2]) and np.array_equal(heard, audio.resample(original, format.rate, 16000))


def test_one_word_makes_a_turn_that_starts_before_the_word_does():
    """live-api-web-console 142."""
    [(start, end, _)] = turns_in(silence(1000) + speech("Yes.") + silence(900), PCM, 960)
    assert 600 < start < 1000 and end > 1000 + len(speech("Yes.")) / 48


@pytest.mark.parametrize(
    ("kind", "codes", "levels"),
    [("audio/pcmu", b"\xff\x80\x00\xef", [0, 32124, -32124, 132]), ("audio/pcma", b"\xd5\xaa\x2a", [8, 32256, -32256])],
)
def test_g711_has_the_levels_of_the_standard(kind, codes, levels):
    assert (FORMATS[kind].decode(codes) * 2**15).tolist() == levels


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_decoding_undoes_encoding_and_loud_sound_is_clipped(format):
    waveform = np.linspace(-1.5, 1.5, 301)
    assert np.allclose(format.decode(format.encode(waveform)), waveform.clip(-1, 1), atol=0.03)


def test_the_buffer_is_bounded_whether_the_caller_is_silent_endless_or_in_charge(monkeypatch):
    monkeypatch.setattr(vad, "MAX_AUDIO_SECONDS", 2)
    monkeypatch.setattr(serve, "MAX_AUDIO_SECONDS", 2)
    monkeypatch.setattr(serve, "IDLE_MS", 1000)
    buffer = AudioBuffer(PCM)
    buffer.append(silence(3200))
    assert not any(TurnDetector(buffer).transitions(Detection())) and len(buffer.buffer) == 48 * 1000
    lengths = [end - start for start, end, _ in turns_in(3 * speech() + silence(900), PCM, 960)]
    assert len(lengths) > 1 and max(lengths) <= 2000
    with pytest.raises(Refusal, match="commit or clear"):
        buffer.append(silence(1001), scored=False)
    assert len(buffer.buffer) == 48 * 1000
