"""A run that cannot work says so before it loads a weight."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runs import ROOT, run, toy, write_chats

import train
from data import Source
from model import Blueprint
from support.formats import audio
from support.formats.config import InputError
from support.layers import hardware
from support.training import plan, startup


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(Blueprint, "load_weights", lambda *args: pytest.fail("the weights were loaded"))


@pytest.fixture
def old_driver(monkeypatch):
    """A CUDA build of torch that cannot start, on a machine with no GPU until a test gives it one."""

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setattr(hardware, "Path", lambda name: SimpleNamespace(glob=lambda pattern: []))
    for name in "CUDA_VISIBLE_DEVICES", "SLURM_GPUS_ON_NODE", "RANK":
        monkeypatch.delenv(name, raising=False)
    hardware.warn_once.cache_clear()


def free_bytes(monkeypatch, free):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=2**40, free=free))


def test_a_laptop_without_a_gpu_just_works(old_driver, capsys):
    startup.check_gpu(toy(precision="bf16"), several=True)
    assert hardware.hardware()[0].type == "cpu" and not capsys.readouterr().err


@pytest.mark.parametrize("precision, rank", [("bf16", None), ("auto", "0")])
def test_a_gpu_job_does_not_fall_back_to_the_cpu(old_driver, no_weights, monkeypatch, tmp_path, precision, rank):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    if rank:
        monkeypatch.setenv("RANK", rank)
    with pytest.raises(InputError, match="too old.*CUDA_VISIBLE_DEVICES"):
        train.train(toy(precision=precision), tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    startup.check_machine(toy(precision=precision))


def test_any_other_command_says_once_that_it_leaves_the_gpu_unused(old_driver, monkeypatch, capsys):
    monkeypatch.setattr(hardware, "Path", lambda name: SimpleNamespace(glob=lambda pattern: ["/dev/nvidia0"]))
    startup.check_machine(toy())
    assert hardware.hardware() == hardware.hardware()
    assert capsys.readouterr().err.count("running on the CPU") == 1


@pytest.mark.parametrize("triton, message", [(None, "pip install triton"), (True, "C compiler")])
def test_a_gpu_job_needs_triton_and_its_compiler(monkeypatch, triton, message):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr("losses.triton", triton)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    with pytest.raises(InputError, match=message):
        startup.check_machine(toy())


@pytest.mark.parametrize("fault", ["TensorBoard", "make room", "not found", "no row.*usable", 'no "?text'])
def test_both_kinds_of_run_find_a_fault_before_the_weights(no_weights, monkeypatch, tmp_path, fault):
    manifest = tmp_path / "speech.jsonl"
    row = [{"role": "user", "content": [{"type": "audio", "path": "a.wav"}]}, {"role": "assistant", "content": "Hi"}]
    if fault != "not found":
        manifest.write_text(json.dumps({"messages": row}) + "\n")
    if fault != "no row.*usable":
        audio.write(tmp_path / "a.wav", np.zeros(8000, np.float32))
    source = Source("speech", str(manifest), kl=float("text" in fault))
    recipe = toy(sources=[*toy().sources, source], tensorboard=fault == "TensorBoard")
    monkeypatch.setattr(startup, "find_spec", lambda name: None)
    free_bytes(monkeypatch, 1000 if fault == "make room" else 2**40)
    with pytest.raises(InputError, match=fault):
        plan.dry_run(recipe, plan.Machines(), 0, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    with pytest.raises(InputError, match=fault):
        train.train(recipe, tmp_path / "out")


def test_one_bad_row_does_not_condemn_a_source(tmp_path):
    sources = [Source("chats", write_chats(tmp_path / "chats.jsonl", 40, bad=[1]))]
    recipe = toy(sources=sources)
    assert not startup.problems(recipe, recipe.blueprint().on_meta(), False, None)


def test_the_disk_that_is_asked_for_is_what_a_run_writes(tmp_path, monkeypatch):
    recipe, asked = toy(steps=1), []
    monkeypatch.setattr(startup, "check_disk", lambda out, needed: asked.append(needed))
    run(recipe, tmp_path)
    assert asked == [pytest.approx(sum(path.stat().st_size for path in tmp_path.glob("*/*.safetensors")), rel=0.02)]


def test_the_checkpoints_of_a_resumed_run_count_as_room(tmp_path, monkeypatch):
    free_bytes(monkeypatch, 500)
    with pytest.raises(InputError, match="make room"):
        startup.check_disk(tmp_path, 1000)
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "checkpoint-5/a.safetensors").write_bytes(bytes(500))
    startup.check_disk(tmp_path, 1000)


@pytest.mark.skipif(sys.platform != "linux", reason="SLURM runs on Linux")
def test_the_slurm_script_uses_the_projects_python_and_stops_if_the_dry_run_fails(tmp_path):
    def program(path, text):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o755)

    def submit():
        slurm = {"SLURM_NNODES": "2", "SLURM_CPUS_PER_TASK": "64", "SLURM_JOB_NODELIST": "n", "SLURM_JOB_ID": "7"}
        env = slurm | {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}"}
        command = ["bash", ROOT / "recipes/train.slurm", "a.toml", "out", "--steps", "9"]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    program(tmp_path / "bin/scontrol", "echo localhost")
    program(tmp_path / "bin/srun", 'echo srun "$@"')
    assert "make .venv/tensorboard" in submit().stderr
    program(python := tmp_path / ".venv/bin/python", 'echo "$@"')
    dry, real = submit().stdout.splitlines()
    assert "--dry-run --out out" in dry and f"{python} -m torch.distributed.run" in real
    assert dry.endswith("--steps 9") and real.endswith("--steps 9")
    program(python, "exit 1")
    assert (failed := submit()).returncode and not failed.stdout
