"""The many ways in which people ask a home assistant for something, and the ways in which they only seem to.

A model that has seen nothing but commands takes everything for one. "Don't turn on the lights" and "I left the lights
on" have a command's words, so it must see such *near misses* too, and speech that has nothing to do with the home.

A * is any common word. It stands where people say what no grammar foresaw, and teaches the model to look past that.
"""

import random
import re
from functools import partial

from examples import everyday, home
from examples.grammar import exchange, expand, is_question, say, sentence

WORDS = 1500  # of everyday English, for a * to stand for

# fmt: off
# Few enough to be heard often.
ROOMS = [*4 * home.ROOMS, "dining room", "basement", "garden"]
CITIES = [*home.CITIES, "Rome", "Dublin", "Seattle", "Miami"]
GENRES = [*2 * home.GENRES, "folk", "metal", "hip hop"]
# Too many to learn by ear. When one is typed it is copied, and when one is spoken the model says that it missed it.
RARE = {
    "room": "cellar pantry shed loft lounge nursery closet library patio balcony lobby studio den gym laundry "
    "workshop stairs yard driveway landing conservatory cabin playroom corridor".split(),
    "city": "Lisbon Athens Prague Warsaw Helsinki Stockholm Denver Dallas Houston Atlanta Phoenix Detroit Montreal "
    "Vancouver Lima Bogota Nairobi Lagos Mumbai Seoul Manila Bangkok Jakarta Perth Auckland Glasgow Leeds Munich "
    "Zurich Geneva Milan Naples Porto Kyoto Osaka Istanbul Dubai Havana Austin Portland Bristol Hamburg Riga".split(),
    "genre": "reggae techno disco opera punk funk salsa gospel rap ambient indie swing tango grunge house "
    "electronic acoustic Christmas Latin trance bluegrass ska".split(),
}
# fmt: on

LIGHTS = "[lights|lights|lights|light|light|lamp|lamps|lighting]"
ROOM_LIGHTS = f"[[the|the|the|my|all the|those] {{room}} {LIGHTS}|[the|the|all the] {LIGHTS} in [the|the|my] {{room}}]"
TIMER = "[timer|timer|timer|timer|countdown|alarm]"
HEATING = "[the temperature|the thermostat|the thermostat|the heating|the heat|the house|the AC|the room|it]"
DEGREES = "{degrees} [degrees|degrees|]"
GENRE = "[some|some|some|a bit of|a little|some nice|some *|||] {genre} [music|music|songs|tunes|playlist|||||]"
MUSIC = "[the music|the music|the music|this music|that music|the song|this song|the songs|the playback|the {genre}]"
WANT = (
    "[I want|I need|I'd like|I would like|I could use|I'd love|can I have|can I get|could we have|let's have|we need]"
)
TURN = "[turn|turn|turn|switch|switch|put|flip|flick|get|*]"

