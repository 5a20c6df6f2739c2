"""Word times, voices, and corpora of codes; and the judges of what Voila says."""

import json
import random
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from voices import noise, tiny_parts, write_call

from examples import home, voila_data, voila_tasks
from support.formats import audio
from support.formats.audio import Clip
from support.formats.config import InputError
from support.formats.conversation import SAY, speech_task
from support.formats.tables import write_rows
from support.synthesis import tts
from voila import codec, encode
from voila import eval as voila_eval
from voila.codec import FRAME
from voila.duplex import FrameOutput
from voila.encode import find_starts, speak_timed
from voila.eval import Caller, converse
from voila.speak import Speech
from voila.speaker import Library

TEXT = "Turn on the kitchen lights, and set a timer for twenty minutes."


@pytest.fixture
def encoder(tmp_path):
    return encode.CorpusEncoder(tiny_parts(tmp_path).voila.codec)


def encoded(encoder, path, stereo=False):
    encoder.write(path, path.with_name("codes.jsonl"), stereo)
    return [json.loads(line) for line in path.with_name("codes.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("voice, speed", [("en+f3", 0.7), ("en-gb-scotland+m3", 1.3)])
def test_the_aligner_finds_another_speakers_words(voice, speed):
    waveform, rate, starts = tts.espeak_timed(TEXT, voice, speed)
    found = find_starts(np.pad(audio.resample(waveform, rate, audio.RATE), 8000), TEXT)
    assert np.abs(np.array(found) - 0.5 - starts).max() < 0.1
    with pytest.raises(InputError, match="too short"):
        find_starts(np.zeros(800, np.float32), TEXT)


def test_word_times_come_from_the_file_or_else_from_the_aligner(encoder, tmp_path):
    waveform, starts = speak_timed("Hello there, Voila.", "espeak:en-us", 1.0, audio.RATE)
    audio.write(tmp_path / "a.wav", waveform)
    part = {"type": "audio", "path": "a.wav", "text": "Hello there, Voila."}
    write_rows(
        tmp_path / "a.jsonl", [voila_data.chat([part], [p], "ada") for p in (part | {"starts": [0, 0.16, 0.8]}, part)]
    )
    given, aligned = (row["messages"][1]["content"][0] for row in encoded(encoder, tmp_path / "a.jsonl"))
    assert given["first_frames"] == [0, 2, 10] and np.allclose(aligned["first_frames"], np.array(starts) / 0.08, atol=1)
    assert given["codes"] == encoder.codec.encode(audio.read(tmp_path / "a.wav", to_rate=codec.RATE)).tolist()
    for wrong, cause in ([0, 1], "3 words"), ([0, 1, 60], "after its clip"):
        write_rows(tmp_path / "a.jsonl", [voila_data.chat(["hi"], [part | {"starts": wrong}], "ada")])
        with pytest.raises(InputError, match=f"a.jsonl, line 1.*{cause}"):
            encoded(encoder, tmp_path / "a.jsonl")


def words(*times):
    return [["word", pair, "SPEAKER_MAIN"] for pair in times]


def test_a_stereo_recording_becomes_a_call_with_the_assistant_on_the_left(encoder, tmp_path):
    alignments = [*words([0.8, 1.0], [1.1, 1.6]), ["hm", [1, 2], "SPEAKER_2"], *words([3.0, 3.2])]
    [row] = encoded(encoder, write_call(tmp_path, alignments), stereo=True)
    heard, first, second = (message["content"][0] for message in row["messages"])
    left, right = audio.read(tmp_path / "call.wav", to_rate=codec.RATE, stereo=True).T
    assert heard["codes"] == encoder.codec.encode(right).tolist() and row["duplex"] and row["voice"] == "ada"
    assert first["codes"] == encoder.codec.encode(left[10 * FRAME : 20 * FRAME]).tolist()
    assert (first["at"], first["text"], first["first_frames"], second["at"]) == (10, "word word", [0, 4], 37)


def test_a_long_recording_is_cut_between_replies_and_loses_nothing(encoder, tmp_path):
    rows = encoded(encoder, write_call(tmp_path, words(*([t, t + 1] for t in range(4, 100, 8))), 100), stereo=True)
    assert len(rows) == 3 and sum(len(row["messages"]) - 1 for row in rows) == 12
    assert sum(len(row["messages"][0]["content"][0]["codes"]) for row in rows) == 1250


@pytest.mark.parametrize(
    "alignments, channels, cause",
    [
        (words([0, 1]), 1, "has 1 channel.*must be stereo"),
        (words([2, 3], [0, 1]), 2, r"alignments\[1\] is out of order"),
        (words([9, 10]), 2, "after the recording's end"),
        ([["word", 1]], 2, "must be like"),
        ([], 2, "nothing to learn"),
    ],
)
def test_a_bad_recording_says_why_and_leaves_no_result(encoder, tmp_path, alignments, channels, cause):
    with pytest.raises(InputError, match=f"calls.jsonl, line 1: .*{cause}"):
        encoded(encoder, write_call(tmp_path, alignments, channels=channels), stereo=True)
    assert not (tmp_path / "codes.jsonl").exists()


@pytest.fixture
def tape(tmp_path):
    """Cut from a recording whose "code" for each frame is the frame's number, and whether it is loud."""
    lines = [(f"Set a timer for {n} minutes.", "Timer set now.") for n in ("ten", "six", "two")] + [("Yeah.", "")]
    row = voila_data.tape(tmp_path, "quiet", lines, "espeak:en-us")
    sound = audio.read(tmp_path / row["audio"], to_rate=codec.RATE)
    levels = sound[: len(sound) // FRAME * FRAME].reshape(-1, FRAME).std(1)
    return voila_tasks.cut_tape([[i, level > levels.max() / 10] for i, level in enumerate(levels)], row["lines"])


def test_a_tape_is_cut_into_whole_lines_and_the_room_alone(tape):
    assert (len(tape.requests), len(tape.backchannels)) == (3, 1) and not any(loud for _, loud in tape.quiet)
    for line in tape.requests:
        loud = [i for i, (_, is_loud) in enumerate(line.part["codes"]) if is_loud]
        assert abs(loud[0] - line.start) < 2 and abs(loud[-1] - line.end) < 3
        assert abs(line.part["first_frames"][0] - line.start) < 1


def test_a_spliced_call_answers_soon_after_each_request_and_yields_only_to_the_next(tape):
    reply = {"type": "codes", "codes": [[0]] * 25, "text": "Timer set now.", "first_frames": [0, 10, 18]}
    lengths = set()
    for seed in range(200):
        user, *replies = voila_tasks.call([(r, reply) for r in tape.requests], tape, tape.quiet, random.Random(seed))
        heard, parts = user["content"][0]["codes"], [message["content"][0] for message in replies]
        places = [heard.index(line.part["codes"][1]) - 1 for line in tape.requests]
        onsets = [place + line.start for place, line in zip(places, tape.requests)]
        for part, place, line, next_onset in zip(parts, places, tape.requests, [*onsets[1:], np.inf]):
            assert 0.13 <= (part["at"] - place - line.end) * codec.FRAME_SECONDS < 0.4
            end = part["at"] + len(part["codes"])
            overlap = (end - next_onset) * codec.FRAME_SECONDS
            assert end <= len(heard) and (0.32 <= overlap < 0.56 if len(part["codes"]) < 25 else overlap < 0.56)
            assert len(part["text"].split()) == len(part["first_frames"])
            lengths.add(len(part["codes"]))
    assert max(lengths) == 25 and min(lengths) < 10


def test_speech_is_trimmed_to_a_margin_and_its_words_move_with_it():
    waveform, starts = encode.trimmed(np.pad(np.ones(101), (30, 5)), [0.0, 0.8], 100, margin=10)
    assert np.flatnonzero(waveform)[0] == 10 and len(waveform) == 120 and starts == pytest.approx([0.1, 0.6])


def test_rows_that_are_encoded_side_by_side_keep_their_order(encoder, tmp_path):
    threads = torch.get_num_threads()
    for i in range(70):
        audio.write(tmp_path / f"{i}.wav", noise(1 + i % 7, seed=i), codec.RATE)
    write_rows(tmp_path / "a.jsonl", [{"audio": f"{i}.wav", "text": "a"} for i in range(70)])
    lengths = [len(voila_tasks.clip_of(row)["codes"]) for row in encoded(encoder, tmp_path / "a.jsonl")]
    assert lengths == [1 + i % 7 for i in range(70)] and torch.get_num_threads() == threads


def test_the_test_sentences_and_callers_are_not_those_of_training():
    training, test = ({q for q, _ in voila_data.exchanges(home.practice, 2000, test)} for test in (False, True))
    assert not training & test and not {*voila_data.callers()} & {*voila_data.callers(test=True)}
    rng = random.Random(0)
    trained = {voila_data.any_voice(rng).speaker for _ in range(3000)}
    unseen = {voice.speaker for voice in voila_data.unseen_voices().values()}
    assert len(unseen) == 8 and not unseen & trained


def test_a_learnt_encoder_knows_a_speaker_by_new_words_and_a_bad_reference_is_refused(tmp_path):
    voices, library = ["m3", "f3", "Andy"], Library(tmp_path / "voices")
    for name in voices:
        audio.write(tmp_path / f"{name}.wav", tts.speak(3 * TEXT, f"espeak:en+{name}"))
        audio.write(tmp_path / f"new-{name}.wav", tts.speak(voila_data.REFERENCE, f"espeak:en+{name}"))
    write_rows(tmp_path / "a.jsonl", [{"audio": f"{name}.wav", "text": "a", "speaker": name} for name in voices])
    library.train(tmp_path / "a.jsonl", steps=25)
    for name in voices:
        library.add(name, tmp_path / f"{name}.wav")
    cosines = (
        np.array([library.make(tmp_path / f"new-{n}.wav") for n in voices]) @ np.array([*map(library.saved, voices)]).T
    )
    assert cosines.argmax(1).tolist() == [0, 1, 2]

    audio.write(tmp_path / "silent.wav", np.zeros(10 * audio.RATE))
    audio.write(tmp_path / "short.wav", np.pad(tts.speak("Hello.", "espeak:en"), 5 * audio.RATE))
    (tmp_path / "outside.json").write_text("[3, 4]")
    (tmp_path / "zero.json").write_text("[0, 0]")
    for name, cause in {
        "silent.wav": "is silent",
        "short.wav": r"has 0\.\d s of speech",
        "zero.json": "not all zero",
        "outside.json": "gives 2 numbers",
    }.items():
        with pytest.raises(InputError, match=cause):
            library.add("new", tmp_path / name)
    with pytest.raises(InputError, match="exists already"):
        library.add("m3", tmp_path / "f3.wav")
    library = Library(tmp_path / "vectors")
    library.add("outside", tmp_path / "outside.json")
    assert library.saved("outside") == pytest.approx((0.6, 0.8))


def test_the_judge_forgives_a_slip_of_the_ear_but_not_another_answer():
    answers = [f"Timer set for {n} minutes." for n in ("fifteen", "fifty", "fifty five")]
    heard = [
        "Time is set for 15 minutes",
        "Timer set for 50 minutes.",
        "Timer set for 55 minutes.",
        "Playing jazz.",
        "",
    ]
    assert [voila_eval.is_right(text, answers[0], answers) for text in heard] == [True, False, False, False, False]


def test_voice_match_is_high_for_a_model_that_keeps_to_the_voice_and_low_for_one_that_does_not(monkeypatch):
    voices = ["espeak:en+m3", "espeak:en+f3"] * 4  # in step with the folds
    texts = [f"Set a timer for {n} minutes." for n in range(len(voices))]
    rows = [speech_task(SAY + text, None, None, None) for text in texts]
    for row, text, voice in zip(rows, texts, voices):
        row.messages[0]["content"].pop()
        row.messages.append({"role": "assistant", "content": [{"type": "audio", "clip": Clip(tts.speak(text, voice))}]})
    monkeypatch.setattr(voila_eval, "FOLDS", 2)
    monkeypatch.setattr(voila_eval, "voice_of", lambda pipeline, row: voices[rows.index(row)])
    for used, match in (voices, 1), (voices[:1] * 8, 0.5):
        said = [Speech("", tts.speak("Play some jazz.", voice, rate=codec.RATE)) for voice in used]
        pipeline = Mock(**{"reply.return_value": said, "codec.encode": np.array, "codec.decode": np.array})
        scores = voila_eval.summarise(voila_eval.synthesis(pipeline, rows, lambda sounds: texts))
        assert (scores["voice_match"], scores["round_trip_voice_match"], scores["wer"]) == (match, 1, 0)


def test_a_question_is_asked_in_a_call_under_its_own_persona(monkeypatch):
    row = speech_task("", Clip(noise(3)), "Hello.", "Aye aye.")
    row.messages.insert(0, {"role": "system", "content": [{"type": "text", "text": "You are a pirate."}]})
    speech = Speech("Aye aye.", noise(3))
    monkeypatch.setattr(voila_eval, "in_a_call", call := Mock(return_value=speech))
    voila_eval.answers(Mock(**{"reply.return_value": [speech]}), [row], lambda sounds: ["Aye aye."])
    assert call.call_args.args[-1] == "You are a pirate."


class Reflex:
    """Stands in for a call: it speaks after so many quiet frames, and stops after so many loud ones."""

    def __init__(self, patience, tolerance):
        self.patience, self.tolerance, self.unheard = patience, tolerance, np.zeros(0)
        self.quiet, self.loud, self.left, self.asked = 0, 0, 0, 0

    def hear(self, samples):
        samples = np.concatenate([self.unheard, samples])
        whole, self.unheard = np.split(samples, [len(samples) // FRAME * FRAME])
        return [self.step(frame.std() > 0.002) for frame in whole.reshape(-1, FRAME)]

    def step(self, loud):
        self.quiet, self.loud = (0, self.loud + 1) if loud else (self.quiet + 1, 0)
        self.left = 0 if self.loud >= self.tolerance else max(0, self.left - 1)
        self.asked += loud and not self.left
        if self.asked > 7 and self.quiet == self.patience:
            self.left, self.asked = 40, 0
        return FrameOutput("." * (self.left == 1), (0, 0, 0, 0) if self.left else None)


@pytest.mark.parametrize(
    "patience, tolerance, passed",
    [(4, 1, {"answers", "yields"}), (4, 99, {"answers", "talks_on"}), (999, 1, set())],
)
def test_a_reflex_cannot_pass_the_turn_taking_trials(patience, tolerance, passed):
    caller = Caller(Reflex(patience, tolerance), "espeak:en-us", random.Random(0))
    marks = converse(caller, ["Set a timer for ten minutes."] * 5)
    assert {name for name, (count, _) in marks.items() if count and name != "latency_s"} == passed
