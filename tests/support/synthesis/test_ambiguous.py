import re

import pytest

from examples import home
from support.synthesis import ambiguous
from support.synthesis.fidelity import check_spoken_form
from support.synthesis.spoken import spell

# What must stay text is in «».
ENGLISH = [
    "Call «911», or «555 12 34», or «+31 6 1234 5678», or (555) 123-4567.",
    "Ship to «10001» New York, «94103-1234» or «SW1A» «1AA».",
    "We won «10-3», «3:1» and «50/50». What is «10 - 3»? Wait 3-5 days.",
    "Add «1,5 kg», «1.000,50 €», «€1.500», «1 000 000» or 1,500 and 3.14.",
    "My PIN is «1984», and I was born in 1984, not in «1865».",
    "The «911» calls, ticket «4471» opens, room «101», «#4521», #4, «007».",
    "I have 250 apples, 120 minutes, 1500 dollars and 100 ideas. What is 125 plus 378?",
    "On «3/4» or «3/4/2025» at «9.30», «12:30:45» or «0800», add 3/4 cup or 1 1/2.",
    "On 2024-03-05 or Sept. 21st, 1999, at 9:05, 10am-2pm, in the 1990s.",
    "It is «5m», «30s», «5'11», «R$20», «¥500», «½», «1.2.3», 5 m, -5°C, 20%, $3.50 or $5k.",
    "Henry «VIII» said «बत्ती जलाओ» to Dr. Lee at the café. Visit «St.» Louis.",
]
OTHER = [
    ("nl", "Maak € 20 of € 1.250,50 over, over 15 minuten."),
    ("nl", "Bel «112» over «1,5 kg» en «10-3»."),
    ("zh", "15分钟后拨打«110»报警"),
]


@pytest.mark.parametrize("language, marked", [*(("en", text) for text in ENGLISH), *OTHER])
def test_a_form_with_more_than_one_reading_is_found(language, marked):
    text = re.sub("[«»]", "", marked)
    assert [text[a:b] for a, b in ambiguous.find(text, language)] == re.findall("«(.*?)»", marked)


@pytest.mark.parametrize("marked", ENGLISH)
def test_the_rules_can_say_all_the_rest(marked):
    for written in re.split("«.*?»", marked):
        check_spoken_form(written, spell(written))


@pytest.mark.parametrize("kind", [home.practice, home.command, home.digits, home.amount, home.small_talk])
def test_the_home_assistants_sentences_are_spoken_whole(kind):
    for text in {messages[0]["content"] for messages in home.chats(kind, 500)}:
        assert not ambiguous.find(text, "en"), text