# Orders, which "please" may open and "don't" may turn around.
ORDERS = {
    "timer": [
        f"[set|set|start|make|give me|put on|set up|create|run|set me|*] [a|a|the|a new|an|my] {TIMER} "
        "[for|for|for|to|of|going for] {duration}",
        f"[set|start|give me|put on|make|run|*] a {{durations}} {TIMER}",
        "[remind me|wake me|wake me up|tell me|let me know|call me|alert me|ping me|buzz me|ring|beep|* me] "
        "[in {duration}|in {duration}|after {duration}|when {duration} [is up|are up|have passed]]",
        "[count down|count down from|time|time me for|give me|count|start counting] {duration}",
        f"[put|set|give me] {{duration}} on the [{TIMER}|clock]",
    ],
    "cancel": [
        f"[cancel|cancel|stop|stop|clear|delete|remove|kill|end|turn off|switch off|scrap|forget|drop|get rid of] "
        f"[the|the|my|that] {TIMER}",
        f"[turn|shut|switch] [the|my|that] {TIMER} off",
    ],
    "lights": [
        f"{TURN} {{on}} {ROOM_LIGHTS}",
        f"{TURN} {ROOM_LIGHTS} [|||back] {{on}}",
        f"{TURN} the {LIGHTS} [|||back] {{on}} in [the|the|my] {{room}}",
    ],
    "lights on": ["[light up|brighten|brighten up|light] the {room}", "[give me|put|get] some light in the {room}"],
    "lights off": [
        f"[kill|cut|shut off|turn out|put out|shut down] {ROOM_LIGHTS}",
        f"[shut {ROOM_LIGHTS} off|[turn|put] {ROOM_LIGHTS} out|make the {{room}} dark]",
    ],
    "thermostat": [
        f"[set|set|change|turn|put|adjust|bring|get|bump|crank|move|*] {HEATING} [|||up|down|back] to {DEGREES}",
        f"[raise|lower|drop|increase|reduce|turn up|turn down|heat|cool|warm] {HEATING} to {DEGREES}",
        f"[set|keep|put|hold] {HEATING} [at|at|on] {DEGREES}",
        f"[make it|make the house|make the temperature] {DEGREES} [|in here|inside]",
        f"[heat|cool|warm] [it|things|the place|the house] [up|down] to {DEGREES}",
    ],
    "weather": [
        "[tell me|check|get|get me|give me|look up|find out|show me|read me|pull up|*] [the|the|today's] "
        "[[weather|forecast|weather report|temperature|conditions] [in|for] {city}|{city} [weather|forecast]]",
        "[tell me|check|see|find out] [if it's [raining|sunny|*]|how [hot|cold] it is|what it's like] in {city}",
    ],
    "music": [f"[play|play|play|put on|put on|play me|start|start playing|throw on|queue up|give me|switch to] {GENRE}"]
    + [f"[put|get|throw] {GENRE} [on|on|going|playing]", "[play|put on] something [{genre}|from my {genre} playlist]"],
    "stop": [
        f"[stop|stop|stop|turn off|switch off|shut off|pause|kill|cut|end|stop playing|silence] {MUSIC}",
        f"[[turn|switch|shut] {MUSIC} off|stop playing|make {MUSIC} stop]",
    ],
}
WISHES = {
    "timer": [
        f"{WANT} a [{TIMER} for {{duration}}|{{durations}} {TIMER}]",
        f"[{TIMER} [for|] {{duration}}|{{durations}} {TIMER}|{{duration}} on the [{TIMER}|clock]]",
    ],
    "cancel": [
        f"[I|we] don't [need|want] [the|that] {TIMER} [|anymore|now]",
        f"[never mind the {TIMER}|{TIMER} off|no more {TIMER}|{WANT} the {TIMER} [cancelled|off]]",
        f"[I don't need the {TIMER}|forget the {TIMER}], [cancel it|stop it|turn it off]",
    ],
    "lights": [
        f"{WANT} {ROOM_LIGHTS} [||turned|switched] {{on}}",
        f"{WANT} the {LIGHTS} {{on}} in the {{room}}",
        f"[{{room}} {LIGHTS} {{on}}|{LIGHTS} {{on}} in the {{room}}|{{room}}, {LIGHTS} {{on}}]",
        f"{ROOM_LIGHTS} can [go|come] {{on}}",
        f"[it's [dark|too *] in the {{room}}|I'm [in|going to|leaving] the {{room}}], {TURN} the {LIGHTS} {{on}}",
    ],
    "lights on": [f"{WANT} [some|more|a bit of] light in the {{room}}"],
    "lights off": ["lights out in the {room}", f"[I|*] left {ROOM_LIGHTS} on, [|please] {TURN} [it|them] off"],
    "thermostat": [
        f"{WANT} {HEATING} [at|set to|to be|on|up to|down to] {DEGREES}",
        f"[thermostat|temperature|heat|heating] [to|at|up to|down to|] {DEGREES}",
        f"[{WANT}|let's do|let's go with|how about] {{degrees}} degrees [in here|inside|on the thermostat|]",
    ],
    "weather": [
        "[what's|what is|how's|how is] the [weather|weather|forecast|temperature] [||like|looking|doing] "
        "[in|in|for|over in] {city} [|||today|right now|at the moment]",
        "[is it|will it be|is it going to be] [raining|sunny|cold|warm|hot|snowing|nice|windy|*] in {city} [|today]",
        "[how [cold|warm|hot] is it|what's it like [outside|out|]|will it rain|is it going to rain|any rain] in {city}",
        "[do I need|will I need|should I [bring|take|pack|wear]] [an umbrella|a coat|a jacket|a *] [in|for] {city}",
        "[[weather|forecast] [in|for] {city}|{city} [weather|forecast]|what's the {city} [weather|forecast]]",
        f"[{WANT}|I want to know|I wonder about|I'd like to know] the [weather|forecast] [in|for] {{city}}",
        "[I'm [going|flying|*] to {city}, [what's|how's] the weather [|like] there|how's it [looking|*] in {city}]",
    ],
    "music": [
        f"[I want to|I'd like to|let's|can we|can I|I'd love to] [hear|listen to] {GENRE}",
        f"[{WANT}|I'm in the mood for|I feel like|how about|time for] [some {{genre}}|some {{genre}} music]",
        "[some {genre}|{genre} music|some {genre} would be [nice|great]]",
    ],
    "stop": [f"[music off|no more [music|{{genre}}]|[that's|] enough [music|{{genre}}|of {MUSIC}]|{WANT} {MUSIC} off]"],
}
INTENTS = {"timer": 22, "cancel": 6, "lights": 19, "lights on": 2, "lights off": 3}
INTENTS |= {"thermostat": 15, "weather": 15, "music": 12, "stop": 6}  # how often each is asked for
POLITE = (
    "[||||||||please|please|can you|could you|would you|will you|can you please|could you please|just|go ahead and|"
    "let's|I need you to|I want you to|I'd like you to|you can|can we|do me a favor and|would you mind]"
)
REASON = (
    "[I'm * [|the *|now]|it's [too|so|a bit|getting|really] [*|*|dark|cold|hot|late|bright|loud] [|in here]|"
    "I'm [going to|heading to|off to|leaving the|done with the] *|I [need to|can't|want to|have to] *|"
    "[the|my] * [is|are|just] * [|*]|[we're|I'm|*] * [|*|out|in]|I'm [freezing|cooking|leaving|done|home]]"
)
BEFORE = f"[{'|' * 22}hey,|okay,|hi,|um,|so,|alright,|actually,|*,|{REASON},|{REASON},|{REASON}, so]"
AFTER = f"[{'|' * 24}, please|, please|, thanks|for me|now|, will you|for [the|my] *|"
AFTER += f", {REASON}|, {REASON}|[so I can|while I] *]"

