"""Each scorer gives the official figure, fails wrong answers, and comes with an interval that means what it says."""

import importlib.util
import random

import jiwer
import numpy as np
import pytest
import sacrebleu
from num2words import num2words
from transformers.models.whisper.english_normalizer import EnglishTextNormalizer
from whisper_normalizer.english import EnglishSpellingNormalizer

import eval
from support.formats.config import InputError
from support.formats.tool_calls import Reply
from support.scoring import scoring

SAID = ["the cat sat on the mat all day", "we met at one five", "it is a grey colour is it not", "go"]
HEARD = ["the cat sat on a mat all day", "we met at one five", "it is gray color is it", "do not go there"]
WHISPERS_OWN = EnglishTextNormalizer(EnglishSpellingNormalizer().mapping)


def corpus_score(name, scorer, references, replies):
    return eval.score(name, np.sum([scorer(a, b)[name] for a, b in zip(references, replies)], axis=0))


def test_error_rates_equal_jiwer_on_the_whole_corpus():
    normalised = ([*map(WHISPERS_OWN, texts)] for texts in (SAID, HEARD))
    unspaced = ([text.replace(" ", "") for text in texts] for texts in (SAID, HEARD))
    official = {"wer": jiwer.wer(SAID, HEARD), "wer_normalised": jiwer.wer(*normalised), "cer": jiwer.cer(*unspaced)}
    for name, figure in (official | {"exact": 0.25}).items():
        assert corpus_score(name, scoring.recognition, SAID, HEARD) == pytest.approx(figure)
    assert len(set(official.values())) == 3


def test_the_normaliser_has_whispers_own_rules_and_no_others():
    assert [*scoring.whisper_normaliser().replacers.items()] == [*WHISPERS_OWN.replacers.items()]
    assert scoring.recognition("The cause is kinda odd", "the because is kind of odd")["wer_normalised"] == [3, 5]


@pytest.mark.parametrize(
    "said, heard, name, marks",
    [
        ("DON'T STOP", "Don’t stop!", "wer", [0, 2]),
        ("fifteen", "15.", "wer", [0, 1]),
        ("one five", "15", "wer", [2, 2]),
        ("one five", "15", "wer_normalised", [0, 1]),
        ("5", "–5", "wer", [1, 1]),
        ("one two", "", "wer", [2, 2]),
        ("one", "one one one", "wer", [2, 1]),
        ("今天天气很好。", "今天 天汽很好", "cer", [1, 6]),
        ("他2020年来", "他2021年来", "cer", [1, 7]),
        ("काम", "कम", "cer", [1, 3]),
    ],
)
def test_recognition_counts_spoken_words(said, heard, name, marks):
    assert scoring.recognition(said, heard)[name] == marks


@pytest.mark.parametrize(
    "references, replies, tokenize",
    [
        (SAID, HEARD, "13a"),
        (SAID, ["the cat sat on", "", "It is.", "stay"], "13a"),
    ],
)
def test_bleu_equals_sacrebleu_on_the_whole_corpus(references, replies, tokenize):
    official = sacrebleu.corpus_bleu(replies, [references], tokenize=tokenize).score / 100
    assert 0 < corpus_score("bleu", scoring.translation, references, replies) == pytest.approx(official)


def test_a_call_needs_the_same_values_of_the_same_types():
    def right(due, made):
        due, made = ([{"name": "f", "arguments": {"x": x}} for x in values] for values in (due, made))
        return scoring.tool_calls([due], [Reply("", made)])["accuracy"][0]

    assert right([5], [5.0]) and right([1, 2], [2, 1]) and right([], [])
    wrong = [([5], [6]), ([5], ["5"]), ([1], [True]), ([1], [1, 1]), ([1], []), ([], [1]), ([[1, 2]], [[2, 1]])]
    assert not any(right(*pair) for pair in wrong)


@pytest.mark.parametrize(
    "reply, label",
    [
        ("The argument is **invalid**.", "invalid"),
        ("It isn't deductively valid.", "invalid"),
        ("Valid or invalid? It looks invalid at first, but the answer is valid, not invalid.", "valid"),
        ("No, since Ann says yes.", "no"),
        ("Yes or no? No one lies, so yes.", "yes"),
        ("You have 2 apples and 3 pears, which makes five.", "5"),
        ("The answer is twenty-one, from 3 groups.", "21"),
        ("Answer: 1,200.", "1200"),
        ("12.0", "12"),
        ("Answer: 1 + 4 = 5", "5"),
        ("No he does not.", "no"),
    ],
)
def test_reasoning_takes_the_answer_that_a_reply_settles_on(reply, label):
    other = {"valid": "invalid", "invalid": "valid", "yes": "no", "no": "yes"}.get(label, "3")
    assert [scoring.reasoning(wanted, reply)["accuracy"][0] for wanted in (label, other)] == [True, False]


