import io
import json
import os
import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from support.formats import audio, tables
from support.formats.config import InputError
from support.formats.corpora import open_corpus


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NANOVOICE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
    return folder


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def manifest(path, *rows):
    return write(path, "".join(json.dumps(row) + "\n" for row in rows))


def answers(corpus):
    return [conversation.messages[-1]["content"][0]["text"] for conversation in corpus]


def clip(conversation):
    return conversation.parts("audio")[0]["clip"]


@pytest.mark.parametrize(
    "path, rows, answer",
    [
        ("formats/common_voice/en", 10, "What is the forecast in Kentucky for temperate weather"),
        ("formats/common_voice/en/validated.tsv", 10, "What is the forecast in Kentucky for temperate weather"),
        ("formats/hf_parquet", 150, "0"),
        ("speech/an4/train.jsonl", 948, "yes"),
    ],
)
def test_real_speech_corpora(shared, path, rows, answer):
    corpus = open_corpus(shared / path)
    assert len(answers(corpus)) == rows and answers(corpus)[0] == answer
    assert 0.1 < len(clip(corpus[-1]).waveform) / audio.RATE < 30


def test_real_librispeech_and_covost(shared):
    corpus = open_corpus(shared / "speech/LibriSpeech")
    assert len(corpus) == 40 and all(
        clip(c).source.is_file() and clip(c).source.name.startswith(c.speaker) for c in corpus
    )
    corpus = open_corpus(shared / "formats/covost2/covost_v2.ja_en.tsv")
    assert corpus[0].parts("text")[0]["text"] == "Translate to English: "
    assert answers(corpus)[1] == "Please come in casual clothes."


def test_real_chats_keep_every_turn_and_call(shared):
    for path in (shared / "formats").glob("[os]*/*.json*"):
        text, chats = path.read_text(), list(open_corpus(path))
        messages = [message for chat in chats for message in chat.messages]
        assert len(messages) == text.count('"role":') + text.count('"from":')
        assert sum("tool_calls" in m for m in messages) == text.count('"tool_calls": [') + text.count('"function_call"')


def test_real_bfcl_questions_are_chats_with_tools(shared):
    chats = list(open_corpus(shared / "formats/bfcl"))
    assert len(chats) > 100 and all(chat.tools and chat.messages[-1]["role"] == "user" for chat in chats)


def test_a_duration_cuts_a_clip_only_after_an_offset(tmp_path):
    audio.write(tmp_path / "a.flac", ramp := np.linspace(0, 0.9, 33_333, dtype=np.float32))
    row = {"audio_filepath": "a.flac", "text": "go <COMMA> now", "duration": 1.0, "speaker_id": 7}
    whole, stretch = open_corpus(manifest(tmp_path / "m.json", row, row | {"offset": 0.5}))
    assert len(clip(whole).waveform) == len(ramp) and whole.speaker == "7" and answers([whole]) == ["go, now"]
    np.testing.assert_allclose(clip(stretch).waveform, ramp[8000:24000], atol=1e-4)


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_a_bad_line_is_named_and_spoils_no_other(tmp_path, ending):
    good = '{"audio": "a.wav", "text": "ça\u2028va"}'
    lines = ["\ufeff" + good, "", '{"audio": ', '{"audio": "a.wav"}', "[1]", '{"hello": 1}', good]
    corpus = open_corpus(write(tmp_path / "m.jsonl", ending.join(lines)))
    assert answers([corpus[0], corpus[5]]) == ["ça\u2028va"] * 2
    for i, cause in enumerate(["not valid JSON", "transcript.* is missing", "must be an object", "no clip under"], 1):
        with pytest.raises(InputError, match=f"m.jsonl, line {i + 2}: .*{cause}"):
            corpus[i]


def test_sharegpt_arrays_with_audio_and_tools(tmp_path):
    turns = [
        ("human", "Hear <audio> {now}"),
        ("function_call", '{"name": "f", "arguments": {"x": "}"}}'),
        ("observation", "1"),
    ]
    row = {"conversations": [{"from": a, "value": b} for a, b in turns], "audios": ["a.wav"], "system": "Be brief."}
    text = json.dumps([row, row | {"tools": '[{"name": "f"}]'}], indent=1)
    chat = open_corpus(write(tmp_path / "chats.json", text))[1]
    assert [message["role"] for message in chat.messages] == ["system", "user", "assistant", "tool"]
    assert [part.get("text") for part in chat.messages[1]["content"]] == ["Hear ", None, " {now}"]
    assert clip(chat).source == tmp_path / "a.wav" and chat.tools[0]["function"]["name"] == chat.messages[3]["name"]
    assert text.splitlines()[int(chat.where.split()[-1]) - 1] == " {"
    with pytest.raises(InputError, match="cut short"):
        open_corpus(write(tmp_path / "cut.json", text[:-20]))


