"""Decoding with caches, in batches and from a shared prefix equals the naive loop."""

import pytest
import torch

import audio
import generate
import store
from chat import Chat, question
from config import InputError
from generate import Context, complete, next_logits, sample
from toy import ToyCorpus, beeps


def naive_logits(model, tokens):
    T = len(tokens)
    return model(tokens, list(range(T)), [T] * T)[-1] @ model.decoder.head.T


def test_batched_and_cached_equals_the_naive_loop(toy):
    for parameter in toy.decoder.layers.parameters():
        parameter.normal_(std=0.5)  # at its first weights the model only repeats the last token
    prompts = [Chat(toy).prompt(question(ToyCorpus("transcripts")[i])[0]) for i in range(4)]
    shared = Context()
    replies = complete(toy, prompts[:3], 6, 0, shared) + complete(toy, prompts[3:], 6, 0, shared)
    assert len(set(map(tuple, replies))) > 1
    for prompt, reply in zip(prompts, replies):
        assert reply == [naive_logits(toy, prompt + reply[:n]).argmax() for n in range(len(reply))]


def test_a_context_follows_a_sequence_that_grows_shrinks_or_changes(toy):
    context, clip, other = Context(), toy.slots(beeps("abc")), toy.slots(beeps("hhh"))
    for tokens in ([1, *clip, 2], [1, *clip, 2, 3, 4], [1, *clip, 2, 3, 4], [1, *clip], [1, *other, 2], [9]):
        torch.testing.assert_close(next_logits(toy, [context], [tokens])[0], naive_logits(toy, tokens))


def test_sampling_follows_the_temperature():
    logits = torch.tensor([0.9, 0.1]).log().expand(4000, 2)
    assert [sum(sample(logits, t)) / 4000 for t in (0, 1, 2)] == pytest.approx([0, 0.1, 0.25], abs=0.02)


def test_the_command_prints_a_reply_and_names_a_bad_clip(toy, tmp_path, capsys):
    store.save(toy, tmp_path / "model")
    audio.write(tmp_path / "a.wav", beeps("abc").waveform)
    generate.main(str(tmp_path / "model"), tmp_path / "a.wav", max_tokens=3)
    assert capsys.readouterr().out
    with pytest.raises(InputError, match="b.wav not found"):
        generate.main(str(tmp_path / "model"), tmp_path / "b.wav")
    with pytest.raises(InputError, match="the prompt has"):
        generate.main(str(tmp_path / "model"), prompt="a" * 200_000)