@pytest.mark.parametrize(
    "reply, value, parts",
    [
        *((f"Answer: {minus}5", "-5", "5") for minus in ("−", "− ", "–", "-$", "minus ", "negative ")),
        ("The answer is minus five.", "-5", "5"),
        ("Answer - 5", "5", "-5"),
        ("a hundred and one", "101", "1 100"),
        ("two point five", "2.5", "2 5"),
        ("five and a half", "5.5", "5"),
        ("1.5 million", "1500000", "1.5"),
        ("The answer is 1/2", "0.5", "1 2"),
        ("The answer is 3 / 4", "0.75", "3 4"),
        (r"Answer: $\boxed{\frac{1}{2}}$", "0.5", "1 2"),
        (r"Answer: $1{,}200$", "1200", "1 200"),
        ("three quarters", "0.75", "3 4"),
        ("It is .5", "0.5", "5"),
        ("Answer: 1e3", "1000", "1 3"),
        ("Answer: 2 * 3 = 6", "6", "2 3 23"),
        ("Answer: 7 − 2 = 5", "5", "7 -2"),
        ("The answer is not 5, it is 6.", "6", "5"),
        ("Five, counting the second and the 3rd.", "5", "2 3"),
        ("It takes five seconds.", "5", "2.5"),
        ("Answer: 9007199254740993", "9007199254740993", "9007199254740992"),
        *(
            (f"Answer: {odd}", None, "4 5 20")
            for odd in ("4-5", "4–5", "5^4", "5²", "5½", "5 1/4", "4:5", "4,5", "5/0", "4 + 5", "5 dozen")
        ),
        ("the twenty-fifth", None, "2 4 5 20"),
    ],
)
def test_a_number_is_read_whole(reply, value, parts):
    passing = [label for label in [value, *parts.split()] if label and scoring.reasoning(label, reply)["accuracy"][0]]
    assert passing == ([value] if value else [])


def test_any_integer_is_read_back_from_its_words():
    rng = random.Random(0)
    for number in [*range(-20, 130), *(rng.randrange(10 ** rng.randint(3, 10)) for _ in range(200))]:
        for words in (num2words(number), num2words(number).replace(",", "").replace(" and", "").replace("-", " ")):
            assert scoring.final_answer(f"The answer is {words}.", "0") == str(number), words


@pytest.mark.parametrize("reply", ["", "I do not know.", "Yes or no? Valid or invalid?", "15", "-5", "five hundred"])
def test_reasoning_fails_a_reply_without_the_answer(reply):
    assert not any(scoring.reasoning(label, reply)["accuracy"][0] for label in ("yes", "no", "valid", "invalid", "5"))


@pytest.mark.skipif(not importlib.util.find_spec("lm_eval"), reason="needs the ifeval extra")
def test_instructions_are_checked_strictly_and_loosely(tmp_path, monkeypatch):
    from nltk import data, tokenize

    monkeypatch.setattr(data, "path", [str(tmp_path)])
    (folder := tmp_path / "tokenizers/punkt_tab/english").mkdir(parents=True)
    tokenize.punkt.save_punkt_params(tokenize.punkt.PunktParameters(), str(folder))  # blank, so nothing is downloaded
    names = ["punctuation:no_comma", "keywords:existence"]
    rules = {"instruction_id_list": names, "kwargs": [{"keywords": None}, {"keywords": ["fox"]}], "prompt": ""}
    for reply, strict, loose in [("A fox.", 2, 2), ("Sure, here:\nA fox.", 1, 2), ("A dog, a cat.", 0, 0), ("", 0, 0)]:
        assert scoring.instructions(rules, reply) == {
            "prompt_strict": [strict == 2, 1],
            "instruction_strict": [strict, 2],
            "prompt_loose": [loose == 2, 1],
            "instruction_loose": [loose, 2],
        }
    with pytest.raises(InputError, match="no:such"):
        scoring.instructions(rules | {"instruction_id_list": ["no:such"]}, "A fox.")


def table(rights):
    return np.array([[right, 1] for right in rights], float)


def test_the_interval_of_an_accuracy_is_the_binomial_one():
    figure = eval.estimate(eval.bootstrap("accuracy", table([1] * 280 + [0] * 120)[None]))
    reach = 1.96 * (0.7 * 0.3 / 400) ** 0.5
    assert figure == {"value": 0.7, "interval": pytest.approx([0.7 - reach, 0.7 + reach], abs=0.005)}


def test_seeds_that_disagree_widen_the_interval():
    runs = np.stack([table([1] * right + [0] * (400 - right)) for right in (120, 200, 280)])
    low, high = eval.estimate(eval.bootstrap("accuracy", runs))["interval"]
    assert low < 0.35 and high > 0.65


def test_the_paired_test_is_the_exact_sign_test_and_sees_what_two_intervals_hide():
    shared = random.Random(0).choices([0, 1], k=200)
    ours, theirs = table(shared + [1] * 9 + [0]), table(shared + [0] * 9 + [1])
    found = eval.compare("accuracy", ours, theirs)
    assert found["value"] == pytest.approx(8 / 210) and found["p"] == pytest.approx(2 * 11 / 2**10, abs=0.008)
    assert found["interval"][0] > 0
    assert eval.estimate(eval.bootstrap("accuracy", ours[None]))["interval"][0] < theirs[:, 0].mean()
    assert eval.compare("accuracy", ours, ours) == {"value": 0, "interval": [0, 0], "p": 1}


def test_a_failed_row_is_wrong_throughout():
    good = {"error": None, "marks": {"wer": [0, 4], "exact": [1, 1], "kl": [2, 4]}}
    failed = [{"error": "no clip", "marks": {"wer": [0, 2], "exact": [1, 1]}}, {"error": "not JSON", "marks": {}}]
    tables = {name: found.tolist() for name, found in eval.tables([good, *failed]).items()}
    assert tables == {
        "wer": [[0, 4], [2, 2], [3, 3]],
        "exact": [[1, 1], [0, 1], [0, 1]],
        "kl": [[2, 4], [0, 0], [0, 0]],
    }


def test_responsiveness_falls_from_a_quarter_of_a_second_to_four():
    assert [eval.score("responsiveness", np.array([2 * s, 2])) for s in (0.1, 0.25, 2.125, 4, 9)] == [
        1,
        1,
        0.5,
        0,
        0,
    ]
