"""Decoding with caches, in batches and from a shared prefix equals the naive loop."""

from types import SimpleNamespace

import numpy as np
import plainly
import pytest
import torch
from conftest import ROOT

import generate
from generate import Context, next_logits, sample
from model import load, save
from support.formats import audio
from support.formats.audio import Clip
from support.formats.chat import Chat, question
from support.formats.config import InputError
from support.formats.conversation import TRANSCRIBE, Conversation
from support.formats.guesses import LOOP_TOKENS, Guesser
from support.formats.toy import ToyCorpus, beeps


def naive_logits(model, tokens):
    return plainly.hidden(model, tokens)[-1] @ model.decoder.head.T


def complete(model, prompts, shared):
    return list(generate.decode(model, prompts, 6, 0, shared))[-1]


def test_batched_and_cached_equals_the_naive_loop(toy):
    for parameter in toy.decoder.layers.parameters():
        parameter.normal_(std=0.5)  # at its first weights the model only repeats the last token
    prompts = [Chat(toy).prompt(question(ToyCorpus("transcripts")[i])[0]) for i in range(4)]
    shared = Context()
    replies = complete(toy, prompts[:3], shared) + complete(toy, prompts[3:], shared)
    assert len(set(map(tuple, replies))) > 1
    assert replies == [generate.plain_decode(toy, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("right", [0, 1, 3, 99])
def test_guesses_save_steps_when_right_and_never_change_a_reply(toy, right, device):
    for parameter in toy.decoder.layers.parameters():
        parameter.normal_(std=0.5)
    prompts = [Chat(toy).prompt(question(ToyCorpus("transcripts")[i])[0]) for i in range(3)]
    plain = [generate.plain_decode(toy, prompt, 25) for prompt in prompts]
    toy.tokenizer.stops = {plain[0][-3]}  # which comes in the middle of a guess
    expected = [generate.plain_decode(toy, prompt, 25) for prompt in prompts]

    def guesser(truth):
        def guess(reply):  # now and then nothing, so that guessing and the lockstep take turns
            ahead = truth[len(reply) :] * bool(len(reply) % 3 < 2)
            return [(token + (i == right)) % 256 for i, token in enumerate(ahead)]

        return SimpleNamespace(guess=guess)

    steps = list(generate.decode(toy.to(device), prompts, 25, 0, Context(), [guesser(truth) for truth in plain]))
    assert steps[-1] == expected and (len(steps) < max(map(len, expected))) == (right > 0)


def test_words_that_the_prompt_holds_are_guessed_up_to_its_next_clip(toy):
    guesser = Guesser(Chat(toy), [*b"Say: a quick fox", *toy.slots(beeps("abc")), *b"\n"], [])
    guesses = [bytes(guesser.guess(list(reply))) for reply in (b"a", b"a q", b"a quick", b"zebra")]
    assert guesses == [b"", b"uick f", b" fox", b""]


@pytest.mark.parametrize(
    "text, prompt, cut",
    [
        ("Well. " + "The sea is the sea. " * 50, "", True),
        ("a" * 999, "", True),
        ("0" * 999, "", True),
        ("A googol is 1" + "0" * 100, "", False),
        (str([[0] * 10] * 10), "", False),
        ("".join(f"{i}. Buy milk.\n" for i in range(60)), "", False),
        ("No, no, no, no, no, no, no.", "", False),
        ("And the chorus is sung three times over, just as it is written. " * 3, "", False),
        ("la " * 100, "Copy this: " + "la " * 100, False),
        ("la " * 300, "Copy this: " + "la " * 100, True),
    ],
    ids=range(10),
)
def test_a_loop_is_ended_and_other_repetition_is_not(toy, text, prompt, cut):
    reply = generate.Generation(list(prompt.encode()), max_tokens=4096)
    reply.accept([*text.encode(), *toy.tokenizer.stops], toy)
    assert reply.finish == ("length" if cut else "stop")


def test_a_model_that_loops_is_stopped_long_before_its_limit(toy):
    for parameter in toy.decoder.layers.parameters():
        parameter.zero_()  # so that the model only repeats the last token
    [tokens] = list(generate.decode(toy, [list(b"aaa")], 2000, 0, Context()))[-1]
    assert tokens == [ord("a")] * LOOP_TOKENS


def test_a_clip_is_transcribed_only_if_it_has_speech_however_quiet(toy, tmp_path):
    for parameter in toy.decoder.layers.parameters():
        parameter.normal_(std=0.5)
    audio.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0, 1e-3, 48_000))
    audio.write(tmp_path / "quiet.wav", 0.02 * audio.read(ROOT / "tests/digit.flac"))
    hiss, quiet = (
        generate.reply(toy, TRANSCRIBE, tmp_path / f"{name}.wav", max_tokens=3) for name in ("hiss", "quiet")
    )
    assert quiet and not hiss


def test_a_context_follows_a_sequence_that_grows_shrinks_or_changes(toy):
    context, clip, other = Context(), toy.slots(beeps("abc")), toy.slots(beeps("hhh"))
    for tokens in ([1, *clip, 2], [1, *clip, 2, 3, 4], [1, *clip, 2, 3, 4], [1, *clip], [1, *other, 2], [9]):
        torch.testing.assert_close(next_logits(toy, [context], [tokens])[0], naive_logits(toy, tokens))


def test_sampling_follows_the_temperature():
    logits = torch.tensor([0.9, 0.1]).log().expand(4000, 2)
    assert [sum(sample(logits, t)) / 4000 for t in (0, 1, 2)] == pytest.approx([0, 0.1, 0.25], abs=0.02)


def test_the_command_prints_a_reply_and_names_a_bad_clip(toy, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(generate, "load", lambda name: load(name, "fp32").cpu())
    for parameter in toy.decoder.layers.parameters():
        parameter.normal_(std=0.5)
    save(toy, tmp_path / "model")
    audio.write(tmp_path / "a.wav", beeps("abc").waveform)
    generate.main(str(tmp_path / "model"), tmp_path / "a.wav", max_tokens=3)
    asked = Conversation([{"role": "user", "content": [{"type": "audio", "clip": Clip(tmp_path / "a.wav")}]}])
    expected = toy.tokenizer.decode(generate.plain_decode(toy, Chat(toy).prompt(asked), 3)).strip()
    assert expected and capsys.readouterr().out == expected + "\n"
    assert generate.reply(toy, audio=str(tmp_path / "a.wav"), max_tokens=3) == expected
    with pytest.raises(InputError, match="b.wav not found"):
        generate.main(str(tmp_path / "model"), tmp_path / "b.wav")
    with pytest.raises(InputError, match="the prompt has"):
        generate.main(str(tmp_path / "model"), prompt="a" * 200_000)
