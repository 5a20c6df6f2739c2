"""The format, the two-level model, its training, and its replies."""

import json
import shutil
from dataclasses import replace

import numpy as np
import plainly
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import assert_identical, column, job, launch, run, torchrun
from voices import (
    ANSWERS,
    follow_a_script,
    frames,
    noise,
    spoken_part,
    tiny_parts,
    tiny_voila,
    toy_call,
    toy_recipe,
    turn,
)

import eval as evaluation
from data import Source, Tree
from generate import Context, advance
from losses import mixture_loss
from model import load
from support.formats import audio
from support.formats.audio import Clip
from support.formats.config import InputError
from support.formats.conversation import parse
from support.formats.released import SMALL_DECODER
from support.formats.tables import write_rows
from voila import codec, speak
from voila.duplex import Call
from voila.eval import in_a_call
from voila.model import Frame, VoiceMark
from voila.model import load as load_voila
from voila.sequence import VoilaChat
from voila.speak import VoilaPipeline
from voila.train import frame_rows, with_codes

HEARD = {"type": "codes", "codes": frames(7, 8)}
SAID = spoken_part("Hello there", frames(1, 2, 3), [0, 2])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny_voila(tmp_path_factory.mktemp("voila"))


@pytest.fixture(scope="module")
def chat(saved):
    return VoilaChat(load_voila(saved, "fp32").cpu())


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return VoilaPipeline(run(toy_recipe(folder), folder / "run") / "model")


def sequence(chat, *messages, **row):
    [only] = chat.turns(parse({"messages": list(messages), "voice": "ada"} | row, None, ""))
    return only


def drawn(chat, tokens):
    def name(token):
        if isinstance(token, Frame):
            return {tuple: "S", int: "-"}.get(type(token.own), "") + ("h" if token.heard else "")
        token = token.mark if isinstance(token, VoiceMark) else token
        marks = dict(zip(chat.marks, chat.marks._fields))
        return f"<{marks[token]}>" if token in marks else chat.model.tokenizer.decode([token]).strip()

    return " ".join(map(name, tokens))


CHAT_VOICE, TTS_VOICE = (f"<{k}_voice_start> <{k}_voice> <{k}_voice_end>" for k in ("chat", "tts"))


@pytest.mark.parametrize(
    "asked, answer, prompt, reply",
    [
        (["Transcribe: ", HEARD], "yes", "<human> Transcribe : -h -h <in_text>", "yes"),
        (["Say: Hello there"], SAID, f"{TTS_VOICE} <human> Say : Hello there <in_audio>", "Hello S S there S"),
        (["yes"], "no", "<human> yes <in_text>", "no"),
        ([HEARD], "no", "<human> -h -h <in_text>", "no"),
        (["yes"], SAID, f"{CHAT_VOICE} <human> yes <in_audio>", "Hello S S there S"),
        ([HEARD], SAID, f"{CHAT_VOICE} <human> -h -h <in_audio>", "Hello S S there S"),
    ],
)
def test_every_task_has_one_format_with_a_persona_and_loss_on_the_reply_alone(chat, asked, answer, prompt, reply):
    messages = [turn("system", "no"), turn("user", *asked)]
    whole = sequence(chat, *messages, turn("assistant", answer))
    assert drawn(chat, whole.tokens) == f"<system> no {prompt} <voila> {reply} <eos>"
    assert drawn(chat, whole.targets) == f"{reply} <eos>"
    opening = chat.prompt(parse({"messages": messages}, None, ""), chat.voice("ada") if answer is SAID else None)
    assert opening == whole.tokens[: whole.supervised[0]]


