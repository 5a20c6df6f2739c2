"""Text -> speech, in a voice that one string names.

    espeak:en-us+f3                       an accent and a variant: robotic, but many voices, and very fast
    espeak:nl+*                           every variant of one language or accent
    piper:en_US-john-medium               neural; a name in rhasspy/piper-voices, or the path of an .onnx file
    piper:en_US-libritts_r-medium#17      one speaker of a model that has many
    openai:MODEL/VOICE@https://HOST/v1    a model and a voice at any OpenAI-compatible address

Each engine loads once in a process and uses one thread, so a pool of processes fills the cores.
"""

import ctypes
import functools
import itertools
import json
import math
import os
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from support.formats import audio, endpoint
from support.formats.config import InputError
from support.synthesis import spoken

BRITISH = ("en", "en-gb-x-rp", "en-gb-scotland", "en-gb-x-gbclan", "en-gb-x-gbcwmd")
ACCENTS = ("en-us", "en-us-nyc", *BRITISH, "en-029")  # 029 is the Caribbean
EFFECTS = re.compile(r"robo|whisper|demonic|ricishay|fast| ", re.IGNORECASE)  # unlike a person
COMMANDS = re.compile(r"[\x00-\x1f\[\]]")  # the engines take these for commands and phonemes
PIPER_VOICES = ("en_US-ljspeech-medium", "en_US-john-medium", "en_GB-cori-high")
ESPEAK_CODES = {"zh": "cmn", "no": "nb"}  # where they differ from Whisper's
ESPEAK_LOCK = threading.Lock()  # the library keeps its voice and its output in globals


def voices() -> list[str]:
    """The English voices that need no setting up. Piper's are downloaded when they first speak."""
    espeak = [voice for accent in ACCENTS for voice in speakers(f"espeak:{accent}+*")]
    return espeak + [f"piper:{name}" for name in PIPER_VOICES]


def speakers(name: str) -> list[str]:
    """The voices that `name` stands for: "espeak", "piper", every speaker of one Piper model, or just itself."""
    if name in ("espeak", "piper"):
        return [voice for voice in voices() if voice.startswith(name)]
    if name.startswith("espeak:") and name.endswith("+*"):
        return [name[:-1] + variant for variant in espeak_variants() if not EFFECTS.search(variant)]
    if name.startswith("piper:") and "#" not in name:
        count = load_piper(name.removeprefix("piper:")).config.num_speakers
        return [f"{name}#{speaker}" for speaker in range(count)] if count > 1 else [name]
    return [name]


def language_of(voice: str) -> str | None:
    """Whisper's code for the voice's language. A voice at an endpoint has none: it follows the text."""
    engine, _, name = voice.partition(":")
    if engine not in ("espeak", "piper"):
        return None
    if ".onnx" in name:
        name = load_piper(name.partition("#")[0]).config.espeak_voice
    code = re.split("[-_+]", name.lower())[0] or "en"
    return {theirs: ours for ours, theirs in ESPEAK_CODES.items()}.get(code, code)


def match_language(names: tuple[str, ...], language: str) -> tuple[tuple[str, ...], str]:
    """Voices and a language that agree. With no language, it is the voices' own."""
    language = language or next(filter(None, map(language_of, names)), "en")
    if language != "en":
        every_variant = f"espeak:{ESPEAK_CODES.get(language, language)}+*"
        names = tuple(every_variant if name == "espeak" else name for name in names)
    for name in names:
        if language_of(name) not in (None, language):
            raise InputError(f"{name} does not speak {language}; see --voices and --language")
    return names, language


def spell_for(voice: str, text: str) -> str:
    """The rules are for English. Any other voice reads numbers by its own."""
    return spoken.spell(text) if language_of(voice) == "en" else text


