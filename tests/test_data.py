"""Packed equals alone; the mixture follows its weights; and the stream is the same however it is split or resumed."""

import json
import re
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import plainly
import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from runs import write_chats

import data
from data import DataShard, Example, Mixture, Source, Tree, batches, make_example, make_pack
from model import load, save
from support.formats import audio, survey
from support.formats.chat import Chat, Turn
from support.formats.config import InputError
from support.formats.corpora import open_corpus
from support.formats.sampling import shuffled
from support.formats.toy import ToyCorpus, beeps
from support.synthesis.augment import augment
from support.training.recipe import read_recipe

SOURCES = [Source("a", "toy:transcripts", 3), Source("b", "toy:calls"), Source("c", "toy:chats", 2, 0, 1, True)]


def mixture_of(model, sources, pack_tokens, packs_per_step=1):
    return Mixture(sources, partial(make_example, Chat(model)), 0, pack_tokens, packs_per_step)


def test_a_shared_prefix_is_laid_out_once():
    tree = Tree([Turn([1, 2, 3, 4, 9], [3, 4]), Turn([7, 9], [1]), Turn([1, 2, 5, 9], [2, 3])])
    tokens, positions, ends, rows = tree.flatten()
    assert tokens == [1, 2, 3, 4, 5, 7]
    assert positions == [0, 1, 2, 3, 2, 0]
    assert ends == [5, 5, 4, 4, 5, 6]
    assert rows == [2, 3, 5, 1, 4]


def test_packed_equals_alone_in_loss_and_gradient(toy):
    def losses(hidden, targets):
        return F.cross_entropy(toy.decoder.logits(hidden), torch.as_tensor(targets), reduction="none")

    def by_itself(turn):
        return losses(plainly.hidden(toy, turn.tokens)[[i - 1 for i in turn.supervised]], turn.targets)

    parameters = [*toy.projector.requires_grad_().parameters(), *toy.decoder.requires_grad_().parameters()]
    rows = [ToyCorpus(kind)[i] for i in (0, 1, 1) for kind in ("calls", "transcripts", "text", "chats")]
    examples = [make_example(Chat(toy), row) for row in rows]
    pack = make_pack(toy, SOURCES, examples)
    packed = losses(toy(pack.audio_view), pack.targets)
    alone = torch.cat([by_itself(turn) for example in examples for turn in example.audio_view])
    assert len(pack.audio_view.positions) < 0.7 * sum(len(example.tree) for example in examples)
    torch.testing.assert_close(packed, alone)
    torch.testing.assert_close(*(torch.autograd.grad(loss.mean(), parameters) for loss in (packed, alone)))


def test_views_that_disagree_are_refused():
    with pytest.raises(InputError, match="same supervised tokens"):
        Example(0, [Turn([1, 2, 3], [1, 2])], [Turn([1, 2, 3], [2])], 0)


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 1000])
def test_shuffling_is_a_permutation(size):
    first, second = ([shuffled(i, size, key) for i in range(size)] for key in "ab")
    assert sorted(first) == sorted(second) == list(range(size))
    assert size < 4 or first != second


def test_sources_are_drawn_by_weight_and_packs_are_full(toy):
    shard = DataShard(mixture_of(toy, SOURCES, 1024), 0)
    packs = [make_pack(toy, SOURCES, shard.next_examples()) for _ in range(20)]
    examples = sum(pack.counts[:, 0] for pack in packs)
    assert (examples / examples.sum()).tolist() == pytest.approx([3 / 6, 1 / 6, 2 / 6], abs=0.05)
    sizes = [len(pack.audio_view.positions) for pack in packs]
    assert max(sizes) <= 1024 and sum(sizes) / 20 / 1024 >= 0.992
    for pack in packs:
        assert (
            pack.distilled.tolist()
            == pack.kl_weight.nonzero()[:, 0].tolist()
            == (pack.sources == 2).nonzero()[:, 0].tolist()
        )
        assert len(pack.text_view.predictors) == len(pack.distilled)


def contents(batch):
    """What each pack of a batch holds: its ids, its sound and its targets."""
    packs = [(pack.audio_view.inputs, pack.targets) for pack in batch.packs if len(pack.targets)]
    return [
        (x.ids.tolist(), x.clips.sizes.tolist(), x.clips.samples.numpy().tobytes(), targets.tolist())
        for x, targets in packs
    ]


