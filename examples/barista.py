"""Text chats for a coffee-ordering agent: python examples/barista.py OUT

A pattern for your own agent. Draw the arguments first, then a sentence that says them, so that every call is right by
construction. Vary all that the model should not lean on: the phrasing, the order of the details, the schema's text.
Some chats go on to the tool's result, and some only sound like an order.

It writes OUT/chats.jsonl and OUT/tools.json, and two tests: OUT/test.jsonl has other sentences and schemas, and
OUT/labels.jsonl has a free-text argument, in words that no chat has.
"""

import argparse
import json
import random
from pathlib import Path

# fmt: off
CHOICES = {
    "coffeeDrink": [
        "coffee", "iced coffee", "mocha", "iced mocha", "drip coffee", "house coffee", "espresso", "americano",
        "cappuccino", "latte",
    ],
    "size": ["small", "medium", "large", "eight ounce", "twelve ounce", "sixteen ounce", "twenty ounce"],
    "roast": ["light roast", "medium roast", "dark roast"],
    "numberOfShots": ["single shot", "double shot", "triple shot"],
}
EXTRAS = {
    "milkAmount": ["milk", "cream", "soy milk", "skim milk", "whole milk", "almond milk"],
    "sugarAmount": ["sugar", "brown sugar", "sweetener"],
}
AMOUNTS = ["some", "lots of", "a lot of", "a bit of", "a little bit of"]

GREETINGS = ["hi,", "hello,", "hey,", "good morning,", "yes,", "okay,", "um,", "excuse me,", "let's see,", "so"]
QUESTIONS = [
    "can I get", "can I have", "could I get", "could I have", "may I have", "may I get", "can I order", "can I grab",
    "can you make me", "could you make", "can you get me", "would you brew me", "could you bring me", "do you have",
    "how about", "can you do",
]
STATEMENTS = [
    "I'd like", "I would like", "I want", "I need", "I'll have", "I'll take", "I'll get", "I'd love", "give me",
    "get me", "make me", "make", "brew", "brew me", "pour me", "fix me", "let me get", "let me have", "please make",
    "I'd like to order", "I want to get", "I'm in the mood for", "I think I'll go with", "just", "order", "",
]
ENDINGS = [" please", ", please", ", thanks", ", thank you", " to go", " for here", " for me", " today"]
AFTERTHOUGHTS = [", {}", ", make it {}", ", and make that {}"]
ADDITIONS = [" with {}"] * 8 + [" with {} in it", ", add {}", ", and put in {}", " and {}"]

LABELLING = [", and write {} on the cup", ", and put {} on the cup", ", with {} on the label", ", and label it {}"]
LABELS = """
    water world family school music garden money summer winter happy friend teacher mother father king queen river
    star moon sun fire earth ocean forest island city house window table paper book story picture color green blue
    red black white yellow gold silver stone iron glass bird fish horse cat dog tree flower apple bread heart hand
    head morning night Monday Friday March June London Paris China India America John David Mary James Paul Peter
    George Michael doctor student team office work home game party power peace love hope luck joy dream magic quick
    strong brave quiet little first last best north south east west spring rain snow wind cloud storm mountain
    valley road bridge train ship
""".split()
UNSEEN_LABELS = """
    sister desert nose gate bowl angry festival feather rubber coral magnet horn nest tale poem sunlight enemy girl
    insect metal freedom justice speech film college November Sarah Harvard Vietnam Buddha alphabet hills fingers
    boxes nuts fan promise scientist babies surprising
""".split()
NEAR_MISSES = [
    "I don't want {}", "don't make me {}", "please don't order {}", "I had {} yesterday", "my friend ordered {}",
    "how much is {}", "what is in {}", "cancel {}", "I never asked for {}", "she spilled {} this morning",
    "how many calories are in {}", "I already have {}",
]
SMALL_TALK = {
    "Hello.": "Hello! What would you like?", "Good morning.": "Hello! What would you like?",
    "Thank you.": "You're welcome!", "Great, thanks a lot.": "You're welcome!", "Goodbye.": "Goodbye!",
    "That's all.": "Goodbye!",
}
DECLINE = "Sorry, I can't do that."
RESULTS = {
    "ok": "Coming right up.", '{"status": "ok"}': "Coming right up.", '{"order": 17}': "Coming right up.",
    "Order placed.": "Coming right up.", "done": "Coming right up.", "error: sold out": "Sorry, that didn't work.",
    '{"error": "the machine is off"}': "Sorry, that didn't work.",
}

PURPOSES = [
    "Place an order for one drink.", "Send the customer's drink to the barista.", "Make a hot or iced coffee drink.",
    "Order a drink.", "Call this when someone asks for a coffee.", "Start a new order at the espresso bar.",
]
NOUNS = {
    "coffeeDrink": ["drink", "kind of coffee"], "size": ["size", "cup size"], "roast": ["roast", "roast of the beans"],
    "numberOfShots": ["number of shots", "strength"], "milkAmount": ["milk", "dairy"],
    "sugarAmount": ["sugar", "sweetening"],
}
PLAIN_TEXTS = ["The {noun}.", "Which {noun} the customer wants.", "{noun}, if one is named"]
EXTRA_TEXTS = [
    "The {noun}: {kinds}. An amount may come first: {amounts}.", "One of {kinds}, perhaps after {amounts}",
    "{kinds} (amounts: {amounts})", "The {noun} and how much of it, in the customer's words.",
]
# fmt: on


def shuffled(items: list, rng: random.Random) -> list:
    return rng.sample(items, len(items))