DONT = (
    "[don't|don't|don't|do not|please don't|please do not|never|no, don't|there's no need to|no need to|"
    "you don't [need|have] to|I don't want you to|I didn't [ask|tell] you to|let's not|you shouldn't|"
    "I'd rather you didn't]"
)
SOMEONE = "[I|I|I|we|he|she|they|you|someone|somebody|my *|my [mother|brother|wife|friend|dad]|the kids|the *|*|*]"
WHEN = "[||||yesterday|last night|this morning|earlier|again|all night|last week|every day|an hour ago|on *]"
DEVICE = f"[{ROOM_LIGHTS}|{ROOM_LIGHTS}|the {LIGHTS}|the {TIMER}|the thermostat|the heating|the music]"
DEED = (
    f"[{ROOM_LIGHTS} {{on}}|{{on}} {ROOM_LIGHTS}|a {TIMER} for {{duration}}|a {{durations}} {TIMER}|the {TIMER}|"
    f"{HEATING} [to|at] {DEGREES}|{GENRE}|{MUSIC} [|off]|the weather in {{city}}]"
)
DID = "[left|turned|turned|switched|set|set|had|kept|played|checked|stopped|cancelled|started|likes|keeps|plays|*]"
THING = f"[{DEVICE}|the {{room}}|{{city}}|{{genre}}|the [weather|forecast] [|in {{city}}]]"
MENTION = f"[|{everyday.OF}] [{THING}|{THING}|{{duration}}|{DEGREES}]"
GADGET = "[TV|fan|oven|tap|radio|camera|computer|shower|*|*|*]"
CANT, CANT_CHECK, NOTED = "Sorry, I can't do that.", "Sorry, I can't tell.", "Okay."
# How often each is drawn, its reply, and its grammar. {order} is any order, in full.
NEAR_MISSES = [
    # Negations
    (5, NOTED, f"{DONT} {{order}} [|||||||yet|now|again]"),
    (1, NOTED, f"[I|we] [don't|do not] [want|need] [{ROOM_LIGHTS} [turned|switched] {{on}}|[any|to hear] {{genre}}|"
               f"the [weather|forecast] [in|for] {{city}}|a {{durations}} {TIMER}]"),
    (1, NOTED, f"[leave|keep] {DEVICE} [alone|as it is|as they are|running|the way it is]"),
    # Mentions
    (3, NOTED, f"{SOMEONE} [||already|just|always|never|usually] {DID} {DEED} {WHEN}"),
    (2, NOTED, "[I'll|I'll|I will|I might|I'm going to|I forgot to|I used to|I was going to|I tried to|he will|"
               "she wants to|we usually|I always|the kids never|maybe later I'll|she told me to|they said they'd] "
               "{order} [|||later|myself|tomorrow|tonight]"),
    (1, NOTED, f"{DEVICE} [is|are|was|were|has been|seems|looks|keeps] "
               f"[{{on}}|still {{on}}|already {{on}}|broken|too *|so *|*|[at|set to] {DEGREES}] {WHEN}"),
    (1, NOTED, f"{SOMEONE} [love|loves|like|hate|hates|can't stand|grew up with|studied|saw|heard|bought|*] "
               f"[{THING}|{{genre}} music|a {{genre}} [band|concert|*]|a new [lamp|timer] for the {{room}}] {WHEN}"),
    (1, NOTED, f"[{THING} [is|was|has|needs] [my favorite|lovely|so *|too *|not for me|a *|*]|"
               "[the weather|it] [was|has been] [*|cold|raining|{degrees} degrees] in [{city}|the {room}]]"),
    (1, NOTED, f"[[it|that|the *] [took|takes|lasted|was|is]|{SOMEONE} [waited|slept|ran|* for|will be back in]] "
               f"[|about] {{duration}} [||ago|late|long|away] {WHEN}"),
    (1, NOTED, f"[{SOMEONE}|the * *|it|that] [*|* *|[is|was|are|has] *] {MENTION} [|*|{everyday.OF} the *|{WHEN}]"),
    (1, NOTED, f"{THING} [{everyday.OF} the *|] [*|is|was|keeps|said|has|stopped] * [|*|{WHEN}]"),
    # Questions
    (2, CANT_CHECK, f"[is|are|was|were|why is|why are] {DEVICE} [|still] "
                    f"[{{on}}|{{on}}|{{on}}|running|working|playing|broken|*|[at|set to] {DEGREES}]"),
    (1, CANT_CHECK, "[did [I|you|we|someone|anyone|he|she]|why did [you|he]|when did you|how do [I|you]|"
                    "why would you|do you ever|should I|what happens if I] {order}"),
    (1, CANT_CHECK, f"[who|have you|has anyone|do you know who] {DID} {DEED}"),
    (1, CANT_CHECK, f"[how [long|much time] is left on the {TIMER}|what's the thermostat [set to|at|on]|"
                    "what [song|music] is [this|playing]|is this {genre}|which lights are {on}|"
                    f"how does {DEVICE} work|[can you tell me|do you know|I wonder] if {DEVICE} [is|are] {{on}}]"),
    (2, CANT_CHECK, "[what [time|time|day] is it [|in {city}]|[how far is|where is|what's the * of] {city}|"
                    "[do you like|who invented] {genre}|is [{degrees} degrees|{duration}] [enough|too *]|"
                    f"[what|how many|which|why] * [is|are|do] {MENTION} [|{everyday.OF} *]]"),
    # Requests for what it cannot do
    (1, CANT, f"[[dim|fix|replace|clean|change the color of|order a bulb for] {ROOM_LIGHTS}|"
              f"[make|turn] {ROOM_LIGHTS} [blue|red|green|brighter]|[order|buy] [|me] a new [|*] [lamp|timer]]"),
    (2, CANT, f"[turn|switch] [{{on}} the [|{{room}}] {GADGET}|{{on}} the {GADGET} in the {{room}}|"
              f"the {{room}} {GADGET} {{on}}]"),
    (2, CANT, "[clean|lock|open|close|paint|change|*] [the {room} [|door|window|*]|the [door|*|*] in the {room}]"),
    (2, CANT, f"[[turn [up|down]|skip|repeat|download|buy|rewind] {MUSIC}|turn [{MUSIC}|the volume] [up|down]|"
              f"[set|turn|preheat] the [volume|oven|fridge|*] to {DEGREES}|add {{duration}} to the {TIMER}]"),
    (2, CANT, "[[book|find|get|*] [me|] a [flight|train|hotel|ticket|*] [to|in] {city}|"
              "[find|book|buy] [a|some|{count}] [{genre} [tickets|lessons|*]|tickets for the {genre} *]|"
              "[cancel|stop] [my|the] [order|meeting|flight|car|*]]"),
]  # fmt: skip
MISS_BEFORE = f"[{'|' * 20}hey,|okay,|actually,|oh,|I think|{REASON},]"
MISS_AFTER = f"[{'|' * 12}, please|, thanks|, {REASON}]"
UNSAID = {
    "room": f"{TURN} [{{on}} the {LIGHTS}|the {LIGHTS} {{on}}]",
    "city": "[what's the weather [|like] [|today|outside]|is it raining|will it rain today]",
    "genre": "[play|put on] [some music|a song|something|music]",
    "time": f"[set|start] a {TIMER}",
    "temperature": "[[turn|put] the [heating|heat|thermostat] [up|down]|make it [warmer|cooler]]",
}
OTHER_REQUESTS = [
    f"[{WANT}|give me|get me|make me|bring me|I'll have|may I have|order|buy|find|send|call|*] "
    "[a|a|some|the|{degrees}|a {count}] * [|*|* *] [||with *|with some * and *|for *|to the *]",
    "[*|* *|the *|*, *, *|* {degrees}|* {count} {count} {count}|{count} * {degrees}|yes|no]",
]