def test_with_word_times_each_heard_frame_is_to_name_the_word_of_three_frames_before(chat):
    timed = spoken_part("Hello there", frames(*range(8)), [1, 3])
    whole = sequence(chat, turn("user", timed), turn("assistant", "no"))
    assert drawn(chat, chat.model.targets(whole.targets)[:, 0].tolist()) == "Hello Hello there there no <eos>"
    untimed = sequence(chat, turn("user", {"type": "codes", "codes": timed["codes"]}), turn("assistant", "no"))
    assert torch.equal(chat.model.inputs(whole.tokens).ids, chat.model.inputs(untimed.tokens).ids)


def test_a_frames_rows_add_up_alike_whichever_acoustic_codes_spell_its_vector():
    entries = torch.randn(4, 16, 8)
    entries[2, 1] = entries[1, 0] + entries[2, 0] - entries[1, 1]
    rows = frame_rows(entries, 12).view(4, 16, 12)
    torch.testing.assert_close(rows[1, 0] + rows[2, 0], rows[1, 1] + rows[2, 1])


def test_in_a_call_every_frame_has_both_sides_and_text_takes_no_time(chat):
    whole = sequence(chat, *toy_call(1, "ada", interrupted=True)["messages"], duplex=True)
    assert drawn(chat, whole.targets) == "-h -h -h -h -h -h <voila> Hello Sh Sh Sh <eos> -h -h -h -h -h"


WORDS = st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1, max_size=6) | st.just("<|im_end|>")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(WORDS, st.lists(st.integers(0, 15), max_size=4)), min_size=1, max_size=6))
def test_interleaving_round_trips_and_each_word_comes_just_before_its_own_frames(chat, words):
    text, codes = " ".join(word for word, _ in words), frames(*(code for _, own in words for code in own))
    firsts = np.cumsum([0, *(len(own) for _, own in words)])[:-1].tolist()
    tokens = chat.interleave(spoken_part(text, codes, firsts))
    assert chat.separate(tokens) == (text, list(map(tuple, codes)))
    owners = [chat.separate(tokens[:i])[0].count(" ") for i, token in enumerate(tokens) if isinstance(token, Frame)]
    assert owners == [i for i, (_, own) in enumerate(words) for _ in own]
    assert not {*tokens} & {*chat.marks, *chat.model.tokenizer.controls.values()}


@pytest.mark.parametrize(
    "part, row, cause",
    [
        (SAID | {"codes": [[1, 2, 3]]}, {}, "a frame must be 4 codes"),
        (SAID | {"codes": [[1, 2, 3, 16]]}, {}, "from 0 to 15"),
        (SAID | {"first_frames": [0]}, {}, "each of the text's 2 words"),
        (SAID | {"first_frames": [2, 1]}, {}, "in order"),
        ({"type": "input_audio", "input_audio": {"data": ""}}, {}, "nanovoice encode"),
        (SAID, {"codec": 5}, "another codec's"),
        (SAID, {"voice": None}, 'needs a "voice"'),
        (SAID, {"voice": "cy"}, "there are: ada, bob"),
        (SAID, {"voice": "../ada"}, "only letters"),
        (SAID, {"voice": [1, 2]}, "voice_width is 64"),
        (SAID | {"at": 0}, {"duplex": True}, "must fit"),
    ],
)
def test_a_bad_row_says_why(chat, part, row, cause):
    with pytest.raises(InputError, match=cause):
        sequence(chat, turn("user", HEARD), turn("assistant", part), **row)


def test_embeddings_are_averaged_over_levels_and_streams_and_text_is_unchanged(chat):
    model, (own, heard) = chat.model, map(tuple, frames(1, 5))
    table, voice = model.decoder.embed_tokens.weight, chat.voice("ada")
    spoken_rows, heard_rows = table[model.first_code :].view(2, 4, 16, -1)
    a, b = spoken_rows[range(4), list(own)].mean(0), heard_rows[range(4), list(heard)].mean(0)
    tokens = [
        65,
        Frame(own, None),
        Frame(own, heard),
        Frame(model.marks.listen, heard),
        VoiceMark(9, voice),
    ]
    expected = [table[65], a, (a + b) / 2, (table[model.marks.listen] + b) / 2]
    expected.append(table[9] + model.voice_projector(torch.tensor(voice)))
    torch.testing.assert_close(model.embed(model.inputs(tokens)), torch.stack(expected))


