"""The sockets and the page: `python serve.py MODEL`, then open the address that it prints, and talk.

It speaks OpenAI's protocols, as the paper's server does, so existing voice clients work unchanged. Any web page
that you visit can make your browser call a server on your own machine, so every request passes `Gate` first.
"""

import asyncio
import ipaddress
import os
import re
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from aiohttp import WSMsgType, web
from aiohttp.typedefs import Handler

from examples import home
from generate import fuse
from model import load
from session import Session
from support.formats.config import ROOT, InputError, cli, located
from support.formats.released import model_type
from support.server import completions
from support.server.engine import Engine, Job
from support.server.listener import load_silero
from support.server.protocol import PCM, Refusal, describe_error
from support.server.response import Assistant, launch
from voice import Voice
from voila.serve import DuplexSession, Host
from voila.speak import VoilaPipeline

QUICKSTART = "runs/quickstart/model"
VOICE = "piper:en_US-ljspeech-medium"
CONTEXT_TOKENS = 32_768
MAX_MESSAGE_BYTES, MAX_QUEUED_BYTES = 16 * 2**20, 4 * 2**20
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot put a header on a WebSocket, so its key comes as this
PAGE_POLICY = "default-src 'self' 'unsafe-inline' blob: data:; frame-ancestors 'none'"


def failure(status: int, error: Exception) -> web.Response:
    return web.json_response({"error": describe_error(error)}, status=status)


@dataclass
class Gate:
    key: str | None = None
    names: list[str] = field(
        default_factory=list
    )  # what this server is called, besides localhost and its address
    capacity: int = 64
    inside: int = 0

    def refusal(self, request: web.Request) -> web.Response | None:
        host = request.headers.get("Host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if name not in (
            "localhost",
            "127.0.0.1",
            "::1",
            request.get_extra_info("sockname", [None])[0],
            *self.names,
        ):
            return failure(
                403,
                Refusal(
                    "foreign_host", "unknown Host; start the server with --names and this name"
                ),
            )
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            return failure(
                403, Refusal("foreign_origin", "pages from other sites may not use this server")
            )
        protocols = [
            p.strip() for p in request.headers.get("Sec-WebSocket-Protocol", "").split(",")
        ]
        keys = [p.removeprefix(KEY_PROTOCOL) for p in protocols if p.startswith(KEY_PROTOCOL)]
        key = keys[0] if keys else request.headers.get("Authorization", "").removeprefix("Bearer ")
        if (
            self.key
            and request.path != "/"
            and not (key.isascii() and secrets.compare_digest(key, self.key))
        ):
            return failure(401, Refusal("invalid_api_key", "the API key is missing or wrong"))
        if (request.content_length or 0) > MAX_MESSAGE_BYTES:
            return failure(
                413, Refusal("too_large", f"a request may have {MAX_MESSAGE_BYTES >> 20} MiB")
            )
        if self.inside >= self.capacity:
            return failure(
                429, Refusal("too_many_connections", f"the server takes {self.capacity} at once")
            )
        return None

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refusal := self.refusal(request)) is not None:
            return refusal
        self.inside += 1
        try:
            return await handler(request)
        except web.HTTPError as error:
            return failure(error.status, InputError(error.text))
        except web.RequestPayloadError:
            return failure(400, InputError("the body could not be decoded"))
        except TimeoutError:
            return failure(
                408, InputError(f"the request did not arrive within {completions.UPLOAD_S} s")
            )
        except Exception as error:
            return failure(400 if isinstance(error, InputError) else 500, error)
        finally:
            self.inside -= 1


class Outbox:
    """A session never waits for its client. One that has stopped reading is cut off instead."""

    def __init__(self, request: web.Request, socket: web.WebSocketResponse) -> None:
        self.request, self.queued_bytes = request, 0
        self.queue: asyncio.Queue[str] = asyncio.Queue()
        self.sender = launch(self.drain(socket))

    def put(self, event: str) -> None:
        if self.queued_bytes <= MAX_QUEUED_BYTES:
            self.queued_bytes += len(event)
            self.queue.put_nowait(event)
        elif self.request.transport:
            self.request.transport.abort()

    async def drain(self, socket: web.WebSocketResponse) -> None:
        with suppress(ConnectionError):
            while event := await self.queue.get():
                self.queued_bytes -= len(event)
                await socket.send_str(event)

    def close(self) -> None:
        """Stop sending, and let go of what was never read."""
        self.sender.cancel()
        self.queue = asyncio.Queue()


async def realtime(assistant: Assistant | Host, request: web.Request) -> web.StreamResponse:
    socket = web.WebSocketResponse(
        protocols=["realtime"], max_msg_size=MAX_MESSAGE_BYTES, heartbeat=60, compress=False
    )
    await socket.prepare(request)
    outbox = Outbox(request, socket)
    session = (
        DuplexSession(assistant, outbox.put)
        if isinstance(assistant, Host)
        else Session(assistant, outbox.put)
    )
    try:
        async for message in socket:
            if message.type != WSMsgType.ERROR:
                await session.receive(
                    message.data.encode() if message.type == WSMsgType.TEXT else message.data
                )
                await asyncio.sleep(0)  # a client that floods us gets its turn like any other
    finally:
        session.close()
        outbox.close()
        await socket.close()  # or its heartbeat's timer holds the buffers of a client that vanished
    return socket


