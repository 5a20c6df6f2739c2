import io
import json
import random
import resource
import subprocess
import sys
import threading
import time
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import soundfile

import synth
from generate import generate
from model import load, save
from support.formats import audio
from support.formats.config import InputError
from support.formats.conversation import parse, transcription
from support.formats.corpora import open_corpus
from support.synthesis import export, fidelity, spans, tts
from support.synthesis.continuation import CONTINUE
from synth import Steps, synthesise

ROOT = Path(__file__).parents[1]
QUICK = {"voices": ("espeak",), "recognise": None}
TURN = 'Hello there. I need help with `a.b()` today. Can you read this? It says: "Meet Dr. Lee at 3pm."'


def chat(*texts):
    turns = [{"role": role, "content": text} for text in texts for role in ("user", "assistant")]
    return parse({"messages": turns}, Path(), "chats.jsonl, line 1")


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def text_view(conversation):
    return [m | {"content": "".join(part["text"] for part in m["content"])} for m in conversation.messages]


@pytest.fixture
def server(monkeypatch):
    """An OpenAI-compatible server on loopback. It gives its `replies` in turn: a status, a chat's text, or bytes."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            mock.requests.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            reply = mock.replies.pop(0)
            self.send_response_only(reply if isinstance(reply, int) else 200)
            self.send_header("Retry-After-Ms", "1")
            self.end_headers()
            completion = json.dumps({"choices": [{"message": {"content": str(reply)}}]}).encode()
            self.wfile.write(reply if isinstance(reply, bytes) else completion)

    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with HTTPServer(("127.0.0.1", 0), Handler) as mock:
        mock.requests, mock.url = [], f"http://127.0.0.1:{mock.server_port}/v1"
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


@pytest.mark.parametrize(
    "strategy, passages",
    [
        ("whole", ["Hello there. I need help with", 'today. Can you read this? It says: "Meet Dr. Lee at 3pm."']),
        ("instruction", ["Hello there. I need help with", "today. Can you read this? It says:"]),
        ("question", ["Can you read this?"]),
        ("content", ['"Meet Dr. Lee at 3pm."']),
        ("several", ["Hello there.", "Can you read this?"]),
    ],
)
def test_each_strategy_chooses_its_spans(strategy, passages):
    assert spans.by_rules(TURN, random.Random(0), strategy) == passages


@pytest.mark.parametrize(
    "written",
    [
        "https://a.io/x?y=1",
        "ann@example.com",
        "#W2378156",
        "user_id",
        "getName",
        "main.py",
        "~/x",
        '{"a": 1}',
        "f(x)",
        "\n```\nx = 1\n```\n",
    ],
)
def test_code_urls_and_identifiers_stay_text(written):
    passages = spans.by_rules(f"Please look at {written} by the 3rd, for $5k or 12oz.", random.Random(0))
    assert passages == ["Please look at", "by the 3rd, for $5k or 12oz."]


def test_an_llm_is_corrected_and_then_given_up_on(server):
    choose = partial(spans.by_llm, TURN, random.Random(0), f"model@{server.url}")
    server.replies = [503, "Sure!", '["with `a.b()` today"]', '```json\n["Can you read this?"]\n```']
    assert choose() == ["Can you read this?"]
    assert "holds code" in server.requests[-1]["messages"][-1]["content"]
    server.replies = ['["Could you read this?"]', '["read this", "Hello"]', '["Hell"]']
    with pytest.raises(InputError, match="no valid choice in 3 attempts"):
        choose()


def test_export_changes_nothing_but_the_users_spans(tmp_path, shared):
    for name in ("openai_chat/legacy_function_call.jsonl", "openai_chat/zava*", "sharegpt/glaive*"):
        sources, out = list(open_corpus(shared / "formats" / name))[:5], tmp_path / name[-6:-1]
        assert synthesise(sources, out, Steps(**QUICK), workers=1).kept == len(sources)
        for source, result in zip(sources, open_corpus(out)):
            assert text_view(result) == text_view(source) and result.speaker in tts.voices()
            assert all(len(part["clip"].waveform) for part in result.parts("audio"))
            for old, new in zip(source.row["messages"], result.row["messages"]):
                assert old == new or old["role"] == "user"
            assert all(result.row[key] == source.row[key] for key in source.row.keys() - {"messages"})


def test_long_turns_are_cut_at_sentences_and_one_voice_says_them_all():
    used = set()

    def speak(text, *voice):
        used.add(voice)
        return tts.speak(text, *voice)

    source = chat(5 * "Pay Dr. Lee $3.50 on May 3rd. ", TURN)
    result = synth.convert(source, 0, Steps(**QUICK, speak=speak, max_seconds=6))
    clips = [part for part in result.messages[0]["content"] if part["type"] == "audio"]
    assert [part["spoken"] for part in clips] == 5 * ["Pay Doctor Lee three dollars and fifty cents on May third."]
    assert max(len(part["clip"].waveform) for part in result.parts("audio")) <= 6 * audio.RATE
    assert text_view(result) == text_view(source) and [voice for voice, *_ in used] == [result.speaker]


@pytest.mark.parametrize(
    "fault, reason",
    [
        ({"choose": lambda text, rng: ["Send 60 roses"]}, "spans: 'Send 60 roses' is not in the turn"),
        ({"choose": lambda text, rng: []}, "spans: no user's turn"),
        ({"spell": lambda text: text.replace("50", "fifteen")}, "spoken form: .* does not say '50'"),
        ({"speak": lambda *_: np.zeros(9999, np.float32)}, "speech of espeak.* silence"),
        ({"recognise": lambda *_: "Send 15 roses."}, "speech of espeak.* was heard as 'Send 15 roses.'"),
    ],
)
def test_a_planted_fault_is_rejected_with_its_reason(tmp_path, fault, reason):
    source = chat("Send 50 roses.")
    assert synthesise([source], tmp_path, Steps(**QUICK | fault), workers=1).kept == 0
    [rejection] = rows(tmp_path / "rejected.jsonl")
    assert rejection["row"] == source.row
    with pytest.raises(InputError, match=f"line 1: {reason}"):
        raise InputError(rejection["reason"])


def test_the_judge_reads_the_turn_as_it_was_heard(server):
    judge = partial(fidelity.judge_turn, llm=f"model@{server.url}")
    steps = Steps(voices=("espeak",), recognise=lambda *_: "Send 50 roses to", judge=judge, attempts=1)
    server.replies = ["Yes.", "No, the name differs."]
    assert synth.convert(chat("Send fifty roses to ann_b"), 0, steps).parts("audio")
    assert "Send 50 roses to ann_b" in server.requests[0]["messages"][1]["content"]
    with pytest.raises(InputError, match="turn: .*the name differs"):
        synth.convert(chat("Send fifty roses to ann_b"), 0, steps)


def test_whisper_passes_good_speech_and_catches_wrong_cut_and_extra_speech():
    script = "Please send fifty roses to my mother on Sunday morning."
    good, other = (tts.speak(text, "espeak:en-us+m3") for text in (script, "What is the weather like in Paris today?"))
    fidelity.check_transcript(script, fidelity.whisper(good, script), Steps.tolerance)
    noise = np.random.default_rng(0).normal(0, 0.1, 30_000).astype(np.float32)
    for bad in (other, good[: len(good) // 2], np.concatenate([good, other]), noise):
        with pytest.raises(InputError, match="was heard as"):
            fidelity.check_transcript(script, fidelity.whisper(bad, script), Steps.tolerance)


def test_a_failing_endpoint_stops_the_run_and_keeps_its_work(tmp_path, server):
    soundfile.write(file := io.BytesIO(), tts.speak("Hi", "espeak:en", rate=24000), 24000, format="WAV")
    sources, wav = [chat(f"Order {i}") for i in range(3)], file.getvalue()
    steps = Steps(voices=(f"openai:org/model/alloy@{server.url}",), recognise=None, attempts=1)
    server.replies = [wav, wav, wav, 500, 500, 500]  # two trials of the voice come first
    with pytest.raises(ConnectionError, match="audio/speech answered 500"):
        synthesise(sources, tmp_path, steps, workers=1)
    server.replies = [wav, wav, 400, wav]
    synthesise(sources, tmp_path, steps, workers=1)
    assert [text_view(c)[0]["content"] for c in open_corpus(tmp_path)] == ["Order 0", "Order 2"]
    assert "answered 400" in rows(tmp_path / "rejected.jsonl")[0]["reason"]
    assert server.requests[-1].items() >= {"model": "org/model", "voice": "alloy", "input": "Order two"}.items()


def test_a_killed_run_of_many_processes_resumes_to_the_same_rows(tmp_path):
    chats, killed = tmp_path / "chats.jsonl", tmp_path / "killed"
    subprocess.run([sys.executable, ROOT / "examples/barista.py", tmp_path, "--count", "120"], check=True)
    chats.write_text("not JSON\n" + chats.read_text())
    flags = ["--voices", "espeak", "--recogniser", "None", "--workers", "2"]
    with subprocess.Popen([sys.executable, ROOT / "synth.py", chats, killed, *flags]) as run:
        while run.poll() is None and not (killed / "clips/0/9-0.flac").exists():
            time.sleep(0.002)
        run.kill()
    with (killed / "conversations.jsonl").open("a") as file:
        file.write('{"messages": [{"ro')
    assert 8 < export.Folder(killed).done < 121
    for out in (killed, tmp_path / "whole"):
        synth.main(chats, out, voices=("espeak",), recogniser=None, workers=1)
    for name, count in (("conversations.jsonl", 120), ("rejected.jsonl", 1)):
        assert rows(killed / name) == rows(tmp_path / "whole" / name) and len(rows(killed / name)) == count
    assert len({conversation.speaker for conversation in open_corpus(killed)}) > 80
    for conversation in open_corpus(killed):  # each of the example's calls holds what was said
        said = " ".join(part["text"] for part in conversation.parts("audio"))
        calls = [call["function"] for message in conversation.messages for call in message.get("tool_calls", [])]
        assert all(value in said for call in calls for value in call["arguments"].values())


def test_a_folder_is_never_shared_by_two_inputs_or_two_runs(tmp_path):
    synthesise([chat("One")], tmp_path, Steps(**QUICK), workers=1)
    with pytest.raises(InputError, match="made with other seed, input"):
        synthesise([chat("Two")], tmp_path, Steps(**QUICK, seed=1), workers=1)
    settings = json.loads((tmp_path / "settings.json").read_text())
    with export.open_folder(tmp_path, settings), pytest.raises(InputError, match="another run"):
        synthesise([chat("One")], tmp_path, Steps(**QUICK), workers=1)


def test_a_folder_is_stale_once_a_clip_of_its_input_changes(tmp_path):
    sources = [transcription(audio.Clip(tmp_path / "a.flac"), "one")]
    audio.write(tmp_path / "a.flac", np.ones(800) / 2)
    synthesise(sources, tmp_path / "out", Steps(**QUICK), workers=1)
    audio.write(tmp_path / "a.flac", np.ones(800) / 4)
    with pytest.raises(InputError, match="made with other rows or clips"):
        synthesise(sources, tmp_path / "out", Steps(**QUICK), workers=1)


def user_parts(conversation):
    return [(part["type"], part["text"]) for part in conversation.messages[0]["content"]]


@pytest.mark.parametrize("choose", [spans.by_rules, lambda text, rng: [text]])
def test_an_ambiguous_number_stays_text_whoever_chooses(choose):
    result = synth.convert(chat("Call 911 about the 15 boxes in 90210."), 0, Steps(**QUICK, choose=choose))
    assert user_parts(result) == [
        ("audio", "Call"),
        ("text", " 911 "),
        ("audio", "about the 15 boxes in"),
        ("text", " 90210."),
    ]


@pytest.mark.parametrize("flags", [{"language": "nl"}, {"language": "nl-BE"}, {"voices": ("espeak:nl",)}])
def test_dutch_gets_a_dutch_voice_and_no_english_words(tmp_path, flags):
    text = "Maak over 15 minuten € 20 over."
    (tmp_path / "chats.jsonl").write_text(json.dumps(chat(text).row))
    synth.main(tmp_path / "chats.jsonl", tmp_path / "out", recogniser=None, workers=1, **flags)
    [row] = rows(tmp_path / "out/conversations.jsonl")
    assert row["speaker"].startswith("espeak:nl")
    assert [part["spoken"] for part in row["messages"][0]["content"]] == [text]


@pytest.mark.parametrize(
    "voices, language",
    [(("piper",), "nl"), (("espeak:en-us",), "de"), (("espeak:nl",), "en"), (("espeak", "espeak:nl"), "")],
)
def test_a_voice_of_another_language_is_refused(voices, language):
    with pytest.raises(InputError, match="does not speak"):
        Steps(voices=voices, language=language)


def test_vowel_signs_count_in_spans_and_in_the_transcript():
    result = synth.convert(chat("बत्ती जलाओ"), 0, Steps(**QUICK, language="hi"))
    assert user_parts(result) == [("audio", "बत्ती जलाओ")] and result.speaker.startswith("espeak:hi+")
    with pytest.raises(InputError, match="word for word"):
        spans.locate("बत्ती जलाओ", ["बत्त"])
    fidelity.check_transcript("दिल café", "दिल, cafe\u0301!", 0, "hi")
    with pytest.raises(InputError, match="was heard as"):
        fidelity.check_transcript("दिल", "दाल", Steps.tolerance, "hi")


@pytest.mark.parametrize("recorded", [False, True])
@pytest.mark.parametrize("left, after", [([0, 1, 2], [0, 1, 2]), ([2, 1], [2, 1]), ([0], [0, 1, 2])])
def test_removing_rows_never_brings_duplicates(tmp_path, recorded, left, after):
    audio.write(tmp_path / "a.flac", np.ones(800) / 2)
    content = [{"type": "audio", "path": "a.flac", "text": "Hi"}] if recorded else "Hi"
    good = [parse({"messages": [{"role": "user", "content": content}], "id": i}, tmp_path, "") for i in range(3)]
    sources, out = [chat("`x`"), good[0], chat("`y`"), *good[1:]], tmp_path / "out"
    synthesise(sources, out, Steps(**QUICK), workers=1)
    kept = rows(out / "conversations.jsonl")
    (out / "rejected.jsonl").unlink()
    (out / "conversations.jsonl").write_text("".join(json.dumps(kept[i]) + "\n" for i in left))
    synthesise(sources, out, Steps(**QUICK), workers=1)
    assert rows(out / "conversations.jsonl") == [kept[i] for i in after]


@pytest.mark.parametrize("name", ["settings.json", "conversations.jsonl", "rejected.jsonl", "clips/0/0-0.flac"])
@pytest.mark.parametrize("text", ['{"my": "config"}', "[1]", "// not JSON"])
def test_a_users_file_is_never_overwritten(tmp_path, name, text):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match="is not from synth.py"):
        synthesise([chat("One")], tmp_path, Steps(**QUICK), workers=1)
    assert (tmp_path / name).read_text() == text


@pytest.mark.parametrize("big", [chat(10 * "A long clip to say. "), chat("Hi", 30_000 * "`")], ids=["clip", "row"])
def test_a_full_disk_is_named_and_the_run_resumes(tmp_path, big):
    sources, limits = [chat("Hi"), big, chat("Bye")], resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (40_000, limits[1]))
    try:
        with pytest.raises(InputError, match="File too large; make room"):
            synthesise(sources, tmp_path, Steps(**QUICK), workers=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    synthesise(sources, tmp_path, Steps(**QUICK), workers=1)
    assert [text_view(c) for c in open_corpus(tmp_path)] == [text_view(c) for c in sources]
    assert all(len(part["clip"].waveform) for c in open_corpus(tmp_path) for part in c.parts("audio"))


def test_the_backbone_continues_transcripts_and_answers_open_chats(tmp_path, toy):
    save(toy, tmp_path / "model")
    audio.write(tmp_path / "a.flac", tts.speak("Once upon a time", "espeak:en"))
    recorded = transcription(audio.Clip(tmp_path / "a.flac", 0.25, 0.5), "upon")
    asked = parse({"messages": [{"role": "user", "content": "Why?"}]}, None, "")
    lost = transcription(audio.Clip(tmp_path / "gone.flac"), "gone")
    synthesise([recorded, lost, asked], tmp_path / "out", Steps(**QUICK), 1, str(tmp_path / "model"))
    results = list(open_corpus(tmp_path / "out"))
    assert [text_view(c)[0]["content"] for c in results] == [CONTINUE + "upon", "Why?"]
    assert len(results[0].parts("audio")[0]["clip"].waveform) == 8000
    assert "gone.flac not found" in rows(tmp_path / "out/rejected.jsonl")[0]["reason"]
    targets = [text_view(conversation)[1]["content"] for conversation in results]
    for conversation in results:
        conversation.messages.pop()
    assert targets == [reply.content for reply in generate(load(tmp_path / "model"), results, text_view=True)]
