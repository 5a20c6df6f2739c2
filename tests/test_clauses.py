import asyncio

import pytest
from callers import scripted
from hypothesis import given, settings
from hypothesis import strategies as st

from serve import LONGEST_CLAUSE, clause_end
from support.server.protocol import Settings
from support.synthesis import tts


def clauses(text):
    """Split a text that arrives one character at a time."""
    found, said = [], 0
    for length in range(len(text) + 1):
        while (end := clause_end(text[:length], said, length == len(text))) > said:
            found.append(text[said:end])
            said = end
    return found


@pytest.mark.parametrize(
    "expected",
    [
        ["It is 98.6 degrees.", " Stay in."],  # pocket-tts 217 split a decimal
        ["It costs 3.50.", " Or 4.5"],  # NeMo 16218 never released a sentence that ended in one
        ["Sure,", " I can, if you like.", " Well, shall I?"],
        ["Ask Dr. Lee or J. Smith on May 3, 2025!", " Bye."],
        ["1. Eggs", "\n2. Milk"],
        ['He said "go."', " So I went."],
        ["你好。", "再见。"],
    ],
)
def test_text_is_cut_where_a_speaker_would_breathe(expected):
    assert clauses("".join(expected)) == expected


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.text("ab1 .,\n", max_size=30), st.integers(1, 20))
def test_clauses_add_up_to_the_text_and_none_is_long(text, repeats):
    found = clauses(text * repeats)
    assert "".join(found) == text * repeats and all(len(clause) <= LONGEST_CLAUSE for clause in found)


def test_the_voice_is_given_words_rather_than_signs(monkeypatch):
    said, speak = [], tts.speak
    monkeypatch.setattr(tts, "speak", lambda text, *rest, **options: said.append(text) or speak(text, *rest, **options))
    assert asyncio.run(scripted().speak("**Only** $3.50", Settings()))
    assert said[0].split() == ["Only", "three", "dollars", "and", "fifty", "cents"]


def test_a_dutch_voice_is_given_no_english_words(monkeypatch):
    said, speak = [], tts.speak
    monkeypatch.setattr(tts, "speak", lambda text, *rest, **options: said.append(text) or speak(text, *rest, **options))
    assistant = scripted()
    assistant.voice = "espeak:nl"
    assert asyncio.run(assistant.speak("Over 15 minuten.", Settings()))
    assert said == ["Over 15 minuten."]
