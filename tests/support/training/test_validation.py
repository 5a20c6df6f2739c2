"""Validation in one process. test_parallel.py holds the other layouts to it."""

from dataclasses import replace
from unittest.mock import patch

import plainly
import pytest
import torch
import torch.nn.functional as F
from runs import HELD_OUT, assert_identical, column, harming, run, toy, write_chats
from voices import toy_recipe

import train
from data import make_example
from generate import plain_decode
from model import load
from support.formats.chat import Chat, question
from support.formats.config import InputError
from support.formats.toy import ToyCorpus
from support.scoring.scoring import recognition
from support.training import metrics
from support.training.parallel import Cluster
from support.training.recipe import HeldOut
from support.training.validation import EXTRA_TOKENS, Validation

RECIPE = toy(steps=5, packs_per_step=1, save_every=1, validation=HELD_OUT, validate_every=2)
CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def on_the_cpu():
    with patch.object(torch.cuda, "is_available", lambda: False):
        yield


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    return run(RECIPE, tmp_path_factory.mktemp("whole"))


def scores(out):
    return {line["step"]: line["validation"] for line in metrics.read(out) if "validation" in line}


def rows(held_out):
    corpus = ToyCorpus(held_out.path)
    return [corpus[i * len(corpus) // held_out.rows] for i in range(held_out.rows)]


def test_validation_changes_nothing_that_is_learnt(whole, tmp_path):
    assert list(scores(whole)) == [2, 4, 5]
    assert_identical(whole, run(replace(RECIPE, validation=[]), tmp_path))


@torch.no_grad()
def test_the_scores_are_those_of_each_row_alone(whole):
    student, teacher = load(whole / "model", "fp32"), RECIPE.blueprint().backbone().build(CPU, torch.float32)
    chat = Chat(student)

    def log_softmax(model, turns):
        hidden = [plainly.hidden(model, turn.tokens)[[i - 1 for i in turn.supervised]] for turn in turns]
        return model.decoder.logits(torch.cat(hidden)).log_softmax(-1)

    def word_errors(row):
        asked, answer = question(row)
        tokens = plain_decode(student, chat.prompt(asked), len(make_example(chat, row).targets) + EXTRA_TOKENS)
        return recognition(answer["content"][0]["text"], chat.read(tokens, has_tools=False).content)["wer"]

    for held_out in HELD_OUT:
        examples = [make_example(chat, row, distilled=True) for row in rows(held_out)]
        log_q = log_softmax(student, [turn for example in examples for turn in example.audio_view])
        log_p = log_softmax(teacher, [turn for example in examples for turn in example.text_view])
        targets = torch.tensor([target for example in examples for target in example.targets])
        expected = {"ce": F.nll_loss(log_q, targets).item()}
        expected["kl"] = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True).item()
        if held_out.path == "toy:transcripts":
            wrong, words = torch.tensor([word_errors(row) for row in rows(held_out)]).sum(0).tolist()
            expected["wer"] = wrong / words
        assert scores(whole)[5][held_out.name] == pytest.approx(expected, abs=1e-4)


@torch.no_grad()
@pytest.mark.parametrize("guess", ["the reference", "the reply", "the reply without a token"])
def test_transcripts_are_greedy_whatever_the_guess(guess):
    """Large random weights give replies that change with every token before them."""
    model = RECIPE.blueprint().build(CPU, torch.float32)
    for parameter in model.decoder.layers.parameters():
        parameter.mul_(4)
    model.tokenizer.stops |= set(range(140, 155))
    validation = Validation(RECIPE, model, Cluster(CPU, torch.float32, 0, {0: None}))
    for transcript in validation.transcripts:
        reply = plain_decode(model, transcript.prompt, 12)
        others = {"the reply": reply, "the reply without a token": reply[:1] + reply[2:]}
        transcript.reference = others.get(guess, transcript.reference)
    expected = [plain_decode(model, t.prompt, len(t.reference) + EXTRA_TOKENS) for t in validation.transcripts]
    assert validation.transcribe() == expected
    assert {reply[-1] in model.tokenizer.stops for reply in expected} == {True, False}


def test_validation_may_be_added_when_a_run_resumes(whole, tmp_path):
    with harming(tmp_path / "run", "step", 3, "stop"), pytest.raises(InputError, match="told to stop"):
        run(replace(RECIPE, validation=[]), tmp_path / "run")
    assert scores(run(RECIPE, tmp_path / "run")) == {step: scores(whole)[step] for step in (4, 5)}


def test_an_unfinished_run_shows_its_scores(tmp_path, capsys):
    from matplotlib.figure import Figure
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    out = tmp_path / "run"
    with (
        patch.object(Figure, "savefig", autospec=True, side_effect=Figure.savefig) as savefig,
        harming(out, "step", 2, "stop"),
        pytest.raises(InputError, match="told to stop"),
    ):
        train.train(replace(RECIPE, tensorboard=True), out)
    heard = scores(out)[2]["heard"]
    assert f"step 2, validation on heard: CE {heard['ce']:.3f}" in capsys.readouterr().out
    drawn = [line for axes in savefig.call_args.args[0].axes for line in axes.lines]
    assert [line.get_ydata()[0] for line in drawn if line.get_label() == "heard (validation)"] == list(heard.values())
    assert (out / "loss.png").exists()
    [event] = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("validation_wer/heard")
    assert event.value == pytest.approx(heard["wer"])


def test_with_no_teacher_there_is_no_kl_and_a_corpus_gives_its_dev_split(tmp_path):
    write_chats(tmp_path / "train.jsonl", 5, bad=[1])
    write_chats(tmp_path / "dev.jsonl", 5)
    recipe = replace(RECIPE, steps=1, sources=RECIPE.sources[:1], validation=[HeldOut("sums", f"{tmp_path}/*.jsonl")])
    assert list(scores(run(recipe, tmp_path / "run"))[1]["sums"]) == ["ce"]


def test_a_bad_row_is_named_before_the_first_step(tmp_path):
    held_out = HeldOut("sums", write_chats(tmp_path / "sums.jsonl", 5, bad=[3]))
    with pytest.raises(InputError, match="validation: .*sums.jsonl, line 3"):
        run(replace(RECIPE, validation=[held_out]), tmp_path / "run")
    assert not (tmp_path / "run/metrics.jsonl").exists()


def test_voila_is_validated_without_its_code_noise(tmp_path):
    recipe = toy_recipe(tmp_path, steps=1, learning_rate=1e-12)
    recipe.validation = [HeldOut("codes", recipe.sources[0].path, 4)]
    clean, noisy = (run(replace(recipe, code_noise=noise), tmp_path / str(noise)) for noise in (0.0, 1.0))
    assert column(clean) != column(noisy)
    assert scores(clean)[1]["codes"] == pytest.approx(scores(noisy)[1]["codes"], abs=1e-6)
