"""Training on CUDA: bf16 and compiled layers, alone and under torchrun with NCCL and FSDP2. One GPU is enough."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from runs import HELD_OUT, column, job, kill_and_resume, launch, reports, run, torchrun, toy, validated
from voices import noise, toy_recipe

from data import Source
from generate import generate, plain_decode
from model import load
from support.formats.chat import Chat, question
from support.formats.toy import ToyCorpus
from voila import codec
from voila.duplex import Call
from voila.model import load as load_voila
from voila.sequence import VoilaChat

pytestmark = pytest.mark.gpu


def on_the_cpu(recipe, out):
    with patch("train.hardware", return_value=(torch.device("cpu"), torch.float32)):
        return column(run(recipe, out))


@pytest.mark.parametrize(
    "name, stage, sharded",
    [
        ("toy", 1, True),
        ("toy", 2, False),
        ("toy", 2, True),
        ("toy-gemma", 1, False),
        ("toy-gemma", 2, False),
        ("toy-gemma", 2, True),
    ],
)
def test_cuda_follows_the_cpu_through_a_resume(name, stage, sharded, tmp_path):
    recipe = toy(name, steps=8, precision="bf16", activation_checkpointing=True, train=["projector", "decoder"][:stage])
    text = replace(recipe, steps=2, sources=[Source("text", "toy:text", kl=1.0)])  # the projector gets no rows
    jobs = [
        job(recipe, tmp_path / "speech", harm=(0, "step", 3, "stop")),
        job(replace(recipe, activation_checkpointing=False), tmp_path / "speech"),
        job(text, tmp_path / "text"),
    ]
    statuses, output = launch(tmp_path, jobs, torchrun(1) if sharded else [])
    assert statuses == [0] and "recompile_limit" not in output, output[-4000:]
    assert (tmp_path / "speech.harmed").exists() and reports(tmp_path / "speech")[0]["error"] is None
    for out, settings in ("speech", recipe), ("text", text):
        assert column(tmp_path / out) == pytest.approx(on_the_cpu(settings, tmp_path / f"cpu-{out}"), abs=0.08)

    model = load(tmp_path / "speech" / "model", "fp32")
    asked = question(ToyCorpus("transcripts")[0])[0]
    [reply] = generate(model, [asked], max_tokens=4)
    assert model.device.type == "cuda"
    chat = Chat(model.cpu())
    assert reply == chat.read(plain_decode(model, chat.prompt(asked), 4), has_tools=False)


@pytest.mark.parametrize("precision, tolerance", [("fp32", 1e-3), ("bf16", 0.08)])
def test_two_students_and_a_teacher_on_nccl_give_one_process_through_a_kill(precision, tolerance, tmp_path):
    """test_parallel.py has its twin on gloo. No transcripts are validated, since a bare node has no jiwer."""
    recipe = toy(steps=6, save_every=2, precision=precision, validation=HELD_OUT[1:], validate_every=3)
    out, alone = kill_and_resume(tmp_path, recipe), run(recipe, tmp_path / "alone")
    assert [report["backend"] for report in reports(out)[:2]] == ["nccl", "nccl"]
    assert column(out) == pytest.approx(column(alone), abs=tolerance)
    assert validated(alone) and validated(out) == pytest.approx(validated(alone), abs=tolerance)


def test_voila_on_cuda_follows_the_cpu_and_takes_a_call(tmp_path):
    recipe = toy_recipe(tmp_path, steps=6, precision="bf16", learning_rate=1e-3, muon=True)
    assert column(run(recipe, tmp_path / "gpu")) == pytest.approx(on_the_cpu(recipe, tmp_path / "cpu"), abs=0.08)
    chat, sound = VoilaChat(load_voila(tmp_path / "gpu/model")), noise(20)
    here, there = (codec.load(tmp_path / "codec", device) for device in ("cuda", "cpu"))
    assert (here.encode(sound) == there.encode(sound)).float().mean() > 0.9
    call = Call(chat, here, chat.voice("ada"))
    assert len([call.sound(output) for output in call.hear(sound)]) == 20
