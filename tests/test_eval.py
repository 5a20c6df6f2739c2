"""eval.py from its arguments to its files: on a server that says what it is told to, and on the toy model."""

import asyncio
import base64
import json
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import backbones
import numpy as np
import pytest
import sacrebleu
import torch
from conftest import ROOT
from PIL import Image
from tiny import asynchronous, tiny_model

import eval
import serve
from model import Causal, assemble, save
from support.formats import audio, endpoint
from support.formats.chat import Chat, question
from support.formats.config import InputError
from support.formats.conversation import parse, transcription
from support.formats.corpora import open_corpus
from support.formats.released import Parts
from support.formats.tool_calls import Reply
from support.formats.toy import TOOL, ToyCorpus, beeps
from support.scoring import backends, predictions, scoring
from support.scoring.questions import text_of
from support.server.engine import Engine

WORDS = ["a", "ab", "abc", "abcd"]  # the server tells a clip's word by its length, and writes it in capitals


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for word in WORDS:
        audio.write(Path(f"{word}.wav"), beeps(word).waveform)
    write([{"audio": f"{word}.wav", "text": word} for word in WORDS])


@pytest.fixture
def server(monkeypatch):
    """Its reply is `server.script(what the last message says)`: words, a call, or an HTTP status."""

    def said(part):
        if part["type"] == "text":
            return part["text"]
        waveform = audio.read(base64.b64decode(part["input_audio"]["data"]))
        return "ABCD"[: len(waveform) // len(beeps("a").waveform)]

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            mock.requests.append(request := json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            content = request["messages"][-1]["content"]
            reply = mock.script(content if isinstance(content, str) else "".join(map(said, content)))
            message = {"tool_calls": [{"function": reply}]} if isinstance(reply, dict) else {"content": reply}
            self.send_response_only(reply if isinstance(reply, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": message, "finish_reason": mock.finish}]}).encode())

    monkeypatch.setattr(endpoint, "RETRIES", 0)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler, bind_and_activate=False) as mock:
        mock.request_queue_size = 32
        mock.server_bind()
        mock.server_activate()
        mock.requests, mock.name = [], f"mock@http://127.0.0.1:{mock.server_port}/v1"
        mock.finish = "stop"
        mock.script = lambda text: text.removeprefix("Transcribe: ")
        threading.Thread(target=mock.serve_forever, args=[0.01]).start()
        yield mock
        mock.shutdown()


def write(rows):
    Path("data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def chat(*texts):
    return {"messages": [{"role": role, "content": text} for role, text in zip(["user", "assistant"], texts)]}


def run(task, model, data="data.jsonl", out="out.json", **options):
    eval.main(task, model, Path(data), json=Path(out), **options)
    return json.loads(Path(out).read_text())


def test_recognition_gives_plain_fractions_and_shows_its_worst_row(server, capsys):
    server.script = lambda text: "x y" if text.endswith("ABC") else text[12:]
    report = run("asr", server.name)
    assert (report["wer"], report["wer_normalised"], report["exact"], report["examples"]) == (0.5, 0.5, 0.75, 4)
    assert report["intervals"]["exact"][0] < 0.75 < report["intervals"]["exact"][1]
    assert capsys.readouterr().out.startswith("data.jsonl, line 3: wer 2.000\n")
    saved = predictions.read(Path(report["predictions"]))
    assert [record["got"] for record in saved] == ["A", "AB", "x y", "ABCD"]


def test_a_run_on_the_first_rows_keeps_its_predictions_apart(server):
    first, whole = (Path(run("asr", server.name, limit=limit)["predictions"]) for limit in (1, None))
    assert (len(predictions.read(whole)), len(predictions.read(first))) == (4, 1)


@pytest.mark.parametrize(
    "taken, out",
    [
        ("data.jsonl",) * 2,
        ("a.wav",) * 2,
        ("notes.json",) * 2,
        ("notes.predictions.jsonl", "notes.txt"),
        ("a.wav", "."),
    ],
)
def test_scores_replace_no_file_of_the_users(server, taken, out):
    if not Path(taken).exists():
        Path(taken).write_text('{"examples": 1}')
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(InputError, match="another --json"):
        run("asr", server.name, out=out)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before and not server.requests


def test_scores_replace_an_empty_file_and_their_like_but_no_fuller_run(server):
    Path("out.json").touch()
    run("asr", server.name)
    full = run("asr", server.name, view="both")
    Path("few.jsonl").write_text('{"audio": "a.wav", "text": "a"}')
    for options in ({"view": "both", "limit": 3}, {"view": "both", "data": "few.jsonl"}, {}):
        with pytest.raises(InputError, match="out.json holds a fuller run"):
            run("asr", server.name, **options)
    assert json.loads(Path("out.json").read_text()) == full == run("asr", server.name, view="both")


@pytest.mark.parametrize(
    "task, row, reply, scores",
    [
        ("tools", chat("Hi", "Hello") | {"tools": [TOOL]}, "", {"accuracy": 0, "turn_accuracy": 0}),
        ("tools", chat("Hi") | {"id": "irrelevance_0", "tools": [TOOL]}, "", {"accuracy": 0}),
        ("reasoning", chat("How many?", "5"), "First there are 5", {"accuracy": 0}),
        ("asr", chat("Hi", "a b"), "a b", {"exact": 0, "wer": 0}),
        ("translation", chat("Hi", "a b c d"), "a b c d", {"bleu": 1}),
    ],
)
def test_a_reply_that_was_cut_off_is_reported_and_cannot_pass(server, capsys, task, row, reply, scores):
    write([row])
    server.script, server.finish = lambda text: reply, "length"
    for _ in ("asked", "resumed"):
        report = run(task, server.name, same_server=True)
        assert {name: report[name] for name in scores} == pytest.approx(scores)
        assert (report["cut"], report["failed"]) == (1, 0) and "--max-tokens" in capsys.readouterr().err


def test_a_local_reply_that_was_cut_off_is_no_decision_to_make_no_call(toy, monkeypatch, capsys):
    monkeypatch.setattr(eval, "SHORT_TOKENS", 1)
    assert eval.evaluate("tools", toy, [parse(chat("Hi", "Hello") | {"tools": [TOOL]}, None, "here")])["accuracy"] == 0
    assert "1 of 1 rows were cut off" in capsys.readouterr().err


@pytest.mark.parametrize(
    "references, replies, tokenize",
    [
        (
            ["今天天气很好。", "我想去北京看看。", "用iPhone 15 Pro"],
            ["今天天气不好。", "我想去北京。", "用iPhone 15"],
            "char",
        ),
        (["the cat sat on the mat all day", "go 北京大学"], ["the cat sat on a mat all day", "go 北京大"], "13a"),
    ],
)
def test_bleu_takes_one_tokeniser_for_the_corpus(server, references, replies, tokenize):
    write(chat(str(i), reference) for i, reference in enumerate(references))
    server.script = lambda text: replies[int(text)]
    report = run("translation", server.name)
    assert 100 * report["bleu"] == pytest.approx(sacrebleu.corpus_bleu(replies, [references], tokenize=tokenize).score)
    assert [*report["intervals"]] == ["bleu"]


def test_a_file_as_windows_saves_it_gives_the_same_report(server):
    clean = run("asr", server.name)
    Path("data.jsonl").write_bytes(b"\xef\xbb\xbf" + Path("data.jsonl").read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert run("asr", server.name) == clean and clean["exact"] == 1


def test_rows_that_fail_are_named_and_count_as_wrong(server, capsys):
    Path("ab.wav").unlink()
    Path("data.jsonl").write_text(Path("data.jsonl").read_text() + "{oops\n")
    server.script = lambda text: {"ABC": 400, "ABCD": 500}.get(text[12:], "a")
    report, warnings = run("asr", server.name), capsys.readouterr().err
    assert (report["examples"], report["failed"], report["exact"], report["wer"]) == (5, 4, 0.2, 0.8)
    for cause in ("line 2: ab.wav not found", "answered 400", "answered 500", "data.jsonl, line 5: not valid JSON"):
        assert cause in warnings


def test_a_server_that_goes_down_stops_the_run_which_then_resumes(server, monkeypatch):
    monkeypatch.setattr(eval, "BATCH_SIZE", 2)
    whole, working = run("asr", server.name), server.script
    Path(whole["predictions"]).unlink()
    server.requests.clear()
    server.script = lambda text: working(text) if text[12:] in ("A", "AB") else 503
    with pytest.raises(ConnectionError, match="503"):
        run("asr", server.name)
    with open(whole["predictions"], "a") as file:
        file.write('{"where": "cut sh')
    server.script, server.requests = working, []
    assert run("asr", server.name, same_server=True) == whole and len(server.requests) == 2
    server.script = lambda text: "retrained"
    assert run("asr", server.name)["exact"] == 0


def test_only_what_has_changed_is_decoded_again(toy, monkeypatch):
    decoded, generate = [], backends.generate

    def counting(model, batch, *args, **options):
        decoded.extend(batch)
        return generate(model, batch, *args, **options)

    def count(max_tokens=2):
        decoded.clear()
        run("asr", "model", max_tokens=max_tokens)
        return len(decoded)

    monkeypatch.setattr(backends, "generate", counting)
    save(toy, Path("model"))
    assert [count(), count()] == [4, 0]
    audio.write(Path("ab.wav"), beeps("hh").waveform)
    assert count() == 1
    Path("data.jsonl").write_text(Path("data.jsonl").read_text().replace('"abc"', '"cab"'))
    assert count() == 1
    toy.decoder.norm.weight[0] += 1
    shutil.rmtree("model")
    save(toy, Path("model"))
    assert [count(), count(max_tokens=3)] == [4, 4]


def test_both_views_show_the_speech_gap(server):
    server.script = lambda text: "what" if "ABC" in text else text[12:]
    report = run("asr", server.name, view="both", thinking=True)
    assert (report["exact"], report["text_view"]["exact"], report["speech_gap"]["exact"]["value"]) == (0.5, 1, -0.5)
    assert all(request["reasoning_effort"] == "medium" for request in server.requests)


def test_two_runs_are_compared_only_on_the_same_rows(server):
    other = Path(run("asr", server.name, out="other.json")["predictions"])
    server.script = lambda text: "a"
    assert run("asr", server.name, against=other)["against"]["exact"]["value"] == -0.75
    with pytest.raises(InputError, match="other.predictions.jsonl: it has 4 rows and this run has 3"):
        run("asr", server.name, against=other, limit=3, out="three.json")
    write([{"audio": f"{word}.wav", "text": word} for word in WORDS[::-1]])
    with pytest.raises(InputError, match="not the same question"):
        run("asr", server.name, against=other)


def test_every_turn_that_decides_on_a_call_is_scored(server):
    def exchange(who):
        made = {"role": "assistant", "tool_calls": [{"name": "ring", "arguments": {"who": who}}]}
        return [
            *chat(who)["messages"],
            made,
            {"role": "tool", "content": "ok"},
            {"role": "assistant", "content": "Ok."},
        ]

    scripts = [exchange("Ann"), exchange("Bob") + exchange("Ann"), chat("Hi", "Hello")["messages"]]
    write({"messages": messages, "tools": [TOOL]} for messages in scripts)
    server.script = lambda text: "Hey" if text == "Hi" else {"name": "ring", "arguments": '{"who": "Ann"}'}
    report = run("tools", server.name)
    assert (report["accuracy"], report["turn_accuracy"]) == (2 / 3, 3 / 4)


def test_bfcl_is_scored_from_its_own_files(server, shared):
    server.script = lambda text: {"name": "calculate_triangle_area", "arguments": '{"base": 10, "height": 5}'}
    assert run("tools", server.name, shared / "formats/bfcl/BFCL_v4_simple_python.json", limit=2)["accuracy"] == 0.5
    assert run("tools", server.name, shared / "formats/bfcl/BFCL_v4_irrelevance.json", limit=2)["accuracy"] == 0


def test_translation_reads_covost(server):
    Path("covost_v2.de_en.tsv").write_text("path\ttranslation\na.wav\tThis is one short clip.\n")
    server.script = lambda text: "This is one short clip." if text == "Translate to English: A" else ""
    assert run("translation", server.name, "covost_v2.de_en.tsv")["bleu"] == pytest.approx(1)


def test_reasoning_reads_big_bench_audio(server):
    write(
        {"official_answer": label, "file_name": f"{word}.wav"} for word, label in zip(WORDS, ["Yes", "No", 3, "valid"])
    )
    Path("data.jsonl").rename("metadata.jsonl")
    server.script = lambda text: "<think>No.</think>Yes, there are three."
    assert run("reasoning", server.name, ".")["accuracy"] == 0.5


def test_instructions_reach_the_checker_with_their_rules(server, monkeypatch):
    def check(row, replies):
        followed = [name in replies[0] for name in row["instruction_id_list"]]
        return {"inst_level_strict_acc": followed, "inst_level_loose_acc": followed}

    monkeypatch.setattr(scoring, "ifeval", lambda: check)
    rules = {"instruction_id_list": ["x", "y"], "kwargs": [{}, {}]}
    write([rules | {"prompt": "x y"}, rules | {"prompt": "x y", "audio": "a.wav"}, rules | chat("x")])
    report = run("instructions", server.name)
    assert (report["prompt_strict"], report["instruction_strict"]) == (1 / 3, 1 / 2)


def test_a_judge_grades_and_an_unreadable_verdict_counts_as_wrong(server):
    def script(text):
        if not text.startswith("{"):
            return f"{text} [[10]]"
        return {"Why": "It claims [[10]]. [[8]]", None: "[[4]]", "How": "Great."}[json.loads(text)["reference"]]

    write([chat("Why?", "Why"), chat("Open?"), chat("How?", "How")])
    server.script = script
    report = run("judged", server.name, judge=server.name)
    assert report["score"] == pytest.approx(0.4) and report["failed"] == 1


@pytest.mark.parametrize(
    "task, rows, options, message",
    [
        ("asr", [chat("Hi")], {}, "data.jsonl, line 1: there is no assistant message"),
        ("asr", [{"audio": "a.wav"}], {}, "data.jsonl, line 1: the transcript"),
        ("reasoning", [chat("Why?", "Because.")], {}, "data.jsonl, line 1: the answer 'because' is not"),
        ("reasoning", [{"audio": "a.wav", "official_answer": 1}], {"view": "text"}, "line 1: .* no text view"),
        ("tools", [chat("Hi", "Hello")], {}, 'no readable row of data.jsonl offers "tools"'),
        (
            "tools",
            [chat("Hi") | {"id": "simple_0", "tools": [{"name": "f"}]}],
            {},
            "line 1: found no answer to simple_0",
        ),
        ("asr", [], {}, "data.jsonl has no rows"),
        ("asr", [chat("a", "a")], {"against": Path("data.jsonl")}, "data.jsonl, line 1: this is not a prediction"),
        ("asr", [chat("a", "a")], {"out": "data.jsonl"}, "holds no scores"),
        ("asr", [], {"limit": 0}, "--limit"),
        ("judged", [], {}, "--judge"),
        ("retention", [], {}, "--backbone"),
        ("retention", [], {"backbone": "model"}, "no address"),
        ("calls", [], {"view": "both"}, "--view"),
    ],
)
def test_bad_input_is_explained_before_any_request(server, task, rows, options, message):
    write(rows)
    with pytest.raises(InputError, match=message):
        run(task, server.name, **options)
    assert not server.requests


def test_a_prompt_that_is_too_long_spoils_no_other(toy):
    short, long = (parse(chat(text), None, "here") for text in ("a", "a" * toy.decoder.config.max_position_embeddings))
    first, error, last = backends.local(toy, 3, False, [short, long, short])
    assert [first] == [last] == backends.local(toy, 3, False, [short]) and "here: the prompt has" in str(error)


@asynchronous
async def test_a_model_answers_through_its_server_as_it_does_in_process():
    asked = [question(ToyCorpus(kind)[i])[0] for kind in ("calls", "chats", "transcripts") for i in range(2)]
    assistant = serve.Pipeline(Engine(tiny_model(), 2048, "toy"), "espeak:en-us")
    async with serve.serving(assistant, serve.Gate()) as address:
        replies = await asyncio.to_thread(backends.remote, f"{address}/v1", 4, False, asked)
    assert [r.content for r in replies] == [r.content for r in backends.local(tiny_model(), 4, False, asked)]


def test_a_saved_model_is_called_on_a_server_of_its_own(toy, monkeypatch):
    monkeypatch.setattr(serve, "VOICE", "espeak:en-us")
    save(toy, Path("model"))
    write(
        [{"messages": [*chat("Ring Ann.")["messages"], {"role": "assistant", "tool_calls": [TOOL]}], "tools": [TOOL]}]
    )
    report = run("calls", "model", voice="espeak:en-us+f3", max_tokens=2)
    assert report["pass@1"] == report["failed"] == 0 and {"latency_s", "responsiveness"} < report.keys()


def test_a_cascade_reads_what_its_recogniser_heard_and_not_the_transcript():
    def reader(batch):
        return [Reply(f"read {text_of(asked.messages[-1])}", []) for asked in batch]

    batch = [transcription(beeps("a"), None), question(ToyCorpus("chats")[0])[0], parse(chat("typed"), None, "")]
    replies = backends.cascade(lambda sounds: [f"clip {i}" for i in range(len(sounds))], reader, batch)
    assert [reply.content for reply in replies] == ["clip 0", "read clip 1", "read typed"]


@pytest.mark.slow
def test_whisper_alone_recognises_librispeech(toy, shared):
    save(toy, Path("model"))
    report = run("asr", "model", shared / "speech/LibriSpeech", cascade="openai/whisper-tiny", limit=3)
    assert report["wer"] < 0.25
    sound = open_corpus(shared / "speech/LibriSpeech")[1].parts("audio")[0]["clip"].waveform
    long = np.concatenate([sound, np.zeros(30 * audio.RATE, np.float32), sound])
    heard = backends.whisper("openai/whisper-tiny", "en")([long, sound])
    assert [text.count("mind") for text in heard] == [2, 1]


def test_drift_is_the_kl_and_the_agreement_of_the_whole_logits(toy):
    backbone, chats = tiny_model(), [ToyCorpus("text")[i] for i in range(3)]

    def log_p(model, turn):
        hidden = model.decoder(model.embed(model.inputs(turn.tokens)), Causal(torch.arange(len(turn.tokens))))
        return (hidden[[i - 1 for i in turn.supervised]] @ model.decoder.head.T).log_softmax(-1)

    turns = [turn for conversation in chats for turn in Chat(toy).turns(conversation)]
    ours, theirs = (torch.cat([log_p(model, turn) for turn in turns]) for model in (toy, backbone))
    kl = float((theirs.exp() * (theirs - ours)).sum(-1).mean())
    assert 0 < eval.evaluate("retention", toy, chats, backbone)["kl"] == pytest.approx(kl, rel=1e-3)
    agreement = eval.marks("retention", toy, chats, backbone)["agreement"].sum(0).tolist()
    assert agreement == [int((ours.argmax(-1) == theirs.argmax(-1)).sum()), len(ours)]


def test_retention_sees_a_change_to_the_vision_tower_only_in_prompts_with_images(toy):
    gemma = backbones.config_json(backbones.reference("gemma4", vocab_size=263))
    parts = Parts(encoder=toy.config["audio_config"], decoder=gemma, projector_width=16)
    model = assemble(parts, seed=0).build(torch.device("cpu"), torch.float32)
    save(model, Path("before"))
    for weight in model.vision.parameters():
        weight.neg_()
    save(model, Path("after"))
    Image.new("RGB", (8, 8), "red").save("red.png")
    write([chat("Hi"), chat([{"type": "image", "path": "red.png"}])])
    report = run("retention", "after", backbone="before", max_tokens=3)
    text, image = (record["marks"] for record in predictions.read(Path(report["predictions"])))
    assert abs(text["kl"][0]) < 1e-5 < image["kl"][0] and text["agreement"][0] == text["agreement"][1]


def test_in_memory_scores_equal_the_commands_and_a_bad_row_is_an_error(toy, monkeypatch):
    monkeypatch.setattr(eval, "SHORT_TOKENS", 4)
    monkeypatch.setattr("support.scoring.backends.load", lambda name: toy)
    save(toy, Path("model"))
    scores = eval.evaluate("asr", toy, open_corpus(Path("data.jsonl")))
    assert scores.items() <= run("asr", "model").items() and {"examples", "wer", "exact"} < scores.keys()
    assert eval.evaluate("tools", toy, [ToyCorpus("calls")[0]])["accuracy"] == 0
    Path("ab.wav").unlink()
    with pytest.raises(InputError, match="line 2: ab.wav not found"):
        eval.evaluate("asr", toy, open_corpus(Path("data.jsonl")))


def test_the_command_line(server):
    command = [sys.executable, ROOT / "eval.py", "asr", server.name, "data.jsonl", "--json", "new/scores.json"]
    subprocess.run(command, check=True)
    assert json.loads(Path("new/scores.json").read_text())["wer"] == 0