def split_voices() -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Voices for training and for testing. One Piper voice and a tenth of espeak's variants are never trained on."""
    espeak, (*piper, test_piper) = speakers("espeak"), speakers("piper")
    held_out = sorted({voice.partition("+")[2] for voice in espeak})[::10]
    test = [voice for voice in espeak if voice.partition("+")[2] in held_out]
    training = [voice for voice in espeak if voice not in test]
    # Piper sounds more human, and is a hundred times slower: it gets about one sentence in seven.
    return (*training, *piper * (len(training) // 12)), (*test, *[test_piper] * (len(test) // 10))


def speak(
    text: str, voice: str, speed: float = 1.0, pitch: float = 1.0, rate: int = audio.RATE, steady: bool = False
) -> np.ndarray:
    """`speed` and `pitch` multiply the voice's own. Text with nothing to say gives silence, perhaps of no length.

    Piper reads a text differently each time, unless it is to be `steady`.
    """
    engine, _, name = voice.partition(":")
    piper = functools.partial(speak_piper, steady=steady)
    engines: dict = {"espeak": espeak_timed, "piper": piper, "openai": speak_openai}
    if engine not in engines or not name:
        raise InputError(f"{voice!r} is not espeak:NAME, piper:NAME or openai:MODEL/VOICE@URL")
    if not (0.25 <= speed <= 4 and 0.5 <= pitch <= 2):
        raise InputError(f"speed must be 0.25 to 4 and pitch 0.5 to 2, not {speed} and {pitch}")
    waveform, own_rate, *_ = engines[engine](COMMANDS.sub(" ", text), name, speed, pitch)
    return audio.resample(waveform, own_rate, rate)


def espeak_variants() -> list[str]:
    import espeakng_loader

    return sorted(os.listdir(Path(espeakng_loader.get_data_path(), "voices", "!v")))


@functools.cache
def load_espeak() -> tuple[ctypes.CDLL, int]:
    import espeakng_loader

    library = ctypes.CDLL(espeakng_loader.get_library_path())
    synchronous, never_exit = 2, 0x8000
    folder = espeakng_loader.get_data_path().encode()
    return library, library.espeak_Initialize(synchronous, 0, folder, never_exit)


class Event(ctypes.Structure):
    """espeak_EVENT. A list of them ends with a kind of 0; a kind of 1 is the start of a word."""

    integers = "kind", "message", "character", "length", "milliseconds", "sample"
    _fields_ = [(name, ctypes.c_int) for name in integers] + [
        ("user_data", ctypes.c_void_p),
        ("id", ctypes.c_char * 8),
    ]


def espeak_timed(text: str, name: str, speed: float = 1.0, pitch: float = 1.0) -> tuple[np.ndarray, float, list[float]]:
    """The waveform, its rate, and the second at which each word of `text.split()` starts."""
    pieces, word_starts = [], dict[int, float]()  # a word's place in the text -> seconds

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(Event))
    def collect(samples: int, count: int, events: Any) -> int:
        pieces.append(ctypes.string_at(samples, 2 * count) if samples else b"")
        for event in itertools.takewhile(lambda event: event.kind, events):
            if event.kind == 1 and event.character > max(word_starts, default=0):
                word_starts[event.character] = event.milliseconds / 1000
        return 0

    accent, _, variant = name.partition("+")
    words_a_minute, base_pitch, by_character, utf8 = 1, 3, 1, 1  # constants of speak_lib.h
    with ESPEAK_LOCK:
        library, rate = load_espeak()
        named_well = re.fullmatch(r"[\w-]{1,20}", accent) and variant in ("", *espeak_variants())
        if not named_well or library.espeak_SetVoiceByName(name.encode()):
            raise InputError(f"espeak has no voice {name!r}; try one like en-us+f3")
        library.espeak_SetSynthCallback(collect)
        library.espeak_SetParameter(words_a_minute, round(175 * speed), 0)
        library.espeak_SetParameter(base_pitch, round(50 + 49 * math.log2(pitch)), 0)
        data = COMMANDS.sub(" ", text).encode()
        size = ctypes.c_size_t(len(data) + 1)
        library.espeak_Synth(data, size, 0, by_character, 0, utf8, None, None)
    waveform = np.frombuffer(b"".join(pieces), np.int16).astype(np.float32) / 2**15
    # espeak reports "in the" as one word, so the start of "the" is interpolated from its place.
    word_starts[len(text) + 1] = len(waveform) / rate
    places = [word.start() + 1 for word in re.finditer(r"\S+", text)]
    return waveform, rate, np.interp(places, list(word_starts), list(word_starts.values())).tolist()


@functools.cache
def load_piper(name: str) -> Any:
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from piper_tts import PiperConfig, PiperVoice

    if name.endswith(".onnx"):
        model, settings = name, f"{name}.json"
    elif match := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", name):
        file = "{1}/{0}/{2}/{3}/".format(*match.groups()) + name
        try:
            model = hf_hub_download("rhasspy/piper-voices", f"{file}.onnx")
            settings = hf_hub_download("rhasspy/piper-voices", f"{file}.onnx.json")
        except Exception as error:  # the hub's errors have no common base
            reason = str(error).partition("\n")[0]
            raise InputError(f"could not download the Piper voice {name}: {reason}") from None
    else:
        raise InputError(f"{name!r} is no Piper voice like {PIPER_VOICES[0]}, nor an .onnx file")
    config = PiperConfig.from_dict(json.loads(Path(settings).read_text(encoding="utf-8")))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return PiperVoice(session, config)


def speak_piper(text: str, name: str, speed: float, pitch: float, steady: bool) -> tuple[np.ndarray, float]:
    """The model has no pitch control: it speaks more slowly and is played faster, like a smaller speaker."""
    from piper_tts import SynthesisConfig

    name, _, speaker = name.partition("#")
    model = load_piper(name)
    if speaker and not (speaker.isdecimal() and int(speaker) < model.config.num_speakers):
        raise InputError(f"{name} has speakers 0 to {model.config.num_speakers - 1}, not {speaker}")
    length_scale = model.config.length_scale * pitch / speed
    noise = 0.0 if steady else None  # in the sound, and in the durations
    settings = SynthesisConfig(int(speaker) if speaker else None, length_scale, noise, noise, volume=0.8)
    sentences = [chunk.audio_float_array for chunk in model.synthesize(text, settings)]
    return np.concatenate([np.zeros(0, np.float32), *sentences]), model.config.sample_rate * pitch


def speak_openai(text: str, name: str, speed: float, pitch: float) -> tuple[np.ndarray, float]:
    if not (match := re.fullmatch(r"([^@]+)/([^@/]+)@(.+)", name)):
        raise InputError(f"write the voice as openai:MODEL/VOICE@URL, not openai:{name}")
    model, voice, url = match.groups()
    request = {"model": model, "voice": voice, "input": text, "speed": speed / pitch, "response_format": "wav"}
    return audio.read(endpoint.post(url, "audio/speech", request)), audio.RATE * pitch
