"""Find the forms whose reading depends on what they mean, so that they can stay text (ours).

"911" is a quantity or a phone number, and "10-3" a range, a score or a difference. No later check can tell, since a
wrong reading is still heard clearly. So the forms with one reading are listed, and any other number is ambiguous.
"""

import regex

from support.synthesis.spoken import CURRENCIES, LABEL, MONTH, UNITS, YEAR, one_of

UNIT, CURRENCY = one_of(UNITS), one_of(CURRENCIES)
SMALL = r"[1-9]?[0-9]"  # read the same way as a count and as a label
AMOUNT = r"(?![1-9]\d{0,2}\.\d{3}\b)(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d{0,6}|0)(?:\.\d+)?"  # 1.500 may be 1500
CLOCK = r"(?:1[0-2]|0?[1-9])(?:[:.][0-5]\d)?\ ?[apAP]\.?[mM]|(?:[01]?\d|2[0-4]):[0-5]\d"
MEASURE = r"""(?:(?:second|minute|hour|day|week|month|year|dollar|euro|pound|cent|degree|mile|cup|word|page|time)s
    | (?:kilo)?(?:gram|meter|metre)s | people | percent | feet)\b"""
PLURAL = r"[a-z]{2,}[^\Wisu]s\b"  # or a verb, so it marks a count only after one of these words:
COUNTING = "for|of|about|with|has|have|had|are|were|needs?|wants?|buys?|bought|sold|send|add"
OPERATOR = r"(?:[+=×÷]|plus|minus|times|divided\ by)"
ENGLISH = rf"""
      (?:{CLOCK}|{SMALL})\ ?[-–]\ ?(?:{CLOCK}) | {CLOCK}
    | {YEAR}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01]) | {YEAR}(?<=0)'?s
    | (?<={MONTH}\.?\ \d\d?(?:st|nd|rd|th)?,?\ ){YEAR}
    | (?<=(?:{MONTH}|\b(?i:in|since|by|until|from|of|year|before|after))\ )(?:19|20)\d\d
    | (?:\(\d{{3}}\)\ ?|\d{{3}}[-.])\d{{3}}[-.]\d{{4}}                      # an American phone number
    | (?:[1-9]/[2-9]|{SMALL}[-–]{SMALL})(?=\ (?:of\b|cup|{UNIT}\b|{MEASURE}))  # 3/4 of, 3-5 days
    | {SMALL}\ [1-9]/[2-9]
    | [1-9]\d*(?:st|nd|rd|th) | \#{SMALL} | \.\d+
    | [-−]?(?:
          {CURRENCY}\ ?{AMOUNT}(?:[kKmMbB]|bn)? | {AMOUNT}\ ?{CURRENCY}
        | {AMOUNT}(?!m\b)[- ]?{UNIT}                                        # 5m is also minutes, or millions
        | (?<!\bat\ )(?=\d+[.,]\d){AMOUNT} | {SMALL} | [1-9]000?             # "at 9.30" may be a time
        | (?<!{LABEL})(?!(?:19|20)\d\d\b)(?:                                # long numbers, where they count
              {AMOUNT}(?=\ {MEASURE}) | (?<=\b(?i:{COUNTING})\ ){AMOUNT}(?=\ {PLURAL})
            | {AMOUNT}(?=\ ?{OPERATOR}\ ?\d) | (?<=\d\ ?{OPERATOR}\ ?){AMOUNT}
        )
    )
"""
# In another language the voice reads the digits by its own rules. It is trusted with small numbers and prices.
ELSEWHERE = rf"{SMALL} | \p{{Sc}}\ ?\d+(?:[.,]\d+)* | \d+(?:[.,]\d+)*\ ?\p{{Sc}}"
LINK = r"(?:[^\w\s+=×÷]{1,2}|\ [-–−/:]\ )"  # what joins numbers into one form, as in 1,5 or 10 - 3
GLUED = r"[A-Za-z\pN\p{Sc}]"
DIGITS = rf"\pN(?:[A-Za-z]{{0,2}}{LINK}?\pN|\)?\ \(?\pN)*"
SUFFIX = rf"(?:\ ?(?:{UNIT}|\p{{Sc}})(?!\w)|{GLUED}*)"
NUMBERS = rf"[-−+#(]?[A-Za-z]{{0,3}}(?:\p{{Sc}}\ ?)?{DIGITS}{SUFFIX}"
OTHER_SCRIPT = r"[^\PL\p{Latin}](?:[\W\d]*[^\PL\p{Latin}]|\pM)*"
# An English voice must also guess at Roman numerals, and at a "St." that may be a street or a saint.
WORDS = OTHER_SCRIPT + r"|\b[IVX]{2,}\b|(?<=[A-Z]\w*\ )St\.(?=\ [A-Z])"


def find(text: str, language: str) -> list[tuple[int, int]]:
    """Where the ambiguous forms are. One such number takes its neighbours along, as in 555 12 34."""
    forms = ENGLISH if language == "en" else ELSEWHERE
    clear = rf"(?x)(?<!{GLUED}|\d{LINK})(?:{forms})(?!{GLUED}|{LINK}\d)"
    rest = regex.sub(clear, lambda form: " " * len(form[0]), text)
    places = [match.span() for match in regex.finditer(NUMBERS, text)]
    places = [(start, end) for start, end in places if regex.search(r"\pN", rest[start:end])]
    if language == "en":
        places += [match.span() for match in regex.finditer(WORDS, text)]
    return sorted(places)
