"""The quickstart's world, as text: a home assistant's tools, and the plainest things that people say to it.

wordings.py has the rest of what they say. Whether a sentence is for training or for testing depends only on its words,
so none is ever in both. Numbers are written as the tools take them, in digits: the projector then learns to hear
"forty five" as 45, and the decoder has only to copy it.
"""

import itertools
import json
import random
import re
import zlib
from collections.abc import Callable

from examples.grammar import call, exchange, expand, is_question, say, sentence

Kind = Callable[[random.Random], list[dict]]  # draws a chat
ROOMS = ["kitchen", "bedroom", "bathroom", "living room", "office", "garage", "hallway"]
CITIES = ["London", "Paris", "Berlin", "Madrid", "Tokyo", "Sydney", "Chicago", "Boston", "New York", "Toronto"]
GENRES = ["jazz", "rock", "classical", "pop", "country", "blues"]


def tool(name: str, optional: bool = False, **properties: str) -> dict:
    typed = {key: {"type": kind} for key, kind in properties.items()}
    schema = {"type": "object", "properties": typed, "required": [] if optional else [*properties]}
    return {"type": "function", "function": {"name": name, "description": "", "parameters": schema}}


TOOLS = [
    tool("timer", optional=True, hours="integer", minutes="integer", seconds="integer", cancel="boolean"),
    tool("lights", room="string", on="boolean"),
    tool("thermostat", degrees="integer"),
    tool("weather", city="string"),
    tool("music", optional=True, genre="string", stop="boolean"),
]
REQUESTS = {
    "timer": [
        "[set|start|make|give me|I need] [a|the|a new] [timer|countdown|alarm] for {minutes} {unit}",
        "[set|start|give me|I need] a {minutes} minute [timer|countdown]",
        "[remind me|wake me up|tell me|let me know] in {minutes} {unit}",
        "[timer for|count down|time] {minutes} {unit}",
    ],
    "lights": [
        "[turn|switch|put] {on} the {room} [light|lights|lamp]",
        "[turn|switch|put|I want] the {room} [light|lights|lamp] {on}",
        "[turn|switch] [{on} the lights|the lights {on}|{on} the light|the light {on}] in [the|my] {room}",
        "[{room} lights {on}|lights {on} in the {room}]",
    ],
    "thermostat": [
        "[set|change|turn|put] the [temperature|thermostat|heating|heat] to {degrees}[ degrees|]",
        "[make it|I want it at|keep it at] {degrees} degrees[| in here| inside]",
        "[heat|cool|warm] the [house|room] to {degrees} degrees",
    ],
    "weather": [
        "[what's|what is|how's|how is|tell me|check|get] the [weather|forecast] [in|for] {city}[| today]",
        "[is it|will it be] [raining|sunny|cold|warm|hot] in {city}[| today]",
        "[what's the weather like|how cold is it|how warm is it|do I need an umbrella|weather] in {city}",
    ],
    "music": [
        "[play|put on|play me|start|let's hear] [some |]{genre}[| music| songs]",
        "[I want to|I'd like to|let's] [hear|listen to] [some |]{genre}[| music]",
    ],
}
SMALL_TALK = {
    "[hello|hi|hey|good morning|good afternoon|good evening][| there| assistant]": "Hello! How can I help?",
    "[hello, |hi, |]how [are you|are you doing|is it going][| today]": "I'm doing well, thank you.",
    "[who are you|what is your name|what's your name|tell me your name]": "I'm a small voice assistant.",
    "[what can you do|how can you help me|what can I ask you|help me]": "Timers, lights, weather, music and more.",
    "[okay, |great, |][thank you|thanks][| very much| a lot]": "You're welcome!",
    "[okay, |][goodbye|bye|good night|see you later|that's all]": "Goodbye!",
    "[tell me a joke|do you know any jokes|say something funny]": "I'd tell a lamp joke, but it's too light.",
    "[no, |][never mind|forget it|stop|cancel that]": "Okay.",
    "[order|buy|book|find] [me |][a pizza|a taxi|a table|a flight|some milk|a hotel]": "Sorry, I can't do that.",
    "[open|close|lock|clean] the [door|window|curtains|car]": "Sorry, I can't do that.",
}
NOT_HEARD = "Sorry, I didn't catch that."
FAILED = "Sorry, that didn't work."
ERRORS = [
    "error: [there is no such [room|device|city]|the device is offline|timed out|not found|nothing was done]",
    "error: there is no room called {room}",
    "[Error|ERROR|failed|Failed]: [no connection|permission denied|invalid value|unknown argument]",
    '{{"error": "[unavailable|not found|bad request|rate limit]"}}',
]
EXAMPLES = [
    "Set a timer for ten minutes.",
    "Turn on the kitchen lights.",
    "Set the temperature to twenty one degrees.",
    "What's the weather in Paris?",
    "Play some jazz.",
    "Tell me a joke.",
]
# Text for the replay source: questions that have nothing to do with the home.
QUESTIONS = (
    "[What is|Explain|Tell me about|Write a poem about|Write a short story about|Give me three facts about|Describe|"
    "Why do people care about|How would you teach a child about|Write a quiz question on|What is the history of] "
    "[gravity|the moon|democracy|volcanoes|photosynthesis|chess|the internet|ancient Rome|bread|whales|electricity|"
    "friendship|inflation|Python|prime numbers|the ocean|Shakespeare|vaccines|football|Egypt|bicycles|sleep|coffee|"
    "recursion|deserts|the piano|bees|DNA|railways|painting|black holes|money|rivers|computers|autumn|cats|India]"
)
# And for measuring drift: other kinds of request, on other topics.
UNSEEN = (
    "[Summarise what is known about|Invent a riddle about|Draft an email to a friend about|Which books cover|"
    "List common mistakes about|Suggest a title for an essay on|Is it hard to learn about|Make up a slogan for] "
    "[glaciers|opera|taxes|spiders|Mars|tennis|cheese|algebra|Vikings|satellites|yoga|Brazil|steel|dreams|maps|wolves]"
)


