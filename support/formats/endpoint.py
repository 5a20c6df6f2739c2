"""Requests to an OpenAI-compatible server. The `openai` SDK has the retries and the headers."""

import functools
import json
import os
import re
from typing import Any

from support.formats.config import InputError
from support.formats.conversation import parse_call
from support.formats.tool_calls import Reply

OPENAI_URL = "https://api.openai.com/v1"
RETRIES, TIMEOUT_S = 2, 120


def key_variable(url: str) -> str:
    """Whoever receives OpenAI's key can spend it, so other servers have a variable of their own."""
    trusted = [OPENAI_URL, os.environ.get("OPENAI_BASE_URL", "").rstrip("/")]
    return "OPENAI_API_KEY" if url.rstrip("/") in trusted else "NANOVOICE_ENDPOINT_KEY"


def authorization(url: str) -> dict[str, str]:
    key = os.environ.get(key_variable(url))
    return {"Authorization": f"Bearer {key}"} if key else {}


@functools.cache
def client(url: str, pid: int) -> Any:
    """One for each process, since a forked worker must not use its parent's connections."""
    import openai  # it is slow to import, and most runs call no server

    return openai.OpenAI(base_url=url, api_key="unused", timeout=TIMEOUT_S)


def post(url: str, route: str, payload: dict) -> bytes:
    """Raise InputError if the server refuses this request, and ConnectionError if it serves none."""
    import openai

    if not re.fullmatch(r"https?://([\w.-]+|\[[\w:]+\])(:\d+)?(/\S*)?", url):
        raise ConnectionError(f"{url!r} is not an address like http://localhost:8000/v1")
    withheld = ["Authorization"]
    if key_variable(url) != "OPENAI_API_KEY":  # the SDK would add these from the environment
        custom = re.findall(r"(?m)^\s*(.+?)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
        withheld += ["OpenAI-Organization", "OpenAI-Project", *map(str.title, custom)]  # as we spell ours
    headers = dict.fromkeys(withheld, openai.omit) | authorization(url)
    options = {"headers": headers, "max_retries": RETRIES}
    try:
        return client(url, os.getpid()).post(route, cast_to=bytes, body=payload, options=options)
    except openai.APIStatusError as error:
        problem = f"{url}/{route} answered {error.status_code}: {error.response.text[:300]!r}"
        if error.status_code in (400, 413, 422):
            raise InputError(problem) from None
        if error.status_code in (401, 403):
            problem += f"; its key goes in {key_variable(url)}"
    except openai.APIConnectionError as error:
        problem = f"{url} did not answer ({error.__cause__})"
    raise ConnectionError(problem)


def chat(llm: str, request: dict) -> Reply:
    """The greedy reply of the chat model that `llm` names as MODEL@URL."""
    model, _, url = llm.rpartition("@")
    try:
        body = post(url, "chat/completions", request | {"model": model, "temperature": 0})
    except InputError as error:
        if "temperature" not in str(error):  # OpenAI's reasoning models refuse to be given one
            raise
        body = post(url, "chat/completions", request | {"model": model})
    try:
        choice = json.loads(body)["choices"][0]
        content = (choice["message"].get("content") or "").rpartition("</think>")[2].strip()
    except (ValueError, LookupError, TypeError, AttributeError):
        raise ConnectionError(f"{url} sent no chat completion: {body[:200]!r}") from None
    calls = [parse_call(c, "call")["function"] for c in choice["message"].get("tool_calls") or []]
    return Reply(content, calls, cut=choice.get("finish_reason") in ("length", "content_filter"))


def ask(llm: str, messages: list[dict]) -> str:
    """A whole reply's text. Half of a verdict may say the opposite of all of it."""
    reply = chat(llm, {"messages": messages})
    if reply.cut:
        raise InputError(f"the reply of {llm} was cut off: {reply.content[-100:]!r}")
    return reply.content