def test_common_voice_keeps_unbalanced_quotes_and_covost_finds_its_transcripts(tmp_path):
    (tmp_path / "clips").mkdir()
    said = ['"Open only', '"Both"', 'A "word"']
    write(tmp_path / "validated.tsv", 'path\tsentence\n0.mp3\t"Open only\n1.mp3\t"Both"\n2.mp3\t"A ""word"""\n')
    assert answers(open_corpus(tmp_path)) == said
    rows = "path\ttranslation\tsplit\n2.mp3\t字\ttrain\n1.mp3\t两\ttest\n9.mp3\t无\ttrain_covost\n"
    path = write(tmp_path / "covost_v2.en_zh-CN.tsv", rows)
    train = open_corpus(path)
    assert answers(train) == ["字", "无"] and answers(open_corpus(f"{path}#test")) == ["两"]
    assert [part["text"] for part in train[0].messages[0]["content"]] == ["Translate to Chinese: ", said[2]]
    assert clip(train[0]).source == tmp_path / "clips/2.mp3" and train[1].parts("audio")[0]["text"] is None
    assert answers(open_corpus(path, usual="test")) == ["两"] and answers(open_corpus(tmp_path)) == said
    with pytest.raises(InputError, match="no splits"):
        open_corpus(tmp_path / "validated.tsv#test")


@pytest.mark.parametrize("folder", ["", "en"])
def test_common_voices_clips_are_never_listed(tmp_path, monkeypatch, folder):
    write(tmp_path / "en/train.tsv", "path\tsentence\na.mp3\tone\n")
    write(tmp_path / "en/clips/a.mp3", "")
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(str(path)) or scandir(path))
    assert len(open_corpus(tmp_path / folder)) == 1
    assert listed and not any(path.endswith("clips") for path in listed)


def test_calls_in_parquet_do_not_gain_each_others_arguments(tmp_path):
    calls = [{"name": "weather", "arguments": {"city": "Paris"}}, {"name": "music", "arguments": {"genre": "jazz"}}]
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}] for call in calls]
    pq.write_table(pa.table({"messages": chats}), tmp_path / "a.parquet")
    assert [chat.messages[1]["tool_calls"][0]["function"] for chat in open_corpus(tmp_path)] == calls


def test_an_audio_folder_gives_its_train_split_unless_asked(tmp_path):
    write(
        tmp_path / "train/metadata.csv", 'My clips\nFile Name;Transcription\na.wav;"two\nlines; one cell"\n;\nb.wav;b\n'
    )
    manifest(tmp_path / "test/metadata.jsonl", {"file_name": "c.wav", "text": "c"})
    train = open_corpus(tmp_path)
    assert answers(train) == ["two\nlines; one cell", "b"] and train[1].where.endswith("line 6")
    assert clip(train[1]).source == tmp_path / "train/b.wav" and answers(open_corpus(f"{tmp_path}#test")) == ["c"]
    with pytest.raises(InputError, match="line 2: 3 cells under 2 columns"):
        open_corpus(write(tmp_path / "bad.csv", "file_name,text\na.wav,yes, please\n"))[0]
    with pytest.raises(InputError, match="line 2: 2 cells under 3 columns"):
        open_corpus(write(tmp_path / "bad.tsv", 'path\tsentence\tage\na.wav\t"two\nlines"\t\n'))[0]


@pytest.mark.parametrize("small", [0, 2**20])
def test_parquet_is_read_in_any_order_and_classes_by_name(tmp_path, monkeypatch, small):
    monkeypatch.setattr(tables, "SMALL_BYTES", small)
    soundfile.write(sound := io.BytesIO(), np.zeros(80), 8000, format="WAV")
    names = {"info": {"features": {"label": {"names": [f"word {i}" for i in range(700)]}}}}
    columns = {"audio": [{"bytes": sound.getvalue(), "path": "x.wav"}] * 700, "label": range(700)}
    pq.write_table(pa.table(columns, metadata={"huggingface": json.dumps(names)}), tmp_path / "a.parquet", 301)
    raw = {"audio": [{"array": [0.0] * 80, "sampling_rate": 8000}], "sentence": ["raw"]}
    pq.write_table(pa.table(raw), tmp_path / "b.parquet")
    corpus, order = open_corpus(tmp_path / "*.parquet"), [699, 0, 301, 300, 256, 602]
    assert answers(corpus[i] for i in order) == [f"word {i}" for i in order]
    assert len(clip(corpus[3]).waveform) == len(clip(corpus[700]).waveform) == 160