def test_streamed_equals_whole_and_no_position_sees_a_later_one(chat):
    tokens, context = sequence(chat, *toy_call(3, "bob", False)["messages"], duplex=True).tokens, Context()
    whole = plainly.hidden(chat.model, tokens)
    streamed = [advance(chat.model, [context], [tokens[: i + 1]]) for i in range(len(tokens))]
    torch.testing.assert_close(torch.cat(streamed), whole, atol=1e-5, rtol=1e-4)


def test_the_loss_is_the_choice_of_a_frame_plus_its_codes_each_given_only_the_levels_before(chat):
    model, whole = chat.model, sequence(chat, turn("user", HEARD), turn("assistant", SAID))
    hidden, expected = model(Tree([whole]).view(model)), []
    for row, target in zip(hidden, whole.targets):
        codes = target.own if isinstance(target, Frame) else ()
        cost = F.cross_entropy(model.head @ row, torch.tensor(model.marks.frame if codes else target))
        for level, code in enumerate(codes):
            state = model.audio_transformer(row[None], torch.tensor([codes[:level]], dtype=torch.long))[0, -1]
            cost = cost + F.cross_entropy(model.audio_transformer.heads[level] @ state, torch.tensor(code)) / 4
        expected.append(cost)
    weight = torch.rand(len(hidden))
    loss, ce, _ = model.loss(mixture_loss, hidden, model.targets(whole.targets), ce_weight=weight)
    torch.testing.assert_close((ce, loss), (torch.stack(expected), torch.stack(expected) @ weight))


def test_a_pretrained_backbone_keeps_its_words(tmp_path):
    backbone = load(SMALL_DECODER, "fp32").cpu()
    model = with_codes(SMALL_DECODER, tiny_parts(tmp_path).voila, 0).build(torch.device("cpu"), torch.float32)
    ours, theirs = (advance(m, [Context()], [[5, 6, 7]]) @ m.decoder.head.T for m in (model, backbone))
    torch.testing.assert_close(ours[:, : model.marks.system], theirs, atol=1e-3, rtol=1e-4)


def test_a_trained_model_reads_out_in_the_requested_voice_and_transcribes(trained):
    utterances = [trained.begin(speak.request("Say: Hello there"), trained.voice(name)) for name in ANSWERS]
    for code in 7, 8:
        asked = parse(
            {"messages": [turn("user", "Transcribe: ", {"type": "codes", "codes": frames(code, code)})]}, None, ""
        )
        utterances.append(trained.begin(asked, None))
    speak.complete(trained.model, utterances, temperature=0)
    expected = [("Hello there", [*map(tuple, frames(*codes))]) for codes in ANSWERS.values()] + [
        ("yes", []),
        ("no", []),
    ]
    assert [trained.chat.separate(utterance.tokens[utterance.start :]) for utterance in utterances] == expected


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_trained_model_takes_its_own_turns_with_the_very_tokens_of_training(trained, interrupted):
    row = toy_call(3, "bob", interrupted)
    call = Call(trained.chat, trained.codec, trained.voice("bob"), temperature=0)
    outputs = [call.step(tuple(frame)) for frame in row["messages"][0]["content"][0]["codes"]]
    assert call.tokens == sequence(trained.chat, *row["messages"], voice="bob", duplex=True).tokens
    assert "".join(output.text for output in outputs) == (" Hello" if interrupted else " Hello there")
    assert [i for i, output in enumerate(outputs) if output.codes] == list(range(7, 10 if interrupted else 13))