def held_out(text: str) -> bool:
    """Fillers such as "please" and "hey" are ignored, so that near copies fall on the same side."""
    core = re.sub(r"\b(hey|okay|please|can you|could you|now|today)\b|\W", "", text.lower())
    return zlib.crc32(core.encode()) % 8 == 0


def draw_slots(rng: random.Random) -> dict:
    minutes = rng.choice([rng.randint(1, 15), rng.randint(1, 60), 5 * rng.randint(1, 12)])
    return {
        "minutes": minutes,
        "unit": "minute" if minutes == 1 else "minutes",
        "time": {"minutes": minutes},
        "degrees": rng.choice([rng.randint(15, 29), rng.randint(60, 79)]),
        "room": rng.choice(ROOMS),
        "on": rng.choice(["on", "off"]),
        "city": rng.choice(CITIES),
        "genre": rng.choice(GENRES),
    }


def spell_time(time: dict[str, int]) -> str:
    """{"hours": 1, "minutes": 20} -> "1 hour and 20 minutes"."""
    return " and ".join(f"{count} {unit[:-1] if count == 1 else unit}" for unit, count in time.items())


def carry_out(text: str, intent: str, slots: dict, rng: random.Random, fails: bool = False) -> list[dict]:
    """A request, the call, its result, and the spoken reply to that."""
    room, on, degrees, city, genre = (slots[name] for name in ("room", "on", "degrees", "city", "genre"))
    sky, outside = rng.choice(["sunny", "cloudy", "raining"]), rng.randint(0, 35)
    name, arguments, reply = {
        "timer": ("timer", slots["time"], f"Timer set for {spell_time(slots['time'])}."),
        "cancel": ("timer", {"cancel": True}, "Timer cancelled."),
        "lights": ("lights", {"room": room, "on": on == "on"}, f"The {room} lights are {on}."),
        "thermostat": ("thermostat", {"degrees": degrees}, f"Heating set to {degrees} degrees."),
        "weather": ("weather", {"city": city}, f"It's {sky} and {outside} degrees in {city}."),
        "music": ("music", {"genre": genre}, f"Playing {genre}."),
        "stop": ("music", {"stop": True}, "Music stopped."),
    }[intent]
    result = json.dumps({"sky": sky, "degrees": outside}) if name == "weather" else "ok"
    if fails:
        result, reply = expand(rng.choice(ERRORS), rng).format(**slots), FAILED
    return [say("user", text), call(name, arguments), say("tool", result), say("assistant", reply)]


