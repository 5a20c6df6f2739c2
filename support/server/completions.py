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
from support.server.engine import MAX_REPLY_TOKENS, Job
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
from support.server.response import Assistant

MAX_PICTURES, MAX_STOPS = 8, 16
UPLOAD_S = 60


def prepare(assistant: Assistant, body: dict) -> tuple[Job, bool]:
    """The job for a chat request, and whether it may call tools."""
    for path, only in {"n": 1, "modalities": ["text"], "response_format.type": "text", "logprobs": False}.items():
        pick(body, path, only, [only])
    conversation, seconds = parse(body, None, "the request", MAX_AUDIO_SECONDS), 0.0
    for part in conversation.parts("audio"):
        if (seconds := seconds + len(part["clip"].waveform) / RATE) > MAX_AUDIO_SECONDS:
            raise InputError(f"the request has more than {MAX_AUDIO_SECONDS} s of audio")
    if len(conversation.parts("image")) > MAX_PICTURES:
        raise InputError(f"the request has more than {MAX_PICTURES} images")
    conversation.tools, must_call = offered(conversation.tools, body.get("tool_choice"))
    effort = pick(body, "reasoning_effort", "medium" if assistant.thinking else "none", EFFORTS)
    thinking = pick(body, "chat_template_kwargs.enable_thinking", effort in EFFORTS[2:], BOOLEAN)
    max_tokens = pick(body, "max_tokens", MAX_REPLY_TOKENS, (1, 2**31))
    job = Job(
        assistant.engine.prompt(conversation, thinking),
        max_tokens=pick(body, "max_completion_tokens", max_tokens, (1, 2**31)),
        temperature=round(pick(body, "temperature", assistant.temperature, (0.0, 2.0)), 4),  # 1e-40 would overflow
        tokens=assistant.engine.opening(conversation.tools, must_call),
    )
    return job, bool(conversation.tools)


async def deltas(job: Job, replies: AsyncIterator, stops: list[str]) -> AsyncIterator[dict]:
    """What each step adds to the message. Text that may turn out to begin a stop string is held back."""
    sent = {"reasoning_content": 0, "content": 0}
    async for reply, finished in replies:
        cuts = [reply.content.index(stop) for stop in stops if stop in reply.content]
        held = 0 if finished else max(map(len, stops), default=0)
        content = reply.content[: min(cuts, default=max(0, len(reply.content) - held))]
        thinking = reply.thinking if finished or reply.content else ""  # its end is unsure until something follows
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


async def chat(assistant: Assistant, request: web.Request) -> web.StreamResponse:
    body = read_json(await asyncio.wait_for(request.read(), UPLOAD_S))
    stops = [body["stop"]] if isinstance(body.get("stop"), str) else pick(body, "stop", [], list)
    if len(stops := [stop for stop in stops if expect(stop, str, "stop")]) > MAX_STOPS:
        raise InputError(f"stop has more than {MAX_STOPS} strings")
    streams, counts = (pick(body, path, False, BOOLEAN) for path in ("stream", "stream_options.include_usage"))
    job, has_tools = await asyncio.to_thread(prepare, assistant, body)
    head = {"id": new_id("chatcmpl"), "created": int(time.time()), "model": assistant.name}
    with assistant.engine.running(job, has_tools) as replies:
        if streams:
            return await stream(request, head, job, deltas(job, replies, stops), counts)
        message: dict = {"role": "assistant"}
        async for delta in deltas(job, replies, stops):
            message |= {key: message[key] + new if key in message else new for key, new in delta.items()}
    message.setdefault("content", None if "tool_calls" in message else "")
    choice = {"index": 0, "message": message, "finish_reason": job.finish}
    return web.json_response(head | {"object": "chat.completion", "choices": [choice], "usage": usage(job)})


async def stream(
    request: web.Request, head: dict, job: Job, changes: AsyncIterator[dict], counts: bool
) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    await response.prepare(request)

    async def send(**fields: object) -> None:
        await response.write(f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n".encode())

    await send(choices=[{"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}])
    try:
        async for delta in changes:
            await send(choices=[{"index": 0, "delta": delta, "finish_reason": None}])
    except ConnectionError:  # the client has gone
        return response
    except Exception as error:  # too late for a status code
        await send(error=describe_error(error))
        return response
    await send(choices=[{"index": 0, "delta": {}, "finish_reason": job.finish}])
    if counts:
        await send(choices=[], usage=usage(job))
    await response.write(b"data: [DONE]\n\n")
    return response


async def transcriptions(assistant: Assistant, request: web.Request) -> web.StreamResponse:
    try:
        form = dict(await asyncio.wait_for(request.post(), UPLOAD_S))
    except (ValueError, LookupError) as error:
        raise InputError(f"the form is malformed ({error})") from None
    if not isinstance(upload := form.get("file"), web.FileField):
        raise InputError("send the audio as the file field of a multipart form")
    pick(form, "stream", None, ["false"])
    kind = pick(form, "response_format", "json", ["json", "text"])
    job = await assistant.engine.transcriber(Clip(upload.file.read(), max_seconds=MAX_AUDIO_SECONDS))
    with assistant.engine.running(job, has_tools=False) as replies:
        [text] = [reply.content async for reply, finished in replies if finished]
    return web.json_response({"text": text}) if kind == "json" else web.Response(text=text)
