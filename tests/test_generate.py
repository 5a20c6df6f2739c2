"""Decoding with caches, in batches and from a shared prefix equals the naive loop."""

import plainly
import pytest
import torch

import generate
from generate import Context, next_logits, sample
from model import load, save
from support.formats import audio
from support.formats.audio import Clip
from support.formats.chat import Chat, question
from support.formats.config import InputError
from support.formats.conversation import Conversation
from support.formats.toy import ToyCorpus, beeps


def naive_logits(model, tokens):
    return plainly.hidden(model, tokens)[-1] @ model.decoder.head.T


def complete(model, prompts, shared):
    steps = list(generate.decode(model, prompts, 6, 0, shared))
    return [[step[i] for step in steps if i in step] for i in range(len(prompts))]


def test_batched_and_cached_equals_the_naive_loop(toy):
    for parameter in toy.decoder.layers.parameters():
        parameter.normal_(std=0.5)  # at its first weights the model only repeats the last token
    prompts = [Chat(toy).prompt(question(ToyCorpus("transcripts")[i])[0]) for i in range(4)]
    shared = Context()
    replies = complete(toy, prompts[:3], shared) + complete(toy, prompts[3:], shared)
    assert len(set(map(tuple, replies))) > 1
    assert replies == [generate.plain_decode(toy, prompt, 6) for prompt in prompts]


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
