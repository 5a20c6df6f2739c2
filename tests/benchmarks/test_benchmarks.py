"""Each benchmark runs at a tiny size and returns rows of the documented form. No test looks at how fast anything is.

They run as on a CPU without bf16. Our models are tiny; where the peer is Whisper, it is the real whisper-base.
"""

import json
import math
import tomllib
from itertools import chain, repeat
from pathlib import Path

import pytest
import torch
from conftest import ROOT
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from voices import tiny_voila

import bench
import train
from benchmarks import data as bench_data
from benchmarks import decode as bench_decode
from benchmarks import duplex as bench_duplex
from benchmarks import loss as bench_loss
from benchmarks import moe as bench_moe
from benchmarks import overlap as bench_overlap
from benchmarks import serve as bench_serve
from benchmarks import synth as bench_synth
from benchmarks import train as bench_train
from benchmarks import transcribe as bench_transcribe
from data import Source
from support.formats import audio
from support.formats.released import Parts
from support.formats.tables import write_rows
from support.synthesis import tts
from support.training.recipe import Recipe
from voila.model import VoilaModel

pytestmark = pytest.mark.slow

TOY = tomllib.loads((ROOT / "recipes/toy.toml").read_text())["model"]
DECODER = TOY["decoder"] | {"max_position_embeddings": 8192, "rms_norm_eps": 1e-6}
VOICE = "espeak:en-us"


class NoBf16Matmul(TorchDispatchMode):
    """A CPU without bf16 emulates it, and a benchmark would then time the emulation."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(word in op.name() for word in ("mm", "matmul", "linear", "conv", "attention")):
            assert torch.bfloat16 not in [x.dtype for x in tree_leaves(args) if isinstance(x, torch.Tensor)], op
        return op(*args, **kwargs or {})


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Run a benchmark with other constants, check the form of its rows, and return their peers."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)

    def run(benchmark, **constants):
        for name, value in constants.items():
            monkeypatch.setattr(benchmark, name, value)
        with NoBf16Matmul():
            rows = benchmark.run()
        for row in rows:
            assert isinstance(row["case"], str) and isinstance(row["peer"], str), row
            assert isinstance(row["headline"], bool), row
            assert 0 < row["speedup"] < math.inf, row
        assert len({(row["case"], row["peer"]) for row in rows}) == len(rows)
        assert json.loads(json.dumps(rows, allow_nan=False)) == rows  # for --json
        assert len(bench.table(rows).splitlines()) == 2 + len(rows)
        return {row["peer"] for row in rows}

    return run


@pytest.fixture(scope="module")
def quickstart_model(tmp_path_factory):
    """A tiny model that answers "Okay." to anything, in a folder laid out like the quickstart's."""
    folder = tmp_path_factory.mktemp("quickstart")
    (folder / "data").mkdir()
    tools = [{"name": "ring", "parameters": {"type": "object", "properties": {}}}]
    (folder / "tools.json").write_text(json.dumps(tools))
    rows = []
    for i, text in enumerate(["Good morning.", "Set a timer for ten minutes."]):
        audio.write(folder / f"data/{i}.flac", tts.speak(text, VOICE))
        for asked in [{"type": "audio", "path": f"{i}.flac", "text": text}], text:
            messages = [{"role": "user", "content": asked}, {"role": "assistant", "content": "Okay."}]
            rows.append({"messages": messages, "tools": tools})
    write_rows(folder / "data/train.jsonl", rows)
    write_rows(folder / "data/test.jsonl", rows[::2])
    sources = [Source("requests", str(folder / "data/train.jsonl"))]
    settings = {"train": ["projector", "decoder"], "pack_tokens": 256, "tools": str(folder / "tools.json")}
    train.train(Recipe(Parts(**TOY | {"decoder": DECODER}), sources, 60, 5e-3, **settings), folder)
    return str(folder / "model")


def test_every_benchmark_has_a_test():
    names = {path.stem for path in Path(bench.__file__).parent.glob("benchmarks/*.py")} - {"__init__", "timing"}
    assert names and {f"test_{name}" for name in names} <= globals().keys()


def test_data(run):
    parts = Parts(**TOY | {"decoder": DECODER})
    sizes = dict(CLIPS=2, ROWS=4, MANY_ROWS=8, TIMED_PACKS=1, HOST_PACKS=1, HOST_PACK_TOKENS=256, WORKERS=[1])
    assert run(bench_data, PARTS=parts, **sizes) == {"stage one's need", "stage two's need", "50 ms"}


def test_decode(run):
    assert "transformers" in run(bench_decode, DECODERS={"cpu": DECODER}, NEW_TOKENS=3, CASES=[(1, 5), (2, 7)])


def test_duplex(run, monkeypatch, tmp_path):
    # A random model takes no turns, so this one listens for 3.6 s, which outlasts the request, and then speaks.
    choices = chain(["listen"] * 45, ["voila", "frame", "frame", "eos"], repeat("listen"))
    monkeypatch.setattr(VoilaModel, "choose", lambda model, *args, **kwargs: getattr(model.marks, next(choices)))
    assert run(bench_duplex, MODEL=str(tiny_voila(tmp_path)), REQUESTS=1, AUDIBLE=0) == {"floor", "Voila's paper"}


def test_loss(run):
    with torch.compiler.set_stance("force_eager"):  # compiling the peers would take minutes
        peers = run(bench_loss, CPU_SMALL=(20, 8, 33), CPU_LARGE=(27, 16, 65))
    assert peers >= {"floor", "plain autograd", "paper", "paper, compacted", "compiled chunks"}


def test_moe(run):
    narrow = bench_moe.NARROW | {"hidden_size": 32, "num_experts": 9, "sliding_window": 8}
    assert run(bench_moe, NARROW=narrow, ROW_TOKENS={"cpu": 32}) == {"transformers, SDPA"}


def test_overlap(run):
    assert run(bench_overlap, STRETCHES=4, WIDTH=32) == {"no lookahead", "floor"}
    assert bench_overlap.PICTURE.is_file()


def test_serve(run, quickstart_model):
    loads = [bench_serve.Load(callers=2, turns=1, period_s=0)]
    assert run(bench_serve, MODEL=quickstart_model, VOICE=VOICE, LOADS=loads, LONG_CLIP_S=20) == {"cascade", "floor"}


def test_synth(run):
    assert run(bench_synth, CASES=[(2, True), (2, False)], VOICES=(VOICE,)) == {"floor"}


def test_train(run):
    size = bench_train.Size(TOY["encoder"], DECODER, projector_width=16, pack_tokens=384, rows=64, steps=2)
    assert run(bench_train, SIZES={"cpu": size}) == {"the usual way", "tuned", "floor"}


def test_transcribe(run, quickstart_model):
    assert run(bench_transcribe, MODEL=quickstart_model, VOICE=VOICE, CLIPS=2, ROUNDS=1) == {"Whisper"}
