"""The sockets, and the checks on them.

Any web page that you visit can make your browser call a server on your own machine, so every request passes `Gate`.
"""

import asyncio
import ipaddress
import re
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

from aiohttp import WSMsgType, web
from aiohttp.typedefs import Handler

from support.formats.config import InputError
from support.server.completions import UPLOAD_S
from support.server.engine import launch
from support.server.protocol import Refusal, SessionFactory, describe_error

MAX_MESSAGE_BYTES, MAX_QUEUED_BYTES = 16 * 2**20, 4 * 2**20
KEY_PROTOCOL = "openai-insecure-api-key."  # a browser cannot put a header on a WebSocket, so its key comes as this


def check_key(key: str | None, host: str) -> None:
    loopback = host == "localhost"
    with suppress(ValueError):
        loopback = ipaddress.ip_address(host).is_loopback
    if not (key or loopback):
        message = f"other machines can reach {host!r}, so set NANOVOICE_API_KEY or give an --api-key"
        raise InputError(message)
    if key and not re.fullmatch(r"[\w.~+-]+", key, re.ASCII):
        message = "an API key may hold letters, digits and ._~+- only, so that a browser can send it"
        raise InputError(message)


def failure(status: int, message: str, code: str = "invalid_value") -> web.Response:
    return web.json_response({"error": describe_error(Refusal(code, message))}, status=status)


@dataclass
class Gate:
    key: str | None = None
    names: Sequence[str] = ()  # the server's host names, besides localhost and its address
    capacity: int = 64
    inside: int = 0

    def refusal(self, request: web.Request) -> web.Response | None:
        host = request.headers.get("Host", "").lower()
        name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        address = request.get_extra_info("sockname", [None])[0]
        if name not in ("localhost", "127.0.0.1", "::1", address, *self.names):
            message = "unknown Host; start the server with --names and this name"
            return failure(403, message, "foreign_host")
        if request.headers.get("Origin") not in (None, f"http://{host}", f"https://{host}"):
            return failure(403, "pages from other sites may not use this server", "foreign_origin")
        protocols = map(str.strip, request.headers.get("Sec-WebSocket-Protocol", "").split(","))
        keys = [p.removeprefix(KEY_PROTOCOL) for p in protocols if p.startswith(KEY_PROTOCOL)]
        key = keys[0] if keys else request.headers.get("Authorization", "").removeprefix("Bearer ")
        authorised = not self.key or (key.isascii() and secrets.compare_digest(key, self.key))
        if not authorised and request.path != "/":
            return failure(401, "the API key is missing or wrong", "invalid_api_key")
        if (request.content_length or 0) > MAX_MESSAGE_BYTES:
            return failure(413, f"a request may have {MAX_MESSAGE_BYTES >> 20} MiB", "too_large")
        if self.inside >= self.capacity:
            return failure(429, f"the server takes {self.capacity} at once", "too_many_connections")
        return None

    @web.middleware
    async def admit(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if (refusal := self.refusal(request)) is not None:
            return refusal
        self.inside += 1
        try:
            return await handler(request)
        except web.HTTPError as error:
            return failure(error.status, str(error.text))
        except web.RequestPayloadError:
            return failure(400, "the body could not be decoded")
        except TimeoutError:
            return failure(408, f"the request did not arrive within {UPLOAD_S} s")
        except Exception as error:
            status = getattr(error, "status", 400) if isinstance(error, InputError) else 500
            return web.json_response({"error": describe_error(error)}, status=status)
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
        """Stop sending, and free what was never read."""
        self.sender.cancel()
        self.queue = asyncio.Queue()


async def connect(factory: SessionFactory, request: web.Request) -> web.StreamResponse:
    """Give a WebSocket its own session, and pass it each message."""
    socket = web.WebSocketResponse(protocols=["realtime"], max_msg_size=MAX_MESSAGE_BYTES, heartbeat=60, compress=False)
    await socket.prepare(request)
    outbox = Outbox(request, socket)
    session = factory.new_session(outbox.put)
    try:
        async for message in socket:
            if message.type != WSMsgType.ERROR:
                data = message.data.encode() if message.type == WSMsgType.TEXT else message.data
                await session.receive(data)
                await asyncio.sleep(0)  # so that a flood of messages does not starve other clients
    finally:
        session.close()
        outbox.close()
        await socket.close()  # or its heartbeat's timer holds the buffers of a client that vanished
    return socket


@asynccontextmanager
async def listen(routes: list, gate: Gate, host: str, port: int) -> AsyncIterator[str]:
    """Serve the routes while the block lasts, and yield their address."""
    app = web.Application(middlewares=[gate.admit], client_max_size=MAX_MESSAGE_BYTES)
    app.add_routes(routes)
    # Cancelling the handler of a client that leaves stops its job.
    runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        host, port = runner.addresses[0][:2]
        if ipaddress.ip_address(host).is_unspecified:
            host = "localhost"
        yield f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    finally:
        await runner.cleanup()
