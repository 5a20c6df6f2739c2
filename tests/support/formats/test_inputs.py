"""A digest follows content, and reads only so much of it."""

import json
import shutil

import numpy as np
import pytest
import torch
from conftest import ROOT
from safetensors.torch import save_file

from model import save
from support.formats import inputs
from support.formats.audio import Clip
from support.formats.conversation import transcription
from support.formats.corpora import open_corpus


def flip(path, place):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("file", ["model-00001.safetensors", "tokenizer.tiktoken"])
def test_a_model_is_its_weights_and_settings_wherever_it_lies(toy, tmp_path, file):
    save(toy, tmp_path / "model")
    copy = shutil.copytree(tmp_path / "model", tmp_path / "copy", copy_function=shutil.copy)
    (copy / "scores.json").write_text("{}")
    assert inputs.model_digest(copy) == inputs.model_digest(tmp_path / "model")
    flip(copy / file, -1000)
    assert inputs.model_digest(copy) != inputs.model_digest(tmp_path / "model")


def test_a_corpus_is_its_rows_and_clips_wherever_it_lies(tmp_path):
    (tmp_path / "a").mkdir()
    shutil.copy(ROOT / "tests/digit.flac", tmp_path / "a")
    rows = [{"audio": "digit.flac", "text": "one"}, {"audio": "gone.flac", "text": "two"}, {"bad": "row"}]
    (tmp_path / "a/rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    before = inputs.corpus_digest(open_corpus(tmp_path / "a"))
    moved = (tmp_path / "a").rename(tmp_path / "b")
    (moved / "digit.flac").touch()
    assert inputs.corpus_digest(open_corpus(moved)) == before
    flip(moved / "digit.flac", -100)
    assert inputs.corpus_digest(open_corpus(moved)) != before


def test_a_huge_corpus_is_sampled_up_to_its_last_row():
    class Huge:
        def __init__(self, last):
            self.last, self.reads = last, 0

        def __len__(self):
            return 18_000_000

        def __getitem__(self, i):
            self.reads += 1
            return transcription(Clip(np.float32([self.last * (i == len(self) - 1)])), "one")

    assert inputs.corpus_digest(corpus := Huge(0)) == inputs.corpus_digest(Huge(0)) != inputs.corpus_digest(Huge(1))
    assert corpus.reads == inputs.MAX_ROWS


def test_a_huge_model_is_sampled_but_no_tensor_is_passed_over(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_BYTES", 2**10)
    monkeypatch.setattr(inputs, "BLOCK_BYTES", 2**6)

    def digest(name=None, place=0):
        tensors = {"a": torch.zeros(10_000), "b": torch.zeros(3), "c": torch.zeros(20_000)}
        if name:
            tensors[name][place] = 1
        save_file(tensors, tmp_path / "model.safetensors")
        return inputs.files_digest([tmp_path / "model.safetensors"])

    assert len({digest(), digest("a"), digest("b"), digest("c"), digest("c", -1)}) == 5
    assert digest("a", 100) == digest()  # it was not read