async def models(assistant: Assistant | Host, request: web.Request) -> web.StreamResponse:
    """Besides OpenAI's fields: the tools that the model was trained with and things to say to it, or Voila's voices."""
    model = {
        "id": assistant.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "nanovoice",
    }
    if isinstance(assistant, Host):
        voices = dict.fromkeys([assistant.voice, *assistant.pipeline.model.library.names()[:1000]])
        model |= {"tools": [], "examples": [], "voices": list(voices)}
    else:
        tools = assistant.engine.model.config.get("tools", [])
        model |= {"tools": tools, "examples": home.EXAMPLES if tools == home.TOOLS else []}
    return web.json_response({"object": "list", "data": [model]})


async def page(request: web.Request) -> web.StreamResponse:
    return web.FileResponse(
        ROOT / "support/server/index.html", headers={"Content-Security-Policy": PAGE_POLICY}
    )


@asynccontextmanager
async def serving(
    assistant: Assistant | Host, gate: Gate, host: str = "127.0.0.1", port: int = 0
) -> AsyncIterator[str]:
    """Serve while the block lasts, at the address that it is given."""
    app = web.Application(middlewares=[gate.admit], client_max_size=MAX_MESSAGE_BYTES)
    app.router.add_get("/", page)
    app.router.add_get("/v1/realtime", partial(realtime, assistant))
    app.router.add_get("/v1/models", partial(models, assistant))
    if isinstance(assistant, Assistant):
        app.router.add_post("/v1/chat/completions", partial(completions.chat, assistant))
        app.router.add_post(
            "/v1/audio/transcriptions", partial(completions.transcriptions, assistant)
        )
    runner = web.AppRunner(
        app, handler_cancellation=True, shutdown_timeout=0.1
    )  # a client that leaves stops its job
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        host, port = runner.addresses[0][:2]
        host = (
            "localhost"
            if ipaddress.ip_address(host).is_unspecified
            else f"[{host}]"
            if ":" in host
            else host
        )
        yield f"http://{host}:{port}"
    finally:
        await runner.cleanup()


async def warm_up(assistant: Assistant | Host) -> None:
    """Load the voice and the detector and run the model once, so that the first caller waits for none of them."""
    if isinstance(assistant, Host):
        return await asyncio.get_running_loop().run_in_executor(assistant.thread, assistant.warm_up)
    load_silero()
    with located("--voice (espeak:en-us needs no download)"):
        await assistant.voice.say("Hello.", 1.0, PCM)
    with assistant.engine.running(Job([0, 0], max_tokens=2), has_tools=False) as replies:
        async for _ in replies:
            pass


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def main(
    model: str = QUICKSTART,
    /,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    names: tuple[str, ...] = (),
    voice: str | None = None,
    thinking: bool = False,
    temperature: float | None = None,
    context: int = CONTEXT_TOKENS,
    connections: int = 64,
    int8: bool = False,
) -> None:
    """Serve a model: a page to talk to, and OpenAI's Realtime, chat and transcription endpoints.

    Args:
        model: A saved model's folder, or a Hugging Face name.
        host: The address to listen on. Any but a loopback one needs an API key.
        port: 0 takes any free one.
        api_key: What clients must send. NANOVOICE_API_KEY sets it too, and keeps it out of the process list.
        names: The host names by which clients reach this server, other than localhost.
        voice: piper:NAME, espeak:ACCENT+VARIANT or openai:MODEL/VOICE@URL; by default piper:en_US-ljspeech-medium.
            For a Voila model, a name in MODEL/voices.
        thinking: Let a model that can think do so first, unless a client says otherwise.
        temperature: 0, the default, always takes the likeliest token. For a Voila model it is that of the codes.
        context: The most tokens that a conversation keeps, if the model takes as many.
        connections: The most sockets and requests at once.
        int8: Round the decoder's weights to 8 bits, which a CPU decodes faster for a few callers.
    """
    key = api_key or os.environ.get("NANOVOICE_API_KEY")
    if not (key or is_loopback(host)):
        raise InputError(
            f"other machines can reach {host!r}, so set NANOVOICE_API_KEY or give an --api-key"
        )
    if key and not re.fullmatch(r"[\w.~+-]+", key, re.ASCII):
        raise InputError(
            "an API key may hold letters, digits and ._~+- only, so that a browser can send it"
        )
    if not (
        0 <= port < 2**16 and 0 <= (temperature or 0) <= 2 and context >= 64 and connections >= 1
    ):
        raise InputError(
            "--port is 0 to 65535, --temperature 0 to 2, --context 64 or more, --connections 1 or more"
        )
    if model == QUICKSTART and not Path(model).is_dir():
        raise InputError(
            f"there is no {QUICKSTART} yet: run `make quickstart`, or name another model"
        )
    assistant: Assistant | Host
    if model_type(model) == "voila":
        if int8 or thinking or context != CONTEXT_TOKENS:
            raise InputError("a Voila model takes no --int8, --thinking or --context")
        assistant = Host(Path(model).name, VoilaPipeline(model), voice or "", temperature)
    else:
        engine = Engine(fuse(load(model), int8), context)
        assistant = Assistant(
            Path(model).name, engine, Voice(voice or VOICE), temperature or 0.0, thinking
        )
    gate = Gate(key, [name.lower() for name in (host, *names) if name], connections)

    async def run() -> None:
        await warm_up(assistant)
        async with serving(assistant, gate, host, port) as address:
            print(
                f"Open {address}{'/#key=YOUR_KEY' if key else ''} and talk. Ctrl-C stops the server.",
                flush=True,
            )
            await asyncio.Event().wait()

    asyncio.run(run())


if __name__ == "__main__":
    cli(main)