def test_the_stream_is_the_same_on_any_number_of_ranks_and_after_a_resume(toy):
    mixture = mixture_of(toy, SOURCES, 200, 3)
    whole = list(islice(batches(mixture, toy, {}, 0, 1), 4))
    saved = json.loads(json.dumps(whole[1].shards))
    first, second = (list(islice(batches(mixture, toy, saved, rank, 2), 2)) for rank in range(2))
    for expected, a, b in zip(whole[2:], first, second):
        assert len(a.packs) == len(b.packs)
        assert contents(expected) == [contents(a)[0], contents(b)[0], contents(a)[1]]


@pytest.mark.parametrize("workers, ranks", [(1, 1), (3, 1), (2, 3)])
def test_the_stream_is_the_same_with_any_number_of_workers(toy, tmp_path, workers, ranks):
    spoilt = Source("d", write_chats(tmp_path / "d.jsonl", 50, bad=[7]))
    mixture = replace(mixture_of(toy, [*SOURCES, spoilt], 200, 3), max_bad_rows=1)
    first, *expected = islice(batches(mixture, toy, {}, 0, ranks), 4)
    resumed = islice(batches(mixture, toy, json.loads(json.dumps(first.shards)), 0, ranks, workers), 3)
    assert [(contents(batch), batch.shards) for batch in resumed] == [(contents(b), b.shards) for b in expected]


def test_a_source_with_many_bad_rows_is_not_skipped_for_ever(toy, tmp_path):
    source = Source("a", write_chats(tmp_path / "a.jsonl", 5, bad=range(6)))
    batch = next(batches(replace(mixture_of(toy, [source], 64), max_bad_rows=100), toy, {}, 0, 1, workers=1))
    assert re.search("a.jsonl, line .*over 10% of this source's rows", str(batch.error))


def test_only_clips_that_will_come_again_have_a_key_for_the_frame_cache(toy):
    mixture = replace(mixture_of(toy, SOURCES, 200), cache_frames=True)
    plain, augmented = ([mixture.conversation(s, i).parts("audio")[0] for i in range(202)] for s in (0, 2))
    keys = {(part["clip"].key, part["text"]) for part in plain}
    assert len(keys) == len({key for key, _ in keys}) == len({text for _, text in keys})
    assert not any(part["clip"].key for part in augmented)


def test_an_epoch_shows_each_example_once(toy):
    mixture = mixture_of(toy, SOURCES[1:2], 200, 1)
    first, second = ([mixture.conversation(0, 101 * epoch + i).where for i in range(101)] for epoch in range(2))
    assert len(set(first)) == 101 and set(first) == set(second) and first != second


def test_augmentation_is_repeatable_and_keeps_the_sound():
    tone = beeps("dddddd").waveform
    for seed in range(20):
        heard = augment(tone, np.random.default_rng(seed))
        assert np.array_equal(heard, augment(tone, np.random.default_rng(seed)))
        assert 1000 < np.abs(np.fft.rfft(heard)).argmax() * audio.RATE / len(heard) < 1400
        assert np.isfinite(augment(0 * tone, np.random.default_rng(seed))).all()


@pytest.fixture
def corpus(tmp_path):
    """A good row, and then one with this clip."""
    audio.write(tmp_path / "good.wav", beeps("abc").waveform)
    audio.write(tmp_path / "long.wav", beeps("a" * 150).waveform)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "corrupt.wav").write_bytes(b"RIFF" + bytes(range(200)))

    def write(path, text="abc"):
        parts = [{"type": "audio", "path": "good.wav", "text": "abc"}, {"type": "audio", "path": path, "text": text}]
        rows = [[{"role": "user", "content": [part]}, {"role": "assistant", "content": "ok"}] for part in parts]
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps({"messages": row}) + "\n" for row in rows))
        return tmp_path / "chats.jsonl"

    return write