def command(rng: random.Random, names: tuple[str, ...] = tuple(REQUESTS)) -> list[dict]:
    name, slots = rng.choice(names), draw_slots(rng)
    text = expand(rng.choice(REQUESTS[name]), rng).format(**slots)
    is_order = not (is_question(text) or text.startswith(("I", "let's")))
    opening = "[|||||please|can you|could you|hey,|okay,]" if is_order else "[||||hey,|okay,]"
    text = expand(f"{opening} {text}", rng)
    text += "" if "please" in text else rng.choice([*7 * [""], ", please", " now"])
    return carry_out(sentence(text), name, slots, rng)


def practice(rng: random.Random) -> list[dict]:
    """A command, more often one with many values to learn."""
    return command(rng, (*REQUESTS, "timer", "thermostat", "lights", "weather"))


def amount(rng: random.Random) -> list[dict]:
    """Short clips of what is hardest to hear: "sixteen" has its digits backwards, and sounds like "sixty"."""
    number = rng.choice([rng.randint(10, 19), rng.randint(10, 79)])
    return [say("user", expand(f"[for |to |in |]{number} [minutes|minutes|degrees|degrees|seconds].", rng))]


def digits(rng: random.Random) -> list[dict]:
    text = " ".join(rng.choices("0123456789", k=rng.choice([1] * 7 + [2, 3, 4])))
    return [say("user", text + rng.choice("..?!")), say("assistant", f"You said {text}.")]


def small_talk(rng: random.Random) -> list[dict]:
    grammar, reply = rng.choice(list(SMALL_TALK.items()))
    return exchange(expand(grammar, rng), reply)


def general(rng: random.Random) -> list[dict]:
    return [say("user", sentence(expand(QUESTIONS, rng)))]


def unseen(count: int = 32) -> list[list[dict]]:
    rng = random.Random(0)
    texts = dict.fromkeys(sentence(expand(UNSEEN, rng)) for _ in range(10 * count))
    return [[say("user", text)] for text in [*texts][:count]]


def chats(kind: Kind, count: int, test: bool = False, seed: str = "") -> list[list[dict]]:
    """Bare numbers are never held out, or a whole number might be."""
    rng, found = random.Random(f"{seed or kind.__name__} {test}"), list[list[dict]]()
    while len(found) < count:
        messages = kind(rng)
        if kind in (digits, amount) or held_out(messages[0]["content"]) == test:
            found.append(messages)
    return found


def tasks() -> list[dict]:
    """The rows of recipes/home-tasks.jsonl, for `eval.py calls`. No sentence of them is trained on."""
    requests = iter(chats(command, 400, test=True))
    by_sentence = {chat[0]["content"]: chat for chat in chats(small_talk, 40, test=True)}
    talk = itertools.cycle(by_sentence.values())

    def called(chat: list[dict]) -> str:
        return chat[1]["tool_calls"][0]["function"]["name"]

    scripts = []
    for _ in range(10):
        scripts.append(next(requests) + next(requests) + next(requests))
        first = next(r for r in requests if called(r) in ("timer", "thermostat", "music"))
        between, change_of_mind = next(requests), next(r for r in requests if called(r) == called(first))
        scripts.append(first + between + change_of_mind)
        scripts.append(next(talk) + next(requests) + next(talk))
    latest = {name: ["room"] if name == "lights" else [] for name in REQUESTS}
    return [{"messages": script, "tools": TOOLS, "latest_call_wins": latest} for script in scripts]
