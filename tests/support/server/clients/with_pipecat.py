"""Pipecat, unchanged: `with_pipecat.py ADDRESS PCM_FILE` says the file and prints what came of it."""

import asyncio
import json
import sys
from pathlib import Path

from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.runner import PipelineRunner
from pipecat.pipeline.task import PipelineTask
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.processors.frame_processor import FrameProcessor
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService


async def main(address, sound):
    seen, ended = {"calls": [], "said": "", "audio_bytes": 0}, asyncio.Queue()

    class Ear(FrameProcessor):
        async def process_frame(self, frame, direction):
            await super().process_frame(frame, direction)
            if isinstance(frame, frames.TTSAudioRawFrame):
                seen["audio_bytes"] += len(frame.audio)
            elif isinstance(frame, frames.TTSTextFrame):
                seen["said"] += frame.text
            elif isinstance(frame, frames.LLMFullResponseEndFrame):
                ended.put_nowait(None)
            await self.push_frame(frame, direction)

    async def timer(call):
        seen["calls"].append(dict(call.arguments))
        await call.result_callback("ok")

    service = OpenAIRealtimeLLMService(api_key="secret", base_url=f"ws{address.removeprefix('http')}/v1/realtime")
    service.register_function("timer", timer)
    tools = ToolsSchema([FunctionSchema("timer", "", {"minutes": {"type": "integer"}}, ["minutes"])])
    user, assistant = LLMContextAggregatorPair(LLMContext([{"role": "user", "content": "Hello."}], tools))
    task = PipelineTask(Pipeline([user, service, Ear(), assistant]))
    running = asyncio.create_task(PipelineRunner(handle_sigint=False).run(task))
    await task.queue_frame(frames.LLMRunFrame())
    await ended.get()  # the greeting
    seen.update(said="", audio_bytes=0)
    for start in range(0, len(sound), 960):
        await task.queue_frame(frames.InputAudioRawFrame(sound[start : start + 960], 24000, 1))
        await asyncio.sleep(0.02)
    while not seen["audio_bytes"]:
        await ended.get()
    print(json.dumps(seen))
    await task.cancel()
    await running


asyncio.run(asyncio.wait_for(main(sys.argv[1], Path(sys.argv[2]).read_bytes()), 40))
