from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from support.formats.audio import RATE
from support.formats.config import InputError
from support.synthesis import tts

TEXT = "We all know a yellow lion."


def hertz(waveform):
    """The median pitch of the loud 50 ms frames, by autocorrelation."""
    frames = waveform[: len(waveform) // 800 * 800].reshape(-1, 800)
    loud = frames[frames.std(1) > 0.5 * frames.std(1).max()]
    return RATE / np.median([40 + np.correlate(frame, frame, "full")[799 + 40 : 799 + 260].argmax() for frame in loud])


@pytest.mark.parametrize("voice", ["espeak:en-us+f3", "piper:en_US-ljspeech-medium"])
def test_speed_and_pitch_each_change_their_own_thing(voice):
    plain, slow, high = (tts.speak(TEXT, voice, **how) for how in ({}, {"speed": 0.5}, {"pitch": 1.5}))
    assert plain.dtype == np.float32 and 1 < len(plain) / RATE < 3
    assert len(slow) > 1.3 * len(plain) and 0.7 < len(high) / len(plain) < 1.3
    assert hertz(high) > 1.15 * hertz(plain)


def test_espeak_voices_speak_even_from_many_threads():
    espeak = tts.speakers("espeak")
    with ThreadPoolExecutor(4) as threads:
        waveforms = list(threads.map(lambda voice: tts.speak("Hello\0 there", voice), espeak[::7]))
    assert len(espeak) > 500 and all(len(w) > RATE / 3 and np.abs(w).max() > 0.05 for w in waveforms)


def test_a_model_with_many_speakers_stands_for_each(monkeypatch):
    def synthesize(text, settings):
        return [SimpleNamespace(audio_float_array=np.full(5, settings.speaker_id, np.float32))]

    config = SimpleNamespace(num_speakers=3, length_scale=1.0, sample_rate=RATE)
    monkeypatch.setattr(tts, "load_piper", lambda name: SimpleNamespace(config=config, synthesize=synthesize))
    assert [tts.speak(TEXT, voice)[0] for voice in tts.speakers("piper:choir.onnx")] == [0, 1, 2]
    with pytest.raises(InputError, match="speakers 0 to 2"):
        tts.speak(TEXT, "piper:choir.onnx#3")


def test_only_an_english_voice_is_given_english_words(monkeypatch):
    dutch = SimpleNamespace(config=SimpleNamespace(espeak_voice="nl"))
    monkeypatch.setattr(tts, "load_piper", lambda name: dutch)
    for voice in ("espeak:nl+f3", "piper:de_DE-thorsten-low", "piper:en_mine.onnx#1", "openai:model/voice@URL"):
        assert tts.spell_for(voice, "15 & 2") == "15 & 2"
    for voice in ("espeak:en", "espeak:en-us+f3", "piper:en_GB-cori-high"):
        assert tts.spell_for(voice, "15 & 2") == "fifteen and two"


@pytest.mark.parametrize("voice", ["alloy", "espeak:zz", "espeak:en+nobody", "espeak:../en", "piper:x", "openai:x"])
def test_an_unknown_voice_is_refused(voice):
    with pytest.raises(InputError):
        tts.speak(TEXT, voice)
