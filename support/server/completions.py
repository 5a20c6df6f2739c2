"""The two OpenAI endpoints that evaluation harnesses use: chat completions and transcriptions.

A request is one more job in the engine's batch, beside the live conversations.
"""

import asyncio
import json
import time
from collections.abc import AsyncIterator

from aiohttp import web

from support.formats.audio import RATE, Clip
from support.formats.config import InputError
from support.formats.conversation import expect, parse
from support.server.engine import MAX_REPLY_TOKENS, Engine, Job
from support.server.protocol import (
    BOOLEAN,
    EFFORTS,
    MAX_AUDIO_SECONDS,
    describe_error,
    new_id,
    offered,
    pick,
    read_json,
)

MAX_PICTURES, MAX_STOPS = 8, 16
UPLOAD_S = 60


def prepare(engine: Engine, body: dict) -> tuple[Job, bool]:
    """The job for a chat request, and whether it may call tools."""
    supported = {"n": 1, "modalities": ["text"], "response_format.type": "text", "logprobs": False}
    for path, only in supported.items():
        pick(body, path, only, [only])
    conversation, seconds = parse(body, None, "the request", MAX_AUDIO_SECONDS), 0.0
    for part in conversation.parts("audio"):
        if (seconds := seconds + len(part["clip"].waveform) / RATE) > MAX_AUDIO_SECONDS:
            raise InputError(f"the request has more than {MAX_AUDIO_SECONDS} s of audio")
    if len(conversation.parts("image")) > MAX_PICTURES:
        raise InputError(f"the request has more than {MAX_PICTURES} images")
    conversation.tools, must_call = offered(conversation.tools, body.get("tool_choice"))
    effort = pick(body, "reasoning_effort", engine.effort, EFFORTS)
    thinking = pick(body, "chat_template_kwargs.enable_thinking", effort in EFFORTS[2:], BOOLEAN)
    max_tokens = pick(body, "max_tokens", MAX_REPLY_TOKENS, (1, 2**31))
    max_tokens = pick(body, "max_completion_tokens", max_tokens, (1, 2**31))
    temperature = pick(body, "temperature", engine.temperature, (0.0, 2.0))
    job = Job(engine.prompt(conversation, thinking), max_tokens=max_tokens, tools=conversation.tools)
    job.temperature = round(temperature, 4)  # dividing by 1e-40 would overflow
    job.tokens = engine.chat.call_prefix(job.prompt, conversation.tools) if must_call else []
    return job, bool(conversation.tools)


async def deltas(job: Job, replies: AsyncIterator, stops: list[str]) -> AsyncIterator[dict]:
    """What each step adds to the message. Text that may turn out to begin a stop string is held back."""
    sent = {"reasoning_content": 0, "content": 0}
    async for reply, finished in replies:
        cuts = [reply.content.index(stop) for stop in stops if stop in reply.content]
        held = 0 if finished else max(map(len, stops), default=0)
        content = reply.content[: min(cuts, default=max(0, len(reply.content) - held))]
        thinking = reply.thinking if finished or reply.content else ""  # it may grow until text follows
        for key, text in (("reasoning_content", thinking), ("content", content)):
            if len(text) > sent[key]:
                yield {key: text[sent[key] :]}
                sent[key] = len(text)
        if cuts:
            job.finish = "stop"
            return
    if reply.calls:
        job.finish = "tool_calls"
        functions = [call | {"arguments": json.dumps(call["arguments"])} for call in reply.calls]
        calls = [{"index": i, "id": new_id("call"), "type": "function", "function": f} for i, f in enumerate(functions)]
        yield {"tool_calls": calls}


def usage(job: Job) -> dict:
    read, written = len(job.prompt), len(job.tokens)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


async def chat(engine: Engine, request: web.Request) -> web.StreamResponse:
    body = read_json(await asyncio.wait_for(request.read(), UPLOAD_S))
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else pick(body, "stop", [], list)
    if len(stops := [stop for stop in stops if expect(stop, str, "stop")]) > MAX_STOPS:
        raise InputError(f"stop has more than {MAX_STOPS} strings")
    streams = pick(body, "stream", False, BOOLEAN)
    with_usage = pick(body, "stream_options.include_usage", False, BOOLEAN)
    job, has_tools = await asyncio.to_thread(prepare, engine, body)
    head = {"id": new_id("chatcmpl"), "created": int(time.time()), "model": engine.name}
    with engine.running(job, has_tools) as replies:
        if streams:
            return await stream(request, head, job, deltas(job, replies, stops), with_usage)
        message: dict = {"role": "assistant"}
        async for delta in deltas(job, replies, stops):
            message |= {key: message[key] + new if key in message else new for key, new in delta.items()}
    message.setdefault("content", None if "tool_calls" in message else "")
    choice = {"index": 0, "message": message, "finish_reason": job.finish}
    return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": usage(job)})


async def stream(
    request: web.Request, head: dict, job: Job, changes: AsyncIterator[dict], with_usage: bool
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)

    async def send(**fields: object) -> None:
        chunk = head | {"object": "chat.completion.chunk"} | fields
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())

    async def send_delta(delta: dict, finish: str | None = None) -> None:
        await send(choices=[{"index": 0, "delta": delta, "finish_reason": finish}])

    await send_delta({"role": "assistant", "content": ""})
    try:
        async for delta in changes:
            await send_delta(delta)
    except ConnectionError:  # the client has gone
        return response
    except Exception as error:  # too late for a status code
        await send(error=describe_error(error))
        return response
    await send_delta({}, job.finish)
    if with_usage:
        await send(choices=[], usage=usage(job))
    await response.write(b"data: [DONE]\n\n")
    return response


async def transcriptions(engine: Engine, request: web.Request) -> web.StreamResponse:
    try:
        form = dict(await asyncio.wait_for(request.post(), UPLOAD_S))
    except (ValueError, LookupError) as error:
        raise InputError(f"the form is malformed ({error})") from None
    if not isinstance(upload := form.get("file"), web.FileField):
        raise InputError("send the audio as the file field of a multipart form")
    pick(form, "stream", None, ["false"])
    kind = pick(form, "response_format", "json", ["json", "text"])
    clip = Clip(upload.file.read(), max_seconds=MAX_AUDIO_SECONDS)
    text = await engine.complete(await engine.transcription_job(clip))
    return web.json_response({"text": text}) if kind == "json" else web.Response(text=text)
