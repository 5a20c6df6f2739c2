"""Text chats for a coffee-ordering agent: python examples/barista.py OUT

A pattern for your own agent. Draw the arguments first, then a sentence that says them, so that every call is right by
construction. Vary all that the model should not lean on: the phrasing, the order of the details, the schema's text.
It writes OUT/chats.jsonl, OUT/test.jsonl with other sentences and schemas, and OUT/tools.json.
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


def schema(rng: random.Random) -> dict:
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
    text = f"{greeting} {opening} {article} {drink}{additions if extras else ''}{afterthought}{ending}"
    text = " ".join(text.split())
    return text[0].upper() + text[1:] + ("?" if opening in QUESTIONS else ".")


def chat(tool: dict, rng: random.Random) -> dict:
    arguments = order(rng)
    function = {"name": "orderDrink", "arguments": json.dumps(arguments)}
    call = {"id": "call_1", "type": "function", "function": function}
    asked = {"role": "user", "content": sentence(arguments, rng)}
    return {"messages": [asked, {"role": "assistant", "tool_calls": [call]}], "tools": [tool]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--count", type=int, default=6000)
    parser.add_argument("--schemas", type=int, default=12, help="chats with one schema share its cost in training")
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    rng = random.Random(flags.seed)
    tools = [schema(rng) for _ in range(flags.schemas)]
    chats = [chat(rng.choice(tools), rng) for _ in range(flags.count)]
    trained = {row["messages"][0]["content"] for row in chats}
    drawn = [chat(schema(rng), rng) for _ in range(100)]
    test = [row for row in drawn if row["messages"][0]["content"] not in trained]
    flags.out.mkdir(parents=True, exist_ok=True)
    for name, rows in ("chats.jsonl", chats), ("test.jsonl", test), ("tools.json", [tools[:1]]):
        (flags.out / name).write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