def test_a_call_is_the_same_however_its_sound_is_cut(chat, saved):
    tokenizer, sound = codec.load(saved / "codec"), noise(40, seed=2)
    calls = [Call(chat, tokenizer, chat.voice("ada"), temperature=0) for _ in range(2)]
    whole, pieces = (
        calls[0].hear(sound),
        [output for piece in np.array_split(sound, 97) for output in calls[1].hear(piece)],
    )
    assert len(whole) == 40 and whole == pieces and calls[0].tokens == calls[1].tokens


def test_a_scored_call_gives_all_that_was_said_and_lets_the_last_reply_end(saved, monkeypatch):
    pipeline = follow_a_script(VoilaPipeline(saved), monkeypatch)
    speech = in_a_call(pipeline, Clip(np.zeros(audio.RATE, np.float32)), pipeline.voice("ada"))
    words = speech.text.split()
    assert {*words} == {"Hello"} and len(words) >= 6 and len(speech.waveform) == 3 * len(words) * codec.FRAME


def held_bytes(thing):
    if isinstance(thing, torch.Tensor):
        return thing.untyped_storage().nbytes()
    return (
        sum(map(held_bytes, thing.values() if isinstance(thing, dict) else thing))
        if isinstance(thing, dict | tuple)
        else 0
    )


def test_a_call_of_ten_minutes_keeps_its_memory_flat(saved, monkeypatch):
    pipeline = follow_a_script(VoilaPipeline(saved), monkeypatch)
    call, sizes, frames_spoken = Call(pipeline.chat, pipeline.codec, pipeline.voice("ada")), [], 0
    monkeypatch.setattr(pipeline.model.audio_transformer, "sample", lambda *args: [(1, 2, 3, 4)])  # it keeps nothing
    for _ in range(150):  # of 4 s each
        outputs = call.hear(noise(50))
        frames_spoken += sum(bool(output.codes) for output in outputs)
        call.sound(outputs[1])  # never a quiet one, so this stream is never started afresh
        sizes.append(held_bytes((call.encoder_state, call.decoder_state, call.context.cache.layers)))
        assert len(call.tokens) < 160
    assert frames_spoken == 4500 and max(sizes[15:]) == max(sizes[:15])


def test_two_ranks_equal_one_and_resumed_equals_uninterrupted(tmp_path):
    recipe = toy_recipe(tmp_path, steps=6, packs_per_step=3, learning_rate=1e-3, muon=True)
    recipe.sources[0].augment = True
    stopped = [job(recipe, tmp_path / "resumed", harm=(0, "step", 3, "stop")), job(recipe, tmp_path / "resumed")]
    statuses, output = launch(tmp_path, [job(recipe, tmp_path / "two"), *stopped], torchrun(2))
    assert statuses == [0] and (tmp_path / "resumed.harmed").exists(), output[-3000:]
    assert column(tmp_path / "two") == pytest.approx(column(run(recipe, tmp_path / "one")), abs=2e-3)
    assert_identical(tmp_path / "resumed", tmp_path / "two")
    with pytest.raises(InputError, match="take no kl"):
        run(replace(recipe, sources=[Source("calls", recipe.sources[0].path, kl=1.0)]), tmp_path / "kl")


def test_a_saved_model_brings_its_codec_and_voices_and_runs_from_the_commands(saved, tmp_path, capsys):
    model = shutil.copytree(saved, tmp_path / "moved")
    assert json.loads((model / "config.json").read_text())["codec"] == "./codec"
    with pytest.raises(InputError, match="made no sound"):  # this model is not trained
        speak.main(str(model), say="Hello 2", out=tmp_path / "a.wav", voice="bob")
    assert capsys.readouterr().out == "Hello two\n" and not (tmp_path / "a.wav").exists()
    audio.write(tmp_path / "b.wav", noise(5))
    write_rows(tmp_path / "b.jsonl", [{"audio": "b.wav", "text": "yes"}])
    evaluation.main("asr", str(model), tmp_path / "b.jsonl", json=tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["failed"] == 0
    with pytest.raises(InputError, match="would overwrite"):
        speak.main(str(model), tmp_path / "b.wav", out=tmp_path / "b.wav")