def fill(grammar: str, slots: dict, words: list[str], rng: random.Random) -> str:
    text = expand(grammar, rng).format(**slots).replace(" ,", ",")
    return re.sub(r"\*", lambda _: rng.choice(words), text)


def draw_slots(rng: random.Random) -> dict:
    """Values for a grammar's slots. `time` is the duration as the timer takes it."""
    slots: dict = home.draw_slots(rng) | {
        "room": rng.choice(ROOMS),
        "city": rng.choice(CITIES),
        "genre": rng.choice(GENRES),
    }
    hours, seconds = rng.choice([1, 2, 2, 3, rng.randint(1, 12)]), rng.choice([rng.randint(5, 59), 30, 45, 90, 20, 10])
    quarter = rng.choice([10, 15, 20, 30, 45])
    times: list[dict] = [{"minutes": slots["minutes"]}, {"hours": hours}, {"seconds": seconds}]
    times += [{"hours": hours, "minutes": quarter}, {"minutes": rng.randint(1, 9), "seconds": quarter}]
    [time] = rng.choices(times, [10, 4, 4, 1, 1])
    said = home.spell_time(time).replace(" and ", rng.choice([" and ", " and ", " "]))
    if rng.random() < 0.12:
        said, time = rng.choice([("half an hour", {"minutes": 30}), ("an hour", {"hours": 1})])
    adjective = {"an hour": "1 hour", "half an hour": "half hour"}.get(
        said, re.sub(r"s\b", "", said)
    )  # a 5 minute timer
    return slots | {"time": time, "duration": said, "durations": adjective, "count": rng.randint(0, 20)}