def test_a_large_corpus_is_indexed_once_in_flat_memory_and_never_beside_the_data(tmp_path, cache, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_BYTES", 0)
    path = manifest(tmp_path / "m.jsonl", *({"audio": "a.wav", "text": str(i)} for i in range(90_000)))
    tracemalloc.start()
    with ThreadPoolExecutor(4) as ranks:
        opened = list(ranks.map(open_corpus, 4 * [path]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 90_000 * tables.ENTRY.size / 2
    assert answers(pickle.loads(pickle.dumps(corpus))[89_999] for corpus in opened) == 4 * ["89999"]
    assert list(tmp_path.iterdir()) == [path] and len(list(cache.glob("*.index"))) == 1
    assert answers(open_corpus(manifest(path, {"audio": "a.wav", "text": "edited"}))) == ["edited"]


@pytest.mark.parametrize(
    "name, text, cause",
    [
        ("a.jsonl", "", "has no rows"),
        ("a.jsonl", "{\0}\0", "not UTF-8"),
        ("a.tsv", "x\ty\n1\t2\n", "found no header"),
        ("a.parquet", "version https://git-lfs", "not parquet"),
        ("a.docx", "x", "not a corpus"),
    ],
)
def test_what_is_no_corpus_is_refused(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        open_corpus(write(tmp_path / name, text))


@pytest.mark.parametrize("later", ["row", '"row', 'row"', '"a, row"'])
def test_an_open_quotation_mark_swallows_no_rows(tmp_path, later):
    texts = ["row", '"open', "row", later, "row"]
    with pytest.raises(InputError, match="line 3: .*quotation mark left open"):
        open_corpus(write(tmp_path / "a.csv", "file_name,text\n" + "".join(f"a.flac,{text}\n" for text in texts)))


def stored(folder, form, splits):
    """A corpus with one row in each split, whose transcript is the split's name."""
    rows = [{"audio": "a.wav", "text": split or "none", "Split": split} for split in splits]
    if form == "csv":
        return write(folder / "a.csv", "audio,text,Split\n" + "".join(",".join(row.values()) + "\n" for row in rows))
    if form == "jsonl":
        return manifest(folder / "a.jsonl", *rows)
    if form == "json":
        return write(folder / "a.json", json.dumps(rows))
    if form == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "a.parquet")
        return folder
    for split in splits:
        name = f"en/{split}/metadata.jsonl" if form == "folders" else f"my_{split}-01.jsonl"
        manifest(folder / name, {"audio": "a.wav", "text": split or "none"})
    return folder / "*.jsonl" if form == "pattern" else folder


@pytest.mark.parametrize("form", ["csv", "jsonl", "json", "parquet", "folders", "files", "pattern"])
@pytest.mark.parametrize(
    "splits, trained, scored",
    [
        (["TEST", "TRAIN"], ["TRAIN"], ["TEST"]),
        (["Train", "testing", "training", "val"], ["Train", "training"], ["testing"]),
        (["dev", "train"], ["train"], ["dev"]),
        (["train", "ｔｅｓｔ", "ｔｒａｉｎ"], ["train", "ｔｒａｉｎ"], ["ｔｅｓｔ"]),
        (["holdout", "train"], ["train"], ["holdout"]),
        (["", "test"], ["none"], ["test"]),
        (["a", "b"], ["a", "b"], ["a", "b"]),
    ],
)
def test_splits_stay_apart_however_they_are_spelt_and_stored(tmp_path, form, splits, trained, scored):
    path = stored(tmp_path, form, splits)
    assert answers(open_corpus(path)) == trained
    assert answers(open_corpus(path, "test")) == scored


@pytest.mark.parametrize("form", ["jsonl", "parquet", "folders"])
def test_a_split_is_picked_by_name_where_none_is_for_training(tmp_path, form, monkeypatch):
    monkeypatch.setattr(tables, "SMALL_BYTES", 0)  # through the cache
    path = stored(tmp_path, form, ["Validation", "test"])
    with pytest.raises(InputError, match="no train split; pick one of dev, test"):
        open_corpus(path)
    assert answers(pickle.loads(pickle.dumps(open_corpus(f"{path}#dev")))) == ["Validation"]
    with pytest.raises(InputError, match="has no .*train"):
        open_corpus(f"{path}#train")


def test_the_step_of_a_path_that_is_a_splits_name_decides(tmp_path):
    names = ["clean/test/train_station", "clean/train/test_tube", "test_corpus/train"]
    stored(tmp_path, "folders", names)
    assert answers(open_corpus(tmp_path)) == names[1:] and answers(open_corpus(f"{tmp_path}#clean")) == [names[1]]


def test_a_bad_row_is_not_hidden_by_picking_a_split(tmp_path):
    path = stored(tmp_path, "jsonl", ["test", "train"])
    corpus = open_corpus(write(path, path.read_text() + "{broken\n"))
    assert len(corpus) == 2 and corpus[0].where.endswith("line 2")
    with pytest.raises(InputError, match="line 3: not valid JSON"):
        corpus[1]


def test_parquet_keeps_the_nulls_that_were_written(tmp_path):
    def row(name, arguments, required):
        schema = {"properties": {key: {"type": "string"} for key in arguments}, "required": required}
        call = {"role": "assistant", "tool_calls": [{"name": name, "arguments": arguments}]}
        return {"messages": [call], "tools": [{"name": name, "parameters": schema}]}

    rows = [
        row("weather", {"city": "Paris", "unit": None}, ["unit"]),
        row("weather", {"city": "Oslo", "unit": "C"}, ["unit"]),
        row("music", {"genre": "jazz", "year": None}, []),
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for chat, written in zip(open_corpus(tmp_path), rows, strict=True):
        assert chat.messages[0]["tool_calls"][0]["function"] == written["messages"][0]["tool_calls"][0]
        assert chat.tools[0]["function"]["parameters"] == written["tools"][0]["parameters"]


def chat_row(content, **columns):
    return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": "Yes."}]} | columns


@pytest.mark.parametrize(
    "content, columns, kinds",
    [
        ("<audio>Same as<audio>", {"audios": ["a.wav", "b.wav"]}, ["a.wav", "Same as", "b.wav"]),
        ("<image>\n<|audio|>", {"audio": "a.wav", "images": ["a.png"]}, ["a.png", "\n", "a.wav"]),
        ([{"type": "image"}, {"type": "text", "text": "Is it?"}], {"image": {"path": "a.png"}}, ["a.png", "Is it?"]),
        ([{"type": "audio", "path": "a.wav"}], {"audio": "original.wav"}, ["a.wav"]),
        ("What is HTML's <audio>?", {"audios": []}, ["What is HTML's <audio>?"]),
    ],
)
def test_files_beside_messages_take_their_places(tmp_path, content, columns, kinds):
    [chat] = open_corpus(manifest(tmp_path / "a.jsonl", chat_row(content, system="Be brief.", **columns)))
    system, user, _ = (message["content"] for message in chat.messages)
    assert [part.get("text") or (part.get("clip") or part["picture"]).source.name for part in user] == kinds
    assert system[0]["text"] == "Be brief."
    [again] = open_corpus(manifest(tmp_path / "b.jsonl", chat.row))  # as synth.py would write it out
    assert again.row == chat.row


def test_sound_in_a_parquet_column_beside_messages_is_heard(tmp_path):
    soundfile.write(sound := io.BytesIO(), np.zeros(80), 8000, format="WAV")
    rows = [chat_row("<audio>", audios=[{"bytes": sound.getvalue(), "path": "x.wav"}])]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert len(clip(open_corpus(tmp_path)[0]).waveform) == 160


@pytest.mark.parametrize(
    "row, cause",
    [
        (chat_row("Which note?", audios=["a.wav"]), "audios has 1 file.*0 <audio> tag"),
        (chat_row("<image><image>", images=["a.png"]), "images has 1 file.*2 <image> tag"),
        (chat_row("<video>", videos=["a.mp4"]), "videos are not supported"),
        (chat_row("<audio>a.wav</audio>"), "list the path in audios"),
        ({"audio": "a.wav", "question": "Who speaks?", "answer": "A child."}, "is no transcript"),
        (chat_row("word " * 200_000), "the limit is 1,000,000"),
        (chat_row("Hi", tools=[{"name": "f", "description": "word " * 200_000}]), "the limit is 1,000,000"),
        ({"audio": "a.wav", "text": "word " * 200_001}, "the limit is 1,000,000"),
    ],
)
def test_a_row_that_cannot_be_trained_as_written_is_refused(tmp_path, row, cause):
    with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{cause}"):
        open_corpus(manifest(tmp_path / "a.jsonl", row))[0]


@pytest.mark.parametrize("name, form", [("a.jsonl", "{}"), ("a.json", "[\n{}]"), ("a.csv", "audio,text\n{}")])
def test_a_huge_row_is_refused_before_it_is_parsed(tmp_path, monkeypatch, name, form):
    monkeypatch.setattr(tables, "MAX_ROW_BYTES", 2**20)
    with pytest.raises(InputError, match="line .: a row must be under 1 MB"):
        open_corpus(write(tmp_path / name, form.format('{"text": "' + "a" * 2**20 + '"}')))[0]


def test_a_file_that_is_shorter_than_its_row_says_is_refused(tmp_path):
    audio.write(tmp_path / "a.flac", np.zeros(audio.RATE))
    rows = ({"audio": "a.flac", "text": "a", "duration": duration} for duration in (1.4, "0:01", 2))
    rounded, odd, halved = map(clip, open_corpus(manifest(tmp_path / "m.jsonl", *rows)))
    assert len(rounded.waveform) == len(odd.waveform) == audio.RATE
    with pytest.raises(InputError, match="ends at 1.00 s, but .* 2 s"):
        _ = halved.waveform