@pytest.mark.parametrize(
    "path, text, cause",
    [
        ("missing.wav", "a", "missing.wav not found"),
        ("empty.wav", "a", "empty.wav is empty"),
        ("corrupt.wav", "a", "corrupt.wav .*corrupt"),
        ("long.wav", "a", "more than pack_tokens"),
        ("good.wav", None, "no text view"),
    ],
)
def test_a_bad_example_is_named_by_its_line(toy, corpus, path, text, cause):
    mixture = mixture_of(toy, [Source("a", str(corpus(path, text)), kl=1)], 100, 1)
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{cause}"):
        DataShard(mixture, 0).next_examples()


def test_a_clip_too_long_for_a_pack_is_refused_when_it_is_drawn(toy, tmp_path):
    audio.write(tmp_path / "a.flac", np.zeros(200 * audio.RATE))
    (tmp_path / "a.jsonl").write_text('{"audio": "a.flac", "text": "one"}')
    recipe = replace(read_recipe(ROOT / "recipes/toy.toml"), sources=[Source("a", str(tmp_path))])
    with pytest.raises(InputError, match="line 1: the sound lasts over 101 s, too long for pack_tokens"):
        recipe.mixture(toy).conversation(0, 0)


def test_a_tiny_corpus_still_makes_packs(toy, tmp_path):
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    (tmp_path / "one.jsonl").write_text(json.dumps(row))
    assert DataShard(mixture_of(toy, [Source("a", str(tmp_path / "one.jsonl"))], 64, 1), 0).next_examples()


@pytest.mark.parametrize("path, status, words", [("good.wav", 0, "2 usable rows"), ("missing.wav", 1, "line 2")])
def test_the_survey_lists_bad_rows(corpus, capsys, path, status, words):
    with pytest.raises(SystemExit) as stop:
        data.main(corpus(path))
    assert stop.value.code == status and words in capsys.readouterr().out


@pytest.mark.parametrize(
    "chats, warnings", [([2], ["again", "anything"]), ([4], ["anything"]), ([4, 0], []), ([0], [])]
)
def test_the_survey_warns_of_a_corpus_that_teaches_calling_for_ever_or_for_everything(
    tmp_path, capsys, chats, warnings
):
    asked, reply = {"role": "user", "content": "Go."}, {"role": "assistant", "content": "Fine."}
    call = {"role": "assistant", "tool_calls": [{"name": "go", "arguments": {}}]}
    exchange = [asked, call, {"role": "tool", "content": "ok"}, reply]
    rows = [{"messages": exchange[:length] or [asked, reply], "tools": [{"name": "go"}]} for length in chats]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(SystemExit) as stop:
        data.main(tmp_path / "chats.jsonl")
    lines = capsys.readouterr().err.splitlines()
    assert stop.value.code == 0 and len(lines) == len(warnings)
    assert all(word in line for word, line in zip(warnings, lines))


def test_the_survey_draws_both_views_with_the_loss_mask(toy):
    heard, read = (survey.draw(Chat(toy), ToyCorpus("chats")[0], text_view) for text_view in (False, True))
    word = ToyCorpus("chats")[0].parts("audio")[0]["text"]
    assert f"[Clip: {len(word)} tokens]" in heard and f"user\n{word}<" in read
    assert all(f"assistant\n⟦{word[::-1]}<|im_end|>⟧" in view for view in (heard, read))


def test_show_with_a_model_prints_each_tokens_ce_and_kl(toy, corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(data, "load", lambda name: load(name, "fp32"))
    save(toy, tmp_path / "model")
    data.main(corpus("good.wav"), show=1, model=str(tmp_path / "model"))
    header, *lines = capsys.readouterr().out.splitlines()[-4:]
    assert header.split() == ["target", "CE", "KL", "student's", "likeliest", "teacher's", "likeliest"]

    conversation = open_corpus(corpus("good.wav"))[0]
    [heard], [read] = (Chat(toy).turns(conversation, text_view) for text_view in (False, True))
    log_q, log_p = (toy.decoder.logits(plainly.hidden(toy, t.tokens)[-4:-1]).log_softmax(1) for t in (heard, read))
    for line, target, q, p in zip(lines, heard.targets, log_q, log_p, strict=True):
        shown, ce, kl, *likeliest = re.split(" {2,}", line)
        assert [shown, *likeliest] == [repr(toy.tokenizer.decode([int(t)])) for t in (target, q.argmax(), p.argmax())]
        assert [float(ce), float(kl)] == pytest.approx([-float(q[target]), float(p.exp() @ (p - q))], abs=1e-3)
