"""The listener's download, its text and its quiz."""

import functools
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from conftest import ROOT

from examples import everyday, listener, quiz
from support.formats import weights
from support.formats.config import InputError
from support.formats.corpora import open_corpus
from support.formats.released import SMALL_DECODER
from support.formats.tokenizer import read_tokenizer


@pytest.fixture
def mirror(tmp_path):
    """Serves part.tar.gz, in LibriSpeech's layout, and cut.tar.gz, which ends too soon."""
    (tmp_path / "text").write_text("1-2-0000 SEVEN\n")
    with tarfile.open(tmp_path / "part.tar.gz", "w:gz") as archive:
        archive.add(tmp_path / "text", "LibriSpeech/part/1/2/1-2.trans.txt")
        archive.add(ROOT / "tests/digit.flac", "LibriSpeech/part/1/2/1-2-0000.flac")
    (tmp_path / "cut.tar.gz").write_bytes((tmp_path / "part.tar.gz").read_bytes()[:2000])
    server = HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    yield f"http://127.0.0.1:{server.server_port}"
    server.shutdown()


def test_a_part_is_downloaded_once_and_reads_as_a_corpus(tmp_path, mirror):
    folder = listener.download("part", tmp_path / "run", mirror)
    [row] = open_corpus(folder)
    assert row.parts("audio")[0]["text"].lower() == "seven"
    (tmp_path / "part.tar.gz").unlink()
    assert listener.download("part", tmp_path / "run", mirror) == folder


@pytest.mark.parametrize("part", ["cut", "missing"])
def test_a_failed_download_is_not_taken_for_a_corpus(tmp_path, mirror, part):
    with pytest.raises(InputError, match=f"could not download .*{part}.tar.gz"):
        listener.download(part, tmp_path / "run", mirror)
    assert not (tmp_path / "run" / part).exists()


def test_names_get_their_capitals_back():
    tokenizer = read_tokenizer(weights.fetch(SMALL_DECODER))
    assert everyday.usual_case("THE MAN I SAW IN ENGLAND", tokenizer) == "the man I saw in England"


def test_every_word_is_read_equally_often():
    words = [f"word{i}" for i in range(50)]
    text = " ".join(everyday.sentences(everyday.STATEMENTS + everyday.QUESTIONS, words, 200)).lower()
    counts = [[word.strip(",.?") for word in text.split()].count(word) for word in words]
    assert min(counts) > 10 and max(counts) - min(counts) <= 1


def test_only_a_first_sentence_that_names_the_answer_is_right():
    asked = "What is the capital of France?"
    assert quiz.is_right(asked, "The capital of France is Paris. It is large.")
    assert not quiz.is_right(asked, "It is Lyon. Paris is another city.")
    assert not quiz.is_right(asked, "A comparison.")
    assert not any(quiz.is_right(question, question) for question in quiz.QUIZ)
