"""Written English -> what a person would say: "$3.50 at 9:05" is "three dollars and fifty cents at nine oh five".

A voice left to guess reads "dollar three point five zero" (Apriel Voice, 5.2). The rules are ours. They run from
the most particular to the most general, and each leaves words behind, which no later rule touches.
"""

import re
from collections.abc import Callable
from typing import Any

from num2words import num2words

MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
CURRENCIES = {"$": ("dollar", "cent"), "€": ("euro", "cent"), "£": ("pound", "penny"), "₹": ("rupee", "paisa")}
PLURALS = {"penny": "pence", "paisa": "paise", "foot": "feet", "half": "halves"}
SCALES = {"k": "thousand", "m": "million", "b": "billion", "bn": "billion"}
# fmt: off
UNITS = {
    "%": "percent", "°C": "degree Celsius", "°F": "degree Fahrenheit", "°": "degree", "km/h": "kilometer per hour",
    "mph": "mile per hour", "m/s": "meter per second", "km": "kilometer", "cm": "centimeter", "mm": "millimeter",
    "m": "meter", "mi": "mile", "ft": "foot", "kg": "kilogram", "mg": "milligram", "g": "gram", "lbs": "pound",
    "lb": "pound", "oz": "ounce", "ml": "milliliter", "mL": "milliliter", "L": "liter", "tsp": "teaspoon",
    "tbsp": "tablespoon", "ms": "millisecond", "sec": "second", "mins": "minute", "min": "minute", "hrs": "hour",
    "hr": "hour", "KB": "kilobyte", "MB": "megabyte", "GB": "gigabyte", "TB": "terabyte", "kWh": "kilowatt hour",
    "kW": "kilowatt", "Hz": "hertz", "kHz": "kilohertz", "MHz": "megahertz", "GHz": "gigahertz",
}
ABBREVIATIONS = {
    "Mr.": "Mister", "Mrs.": "Missus", "Ms.": "Miz", "Dr.": "Doctor", "Prof.": "Professor", "Jr.": "Junior",
    "Sr.": "Senior", "St.": "Street", "Ave.": "Avenue", "Rd.": "Road", "Blvd.": "Boulevard", "Apt.": "Apartment",
    "Mt.": "Mount", "Inc.": "Incorporated", "Ltd.": "Limited", "e.g.": "for example", "i.e.": "that is",
    "etc.": "et cetera", "vs.": "versus", "approx.": "approximately", "w/o": "without", "w/": "with",
}
SYMBOLS = {"&": "and", "+": "plus", "=": "equals", "×": "times", "÷": "divided by", "%": "percent", "@": "at"}
# fmt: on
NUMBER = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?"
SCALE = r"(?: (?:thousand|[mb]illion|trillion)|[kKmMbB]|bn)\b"
MONTH = rf"\b({'|'.join(f'{name}|{name[:3]}' for name in MONTHS)}|Sept)\b"


def digits(text: str) -> str:
    return " ".join(num2words(int(digit)) for digit in text if digit.isdecimal())


def number(text: str, form: str = "cardinal") -> str:
    whole, _, fraction = text.replace(",", "").partition(".")
    is_label = len(whole) > 15 or "," not in text and re.fullmatch(r"0\d+|\d{8,}", whole)
    said = digits(whole) if is_label else num2words(int(whole), to=form)
    said = re.sub(r",? and |, |-", " ", said)
    return f"{said} point {digits(fraction)}" if fraction else said


def counted(amount: str, unit: str) -> str:
    """The amount with its unit, whose noun is made plural."""
    noun = unit.split()[-1] if unit == "kilowatt hour" else unit.split()[0]
    if amount != "1" and not noun.endswith(("hertz", "percent")):
        unit = unit.replace(noun, PLURALS.get(noun, f"{noun}s"), 1)
    return f"{number(amount)} {unit}"


def money(sign: str, amount: str, scale: str | None) -> str:
    major, minor = CURRENCIES[sign]
    whole, _, cents = amount.partition(".")
    if scale:
        return f"{number(amount)} {SCALES.get(scale.lower(), scale.strip())} {major}s"
    if len(cents) != 2:
        return counted(amount, major)
    amounts = (whole, major), (cents.lstrip("0"), minor)
    parts = [counted(count, unit) for count, unit in amounts if count.strip("0")]
    return " and ".join(parts) or counted("0", major)


def month_named(name: str) -> str:
    return next(month for month in MONTHS if month.startswith(name))


def date(month: str, day: str, year: str | None) -> str:
    name = MONTHS[int(month) - 1] if month.isdecimal() else month_named(month)
    said = f"{name} {number(day.lstrip('0'), 'ordinal')}"
    return f"{said}, {number(year, 'year')}" if year else said


def as_it_stands(*fields: str) -> str:
    return " ".join(number(str(int(field)), "year") for field in fields)


def time(hour: str, minute: str | None, half: str | None = None) -> str:
    words = [number(str(int(hour)))]
    if minute and int(minute):
        words.append(f"oh {digits(minute[1])}" if minute[0] == "0" else number(minute))
    elif not half:
        words.append("o'clock" if 0 < int(hour) <= 12 else "hundred")
    return " ".join(words + ([f"{half.upper()}M"] if half else []))


