"""A reply that is still being written -> speech, a clause at a time (Apriel Voice, 3.1).

The wait that a caller feels ends with the first sound. So the first piece may stop at a comma, and later ones,
which are made while it plays, are whole sentences, which sound better.
"""

import asyncio
import os
import re
from concurrent.futures import ThreadPoolExecutor

from support.server.protocol import Format
from support.synthesis import spoken, tts

LONGEST_CLAUSE = 200  # characters
# A full stop counts only once a space has followed it: "98." may yet become "98.6".
BREAKS = re.compile(
    r"""[.!?…]["'”’)*]*(?=\s)|(?P<comma>(?<!\d)[,;:])(?=\s)|[。！？]|(?<=\S)(?=[ \t]*\n)"""
)
NOT_AN_END = re.compile(
    rf"(?:\b{spoken.one_of(spoken.ABBREVIATIONS)}|\b[A-Z]\.|(?:^|\n)\s*\d+\.)\Z"
)


def clause_end(text: str, start: int, finished: bool) -> int:
    """Where the piece of `text` from `start` on ends; `start` itself while it is too soon to tell."""
    limit = start + LONGEST_CLAUSE
    for match in BREAKS.finditer(text, start, limit):
        if (
            match.end() > start
            and not (match["comma"] and start)
            and not NOT_AN_END.search(text[: match.end()])
        ):
            return match.end()
    if len(text) > limit:
        space = text.rfind(" ", start + 1, limit)
        return space if space > 0 else limit
    return len(text) if finished else start


class Voice:
    def __init__(self, name: str) -> None:
        """`name` is any voice that tts.py knows."""
        self.name, self.threads = name, ThreadPoolExecutor(os.cpu_count(), "voice")

    async def say(self, text: str, speed: float, format: Format) -> bytes:
        return await asyncio.get_running_loop().run_in_executor(
            self.threads, self.synthesise, text, speed, format
        )

    def synthesise(self, text: str, speed: float, format: Format) -> bytes:
        words = re.sub(r"[*_`#]", " ", spoken.spell(text.strip()))  # Markdown is for the eye
        return format.encode(tts.speak(words, self.name, speed, rate=format.rate))
