"""Packed equals alone; the mixture follows its weights; and the stream is the same however it is split or resumed."""

import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import audio
import survey
from augment import disguise
from chat import Chat, Turn
from config import InputError
from data import Example, Lane, Mixture, Source, batches, make_example, make_pack, shuffled
from packing import Tree
from toy import ToyCorpus, beeps

SOURCES = [Source("a", "toy:transcripts", 3), Source("b", "toy:calls"), Source("c", "toy:chats", 2, 0, 1, True)]


def test_a_shared_prefix_is_laid_out_once():
    layout = Tree([Turn([1, 2, 3, 4, 9], [3, 4]), Turn([7, 9], [1]), Turn([1, 2, 5, 9], [2, 3])]).layout()
    assert layout.tokens == [1, 2, 3, 4, 5, 7]
    assert layout.positions == [0, 1, 2, 3, 2, 0]
    assert layout.ends == [5, 5, 4, 4, 5, 6]
    assert layout.rows == [2, 3, 5, 1, 4]


def test_packed_equals_alone_in_loss_and_gradient(toy):
    def losses(tokens, positions, ends, rows, targets):
        logits = toy(tokens, positions, ends)[rows] @ toy.decoder.head.T
        return F.cross_entropy(logits, torch.tensor(targets), reduction="none")

    def plainly(turn):
        T = len(turn.tokens)
        return losses(turn.tokens, list(range(T)), [T] * T, [i - 1 for i in turn.supervised], turn.targets)

    parameters = [*toy.projector.requires_grad_().parameters(), *toy.decoder.requires_grad_().parameters()]
    rows = [ToyCorpus(kind)[i] for i in (0, 1, 1) for kind in ("calls", "transcripts", "text", "chats")]
    pack = make_pack([make_example(Chat(toy), row) for row in rows])
    packed = losses(*vars(pack.audio_view).values(), pack.targets)
    alone = torch.cat([plainly(turn) for example in pack.examples for turn in example.audio_view])
    assert len(pack.audio_view.tokens) < 0.7 * sum(len(example.tree) for example in pack.examples)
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
    lane = Lane(Mixture(SOURCES, Chat(toy), 0, 1024, 1), 0)
    packs = [lane.next_pack() for _ in range(20)]
    counts = Counter(example.source for pack in packs for example in pack.examples)
    assert [counts[i] / counts.total() for i in range(3)] == pytest.approx([3 / 6, 1 / 6, 2 / 6], abs=0.05)
    sizes = [len(pack.audio_view.tokens) for pack in packs]
    assert max(sizes) <= 1024 and sum(sizes) / 20 / 1024 >= 0.992
    assert all(len(pack.text_view.rows) == pack.sources.count(2) for pack in packs)


def contents(batch):
    """Everything that a batch holds, with each slot replaced by its clip's sound."""
    return [
        ([t if isinstance(t, int) else t.media.waveform.sum() for t in pack.audio_view.tokens], pack.targets)
        for pack in batch.packs
        if pack.examples
    ]


def test_the_stream_is_the_same_on_any_number_of_ranks_and_after_a_resume(toy):
    mixture = Mixture(SOURCES, Chat(toy), 0, 200, 3)
    whole = list(islice(batches(mixture, {}, 0, 1), 4))
    saved = json.loads(json.dumps(whole[1].lanes))
    first, second = (list(islice(batches(mixture, saved, rank, 2), 2)) for rank in range(2))
    for expected, a, b in zip(whole[2:], first, second):
        assert len(a.packs) == len(b.packs)
        assert contents(expected) == [contents(a)[0], contents(b)[0], contents(a)[1]]


def test_an_epoch_shows_each_example_once(toy):
    mixture = Mixture(SOURCES[1:2], Chat(toy), 0, 200, 1)
    first, second = ([mixture.conversation(0, 101 * epoch + i).where for i in range(101)] for epoch in range(2))
    assert len(set(first)) == 101 and set(first) == set(second) and first != second


def test_a_disguise_is_repeatable_and_keeps_the_sound():
    tone = beeps("dddddd").waveform
    for seed in range(20):
        heard = disguise(tone, np.random.default_rng(seed))
        assert np.array_equal(heard, disguise(tone, np.random.default_rng(seed)))
        assert 1000 < np.abs(np.fft.rfft(heard)).argmax() * audio.RATE / len(heard) < 1400
        assert np.isfinite(disguise(0 * tone, np.random.default_rng(seed))).all()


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
    mixture = Mixture([Source("a", str(corpus(path, text)), kl=1)], Chat(toy), 0, 100, 1)
    with pytest.raises(InputError, match=f"chats.jsonl, line 2: .*{cause}"):
        Lane(mixture, 0).next_pack()


def test_a_tiny_corpus_still_makes_packs(toy, tmp_path):
    row = {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}
    (tmp_path / "one.jsonl").write_text(json.dumps(row))
    assert Lane(Mixture([Source("a", str(tmp_path / "one.jsonl"))], Chat(toy), 0, 64, 1), 0).next_pack().targets


@pytest.mark.parametrize("path, status, words", [("good.wav", 0, "2 usable rows"), ("missing.wav", 1, "line 2")])
def test_the_survey_lists_bad_rows(corpus, capsys, path, status, words):
    with pytest.raises(SystemExit) as stop:
        survey.main(corpus(path))
    assert stop.value.code == status and words in capsys.readouterr().out


def test_the_survey_draws_both_views_with_the_loss_mask(toy):
    heard, read = (survey.draw(Chat(toy), ToyCorpus("chats")[0], text_view) for text_view in (False, True))
    word = ToyCorpus("chats")[0].parts("audio")[0]["text"]
    assert f"[Clip: {len(word)} tokens]" in heard and f"user\n{word}<" in read
    assert all(f"assistant\n⟦{word[::-1]}<|im_end|>⟧" in view for view in (heard, read))
