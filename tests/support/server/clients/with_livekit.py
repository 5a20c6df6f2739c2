"""LiveKit, unchanged: `with_livekit.py ADDRESS PCM_FILE` says the file and prints what came of it."""

import asyncio
import json
import sys
from pathlib import Path

import aiohttp
from livekit import rtc
from livekit.agents import function_tool, llm
from livekit.plugins.openai.realtime import RealtimeModel


@function_tool
async def timer(minutes: int):
    """Start a timer."""


async def main(address, sound):
    seen, generations = {"calls": [], "said": "", "audio_bytes": 0}, asyncio.Queue()
    async with aiohttp.ClientSession() as http:
        session = RealtimeModel(api_key="secret", base_url=f"{address}/v1", http_session=http).session()
        session.on("generation_created", generations.put_nowait)
        await session.update_tools([timer])
        for start in range(0, len(sound) - 960, 960):
            session.push_audio(rtc.AudioFrame(sound[start : start + 960], 24000, 1, 480))
            await asyncio.sleep(0.02)
        [call] = [call async for call in (await generations.get()).function_stream]
        seen["calls"].append(json.loads(call.arguments))
        chat = session.chat_ctx.copy()
        chat.items.append(llm.FunctionCallOutput(call_id=call.call_id, name=call.name, output="ok", is_error=False))
        await session.update_chat_ctx(chat)
        async for message in (await session.generate_reply()).message_stream:
            seen["said"] += "".join([text async for text in message.text_stream])
            seen["audio_bytes"] += sum([frame.data.nbytes async for frame in message.audio_stream])
        print(json.dumps(seen))
        await session.aclose()


asyncio.run(asyncio.wait_for(main(sys.argv[1], Path(sys.argv[2]).read_bytes()), 40))