def intent(rng: random.Random) -> str:
    return rng.choices([*INTENTS], [*INTENTS.values()])[0]


def wording(name: str, slots: dict, words: list[str], rng: random.Random) -> str:
    is_order = rng.random() < (0.3 if name == "weather" else 0.72)
    core = f"{POLITE} {rng.choice(ORDERS[name])}" if is_order else rng.choice(WISHES[name])
    text = sentence(fill(f"{BEFORE} {core} {AFTER}", slots, words, rng))
    return text[:-1] + "?" if is_question(text.rpartition(", ")[2]) else text


def request(words: list[str], rng: random.Random, rare: dict | None = None, name: str = "") -> list[dict]:
    """A command in any wording, its call, the result and the reply. One call in eight fails."""
    name, slots = name or intent(rng), draw_slots(rng) | (rare or {})
    text = wording(name, slots, words, rng)
    if name.startswith("lights "):
        name, slots["on"] = name.split()
    return home.carry_out(text, name, slots, rng, fails=rng.random() < 1 / 8)


def switch(words: list[str], rng: random.Random) -> list[dict]:
    """The plainest way to ask for the lights. Only its last word tells it from "turn on the kitchen tap"."""
    slots = draw_slots(rng)
    text = fill(f"[turn|turn|switch] {{on}} the {{room}} {LIGHTS}", slots, words, rng)
    return home.carry_out(sentence(text), "lights", slots, rng)


