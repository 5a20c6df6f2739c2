import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.formats.config import InputError
from support.synthesis.fidelity import check_spoken_form
from support.synthesis.spoken import spell

FORMS = {
    "Nothing to do, is there?": "Nothing to do, is there?",
    "15 or 101 or 1,234": "fifteen or one hundred one or one thousand two hundred thirty four",
    "007 and 3.14 and .5": "zero zero seven and three point one four and point five",
    "$3.50, $1, £0.01": "three dollars and fifty cents, one dollar, one penny",
    "$1.2M or 5€ or $2 billion": "one point two million dollars or five euros or two billion dollars",
    "on 2024-03-05": "on March fifth, twenty twenty four",
    "Sept. 21st, 1999 or 2 Jan": "September twenty first, nineteen ninety nine or second of January",
    "10am-2pm or 10:00-11:30": "ten AM to two PM or ten o'clock to eleven thirty",
    "wait 30s in your 30s": "wait thirty seconds in your thirties",
    "24/7 on 12/25 at 5 Elm Dr.": "twenty four seven on twelve twenty five at five Elm Drive",
    "123-45-678": "one two three four five six seven eight",
    "3/4/2025": "three four twenty twenty five",
    "at 9:05, 12:00 or 18:00": "at nine oh five, twelve o'clock or eighteen hundred",
    "3pm or 10:30 a.m. today": "three PM or ten thirty AM today",
    "-5°C, 1 km, 6 ft, 20%": "minus five degrees Celsius, one kilometer, six feet, twenty percent",
    "a 16-oz cup at 60 mph": "a sixteen ounce cup at sixty miles per hour",
    "1 1/2 or 3/4 of pages 3-5": "one and one half or three quarters of pages three to five",
    "the 1990s, 2nd time, #4": "the nineteen nineties, second time, number four",
    "call 911 from room 100": "call nine one one from room one hundred",
    "call (555) 123-4567": "call five five five one two three four five six seven",
    "Dr. Lee & Mrs. Ng, e.g. in St. Louis": "Doctor Lee and Missus Ng, for example in Saint Louis",
}


@pytest.mark.parametrize("written", FORMS)
def test_written_forms_are_spelled_out_and_pass_the_check(written):
    assert spell(written) == FORMS[written] == spell(FORMS[written])
    check_spoken_form(written, FORMS[written])


@pytest.mark.parametrize(
    "said",
    [
        "Do not send fifteen dollars to Ann on May third",
        "Do not send five hundred dollars to Ann on May third",
        "Do not send fifty euros to Ann on May third",
        "Do not send fifty to Ann on May third",
        "Do send fifty dollars to Ann on May third",
        "Do not send three dollars to Ann on May fiftieth",
        "Do not send fifty dollars to Ann on May third or fourth",
    ],
)
def test_a_spoken_form_that_changes_the_meaning_fails_the_check(said):
    check_spoken_form("Do not send $50 to Ann on May 3rd", "Do not send fifty dollars to Ann on May third")
    with pytest.raises(InputError):
        check_spoken_form("Do not send $50 to Ann on May 3rd", said)


PIECES = ["0", "1", "12", "000", "2024", "9" * 20, "٣", *" .,:/-$%s", "May ", "th", "pm", "km"]


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(PIECES), max_size=8).map("".join))
def test_no_digit_is_left(text):
    assert not any(character.isdecimal() for character in spell(text))
