"""One request to an OpenAI-compatible server, tried again while the trouble may pass."""

import http.client
import json
import os
import time
import urllib.error
import urllib.request

from support.formats.config import InputError

PAUSES_S = (0, 1, 4)
TIMEOUT_S = 120


def post(base_url: str, route: str, payload: dict) -> bytes:
    """Raise InputError if the server refuses this one request, and ConnectionError if it serves none."""
    if not base_url.startswith(("http://", "https://")):
        raise ConnectionError(f"{base_url!r} is not an address like http://localhost:8000/v1")
    url = f"{base_url.rstrip('/')}/{route}"
    request = urllib.request.Request(url, json.dumps(payload).encode(), {"Content-Type": "application/json"})
    if key := os.environ.get("OPENAI_API_KEY"):
        request.add_unredirected_header("Authorization", f"Bearer {key}")
    for pause in PAUSES_S:
        time.sleep(pause)
        try:
            with urllib.request.urlopen(request, timeout=TIMEOUT_S) as response:
                return response.read()
        except urllib.error.HTTPError as error:
            with error:
                problem = f"{url} answered {error.code}: {error.read(300).decode(errors='replace')!r}"
            if error.code in (400, 413, 422):
                raise InputError(problem) from None
            if error.code < 500 and error.code not in (408, 429):
                break
        except (OSError, http.client.HTTPException) as error:
            problem = f"{url} did not answer ({getattr(error, 'reason', error)})"
    raise ConnectionError(problem)


def ask(llm: str, messages: list[dict]) -> str:
    """The reply of the chat model that `llm` names as MODEL@URL."""
    model, _, url = llm.rpartition("@")
    body = post(url, "chat/completions", {"model": model, "messages": messages, "temperature": 0})
    try:
        return json.loads(body)["choices"][0]["message"]["content"].rpartition("</think>")[2].strip()
    except AttributeError:  # a refusal has no content
        return ""
    except (ValueError, LookupError, TypeError):
        raise ConnectionError(f"{url} did not answer with a chat completion: {body[:200]!r}") from None