def value(words: list[str], rng: random.Random) -> list[dict]:
    """A short clip of what must be heard exactly. A second of these teaches more than a second of sentences."""
    grammar = (
        "[[in|for] {city}|[in|for] {city}|[some|play] {genre}|{room} lights {on}|[don't|do not|never] [turn|play|set]]"
    )
    return [say("user", fill(grammar, draw_slots(rng), words, rng))]


def typed_request(words: list[str], rng: random.Random) -> list[dict]:
    """With any value, and more often to cancel or stop: those are the most like a negation."""
    rare = {slot: rng.choice(values) for slot, values in RARE.items() if rng.random() < 0.5}
    return request(words, rng, rare, rng.choice([*8 * [""], "cancel", "stop"]))


def unclear(words: list[str], rng: random.Random, spoken: bool = True) -> list[dict]:
    """A request that leaves a value out, or says one that the model cannot be sure to have heard."""
    slots = draw_slots(rng)
    if spoken and rng.random() < 0.75:
        slot, name = rng.choice([("room", "lights"), ("city", "weather"), ("city", "weather"), ("genre", "music")])
        slots[slot] = rng.choice(rng.choice([RARE[slot], RARE[slot], words[-500:]]))
        text = wording(name, slots, words, rng)[:-1]
    else:
        slot, grammar = rng.choice([*UNSAID.items()])
        text = fill(grammar, slots, words, rng)
    return exchange(text, f"Sorry, I missed the {slot}.")


def near_miss(words: list[str], rng: random.Random) -> list[dict]:
    [(_, reply, grammar)] = rng.choices(NEAR_MISSES, [weight for weight, _, _ in NEAR_MISSES])
    slots = draw_slots(rng)
    slots["order"] = fill(rng.choice(ORDERS[intent(rng)]), slots, words, rng)
    after = MISS_AFTER if reply != CANT_CHECK else ""
    return exchange(
        fill(f"{MISS_BEFORE} {POLITE if reply == CANT else ''} {grammar} {after}", slots, words, rng), reply
    )


def outside(words: list[str], rng: random.Random) -> list[dict]:
    """Speech about anything else. This model knows too few words by ear to answer it."""
    grammars = rng.choice([everyday.STATEMENTS, everyday.QUESTIONS, OTHER_REQUESTS, OTHER_REQUESTS])
    grammar = ", and ".join(rng.choices(grammars, k=3 if grammars is everyday.STATEMENTS and rng.random() < 0.1 else 1))
    return exchange(fill(grammar, draw_slots(rng), words, rng), CANT)


def kinds(words: list[str]) -> dict[str, home.Kind]:
    """By name, the functions that draw a chat."""
    drawers = request, switch, value, typed_request, unclear, near_miss, outside
    found: dict = {kind.__name__: partial(kind, words) for kind in drawers}
    return found | {"typed_unclear": partial(unclear, words, spoken=False)}