def fraction(top: str, bottom: str) -> str:
    if not int(top) < int(bottom) <= 10:
        return f"{number(top)} over {number(bottom)}"
    return counted(top, {"2": "half", "4": "quarter"}.get(bottom) or number(bottom, "ordinal"))


def one_of(names: dict) -> str:
    return "(" + "|".join(re.escape(name) for name in sorted(names, key=len, reverse=True)) + ")"


DAY, YEAR = r"(0?[1-9]|[12]\d|3[01])", r"(1[1-9]\d\d|20\d\d)"
# After these words a long number is read digit by digit.
LABEL = r"(?i:\b(?:call|dial|code|zip|postcode|pin|extension|flight|room)(?:\ is)?\ )"
MORE = r"(?![.,]?\d)"  # the number does not go on
RULES: list[tuple[str, Any]] = [  # a pattern, and a function of its groups
    (rf"\b{YEAR}-(0[1-9]|1[0-2])-{DAY}\b", lambda year, month, day: date(month, day, year)),
    # 3/4/2025 is March here and April there, so it is read as it stands.
    (r"\b(\d\d?)/(\d\d?)/(\d{4}|\d\d)\b", as_it_stands),
    (rf"\b{DAY}(?:st|nd|rd|th)?(?: of)? {MONTH}", lambda day, m: f"{number(day, 'ordinal')} of {month_named(m)}"),
    (rf"{MONTH}\.? {DAY}(?:st|nd|rd|th)?\b(?!:){MORE}(?:,? {YEAR}\b)?", date),
    (r"(?:(?<=\d:\d\d)|(?<=\d[apAP][mM])|(?<=\d [apAP][mM])) ?[-–] ?(?=\d)", lambda _: "to"),
    (r"\b(1[0-2]|0?[1-9])(?:[:.]([0-5]\d))? ?([apAP])(?:[mM]\b|\.[mM](?:\.(?!$| [A-Z])|\b))", time),
    (r"\b([01]?\d|2[0-4]):([0-5]\d)\b", time),
    (r"(?:\(\d{3}\) ?|\b\d{3}[-.])\d{3}[-.]\d{4}\b|\b\d{3}-(?!\d000)\d{4}\b", digits),
    (r"\b\d+(?:-\d+){2,}\b", digits),
    (r"(?:(?<=\b[Oo]n )|(?=24/7))\b(\d\d?)/(\d\d?)\b", as_it_stands),
    (r"(?<![\w)%])[-−](?=[$€£₹]?\d)", lambda _: "minus"),
    (r"(?<=\d)[-–](?=[$€£₹]?\d)", lambda _: "to"),
    (r"(?<![\w.])\.(\d+)", lambda fraction: f"point {digits(fraction)}"),
    (rf"{one_of(CURRENCIES)} ?({NUMBER})({SCALE})?", money),
    (rf"({NUMBER}) ?{one_of(CURRENCIES)}", lambda amount, sign: money(sign, amount, None)),
    (rf"({NUMBER})-{one_of(UNITS)}(?!\w)", lambda amount, unit: f"{number(amount)} {UNITS[unit]}"),
    (rf"({NUMBER}) ?{one_of(UNITS)}(?!\w)", lambda amount, unit: counted(amount, UNITS[unit])),
    (r"\b(\d+)(?:st|nd|rd|th)\b", lambda count: number(count, "ordinal")),
    (r"\b([Ww]ait|for|in|every) (\d{1,3})s\b", lambda word, n: f"{word} {counted(n, 'second')}"),
    (r"\b((?:1[1-9]\d|20\d|[2-9])0)'?s\b", lambda decade: re.sub("ys$", "ies", number(decade, "year") + "s")),
    (r"(?<=\d) (?=[1-9]/[2-9]\b)", lambda _: "and"),
    (r"\b(\d{1,6})/(\d{1,6})\b", fraction),
    (r"(?:#|\bNo\. ?)(?=\d)", lambda _: "number"),
    (r"\d+(?:\.\d+){2,}", lambda version: " point ".join(map(number, version.split(".")))),
    (rf"({LABEL})(\d{{3,}})\b{MORE}(?<!00)", lambda label, code: label + digits(code)),
    (rf"(?<![.,\d])\b(19\d\d|20\d\d)\b{MORE}", lambda year: number(year, "year")),
    (NUMBER, number),
    (r"(?<=[a-z] )Dr\.(?! [A-Z])", lambda _: "Drive"),
    (r"(^|\b[a-z]+ )St\.(?= [A-Z])", lambda before: f"{before}Saint"),
    (rf"\b{one_of(ABBREVIATIONS)}(?:(?<=\.)|(?!\w))", ABBREVIATIONS.__getitem__),
    (one_of(SYMBOLS), SYMBOLS.__getitem__),
]


def spell(text: str) -> str:
    """Write out numbers, money, dates, times, units and abbreviations. All other text stays as it is."""
    for pattern, say in RULES:
        text = substitute(pattern, say, text)
    return text


def substitute(pattern: str, say: Callable, text: str) -> str:
    def replace(match: re.Match) -> str:
        before, after = text[match.start() - 1 : match.start()], text[match.end() : match.end() + 1]
        words = say(*(match.groups() or [match[0]]))
        left = " " if before.isalnum() or before == ")" else ""  # words must not run together
        right = " " if after.isalnum() or after in CURRENCIES else ""
        return left + words + right

    return re.sub(pattern, replace, text)