def schema(rng: random.Random, labelled: bool = False) -> dict:
    properties: dict[str, dict] = {}
    described = rng.random() < 0.5
    for name in shuffled(list(NOUNS), rng):
        properties[name], noun = {"type": "string"}, rng.choice(NOUNS[name])
        if name in EXTRAS:
            kinds = ", ".join(shuffled(EXTRAS[name], rng))
            amounts = ", ".join(shuffled(AMOUNTS, rng))
            text = rng.choice(EXTRA_TEXTS).format(noun=noun, kinds=kinds, amounts=amounts)
            properties[name]["description"] = text
        else:
            properties[name]["enum"] = shuffled(CHOICES[name], rng)
            if described:
                properties[name]["description"] = rng.choice(PLAIN_TEXTS).format(noun=noun)
    if labelled:
        properties["label"] = {"type": "string", "description": "What to write on the cup."}
    parameters = {"type": "object", "properties": properties, "required": ["coffeeDrink"]}
    function = {"name": "orderDrink", "description": rng.choice(PURPOSES), "parameters": parameters}
    return {"type": "function", "function": function}


def order(rng: random.Random) -> dict[str, str]:
    detail = rng.uniform(0.35, 0.95)  # some customers are brief, and some specify everything
    arguments = {}
    for name, values in CHOICES.items():
        if name == "coffeeDrink" or rng.random() < detail:
            arguments[name] = rng.choice(values)
    for name, kinds in EXTRAS.items():
        if rng.random() < detail:
            arguments[name] = f"{rng.choice(['', '', *AMOUNTS])} {rng.choice(kinds)}".strip()
    return dict(sorted(arguments.items()))


def sentence(arguments: dict[str, str], rng: random.Random) -> str:
    named = [arguments[name] for name in ("size", "roast", "numberOfShots") if name in arguments]
    details = shuffled(named, rng)
    afterthought = rng.choice(AFTERTHOUGHTS).format(details.pop()) if details and rng.random() < 0.12 else ""
    drink = " ".join([*details, arguments["coffeeDrink"]])
    article = rng.choice(["an" if drink[0] in "aeiou" else "a"] * 14 + ["one", "the"])
    extras = shuffled([arguments[name] for name in EXTRAS if name in arguments], rng)
    additions = rng.choice(ADDITIONS).format(rng.choice([" and "] * 6 + [", and ", " plus "]).join(extras))
    opening = rng.choice(QUESTIONS + STATEMENTS)
    greeting = rng.choice(GREETINGS) if rng.random() < 0.15 else ""
    ending = rng.choice(ENDINGS) if rng.random() < 0.25 else ""
    label = rng.choice(LABELLING).format(arguments["label"]) if "label" in arguments else ""
    text = f"{greeting} {opening} {article} {drink}{additions if extras else ''}{afterthought}{label}{ending}"
    text = " ".join(text.split())
    return text[0].upper() + text[1:] + ("?" if opening in QUESTIONS else ".")


def say(role: str, content: str) -> dict:
    return {"role": role, "content": content}


def ordering(rng: random.Random, label: str = "") -> list[dict]:
    arguments = order(rng) | ({"label": label} if label else {})
    function = {"name": "orderDrink", "arguments": json.dumps(arguments)}
    call = {"id": "call_1", "type": "function", "function": function}
    return [say("user", sentence(arguments, rng)), {"role": "assistant", "tool_calls": [call]}]


def near_miss(rng: random.Random) -> list[dict]:
    drink = f"a {rng.choice(CHOICES['size'])} {rng.choice(CHOICES['coffeeDrink'])}"
    text = rng.choice(NEAR_MISSES).format(drink)
    return [say("user", text[0].upper() + text[1:] + "."), say("assistant", DECLINE)]


def chat(tool: dict, rng: random.Random) -> dict:
    if rng.random() < 0.08:
        return {"messages": near_miss(rng), "tools": [tool]}
    has_label = "label" in tool["function"]["parameters"]["properties"] and rng.random() < 0.6
    messages = ordering(rng, rng.choice(LABELS) if has_label else "")
    # A model that never sees a result calls the tool again when it gets one.
    if rng.random() < 0.2:
        result, reply = rng.choice([*RESULTS.items()])
        messages += [say("tool", result) | {"tool_call_id": "call_1"}, say("assistant", reply)]
        if rng.random() < 0.2:
            messages += ordering(rng)
    if rng.random() < 0.06:
        said, reply = rng.choice([*SMALL_TALK.items()])
        talk = [say("user", said), say("assistant", reply)]
        messages = messages + talk if len(messages) == 4 else talk + messages
    return {"messages": messages, "tools": [tool]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=6000)
    parser.add_argument("--schemas", type=int, default=12, help="chats with one schema share its cost in training")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    tools = [schema(rng, labelled=i % 3 == 0) for i in range(flags.schemas)]
    chats = [chat(rng.choice(tools), rng) for _ in range(flags.count)]
    trained = {message.get("content") for row in chats for message in row["messages"]}
    drawn = [{"messages": ordering(rng), "tools": [schema(rng)]} for _ in range(100)]
    test = [row for row in drawn if row["messages"][0]["content"] not in trained]
    labels = [{"messages": ordering(rng, word), "tools": tools[:1]} for word in UNSEEN_LABELS]
    flags.out.mkdir(parents=True, exist_ok=True)
    for name, rows in (
        ("chats.jsonl", chats),
        ("test.jsonl", test),
        ("labels.jsonl", labels),
        ("tools.json", [tools[:1]]),
    ):
        (flags.out / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
